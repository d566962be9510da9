//! The lines of a minute's process facts. Text stays escaped, as it is there.

use std::io::BufReader;

use anyhow::Result;
use flate2::read::MultiGzDecoder;
use jiff::Timestamp;
use serde::Deserialize;

use super::seals::SealedFile;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Event {
    Standing,
    Process,
    Exit,
    EventsLost,
}

#[derive(Deserialize)]
pub struct Fact {
    pub event: Event,
    pub time: Option<Timestamp>,
    pub id: Option<String>,
    pub pid: Option<u32>,
    pub start: Option<Timestamp>,
    pub name: Option<String>,
    pub exe: Option<String>,
    pub cmd: Option<String>,
    pub ppid: Option<u32>,
    pub parent_id: Option<String>,
    pub loginuid: Option<u32>,
    pub container: Option<String>,
    pub pod: Option<String>,
}

pub fn each_in(lines: impl std::io::BufRead, mut take: impl FnMut(Fact)) -> Result<()> {
    for line in lines.lines() {
        take(serde_json::from_str(&line?)?);
    }
    Ok(())
}

pub fn each_in_file(file: &SealedFile, take: impl FnMut(Fact)) -> Result<()> {
    each_in(BufReader::new(MultiGzDecoder::new(&file.read_log()?[..])), take)
}
