//! Hosts in the sandbox, and the capture tools that run on them.

use std::{
    ffi::OsStr,
    fs,
    process::{Child, Command, ExitStatus},
    sync::atomic::{AtomicU8, Ordering::Relaxed},
    time::Duration,
};

use nix::{
    sys::signal::{Signal, kill},
    time::{clock_getcpuclockid, clock_gettime},
    unistd::Pid,
};
use tempfile::NamedTempFile;

use crate::{built, project, run, stack::Stack, wait_until};

/// The last part of a new host's addresses.
pub fn next_number() -> u8 {
    static NEXT: AtomicU8 = AtomicU8::new(2);
    NEXT.fetch_add(1, Relaxed)
}

/// Of all its threads.
pub fn cpu_time(pid: Pid) -> Duration {
    clock_gettime(clock_getcpuclockid(pid).unwrap()).unwrap().into()
}

fn number_in(text: &str, field: &str) -> Option<u64> {
    text.split(&format!("{field}:")).nth(1)?.split_whitespace().next()?.parse().ok()
}

pub fn peak_kib(pid: Pid) -> usize {
    number_in(&fs::read_to_string(format!("/proc/{pid}/status")).unwrap(), "VmHWM").unwrap() as usize
}

pub struct Host {
    pub name: String,
    pub number: u8,
}

impl Host {
    pub fn new(name: &str) -> Self {
        let number = next_number();
        run(Command::new(project("lab/host")).args(["add", name, &number.to_string()]));
        Self { name: name.to_owned(), number }
    }

    pub fn address(&self) -> String {
        format!("10.77.0.{}", self.number)
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(project("lab/host"));
        command.args(["run", &self.name]).arg(program);
        command
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        run(self.command("bash").args(["-ec", script]))
    }

    /// Adds an interface, "sink", whose far end drops everything at once. Returns an address behind it.
    pub fn add_sink(&self) -> String {
        self.sh(
            "ip netns add sink; ip link add sink up type veth peer name eth0 netns sink; ip -n sink link set eth0 up
             ip address add 10.82.0.1/24 dev sink; ip neighbour add 10.82.0.2 lladdr 02:00:00:00:00:01 dev sink",
        );
        "10.82.0.2:9".to_owned()
    }

    /// Does the work on a thread in the host's network. The probe does not count it among the host's processes.
    pub fn in_network<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let init = fs::read_to_string(format!("/run/host-{}.pid", self.name)).unwrap();
        let network = fs::File::open(format!("/proc/{}/ns/net", init.trim())).unwrap();
        let enter_and_work = || nix::sched::setns(network, nix::sched::CloneFlags::CLONE_NEWNET).map(|()| work());
        std::thread::scope(|scope| scope.spawn(enter_and_work).join().unwrap().unwrap())
    }

    pub fn probe(&self, stack: &Stack, options: &[&str]) -> Tool {
        self.probe_as(&self.name, stack, options)
    }

    pub fn probe_as(&self, name: &str, stack: &Stack, options: &[&str]) -> Tool {
        let mut probe = self.command(built("pidcap-probe"));
        Tool::start(probe.args(stack.get_client_arguments("probe")).args(["--host", name]).args(options))
    }

    pub fn tcpdump(&self, options: &[&str]) -> Tool {
        Tool::start(self.command("tcpdump").args(["-Z", "root", "-n", "-B", "65536"]).args(options))
    }
}

/// A probe or a tcpdump that is capturing.
pub struct Tool {
    child: Child,
    pub pid: Pid,
    log: NamedTempFile,
}

impl Tool {
    pub fn start(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let child = command.stderr(log.reopen().unwrap()).spawn().unwrap();
        let mut tool = Self { pid: Pid::from_raw(child.id() as i32), child, log };
        wait_until("it captures", || {
            assert!(tool.child.try_wait().unwrap().is_none(), "{command:?} ended: {}", tool.log());
            ["capturing on", "listening on"].iter().any(|words| tool.log().contains(words))
        });
        // On a host, the tool is the child of what enters the namespaces.
        if command.get_program() == project("lab/host") {
            let child = run(Command::new("pgrep").args(["--parent", &tool.pid.to_string()]));
            tool.pid = Pid::from_raw(child.trim().parse().unwrap());
        }
        tool
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    pub fn cpu_time(&self) -> Duration {
        cpu_time(self.pid)
    }

    pub fn peak_kib(&self) -> usize {
        peak_kib(self.pid)
    }

    /// The values of one field, from each of its file descriptors that has it.
    pub fn descriptors(&self, field: &str) -> impl Iterator<Item = u64> {
        let files = fs::read_dir(format!("/proc/{}/fdinfo", self.pid)).unwrap().flatten();
        files.filter_map(move |file| number_in(&fs::read_to_string(file.path()).ok()?, field))
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid, signal).unwrap();
        // nsenter stops when its child does, and must be woken apart.
        if signal == Signal::SIGCONT {
            kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
        }
    }

    pub fn pause(&self) {
        self.signal(Signal::SIGSTOP);
        let is_stopped = |pid: i32| fs::read_to_string(format!("/proc/{pid}/status")).unwrap().contains("State:\tT");
        wait_until("it has stopped", || is_stopped(self.pid.as_raw()) && is_stopped(self.child.id() as i32));
    }

    pub fn end(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.child.wait().unwrap()
    }

    /// Waits until it exits by itself, which must be with status 0.
    pub fn wait_for_exit(mut self) -> Counts {
        wait_until("it exits", || self.child.try_wait().unwrap().is_some());
        assert!(self.child.wait().unwrap().success(), "{}", self.log());
        Counts(self.log())
    }

    /// It must exit 0.
    pub fn stop(mut self) -> Counts {
        let status = self.end(Signal::SIGINT);
        assert!(status.success(), "{status}: {}", self.log());
        Counts(self.log())
    }
}

impl Drop for Tool {
    fn drop(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            self.signal(Signal::SIGCONT);
            self.end(Signal::SIGTERM);
        }
    }
}

/// What a tool printed.
#[derive(Debug)]
pub struct Counts(pub String);

impl Counts {
    /// The number on the line that ends with these words.
    #[track_caller]
    pub fn of(&self, words: &str) -> usize {
        let line =
            self.0.lines().find(|line| line.ends_with(words)).unwrap_or_else(|| panic!("no {words:?} in {}", self.0));
        line.split(' ').next().unwrap().parse().unwrap()
    }
}
