//! Reads a BPF ring buffer in bulk.
//!
//! libbpf's reader publishes its position after every record, which pulls a cache line away from the
//! CPUs that are capturing, and it cannot tell whether it has seen all that was reserved by some time.

use std::{
    num::NonZeroUsize,
    os::fd::AsFd,
    sync::atomic::{AtomicU32, AtomicU64, Ordering},
};

use anyhow::{Context, Result};
use libbpf_rs::{
    Map, MapCore,
    libbpf_sys::{BPF_RINGBUF_BUSY_BIT, BPF_RINGBUF_DISCARD_BIT, BPF_RINGBUF_HDR_SZ},
};
use nix::sys::mman::{MapFlags, ProtFlags, mmap};

/// Room is given back in steps of this size.
pub const RELEASE_BYTES: u64 = 64 * 1024;

pub struct Ring {
    consumer: &'static AtomicU64,
    producer: &'static AtomicU64,
    /// Mapped twice in a row, so that no record wraps.
    data: *const u8,
    mask: u64,
}

impl Ring {
    pub fn map(map: &Map<'_>) -> Result<Self> {
        let (page, bytes) = (procfs::page_size() as usize, map.max_entries() as usize);
        let part = |offset: usize, length: usize, access: ProtFlags| -> Result<*mut u8> {
            let length = NonZeroUsize::new(length).context("empty ring")?;
            // SAFETY: a new mapping, at an address of the kernel's choice.
            let start = unsafe { mmap(None, length, access, MapFlags::MAP_SHARED, map.as_fd(), offset as i64) };
            Ok(start.context("cannot map the ring of facts")?.as_ptr().cast())
        };
        let consumer = part(0, page, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)?;
        let producer = part(page, page + 2 * bytes, ProtFlags::PROT_READ)?;
        // SAFETY: each of the two pages starts with a position, the data follows, and nothing is ever unmapped.
        unsafe {
            Ok(Self {
                consumer: &*consumer.cast(),
                producer: &*producer.cast(),
                data: producer.add(page),
                mask: bytes as u64 - 1,
            })
        }
    }

    /// Where the records that are reserved by now end.
    pub fn reserved_end(&self) -> u64 {
        self.producer.load(Ordering::Acquire)
    }

    /// Hands over records up to `end`, and returns whether it got there.
    #[inline]
    pub fn drain(&mut self, end: u64, mut take: impl FnMut(&[u8])) -> bool {
        let mut position = self.consumer.load(Ordering::Relaxed);
        let mut released = position;
        while position < end {
            // SAFETY: `position` is a record's start, so its length word is mapped and aligned.
            let (header, word) = unsafe {
                let header = self.data.add((position & self.mask) as usize);
                (header, (*header.cast::<AtomicU32>()).load(Ordering::Acquire))
            };
            if word & BPF_RINGBUF_BUSY_BIT != 0 {
                break;
            }
            let bytes = word & !BPF_RINGBUF_DISCARD_BIT;
            if word == bytes {
                // SAFETY: the record is committed, and the kernel leaves it alone until we release it.
                take(unsafe { std::slice::from_raw_parts(header.add(BPF_RINGBUF_HDR_SZ as usize), bytes as usize) });
            }
            position += u64::from(bytes + BPF_RINGBUF_HDR_SZ).next_multiple_of(8);
            if position - released >= RELEASE_BYTES {
                self.consumer.store(position, Ordering::Release);
                released = position;
            }
        }
        self.consumer.store(position, Ordering::Release);
        position >= end
    }
}
