//! One file on its way into an export. Packets are judged on the very bytes that are hashed, and never by the index.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::{
    contents::{
        self, PACKETS,
        scanner::{Head, Packet, STEP_BYTES, Scanner},
        seals::{Seal, SealedFile},
    },
    query::Known,
    search::{Search, catalog::File},
};

const FIRST_ROOM_BYTES: usize = 16 << 10;

/// As a receipt lists it.
#[derive(Serialize)]
pub struct Used {
    pub host: String,
    /// Within the host's folder.
    pub file: String,
    /// How many the export has of it.
    pub packets: u64,
    /// How much of it there was, and the hash of that.
    pub bytes: u64,
    pub sha256: String,
    /// None if it was still being written.
    pub seal: Option<Seal>,
    #[serde(skip)]
    pub times_ns: [u64; 2],
}

#[derive(Clone, Copy, Default)]
struct StrandState {
    /// With the number of cuts that had passed.
    verdict: Option<(bool, u32)>,
    has_context: bool,
}

pub struct Source {
    pub file: File,
    pub scanner: Scanner,
    hash: Sha256,
    sealed: Option<SealedFile>,
    strands: Vec<StrandState>,
    /// Matching packets' blocks, of which so many bytes have been taken.
    blocks: Vec<u8>,
    taken: usize,
    pub room_bytes: usize,
    pub is_read: bool,
    /// The export's number for each of its interfaces.
    pub interfaces: Vec<Option<u32>>,
    packets: u64,
    times_ns: [u64; 2],
}

pub fn push_block(packet: &Packet, adds_context: bool, blocks: &mut Vec<u8>) {
    let Some(at) = packet.lacks_context_at.filter(|_| adds_context) else {
        return blocks.extend_from_slice(packet.block);
    };
    let (block, length) = (packet.block, ((packet.block.len() + packet.context.len()) as u32).to_le_bytes());
    for part in [&block[..4], &length, &block[8..at], packet.context, &block[at..block.len() - 4], &length] {
        blocks.extend_from_slice(part);
    }
}

impl Source {
    pub fn new(file: File) -> Self {
        let (scanner, hash, sealed, strands, blocks, interfaces) = Default::default();
        let (taken, room_bytes, is_read, packets, times_ns) = (0, FIRST_ROOM_BYTES, false, 0, [u64::MAX, 0]);
        Self { file, scanner, hash, sealed, strands, blocks, taken, room_bytes, is_read, interfaces, packets, times_ns }
    }

    /// It has grown, or been sealed, and the query may have come to mean more processes.
    pub fn going_on_as(mut self, file: File) -> Self {
        (self.file, self.is_read) = (file, false);
        self.strands.iter_mut().for_each(|strand| strand.verdict = None);
        self
    }

    pub fn wants_more(&self) -> bool {
        !self.is_read && self.blocks.len() - self.taken < self.room_bytes / 2
    }

    /// Reads on while it has room. `push` gets each matching packet, and whether its context is to be added.
    pub fn fill(
        &mut self,
        search: &Search,
        buffer: &mut Vec<u8>,
        push: impl FnMut(&Packet, bool, &mut Vec<u8>),
    ) -> Result<()> {
        search.must_be_in_time()?;
        let path = self.file.path(&search.catalog.seals.root);
        let advice = if self.file.unsealed_bytes.is_some() { "repeat this" } else { "run pidcap verify" };
        self.read_on(&path, search, buffer, push).with_context(|| format!("cannot use {path:?} ({advice})"))
    }

    fn read_on(
        &mut self,
        path: &Path,
        search: &Search,
        buffer: &mut Vec<u8>,
        mut push: impl FnMut(&Packet, bool, &mut Vec<u8>),
    ) -> Result<()> {
        if self.sealed.is_none() && self.file.unsealed_bytes.is_none() {
            self.sealed = Some(search.catalog.seals.find_file(&self.file.host, &self.file.stem, PACKETS)?);
        }
        let opened = self.sealed.as_ref().map_or_else(|| Ok(contents::open_packets(path)?), SealedFile::open)?;
        let Self { file, scanner, hash, strands, blocks, packets, times_ns, .. } = self;
        blocks.drain(..std::mem::take(&mut self.taken));
        scanner.stop_at(file.unsealed_bytes);
        while !self.is_read && blocks.len() < self.room_bytes {
            // Few packets may match, and a small step then costs more than it saves.
            let step_bytes = self.room_bytes.max(scanner.position() as usize / 64).min(STEP_BYTES);
            let read = scanner.step(&opened, (buffer, step_bytes), |packet| {
                let time_ns = packet.head.time_ns;
                strands.resize(strands.len().max(packet.strand as usize + 1), StrandState::default());
                let strand = &mut strands[packet.strand as usize];
                let cuts = search.cuts_ns.partition_point(|&cut| cut <= time_ns) as u32;
                if strand.verdict.is_none_or(|(_, then)| then != cuts) {
                    let known =
                        Known { times_ns: [time_ns; 2], flow: Some(&packet.flow), ..file.known(Some(packet.actor)) };
                    strand.verdict = Some((search.query.holds(&known) == Some(true), cuts));
                }
                if strand.verdict.is_some_and(|(matches, _)| matches) {
                    push(
                        packet,
                        !std::mem::replace(&mut strand.has_context, true) && packet.lacks_context_at.is_some(),
                        blocks,
                    );
                    (*packets, *times_ns) = (*packets + 1, [times_ns[0].min(time_ns), time_ns]);
                }
            })?;
            hash.update(read);
            self.is_read = read.is_empty();
        }
        if self.is_read {
            self.check_end(&opened)?;
        }
        Ok(())
    }

    fn check_end(&self, opened: &std::fs::File) -> Result<()> {
        if let Some(sealed) = &self.sealed {
            self.scanner.must_be_at_end(opened)?;
            sealed.check_hash(self.hash.clone())?;
        }
        let is_whole = self.file.unsealed_bytes.is_none_or(|bytes| self.scanner.position() >= bytes);
        ensure!(is_whole, "the archiver is writing it again");
        Ok(())
    }

    fn sha256(&self) -> String {
        hex::encode(self.hash.clone().finalize())
    }

    #[inline]
    pub fn next(&self) -> Option<Head> {
        self.blocks[self.taken..].first_chunk().map(Head::read)
    }

    #[inline]
    pub fn take(&mut self, head: &Head) -> &[u8] {
        self.taken += head.block_bytes;
        &self.blocks[self.taken - head.block_bytes..self.taken]
    }

    /// None if it gave nothing.
    pub fn used(self) -> Option<Used> {
        (self.packets > 0).then(|| Used {
            host: self.file.host.to_string(),
            file: format!("{}.{PACKETS}", self.file.stem),
            packets: self.packets,
            bytes: self.scanner.position(),
            sha256: self.sha256(),
            times_ns: self.times_ns,
            seal: self.sealed.map(|sealed| sealed.seal),
        })
    }
}
