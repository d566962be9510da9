//! The key with which this host signs its records. `FILE.pub` has its public half, and `FILE.backup` a copy from
//! which a damaged key is restored, so that the host stays enrolled.

use std::{fs, io::Write, path::Path};

use anyhow::{Context, Result};
use pidcap_kafka::say;
use pidcap_schemas::signature::HostKey;
use pidcap_service::key;
use ssh_key::{LineEnding, PrivateKey, PublicKey};

const OPTION: &str = "--host-key";

/// Makes it if it is missing. Returns it with its public half as OpenSSH writes that.
pub fn open(path: &Path) -> Result<(HostKey, String)> {
    let key = key::read_or_make(path, OPTION).or_else(|error| recover_key(path, error))?;
    let (pair, public) = (key.key_data().ed25519().context("it is no Ed25519 key")?, key.public_key().to_openssh()?);
    // Best effort, both: the directory may be read-only.
    let _ = fs::write(path.with_added_extension("pub"), format!("{public}\n"));
    let _ = store_key(&key, &path.with_added_extension("backup"));
    Ok((HostKey::new(&pair.private.to_bytes()), public))
}

/// Replaces the file atomically, with mode 0600, unless it has that key already.
fn store_key(key: &PrivateKey, path: &Path) -> Result<()> {
    if key::read(path, OPTION).ok().flatten().as_ref() != Some(key) {
        let mut file = tempfile::NamedTempFile::new_in(std::path::absolute(path)?.with_file_name(""))?;
        file.write_all(key.to_openssh(LineEnding::LF)?.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
    }
    Ok(())
}

/// Returns `error` unless `path` was a host key before, as its `.pub` file shows, and is no OpenSSH key now.
/// So a mistyped path, or a key with a passphrase, is never replaced.
fn recover_key(path: &Path, error: anyhow::Error) -> Result<PrivateKey> {
    let public = fs::read_to_string(path.with_added_extension("pub")).ok();
    let public = public.and_then(|line| PublicKey::from_openssh(&line).ok());
    let Some(public) = public.filter(|public| public.algorithm().is_ed25519()) else { return Err(error) };
    let contents = fs::read(path);
    if contents.as_ref().is_ok_and(|bytes| PrivateKey::from_openssh(bytes).is_ok()) {
        return Err(error);
    }
    let backup = key::read(&path.with_added_extension("backup"), OPTION).ok().flatten();
    let backup = backup.filter(|backup| backup.public_key().key_data() == public.key_data());
    // A read error may pass, so only a file that was read is replaced.
    let damaged_path = path.with_added_extension("damaged");
    let is_saved = contents.is_ok() && fs::copy(path, &damaged_path).is_ok();
    match backup {
        Some(backup) => {
            let is_restored = is_saved && store_key(&backup, path).is_ok();
            let action = if is_restored { "it was restored from" } else { "using" };
            say!("pidcap-probe: the host key {path:?} is damaged or unreadable: {action} its backup");
            Ok(backup)
        }
        None if is_saved && fs::remove_file(path).is_ok() => {
            say!(
                "pidcap-probe: the host key {path:?} is damaged and has no backup, so a new one replaces it: \
                 if this host is enrolled, its records are set aside until pidcap hosts enrol has the new key"
            );
            key::read_or_make(path, OPTION)
        }
        None => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_key_is_restored_from_its_backup() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("host-key");
        let (_, public) = open(&path).unwrap();
        let intact = fs::read(&path).unwrap();
        for damaged in [&b""[..], &intact[..200], &[0; 400]] {
            fs::write(&path, damaged).unwrap();
            assert_eq!(open(&path).unwrap().1, public);
            assert_eq!(fs::read(&path).unwrap(), intact);
        }
    }

    #[test]
    fn a_damaged_key_without_a_backup_is_kept_and_replaced() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("host-key");
        let (_, public) = open(&path).unwrap();
        fs::remove_file(path.with_added_extension("backup")).unwrap();
        fs::write(&path, "damaged").unwrap();
        assert_ne!(open(&path).unwrap().1, public);
        assert_eq!(fs::read(path.with_added_extension("damaged")).unwrap(), b"damaged");
    }

    #[test]
    fn a_deleted_key_is_not_restored() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("host-key");
        let (_, public) = open(&path).unwrap();
        fs::remove_file(&path).unwrap();
        assert_ne!(open(&path).unwrap().1, public);
    }

    #[test]
    fn a_file_that_was_never_a_host_key_is_refused_and_left_alone() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "notes").unwrap();
        assert!(open(file.path()).is_err());
        assert_eq!(fs::read(&file).unwrap(), b"notes");
    }
}
