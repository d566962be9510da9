//! Keeps the index level with a running archiver, on threads of its own: whatever befalls it, archiving goes on.

use std::{
    collections::hash_map::Entry,
    path::Path,
    sync::{
        Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use foldhash::{HashMap, HashSet};
use pidcap_kafka::say;
use pidcap_schemas::HostName;
use rusqlite::Connection;

pub use super::tail::{Growth, Tail};
use super::{
    backlog::{self, Files},
    database,
    tail::Follow,
    update::{self, Update},
};
use crate::{archive::pause, contents::seals::Seals};

const ROUND_PERIOD: Duration = Duration::from_secs(1);
/// For what a round leaves out: a host that is more links behind than it takes, and the changes of other programs.
const SWEEP_PERIOD: Duration = Duration::from_secs(30);
const ROUND_LINKS_MAX: usize = 32;
/// Of one run between two rounds. The rest are found once they are sealed.
const LINE_BYTES_MAX: usize = 16 << 20;
/// A run that has not grown for this long is another archiver's now, or will be sealed soon.
const IDLE_MAX: Duration = Duration::from_secs(120);

type RunName = (HostName, u64);

#[derive(Default)]
struct Pending {
    grown: HashMap<RunName, Growth>,
    /// The serials whose first growth is among those.
    begun: HashSet<i64>,
    /// Serials.
    ended: HashSet<i64>,
    sealed: HashSet<HostName>,
}

/// What the archiver has done since the last round.
#[derive(Default)]
pub struct News {
    pending: Mutex<Pending>,
    /// The serial of each run's open segment.
    open_serials: Mutex<HashMap<RunName, i64>>,
}

impl News {
    fn pending(&self) -> MutexGuard<'_, Pending> {
        self.pending.lock().expect("no holder of this lock panics")
    }

    fn lock_open_serials(&self) -> MutexGuard<'_, HashMap<RunName, i64>> {
        self.open_serials.lock().expect("no holder of this lock panics")
    }

    pub fn grown(&self, run: RunName, mut growth: Growth) {
        let mut pending = self.pending();
        if self.lock_open_serials().insert(run.clone(), growth.serial) != Some(growth.serial) {
            pending.begun.insert(growth.serial);
        }
        if let Some(earlier) = pending.grown.remove(&run).filter(|earlier| earlier.serial == growth.serial) {
            for (mut all, more) in earlier.lines.into_iter().zip(&mut growth.lines) {
                if all.len() < LINE_BYTES_MAX {
                    all.append(more);
                }
                *more = all;
            }
        }
        pending.grown.insert(run, growth);
    }

    pub fn ended(&self, run: &RunName, serial: i64) {
        let mut pending = self.pending();
        self.lock_open_serials().remove(run);
        pending.grown.remove(run);
        pending.ended.insert(serial);
    }

    pub fn sealed(&self, host: &HostName) {
        self.pending().sealed.insert(host.clone());
    }
}

pub struct Follower<'a> {
    root: &'a Path,
    database: Connection,
    follows: HashMap<RunName, (Follow, Instant)>,
    buffer: Vec<u8>,
}

impl<'a> Follower<'a> {
    pub fn new(root: &'a Path) -> Result<Self> {
        Ok(Self { root, database: database::open_to_write(root)?, follows: HashMap::default(), buffer: Vec::new() })
    }

    pub fn round(&mut self, news: &News) -> Result<()> {
        let Pending { grown, begun, ended, sealed } = std::mem::take(&mut *news.pending());
        self.follows.values_mut().for_each(|(follow, _)| follow.is_final |= ended.contains(&follow.serial));
        if grown.is_empty() && sealed.is_empty() {
            return Ok(());
        }
        let seals = Seals::open(self.root, None)?;
        let updates = self.read_sealed(&seals, sealed)?;
        let mut read = Vec::new();
        for (run, mut growth) in grown {
            let create_follow = || Follow::new(growth.serial, begun.contains(&growth.serial));
            let (follow, heard) = self.follows.entry(run.clone()).or_insert_with(|| (create_follow(), Instant::now()));
            if follow.serial != growth.serial {
                *follow = create_follow();
            }
            *heard = Instant::now();
            if !follow.has_all_lines {
                growth.tail.stretch.flaws.lacks_process_facts = true;
                growth.tail.stretch.has_connection_log = false;
            }
            read.push((follow.read(self.root, &run.0, &growth.tail, &mut self.buffer)?, run, growth));
        }
        self.follows.retain(|_, (_, heard)| heard.elapsed() < IDLE_MAX);
        update::commit(&seals, &mut self.database, updates, |writing| {
            for (pieces, run, growth) in read {
                if let Entry::Occupied(mut follow) = self.follows.entry(run.clone())
                    && !follow.get_mut().0.store(writing, &run.0, &growth, &pieces)?
                {
                    follow.remove();
                }
            }
            Ok(())
        })
    }

    fn read_sealed(&mut self, seals: &Seals, hosts: HashSet<HostName>) -> Result<Vec<Update>> {
        let (indexed, mut updates) = (database::heads(&self.database)?, Vec::new());
        for host in hosts {
            let Some(links) = backlog::walk(seals, &host, indexed.get(&host), ROUND_LINKS_MAX) else { continue };
            let mut entries = Vec::new();
            for link in &links {
                let run = link.0.capture().and_then(|capture| u64::from_str_radix(&capture.run, 16).ok());
                let stem = Files::of(&link.0).map(|files| files.stem);
                let begun = match run.map(|run| self.follows.entry((host.clone(), run))) {
                    Some(Entry::Occupied(follow)) if follow.get().0.is_final && follow.get().0.stem == stem => {
                        Some(follow.remove().0)
                    }
                    _ => None,
                };
                entries.push(update::prepare(seals, &host, link, begun.map(|begun| begun.whole).unwrap_or_default())?);
            }
            updates.push(Update { after: indexed.get(&host).map_or(0, |head| head.link), host, entries });
        }
        Ok(updates)
    }
}

/// Says each trouble once.
fn complain(root: &Path, outcome: Result<()>, said: &mut Option<String>) {
    let trouble = outcome.as_ref().err().map(|error| format!("{error:#}"));
    if let Some(trouble) = trouble.as_ref().filter(|_| trouble != *said) {
        say!("pidcap: the index is behind, and searches may be slow and lack the last minute: {trouble}");
    }
    if outcome.is_err_and(|error| database::needs_rebuild(&error)) && database::empty(root).is_ok() {
        say!("pidcap: building the index again");
    }
    *said = trouble;
}

/// `has_ended` is set once the archiver has sealed its last.
pub fn keep_following(root: &Path, news: &News, has_ended: &AtomicBool) {
    let (mut follower, mut said) = (None, None);
    loop {
        let is_last = has_ended.load(Relaxed);
        // After an error it has read more than it has stored, and so is not used again.
        let kept = follower.take().filter(|_| database::path(root).exists());
        let outcome = kept.map_or_else(|| Follower::new(root), Ok).and_then(|mut kept| {
            kept.round(news)?;
            follower = Some(kept);
            Ok(())
        });
        if outcome.is_err() {
            *news.pending() = Pending::default();
        }
        complain(root, outcome, &mut said);
        if is_last {
            return;
        }
        pause(ROUND_PERIOD, has_ended, || false);
    }
}

pub fn keep_sweeping(root: &Path, stopping: &AtomicBool) {
    let mut said = None;
    complain(root, database::check_pages(root), &mut said);
    while !stopping.load(Relaxed) {
        complain(root, super::update(root, stopping).map(drop), &mut said);
        pause(SWEEP_PERIOD, stopping, || false);
    }
}
