//! Finds the spans of the two source topics that a replay must read.
//! Evidence is dated by hosts' clocks and topics by brokers', and a spool can put days between the two. So the
//! process topic is read first, to learn where each run was at the time that is wanted.

use std::ops::Range;

use anyhow::Result;
use foldhash::{HashMap, HashSet};
use jiff::Timestamp;
use pidcap_kafka::{ANSWER_TIMEOUT, KafkaArgs};
use pidcap_schemas::{HostName, PacketBatch, ProcessBatch, Record};
use rdkafka::{Offset, TopicPartitionList, consumer::Consumer as _};

use crate::{
    client::{self, Consumer},
    survey::{self, RunId},
    times::MINUTE_NS,
};

/// More than the look-ahead, and than a run's two streams are apart.
const MARGIN_NS: i64 = 10_000_000_000;
const EARLIER_MS: i64 = 60_000;

pub struct Span {
    pub topic: &'static str,
    pub partition: i32,
    pub offsets: Range<i64>,
}

pub struct Plan {
    pub spans: Vec<Span>,
    /// The runs that have something in the period, each with the mark after which it has no more, if it went on.
    pub runs: HashMap<RunId, Option<u64>>,
    /// By the brokers' clocks, if retention has removed anything.
    pub held_since: Option<Timestamp>,
}

#[derive(Default)]
struct Seen {
    /// When its latest snapshot before the period was taken or appended, whichever is earlier.
    start_ms: Option<i64>,
    is_wanted: bool,
    passed_ns: Option<u64>,
}

impl Plan {
    pub fn make(kafka: &KafkaArgs, only: Option<&HostName>, minutes: &Range<u64>) -> Result<Self> {
        let consumer = client::consumer(kafka)?;
        let mut spans = fetch_whole_spans(kafka, &consumer)?;
        let bound = |minute: u64| i64::try_from(minute.saturating_mul(MINUTE_NS)).unwrap_or(i64::MAX);
        let wanted_ns = bound(minutes.start) - MARGIN_NS..bound(minutes.end).saturating_add(MARGIN_NS);
        let (mut seen, mut partitions) = (HashMap::<RunId, Seen>::default(), HashSet::default());
        survey::probes_records(kafka, only, |id, header, batch, record| {
            partitions.insert(record.partition);
            let (run, mark_ns) = (seen.entry(id).or_default(), header.complete_before_ns);
            let utc_ns = batch.clock_offset_ns.map(|offset_ns| offset_ns.saturating_add_unsigned(mark_ns));
            let begins_snapshot = batch.snapshot.is_some_and(|snapshot| snapshot.part == 0);
            if run.start_ms.is_none() || (begins_snapshot && !run.is_wanted) {
                let taken_ms = utc_ns.filter(|_| mark_ns > 0).map_or(i64::MAX, |utc_ns| utc_ns / 1_000_000);
                run.start_ms = Some(record.appended_ms.min(taken_ms));
            }
            // A record without a clock offset may be of any time.
            if mark_ns > 0 && utc_ns.is_none_or(|utc_ns| wanted_ns.contains(&utc_ns)) {
                (run.is_wanted, run.passed_ns) = (true, None);
            } else if mark_ns > 0 {
                run.passed_ns.get_or_insert(mark_ns);
            }
        })?;
        seen.retain(|_, run| run.is_wanted);

        // A host has the same partition in both topics.
        let are_alike = spans.iter().filter(|span| span.topic == PacketBatch::TOPIC).count() * 2 == spans.len();
        if only.is_some() && are_alike && !partitions.is_empty() {
            spans.retain(|span| partitions.contains(&span.partition));
        }
        let held_since = held_since(kafka, &consumer, &spans)?;
        // Packets may have outlived the facts of their run, which is then not among those seen.
        let is_within_facts = held_since.is_none_or(|since| since.as_nanosecond() < wanted_ns.start.into());
        if minutes.start > 0 && is_within_facts {
            let start_ms = seen.values().filter_map(|run| run.start_ms).min();
            skip_to(&consumer, &mut spans, start_ms.map(|start_ms| (start_ms - EARLIER_MS).max(0)))?;
        }
        let runs = seen.into_iter().map(|(id, run)| (id, run.passed_ns.filter(|_| is_within_facts))).collect();
        Ok(Self { spans, runs, held_since })
    }
}

fn fetch_whole_spans(kafka: &KafkaArgs, consumer: &Consumer) -> Result<Vec<Span>> {
    let mut spans = Vec::new();
    for topic in [PacketBatch::TOPIC, ProcessBatch::TOPIC] {
        for partition in client::partitions(kafka, consumer, topic)? {
            let (low, high) = consumer.fetch_watermarks(topic, partition, ANSWER_TIMEOUT)?;
            spans.push(Span { topic, partition, offsets: low..high });
        }
    }
    Ok(spans)
}

/// A line that says how far back a replay reaches, or None if no record has left the source topics.
pub fn describe_reach(kafka: &KafkaArgs) -> Result<Option<String>> {
    let consumer = client::consumer(kafka)?;
    let since = held_since(kafka, &consumer, &fetch_whole_spans(kafka, &consumer)?)?;
    Ok(since.map(|since| format!("replay reaches back to {since:.0}: Kafka has deleted earlier records")))
}

/// To the first records appended at that time or later, or without one to the end.
fn skip_to(consumer: &Consumer, spans: &mut [Span], time_ms: Option<i64>) -> Result<()> {
    let mut times = TopicPartitionList::new();
    for span in &*spans {
        times.add_partition_offset(span.topic, span.partition, Offset::Offset(time_ms.unwrap_or(i64::MAX)))?;
    }
    let found = consumer.offsets_for_times(times, ANSWER_TIMEOUT)?;
    for span in spans {
        let Some(found) = found.find_partition(span.topic, span.partition) else { continue };
        found.error()?;
        span.offsets.start = match found.offset() {
            Offset::Offset(offset) => offset.clamp(span.offsets.start, span.offsets.end),
            _ => span.offsets.end,
        };
    }
    Ok(())
}

/// The latest of the times at which the partitions that have lost their heads now begin.
fn held_since(kafka: &KafkaArgs, consumer: &Consumer, spans: &[Span]) -> Result<Option<Timestamp>> {
    let mut latest = None;
    for span in spans.iter().filter(|span| span.offsets.start > 0) {
        let read_first =
            || client::read_one(kafka, consumer, (span.topic, span.partition, Offset::Beginning), client::SILENCE_MAX);
        let first = (!span.offsets.is_empty()).then(read_first).transpose()?;
        let since = first.map_or(Ok(Timestamp::now()), |record| Timestamp::from_millisecond(record.appended_ms))?;
        latest = latest.max(Some(since));
    }
    Ok(latest)
}
