//! Remembers the brokers that a probe of this host has reached, and on the next line its partition there, so that
//! it can start while they are away. There are two copies, since one damaged file must not prevent that start.

use std::{io::Write, path::Path};

use super::segment::{frame_header, read_file, unframe};

const PLAIN_FILE: &str = "brokers";
/// The same text as a framed record. It is read first, since truncation can turn partition 11 into 1.
const CHECKSUMMED_FILE: &str = "brokers.checksummed";

fn read_or_empty(path: &Path) -> Vec<u8> {
    let mut bytes = Vec::new();
    read_file(path, &mut bytes).map_or(Vec::new(), |()| bytes)
}

/// None if no probe has reached `brokers` from this spool.
pub fn read_partition(directory: &Path, brokers: &str) -> Option<i32> {
    let parse_partition = |bytes: &[u8]| {
        let partition = str::from_utf8(bytes).ok()?.strip_prefix(brokers)?.strip_prefix('\n')?.parse().ok();
        partition.filter(|&partition: &i32| partition >= 0)
    };
    let framed = read_or_empty(&directory.join(CHECKSUMMED_FILE));
    let checksummed = unframe(&mut &framed[..]).and_then(parse_partition);
    checksummed.or_else(|| parse_partition(&read_or_empty(&directory.join(PLAIN_FILE))))
}

/// Replaces each copy that differs, which also repairs a damaged one.
pub fn write_partition(directory: &Path, brokers: &str, partition: i32) {
    let plain = format!("{brokers}\n{partition}").into_bytes();
    let framed = [&frame_header(&plain)[..], &plain].concat();
    for (name, bytes) in [(CHECKSUMMED_FILE, framed), (PLAIN_FILE, plain)] {
        let path = directory.join(name);
        if read_or_empty(&path) != bytes {
            // Best effort: without these files the next start needs Kafka.
            let _ = tempfile::NamedTempFile::new_in(directory).and_then(|mut file| {
                file.write_all(&bytes)?;
                file.as_file().sync_all()?;
                Ok(file.persist(path)?)
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn either_copy_may_be_truncated_anywhere() {
        let directory = tempfile::tempdir().unwrap();
        for name in [PLAIN_FILE, CHECKSUMMED_FILE] {
            write_partition(directory.path(), "kafka:9092", 11);
            let path = directory.path().join(name);
            let intact = fs::read(&path).unwrap();
            for length in 0..intact.len() {
                fs::write(&path, &intact[..length]).unwrap();
                assert_eq!(read_partition(directory.path(), "kafka:9092"), Some(11), "{length} bytes of {name}");
            }
        }
        assert_eq!(read_partition(directory.path(), "other:9092"), None);
    }
}
