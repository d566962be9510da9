//! A run's cursor, which says how much of the run is in sealed files, and its file format.

use std::path::{Path, PathBuf};

use pidcap_schemas::HostName;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    recovery::Estimate,
    store::Key,
    tally::{Share, Tally},
};
use crate::{disk, seal::manifest};

pub const CURSORS: &str = "_cursors";
const VERSION: u32 = 2;
/// The SHA-256 of the other fields, as compact JSON with sorted keys. Version 0.4.0 wrote none.
const CHECKSUM_FIELD: &str = "sha256";

/// Within the archive.
pub fn format_name(host: &HostName, run: u64) -> PathBuf {
    Path::new(CURSORS).join(host.as_str()).join(format!("{run:016x}.json"))
}

/// The run's batches up to this sequence number are wholly in sealed files. 0 if its cursor cannot be read.
pub fn read_sealed_sequence(root: &Path, host: &HostName, run: u64) -> u64 {
    StoredCursor::read(&root.join(format_name(host, run))).map_or(0, |stored| stored.cursor.done_sequence)
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Cursor {
    /// Batches up to this one are wholly in finished files.
    pub done_sequence: u64,
    /// At `done_sequence`.
    #[serde(flatten)]
    pub tally: Tally,
    /// Of the batches up to this one, so is everything up to `last`.
    pub seen_sequence: u64,
    pub last: Key,
    /// How much that is, of each batch after `done_sequence`. If one expires, only the rest of it is lost.
    #[serde(default)]
    pub filed_shares: Vec<Share>,
    /// Manifests cover the run up to this boot time.
    pub covered_ns: Option<u64>,
    /// Set from a recovery without an exact copy of the cursor until the run's next seal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub estimate: Option<Estimate>,
}

#[derive(Serialize, Deserialize)]
pub struct StoredCursor {
    version: u32,
    /// In version 1: a file within the host's folder that is finished, though it may not have its name yet.
    #[serde(skip_serializing)]
    pub file: Option<PathBuf>,
    /// The link of the manifest with which the cursor was sealed.
    pub link: Option<u64>,
    #[serde(flatten)]
    pub cursor: Cursor,
}

fn compute_checksum(value: &mut Value) -> String {
    value.sort_all_objects();
    disk::sha256(value.to_string().as_bytes())
}

impl Cursor {
    pub fn at_start() -> Self {
        Self { tally: Tally::at_start(), ..Self::default() }
    }

    pub fn encode(&self, link: Option<u64>) -> Vec<u8> {
        let stored = StoredCursor { version: VERSION, file: None, link, cursor: self.clone() };
        let mut value = serde_json::to_value(stored).expect("our types have string keys");
        value[CHECKSUM_FIELD] = compute_checksum(&mut value).into();
        disk::json(&value)
    }
}

impl StoredCursor {
    /// None if the file is missing, damaged, or of an unknown version.
    pub fn read(path: &Path) -> Option<Self> {
        Self::parse(&manifest::read_bounded(path).ok()?)
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut value: Value = serde_json::from_slice(bytes).ok()?;
        let checksum = value.as_object_mut()?.remove(CHECKSUM_FIELD);
        // The checksum is as old as the `link` field.
        let is_intact =
            checksum.map_or(value.get("link").is_none(), |checksum| checksum == compute_checksum(&mut value));
        let stored: Self = serde_json::from_value(value).ok()?;
        (is_intact && (1..=VERSION).contains(&stored.version)).then_some(stored)
    }
}
