//! What the index keeps of a packet file, or of a part of one: its processes, its strands, and where each packet lies.

use std::{cell::RefCell, io};

use anyhow::{Context, Result};
use foldhash::HashMap;
use prost::encoding::{decode_varint, encode_varint};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use zstd::bulk::{Compressor, Decompressor};

use super::terms;
use crate::{
    contents::{
        actor::Actor,
        flow::Flow,
        scanner::{Opening, Packet},
    },
    times::{MINUTE_NS, SECOND_NS},
};

/// A piece ends at the first of these, which bounds what a writer or a reader holds of one file.
const STRANDS_MAX: usize = 1 << 15;
const PACKETS_MAX: usize = 1 << 20;
const ACTORS_MAX: usize = 1 << 11;
const PLAIN_BYTES_MAX: usize = 1 << 30;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Volume {
    pub packets: u64,
    /// On the wire.
    pub bytes: u64,
}

impl std::ops::AddAssign for Volume {
    fn add_assign(&mut self, more: Self) {
        (self.packets, self.bytes) = (self.packets + more.packets, self.bytes + more.bytes);
    }
}

impl std::iter::Sum for Volume {
    fn sum<I: Iterator<Item = Self>>(volumes: I) -> Self {
        let mut sum = Self::default();
        volumes.for_each(|volume| sum += volume);
        sum
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub first_ns: u64,
    pub last_ns: u64,
    pub first_sender: usize,
    /// By each end.
    pub sent: [Volume; 2],
}

impl Tally {
    #[inline]
    pub fn of_one(time_ns: u64, sender: usize, wire_bytes: u32) -> Self {
        let mut sent = [Volume::default(); 2];
        sent[sender] = Volume { packets: 1, bytes: wire_bytes.into() };
        Self { first_ns: time_ns, last_ns: time_ns, first_sender: sender, sent }
    }

    #[inline]
    pub fn add(&mut self, more: &Self) {
        if more.first_ns < self.first_ns {
            (self.first_ns, self.first_sender) = (more.first_ns, more.first_sender);
        }
        self.last_ns = self.last_ns.max(more.last_ns);
        self.sent[0] += more.sent[0];
        self.sent[1] += more.sent[1];
    }

    pub fn total(&self) -> Volume {
        self.sent.into_iter().sum()
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Strand {
    pub flow: Flow,
    /// Into the piece's actors.
    pub actor: usize,
    pub opening: Option<Opening>,
    pub is_closed: bool,
    pub tally: Tally,
}

/// An actor, with its traffic in each second of the minute in which it had any.
pub type Activity = (Actor, Vec<(u8, Volume)>);

/// For each packet: its strand and its sender; and how far it lies from the one before, in words.
#[derive(Default, Serialize, Deserialize)]
pub struct Positions {
    strands: Vec<u8>,
    steps: Vec<u8>,
}

impl Positions {
    /// Strand, sender and position.
    pub fn iter(&self) -> impl Iterator<Item = (usize, usize, u64)> {
        let (mut strands, mut steps, mut position) = (&self.strands[..], &self.steps[..], 0);
        std::iter::from_fn(move || {
            let both = decode_varint(&mut strands).ok()? as usize;
            position += decode_varint(&mut steps).ok()? * 4;
            Some((both / 2, both % 2, position))
        })
    }
}

/// Each part is compressed by itself, so that a reader decodes only what it needs.
#[derive(Clone, Default)]
pub struct Piece {
    pub actors: Vec<u8>,
    pub strands: Vec<u8>,
    pub positions: Vec<u8>,
    /// Under which it is to be found.
    pub terms: String,
}

thread_local! {
    static PACKER: RefCell<Compressor<'static>> = RefCell::new({
        let mut packer = Compressor::new(1).expect("the level is valid");
        packer.include_checksum(true).expect("so is this");
        packer
    });
    static UNPACKER: RefCell<Decompressor<'static>> = RefCell::default();
}

pub fn pack(value: &impl Serialize) -> Vec<u8> {
    let plain = postcard::to_stdvec(value).expect("our types have known lengths");
    PACKER.with_borrow_mut(|packer| packer.compress(&plain)).expect("it has room for the worst case")
}

fn decompress(packed: &[u8]) -> io::Result<Vec<u8>> {
    let bytes = zstd::zstd_safe::get_frame_content_size(packed).ok().flatten().unwrap_or_default() as usize;
    UNPACKER.with_borrow_mut(|unpacker| unpacker.decompress(packed, bytes.min(PLAIN_BYTES_MAX)))
}

pub fn unpack<T: DeserializeOwned>(packed: &[u8]) -> Result<T> {
    decompress(packed).and_then(|plain| postcard::from_bytes(&plain).map_err(io::Error::other)).context(super::DAMAGED)
}

/// Another version of zstd may compress the same contents to other bytes.
pub fn has_same_contents(found: &[u8], expected: &[u8]) -> bool {
    found == expected || matches!((decompress(found), decompress(expected)), (Ok(one), Ok(other)) if one == other)
}

impl Piece {
    pub fn actors(&self) -> Result<Vec<Activity>> {
        unpack(&self.actors)
    }

    pub fn strands(&self) -> Result<Vec<Strand>> {
        let (mut strands, mut first_ns) = (unpack::<Vec<Strand>>(&self.strands)?, 0u64);
        for Strand { tally, .. } in &mut strands {
            first_ns = first_ns.wrapping_add(tally.first_ns);
            (tally.first_ns, tally.last_ns) = (first_ns, first_ns + tally.last_ns);
        }
        Ok(strands)
    }

    pub fn positions(&self) -> Result<Positions> {
        unpack(&self.positions)
    }
}

#[derive(Default)]
struct Open {
    /// By the scanner's numbers.
    strand_places: HashMap<u32, usize>,
    actor_places: HashMap<u32, usize>,
    actors: Vec<Activity>,
    strands: Vec<Strand>,
    positions: Positions,
    position: u64,
    packets: usize,
}

#[derive(Default)]
pub struct Builder {
    has_terms: bool,
    open: Open,
    pieces: Vec<Piece>,
}

impl Builder {
    pub fn with_terms() -> Self {
        Self { has_terms: true, ..Self::default() }
    }

    #[inline]
    pub fn add(&mut self, packet: &Packet) {
        let Open { strand_places, actor_places, actors, strands, positions, position, packets } = &mut self.open;
        let tally = Tally::of_one(packet.head.time_ns, packet.sender, packet.head.wire_bytes);
        let place = *strand_places.entry(packet.strand).or_insert(strands.len());
        match strands.get_mut(place) {
            Some(known) => known.tally.add(&tally),
            None => {
                let actor = *actor_places.entry(packet.actor_number).or_insert_with(|| {
                    actors.push((packet.actor.clone(), Vec::new()));
                    actors.len() - 1
                });
                strands.push(Strand { flow: packet.flow, actor, opening: packet.opening, is_closed: false, tally });
            }
        }
        strands[place].is_closed |= packet.closes;
        let (seconds, second) = (&mut actors[strands[place].actor].1, (tally.first_ns % MINUTE_NS / SECOND_NS) as u8);
        match seconds.last_mut() {
            Some((latest, volume)) if *latest == second => *volume += tally.total(),
            _ => seconds.push((second, tally.total())),
        }
        encode_varint((place * 2 + packet.sender) as u64, &mut positions.strands);
        encode_varint((packet.position - std::mem::replace(position, packet.position)) / 4, &mut positions.steps);
        *packets += 1;
        if *packets >= PACKETS_MAX || strands.len() >= STRANDS_MAX || actors.len() >= ACTORS_MAX {
            self.end_piece();
        }
    }

    fn end_piece(&mut self) {
        let Open { actors, mut strands, positions, .. } = std::mem::take(&mut self.open);
        let terms = if self.has_terms { terms::of_piece(&actors, &strands) } else { String::new() };
        // Differences are shorter.
        let mut before_ns = 0;
        for Strand { tally, .. } in &mut strands {
            tally.last_ns -= tally.first_ns;
            tally.first_ns = tally.first_ns.wrapping_sub(std::mem::replace(&mut before_ns, tally.first_ns));
        }
        self.pieces.push(Piece { actors: pack(&actors), strands: pack(&strands), positions: pack(&positions), terms });
    }

    /// Those of what was added since the last call.
    pub fn take_pieces(&mut self) -> Vec<Piece> {
        if self.open.packets > 0 {
            self.end_piece();
        }
        std::mem::take(&mut self.pieces)
    }
}
