//! Files that appear whole or not at all, and that others cannot read.

use std::{
    fs::{self, DirBuilder, File, OpenOptions},
    io::{self, BufReader, ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use pidcap_schemas::HostName;
use serde::{Serialize, de::DeserializeOwned};
use sha2::{Digest, Sha256};

pub const UNFINISHED: &str = "partial";
const NO_FOLLOW: i32 = rustix::fs::OFlags::NOFOLLOW.bits() as i32;

pub fn unwritable(folder: &Path) -> String {
    format!("cannot write to the archive {folder:?} (give --archive a writable folder on a disk with room)")
}

/// Adds the remedy to those errors that are the disk's.
pub fn blame(folder: &Path) -> impl Fn(anyhow::Error) -> anyhow::Error {
    |error| if error.chain().any(|cause| cause.is::<io::Error>()) { error.context(unwritable(folder)) } else { error }
}

pub fn is_full(error: &anyhow::Error) -> bool {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|cause| matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
}

/// On the file system of `path`, for a user other than root.
pub fn get_free_bytes(path: &Path) -> io::Result<u64> {
    let statistics = rustix::fs::statvfs(path)?;
    Ok(statistics.f_bavail * statistics.f_frsize)
}

pub fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

/// The path must be absolute.
pub fn make_folder(path: &Path) -> io::Result<()> {
    if let Some(parent) = path.parent().filter(|_| !path.is_dir()) {
        make_folder(parent)?;
        DirBuilder::new().recursive(true).mode(0o750).create(path)?;
        sync_parent(path)?;
    }
    Ok(())
}

pub fn unfinished(path: &Path) -> PathBuf {
    path.with_added_extension(UNFINISHED)
}

pub fn create_unfinished(path: &Path) -> io::Result<File> {
    let create = || {
        make_folder(path.parent().unwrap_or(path))?;
        // A new file, since an archiver that is frozen may have the old one open.
        if_present(fs::remove_file(unfinished(path)))?;
        OpenOptions::new().write(true).create_new(true).mode(0o640).open(unfinished(path))
    };
    // Expiry may remove an empty folder in between.
    create().or_else(|_| create())
}

/// On a file, since NFS keeps a folder's lock to one machine.
pub fn lock(path: &Path) -> io::Result<File> {
    let folder = path.parent().unwrap_or(path);
    make_folder(folder)?;
    let (file, owner) = (
        OpenOptions::new().append(true).create(true).mode(0o640).custom_flags(NO_FOLLOW).open(path)?,
        folder.metadata()?,
    );
    // After a command under sudo, the archiver must still be able to open it.
    let _only_root_may = std::os::unix::fs::fchown(&file, Some(owner.uid()), Some(owner.gid()));
    file.lock()?;
    Ok(file)
}

/// Under sudo, what a command makes must stay within the reach of the service whose folder it is in.
pub fn give_to_owner_of(root: &Path, made: &Path) -> io::Result<()> {
    copy_owner(root, root, made)
}

/// Gives `path`, and its ancestors below `root`, the owner of `reference`. Only root is able to.
pub fn copy_owner(reference: &Path, root: &Path, path: &Path) -> io::Result<()> {
    let owner = fs::metadata(reference)?;
    for path in path.ancestors().take_while(|path| *path != root) {
        let _only_root_may = std::os::unix::fs::lchown(path, Some(owner.uid()), Some(owner.gid()));
    }
    Ok(())
}

/// Renames a damaged state file, if it exists, to a unique `*.damaged` name, which is returned.
pub fn quarantine_file(path: &Path) -> io::Result<Option<PathBuf>> {
    let destination = path.with_added_extension(format!("{:08x}.damaged", fastrand::u32(..)));
    Ok(if_present(fs::rename(path, &destination))?.map(|()| destination))
}

/// If a regular file is at `path`, replaces it with a directory that contains that file.
pub fn repair_directory(path: &Path) -> io::Result<()> {
    if path.is_file()
        && let Some(quarantined) = quarantine_file(path)?
    {
        make_folder(path)?;
        fs::rename(&quarantined, path.join(quarantined.file_name().unwrap_or_default()))?;
    }
    Ok(())
}

/// An empty file, unless there is one.
pub fn make_for_archiver(root: &Path, path: &Path) -> io::Result<()> {
    make_folder(path.parent().unwrap_or(path))?;
    match OpenOptions::new().write(true).create_new(true).mode(0o640).open(path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => give_to_owner_of(root, path),
    }
}

/// To open a pipe would wait for ever, and a link could lead out of the archive.
pub fn open_plain(path: &Path) -> io::Result<File> {
    if path.symlink_metadata()?.is_file() { File::open(path) } else { Err(io::Error::other("it is no plain file")) }
}

/// For a file that will hardly be read soon. Its pages serve the next one better.
pub fn drop_from_cache(file: &File) {
    let _only_advice = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed);
}

/// Whether that name still leads to this very file.
pub fn is_named(file: &File, path: &Path) -> io::Result<bool> {
    let (open, named) = (file.metadata()?, if_present(fs::metadata(path))?);
    Ok(named.is_some_and(|named| (named.dev(), named.ino()) == (open.dev(), open.ino())))
}

pub fn write_unfinished(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = create_unfinished(path)?;
    file.write_all(bytes)?;
    file.sync_data()
}

pub fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    write_unfinished(path, bytes)?;
    fs::rename(unfinished(path), path)?;
    sync_parent(path)
}

/// For its owner's eyes alone.
pub fn write_secret(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(bytes)?;
    file.persist(path)?.sync_all()
}

/// Creates a directory of mode 0700 in `parent`, which is deleted when the result is dropped.
pub fn create_private_temporary_directory(parent: &Path) -> Result<tempfile::TempDir> {
    let created =
        tempfile::Builder::new().prefix("pidcap-").permissions(fs::Permissions::from_mode(0o700)).tempdir_in(parent);
    created.with_context(|| format!("cannot create a directory in {parent:?} (set TMPDIR to a writable directory)"))
}

pub fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub fn json(value: &impl Serialize) -> Vec<u8> {
    let mut text = serde_json::to_vec_pretty(value).expect("our types have string keys");
    text.push(b'\n');
    text
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let bytes = if_present(fs::read(path)).with_context(|| format!("cannot read {path:?}"))?;
    bytes.map(|bytes| serde_json::from_slice(&bytes).with_context(|| format!("{path:?} is damaged"))).transpose()
}

/// In order. A folder that is not there is empty.
pub fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = if_present(fs::read_dir(folder))?.into_iter().flatten();
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

/// No host's name starts with an underscore, as those of the archive's own folders do.
pub fn hosts(root: &Path) -> io::Result<Vec<HostName>> {
    let folders = entries(root)?.into_iter().filter(|path| path.is_dir());
    Ok(folders.filter_map(|path| path.file_name()?.to_str()?.parse().ok()).collect())
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

pub fn sha256_of_file(path: &Path) -> io::Result<String> {
    let mut hashed = Hashed::new(io::sink());
    io::copy(&mut BufReader::with_capacity(256 << 10, File::open(path)?), &mut hashed)?;
    Ok(hashed.finish().1)
}

/// Hashes what passes through it.
pub struct Hashed<W> {
    out: W,
    hash: Sha256,
    bytes: u64,
}

impl<W> Hashed<W> {
    pub fn new(out: W) -> Self {
        Self { out, hash: Sha256::new(), bytes: 0 }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn finish(self) -> (W, String) {
        (self.out, hex::encode(self.hash.finalize()))
    }
}

impl<W: Write> Write for Hashed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.out.write(bytes)?;
        self.hash.update(&bytes[..written]);
        self.bytes += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
