//! Opens sealed files. Searches and the indexer read them only through this module, which checks each manifest against
//! its signature and each file against the SHA-256 in its manifest.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use pidcap_schemas::HostName;
use serde::Serialize;
use sha2::{Digest, Sha256};
use ssh_key::PublicKey;

use super::scanner::{Packet, STEP_BYTES, Scanner};
use crate::{
    disk,
    seal::{
        keys::{self, Keys, Signed},
        manifest::{self, Link},
        verify::Report,
    },
};

/// Twice the size at which the archiver stops adding to a process log or a connection log.
const LOG_BYTES_MAX: u64 = 128 << 20;

/// The context of an error in a sealed file.
pub fn describe_unusable(path: &Path) -> String {
    format!("cannot use {path:?} (run pidcap verify)")
}

/// As a receipt lists it.
#[derive(Serialize)]
pub struct Seal {
    /// Relative to the host's directory.
    pub manifest: PathBuf,
    pub link: u64,
    pub sealed_sha256: String,
    pub signed_by: String,
}

/// A file that a signed manifest lists.
pub struct SealedFile {
    pub path: PathBuf,
    pub seal: Seal,
}

impl SealedFile {
    pub fn open(&self) -> Result<File> {
        Ok(disk::open_plain(&self.path)?)
    }

    /// `hash` has been fed all bytes of the file.
    pub fn check_hash(&self, hash: Sha256) -> Result<()> {
        ensure!(hex::encode(hash.finalize()) == self.seal.sealed_sha256, "it has been changed since it was sealed");
        Ok(())
    }

    pub fn check_contents(&self) -> Result<()> {
        HashingReader::new(self.open()?).check_rest(self)
    }

    /// Returns a log's compressed bytes once they have passed the check.
    pub fn read_log(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open()?.take(LOG_BYTES_MAX).read_to_end(&mut bytes)?;
        self.check_hash(Sha256::new_with_prefix(&bytes))?;
        Ok(bytes)
    }

    /// Scans a packet file from the position that `scanner` and `hash` have reached. The check comes last, so the
    /// caller must discard what `take` received if this fails.
    pub fn scan_packets(&self, mut scanner: Scanner, mut hash: Sha256, take: impl FnMut(&Packet)) -> Result<File> {
        let file = self.open()?;
        scanner.stop_at(None);
        scanner.run_to_end(&file, &mut Vec::new(), &mut hash, take)?;
        scanner.must_be_at_end(&file)?;
        self.check_hash(hash)?;
        Ok(file)
    }
}

/// Reads parts of a file in ascending order, and hashes the bytes between them too.
pub struct HashingReader {
    reader: BufReader<File>,
    hash: Sha256,
    position: u64,
}

impl HashingReader {
    pub fn new(file: File) -> Self {
        Self { reader: BufReader::with_capacity(STEP_BYTES, file), hash: Sha256::new(), position: 0 }
    }

    /// Stops early at the end of the file.
    fn skip_to(&mut self, position: u64) -> io::Result<()> {
        while self.position < position {
            let buffered = self.reader.fill_buf()?;
            let byte_count = (position - self.position).min(buffered.len() as u64) as usize;
            if byte_count == 0 {
                break;
            }
            self.hash.update(&buffered[..byte_count]);
            self.reader.consume(byte_count);
            self.position += byte_count as u64;
        }
        Ok(())
    }

    pub fn read_at(&mut self, position: u64, bytes: &mut [u8]) -> Result<()> {
        ensure!(position >= self.position, "it is not what was indexed");
        self.skip_to(position)?;
        self.reader.read_exact(bytes)?;
        self.hash.update(&*bytes);
        self.position += bytes.len() as u64;
        Ok(())
    }

    /// Reads to the end of the file, and checks its hash.
    pub fn check_rest(mut self, sealed: &SealedFile) -> Result<()> {
        self.skip_to(u64::MAX)?;
        sealed.check_hash(self.hash)
    }
}

pub struct Seals {
    pub root: PathBuf,
    pub keys: Keys,
    /// By number. None to accept all of the archive's keys.
    trusted: Option<BTreeSet<usize>>,
}

impl Seals {
    pub fn open(root: &Path, trusted: Option<&[PublicKey]>) -> Result<Self> {
        let keys = Keys::read(root)?;
        Ok(Self { root: root.to_owned(), trusted: Report::default().trusted_keys(root, &keys, trusted), keys })
    }

    pub fn has_trusted_keys(&self) -> bool {
        self.trusted.is_some()
    }

    /// `name` is relative to the host's directory.
    pub fn open_manifest(&self, host: &HostName, name: &Path) -> Result<Signed> {
        ensure!(manifest::stays_inside(name), "its manifest lies outside the host's directory");
        let path = self.root.join(host.as_str()).join(name);
        let signed = self.keys.open(&path, &manifest::signature_of(&path)).context("its manifest is not sound")?;
        let is_trusted = self.trusted.as_ref().is_none_or(|trusted| trusted.contains(&signed.key));
        ensure!(is_trusted, "it is signed by a key that you do not trust");
        let has_own_name = signed.manifest.host == host.as_str() && signed.manifest.name == name;
        ensure!(has_own_name, "its manifest is that of another file");
        Ok(signed)
    }

    pub fn open_link(&self, host: &HostName, link: &Link) -> Result<Signed> {
        let signed = self.open_manifest(host, &link.name)?;
        ensure!(signed.link == *link, "its manifest has been replaced");
        Ok(signed)
    }

    pub fn find_file(&self, host: &HostName, stem: &str, extension: &str) -> Result<SealedFile> {
        let manifest_name = PathBuf::from(format!("{stem}.{}", manifest::EXTENSION));
        let Signed { manifest, key, .. } = self.open_manifest(host, &manifest_name)?;
        let name = PathBuf::from(format!("{stem}.{extension}"));
        let listed = manifest.file_names().find(|(listed_name, _)| *listed_name == name);
        let sealed_sha256 = listed.context("its manifest does not list it")?.1.clone();
        let signed_by = keys::fingerprint(&self.keys.0[key - 1]);
        let seal = Seal { manifest: manifest_name, link: manifest.link, sealed_sha256, signed_by };
        Ok(SealedFile { path: super::path(&self.root, host, stem, extension), seal })
    }

    /// Calls `read` on that file, and adds the file's path and the remedy to any error.
    pub fn read_file<T>(
        &self,
        host: &HostName,
        stem: &str,
        extension: &str,
        read: impl FnOnce(&SealedFile) -> Result<T>,
    ) -> Result<T> {
        let outcome = self.find_file(host, stem, extension).and_then(|file| read(&file));
        outcome.with_context(|| describe_unusable(&super::path(&self.root, host, stem, extension)))
    }
}
