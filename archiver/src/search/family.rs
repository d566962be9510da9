//! Works out from process facts who forked whom. Only the facts that mention the PIDs in question are read.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use foldhash::{HashMap, HashSet};
use jiff::Timestamp;
use pidcap_schemas::HostName;
use rayon::prelude::*;

use super::{Refusal, Search, catalog::File};
use crate::{
    contents::{
        Life, PROCESSES,
        facts::{self, Event, Fact},
    },
    index::{piece, terms::Word},
    query::{Kin, Members, Process},
    text::escape,
    times::minute_of,
};

const LIVES_MAX: usize = 500_000;
const PIDS_IN_A_LOOK_UP: usize = 500;

#[derive(Default)]
pub struct Member {
    pub start: Option<Timestamp>,
    pub exit: Option<Timestamp>,
    /// One for each program, name or cgroup that it has had, in order.
    pub facts: Vec<Fact>,
}

/// What has been read of one host's processes.
pub struct Family<'a> {
    search: &'a Search,
    host: &'a HostName,
    pub members: BTreeMap<Life, Member>,
    lives_by_id: HashMap<String, Life>,
    children_by_id: HashMap<String, BTreeSet<Life>>,
    /// The PIDs whose own facts have been read, and those whose children's have.
    read: HashSet<Word<'static>>,
    /// The minute of the TIME in PID@TIME.
    subject_minute: Option<u64>,
}

impl<'a> Family<'a> {
    pub fn new(search: &'a Search, host: &'a HostName) -> Self {
        let (members, lives_by_id, children_by_id, read) = Default::default();
        Self { search, host, members, lives_by_id, children_by_id, read, subject_minute: None }
    }

    /// Each process log repeats the live processes and their ancestors, so the logs of the period are sufficient. An
    /// unindexed one outside it that fails its check is left out, and listed in the notes.
    fn is_required(&self, file: &File) -> bool {
        let period = self.search.catalog.period;
        (minute_of(period.start())..=minute_of(period.end())).contains(&file.minute)
            || self.subject_minute == Some(file.minute)
    }

    fn load(&mut self, words: impl Iterator<Item = Word<'static>>) -> Result<()> {
        let wanted: HashSet<_> = words.filter(|&word| self.read.insert(word)).collect();
        if wanted.is_empty() {
            return Ok(());
        }
        self.search.must_be_in_time()?;
        let (catalog, host) = (&self.search.catalog, &self.search.catalog.hosts[self.host]);
        let unindexed = host.unindexed.iter().filter(|files| files.has_facts);
        let unindexed = unindexed.map(|files| File::unindexed(self.host, files));
        // The index lists a process only under the first log that has it, so each that it names is required.
        let mut files: BTreeMap<_, _> =
            unindexed.map(|file| (file.stem.clone(), (file.clock_offset_ns, self.is_required(&file)))).collect();
        for words in wanted.iter().copied().collect::<Vec<_>>().chunks(PIDS_IN_A_LOOK_UP) {
            let found = catalog.fact_files(self.host, words)?.into_iter();
            files.extend(found.map(|File { stem, clock_offset_ns, .. }| (stem, (clock_offset_ns, true))));
        }
        let is_wanted = |fact: &Fact| {
            fact.pid.map(Word::Pid).into_iter().chain(fact.ppid.map(Word::ParentPid)).any(|word| wanted.contains(&word))
        };
        let name = self.host;
        for files in files.into_iter().collect::<Vec<_>>().chunks(super::BATCH_FILES) {
            let read = |(stem, (clock_offset_ns, is_required)): &(String, (i64, bool))| {
                let mut found = Vec::new();
                let outcome = catalog.seals.read_file(name, stem, PROCESSES, |file| {
                    facts::each_in_file(file, |fact| found.extend(is_wanted(&fact).then_some((fact, *clock_offset_ns))))
                });
                match outcome {
                    Err(error) if !is_required => {
                        host.add_fault(escape(format!("{stem}.{PROCESSES}: {}", error.root_cause()).as_bytes()));
                        Ok(Vec::new())
                    }
                    outcome => outcome.map(|()| found),
                }
            };
            let found: Vec<_> = files.par_iter().map(read).collect::<Result<_>>()?;
            found.into_iter().flatten().for_each(|(fact, clock_offset_ns)| self.add(fact, clock_offset_ns));
            ensure!(
                self.members.len() <= LIVES_MAX,
                Refusal(format!("that tree has over {LIVES_MAX} processes: begin lower down"))
            );
            self.search.must_be_in_time()?;
        }
        for open in &host.unsealed {
            for packed in &open.facts {
                facts::each_in(&piece::unpack::<Vec<u8>>(packed)?[..], |fact| {
                    if is_wanted(&fact) {
                        self.add(fact, open.tail.clock_offset_ns);
                    }
                })?;
            }
        }
        Ok(())
    }

    fn add(&mut self, fact: Fact, clock_offset_ns: i64) {
        let Some(life) = fact.pid.map(|pid| Life::new(pid, fact.start, clock_offset_ns)) else { return };
        let member = self.members.entry(life).or_default();
        member.start = member.start.or(fact.start);
        if fact.event == Event::Exit {
            member.exit = member.exit.or(fact.time);
        } else if let Some(id) = &fact.id
            && self.lives_by_id.insert(id.clone(), life).is_none()
        {
            if let Some(parent) = &fact.parent_id {
                self.children_by_id.entry(parent.clone()).or_default().insert(life);
            }
            member.facts.insert(member.facts.partition_point(|known| known.time <= fact.time), fact);
        }
    }

    /// In the order in which they started.
    pub fn find(&mut self, Process { pid, at }: Process) -> Result<Vec<Life>> {
        self.subject_minute = at.map(minute_of);
        self.load([Word::Pid(pid)].into_iter())?;
        let mut found: Vec<_> =
            self.members.iter().filter(|(life, member)| life.pid == pid && !member.facts.is_empty()).collect();
        found.sort_by_key(|(_, member)| member.start);
        // A start that is copied from a packet may have been dated by another run's clock.
        let had_started =
            |member: &Member| at.zip(member.start).is_none_or(|(at, start)| start.duration_since(at).as_millis() < 1);
        found.retain(|(_, member)| had_started(member));
        Ok(found
            .iter()
            .skip(if at.is_some() { found.len().saturating_sub(1) } else { 0 })
            .map(|(life, _)| **life)
            .collect())
    }

    /// The parent first. A later probe sees an orphan under its foster parent, so the earliest word counts.
    pub fn ancestors(&mut self, mut life: Life) -> Result<Vec<Life>> {
        let (mut ancestors, mut seen) = (Vec::new(), HashSet::from_iter([life]));
        while let Some((id, ppid)) =
            self.members[&life].facts.first().and_then(|fact| fact.parent_id.clone().zip(fact.ppid))
        {
            self.load([Word::Pid(ppid)].into_iter())?;
            let Some(&parent) = self.lives_by_id.get(&id).filter(|parent| seen.insert(**parent)) else { break };
            ancestors.push(parent);
            life = parent;
        }
        Ok(ancestors)
    }

    pub fn fact(&self, id: &String) -> Option<&Fact> {
        self.members[self.lives_by_id.get(id)?].facts.iter().find(|fact| fact.id.as_ref() == Some(id))
    }

    /// Those that have been read, in the order in which they started.
    pub fn children(&self, life: Life) -> BTreeSet<Life> {
        let ids = self.members[&life].facts.iter().filter_map(|fact| fact.id.as_ref());
        ids.filter_map(|id| self.children_by_id.get(id)).flatten().copied().collect()
    }

    pub fn with_descendants(&mut self, mut generation: Vec<Life>) -> Result<HashSet<Life>> {
        let mut all: HashSet<_> = generation.iter().copied().collect();
        while !generation.is_empty() {
            self.load(generation.iter().flat_map(|life| [Word::Pid(life.pid), Word::ParentPid(life.pid)]))?;
            generation =
                generation.iter().flat_map(|&life| self.children(life)).filter(|&child| all.insert(child)).collect();
        }
        Ok(all)
    }

    pub fn as_members(&self, lives: HashSet<Life>) -> Members {
        let mut as_peers = HashMap::<_, Vec<_>>::default();
        for (pid, Member { start, exit, facts }) in lives.iter().map(|life| (life.pid, &self.members[life])) {
            // Its sockets may outlast it by a minute.
            let minutes = start.map_or(0, minute_of)..=exit.map_or(u64::MAX, |exit| minute_of(exit) + 1);
            as_peers
                .entry(pid)
                .or_default()
                .extend(facts.iter().filter_map(|fact| Some((fact.name.clone()?, minutes.clone()))));
        }
        Members { lives, as_peers }
    }
}

pub fn members(search: &Search, kin: &Kin) -> Result<BTreeMap<HostName, Members>> {
    let of_host = |(host, _): (&HostName, _)| {
        let mut family = Family::new(search, host);
        let roots = family.find(kin.root)?;
        let lives = if kin.with_descendants { family.with_descendants(roots)? } else { roots.into_iter().collect() };
        Ok((!lives.is_empty()).then(|| (host.clone(), family.as_members(lives))))
    };
    search.catalog.hosts.par_iter().map(of_host).filter_map(Result::transpose).collect()
}
