//! What became of the packets that a probe saw.

mod omitted;

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

pub use omitted::Omitted;

pub const CAUSES: [&str; 6] = ["ring-full", "unwatched", "spool-full", "probe-died", "expired", "malformed"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Lost {
    pub ring_full: u64,
    pub unwatched: u64,
    pub spool_full: u64,
    pub probe_died: u64,
    pub expired: u64,
    pub malformed: u64,
}

impl Lost {
    /// Those causes that cost any.
    pub fn by_cause(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let Self { ring_full, unwatched, spool_full, probe_died, expired, malformed } = *self;
        CAUSES
            .into_iter()
            .zip([ring_full, unwatched, spool_full, probe_died, expired, malformed])
            .filter(|(_, n)| *n > 0)
    }

    pub fn total(&self) -> u64 {
        self.by_cause().fold(0, |sum, (_, packets)| sum.saturating_add(packets))
    }

    fn with(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            ring_full: combine(self.ring_full, other.ring_full),
            unwatched: combine(self.unwatched, other.unwatched),
            spool_full: combine(self.spool_full, other.spool_full),
            probe_died: combine(self.probe_died, other.probe_died),
            expired: combine(self.expired, other.expired),
            malformed: combine(self.malformed, other.malformed),
        }
    }

    /// For a loss that has a single cause.
    pub fn less(self, packets: u64) -> Self {
        let each = Self { probe_died: packets, expired: packets, malformed: packets, ..Self::default() };
        self.with(each, u64::saturating_sub)
    }
}

/// Counts come from probes, which may lie, so they saturate.
impl AddAssign for Lost {
    fn add_assign(&mut self, more: Self) {
        *self = self.with(more, u64::saturating_add);
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub archived: u64,
    pub filtered: u64,
    pub lost: Lost,
    /// Cut to their headers by `--max-rate`. They are among the others.
    pub truncated: u64,
    /// Cut packets are among the others too. Excluded packets are not.
    #[serde(default, skip_serializing_if = "Omitted::is_empty")]
    pub omitted: Omitted,
}

impl Counts {
    pub fn seen(&self) -> u64 {
        self.archived.saturating_add(self.filtered).saturating_add(self.lost.total())
    }

    fn with(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            archived: combine(self.archived, other.archived),
            filtered: combine(self.filtered, other.filtered),
            lost: self.lost.with(other.lost, combine),
            truncated: combine(self.truncated, other.truncated),
            omitted: self.omitted.combine_counts(other.omitted, combine),
        }
    }

    pub fn less(self, other: Self) -> Self {
        self.with(other, u64::saturating_sub)
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, more: Self) {
        *self = self.with(more, u64::saturating_add);
    }
}
