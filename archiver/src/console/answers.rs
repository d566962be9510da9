//! The API's answers. Each has the caveats of its search.

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use foldhash::HashMap;
use jiff::{SignedDuration, Timestamp};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Console;
use crate::{
    histogram::{self, BITS_DEFAULT, BITS_MAX, Histogram, Shape, field::Field},
    index::piece::Volume,
    query::{self, Query},
    search::{Refusal, Search, caveats::Caveats, connections, timeline, tree},
    times::{self, MINUTE_NS, Period, minute_of, utc},
};

/// What is shown to one who has asked for nothing.
const RECENT: SignedDuration = SignedDuration::from_hours(1);
/// Unless it is given an end, or a moment's traffic would be one wide bar.
const TIMELINE_MIN: SignedDuration = SignedDuration::from_secs(30);
const PAGE_DEFAULT: usize = 100;
const PAGE_MAX: usize = 1000;
const OFFSET_MAX: usize = 100_000;
const HISTOGRAMS_MAX: usize = 60;
const TREES_MAX: usize = 20;

/// A request's parameters.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Asked {
    pub q: Option<String>,
    host: Option<String>,
    from: Option<String>,
    to: Option<String>,
    pid: Option<String>,
    offset: Option<usize>,
    limit: Option<usize>,
    field: Option<String>,
    bits: Option<u8>,
    interval: Option<String>,
    pub format: Option<super::downloads::Format>,
    pub id: Option<String>,
}

fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().map(str::trim).filter(|text| !text.is_empty())
}

impl Asked {
    /// With its text.
    pub fn query(&self) -> Result<(Query, String)> {
        let time = |name: &str, text, read: fn(&str) -> Result<Timestamp, String>| {
            given(text).map(read).transpose().map_err(|advice| Refusal(format!("{name}: {advice}")))
        };
        let period =
            Period { from: time("from", &self.from, times::time)?, to: time("to", &self.to, times::end_time)? };
        let host = given(&self.host).map(str::parse).transpose().map_err(|unfit| Refusal(format!("{unfit}")))?;
        Ok(query::parse_within(self.q.as_deref().unwrap_or_default(), host.as_ref(), period)?)
    }

    pub fn shape(&self) -> Result<Shape> {
        let field = Field::from_str(given(&self.field).unwrap_or_default(), true);
        let field = field.or(Err(Refusal("field: give one such as ipv4.ttl".to_owned())))?;
        let interval = given(&self.interval).map(histogram::interval).transpose();
        let (bits, interval) =
            (self.bits.unwrap_or(BITS_DEFAULT), interval.map_err(|advice| Refusal(format!("interval: {advice}")))?);
        ensure!(bits <= BITS_MAX, Refusal(format!("bits: give at most {BITS_MAX}")));
        Ok(Shape { field, bits, interval })
    }

    fn search(&self, console: &Console) -> Result<Search> {
        let options = console.create_search_options();
        let open = |query| Search::open(&console.root, query, &options);
        let search = open(self.query()?.0)?;
        let is_blank = [&self.q, &self.from, &self.to, &self.pid].into_iter().all(|text| given(text).is_none());
        // A host's clock may be ahead.
        let recent = |[first, last]: [Timestamp; 2]| {
            Some(utc(minute_of(last.min(Timestamp::now()) - RECENT) * MINUTE_NS)).filter(|&from| from > first)
        };
        match is_blank.then(|| search.caveats().covered().and_then(recent)).flatten() {
            Some(from) => open(Query::All(vec![Query::after(from), search.query])),
            None => Ok(search),
        }
    }
}

fn with_caveats(mut answer: Value, caveats: &Caveats) -> Value {
    (answer["notes"], answer["coverage"]) = (json!(caveats.lines()), json!(caveats));
    answer
}

pub fn fleet(console: &Console, asked: &Asked) -> Result<Value> {
    let (search, mut traffic) = (asked.search(console)?, HashMap::<_, [Volume; 2]>::default());
    search.add_up(
        u64::MAX,
        |_, actor| actor.pid.is_some(),
        |file, is_named, volumes| {
            traffic.entry(file.host.clone()).or_default()[usize::from(is_named)] +=
                volumes.iter().map(|(_, it)| *it).sum();
        },
    )?;
    let hosts = search.catalog.hosts.par_iter().map(|(name, host)| {
        let [unnamed, named] = traffic.get(name).copied().unwrap_or_default();
        let seal = host.head.as_ref().map(|head| match search.catalog.seals.open_link(name, head) {
            Ok(signed) => json!({ "link": head.link, "sealed": signed.manifest.sealed }),
            Err(fault) => json!({ "link": head.link, "fault": format!("{fault:#}") }),
        });
        let Volume { packets, bytes } = [unnamed, named].into_iter().sum();
        json!({ "host": name.as_str(), "packets": packets, "bytes": bytes, "named_packets": named.packets, "seal": seal })
    });
    Ok(with_caveats(json!({ "hosts": hosts.collect::<Vec<_>>() }), &search.caveats()))
}

pub fn timeline(console: &Console, asked: &Asked) -> Result<Value> {
    let search = asked.search(console)?;
    let caveats = search.caveats();
    let Period { from, to } = caveats.period;
    let times = caveats.covered().map(|[first, last]| {
        let from = from.unwrap_or(first);
        [from, to.unwrap_or(last.max(from.saturating_add(TIMELINE_MIN).unwrap_or(from)))]
    });
    let timeline = times.map(|times| timeline::of(&search, times)).transpose()?.unwrap_or_default();
    Ok(with_caveats(json!(timeline), &caveats))
}

pub fn connections(console: &Console, asked: &Asked) -> Result<Value> {
    let (offset, limit) = (asked.offset.unwrap_or(0), asked.limit.unwrap_or(PAGE_DEFAULT));
    let advice =
        format!("a page has 1 to {PAGE_MAX} connections, and begins within the first {OFFSET_MAX}: download them all");
    ensure!((1..=PAGE_MAX).contains(&limit) && offset <= OFFSET_MAX, Refusal(advice));
    let search = asked.search(console)?;
    let (page, more) = connections::page(&search, offset..offset + limit)?;
    let lines: Vec<_> = page.iter().map(connections::Connection::line).collect();
    Ok(with_caveats(json!({ "connections": lines, "more": more }), &search.caveats()))
}

/// Those that fill the most bins, where a covert channel would be.
pub fn histogram(console: &Console, asked: &Asked) -> Result<Value> {
    let (search, mut kept, mut count) = (asked.search(console)?, Vec::<Histogram>::new(), 0);
    histogram::each(&search, asked.shape()?, |found| {
        kept.insert(
            kept.partition_point(|other| (other.bins.len(), other.values) >= (found.bins.len(), found.values)),
            found,
        );
        kept.truncate(HISTOGRAMS_MAX);
        count += 1;
        Ok(())
    })?;
    Ok(with_caveats(json!({ "histograms": kept, "omitted": count - kept.len() }), &search.caveats()))
}

pub fn tree(console: &Console, asked: &Asked) -> Result<Value> {
    let process = given(&asked.pid).context(Refusal("give pid".to_owned()))?;
    let (process, mut search, mut trees) =
        (query::process(process).map_err(Refusal)?, asked.search(console)?, Vec::new());
    tree::of(&mut search, process, |tree| {
        ensure!(
            trees.len() < TREES_MAX,
            Refusal(format!("over {TREES_MAX} processes had that PID: give a host and PID@TIME"))
        );
        trees.push(tree);
        Ok(())
    })?;
    Ok(with_caveats(json!({ "trees": trees }), &search.caveats()))
}
