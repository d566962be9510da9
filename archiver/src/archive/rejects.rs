//! Keeps malformed and unauthorized records, each under its topic, partition and offset.

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::Result;
use foldhash::HashMap;
use pidcap_kafka::say;
use pidcap_schemas::{Attribution, PacketBatch, ProcessBatch, Record, Rejection};

use super::metrics::METRICS;
use crate::{disk, text::escape};

pub const FOLDER: &str = "_rejected";

/// With the limit on each, at most 1 GiB. Later ones are counted, and logged now and then.
const KEPT_MAX: usize = 1000;
/// A revoked probe that runs on must not crowd out the rest.
const KEPT_FOR_ONE_REASON_MAX: usize = 20;
const RECORD_BYTES_MAX: usize = 1 << 20;
const LOG_PERIOD: Duration = Duration::from_secs(10);

pub struct Rejects {
    folder: PathBuf,
    count: usize,
    kept: usize,
    kept_by_reason: HashMap<String, usize>,
    logged: Option<Instant>,
}

impl Rejects {
    pub fn open(root: &Path) -> Self {
        let folder = root.join(FOLDER);
        // If either fails, so will every write, and `set_aside` reports that.
        let file_count =
            disk::repair_directory(&folder).and_then(|()| disk::entries(&folder)).map_or(0, |paths| paths.len());
        let kept = file_count / 2;
        Self { folder, count: kept, kept, kept_by_reason: HashMap::default(), logged: None }
    }

    pub fn set_aside(&mut self, rejection: &Rejection) -> Result<()> {
        let topics = [PacketBatch::TOPIC, ProcessBatch::TOPIC, Attribution::TOPIC];
        let topic = topics.into_iter().find(|topic| *topic == rejection.topic).unwrap_or("unknown");
        let (position, reason) = (rejection.position.unwrap_or_default(), escape(rejection.reason.as_bytes()));
        let (partition, offset) = (position.partition, position.offset);
        let path = |suffix| self.folder.join(format!("{topic}-{partition}-{offset}.{suffix}"));
        if path("txt").exists() {
            return Ok(());
        }
        self.count += 1;
        METRICS.set_aside(rejection.unauthorized).inc();
        let is_kept =
            self.kept < KEPT_MAX && self.kept_by_reason.get(&reason).is_none_or(|&kept| kept < KEPT_FOR_ONE_REASON_MAX);
        if is_kept {
            self.kept += 1;
            *self.kept_by_reason.entry(reason.clone()).or_default() += 1;
            let record = &rejection.record[..rejection.record.len().min(RECORD_BYTES_MAX)];
            let result = disk::write_durably(&path("bin"), record)
                .and_then(|()| disk::write_durably(&path("txt"), format!("{reason}\n").as_bytes()));
            match result.map_err(anyhow::Error::from) {
                // The record is no evidence and stays in Kafka, so only a full disk stops the archiver.
                Err(error) if !disk::is_full(&error) => say!("pidcap: cannot write {:?}: {error}", path("bin")),
                other => other?,
            }
        }
        if is_kept || self.logged.is_none_or(|logged| logged.elapsed() > LOG_PERIOD) {
            self.logged = Some(Instant::now());
            say!("pidcap: set aside {topic} partition {partition} offset {offset} ({} so far): {reason}", self.count);
        }
        Ok(())
    }
}
