//! `pidcap monitor-disk`, a part of the embedded back end: fits the topics to the disk, and restarts the parts that a
//! full disk has ended.
//!
//! The broker holds probes back before the stack's own data fills the disk (`DiskSpaceAuthorizer`). Another program
//! can still fill it. A reserve file then gives Kafka the space to start, so that its topics can shrink.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::Result;
use pidcap_kafka::{KafkaArgs, say};
use rustix::fs::{FallocateFlags, fallocate};

use super::{find_script, trim::Trimmer};
use crate::{archive::pause, disk, replay};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const TRIM_INTERVAL: Duration = Duration::from_secs(1);
const REPORT_INTERVAL: Duration = Duration::from_secs(60);
const RECOVERY_INTERVAL: Duration = Duration::from_secs(5);
/// A part may exit this long after the write that failed.
const RECOVERY_WINDOW: Duration = Duration::from_secs(60);
/// With less free space than this, the disk counts as full.
const FULL_BYTES: u64 = 4 << 20;
const RESERVE_BYTES: u64 = 12 << 20;
/// The reserve is created again only with this much free space, so that it does not itself fill the disk.
const RESERVE_RESTORE_BYTES: u64 = 8 * RESERVE_BYTES;

#[derive(clap::Args)]
pub struct Args {
    /// The stack's directory
    #[arg(long, value_name = "DIR")]
    dir: PathBuf,
    /// The free space that the broker keeps beyond what sealing needs
    #[arg(long, value_name = "BYTES")]
    margin_bytes: u64,
    #[command(flatten)]
    kafka: KafkaArgs,
}

pub fn run(args: &Args, stopping: &AtomicBool) -> Result<()> {
    let trimmer = Trimmer::new(&args.kafka, &args.dir, args.margin_bytes);
    // On a thread of its own, since its requests wait for a broker that may be down.
    let kafka = args.kafka.clone();
    std::thread::spawn(move || trim_repeatedly(&trimmer, &kafka));
    recover_repeatedly(&args.dir, stopping)
}

fn trim_repeatedly(trimmer: &Trimmer, kafka: &KafkaArgs) {
    let mut last_report: Option<Instant> = None;
    loop {
        let outcome = trimmer.trim();
        if !matches!(outcome, Ok(false)) && last_report.is_none_or(|time| time.elapsed() >= REPORT_INTERVAL) {
            last_report = Some(Instant::now());
            match outcome.and_then(|_| replay::describe_reach(kafka)) {
                Ok(reach) => say!("pidcap: shrank the topics to fit the disk; {}", reach.unwrap_or_default()),
                Err(error) => say!("pidcap: cannot shrink the topics: {error:#}"),
            }
        }
        std::thread::sleep(TRIM_INTERVAL);
    }
}

fn recover_repeatedly(stack_directory: &Path, stopping: &AtomicBool) -> Result<()> {
    let reserve_file = stack_directory.join("private/reserve");
    let mut recover = Command::new(find_script("stack")?);
    recover.args(["recover", "--dir"]).arg(stack_directory);
    let mut last_failure: Option<Instant> = None;
    let mut last_recovery: Option<Instant> = None;
    while !stopping.load(Relaxed) {
        let free_bytes = disk::get_free_bytes(stack_directory)?;
        if free_bytes < FULL_BYTES {
            // Best effort: it is already gone if the disk stays full.
            let _ = fs::remove_file(&reserve_file);
            last_failure = Some(Instant::now());
        } else if last_failure.is_some_and(|time| time.elapsed() < RECOVERY_WINDOW) {
            if last_recovery.is_none_or(|time| time.elapsed() >= RECOVERY_INTERVAL) {
                if !recover.status().is_ok_and(|status| status.success()) {
                    last_failure = Some(Instant::now());
                }
                last_recovery = Some(Instant::now());
            }
        } else if free_bytes > RESERVE_RESTORE_BYTES && !reserve_file.exists() {
            // Best effort: on a file system without fallocate, recovery waits until someone frees space.
            let _ = File::create(&reserve_file).map(|file| fallocate(file, FallocateFlags::empty(), 0, RESERVE_BYTES));
        }
        pause(POLL_INTERVAL, stopping, || false);
    }
    Ok(())
}
