//! An embedded back end that lives no longer than this process, even if that is killed.

use std::{
    io::{BufRead, BufReader},
    net::{Ipv4Addr, TcpListener},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, ChildStdout, Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};

use super::find_script;

const PORT_ATTEMPTS: usize = 100;

/// A free loopback port whose successor, which Kafka's controller takes, is free too.
fn find_broker_port() -> Result<u16> {
    for _ in 0..PORT_ATTEMPTS {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
            .context("cannot listen on 127.0.0.1 (bring the interface lo up)")?;
        let port = listener.local_addr()?.port();
        if port < u16::MAX && TcpListener::bind((Ipv4Addr::LOCALHOST, port + 1)).is_ok() {
            return Ok(port);
        }
    }
    bail!("127.0.0.1 has no two adjacent free ports: close some connections")
}

pub struct TemporaryStack {
    pub brokers: String,
    pub directory: PathBuf,
    /// `stack up`.
    starter: Child,
    starter_output: BufReader<ChildStdout>,
    /// Runs `stack down` once its standard input, which only this process holds, is closed.
    stopper: Child,
}

impl TemporaryStack {
    /// Both scripts get process groups of their own, so that Ctrl-C reaches neither.
    pub fn start(directory: &Path) -> Result<Self> {
        let script = find_script("stack")?;
        let brokers = format!("127.0.0.1:{}", find_broker_port()?);
        let stopper = Command::new("sh")
            .args(["-c", r#"read -r line; [ ! -d "$1/kafka" ] || exec "$0" down --dir "$1""#])
            .args([&script, directory])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .process_group(0)
            .spawn()?;
        let mut starter = Command::new(&script)
            .args(["up", "--no-console", "--listen", &brokers, "--dir"])
            .arg(directory)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .process_group(0)
            .spawn()
            .with_context(|| format!("cannot run {script:?} (install pidcap's back end)"))?;
        let starter_output = BufReader::new(starter.stdout.take().expect("standard output is piped"));
        Ok(Self { brokers, directory: directory.to_owned(), starter, starter_output, stopper })
    }

    /// Returns when a probe can publish. The job and the archiver are still starting then.
    pub fn await_broker(&mut self) -> Result<()> {
        let mut first_line = String::new();
        ensure!(self.starter_output.read_line(&mut first_line)? > 0, "the back end did not start: see above");
        Ok(())
    }

    pub fn has_failed(&mut self) -> Result<bool> {
        Ok(self.starter.try_wait()?.is_some_and(|status| !status.success()))
    }

    /// Seals all that was published, and stops every part.
    pub fn stop(&mut self) -> Result<()> {
        self.starter.wait()?;
        // wait closes the child's standard input first.
        ensure!(self.stopper.wait()?.success(), "the back end did not seal all packets");
        Ok(())
    }
}
