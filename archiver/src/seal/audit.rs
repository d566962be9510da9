//! Holds one host's folder against its chain.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::Result;
use pidcap_schemas::HostName;
use rayon::prelude::*;

use super::{
    chain::{self, Journal},
    keys::{Keys, Signed},
    manifest::{self, ExpiredSpan, Expiry, Link},
};
use crate::disk;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Changed,
    Missing,
    Swapped,
    Added,
    Untrusted,
    Rewritten,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Problem {
    /// Within the archive.
    pub path: PathBuf,
    pub fault: Fault,
    pub detail: String,
}

/// What an archive is held against.
pub struct Standard<'a> {
    pub root: &'a Path,
    pub keys: &'a Keys,
    /// By number. None to take the archive's own word for its keys.
    pub trusted_keys: Option<&'a BTreeSet<usize>>,
}

#[derive(Default)]
pub struct Audit {
    host: PathBuf,
    /// Those that are signed and in their place, by link.
    pub manifests: BTreeMap<u64, Signed>,
    pub expired: Vec<ExpiredSpan>,
    pub unfinished: usize,
    pub problems: Vec<Problem>,
}

/// By name within the host's folder, where each file is: a crash may have left it under its unfinished name.
type Listing = BTreeMap<PathBuf, PathBuf>;

/// `heads` are links that the chain is known to have had. `is_wanted` picks the manifests whose files are hashed.
pub fn audit(
    standard: &Standard,
    host: &HostName,
    heads: &[(u64, String)],
    is_wanted: &(dyn Fn(&Signed) -> bool + Sync),
) -> Result<Audit> {
    let expiries = || disk::entries(&standard.root.join(host.as_str()).join(crate::retention::FOLDER));
    loop {
        let before = expiries()?;
        let mut audit = Audit { host: host.as_str().into(), ..Audit::default() };
        let (mut listing, head) = audit.list(standard.root, host)?;
        audit.read_manifests(standard, &mut listing);
        audit.check_files(&mut listing, is_wanted);
        let present = audit.present_links();
        audit.check_links(&present, head.as_ref());
        audit.check_heads(&present, head.as_ref(), heads);
        audit.check_order_of_keys();
        audit.check_strays(listing);
        // A running archiver may have expired files since they were listed.
        if audit.problems.is_empty() || expiries()? == before {
            audit.problems.sort();
            audit.problems.dedup_by(|later, first| later.path == first.path && later.path != audit.host);
            return Ok(audit);
        }
    }
}

fn hash(path: &Path) -> Result<String, String> {
    match path.symlink_metadata() {
        Ok(found) if !found.is_file() => Err("it is no plain file".to_owned()),
        _ => disk::sha256_of_file(path).map_err(|error| format!("it cannot be read: {error}")),
    }
}

impl Audit {
    fn report(&mut self, fault: Fault, name: &Path, detail: impl Into<String>) {
        self.problems.push(Problem { path: self.host.join(name).components().collect(), fault, detail: detail.into() });
    }

    fn list(&mut self, root: &Path, host: &HostName) -> Result<(Listing, Option<Link>)> {
        let (folder, mut listing) = (root.join(host.as_str()), Listing::new());
        let lock = disk::if_present(File::open(chain::lock_path(root, host)))?;
        lock.iter().try_for_each(File::lock_shared)?;
        for entry in walkdir::WalkDir::new(&folder) {
            match entry {
                Ok(entry) if entry.file_type().is_dir() => {}
                Ok(entry) => drop(listing.insert(entry.path().strip_prefix(&folder)?.to_owned(), entry.into_path())),
                Err(error) if error.io_error().is_some_and(|cause| cause.kind() == std::io::ErrorKind::NotFound) => {}
                Err(error) => return Err(error.into()),
            }
        }
        let pending: Option<Journal> = disk::read_json(&chain::pending_path(root, host)).unwrap_or_default();
        for name in
            pending.iter().flat_map(|journal| &journal.files).filter_map(|file| file.strip_prefix(&self.host).ok())
        {
            if !listing.contains_key(name) {
                listing.remove(&disk::unfinished(name)).map(|path| listing.insert(name.to_owned(), path));
            }
        }
        let record = chain::head_path(root, host);
        let (fault, detail) = match (pending, disk::read_json(&record)) {
            (Some(Journal { head, .. }), _) | (_, Ok(Some(Journal { head, .. }))) => return Ok((listing, Some(head))),
            (_, Ok(None)) if !listing.keys().any(|name| manifest::is_manifest(name)) => return Ok((listing, None)),
            (_, Ok(None)) => (Fault::Missing, "it records the chain's head"),
            (_, Err(_)) => (Fault::Changed, "it is no record of a chain's head"),
        };
        self.problems.push(Problem { path: record.strip_prefix(root)?.to_owned(), fault, detail: detail.to_owned() });
        Ok((listing, None))
    }

    fn read_manifests(&mut self, standard: &Standard, listing: &mut Listing) {
        let names: Vec<_> = listing.keys().filter(|name| manifest::is_manifest(name)).cloned().collect();
        let open = |name: &PathBuf| {
            let signature = listing.get(&manifest::signature_of(name))?;
            Some(standard.keys.open(&listing[name], signature))
        };
        let opened: Vec<_> = names.par_iter().map(open).collect();
        let is_trusted = |signed: &Signed| standard.trusted_keys.is_none_or(|trusted| trusted.contains(&signed.key));
        let sound = opened
            .iter()
            .flatten()
            .flatten()
            .filter(|signed| is_trusted(signed) && self.host == Path::new(&signed.manifest.host));
        let latest = sound.filter(|signed| signed.manifest.expiry().is_some()).max_by_key(|signed| signed.link.link);
        let Expiry { spans, deleted, .. } =
            latest.and_then(|signed| signed.manifest.expiry()).cloned().unwrap_or_default();
        self.expired = spans;
        // A crash may have interrupted their deletion.
        listing.retain(|name, path| {
            deleted.get(name).is_none_or(|sha256| path.exists() && hash(path).as_ref() != Ok(sha256))
        });

        for (name, opened) in names.iter().zip(opened) {
            if listing.remove(name).is_none() {
                continue;
            }
            listing.remove(&manifest::signature_of(name));
            match opened {
                None => self.report(Fault::Missing, &manifest::signature_of(name), "its manifest is unsigned"),
                Some(Err(error)) => self.report(Fault::Changed, name, format!("{error:#}")),
                Some(Ok(signed)) if signed.manifest.name != *name || self.host != Path::new(&signed.manifest.host) => {
                    let sealed_as = Path::new(&signed.manifest.host).join(&signed.manifest.name);
                    self.report(Fault::Swapped, name, format!("it was sealed as {}", sealed_as.display()));
                }
                Some(Ok(signed)) => {
                    if !is_trusted(&signed) {
                        self.report(
                            Fault::Untrusted,
                            name,
                            format!("it is signed by key {}, which you do not trust", signed.key),
                        );
                    }
                    if let Some(rival) = self.manifests.insert(signed.link.link, signed) {
                        self.report(
                            Fault::Rewritten,
                            name,
                            format!("{} is also link {}", rival.link.name.display(), rival.link.link),
                        );
                    }
                    continue;
                }
            }
            // Nothing vouches for its files now, but that is one problem.
            let stem = name.with_extension("").into_os_string().into_string().unwrap_or_default() + ".";
            listing.retain(|other, _| manifest::is_manifest(other) || !other.to_string_lossy().starts_with(&stem));
        }
    }

    fn check_files(&mut self, listing: &mut Listing, is_wanted: &(dyn Fn(&Signed) -> bool + Sync)) {
        let mut files = Vec::new();
        for signed in self.manifests.values() {
            for (name, sha256) in signed.manifest.file_names() {
                files.push((listing.remove(&name), name, sha256.clone(), is_wanted(signed)));
            }
        }
        let found: Vec<_> = (files.par_iter())
            .map(|(path, _, sha256, wanted)| {
                path.as_ref().map(|path| if *wanted { hash(path) } else { Ok(sha256.clone()) })
            })
            .collect();
        let by_hash: HashMap<_, _> = files.iter().map(|(_, name, sha256, _)| (sha256, name)).collect();
        for ((_, name, sha256, _), found) in files.iter().zip(found) {
            match found {
                None => self.report(Fault::Missing, name, "no signed record says that it expired"),
                Some(Err(cause)) => self.report(Fault::Changed, name, cause),
                Some(Ok(found)) if found == *sha256 => {}
                Some(Ok(found)) => match by_hash.get(&found) {
                    Some(other) => {
                        self.report(Fault::Swapped, name, format!("it holds what was sealed as {}", other.display()))
                    }
                    None => self.report(Fault::Changed, name, format!("its SHA-256 is {found}, not {sha256}")),
                },
            }
        }
    }

    fn present_links(&self) -> BTreeMap<u64, Link> {
        let links =
            self.manifests.values().map(|signed| &signed.link).chain(self.expired.iter().map(|span| &span.last));
        links.map(|link| (link.link, link.clone())).collect()
    }

    fn has_expired(&self, link: u64) -> bool {
        self.expired.iter().any(|span| span.holds(link))
    }

    /// Every manifest and span of expired ones names the link before it, and the head names the last.
    fn check_links(&mut self, present: &BTreeMap<u64, Link>, head: Option<&Link>) {
        let previous = self.manifests.values().map(|signed| &signed.manifest.previous);
        let named = previous.chain(self.expired.iter().map(|span| &span.previous)).flatten().chain(head);
        let named: Vec<Link> = named.cloned().collect();
        for link in &named {
            match present.get(&link.link) {
                Some(found) if found == link => {}
                Some(found) => {
                    self.report(Fault::Rewritten, &found.name, "the chain names another manifest in its place")
                }
                None if self.has_expired(link.link) => {}
                None => {
                    let first = present.range(..link.link).next_back().map_or(1, |(before, _)| before + 1);
                    let detail = match link.link.saturating_sub(first) {
                        0 => format!("link {first} is gone, with its files"),
                        _ => format!("links {first} to {} are gone, with their files", link.link),
                    };
                    // One that is there but unsound or unsigned has its own report.
                    let manifest = self.host.join(&link.name);
                    if self
                        .problems
                        .iter()
                        .all(|problem| !problem.path.to_string_lossy().starts_with(&*manifest.to_string_lossy()))
                    {
                        self.report(Fault::Missing, &link.name, detail);
                    }
                }
            }
        }
    }

    fn check_heads(&mut self, present: &BTreeMap<u64, Link>, head: Option<&Link>, known_heads: &[(u64, String)]) {
        let last = present.keys().max().copied().unwrap_or_default();
        if let Some(beyond) = present.get(&last).filter(|_| head.is_some_and(|head| head.link < last)) {
            self.report(Fault::Added, &beyond.name, "it lies beyond the chain's recorded head");
        }
        for (link, sha256) in known_heads {
            match present.get(link) {
                Some(found) if found.sha256 == *sha256 => {}
                Some(found) => {
                    self.report(Fault::Rewritten, &found.name, format!("link {link} is known to have had another hash"))
                }
                None if self.has_expired(*link) || *link < last => {}
                None => self.report(
                    Fault::Missing,
                    Path::new(""),
                    format!("the chain ends at link {last}, but is known to have reached {link}"),
                ),
            }
        }
    }

    fn check_order_of_keys(&mut self) {
        let mut newest_key = 0;
        let retired = self.manifests.values().filter(|signed| {
            newest_key = newest_key.max(signed.key);
            signed.key < newest_key
        });
        for name in retired.map(|signed| signed.link.name.clone()).collect::<Vec<_>>() {
            self.report(Fault::Untrusted, &name, "it is signed by a key that had been replaced");
        }
    }

    fn check_strays(&mut self, listing: Listing) {
        for name in listing.into_keys() {
            if name.extension().is_some_and(|extension| extension == disk::UNFINISHED) {
                self.unfinished += 1;
            } else {
                self.report(Fault::Added, &name, "no manifest lists it");
            }
        }
    }
}
