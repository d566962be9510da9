//! Reads one of our packet files from its start, a step at a time, and can go on when it has grown.
//! Each packet gets a *strand*: a number for the packets of one connection that have the same comments.

use std::{fs::File, ops::Range, os::unix::fs::FileExt};

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use pcap_file::pcapng::{
    PcapNgParseError, PcapNgParser,
    blocks::{
        ENHANCED_PACKET_BLOCK, interface_description::InterfaceDescriptionBlock, opt_common::CommonOption,
        section_header::SectionHeaderOption,
    },
};
use pidcap_schemas::packet::CAPTURED_BYTES_MAX;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{
    actor::{self, Actor},
    flow::{Datagram, Flow, Frame, Tcp},
};

pub const STEP_BYTES: usize = 256 << 10;
/// Above the largest that we write, which is a section's header with a policy.
const BLOCK_BYTES_MAX: usize = 64 << 20;
/// Past these, flows and fragments are forgotten, and a connection goes on in a new strand.
const FLOWS_MAX: usize = 1 << 16;
const PROCESSES_OF_A_FLOW_MAX: usize = 64;

/// The fixed part of a packet's block, before the frame.
pub const HEAD_BYTES: usize = 28;
pub const COMMENT: u16 = 1;
const FIN: u8 = 1;
const SYN: u8 = 2;
const RST: u8 = 4;
const ACK: u8 = 16;

/// A TCP connection's SYN. Another on the same flow begins a new connection.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Opening {
    pub sender: usize,
    pub sequence: u32,
}

pub struct Head {
    pub block_bytes: usize,
    pub interface: u32,
    pub time_ns: u64,
    pub captured_bytes: usize,
    pub wire_bytes: u32,
}

impl Head {
    #[inline]
    pub fn read(head: &[u8; HEAD_BYTES]) -> Self {
        let word = |index: usize| u32::from_le_bytes(head.as_chunks().0[index]);
        let time_ns = u64::from(word(3)) << 32 | u64::from(word(4));
        Self {
            block_bytes: word(1) as usize,
            interface: word(2),
            time_ns,
            captured_bytes: word(5) as usize,
            wire_bytes: word(6),
        }
    }
}

pub struct Packet<'a> {
    pub position: u64,
    pub block: &'a [u8],
    pub head: Head,
    pub flow: Flow,
    pub sender: usize,
    pub opening: Option<Opening>,
    pub closes: bool,
    pub strand: u32,
    pub actor_number: u32,
    pub actor: &'a Actor,
    /// The options that tell of its process, and where in the block they would go if it lacks them.
    pub context: &'a [u8],
    pub lacks_context_at: Option<usize>,
}

impl Packet<'_> {
    pub fn frame(&self) -> &[u8] {
        &self.block[HEAD_BYTES..][..self.head.captured_bytes]
    }

    pub fn options(&self) -> &[u8] {
        &self.block[HEAD_BYTES + self.head.captured_bytes.next_multiple_of(4)..self.block.len() - 4]
    }
}

/// Each option's code, value, and end.
#[inline]
pub fn options(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8], usize)> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let (&[a, b, c, d], rest) = bytes.get(end..)?.split_first_chunk()?;
        let length = usize::from(u16::from_le_bytes([c, d]));
        let value = &rest.get(..length.next_multiple_of(4))?[..length];
        end += 4 + length.next_multiple_of(4);
        Some((u16::from_le_bytes([a, b]), value, end))
    })
}

/// Where the comments that every packet has end, and those of the context lie.
#[inline]
fn context_within(bytes: &[u8]) -> Range<usize> {
    let mut context = 0..0;
    for (_, comment, end) in options(bytes).take_while(|(code, ..)| *code == COMMENT) {
        context = if context.is_empty() && !actor::is_context(comment) { end..end } else { context.start..end };
    }
    context
}

fn comments(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    options(bytes).map(|(_, comment, _)| comment)
}

/// Gives each distinct text a number.
#[derive(Default)]
struct Numbered {
    numbers: HashMap<Box<[u8]>, u32>,
    texts: Vec<Box<[u8]>>,
}

impl Numbered {
    #[inline]
    fn number(&mut self, text: &[u8]) -> u32 {
        self.numbers.get(text).copied().unwrap_or_else(|| {
            self.numbers.insert(text.into(), self.texts.len() as u32);
            self.texts.push(text.into());
            self.texts.len() as u32 - 1
        })
    }
}

/// One process's latest strand in a flow.
#[derive(Clone, Copy)]
struct Turn {
    /// Its PID and name.
    subject: u32,
    label: u32,
    context: u32,
    actor: u32,
    strand: Option<u32>,
}

#[derive(Default)]
struct FlowState {
    opening: Option<Opening>,
    turns: Vec<Turn>,
}

impl FlowState {
    #[inline]
    fn follow(&mut self, tcp: Tcp, sender: usize) {
        let opening = match tcp.flags & (SYN | ACK) {
            SYN => Opening { sender, sequence: tcp.sequence },
            both if both == SYN | ACK && self.opening.is_none() => {
                Opening { sender: 1 - sender, sequence: tcp.acknowledged.wrapping_sub(1) }
            }
            _ => return,
        };
        if self.opening.replace(opening) != Some(opening) {
            self.turns.iter_mut().for_each(|turn| turn.strand = None);
        }
    }
}

/// Joins the comments that every packet has with the context that only the first has.
#[derive(Default)]
struct Cast {
    labels: Numbered,
    contexts: Numbered,
    subjects: Numbered,
    subject_of_label: Vec<u32>,
    latest_context: HashMap<u32, u32>,
    actor_numbers: HashMap<(u32, u32), u32>,
    actors: Vec<Actor>,
}

impl Cast {
    #[inline]
    fn turn<'a>(&mut self, turns: &'a mut Vec<Turn>, label_bytes: &[u8], context: &[u8]) -> &'a mut Turn {
        let is_as_before = |turn: &Turn| context.is_empty() && *self.labels.texts[turn.label as usize] == *label_bytes;
        if !turns.last().is_some_and(is_as_before) {
            self.change_turn(turns, label_bytes, context);
        }
        turns.last_mut().expect("it has just been put there")
    }

    fn change_turn(&mut self, turns: &mut Vec<Turn>, label_bytes: &[u8], context: &[u8]) {
        let label = self.labels.number(label_bytes);
        if label as usize == self.subject_of_label.len() {
            let end = options(label_bytes).take(2).last().map_or(0, |(.., end)| end);
            self.subject_of_label.push(self.subjects.number(&label_bytes[..end]));
        }
        let subject = self.subject_of_label[label as usize];
        let before = turns.iter().rposition(|turn| turn.subject == subject).map(|place| turns.remove(place));
        let context = match before.map(|turn| turn.context).or_else(|| self.latest_context.get(&subject).copied()) {
            Some(known) if context.is_empty() => known,
            _ => *self.latest_context.entry(subject).insert_entry(self.contexts.number(context)).get(),
        };
        if turns.len() == PROCESSES_OF_A_FLOW_MAX {
            turns.remove(0);
        }
        // Most flows have one process, and would get room for four.
        turns.reserve_exact(1);
        turns.push(before.filter(|turn| (turn.label, turn.context) == (label, context)).unwrap_or_else(|| {
            let actor = *self.actor_numbers.entry((label, context)).or_insert_with(|| {
                let all = comments(label_bytes).chain(comments(&self.contexts.texts[context as usize]));
                self.actors.push(Actor::read(all));
                self.actors.len() as u32 - 1
            });
            Turn { subject, label, context, actor, strand: None }
        }));
    }
}

#[derive(Default)]
pub struct Scanner {
    parser: Option<PcapNgParser>,
    position: u64,
    end: Option<u64>,
    flows: HashMap<Flow, FlowState>,
    first_fragments: HashMap<Datagram, (Flow, usize)>,
    cast: Cast,
    strands: u32,
}

impl Scanner {
    /// How much it has read.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Whatever the file holds beyond that.
    pub fn stop_at(&mut self, end: Option<u64>) {
        self.end = end;
    }

    pub fn interfaces(&self) -> &[InterfaceDescriptionBlock<'static>] {
        self.parser.as_ref().map(PcapNgParser::interfaces).unwrap_or_default()
    }

    /// What limited the capture, once the first step is taken.
    pub fn policy(&self) -> Vec<String> {
        let options = self.parser.iter().flat_map(|parser| &parser.section().options);
        let comments = options.filter_map(|option| match option {
            SectionHeaderOption::Common(CommonOption::Comment(text)) => {
                Some(text.replace(char::is_control, "\u{fffd}"))
            }
            _ => None,
        });
        let snaplen = self.interfaces().first().map_or(CAPTURED_BYTES_MAX as u32, |first| first.snaplen);
        let rules = comments.filter(|text| !text.starts_with("HOST=") && !text.starts_with("RUN="));
        rules.chain(crate::archive::snaplen_rule(snaplen)).collect()
    }

    /// Reads the whole blocks in about that many bytes, and returns them. They are none at the file's present end.
    pub fn step<'a>(
        &mut self,
        file: &File,
        (buffer, mut bytes): (&'a mut Vec<u8>, usize),
        mut take: impl FnMut(&Packet),
    ) -> Result<&'a [u8]> {
        loop {
            buffer.resize(bytes.max(buffer.len()), 0);
            let left = self.end.map_or(usize::MAX, |end| end.saturating_sub(self.position) as usize);
            let read = file.read_at(&mut buffer[..bytes.min(left)], self.position)?;
            let began = self.position;
            self.parse(&buffer[..read], &mut take)
                .with_context(|| format!("it is damaged at byte {}", self.position))?;
            if self.position > began || read < bytes {
                return Ok(&buffer[..(self.position - began) as usize]);
            }
            ensure!(bytes < BLOCK_BYTES_MAX, "it is damaged at byte {began}: a block has no end");
            bytes *= 2;
        }
    }

    /// Feeds `hash` the bytes that it parses.
    pub fn run_to_end(
        &mut self,
        file: &File,
        buffer: &mut Vec<u8>,
        hash: &mut Sha256,
        mut take: impl FnMut(&Packet),
    ) -> Result<()> {
        loop {
            match self.step(file, (buffer, STEP_BYTES), &mut take)? {
                [] => return Ok(()),
                parsed => hash.update(parsed),
            }
        }
    }

    /// For a finished file, once it has been read.
    pub fn must_be_at_end(&self, file: &File) -> Result<()> {
        ensure!(self.position == file.metadata()?.len(), "it is cut short after byte {}", self.position);
        Ok(())
    }

    fn parse(&mut self, mut bytes: &[u8], take: &mut impl FnMut(&Packet)) -> Result<()> {
        while !bytes.is_empty() {
            let next = match &mut self.parser {
                Some(parser) => parser.next_raw_block(bytes).map(|(rest, block)| (rest, block.type_)),
                none => PcapNgParser::new(bytes).map(|(rest, parser)| {
                    *none = Some(parser);
                    (rest, 0)
                }),
            };
            let (rest, kind) = match next {
                Err(PcapNgParseError::IncompleteBuffer(..)) => break,
                other => other?,
            };
            let block = &bytes[..bytes.len() - rest.len()];
            if kind == ENHANCED_PACKET_BLOCK {
                self.read_packet(block, take).context("a packet does not fit its block")?;
            }
            (bytes, self.position) = (rest, self.position + block.len() as u64);
        }
        Ok(())
    }

    #[inline]
    fn read_packet(&mut self, block: &[u8], take: &mut impl FnMut(&Packet)) -> Option<()> {
        let head = Head::read(block.first_chunk()?);
        let options_at = HEAD_BYTES + head.captured_bytes.next_multiple_of(4);
        let options = block.get(options_at..block.len() - 4)?;
        self.interfaces().get(head.interface as usize)?;
        if self.flows.len() >= FLOWS_MAX || self.first_fragments.len() >= FLOWS_MAX {
            self.flows.clear();
            self.first_fragments.clear();
        }
        let Frame { mut flow, mut sender, tcp, fragment } = Frame::read(&block[HEAD_BYTES..][..head.captured_bytes]);
        match fragment {
            Some((datagram, true)) => drop(self.first_fragments.insert(datagram, (flow, sender))),
            Some((datagram, false)) => (flow, sender) = *self.first_fragments.get(&datagram).unwrap_or(&(flow, sender)),
            None => {}
        }
        let (state, context) = (self.flows.entry(flow).or_default(), context_within(options));
        state.follow(tcp, sender);
        let turn = self.cast.turn(&mut state.turns, &options[..context.start], &options[context.clone()]);
        let strand = *turn.strand.get_or_insert_with(|| {
            self.strands += 1;
            self.strands - 1
        });
        take(&Packet {
            position: self.position,
            block,
            head,
            flow,
            sender,
            opening: state.opening,
            closes: tcp.flags & (FIN | RST) != 0,
            strand,
            actor_number: turn.actor,
            actor: &self.cast.actors[turn.actor as usize],
            context: &self.cast.contexts.texts[turn.context as usize],
            lacks_context_at: context.is_empty().then_some(options_at + context.end),
        });
        Some(())
    }
}
