//! The index: one SQLite database of the archive's processes, flows and packet positions.
//! - It is derived from the files and is no evidence. It can be deleted and built again.
//! - It records the link up to which it has each host's chain. A reader scans what lies beyond, so an index that is
//!   behind makes answers slow, and not wrong.
//! - It takes in only files that match their seals. Links that do not are [skipped], and a reader scans those too.
//! - A file's pieces are listed under [words](terms) in a full-text index. Their ids begin with their minute.

pub mod backlog;
pub mod check;
pub mod database;
pub mod follower;
pub mod piece;
pub mod skipped;
mod tail;
pub mod terms;
mod update;

use std::{
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use anyhow::Result;
use rayon::prelude::*;

use crate::{contents::seals::Seals, search::deadline::Deadline};
use update::{PartialScan, Update};

pub const FOLDER: &str = "_index";
pub const DAMAGED: &str = "the index is damaged: run pidcap index --rebuild";

/// Each commit waits for the disk, and keeps readers out meanwhile.
const LINKS_IN_A_COMMIT: usize = 64;

/// Takes in all that is sealed and not yet indexed, and returns how many manifests that was.
pub fn update(root: &Path, stopping: &AtomicBool) -> Result<usize> {
    let (mut database, mut taken, mut updates) = (database::open_to_write(root)?, 0, Vec::new());
    let (hosts, indexed) = (backlog::list_hosts(root)?, database::heads(&database)?);
    let gone = indexed.keys().filter(|host| hosts.binary_search(host).is_err());
    gone.into_iter().try_for_each(|host| update::forget_host(&mut database, host))?;
    for host in &hosts {
        // The signing key may be rotated during a long rebuild.
        let seals = Seals::open(root, None)?;
        let mut backlog = backlog::after(&seals, host, indexed.get(host), Deadline::default())?;
        if !backlog.continues {
            update::forget_host(&mut database, host)?;
        }
        let mut after = indexed.get(host).filter(|_| backlog.continues).map_or(0, |head| head.link);
        for links in backlog.links.chunks(LINKS_IN_A_COMMIT).take_while(|_| !stopping.load(Relaxed)) {
            let prepare = |link| update::prepare(&seals, host, link, PartialScan::default());
            let mut entries: Vec<_> = links.par_iter().map(prepare).collect::<Result<_>>()?;
            // Unreadable links are stored in the transaction that moves the head past them.
            for (entry, (_, link)) in entries.iter_mut().zip(links) {
                entry.skipped.extend(backlog.skipped.extract_if(.., |skipped| skipped.last_link < link.link));
            }
            updates.push(Update { host: host.clone(), after, entries });
            (after, taken) = (links.last().map_or(after, |(_, link)| link.link), taken + links.len());
            if updates.iter().map(|update| update.entries.len()).sum::<usize>() >= LINKS_IN_A_COMMIT {
                update::commit(&seals, &mut database, std::mem::take(&mut updates), |_| Ok(()))?;
            }
        }
    }
    update::commit(&Seals::open(root, None)?, &mut database, updates, |_| Ok(()))?;
    Ok(taken)
}

/// After a change to the archive by a command.
pub fn update_if_present(root: &Path) -> Result<()> {
    database::path(root).exists().then(|| update(root, &AtomicBool::new(false))).transpose().map(drop)
}

/// `pidcap index`
pub fn run(root: &Path, rebuild: bool) -> Result<()> {
    let root = &std::path::absolute(root)?;
    if rebuild {
        database::empty(root)?;
    }
    let taken = update(root, &AtomicBool::new(false))?;
    let size = bytesize::ByteSize(database::bytes(root));
    crate::out(format_args!("indexed {taken} manifests; the index has {size}"))
}
