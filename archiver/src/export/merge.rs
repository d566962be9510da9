//! Merges the packets of many files by time, into one PCAPNG section.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, binary_heap::PeekMut},
    sync::mpsc::{Receiver, SyncSender},
};

use anyhow::{Result, anyhow};
use foldhash::HashMap;
use pcap_file::{
    DataLink, Endianness,
    pcapng::{
        PcapNgWriter,
        blocks::{
            interface_description::{InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution},
            opt_common::CommonOption,
            section_header::{SectionHeaderBlock, SectionHeaderOption},
        },
    },
};
use pidcap_schemas::packet::CAPTURED_BYTES_MAX;
use rayon::prelude::*;

use super::source::{self, Source};
use crate::{
    anonymize::{Anonymizer, Key},
    search::Search,
    text::shorten,
};

const CHUNK_BYTES: usize = 512 << 10;
/// A source that runs dry gets more room, up to this much, while all together have less than the second.
const ROOM_BYTES_MAX: usize = 1 << 20;
const ALL_ROOM_BYTES_MAX: usize = 64 << 20;

pub struct Merger<'a> {
    /// Set if the export is anonymised.
    key: Option<&'a Key>,
    writer: PcapNgWriter<Vec<u8>>,
    /// By name and description.
    interfaces: HashMap<(String, String), u32>,
    chunks: SyncSender<Vec<u8>>,
    written_chunks: Receiver<Vec<u8>>,
}

impl<'a> Merger<'a> {
    pub fn begin(
        comments: Vec<String>,
        key: Option<&'a Key>,
        chunks: SyncSender<Vec<u8>>,
        written_chunks: Receiver<Vec<u8>>,
    ) -> Result<Self> {
        let comment = |text| SectionHeaderOption::Common(CommonOption::Comment(shorten(text).into()));
        let options = comments.into_iter().map(comment).collect();
        let section = SectionHeaderBlock { endianness: Endianness::Little, options, ..Default::default() };
        let writer = PcapNgWriter::with_section_header(Vec::new(), section)?;
        let mut merger = Self { key, writer, interfaces: HashMap::default(), chunks, written_chunks };
        // libpcap refuses a file without one, and Wireshark waits for it.
        merger.interface("any".to_owned(), "no packets".to_owned())?;
        Ok(merger)
    }

    /// All have one link type and one snaplen, or libpcap refuses the file.
    fn interface(&mut self, name: String, description: String) -> Result<u32> {
        let next = self.interfaces.len() as u32;
        let number = *self.interfaces.entry((name.clone(), description.clone())).or_insert(next);
        if number == next {
            let options = vec![
                InterfaceDescriptionOption::IfName(name.into()),
                InterfaceDescriptionOption::IfDescription(shorten(description).into()),
                InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO),
            ];
            let (linktype, snaplen) = (DataLink::ETHERNET, CAPTURED_BYTES_MAX as u32);
            self.writer.write_pcapng_block(InterfaceDescriptionBlock { linktype, snaplen, options })?;
        }
        Ok(number)
    }

    #[cold]
    fn add_interface(&mut self, source: &mut Source, own: usize) -> Result<u32> {
        let (mut name, mut description) = (String::new(), None);
        for option in &source.scanner.interfaces()[own].options {
            match option {
                InterfaceDescriptionOption::IfName(text) => name = text.to_string(),
                InterfaceDescriptionOption::IfDescription(text) => description = Some(text.to_string()),
                _ => {}
            }
        }
        let (host, own_name) = (source.file.host.as_str(), name);
        let name = self.key.map_or(own_name.clone(), |key| key.name("interface", &own_name));
        let description = match self.key {
            Some(key) => format!("{} {name}", key.name("host", host)),
            None => format!("{host} {}", description.unwrap_or(own_name)),
        };
        source.interfaces.resize(source.scanner.interfaces().len(), None);
        Ok(*source.interfaces[own].insert(self.interface(name, description)?))
    }

    pub fn flush(&mut self) -> Result<()> {
        let mut next = self.written_chunks.try_recv().unwrap_or_default();
        next.clear();
        self.chunks.send(std::mem::replace(self.writer.get_mut(), next)).map_err(|_| anyhow!("the writer has stopped"))
    }

    /// Equal times keep the order of the sources.
    pub fn merge(&mut self, sources: &mut [Source], search: &Search) -> Result<()> {
        loop {
            let mut hungry: Vec<_> = sources.iter_mut().filter(|source| source.wants_more()).collect();
            hungry.par_iter_mut().try_for_each_init(Vec::new, |buffer, source| {
                match self.key.map(Anonymizer::new) {
                    None => source.fill(search, buffer, source::push_block),
                    Some(mut anonymizer) => source.fill(search, buffer, |packet, adds_context, blocks| {
                        anonymizer.push_block(packet, adds_context, blocks)
                    }),
                }
            })?;
            let Some(dry) = self.write_until_one_runs_dry(sources)? else { return Ok(()) };
            if sources.iter().map(|source| source.room_bytes).sum::<usize>() < ALL_ROOM_BYTES_MAX {
                sources[dry].room_bytes = ROOM_BYTES_MAX.min(4 * sources[dry].room_bytes);
            }
        }
    }

    fn write_until_one_runs_dry(&mut self, sources: &mut [Source]) -> Result<Option<usize>> {
        let heads =
            sources.iter().zip(0..).filter_map(|(source, place)| Some(Reverse((source.next()?.time_ns, place))));
        let mut earliest: BinaryHeap<Reverse<(u64, usize)>> = heads.collect();
        while let Some(mut top) = earliest.peek_mut() {
            let (place, source) = (top.0.1, &mut sources[top.0.1]);
            let head = source.next().expect("it is in the heap for that");
            let known = source.interfaces.get(head.interface as usize).copied().flatten();
            let interface = known.map_or_else(|| self.add_interface(source, head.interface as usize), Ok)?;
            let chunk = self.writer.get_mut();
            let start = chunk.len();
            chunk.extend_from_slice(source.take(&head));
            chunk[start + 8..start + 12].copy_from_slice(&interface.to_le_bytes());
            if chunk.len() >= CHUNK_BYTES {
                self.flush()?;
            }
            match source.next() {
                Some(next) => top.0.0 = next.time_ns,
                None if source.is_read => drop(PeekMut::pop(top)),
                None => return Ok(Some(place)),
            }
        }
        Ok(None)
    }
}
