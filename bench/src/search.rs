//! How fast an archive answers, beside tshark and tcpdump on the same files.

use std::{
    net::Ipv4Addr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Instant,
};

use pidcap_tests::{
    browser::{Browser, address_in},
    built, run,
    service::Service,
    sh,
};
use serde_json::Value;

use crate::{
    Rig, median,
    office::{self, RARE_ADDRESS, RARE_NAME},
};

/// Hosts and seconds. The last is ten times each of the others.
const SIZES: [(u8, u64); 3] = [(10, 600), (100, 60), (100, 600)];
/// tshark would take a quarter of an hour, and is stopped.
const TSHARK_SECONDS: f64 = 40.0;

struct Archive {
    folder: PathBuf,
    rounds: usize,
}

fn seconds(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

impl Archive {
    /// Through Kafka, Flink and the archiver.
    fn make(folder: &Path, (hosts, seconds): (u8, u64)) {
        let mut rig = Rig::new();
        // The payloads are zeros, and the broker would otherwise need as much disk as the archive.
        rig.stack.client.push(("compression.type", "lz4".to_owned()));
        office::publish(&rig.stack, "office", hosts, seconds);
        rig.stack.down();
        sh(&format!("mkdir -p {folder:?}; mv {:?} {folder:?}", rig.stack.archive()));
    }

    fn pidcap(&self, arguments: &str) -> Command {
        let mut command = Command::new(built("pidcap"));
        command.args(arguments.split(' ')).args(["--archive", "archive"]).current_dir(&self.folder);
        command.env("XDG_STATE_HOME", &self.folder);
        command
    }

    fn sh(&self, script: &str) -> String {
        sh(&format!("cd {:?}; {script}", self.folder))
    }

    fn number(&self, script: &str) -> f64 {
        self.sh(script).split_whitespace().next().unwrap().parse().unwrap()
    }

    /// For each selective question, its milliseconds from the command's start to its end.
    fn selective(&self) -> Vec<(&'static str, f64)> {
        let address = Ipv4Addr::from(RARE_ADDRESS);
        let rare: Value =
            serde_json::from_str(&run(&mut self.pidcap(&format!("connections --json host {address}")))).unwrap();
        assert_eq!(rare["name"], RARE_NAME);
        let [first, id, host] = ["first", "community_id", "host"].map(|key| rare[key].as_str().unwrap());
        let questions = [
            ("an address", format!("connections host {address}")),
            ("an address and a time", format!("connections host {address} and after {first}")),
            ("a Community ID", format!("connections community-id {id}")),
            ("a process's name", format!("connections name {RARE_NAME}")),
            ("a domain", format!("connections domain {}", rare["domain"].as_str().unwrap())),
            ("its tree", format!("tree --host {host} {}", rare["pid"])),
            ("its export, with the receipt", format!("export -w rare.pcapng host {address}")),
        ];
        let time =
            |arguments: &str| median((0..self.rounds).map(|_| seconds(|| drop(run(&mut self.pidcap(arguments))))));
        questions.into_iter().map(|(name, arguments)| (name, 1e3 * time(&arguments))).collect()
    }

    fn report_peers(&self) {
        let (address, files) = (Ipv4Addr::from(RARE_ADDRESS), self.sh("ls archive/*/*/*.pcapng"));
        let (began, all) = (Instant::now(), files.lines().count());
        let scan = |file: &str| {
            run(Command::new("tshark")
                .args(["-Y", &format!("ip.addr == {address}"), "-nr"])
                .arg(self.folder.join(file)))
        };
        let read = files.lines().take_while(|_| began.elapsed().as_secs_f64() < TSHARK_SECONDS).map(scan).count();
        println!("  tshark: stopped after {:.0} s and {read} of {all} files", began.elapsed().as_secs_f64());
        let scan = format!("ls archive/*/*/*.pcapng | xargs -P $(nproc) -n 1 tcpdump -Z root -n 'host {address}' -r");
        println!("  tcpdump, on every core: {:.1} s", seconds(|| drop(self.sh(&scan))));
    }

    /// Returns seconds and peak MiB.
    fn cost(&self, arguments: &str) -> (f64, i64) {
        let began = Instant::now();
        let pid =
            self.pidcap(arguments).stdout(Stdio::null()).stderr(Stdio::null()).spawn().map(|child| child.id()).unwrap();
        // SAFETY: rusage is plain numbers, and wait4 only fills it and the status.
        let (status, usage) = unsafe {
            let (mut status, mut usage) = (0, std::mem::zeroed::<nix::libc::rusage>());
            nix::libc::wait4(pid as i32, &mut status, 0, &mut usage);
            (status, usage)
        };
        assert_eq!(status, 0, "{arguments}");
        (began.elapsed().as_secs_f64(), usage.ru_maxrss >> 10)
    }

    fn report_import(&self, megabytes: f64) {
        let rig = Rig::new();
        let mut import = Command::new(built("pidcap-probe"));
        import.args(rig.stack.get_client_arguments("probe")).arg("-r").arg(self.folder.join("all.pcapng"));
        let published = seconds(|| drop(run(&mut import)));
        let sealed = published + seconds(|| rig.stack.drain());
        println!(
            "  import of that: {:.0} MB/s to Kafka, {:.0} to sealed files",
            megabytes / published,
            megabytes / sealed
        );
    }

    fn report_broad(&self) {
        let megabytes = self.number("du -cb archive/*/*/*.pcapng | tail -n 1") / 1e6;
        let export = |name: &str, arguments: &str| {
            let (seconds, mib) = self.cost(arguments);
            println!("  export of {megabytes:.0} MB {name}: {:.0} MB/s, {mib} MiB", megabytes / seconds);
        };
        export("to a pipe", "export -w -");
        if megabytes < 5000.0 {
            export("to a pipe, from the page cache", "export -w -");
            export("to a pipe, anonymised", "export -w - --anonymize key");
            let (counted, mib) = self.cost("histogram --field ipv4.ttl -n 8 --interval 10s");
            println!("  histograms of it all: {:.0} MB/s, {mib} MiB", megabytes / counted);
            export("to a file, from the page cache", "export -w all.pcapng");
            let merge = "mergecap -w all.pcapng archive/*/*/*.pcapng";
            self.sh("rm all.pcapng");
            println!("  mergecap, likewise: {:.0} MB/s", megabytes / seconds(|| drop(self.sh(merge))));
            self.report_import(megabytes);
            self.sh("rm all.pcapng");
        }
        let (seconds, mib) = self.cost("connections --json");
        println!("  every connection: {seconds:.1} s, {mib} MiB");
        let (seconds, mib) = self.cost("index --rebuild");
        println!("  building the index again: {seconds:.1} s, {mib} MiB");
    }

    fn report_console(&self) {
        let mut console =
            Service::start(&mut self.pidcap("serve --listen 127.0.0.1:0 --state console"), self.folder.join("log"));
        console.await_log("serving");
        let (url, browser) = (address_in(&console.log()), Browser::start(&self.folder));
        browser.sign_in(&url, self.sh("cat console/owner-token").trim());
        let places = [
            ("fleet", "fleet".to_owned()),
            ("everything", "search".to_owned()),
            ("address", format!("search?q=host+{}", Ipv4Addr::from(RARE_ADDRESS))),
            ("port", "search?q=port+443".to_owned()),
            ("name", "search?q=name+firefox&page=20".to_owned()),
            ("process", "process?host=office-7&pid=1042".to_owned()),
        ];
        for (name, place) in places {
            let draw = |_| {
                browser.open(&format!("{url}#/{place}"));
                assert!(!browser.texts("tbody tr").is_empty(), "{:?}", browser.texts("main"));
                browser.script("performance.getEntriesByName('drawn')[0].startTime").as_f64().unwrap()
            };
            println!("  console, from the link to the page {place}: {:.0} ms", median((0..self.rounds).map(draw)));
            browser.screenshot(name);
        }
    }
}

/// The archives stay in `kept`, if that is given, and are used again.
pub fn report(only: &str, rounds: usize, kept: Option<&Path>) {
    for size @ (hosts, seconds) in SIZES {
        let (name, scratch) =
            (format!("{hosts} hosts, {seconds} s"), tempfile::tempdir_in(pidcap_tests::project("target")).unwrap());
        if !name.contains(only) {
            continue;
        }
        let archive = Archive { folder: kept.unwrap_or(scratch.path()).join(format!("{hosts}x{seconds}")), rounds };
        if !archive.folder.exists() {
            Archive::make(&archive.folder, size);
        }
        let statuses = run(&mut archive.pidcap("status --json"));
        let packets: u64 = statuses
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap()["archived"].as_u64().unwrap())
            .sum();
        let [all, index] = ["archive", "archive/_index"].map(|folder| archive.number(&format!("du -sb {folder}")));
        println!(
            "\nSearch, {name}: {packets} packets, {:.1} GB, of which the index is {:.2}%",
            all / 1e9,
            100.0 * index / all
        );
        archive.selective().iter().for_each(|(name, ms)| println!("  {name}: {ms:.0} ms"));
        archive.report_console();
        archive.report_broad();
        if Some(&size) == SIZES.last() {
            archive.report_peers();
        }
    }
}
