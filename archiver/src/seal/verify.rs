//! `pidcap verify`: says what has been done to an archive, and what it cannot tell.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use pidcap_schemas::HostName;
use ssh_key::PublicKey;

use super::{
    audit::{Fault, Problem, Standard, audit},
    chain,
    heads::Heads,
    keys::{self, Keys},
    manifest::Content,
};
use crate::{disk, index::check::IndexCheck, text::escape};

#[derive(clap::Args)]
pub struct TrustArgs {
    /// A public key of the archive that you hold apart from it; may be repeated
    #[arg(long, value_name = "FILE")]
    trust: Vec<PathBuf>,
}

impl TrustArgs {
    /// None if none was given.
    pub fn read(&self) -> Result<Option<Vec<PublicKey>>> {
        let keys = self.trust.iter().map(|path| keys::read_trusted(path)).collect::<Result<Vec<_>>>()?;
        Ok((!keys.is_empty()).then(|| keys.concat()))
    }
}

#[derive(Default)]
pub struct Report {
    pub problems: Vec<Problem>,
    pub summary: Vec<String>,
    pub unproved: Vec<String>,
}

impl Report {
    fn add(&mut self, root: &Path, path: &Path, fault: Fault, detail: String) {
        self.problems.push(Problem { path: path.strip_prefix(root).unwrap_or(path).to_owned(), fault, detail });
    }

    /// The numbers of the keys that are given, and of those that they vouch for.
    pub fn trusted_keys(&mut self, root: &Path, keys: &Keys, given: Option<&[PublicKey]>) -> Option<BTreeSet<usize>> {
        let mut endorsements = Vec::new();
        for (by, of) in (2..=keys.0.len()).flat_map(|number| [(number - 1, number), (number, number - 1)]) {
            let path = keys::endorsement_path(root, by, of);
            match keys.endorses(root, by, of) {
                Ok(true) => endorsements.push((by, of)),
                Ok(false) if by < of => {
                    self.unproved.push(format!("that key {of} follows key {by}, which was declared lost"))
                }
                Ok(false) => self.add(root, &path, Fault::Missing, "it ties two keys together".to_owned()),
                Err(error) => self.add(root, &path, Fault::Changed, format!("{error:#}")),
            }
        }
        let is_given = |key: &PublicKey| given.into_iter().flatten().any(|other| other.key_data() == key.key_data());
        let mut trusted: BTreeSet<_> = (1..=keys.0.len()).filter(|number| is_given(&keys.0[number - 1])).collect();
        for (by, of) in endorsements.iter().chain(endorsements.iter().rev()) {
            if trusted.contains(by) {
                trusted.insert(*of);
            }
        }
        given.map(|_| trusted)
    }

    /// The archive's own folders may hold anything but what passes for evidence.
    fn check_top(&mut self, root: &Path) -> Result<()> {
        for path in disk::entries(root)? {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if name == "lost+found" || (path.is_dir() && name.parse::<HostName>().is_ok()) {
                continue;
            }
            let is_own = crate::OWN_FOLDERS.contains(&&*name);
            for file in walkdir::WalkDir::new(&path).into_iter().flatten().filter(|entry| !entry.file_type().is_dir()) {
                if !is_own || file.path().extension().is_some_and(|extension| extension == "pcapng") {
                    self.add(root, file.path(), Fault::Added, "no manifest lists it".to_owned());
                }
            }
        }
        Ok(())
    }
}

pub fn describe(problem: &Problem) -> String {
    let (path, fault) =
        (escape(problem.path.as_os_str().as_encoded_bytes()), format!("{:?}", problem.fault).to_uppercase());
    format!("{fault} {path}: {}", escape(problem.detail.as_bytes()))
}

pub fn verify(root: &Path, only: Option<&HostName>, trusted: Option<&[PublicKey]>, heads: &Heads) -> Result<Report> {
    let (mut report, keys) = (Report::default(), Keys::read(root)?);
    let hosts = [disk::hosts(root), chain::hosts(root)].into_iter().collect::<Result<Vec<_>, _>>();
    let mut hosts: BTreeSet<_> = hosts.with_context(|| format!("cannot read {root:?}"))?.concat().into_iter().collect();
    hosts.extend(heads.keys().cloned());
    if let Some(only) = only {
        hosts.retain(|host| host == only);
        ensure!(!hosts.is_empty(), "{root:?} holds nothing of {only}: check --host");
    } else {
        report.check_top(root)?;
    }
    if keys.0.is_empty() {
        let detail = "restore it or, if this archive has never been sealed, run pidcap adopt";
        report.add(root, &keys::public_path(root, 1), Fault::Missing, detail.to_owned());
    }
    let trusted_keys = report.trusted_keys(root, &keys, trusted);
    if trusted_keys.as_ref().is_some_and(BTreeSet::is_empty) {
        report.add(root, Path::new(keys::FOLDER), Fault::Untrusted, "none of them is a key that you gave".to_owned());
    }
    let standard = Standard { root, keys: &keys, trusted_keys: trusted_keys.as_ref() };

    let (mut unfinished, mut adopted, mut headless) = (0, 0, Vec::new());
    let mut index_check = IndexCheck::open(root);
    for host in hosts {
        // Before the audit, so that a running archiver cannot put the index ahead of it.
        let indexed = index_check.read_host(&host);
        let known = heads.get(&host).map(Vec::as_slice).unwrap_or_default();
        let audit = audit(&standard, &host, known, &|_| true).with_context(|| format!("cannot read all of {host}"))?;
        let manifests = || audit.manifests.values().map(|signed| &signed.manifest);
        let last = manifests().next_back().map_or(0, |manifest| manifest.link);
        let expired: u64 =
            audit.expired.iter().map(|span| (span.last.link + 1).saturating_sub(span.first_link())).sum();
        let files = manifests().filter_map(|manifest| manifest.pcapng()).count();
        report
            .summary
            .push(format!("{host}: {files} packet files under {} manifests; {expired} expired", audit.manifests.len()));
        match known.iter().map(|(link, _)| *link).max() {
            None => headless.push(host.to_string()),
            Some(link) if link < last => report
                .unproved
                .push(format!("that {host} had no more than {last} links: its known head is link {link}")),
            Some(_) => {}
        }
        adopted += manifests().filter(|manifest| matches!(manifest.content, Content::Adopted { .. })).count();
        unfinished += audit.unfinished;
        index_check.check_host(&host, indexed, &audit);
        report.problems.extend(audit.problems);
    }
    index_check.add_to(&mut report);

    crate::retention::hold::audit_holds(root, &keys, only, &mut report)?;

    if trusted.is_none() {
        let prints: Vec<_> = keys.0.iter().map(keys::fingerprint).collect();
        report
            .unproved
            .push(format!("who signed ({}), since anyone could sign it all again: give --trust", prints.join(", ")));
    }
    if !headless.is_empty() {
        let whose = if heads.is_empty() { "any host".to_owned() } else { headless.join(", ") };
        report
            .unproved
            .push(format!("that nothing is cut off the end of the chain of {whose}: give --heads or --brokers"));
    }
    report.unproved.extend((adopted > 0).then(|| format!("what was done to {adopted} files before they were adopted")));
    report
        .unproved
        .extend((unfinished > 0).then(|| format!("anything of {unfinished} unfinished files, named *.partial")));
    Ok(report)
}
