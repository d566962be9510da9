//! Breaks a capture loop that the kernel cannot recognise, such as one through a user-space VPN or a relay.
//! - The kernel samples captured packets. A flow with a large share of the samples gets a [trial].
//! - A flow that the trial confirms is cut to its headers, so it keeps its process, times and sizes.
//! - No more of a flow is cut than the probe's own output could account for.

mod trial;

use foldhash::HashMap;
use pidcap_kafka::say;

use crate::{
    clock::SECOND,
    kernel::{Flow, Globals, MONITORED_FLOWS_MAX},
    publisher::{Outbox, SendState},
};
use trial::{Candidate, Trial};

/// A candidate has at least one in this many of the latest samples, and at least two.
const CANDIDATE_SHARE_INVERSE: usize = 8;
const SAMPLE_COUNT_MIN: u64 = 8;
/// The time until the next trial, and until a rejected flow's next, as a multiple of a round's pauses and at least.
/// They bound the cost in throughput. A new flow must not wait long, since feedback follows a burst of other traffic.
const TRIAL_INTERVAL_FACTOR: u64 = 4;
const TRIAL_INTERVAL_NS_MIN: u64 = SECOND / 4;
const RETRY_INTERVAL_FACTOR: u64 = 20;
const RETRY_INTERVAL_NS_MIN: u64 = SECOND;
/// How often a confirmed flow must show that it still carries records.
const REVIEW_PERIOD_NS: u64 = 60 * SECOND;
/// The allowance for cutting grows by 1.5 times what Kafka has taken, and by this much for each record's framing.
const RECORD_OVERHEAD_BYTES: u64 = 4096;
/// The most allowance that a flow can have unused. It covers the records in flight.
const ALLOWANCE_BYTES_MAX: u64 = 8 << 20;

struct Confirmation {
    trial_ns: u64,
    /// The time of the latest review, and the flow's and the probe's totals then.
    review_ns: u64,
    flow_bytes: u64,
    delivered_bytes: u64,
}

struct MonitoredFlow {
    flow: Flow,
    /// None while it is only a candidate.
    confirmation: Option<Confirmation>,
}

pub struct FeedbackDetector {
    globals: Globals,
    slots: [Option<MonitoredFlow>; MONITORED_FLOWS_MAX],
    trial: Option<Trial>,
    next_trial_ns: u64,
    /// By flow id, when a flow that the latest trials rejected may have another.
    retry_times_ns: HashMap<u64, u64>,
    seen_sample_count: u64,
    /// The total allowance that the probe's output has earned.
    earned_bytes: u64,
}

impl FeedbackDetector {
    pub fn new(globals: Globals) -> Self {
        Self {
            globals,
            slots: Default::default(),
            trial: None,
            next_trial_ns: 0,
            retry_times_ns: HashMap::default(),
            seen_sample_count: 0,
            earned_bytes: 0,
        }
    }

    /// Returns whether it must be called again within milliseconds. `fact_bytes` is the other topic's delivered total.
    pub fn poll(&mut self, now_ns: u64, packets: &Outbox, fact_bytes: u64) -> bool {
        let (globals, queue) = (self.globals, packets.get_send_state());
        self.update_confirmed_flows(now_ns, queue, fact_bytes);
        if self.trial.is_none() && now_ns >= self.next_trial_ns {
            self.start_trial(now_ns, queue);
        }
        let Some(trial) = &mut self.trial else { return false };
        if !trial.advance(now_ns, queue, |slot| globals.get_flow_bytes(slot)) {
            self.end_trial(now_ns, packets);
            return false;
        }
        packets.set_send_limit(Some(trial.send_limit));
        trial.needs_polling(queue)
    }

    fn update_confirmed_flows(&mut self, now_ns: u64, queue: SendState, fact_bytes: u64) {
        let earned_bytes = (queue.delivered_bytes + fact_bytes) * 3 / 2 + queue.delivered_count * RECORD_OVERHEAD_BYTES;
        let added_bytes = earned_bytes - std::mem::replace(&mut self.earned_bytes, earned_bytes);
        for slot in 0..MONITORED_FLOWS_MAX {
            let Some(MonitoredFlow { confirmation: Some(confirmation), .. }) = &mut self.slots[slot] else { continue };
            self.globals.allow_flow_cut(slot, added_bytes, ALLOWANCE_BYTES_MAX);
            if self.trial.is_some() || now_ns < confirmation.review_ns + REVIEW_PERIOD_NS {
                continue;
            }
            let flow_bytes = self.globals.get_flow_bytes(slot);
            if flow_bytes - confirmation.flow_bytes < (queue.delivered_bytes - confirmation.delivered_bytes) / 4 {
                self.release_slot(slot);
            } else {
                confirmation.review_ns = now_ns;
                confirmation.flow_bytes = flow_bytes;
                confirmation.delivered_bytes = queue.delivered_bytes;
            }
        }
    }

    fn start_trial(&mut self, now_ns: u64, queue: SendState) {
        let sample_count = self.globals.get_flow_sample_count();
        if sample_count - self.seen_sample_count < SAMPLE_COUNT_MIN {
            return;
        }
        let mut samples = self.globals.read_flow_samples(self.seen_sample_count..sample_count);
        self.seen_sample_count = sample_count;
        self.next_trial_ns = now_ns + TRIAL_INTERVAL_NS_MIN;
        self.retry_times_ns.retain(|_, retry_ns| *retry_ns > now_ns);
        samples.sort_unstable_by_key(Flow::id);
        let occurrences_min = samples.len().div_ceil(CANDIDATE_SHARE_INVERSE).max(2);
        let mut candidates = Vec::new();
        for occurrences in samples.chunk_by(|a, b| a.id() == b.id()).filter(|same| same.len() >= occurrences_min) {
            let flow = occurrences[0];
            if !self.retry_times_ns.contains_key(&flow.id())
                && self.slots.iter().flatten().all(|monitored| monitored.flow.id() != flow.id())
                && let Some(slot) = self.slots.iter().position(Option::is_none)
            {
                self.set_slot(slot, Some(flow));
                candidates.push(Candidate::new(slot, false));
            }
        }
        for (slot, monitored) in self.slots.iter_mut().enumerate() {
            if let Some(MonitoredFlow { confirmation: Some(confirmation), .. }) = monitored
                && now_ns >= confirmation.trial_ns + REVIEW_PERIOD_NS
            {
                confirmation.trial_ns = now_ns;
                candidates.push(Candidate::new(slot, true));
            }
        }
        if !candidates.is_empty() {
            self.trial = Some(Trial::new(candidates, now_ns, queue, fastrand::Rng::new()));
        }
    }

    /// Applies the verdicts so far, and lets records flow freely again.
    pub fn end_trial(&mut self, now_ns: u64, packets: &Outbox) {
        let Some(trial) = self.trial.take() else { return };
        let round_pause_ns = trial.get_round_pause_ns();
        let retry_ns = now_ns + (round_pause_ns * RETRY_INTERVAL_FACTOR).max(RETRY_INTERVAL_NS_MIN);
        for candidate in &trial.candidates {
            let slot = candidate.slot;
            let Some(monitored) = &mut self.slots[slot] else { continue };
            match (candidate.get_verdict(), &monitored.confirmation) {
                (Some(true), None) => {
                    say!("pidcap-probe: {} carries this probe's records: keeping only its headers", monitored.flow);
                    monitored.confirmation = Some(Confirmation {
                        trial_ns: now_ns,
                        review_ns: now_ns,
                        flow_bytes: self.globals.get_flow_bytes(slot),
                        delivered_bytes: packets.get_send_state().delivered_bytes,
                    });
                    self.globals.allow_flow_cut(slot, ALLOWANCE_BYTES_MAX, ALLOWANCE_BYTES_MAX);
                }
                (Some(false), _) | (None, None) => {
                    self.retry_times_ns.insert(monitored.flow.id(), retry_ns);
                    self.release_slot(slot);
                }
                (Some(true) | None, Some(_)) => {}
            }
        }
        self.next_trial_ns = now_ns + (round_pause_ns * TRIAL_INTERVAL_FACTOR).max(TRIAL_INTERVAL_NS_MIN);
        packets.set_send_limit(None);
    }

    fn release_slot(&mut self, slot: usize) {
        if let Some(MonitoredFlow { flow, confirmation: Some(_) }) = &self.slots[slot] {
            say!("pidcap-probe: {flow} no longer carries this probe's records: keeping it whole");
        }
        self.set_slot(slot, None);
    }

    fn set_slot(&mut self, slot: usize, flow: Option<Flow>) {
        self.slots[slot] = flow.map(|flow| MonitoredFlow { flow, confirmation: None });
        let used_slot_count = self.slots.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        self.globals.set_monitored_flow(slot, flow, used_slot_count);
    }
}
