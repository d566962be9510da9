//! The manifests that a host's chain has gained since a given link, and what they tell of their time.
//! Each is checked against its signature and against the hash that the next link has of it.

use std::{collections::BTreeMap, io, path::Path};

use anyhow::{Context, Result};
use pidcap_schemas::HostName;
use rayon::prelude::*;

use super::skipped::SkippedLinks;
use crate::{
    contents::{
        self, PACKETS, PROCESSES,
        facts::{self, Event, Fact},
        scanner::Scanner,
        seals::{Seals, describe_unusable},
    },
    coverage::Stretch,
    disk,
    seal::{
        chain::{self, Journal},
        keys::Signed,
        manifest::{self, Link, Manifest},
    },
    search::deadline::Deadline,
    times::minute_of,
};

const HEADER_BYTES: usize = 4096;
/// More links than this are read in parallel, from a listing of the host's directory.
const WALK_LINKS_MAX: usize = 2048;
/// A listing that races with an archiver may lack a link, and is repeated.
const LISTING_ATTEMPTS_MAX: usize = 4;

#[derive(Default)]
pub struct Backlog {
    /// In order.
    pub links: Vec<(Manifest, Link)>,
    /// Links that have not expired, and whose manifests are missing or fail their check. In order.
    pub skipped: Vec<SkippedLinks>,
    /// Without the record of the chain's head, missing links at its end cannot be detected.
    pub lacks_head: bool,
    /// False if the given link is not of this chain, as after a restore. The links are then all that it has.
    pub continues: bool,
}

pub fn head(root: &Path, host: &HostName) -> Option<Link> {
    disk::read_json(&chain::head_path(root, host)).ok().flatten().map(|Journal { head, .. }| head)
}

/// The hosts that have a directory or a chain, in order.
pub fn list_hosts(root: &Path) -> io::Result<Vec<HostName>> {
    let mut hosts = [disk::hosts(root)?, chain::hosts(root)?].concat();
    hosts.sort();
    hosts.dedup();
    Ok(hosts)
}

/// Follows the chain back from its head. None if there are more than `links_max`, or one fails its check.
pub fn walk(seals: &Seals, host: &HostName, known: Option<&Link>, links_max: usize) -> Option<Vec<(Manifest, Link)>> {
    let known_link = known.map_or(0, |known| known.link);
    let head = head(&seals.root, host).filter(|head| head.link.saturating_sub(known_link) <= links_max as u64)?;
    let (mut links, mut next, mut later_key) = (Vec::new(), Some(head), usize::MAX);
    while let Some(link) = next.as_ref().filter(|link| link.link > known_link) {
        let Signed { manifest, link, key } = seals.open_link(host, link).ok().filter(|it| it.key <= later_key)?;
        (next, later_key) = (manifest.previous.clone(), key);
        links.push((manifest, link));
    }
    links.reverse();
    (next.as_ref() == known).then_some(links)
}

/// Without `known` it always lists the directory, so that an outdated record of the head hides nothing.
pub fn after(seals: &Seals, host: &HostName, known: Option<&Link>, deadline: Deadline) -> Result<Backlog> {
    deadline.check()?;
    if let Some(links) = known.and_then(|known| walk(seals, host, Some(known), WALK_LINKS_MAX)) {
        return Ok(Backlog { links, continues: true, ..Backlog::default() });
    }
    let mut attempt_count = 0;
    loop {
        let recorded_head = head(&seals.root, host);
        let paths = manifest::paths(&seals.root.join(host.as_str()))?;
        let mut backlog = link_manifests(open_manifests(seals, host, &paths, deadline)?, recorded_head.as_ref(), known);
        // A chain's first link has only its journal for a moment.
        let is_appending = chain::pending_path(&seals.root, host).exists();
        let current_head = head(&seals.root, host);
        backlog.lacks_head = !paths.is_empty() && !is_appending && current_head.is_none();
        attempt_count += 1;
        if backlog.skipped.is_empty() || current_head == recorded_head || attempt_count == LISTING_ATTEMPTS_MAX {
            return Ok(backlog);
        }
    }
}

/// Returns those that pass their check, in the order of their links.
fn open_manifests(
    seals: &Seals,
    host: &HostName,
    paths: &[std::path::PathBuf],
    deadline: Deadline,
) -> Result<Vec<Signed>> {
    let directory = seals.root.join(host.as_str());
    let open = |path: &std::path::PathBuf| {
        deadline.check()?;
        match seals.open_manifest(host, path.strip_prefix(&directory)?) {
            Err(error) if is_transient(&error) => Err(error.context(format!("cannot read {path:?}"))),
            outcome => Ok(outcome.ok()),
        }
    };
    let mut manifests: Vec<_> = paths.par_iter().map(open).filter_map(Result::transpose).collect::<Result<_>>()?;
    manifests.sort_by_key(|signed| signed.link.link);
    let mut newest_key = 0;
    manifests.retain(|signed| {
        newest_key = newest_key.max(signed.key);
        signed.key == newest_key
    });
    Ok(manifests)
}

/// Follows the chain back from its highest link through `manifests`, which are in order, and the expired spans.
fn link_manifests(mut manifests: Vec<Signed>, recorded_head: Option<&Link>, known: Option<&Link>) -> Backlog {
    let expiry = manifests.iter().rev().find_map(|signed| signed.manifest.expiry());
    let spans = expiry.map(|expiry| expiry.spans.clone()).unwrap_or_default();
    let covered = manifests.iter().map(|signed| (signed.link.link, signed.manifest.covered()));
    let covered = covered.chain(spans.iter().map(|span| (span.last.link, span.covered)));
    let covered: BTreeMap<_, _> = covered.filter_map(|(link, times)| Some((link, times?))).collect();

    let highest = manifests.last().map(|signed| &signed.link);
    let mut next = highest.into_iter().chain(recorded_head).max_by_key(|link| link.link).cloned();
    let continues = known.is_none_or(|known| next.as_ref().is_some_and(|head| head.link >= known.link));
    let mut backlog = Backlog { continues, ..Backlog::default() };
    while let Some(link) = next.take() {
        backlog.continues &= known.is_none_or(|known| known.link != link.link || *known == link);
        let candidates = manifests.split_off(manifests.partition_point(|signed| signed.link.link < link.link));
        if let Some(span) = spans.iter().find(|span| span.holds(link.link)) {
            next = span.previous.clone();
        } else if let Some(signed) = candidates.into_iter().find(|signed| signed.link == link) {
            next = signed.manifest.previous.clone();
            backlog.links.push((signed.manifest, signed.link));
        } else {
            let earlier = manifests.last().map(|signed| &signed.link).into_iter();
            let earlier = earlier.chain(spans.iter().map(|span| &span.last).filter(|last| last.link < link.link));
            next = earlier.max_by_key(|earlier| earlier.link).cloned();
            let first_link = next.as_ref().map_or(1, |earlier| earlier.link + 1);
            backlog.skipped.push(SkippedLinks::between(first_link, &link, &covered));
        }
        next.take_if(|earlier| earlier.link >= link.link);
    }
    let known_link = known.filter(|_| backlog.continues).map_or(0, |known| known.link);
    backlog.links.retain(|(_, link)| link.link > known_link);
    backlog.skipped.retain(|skipped| skipped.last_link > known_link);
    backlog.skipped.iter_mut().for_each(|skipped| skipped.first_link = skipped.first_link.max(known_link + 1));
    backlog.links.reverse();
    backlog.skipped.reverse();
    backlog
}

/// A manifest's files, as a search needs to know them.
#[derive(Clone)]
pub struct Files {
    /// Within the host's folder.
    pub stem: String,
    pub minute: u64,
    pub clock_offset_ns: i64,
    pub has_packets: bool,
    pub has_facts: bool,
    pub has_log: bool,
}

impl Files {
    pub fn of(manifest: &Manifest) -> Option<Self> {
        Some(Self {
            stem: manifest.name.with_extension("").to_str()?.to_owned(),
            minute: minute_of(manifest.covered()?[0]),
            clock_offset_ns: manifest.capture().map_or(0, |capture| capture.clock.offset_ns),
            has_packets: manifest.pcapng().is_some(),
            has_facts: manifest.capture().is_some(),
            has_log: manifest.files.keys().any(|name| name.ends_with(contents::CONNECTIONS)),
        })
    }

    /// Adds to the stretch what only the files tell, and hands over the process facts on the way. The policy comes from
    /// the packet file's header, so the caller must also check that file's hash.
    pub fn inspect(
        &self,
        seals: &Seals,
        host: &HostName,
        stretch: &mut Stretch,
        mut take: impl FnMut(Fact),
    ) -> Result<()> {
        if self.has_packets {
            let path = contents::path(&seals.root, host, &self.stem, PACKETS);
            stretch.policy = read_policy(&path).with_context(|| describe_unusable(&path))?;
        }
        if self.has_facts {
            seals.read_file(host, &self.stem, PROCESSES, |file| {
                facts::each_in_file(file, |fact| {
                    stretch.flaws.lacks_process_facts |= fact.event == Event::EventsLost;
                    take(fact);
                })
            })?;
        }
        Ok(())
    }
}

fn read_policy(path: &Path) -> Result<Vec<String>> {
    let (file, mut header) = (disk::open_plain(path)?, Scanner::default());
    while header.interfaces().is_empty() && !header.step(&file, (&mut Vec::new(), HEADER_BYTES), |_| ())?.is_empty() {}
    Ok(header.policy())
}

/// Whether the error says nothing about the file's contents, such as a lack of permission or an I/O error.
pub fn is_transient(error: &anyhow::Error) -> bool {
    let cause = error.downcast_ref::<io::Error>();
    cause.is_some_and(|cause| cause.raw_os_error().is_some() && cause.kind() != io::ErrorKind::NotFound)
}
