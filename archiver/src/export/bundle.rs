//! A folder with all that a third party needs to check an export, and holds on the files that it came from.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use ssh_key::PublicKey;

use super::source::Used;
use crate::{
    contents::seals::Seals,
    disk,
    retention::hold,
    seal::{keys, manifest},
    times::{Period, utc},
};

pub const EXTENSION: &str = "bundle";

/// Returns their ids.
pub fn place_holds(root: &Path, sources: &[Used], reason: &str) -> Result<Vec<String>> {
    let mut times = BTreeMap::new();
    for Used { host, times_ns: [first, last], .. } in sources {
        let span = times.entry(host).or_insert([*first, *last]);
        *span = [span[0].min(*first), span[1].max(*last)];
    }
    let place = |(host, [first, last]): (&String, [u64; 2])| {
        let period = Period { from: Some(utc(first)), to: Some(utc(last)) };
        Ok(hold::place(root, &host.parse()?, period, reason.to_owned())?.id)
    };
    let ids =
        times.into_iter().map(place).collect::<Result<_>>().context("cannot place the hold that --bundle needs")?;
    for path in sources.iter().map(|source| root.join(&source.host).join(&source.file)) {
        ensure!(disk::unfinished(&path).exists() || path.exists(), "{path:?} expired before it was held: repeat this");
    }
    Ok(ids)
}

fn signers<'a>(name: &str, keys: impl IntoIterator<Item = &'a PublicKey>) -> Result<String> {
    keys.into_iter().map(|key| Ok(format!("{name} {}", keys::public_text(key)?))).collect()
}

/// `files` are the export, its receipt and its signature. The path is absolute.
pub fn write(
    path: &Path,
    files: &[PathBuf],
    (root, seals): (&Path, &Seals),
    operator: &PublicKey,
    sources: &[Used],
) -> Result<()> {
    let made = tempfile::tempdir_in(path.parent().unwrap_or(path))?;
    for file in files {
        let copy = made.path().join(file.file_name().unwrap_or_default());
        fs::hard_link(file, &copy).or_else(|_| fs::copy(file, &copy).map(drop))?;
    }
    fs::write(made.path().join("README.md"), include_str!("bundle.md"))?;
    fs::write(made.path().join("operator.signers"), signers("operator", [operator])?)?;
    fs::write(made.path().join("archive.signers"), signers("archive", &seals.keys.0)?)?;
    fs::create_dir(made.path().join("manifests"))?;
    for name in sources.iter().filter_map(|source| Some(Path::new(&source.host).join(&source.seal.as_ref()?.manifest)))
    {
        let copy = made.path().join("manifests").join(&name);
        fs::create_dir_all(copy.parent().unwrap_or(&copy))?;
        fs::copy(root.join(&name), &copy)?;
        fs::copy(manifest::signature_of(&root.join(&name)), manifest::signature_of(&copy))?;
    }
    Ok(fs::rename(made.keep(), path)?)
}
