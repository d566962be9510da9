//! The packets that a query means, as one PCAPNG in time order.

mod bundle;
pub mod command;
pub mod follow;
mod merge;
pub mod receipt;
pub mod source;
mod unsealed;
mod written_behind;

use std::{io::Write, sync::mpsc};

use anyhow::Result;

use crate::{
    anonymize::Key,
    search::{Search, catalog::Detail},
    text::escape,
};
use merge::Merger;
use source::{Source, Used};

/// That wait to be written.
const CHUNKS_MAX: usize = 8;

/// Writes on a thread of its own, since that and its hash cost as much as all the rest.
fn with_merger<T>(
    (query, search, key): (&str, &Search, Option<&Key>),
    out: &mut (impl Write + Send),
    work: impl FnOnce(&mut Merger) -> Result<T>,
) -> Result<T> {
    let notes = search.caveats().lines().into_iter().map(|line| format!("NOTE={line}"));
    let comments = match key {
        // The query and the notes name addresses and hosts.
        Some(_) => vec!["ANONYMIZED=addresses and names are pseudonyms, and payloads and arguments are cut".to_owned()],
        None => [format!("QUERY={}", escape(query.as_bytes()))].into_iter().chain(notes).collect(),
    };
    let ((send, chunks), (give_back, written)) = (mpsc::sync_channel::<Vec<u8>>(CHUNKS_MAX), mpsc::channel());
    std::thread::scope(|scope| {
        let writer = scope.spawn(move || {
            chunks.into_iter().try_for_each(|chunk| {
                out.write_all(&chunk)?;
                let _no_more_are_needed = give_back.send(chunk);
                out.flush()
            })
        });
        let outcome = Merger::begin(comments, key, send, written).and_then(|mut merger| {
            let outcome = work(&mut merger)?;
            merger.flush().map(|()| outcome)
        });
        writer.join().expect("it does not panic")?;
        outcome
    })
}

/// Hands over each source once it has been read, and its seal checked.
fn merge_all(merger: &mut Merger, search: &Search, mut done: impl FnMut(Source)) -> Result<()> {
    for files in search.batches(Detail::Nothing) {
        let mut sources: Vec<_> = files?.into_iter().map(Source::new).collect();
        merger.merge(&mut sources, search)?;
        sources.into_iter().for_each(&mut done);
    }
    Ok(())
}

/// `query` is as it was typed. Returns the files that gave packets.
pub fn write(query: &str, search: &Search, key: Option<&Key>, out: &mut (impl Write + Send)) -> Result<Vec<Used>> {
    let mut used = Vec::new();
    with_merger((query, search, key), out, |merger| merge_all(merger, search, |source| used.extend(source.used())))?;
    Ok(used)
}
