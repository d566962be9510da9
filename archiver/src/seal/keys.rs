//! The archive's public keys: `_keys/1.pub`, `2.pub` and so on. At a rotation the two keys sign each other.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use ssh_key::{HashAlg, LineEnding, PublicKey, SshSig};

use super::manifest::{self, Link, Manifest};
use crate::disk;

pub const FOLDER: &str = "_keys";
/// As in `ssh-keygen -n`, so that a signature made for one purpose is of no use for another.
pub const FOR_MANIFESTS: &str = "pidcap";
pub const FOR_KEYS: &str = "pidcap-key";

pub fn public_path(root: &Path, number: usize) -> PathBuf {
    root.join(FOLDER).join(format!("{number}.pub"))
}

pub fn endorsement_path(root: &Path, by: usize, of: usize) -> PathBuf {
    root.join(FOLDER).join(format!("{by}-endorses-{of}.sig"))
}

pub fn public_text(key: &PublicKey) -> Result<String> {
    Ok(PublicKey::new(key.key_data().clone(), "").to_openssh()? + "\n")
}

/// Accepts only the encoding that `public_text` produces.
pub fn parse_public_key(bytes: &[u8]) -> Option<PublicKey> {
    let key = PublicKey::from_openssh(str::from_utf8(bytes).ok()?).ok()?;
    public_text(&key).is_ok_and(|text| text.as_bytes() == bytes).then_some(key)
}

pub fn fingerprint(key: &PublicKey) -> String {
    key.fingerprint(HashAlg::Sha256).to_string()
}

/// A key's number is its place here, from 1.
pub struct Keys(pub Vec<PublicKey>);

/// A manifest that one of the archive's keys has signed.
pub struct Signed {
    pub manifest: Manifest,
    pub link: Link,
    pub key: usize,
}

impl Keys {
    pub fn read(root: &Path) -> Result<Self> {
        let mut keys = Vec::new();
        loop {
            let path = public_path(root, keys.len() + 1);
            let Some(bytes) = disk::if_present(fs::read(&path)).with_context(|| format!("cannot read {path:?}"))?
            else {
                return Ok(Self(keys));
            };
            let key = parse_public_key(&bytes);
            keys.push(key.with_context(|| format!("{path:?} has been changed: restore it, or restart the archiver"))?);
        }
    }

    /// The number of the key that made the signature.
    pub fn signer(&self, purpose: &str, message: &[u8], signature: &[u8]) -> Result<usize> {
        // Only one spelling is accepted, so that no byte can change unnoticed.
        let is_canonical = |read: &SshSig| {
            read.version() == SshSig::VERSION
                && read.to_pem(LineEnding::LF).is_ok_and(|pem| pem.as_bytes() == signature)
        };
        let signature = SshSig::from_pem(signature).ok().filter(is_canonical).context("its signature is damaged")?;
        let place = self.0.iter().position(|key| key.key_data() == signature.public_key());
        let place = place.context("it is signed by a key that is not this archive's")?;
        self.0[place].verify(purpose, message, &signature).map_err(|_| anyhow!("it does not match its signature"))?;
        Ok(place + 1)
    }

    pub fn open(&self, manifest: &Path, signature: &Path) -> Result<Signed> {
        let text = manifest::read_bounded(manifest)?;
        let signature = manifest::read_bounded(signature).context("its signature, a .sig file, cannot be read")?;
        let key = self.signer(FOR_MANIFESTS, &text, &signature)?;
        let manifest = Manifest::parse(&text)?;
        Ok(Signed { link: manifest.as_link(&text), manifest, key })
    }

    /// Also checks that the manifest was sealed for the host of `host_directory`, and under the name of `path`.
    pub fn open_in(&self, host_directory: &Path, path: &Path) -> Result<Signed> {
        let signed = self.open(path, &manifest::signature_of(path))?;
        let Manifest { host, name, .. } = &signed.manifest;
        let is_expected_path = host_directory.file_name() == Some(host.as_ref()) && host_directory.join(name) == path;
        ensure!(is_expected_path, "it was sealed as {name:?} of {host:?}");
        Ok(signed)
    }

    /// False if there is no such endorsement.
    pub fn endorses(&self, root: &Path, by: usize, of: usize) -> Result<bool> {
        let Some(signature) = disk::if_present(manifest::read_bounded(&endorsement_path(root, by, of)))? else {
            return Ok(false);
        };
        let signer = self.signer(FOR_KEYS, public_text(&self.0[of - 1])?.as_bytes(), &signature)?;
        ensure!(signer == by, "it is signed by key {signer}");
        Ok(true)
    }
}

/// Reads `.pub` files, and lists of them such as ssh-keygen's allowed signers.
pub fn read_trusted(path: &Path) -> Result<Vec<PublicKey>> {
    let unfit = || format!("cannot read a public key from {path:?}: give --trust the .pub file beside the signing key");
    let text = crate::text::read_lines(path).with_context(unfit)?;
    let key = |line: &String| {
        let words: Vec<_> = line.split_whitespace().skip_while(|word| *word != "ssh-ed25519").take(2).collect();
        PublicKey::from_openssh(&words.join(" ")).ok()
    };
    text.iter().map(key).collect::<Option<Vec<_>>>().filter(|keys| !keys.is_empty()).with_context(unfit)
}
