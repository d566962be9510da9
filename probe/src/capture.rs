//! One run of the probe, from loading its programs to printing its counts.

use std::{
    os::fd::AsFd,
    path::Path,
    sync::mpsc::{self, Sender},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use pidcap_kafka::{KafkaArgs, say};
use pidcap_schemas::{CaptureSettings, Omission, PacketCounts};
use pidcap_service::{metrics::raise, monitor::report_health};

use crate::{
    args::Args,
    clock::{MILLISECOND, SECOND},
    estimate,
    facts::Facts,
    feedback::FeedbackDetector,
    filter, host_key,
    interfaces::{Interfaces, Selection},
    kernel::{Kernel, Settings, privileges, types::counter},
    metrics::{self, Metrics},
    packets::{Change, Packets},
    policy::Policy,
    publisher::{Progress, Publisher, Spool},
    stack_marker::StackMarker,
    wakeups::Wakeups,
};

/// Whatever has been captured is sent this often.
const REPORT_PERIOD_NS: u64 = 250 * MILLISECOND;
/// How soon to look again while catching up, or when a queue is full or a record is still being written.
const RETRY: Duration = Duration::from_millis(5);
/// A stopping probe leaves the rest to the spool once Kafka has taken nothing for this long,
const STOP_PATIENCE: Duration = Duration::from_secs(10);
/// or after this long in all.
const STOP_MAX: Duration = Duration::from_secs(30);
/// It waits this long in any case, to reconnect if Kafka has only just come back.
const STOP_MIN: Duration = Duration::from_secs(3);
/// The join's look-ahead. Facts go on for this long after the last packet, which may not be read yet.
const LOOK_AHEAD_NS: u64 = 1000 * MILLISECOND;

/// Without `kafka` it is a dry run.
pub fn run(args: &Args, kafka: Option<&KafkaArgs>) -> Result<()> {
    let host = args.host()?;
    let key = args.host_key.as_deref().filter(|_| kafka.is_some()).map(host_key::open).transpose()?;
    let filter = filter::compile(&args.expression())?;
    let policy = args.policy.as_deref().map(Policy::read).transpose()?;
    let selection = Selection::new(&args.interfaces)?;
    // In a dry run too, so that its estimate excludes what capture would.
    let stack_marker = args.kafka.as_ref().map(StackMarker::open_configured).transpose()?.flatten();
    let settings = Settings {
        ring_bytes: args.ring_bytes(),
        snaplen: args.snaplen(),
        filter: &filter,
        has_policy: policy.is_some(),
        has_max_rate: args.max_rate.is_some(),
        stack_marker: stack_marker.as_ref().map(AsFd::as_fd),
    };
    let mut kernel = Kernel::load(&settings)?;
    let (changes, scheduled) = mpsc::channel();
    let interfaces = Interfaces::new(&kernel, selection, changes.clone())?;
    // Before Kafka is reached, so that the kernel learns which connections are our own.
    kernel.attach_fact_hooks()?;
    if let Some(marker) = &stack_marker {
        kernel.scan_stack(&marker.read_listeners()?)?;
    }
    let has_kafka_files = kafka.map_or(Ok(false), KafkaArgs::has_file_properties)?;
    let has_foreign_stack = stack_marker.as_ref().is_some_and(StackMarker::belongs_to_other_user);
    privileges::shed(args.policy.is_some() || args.spool.is_some() || has_kafka_files || has_foreign_stack)?;
    let mut wakeups = Wakeups::new(kernel.wakeup_fd())?;
    metrics::serve(&args.monitor)?;
    let (key, public_key) = key.unzip();
    let publisher = match kafka {
        Some(kafka) => Publisher::connect(kafka, host.clone(), key, &args.spool_settings())?,
        None => Publisher::discarding(host.clone()),
    };
    public_key.iter().for_each(|key| say!("host key: {host} {key}"));

    let max_rate = args.max_rate.unwrap_or_default();
    kernel.globals.allow_bytes(max_rate, max_rate);
    kernel.globals.set_packet_limit(args.count.unwrap_or_default());
    let settings =
        CaptureSettings { max_rate, snaplen: args.snaplen(), filter: args.expression(), policy: String::new() };
    let mut capture = Capture {
        kernel: &kernel,
        facts: Facts::start(&publisher, &kernel, !args.no_mask)?,
        packets: Packets::new(&publisher, kernel.packet_ring()?, settings, args.count, scheduled),
        interfaces,
        feedback: kafka.map(|_| FeedbackDetector::new(kernel.globals)),
        stack_marker: stack_marker.as_ref(),
        changes,
        max_rate,
        metrics: Metrics::register(),
        spool: publisher.spool.as_deref(),
        stopped_ns: u64::MAX,
        clock_offset_ns: kernel.clock.utc_offset_ns(),
    };
    capture.changes.send((0, Change::ClockOffset(capture.clock_offset_ns)))?;
    if let Some(policy) = policy {
        capture.enforce(policy)?;
    }
    capture.interfaces.start()?;
    let began_ns = kernel.clock.now_ns();
    let stop_ns = args.dry_run.map_or(u64::MAX, |seconds| began_ns + u64::from(seconds) * SECOND);
    let outcome = capture.until_stopped(&mut wakeups, args.policy.as_deref(), stop_ns);
    let delivery = capture.finish();
    capture.print_counts();
    if kafka.is_none() {
        let bytes = [capture.packets.outbox().delivered_bytes(), capture.facts.outbox().delivered_bytes()];
        estimate::print(Duration::from_nanos(capture.stopped_ns - began_ns), capture.packets.counts().published, bytes);
    }
    outcome.and(delivery)
}

struct Capture<'a> {
    kernel: &'a Kernel,
    facts: Facts<'a>,
    packets: Packets,
    interfaces: Interfaces,
    /// None in a dry run, and once capture has stopped.
    feedback: Option<FeedbackDetector>,
    stack_marker: Option<&'a StackMarker>,
    changes: Sender<(u64, Change)>,
    max_rate: u64,
    metrics: Metrics,
    spool: Option<&'a Spool>,
    /// The packets' progress mark goes no further, since it says what time is covered.
    stopped_ns: u64,
    clock_offset_ns: i64,
}

impl Capture<'_> {
    fn until_stopped(&mut self, wakeups: &mut Wakeups, policy_path: Option<&Path>, stop_ns: u64) -> Result<()> {
        let (mut report_ns, mut allowed_ns) = (0, self.kernel.clock.now_ns());
        loop {
            let now_ns = self.kernel.clock.now_ns();
            let (facts_complete, packets_complete) =
                (self.facts.drain(), self.packets.drain(now_ns.min(self.stopped_ns)));
            if now_ns >= report_ns {
                report_ns = now_ns + REPORT_PERIOD_NS;
                let progress = Progress::CompleteBefore(self.packets.mark_ns());
                if self.packets.has_news(progress) {
                    self.packets.report(progress, self.counts()?);
                }
                self.facts.report(if facts_complete {
                    Progress::CompleteBefore(now_ns)
                } else {
                    Progress::Unchanged
                })?;
                self.interfaces.check()?;
                self.show_state();
                let seconds = (now_ns - std::mem::replace(&mut allowed_ns, now_ns)) as f64 / SECOND as f64;
                self.kernel.globals.allow_bytes((self.max_rate as f64 * seconds.min(1.0)) as u64, self.max_rate);
            }
            let has_backlog = self.tend_outboxes(true)?;
            let is_in_trial = self.poll_feedback_detector();
            let is_idle = !has_backlog && !is_in_trial && facts_complete && packets_complete;
            let end_ns = self.stopped_ns.saturating_add(LOOK_AHEAD_NS);
            if now_ns >= end_ns {
                return Ok(());
            }
            let until_report = Duration::from_nanos(report_ns.min(end_ns).saturating_sub(now_ns) + MILLISECOND);
            let woken = wakeups.wait(if is_idle { until_report } else { RETRY })?;
            if woken.stop || now_ns >= stop_ns || self.packets.has_reached_limit() {
                self.stop_capture();
            }
            if woken.clock_stepped {
                self.follow_clock()?;
            }
            if woken.reload {
                self.reload_files(policy_path)?;
            }
        }
    }

    fn reload_files(&mut self, policy_path: Option<&Path>) -> Result<()> {
        match self.stack_marker.map(StackMarker::read_listeners) {
            Some(Ok(listeners)) => self.kernel.scan_stack(&listeners)?,
            Some(Err(error)) => say!("pidcap-probe: {error:#}; the old list stays in force"),
            None => {}
        }
        if let Some(path) = policy_path {
            match Policy::read(path) {
                Ok(policy) => self.enforce(policy).inspect(|()| say!("pidcap-probe: reloaded {path:?}"))?,
                Err(error) => say!("pidcap-probe: {error:#}; the old policy stays in force"),
            }
        }
        Ok(())
    }

    /// Returns whether it must be called again within milliseconds.
    fn poll_feedback_detector(&mut self) -> bool {
        let Some(detector) = &mut self.feedback else { return false };
        detector.poll(self.kernel.clock.now_ns(), self.packets.outbox(), self.facts.outbox().delivered_bytes())
    }

    fn stop_capture(&mut self) {
        self.stopped_ns = self.stopped_ns.min(self.kernel.clock.now_ns());
        self.kernel.globals.stop_capture();
        self.interfaces.stop();
        if let Some(mut detector) = self.feedback.take() {
            detector.end_trial(self.stopped_ns, self.packets.outbox());
        }
    }

    /// Returns whether a backlog is on its way to Kafka. Facts go first, since packets wait for them.
    fn tend_outboxes(&mut self, paced: bool) -> Result<bool> {
        let (facts, packets) = (self.facts.outbox(), self.packets.outbox());
        facts.tend(true, paced)?;
        packets.tend(!facts.has_backlog(), paced)?;
        Ok(facts.is_busy() || packets.is_busy())
    }

    fn show_state(&mut self) {
        let metrics = &self.metrics;
        metrics.count(self.packets.counts(), self.facts.lost());
        let (facts, packets) = (self.facts.outbox(), self.packets.outbox());
        let stalled_for = facts.stalled_for().max(packets.stalled_for());
        raise(&metrics.sent_bytes, facts.delivered_bytes() + packets.delivered_bytes());
        metrics.stalled_seconds.set(stalled_for.as_secs() as i64);
        metrics.spool_bytes.set(self.spool.map_or(0, Spool::bytes) as i64);
        metrics.spool_limit_bytes.set(self.spool.map_or(0, Spool::bytes_max) as i64);
        report_health((stalled_for > STOP_PATIENCE).then_some("Kafka takes nothing"));
    }

    fn counts(&self) -> Result<PacketCounts> {
        let mut counts = PacketCounts {
            filtered: self.kernel.count(counter::COUNTER_FILTERED)?,
            lost_ring_full: self.kernel.count(counter::COUNTER_RING_FULL)?,
            lost_unwatched: self.interfaces.unwatched_packets(),
            truncated: self.kernel.count(counter::COUNTER_TRUNCATED)?,
            ..PacketCounts::default()
        };
        for cause in Omission::ALL {
            *counts.omitted_mut(cause) = self.kernel.count_omitted(cause)?;
        }
        Ok(counts)
    }

    fn follow_clock(&mut self) -> Result<()> {
        const MEASURING_ERROR_NS: u64 = 10_000;
        let (now_ns, offset_ns) = (self.kernel.clock.now_ns(), self.kernel.clock.utc_offset_ns());
        if offset_ns.abs_diff(self.clock_offset_ns) > MEASURING_ERROR_NS {
            self.clock_offset_ns = offset_ns;
            self.facts.set_clock_offset(offset_ns);
            self.changes.send((now_ns, Change::ClockOffset(offset_ns)))?;
        }
        Ok(())
    }

    fn enforce(&mut self, policy: Policy) -> Result<()> {
        let (globals, text) = (self.kernel.globals, policy.to_string());
        policy.stage(self.kernel)?;
        self.interfaces.set_policy(globals.spare_policy(), policy)?;
        globals.switch_policy();
        Ok(self.changes.send((self.kernel.clock.now_ns(), Change::Policy(text)))?)
    }

    /// Ends both streams, and leaves in the spool what Kafka does not take.
    fn finish(&mut self) -> Result<()> {
        self.stop_capture();
        while !self.packets.drain(self.stopped_ns) {
            std::thread::yield_now();
        }
        self.packets.report(Progress::Ended(self.packets.mark_ns()), self.counts()?);
        let delivery = self.deliver();
        let kept = self.facts.outbox().persist().and(self.packets.outbox().persist());
        kept.context("Kafka is away, and what it has not taken is lost: give --spool a folder with room")?;
        if let Some(spool) = self.spool {
            spool.withdraw_last_words()?;
            if spool.bytes() > 0 {
                say!("pidcap-probe: {} wait in {:?} for the next start", ByteSize(spool.bytes()), spool.folder());
            }
        }
        delivery
    }

    fn deliver(&mut self) -> Result<()> {
        let (began, mut facts_ended) = (Instant::now(), false);
        loop {
            let now_ns = self.kernel.clock.now_ns();
            if !facts_ended && self.facts.drain() {
                self.facts.report(Progress::Ended(now_ns))?;
                facts_ended = true;
            }
            std::thread::sleep(RETRY);
            self.tend_outboxes(false)?;
            let outboxes = [self.facts.outbox(), self.packets.outbox()];
            let is_delivered = facts_ended && outboxes.iter().all(|outbox| outbox.is_empty());
            let is_away = outboxes.iter().any(|outbox| outbox.stalled_for() > STOP_PATIENCE);
            if is_delivered || (is_away && began.elapsed() > STOP_MIN) || began.elapsed() > STOP_MAX {
                return Ok(());
            }
        }
    }

    fn print_counts(&self) {
        let counts = self.packets.counts();
        let PacketCounts { published, filtered, lost_ring_full, lost_unwatched, lost_spool_full, truncated, .. } =
            counts;
        say!("{published} packets captured");
        say!("{filtered} packets filtered out");
        say!("{truncated} packets cut to their headers");
        for cause in Omission::ALL.into_iter().filter(|&cause| counts.omitted(cause) > 0) {
            say!("{}", cause.describe_count(counts.omitted(cause)));
        }
        say!("{lost_ring_full} packets lost: buffer full");
        say!("{lost_spool_full} packets lost: spool full");
        say!("{lost_unwatched} packets lost: interface not yet watched");
        say!("{} process events lost", self.facts.lost());
    }
}
