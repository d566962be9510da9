//! What an answer does not cover, so that an empty one means something.

use std::collections::BTreeMap;

use jiff::Timestamp;
use pidcap_schemas::Omission;
use serde::Serialize;

use super::catalog::{Catalog, Host};
use crate::{
    coverage::{Cause, Coverage, Gap, Stretch},
    seal::counts::{Lost, Omitted},
    times::Period,
};

/// Of each kind, where people read them. JSON has all.
const LINES_MAX: usize = 10;
const NAMES_MAX: usize = 3;

/// At present, whatever the period.
#[derive(Default, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    #[default]
    Reporting,
    #[serde(untagged)]
    Absent(Cause),
}

#[derive(Default, Serialize)]
pub struct HostCaveats {
    pub host: String,
    pub state: State,
    /// The first and last time in the period that its records cover.
    pub covered: Option<[Timestamp; 2]>,
    pub gaps: Vec<Gap>,
    /// In the minutes that the period touches.
    pub lost: Lost,
    pub truncated: u64,
    pub omitted: Omitted,
    pub excludes_probe_traffic: bool,
    pub lacks_process_facts: bool,
    pub omitted_connections: u64,
    /// For some of the period.
    pub lacks_connection_log: bool,
    pub unreadable: Vec<String>,
    pub retired: Vec<[Timestamp; 2]>,
    pub overlaps: Vec<[Timestamp; 2]>,
    pub policy: Vec<String>,
    pub authenticated: bool,
    /// Set if it is reporting, and its later packets have yet to arrive.
    pub searchable_to: Option<Timestamp>,
}

#[derive(Serialize)]
pub struct Caveats {
    #[serde(flatten)]
    pub period: Period,
    pub asked: Timestamp,
    pub used_index: bool,
    #[serde(skip)]
    rests_on_log: bool,
    /// Sealed files that had to be scanned.
    pub unindexed_files: usize,
    pub hosts: Vec<HostCaveats>,
}

/// Any other omission can affect the packets of any process, and so is reported as loss.
fn is_back_end_traffic(cause: Omission) -> bool {
    matches!(cause, Omission::ExcludedStack | Omission::CutBroker)
}

impl HostCaveats {
    fn of(name: &str, host: &Host, period: Period, now: Timestamp) -> Self {
        let retired: Vec<_> = Stretch::retired(&host.expired).collect();
        let Coverage { gaps, overlaps, reporting_to, absent } =
            Coverage::of(retired.iter().chain(&host.stretches).collect(), period, now);
        let mut caveats = Self { host: name.to_owned(), gaps, overlaps, authenticated: true, ..Self::default() };
        caveats.state = absent.map_or(State::Reporting, State::Absent);
        caveats.unreadable.extend(host.list_faults());
        caveats.searchable_to = reporting_to.filter(|&to| to < period.end());
        caveats.retired.extend(retired.iter().filter(|it| it.is_within(period)).map(|it| [it.from, it.to]));
        for Stretch { from, to, authenticated, has_connection_log, excludes_probe_traffic, policy, flaws, .. } in
            host.stretches.iter().filter(|it| it.is_within(period))
        {
            let [from, to] = [period.start().max(*from), period.end().min(*to)];
            caveats.covered = Some(caveats.covered.map_or([from, to], |[first, last]| [first.min(from), last.max(to)]));
            caveats.lost += flaws.lost;
            caveats.truncated = caveats.truncated.saturating_add(flaws.truncated);
            caveats.omitted += flaws.omitted;
            caveats.excludes_probe_traffic |= excludes_probe_traffic;
            caveats.lacks_process_facts |= flaws.lacks_process_facts;
            caveats.omitted_connections = caveats.omitted_connections.saturating_add(flaws.omitted_connections);
            caveats.lacks_connection_log |= !has_connection_log;
            caveats.authenticated &= authenticated;
            caveats.unreadable.extend_from_slice(&flaws.unreadable);
            let new: Vec<_> = policy.iter().filter(|rule| !caveats.policy.contains(rule)).cloned().collect();
            caveats.policy.extend(new);
        }
        caveats
    }

    fn losses(&self) -> impl Iterator<Item = String> {
        let lost = self.lost.by_cause().map(|(cause, packets)| format!("{packets} packets lost: {cause}"));
        let cut =
            (self.truncated > 0).then(|| format!("{} packets cut to their headers by --max-rate", self.truncated));
        let facts =
            self.lacks_process_facts.then(|| "process facts lost: names and trees may be incomplete".to_owned());
        let files = self.unreadable.iter().map(|file| format!("cannot read {file}: run pidcap verify"));
        let omitted = self.omitted.filter_causes(|cause| !is_back_end_traffic(cause)).format_lines();
        lost.chain(cut).chain(omitted).chain(facts).chain(files)
    }

    fn unlogged(&self) -> impl Iterator<Item = String> {
        let omitted = self.omitted_connections;
        let causes = [
            self.lacks_connection_log.then(|| "was not kept".to_owned()),
            (omitted > 0).then(|| format!("omits {omitted} records")),
        ];
        causes.into_iter().flatten().map(|cause| format!("domain may miss connections: the connection log {cause}"))
    }

    fn absences(&self) -> impl Iterator<Item = String> {
        let retired = self.retired.iter().map(|[from, to]| format!("retired by retention {from:.3} to {to:.3}"));
        let overlaps = self.overlaps.iter().map(|[from, to]| format!("two probes used this name {from:.3} to {to:.3}"));
        self.gaps.iter().map(Gap::to_string).chain(retired).chain(overlaps)
    }
}

/// Hosts of which the same is said share a line.
fn listed<'a>(kind: &str, said: impl Iterator<Item = (&'a str, String)>) -> Vec<String> {
    let mut hosts_of = BTreeMap::<_, Vec<_>>::new();
    said.for_each(|(host, words)| hosts_of.entry(words).or_default().push(host));
    let line = |(words, hosts): (&String, &Vec<&str>)| match hosts.len().saturating_sub(NAMES_MAX) {
        0 => format!("{}: {words}", hosts.join(", ")),
        more => format!("{} and {more} more: {words}", hosts[..NAMES_MAX].join(", ")),
    };
    let more = hosts_of.len().saturating_sub(LINES_MAX);
    let rest = (more > 0).then(|| format!("and {more} more lines on {kind}: narrow the query, or see pidcap status"));
    hosts_of.iter().take(LINES_MAX).map(line).chain(rest).collect()
}

impl Caveats {
    pub fn of(catalog: &Catalog, period: Period, rests_on_log: bool) -> Self {
        let asked = Timestamp::now();
        let hosts = catalog.hosts.iter().map(|(name, host)| HostCaveats::of(name.as_str(), host, period, asked));
        let unindexed_files = catalog.hosts.values().map(|host| host.unindexed.len()).sum();
        Self { period, asked, used_index: catalog.has_index(), rests_on_log, unindexed_files, hosts: hosts.collect() }
    }

    pub fn covered(&self) -> Option<[Timestamp; 2]> {
        let times = || self.hosts.iter().filter_map(|host| host.covered).flatten();
        times().min().zip(times().max()).map(Into::into)
    }

    fn each<'a, I: Iterator<Item = String>>(&'a self, kind: &str, say: impl Fn(&'a HostCaveats) -> I) -> Vec<String> {
        listed(kind, self.hosts.iter().flat_map(|host| say(host).map(|words| (&*host.host, words))))
    }

    /// The first tells what was searched, and what there is none of.
    pub fn lines(&self) -> Vec<String> {
        let slowest = self.hosts.iter().filter_map(|host| Some((host.searchable_to?, &host.host))).min();
        let lag = slowest.map(|(to, host)| {
            let seconds = self.asked.duration_since(to).as_secs_f64();
            format!("lag: packets after {to:.3}, {seconds:.0} s ago, may not have arrived; {host} is furthest behind")
        });
        let kinds = [
            ("gaps", self.each("gaps", HostCaveats::absences)),
            ("loss", self.each("loss", HostCaveats::losses)),
            (
                "capture policy",
                self.each("policy", |host| host.policy.iter().map(|rule| format!("captured under {rule}"))),
            ),
            ("lag", lag.into_iter().collect()),
        ];
        let hosts = crate::text::counted(self.hosts.len() as u64, "host");
        let mut searched = match self.covered() {
            Some([from, to]) => format!("searched {hosts} from {from:.3} to {to:.3}"),
            None => format!("searched {hosts}, with no records in that period"),
        };
        searched.extend(kinds.iter().filter(|(_, lines)| lines.is_empty()).map(|(kind, _)| format!("; no {kind}")));
        if self.hosts.iter().any(|host| host.excludes_probe_traffic) {
            searched.push_str("; the probes' own Kafka traffic is excluded");
        }
        let back_end =
            self.each("the back end's traffic", |host| host.omitted.filter_causes(is_back_end_traffic).format_lines());
        let unlogged =
            if self.rests_on_log { self.each("the connection log", HostCaveats::unlogged) } else { Vec::new() };
        let scanned = (!self.used_index).then(|| "scanned without an index, and so without unsealed files".to_owned());
        [searched]
            .into_iter()
            .chain(kinds.into_iter().flat_map(|(_, lines)| lines))
            .chain(back_end)
            .chain(unlogged)
            .chain(scanned)
            .collect()
    }

    pub fn print(&self) {
        self.lines().iter().for_each(|line| pidcap_kafka::say!("pidcap: {line}"));
    }
}
