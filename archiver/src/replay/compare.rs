//! `--compare`: holds an archive's packet files against those that a replay has written.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::{BufReader, Write},
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::Result;
use pcap_file::pcapng::{Block, PcapNgReader};
use pidcap_schemas::HostName;
use ssh_key::PublicKey;

use super::extent::Extents;
use crate::{
    disk::{self, Hashed},
    index::skipped::parse_minute,
    seal::{
        audit::{Audit, Fault, Problem, Standard, audit},
        keys::{Keys, Signed},
        manifest::{Manifest, Rules, is_manifest},
        verify::{Report, describe},
    },
    text::escape,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Match,
    /// The same packets, sealed intact under other rules.
    Rules,
    /// The archive has a signed record of its expiry.
    Expired,
    /// Kafka no longer holds all that it takes, or not yet.
    Unchecked,
    /// The archive lacks it, and its chain is sound.
    Absent,
    Differs,
    Tampered,
}

impl Verdict {
    pub fn is_fault(self) -> bool {
        self >= Self::Absent
    }
}

pub struct Finding {
    pub verdict: Verdict,
    path: PathBuf,
    detail: String,
}

impl std::fmt::Display for Finding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (verdict, path) =
            (format!("{:?}", self.verdict).to_uppercase(), escape(self.path.as_os_str().as_encoded_bytes()));
        write!(f, "{verdict} {path}{}{}", if self.detail.is_empty() { "" } else { ": " }, self.detail)
    }
}

/// Rules may divide a minute differently, so files are held against each other by run and minute.
type Group = (u64, u64);

/// That of `HOST_MINUTE_PART-RUN.pcapng`.
fn group(name: &Path) -> Option<Group> {
    let part = name.file_name()?.to_str()?.strip_suffix(".pcapng")?.rsplit('_').next()?;
    Some((u64::from_str_radix(part.split('-').nth(1)?.get(..16)?, 16).ok()?, parse_minute(name)?))
}

/// Whether the problem is with `packet_file`, its manifest, its signature, or another file of that manifest.
fn concerns_file(problem: &Problem, packet_file: &Path) -> bool {
    let prefix = format!("{}.", packet_file.with_extension("").display());
    problem.path == packet_file
        || (problem.fault != Fault::Added && problem.path.to_string_lossy().starts_with(&prefix))
}

/// The packet files in a host's folder, sealed or not, by their names there.
fn packet_files(folder: &Path, minutes: &Range<u64>) -> Result<BTreeMap<Group, BTreeSet<PathBuf>>> {
    let mut groups = BTreeMap::<_, BTreeSet<_>>::new();
    for day in disk::entries(folder)?.iter().filter(|path| path.is_dir()) {
        for file in disk::entries(day)? {
            if let Some(group) = group(&file).filter(|(_, minute)| minutes.contains(minute)) {
                groups.entry(group).or_default().insert(file.strip_prefix(folder)?.to_owned());
            }
        }
    }
    Ok(groups)
}

/// A hash of their times and frames, without what rules add.
fn packets_alone(folder: &Path, names: &BTreeSet<PathBuf>) -> Result<String> {
    let mut hashed = Hashed::new(std::io::sink());
    for name in names {
        let mut reader = PcapNgReader::new(BufReader::new(File::open(folder.join(name))?))?;
        while let Some(block) = reader.next_block() {
            if let Block::EnhancedPacket(packet) = block?.0 {
                hashed.write_all(&packet.timestamp.as_nanos().to_le_bytes())?;
                hashed.write_all(&packet.original_len.to_le_bytes())?;
                hashed.write_all(&packet.data)?;
            }
        }
    }
    Ok(hashed.finish().1)
}

/// One host's files on one side.
struct Side {
    folder: PathBuf,
    audit: Audit,
    files: BTreeMap<Group, BTreeSet<PathBuf>>,
    links: BTreeMap<PathBuf, u64>,
}

impl Side {
    fn read(
        root: &Path,
        host: &HostName,
        minutes: &Range<u64>,
        trusted: Option<&[PublicKey]>,
        hash: bool,
    ) -> Result<Self> {
        let (folder, keys) = (root.join(host.as_str()), Keys::read(root)?);
        let files = packet_files(&folder, minutes)?;
        let trusted_keys = Report::default().trusted_keys(root, &keys, trusted);
        let is_wanted = |signed: &Signed| {
            hash && parse_minute(&signed.manifest.name).is_some_and(|minute| minutes.contains(&minute))
        };
        let audit = audit(&Standard { root, keys: &keys, trusted_keys: trusted_keys.as_ref() }, host, &[], &is_wanted)?;
        let links =
            audit.manifests.iter().filter_map(|(link, signed)| Some((signed.manifest.pcapng()?.0, *link))).collect();
        Ok(Self { folder, audit, files, links })
    }

    fn manifest(&self, name: &Path) -> Option<&Manifest> {
        Some(&self.audit.manifests[self.links.get(name)?].manifest)
    }

    /// Adopted files are from the first release.
    fn rules(&self, name: &Path) -> Option<Rules> {
        self.manifest(name)
            .map(|manifest| manifest.capture().map_or(Rules { attribution: 1, file: 1 }, |capture| capture.rules))
    }

    /// Of consecutive missing links the audit names only the last, so this finds the range that `minute` lies in.
    fn find_missing_links(&self, minute: u64) -> Option<&Problem> {
        let missing = self.audit.problems.iter().filter(|it| it.fault == Fault::Missing && is_manifest(&it.path));
        let missing = missing.filter_map(|problem| Some((parse_minute(&problem.path)?, problem)));
        let (last_minute, problem) = missing.filter(|(last, _)| *last >= minute).min_by_key(|(last, _)| *last)?;
        let mut present = self.audit.manifests.values().filter_map(|signed| parse_minute(&signed.manifest.name));
        (!present.any(|other| minute < other && other < last_minute)).then_some(problem)
    }

    fn has_expired(&self, minute: u64) -> bool {
        let mut covered = self.audit.expired.iter().filter_map(|span| span.covered);
        covered.any(|[from, to]| (crate::times::minute_of(from)..=crate::times::minute_of(to)).contains(&minute))
    }
}

struct Comparison<'a> {
    host: &'a HostName,
    archived: Side,
    replayed: Side,
    extents: &'a Extents,
}

impl Comparison<'_> {
    fn judge(&self, group @ (run, minute): Group, name: &Path) -> Result<(Verdict, String)> {
        let (Self { archived, replayed, .. }, none) = (self, BTreeSet::new());
        let [ours, theirs] = [replayed, archived].map(|side| side.files.get(&group).unwrap_or(&none));
        let path = Path::new(self.host.as_str()).join(name);
        if let Some(problem) = archived.audit.problems.iter().find(|problem| concerns_file(problem, &path)) {
            return Ok((Verdict::Tampered, describe(problem)));
        }
        let hash = |side: &Side| side.manifest(name).and_then(|manifest| Some(manifest.pcapng()?.1.clone()));
        if hash(replayed).is_some() && hash(replayed) == hash(archived) {
            return Ok((Verdict::Match, String::new()));
        }
        let is_whole =
            self.extents.get(&(self.host.clone(), run)).is_some_and(|extent| extent.whole().contains(&minute));
        let mut captures = ours.iter().filter_map(|name| replayed.manifest(name)?.capture());
        if !is_whole || captures.any(|capture| capture.packets.lost.expired > 0) {
            return Ok((Verdict::Unchecked, "Kafka does not hold all of that minute".to_owned()));
        }
        if !theirs.contains(name) && archived.has_expired(minute) {
            return Ok((Verdict::Expired, String::new()));
        }
        if let Some(problem) = archived.find_missing_links(minute).filter(|_| !theirs.contains(name)) {
            return Ok((Verdict::Tampered, describe(problem)));
        }
        if theirs.is_empty() {
            return Ok((Verdict::Absent, "the archiver is behind, or its chain has been shortened".to_owned()));
        }
        if theirs
            .iter()
            .filter_map(|name| archived.manifest(name)?.capture())
            .any(|capture| capture.packets.lost.expired > 0)
        {
            return Ok((
                Verdict::Differs,
                "the archive counts packets as expired that the source topics still hold".to_owned(),
            ));
        }
        let (new, old) =
            (ours.first().and_then(|name| replayed.rules(name)), theirs.iter().map(|name| archived.rules(name)));
        let old = old.flatten().find(|old| Some(*old) != new);
        let same_packets =
            packets_alone(&replayed.folder, ours)? == packets_alone(&archived.folder, theirs).unwrap_or_default();
        Ok(match (old.zip(new), same_packets) {
            (Some((old, new)), true) => {
                let [old, new] = [old, new].map(|rules| format!("{}.{}", rules.attribution, rules.file));
                (Verdict::Rules, format!("the same packets, archived under rules {old} and replayed under {new}"))
            }
            (None, true) => (
                Verdict::Differs,
                "the same packets and rules, but other bytes: it was signed again, or the topics were changed"
                    .to_owned(),
            ),
            (_, false) => {
                (Verdict::Differs, "other packets: it was signed again, or the topics were changed".to_owned())
            }
        })
    }
}

pub fn compare(
    (archive, trusted): (&Path, Option<&[PublicKey]>),
    replay: &Path,
    only: Option<&HostName>,
    minutes: &Range<u64>,
    extents: &Extents,
) -> Result<Vec<Finding>> {
    let hosts: BTreeSet<_> = disk::hosts(archive)?.into_iter().chain(disk::hosts(replay)?).collect();
    let mut findings = Vec::new();
    for host in hosts.iter().filter(|host| only.is_none_or(|only| only == *host)) {
        let archived = Side::read(archive, host, minutes, trusted, true)?;
        let comparison =
            Comparison { host, archived, replayed: Side::read(replay, host, minutes, None, false)?, extents };
        let groups = comparison.archived.files.iter().chain(&comparison.replayed.files);
        let files: BTreeMap<_, _> =
            groups.flat_map(|(group, names)| names.iter().map(move |name| (name, *group))).collect();
        let first_index = findings.len();
        for (name, group) in files {
            let (verdict, detail) = comparison.judge(group, name)?;
            findings.push(Finding { verdict, path: Path::new(host.as_str()).join(name), detail });
        }
        // A manifest has no packet file on either side if its minute was quiet, or if Kafka no longer holds that.
        for problem in comparison.archived.audit.problems.iter().filter(|problem| problem.fault != Fault::Added) {
            let is_in_period = parse_minute(&problem.path).is_some_and(|minute| minutes.contains(&minute));
            if is_in_period && !findings[first_index..].iter().any(|finding| concerns_file(problem, &finding.path)) {
                findings.push(Finding {
                    verdict: Verdict::Tampered,
                    path: problem.path.clone(),
                    detail: describe(problem),
                });
            }
        }
    }
    Ok(findings)
}

#[cfg(test)]
mod tests;
