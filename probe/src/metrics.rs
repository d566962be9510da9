//! What `--metrics` shows of a probe.

use std::{io, thread, time::Duration};

use anyhow::Result;
use pidcap_kafka::say;
use pidcap_schemas::{Omission, PacketCounts};
use pidcap_service::{
    metrics::{Counter, Gauge, Labelled, raise, register, with},
    monitor::MonitorArgs,
};

const BIND_RETRY_DELAY: Duration = Duration::from_secs(1);

/// Any local user can occupy the port, so that must not keep the probe from capturing.
pub fn serve(args: &MonitorArgs) -> Result<()> {
    match args.start() {
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|cause| cause.kind() == io::ErrorKind::AddrInUse) =>
        {
            say!("pidcap-probe: {error:#}; capture goes on, and metrics are served once the port is free");
            let args = MonitorArgs { metrics: args.metrics };
            thread::Builder::new().name("metrics-bind".into()).spawn(move || {
                while args.start().is_err() {
                    thread::sleep(BIND_RETRY_DELAY);
                }
            })?;
            Ok(())
        }
        result => result,
    }
}

pub struct Metrics {
    captured: Counter,
    filtered: Counter,
    truncated: Counter,
    lost: Labelled<Counter>,
    omitted: Labelled<Counter>,
    facts_lost: Counter,
    pub sent_bytes: Counter,
    pub spool_bytes: Gauge,
    pub spool_limit_bytes: Gauge,
    pub stalled_seconds: Gauge,
}

impl Metrics {
    pub fn register() -> Self {
        Self {
            captured: register("probe_packets_captured", "Packets on their way to Kafka, or there"),
            filtered: register("probe_packets_filtered", "Packets that the filter or the policy left out"),
            truncated: register("probe_packets_truncated", "Packets that --max-rate cut to their headers"),
            lost: register("probe_packets_lost", "Packets lost, by cause"),
            omitted: register("probe_packets_omitted", "Packets excluded or cut, by cause"),
            facts_lost: register("probe_process_events_lost", "Process and socket events lost"),
            sent_bytes: register("probe_sent_bytes", "Bytes that Kafka has taken"),
            spool_bytes: register("probe_spool_bytes", "Bytes that wait in the spool"),
            spool_limit_bytes: register("probe_spool_limit_bytes", "The most that the spool may hold"),
            stalled_seconds: register("probe_stalled_seconds", "How long Kafka has taken nothing"),
        }
    }

    pub fn count(&self, counts: PacketCounts, facts_lost: u64) {
        raise(&self.captured, counts.published);
        raise(&self.filtered, counts.filtered);
        raise(&self.truncated, counts.truncated);
        raise(&self.facts_lost, facts_lost);
        for cause in Omission::ALL {
            raise(&with(&self.omitted, "cause", cause.name()), counts.omitted(cause));
        }
        let lost = [counts.lost_ring_full, counts.lost_unwatched, counts.lost_spool_full];
        for (cause, total) in ["ring-full", "unwatched", "spool-full"].into_iter().zip(lost) {
            raise(&with(&self.lost, "cause", cause), total);
        }
    }
}
