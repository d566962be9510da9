//! `_chains/HOST.runs` lists the runs that have sealed a manifest. It tells a new run from one whose cursor was deleted
//! without a scan of the host's manifests, and is itself rebuilt by such a scan. The caller holds the host's lock.

use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
};

use pidcap_schemas::HostName;
use rayon::prelude::*;

use super::recovery::parse_run_in_name;
use crate::{
    disk,
    seal::{
        chain,
        manifest::{self, Manifest},
    },
};

fn get_path(root: &Path, host: &HostName) -> PathBuf {
    root.join(chain::FOLDER).join(format!("{host}.runs"))
}

pub fn write_runs(path: &Path, runs: &BTreeSet<u64>) -> io::Result<()> {
    disk::write_durably(path, &disk::json(&(runs, compute_checksum(runs))))
}

fn compute_checksum(runs: &BTreeSet<u64>) -> String {
    disk::sha256(&disk::json(runs))
}

/// None if the list is missing or damaged.
pub fn read_stored_runs(root: &Path, host: &HostName) -> Option<BTreeSet<u64>> {
    let bytes = manifest::read_bounded(&get_path(root, host)).ok()?;
    let (runs, checksum): (_, String) = serde_json::from_slice(&bytes).ok()?;
    (checksum == compute_checksum(&runs)).then_some(runs)
}

pub fn read_runs(root: &Path, host: &HostName) -> io::Result<BTreeSet<u64>> {
    if let Some(runs) = read_stored_runs(root, host) {
        return Ok(runs);
    }
    let path = get_path(root, host);
    // Only a manifest without a packet file has to be read.
    let read_run =
        |path: &PathBuf| parse_run_in_name(path).or_else(|| Manifest::read(path).ok()?.0.capture()?.parse_run());
    let runs: BTreeSet<_> = manifest::paths(&root.join(host.as_str()))?.par_iter().filter_map(read_run).collect();
    disk::quarantine_file(&path)?;
    if !runs.is_empty() {
        write_runs(&path, &runs)?;
    }
    Ok(runs)
}

pub fn add_run(root: &Path, host: &HostName, run: u64) -> io::Result<()> {
    let mut runs = read_runs(root, host)?;
    if runs.insert(run) { write_runs(&get_path(root, host), &runs) } else { Ok(()) }
}
