//! Expires evidence by age and by disk use, oldest first. Age is by the archiver's clock, never a host's.

mod expire;
pub mod hold;
mod integrity;
mod inventory;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use bytesize::ByteSize;
use jiff::{SignedDuration, Timestamp};
use pidcap_kafka::say;
use pidcap_schemas::HostName;

use crate::{
    disk, index,
    seal::{
        chain::Chains,
        manifest::{self, Manifest},
    },
};
use expire::Expirer;
pub use expire::read_latest_record;
use hold::{HoldFiles, HoldSigner, HostHolds};
use inventory::Inventory;

/// In each host's folder, for its records of expiry.
pub const FOLDER: &str = "_expired";
/// Given up when the disk is full, since expiry must write its record before it deletes.
pub const RESERVE: &str = "_reserve";
const RESERVE_BYTES: usize = 4 << 20;
/// Bounds the size of a record, and the memory that a round takes.
const ROUND_LINKS_MAX: usize = 2000;

#[derive(Clone, Copy)]
pub enum Size {
    Bytes(u64),
    PercentOfDisk(u64),
}

fn size(text: &str) -> Result<Size, String> {
    let size = match text.trim().strip_suffix('%') {
        Some(percent) => {
            percent.trim().parse().ok().filter(|percent| (1..100).contains(percent)).map(Size::PercentOfDisk)
        }
        // A bare number may be meant as gigabytes, and to read it as bytes would delete everything.
        None if text.trim().ends_with(char::is_alphabetic) => {
            text.trim().parse::<ByteSize>().ok().map(|size| Size::Bytes(size.0))
        }
        None => None,
    };
    size.ok_or_else(|| "give a size with its unit, such as 500GB, or a share of the disk, such as 80%".to_owned())
}

#[derive(Clone, Copy, Default, clap::Args)]
#[command(next_help_heading = "Retention")]
pub struct Policy {
    /// Expire what was sealed longer ago than this, such as 30d
    #[arg(long, value_name = "AGE", value_parser = crate::times::age)]
    pub max_age: Option<SignedDuration>,
    /// Expire the oldest when the archive is larger than this, such as 500GB or 80% of its disk
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub max_size: Option<Size>,
}

impl Policy {
    pub fn is_set(&self) -> bool {
        self.max_age.is_some() || self.max_size.is_some()
    }
}

/// What may be next to go: a manifest with the bytes of its files, or a folder that has yet to be read.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Candidate {
    Folder(PathBuf),
    Link(PathBuf, u64, HostName),
}

pub struct Retention<'a> {
    chains: &'a Chains,
    policy: Policy,
    inventory: Inventory,
    expirer: Expirer<'a>,
    hold_signer: HoldSigner<'a>,
    is_blocked: bool,
}

impl<'a> Retention<'a> {
    pub fn new(chains: &'a Chains, policy: Policy) -> Result<Self> {
        let mut expirer = Expirer::new(chains);
        for host in disk::hosts(&chains.root)? {
            if let Err(error) = expirer.resume_deletion(&host) {
                say!("pidcap: cannot complete the last expiry of {host}: {error:#}");
            }
        }
        Ok(Self {
            chains,
            policy,
            inventory: Inventory::default(),
            expirer,
            hold_signer: HoldSigner::new(chains),
            is_blocked: false,
        })
    }

    /// Returns how many manifests went, with their files. `lazily` lets a little more than the policy allows
    /// gather first, so that a service does not add a record to every chain each minute.
    pub fn enforce(&mut self, now: Timestamp, lazily: bool) -> Result<usize> {
        self.hold_signer.sign_new_holds();
        let reserve = self.chains.root.join(RESERVE).join("space");
        let outcome = self.expire_all(now, lazily).or_else(|error| {
            if disk::is_full(&error) && fs::remove_file(&reserve).is_ok() {
                self.expire_all(now, lazily)
            } else {
                Err(error)
            }
        });
        // Best effort: the next round tries again.
        if restore_reserve(&reserve).is_err() {
            let _ = fs::remove_file(disk::unfinished(&reserve));
        }
        outcome
    }

    fn bytes_max(&self) -> Result<u64> {
        Ok(match self.policy.max_size {
            None => u64::MAX,
            Some(Size::Bytes(bytes)) => bytes,
            Some(Size::PercentOfDisk(percent)) => {
                let disk = rustix::fs::statvfs(&self.chains.root)?;
                disk.f_blocks * disk.f_frsize / 100 * percent
            }
        })
    }

    fn expire_all(&mut self, now: Timestamp, lazily: bool) -> Result<usize> {
        let (root, bytes_max) = (&self.chains.root, self.bytes_max()?);
        let before = |age: SignedDuration| now.checked_sub(age).unwrap_or(Timestamp::MIN);
        let cutoff = self.policy.max_age.map_or(Timestamp::MIN, before);
        let slack = |age: SignedDuration| (age / 10).min(SignedDuration::from_hours(1)) * i32::from(lazily);
        let overdue = self.policy.max_age.map_or(Timestamp::MIN, |age| before(age + slack(age)));
        let policy = [
            self.policy.max_age.map(|age| format!("max-age {age:#}")),
            self.policy.max_size.map(|_| format!("max-size {bytes_max}")),
        ];
        let policy = policy.into_iter().flatten().collect::<Vec<_>>().join(", ");

        let folders = self.inventory.refresh(root)?;
        let mut bytes = folders.values().map(|folder| folder.bytes).sum::<u64>() + index::database::bytes(root);
        let bytes_goal = if bytes > bytes_max { bytes_max - bytes_max / 50 * u64::from(lazily) } else { u64::MAX };
        let queued =
            folders.iter().filter_map(|(path, folder)| Some((folder.oldest?, 0, Candidate::Folder(path.clone()))));
        let mut queue: BinaryHeap<_> = queued.map(Reverse).collect();
        let hold_files = HoldFiles::read(root, &*self.chains.get_endorsed_keys()?)?;
        let (mut due, mut expired) = (BTreeMap::<HostName, Vec<_>>::new(), 0);
        let mut has_begun = false;
        // A pass selects what would reach `bytes_goal`. The next makes up for what was not deleted after all.
        loop {
            let mut projected_bytes = bytes;
            let mut selected_hosts = BTreeSet::new();
            let mut expire = |host: &HostName, paths: &mut Vec<PathBuf>| {
                let outcome = self.expirer.expire(host, &std::mem::take(paths), &policy)?;
                bytes = bytes.saturating_sub(outcome.freed_bytes);
                expired += outcome.manifest_count;
                paths.extend(outcome.deferred_paths.into_iter().take(ROUND_LINKS_MAX / 2));
                anyhow::Ok(())
            };
            while let Some(Reverse((time, ..))) = queue.peek()
                && (projected_bytes > bytes_goal || *time < if has_begun { cutoff } else { overdue })
                && let Some(Reverse((_, _, candidate))) = queue.pop()
            {
                match candidate {
                    Candidate::Folder(folder) => {
                        queue.extend(list_candidates(self.chains, &folder, &hold_files)?.into_iter().map(Reverse))
                    }
                    Candidate::Link(path, link_bytes, host) => {
                        has_begun = true;
                        projected_bytes = projected_bytes.saturating_sub(link_bytes);
                        let paths = due.entry(host.clone()).or_default();
                        paths.push(path);
                        if paths.len() == ROUND_LINKS_MAX {
                            expire(&host, paths)?;
                        }
                        selected_hosts.insert(host);
                    }
                }
            }
            if selected_hosts.is_empty() {
                break;
            }
            for (host, paths) in due.iter_mut().filter(|(host, _)| selected_hosts.contains(*host)) {
                expire(host, paths)?;
            }
        }
        if !std::mem::replace(&mut self.is_blocked, bytes > bytes_max) && self.is_blocked {
            say!(
                "pidcap: the archive stays at {}, above --max-size: the rest is held, unsealed, damaged or cannot be deleted",
                ByteSize(bytes)
            );
        }
        Ok(expired)
    }
}

fn restore_reserve(path: &Path) -> std::io::Result<()> {
    if path.is_dir() {
        disk::quarantine_file(path)?;
    } else if path.metadata().is_ok_and(|file| file.len() >= RESERVE_BYTES as u64) {
        return Ok(());
    }
    disk::repair_directory(path.parent().unwrap_or(path))?;
    disk::write_durably(path, &vec![1; RESERVE_BYTES])
}

/// The manifests in `directory` that no hold protects, each with the time at which it was sealed and its link.
fn list_candidates(
    chains: &Chains,
    directory: &Path,
    hold_files: &HoldFiles,
) -> Result<Vec<(Timestamp, u64, Candidate)>> {
    let host_directory = directory.parent().unwrap_or(directory);
    let host: HostName = host_directory.file_name().unwrap_or_default().to_string_lossy().parse()?;
    // Without the host's lock: `Expirer::expire` checks the holds again under it.
    let holds = HostHolds::read(&chains.root, &*chains.get_endorsed_keys()?, &host, hold_files)?;
    let read_candidate = |path: PathBuf| {
        let (manifest, _) = Manifest::read(&path).ok().filter(|(manifest, _)| !holds.protects(manifest))?;
        let bytes = inventory::sum_disk_bytes(host_directory, manifest.list_all_names());
        Some((manifest.sealed, manifest.link, Candidate::Link(path, bytes, host.clone())))
    };
    Ok(disk::entries(directory)?
        .into_iter()
        .filter(|path| manifest::is_manifest(path))
        .filter_map(read_candidate)
        .collect())
}

#[cfg(test)]
pub mod tests;
