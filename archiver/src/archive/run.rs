//! Puts one run's packets, counts and process facts in time order, and divides them into segments.
//! - An item is written once the run's progress mark has passed it, since CPUs reorder packets.
//! - A segment holds one minute under one set of conditions, and is sealed when the mark leaves that minute.
//! - A batch may be given again, at once or after a restart. Its items are filed once.

use std::{collections::VecDeque, rc::Rc};

use anyhow::Result;

use super::{
    batch::Batch,
    cursor::Cursor,
    segment::Segment,
    source::{MARK, MISSING, Source},
    store::{Key, RunStore},
    tally::{Share, Tally},
};
use crate::{
    seal::{counts::Lost, manifest::Then},
    times::MINUTE_NS,
};

const FILE_BYTES_MAX: usize = 512 << 20;
/// Past this, packets stop waiting for the mark, and one that proves earlier starts a new file.
const WAITING_BYTES_MAX: usize = 256 << 20;

struct Item {
    key: Key,
    source: Rc<Source>,
}

struct Open {
    segment: Segment,
    last: Key,
    offset: i64,
}

pub struct Run<'a> {
    store: RunStore<'a>,
    cursor: Cursor,
    file_bytes_max: usize,
    /// Of the latest batch.
    sequence: u64,
    tally: Tally,
    waiting: VecDeque<Item>,
    waiting_bytes: usize,
    /// Of the batches from the oldest that has items waiting.
    shares: VecDeque<Share>,
    open: Option<Open>,
}

impl<'a> Run<'a> {
    pub fn resume(store: RunStore<'a>) -> Result<Self> {
        let cursor = store.resume()?;
        Ok(Self {
            store,
            file_bytes_max: FILE_BYTES_MAX,
            sequence: cursor.done_sequence,
            tally: cursor.tally,
            cursor,
            waiting: VecDeque::new(),
            waiting_bytes: 0,
            shares: VecDeque::new(),
            open: None,
        })
    }

    pub fn wants(&self, sequence: u64) -> bool {
        sequence > self.sequence
    }

    /// Whether a cut after this batch is news, and not a repeat from before later batches.
    pub fn is_at(&self, sequence: u64) -> bool {
        sequence >= self.sequence
    }

    pub fn tally(&self) -> Tally {
        self.tally
    }

    /// The oldest attribution that is not yet wholly in finished files.
    pub fn needed_offset(&self) -> Option<i64> {
        self.waiting.iter().map(|item| item.source.offset).chain(self.open.as_ref().map(|open| open.offset)).min()
    }

    /// `missing` are the packets of the batches before it that never came.
    pub fn add(&mut self, batch: Batch, missing: Lost, offset: i64) -> Result<()> {
        let (sequence, before) = (batch.header.sequence, self.tally);
        // A run has no mark until its ring has once been emptied. Counts wait for a batch that has a time.
        let Some(mark_ns) = Some(batch.header.complete_before_ns).filter(|&mark_ns| mark_ns > 0).or(batch.first_ns())
        else {
            return Ok(());
        };
        let Cursor { seen_sequence, last, ref filed_shares, estimate, .. } = self.cursor;
        let is_filed = |key: Key| sequence <= seen_sequence && key <= last;
        let (published, counted) =
            (batch.totals.published.saturating_sub(before.published), before.counted_until(&batch));
        self.shares.push_back(Share { sequence, published, counted });
        let mut source = Source { offset, before, missing, counted, batch };
        let read_again = filed_shares.iter().filter(|filed| (self.sequence + 1..=sequence).contains(&filed.sequence));
        read_again.for_each(|filed| source.deduct(filed, is_filed));
        (self.sequence, self.tally) = (sequence, before.after(&source.batch));
        self.waiting_bytes += source.batch.block.len();
        let source = Rc::new(source);
        let keys = source.items(mark_ns).filter_map(|(time_ns, place)| match (time_ns, sequence, place) {
            _ if estimate.is_some_and(|estimate| estimate.is_filed(&source, time_ns, place)) => None,
            key if !is_filed(key) => Some(key),
            // They have gone missing since their time was sealed.
            (_, _, MISSING) => Some((last.0 + 1, sequence, MISSING)),
            _ => None,
        });
        self.waiting.extend(keys.map(|key| Item { key, source: source.clone() }));

        let mark_ns = self.tally.mark_ns;
        if self.waiting_bytes > WAITING_BYTES_MAX {
            self.write_before(u64::MAX)?;
        } else if mark_ns > before.mark_ns {
            self.write_before(mark_ns)?;
        }
        let is_over = |Open { segment, .. }: &Open| {
            segment.conditions.utc_ns(mark_ns).is_none_or(|mark| mark / MINUTE_NS > segment.minute)
        };
        if self.open.as_ref().is_some_and(is_over) {
            self.seal(mark_ns, Then::WentOn)?;
        }
        self.open.as_mut().map_or(Ok(()), |open| open.segment.flush(mark_ns, &self.store))
    }

    /// Files all that is waiting, for a run that has ended or been cut.
    pub fn close(mut self, then: Then) -> Result<()> {
        self.write_before(u64::MAX)?;
        self.seal(u64::MAX, then)
    }

    pub fn discard_unsealed(self) -> Result<()> {
        self.open.and_then(|open| open.segment.abandon()).map_or(Ok(()), |name| self.store.discard(&name))
    }

    fn write_before(&mut self, mark_ns: u64) -> Result<()> {
        self.waiting.make_contiguous().sort_by_key(|item| item.key);
        self.waiting_bytes = 0;
        while let Some(Item { key, source }) = self.waiting.front().filter(|item| item.key.0 < mark_ns) {
            let (batch, (boot_ns, sequence, place)) = (&source.batch, *key);
            let open = self.open.get_or_insert_with(|| {
                let utc_ns = |boot_ns| batch.conditions.utc_ns(boot_ns);
                // A fact may be as old as the batch before, which had its own clock offset.
                let time_ns = utc_ns(boot_ns).unwrap_or_default();
                Open {
                    segment: Segment::begin(batch, time_ns, self.cursor.covered_ns.and_then(utc_ns)),
                    last: *key,
                    offset: i64::MAX,
                }
            });
            let segment = &mut open.segment;
            let time_ns = segment.conditions.utc_ns(boot_ns).unwrap_or_default();
            // Equal times stay together, since a file is named after its first.
            let is_full = segment.packet_bytes() >= self.file_bytes_max && time_ns > segment.last_ns;
            // Process facts do not depend on the conditions, and must not divide packet files.
            let is_alike =
                source.is_fact(place) || sequence == segment.sequence || batch.conditions == segment.conditions;
            if is_full || !is_alike || time_ns / MINUTE_NS != segment.minute || time_ns < segment.last_ns {
                self.seal(boot_ns, Then::WentOn)?;
                continue;
            }
            segment.reach(batch, time_ns, source.is_fact(place));
            if self.store.keeps(segment.minute) {
                source.write(place, segment, &self.store)?;
            }
            (open.last, open.offset) = (*key, open.offset.min(source.offset));
            self.waiting.pop_front();
        }
        let oldest = self.waiting.iter().map(|item| item.key.1).min().unwrap_or(u64::MAX);
        self.shares.retain(|share| share.sequence >= oldest);
        Ok(())
    }

    /// Each later batch's share, less what is still waiting.
    fn filed_shares(&self, done_sequence: u64) -> Vec<Share> {
        let mut shares: Vec<_> = self.shares.iter().filter(|share| share.sequence > done_sequence).copied().collect();
        for Item { key: (_, sequence, place), source } in &self.waiting {
            let index = shares.partition_point(|share| share.sequence < *sequence);
            let Share { published, counted, .. } = &mut shares[index];
            match *place {
                MARK => *counted = counted.less(source.counted),
                MISSING => *published = published.saturating_sub(source.missing.total()),
                _ => *published = published.saturating_sub(u64::from(!source.is_fact(*place))),
            }
        }
        let not_read_again = self.cursor.filed_shares.iter().filter(|share| share.sequence > self.sequence);
        shares.into_iter().chain(not_read_again.copied()).collect()
    }

    /// `next_ns` is the time of what comes after the segment.
    fn seal(&mut self, next_ns: u64, then: Then) -> Result<()> {
        let Some(Open { segment, last, .. }) = self.open.take() else { return Ok(()) };
        let oldest_waiting =
            self.waiting.iter().min_by_key(|item| item.key.1).map(|item| (item.key.1 - 1, item.source.before));
        let (done_sequence, tally) = oldest_waiting.unwrap_or((self.sequence, self.tally));
        let seen_sequence = self.sequence.max(self.cursor.seen_sequence);
        let covered_ns = next_ns.min(self.tally.mark_ns).min(segment.minute_end_boot_ns());
        let cursor = Cursor {
            done_sequence,
            tally,
            seen_sequence,
            last,
            filed_shares: self.filed_shares(done_sequence),
            covered_ns: Some(covered_ns),
            estimate: None,
        };
        self.store.publish(segment.finish(covered_ns, then)?, cursor.clone())?;
        self.cursor = cursor;
        Ok(())
    }
}

#[cfg(test)]
mod tests;
