//! What an export says of itself. Like a manifest, it is read as it is by `sha256sum -c`.

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;
use ssh_key::PrivateKey;

use super::source::Used;
use crate::{
    seal::{keys, manifest, signer},
    search::{Search, caveats::Caveats},
    text::escape,
};

pub const EXTENSION: &str = "receipt";
/// As in `ssh-keygen -n`.
pub const PURPOSE: &str = "pidcap-receipt";
const VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Receipt {
    version: u32,
    file: String,
    sha256: String,
    packets: u64,
    query: String,
    operator: String,
    exported: Timestamp,
    pidcap: &'static str,
    pub anonymized: bool,
    pub holds: Vec<String>,
    /// The caveats, in words.
    notes: Vec<String>,
    pub sources: Vec<Used>,
    coverage: Caveats,
}

impl Receipt {
    pub fn new(
        (query, search): (&str, &Search),
        operator: &str,
        [file, sha256]: [String; 2],
        sources: Vec<Used>,
    ) -> Self {
        let coverage = search.caveats();
        Self {
            version: VERSION,
            file,
            sha256,
            packets: sources.iter().map(|source| source.packets).sum(),
            query: escape(query.as_bytes()),
            operator: escape(operator.as_bytes()),
            exported: Timestamp::now(),
            pidcap: env!("CARGO_PKG_VERSION"),
            anonymized: false,
            holds: Vec::new(),
            notes: coverage.lines(),
            sources,
            coverage,
        }
    }

    /// Its text and its signature.
    pub fn signed(&self, key: &PrivateKey) -> Result<[String; 2]> {
        #[derive(Serialize)]
        struct Signed<'a> {
            signed_by: String,
            #[serde(flatten)]
            receipt: &'a Receipt,
        }
        let signed = Signed { signed_by: keys::fingerprint(key.public_key()), receipt: self };
        let text = manifest::with_sums(&signed, [(&self.file, &self.sha256)]);
        let signature = signer::sign(key, PURPOSE, text.as_bytes())?;
        Ok([text, signature])
    }
}
