//! The log of who asked what: a line of JSON each. What cannot be logged is not answered.

use std::{
    fs::File,
    io::{self, Write},
    net::SocketAddr,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Mutex,
};

use anyhow::{Context, Result};
use serde_json::json;

use super::answers::Asked;
use crate::text::escape;

/// The lock keeps one request from taking the line that another is writing for a truncated one.
pub struct Audit(Mutex<PathBuf>);

impl Audit {
    pub fn open(state: &Path) -> Result<Self> {
        let audit = Self(state.join("audit.jsonl").into());
        audit.append("").map(|()| audit)
    }

    /// It is opened each time, so that it can be rotated.
    fn append(&self, text: &str) -> Result<()> {
        let path = self.0.lock().expect("no holder of this lock panics");
        let write = || -> io::Result<()> {
            let mut file = File::options().read(true).append(true).create(true).mode(0o600).open(&*path)?;
            // A crash or a full disk may have truncated the last line, which must not swallow this one.
            let mut last_byte = [b'\n'];
            if let Some(offset) = file.metadata()?.len().checked_sub(1) {
                file.read_at(&mut last_byte, offset)?;
            }
            file.write_all([if last_byte == [b'\n'] { "" } else { "\n" }, text].concat().as_bytes())
        };
        write()
            .with_context(|| format!("cannot write the log {:?} (make it a writable file on a disk with room)", *path))
    }

    pub fn note(
        &self,
        (person, client): (&str, SocketAddr),
        event: &str,
        asked: &Asked,
        outcome: Option<&str>,
    ) -> Result<()> {
        let mut asked = serde_json::to_value(asked)?;
        for value in asked.as_object_mut().into_iter().flat_map(|fields| fields.values_mut()) {
            if let Some(text) = value.as_str() {
                *value = escape(text.as_bytes()).into();
            }
        }
        asked.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        let line = json!({
            "time": jiff::Timestamp::now(),
            "person": person,
            "client": client.ip(),
            "event": event,
            "asked": asked,
            "outcome": outcome,
        });
        self.append(&format!("{line}\n"))
    }
}
