//! Adds manifests to hosts' chains.
//! - A manifest and its files appear together or not at all. They are written under unfinished names, and
//!   a journal then lists them. Whoever finds that journal after a crash completes the renaming.
//! - The journal of the latest link stays, as `_chains/HOST.json`, and is the chain's head.
//! - A lock on `_chains/HOST.lock` keeps other processes out meanwhile.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use pidcap_kafka::say;
use pidcap_schemas::HostName;
use serde::{Deserialize, Serialize};

use super::{
    chain_state::{self, ChainState},
    heads::Announcer,
    keys::{self, Keys},
    manifest::{self, Content, Link, Manifest},
    signer::{KeyArgs, Signer},
};
use crate::{disk, index::follower::News};

pub const FOLDER: &str = "_chains";

#[derive(Serialize, Deserialize)]
pub struct Journal {
    pub head: Link,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hold_record: Option<Link>,
    /// Within the archive.
    pub files: Vec<PathBuf>,
}

impl Journal {
    /// `head` is the link of `manifest`.
    pub fn new(manifest: &Manifest, head: Link, files: Vec<PathBuf>) -> Self {
        Self { hold_record: chain_state::get_latest_hold_record(manifest, &head), head, files }
    }
}

pub fn head_path(root: &Path, host: &HostName) -> PathBuf {
    root.join(FOLDER).join(format!("{host}.json"))
}

pub fn pending_path(root: &Path, host: &HostName) -> PathBuf {
    root.join(FOLDER).join(format!("{host}.pending"))
}

/// The hosts that have a chain.
pub fn hosts(root: &Path) -> io::Result<Vec<HostName>> {
    let heads = disk::entries(&root.join(FOLDER))?.into_iter().filter(|path| path.extension() == Some("json".as_ref()));
    Ok(heads.filter_map(|path| path.file_stem()?.to_str()?.parse().ok()).collect())
}

/// The hosts that have a chain or a directory.
pub fn list_all_hosts(root: &Path) -> io::Result<BTreeSet<HostName>> {
    Ok(disk::hosts(root)?.into_iter().chain(hosts(root)?).collect())
}

fn sync_folders(root: &Path, files: &[PathBuf]) -> io::Result<()> {
    let folders: BTreeSet<_> = files.iter().filter_map(|file| file.parent()).collect();
    folders.into_iter().try_for_each(|folder| {
        disk::if_present(File::open(root.join(folder)))?.map_or(Ok(()), |directory| directory.sync_all())
    })
}

pub struct Chains {
    pub root: PathBuf,
    signer: Signer,
    pub announcer: Option<Announcer>,
    /// For the index.
    pub news: Option<News>,
}

impl Chains {
    /// Makes the archive and the key if they are not there.
    pub fn open(root: &Path, key: &KeyArgs) -> Result<Self> {
        let make = || {
            let root = std::path::absolute(root)?;
            for directory in [FOLDER, keys::FOLDER] {
                disk::repair_directory(&root.join(directory))?;
            }
            disk::make_folder(&root.join(FOLDER))?;
            match tempfile::tempfile_in(&root).map_err(anyhow::Error::from) {
                // That may pass.
                Err(error) if !disk::is_full(&error) => Err(error),
                _ => Ok(root),
            }
        };
        let root = make().with_context(|| disk::unwritable(root))?;
        Ok(Self { signer: Signer::open(&root, key)?, root, announcer: None, news: None })
    }

    pub fn lock<'a>(&'a self, host: &'a HostName) -> Result<Chain<'a>> {
        let chain = Chain { chains: self, host, _lock: disk::lock(&lock_path(&self.root, host))? };
        if pending_path(&self.root, host).exists() {
            chain.recover_append()?;
        }
        Ok(chain)
    }

    /// Completes a link that a crash interrupted.
    pub fn recover(&self, host: &HostName) -> Result<()> {
        if pending_path(&self.root, host).exists() { self.lock(host).map(drop) } else { Ok(()) }
    }

    /// Completes an interrupted append, and rewrites the head file if it is missing or damaged.
    pub fn repair_head(&self, host: &HostName) -> Result<()> {
        self.recover(host)?;
        let keys = self.get_endorsed_keys()?;
        if chain_state::is_head_file_valid(&self.root, &keys, host) {
            return Ok(());
        }
        let chain = self.lock(host)?;
        let ChainState { head: Some(head), hold_record } = chain.read_state()? else { return Ok(()) };
        let path = head_path(&self.root, host);
        if chain_state::read_journal(&path).is_none_or(|journal| journal.head != head) {
            say!("pidcap: {path:?} is missing or damaged: restored it from the manifests, at link {}", head.link);
            chain.commit(&Journal { head, hold_record, files: Vec::new() })?;
        }
        Ok(())
    }

    pub fn get_endorsed_keys(&self) -> Result<Arc<Keys>> {
        self.signer.get_endorsed_keys()
    }
}

pub fn lock_path(root: &Path, host: &HostName) -> PathBuf {
    root.join(FOLDER).join(format!("{host}.lock"))
}

pub struct Chain<'a> {
    chains: &'a Chains,
    host: &'a HostName,
    _lock: File,
}

impl Chain<'_> {
    pub fn folder(&self) -> PathBuf {
        self.chains.root.join(self.host.as_str())
    }

    pub fn read_state(&self) -> Result<ChainState> {
        Ok(ChainState::read(&self.chains.root, &*self.chains.get_endorsed_keys()?, self.host)?)
    }

    pub fn next_link(&self) -> Result<u64> {
        Ok(self.read_state()?.get_next_link())
    }

    /// Completes an append that a crash interrupted. Without a valid journal, it is reconstructed from the manifest.
    pub fn recover_append(&self) -> Result<()> {
        let root = &self.chains.root;
        let keys = self.chains.get_endorsed_keys()?;
        let pending = pending_path(root, self.host);
        if let Some(journal) = chain_state::read_journal(&pending)
            && chain_state::is_journal_valid(&self.folder(), &keys, &journal)
        {
            return self.complete(&journal);
        }
        let journal = chain_state::reconstruct_journal(root, &keys, self.host)?;
        if let Some(quarantined) = disk::quarantine_file(&pending)? {
            say!("pidcap: the journal {pending:?} is damaged: moved it to {quarantined:?}, and used the manifests");
        }
        journal.map_or(Ok(()), |journal| self.commit(&journal))
    }

    /// `files` lie beside `name`, synced, under their unfinished or their final names. `cursor` is unfinished too,
    /// and replaces the one before.
    pub fn append(
        &self,
        name: PathBuf,
        content: Content,
        files: BTreeMap<String, String>,
        cursor: Option<&Path>,
    ) -> Result<()> {
        let (root, path, state) = (&self.chains.root, self.folder().join(&name), self.read_state()?);
        ensure!(!path.exists(), "{path:?} exists, and evidence is never replaced: run pidcap verify");
        let manifest = Manifest {
            version: manifest::VERSION,
            host: self.host.to_string(),
            link: state.get_next_link(),
            name,
            previous: state.head,
            sealed: jiff::Timestamp::now(),
            archiver: env!("CARGO_PKG_VERSION").to_owned(),
            content,
            hold_record: state.hold_record,
            cursor: cursor.map(|cursor| disk::read_json(&disk::unfinished(cursor))).transpose()?.flatten(),
            files,
        };
        let (text, signature) = (manifest.to_text(), manifest::signature_of(&path));
        disk::write_unfinished(&path, text.as_bytes())?;
        disk::write_unfinished(&signature, self.chains.signer.sign(text.as_bytes())?.as_bytes())?;

        let data = manifest.files.keys().map(|file| path.with_file_name(file)).filter(|file| !file.exists());
        let paths = data.chain([signature, path.clone()]).chain(cursor.map(Path::to_owned));
        let files = paths.map(|file| Ok(file.strip_prefix(root)?.to_owned())).collect::<Result<Vec<_>>>()?;
        sync_folders(root, &files)?;
        self.commit(&Journal::new(&manifest, manifest.as_link(text.as_bytes()), files))
    }

    fn commit(&self, journal: &Journal) -> Result<()> {
        let root = &self.chains.root;
        let pending = pending_path(root, self.host);
        disk::write_unfinished(&pending, &disk::json(journal))?;
        // After a command under sudo, the archiver must still be able to read these files and write to their directories.
        if nix::unistd::geteuid().is_root() {
            for path in journal.files.iter().map(|file| root.join(file)).chain([pending.clone()]) {
                disk::copy_owner(&root.join(FOLDER), root, &disk::unfinished(&path))?;
            }
        }
        fs::rename(disk::unfinished(&pending), &pending)?;
        disk::sync_parent(&pending)?;
        self.complete(journal)
    }

    fn complete(&self, journal: &Journal) -> Result<()> {
        let root = &self.chains.root;
        for file in journal.files.iter().filter(|file| manifest::stays_inside(file)) {
            disk::if_present(fs::rename(disk::unfinished(&root.join(file)), root.join(file)))?;
        }
        sync_folders(root, &journal.files)?;
        let head = head_path(root, self.host);
        if head.is_dir() {
            disk::quarantine_file(&head)?;
        }
        fs::rename(pending_path(root, self.host), &head)?;
        // Or after a power cut the journal could publish the run's next cursor too early.
        disk::sync_parent(&head)?;
        self.chains.announcer.iter().for_each(|announcer| announcer.announce(self.host, &journal.head));
        self.chains.news.iter().for_each(|news| news.sealed(self.host));
        Ok(())
    }
}
