//! Tests whether flows carry the probe's records, by sending those one at a time between pauses of random length.
//!
//! A record that Kafka has acknowledged has crossed every relay on its way. So a flow that carries records gains about
//! one record's size while one is in flight, and little in the pauses. Any other flow ignores the schedule.

use crate::{
    clock::{MILLISECOND, SECOND},
    publisher::SendState,
};

/// A flow is feedback once its score reaches this, and is not once it falls below 0. A flow that passed three rounds
/// in ten by chance would get there in about one trial in a million.
const FEEDBACK_SCORE: i32 = 12;
const FAILED_ROUND_PENALTY: i32 = 3;
const PAUSE_NS_MIN: u64 = 5 * MILLISECOND;
/// A smaller record is lost among the protocols' overhead, so its round is not scored.
const RECORD_BYTES_MIN: u64 = 4096;
const UNSCORED_ROUNDS_MAX: u32 = 2;
/// If Kafka takes longer for a record, the trial is abandoned. That bounds a pause.
const PHASE_TIMEOUT_NS: u64 = 3 * SECOND / 2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// Until no record is in flight and one is queued.
    Preparing,
    PausedBefore {
        until_ns: u64,
    },
    Sending,
    PausedAfter {
        until_ns: u64,
    },
}

pub struct Candidate {
    /// Its index among the kernel's monitored flows.
    pub slot: usize,
    /// It is already being cut, and stays so unless it carries too little.
    is_confirmed: bool,
    score: i32,
    phase_start_bytes: u64,
    /// Bytes a nanosecond in the busier of the pauses around the record.
    paused_rate: f64,
    sending_bytes: u64,
}

impl Candidate {
    pub fn new(slot: usize, is_confirmed: bool) -> Self {
        let score = if is_confirmed { FEEDBACK_SCORE / 2 } else { 0 };
        Self { slot, is_confirmed, score, phase_start_bytes: 0, paused_rate: 0.0, sending_bytes: 0 }
    }

    /// Whether the flow is feedback, once that is decided.
    pub fn get_verdict(&self) -> Option<bool> {
        (!(0..FEEDBACK_SCORE).contains(&self.score)).then_some(self.score > 0)
    }

    fn score_round(&mut self, record_bytes: u64, sending_ns: u64) {
        let (record_bytes, sending_bytes) = (record_bytes as f64, self.sending_bytes as f64);
        let background_bytes = self.paused_rate * sending_ns as f64;
        let has_passed = if self.is_confirmed {
            sending_bytes >= record_bytes / 2.0
        } else {
            background_bytes <= sending_bytes / 2.0
                && (record_bytes / 2.0..=record_bytes * 3.0).contains(&(sending_bytes - background_bytes))
        };
        self.score += if has_passed { 1 } else { -FAILED_ROUND_PENALTY };
    }
}

pub struct Trial {
    pub candidates: Vec<Candidate>,
    /// How many of the run's records may have been handed to Kafka.
    pub send_limit: u64,
    phase: Phase,
    phase_start_ns: u64,
    phase_start_delivered_bytes: u64,
    /// Of the latest record.
    record_bytes: u64,
    sending_ns: u64,
    unscored_round_count: u32,
    random: fastrand::Rng,
}

impl Trial {
    pub fn new(candidates: Vec<Candidate>, now_ns: u64, queue: SendState, random: fastrand::Rng) -> Self {
        Self {
            candidates,
            send_limit: queue.delivered_count + queue.in_flight_count,
            phase: Phase::Preparing,
            phase_start_ns: now_ns,
            phase_start_delivered_bytes: queue.delivered_bytes,
            record_bytes: 0,
            sending_ns: 0,
            unscored_round_count: 0,
            random,
        }
    }

    /// Whether `advance` must be called again within milliseconds.
    pub fn needs_polling(&self, queue: SendState) -> bool {
        self.phase != Phase::Preparing || queue.in_flight_count + queue.waiting_count > 0
    }

    /// About how long the latest round has paused.
    pub fn get_round_pause_ns(&self) -> u64 {
        3 * self.get_pause_ns()
    }

    /// A pause is at least as long as a record takes, so that a flow's rates in the two can be compared.
    fn get_pause_ns(&self) -> u64 {
        self.sending_ns.max(PAUSE_NS_MIN)
    }

    /// Returns whether the trial goes on. `get_flow_bytes` gives the running total for a slot.
    pub fn advance(&mut self, now_ns: u64, queue: SendState, get_flow_bytes: impl Fn(usize) -> u64) -> bool {
        let phase_ns = now_ns - self.phase_start_ns;
        let is_delivered = queue.delivered_count >= self.send_limit;
        let next_phase = match self.phase {
            Phase::Preparing | Phase::Sending if phase_ns > PHASE_TIMEOUT_NS => return false,
            Phase::Preparing if is_delivered && queue.waiting_count > 0 => {
                // The spread must be wide, or the rounds can keep step with a periodic flow.
                let pause_ns = self.random.u64(self.get_pause_ns()..=4 * self.get_pause_ns());
                Phase::PausedBefore { until_ns: now_ns + pause_ns }
            }
            Phase::PausedBefore { until_ns } if now_ns >= until_ns => {
                self.send_limit += 1;
                Phase::Sending
            }
            Phase::Sending if is_delivered => {
                self.record_bytes = queue.delivered_bytes - self.phase_start_delivered_bytes;
                self.sending_ns = phase_ns;
                self.unscored_round_count =
                    if self.record_bytes < RECORD_BYTES_MIN { self.unscored_round_count + 1 } else { 0 };
                Phase::PausedAfter { until_ns: now_ns + self.get_pause_ns() }
            }
            Phase::PausedAfter { until_ns } if now_ns >= until_ns => Phase::Preparing,
            _ => return true,
        };
        for candidate in self.candidates.iter_mut().filter(|candidate| candidate.get_verdict().is_none()) {
            let total_bytes = get_flow_bytes(candidate.slot);
            let phase_bytes =
                total_bytes.saturating_sub(std::mem::replace(&mut candidate.phase_start_bytes, total_bytes));
            let rate = phase_bytes as f64 / phase_ns.max(1) as f64;
            match self.phase {
                Phase::PausedBefore { .. } => candidate.paused_rate = rate,
                Phase::Sending => candidate.sending_bytes = phase_bytes,
                Phase::PausedAfter { .. } if self.unscored_round_count == 0 => {
                    candidate.paused_rate = candidate.paused_rate.max(rate);
                    candidate.score_round(self.record_bytes, self.sending_ns);
                }
                _ => {}
            }
        }
        self.phase = next_phase;
        self.phase_start_ns = now_ns;
        self.phase_start_delivered_bytes = queue.delivered_bytes;
        self.unscored_round_count <= UNSCORED_ROUNDS_MAX
            && self.candidates.iter().any(|candidate| candidate.get_verdict().is_none())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RECORD_BYTES: u64 = 500_000;

    /// Runs a trial in steps of 1 ms, with records always queued and a link that takes `link_bytes` in a step.
    /// `get_flow_bytes` gives a flow's bytes in a step, from the step's number and the bytes that the probe sent in it.
    fn simulate_trial(
        seed: u64,
        is_confirmed: bool,
        link_bytes: u64,
        mut get_flow_bytes: impl FnMut(u64, u64) -> u64,
    ) -> Option<bool> {
        let mut queue = SendState { waiting_count: 1, ..SendState::default() };
        let mut trial = Trial::new(vec![Candidate::new(0, is_confirmed)], 0, queue, fastrand::Rng::with_seed(seed));
        let (mut flow_bytes, mut unsent_bytes) = (0, RECORD_BYTES);
        for step in 1.. {
            let sent_bytes = if queue.delivered_count < trial.send_limit { link_bytes.min(unsent_bytes) } else { 0 };
            unsent_bytes -= sent_bytes;
            if unsent_bytes == 0 {
                queue.delivered_count += 1;
                queue.delivered_bytes += RECORD_BYTES;
                unsent_bytes = RECORD_BYTES;
            }
            flow_bytes += get_flow_bytes(step, sent_bytes);
            if !trial.advance(step * MILLISECOND, queue, |_| flow_bytes) {
                break;
            }
        }
        trial.candidates[0].get_verdict()
    }

    #[test]
    fn a_relay_is_feedback_on_any_link_even_when_shared() {
        for link_bytes in [500, 10_000, 500_000] {
            for shared_bytes in [0, link_bytes / 2] {
                let verdict = simulate_trial(1, false, link_bytes, |_, sent_bytes| sent_bytes * 11 / 10 + shared_bytes);
                assert_eq!(verdict, Some(true), "link {link_bytes}, shared {shared_bytes}");
            }
        }
    }

    #[test]
    fn ordinary_traffic_is_not_feedback_at_any_rate_or_period() {
        for seed in 0..20_000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let link_bytes = random.u64(5000..500_000);
            let (period, offset) = (random.u64(1..100), random.u64(..100));
            let burst_steps = random.u64(1..=period);
            // A burst is about as large as a record, which is the hardest case.
            let step_bytes = random.u64(RECORD_BYTES / 2..RECORD_BYTES * 2) / burst_steps;
            let verdict = simulate_trial(seed, false, link_bytes, |step, _| {
                if (step + offset) % period < burst_steps { step_bytes } else { 0 }
            });
            assert_eq!(verdict, Some(false), "seed {seed}");
        }
    }

    #[test]
    fn a_confirmed_flow_is_released_once_it_no_longer_carries_records() {
        assert_eq!(simulate_trial(1, true, 100_000, |_, _| 10_000), Some(false));
    }

    #[test]
    fn a_confirmed_flow_stays_confirmed_under_heavy_shared_traffic() {
        assert_eq!(simulate_trial(1, true, 100_000, |_, sent_bytes| sent_bytes + 300_000), Some(true));
    }

    #[test]
    fn an_outage_ends_the_trial_without_a_verdict() {
        assert_eq!(simulate_trial(1, false, 0, |_, _| 1000), None);
    }
}
