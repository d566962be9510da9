//! How fast a backlog goes to Kafka, so that a fleet that comes back at once does not flatten the brokers.

use std::time::{Duration, Instant};

/// On top of the rate at which the backlog grows, so that it always shrinks.
const CATCH_UP_BYTES_A_SECOND: f64 = (8 << 20) as f64;
/// Below the enricher's patience with a silent probe.
const JITTER_MAX: Duration = Duration::from_secs(8);

pub struct Pace {
    /// When all that has been sent is paid for.
    free_at: Instant,
    /// This probe's place in the fleet, from 0 to 1.
    turn: f64,
}

impl Pace {
    pub fn new(now: Instant, turn: f64) -> Self {
        Self { free_at: now, turn }
    }

    fn price(bytes: u64) -> Duration {
        Duration::from_secs_f64(bytes as f64 / CATCH_UP_BYTES_A_SECOND)
    }

    pub fn allows(&self, now: Instant) -> bool {
        now >= self.free_at
    }

    /// The longer the outage, the more every probe holds, and the further apart they start.
    pub fn resume_after(&mut self, outage: Duration, now: Instant) {
        self.free_at = now + (outage / 4).min(JITTER_MAX).mul_f64(self.turn);
    }

    /// `added` has joined the backlog since the last call.
    pub fn spend(&mut self, bytes: u64, added: u64, now: Instant) {
        self.free_at = now + Self::price(bytes.saturating_sub(added));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fleet_resumes_at_different_times() {
        let now = Instant::now();
        let resumed = |after: u64| {
            let mut fleet: Vec<_> = (0..100).map(|turn| Pace::new(now, f64::from(turn) / 100.0)).collect();
            fleet.iter_mut().for_each(|pace| pace.resume_after(Duration::from_secs(3600), now));
            fleet.iter().filter(|pace| pace.allows(now + Duration::from_secs(after))).count()
        };
        assert_eq!([0, 4, 8].map(resumed), [1, 51, 100]);
    }

    #[test]
    fn only_what_shrinks_the_backlog_is_paid_for() {
        let now = Instant::now();
        let mut pace = Pace::new(now, 0.0);
        pace.spend(12 << 20, 4 << 20, now);
        assert!(!pace.allows(now + Duration::from_millis(999)) && pace.allows(now + Duration::from_secs(1)));
        pace.spend(12 << 20, 12 << 20, now);
        assert!(pace.allows(now));
    }
}
