//! Names a run's files, and seals them together with the run's cursor, which says what they hold.
//!
//! Two archivers may both believe that a run is theirs, as when one wakes after a rebalance. Under the host's
//! lock, each goes on only if the cursor is the one that it last saw and the unfinished file is its own.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    fs::{self, File},
    io::BufWriter,
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use pidcap_kafka::say;
use pidcap_schemas::HostName;

use super::{
    cursor::{self, Cursor, StoredCursor},
    metrics::METRICS,
    recovery, run_list,
};
use crate::{
    disk::{self, Hashed},
    index::{
        backlog,
        follower::{Growth, Tail},
    },
    seal::{
        chain::{Chain, Chains},
        manifest::{self, Capture, Content},
    },
    times::{MINUTE_NS, utc},
};

const BUFFER_BYTES: usize = 128 * 1024;
/// How much of a host's name fits in a file name of 255 bytes, and in that of a conflict. Its folder has all of it.
const HOST_BYTES: usize = 182;
const HOST_BYTES_IN_CONFLICT: usize = 160;

/// The order of a run's items: boot time, batch, place in the batch.
pub type Key = (u64, u64, usize);

pub type PacketFile = BufWriter<Hashed<File>>;

#[derive(Debug, thiserror::Error)]
#[error("another archiver has been writing the files of {0}, or its cursor was damaged")]
pub struct Overtaken(HostName);

pub struct Finished {
    pub minute: u64,
    /// Its name without the extension, within the host's folder.
    pub packets: Option<(PathBuf, PacketFile)>,
    /// Its other files, each behind its extension.
    pub beside: Vec<(&'static str, Vec<u8>)>,
    pub capture: Capture,
}

#[derive(Clone)]
pub struct Store<'a> {
    chains: &'a Chains,
    /// A replay keeps only these minutes.
    replayed: Option<Range<u64>>,
}

impl<'a> Store<'a> {
    pub fn live(chains: &'a Chains) -> Self {
        Self { chains, replayed: None }
    }

    pub fn for_replay(chains: &'a Chains, minutes: Range<u64>) -> Self {
        Self { chains, replayed: Some(minutes) }
    }

    pub fn root(&self) -> &'a Path {
        &self.chains.root
    }

    pub fn run(&self, host: &HostName, run: u64) -> RunStore<'a> {
        let cursor = self.root().join(cursor::format_name(host, run));
        let folder = self.root().join(host.as_str());
        RunStore {
            store: self.clone(),
            host: host.clone(),
            run,
            folder,
            cursor,
            cursor_seen: RefCell::default(),
            told: Cell::new(None),
        }
    }
}

pub struct RunStore<'a> {
    store: Store<'a>,
    host: HostName,
    run: u64,
    folder: PathBuf,
    cursor: PathBuf,
    cursor_seen: RefCell<Option<Vec<u8>>>,
    /// The serial under which the index knows the open segment, and the link that it follows.
    told: Cell<Option<(i64, u64)>>,
}

impl RunStore<'_> {
    #[inline]
    pub fn keeps(&self, minute: u64) -> bool {
        self.store.replayed.as_ref().is_none_or(|minutes| minutes.contains(&minute))
    }

    /// Reads the run's cursor. One that is missing or damaged is recovered from the manifests.
    pub fn resume(&self) -> Result<Cursor> {
        let chain = self.store.chains.lock(&self.host)?;
        let next_link = chain.next_link()?;
        // Either means that an append was interrupted, though there is no journal.
        if disk::unfinished(&self.cursor).exists()
            || StoredCursor::read(&self.cursor).is_some_and(|stored| stored.link >= Some(next_link))
        {
            chain.recover_append()?;
        }
        let cursor = match StoredCursor::read(&self.cursor) {
            Some(StoredCursor { file, cursor, .. }) => {
                if let Some(path) = file.filter(|file| manifest::stays_inside(file)).map(|file| self.folder.join(file))
                    && !path.exists()
                {
                    disk::if_present(fs::rename(disk::unfinished(&path), &path))?;
                }
                cursor
            }
            None => self.recover_cursor(&chain)?,
        };
        self.cursor_seen.replace(self.read_cursor_file()?);
        if self.cursor_seen.borrow().is_some() {
            run_list::add_run(self.store.root(), &self.host, self.run)?;
        }
        Ok(cursor)
    }

    fn recover_cursor(&self, chain: &Chain) -> Result<Cursor> {
        recovery::repair_directories(self.store.root(), &self.host)?;
        let is_damaged = self.cursor.symlink_metadata().is_ok();
        if is_damaged || run_list::read_runs(self.store.root(), &self.host)?.contains(&self.run) {
            recovery::restore_cursors(self.store.chains, chain, &self.host, &[self.run].into())?;
        }
        Ok(StoredCursor::read(&self.cursor).map_or_else(Cursor::at_start, |stored| stored.cursor))
    }

    fn read_cursor_file(&self) -> std::io::Result<Option<Vec<u8>>> {
        disk::if_present(manifest::read_bounded(&self.cursor))
    }

    /// A cursor that was damaged since `resume` also fails with `Overtaken`, after which the run is resumed again.
    fn lock(&self) -> Result<Chain<'_>> {
        let chain = self.store.chains.lock(&self.host)?;
        let is_unchanged =
            self.read_cursor_file().is_ok_and(|stored| stored.is_none() || stored == *self.cursor_seen.borrow());
        ensure!(is_unchanged, Overtaken(self.host.clone()));
        Ok(chain)
    }

    fn host_within(&self, bytes: usize) -> &str {
        self.host.as_str().get(..bytes).unwrap_or(self.host.as_str())
    }

    fn name(&self, time_ns: u64, part: &str) -> PathBuf {
        let time = utc(time_ns);
        format!(
            "{}/{}_{}_{part}",
            time.strftime("%Y-%m-%d"),
            self.host_within(HOST_BYTES),
            time.strftime("%Y%m%dT%H%M00Z")
        )
        .into()
    }

    fn path(&self, name: &Path, extension: &str) -> PathBuf {
        self.folder.join(name).with_added_extension(extension)
    }

    /// Names a file after its first packet, so that names sort by time and a replay makes the same ones.
    pub fn create(&self, first_utc_ns: u64) -> Result<(PathBuf, PacketFile)> {
        let name = self.name(first_utc_ns, &format!("{}-{:016x}", utc(first_utc_ns).strftime("%S%9f"), self.run));
        let _chain = self.lock()?;
        let file = disk::create_unfinished(&self.path(&name, "pcapng"))?;
        Ok((name, BufWriter::with_capacity(BUFFER_BYTES, Hashed::new(file))))
    }

    pub fn discard(&self, name: &Path) -> Result<()> {
        Ok(fs::remove_file(disk::unfinished(&self.path(name, "pcapng")))?)
    }

    /// Tells the index how far the open segment has got.
    pub fn report_growth(&self, tail: Tail, lines: [Vec<u8>; 2]) {
        let Some(news) = &self.store.chains.news else { return };
        let head = || backlog::head(self.store.root(), &self.host).map_or(0, |head| head.link);
        let (serial, after_link) = self.told.get().unwrap_or_else(|| (fastrand::i64(..), head()));
        self.told.set(Some((serial, after_link)));
        news.grown((self.host.clone(), self.run), Growth { serial, after_link, tail, lines });
    }

    pub fn publish(&self, finished: Finished, cursor: Cursor) -> Result<()> {
        if let Some((news, (serial, _))) = self.store.chains.news.as_ref().zip(self.told.take()) {
            news.ended(&(self.host.clone(), self.run), serial);
        }
        let cursor_bytes = self.seal(finished, &cursor)?;
        self.cursor_seen.replace(Some(cursor_bytes));
        Ok(())
    }

    /// Returns the contents of the cursor file.
    fn seal(&self, finished: Finished, cursor: &Cursor) -> Result<Vec<u8>> {
        let Finished { minute, packets, beside, mut capture } = finished;
        let write_cursor_only = || {
            let bytes = cursor.encode(None);
            disk::write_durably(&self.cursor, &bytes)?;
            Ok(bytes)
        };
        if !self.keeps(minute) {
            return write_cursor_only();
        }
        let mut hashes: BTreeMap<_, _> =
            beside.iter().map(|(extension, bytes)| (*extension, disk::sha256(bytes))).collect();
        let synced = packets.map(|(name, file)| {
            let (file, sha256) = file.into_inner().map_err(|failure| failure.into_error())?.finish();
            hashes.insert("pcapng", sha256);
            file.sync_data()?;
            // The index has yet to read its end, and does this itself.
            if self.store.chains.news.is_none() {
                disk::drop_from_cache(&file);
            }
            Ok::<_, std::io::Error>((name, file))
        });
        let (synced, chain) = (synced.transpose()?, self.lock()?);
        if let Some((name, file)) = &synced {
            ensure!(disk::is_named(file, &disk::unfinished(&self.path(name, "pcapng")))?, Overtaken(self.host.clone()));
        }
        let link = chain.next_link()?;
        let name = match synced.map(|(name, _)| name) {
            None => {
                let name = self.name(minute * MINUTE_NS, &format!("quiet-link{link}"));
                // A damaged manifest has this link's name if the head file was lost too.
                let is_taken = self.path(&name, manifest::EXTENSION).exists();
                if is_taken { self.name(minute * MINUTE_NS, &format!("quiet-conflict{link}")) } else { name }
            }
            Some(name)
                if !["pcapng", manifest::EXTENSION].iter().any(|extension| self.path(&name, extension).exists()) =>
            {
                name
            }
            // A name stands for its first packet, so these packets were filed before.
            Some(name)
                if disk::sha256_of_file(&self.path(&name, "pcapng")).is_ok_and(|found| found == hashes["pcapng"]) =>
            {
                self.discard(&name)?;
                if self.path(&name, manifest::EXTENSION).exists() {
                    return write_cursor_only();
                }
                name
            }
            Some(name) => {
                let [long, short] = [HOST_BYTES, HOST_BYTES_IN_CONFLICT].map(|bytes| self.host_within(bytes));
                let aside = PathBuf::from(format!("{}-conflict{link}", name.display()).replacen(long, short, 1));
                let [path, other] = [&name, &aside].map(|name| self.path(name, "pcapng"));
                say!("pidcap: {path:?} exists with other contents, so the new file is {other:?}: compare them");
                fs::rename(disk::unfinished(&path), disk::unfinished(&other))?;
                aside
            }
        };
        beside.iter().try_for_each(|(extension, bytes)| disk::write_unfinished(&self.path(&name, extension), bytes))?;
        let cursor_bytes = cursor.encode(Some(link));
        disk::write_unfinished(&self.cursor, &cursor_bytes)?;
        let stem = name.file_name().unwrap_or_default().display();
        let files: BTreeMap<_, _> =
            hashes.into_iter().map(|(extension, sha256)| (format!("{stem}.{extension}"), sha256)).collect();
        capture.replayed = self.store.replayed.is_some();
        let content = Content::Capture(capture.clone().into());
        chain.append(name.with_added_extension(manifest::EXTENSION), content, files, Some(&self.cursor))?;
        METRICS.count_sealed(&capture);
        if self.cursor_seen.borrow().is_none() {
            run_list::add_run(self.store.root(), &self.host, self.run)?;
        }
        Ok(cursor_bytes)
    }
}
