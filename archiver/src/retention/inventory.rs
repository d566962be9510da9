//! How large and how old each of the archive's folders is. Only those that have changed are read again.

use std::{
    collections::BTreeMap,
    fs::Metadata,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use jiff::Timestamp;

use crate::{disk, seal::manifest};

pub fn disk_bytes(file: &Metadata) -> u64 {
    file.blocks() * 512
}

/// The disk space of those `names` that exist in `directory`.
pub fn sum_disk_bytes(directory: &Path, names: impl Iterator<Item = PathBuf>) -> u64 {
    names.filter_map(|name| directory.join(name).symlink_metadata().ok()).map(|file| disk_bytes(&file)).sum()
}

pub struct Folder {
    pub bytes: u64,
    /// When its oldest manifest was written.
    pub oldest: Option<Timestamp>,
    /// None while it holds a file that grows, which does not show in the folder's time.
    changed: Option<SystemTime>,
}

fn survey(path: &Path, changed: SystemTime) -> io::Result<Folder> {
    let mut folder = Folder { bytes: 0, oldest: None, changed: Some(changed) };
    let mut oldest: Option<(SystemTime, PathBuf)> = None;
    for file in disk::entries(path)? {
        let Some(found) = disk::if_present(file.symlink_metadata())? else { continue };
        folder.bytes += disk_bytes(&found);
        if file.extension().is_some_and(|extension| extension == disk::UNFINISHED) {
            folder.changed = None;
        } else if manifest::is_manifest(&file) {
            oldest = oldest.into_iter().chain([(found.modified()?, file)]).min();
        }
    }
    // A copy of an archive may have lost its files' times.
    folder.oldest =
        oldest.map(|(_, file)| manifest::Manifest::read(&file).map_or(Timestamp::MIN, |(read, _)| read.sealed));
    Ok(folder)
}

#[derive(Default)]
pub struct Inventory(BTreeMap<PathBuf, Folder>);

impl Inventory {
    pub fn refresh(&mut self, root: &Path) -> io::Result<&BTreeMap<PathBuf, Folder>> {
        let mut known = std::mem::take(&mut self.0);
        for host in disk::hosts(root)? {
            for path in disk::entries(&root.join(host.as_str()))? {
                let Some(found) = disk::if_present(path.symlink_metadata())?.filter(Metadata::is_dir) else { continue };
                let changed = found.modified()?;
                let folder = match known.remove(&path) {
                    Some(folder) if folder.changed == Some(changed) => folder,
                    _ => survey(&path, changed)?,
                };
                self.0.insert(path, folder);
            }
        }
        Ok(&self.0)
    }
}
