//! `pidcap hold`: places, lists and releases holds.

use std::{collections::BTreeSet, path::Path};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use pidcap_kafka::say;
use pidcap_schemas::HostName;

use super::{HoldFiles, ID_LENGTH, read_all_signed, signing};
use crate::{
    disk,
    retention::expire,
    seal::{
        chain::{self, Chains},
        keys::Keys,
        manifest::Hold,
        signer::KeyArgs,
    },
    times::Period,
};

/// With these limits a hold record stays below the limit of a manifest, even if every byte is escaped.
const REASON_BYTES_MAX: usize = 1024;
const HOLDS_PER_HOST_MAX: usize = 5000;

/// Uses the signing key if `KeyArgs::discover_key` finds it.
pub fn place(root: &Path, host: &HostName, period: Period, reason: String) -> Result<Hold> {
    place_with_key(root, &KeyArgs { key: None }, host, period, reason)
}

pub fn place_with_key(root: &Path, key: &KeyArgs, host: &HostName, period: Period, reason: String) -> Result<Hold> {
    let root = std::path::absolute(root)?;
    ensure!(reason.len() <= REASON_BYTES_MAX, "--reason has {} bytes: give at most {REASON_BYTES_MAX}", reason.len());
    check_host(&root, host)?;
    let chains = key.discover_key(&root)?.map(|key| Chains::open(&root, &key)).transpose()?;
    let placed = Timestamp::now();
    let id = disk::sha256(format!("{host} {placed}").as_bytes())[..ID_LENGTH].to_owned();
    let hold = Hold { id, host: host.to_string(), from: period.from, to: period.to, reason, placed };
    {
        // Expiry holds this lock from its reading of the holds to its last deletion.
        let _lock = disk::lock(&chain::lock_path(&root, host)).with_context(|| disk::unwritable(&root))?;
        let hold_count =
            HoldFiles::read_unchecked(&root)?.list_intact().filter(|other| other.host == hold.host).count();
        ensure!(hold_count < HOLDS_PER_HOST_MAX, "{host} has {hold_count} holds, which is the limit: release some");
        signing::write_hold_file(&root, &hold)?;
    }
    match &chains {
        Some(chains) => signing::update_record(chains, host, None)
            .with_context(|| format!("hold {} is in force, but cannot be signed", hold.id))?,
        None => say!(
            "pidcap: hold {} is in force, but the signing key was not found: the archiver will sign it, or give --key",
            hold.id
        ),
    }
    let expired_periods = list_expired_periods(&root, host, &hold).unwrap_or_else(|error| {
        say!("pidcap: cannot tell whether part of this period has already expired: {error:#}");
        Vec::new()
    });
    for [from, to] in expired_periods {
        say!("pidcap: the evidence of {host} from {from:.3} to {to:.3} has already expired, and is not held");
    }
    Ok(hold)
}

/// A host without evidence may be held, unless its name differs from a known host's only in letter case.
fn check_host(root: &Path, host: &HostName) -> Result<()> {
    let hosts = disk::hosts(root)?;
    if hosts.contains(host) {
        return Ok(());
    }
    if let Some(similar) = hosts.iter().find(|other| other.as_str().eq_ignore_ascii_case(host.as_str())) {
        bail!("{root:?} holds nothing of {host}, but has {similar}: check the letter case of --host");
    }
    say!("pidcap: {root:?} has no evidence of {host} yet: the hold applies to what arrives under exactly that name");
    Ok(())
}

/// The parts of the period of `hold` that retention has already expired.
pub(super) fn list_expired_periods(root: &Path, host: &HostName, hold: &Hold) -> Result<Vec<[Timestamp; 2]>> {
    let expiry = expire::read_latest_record(&Keys::read(root)?, &root.join(host.as_str()))?;
    let period = Period { from: hold.from, to: hold.to };
    let covered = expiry.spans.iter().filter_map(|span| span.covered).filter(|&[from, to]| period.overlaps(from, to));
    Ok(covered.map(|[from, to]| [from.max(period.start()), to.min(period.end())]).collect())
}

/// All holds that are in force, by id.
pub fn read_all(root: &Path) -> Result<Vec<Hold>> {
    let keys = Keys::read(root)?;
    let mut holds = read_all_signed(root, &keys)?;
    holds.extend(HoldFiles::read(root, &keys)?.list_intact().cloned());
    // The sort is stable, so a signed hold is kept in preference to its file.
    holds.sort_by(|left, right| (&left.id, &left.host).cmp(&(&right.id, &right.host)));
    holds.dedup_by(|later, earlier| (&later.id, &later.host) == (&earlier.id, &earlier.host));
    Ok(holds)
}

pub fn release(root: &Path, key: &KeyArgs, id: &str) -> Result<()> {
    let id = id.trim().to_lowercase();
    let key =
        key.discover_key(root)?.context("a release must be signed, and the signing key was not found: give --key")?;
    let chains = Chains::open(root, &key)?;
    let signed_holds = read_all_signed(&chains.root, &*chains.get_endorsed_keys()?)?;
    let files = HoldFiles::read_unchecked(&chains.root)?;
    let matching = signed_holds.iter().chain(files.list_intact()).filter(|hold| hold.id == id);
    let hosts: BTreeSet<HostName> = matching.filter_map(|hold| hold.host.parse().ok()).collect();
    ensure!(!hosts.is_empty(), "there is no hold {id:?}: pidcap hold --list shows them");
    hosts.iter().try_for_each(|host| signing::update_record(&chains, host, Some(&id)))
}
