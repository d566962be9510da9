//! Consecutive links of a chain that failed the check against their seals. The index stores only the range, and each
//! search checks it again, so restoring the files from a backup is enough to make them searchable.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use pidcap_schemas::HostName;
use rusqlite::{Connection, Transaction, params};
use serde::{Deserialize, Serialize};

use super::database::{json, to_json};
use crate::{
    contents::seals::Seals,
    coverage::Stretch,
    seal::{
        keys::Signed,
        manifest::{ExpiredSpan, Link, Manifest},
    },
    text::escape,
    times::{MINUTE_NS, Period, minute_of, utc},
};

#[derive(Clone, Serialize, Deserialize)]
pub struct SkippedLinks {
    pub first_link: u64,
    pub last_link: u64,
    /// The manifest of `last_link`, relative to the host's directory.
    pub last_name: PathBuf,
    pub last_sha256: Option<String>,
    /// The time that they cover. For unreadable manifests it is estimated from `last_name` and the adjacent links.
    pub times: [Timestamp; 2],
}

/// What a search found when it checked a range again.
pub struct Recheck {
    /// The manifests that pass now, from the range's end backwards.
    pub links: Vec<(Manifest, Link)>,
    /// The first that does not, with the cause. Escaped.
    pub fault: Option<String>,
}

/// The minute in a name of the form `HOST_MINUTE_PART.EXTENSION`.
pub fn parse_minute(name: &std::path::Path) -> Option<u64> {
    Some(minute_of(name.file_name()?.to_str()?.rsplit('_').nth(1)?.parse().ok()?))
}

impl SkippedLinks {
    pub fn new(first_link: u64, last: &Link, times: [Timestamp; 2]) -> Self {
        let last_sha256 = Some(last.sha256.clone());
        Self { first_link, last_link: last.link, last_name: last.name.clone(), last_sha256, times }
    }

    /// For manifests that cannot be read. `readable` has the times that the other links cover, by link.
    pub fn between(first_link: u64, last: &Link, readable: &BTreeMap<u64, [Timestamp; 2]>) -> Self {
        let before = readable.range(..first_link).next_back().map_or(Timestamp::MIN, |(_, [_, to])| *to);
        let after = readable.range(last.link..).next().map_or(Timestamp::MAX, |(_, [from, _])| *from);
        let adjacent = [before.min(after), before.max(after)];
        let named = parse_minute(&last.name).map(|minute| [minute, minute + 1].map(|it| utc(it * MINUTE_NS)));
        let times = match named {
            Some(named) if first_link == last.link => named,
            Some([from, to]) => [from.min(adjacent[0]), to.max(adjacent[1])],
            None => adjacent,
        };
        Self::new(first_link, last, times)
    }

    pub fn contains(&self, link: u64) -> bool {
        (self.first_link..=self.last_link).contains(&link)
    }

    pub fn overlaps(&self, period: Period) -> bool {
        Stretch { from: self.times[0], to: self.times[1], ..Stretch::default() }.is_within(period)
    }

    pub fn recheck(&self, seals: &Seals, host: &HostName, expired: &[ExpiredSpan]) -> Recheck {
        let to_next = |link: Link| (link.link, link.name, Some(link.sha256));
        let mut links = Vec::new();
        let mut next = Some((self.last_link, self.last_name.clone(), self.last_sha256.clone()));
        while let Some((link, name, sha256)) = next.take().filter(|(link, ..)| *link >= self.first_link) {
            if let Some(span) = expired.iter().find(|span| span.holds(link)) {
                next = span.previous.clone().map(to_next);
                continue;
            }
            let open = || -> Result<Signed> {
                let signed = seals.open_manifest(host, &name)?;
                let is_expected = signed.link.link == link && sha256.is_none_or(|it| it == signed.link.sha256);
                ensure!(is_expected, "its manifest has been replaced");
                Ok(signed)
            };
            match open() {
                Ok(Signed { manifest, link, .. }) => {
                    next = manifest.previous.clone().map(to_next);
                    links.push((manifest, link));
                }
                Err(error) => {
                    let range = match self.first_link {
                        first if first == link => format!("link {link}"),
                        first => format!("links {first} to {link}"),
                    };
                    let fault = format!("{} ({range}): {error:#}", name.display());
                    return Recheck { links, fault: Some(escape(fault.as_bytes())) };
                }
            }
        }
        Recheck { links, fault: None }
    }

    pub fn insert(&self, writing: &Transaction, host_id: i64) -> Result<()> {
        let row = params![host_id, self.first_link as i64, self.last_link as i64, to_json(self)];
        writing.prepare_cached("INSERT INTO skipped VALUES (?, ?, ?, ?)")?.execute(row)?;
        Ok(())
    }

    pub fn select_all(database: &Connection, host_id: i64) -> Result<Vec<Self>> {
        // An index that 0.4.0 wrote gets the table when it is next opened for writing.
        if !database.table_exists(None, "skipped")? {
            return Ok(Vec::new());
        }
        let mut select = database.prepare_cached("SELECT links FROM skipped WHERE host = ?")?;
        Ok(select.query_map([host_id], |row| json(row, 0))?.collect::<Result<_, _>>()?)
    }
}
