//! Goes on exporting as packets arrive. They are in time order within each look at the archive.

use std::{
    collections::BTreeMap,
    io::Write,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use foldhash::HashMap;
use jiff::Timestamp;
use pidcap_schemas::HostName;

use super::source::Source;
use crate::{
    archive::pause,
    contents::seals::describe_unusable,
    index::backlog::{self, Backlog, Files},
    query::Query,
    seal::manifest::Link,
    search::{Search, SearchArgs, catalog::File},
};

const LOOK_PERIOD: Duration = Duration::from_millis(500);

fn heads(search: &Search) -> BTreeMap<HostName, Link> {
    search.catalog.hosts.iter().filter_map(|(name, host)| Some((name.clone(), host.head.clone()?))).collect()
}

/// Those that have been sealed since the look before, however old their packets, and the unsealed ones.
fn news(search: &Search, seen: &BTreeMap<HostName, Link>) -> Result<Vec<File>> {
    let mut files: Vec<_> = search.catalog.recent_files().filter(|file| file.unsealed_bytes.is_some()).collect();
    for (host, head) in heads(search).iter().filter(|(host, head)| seen.get(host) != Some(head)) {
        let Backlog { links, skipped, .. } =
            backlog::after(&search.catalog.seals, host, seen.get(host), search.catalog.deadline)?;
        if let Some(skipped) = skipped.iter().find(|skipped| skipped.overlaps(search.catalog.period)) {
            bail!(describe_unusable(&search.catalog.seals.root.join(host.as_str()).join(&skipped.last_name)));
        }
        let sealed =
            links.iter().filter(|(_, link)| link.link <= head.link).filter_map(|(manifest, _)| Files::of(manifest));
        files.extend(sealed.filter(|sealed| sealed.has_packets).map(|sealed| File::unindexed(host, &sealed)));
    }
    files.retain(|file| search.may_match(file));
    Ok(files)
}

/// Begins now, unless the query begins earlier. Returns its last search, which tells what it has missed.
pub fn write(
    (text, query): (&str, Query),
    args: &SearchArgs,
    key: Option<&crate::anonymize::Key>,
    out: &mut (impl Write + Send),
    stopping: &AtomicBool,
) -> Result<Search> {
    let begins = query.period().from.is_some();
    let query = if begins { query } else { Query::All(vec![Query::after(Timestamp::now()), query]) };
    let (root, options) = (args.folder.existing()?, args.read_options()?);
    let (first, mut open) = (Search::open(root, query.clone(), &options)?, HashMap::default());
    ensure!(first.catalog.has_index(), "unsealed files are found through the index: run an archiver on this archive");
    let keep = |open: &mut HashMap<_, _>, source: Source| {
        if source.file.unsealed_bytes.is_some() {
            open.insert((source.file.host.clone(), source.file.stem.clone()), source);
        }
    };
    super::with_merger((text, &first, key), out, |merger| {
        super::merge_all(merger, &first, |source| keep(&mut open, source))?;
        let mut seen = heads(&first);
        loop {
            merger.flush()?;
            pause(LOOK_PERIOD, stopping, || false);
            let search = Search::open(root, query.clone(), &options)?;
            let source = |file: File| match open.remove(&(file.host.clone(), file.stem.clone())) {
                Some(begun) => begun.going_on_as(file),
                None => Source::new(file),
            };
            let mut sources: Vec<_> = news(&search, &seen)?.into_iter().map(source).collect();
            merger.merge(&mut sources, &search)?;
            sources.into_iter().for_each(|source| keep(&mut open, source));
            seen.extend(heads(&search));
            if stopping.load(Relaxed) {
                return Ok(search);
            }
        }
    })
}
