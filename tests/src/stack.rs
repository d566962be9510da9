//! A back end of real Kafka, Flink and archiver.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicU16, Ordering::Relaxed},
};

use crate::{built, peer, project, run, sh};

pub struct Stack {
    pub folder: PathBuf,
    pub brokers: String,
    /// librdkafka's properties for reaching them, after those of any login in `folder`.
    pub client: Vec<(&'static str, String)>,
}

impl Stack {
    /// Its files go in `parent`.
    pub fn up(parent: &Path) -> Self {
        let stack = Self::unstarted(parent);
        stack.resume();
        stack
    }

    pub fn unstarted(parent: &Path) -> Self {
        static NEXT_PORT: AtomicU16 = AtomicU16::new(9092);
        assert!(std::env::var_os("PIDCAP_SANDBOX").is_some(), "this changes the network: run it inside lab/sandbox");
        let port = NEXT_PORT.fetch_add(3, Relaxed);
        Self {
            folder: parent.join(format!("stack {port}")),
            brokers: format!("{}:{port}", peer::V4),
            client: Vec::new(),
        }
    }

    pub fn script(&self, action: &str) -> Command {
        let mut command = Command::new(project("deploy/stack"));
        command.args([action, "--listen", &self.brokers, "--dir"]).arg(&self.folder);
        command
    }

    /// The file that holds the login of `admin`, `probe` or `reader`.
    pub fn get_login_file(&self, user: &str) -> PathBuf {
        self.folder.join(format!("{user}.properties"))
    }

    /// The arguments with which a client reaches Kafka as that user.
    pub fn get_client_arguments(&self, user: &str) -> Vec<String> {
        let login = ["--brokers", &self.brokers, "-F", self.get_login_file(user).to_str().unwrap()].map(str::to_owned);
        login.into_iter().chain(self.client.iter().map(|(key, value)| format!("-X{key}={value}"))).collect()
    }

    /// `get_client_arguments`, quoted for a shell.
    pub fn format_client_arguments(&self, user: &str) -> String {
        self.get_client_arguments(user).iter().map(|argument| format!("{argument:?}")).collect::<Vec<_>>().join(" ")
    }

    /// Starts whichever part is down.
    pub fn resume(&self) {
        run(&mut self.script("up"));
    }

    pub fn down(&self) {
        run(&mut self.script("down"));
    }

    pub fn pid(&self, part: &str) -> u32 {
        fs::read_to_string(self.folder.join(format!("{part}.pid"))).unwrap().trim().parse().unwrap()
    }

    pub fn kill(&self, part: &str) {
        sh(&format!("kill -9 {}; flock {:?} true", self.pid(part), self.folder.join(format!("{part}.log"))));
    }

    pub fn log(&self, part: &str) -> String {
        fs::read_to_string(self.folder.join(format!("{part}.log"))).unwrap()
    }

    pub fn archive(&self) -> PathBuf {
        self.folder.join("archive")
    }

    /// A host's files with this extension, in order.
    pub fn files(&self, host: &str, extension: &str) -> Vec<PathBuf> {
        let list = |folder: &Path| fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
        let mut files: Vec<_> =
            list(&self.archive().join(host)).flat_map(|day| list(&day).collect::<Vec<_>>()).collect();
        files.retain(|file| file.extension().is_some_and(|found| found == extension));
        files.sort();
        files
    }

    /// Whether the text has reached one of the host's files, finished or not.
    pub fn has_archived(&self, host: &str, text: &str) -> bool {
        let mut files = [self.files(host, "partial"), self.files(host, "pcapng")].into_iter().flatten();
        files.any(|file| crate::file_holds(&file, text))
    }

    /// Waits until all that is published is sealed.
    pub fn drain(&self) {
        run(Command::new(built("pidcap")).arg("drain").args(self.get_client_arguments("reader")));
    }

    /// The host's packet files, once all is sealed.
    pub fn evidence(&self, host: &str) -> Vec<PathBuf> {
        self.drain();
        assert_eq!(self.files(host, "partial"), Vec::<PathBuf>::new());
        self.files(host, "pcapng")
    }
}
