//! `pidcap adopt`: seals the files of an archive from before there were manifests.

use std::{collections::BTreeMap, path::Path};

use anyhow::Result;
use jiff::Timestamp;

use super::{
    chain::Chains,
    manifest::{self, Content},
};
use crate::disk;

/// That of `HOST_MINUTE_PART.pcapng`.
fn minute(file: &Path) -> Option<Timestamp> {
    file.file_name()?.to_str()?.rsplit('_').nth(1)?.parse().ok()
}

/// Returns how many files it sealed.
pub fn adopt(chains: &Chains) -> Result<usize> {
    let mut adopted = 0;
    for host in disk::hosts(&chains.root)? {
        let folder = chains.root.join(host.as_str());
        for day in disk::entries(&folder)?.iter().filter(|path| path.is_dir()) {
            for file in disk::entries(day)? {
                let is_finished = file.extension().is_some_and(|found| found == "pcapng" || found == "conflict");
                let (Some(minute), true) = (minute(&file), is_finished) else { continue };
                let name = file.file_name().unwrap_or_default().to_string_lossy().into_owned();
                let path = day.join(format!("{}.{}", name.trim_end_matches(".pcapng"), manifest::EXTENSION));
                if path.exists() {
                    continue;
                }
                let files = BTreeMap::from([(name, disk::sha256_of_file(&file)?)]);
                let chain = chains.lock(&host)?;
                // It may have been in the middle of being sealed.
                if !path.exists() {
                    chain.append(path.strip_prefix(&folder)?.to_owned(), Content::Adopted { minute }, files, None)?;
                    adopted += 1;
                }
            }
        }
    }
    Ok(adopted)
}
