//! Restores missing or damaged `_keys/N.pub` files. An OpenSSH signature contains its public key, so the endorsements
//! and the manifests' signatures have a copy of every key that was used.

use std::path::Path;

use anyhow::{Context, Result};
use pidcap_kafka::say;
use ssh_key::{PrivateKey, PublicKey, SshSig};

use super::{
    chain, chain_state,
    keys::{self, FOR_KEYS, FOR_MANIFESTS, Keys},
    manifest,
};
use crate::disk;

pub struct PublicKeys {
    pub count: usize,
    pub latest: PublicKey,
    /// `latest`, and the earlier keys to which an unbroken sequence of endorsements leads from it.
    pub endorsed: Keys,
}

fn read_signature(path: &Path) -> Option<(SshSig, PublicKey)> {
    let signature = SshSig::from_pem(manifest::read_bounded(path).ok()?).ok()?;
    let key = signature.public_key().clone().into();
    Some((signature, key))
}

/// The key that made the signature at `path`, if that signature is valid for `message`.
fn find_signer(path: &Path, namespace: &str, message: &[u8]) -> Option<PublicKey> {
    let (signature, key) = read_signature(path)?;
    key.verify(namespace, message, &signature).is_ok().then_some(key)
}

/// Key `number + 1`, if it has endorsed `key` as key `number`.
fn find_successor(root: &Path, number: usize, key: &PublicKey) -> Option<PublicKey> {
    find_signer(&keys::endorsement_path(root, number + 1, number), FOR_KEYS, keys::public_text(key).ok()?.as_bytes())
}

/// For each host, the key that signed its head or, if that is damaged, another of its manifests.
fn list_recent_signers(root: &Path) -> Result<Vec<PublicKey>> {
    let find_manifest_signer =
        |path: &Path| find_signer(&manifest::signature_of(path), FOR_MANIFESTS, &manifest::read_bounded(path).ok()?);
    let mut signers = Vec::new();
    for host in disk::hosts(root)? {
        let directory = root.join(host.as_str());
        let journal = chain_state::read_journal(&chain::head_path(root, &host));
        signers.extend(match journal.and_then(|journal| find_manifest_signer(&directory.join(journal.head.name))) {
            None => manifest::paths(&directory)?.iter().rev().find_map(|path| find_manifest_signer(path)),
            signer => signer,
        });
    }
    Ok(signers)
}

/// Finds the key that key `number + 1` endorsed.
fn recover_retired_key(root: &Path, number: usize) -> Result<Option<PublicKey>> {
    let endorsements = [number + 1, number - 1].map(|other| keys::endorsement_path(root, number, other));
    let manifests =
        disk::hosts(root)?.into_iter().flat_map(|host| manifest::paths(&root.join(host.as_str())).unwrap_or_default());
    let signatures = endorsements.into_iter().chain(manifests.map(|path| manifest::signature_of(&path)));
    let mut candidates = signatures.filter_map(|path| Some(read_signature(&path)?.1));
    Ok(candidates.find(|key| find_successor(root, number, key).is_some()))
}

/// Finds the key that follows `retired_keys`. Where the hosts' signers differ, `configured_key` is preferred.
fn recover_latest_key(
    root: &Path,
    retired_keys: &[Option<PublicKey>],
    configured_key: Option<&PublicKey>,
) -> Result<Option<PublicKey>> {
    if let Some(Some(previous)) = retired_keys.last()
        && let Some(key) = find_successor(root, retired_keys.len(), previous)
    {
        return Ok(Some(key));
    }
    let mut signers = list_recent_signers(root)?;
    signers.retain(|signer| !retired_keys.iter().flatten().any(|retired| retired == signer));
    Ok(signers.into_iter().max_by_key(|signer| Some(signer) == configured_key))
}

fn restore_key(root: &Path, number: usize, key: &PublicKey) -> Result<()> {
    let path = keys::public_path(root, number);
    disk::quarantine_file(&path)?;
    disk::write_durably(&path, keys::public_text(key)?.as_bytes())?;
    disk::copy_owner(&root.join(chain::FOLDER), root, &path)?;
    say!("pidcap: {path:?} is missing or damaged: restored {} from its signatures", keys::fingerprint(key));
    Ok(())
}

/// None if nothing in the archive is signed yet and it has no usable key. The caller holds the lock of `_keys/`.
pub fn read_or_restore(root: &Path, configured_key: Option<&PrivateKey>) -> Result<Option<PublicKeys>> {
    let configured_key = configured_key.map(|key| PublicKey::from(key.public_key().key_data().clone()));
    let read_key = |number| keys::parse_public_key(&manifest::read_bounded(&keys::public_path(root, number)).ok()?);
    let exists =
        |number| keys::public_path(root, number).exists() || keys::endorsement_path(root, number, number - 1).exists();
    let count = 1 + (2..).take_while(|number| exists(*number)).count();

    let mut retired_keys = Vec::new();
    for number in 1..count {
        let mut key = read_key(number);
        if key.as_ref().is_none_or(|key| find_successor(root, number, key).is_none())
            && read_signature(&keys::endorsement_path(root, number + 1, number)).is_some()
            && let Some(recovered) = recover_retired_key(root, number)?
        {
            restore_key(root, number, &recovered)?;
            key = Some(recovered);
        }
        retired_keys.push(key);
    }

    let mut latest = read_key(count);
    // A changed byte can turn a key into another valid key.
    if (latest.is_none() || latest != configured_key)
        && let Some(recovered) = recover_latest_key(root, &retired_keys, configured_key.as_ref())?
        && (latest.is_none() || Some(&recovered) == configured_key.as_ref())
    {
        restore_key(root, count, &recovered)?;
        latest = Some(recovered);
    }
    if latest.is_none() && count == 1 {
        return Ok(None);
    }
    let latest = latest.with_context(|| {
        format!("{:?} is damaged, and no signature contains that key: restore it", keys::public_path(root, count))
    })?;

    let mut endorsed = vec![latest.clone()];
    for (index, key) in retired_keys.into_iter().enumerate().rev() {
        let Some(key) = key.filter(|key| find_successor(root, index + 1, key).as_ref() == endorsed.last()) else {
            break;
        };
        endorsed.push(key);
    }
    endorsed.reverse();
    Ok(Some(PublicKeys { count, latest, endorsed: Keys(endorsed) }))
}
