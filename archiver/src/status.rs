//! `pidcap status`: what each host's manifests say was seen, kept and lost, and when nobody was looking.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use pidcap_schemas::HostName;
use rayon::prelude::*;
use serde::Serialize;

use crate::{
    coverage::{Coverage, Gap, Stretch},
    disk, retention,
    seal::{
        counts::Counts,
        keys::Keys,
        manifest::{self, Manifest},
    },
    times::Period,
};

#[derive(Default, Serialize)]
pub struct Status {
    host: String,
    from: Option<Timestamp>,
    to: Option<Timestamp>,
    seen: u64,
    #[serde(flatten)]
    packets: Counts,
    /// Manifests for which no enrolled key vouches.
    unauthenticated: usize,
    gaps: Vec<Gap>,
    /// Times at which two probes used this name.
    overlaps: Vec<[Timestamp; 2]>,
    /// Times that retention has taken from the archive.
    retired: Vec<[Timestamp; 2]>,
    /// Files that have no counts, since they are older than manifests.
    adopted: usize,
}

impl Status {
    fn of(host: &HostName, manifests: &[Manifest], period: Period, now: Timestamp) -> Self {
        let mut status = Self { host: host.to_string(), ..Self::default() };
        let mut manifests: Vec<_> = manifests.iter().collect();
        manifests.sort_by_key(|manifest| manifest.link);
        let spans = manifests.iter().rev().find_map(|manifest| manifest.expiry()).map(|expiry| &expiry.spans[..]);
        let mut stretches: Vec<_> = Stretch::retired(spans.unwrap_or_default()).collect();
        status
            .retired
            .extend(stretches.iter().map(|it| [it.from, it.to]).filter(|&[from, to]| period.overlaps(from, to)));
        for manifest in &manifests {
            let (Some(stretch), capture) = (Stretch::of(manifest), manifest.capture()) else { continue };
            if stretch.is_within(period) {
                status.packets += capture.map(|capture| capture.packets).unwrap_or_default();
                status.unauthenticated += usize::from(capture.is_some_and(|capture| !capture.authenticated));
                status.adopted += usize::from(capture.is_none());
                status.from = status.from.into_iter().chain([stretch.from]).min();
                status.to = status.to.max(Some(stretch.to));
            }
            stretches.push(stretch);
        }
        let Coverage { gaps, overlaps, .. } = Coverage::of(stretches.iter().collect(), period, now);
        Self { seen: status.packets.seen(), gaps, overlaps, ..status }
    }

    pub fn lines(&self) -> Vec<String> {
        let Counts { archived, filtered, lost, truncated, omitted } = self.packets;
        let mut lines = vec![match self.from.zip(self.to) {
            Some((from, to)) => format!("{}  {from:.3} to {to:.3}", self.host),
            None => format!("{}  nothing sealed in this period", self.host),
        }];
        lines.push(format!("  seen {} = archived {archived} + filtered {filtered} + lost {}", self.seen, lost.total()));
        lines.extend(lost.by_cause().map(|(cause, packets)| format!("  lost {packets}: {cause}")));
        lines.extend((truncated > 0).then(|| format!("  cut to their headers by --max-rate: {truncated}")));
        lines.extend(omitted.format_lines().map(|line| format!("  {line}")));
        let unauthenticated = self.unauthenticated;
        lines.extend(
            (unauthenticated > 0)
                .then(|| format!("  unauthenticated manifests, without an enrolled key: {unauthenticated}")),
        );
        lines.extend((self.adopted > 0).then(|| format!("  adopted files, which are not counted: {}", self.adopted)));
        lines.extend(self.retired.iter().map(|[from, to]| format!("  retired by retention {from:.3} to {to:.3}")));
        lines.extend(self.gaps.iter().map(|gap| format!("  {gap}")));
        lines
            .extend(self.overlaps.iter().map(|[from, to]| format!("  two probes used this name {from:.3} to {to:.3}")));
        lines
    }
}

/// Fails on a manifest that does not match its signature, unless retention is deleting it.
fn read_signed_manifests(keys: &Keys, host_directory: &Path) -> Result<Vec<Manifest>> {
    let is_expiring = |path: &Path| {
        let record = retention::read_latest_record(keys, host_directory);
        record.is_ok_and(|record| record.deleted.keys().any(|name| host_directory.join(name) == path)) || !path.exists()
    };
    let read = |path: &PathBuf| match keys.open_in(host_directory, path) {
        Ok(signed) => Some(Ok(signed.manifest)),
        Err(_) if is_expiring(path) => None,
        Err(error) => Some(Err(error.context(format!("cannot read {path:?}: run pidcap verify")))),
    };
    manifest::paths(host_directory)?.par_iter().filter_map(read).collect()
}

pub fn report(
    root: &Path,
    only: Option<&HostName>,
    period: Period,
    mut out: impl FnMut(Status) -> Result<()>,
) -> Result<()> {
    let mut hosts = disk::hosts(root).with_context(|| format!("cannot read {root:?}"))?;
    if let Some(only) = only {
        hosts.retain(|host| host == only);
        ensure!(!hosts.is_empty(), "{root:?} holds nothing of {only}: check --host");
    }
    let keys = Keys::read(root)?;
    // A host with a damaged manifest does not hide the status of the others.
    let mut first_error = None;
    for host in hosts {
        match read_signed_manifests(&keys, &root.join(host.as_str())) {
            Ok(manifests) => out(Status::of(&host, &manifests, period, Timestamp::now()))?,
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    first_error.map_or(Ok(()), Err)
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;

    use super::*;
    use crate::{
        coverage::Cause,
        seal::{
            manifest::Then,
            tests::{Archive, at},
        },
    };

    fn status(stretches: &[(&str, i64, i64, Then)], from: Option<i64>, seconds_later: i64) -> Status {
        let archive = Archive::new();
        for &(run, from, to, then) in stretches {
            archive.seal_stretch("web", run, from, to, then);
        }
        let paths = manifest::paths(&archive.root().join("web")).unwrap();
        let manifests: Vec<_> = paths.iter().map(|path| Manifest::read(path).unwrap().0).collect();
        Status::of(
            &"web".parse().unwrap(),
            &manifests,
            Period { from: from.map(at), to: None },
            Timestamp::now() + SignedDuration::from_secs(seconds_later),
        )
    }

    #[test]
    fn a_gap_has_its_cause_and_a_probe_that_returns_with_everything_leaves_none() {
        let stretches = [
            ("a", 0, 60, Then::WentOn),
            ("a", 60, 70, Then::FellSilent),
            ("a", 70, 80, Then::FellSilent),
            ("a", 80, 80, Then::Died),
            ("b", 90, 100, Then::Stopped),
            ("c", 130, 180, Then::WentOn),
        ];
        let gap = |from, to: Option<i64>, cause| Gap { from: at(from), to: to.map(at), cause };
        let found = status(&stretches, None, 0);
        assert_eq!(found.gaps, [gap(80, Some(90), Cause::ProbeDied), gap(100, Some(130), Cause::ProbeStopped)]);
        assert_eq!((found.seen, found.overlaps), (6, vec![]));
        assert_eq!(status(&stretches, Some(140), 900).gaps, [gap(180, None, Cause::NoRecords)]);
        assert_eq!(status(&stretches, Some(-5), 0).gaps[0], gap(-5, Some(0), Cause::NoRecords));
        assert_eq!(status(&stretches, Some(60), 0).seen, 5);
    }

    #[test]
    fn an_edited_manifest_fails_its_own_host_only() {
        let archive = Archive::new();
        for host in ["db", "web"] {
            archive.seal_stretch(host, "a", 0, 60, Then::WentOn);
        }
        let path = manifest::paths(&archive.root().join("db")).unwrap().remove(0);
        let text = std::fs::read_to_string(&path).unwrap();
        std::fs::write(&path, text.replacen("\"archived\": 1", "\"archived\": 2", 1)).unwrap();

        let mut reported_hosts = Vec::new();
        let outcome = report(archive.root(), None, Period { from: None, to: None }, |status| {
            reported_hosts.push(status.host);
            Ok(())
        });
        assert!(outcome.unwrap_err().to_string().contains("run pidcap verify"));
        assert_eq!(reported_hosts, ["web"]);
    }

    #[test]
    fn two_probes_under_one_name_are_shown() {
        let stretches = [
            ("a", 0, 60, Then::WentOn),
            ("b", 50, 60, Then::WentOn),
            ("b", 60, 70, Then::Stopped),
            ("a", 60, 120, Then::WentOn),
        ];
        let found = status(&stretches, None, 0);
        assert_eq!((found.overlaps, found.gaps), (vec![[at(50), at(70)]], vec![]));
    }
}
