//! Counts a header field's values in the packets that a query means, for each host, process and interval.

pub mod command;
pub mod field;

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use foldhash::HashMap;
use jiff::{SignedDuration, Timestamp};
use rayon::prelude::*;
use serde::Serialize;

use crate::{
    contents::Life,
    export::source::Source,
    search::{
        Refusal, Search,
        catalog::{Detail, File},
    },
    times::{MINUTE_NS, utc},
};
use field::Field;

pub const BITS_MAX: u8 = 12;
pub const BITS_DEFAULT: u8 = 4;
/// Bins that are not empty, of all the histograms that are still growing.
const HELD_BINS_MAX: usize = 10_000_000;
const FILES_AT_ONCE: usize = 16;

#[derive(Clone, Copy)]
pub struct Shape {
    pub field: Field,
    /// There are 2 to this power of bins, unless the field has fewer values.
    pub bits: u8,
    /// None for the whole period.
    pub interval: Option<SignedDuration>,
}

pub fn interval(text: &str) -> Result<SignedDuration, String> {
    let interval = text.trim().parse().map(SignedDuration::from_secs).or_else(|_| crate::times::age(text));
    let is_fit = |it: &SignedDuration| (1..1 << 32).contains(&it.as_secs()) && it.subsec_nanos() == 0;
    interval.ok().filter(is_fit).ok_or_else(|| "give whole seconds or more, such as 1s or 5min".to_owned())
}

#[derive(Serialize)]
pub struct Histogram {
    pub host: String,
    pub pid: Option<u32>,
    pub name: Option<String>,
    pub start: Option<Timestamp>,
    /// Of its first and last value.
    pub first: Timestamp,
    pub last: Timestamp,
    pub values: u64,
    pub bin_width: u64,
    pub bin_count: u32,
    /// Those that are not empty, by their numbers.
    pub bins: BTreeMap<u16, u64>,
}

/// The interval's number, the host, and the process with its name.
type Key = (u64, String, Option<Life>, Option<String>);

impl Histogram {
    fn add(&mut self, more: Self) {
        (self.first, self.last, self.values) =
            (self.first.min(more.first), self.last.max(more.last), self.values + more.values);
        more.bins.into_iter().for_each(|(bin, count)| *self.bins.entry(bin).or_default() += count);
    }
}

impl Shape {
    fn interval_ns(&self) -> u64 {
        self.interval.map_or(u64::MAX, |interval| interval.as_nanos() as u64)
    }

    fn count(&self, file: &File, search: &Search, buffer: &mut Vec<u8>) -> Result<Vec<(Key, Histogram)>> {
        let (bits, mut counts) = (self.bits.min(self.field.bits()), HashMap::default());
        let shift = self.field.bits() - bits;
        Source::new(file.clone()).fill(search, buffer, |packet, _, _| {
            let time_ns = packet.head.time_ns;
            self.field.each_value(packet.frame(), |value| {
                let fresh = || (packet.actor.clone(), [time_ns; 2], HashMap::<u16, u64>::default());
                let (_, times_ns, bins) =
                    counts.entry((time_ns / self.interval_ns(), packet.actor_number)).or_insert_with(fresh);
                times_ns[1] = time_ns;
                *bins.entry((u64::from(value) >> shift) as u16).or_default() += 1;
            });
        })?;
        let found = counts.into_iter().map(|((interval, _), (actor, times_ns, bins))| {
            let (host, [first, last]) = (file.host.to_string(), times_ns.map(utc));
            let key = (interval, host.clone(), actor.life(file.clock_offset_ns), actor.name.clone());
            let (values, bin_width, bin_count, bins) =
                (bins.values().sum(), 1 << shift, 1 << bits, bins.into_iter().collect());
            (
                key,
                Histogram {
                    host,
                    pid: actor.pid,
                    name: actor.name,
                    start: actor.start,
                    first,
                    last,
                    values,
                    bin_width,
                    bin_count,
                    bins,
                },
            )
        });
        Ok(found.collect())
    }
}

/// In the order of their intervals. It reads the packets themselves, and checks their seals.
pub fn each(search: &Search, shape: Shape, mut take: impl FnMut(Histogram) -> Result<()>) -> Result<()> {
    let mut growing = BTreeMap::<Key, Histogram>::new();
    for batch in search.batches(Detail::Nothing) {
        for files in batch?.chunks(FILES_AT_ONCE) {
            search.must_be_in_time()?;
            let current = (files[0].minute * MINUTE_NS / shape.interval_ns(), String::new(), None, None);
            let later = growing.split_off(&current);
            std::mem::replace(&mut growing, later).into_values().try_for_each(&mut take)?;
            let found = files.par_iter().map_init(Vec::new, |buffer, file| shape.count(file, search, buffer));
            for (key, more) in found.collect::<Result<Vec<_>>>()?.into_iter().flatten() {
                match growing.get_mut(&key) {
                    Some(known) => known.add(more),
                    None => drop(growing.insert(key, more)),
                }
            }
            // A histogram itself takes as much as some twenty bins.
            let held: usize = growing.values().map(|histogram| 20 + histogram.bins.len()).sum();
            ensure!(
                held <= HELD_BINS_MAX,
                Refusal("that is too many histograms: narrow the query, or ask for fewer bins".to_owned())
            );
        }
    }
    growing.into_values().try_for_each(take)
}
