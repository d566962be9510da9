//! Checks files against their sealed hashes before they are deleted, and remembers the failures, so that a damaged
//! file is hashed and reported once and not in every round.

use std::{
    collections::HashMap,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use pidcap_kafka::say;

use crate::disk;

/// A failure may pass without a change to the file, as a read error or a directory's permissions can.
const RETRY_PERIOD: Duration = Duration::from_secs(6 * 3600);
/// When there are more, all are forgotten, and checked once more.
const FAILURES_MAX: usize = 1_000_000;

/// The inode, size and change time of a file, which differ after any write. None if the file is missing.
#[derive(Clone, Copy, PartialEq)]
struct FileVersion(Option<(u64, u64, i64, i64)>);

impl FileVersion {
    fn read(path: &Path) -> Self {
        Self(path.symlink_metadata().ok().map(|file| (file.ino(), file.size(), file.ctime(), file.ctime_nsec())))
    }
}

pub fn check_hash(path: &Path, expected_sha256: &str) -> Result<()> {
    let file = disk::open_plain(path).with_context(|| format!("{path:?} cannot be read"))?;
    let sha256 = disk::sha256_of_file(path).with_context(|| format!("{path:?} cannot be read"))?;
    disk::drop_from_cache(&file);
    ensure!(sha256 == expected_sha256, "{path:?} has the SHA-256 {sha256}, but was sealed with {expected_sha256}");
    Ok(())
}

/// Files, each with its version from before it was checked.
#[derive(Clone)]
pub struct Snapshot(Vec<(PathBuf, FileVersion)>);

impl Snapshot {
    pub fn take(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        Self(paths.into_iter().map(|path| (path.clone(), FileVersion::read(&path))).collect())
    }

    pub fn is_current(&self) -> bool {
        self.0.iter().all(|(path, version)| FileVersion::read(path) == *version)
    }
}

/// By the path of what is not expired, the files that were the cause, and the time of the failure.
#[derive(Default)]
pub struct Failures(HashMap<PathBuf, (Snapshot, Instant)>);

impl Failures {
    /// Runs `check`, unless it has failed for `path` within `RETRY_PERIOD` and that snapshot is still current.
    pub fn check_once<T>(&mut self, path: &Path, snapshot: &Snapshot, check: impl FnOnce() -> Result<T>) -> Option<T> {
        if self.0.get(path).is_some_and(|(snapshot, time)| time.elapsed() < RETRY_PERIOD && snapshot.is_current()) {
            return None;
        }
        self.0.remove(path);
        check()
            .inspect_err(|error| {
                say!("pidcap: {path:?} is not expired, since {error:#}: run pidcap verify");
                if self.0.len() == FAILURES_MAX {
                    self.0.clear();
                }
                self.0.insert(path.to_owned(), (snapshot.clone(), Instant::now()));
            })
            .ok()
    }
}
