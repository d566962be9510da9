//! Holds keep a host's evidence of a period from expiring.
//! - A hold is in force as soon as its file, `_holds/ID.json`, exists. That needs no key.
//! - It is then signed into a hold record, a link of the host's chain that lists all of the host's active holds.
//! - Only a later signed record releases a signed hold. Its file may be changed or deleted to no effect.

mod audit;
mod command;
mod signing;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};
use pidcap_schemas::HostName;

use crate::{
    disk,
    seal::{
        chain,
        chain_state::ChainState,
        keys::Keys,
        manifest::{self, Content, Hold, Link, Manifest},
    },
    text::escape,
    times::Period,
};
pub use audit::audit_holds;
pub use command::{place, place_with_key, read_all, release};
pub use signing::HoldSigner;

pub const FOLDER: &str = manifest::HOLDS_DIRECTORY;
const ID_LENGTH: usize = 12;

impl std::fmt::Display for Hold {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let end = |time: Option<Timestamp>| time.map_or("any time".to_owned(), |time| format!("{time:.0}"));
        let line = format!("{}  {}  from {} to {}  {}", self.id, self.host, end(self.from), end(self.to), self.reason);
        f.write_str(escape(line.as_bytes()).trim_end())
    }
}

impl Hold {
    /// Whether the hold applies to evidence that covers the time from `from` to `to`.
    fn overlaps(&self, [from, to]: [Timestamp; 2]) -> bool {
        // Packets in flight when a probe fell silent lie just after the time that is covered.
        let to = to.saturating_add(SignedDuration::from_secs(1)).unwrap_or(to);
        Period { from: self.from, to: self.to }.overlaps(from, to)
    }
}

fn get_file_path(root: &Path, id: &str) -> PathBuf {
    root.join(FOLDER).join(format!("{id}.json"))
}

/// The files in `_holds/`, by the id in their names. None for a file that is damaged.
pub struct HoldFiles(BTreeMap<String, Option<Hold>>);

impl HoldFiles {
    fn read_unchecked(root: &Path) -> Result<Self> {
        let directory = root.join(FOLDER);
        let paths = disk::entries(&directory).with_context(|| format!("cannot read the holds in {directory:?}"))?;
        let mut files = BTreeMap::new();
        for path in paths.iter().filter(|path| path.extension() == Some("json".as_ref())) {
            let id = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
            let Some(bytes) = disk::if_present(manifest::read_bounded(path)).transpose() else { continue };
            let hold = bytes.ok().and_then(|bytes| serde_json::from_slice::<Hold>(&bytes).ok());
            let hold = hold.filter(|hold| hold.id == id && hold.host.parse::<HostName>().is_ok());
            files.insert(id, hold);
        }
        Ok(Self(files))
    }

    /// Fails if a file is damaged and its hold was never signed, since what it protects is then unknown.
    pub fn read(root: &Path, keys: &Keys) -> Result<Self> {
        let files = Self::read_unchecked(root)?;
        if files.0.values().any(Option::is_none) {
            let signed_holds = read_all_signed(root, keys)?;
            for (id, _) in files.0.iter().filter(|(_, hold)| hold.is_none()) {
                ensure!(
                    signed_holds.iter().any(|hold| hold.id == *id),
                    "the unsigned hold {:?} is damaged, and nothing expires until it is restored or removed",
                    get_file_path(root, id)
                );
            }
        }
        Ok(files)
    }

    fn list_intact(&self) -> impl Iterator<Item = &Hold> {
        self.0.values().flatten()
    }
}

/// Stands in for the unknown holds of a record that is missing or damaged, until it is released like any other.
fn create_substitute_hold(host: &HostName, record: &Link) -> Hold {
    Hold {
        id: disk::sha256(format!("{host} {}", record.link).as_bytes())[..ID_LENGTH].to_owned(),
        host: host.to_string(),
        from: None,
        to: None,
        reason: format!("in place of the hold record {}, which is missing or damaged", record.name.display()),
        placed: Timestamp::UNIX_EPOCH,
    }
}

fn read_all_signed(root: &Path, keys: &Keys) -> Result<Vec<Hold>> {
    let no_files = HoldFiles(BTreeMap::new());
    let read_signed = |host: &HostName| Ok(HostHolds::read(root, keys, host, &no_files)?.signed);
    Ok(chain::list_all_hosts(root)?.iter().map(read_signed).collect::<Result<Vec<_>>>()?.concat())
}

/// The holds that are in force for one host.
pub struct HostHolds {
    record: Option<Link>,
    /// If so, `signed` is a substitute hold on all of the host's evidence.
    is_record_damaged: bool,
    signed: Vec<Hold>,
    unsigned: Vec<Hold>,
}

impl HostHolds {
    pub fn read(root: &Path, keys: &Keys, host: &HostName, files: &HoldFiles) -> Result<Self> {
        let directory = root.join(host.as_str());
        let record = ChainState::read(root, keys, host)?.hold_record;
        let signed_holds = record.as_ref().and_then(|record| {
            let signed = keys.open_in(&directory, &directory.join(&record.name)).ok()?;
            let Content::Holds(content) = signed.manifest.content else { return None };
            (signed.link == *record).then_some(content.active)
        });
        let is_record_damaged = record.is_some() && signed_holds.is_none();
        let signed =
            signed_holds.unwrap_or_else(|| record.iter().map(|record| create_substitute_hold(host, record)).collect());
        let is_unsigned = |hold: &&Hold| hold.host == host.as_str() && signed.iter().all(|other| other.id != hold.id);
        let unsigned = files.list_intact().filter(is_unsigned).cloned().collect();
        Ok(Self { record, is_record_damaged, signed, unsigned })
    }

    fn list_active(&self) -> impl Iterator<Item = &Hold> {
        self.signed.iter().chain(&self.unsigned)
    }

    pub fn overlaps(&self, covered: [Timestamp; 2]) -> bool {
        self.list_active().any(|hold| hold.overlaps(covered))
    }

    /// The latest hold record is protected too.
    pub fn protects(&self, manifest: &Manifest) -> bool {
        let is_latest_record = self.record.as_ref().is_some_and(|record| record.link == manifest.link);
        is_latest_record || manifest.covered().is_some_and(|covered| self.overlaps(covered))
    }
}
