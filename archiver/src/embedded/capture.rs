//! `pidcap capture`: tcpdump's job, done by the real probe, job and archiver on a temporary embedded back end.

use std::{
    env,
    ffi::OsString,
    fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, ExitStatus, Stdio},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    sys::{
        prctl,
        signal::{Signal, kill},
    },
    unistd::Pid,
};
use pidcap_kafka::say;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::temporary_stack::TemporaryStack;
use crate::{disk, export};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Args {
    /// The PCAPNG file to write when the capture ends, with its signed receipt beside it
    #[arg(short, long, value_name = "FILE", required_unless_present = "list_interfaces")]
    write: Option<PathBuf>,
    /// Capture on this interface only; may be repeated [default: any]
    #[arg(short, long = "interface", value_name = "IFACE")]
    interfaces: Vec<OsString>,
    /// Bytes to keep of each packet [default: all]
    #[arg(short, long = "snapshot-length", value_name = "SNAPLEN")]
    snaplen: Option<u32>,
    /// Stop after this many packets [default: at Ctrl-C]
    #[arg(short, long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Size of the kernel's packet buffer [default: 32768]
    #[arg(short = 'B', long = "buffer-size", value_name = "KiB")]
    buffer_kib: Option<u32>,
    /// List the interfaces, and exit
    #[arg(short = 'D', long)]
    list_interfaces: bool,
    /// This host's name in the file [default: its host name]
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
    /// A tcpdump filter expression
    #[arg(value_name = "EXPRESSION")]
    expression: Vec<String>,
}

impl Args {
    /// The probe, with these options and then the user's. Ctrl-C does not reach it.
    fn build_probe_command(&self, options: &[OsString]) -> Result<Command> {
        let beside = env::current_exe()?.with_file_name("pidcap-probe");
        let mut probe = Command::new(if beside.exists() { beside } else { "pidcap-probe".into() });
        probe.args(options).stdin(Stdio::null()).process_group(0);
        for interface in &self.interfaces {
            probe.arg("-i").arg(interface);
        }
        probe.args(self.snaplen.map(|bytes| format!("-s{bytes}")));
        probe.args(self.count.map(|count| format!("-c{count}")));
        probe.args(self.buffer_kib.map(|kib| format!("-B{kib}")));
        probe.args(self.host.as_ref().map(|host| format!("--host={host}")));
        probe.arg("--").args(&self.expression);
        Ok(probe)
    }

    /// Runs the probe for an option that ends it at once. Fails with the probe's own message.
    fn query_probe(&self, option: &str) -> Result<String> {
        let mut probe = self.build_probe_command(&[option.into()])?;
        let output = probe.output().context("cannot run pidcap-probe (install it beside pidcap)")?;
        let message = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{}", message.trim().trim_start_matches("pidcap-probe: "));
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

pub fn run(args: &Args) -> Result<()> {
    let Some(output_file) = args.write.as_ref().filter(|_| !args.list_interfaces) else {
        return crate::out(args.query_probe("-D")?.trim_end());
    };
    // Whatever would fail after the capture must fail before it.
    args.query_probe("--check")?;
    // /tmp is often memory.
    let parent = env::var_os("TMPDIR").map_or_else(|| "/var/tmp".into(), PathBuf::from);
    let mut directory = disk::create_private_temporary_directory(&std::path::absolute(parent)?)?;
    export::command::check_output(output_file, directory.path())?;

    // A repeated signal changes nothing, since ending before the export would lose the capture.
    let stopping = Arc::<AtomicBool>::default();
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, stopping.clone())?;
    }
    say!("pidcap: starting a temporary back end in {:?}", directory.path());
    let mut stack = TemporaryStack::start(directory.path())?;
    let probe_status = match stack.await_broker().and_then(|()| run_probe(args, &mut stack, &stopping)) {
        Ok(status) => status,
        Err(error) => {
            // Nothing was captured, and the first error is the one to report.
            let _ = stack.stop();
            return Err(error);
        }
    };

    directory.disable_cleanup(true);
    say!("pidcap: naming and sealing the packets");
    stack.stop().and_then(|()| export_archive(&stack.directory, output_file)).with_context(|| {
        format!("the capture is kept in {:?}, for pidcap-stack up, down and pidcap export", stack.directory)
    })?;
    ensure!(
        !has_spooled_records(&stack.directory),
        "{output_file:?} lacks the last packets, which are in {:?}: give that to pidcap-probe --spool",
        stack.directory.join("spool")
    );
    fs::remove_dir_all(&stack.directory)?;
    ensure!(probe_status.success(), "the probe ended early ({probe_status}): {output_file:?} has what it captured");
    Ok(())
}

/// Returns once the probe has delivered its last record and exited.
fn run_probe(args: &Args, stack: &mut TemporaryStack, stopping: &AtomicBool) -> Result<ExitStatus> {
    ensure!(!stopping.load(Relaxed), "stopped before the capture began");
    // Its own spool: the default one may hold records that belong to this host's service.
    let mut command = args.build_probe_command(&[
        format!("--brokers={}", stack.brokers).into(),
        "-F".into(),
        stack.directory.join("probe.properties").into(),
        "--spool".into(),
        stack.directory.join("spool").into(),
    ])?;
    // SAFETY: prctl is async-signal-safe, and the closure allocates nothing.
    unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGTERM)?)) };
    let mut probe = command.stdout(Stdio::null()).spawn()?;
    while probe.try_wait()?.is_none() {
        if stopping.load(Relaxed) || stack.has_failed()? {
            kill(Pid::from_raw(probe.id() as i32), Signal::SIGTERM)?;
            break;
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(probe.wait()?)
}

/// Segments are named after their topics.
fn has_spooled_records(stack_directory: &Path) -> bool {
    let mut entries = walkdir::WalkDir::new(stack_directory.join("spool")).into_iter().flatten();
    entries.any(|entry| entry.file_type().is_file() && entry.file_name().as_encoded_bytes().starts_with(b"pidcap."))
}

/// In a process of its own, which Ctrl-C does not reach. The result belongs to the user who ran sudo.
fn export_archive(stack_directory: &Path, output_file: &Path) -> Result<()> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["export", "--no-index", "--archive"]).arg(stack_directory.join("archive"));
    command.arg("--trust").arg(stack_directory.join("keys/signing-key.pub"));
    if !command.arg("-w").arg(output_file).process_group(0).status()?.success() {
        bail!("cannot export to {output_file:?}");
    }
    let [uid, gid] = ["SUDO_UID", "SUDO_GID"].map(|name| env::var(name).ok().and_then(|id| id.parse().ok()));
    // A pipe or a device has no receipt, and keeps its owner.
    let Ok(real_path) = output_file.canonicalize() else { return Ok(()) };
    for path in export::command::list_output_files(&real_path).iter().filter(|_| real_path.is_file()) {
        // Best effort: a file system such as FAT has no owners.
        let _ = std::os::unix::fs::lchown(path, uid, gid);
    }
    Ok(())
}
