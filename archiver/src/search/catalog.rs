//! What an archive holds at one moment: the index, the sealed files that it lacks, and the unsealed ones.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Mutex,
};

use anyhow::{Context, Result, bail, ensure};
use pidcap_schemas::HostName;
use rayon::prelude::*;
use rusqlite::{Connection, Row, params};

use super::{SearchOptions, deadline::Deadline};
use crate::{
    contents::{
        self, PACKETS,
        actor::Actor,
        seals::{Seals, describe_unusable},
    },
    coverage::Stretch,
    index::{
        DAMAGED,
        backlog::{self, Backlog, Files},
        database::{self, first_id, json},
        follower::Tail,
        piece::Piece,
        skipped::{Recheck, SkippedLinks},
        terms::{self, Field, Word},
    },
    query::Known,
    seal::{
        chain,
        manifest::{ExpiredSpan, Link},
    },
    times::{MINUTE_NS, Period, minute_of},
};

const FILE: &str = "files.id, name, link, stem, clock_offset";

/// How much of each piece is to be read.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Detail {
    Nothing,
    Actors,
    Everything,
}

#[derive(Clone)]
pub struct File {
    pub host: HostName,
    pub stem: String,
    pub minute: u64,
    pub clock_offset_ns: i64,
    /// If it is not sealed: how much of it is known to have been written.
    pub unsealed_bytes: Option<u64>,
    /// Those that may matter. None if the index does not have it.
    pub pieces: Option<Vec<Piece>>,
}

impl File {
    pub fn unindexed(host: &HostName, files: &Files) -> Self {
        let Files { stem, minute, clock_offset_ns, .. } = files.clone();
        Self { host: host.clone(), stem, minute, clock_offset_ns, unsealed_bytes: None, pieces: None }
    }

    /// Of all its packets, or of those that have these comments.
    pub fn known<'a>(&'a self, actor: Option<&'a Actor>) -> Known<'a> {
        let times_ns = [self.minute * MINUTE_NS, (self.minute + 1) * MINUTE_NS - 1];
        Known { host: &self.host, times_ns, actor: actor.map(|actor| (actor, self.clock_offset_ns)), flow: None }
    }

    pub fn path(&self, root: &Path) -> PathBuf {
        contents::path(root, &self.host, &self.stem, PACKETS)
    }
}

pub struct Unsealed {
    pub tail: Tail,
    after_link: u64,
    pub pieces: Vec<Piece>,
    /// Packed lines.
    pub facts: Vec<Vec<u8>>,
    pub log: Vec<Vec<u8>>,
}

#[derive(Default)]
pub struct Host {
    indexed: Option<Link>,
    pub head: Option<Link>,
    pub expired: Vec<ExpiredSpan>,
    /// The index has yet to hear of some of that.
    has_new_expiry: bool,
    /// Those within the period, and their neighbours.
    pub stretches: Vec<Stretch>,
    /// The first and last link of each of those that are from the index.
    stretch_links: Vec<[u64; 2]>,
    /// The links that the index has passed over.
    skipped: Vec<SkippedLinks>,
    pub unindexed: Vec<Files>,
    /// Indices into `unindexed` of the files whose capture policy was read for the notes.
    inspected: Vec<usize>,
    /// Files that failed their checks and lie outside the period, each with the cause. The notes list them.
    faults: Mutex<BTreeSet<String>>,
    pub unsealed: Vec<Unsealed>,
}

pub struct Catalog {
    pub seals: Seals,
    pub deadline: Deadline,
    pub period: Period,
    pub hosts: BTreeMap<HostName, Host>,
    /// With its schema's version, which changes when it is emptied.
    database: Option<(Mutex<Connection>, i64)>,
}

fn schema_version(database: &Connection) -> rusqlite::Result<i64> {
    database.pragma_query_value(None, "schema_version", |row| row.get(0))
}

fn piece(row: &Row, first: usize, detail: Detail) -> rusqlite::Result<Piece> {
    let blob = |column, least| if detail >= least { row.get(first + column) } else { Ok(Vec::new()) };
    let [actors, strands, positions] =
        [blob(0, Detail::Actors), blob(1, Detail::Everything), blob(2, Detail::Everything)];
    Ok(Piece { actors: actors?, strands: strands?, positions: positions?, terms: String::new() })
}

impl Host {
    fn read_stretches(&mut self, database: &Connection, id: i64, period: Period) -> Result<()> {
        let mut select = database.prepare_cached(
            "SELECT stretch, first_link, last_link FROM stretches WHERE host = ?1
             AND to_s >= coalesce((SELECT max(to_s) FROM stretches WHERE host = ?1 AND to_s < ?2), 0) ORDER BY last_link",
        )?;
        let mut rows = select.query([id, period.start().as_second()])?;
        while let Some(row) = rows.next()? {
            self.stretches.push(json(row, 0)?);
            self.stretch_links.push([row.get::<_, i64>(1)? as u64, row.get::<_, i64>(2)? as u64]);
        }
        Ok(())
    }

    /// One of the index's stretches may be many minutes, of which some have expired.
    fn trim_stretches(&mut self) {
        let trimmed = self.stretches.drain(..).zip(&self.stretch_links).filter_map(|(stretch, &[first, last])| {
            match self.expired.iter().find(|span| span.holds(first)) {
                Some(span) if span.holds(last) => None,
                span => Some(Stretch {
                    from: span
                        .and_then(|it| it.covered)
                        .map_or(stretch.from, |[_, to]| to.min(stretch.to).max(stretch.from)),
                    ..stretch
                }),
            }
        });
        self.stretches = trimmed.collect();
    }

    pub fn add_fault(&self, fault: String) {
        self.faults.lock().expect("no holder of this lock panics").insert(fault);
    }

    pub fn list_faults(&self) -> BTreeSet<String> {
        self.faults.lock().expect("no holder of this lock panics").clone()
    }

    /// After the index has been read, so that nothing can pass from the one to the other unseen.
    fn read_backlog(&mut self, seals: &Seals, host: &HostName, period: Period, deadline: Deadline) -> Result<()> {
        let Backlog { mut links, skipped, lacks_head, continues } =
            backlog::after(seals, host, self.indexed.as_ref(), deadline)?;
        if !continues {
            *self = Self::default();
        }
        if lacks_head {
            self.add_fault(format!("{}/{host}.json, the record of the chain's head", chain::FOLDER));
        }
        // Otherwise an answer from the index alone would never meet a signature.
        if let Some(indexed) = self.indexed.as_ref().filter(|_| seals.has_trusted_keys() && links.is_empty()) {
            let path = seals.root.join(host.as_str()).join(&indexed.name);
            seals.open_link(host, indexed).with_context(|| describe_unusable(&path))?;
        }
        self.head = links.last().map(|(_, link)| link).or(self.indexed.as_ref()).cloned();
        if let Some(expiry) = links.iter().rev().find_map(|(manifest, _)| manifest.expiry()) {
            (self.expired, self.has_new_expiry) = (expiry.spans.clone(), true);
        }
        self.trim_stretches();
        for range in self.skipped.iter().chain(&skipped) {
            let Recheck { links: readable, fault } = range.recheck(seals, host, &self.expired);
            links.extend(readable);
            match fault {
                Some(fault) if range.overlaps(period) => bail!("cannot use {host}/{fault} (run pidcap verify)"),
                Some(fault) => self.add_fault(fault),
                None => {}
            }
        }
        links.sort_by_key(|(_, link)| link.link);
        for (manifest, link) in links.iter().filter(|(_, link)| !self.expired.iter().any(|span| span.holds(link.link)))
        {
            let Some((files, mut stretch)) = Files::of(manifest).zip(Stretch::of(manifest)) else { continue };
            if stretch.is_within(period) {
                deadline.check()?;
                files.inspect(seals, host, &mut stretch, drop)?;
                self.inspected.push(self.unindexed.len());
            }
            self.unsealed.retain(|open| open.tail.stretch.run != stretch.run || link.link <= open.after_link);
            self.stretches.push(stretch);
            self.unindexed.push(files);
        }
        self.stretches.extend(self.unsealed.iter().map(|open| open.tail.stretch.clone()));
        Ok(())
    }

    fn has_indexed(&self, link: u64) -> bool {
        self.indexed.as_ref().is_some_and(|head| link <= head.link) && !self.expired.iter().any(|span| span.holds(link))
    }
}

impl Catalog {
    /// Of these hosts, and of the period as far as coverage goes.
    pub fn open(root: &Path, hosts: Vec<HostName>, period: Period, options: &SearchOptions) -> Result<Self> {
        let hosts = hosts.into_iter().map(|host| (host, Host::default())).collect();
        let (seals, deadline) = (Seals::open(root, options.trusted_keys.as_deref())?, options.deadline);
        let mut catalog = Self { seals, deadline, period, hosts, database: None };
        if options.use_index {
            let advice =
                || format!("cannot read {:?}: run pidcap index --rebuild, or give --no-index", database::path(root));
            catalog.read_index(period).with_context(advice)?;
        }
        let seals = &catalog.seals;
        catalog.hosts.par_iter_mut().try_for_each(|(name, host)| host.read_backlog(seals, name, period, deadline))?;
        Ok(catalog)
    }

    pub fn has_index(&self) -> bool {
        self.database.is_some()
    }

    fn read_index(&mut self, period: Period) -> Result<()> {
        let Some(mut database) = database::open_to_read(&self.seals.root)? else { return Ok(()) };
        let reading = database.transaction()?;
        for (name, host) in &mut self.hosts {
            let mut select = reading.prepare_cached("SELECT id, head, expired FROM hosts WHERE name = ?")?;
            if let Some(row) = select.query([name.as_str()])?.next()? {
                (host.indexed, host.expired) = (json(row, 1)?, json(row, 2)?);
                host.read_stretches(&reading, row.get(0)?, period)?;
                host.skipped = SkippedLinks::select_all(&reading, row.get(0)?)?;
            }
            let mut select = reading.prepare_cached("SELECT serial, after_link, tail FROM tails WHERE host = ?")?;
            let mut tails = select.query([name.as_str()])?;
            while let Some(row) = tails.next()? {
                let (tail, after_link) = (json(row, 2)?, row.get::<_, i64>(1)? as u64);
                let mut open = Unsealed { tail, after_link, pieces: Vec::new(), facts: Vec::new(), log: Vec::new() };
                let select =
                    "SELECT facts, log, actors, strands, positions FROM growth WHERE serial = ? ORDER BY rowid";
                let mut select = reading.prepare_cached(select)?;
                let mut growth = select.query([row.get::<_, i64>(0)?])?;
                while let Some(row) = growth.next()? {
                    let lines: [Option<Vec<u8>>; 2] = [row.get(0)?, row.get(1)?];
                    open.pieces.extend((lines == [None, None]).then(|| piece(row, 2, Detail::Everything)).transpose()?);
                    [&mut open.facts, &mut open.log].into_iter().zip(lines).for_each(|(all, more)| all.extend(more));
                }
                host.unsealed.push(open);
            }
        }
        let version = schema_version(&reading)?;
        drop(reading);
        self.database = Some((database.into(), version));
        Ok(())
    }

    /// Those that are not among the index's sealed files.
    pub fn recent_files(&self) -> impl Iterator<Item = File> {
        self.hosts.iter().flat_map(|(name, host)| {
            let sealed =
                host.unindexed.iter().filter(|files| files.has_packets).map(|files| File::unindexed(name, files));
            sealed.chain(host.unsealed.iter().filter_map(|Unsealed { tail, pieces, .. }| {
                Some(File {
                    host: name.clone(),
                    stem: tail.stem.clone()?,
                    minute: minute_of(tail.stretch.from),
                    clock_offset_ns: tail.clock_offset_ns,
                    unsealed_bytes: Some(tail.bytes),
                    pieces: Some(pieces.clone()),
                })
            }))
        })
    }

    /// The unindexed packet files whose headers the notes depend on.
    pub fn list_inspected_files(&self) -> impl Iterator<Item = File> {
        self.hosts.iter().flat_map(|(name, host)| {
            let inspected = host.inspected.iter().map(|&index| &host.unindexed[index]);
            inspected.filter(|files| files.has_packets).map(|files| File::unindexed(name, files))
        })
    }

    /// Hands over rows that begin with `FILE`, until `take` says no more.
    fn select(
        &self,
        statement: &str,
        values: &[&dyn rusqlite::ToSql],
        mut take: impl FnMut(File, &Row) -> Result<bool>,
    ) -> Result<()> {
        let Some((database, version)) = &self.database else { return Ok(()) };
        let mut database = database.lock().expect("no holder of this lock panics");
        let mut read = || {
            let reading = database.transaction()?;
            ensure!(schema_version(&reading)? == *version, "the index is being built again: repeat this");
            let mut select = reading.prepare_cached(statement)?;
            let mut rows = select.query(values)?;
            while let Some(row) = rows.next()? {
                self.deadline.check()?;
                let (host, link) = (database::host(row, 1)?, row.get::<_, i64>(2)? as u64);
                if self.hosts.get(&host).is_some_and(|host| host.has_indexed(link)) {
                    let (minute, stem, clock_offset_ns) =
                        (database::minute_of(row.get(0)?), row.get::<_, String>(3)?, row.get(4)?);
                    ensure!(crate::seal::manifest::stays_inside(stem.as_ref()), DAMAGED);
                    if !take(File { host, stem, minute, clock_offset_ns, unsealed_bytes: None, pieces: None }, row)? {
                        break;
                    }
                }
            }
            Ok(())
        };
        read().map_err(|error| if database::is_damaged(&error) { error.context(DAMAGED) } else { error })
    }

    /// The indexed files of the first few of these minutes that have any of the words, and the minute to go on from.
    pub fn indexed_files(
        &self,
        words: Option<&str>,
        [first, last]: [u64; 2],
        (detail, enough): (Detail, usize),
    ) -> Result<(Vec<File>, u64)> {
        let blobs = ["NULL", "actors", "actors, strands, positions"][detail as usize];
        let (source, id) = match words {
            Some(_) => ("piece_words(?3) CROSS JOIN pieces ON pieces.id = piece_words.rowid", "piece_words.rowid"),
            None => ("pieces", "pieces.id"),
        };
        let statement = format!(
            "SELECT {FILE}, {blobs} FROM {source} CROSS JOIN files ON files.id = file
             CROSS JOIN hosts ON hosts.id = host WHERE {id} BETWEEN ?1 AND ?2 ORDER BY {id}"
        );
        let (mut files, mut next) = (Vec::<File>::new(), last + 1);
        let values = params![first_id(first), first_id(last + 1) - 1, words];
        self.select(&statement, &values[..2 + usize::from(words.is_some())], |file, row| {
            match files.last() {
                Some(before) if (&before.host, &before.stem) == (&file.host, &file.stem) => {}
                Some(before) if files.len() >= enough && before.minute < file.minute => {
                    next = file.minute;
                    return Ok(false);
                }
                _ => files.push(file),
            }
            if let Some(file) = files.last_mut() {
                file.pieces.get_or_insert_default().push(piece(row, 5, detail)?);
            }
            Ok(true)
        })?;
        Ok((files, next))
    }

    /// Those of these minutes that have a connection log, and in it any word that is given.
    pub fn log_files(&self, word: Option<String>, [first, last]: [u64; 2]) -> Result<Vec<File>> {
        let (source, id) = match word {
            Some(_) => ("fact_words(?3) CROSS JOIN files ON files.id = fact_words.rowid", "fact_words.rowid"),
            None => ("files", "files.id"),
        };
        let statement = format!(
            "SELECT {FILE} FROM {source} CROSS JOIN hosts ON hosts.id = host WHERE {id} BETWEEN ?1 AND ?2 AND has_log"
        );
        let (values, mut files) = (params![first_id(first), first_id(last + 1) - 1, word], Vec::new());
        self.select(&statement, &values[..2 + usize::from(word.is_some())], |file, _| {
            files.push(file);
            Ok(true)
        })?;
        Ok(files)
    }

    /// At least those of a host's indexed files in which the process facts that have any of these words first stand.
    pub fn fact_files(&self, host: &HostName, words: &[Word]) -> Result<Vec<File>> {
        let mut files = Vec::new();
        let mut take = |file: File, _: &Row| {
            files.extend((file.host == *host).then_some(file));
            Ok(true)
        };
        let by_words = format!(
            "SELECT {FILE} FROM fact_words(?) CROSS JOIN files ON files.id = fact_words.rowid CROSS JOIN hosts ON hosts.id = host"
        );
        let (machine, any) = (Word::Text(Field::Machine, host.as_str()), terms::joined(words.iter().copied(), " OR "));
        self.select(&by_words, &[&format!("{machine} AND ({any})")], &mut take)?;
        let by_link = format!(
            "SELECT {FILE} FROM hosts JOIN files ON hosts.id = host WHERE name = ? AND link = ? AND run NOT NULL"
        );
        for span in self.hosts[host].expired.iter().filter(|_| self.hosts[host].has_new_expiry) {
            self.select(&by_link, params![host.as_str(), span.last.link as i64 + 1], &mut take)?;
        }
        Ok(files)
    }
}

/// With those that have only had process facts so far, and so have no folder.
pub fn all_hosts(root: &Path, use_index: bool) -> Result<Vec<HostName>> {
    let mut hosts = backlog::list_hosts(root).with_context(|| format!("cannot read {root:?}"))?;
    // Whoever goes on to use the index says what is wrong with it.
    let unsealed = || {
        let Some(database) = database::open_to_read(root)? else { return Ok(Vec::new()) };
        let mut select = database.prepare("SELECT host FROM tails")?;
        Ok::<_, anyhow::Error>(select.query_map([], |row| database::host(row, 0))?.collect::<Result<_, _>>()?)
    };
    hosts.extend(use_index.then(unsealed).and_then(Result::ok).unwrap_or_default());
    hosts.sort();
    hosts.dedup();
    Ok(hosts)
}
