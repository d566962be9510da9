//! `pidcap-probe -r FILE`: publishes a capture file as one run, which has no process facts.
//!
//! The file is read twice. The first reading finds any fault before anything is published, and the earliest time that
//! follows each place. Those are the progress marks, by which the archiver puts the packets in order.

mod file;
mod link;

use std::{fs::File, io, ops::ControlFlow, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use pcap::BpfProgram;
use pidcap_kafka::{KafkaArgs, say};
use pidcap_schemas::{
    CaptureSettings, Interface, PacketBatch, PacketCounts, PacketFlag, ProcessBatch, Snapshot, VERSION,
    packet::{BATCH_PACKETS_MAX, PacketHeader},
};
use prost::Message;

use crate::{
    args::Args,
    filter, host_key,
    publisher::{BATCH_BYTES, Outbox, Priority, Progress, Publisher, SpoolSettings, Stream},
};

/// Packets that share a mark.
const MARK_PACKETS: usize = 256;
/// The job takes boot times of up to 36 years.
const SPAN_NS_MAX: u64 = 1 << 59;
const INTERFACES_MAX: usize = 4096;
const NAME_BYTES_MAX: usize = 64;
const STALL_MAX: Duration = Duration::from_secs(120);

#[derive(Default)]
struct Survey {
    packets: usize,
    /// For each `MARK_PACKETS` packets, the earliest time of those and all later ones.
    earliest_ns: Vec<u64>,
    latest_ns: u64,
    fault: Option<String>,
}

/// Replaces the contents of `frame` with the packet's Ethernet frame, and returns whether that passes `filter`.
fn select_frame(packet: &file::Packet, filter: Option<&BpfProgram>, frame: &mut Vec<u8>) -> bool {
    frame.clear();
    frame.extend_from_slice(packet.framed.header());
    frame.extend_from_slice(packet.framed.rest);
    filter.is_none_or(|filter| filter::passes(filter, frame, packet.wire_bytes))
}

/// With `packet_limit`, the file is taken to end once that many packets have passed `filter`.
fn survey(file: &File, filter: Option<&BpfProgram>, packet_limit: Option<u64>) -> Result<Survey> {
    let mut survey = Survey::default();
    let mut remaining_packets = packet_limit;
    let mut frame = Vec::new();
    let fault = file::read(file, |packet| {
        survey.earliest_ns.resize(survey.packets / MARK_PACKETS + 1, u64::MAX);
        survey.earliest_ns.last_mut().into_iter().for_each(|earliest| *earliest = packet.utc_ns.min(*earliest));
        (survey.packets, survey.latest_ns) = (survey.packets + 1, survey.latest_ns.max(packet.utc_ns));
        if let Some(remaining) = &mut remaining_packets {
            *remaining -= u64::from(select_frame(&packet, filter, &mut frame));
        }
        Ok(if remaining_packets == Some(0) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    })?;
    // The reader buffers ahead, and may have met damage beyond the limit.
    survey.fault = fault.filter(|_| remaining_packets != Some(0));
    survey.earliest_ns.iter_mut().rev().fold(u64::MAX, |later, earliest| {
        *earliest = later.min(*earliest);
        *earliest
    });
    let span_ns = survey.earliest_ns.first().map_or(0, |earliest| survey.latest_ns - earliest);
    ensure!(
        span_ns < SPAN_NS_MAX,
        "its times span over 18 years, so some must be wrong: divide it with editcap -A and -B"
    );
    Ok(survey)
}

/// A pipe is copied, since it can be read only once.
fn open(path: &Path) -> io::Result<File> {
    let mut file = File::open(if path == "-" { Path::new("/dev/stdin") } else { path })?;
    if file.metadata()?.is_file() {
        return Ok(file);
    }
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut file, &mut copy).map(|_| copy)
}

fn wait_until(outbox: &mut Outbox, is_done: impl Fn(&Outbox) -> bool) -> Result<()> {
    loop {
        outbox.tend(false, false)?;
        if is_done(outbox) {
            return Ok(());
        }
        ensure!(
            outbox.stalled_for() < STALL_MAX,
            "Kafka has taken nothing for {STALL_MAX:?}, and has only a part: check it"
        );
        std::thread::sleep(Duration::from_millis(1));
    }
}

struct Importer {
    stream: Stream<PacketBatch>,
    /// What all batches have in common.
    batch: PacketBatch,
    counts: PacketCounts,
    block: Vec<u8>,
    packets: usize,
    interfaces: HashMap<Interface, u32>,
}

impl Importer {
    fn boot_ns(&self, utc_ns: u64) -> u64 {
        utc_ns.wrapping_sub(self.batch.clock_offset_ns as u64)
    }

    fn ifindex(&mut self, packet: &file::Packet) -> u32 {
        let ((index, name), next) = (packet.interface, self.interfaces.len() as u32 + 1);
        let name = if name.is_empty() {
            format!("file{index}")
        } else {
            name[..name.floor_char_boundary(NAME_BYTES_MAX)].to_owned()
        };
        let interface = Interface { index, name: name.into(), synthetic_ethernet: !packet.framed.header().is_empty() };
        let has_room = self.interfaces.len() < INTERFACES_MAX;
        let Some(index) = self.interfaces.get(&interface).copied().or(has_room.then_some(next)) else { return 0 };
        if self.batch.interfaces.iter().all(|known| known.index != index) {
            self.batch.interfaces.push(Interface { index, ..interface.clone() });
            self.interfaces.insert(interface, index);
        }
        index
    }

    fn add(&mut self, packet: &file::Packet, frame: &[u8]) {
        let direction = match packet.framed.is_outbound {
            Some(true) => PacketFlag::Egress,
            Some(false) => PacketFlag::Unspecified,
            None => PacketFlag::Undirected,
        };
        let header = PacketHeader {
            boot_ns: self.boot_ns(packet.utc_ns),
            ifindex: self.ifindex(packet),
            wire_bytes: packet.wire_bytes,
            captured_bytes: frame.len() as u32,
            flags: PacketFlag::Imported as u16 | direction as u16,
            ..PacketHeader::default()
        };
        header.write(&mut self.block);
        self.block.extend_from_slice(frame);
        (self.packets, self.counts.published) = (self.packets + 1, self.counts.published + 1);
    }

    fn send(&mut self, progress: Progress) -> Result<()> {
        wait_until(&mut self.stream.outbox, |outbox| outbox.has_room(Priority::Packets))?;
        (self.batch.header, self.batch.counts) = (self.stream.next_header(progress), Some(self.counts));
        self.batch.packets = std::mem::take(&mut self.block).into();
        self.stream.outbox.send(&mut self.batch.encode_to_vec());
        self.batch.interfaces.clear();
        self.packets = 0;
        Ok(())
    }
}

/// First, so that the job need not hold the packets back for facts that will never come.
fn publish_no_facts(publisher: &Publisher, clock_offset_ns: i64, end_ns: u64) -> Result<()> {
    let mut stream = publisher.stream::<ProcessBatch>(Priority::Facts);
    for (progress, snapshot) in
        [(Progress::CompleteBefore(1), Some(Snapshot::default())), (Progress::Ended(end_ns), None)]
    {
        let (header, clock_offset_ns) = (stream.next_header(progress), Some(clock_offset_ns));
        stream.outbox.send(
            &mut ProcessBatch { version: VERSION, header, snapshot, clock_offset_ns, ..Default::default() }
                .encode_to_vec(),
        );
    }
    wait_until(&mut stream.outbox, Outbox::is_empty)
}

fn publish(
    args: &Args,
    kafka: &KafkaArgs,
    file: &File,
    filter: Option<&BpfProgram>,
    survey: &Survey,
) -> Result<PacketCounts> {
    let key = args.host_key.as_deref().map(host_key::open).transpose()?;
    let publisher = Publisher::connect(
        kafka,
        args.host()?,
        key.map(|(key, _)| key),
        &SpoolSettings { folder: None, bytes_max: 0 },
    )?;
    // A mark of 0 would mean none.
    let clock_offset_ns = survey.earliest_ns[0] as i64 - 1;
    let settings = CaptureSettings { snaplen: args.snaplen(), filter: args.expression(), ..CaptureSettings::default() };
    let software = env!("CARGO_PKG_VERSION").to_owned();
    let batch =
        PacketBatch { version: VERSION, clock_offset_ns, settings: Some(settings), software, ..Default::default() };
    let (stream, (counts, block, packets, interfaces)) = (publisher.stream(Priority::Packets), Default::default());
    let mut importer = Importer { stream, batch, counts, block, packets, interfaces };
    let (end_ns, mut read, mut frame) = (importer.boot_ns(survey.latest_ns), 0, Vec::new());
    publish_no_facts(&publisher, clock_offset_ns, end_ns)?;
    file::read(file, |packet| {
        let earliest_ns = survey.earliest_ns[read / MARK_PACKETS];
        ensure!((earliest_ns..=survey.latest_ns).contains(&packet.utc_ns), "it has changed while it was being read");
        if importer.packets >= BATCH_PACKETS_MAX || importer.block.len() >= BATCH_BYTES {
            importer.send(Progress::CompleteBefore(importer.boot_ns(earliest_ns)))?;
        }
        if select_frame(&packet, filter, &mut frame) {
            importer.counts.cut_snaplen += u64::from(frame.len() > args.snaplen() as usize);
            importer.add(&packet, &frame[..frame.len().min(args.snaplen() as usize)]);
        } else {
            importer.counts.filtered += 1;
        }
        read += 1;
        // The file may have grown since, or -c may end it early.
        Ok(if read == survey.packets { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    })?;
    importer.send(Progress::Ended(end_ns))?;
    wait_until(&mut importer.stream.outbox, Outbox::is_empty)?;
    ensure!(read == survey.packets, "it has changed while it was being read");
    Ok(importer.counts)
}

pub fn run(args: &Args, path: &Path) -> Result<()> {
    let (kafka, unusable) = (args.kafka.as_ref().context("give --brokers")?, || format!("cannot import {path:?}"));
    let file = open(path).with_context(unusable)?;
    let filter = filter::program(&args.expression())?;
    let survey = survey(&file, filter.as_ref(), args.count).with_context(unusable)?;
    let counts = if survey.packets == 0 {
        PacketCounts::default()
    } else {
        publish(args, kafka, &file, filter.as_ref(), &survey).with_context(unusable)?
    };
    say!("{} packets imported as {}", counts.published, args.host()?);
    say!("{} packets filtered out", counts.filtered);
    if let Some(fault) = survey.fault {
        say!("pidcap-probe: {path:?} is {fault} after packet {}: all before that is imported", survey.packets);
    }
    Ok(())
}
