//! The packed block in `PacketBatch.packets`.

use std::ops::Range;

use bytes::{Buf, BufMut};

use crate::{Malformed, PacketFlag};

pub const HEADER_BYTES: usize = 36;
/// A longer packet stops both tcpdump and Wireshark.
pub const CAPTURED_BYTES_MAX: usize = 262_144;
/// Bounds the size of a batch's attribution, whatever its processes' arguments.
pub const BATCH_PACKETS_MAX: usize = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PacketHeader {
    pub boot_ns: u64,
    pub socket: u64,
    pub ifindex: u32,
    pub wire_bytes: u32,
    pub captured_bytes: u32,
    pub age_ns: u32,
    pub turn: u16,
    pub flags: u16,
}

impl PacketHeader {
    #[inline]
    pub fn read(bytes: &[u8; HEADER_BYTES]) -> Self {
        let mut bytes = &bytes[..];
        Self {
            boot_ns: bytes.get_u64_le(),
            socket: bytes.get_u64_le(),
            ifindex: bytes.get_u32_le(),
            wire_bytes: bytes.get_u32_le(),
            captured_bytes: bytes.get_u32_le(),
            age_ns: bytes.get_u32_le(),
            turn: bytes.get_u16_le(),
            flags: bytes.get_u16_le(),
        }
    }

    pub fn write(&self, out: &mut impl BufMut) {
        out.put_u64_le(self.boot_ns);
        out.put_u64_le(self.socket);
        out.put_u32_le(self.ifindex);
        out.put_u32_le(self.wire_bytes);
        out.put_u32_le(self.captured_bytes);
        out.put_u32_le(self.age_ns);
        out.put_u16_le(self.turn);
        out.put_u16_le(self.flags);
    }

    pub fn has(&self, flag: PacketFlag) -> bool {
        self.flags & flag as u16 != 0
    }
}

/// Each packet's header, and where its frame lies in the block.
pub fn unpack(block: &[u8]) -> Result<Vec<(PacketHeader, Range<usize>)>, Malformed> {
    let mut packets = Vec::new();
    let mut at = 0;
    while at < block.len() {
        let index = packets.len();
        let malformed = |fault| Malformed::Packet { index, fault };
        let header = block[at..].first_chunk().map(PacketHeader::read);
        let header = header.ok_or_else(|| malformed("is cut short"))?;
        let captured = header.captured_bytes as usize;
        let frame = at + HEADER_BYTES..at + HEADER_BYTES + captured;
        if index == BATCH_PACKETS_MAX {
            return Err(malformed("is one too many"));
        } else if captured > CAPTURED_BYTES_MAX || header.captured_bytes > header.wire_bytes {
            return Err(malformed("has an impossible length"));
        } else if frame.end > block.len() {
            return Err(malformed("is cut short"));
        }
        at = frame.end;
        packets.push((header, frame));
    }
    Ok(packets)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_block(rng: &mut fastrand::Rng) -> (Vec<u8>, Vec<(PacketHeader, Vec<u8>)>) {
        let mut block = Vec::new();
        let packets = (0..rng.usize(1..20)).map(|_| {
            let frame: Vec<u8> = (0..rng.usize(..200)).map(|_| rng.u8(..)).collect();
            let header = PacketHeader {
                boot_ns: rng.u64(..),
                socket: rng.u64(..),
                ifindex: rng.u32(..),
                wire_bytes: rng.u32(200..),
                captured_bytes: frame.len() as u32,
                age_ns: rng.u32(..),
                turn: rng.u16(..),
                flags: rng.u16(..),
            };
            header.write(&mut block);
            block.extend(&frame);
            (header, frame)
        });
        let packets = packets.collect();
        (block, packets)
    }

    #[test]
    fn unpacks_what_was_packed() {
        for seed in 0..200 {
            let (block, packets) = random_block(&mut fastrand::Rng::with_seed(seed));
            let unpacked = unpack(&block).unwrap().into_iter();
            let unpacked: Vec<_> = unpacked.map(|(header, frame)| (header, block[frame].to_vec())).collect();
            assert_eq!(unpacked, packets, "seed {seed}");
        }
    }

    #[test]
    fn a_damaged_block_is_refused_or_covered_exactly() {
        for seed in 0..2000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut block, _) = random_block(&mut rng);
            block.truncate(rng.usize(1..=block.len()));
            let at = rng.usize(..block.len());
            block[at] = rng.u8(..);
            if let Ok(packets) = unpack(&block) {
                assert_eq!(packets.last().unwrap().1.end, block.len(), "seed {seed}");
            }
        }
    }

    #[test]
    fn refuses_more_packets_than_a_batch_holds() {
        assert!(unpack(&vec![0; HEADER_BYTES * BATCH_PACKETS_MAX]).is_ok());
        assert!(unpack(&vec![0; HEADER_BYTES * (BATCH_PACKETS_MAX + 1)]).is_err());
    }
}
