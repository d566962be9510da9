//! Takes links out of one host's chain: first a signed record of what goes, then the deletion.
//! - Only files that match their seal are deleted.
//! - Holds are read, and files deleted, under the host's lock, which `pidcap hold` also takes.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use pidcap_schemas::HostName;

use super::{
    FOLDER,
    hold::{HoldFiles, HostHolds},
    integrity::{Failures, Snapshot, check_hash},
    inventory,
};
use crate::{
    disk,
    seal::{
        chain::Chains,
        keys::{Keys, Signed},
        manifest::{self, Content, ExpiredCursor, ExpiredSpan, Expiry, Manifest},
    },
};

const CURSORS_PER_RECORD_MAX: usize = 8;

/// Hashes by name, within the host's directory.
type FileHashes = BTreeMap<PathBuf, String>;

fn find_latest_record(host_directory: &Path) -> Result<Option<PathBuf>> {
    Ok(disk::entries(&host_directory.join(FOLDER))?.into_iter().rfind(|path| manifest::is_manifest(path)))
}

pub fn read_latest_record(keys: &Keys, host_directory: &Path) -> Result<Expiry> {
    let Some(path) = find_latest_record(host_directory)? else { return Ok(Expiry::default()) };
    let signed =
        keys.open_in(host_directory, &path).with_context(|| format!("the expiry record {path:?} is damaged"))?;
    Ok(signed.manifest.expiry().cloned().unwrap_or_default())
}

fn joined(mut spans: Vec<ExpiredSpan>) -> Vec<ExpiredSpan> {
    spans.sort_by_key(|span| span.last.link);
    spans.dedup_by(|later, earlier| {
        let follows = later.previous.as_ref() == Some(&earlier.last);
        if follows {
            let times = || earlier.covered.into_iter().chain(later.covered).flatten();
            earlier.covered = times().min().zip(times().max()).map(Into::into);
            earlier.last = later.last.clone();
            earlier.packets += later.packets;
        }
        follows
    });
    spans
}

/// The newest cursor of each of the most recent runs.
fn select_newest_cursors(mut cursors: Vec<ExpiredCursor>) -> Vec<ExpiredCursor> {
    cursors.sort_by_key(|cursor| Reverse(cursor.link));
    let mut runs = BTreeSet::new();
    cursors.into_iter().filter(|cursor| runs.insert(cursor.run.clone())).take(CURSORS_PER_RECORD_MAX).collect()
}

/// The files of an interrupted or failed deletion that a hold, placed since, protects.
fn list_held_leftovers(
    directory: &Path,
    leftovers: &FileHashes,
    expiry: &Expiry,
    holds: &HostHolds,
) -> BTreeSet<PathBuf> {
    // The period of a file whose manifest is gone is only known to lie within the spans.
    let overlaps_any_span = expiry.spans.iter().filter_map(|span| span.covered).any(|covered| holds.overlaps(covered));
    let mut held: BTreeSet<_> = leftovers.keys().filter(|_| overlaps_any_span).cloned().collect();
    for name in leftovers.keys().filter(|name| manifest::is_manifest(name)) {
        match Manifest::read(&directory.join(name)) {
            Ok((manifest, _)) if holds.protects(&manifest) => held.extend(manifest.list_all_names()),
            Ok((manifest, _)) => manifest.list_all_names().for_each(|name| _ = held.remove(&name)),
            Err(_) => {}
        }
    }
    held
}

#[derive(Default)]
pub struct Outcome {
    /// Expiry records and hold records are not counted.
    pub manifest_count: usize,
    pub freed_bytes: u64,
    /// Superseded records. They expire only together with evidence, since each expiry adds a record.
    pub deferred_paths: Vec<PathBuf>,
}

pub struct Expirer<'a> {
    chains: &'a Chains,
    failures: Failures,
}

impl<'a> Expirer<'a> {
    pub fn new(chains: &'a Chains) -> Self {
        Self { chains, failures: Failures::default() }
    }

    /// Completes a deletion that a crash interrupted.
    pub fn resume_deletion(&mut self, host: &HostName) -> Result<()> {
        self.chains.recover(host)?;
        let directory = self.chains.root.join(host.as_str());
        let record = read_latest_record(&*self.chains.get_endorsed_keys()?, &directory)?;
        if record.deleted.keys().any(|name| directory.join(name).exists()) {
            self.expire(host, &[], "")?;
        }
        Ok(())
    }

    /// Expires those of the manifests at `paths` that are intact and not held, with their files.
    pub fn expire(&mut self, host: &HostName, paths: &[PathBuf], policy: &str) -> Result<Outcome> {
        let root = &self.chains.root;
        let directory = root.join(host.as_str());
        let keys = self.chains.get_endorsed_keys()?;
        let Some(record) = self.read_usable_record(&keys, &directory)? else { return Ok(Outcome::default()) };
        // Before the lock is taken, since the archiver cannot seal a file of this host while it is held.
        let mut verified = self.verify_links(&keys, &directory, paths, &record);

        let chain = self.chains.lock(host)?;
        // Another process may have expired something meanwhile.
        let Some(earlier) = self.read_usable_record(&keys, &directory)? else { return Ok(Outcome::default()) };
        let holds = HostHolds::read(root, &keys, host, &HoldFiles::read(root, &keys)?)?;
        let (mut deleted, freed_bytes) = self.delete_leftovers(&directory, &earlier, &holds);
        let mut outcome = Outcome { freed_bytes, ..Outcome::default() };
        verified.retain(|(signed, snapshot)| snapshot.is_current() && !holds.protects(&signed.manifest));
        outcome.manifest_count = verified.iter().filter(|(signed, _)| signed.manifest.covered().is_some()).count();
        if outcome.manifest_count == 0 {
            outcome.deferred_paths = verified.iter().map(|(signed, _)| directory.join(&signed.link.name)).collect();
            return Ok(outcome);
        }

        let Expiry { mut spans, mut cursors, .. } = earlier;
        let earlier_span_count = spans.len();
        let mut names = Vec::new();
        for (Signed { manifest, link, .. }, _) in verified {
            let signature = manifest::signature_of(&link.name);
            deleted.extend(manifest.file_names().map(|(name, sha256)| (name, sha256.clone())));
            deleted.insert(signature.clone(), disk::sha256_of_file(&directory.join(signature))?);
            deleted.insert(link.name.clone(), link.sha256.clone());
            names.extend(manifest.list_all_names());
            if let Some((capture, cursor)) = manifest.capture().zip(manifest.cursor.clone()) {
                cursors.push(ExpiredCursor { run: capture.run.clone(), link: link.link, cursor });
            }
            if !spans[..earlier_span_count].iter().any(|span| span.holds(link.link)) {
                let packets = manifest.capture().map(|capture| capture.packets).unwrap_or_default();
                spans.push(ExpiredSpan {
                    covered: manifest.covered(),
                    previous: manifest.previous,
                    last: link,
                    packets,
                });
            }
        }
        let expiry = Expiry {
            policy: policy.to_owned(),
            spans: joined(spans),
            deleted,
            cursors: select_newest_cursors(cursors),
        };
        let name = manifest::format_record_name(FOLDER, host.as_str(), chain.next_link()?);
        chain.append(name, Content::Expiry(expiry), BTreeMap::new(), None)?;
        for path in names.iter().map(|name| directory.join(name)) {
            let snapshot = Snapshot::take([path.clone()]);
            outcome.freed_bytes += self.failures.check_once(&path, &snapshot, || delete_file(&path)).unwrap_or(0);
        }
        Ok(outcome)
    }

    /// None if the latest expiry record is damaged. Its spans are then unknown, so nothing of the host can expire.
    fn read_usable_record(&mut self, keys: &Keys, directory: &Path) -> Result<Option<Expiry>> {
        let paths = find_latest_record(directory)?.into_iter().flat_map(|path| [manifest::signature_of(&path), path]);
        let snapshot = Snapshot::take(paths.chain([directory.join(FOLDER)]));
        Ok(self.failures.check_once(directory, &snapshot, || read_latest_record(keys, directory)))
    }

    /// Our signature must not end up on anything that somebody else wrote, changed or deleted.
    fn verify_links(
        &mut self,
        keys: &Keys,
        directory: &Path,
        paths: &[PathBuf],
        record: &Expiry,
    ) -> Vec<(Signed, Snapshot)> {
        let verify_link = |path: &PathBuf| {
            let (manifest, link) = Manifest::read(path).ok()?;
            if record.deleted.get(&link.name) == Some(&link.sha256) {
                return None;
            }
            let file_paths = manifest.list_all_names().map(|name| directory.join(name));
            let snapshot = Snapshot::take(file_paths.chain([path.clone(), manifest::signature_of(path)]));
            let signed = self.failures.check_once(path, &snapshot, || {
                let signed = keys.open_in(directory, path)?;
                signed
                    .manifest
                    .file_names()
                    .try_for_each(|(name, sha256)| check_hash(&directory.join(name), sha256))?;
                Ok(signed)
            })?;
            Some((signed, snapshot))
        };
        paths.iter().filter_map(verify_link).collect()
    }

    /// Deletes the files that `expiry` lists and that still exist, unless they have changed or are held.
    /// Returns the files that remain, which the next record must list again, and the bytes freed.
    fn delete_leftovers(&mut self, directory: &Path, expiry: &Expiry, holds: &HostHolds) -> (FileHashes, u64) {
        let mut leftovers = expiry.deleted.clone();
        leftovers.retain(|name, _| directory.join(name).exists());
        let held = list_held_leftovers(directory, &leftovers, expiry, holds);
        let mut freed_bytes = 0;
        leftovers.retain(|name, sha256| {
            let path = directory.join(name);
            let delete = || check_hash(&path, sha256).and_then(|()| delete_file(&path));
            let snapshot = Snapshot::take([path.clone()]);
            held.contains(name)
                || self.failures.check_once(&path, &snapshot, delete).inspect(|bytes| freed_bytes += bytes).is_none()
        });
        (leftovers, freed_bytes)
    }
}

/// Returns the bytes freed.
fn delete_file(path: &Path) -> Result<u64> {
    let bytes = path.symlink_metadata().map_or(0, |file| inventory::disk_bytes(&file));
    disk::if_present(fs::remove_file(path)).context("it cannot be deleted")?;
    // Fails unless the directory is empty.
    let _ = fs::remove_dir(path.parent().unwrap_or(path));
    Ok(bytes)
}
