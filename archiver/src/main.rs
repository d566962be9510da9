//! `pidcap`: the back end's commands.

mod anonymize;
mod archive;
mod client;
mod console;
mod contents;
mod coverage;
mod disk;
mod drain;
mod embedded;
mod export;
mod histogram;
mod hosts;
mod index;
mod query;
mod replay;
mod retention;
mod seal;
mod search;
mod status;
mod survey;
mod text;
mod times;
mod topics;
mod wireshark;

use std::{
    fmt::Display,
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
    sync::{Arc, atomic::AtomicBool},
};

use anyhow::{Context, Result, ensure};
use clap::{CommandFactory, Parser};
use pidcap_kafka::{KafkaArgs, say};
use pidcap_schemas::HostName;
use pidcap_service::monitor::MonitorArgs;
use signal_hook::consts::{SIGINT, SIGTERM};

use retention::{Policy, Retention, hold};
use seal::{
    chain::Chains,
    heads::{self, Heads},
    signer::KeyArgs,
    verify::{self, TrustArgs},
};
use times::Period;

/// What an archive holds beside its hosts.
const OWN_FOLDERS: [&str; 7] = [
    archive::CURSORS,
    archive::REJECTED,
    seal::chain::FOLDER,
    seal::keys::FOLDER,
    hold::FOLDER,
    retention::RESERVE,
    index::FOLDER,
];

#[derive(Clone, clap::Args)]
struct Folder {
    /// The folder of evidence
    #[arg(long, value_name = "DIR")]
    archive: PathBuf,
}

impl Folder {
    fn existing(&self) -> Result<&Path> {
        must_be_archive(&self.archive).map(|()| &*self.archive)
    }
}

fn must_be_archive(path: &Path) -> Result<()> {
    let unfit = || format!("{path:?} is no archive: give the folder that holds one folder for each host");
    let found: Vec<_> = path.read_dir().with_context(unfit)?.flatten().collect();
    ensure!(found.iter().any(|entry| OWN_FOLDERS.iter().any(|own| entry.file_name() == *own)), unfit());
    Ok(())
}

/// Keeps the evidence that pidcap's probes collect.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Write attributed packets to per-host PCAPNG files and seal them, until stopped
    // The service's options come before the operator's.
    #[command(args_override_self = true)]
    Archive {
        #[command(flatten)]
        folder: Folder,
        #[command(flatten)]
        key: KeyArgs,
        #[command(flatten)]
        monitor: MonitorArgs,
        #[command(flatten)]
        policy: Policy,
        #[command(flatten)]
        kafka: KafkaArgs,
    },
    /// Capture this host's packets into one file, as tcpdump -w does, with their processes named
    Capture(embedded::capture::Args),
    /// List connections, a line for each connection and process
    Connections(search::command::ConnectionsArgs),
    /// Show a process with its ancestors and descendants, their arguments and their traffic
    Tree(search::command::TreeArgs),
    /// Write the packets that match a query as one PCAPNG, with a signed receipt
    Export(export::command::Args),
    /// Count a header field's values, for each host, process and interval
    Histogram(histogram::command::Args),
    /// Serve the web console and its JSON API
    #[command(args_override_self = true)]
    Serve(console::Args),
    /// Give out and take back the console's tokens
    Token(console::tokens::Args),
    /// Add the archive and a live tail to your Wireshark's interfaces, and a profile with process columns
    Wireshark(Folder),
    /// Wireshark calls this
    #[command(hide = true)]
    Extcap(wireshark::extcap::Args),
    /// Bring the index up to date, as a running archiver does by itself
    Index {
        #[command(flatten)]
        folder: Folder,
        /// Build it anew from the sealed files
        #[arg(long)]
        rebuild: bool,
    },
    /// Show for each host what was seen, archived, filtered and lost, and the gaps in coverage
    Status {
        #[command(flatten)]
        folder: Folder,
        /// Only this host
        #[arg(long, value_name = "NAME")]
        host: Option<HostName>,
        #[command(flatten)]
        period: Period,
        /// A line of JSON for each host
        #[arg(long)]
        json: bool,
    },
    /// Check that nothing in an archive is altered, missing or added
    #[command(mut_arg("brokers", |arg| arg.required(false).help("Take the known chain heads from these Kafka brokers")))]
    Verify {
        #[command(flatten)]
        folder: Folder,
        /// Only this host
        #[arg(long, value_name = "NAME")]
        host: Option<HostName>,
        #[command(flatten)]
        trust: TrustArgs,
        /// Known chain heads, as pidcap heads prints them
        #[arg(long, value_name = "FILE")]
        heads: Option<PathBuf>,
        #[command(flatten)]
        kafka: Option<KafkaArgs>,
    },
    /// Regenerate evidence from the two source topics, then exit
    Replay(replay::Args),
    /// Print the head of each host's chain, to be kept apart from the archive
    Heads(Folder),
    /// Keep a host's evidence of a period from expiring
    #[command(mut_arg("key", |arg| arg.help("The archive's signing key [default: found at the usual path, or beside the archive]")))]
    Hold {
        #[command(flatten)]
        folder: Folder,
        /// The host whose evidence to hold
        #[arg(long, value_name = "NAME", required_unless_present_any = ["release", "list"])]
        host: Option<HostName>,
        #[command(flatten)]
        period: Period,
        /// Why, such as a case number
        #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
        reason: String,
        #[command(flatten)]
        key: KeyArgs,
        /// List the holds
        #[arg(long, conflicts_with_all = ["host", "from", "to", "release"])]
        list: bool,
        /// Lift this hold
        #[arg(long, value_name = "ID", conflicts_with_all = ["host", "from", "to"])]
        release: Option<String>,
    },
    /// Apply retention once
    Expire {
        #[command(flatten)]
        folder: Folder,
        #[command(flatten)]
        key: KeyArgs,
        #[command(flatten)]
        policy: Policy,
    },
    /// Replace the signing key; a running archiver follows
    RotateKey {
        #[command(flatten)]
        folder: Folder,
        #[command(flatten)]
        key: KeyArgs,
        /// The key before is gone, and cannot vouch for the new one
        #[arg(long)]
        lost: bool,
    },
    /// Seal, as they are now, the packet files that were written before archives had manifests
    Adopt {
        #[command(flatten)]
        folder: Folder,
        #[command(flatten)]
        key: KeyArgs,
    },
    /// Wait until everything that probes have published so far is in finished files
    Drain(KafkaArgs),
    /// Create the topics and their ACLs, bring them up to date, or check them
    Topics(topics::Args),
    /// Enrol and revoke the keys with which hosts sign their records
    #[command(subcommand)]
    Hosts(hosts::Command),
    /// pidcap-stack runs this, to fit its topics to the disk and to recover from a full one
    #[command(hide = true)]
    MonitorDisk(embedded::disk_monitor::Args),
    /// Write the man pages and completions under this folder, for packaging
    #[command(hide = true)]
    WriteManual { share: PathBuf },
}

/// `println!` that fails, and does not panic, when the reader has gone.
fn out(line: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}

/// Where a user's own key or folder is kept, unless that option names another place.
fn own_state(name: &str, option: &str) -> Result<PathBuf> {
    Ok(dirs::state_dir().with_context(|| format!("there is no home folder: give {option}"))?.join("pidcap").join(name))
}

fn stop_signal() -> Result<Arc<AtomicBool>> {
    let stopping = Arc::<AtomicBool>::default();
    for signal in [SIGINT, SIGTERM] {
        // A second signal ends it at once.
        signal_hook::flag::register_conditional_default(signal, stopping.clone())?;
        signal_hook::flag::register(signal, stopping.clone())?;
    }
    Ok(stopping)
}

fn print_verdict(report: &verify::Report) -> Result<()> {
    report.summary.iter().try_for_each(out)?;
    report.problems.iter().map(verify::describe).try_for_each(out)?;
    report.unproved.iter().try_for_each(|what| out(format_args!("not proved: {what}")))?;
    ensure!(report.problems.is_empty(), "the archive is not as it was sealed: {} problems", report.problems.len());
    out("nothing is altered, missing or added")
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Archive { folder, key, monitor, policy, kafka } => {
            archive::serve(&kafka, &folder.archive, &key, policy, &monitor, &*stop_signal()?)
        }
        Command::Capture(args) => embedded::capture::run(&args),
        Command::MonitorDisk(args) => embedded::disk_monitor::run(&args, &*stop_signal()?),
        Command::Connections(args) => search::command::connections(&args),
        Command::Tree(args) => search::command::tree(&args),
        Command::Export(args) => export::command::run(&args),
        Command::Histogram(args) => histogram::command::run(&args),
        Command::Serve(args) => console::serve(&args),
        Command::Token(args) => console::tokens::run(&args),
        Command::Wireshark(folder) => wireshark::install(folder.existing()?),
        Command::Extcap(args) => wireshark::extcap::run(&args),
        Command::Index { folder, rebuild } => index::run(folder.existing()?, rebuild),
        Command::Status { folder, host, period, json } => {
            status::report(folder.existing()?, host.as_ref(), period.checked()?, |status| {
                if json { out(serde_json::to_string(&status)?) } else { status.lines().iter().try_for_each(out) }
            })
        }
        Command::Verify { folder, host, trust, heads, kafka } => {
            let mut known = Heads::new();
            for found in heads.iter().map(|file| heads::from_file(file)).chain(kafka.iter().map(heads::from_topic)) {
                found?.into_iter().for_each(|(host, heads)| known.entry(host).or_default().extend(heads));
            }
            print_verdict(&verify::verify(folder.existing()?, host.as_ref(), trust.read()?.as_deref(), &known)?)
        }
        Command::Replay(args) => replay::run(&args, &*stop_signal()?),
        Command::Heads(folder) => heads::lines(&heads::from_archive(folder.existing()?)?).try_for_each(out),
        Command::Hold { folder, key, release: Some(id), .. } => hold::release(folder.existing()?, &key, &id),
        Command::Hold { folder, key, host: Some(host), period, reason, .. } => {
            out(hold::place_with_key(folder.existing()?, &key, &host, period.checked()?, reason)?)
        }
        Command::Hold { folder, .. } => hold::read_all(folder.existing()?)?.iter().try_for_each(out),
        Command::Expire { folder, key, policy } => {
            ensure!(policy.is_set(), "there is no policy: give --max-age or --max-size");
            let expired = Retention::new(&Chains::open(folder.existing()?, &key)?, policy)?
                .enforce(jiff::Timestamp::now(), false)?;
            index::update_if_present(&folder.archive)?;
            out(format_args!("expired {expired} manifests, with their files"))
        }
        Command::RotateKey { folder, key, lost } => {
            seal::signer::rotate(&std::path::absolute(folder.existing()?)?, &key, lost)
        }
        Command::Adopt { folder, key } => {
            out(format_args!("adopted {} files", seal::adopt::adopt(&Chains::open(folder.existing()?, &key)?)?))
        }
        Command::Drain(kafka) => drain::wait(&kafka),
        Command::Topics(args) => topics::run(&args),
        Command::Hosts(command) => hosts::run(command),
        Command::WriteManual { share } => pidcap_service::manual::write(Command::command(), &share),
    }
}

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            if error.downcast_ref::<io::Error>().is_none_or(|cause| cause.kind() != io::ErrorKind::BrokenPipe) {
                say!("pidcap: {error:#}");
            }
            ExitCode::FAILURE
        }
    }
}
