//! Reads the ring of packets, which bpf/packet_ring.h describes.

use std::{
    num::NonZeroUsize,
    os::fd::AsFd,
    sync::atomic::{AtomicU64, Ordering},
};

use anyhow::{Context, Result};
use libbpf_rs::Map;
use nix::sys::mman::{MapFlags, ProtFlags, mmap};
use pidcap_schemas::packet::{CAPTURED_BYTES_MAX, HEADER_BYTES, PacketHeader};

use super::{Globals, ring::RELEASE_BYTES};

const TAG_BYTES: usize = 8;
/// The verifier allows no offset near 512 MiB.
const CHUNK_BYTES_MAX: u32 = 64 << 20;
const OVERRUN_BYTES: u32 = CAPTURED_BYTES_MAX as u32 + 4096;

#[derive(Clone, Copy)]
pub struct Layout {
    /// A power of two.
    pub ring_bytes: u32,
    pub tag_secret: u64,
}

impl Layout {
    pub fn chunk_bits(self) -> u32 {
        self.ring_bytes.min(CHUNK_BYTES_MAX).ilog2()
    }

    pub fn chunks(self) -> u32 {
        self.ring_bytes >> self.chunk_bits()
    }

    pub fn stride(self) -> u32 {
        (1 << self.chunk_bits()) + OVERRUN_BYTES
    }
}

pub struct PacketRing {
    layout: Layout,
    reserved: &'static AtomicU64,
    released: &'static AtomicU64,
    chunks: *const u8,
}

impl PacketRing {
    pub fn map(map: &Map<'_>, layout: Layout, globals: Globals) -> Result<Self> {
        let length = NonZeroUsize::new(layout.chunks() as usize * layout.stride() as usize).context("empty ring")?;
        let flags = MapFlags::MAP_SHARED | MapFlags::MAP_POPULATE;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let chunks = unsafe { mmap(None, length, ProtFlags::PROT_READ, flags, map.as_fd(), 0) };
        let [reserved, released] = globals.packet_positions();
        Ok(Self {
            layout,
            reserved,
            released,
            chunks: chunks.context("cannot map the ring: lower -B")?.as_ptr().cast(),
        })
    }

    /// Where the records that are reserved by now end.
    pub fn reserved_end(&self) -> u64 {
        self.reserved.load(Ordering::Acquire)
    }

    /// Hands over wire records up to `end`, and returns whether it got there.
    #[inline]
    pub fn drain(&mut self, end: u64, mut take: impl FnMut(&PacketHeader, &[u8])) -> bool {
        let (mask, bits) = (u64::from(self.layout.ring_bytes) - 1, self.layout.chunk_bits());
        let mut position = self.released.load(Ordering::Relaxed);
        let mut released = position;
        while position < end {
            let offset = (position & mask) + ((position & mask) >> bits) * u64::from(OVERRUN_BYTES);
            // SAFETY: `position` is a record's start, so its tag is mapped and aligned. Once the tag is right the
            // record is whole and within its chunk's overrun, and the kernel leaves it alone until we release it.
            let (header, record) = unsafe {
                let tag = self.chunks.add(offset as usize);
                if (*tag.cast::<AtomicU64>()).load(Ordering::Acquire) != position ^ self.layout.tag_secret {
                    break;
                }
                let header = PacketHeader::read(&*tag.add(TAG_BYTES).cast());
                (header, std::slice::from_raw_parts(tag.add(TAG_BYTES), HEADER_BYTES + header.captured_bytes as usize))
            };
            take(&header, record);
            position += (TAG_BYTES + record.len()).next_multiple_of(8) as u64;
            if position - released >= RELEASE_BYTES {
                self.released.store(position, Ordering::Release);
                released = position;
            }
        }
        self.released.store(position, Ordering::Release);
        position >= end
    }
}
