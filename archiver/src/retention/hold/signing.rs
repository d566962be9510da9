//! Appends hold records to chains.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use pidcap_kafka::say;
use pidcap_schemas::HostName;

use super::{FOLDER, HoldFiles, HostHolds, get_file_path};
use crate::{
    disk,
    seal::{
        chain::Chains,
        manifest::{self, Content, Hold, HoldRecord},
    },
};

/// Leaves a file that already has these contents untouched.
pub fn write_hold_file(root: &Path, hold: &Hold) -> Result<()> {
    let path = get_file_path(root, &hold.id);
    let bytes = disk::json(hold);
    if manifest::read_bounded(&path).ok().as_ref() != Some(&bytes) {
        disk::write_durably(&path, &bytes).with_context(|| disk::unwritable(root))?;
        disk::give_to_owner_of(root, &path)?;
    }
    Ok(())
}

/// Signs the unsigned holds of `host`, and releases the hold `released_id`. Appends no record if nothing changes.
pub fn update_record(chains: &Chains, host: &HostName, released_id: Option<&str>) -> Result<()> {
    let root = &chains.root;
    let chain = chains.lock(host)?;
    let holds = HostHolds::read(root, &*chains.get_endorsed_keys()?, host, &HoldFiles::read_unchecked(root)?)?;
    let (mut released, active): (Vec<_>, Vec<_>) =
        holds.list_active().cloned().partition(|hold| Some(&*hold.id) == released_id);
    if released.is_empty() && holds.unsigned.is_empty() {
        return Ok(());
    }
    // `verify` compares each file with the encoding of its signed hold.
    for hold in active.iter().filter(|hold| holds.unsigned.contains(hold) || holds.is_record_damaged) {
        write_hold_file(root, hold)?;
    }
    let name = manifest::format_record_name(FOLDER, host.as_str(), chain.next_link()?);
    chain.append(name, Content::Holds(HoldRecord { active, released: released.pop() }), BTreeMap::new(), None)?;
    // After a crash before this, the file puts the hold in force again.
    if let Some(path) = released_id.map(|id| get_file_path(root, id))
        && disk::if_present(fs::remove_file(&path))?.is_some()
    {
        disk::sync_parent(&path)?;
    }
    Ok(())
}

/// Signs the holds that were placed without the key, and publishes the chain heads that `pidcap hold` has moved.
pub struct HoldSigner<'a> {
    chains: &'a Chains,
    /// The files in `_holds/` that need no more work.
    processed_paths: BTreeSet<PathBuf>,
    has_failed: bool,
}

impl<'a> HoldSigner<'a> {
    pub fn new(chains: &'a Chains) -> Self {
        Self { chains, processed_paths: BTreeSet::new(), has_failed: false }
    }

    /// Reports the first of consecutive failures. Unsigned holds stay in force.
    pub fn sign_new_holds(&mut self) {
        let result = self.process_new_files();
        if let (Err(error), false) = (&result, self.has_failed) {
            say!("pidcap: cannot sign the holds in {FOLDER}: {error:#}");
        }
        self.has_failed = result.is_err();
    }

    fn process_new_files(&mut self) -> Result<()> {
        let root = &self.chains.root;
        let paths = BTreeSet::from_iter(disk::entries(&root.join(FOLDER))?);
        if paths == self.processed_paths {
            return Ok(());
        }
        let files = HoldFiles::read_unchecked(root)?;
        let new_holds =
            files.list_intact().filter(|hold| !self.processed_paths.contains(&get_file_path(root, &hold.id)));
        let hosts: BTreeSet<HostName> = new_holds.filter_map(|hold| hold.host.parse().ok()).collect();
        let results: Vec<_> = hosts.iter().map(|host| self.sign_and_announce(host)).collect();
        results.into_iter().collect::<Result<()>>()?;
        self.processed_paths = paths;
        Ok(())
    }

    fn sign_and_announce(&self, host: &HostName) -> Result<()> {
        update_record(self.chains, host, None)?;
        if let Some(announcer) = &self.chains.announcer {
            // Under the lock, so that heads are published in order.
            let chain = self.chains.lock(host)?;
            chain.read_state()?.head.inspect(|head| announcer.announce(host, head));
        }
        Ok(())
    }
}
