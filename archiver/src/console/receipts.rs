//! The receipts of the console's downloads, and the key that signs them.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use pidcap_kafka::say;
use ssh_key::{HashAlg, PrivateKey, PublicKey};

use crate::{
    disk,
    export::receipt::{self, Receipt},
    seal::{
        keys::{self, Keys},
        manifest,
    },
};

pub struct Receipts {
    directory: PathBuf,
    key: PrivateKey,
}

/// Keeps a different public key under another name, since earlier receipts are verified with it.
fn write_public_key(path: &Path, key: &PublicKey) -> Result<()> {
    let earlier_key = fs::read_to_string(path).ok().and_then(|text| PublicKey::from_openssh(&text).ok());
    if let Some(earlier_key) = earlier_key.filter(|earlier_key| earlier_key.key_data() != key.key_data()) {
        let kept_path =
            path.with_added_extension(hex::encode(&earlier_key.fingerprint(HashAlg::Sha256).as_bytes()[..8]));
        fs::rename(path, &kept_path)?;
        say!("pidcap: receipts are signed with a new key; the public key of earlier ones is now {kept_path:?}");
    }
    Ok(disk::write_durably(path, keys::public_text(key)?.as_bytes())?)
}

impl Receipts {
    pub fn open(state: &Path) -> Result<Self> {
        let key_path = state.join("receipt-key");
        let key =
            pidcap_service::key::read_or_make(&key_path, "--state").map_err(|error| match key_path.is_file() {
                true => {
                    anyhow!("{key_path:?} is damaged or unreadable: restore it, or delete it to sign with a new key")
                }
                false => error,
            })?;
        let public_path = key_path.with_added_extension("pub");
        write_public_key(&public_path, key.public_key()).with_context(|| format!("cannot write {public_path:?}"))?;
        Ok(Self { directory: state.join("receipts"), key })
    }

    /// Of the receipt and of its signature.
    fn get_paths(&self, file_name: &str) -> [PathBuf; 2] {
        let path = self.directory.join(file_name).with_added_extension(receipt::EXTENSION);
        [path.clone(), manifest::signature_of(&path)]
    }

    pub fn store(&self, file_name: &str, receipt: &Receipt) -> Result<()> {
        for (path, text) in self.get_paths(file_name).iter().zip(receipt.signed(&self.key)?) {
            disk::write_durably(path, text.as_bytes()).with_context(|| format!("cannot write {path:?}"))?;
        }
        Ok(())
    }

    /// Returns the receipt and its signature if they match.
    pub fn read(&self, file_name: &str) -> Result<[String; 2]> {
        let [path, signature_path] = self.get_paths(file_name);
        let read_checked = || -> Result<_> {
            let (text, signature) = (fs::read_to_string(&path)?, fs::read_to_string(&signature_path)?);
            Keys(vec![self.key.public_key().clone()]).signer(
                receipt::PURPOSE,
                text.as_bytes(),
                signature.as_bytes(),
            )?;
            Ok([text, signature])
        };
        read_checked().with_context(|| format!("the receipt {path:?} is damaged (download the packets again)"))
    }
}
