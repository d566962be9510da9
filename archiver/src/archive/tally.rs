//! A run's totals after a batch. Batches carry totals, not differences, so that one which goes missing shows.

use serde::{Deserialize, Serialize};

use super::batch::Batch;
use crate::seal::counts::{Counts, Lost};

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Tally {
    #[serde(default)]
    pub mark_ns: u64,
    pub published: u64,
    /// The probe's own. None in a cursor of version 1.
    pub counts: Option<Counts>,
    /// The batch's.
    pub offset: Option<u64>,
}

impl Tally {
    pub fn at_start() -> Self {
        Self { counts: Some(Counts::default()), ..Self::default() }
    }

    pub fn after(self, batch: &Batch) -> Self {
        let totals = batch.totals;
        let lost = Lost {
            ring_full: totals.lost_ring_full,
            unwatched: totals.lost_unwatched,
            spool_full: totals.lost_spool_full,
            ..Lost::default()
        };
        Self {
            mark_ns: self.mark_ns.max(batch.header.complete_before_ns),
            published: totals.published,
            counts: Some(Counts {
                archived: 0,
                filtered: totals.filtered,
                lost,
                truncated: totals.truncated,
                omitted: totals.into(),
            }),
            offset: Some(batch.position.offset),
        }
    }

    /// The packets of batches that should have come before this one.
    pub fn missing_before(self, batch: &Batch) -> u64 {
        batch.totals.published.saturating_sub(batch.packets.len() as u64).saturating_sub(self.published)
    }

    /// What the probe filtered, cut and lost from here to that batch.
    pub fn counted_until(self, batch: &Batch) -> Counts {
        match self.counts.zip(self.after(batch).counts) {
            Some((before, now)) => now.less(before),
            None => Counts { lost: Lost { ring_full: batch.lost_since_last, ..Lost::default() }, ..Counts::default() },
        }
    }
}

/// How much of the totals is one batch's, with the batches before it that went missing.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Share {
    pub sequence: u64,
    pub published: u64,
    pub counted: Counts,
}
