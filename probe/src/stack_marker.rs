//! The marker file by which `bpf/stack.h` recognises the embedded back end, and the list of its listeners.

use std::{
    fs::{File, OpenOptions},
    io::{self, ErrorKind, Read},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use pidcap_kafka::{KafkaArgs, say};

const LISTENERS_MAX: usize = 64;
const LISTENERS_BYTES_MAX: u64 = 32 * 1024;

/// A line of `MARKER.listeners`. Only the port is needed, since the kernel checks who owns the socket.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Listener {
    pub port: u16,
    /// The listener is a container engine's proxy for the stack, and not a part of it.
    pub is_published: bool,
}

pub struct StackMarker {
    /// Keeps the inode in memory, so that its address identifies it.
    file: File,
    listeners_path: PathBuf,
}

impl StackMarker {
    pub fn open_configured(kafka: &KafkaArgs) -> Result<Option<Self>> {
        kafka.get_stack_marker()?.map_or(Ok(None), |path| Self::open(&path))
    }

    /// None if there is no such file, as on a host that was given a copy of the stack's properties.
    fn open(path: &Path) -> Result<Option<Self>> {
        let file = match OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path) {
            Ok(file) => file,
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(None),
            // The stack may well be on another host, so this must not stop capture.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                say!(
                    "pidcap-probe: cannot reach pidcap.stack.marker {path:?} ({error}): \
                     if the stack runs on this host, run the probe as root to exclude its traffic"
                );
                return Ok(None);
            }
            Err(error) => return Err(error).with_context(|| format!("cannot open pidcap.stack.marker {path:?}")),
        };
        let metadata = file.metadata()?;
        ensure!(
            metadata.is_file() && metadata.mode() & 0o007 == 0,
            "pidcap.stack.marker {path:?} must be a regular file that other users cannot open: run chmod 600 on it"
        );
        let mut listeners_path = path.as_os_str().to_owned();
        listeners_path.push(".listeners");
        Ok(Some(Self { file, listeners_path: listeners_path.into() }))
    }

    /// If so, reading the listeners again at SIGHUP takes a capability.
    pub fn belongs_to_other_user(&self) -> bool {
        self.file.metadata().is_ok_and(|metadata| metadata.uid() != nix::unistd::geteuid().as_raw())
    }

    pub fn read_listeners(&self) -> Result<Vec<Listener>> {
        let path = &self.listeners_path;
        // O_NONBLOCK, so that a FIFO cannot stall capture.
        let text = match OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            opened => opened.and_then(|file| io::read_to_string(file.take(LISTENERS_BYTES_MAX))),
        };
        text.map_err(anyhow::Error::from)
            .and_then(|text| parse_listeners(&text))
            .with_context(|| format!("cannot use the stack's listeners {path:?}"))
    }
}

impl AsFd for StackMarker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

fn parse_listeners(text: &str) -> Result<Vec<Listener>> {
    let mut listeners = Vec::new();
    for (line, line_number) in text.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty()) {
        let port = line.rsplit_once(':').and_then(|(_, port)| port.parse().ok());
        let port = port.with_context(|| format!("line {line_number} is not ADDR:PORT: run stack up to rewrite it"))?;
        listeners.push(Listener { port, is_published: line.starts_with("published ") });
    }
    ensure!(listeners.len() <= LISTENERS_MAX, "it has over {LISTENERS_MAX} lines: run stack up to rewrite it");
    Ok(listeners)
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::PermissionsExt};

    use super::*;

    #[test]
    fn listeners_may_be_named_by_address_or_host_name() {
        let listeners = parse_listeners("kafka.example:9092\r\n\n[::1]:9470\npublished 127.0.0.1:8081\n").unwrap();
        let expected = [(9092, false), (9470, false), (8081, true)];
        assert_eq!(listeners, expected.map(|(port, is_published)| Listener { port, is_published }));
    }

    #[test]
    fn a_malformed_listener_is_reported_with_its_line_number() {
        assert!(parse_listeners("a:1\n9092\n").unwrap_err().to_string().starts_with("line 2 is not ADDR:PORT"));
    }

    #[test]
    fn a_missing_marker_is_no_error() {
        let directory = tempfile::tempdir().unwrap();
        assert!(StackMarker::open(&directory.path().join("absent/marker")).unwrap().is_none());
    }

    #[test]
    fn a_marker_that_any_user_can_hold_is_refused() {
        let marker = tempfile::NamedTempFile::new().unwrap();
        fs::set_permissions(&marker, fs::Permissions::from_mode(0o666)).unwrap();
        assert!(StackMarker::open(marker.path()).err().unwrap().to_string().contains("chmod 600"));
    }
}
