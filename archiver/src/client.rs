//! Kafka consumers with the settings that evidence needs.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use bytes::Bytes;
use foldhash::HashMap;
use pidcap_kafka::{ANSWER_TIMEOUT, Complaints, KafkaArgs};
use rdkafka::{
    ClientContext, Message, Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer as _, ConsumerContext, Rebalance},
    error::{KafkaError, RDKafkaErrorCode},
    metadata::Metadata,
};

pub type Consumer = BaseConsumer<Events>;

/// Consumer groups.
pub const ARCHIVERS: &str = "pidcap-archiver";
pub const ENRICHERS: &str = "pidcap-enricher";

pub const POLL: Duration = Duration::from_millis(100);

/// A topic that is being read to its end may be silent for this long.
pub const SILENCE_MAX: Duration = Duration::from_secs(120);

pub const DEFAULTS: &[(&str, &str)] = &[
    ("client.id", "pidcap"),
    ("group.id", ARCHIVERS),
    // So that partitions which are added are soon read.
    ("topic.metadata.refresh.interval.ms", "10000"),
    ("session.timeout.ms", "10000"),
    ("reconnect.backoff.max.ms", "2000"),
    ("enable.metrics.push", "false"),
    ("queued.max.messages.kbytes", "32768"),
    ("max.partition.fetch.bytes", "4194304"),
    ("fetch.queue.backoff.ms", "10"),
    // A fetch costs both ends far more than a small record does.
    ("fetch.min.bytes", "1048576"),
    ("fetch.wait.max.ms", "100"),
];
const FIXED: &[(&str, &str)] = &[
    ("enable.auto.commit", "false"),
    ("check.crcs", "true"),
    ("allow.auto.create.topics", "false"),
    // What retention took shows as a gap in sequence numbers.
    ("auto.offset.reset", "earliest"),
    // Every rebalance takes all partitions away, and so all unsealed files start again.
    ("partition.assignment.strategy", "range"),
];

#[derive(Default)]
pub struct Events {
    pub complaints: Complaints,
    rebalanced: AtomicBool,
    is_in_group: AtomicBool,
    revoked: Mutex<Option<Instant>>,
}

impl Events {
    /// Whether partitions have been given or taken since the last call.
    pub fn take_rebalance(&self) -> bool {
        self.rebalanced.swap(false, SeqCst)
    }

    pub fn is_in_group(&self) -> bool {
        self.is_in_group.load(SeqCst)
    }

    /// Since its partitions were taken, if it has not been given its new share.
    pub fn outside_group_for(&self) -> Duration {
        self.revoked.lock().expect("no holder of this lock panics").map_or(Duration::ZERO, |since| since.elapsed())
    }
}

impl AsRef<Complaints> for Events {
    fn as_ref(&self) -> &Complaints {
        &self.complaints
    }
}

impl ClientContext for Events {
    fn error(&self, error: KafkaError, reason: &str) {
        self.complaints.note_error(&error, reason);
    }
}

impl ConsumerContext for Events {
    fn post_rebalance(&self, _: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        let is_assigned = matches!(rebalance, Rebalance::Assign(_));
        *self.revoked.lock().expect("no holder of this lock panics") = (!is_assigned).then(Instant::now);
        self.is_in_group.store(is_assigned, SeqCst);
        self.rebalanced.store(true, SeqCst);
    }
}

pub fn consumer(kafka: &KafkaArgs) -> Result<Consumer> {
    kafka.client(DEFAULTS, FIXED, Events::default())
}

fn serve_errors(consumer: &Consumer) {
    drop(consumer.poll(Duration::from_millis(1)));
}

pub fn metadata_if_present(kafka: &KafkaArgs, consumer: &Consumer, topic: &str) -> Result<Option<Metadata>> {
    kafka.topic_if_present(consumer.client(), topic, ANSWER_TIMEOUT, || serve_errors(consumer))
}

/// The numbers of a topic's partitions, or one line on why it cannot be used.
pub fn partitions(kafka: &KafkaArgs, consumer: &Consumer, topic: &str) -> Result<Vec<i32>> {
    let metadata = kafka.topic(consumer.client(), topic, ANSWER_TIMEOUT, || serve_errors(consumer))?;
    Ok(metadata.topics().iter().flat_map(|topic| topic.partitions()).map(|partition| partition.id()).collect())
}

pub struct Fetched {
    pub partition: i32,
    pub offset: i64,
    pub appended_ms: i64,
    pub value: Bytes,
}

/// The next record, if one comes soon. The client reports and outlasts errors, short of a denial.
pub fn poll(consumer: &Consumer) -> Result<Option<Fetched>> {
    let Some(Ok(record)) = consumer.poll(POLL) else {
        return consumer.context().complaints.fail_if_denied(RDKafkaErrorCode::TopicAuthorizationFailed).map(|()| None);
    };
    Ok(Some(Fetched {
        partition: record.partition(),
        offset: record.offset(),
        appended_ms: record.timestamp().to_millis().unwrap_or_default(),
        value: Bytes::copy_from_slice(record.payload().unwrap_or_default()),
    }))
}

pub fn await_record(kafka: &KafkaArgs, consumer: &Consumer, patience: Duration) -> Result<Fetched> {
    let began = Instant::now();
    loop {
        if let Some(record) = poll(consumer)? {
            return Ok(record);
        }
        ensure!(began.elapsed() < patience, kafka.unreachable("it stopped answering"));
    }
}

/// It must exist.
pub fn read_one(
    kafka: &KafkaArgs,
    consumer: &Consumer,
    (topic, partition, offset): (&str, i32, Offset),
    patience: Duration,
) -> Result<Fetched> {
    let mut assignment = TopicPartitionList::new();
    assignment.add_partition_offset(topic, partition, offset)?;
    consumer.assign(&assignment)?;
    let record = await_record(kafka, consumer, patience)?;
    consumer.unassign()?;
    Ok(record)
}

pub fn assign_from_start(kafka: &KafkaArgs, consumer: &Consumer, topic: &str) -> Result<()> {
    let mut assignment = TopicPartitionList::new();
    for partition in partitions(kafka, consumer, topic)? {
        assignment.add_partition_offset(topic, partition, Offset::Beginning)?;
    }
    Ok(consumer.assign(&assignment)?)
}

/// Up to its present end.
pub fn read_topic(kafka: &KafkaArgs, topic: &str, mut take: impl FnMut(Fetched)) -> Result<()> {
    let (consumer, mut ends) = (consumer(kafka)?, HashMap::default());
    // Before any fetch, since a broker answers in order and holds a fetch of an empty partition.
    for partition in partitions(kafka, &consumer, topic)? {
        let (low, high) = consumer.fetch_watermarks(topic, partition, ANSWER_TIMEOUT)?;
        ends.extend((high > low).then_some((partition, high)));
    }
    assign_from_start(kafka, &consumer, topic)?;
    while !ends.is_empty() {
        let record = await_record(kafka, &consumer, SILENCE_MAX)?;
        if ends.get(&record.partition).is_some_and(|&end| record.offset + 1 >= end) {
            ends.remove(&record.partition);
        }
        take(record);
    }
    Ok(())
}
