//! A manifest: JSON in comment lines, then the hashes of the files beside it, so that `sha256sum -c` reads it as it is.

use std::{
    collections::BTreeMap,
    io::{self, Read},
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::counts::Counts;
use crate::disk;

pub const VERSION: u32 = 1;
pub const EXTENSION: &str = "manifest";
/// In the archive, for a file for each hold; in a host's directory, for its hold records.
pub const HOLDS_DIRECTORY: &str = "_holds";
/// Far above the largest, which is a record of expiry.
const BYTES_MAX: u64 = 64 << 20;

/// One manifest of a host's chain.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Link {
    /// Counts from 1.
    pub link: u64,
    /// Within the host's folder.
    pub name: PathBuf,
    pub sha256: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub version: u32,
    pub host: String,
    pub link: u64,
    pub name: PathBuf,
    pub previous: Option<Link>,
    /// By the archiver's clock.
    pub sealed: Timestamp,
    pub archiver: String,
    #[serde(flatten)]
    pub content: Content,
    /// The latest hold record before this link. Every manifest repeats it, so that its deletion is detected.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hold_record: Option<Link>,
    /// For a capture: a copy of the run's cursor file as of this link. Version 0.4.0 wrote none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cursor: Option<serde_json::Value>,
    /// Hashes by file name.
    #[serde(skip)]
    pub files: BTreeMap<String, String>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    Capture(Box<Capture>),
    Expiry(Expiry),
    Holds(HoldRecord),
    /// A file from before archives were sealed, as it was found.
    Adopted {
        minute: Timestamp,
    },
}

/// A stretch of one run, within one minute.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Capture {
    pub run: String,
    /// The time that it covers.
    pub from: Timestamp,
    pub to: Timestamp,
    pub then: Then,
    pub replayed: bool,
    /// Whether a key that was enrolled for the host signed all of it.
    #[serde(default)]
    pub authenticated: bool,
    /// The fingerprint of the key that signed its last batch.
    #[serde(default)]
    pub host_key: Option<String>,
    /// What limited the capture. A packet file says that itself, and this is then left out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub policy: Vec<String>,
    pub packets: Counts,
    pub process_facts: u64,
    pub process_facts_omitted: u64,
    /// None if the job kept none.
    #[serde(default)]
    pub connection_log: Option<ConnectionCounts>,
    pub source: Source,
    pub clock: Clock,
    pub software: Software,
    pub rules: Rules,
}

impl Capture {
    pub fn parse_run(&self) -> Option<u64> {
        u64::from_str_radix(&self.run, 16).ok()
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct ConnectionCounts {
    pub records: u64,
    pub omitted: u64,
    /// It was switched on or off within this time.
    pub partial: bool,
}

/// What the probe did next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Then {
    #[default]
    WentOn,
    Stopped,
    FellSilent,
    Died,
}

/// Each pair is the first and the last.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Source {
    pub partition: u32,
    pub packet_offsets: [u64; 2],
    pub packet_sequences: [u64; 2],
    pub fact_sequences: [u64; 2],
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Clock {
    pub offset_ns: i64,
    /// Throughout. None if the probe did not say.
    pub synchronized: Option<bool>,
    pub max_error_us: Option<u64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Software {
    pub probe: String,
    pub enricher: String,
}

/// The same topics give the same bytes under the same rules.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rules {
    pub attribution: u32,
    pub file: u32,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Expiry {
    pub policy: String,
    /// All that the host has had expired, this time and before.
    pub spans: Vec<ExpiredSpan>,
    /// This time: hashes by name, within the host's folder.
    pub deleted: BTreeMap<PathBuf, String>,
    /// For the most recent runs: the copy of the cursor from the newest of their manifests that has expired.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cursors: Vec<ExpiredCursor>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ExpiredCursor {
    pub run: String,
    pub link: u64,
    pub cursor: serde_json::Value,
}

/// Protects a host's evidence of a period from expiry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub id: String,
    pub host: String,
    pub from: Option<Timestamp>,
    pub to: Option<Timestamp>,
    pub reason: String,
    pub placed: Timestamp,
}

/// Supersedes the host's earlier hold records.
#[derive(Clone, Serialize, Deserialize)]
pub struct HoldRecord {
    pub active: Vec<Hold>,
    /// The hold that this record releases.
    pub released: Option<Hold>,
}

/// Consecutive links that are gone, with what the chain needs to pass over them.
#[derive(Clone, Serialize, Deserialize)]
pub struct ExpiredSpan {
    pub previous: Option<Link>,
    pub last: Link,
    pub covered: Option<[Timestamp; 2]>,
    pub packets: Counts,
}

impl ExpiredSpan {
    pub fn first_link(&self) -> u64 {
        self.previous.as_ref().map_or(1, |previous| previous.link + 1)
    }

    pub fn holds(&self, link: u64) -> bool {
        (self.first_link()..=self.last.link).contains(&link)
    }
}

pub fn signature_of(manifest: &Path) -> PathBuf {
    manifest.with_added_extension("sig")
}

/// The name of an expiry record or hold record in `directory`. These names sort by `link`.
pub fn format_record_name(directory: &str, host: &str, link: u64) -> PathBuf {
    format!("{directory}/{host}_link{link:012}.{EXTENSION}").into()
}

pub fn parse_record_link(path: &Path) -> Option<u64> {
    path.file_stem()?.to_str()?.rsplit_once("_link")?.1.parse().ok().filter(|_| is_manifest(path))
}

pub fn is_manifest(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == EXTENSION)
}

/// Whether a name from a file cannot lead out of its folder.
pub fn stays_inside(name: &Path) -> bool {
    name.components().all(|part| matches!(part, Component::Normal(_)))
}

pub fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    disk::open_plain(path)?.take(BYTES_MAX).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The files are names with their hashes.
pub fn with_sums<'a>(value: &impl Serialize, files: impl IntoIterator<Item = (&'a String, &'a String)>) -> String {
    let json = serde_json::to_string_pretty(value).expect("our types have string keys");
    let sums = files.into_iter().map(|(name, sha256)| format!("{sha256}  {name}\n"));
    json.lines().map(|line| format!("# {line}\n")).chain(sums).collect()
}

impl Manifest {
    pub fn to_text(&self) -> String {
        with_sums(self, &self.files)
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let (mut json, mut files) = (String::new(), BTreeMap::new());
        for line in str::from_utf8(bytes)?.lines() {
            match line.strip_prefix("# ") {
                Some(part) => json.push_str(part),
                None => {
                    let (sha256, name) = line.split_once("  ").context("a line is neither a comment nor a hash")?;
                    files.insert(name.to_owned(), sha256.to_owned());
                }
            }
        }
        let Versioned { version } = serde_json::from_str(&json)?;
        ensure!(version == VERSION, "its version {version} is unknown: upgrade pidcap");
        let manifest = Self { files, ..serde_json::from_str(&json)? };
        let deleted = manifest.expiry().into_iter().flat_map(|expiry| expiry.deleted.keys().cloned());
        let mut names = manifest.file_names().map(|(name, _)| name).chain(deleted).chain([manifest.name.clone()]);
        ensure!(names.all(|name| stays_inside(&name)), "it names a file outside its host's folder");
        drop(names);
        Ok(manifest)
    }

    /// Without a look at its signature.
    pub fn read(path: &Path) -> Result<(Self, Link)> {
        let bytes = read_bounded(path)?;
        let manifest = Self::parse(&bytes)?;
        let link = manifest.as_link(&bytes);
        Ok((manifest, link))
    }

    pub fn as_link(&self, text: &[u8]) -> Link {
        Link { link: self.link, name: self.name.clone(), sha256: disk::sha256(text) }
    }

    /// Within the host's folder, each with its hash.
    pub fn file_names(&self) -> impl Iterator<Item = (PathBuf, &String)> {
        self.files.iter().map(|(name, sha256)| (self.name.with_file_name(name), sha256))
    }

    /// The names of its files, of its signature and of itself, in that order, within the host's directory.
    pub fn list_all_names(&self) -> impl Iterator<Item = PathBuf> {
        self.file_names().map(|(name, _)| name).chain([signature_of(&self.name), self.name.clone()])
    }

    pub fn pcapng(&self) -> Option<(PathBuf, &String)> {
        self.file_names().find(|(name, _)| name.extension().is_some_and(|extension| extension == "pcapng"))
    }

    pub fn capture(&self) -> Option<&Capture> {
        if let Content::Capture(capture) = &self.content { Some(capture) } else { None }
    }

    pub fn expiry(&self) -> Option<&Expiry> {
        if let Content::Expiry(expiry) = &self.content { Some(expiry) } else { None }
    }

    /// The time of which it is evidence.
    pub fn covered(&self) -> Option<[Timestamp; 2]> {
        match &self.content {
            Content::Capture(capture) => Some([capture.from, capture.to]),
            Content::Adopted { minute } => {
                Some([*minute, minute.checked_add(jiff::SignedDuration::from_mins(1)).ok()?])
            }
            Content::Expiry(_) | Content::Holds(_) => None,
        }
    }
}

/// Every manifest in a host's folder.
pub fn paths(host_folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for folder in disk::entries(host_folder)?.iter().filter(|path| path.is_dir()) {
        paths.extend(disk::entries(folder)?.into_iter().filter(|path| is_manifest(path)));
    }
    Ok(paths)
}
