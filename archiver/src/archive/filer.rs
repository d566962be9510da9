//! Pairs attributions with their batches and hands them to their runs, for the service and for a replay alike.

use std::{collections::hash_map::Entry, sync::atomic::AtomicBool};

use anyhow::{Result, anyhow};
use foldhash::HashMap;
use pidcap_kafka::KafkaArgs;
use pidcap_schemas::{Attribution, Header, HostName, Names, Position, Record, Rejection, attribution::Kind};

use super::{
    batch::Batch,
    fetch::{Fetcher, Outcome},
    metrics::METRICS,
    rejects::Rejects,
    run::Run,
    store::Store,
};
use crate::{
    client::Fetched,
    seal::{counts::Lost, manifest::Then},
    survey::RunId,
};

/// The enricher cuts a silent run long before this. It is for a run whose last attribution was unreadable.
const ABANDONED_AFTER_MS: i64 = 3_600_000;

/// In each partition. One host must not use up the files and the memory that all hosts need.
const RUNS_OF_A_HOST_MAX: usize = 64;

pub enum Message {
    Rejected(Rejection),
    Names(HostName, Header, Box<Names>),
    Cut(HostName, Header),
}

impl Message {
    pub fn read(record: &Fetched) -> Self {
        let read = || match Attribution::read(record.value.clone())? {
            Attribution { kind: Some(Kind::Rejection(rejection)), .. } => Ok(Self::Rejected(rejection)),
            Attribution { header: Some(header), kind: Some(Kind::Names(names)), .. } => {
                Ok(Self::Names(header.host.parse()?, header, names))
            }
            Attribution { header: Some(header), kind: Some(Kind::Cut(_)), .. } => {
                Ok(Self::Cut(header.host.parse()?, header))
            }
            _ => Err(anyhow!("it lacks its header or its content")),
        };
        read().unwrap_or_else(|reason| Self::Rejected(rejection(record, &reason)))
    }
}

fn rejection(record: &Fetched, reason: &anyhow::Error) -> Rejection {
    Rejection {
        topic: Attribution::TOPIC.to_owned(),
        position: Some(Position { partition: record.partition as u32, offset: record.offset as u64 }),
        reason: format!("{reason:#}"),
        record: record.value.clone(),
        unauthorized: false,
    }
}

#[derive(Default)]
struct Partition<'a> {
    next_offset: i64,
    /// Time in which records came, so that an enricher that is down makes no run look abandoned.
    busy_ms: i64,
    appended_ms: i64,
    /// Each with the `busy_ms` at which it was last heard.
    runs: HashMap<RunId, (Run<'a>, i64)>,
}

impl<'a> Partition<'a> {
    fn run(&mut self, store: &Store<'a>, id: &RunId) -> Result<&mut Run<'a>> {
        if !self.runs.contains_key(id) {
            let siblings = || self.runs.iter().filter(|(other, _)| other.0 == id.0);
            let stalest =
                siblings().min_by_key(|((_, run), (_, heard_ms))| (*heard_ms, *run)).map(|(other, _)| other.clone());
            if let Some(stalest) = stalest.filter(|_| siblings().count() >= RUNS_OF_A_HOST_MAX) {
                self.close(&stalest, Then::FellSilent)?;
            }
        }
        let (run, heard_ms) = match self.runs.entry(id.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert((Run::resume(store.run(&id.0, id.1))?, 0)),
        };
        *heard_ms = self.busy_ms;
        Ok(run)
    }

    fn close(&mut self, id: &RunId, then: Then) -> Result<()> {
        self.runs.remove(id).map_or(Ok(()), |(run, _)| run.close(then))
    }
}

pub struct Filer<'a> {
    store: &'a Store<'a>,
    rejects: Rejects,
    fetcher: Fetcher<'a>,
    partitions: HashMap<i32, Partition<'a>>,
}

impl<'a> Filer<'a> {
    pub fn new(store: &'a Store<'a>, kafka: &'a KafkaArgs, stopping: &'a AtomicBool) -> Result<Self> {
        // Each host has a file open.
        rlimit::increase_nofile_limit(u64::MAX)?;
        let (rejects, fetcher) = (Rejects::open(store.root()), Fetcher::new(kafka, stopping));
        Ok(Self { store, rejects, fetcher, partitions: HashMap::default() })
    }

    /// Fails only if the archive cannot be written. What is wrong with a record is its own problem.
    pub fn take(&mut self, message: Message, record: &Fetched) -> Result<()> {
        let partition = self.partitions.entry(record.partition).or_default();
        partition.next_offset = record.offset;
        partition.busy_ms += record.appended_ms.saturating_sub(partition.appended_ms).clamp(0, 1000);
        partition.appended_ms = record.appended_ms;
        match message {
            Message::Rejected(rejection) => self.rejects.set_aside(&rejection)?,
            Message::Cut(host, header) => {
                let id = (host, header.run);
                if partition.run(self.store, &id)?.is_at(header.sequence) {
                    partition.close(&id, Then::FellSilent)?;
                }
            }
            Message::Names(host, header, names) => {
                METRICS.hear(&host, record.appended_ms / 1000);
                let id = (host, header.run);
                let (run, mut then) = (partition.run(self.store, &id)?, Then::Stopped);
                if run.wants(header.sequence) {
                    METRICS.count_names(&names);
                    let batch = match self.fetcher.fetch(names.batch.unwrap_or_default())? {
                        Outcome::Found(value) => Batch::pair(&header, *names, value),
                        Outcome::Expired => Batch::stand_in(&header, *names),
                        Outcome::Missing => Err(anyhow!("Kafka does not hold its batch of packets")),
                        Outcome::Stopping => return Ok(()),
                    };
                    match batch {
                        Ok(batch) => {
                            let Some(missing) = missing_before(&batch, run, &self.fetcher) else { return Ok(()) };
                            then = if batch.died { Then::Died } else { then };
                            METRICS.read_bytes.inc_by(batch.block.len() as u64);
                            run.add(batch, missing, record.offset)?;
                        }
                        Err(reason) => self.rejects.set_aside(&rejection(record, &reason))?,
                    }
                }
                if header.end && !run.wants(header.sequence) && run.is_at(header.sequence) {
                    partition.close(&id, then)?;
                }
            }
        }
        partition.next_offset += 1;
        Ok(())
    }

    pub fn seal_abandoned(&mut self) -> Result<()> {
        for Partition { runs, busy_ms, .. } in self.partitions.values_mut() {
            for (_, (run, _)) in runs.extract_if(|_, (_, heard_ms)| *busy_ms - *heard_ms > ABANDONED_AFTER_MS) {
                run.close(Then::FellSilent)?;
            }
        }
        Ok(())
    }

    /// By partition. Everything before them is in finished files.
    pub fn safe_offsets(&self) -> impl Iterator<Item = (i32, i64)> {
        self.partitions.iter().map(|(&number, Partition { runs, next_offset, .. })| {
            (number, runs.values().filter_map(|(run, _)| run.needed_offset()).min().unwrap_or(*next_offset))
        })
    }

    pub fn discard_unsealed(self) -> Result<()> {
        self.partitions
            .into_values()
            .flat_map(|partition| partition.runs.into_values())
            .try_for_each(|(run, _)| run.discard_unsealed())
    }
}

/// Why the packets between the run's last batch and this one never came. None if told to stop before Kafka could say.
fn missing_before(batch: &Batch, run: &Run, fetcher: &Fetcher) -> Option<Lost> {
    let (tally, mut lost) = (run.tally(), Lost::default());
    let packets = tally.missing_before(batch);
    if packets == 0 || batch.has_expired {
        return Some(Lost { expired: packets, ..lost });
    }
    if fetcher.first_offset(batch.position.partition)? > tally.offset.map_or(0, |offset| offset + 1) {
        lost.expired = packets;
    } else if batch.died {
        lost.probe_died = packets;
    } else {
        lost.malformed = packets;
    }
    Some(lost)
}
