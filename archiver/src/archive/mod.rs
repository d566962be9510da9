//! `pidcap archive`: files what the enricher publishes, and commits what is in finished files.

mod batch;
mod comments;
mod connections;
pub mod cursor;
mod fetch;
mod filer;
mod metrics;
mod pcapng;
mod processes;
mod recovery;
mod rejects;
mod run;
mod run_list;
mod segment;
mod source;
mod store;
mod tally;
#[cfg(test)]
pub mod testing;
mod watch;

use std::{
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::Result;
use pidcap_kafka::{KafkaArgs, say};
use pidcap_schemas::{Attribution, ChainHead, PacketBatch, Record};
use pidcap_service::monitor::{MonitorArgs, report_health};
use rdkafka::{
    Offset, TopicPartitionList,
    consumer::{CommitMode, Consumer as _},
    error::RDKafkaErrorCode,
};

use crate::{
    client::{self, Consumer, POLL},
    disk,
    index::follower::{self, News},
    retention::{Policy, Retention, hold::HoldSigner},
    seal::{
        chain::{self, Chains},
        heads::Announcer,
        signer::KeyArgs,
    },
};
pub use cursor::{CURSORS, read_sealed_sequence};
pub use filer::{Filer, Message};
pub use pcapng::snaplen_rule;
pub use rejects::FOLDER as REJECTED;
use store::Overtaken;
pub use store::Store;
use watch::Watch;

const COMMIT_PERIOD: Duration = Duration::from_millis(500);
const REJOIN_MAX: Duration = Duration::from_secs(30);
const RETENTION_PERIOD: Duration = Duration::from_secs(5);
const WATCH_PERIOD: Duration = Duration::from_secs(15);
/// A full disk is tried again once it has this much more room, or after this long.
const ROOM_BYTES: u64 = 1 << 20;
const FULL_DISK_RETRY: Duration = Duration::from_secs(30);

pub fn serve(
    kafka: &KafkaArgs,
    folder: &Path,
    key: &KeyArgs,
    policy: Policy,
    monitor: &MonitorArgs,
    stopping: &AtomicBool,
) -> Result<()> {
    monitor.start()?;
    let consumer = client::consumer(kafka)?;
    for topic in [Attribution::TOPIC, PacketBatch::TOPIC, ChainHead::TOPIC] {
        client::partitions(kafka, &consumer, topic)?;
    }
    drop(consumer);
    let mut chains = Chains::open(folder, key)?;
    for host in chain::list_all_hosts(&chains.root)? {
        if let Err(error) = chains.repair_head(&host).and_then(|()| recovery::repair_cursors(&chains, &host)) {
            say!("pidcap: cannot repair the state files of {host}: {error:#}");
        }
    }
    chains.announcer = Some(Announcer::start(kafka, &chains.root)?);
    chains.news = Some(News::default());
    let has_ended = AtomicBool::new(false);
    let retention = policy.is_set().then(|| Retention::new(&chains, policy)).transpose()?;
    let watch = monitor.metrics.map(|_| Watch::new(kafka, &chains.root)).transpose()?;
    std::thread::scope(|scope| {
        // Retention signs new holds before each round.
        match retention {
            Some(retention) => scope.spawn(|| keep_expiring(retention, stopping)),
            None => scope.spawn(|| keep_signing_holds(HoldSigner::new(&chains), stopping)),
        };
        watch.map(|watch| scope.spawn(move || keep_measuring(&watch, stopping)));
        chains.news.as_ref().map(|news| scope.spawn(|| follower::keep_following(&chains.root, news, &has_ended)));
        scope.spawn(|| follower::keep_sweeping(&chains.root, stopping));
        let outcome = outlast_setbacks(kafka, &Store::live(&chains), stopping);
        stopping.store(true, Relaxed);
        has_ended.store(true, Relaxed);
        outcome
    })
}

fn keep_signing_holds(mut signer: HoldSigner, stopping: &AtomicBool) {
    while !stopping.load(Relaxed) {
        signer.sign_new_holds();
        pause(RETENTION_PERIOD, stopping, || false);
    }
}

fn keep_expiring(mut retention: Retention, stopping: &AtomicBool) {
    while !stopping.load(Relaxed) {
        match retention.enforce(jiff::Timestamp::now(), true) {
            Ok(0) => {}
            Ok(expired) => say!("pidcap: expired {expired} manifests, with their files"),
            Err(error) => say!("pidcap: cannot expire: {error:#}"),
        }
        pause(RETENTION_PERIOD, stopping, || false);
    }
}

fn keep_measuring(watch: &Watch, stopping: &AtomicBool) {
    let mut has_failed = false;
    while !stopping.load(Relaxed) {
        let outcome = watch.measure();
        if let (Err(error), false) = (&outcome, has_failed) {
            say!("pidcap: cannot measure the lag: {error:#}");
        }
        has_failed = outcome.is_err();
        pause(WATCH_PERIOD, stopping, || false);
    }
}

pub fn pause(longest: Duration, stopping: &AtomicBool, is_over: impl Fn() -> bool) {
    let began = Instant::now();
    while began.elapsed() < longest && !stopping.load(Relaxed) && !is_over() {
        std::thread::sleep(POLL);
    }
}

/// What is not sealed is not committed, so to start again as after a crash loses nothing.
fn outlast_setbacks(kafka: &KafkaArgs, store: &Store, stopping: &AtomicBool) -> Result<()> {
    let root = store.root();
    let free_bytes = || disk::get_free_bytes(root).unwrap_or(0);
    while !stopping.load(Relaxed) {
        match consume(kafka, store, stopping) {
            Err(error) if error.is::<Overtaken>() => say!("pidcap: {error}; starting again from what is sealed"),
            Err(error) if disk::is_full(&error) => {
                report_health(Some("the disk is full"));
                let needed = free_bytes() + ROOM_BYTES;
                say!(
                    "pidcap: the disk of {root:?} is full: nothing is archived or committed, and Kafka keeps it until there is room"
                );
                pause(FULL_DISK_RETRY, stopping, || free_bytes() >= needed);
            }
            other => other?,
        }
    }
    Ok(())
}

/// Returns when told to stop, or when its consumer must be replaced.
fn consume(kafka: &KafkaArgs, store: &Store, stopping: &AtomicBool) -> Result<()> {
    let (consumer, blame) = (client::consumer(kafka)?, disk::blame(store.root()));
    consumer.context().complaints.print_as("pidcap");
    consumer.subscribe(&[Attribution::TOPIC])?;
    let (mut filer, mut committed, mut tried) =
        (Filer::new(store, kafka, stopping)?, TopicPartitionList::new(), Instant::now());
    while !stopping.load(Relaxed) {
        let record = client::poll(&consumer)?;
        if consumer.context().take_rebalance() {
            filer = Filer::new(store, kafka, stopping)?;
            say!("pidcap: archiving {} partitions to {:?}", consumer.assignment()?.count(), store.root());
        }
        if let Some(record) = record {
            filer.take(Message::read(&record), &record).map_err(&blame)?;
        }
        if tried.elapsed() >= COMMIT_PERIOD {
            filer.seal_abandoned().map_err(&blame)?;
            commit(&consumer, &filer, &mut committed)?;
            tried = Instant::now();
            consumer.context().complaints.fail_if_denied(RDKafkaErrorCode::GroupAuthorizationFailed)?;
            report_health((!consumer.context().is_in_group()).then_some("not in its consumer group"));
            // After a broker's restart, librdkafka may be fenced, and give up for good, or never get back into its group.
            let fatal = consumer.client().fatal_error().map(|(_, reason)| reason);
            let is_left_out = || consumer.context().outside_group_for() > REJOIN_MAX;
            if let Some(reason) =
                fatal.or_else(|| is_left_out().then(|| format!("not in the group for {REJOIN_MAX:?}")))
            {
                say!("pidcap: Kafka: {reason}; joining again");
                return Ok(());
            }
        }
    }
    commit(&consumer, &filer, &mut committed)
}

/// A commit that fails costs only a longer re-read, and is tried again.
fn commit(consumer: &Consumer, filer: &Filer, committed: &mut TopicPartitionList) -> Result<()> {
    let mut offsets = TopicPartitionList::new();
    for (partition, offset) in filer.safe_offsets() {
        offsets.add_partition_offset(Attribution::TOPIC, partition, Offset::Offset(offset))?;
    }
    if offsets.count() > 0 && offsets != *committed {
        match consumer.commit(&offsets, CommitMode::Sync) {
            Ok(()) => *committed = offsets,
            Err(error) => consumer.context().complaints.note(&error.to_string()),
        }
    }
    Ok(())
}
