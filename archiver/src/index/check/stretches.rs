//! Compares the index's coverage rows with the manifests. One row may join many links of a run, and keeps its start
//! when the first of them expire.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use jiff::Timestamp;
use rusqlite::{Connection, Row};

use crate::{coverage::Stretch, index::database::json, seal::manifest::ExpiredSpan};

pub struct StretchRow {
    first_link: u64,
    last_link: u64,
    to_s: i64,
    stretch: Stretch,
}

impl StretchRow {
    pub fn select_all(database: &Connection, host_id: i64) -> Result<Vec<Self>> {
        let read = |row: &Row| {
            let (first_link, last_link) = (row.get::<_, i64>(0)? as u64, row.get::<_, i64>(1)? as u64);
            Ok(Self { first_link, last_link, to_s: row.get(2)?, stretch: json(row, 3)? })
        };
        let mut select =
            database.prepare("SELECT first_link, last_link, to_s, stretch FROM stretches WHERE host = ?")?;
        Ok(select.query_map([host_id], read)?.collect::<Result<_, _>>()?)
    }

    fn includes(&self, member: &Stretch) -> bool {
        let Stretch { from, to, then, heard, .. } = self.stretch;
        from <= member.from && member.to <= to && self.stretch == Stretch { from, to, then, heard, ..member.clone() }
    }

    /// Whether `members`, with the time that has expired, account for all that it states.
    fn is_explained_by(&self, members: &[&Stretch], expired: &[ExpiredSpan]) -> bool {
        let retired = expired.iter().filter_map(|span| span.covered);
        let mut intervals: Vec<[Timestamp; 2]> = members.iter().map(|it| [it.from, it.to]).chain(retired).collect();
        intervals.sort();
        let extend = |end: Timestamp, &[from, to]: &[Timestamp; 2]| if from <= end { end.max(to) } else { end };
        let has_no_gap = intervals.iter().fold(self.stretch.from, extend) >= self.stretch.to;
        let has_true_end = super::has_expired(expired, self.last_link)
            || members
                .last()
                .is_some_and(|last| self.stretch == Stretch { from: self.stretch.from, ..(*last).clone() });
        has_no_gap && has_true_end && self.to_s == self.stretch.to.as_second()
    }
}

/// `expected` has each unexpired link up to `head_link` whose files could be read, with None if it needs no row.
pub fn list_differing_links(
    rows: &[StretchRow],
    expected: &BTreeMap<u64, Option<Stretch>>,
    expired: &[ExpiredSpan],
    head_link: u64,
) -> BTreeSet<u64> {
    let mut unmatched: BTreeSet<_> = expected.iter().filter(|(_, it)| it.is_some()).map(|(link, _)| *link).collect();
    let mut differing = BTreeSet::new();
    for row in rows {
        if !(1..=row.last_link).contains(&row.first_link) || row.last_link > head_link {
            differing.insert(row.first_link);
            continue;
        }
        let links = row.first_link..=row.last_link;
        let candidates = expected.range(links.clone()).filter_map(|(link, stretch)| Some((link, stretch.as_ref()?)));
        let members = candidates.filter(|(link, stretch)| row.includes(stretch) && unmatched.remove(link));
        let members: Vec<_> = members.map(|(_, stretch)| stretch).collect();
        let is_checkable =
            links.into_iter().all(|link| expected.contains_key(&link) || super::has_expired(expired, link));
        if is_checkable && !row.is_explained_by(&members, expired) {
            differing.insert(row.first_link);
        }
    }
    &differing | &unmatched
}
