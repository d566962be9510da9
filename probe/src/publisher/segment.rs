//! A file of the spool: Kafka records back to back, each behind its length and CRC-32, little-endian.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, Read, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    rc::Rc,
    time::{Duration, Instant},
};

use pidcap_kafka::say;

use super::spool::{RunFolder, Space};

/// Above the largest segment, which holds a whole queue.
const FILE_BYTES_MAX: u64 = 64 << 20;
const READ_RETRY_DELAY: Duration = Duration::from_secs(1);
/// Later records wait behind a segment that cannot be read for this long.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

pub fn frame_header(record: &[u8]) -> [u8; 8] {
    (record.len() as u64 | u64::from(crc32fast::hash(record)) << 32).to_le_bytes()
}

/// Takes the next record, unless it is torn or damaged.
pub fn unframe<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (header, rest) = bytes.split_first_chunk()?;
    let (record, rest) = rest.split_at_checked(u64::from_le_bytes(*header) as u32 as usize)?;
    // A power cut can leave zeros, which would pass for an empty record.
    (!record.is_empty() && frame_header(record) == *header).then(|| {
        *bytes = rest;
        record
    })
}

pub fn create_private(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)
}

/// Appends the file to `bytes`, also the part before an error. It does not block on a FIFO.
pub fn read_file(path: &Path, bytes: &mut Vec<u8>) -> io::Result<()> {
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    file.take(FILE_BYTES_MAX).read_to_end(bytes).map(drop)
}

#[derive(Clone, Copy)]
struct ReadFailure {
    first_time: Instant,
    last_time: Instant,
}

pub struct Segment {
    path: PathBuf,
    bytes: u64,
    writer: Option<File>,
    space: Rc<Space>,
    read_failure: Option<ReadFailure>,
    run_directory: Rc<RunFolder>,
}

impl Segment {
    pub fn create(path: PathBuf, folder: Rc<RunFolder>, space: Rc<Space>) -> io::Result<Self> {
        Ok(Self {
            writer: Some(create_private(&path)?),
            path,
            bytes: 0,
            space,
            read_failure: None,
            run_directory: folder,
        })
    }

    pub fn inherit(path: PathBuf, folder: Rc<RunFolder>, space: Rc<Space>) -> Self {
        // If this fails so does `read`, which reports it.
        let bytes = fs::metadata(&path).map_or(0, |metadata| metadata.len().min(FILE_BYTES_MAX));
        space.used.update(|used| used + bytes);
        Self { path, bytes, writer: None, space, read_failure: None, run_directory: folder }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn is_open(&self) -> bool {
        self.writer.is_some()
    }

    pub fn close(&mut self) {
        self.writer = None;
    }

    /// A failure closes the segment.
    pub fn append(&mut self, record: &[u8]) -> io::Result<()> {
        let mut file = self.writer.take().expect("only an open segment is written");
        let header = frame_header(record);
        let bytes = (header.len() + record.len()) as u64;
        if self.space.used.get() + bytes > self.space.max {
            return Err(io::Error::other("the spool is full"));
        }
        let written = file.write_all(&header).and_then(|()| file.write_all(record));
        written.inspect_err(|_| drop(file.set_len(self.bytes)))?;
        self.space.used.update(|used| used + bytes);
        (self.bytes, self.writer) = (self.bytes + bytes, Some(file));
        Ok(())
    }

    /// Records the failure, and returns whether a later read may still succeed.
    fn should_retry(&mut self, error: &io::Error, now: Instant) -> bool {
        let previous = self.read_failure;
        let first_time = previous.map_or(now, |failure| failure.first_time);
        self.read_failure = Some(ReadFailure { first_time, last_time: now });
        let should_retry = match error.raw_os_error() {
            Some(libc::ENOENT) => false,
            // These say nothing about the file.
            Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM) => true,
            _ => now - first_time < READ_TIMEOUT,
        };
        if previous.is_none() || !should_retry {
            let action = if should_retry { "retrying" } else { "skipping it" };
            say!("pidcap-probe: cannot read {:?} ({error}): {action}", self.path);
        }
        should_retry
    }

    /// None after an error that may pass: call it again.
    /// What is damaged or stays unreadable leaves a gap in sequence numbers, which the back end counts as loss.
    pub fn read(&mut self, now: Instant) -> Option<Vec<Vec<u8>>> {
        self.close();
        if self.read_failure.is_some_and(|failure| now < failure.last_time + READ_RETRY_DELAY) {
            return None;
        }
        let mut bytes = Vec::new();
        match read_file(&self.path, &mut bytes) {
            Ok(()) => self.read_failure = None,
            Err(error) if self.should_retry(&error, now) => return None,
            Err(_) => {}
        }
        let mut rest = &bytes[..];
        let records = std::iter::from_fn(|| unframe(&mut rest)).map(<[u8]>::to_vec).collect();
        let unread = self.bytes.saturating_sub((bytes.len() - rest.len()) as u64);
        if unread > 0 {
            say!("pidcap-probe: the last {unread} bytes of {:?} are damaged, and count as lost", self.path);
        }
        Some(records)
    }

    pub fn sync(&self) -> io::Result<()> {
        match File::open(&self.path) {
            Ok(file) => file.sync_all(),
            // The other segments must still be synced. The next probe retries this one.
            Err(error) => {
                say!("pidcap-probe: cannot open {:?} to sync it: {error}", self.path);
                Ok(())
            }
        }
    }

    /// One that could not be read is quarantined instead.
    pub fn delete(self) {
        self.space.used.update(|used| used - self.bytes);
        if self.read_failure.is_some() {
            self.run_directory.quarantine(&self.path);
        } else {
            let _sent_again_by_the_next_probe = fs::remove_file(&self.path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_costs_the_records_from_there_on_and_invents_none() {
        for seed in 0..2000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let records: Vec<Vec<u8>> = (0..5).map(|_| (0..rng.usize(1..30)).map(|_| rng.u8(..)).collect()).collect();
            let mut file: Vec<u8> =
                records.iter().flat_map(|record| [&frame_header(record)[..], record].concat()).collect();
            let at = rng.usize(..file.len());
            match rng.u8(..3) {
                0 => file.truncate(at),
                1 => file[at] ^= rng.u8(1..),
                _ => drop(file.splice(at.., [0; 200])),
            }
            let mut rest = &file[..];
            let read: Vec<_> = std::iter::from_fn(|| unframe(&mut rest)).map(<[u8]>::to_vec).collect();
            let ends = records.iter().scan(0, |end, record| Some(*end + 8 + record.len()).inspect(|next| *end = *next));
            assert!(records.starts_with(&read) && read.len() >= ends.filter(|&end| end <= at).count(), "seed {seed}");
        }
    }
}
