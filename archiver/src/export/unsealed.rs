//! A bundle is made from sealed files alone, without the index. The index only tells whether to wait for a seal first.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use pidcap_kafka::say;

use super::source::Source;
use crate::{
    contents::PACKETS,
    query::Query,
    search::{Search, SearchOptions, catalog::File},
};

/// Above one minute plus the 30 s after which the files of a silent probe are sealed.
const SEAL_TIMEOUT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

fn has_matching_packet(search: &Search, file: &File) -> bool {
    let mut has_match = false;
    let outcome = Source::new(file.clone()).fill(search, &mut Vec::new(), |_, _, _| has_match = true);
    has_match || outcome.is_err()
}

/// Waits until the files that have matching packets now are sealed.
pub fn wait_until_sealed(root: &Path, query: &Query, options: &SearchOptions) -> Result<()> {
    // The scan that follows reports faults in sealed files, and does not depend on a usable index.
    let Ok(search) = Search::open(root, query.clone(), options) else { return Ok(()) };
    let mut files: Vec<_> = search.catalog.recent_files().filter(|file| file.unsealed_bytes.is_some()).collect();
    files.retain(|file| search.may_match(file) && has_matching_packet(&search, file));
    if !files.is_empty() {
        say!("pidcap: waiting up to {SEAL_TIMEOUT:?} for matching packets to be sealed");
    }
    let start = Instant::now();
    for file in &files {
        while search.catalog.seals.find_file(&file.host, &file.stem, PACKETS).is_err() {
            ensure!(
                start.elapsed() < SEAL_TIMEOUT,
                "{:?} has matching packets and is not sealed: start the archiver, or give --no-index to leave it out",
                file.path(root)
            );
            std::thread::sleep(POLL_INTERVAL);
        }
    }
    Ok(())
}
