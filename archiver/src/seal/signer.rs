//! The private key: made on first use, kept outside the archive, and replaced by `pidcap rotate-key`.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard},
};

use anyhow::{Context, Result, ensure};
use pidcap_kafka::say;
use pidcap_service::key;
use ssh_key::{HashAlg, LineEnding, PrivateKey, PublicKey};

use super::{
    key_recovery,
    keys::{self, FOR_KEYS, FOR_MANIFESTS, Keys},
};
use crate::disk;

#[derive(Clone, clap::Args)]
pub struct KeyArgs {
    /// The Ed25519 key that signs manifests; made if it is missing [default: ~/.local/state/pidcap/signing-key]
    #[arg(long, value_name = "FILE")]
    pub key: Option<PathBuf>,
}

impl KeyArgs {
    fn path(&self, root: &Path) -> Result<PathBuf> {
        let path = std::path::absolute(self.key.clone().map_or_else(|| crate::own_state("signing-key", "--key"), Ok)?)?;
        let real = path.ancestors().find_map(|part| part.canonicalize().ok()).unwrap_or_default();
        ensure!(
            !real.starts_with(root.canonicalize()?),
            "the key {path:?} is inside the archive, where it would prove nothing: give --key a file elsewhere"
        );
        Ok(path)
    }

    /// Returns `--key` if it is given. Otherwise searches the default path and those of deploy/stack, the containers
    /// and the systemd unit for a readable key that signs the archive at `root`.
    pub fn discover_key(&self, root: &Path) -> Result<Option<Self>> {
        if self.key.is_some() {
            return Ok(Some(self.clone()));
        }
        let root = root.canonicalize()?;
        let Some(latest) = Keys::read(&root).ok().and_then(|mut keys| keys.0.pop()) else { return Ok(None) };
        let sibling_paths = ["keys/signing-key", "signing-key"].map(|name| root.with_file_name(name));
        let mut candidates = self.path(&root).into_iter().chain(sibling_paths);
        let path = candidates.find(|path| find(path, &latest).is_ok_and(|key| key.is_some()));
        Ok(path.map(|path| Self { key: Some(path) }))
    }
}

fn read(path: &Path) -> Result<Option<PrivateKey>> {
    key::read(path, "--key")
}

fn read_or_make(path: &Path) -> Result<PrivateKey> {
    key::read_or_make(path, "--key")
}

pub fn sign(key: &PrivateKey, purpose: &str, message: &[u8]) -> Result<String> {
    Ok(key.sign(purpose, HashAlg::Sha512, message)?.to_pem(LineEnding::LF)?)
}

/// Where a key goes when a later one takes its place, since another archive may still use it.
fn kept_as(path: &Path, key: &ssh_key::PublicKey) -> PathBuf {
    path.with_added_extension(hex::encode(&key.fingerprint(HashAlg::Sha256).as_bytes()[..8]))
}

fn lock(root: &Path) -> Result<File> {
    Ok(disk::lock(&root.join(keys::FOLDER).join("lock"))?)
}

/// The private half of `latest`, if it is at hand.
fn find(path: &Path, latest: &PublicKey) -> Result<Option<PrivateKey>> {
    let held = [read(path)?, read(&kept_as(path, latest))?];
    Ok(held.into_iter().flatten().find(|key| key.public_key().key_data() == latest.key_data()))
}

/// Writes the `.pub` file beside the private key at `path`, unless it already contains `key`.
fn write_public_half(path: &Path, key: &PublicKey) -> Result<()> {
    let public_path = path.with_added_extension("pub");
    let stored_keys = keys::read_trusted(&public_path).unwrap_or_default();
    if !stored_keys.iter().any(|stored| stored.key_data() == key.key_data()) {
        // Best effort: the key's directory may be read-only.
        if public_path.is_dir() {
            let _ = disk::quarantine_file(&public_path);
        }
        let _ = fs::write(public_path, keys::public_text(key)?);
    }
    Ok(())
}

fn publish(root: &Path, number: usize, path: &Path, key: &PrivateKey) -> Result<()> {
    write_public_half(path, key.public_key())?;
    disk::write_durably(&keys::public_path(root, number), keys::public_text(key.public_key())?.as_bytes())?;
    say!("pidcap: {root:?} is signed with {path:?} ({})", keys::fingerprint(key.public_key()));
    Ok(())
}

fn wrong_key(path: &Path, root: &Path) -> String {
    format!(
        "{path:?} is not the key that signs {root:?}: give that with --key or, if it is lost, run pidcap rotate-key --lost"
    )
}

struct LoadedKey {
    number: usize,
    private_key: PrivateKey,
    endorsed_keys: Arc<Keys>,
}

pub struct Signer {
    root: PathBuf,
    path: PathBuf,
    current: Mutex<LoadedKey>,
}

impl Signer {
    pub fn open(root: &Path, args: &KeyArgs) -> Result<Self> {
        let path = args.path(root)?;
        Ok(Self { current: Mutex::new(Self::load(root, &path)?), root: root.to_owned(), path })
    }

    fn load(root: &Path, path: &Path) -> Result<LoadedKey> {
        let _lock = lock(root)?;
        let configured_key = read(path)?;
        let Some(public_keys) = key_recovery::read_or_restore(root, configured_key.as_ref())? else {
            let private_key = read_or_make(path)?;
            publish(root, 1, path, &private_key)?;
            let endorsed_keys = Arc::new(Keys(vec![private_key.public_key().clone()]));
            return Ok(LoadedKey { number: 1, private_key, endorsed_keys });
        };
        let private_key = find(path, &public_keys.latest)?.with_context(|| wrong_key(path, root))?;
        configured_key.map(|key| write_public_half(path, key.public_key())).transpose()?;
        Ok(LoadedKey { number: public_keys.count, private_key, endorsed_keys: Arc::new(public_keys.endorsed) })
    }

    /// Follows a rotation without a restart.
    fn lock_current_key(&self) -> Result<MutexGuard<'_, LoadedKey>> {
        let mut current = self.current.lock().expect("no holder of this lock panics");
        if keys::public_path(&self.root, current.number + 1).exists() {
            *current = Self::load(&self.root, &self.path)?;
        }
        Ok(current)
    }

    pub fn sign(&self, manifest: &[u8]) -> Result<String> {
        sign(&self.lock_current_key()?.private_key, FOR_MANIFESTS, manifest)
    }

    /// The signing key and the earlier keys that it endorses. A key that was merely copied into `_keys/` is not included.
    pub fn get_endorsed_keys(&self) -> Result<Arc<Keys>> {
        Ok(self.lock_current_key()?.endorsed_keys.clone())
    }
}

/// At each step, the archive's latest key is either at the key's path or kept beside it.
pub fn rotate(root: &Path, args: &KeyArgs, lost: bool) -> Result<()> {
    let (path, _lock) = (args.path(root)?, lock(root)?);
    let public_keys = key_recovery::read_or_restore(root, read(&path)?.as_ref())?
        .with_context(|| format!("{root:?} has no key yet: check --archive"))?;
    let (number, old) = (public_keys.count, find(&path, &public_keys.latest)?);
    ensure!(old.is_some() || lost, wrong_key(&path, root));
    if let Some(displaced) = read(&path)? {
        let aside = kept_as(&path, displaced.public_key());
        fs::rename(&path, &aside)?;
        println!("the key before is now {aside:?}: delete it unless another archive uses it");
    }
    let new = read_or_make(&path)?;
    let endorse = |by: &PrivateKey, of: &ssh_key::PublicKey, file: PathBuf| {
        Ok::<_, anyhow::Error>(disk::write_durably(
            &file,
            sign(by, FOR_KEYS, keys::public_text(of)?.as_bytes())?.as_bytes(),
        )?)
    };
    let forward = keys::endorsement_path(root, number, number + 1);
    match old {
        Some(old) => endorse(&old, new.public_key(), forward)?,
        None => drop(disk::if_present(fs::remove_file(forward))?),
    }
    // This commits the rotation: after a crash, the new public key is restored from this signature.
    endorse(&new, &public_keys.latest, keys::endorsement_path(root, number + 1, number))?;
    publish(root, number + 1, &path, &new)
}
