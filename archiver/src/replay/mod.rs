//! `pidcap replay`: regenerates evidence from the two source topics. It publishes nothing and commits nothing.

mod compare;
mod extent;
mod job;
mod plan;

use std::{
    ops::Range,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use indicatif::{ProgressBar, ProgressStyle};
use pidcap_kafka::{KafkaArgs, say};
use pidcap_schemas::{HostName, PacketBatch, Record};

use crate::{
    archive::{Filer, Message, Store},
    client::Fetched,
    disk, out,
    seal::{chain::Chains, manifest, signer::KeyArgs, verify::TrustArgs},
    times::{self, MINUTE_NS, Period, minute_of},
};
use compare::Verdict;
use extent::Extents;
use job::{Job, JobArgs};
use plan::Plan;
pub use plan::describe_reach;

#[derive(clap::Args)]
pub struct Args {
    /// A new or empty folder for the regenerated evidence
    #[arg(long, value_name = "NEW", required_unless_present = "compare")]
    archive: Option<PathBuf>,
    /// Only this host
    #[arg(long, value_name = "NAME")]
    host: Option<HostName>,
    #[command(flatten)]
    period: Period,
    /// Say which of this archive's files match the replay's
    #[arg(long, value_name = "ARCHIVE")]
    compare: Option<PathBuf>,
    #[command(flatten)]
    trust: TrustArgs,
    #[command(flatten)]
    key: KeyArgs,
    #[command(flatten)]
    kafka: KafkaArgs,
    #[command(flatten)]
    job: JobArgs,
}

/// Every minute that the period touches.
fn minutes(period: Period) -> Range<u64> {
    let first = minute_of(period.start());
    first..period.to.map_or(u64::MAX, |to| (minute_of(to - jiff::SignedDuration::from_nanos(1)) + 1).max(first + 1))
}

fn time_of(minute: u64) -> jiff::Timestamp {
    times::utc(minute.saturating_mul(MINUTE_NS))
}

pub fn run(args: &Args, stopping: &AtomicBool) -> Result<()> {
    let (minutes, trusted) = (minutes(args.period.checked()?), args.trust.read()?);
    let scratch = disk::create_private_temporary_directory(&std::env::temp_dir())?;
    let (folder, key) = match &args.archive {
        Some(folder) => (folder.clone(), args.key.clone()),
        None => (scratch.path().join("archive"), KeyArgs { key: Some(scratch.path().join("key")) }),
    };
    args.compare.iter().try_for_each(|archive| crate::must_be_archive(archive))?;
    let is_empty = disk::entries(&folder)
        .with_context(|| disk::unwritable(&folder))?
        .iter()
        .all(|path| path.ends_with("lost+found"));
    ensure!(is_empty, "{folder:?} is not empty, and evidence is never overwritten: give --archive a new folder");
    let within = std::path::absolute(&folder)?.ancestors().any(|above| above.join(crate::seal::chain::FOLDER).is_dir());
    ensure!(!within, "{folder:?} is inside an archive: give --archive a folder elsewhere");

    let plan = Plan::make(&args.kafka, args.host.as_ref(), &minutes)?;
    let chains = Chains::open(&folder, &key)?;
    let extents = file_all(args, &plan, Store::for_replay(&chains, minutes.clone()), stopping)?;
    let lacks_a_part = name_what_is_lacking(&plan, &extents, &minutes, args.host.is_some());
    let files = count_packet_files(&folder)?;
    if args.archive.is_some() {
        say!("pidcap: wrote {files} packet files to {folder:?}");
    }

    if let Some(archive) = &args.compare {
        let findings =
            compare::compare((archive, trusted.as_deref()), &folder, args.host.as_ref(), &minutes, &extents)?;
        findings.iter().try_for_each(out)?;
        let count = |is_it: fn(Verdict) -> bool| findings.iter().filter(|finding| is_it(finding.verdict)).count();
        out(format_args!("{} of {} files match", count(|verdict| verdict == Verdict::Match), findings.len()))?;
        let faults = count(Verdict::is_fault);
        ensure!(faults == 0, "{faults} files of {archive:?} are not what the topics give: see above");
    }
    let is_bounded = args.period.from.is_some() || args.period.to.is_some();
    ensure!(!(lacks_a_part && args.period.from.is_some()), "Kafka no longer holds all of that period: see above");
    let asked = if is_bounded { "in that period: check --from, --to and --host" } else { "of that host: check --host" };
    let found_any =
        !disk::hosts(&folder)?.is_empty() || extents.values().any(|extent| minutes.contains(&extent.minute));
    ensure!(found_any || !(is_bounded || args.host.is_some()), "Kafka holds nothing {asked}");
    Ok(())
}

fn count_packet_files(root: &Path) -> Result<usize> {
    let mut count = 0;
    for host in disk::hosts(root)? {
        count += manifest::paths(&root.join(host.as_str()))?
            .iter()
            .filter(|path| path.with_extension("pcapng").exists())
            .count();
    }
    Ok(count)
}

fn file_all(args: &Args, plan: &Plan, store: Store, stopping: &AtomicBool) -> Result<Extents> {
    let batches = || plan.spans.iter().filter(|span| span.topic == PacketBatch::TOPIC);
    let mut reached: HashMap<_, _> = batches().map(|span| (span.partition as u32, span.offsets.start as u64)).collect();
    let total: i64 = batches().map(|span| span.offsets.end - span.offsets.start).sum();
    let mut extents = Extents::new();
    if total == 0 {
        return Ok(extents);
    }
    let style = ProgressStyle::with_template("{wide_bar} {percent}% of {human_len} batches, {eta} left")?;
    let bar = ProgressBar::new(total as u64).with_style(style);
    bar.tick();
    let mut job = Job::start(&args.job, &args.kafka, args.host.as_ref(), &plan.spans)?;
    let (mut filer, mut waiting) = (Filer::new(&store, &args.kafka, stopping)?, plan.runs.clone());
    let may_stop_early = args.period.to.is_some() && !waiting.is_empty();
    while !(may_stop_early && waiting.is_empty())
        && let Some(value) = job.next_attribution()?
    {
        let record = Fetched { partition: 0, offset: 0, appended_ms: 0, value };
        let message = Message::read(&record);
        match &message {
            Message::Names(host, header, names) => {
                let (id, batch) = ((host.clone(), header.run), names.batch.unwrap_or_default());
                if header.end
                    || waiting
                        .get(&id)
                        .copied()
                        .flatten()
                        .is_some_and(|passed_ns| header.complete_before_ns > passed_ns)
                {
                    waiting.remove(&id);
                }
                extents.entry(id).or_default().follow(header, names);
                if let Some(reached) = reached.get_mut(&batch.partition).filter(|reached| **reached <= batch.offset) {
                    bar.inc(batch.offset + 1 - std::mem::replace(reached, batch.offset + 1));
                }
            }
            Message::Cut(host, header) => {
                drop(extents.entry((host.clone(), header.run)).and_modify(|extent| extent.is_closed = true))
            }
            Message::Rejected(_) => {}
        }
        filer.take(message, &record).map_err(disk::blame(store.root()))?;
        ensure!(!stopping.load(Relaxed), "stopped before the end: remove {:?}, and replay again", store.root());
    }
    bar.finish_and_clear();
    filer.discard_unsealed()?;
    Ok(extents)
}

/// Returns whether retention has taken any of the period.
fn name_what_is_lacking(plan: &Plan, extents: &Extents, minutes: &Range<u64>, is_one_host: bool) -> bool {
    let mut lacks_a_part = false;
    // Brokers' times say little of a host whose clock is wrong, or whose records came late from its spool.
    let begins_earlier =
        is_one_host && extents.values().any(|extent| extent.first_minute.is_some_and(|first| first < minutes.start));
    if let Some(since) = plan.held_since.filter(|since| !begins_earlier && minute_of(*since) >= minutes.start) {
        say!("pidcap: Kafka no longer holds all that was published before {since:.0}");
        lacks_a_part = true;
    }
    for (id @ (host, run), extent) in extents {
        if extent.partial_before() > minutes.start && (plan.runs.contains_key(id) || plan.held_since.is_some()) {
            let until = time_of(extent.partial_before());
            say!(
                "pidcap: {host}, run {run:016x}: Kafka lacks packets or facts before {until}, so files of that time are partial"
            );
            lacks_a_part = true;
        }
        if !extent.is_closed && minutes.contains(&extent.minute) {
            say!(
                "pidcap: {host}, run {run:016x}: the minute from {} is unfinished, and left out",
                time_of(extent.minute)
            );
        }
    }
    lacks_a_part
}
