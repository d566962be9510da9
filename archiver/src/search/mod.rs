//! Answers queries. The index only narrows down which pieces are read: the query itself judges each strand.

pub mod catalog;
pub mod caveats;
pub mod command;
pub mod connections;
pub mod deadline;
mod family;
pub mod listing;
mod logged;
mod slices;
#[cfg(test)]
pub mod tests;
pub mod timeline;
pub mod tree;

use std::{collections::VecDeque, ops::ControlFlow, path::Path, sync::Mutex};

use anyhow::{Result, bail, ensure};
use foldhash::HashSet;
use pidcap_schemas::HostName;
use rayon::prelude::*;
use ssh_key::PublicKey;

use crate::{
    contents::{PACKETS, seals::SealedFile},
    query::{self, Known, Pattern, Query, Term},
    seal::verify::TrustArgs,
    times::{Period, minute_of, ns_of},
};
use catalog::{Catalog, Detail, File};
use caveats::Caveats;
use deadline::Deadline;

/// Enough to keep every core busy. A batch also has all the other files of its last minute.
const BATCH_FILES: usize = 32;

#[derive(clap::Args)]
pub struct SearchArgs {
    #[command(flatten)]
    pub folder: crate::Folder,
    /// Only this host
    #[arg(long, value_name = "NAME")]
    pub host: Option<HostName>,
    #[command(flatten)]
    pub period: Period,
    /// Scan the sealed files, and take nothing on the index's word
    #[arg(long)]
    pub no_index: bool,
    #[command(flatten)]
    trust: TrustArgs,
}

#[derive(Clone)]
pub struct SearchOptions {
    pub use_index: bool,
    /// None to accept all of the archive's keys.
    pub trusted_keys: Option<Vec<PublicKey>>,
    pub deadline: Deadline,
}

impl SearchArgs {
    /// With its text.
    pub fn query(&self, words: &[String]) -> Result<(Query, String)> {
        Ok(query::parse_within(&words.join(" "), self.host.as_ref(), self.period.checked()?)?)
    }

    pub fn read_options(&self) -> Result<SearchOptions> {
        Ok(SearchOptions { use_index: !self.no_index, trusted_keys: self.trust.read()?, deadline: Deadline::default() })
    }

    pub fn open(&self, query: Query) -> Result<Search> {
        Search::open(self.folder.existing()?, query, &self.read_options()?)
    }
}

/// A wrong name would give an empty answer, which could be taken for a true one.
fn must_exist(pattern: &Pattern, hosts: &[HostName]) -> Result<()> {
    if hosts.iter().any(|host| pattern.matches(host.as_str())) {
        return Ok(());
    }
    let alike = query::suggestion(&pattern.text, hosts.iter().map(HostName::as_str));
    let advice = alike.map_or("pidcap status lists its hosts".to_owned(), |host| format!("did you mean {host}?"));
    bail!(Refusal(format!("the archive holds nothing of {}: {advice}", pattern.text)))
}

/// The asker's fault, and not the archive's.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String);

pub struct Search {
    pub catalog: Catalog,
    pub query: Query,
    /// The times at which its verdict on a strand may change, in order.
    pub cuts_ns: Vec<u64>,
    /// Whether it can tell apart the flows of one process.
    reads_flows: bool,
    rests_on_log: bool,
    /// The host and stem of each file that `check_unscanned_files` has passed.
    checked_files: Mutex<HashSet<(HostName, String)>>,
}

impl Search {
    pub fn open(root: &Path, mut query: Query, options: &SearchOptions) -> Result<Self> {
        options.deadline.check()?;
        let (mut hosts, period) = (catalog::all_hosts(root, options.use_index)?, query.period());
        ensure!(
            period.start() <= period.end(),
            Refusal("nothing is both after and before those times: swap them".into())
        );
        for term in query.terms_mut() {
            if let Term::Machine(pattern) = term {
                must_exist(pattern, &hosts)?;
            }
        }
        hosts.retain(|host| query.may_hold(&Known::of_host(host)));
        let catalog = Catalog::open(root, hosts, period, options)?;
        let mut search = Self {
            catalog,
            query: Query::All(Vec::new()),
            cuts_ns: Vec::new(),
            reads_flows: false,
            rests_on_log: false,
            checked_files: Mutex::default(),
        };
        search.ask(query)?;
        Ok(search)
    }

    /// Another query, of the same hosts and period or of fewer.
    pub fn ask(&mut self, mut query: Query) -> Result<()> {
        (self.cuts_ns, self.reads_flows) = (Vec::new(), false);
        let period = query.period();
        for term in query.terms_mut() {
            match term {
                Term::Domain(domain, flows) => {
                    let spans = flows
                        .insert(self.flows_of(domain, period)?)
                        .values()
                        .flat_map(|flows| flows.values().flatten());
                    self.cuts_ns.extend(spans.flat_map(|[first, last]| [*first, last.saturating_add(1)]));
                    (self.reads_flows, self.rests_on_log) = (true, true);
                }
                Term::Kin(kin) if kin.members.is_none() => kin.members = Some(family::members(self, kin)?),
                Term::Before(time) => self.cuts_ns.push(ns_of(*time)),
                Term::Net(_) | Term::Port(_) | Term::Protocol(_) | Term::CommunityId(_) => self.reads_flows = true,
                _ => {}
            }
        }
        self.cuts_ns.sort();
        self.query = query;
        Ok(())
    }

    pub fn caveats(&self) -> Caveats {
        Caveats::of(&self.catalog, self.query.period(), self.rests_on_log)
    }

    pub fn must_be_in_time(&self) -> Result<()> {
        self.catalog.deadline.check()
    }

    /// The notes take the capture policy from the header of each unindexed file in the period. A scan checks the files
    /// that may match, and this checks the others.
    fn check_unscanned_files(&self) -> Result<()> {
        let mut checked_files = self.checked_files.lock().expect("no holder of this lock panics");
        let mut files: Vec<_> = self.catalog.list_inspected_files().filter(|file| !self.may_match(file)).collect();
        files.retain(|file| !checked_files.contains(&(file.host.clone(), file.stem.clone())));
        files.par_iter().try_for_each(|file| {
            self.must_be_in_time()?;
            self.catalog.seals.read_file(&file.host, &file.stem, PACKETS, SealedFile::check_contents)
        })?;
        checked_files.extend(files.into_iter().map(|file| (file.host, file.stem)));
        Ok(())
    }

    pub fn may_match(&self, file: &File) -> bool {
        self.query.may_hold(&file.known(None))
    }

    /// The files that may hold matching packets, in order, some whole minutes at a time.
    pub fn batches(&self, detail: Detail) -> impl Iterator<Item = Result<Vec<File>>> {
        let failure = self.check_unscanned_files().err().map(Err);
        failure.into_iter().chain(self.batches_with(self.query.words(), 0, detail))
    }

    fn batches_with(
        &self,
        words: Option<String>,
        first: u64,
        detail: Detail,
    ) -> impl Iterator<Item = Result<Vec<File>>> {
        let period = self.query.period();
        let (mut next, last) = (first.max(minute_of(period.start())), minute_of(period.end()));
        let mut recent: Vec<_> =
            self.catalog.recent_files().filter(|file| file.minute >= first && self.may_match(file)).collect();
        recent.sort_by_key(|file| file.minute);
        let mut recent = VecDeque::from(recent);
        let mut batch = move |first: u64| {
            self.must_be_in_time()?;
            let last = recent.get(BATCH_FILES).map_or(last, |file| file.minute);
            let (mut files, next) =
                self.catalog.indexed_files(words.as_deref(), [first, last], (detail, BATCH_FILES))?;
            files.retain(|file| self.may_match(file));
            files.extend(recent.drain(..recent.partition_point(|file| file.minute < next)));
            files.sort_by(|one, other| {
                (one.minute, &one.host, &one.stem).cmp(&(other.minute, &other.host, &other.stem))
            });
            Ok((files, next))
        };
        std::iter::from_fn(move || {
            let (files, following) = match (next <= last).then(|| batch(next))? {
                Ok((files, following)) => (Ok(files), following),
                Err(error) => (Err(error), u64::MAX),
            };
            next = following;
            Some(files)
        })
    }

    /// Reads files side by side, and hands over what they give in order.
    fn fold<T: Send>(
        &self,
        batches: impl Iterator<Item = Result<Vec<File>>>,
        read: impl Fn(&slices::Judge, &File) -> Result<T> + Sync,
        mut take: impl FnMut(&File, T) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let judge = slices::Judge { seals: &self.catalog.seals, query: &self.query, cuts_ns: &self.cuts_ns };
        let read_in_time = |file: &File| self.must_be_in_time().and_then(|()| read(&judge, file));
        for batch in batches {
            for files in batch?.chunks(BATCH_FILES * 2) {
                let found: Vec<T> = files.par_iter().map(read_in_time).collect::<Result<_>>()?;
                for (file, found) in files.iter().zip(found) {
                    if take(file, found)?.is_break() {
                        return Ok(());
                    }
                }
            }
        }
        Ok(())
    }
}
