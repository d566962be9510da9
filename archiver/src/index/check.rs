//! `pidcap verify` derives the index's contents from the sealed files again, and compares them.
//! - Whatever could make a search omit or invent something is a problem. An index that is behind is not, and neither
//!   is a term that finds too much.
//! - An archiver may be writing, so transactions are short, and rows that have changed since `read_host` are passed over.

mod stretches;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::Result;
use pidcap_schemas::HostName;
use rayon::prelude::*;
use rusqlite::{Connection, OptionalExtension, Row, params};

use super::{
    backlog,
    database::{self, json, to_json},
    piece,
    skipped::SkippedLinks,
    terms::{Field, Word},
    update::{self, Evidence, PartialScan},
};
use crate::{
    contents::seals::Seals,
    seal::{
        audit::{Audit, Fault, Problem},
        keys::Signed,
        manifest::{ExpiredSpan, Link},
        verify::Report,
    },
    text::escape,
};
use stretches::StretchRow;

/// How many manifests' files are scanned in parallel.
const BATCH_LINKS: usize = 16;
const TERMS_PER_QUERY: usize = 200;
/// Further differences of one host are counted.
const DIFFERENCES_SHOWN_MAX: usize = 10;
const FILE_COLUMNS: &str = "id, link, stem, run, clock_offset, has_log";

#[derive(PartialEq)]
struct FileRow {
    id: i64,
    link: u64,
    stem: String,
    run: Option<String>,
    clock_offset_ns: i64,
    has_log: bool,
}

impl FileRow {
    fn read(row: &Row) -> rusqlite::Result<Self> {
        let (id, link, stem, run, clock_offset_ns, has_log): (_, i64, _, _, _, _) = row.try_into()?;
        Ok(Self { id, link: link as u64, stem, run, clock_offset_ns, has_log })
    }
}

/// One host's rows at one moment, without its blocks and terms.
pub struct IndexedHost {
    id: i64,
    head: Link,
    expired: Vec<ExpiredSpan>,
    skipped: Vec<SkippedLinks>,
    stretches: Vec<StretchRow>,
    /// By link.
    files: BTreeMap<u64, Vec<FileRow>>,
}

fn has_expired(spans: &[ExpiredSpan], link: u64) -> bool {
    spans.iter().any(|span| span.holds(link))
}

impl IndexedHost {
    fn read(database: &mut Connection, host: &HostName) -> Result<Option<Self>> {
        let reading = database.transaction()?;
        let select = "SELECT id, head, expired FROM hosts WHERE name = ?";
        let row = reading.query_row(select, [host.as_str()], |row| Ok((row.get(0)?, json(row, 1)?, json(row, 2)?)));
        let Some((id, head, expired)) = row.optional()? else { return Ok(None) };
        let mut files = BTreeMap::<_, Vec<_>>::new();
        let mut select = reading.prepare(&format!("SELECT {FILE_COLUMNS} FROM files WHERE host = ?"))?;
        for row in select.query_map([id], FileRow::read)? {
            let row = row?;
            files.entry(row.link).or_default().push(row);
        }
        let (skipped, stretches) = (SkippedLinks::select_all(&reading, id)?, StretchRow::select_all(&reading, id)?);
        Ok(Some(Self { id, head, expired, skipped, stretches, files }))
    }

    /// Searches ignore an index that is ahead of the chain, or of another one.
    fn is_of_chain(&self, audit: &Audit) -> bool {
        match audit.manifests.get(&self.head.link) {
            Some(signed) => signed.link == self.head,
            None => audit.manifests.range(self.head.link..).next().is_some(),
        }
    }

    /// Whether its expired spans are those of the latest record of expiry that it has taken in.
    fn has_true_expiry(&self, audit: &Audit) -> bool {
        let mut manifests = audit.manifests.range(..=self.head.link).rev();
        let record = manifests.find_map(|(link, signed)| Some((*link, signed.manifest.expiry()?)));
        let is_within_true_span = |span: &ExpiredSpan| {
            audit.expired.iter().any(|true_span| true_span.holds(span.first_link()) && true_span.holds(span.last.link))
        };
        // The record that it took in last may have expired itself since.
        let is_behind = audit.manifests.range(self.head.link + 1..).any(|(_, it)| it.manifest.expiry().is_some());
        match record {
            _ if is_behind => self.expired.iter().all(is_within_true_span),
            Some((_, expiry)) => to_json(&expiry.spans) == to_json(&self.expired),
            None => self.expired.is_empty(),
        }
    }

    /// Whether a search reaches that link through a skipped range, and so reads its files itself.
    fn is_skipped(&self, link: u64, audit: &Audit) -> bool {
        self.skipped.iter().filter(|range| range.contains(link) && range.last_link <= self.head.link).any(|range| {
            audit.manifests.get(&range.last_link).is_none_or(|last| {
                last.link.name == range.last_name && range.last_sha256.as_ref().is_none_or(|it| *it == last.link.sha256)
            })
        })
    }
}

/// Looks them up as a search does.
fn has_terms(database: &Connection, table: &str, id: i64, terms: &str) -> Result<bool> {
    let mut select = database.prepare_cached(&format!("SELECT 1 FROM {table}(?1) WHERE rowid BETWEEN ?2 AND ?2"))?;
    for terms in terms.split_whitespace().collect::<Vec<_>>().chunks(TERMS_PER_QUERY) {
        if !select.exists(params![terms.join(" AND "), id])? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Returns the first difference between a file's rows and `expected`.
fn compare_file(
    database: &mut Connection,
    host: &HostName,
    host_id: i64,
    row: &FileRow,
    expected: &Evidence,
) -> Result<Option<&'static str>> {
    let reading = database.transaction()?;
    let select = format!("SELECT {FILE_COLUMNS} FROM files WHERE id = ? AND host = ?");
    if reading.prepare_cached(&select)?.query_row([row.id, host_id], FileRow::read).optional()?.as_ref() != Some(row) {
        return Ok(None);
    }
    let Evidence { files, stretch, pieces, log_terms } = expected;
    let found = (database::minute_of(row.id), &row.stem, &row.run, row.clock_offset_ns, row.has_log);
    if found != (files.minute, &files.stem, &stretch.run, files.clock_offset_ns, files.has_log) {
        return Ok(Some("its name, minute, run, clock offset or connection log differs"));
    }
    if !has_terms(&reading, "fact_words", row.id, &log_terms.to_text(host))? {
        return Ok(Some("a process or a domain of its logs is not listed"));
    }
    let mut select =
        reading.prepare_cached("SELECT id, actors, strands, positions FROM pieces WHERE file = ? ORDER BY id")?;
    let mut rows = select.query([row.id])?;
    for piece in pieces {
        let Some(found) = rows.next()? else { return Ok(Some("a block of its packets is missing")) };
        let piece_id = found.get(0)?;
        let mut is_equal = database::minute_of(piece_id) == files.minute;
        for (column, packed) in (1..).zip([&piece.actors, &piece.strands, &piece.positions]) {
            is_equal &= piece::has_same_contents(found.get_ref(column)?.as_blob().unwrap_or_default(), packed);
        }
        if !is_equal {
            return Ok(Some("the processes, flows or positions of its packets differ"));
        }
        let terms = format!("{} {}", piece.terms, Word::Text(Field::Machine, host.as_str()));
        if !has_terms(&reading, "piece_words", piece_id, &terms)? {
            return Ok(Some("a term of its packets is not listed"));
        }
    }
    Ok(rows.next()?.map(|_| "it has a block of packets that the file lacks"))
}

pub struct IndexCheck {
    root: PathBuf,
    /// None if there is no index, or it is damaged.
    database: Option<Connection>,
    checked_count: usize,
    problems: Vec<String>,
    unproved: Vec<String>,
}

impl IndexCheck {
    pub fn open(root: &Path) -> Self {
        let (problems, unproved) = Default::default();
        let mut check = Self { root: root.to_owned(), database: None, checked_count: 0, problems, unproved };
        let opened = database::check_pages(root).and_then(|()| database::open_to_read(root));
        check.database = check.catch_error(opened);
        check
    }

    /// An error ends the check of the index, but not that of the files. Damage is a problem. Any other error, such as a
    /// lock timeout or a journal that cannot be rolled back on a read-only copy, leaves the index unproved.
    fn catch_error<T: Default>(&mut self, outcome: Result<T>) -> T {
        outcome.unwrap_or_else(|error| {
            if database::needs_rebuild(&error) {
                self.problems.push(format!("it is damaged ({error:#})"));
            } else {
                self.unproved.push(escape(format!("that the index matches the files: {error:#}").as_bytes()));
            }
            self.database = None;
            T::default()
        })
    }

    pub fn read_host(&mut self, host: &HostName) -> Option<IndexedHost> {
        let outcome = IndexedHost::read(self.database.as_mut()?, host);
        self.catch_error(outcome)
    }

    pub fn check_host(&mut self, host: &HostName, indexed: Option<IndexedHost>, audit: &Audit) {
        let Some(indexed) = indexed else { return };
        if !indexed.is_of_chain(audit) {
            let link = indexed.head.link;
            self.unproved.push(format!("that {host} is whole: the index has a link {link} that its chain lacks"));
            return;
        }
        let outcome = self.list_differences(host, &indexed, audit);
        let mut differences = self.catch_error(outcome);
        let omitted_count = differences.len().saturating_sub(DIFFERENCES_SHOWN_MAX);
        differences.truncate(DIFFERENCES_SHOWN_MAX);
        differences.extend((omitted_count > 0).then(|| format!("{host}: {omitted_count} more differences")));
        self.problems.extend(differences);
    }

    fn list_differences(&mut self, host: &HostName, indexed: &IndexedHost, audit: &Audit) -> Result<Vec<String>> {
        let Some(database) = &mut self.database else { return Ok(Vec::new()) };
        let seals = Seals::open(&self.root, None)?;
        let is_live = |link: u64| link <= indexed.head.link && !has_expired(&audit.expired, link);
        let manifests: Vec<_> = audit.manifests.values().filter(|signed| is_live(signed.link.link)).collect();
        let (mut differences, mut expected_stretches) = (Vec::new(), BTreeMap::new());
        for batch in manifests.chunks(BATCH_LINKS) {
            let read = |signed: &&Signed| update::read_evidence(&seals, host, &signed.manifest, PartialScan::default());
            for (Signed { manifest, link, .. }, evidence) in
                batch.iter().zip(batch.par_iter().map(read).collect::<Vec<_>>())
            {
                let mut evidence = match evidence {
                    Err(error) if backlog::is_transient(&error) => return Err(error),
                    // The audit has reported its files, or they have expired since.
                    Err(_) => continue,
                    Ok(evidence) => evidence,
                };
                let rows = indexed.files.get(&link.link).map(Vec::as_slice).unwrap_or_default();
                let is_skipped = indexed.is_skipped(link.link, audit);
                let difference = match (&mut evidence, rows) {
                    (None, []) => None,
                    (Some(_), []) if is_skipped => None,
                    (Some(_), []) => Some("it is not listed"),
                    (Some(evidence), [row]) if !is_skipped => {
                        let is_first =
                            manifest.previous.as_ref().is_some_and(|it| has_expired(&indexed.expired, it.link));
                        // Which of its processes were new when it was indexed can no longer be told.
                        if evidence.log_terms.lacks_previous && !is_first {
                            evidence.log_terms.processes.clear();
                        }
                        self.checked_count += 1;
                        compare_file(database, host, indexed.id, row, evidence)?
                    }
                    _ => Some("it is listed too often"),
                };
                differences.extend(difference.map(|what| format!("{host}/{}: {what}", link.name.display())));
                expected_stretches.insert(link.link, evidence.filter(|_| !is_skipped).map(|evidence| evidence.stretch));
            }
        }
        // Searches take rows of any link up to the head, and no chain has a link 0.
        differences.extend(indexed.files.contains_key(&0).then(|| format!("{host}: it lists a file that has no link")));
        differences.extend(
            (audit.problems.is_empty() && !indexed.has_true_expiry(audit))
                .then(|| format!("{host}: its expired links differ")),
        );
        let links =
            stretches::list_differing_links(&indexed.stretches, &expected_stretches, &audit.expired, indexed.head.link);
        differences.extend(
            links.into_iter().map(|link| format!("{host}: its coverage, loss or policy at link {link} differs")),
        );
        Ok(differences)
    }

    pub fn add_to(self, report: &mut Report) {
        let path = database::path(Path::new(""));
        report.problems.extend(self.problems.into_iter().map(|difference| Problem {
            path: path.clone(),
            fault: Fault::Changed,
            detail: format!("{difference}: run pidcap index --rebuild"),
        }));
        report.unproved.extend(self.unproved);
        let count = self.checked_count;
        report
            .summary
            .extend(self.database.map(|_| format!("the index: compared with the files of {count} manifests")));
    }
}
