//! Indexes a run's unsealed stretch as it grows. Its rows go when a manifest of that run takes their place.

use std::path::Path;

use anyhow::Result;
use pidcap_schemas::HostName;
use rusqlite::{Transaction, params};
use serde::{Deserialize, Serialize};

use super::{
    database::to_json,
    piece::{self, Builder, Piece},
    update::PartialScan,
};
use crate::{
    contents::{self, PACKETS},
    coverage::Stretch,
    disk,
};

#[derive(Clone, Serialize, Deserialize)]
pub struct Tail {
    /// Of its packet file, once it has one.
    pub stem: Option<String>,
    pub bytes: u64,
    pub clock_offset_ns: i64,
    pub stretch: Stretch,
}

pub struct Growth {
    /// Random, and new each time that the stretch is begun.
    pub serial: i64,
    /// Any later manifest of the run has sealed it.
    pub after_link: u64,
    pub tail: Tail,
    /// What is new of its process facts, and of its connection log.
    pub lines: [Vec<u8>; 2],
}

pub struct Follow {
    pub serial: i64,
    pub stem: Option<String>,
    /// For the sealed file, which then need not be read again.
    pub whole: PartialScan,
    /// The archiver is sealing this very file, and not one that it has begun again under the same name.
    pub is_final: bool,
    /// False if the index lost the start of the segment's logs, as in a rebuild. They are not on disk until the seal.
    pub has_all_lines: bool,
    is_stored: bool,
}

impl Follow {
    pub fn new(serial: i64, has_all_lines: bool) -> Self {
        Self { serial, stem: None, whole: PartialScan::default(), is_final: false, has_all_lines, is_stored: false }
    }

    /// Returns the pieces of what is new.
    pub fn read(&mut self, root: &Path, host: &HostName, tail: &Tail, buffer: &mut Vec<u8>) -> Result<Vec<Piece>> {
        let mut news = Builder::default();
        self.stem.clone_from(&tail.stem);
        let path = tail.stem.as_ref().map(|stem| contents::path(root, host, stem, PACKETS));
        if let Some(file) = path.map(|path| disk::if_present(contents::open_packets(&path))).transpose()?.flatten() {
            // Later packets may be of processes whose facts have not been told yet.
            let PartialScan { scanner, hash, builder } = &mut self.whole;
            scanner.stop_at(Some(tail.bytes));
            scanner.run_to_end(&file, buffer, hash, |packet| {
                builder.add(packet);
                news.add(packet);
            })?;
        }
        Ok(news.take_pieces())
    }

    /// Returns false if its earlier rows are gone, so that it must begin again.
    pub fn store(&mut self, writing: &Transaction, host: &HostName, growth: &Growth, pieces: &[Piece]) -> Result<bool> {
        let (host, run, tail) = (host.as_str(), &growth.tail.stretch.run, to_json(&growth.tail));
        if std::mem::replace(&mut self.is_stored, true) {
            let update = "UPDATE tails SET tail = ? WHERE host = ? AND run = ? AND serial = ?";
            if writing.prepare_cached(update)?.execute(params![tail, host, run, self.serial])? == 0 {
                return Ok(false);
            }
        } else {
            writing.prepare_cached("DELETE FROM tails WHERE host = ? AND run = ?")?.execute(params![host, run])?;
            let row = params![host, run, self.serial, growth.after_link as i64, tail];
            writing.prepare_cached("INSERT INTO tails VALUES (?, ?, ?, ?, ?)")?.execute(row)?;
        }
        for Piece { actors, strands, positions, .. } in pieces {
            let row = params![self.serial, actors, strands, positions];
            writing.prepare_cached("INSERT INTO growth VALUES (?, ?, ?, ?, NULL, NULL)")?.execute(row)?;
        }
        if let [facts, log] = growth.lines.each_ref().map(|lines| (!lines.is_empty()).then(|| piece::pack(lines)))
            && (facts.is_some() || log.is_some())
        {
            let insert = "INSERT INTO growth (serial, facts, log) VALUES (?, ?, ?)";
            writing.prepare_cached(insert)?.execute(params![self.serial, facts, log])?;
        }
        Ok(true)
    }
}
