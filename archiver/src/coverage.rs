//! When a host was watched and when nobody was looking, from the stretches of time that its records cover.

use jiff::{SignedDuration, Timestamp};
use pidcap_schemas::Omission;
use serde::{Deserialize, Serialize};

use crate::{
    seal::{
        counts::{Lost, Omitted},
        manifest::{Capture, ExpiredSpan, Manifest, Then},
    },
    times::Period,
};

/// A probe that goes on has a minute unsealed, and that takes a moment to arrive.
const UNSEALED_MAX: SignedDuration = SignedDuration::from_mins(2);

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    ProbeStopped,
    ProbeDied,
    ProbeSilent,
    /// Nothing of that time has reached the archive, though the probe did not end.
    NoRecords,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Gap {
    pub from: Timestamp,
    /// None if it lasts.
    pub to: Option<Timestamp>,
    pub cause: Cause,
}

impl std::fmt::Display for Gap {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let cause = match self.cause {
            Cause::ProbeStopped => "the probe was stopped",
            Cause::ProbeDied => "the probe died",
            Cause::ProbeSilent => "the probe fell silent",
            Cause::NoRecords => "no records have reached the archive",
        };
        write!(f, "gap {:.3} to {}: {cause}", self.from, self.to.map_or("now".to_owned(), |to| format!("{to:.3}")))
    }
}

/// What an answer about that time must own up to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Flaws {
    pub lost: Lost,
    /// Cut to their headers by `--max-rate`.
    pub truncated: u64,
    /// Without the causes that `Stretch::policy` and `Stretch::excludes_probe_traffic` state. Those apply to every
    /// minute of a run, and counts would keep the index from joining its stretches.
    #[serde(default, skip_serializing_if = "Omitted::is_empty")]
    pub omitted: Omitted,
    pub lacks_process_facts: bool,
    pub omitted_connections: u64,
    /// Files, each with the cause.
    pub unreadable: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stretch {
    pub from: Timestamp,
    pub to: Timestamp,
    pub then: Then,
    /// None for what has expired or was adopted.
    pub run: Option<String>,
    /// When the archiver wrote it, by its own clock.
    pub heard: Option<Timestamp>,
    pub authenticated: bool,
    pub has_connection_log: bool,
    #[serde(default)]
    pub excludes_probe_traffic: bool,
    pub policy: Vec<String>,
    pub flaws: Flaws,
}

impl Stretch {
    pub fn of_capture(capture: &Capture, heard: Timestamp) -> Self {
        let Capture { from, to, then, authenticated, packets, .. } = *capture;
        let flaws = Flaws {
            lost: packets.lost,
            truncated: packets.truncated,
            omitted: packets.omitted.filter_causes(|cause| {
                !matches!(cause, Omission::ExcludedProbe | Omission::CutPolicy | Omission::CutSnaplen)
            }),
            lacks_process_facts: capture.process_facts_omitted > 0,
            omitted_connections: capture.connection_log.map_or(0, |log| log.omitted),
            unreadable: Vec::new(),
        };
        let (run, policy) = (Some(capture.run.clone()), capture.policy.clone());
        Self {
            from,
            to,
            then,
            run,
            heard: Some(heard),
            authenticated,
            has_connection_log: capture.connection_log.is_some_and(|log| !log.partial),
            excludes_probe_traffic: packets.omitted.get(Omission::ExcludedProbe) > 0,
            policy,
            flaws,
        }
    }

    pub fn of(manifest: &Manifest) -> Option<Self> {
        let adopted = || manifest.covered().map(|[from, to]| Self { from, to, ..Self::default() });
        manifest.capture().map(|capture| Self::of_capture(capture, manifest.sealed)).or_else(adopted)
    }

    pub fn retired(spans: &[ExpiredSpan]) -> impl Iterator<Item = Self> {
        spans.iter().filter_map(|span| span.covered).map(|[from, to]| Self { from, to, ..Self::default() })
    }

    /// A period that begins as a minute ends has nothing of that minute.
    pub fn is_within(&self, period: Period) -> bool {
        let Self { from, to, .. } = *self;
        let is_instant = from == to || period.start() == period.end();
        period.overlaps(from, to) && (is_instant || (to != period.start() && from != period.end()))
    }

    /// Both as one, if that hides nothing.
    pub fn joined(&self, next: &Self) -> Option<Self> {
        let kind = |it: &Self| (it.authenticated, it.has_connection_log, it.excludes_probe_traffic);
        let is_alike = (&self.run, kind(self), &self.policy) == (&next.run, kind(next), &next.policy);
        let is_flawless = self.flaws == Flaws::default() && next.flaws == Flaws::default();
        (is_alike && is_flawless && self.to == next.from).then(|| Self { from: self.from, ..next.clone() })
    }

    fn gap_after(&self, to: Option<Timestamp>) -> Gap {
        let cause = match self.then {
            Then::Stopped => Cause::ProbeStopped,
            Then::Died => Cause::ProbeDied,
            Then::FellSilent => Cause::ProbeSilent,
            Then::WentOn => Cause::NoRecords,
        };
        Gap { from: self.to, to, cause }
    }
}

#[derive(Default)]
pub struct Coverage {
    pub gaps: Vec<Gap>,
    /// Times at which two probes used this name.
    pub overlaps: Vec<[Timestamp; 2]>,
    /// How far its records reach, if more are on their way.
    pub reporting_to: Option<Timestamp>,
    /// Why none are.
    pub absent: Option<Cause>,
}

impl Coverage {
    /// The stretches are in the order of their chain.
    pub fn of(mut stretches: Vec<&Stretch>, period: Period, now: Timestamp) -> Self {
        let (mut coverage, mut furthest) = (Self::default(), None::<&Stretch>);
        stretches.sort_by_key(|stretch| stretch.from);
        for stretch in &stretches {
            match furthest {
                Some(before) if stretch.from > before.to => coverage.gaps.push(before.gap_after(Some(stretch.from))),
                Some(before)
                    if before.run.as_ref().zip(stretch.run.as_ref()).is_some_and(|(one, other)| one != other) =>
                {
                    coverage.add_overlap(stretch.from, stretch.to.min(before.to));
                }
                _ => {}
            }
            furthest = furthest.filter(|before| before.to > stretch.to).or(Some(stretch));
        }
        // By the archiver's clock, since the host's may be wrong.
        let heard = stretches.iter().filter_map(|stretch| stretch.heard).max();
        let is_overdue = heard.is_none_or(|heard| now.duration_since(heard) > UNSEALED_MAX);
        let lasting = furthest.filter(|last| last.then != Then::WentOn || is_overdue).map(|last| last.gap_after(None));
        coverage.reporting_to = furthest.filter(|_| lasting.is_none()).map(|last| last.to);
        coverage.absent = furthest.map_or(Some(Cause::NoRecords), |_| lasting.as_ref().map(|gap| gap.cause));
        coverage.gaps.extend(lasting);
        // What was asked for before the first record is not covered either.
        let first = stretches.first().map(|first| first.from);
        if let Some(from) = period.from.filter(|&from| first.is_none_or(|first| from < first)) {
            coverage.gaps.insert(0, Gap { from, to: first, cause: Cause::NoRecords });
        }
        coverage.gaps.retain(|gap| period.overlaps(gap.from, gap.to.unwrap_or(Timestamp::MAX)));
        coverage.overlaps.retain(|&[from, to]| period.overlaps(from, to));
        coverage
    }

    fn add_overlap(&mut self, from: Timestamp, to: Timestamp) {
        match self.overlaps.last_mut() {
            Some([_, end]) if *end >= from => *end = to.max(*end),
            _ => self.overlaps.extend((from < to).then_some([from, to])),
        }
    }
}
