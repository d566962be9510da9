//! Recovers a run's cursor from the host's manifests.
//! - Normally the run's newest manifest has an exact copy, or the expiry record does if that manifest has expired.
//! - Manifests of version 0.4.0 have none. The cursor is then estimated from their times, sequence numbers and counts.
//! - If later manifests of the run may be damaged or gone, its totals are unknown. They are then taken from the next
//!   batch, so that no packet is counted as lost without proof.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, BufReader},
    path::{Path, PathBuf},
};

use anyhow::Result;
use pcap_file::pcapng::{Block, PcapNgReader};
use pidcap_kafka::say;
use pidcap_schemas::HostName;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{
    cursor::{self, CURSORS, Cursor, StoredCursor},
    run_list,
    source::{MARK, MISSING, Source},
    tally::Tally,
};
use crate::{
    contents::PACKETS,
    disk, retention,
    seal::{
        chain::{Chain, Chains},
        counts::Counts,
        keys::Keys,
        manifest::{self, Capture, Content, ExpiredCursor, Then},
    },
    times::ns_of,
};

/// What is filed in addition to what the cursor's sequence numbers say.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Estimate {
    /// Process events and losses before this boot time, whatever their batch.
    events_before_ns: u64,
    /// The last packet in the run's files whose manifests are damaged, in UTC.
    last_unsealed_packet_ns: Option<u64>,
}

impl Estimate {
    /// For item `index` of `source`, at the boot time `time_ns`.
    pub fn is_filed(&self, source: &Source, time_ns: u64, index: usize) -> bool {
        let is_event = index == MISSING || source.is_fact(index);
        let utc_ns = source.batch.conditions.utc_ns(time_ns);
        (is_event && time_ns < self.events_before_ns)
            || utc_ns.zip(self.last_unsealed_packet_ns).is_some_and(|(utc_ns, last_ns)| utc_ns <= last_ns)
    }
}

/// Parses `HOST_MINUTE_TIME-RUN.*`. The name of a manifest without a packet file has no run.
pub fn parse_run_in_name(path: &Path) -> Option<u64> {
    let part = path.file_name()?.to_str()?.rsplit('_').next()?;
    u64::from_str_radix(part.split('-').nth(1)?.get(..16)?, 16).ok()
}

/// In UTC. Reads the file up to its first damaged block.
fn read_last_packet_ns(path: &Path) -> Option<u64> {
    let mut reader = PcapNgReader::new(BufReader::new(disk::open_plain(path).ok()?)).ok()?;
    let mut last_ns = None;
    while let Some(Ok((block, _))) = reader.next_block() {
        if let Block::EnhancedPacket(packet) = block {
            last_ns = u64::try_from(packet.timestamp.as_nanos()).ok();
        }
    }
    last_ns
}

struct SealedCapture {
    link: u64,
    capture: Box<Capture>,
    /// As JSON text, which takes a fraction of the memory.
    cursor: Option<String>,
}

/// `captures` are those of one run, in the order of the chain.
fn estimate_cursor(captures: &[SealedCapture]) -> Option<Cursor> {
    let newest = &captures.last()?.capture;
    let covered_ns = ns_of(newest.to).saturating_sub_signed(newest.clock.offset_ns);
    let (mut counts, mut seen_sequence, mut done_sequence) = (Counts::default(), 0, 0);
    for SealedCapture { capture, .. } in captures {
        counts += capture.packets;
        seen_sequence = seen_sequence.max(capture.source.packet_sequences[1]);
        // A run that is closed files all that it has read, also what is later than its progress mark.
        if capture.then != Then::WentOn {
            done_sequence = seen_sequence;
        }
    }
    let published_parts = [counts.archived, counts.lost.probe_died, counts.lost.expired, counts.lost.malformed];
    let tally = Tally {
        // Any mark above 0 leaves the events of the batches that are read again at their own times.
        mark_ns: if newest.then == Then::WentOn { 1 } else { covered_ns },
        published: published_parts.into_iter().fold(0, u64::saturating_add),
        counts: Some(counts),
        offset: Some(newest.source.packet_offsets[1]),
    };
    Some(Cursor {
        done_sequence,
        tally,
        seen_sequence,
        last: (covered_ns.saturating_sub(1), u64::MAX, MARK),
        filed_shares: Vec::new(),
        covered_ns: Some(covered_ns),
        estimate: Some(Estimate { events_before_ns: covered_ns, ..Estimate::default() }),
    })
}

/// What one pass over a host's manifests found of some runs.
#[derive(Default)]
struct ChainScan {
    head_link: u64,
    intact_links: Vec<u64>,
    damaged_paths: Vec<PathBuf>,
    /// In the order of the chain.
    captures_by_run: BTreeMap<u64, Vec<SealedCapture>>,
    expired_cursors: Vec<ExpiredCursor>,
}

impl ChainScan {
    fn read(host_directory: &Path, keys: &Keys, head_link: u64, runs: &BTreeSet<u64>) -> io::Result<Self> {
        let open = |path: PathBuf| {
            let manifest = keys.open_in(host_directory, &path).map_err(|_| path)?.manifest;
            let Content::Capture(capture) = manifest.content else { return Ok((manifest.link, None)) };
            let run = capture.parse_run().filter(|run| runs.contains(run));
            let cursor = manifest.cursor.map(|cursor| cursor.to_string());
            Ok((manifest.link, run.map(|run| (run, SealedCapture { link: manifest.link, capture, cursor }))))
        };
        let expired_cursors = retention::read_latest_record(keys, host_directory).unwrap_or_default().cursors;
        let mut scan = Self { head_link, expired_cursors, ..Self::default() };
        for result in manifest::paths(host_directory)?.into_par_iter().map(open).collect::<Vec<_>>() {
            match result {
                Ok((link, selected)) => {
                    scan.intact_links.push(link);
                    if let Some((run, capture)) = selected {
                        scan.captures_by_run.entry(run).or_default().push(capture);
                    }
                }
                Err(path) => scan.damaged_paths.push(path),
            }
        }
        scan.captures_by_run.values_mut().for_each(|captures| captures.sort_by_key(|capture| capture.link));
        Ok(scan)
    }

    /// Whether any link after `link` is damaged, missing or expired.
    fn has_gap_after(&self, link: u64) -> bool {
        let intact_count = self.intact_links.iter().filter(|other| **other > link).count();
        (intact_count as u64) < self.head_link.saturating_sub(link)
    }

    /// None if the run has sealed nothing.
    fn recover_cursor(&self, run: u64) -> Option<Cursor> {
        let captures = self.captures_by_run.get(&run).map(Vec::as_slice).unwrap_or_default();
        let expired = self.expired_cursors.iter().find(|expired| u64::from_str_radix(&expired.run, 16) == Ok(run));
        let copies = [
            captures.last().map(|newest| (newest.link, newest.cursor.clone())),
            expired.map(|expired| (expired.link, Some(expired.cursor.to_string()))),
        ];
        let newest_copy = copies.into_iter().flatten().max();
        let (cursor, is_incomplete) =
            match newest_copy.and_then(|(link, copy)| Some((link, StoredCursor::parse(copy?.as_bytes())?))) {
                Some((link, stored)) => (Some(stored.cursor), self.has_gap_after(link)),
                None => (estimate_cursor(captures), self.has_gap_after(0)),
            };

        // A damaged manifest before the newest intact one does not matter.
        let covered_utc_ns = captures.last().map_or(0, |newest| ns_of(newest.capture.to));
        let damaged_paths = self.damaged_paths.iter().filter(|path| parse_run_in_name(path) == Some(run));
        let packet_times = damaged_paths.filter_map(|path| read_last_packet_ns(&path.with_extension(PACKETS)));
        let last_unsealed_packet_ns = packet_times.filter(|time_ns| *time_ns >= covered_utc_ns).max();
        if !is_incomplete && last_unsealed_packet_ns.is_none() {
            return cursor;
        }
        let mut cursor = cursor.unwrap_or_default();
        cursor.tally = Tally { published: u64::MAX, counts: None, ..cursor.tally };
        cursor.estimate.get_or_insert_default().last_unsealed_packet_ns = last_unsealed_packet_ns;
        Some(cursor)
    }
}

/// Replaces the cursor files of `runs`, which are missing or damaged. `chain` is that of `host`.
pub fn restore_cursors(chains: &Chains, chain: &Chain, host: &HostName, runs: &BTreeSet<u64>) -> Result<()> {
    let scan = ChainScan::read(&chain.folder(), &*chains.get_endorsed_keys()?, chain.next_link()? - 1, runs)?;
    for &run in runs {
        let path = chains.root.join(cursor::format_name(host, run));
        if let Some(quarantined) = disk::quarantine_file(&path)? {
            say!("pidcap: the cursor {path:?} is damaged: moved it to {quarantined:?}");
        }
        if let Some(cursor) = scan.recover_cursor(run) {
            disk::write_durably(&path, &cursor.encode(None))?;
            say!("pidcap: recovered the cursor {path:?} from the manifests");
        }
    }
    Ok(())
}

/// Returns the directory of the cursors of `host`.
pub fn repair_directories(root: &Path, host: &HostName) -> io::Result<PathBuf> {
    let directory = root.join(CURSORS).join(host.as_str());
    disk::repair_directory(&root.join(CURSORS))?;
    disk::repair_directory(&directory)?;
    Ok(directory)
}

/// Checks the cursors of all of the host's runs, also those that have ended.
pub fn repair_cursors(chains: &Chains, host: &HostName) -> Result<()> {
    let root = &chains.root;
    let paths = disk::entries(&repair_directories(root, host)?)?;
    let parse_run = |path: &PathBuf| u64::from_str_radix(path.file_name()?.to_str()?.strip_suffix(".json")?, 16).ok();
    let mut runs = run_list::read_stored_runs(root, host).unwrap_or_default();
    runs.extend(paths.iter().filter_map(parse_run));
    let needs_recovery = |run: &u64| StoredCursor::read(&root.join(cursor::format_name(host, *run))).is_none();
    runs.retain(needs_recovery);
    if runs.is_empty() {
        return Ok(());
    }
    let chain = chains.lock(host)?;
    // Another archiver may have been first.
    runs.retain(needs_recovery);
    restore_cursors(chains, &chain, host, &runs)
}
