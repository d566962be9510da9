//! Reads where a host's chain ends. The head file and the journal are caches of what signed manifests say: they are
//! checked against those, and replaced by a scan of the manifests if they are missing or damaged.

use std::{
    cmp::Reverse,
    io,
    path::{Path, PathBuf},
};

use anyhow::Result;
use pidcap_schemas::HostName;
use rayon::prelude::*;

use super::{
    chain::{self, Journal},
    keys::{Keys, Signed},
    manifest::{self, Content, HOLDS_DIRECTORY, Link, Manifest},
};
use crate::{archive::cursor, disk};

#[derive(Default)]
pub struct ChainState {
    pub head: Option<Link>,
    /// The latest hold record, whether or not its file is intact.
    pub hold_record: Option<Link>,
}

/// As of `manifest`, whose link is `link`.
pub fn get_latest_hold_record(manifest: &Manifest, link: &Link) -> Option<Link> {
    if matches!(manifest.content, Content::Holds(_)) { Some(link.clone()) } else { manifest.hold_record.clone() }
}

/// None if the file is missing or does not parse.
pub fn read_journal(path: &Path) -> Option<Journal> {
    let journal: Journal = serde_json::from_slice(&manifest::read_bounded(path).ok()?).ok()?;
    manifest::stays_inside(&journal.head.name).then_some(journal)
}

fn open_head(host_directory: &Path, keys: &Keys, journal: &Journal) -> Option<Signed> {
    keys.open_in(host_directory, &host_directory.join(&journal.head.name)).ok()
}

pub fn is_head_file_valid(root: &Path, keys: &Keys, host: &HostName) -> bool {
    read_journal(&chain::head_path(root, host)).is_some_and(|journal| {
        open_head(&root.join(host.as_str()), keys, &journal).is_some_and(|signed| signed.link == journal.head)
    })
}

impl ChainState {
    pub fn read(root: &Path, keys: &Keys, host: &HostName) -> io::Result<Self> {
        let directory = root.join(host.as_str());
        let journal = read_journal(&chain::head_path(root, host));
        let signed_head = journal.as_ref().and_then(|journal| open_head(&directory, keys, journal));
        let mut state = match (journal, signed_head) {
            (Some(journal), Some(Signed { manifest, link, .. })) if link == journal.head => {
                Self { hold_record: get_latest_hold_record(&manifest, &link), head: Some(link) }
            }
            // The manifest is intact, so the head file is not.
            (_, Some(_)) => Self::scan_manifests(&directory, keys, None)?,
            (journal, None) => Self::scan_manifests(&directory, keys, journal)?,
        };
        state.include_newest_hold_record(&directory, keys)?;
        Ok(state)
    }

    pub fn get_next_link(&self) -> u64 {
        self.head.as_ref().map_or(1, |head| head.link.saturating_add(1))
    }

    /// `journal` names a manifest that is missing or damaged. If that was the newest, the chain continues after it.
    fn scan_manifests(directory: &Path, keys: &Keys, journal: Option<Journal>) -> io::Result<Self> {
        let paths = manifest::paths(directory)?;
        let mut links: Vec<_> =
            paths.par_iter().filter_map(|path| Some((Manifest::read(path).ok()?.1, path))).collect();
        links.sort_by_key(|(link, _)| Reverse(link.link));
        let newest_signed = links.iter().find_map(|(_, path)| keys.open_in(directory, path).ok());
        let signed_link = newest_signed.as_ref().map_or(0, |signed| signed.link.link);
        let hold_record = newest_signed.and_then(|signed| get_latest_hold_record(&signed.manifest, &signed.link));
        Ok(match journal.filter(|journal| journal.head.link > signed_link) {
            Some(journal) => Self {
                head: Some(journal.head),
                hold_record: hold_record.into_iter().chain(journal.hold_record).max_by_key(|record| record.link),
            },
            None => Self { head: links.into_iter().next().map(|(link, _)| link), hold_record },
        })
    }

    /// A hold record also counts if the head file was reverted to an earlier link.
    fn include_newest_hold_record(&mut self, directory: &Path, keys: &Keys) -> io::Result<()> {
        let known_link = self.hold_record.as_ref().map_or(0, |record| record.link);
        for path in disk::entries(&directory.join(HOLDS_DIRECTORY))?.into_iter().rev() {
            let Some(link) = manifest::parse_record_link(&path).filter(|link| *link > known_link) else { continue };
            let record = match keys.open_in(directory, &path) {
                Ok(signed) => signed.link,
                Err(_) if link <= self.get_next_link() => Link {
                    link,
                    name: Path::new(HOLDS_DIRECTORY).join(path.file_name().unwrap_or_default()),
                    sha256: disk::sha256(&manifest::read_bounded(&path).unwrap_or_default()),
                },
                Err(_) => continue,
            };
            if record.link >= self.get_next_link() {
                self.head = Some(record.clone());
            }
            self.hold_record = Some(record);
            break;
        }
        Ok(())
    }
}

/// The current path of a file of an interrupted append, which may or may not have been renamed to `path`.
fn locate_file(path: &Path) -> PathBuf {
    Some(disk::unfinished(path)).filter(|unfinished| unfinished.exists()).unwrap_or_else(|| path.to_owned())
}

fn open_interrupted(keys: &Keys, path: &Path) -> Option<Signed> {
    keys.open(&locate_file(path), &locate_file(&manifest::signature_of(path))).ok()
}

/// Whether the pending `journal` names a signed manifest, and all of that manifest's files that are not yet renamed.
pub fn is_journal_valid(host_directory: &Path, keys: &Keys, journal: &Journal) -> bool {
    let Some(signed) = open_interrupted(keys, &host_directory.join(&journal.head.name)) else { return false };
    let is_listed = |name: &Path| journal.files.contains(&Path::new(&signed.manifest.host).join(name));
    signed.link == journal.head
        && signed.manifest.list_all_names().all(|name| host_directory.join(&name).exists() || is_listed(&name))
}

/// The journal for the newest signed manifest after the head file's link, if one exists and its files are complete.
pub fn reconstruct_journal(root: &Path, keys: &Keys, host: &HostName) -> Result<Option<Journal>> {
    let directory = root.join(host.as_str());
    let head = match read_journal(&chain::head_path(root, host)) {
        Some(journal) => Some(journal.head),
        None => ChainState::read(root, keys, host)?.head,
    };
    let mut paths = Vec::new();
    for subdirectory in disk::entries(&directory)?.iter().filter(|path| path.is_dir()) {
        for path in disk::entries(subdirectory)? {
            let is_unfinished = path.extension() == Some(disk::UNFINISHED.as_ref());
            paths.extend(
                Some(if is_unfinished { path.with_extension("") } else { path })
                    .filter(|path| manifest::is_manifest(path)),
            );
        }
    }
    let is_complete = |manifest: &Manifest| {
        manifest.file_names().all(|(name, expected)| {
            disk::sha256_of_file(&locate_file(&directory.join(name))).is_ok_and(|sha256| sha256 == *expected)
        })
    };
    let head_link = head.as_ref().map_or(0, |head| head.link);
    let successors = paths
        .par_iter()
        .filter(|path| Manifest::read(&locate_file(path)).is_ok_and(|(manifest, _)| manifest.link > head_link))
        .filter_map(|path| {
            // A manifest is renamed after its files. One that is not renamed yet may be from an abandoned append.
            open_interrupted(keys, path).filter(|Signed { manifest, .. }| {
                manifest.host == host.as_str()
                    && directory.join(&manifest.name) == *path
                    && (path.exists() || (manifest.previous == head && is_complete(manifest)))
            })
        });
    let Some(Signed { manifest, link, .. }) =
        successors.max_by_key(|signed| (signed.link.link, signed.manifest.sealed))
    else {
        return Ok(None);
    };
    let names = manifest.list_all_names().filter(|name| !directory.join(name).exists());
    let mut files: Vec<_> = names.map(|name| Path::new(host.as_str()).join(name)).collect();
    if let Some(run) = manifest.capture().and_then(manifest::Capture::parse_run) {
        let cursor_name = cursor::format_name(host, run);
        if let Some(cursor) = &manifest.cursor {
            disk::write_unfinished(&root.join(&cursor_name), &disk::json(cursor))?;
        }
        files.push(cursor_name);
    }
    Ok(Some(Journal::new(&manifest, link, files)))
}
