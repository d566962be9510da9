//! Reads the archive's files back. Whatever the index, a search or an export knows of them comes from here.

pub mod actor;
pub mod facts;
pub mod flow;
pub mod log;
pub mod scanner;
pub mod seals;

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
};

use jiff::Timestamp;

use crate::disk;

pub const PACKETS: &str = "pcapng";
pub const PROCESSES: &str = "processes.jsonl.gz";
pub const CONNECTIONS: &str = "connections.pb.zst";

/// One of the files that share a stem.
pub fn path(root: &Path, host: &pidcap_schemas::HostName, stem: &str, extension: &str) -> PathBuf {
    root.join(host.as_str()).join(format!("{stem}.{extension}"))
}

/// The unfinished name comes first, so that a seal in between cannot hide the file.
pub fn open_packets(path: &Path) -> io::Result<File> {
    disk::open_plain(&disk::unfinished(path)).or_else(|_| disk::open_plain(path))
}

/// A process on one host. Its start is on the boot clock, which a step of the host's clock leaves alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Life {
    pub start_ns: i64,
    pub pid: u32,
}

impl Life {
    pub fn new(pid: u32, start: Option<Timestamp>, clock_offset_ns: i64) -> Self {
        Self { start_ns: start.map_or(0, |start| (start.as_nanosecond() as i64).wrapping_sub(clock_offset_ns)), pid }
    }
}
