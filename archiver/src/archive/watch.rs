//! Measures what no record tells: how far behind each stage is, and how full the disk.

use std::{fs, path::Path, time::UNIX_EPOCH};

use anyhow::Result;
use jiff::Timestamp;
use pidcap_kafka::{ANSWER_TIMEOUT, KafkaArgs};
use pidcap_schemas::{Attribution, PacketBatch, Record};
use pidcap_service::metrics::with;
use rdkafka::{Offset, TopicPartitionList, consumer::Consumer as _};

use super::metrics::METRICS;
use crate::{
    client::{self, Consumer},
    seal::chain,
    topics,
};

pub struct Watch<'a> {
    kafka: &'a KafkaArgs,
    root: &'a Path,
    stages: [(&'static str, &'static str, Consumer); 2],
}

/// By the group's commits, so that it holds whether or not the stage is running.
fn lag_seconds(kafka: &KafkaArgs, consumer: &Consumer, topic: &str) -> Result<i64> {
    let (mut partitions, mut lag_ms) = (TopicPartitionList::new(), 0);
    for partition in client::partitions(kafka, consumer, topic)? {
        partitions.add_partition(topic, partition);
    }
    for committed in consumer.committed_offsets(partitions, ANSWER_TIMEOUT)?.elements() {
        let (low, high) = consumer.fetch_watermarks(topic, committed.partition(), ANSWER_TIMEOUT)?;
        let next = committed.offset().to_raw().unwrap_or_default().max(low);
        if next < high {
            let oldest = client::read_one(
                kafka,
                consumer,
                (topic, committed.partition(), Offset::Offset(next)),
                ANSWER_TIMEOUT,
            )?;
            lag_ms = lag_ms.max(Timestamp::now().as_millisecond() - oldest.appended_ms);
        }
    }
    Ok(lag_ms / 1000)
}

impl<'a> Watch<'a> {
    pub fn new(kafka: &'a KafkaArgs, root: &'a Path) -> Result<Self> {
        // So that a host which fell silent before this start is missed too.
        for host in chain::hosts(root)? {
            let Ok(sealed) = fs::metadata(chain::head_path(root, &host)).and_then(|head| head.modified()) else {
                continue;
            };
            METRICS.hear(&host, sealed.duration_since(UNIX_EPOCH)?.as_secs() as i64);
        }
        let sparing = kafka
            .with("fetch.min.bytes", "1")
            .with("max.partition.fetch.bytes", "1000")
            .with("queued.min.messages", "1");
        let enricher = client::consumer(&sparing.with("group.id", client::ENRICHERS))?;
        let stages =
            [("enricher", PacketBatch::TOPIC, enricher), ("archiver", Attribution::TOPIC, client::consumer(&sparing)?)];
        Ok(Self { kafka, root, stages })
    }

    pub fn measure(&self) -> Result<()> {
        let disk = rustix::fs::statvfs(self.root)?;
        for (part, blocks) in [("size", disk.f_blocks), ("free", disk.f_bavail)] {
            with(&METRICS.disk_bytes, "part", part).set((blocks * disk.f_frsize) as i64);
        }
        for (stage, topic, consumer) in &self.stages {
            let seconds = lag_seconds(self.kafka, consumer, topic)?;
            with(&METRICS.lag_seconds, "stage", stage).set(seconds);
        }
        METRICS
            .retention_seconds
            .set(topics::retention_of(self.kafka, PacketBatch::TOPIC)?.map_or(-1, |age| age.as_secs()));
        METRICS.lag_measured.set(Timestamp::now().as_second());
        Ok(())
    }
}
