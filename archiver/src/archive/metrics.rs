//! What `--metrics` shows of an archiver. Several archivers' counters add up.

use std::sync::{
    LazyLock,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use pidcap_schemas::{HostName, Names, Omission, Reason};
use pidcap_service::metrics::{Counter, Gauge, Labelled, register, with};

use super::comments::reason_word;
use crate::seal::manifest::Capture;

const HOSTS_MAX: usize = 100_000;

pub struct Metrics {
    archived: Counter,
    filtered: Counter,
    unauthenticated: Counter,
    lost: Labelled<Counter>,
    omitted: Labelled<Counter>,
    named: Labelled<Counter>,
    pub read_bytes: Counter,
    set_aside: Labelled<Counter>,
    heard: Labelled<Gauge>,
    hosts_heard: AtomicUsize,
    pub lag_seconds: Labelled<Gauge>,
    pub lag_measured: Gauge,
    pub retention_seconds: Gauge,
    pub disk_bytes: Labelled<Gauge>,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    let metrics = Metrics {
        archived: register("packets_archived", "Packets in sealed files"),
        filtered: register("packets_filtered", "Packets that probes left out"),
        unauthenticated: register("packets_unauthenticated", "Sealed packets that no enrolled key vouches for"),
        lost: register("packets_lost", "Packets lost, by cause"),
        omitted: register("packets_omitted", "Packets that probes excluded or cut, by cause"),
        named: register("packets_attributed", "Packets read, by whether they are named, or why not"),
        read_bytes: register("read_bytes", "Bytes of packets read from Kafka"),
        set_aside: register("records_set_aside", "Records that are malformed or unauthorized"),
        heard: register("host_heard_timestamp_seconds", "When a host's latest record was attributed"),
        hosts_heard: AtomicUsize::new(0),
        lag_seconds: register("lag_seconds", "The age of the oldest record that a stage has not finished with"),
        lag_measured: register("lag_measured_timestamp_seconds", "When the lag was last measured"),
        retention_seconds: register("retention_seconds", "How long Kafka keeps packets; -1 for ever"),
        disk_bytes: register("disk_bytes", "The size of the archive's disk, and what is free"),
    };
    // An alert on an increase misses the first value of a new series.
    crate::seal::counts::CAUSES.iter().for_each(|cause| drop(with(&metrics.lost, "cause", cause)));
    Omission::ALL.iter().for_each(|cause| drop(with(&metrics.omitted, "cause", cause.name())));
    [false, true].into_iter().for_each(|unauthorized| drop(metrics.set_aside(unauthorized)));
    metrics
});

impl Metrics {
    pub fn set_aside(&self, is_unauthorized: bool) -> Counter {
        with(&self.set_aside, "why", if is_unauthorized { "unauthorized" } else { "malformed" })
    }

    pub fn hear(&self, host: &HostName, time_s: i64) {
        let label = [("host", host.to_string())];
        if self.heard.get(&label).is_some() || self.hosts_heard.fetch_add(1, Relaxed) < HOSTS_MAX {
            self.heard.get_or_create(&label).set(time_s);
        }
    }

    pub fn count_names(&self, names: &Names) {
        let mut by_reason = [0; Reason::Imported as usize + 1];
        for (&label, &packets) in names.span_labels.iter().zip(&names.span_packets) {
            names.labels.get(label as usize).inspect(|label| by_reason[label.none() as usize] += u64::from(packets));
        }
        for (reason, packets) in (0..).zip(by_reason).filter(|(_, packets)| *packets > 0) {
            with(&self.named, "outcome", Reason::try_from(reason).ok().and_then(reason_word).unwrap_or("named"))
                .inc_by(packets);
        }
    }

    pub fn count_sealed(&self, capture: &Capture) {
        self.archived.inc_by(capture.packets.archived);
        self.filtered.inc_by(capture.packets.filtered);
        self.unauthenticated.inc_by(if capture.authenticated { 0 } else { capture.packets.archived });
        for (cause, packets) in capture.packets.lost.by_cause() {
            with(&self.lost, "cause", cause).inc_by(packets);
        }
        for (cause, packet_count) in capture.packets.omitted.iter() {
            with(&self.omitted, "cause", cause.name()).inc_by(packet_count);
        }
    }
}
