//! Moves packets from their ring into batches. A ring record is already the wire record.

use std::{collections::VecDeque, rc::Rc, sync::mpsc::Receiver};

use foldhash::HashMap;
use pidcap_schemas::{
    CaptureSettings, Interface, PacketBatch, PacketCounts, VERSION,
    packet::{BATCH_PACKETS_MAX, PacketHeader},
};
use prost::Message;

use crate::{
    clock,
    kernel::PacketRing,
    publisher::{BATCH_BYTES, Outbox, Priority, Progress, Publisher, Spool, Stream},
};

/// Names are kept for a while after their interface goes, since a packet may be a little late.
const VANISHED_INTERFACES_MAX: usize = 256;
/// The key of `PacketBatch.packets`, and room for its length, so that packets are copied only once.
const BLOCK_PREFIX: [u8; 4] = [7 << 3 | 2, 0, 0, 0];

/// Something that a batch says of all its packets, and so ends the batch when it changes.
pub enum Change {
    Interface(Interface),
    Vanished(u32),
    ClockOffset(i64),
    Policy(String),
}

struct Batcher {
    stream: Stream<PacketBatch>,
    spool: Option<Rc<Spool>>,
    encoded: Vec<u8>,
    packets: usize,
    used_interfaces: Vec<u32>,
    /// Each with the time from which it holds.
    changes: VecDeque<(u64, Change)>,
    interfaces: HashMap<u32, Interface>,
    vanished: VecDeque<u32>,
    clock_offset_ns: i64,
    settings: CaptureSettings,
    counts: PacketCounts,
    /// How many more packets `-c` allows.
    remaining_packets: u64,
    /// Once `-c` is reached, the time at which coverage ends.
    coverage_end_ns: u64,
}

impl Batcher {
    #[inline]
    fn add(&mut self, header: &PacketHeader, record: &[u8]) {
        if self.remaining_packets <= 1 {
            // Other CPUs can record a few more packets before they see that capture has stopped.
            self.coverage_end_ns = self.coverage_end_ns.min(header.boot_ns + self.remaining_packets);
            if self.remaining_packets == 0 {
                return;
            }
        }
        self.remaining_packets -= 1;
        self.apply_changes(header.boot_ns);
        if self.used_interfaces.last() != Some(&header.ifindex) && !self.used_interfaces.contains(&header.ifindex) {
            self.used_interfaces.push(header.ifindex);
        }
        self.encoded.extend_from_slice(record);
        self.packets += 1;
        if self.encoded.len() >= BATCH_BYTES || self.packets >= BATCH_PACKETS_MAX {
            self.send(Progress::Unchanged);
        }
    }

    #[inline]
    fn apply_changes(&mut self, now_ns: u64) {
        while let Some((_, change)) = self.changes.pop_front_if(|(from_ns, _)| *from_ns <= now_ns) {
            if self.packets > 0 {
                self.send(Progress::Unchanged);
            }
            match change {
                Change::ClockOffset(offset_ns) => self.clock_offset_ns = offset_ns,
                Change::Policy(policy) => self.settings.policy = policy,
                Change::Interface(interface) => {
                    self.vanished.retain(|&index| index != interface.index);
                    self.interfaces.insert(interface.index, interface);
                }
                Change::Vanished(index) => {
                    self.vanished.push_back(index);
                    if self.vanished.len() > VANISHED_INTERFACES_MAX {
                        self.vanished.pop_front().map(|oldest| self.interfaces.remove(&oldest));
                    }
                }
            }
        }
    }

    /// Packets for which there is no room are counted, and the count goes with the next record that fits.
    fn send(&mut self, progress: Progress) {
        let must_send = matches!(progress, Progress::Ended(_));
        if self.packets > 0 && !must_send && !self.stream.outbox.has_room(Priority::Packets) {
            self.counts.lost_spool_full += std::mem::take(&mut self.packets) as u64;
            self.encoded.truncate(BLOCK_PREFIX.len());
            self.used_interfaces.clear();
        }
        let fits = self.packets > 0
            || must_send
            || (self.stream.must_report(progress) && self.stream.outbox.has_room(Priority::Facts));
        self.counts.published += std::mem::take(&mut self.packets) as u64;
        let header = fits.then(|| self.stream.next_header(progress));
        let mut envelope = PacketBatch {
            version: VERSION,
            header: self.stream.end_header(),
            clock_offset_ns: self.clock_offset_ns,
            settings: Some(self.settings.clone()),
            counts: Some(self.counts),
            clock: Some(clock::state()),
            software: env!("CARGO_PKG_VERSION").to_owned(),
            died: true,
            ..PacketBatch::default()
        };
        if let Some(spool) = &self.spool {
            spool.leave_last_words(&envelope.encode_to_vec());
        }
        let Some(header) = header else { return };
        let known = self.used_interfaces.drain(..).filter_map(|index| self.interfaces.get(&index));
        envelope = PacketBatch { header, died: false, interfaces: known.cloned().collect(), ..envelope };
        // A three-byte varint, which holds up to 2 MiB.
        let length = self.encoded.len() - BLOCK_PREFIX.len();
        self.encoded[1..4].copy_from_slice(&[length as u8 | 0x80, (length >> 7) as u8 | 0x80, (length >> 14) as u8]);
        envelope.encode(&mut self.encoded).expect("a vector grows");
        self.stream.outbox.send(&mut self.encoded);
        self.encoded.extend(BLOCK_PREFIX);
    }
}

pub struct Packets {
    ring: PacketRing,
    /// A time, and where the ring ended then.
    goal: Option<(u64, u64)>,
    complete_before_ns: u64,
    changes: Receiver<(u64, Change)>,
    batcher: Batcher,
}

impl Packets {
    pub fn new(
        publisher: &Publisher,
        ring: PacketRing,
        settings: CaptureSettings,
        packet_limit: Option<u64>,
        changes: Receiver<(u64, Change)>,
    ) -> Self {
        let batcher = Batcher {
            stream: publisher.stream(Priority::Packets),
            spool: publisher.spool.clone(),
            encoded: BLOCK_PREFIX.to_vec(),
            packets: 0,
            used_interfaces: Vec::new(),
            changes: VecDeque::new(),
            interfaces: HashMap::default(),
            vanished: VecDeque::new(),
            clock_offset_ns: 0,
            settings,
            counts: PacketCounts::default(),
            remaining_packets: packet_limit.unwrap_or(u64::MAX),
            coverage_end_ns: u64::MAX,
        };
        Self { ring, goal: None, complete_before_ns: 0, changes, batcher }
    }

    /// Batches what the ring holds, and returns whether that was everything captured before `now_ns`.
    /// `now_ns` must be read first.
    pub fn drain(&mut self, now_ns: u64) -> bool {
        // An older goal is kept until it is reached, so that the mark advances under any load.
        let (goal_ns, end) = *self.goal.get_or_insert_with(|| (now_ns, self.ring.reserved_end()));
        self.batcher.changes.extend(self.changes.try_iter());
        if !self.ring.drain(end, |header, record| self.batcher.add(header, record)) {
            return false;
        }
        self.batcher.apply_changes(goal_ns);
        (self.goal, self.complete_before_ns) =
            (None, goal_ns.min(self.batcher.coverage_end_ns).max(self.complete_before_ns));
        goal_ns == now_ns
    }

    pub fn has_reached_limit(&self) -> bool {
        self.batcher.remaining_packets == 0
    }

    pub fn mark_ns(&self) -> u64 {
        self.complete_before_ns
    }

    pub fn has_news(&self, progress: Progress) -> bool {
        self.batcher.packets > 0 || self.batcher.stream.must_report(progress)
    }

    /// Sends the batch under way, or a heartbeat. `counts` are the kernel's.
    pub fn report(&mut self, progress: Progress, counts: PacketCounts) {
        let batcher = &mut self.batcher;
        let PacketCounts { published, lost_spool_full, .. } = batcher.counts;
        batcher.counts = PacketCounts { published, lost_spool_full, ..counts };
        batcher.send(progress);
    }

    pub fn counts(&self) -> PacketCounts {
        self.batcher.counts
    }

    pub fn outbox(&mut self) -> &mut Outbox {
        &mut self.batcher.stream.outbox
    }
}
