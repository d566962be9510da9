//! Finds how far the records of a partition have been consumed and sealed, and so may be deleted.

use std::{ops::Range, path::Path};

use anyhow::{Context, Result};
use foldhash::HashMap;
use pidcap_kafka::{ANSWER_TIMEOUT, KafkaArgs};
use pidcap_schemas::{Attribution, HostName, PacketBatch, ProcessBatch, Record, attribution::Kind, packet};
use rdkafka::{Offset, TopicPartitionList, consumer::Consumer as _};

use crate::{
    archive,
    client::{self, Consumer, Fetched},
    hosts::Register,
    survey::RunId,
};

/// Batches that are this much older than the archiver's position are sealed, and need not be read. The job holds a
/// batch for 10 minutes at most, and the archiver seals a silent run after an hour.
const SETTLED_AGE_MS: i64 = 2 * 3_600_000;

/// Every packet record of a partition before this offset, and so before this time, is sealed.
pub struct SealedBoundary {
    pub offset: i64,
    pub time_ms: i64,
}

pub struct Progress<'a> {
    kafka: &'a KafkaArgs,
    archive_directory: &'a Path,
    /// In the archivers' group, for its committed offsets. It reads records too, and commits nothing.
    archiver_client: Consumer,
    enricher_client: Consumer,
}

fn select_partition(topic: &str, partition: i32, offset: Offset) -> Result<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    list.add_partition_offset(topic, partition, offset)?;
    Ok(list)
}

/// None if the only partition in `list` has no numeric offset.
fn get_only_offset(list: &TopicPartitionList) -> Result<Option<i64>> {
    let element = list.elements().pop().context("Kafka's answer has no partition")?;
    element.error()?;
    Ok(element.offset().to_raw().filter(|offset| *offset >= 0))
}

impl<'a> Progress<'a> {
    pub fn new(kafka: &'a KafkaArgs, archive_directory: &'a Path) -> Result<Self> {
        let archiver_client = client::consumer(&kafka.with("fetch.min.bytes", "1"))?;
        let enricher_client = client::consumer(&kafka.with("group.id", client::ENRICHERS))?;
        Ok(Self { kafka, archive_directory, archiver_client, enricher_client })
    }

    pub fn list_partitions(&self, topic: &str) -> Result<Vec<i32>> {
        client::partitions(self.kafka, &self.archiver_client, topic)
    }

    pub fn fetch_offset_range(&self, topic: &str, partition: i32) -> Result<Range<i64>> {
        let (first, end) = self.archiver_client.fetch_watermarks(topic, partition, ANSWER_TIMEOUT)?;
        Ok(first..end)
    }

    /// The offset from which the topic's consumer would resume. None for a topic that no part of the stack reads.
    fn fetch_committed_offset(&self, topic: &str, partition: i32) -> Result<Option<i64>> {
        let consumer = match topic {
            Attribution::TOPIC => &self.archiver_client,
            PacketBatch::TOPIC | ProcessBatch::TOPIC => &self.enricher_client,
            _ => return Ok(None),
        };
        let committed =
            consumer.committed_offsets(select_partition(topic, partition, Offset::Invalid)?, ANSWER_TIMEOUT)?;
        Ok(Some(get_only_offset(&committed)?.unwrap_or(0)))
    }

    /// The offset before which all records are both consumed and older than `time_ms`.
    pub fn find_consumed_offset(&self, topic: &str, partition: i32, time_ms: i64) -> Result<i64> {
        // The end is read first, so that it does not cover records that arrive during the lookup.
        let end = self.fetch_offset_range(topic, partition)?.end;
        let query = select_partition(topic, partition, Offset::Offset(time_ms.max(0)))?;
        let offset = get_only_offset(&self.archiver_client.offsets_for_times(query, ANSWER_TIMEOUT)?)?.unwrap_or(end);
        Ok(self.fetch_committed_offset(topic, partition)?.map_or(offset, |committed| committed.min(offset)))
    }

    fn read_if_present(&self, topic: &str, partition: i32, offset: i64) -> Result<Option<Fetched>> {
        let position = (topic, partition, Offset::Offset(offset));
        let is_present = self.fetch_offset_range(topic, partition)?.contains(&offset);
        is_present.then(|| client::read_one(self.kafka, &self.archiver_client, position, ANSWER_TIMEOUT)).transpose()
    }

    /// When the batch that the archiver last committed was appended, if Kafka still holds it.
    fn find_archiver_time_ms(&self, partition: i32) -> Result<Option<i64>> {
        let committed = self.fetch_committed_offset(Attribution::TOPIC, partition)?.unwrap_or(0);
        let Some(record) = self.read_if_present(Attribution::TOPIC, partition, committed - 1)? else { return Ok(None) };
        let Ok(Attribution { kind: Some(Kind::Names(names)), .. }) = Attribution::read(record.value) else {
            return Ok(None);
        };
        let Some(position) = names.batch.filter(|position| position.partition == partition as u32) else {
            return Ok(None);
        };
        Ok(self.read_if_present(PacketBatch::TOPIC, partition, position.offset as i64)?.map(|batch| batch.appended_ms))
    }

    /// Stops at the first packet record that is not sealed, or that was appended at `cutoff_ms` or later.
    pub fn find_sealed_boundary(&self, partition: i32, cutoff_ms: i64) -> Result<SealedBoundary> {
        let topic = PacketBatch::TOPIC;
        let available = self.fetch_offset_range(topic, partition)?;
        let consumed_offset = self.find_consumed_offset(topic, partition, cutoff_ms)?;
        let mut offset = available.start;
        if let Some(archiver_time_ms) = self.find_archiver_time_ms(partition)? {
            let settled_ms = cutoff_ms.min(archiver_time_ms - SETTLED_AGE_MS);
            offset = offset.max(self.find_consumed_offset(topic, partition, settled_ms)?);
        }
        let register = Register::read(self.kafka)?;
        let mut sealed_sequences: HashMap<RunId, u64> = HashMap::default();
        let mut time_ms = cutoff_ms;
        self.archiver_client.assign(&select_partition(topic, partition, Offset::Offset(offset))?)?;
        while offset < available.end {
            let record = client::await_record(self.kafka, &self.archiver_client, ANSWER_TIMEOUT)?;
            let is_pending = identify_batch(&record, &register).is_some_and(|(run, sequence)| {
                let read_cursor =
                    |(host, run): &RunId| archive::read_sealed_sequence(self.archive_directory, host, *run);
                sequence > *sealed_sequences.entry(run).or_insert_with_key(read_cursor)
            });
            if is_pending || record.offset >= consumed_offset {
                time_ms = time_ms.min(record.appended_ms);
                break;
            }
            offset = record.offset + 1;
        }
        self.archiver_client.unassign()?;
        Ok(SealedBoundary { offset, time_ms })
    }
}

/// The run and sequence number of a batch. None for a record that the job rejects or wrote itself.
fn identify_batch(record: &Fetched, register: &Register) -> Option<(RunId, u64)> {
    let batch = PacketBatch::read(record.value.clone()).ok().filter(|batch| batch.cut.is_none())?;
    let header = batch.header?;
    let host: HostName = header.host.parse().ok()?;
    let is_admitted = packet::unpack(&batch.packets).is_ok() && register.admits(&host, PacketBatch::TOPIC, record);
    is_admitted.then_some(((host, header.run), header.sequence))
}
