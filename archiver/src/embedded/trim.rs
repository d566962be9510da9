//! Deletes the embedded broker's oldest records when its topics outgrow their share of the disk.
//! Only records that the job and the archiver have finished with are deleted.

use std::{
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::Result;
use futures_executor::block_on;
use pidcap_kafka::KafkaArgs;
use pidcap_schemas::{Attribution, PacketBatch, ProcessBatch, Record};
use rdkafka::{Offset, TopicPartitionList};

use super::sealed::Progress;
use crate::{disk, topics};

/// The topics may take one part in this many of the space that is theirs or free. That is below the third at which
/// the broker holds probes back, so it does so only for records that are not sealed.
const SHARE_DIVISOR: u64 = 4;

/// Each topic, with how much further back than the packets its records are kept. A replay needs the process snapshot
/// before its first packet, and `drain` needs the attributions of every run whose process events remain.
const TRIMMED_TOPICS: [(&str, Duration); 4] = [
    (PacketBatch::TOPIC, Duration::ZERO),
    (ProcessBatch::TOPIC, Duration::from_secs(3 * 60)),
    (Attribution::TOPIC, Duration::from_secs(4 * 60)),
    (topics::CONNECTIONS, Duration::ZERO),
];

/// A file's time comes from a coarser clock than its last record's.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(20);

/// One of the broker's log files.
struct Segment {
    bytes: u64,
    /// Deleting the packets before this time frees the segment. None for the active one of a partition.
    freed_by: Option<SystemTime>,
}

/// The time before which packets must go for the topics to fit their share of `free_bytes` and their own size.
fn choose_cutoff(segments: &[Segment], free_bytes: u64, now: SystemTime) -> Option<SystemTime> {
    let mut topic_bytes: u64 = segments.iter().map(|segment| segment.bytes).sum();
    let budget_bytes = (topic_bytes + free_bytes) / SHARE_DIVISOR;
    let mut closed: Vec<_> = segments.iter().filter_map(|segment| Some((segment.freed_by?, segment.bytes))).collect();
    closed.sort_unstable();
    let mut cutoff = None;
    for (freed_by, bytes) in closed {
        if topic_bytes <= budget_bytes || freed_by > now {
            break;
        }
        topic_bytes -= bytes;
        cutoff = Some(freed_by);
    }
    cutoff
}

fn list_segments(data_directory: &Path) -> Result<Vec<Segment>> {
    let mut segments = Vec::new();
    for partition_directory in disk::entries(data_directory)? {
        let name = partition_directory.file_name().unwrap_or_default().to_string_lossy();
        let topic = name.rsplit_once('-').map(|(topic, _)| topic);
        let Some((_, extra_age)) = TRIMMED_TOPICS.iter().find(|(trimmed, _)| Some(*trimmed) == topic) else { continue };
        let mut paths = disk::entries(&partition_directory)?;
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "log"));
        paths.sort();
        for path in &paths {
            // The broker may have deleted it since the listing.
            let Some(metadata) = disk::if_present(path.metadata())? else { continue };
            let freed_by = metadata.modified()? + CLOCK_TOLERANCE + *extra_age;
            segments
                .push(Segment { bytes: metadata.len(), freed_by: (paths.last() != Some(path)).then_some(freed_by) });
        }
    }
    Ok(segments)
}

pub struct Trimmer {
    kafka: KafkaArgs,
    data_directory: PathBuf,
    archive_directory: PathBuf,
    margin_bytes: u64,
}

impl Trimmer {
    pub fn new(kafka: &KafkaArgs, stack_directory: &Path, margin_bytes: u64) -> Self {
        Self {
            kafka: kafka.clone(),
            data_directory: stack_directory.join("kafka/data"),
            archive_directory: stack_directory.join("archive"),
            margin_bytes,
        }
    }

    /// Returns whether it deleted records.
    pub fn trim(&self) -> Result<bool> {
        let segments = list_segments(&self.data_directory)?;
        // The broker admits probes again at one and a half margins, so the topics must give way before that.
        let free_bytes = disk::get_free_bytes(&self.data_directory)?.saturating_sub(2 * self.margin_bytes);
        let Some(cutoff) = choose_cutoff(&segments, free_bytes, SystemTime::now()) else { return Ok(false) };
        let deletions = self.plan_deletions(cutoff.duration_since(UNIX_EPOCH)?.as_millis() as i64)?;
        if deletions.count() == 0 {
            return Ok(false);
        }
        let outcomes = block_on(topics::admin(&self.kafka)?.delete_records(&deletions, &topics::options()))?;
        outcomes.elements().iter().try_for_each(|outcome| outcome.error())?;
        Ok(true)
    }

    /// The new first offset of each partition that has records to delete.
    fn plan_deletions(&self, cutoff_ms: i64) -> Result<TopicPartitionList> {
        let progress = Progress::new(&self.kafka, &self.archive_directory)?;
        let mut deletions = TopicPartitionList::new();
        for partition in progress.list_partitions(PacketBatch::TOPIC)? {
            let sealed = progress.find_sealed_boundary(partition, cutoff_ms)?;
            for (topic, extra_age) in TRIMMED_TOPICS {
                if !progress.list_partitions(topic)?.contains(&partition) {
                    continue;
                }
                let offset = if topic == PacketBatch::TOPIC {
                    sealed.offset
                } else {
                    progress.find_consumed_offset(topic, partition, sealed.time_ms - extra_age.as_millis() as i64)?
                };
                if offset > progress.fetch_offset_range(topic, partition)?.start {
                    deletions.add_partition_offset(topic, partition, Offset::Offset(offset))?;
                }
            }
        }
        Ok(deletions)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at_second(second: u64) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs(second)
    }

    /// Closed segments of 10 bytes that are freed at seconds 1 to 4, and an active one.
    fn create_segments() -> Vec<Segment> {
        [Some(3), Some(1), None, Some(4), Some(2)]
            .map(|second| Segment { bytes: 10, freed_by: second.map(at_second) })
            .into()
    }

    #[test]
    fn topics_within_their_share_are_kept() {
        assert_eq!(choose_cutoff(&create_segments(), 150, at_second(9)), None);
    }

    #[test]
    fn only_the_oldest_excess_is_deleted() {
        assert_eq!(choose_cutoff(&create_segments(), 70, at_second(9)), Some(at_second(2)));
    }

    #[test]
    fn a_full_disk_takes_every_closed_segment() {
        assert_eq!(choose_cutoff(&create_segments(), 0, at_second(9)), Some(at_second(4)));
    }

    #[test]
    fn the_cutoff_is_never_in_the_future() {
        assert_eq!(choose_cutoff(&create_segments(), 0, at_second(3)), Some(at_second(3)));
    }
}
