//! Adds sealed files to the index, and takes expired ones out. Files are read first, so that the lock is held briefly.

use anyhow::Result;
use foldhash::HashSet;
use jiff::Timestamp;
use pidcap_schemas::HostName;
use rusqlite::{Connection, OptionalExtension, Transaction, TransactionBehavior, params};
use sha2::Sha256;

use super::{
    backlog::{self, Files},
    database::{self, first_id, json, to_json},
    piece::{Builder, Piece},
    skipped::SkippedLinks,
    terms::{self, Field, Word},
};
use crate::{
    contents::{CONNECTIONS, PACKETS, PROCESSES, facts, log, scanner::Scanner, seals::Seals},
    coverage::Stretch,
    disk,
    seal::manifest::{self, ExpiredSpan, Link, Manifest},
    times::{MINUTE_NS, utc},
};

pub struct Evidence {
    pub files: Files,
    pub stretch: Stretch,
    pub pieces: Vec<Piece>,
    pub log_terms: LogTerms,
}

pub struct Entry {
    link: Link,
    evidence: Option<Evidence>,
    expired: Option<Vec<ExpiredSpan>>,
    /// This link if one of its files failed its check, and unreadable links before it.
    pub skipped: Vec<SkippedLinks>,
    run: Option<String>,
}

pub struct Update {
    pub host: HostName,
    /// The host's last link in the index, when the entries were chosen.
    pub after: u64,
    pub entries: Vec<Entry>,
}

/// The state after the start of a packet file was read while it was being written.
pub struct PartialScan {
    pub scanner: Scanner,
    pub hash: Sha256,
    pub builder: Builder,
}

impl Default for PartialScan {
    fn default() -> Self {
        Self { scanner: Scanner::default(), hash: Sha256::default(), builder: Builder::with_terms() }
    }
}

/// The terms under which one manifest's logs are listed.
#[derive(Default)]
pub struct LogTerms {
    pub processes: HashSet<Word<'static>>,
    pub domains: HashSet<Word<'static>>,
    /// The previous link could not be read, so `processes` has those that it repeats too.
    pub lacks_previous: bool,
}

impl LogTerms {
    pub fn to_text(&self, host: &HostName) -> String {
        let machine = Word::Text(Field::Machine, host.as_str());
        let has_terms = !self.processes.is_empty() || !self.domains.is_empty();
        terms::joined(self.processes.iter().chain(&self.domains).copied().chain(has_terms.then_some(machine)), " ")
    }
}

type FactKey = (Option<u32>, Option<Timestamp>, Option<String>);

fn read_fact_keys(seals: &Seals, host: &HostName, link: &Link) -> Result<HashSet<FactKey>> {
    let mut keys = HashSet::default();
    if let Some(files) = Files::of(&seals.open_link(host, link)?.manifest).filter(|files| files.has_facts) {
        let log = seals.find_file(host, &files.stem, PROCESSES)?;
        facts::each_in_file(&log, |fact| keys.extend([(fact.pid, fact.start, fact.id)]))?;
    }
    Ok(keys)
}

/// Each minute repeats all standing processes. Only the first of consecutive files is listed under them.
fn inspect(
    seals: &Seals,
    host: &HostName,
    files: &Files,
    previous: Option<&Link>,
    stretch: &mut Stretch,
) -> Result<LogTerms> {
    let listed = previous.map(|previous| read_fact_keys(seals, host, previous)).transpose();
    let mut log_terms = LogTerms { lacks_previous: listed.is_err(), ..LogTerms::default() };
    let listed = listed.ok().flatten().unwrap_or_default();
    files.inspect(seals, host, stretch, |fact| {
        if !listed.contains(&(fact.pid, fact.start, fact.id)) {
            log_terms.processes.extend(fact.pid.map(Word::Pid).into_iter().chain(fact.ppid.map(Word::ParentPid)));
        }
    })?;
    if files.has_log {
        let mut domains = HashSet::default();
        seals.read_file(host, &files.stem, CONNECTIONS, |file| {
            log::each_in_file(file, |record| domains.extend(log::domains(&record)))
        })?;
        log_terms.domains.extend(domains.iter().flat_map(|domain| terms::of_domains(domain)));
    }
    Ok(log_terms)
}

/// Reads a manifest's files and checks them against it. None if it has no files.
pub fn read_evidence(
    seals: &Seals,
    host: &HostName,
    manifest: &Manifest,
    PartialScan { scanner, hash, mut builder }: PartialScan,
) -> Result<Option<Evidence>> {
    let Some((files, mut stretch)) = Files::of(manifest).zip(Stretch::of(manifest)) else { return Ok(None) };
    let log_terms = inspect(seals, host, &files, manifest.previous.as_ref(), &mut stretch)?;
    if files.has_packets {
        disk::drop_from_cache(&seals.read_file(host, &files.stem, PACKETS, |file| {
            file.scan_packets(scanner, hash, |packet| builder.add(packet))
        })?);
    }
    Ok(Some(Evidence { files, stretch, pieces: builder.take_pieces(), log_terms }))
}

/// Nothing of a link is indexed unless all its files pass their checks.
pub fn prepare(
    seals: &Seals,
    host: &HostName,
    (manifest, link): &(Manifest, Link),
    begun: PartialScan,
) -> Result<Entry> {
    let (evidence, skipped) = match read_evidence(seals, host, manifest, begun) {
        Ok(evidence) => (evidence, Vec::new()),
        Err(error) if backlog::is_transient(&error) => return Err(error),
        Err(_) => (None, vec![SkippedLinks::new(link.link, link, manifest.covered().unwrap_or_default())]),
    };
    let expired = manifest.expiry().map(|expiry| expiry.spans.clone());
    let run = manifest.capture().map(|capture| capture.run.clone());
    Ok(Entry { link: link.clone(), evidence, expired, skipped, run })
}

/// `also` runs first, in the same transaction.
pub fn commit(
    seals: &Seals,
    database: &mut Connection,
    updates: Vec<Update>,
    also: impl FnOnce(&Transaction) -> Result<()>,
) -> Result<()> {
    let writing = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
    also(&writing)?;
    for Update { host, after, entries } in updates {
        let mut select = writing.prepare_cached("SELECT head FROM hosts WHERE name = ?")?;
        let indexed: Option<Link> = select.query_row([host.as_str()], |row| json(row, 0)).optional()?;
        let indexed = indexed.map_or(0, |head| head.link);
        // Another writer may have got further meanwhile, or have emptied the index.
        for entry in entries.into_iter().filter(|entry| after <= indexed && entry.link.link > indexed) {
            add(seals, &writing, &host, entry)?;
        }
    }
    let superseded = "DELETE FROM tails WHERE EXISTS (SELECT 1 FROM hosts JOIN files ON files.host = hosts.id
        WHERE hosts.name = tails.host AND files.link > tails.after_link AND files.run = tails.run)";
    writing.prepare_cached(superseded)?.execute([])?;
    Ok(writing.commit()?)
}

fn next_id(writing: &Transaction, table: &str, minute: u64) -> Result<i64> {
    let mut select = writing.prepare_cached(&format!("SELECT max(id) FROM {table} WHERE id BETWEEN ? AND ?"))?;
    let last: Option<i64> = select.query_row([first_id(minute), first_id(minute + 1) - 1], |row| row.get(0))?;
    Ok(last.map_or(first_id(minute), |last| last + 1))
}

fn add(seals: &Seals, writing: &Transaction, host: &HostName, entry: Entry) -> Result<()> {
    let advance = "INSERT INTO hosts (name, head) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET head = ?2 RETURNING id";
    let host_id: i64 =
        writing.prepare_cached(advance)?.query_row([host.as_str(), &to_json(&entry.link)], |row| row.get(0))?;
    entry.skipped.iter().try_for_each(|skipped| skipped.insert(writing, host_id))?;
    if entry.evidence.is_none() {
        // A skipped link has no row in `files` to supersede its tail.
        let delete = "DELETE FROM tails WHERE host = ? AND run = ? AND after_link < ?";
        writing.execute(delete, params![host.as_str(), entry.run, entry.link.link as i64])?;
    }
    if let Some(spans) = entry.expired {
        writing.execute("UPDATE hosts SET expired = ? WHERE id = ?", params![to_json(&spans), host_id])?;
        spans.iter().try_for_each(|span| expire(seals, writing, (host, host_id), span))?;
    }
    let Some(Evidence { files, stretch, pieces, log_terms }) = entry.evidence else { return Ok(()) };
    let (link, file) = (entry.link.link as i64, next_id(writing, "files", files.minute)?);
    let row = params![file, host_id, link, files.stem, stretch.run, files.clock_offset_ns, files.has_log];
    writing.prepare_cached("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, ?)")?.execute(row)?;
    list_facts(writing, file, &log_terms.to_text(host))?;
    for (Piece { actors, strands, positions, terms }, id) in
        pieces.iter().zip(next_id(writing, "pieces", files.minute)?..)
    {
        let row = params![id, file, actors, strands, positions];
        writing.prepare_cached("INSERT INTO pieces VALUES (?, ?, ?, ?, ?)")?.execute(row)?;
        let words = format!("{terms} {}", Word::Text(Field::Machine, host.as_str()));
        writing.prepare_cached("INSERT INTO piece_words (rowid, words) VALUES (?, ?)")?.execute(params![id, words])?;
    }
    add_stretch(writing, host_id, link, stretch)
}

fn list_facts(writing: &Transaction, file: i64, words: &str) -> Result<()> {
    if !words.is_empty() {
        writing.prepare_cached("INSERT INTO fact_words (rowid, words) VALUES (?, ?)")?.execute(params![file, words])?;
    }
    Ok(())
}

/// Uneventful minutes share a row, so that the caveats of a month are as quick to state as those of an hour.
fn add_stretch(writing: &Transaction, host: i64, link: i64, stretch: Stretch) -> Result<()> {
    let mut select = writing.prepare_cached("SELECT rowid, stretch FROM stretches WHERE host = ? AND to_s = ?")?;
    let ending_there = select.query_map([host, stretch.from.as_second()], |row| Ok((row.get(0)?, json(row, 1)?)))?;
    let ending_there: Vec<(i64, Stretch)> = ending_there.collect::<Result<_, _>>()?;
    let to_s = stretch.to.as_second();
    match ending_there.iter().rev().find_map(|(id, before)| Some((id, before.joined(&stretch)?))) {
        Some((id, joined)) => writing
            .prepare_cached("UPDATE stretches SET last_link = ?, to_s = ?, stretch = ? WHERE rowid = ?")?
            .execute(params![link, to_s, to_json(&joined), id])?,
        None => writing.prepare_cached("INSERT INTO stretches VALUES (?, ?, ?, ?, ?)")?.execute(params![
            host,
            link,
            link,
            to_s,
            to_json(&stretch)
        ])?,
    };
    Ok(())
}

fn remove_links(writing: &Transaction, host: i64, first: i64, last: i64) -> Result<()> {
    let files = "SELECT id FROM files WHERE host = ?1 AND link BETWEEN ?2 AND ?3";
    for statement in [
        format!("DELETE FROM piece_words WHERE rowid IN (SELECT id FROM pieces WHERE file IN ({files}))"),
        format!("DELETE FROM pieces WHERE file IN ({files})"),
        format!("DELETE FROM fact_words WHERE rowid IN ({files})"),
        format!("DELETE FROM files WHERE id IN ({files})"),
        "DELETE FROM stretches WHERE host = ?1 AND first_link >= ?2 AND last_link <= ?3".to_owned(),
        "DELETE FROM skipped WHERE host = ?1 AND first_link >= ?2 AND last_link <= ?3".to_owned(),
    ] {
        writing.prepare_cached(&statement)?.execute([host, first, last])?;
    }
    writing.pragma_query(None, "incremental_vacuum", |_| Ok(()))?;
    Ok(())
}

fn expire(seals: &Seals, writing: &Transaction, (host, host_id): (&HostName, i64), span: &ExpiredSpan) -> Result<()> {
    remove_links(writing, host_id, span.first_link() as i64, span.last.link as i64)?;
    // The file that follows is now the first of consecutive ones.
    let link = span.last.link + 1;
    let select = "SELECT id, stem, has_log FROM files WHERE host = ? AND link = ? AND run NOT NULL";
    let next = writing.query_row(select, [host_id, link as i64], |row| row.try_into());
    let Some((file, stem, has_log)) = next.optional()? else { return Ok(()) };
    let minute = database::minute_of(file);
    let files = Files { stem, minute, clock_offset_ns: 0, has_packets: false, has_facts: true, has_log };
    match inspect(seals, host, &files, None, &mut Stretch::default()) {
        Ok(log_terms) => {
            writing.execute("DELETE FROM fact_words WHERE rowid = ?", [file])?;
            list_facts(writing, file, &log_terms.to_text(host))
        }
        Err(error) if backlog::is_transient(&error) => Err(error),
        Err(_) => {
            remove_links(writing, host_id, link as i64, link as i64)?;
            let last_name = format!("{}.{}", files.stem, manifest::EXTENSION).into();
            let times = [minute, minute + 1].map(|minute| utc(minute * MINUTE_NS));
            SkippedLinks { first_link: link, last_link: link, last_name, last_sha256: None, times }
                .insert(writing, host_id)
        }
    }
}

pub fn forget_host(database: &mut Connection, host: &HostName) -> Result<()> {
    let writing = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let delete = "DELETE FROM hosts WHERE name = ? RETURNING id";
    if let Some(id) = writing.query_row(delete, [host.as_str()], |row| row.get(0)).optional()? {
        remove_links(&writing, id, 0, i64::MAX)?;
        writing.execute("DELETE FROM tails WHERE host = ?", [host.as_str()])?;
    }
    Ok(writing.commit()?)
}
