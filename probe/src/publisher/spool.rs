//! The spool's folders: `SPOOL/HOST/v1/START-RUN/`, with segments named `TOPIC-NUMBER`.
//! - A probe holds a lock on its run's folder, and takes over every folder that nobody holds.
//! - `last-words` is the record that would end the run now. Whoever finds it sends it for a killed probe,
//!   so that the packets which died with that probe are counted.
//! - A damaged file costs only its own records. What cannot be read at all moves to `SPOOL/HOST/quarantine/`.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    rc::Rc,
    time::{SystemTime, UNIX_EPOCH},
};

use pidcap_kafka::say;
use pidcap_schemas::{Header, HostName, PacketBatch, ProcessBatch, Record, VERSION};
use prost::Message;

use super::{
    known_brokers,
    segment::{Segment, create_private, frame_header, read_file, unframe},
};

const LAST_WORDS: &str = "last-words";
const QUARANTINE: &str = "quarantine";
/// Further files are deleted, since the spool's size does not count these.
const QUARANTINED_FILES_MAX: usize = 16;
/// The host needs its disk too: this much, or a twentieth of it if that is less.
const LEFT_FREE_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy)]
pub enum Priority {
    Packets,
    /// Process facts, and the heartbeats that report loss.
    Facts,
}

pub struct Space {
    pub used: Cell<u64>,
    pub max: u64,
}

pub struct RunFolder {
    path: PathBuf,
    _lock: File,
}

impl RunFolder {
    fn lock(path: PathBuf) -> io::Result<Rc<Self>> {
        let lock = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(&path)?;
        lock.try_lock()?;
        Ok(Rc::new(Self { path, _lock: lock }))
    }

    pub fn quarantine(&self, file: &Path) {
        quarantine(self.path.ancestors().nth(2).expect("a run's directory is HOST/v1/RUN"), file);
    }
}

/// Moves `file` to where no probe reads it.
fn quarantine(host_directory: &Path, file: &Path) {
    let directory = host_directory.join(QUARANTINE);
    let name = file.strip_prefix(host_directory).unwrap_or(file).to_string_lossy().replace('/', "_");
    let has_capacity = fs::read_dir(&directory).map_or(0, Iterator::count) < QUARANTINED_FILES_MAX;
    let move_file = || fs::create_dir_all(&directory).and_then(|()| fs::rename(file, directory.join(name)));
    if has_capacity && move_file().is_ok() {
        say!("pidcap-probe: moved {file:?} to {directory:?}");
    } else if fs::remove_file(file).is_ok() {
        say!("pidcap-probe: deleted {file:?}, since {directory:?} cannot take it");
    }
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        let _holds_records = fs::remove_dir(&self.path);
    }
}

pub struct Spool {
    folder: PathBuf,
    own: Rc<RunFolder>,
    last_words: File,
    space: Rc<Space>,
    next_number: Cell<u64>,
    inherited: RefCell<Vec<(&'static str, Segment)>>,
}

fn sorted_entries(folder: &Path) -> io::Result<Vec<(String, PathBuf)>> {
    let entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?.into_iter();
    let mut entries: Vec<_> = entries.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path())).collect();
    entries.sort();
    Ok(entries)
}

impl Spool {
    pub fn open(root: &Path, host: &HostName, run: u64, bytes_max: u64) -> io::Result<Self> {
        let folder = root.join(host.as_str());
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        // Whoever can write there can forge this host's evidence.
        let metadata = fs::symlink_metadata(&folder)?;
        if !metadata.is_dir() || metadata.uid() != nix::unistd::geteuid().as_raw() {
            return Err(io::Error::other(format!("{folder:?} is a link, or belongs to another user")));
        }
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o700))?;
        let starting_alone = File::open(&folder)?;
        starting_alone.lock()?;

        let runs = folder.join("v1");
        if runs.symlink_metadata().is_ok() && !runs.is_dir() {
            quarantine(&folder, &runs);
        }
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let own = runs.join(format!("{:020}-{run:016x}", now.as_nanos()));
        DirBuilder::new().recursive(true).mode(0o700).create(&own)?;
        let own = RunFolder::lock(own)?;
        let spool = Self {
            folder,
            last_words: create_private(&own.path.join(LAST_WORDS))?,
            own,
            space: Rc::new(Space { used: Cell::new(0), max: bytes_max }),
            next_number: Cell::new(0),
            inherited: RefCell::default(),
        };
        for (name, path) in sorted_entries(&runs)? {
            let run = name.split_once('-').and_then(|(_, run)| u64::from_str_radix(run, 16).ok());
            let Some(run) = run else { continue };
            let sequence = (1 << 62) + now.as_micros() as u64;
            let end_of_facts = Header { host: host.to_string(), run, sequence, end: true, ..Header::default() };
            match RunFolder::lock(path.clone()).and_then(|folder| spool.inherit(&folder, end_of_facts)) {
                // A live probe has the lock.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => say!("pidcap-probe: cannot read {path:?} ({error}): it is left for the next start"),
                Ok(()) => {}
            }
        }
        Ok(spool)
    }

    /// Turns a killed probe's crash record into its last segment, `end_path`. A framed record is a segment.
    fn recover_crash_record(path: &Path, end_path: &Path) -> io::Result<()> {
        let mut bytes = Vec::new();
        // After a read error it is renamed all the same, since a segment is retried.
        if read_file(path, &mut bytes).is_ok() {
            let Some(record) = unframe(&mut &bytes[..]) else {
                if !bytes.is_empty() {
                    say!("pidcap-probe: {path:?} is damaged, so that run ends in a gap without a count");
                }
                return fs::remove_file(path);
            };
            // Best effort: the rest of a longer, earlier record would only be reported as damage.
            let _ = File::options().write(true).open(path).and_then(|file| file.set_len(8 + record.len() as u64));
        }
        fs::rename(path, end_path)
    }

    fn inherit(&self, folder: &Rc<RunFolder>, end_of_facts: Header) -> io::Result<()> {
        for (_, path) in sorted_entries(&folder.path)? {
            if path.symlink_metadata().is_ok_and(|metadata| !metadata.is_file()) {
                folder.quarantine(&path);
            }
        }
        // This name sorts last.
        let last = |topic| folder.path.join(format!("{topic}-end"));
        let last_words = folder.path.join(LAST_WORDS);
        if last_words.exists()
            && let Err(error) = Self::recover_crash_record(&last_words, &last(PacketBatch::TOPIC))
        {
            say!("pidcap-probe: cannot use {last_words:?} ({error}), so that run ends in a gap without a count");
        }
        if fs::read_dir(&folder.path)?.next().is_some() {
            let record =
                ProcessBatch { version: VERSION, header: Some(end_of_facts), ..Default::default() }.encode_to_vec();
            let _the_back_end_cuts_the_run =
                fs::write(last(ProcessBatch::TOPIC), [&frame_header(&record)[..], &record].concat());
        }
        for (name, path) in sorted_entries(&folder.path)? {
            if let Some(topic) =
                [PacketBatch::TOPIC, ProcessBatch::TOPIC].into_iter().find(|topic| name.starts_with(topic))
            {
                self.inherited.borrow_mut().push((topic, Segment::inherit(path, folder.clone(), self.space.clone())));
            }
        }
        Ok(())
    }

    /// What earlier runs left, oldest first.
    pub fn take_inherited(&self, topic: &str) -> VecDeque<Segment> {
        self.inherited.borrow_mut().extract_if(.., |(of, _)| *of == topic).map(|(_, segment)| segment).collect()
    }

    pub fn new_segment(&self, topic: &str) -> io::Result<Segment> {
        let number = self.next_number.replace(self.next_number.get() + 1);
        Segment::create(self.own.path.join(format!("{topic}-{number:012}")), self.own.clone(), self.space.clone())
    }

    /// Some is always left for the records that end a run.
    pub fn has_room(&self, priority: Priority) -> bool {
        let (sixteenths, of_left_free) = match priority {
            Priority::Packets => (12, 1),
            Priority::Facts => (15, 2),
        };
        let disk_has_room = rustix::fs::statvfs(&self.folder).is_ok_and(|disk| {
            disk.f_bavail * disk.f_frsize > LEFT_FREE_BYTES.min(disk.f_blocks * disk.f_frsize / 20) / of_left_free
        });
        disk_has_room && self.space.used.get() < self.space.max / 16 * sixteenths
    }

    pub fn bytes(&self) -> u64 {
        self.space.used.get()
    }

    pub fn bytes_max(&self) -> u64 {
        self.space.max
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn leave_last_words(&self, record: &[u8]) {
        let _a_gap_without_a_count = self.last_words.write_all_at(&[&frame_header(record)[..], record].concat(), 0);
    }

    /// For a run whose own end is safe.
    pub fn withdraw_last_words(&self) -> io::Result<()> {
        fs::remove_file(self.own.path.join(LAST_WORDS))?;
        File::open(&self.own.path)?.sync_all()
    }

    pub fn has_inherited(&self) -> bool {
        !self.inherited.borrow().is_empty()
    }

    pub fn partition_at(&self, brokers: &str) -> Option<i32> {
        known_brokers::read_partition(&self.folder, brokers)
    }

    pub fn note_partition(&self, brokers: &str, partition: i32) {
        known_brokers::write_partition(&self.folder, brokers, partition);
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;

    fn open(root: &Path, run: u64) -> Spool {
        Spool::open(root, &"web".parse().unwrap(), run, 1600).unwrap()
    }

    fn inherited_packets(spool: &Spool) -> Vec<String> {
        let records = spool
            .take_inherited(PacketBatch::TOPIC)
            .into_iter()
            .flat_map(|mut segment| segment.read(Instant::now()).unwrap());
        records.map(|record| String::from_utf8(record).unwrap()).collect()
    }

    #[test]
    fn dead_runs_are_inherited_in_order_and_live_ones_are_left_alone() {
        let root = tempfile::tempdir().unwrap();
        let runs = [9, 2, 5].map(|run| open(root.path(), run));
        for (spool, name) in runs.iter().zip(["first", "second", "alive"]) {
            for number in 0..2 {
                spool.new_segment(PacketBatch::TOPIC).unwrap().append(format!("{name} {number}").as_bytes()).unwrap();
            }
            spool.leave_last_words(b"words that are longer");
            spool.leave_last_words(b"killed");
        }
        let [first, second, _alive] = runs;
        second.withdraw_last_words().unwrap();
        drop((first, second));
        for run in [7, 8] {
            let heir = open(root.path(), run);
            assert_eq!(inherited_packets(&heir), ["first 0", "first 1", "killed", "second 0", "second 1"]);
            assert_eq!(heir.take_inherited(ProcessBatch::TOPIC).len(), 2);
        }
    }

    /// Leaves a killed run with the segments "first" and "second", and returns its directory.
    fn write_killed_run(root: &Path) -> PathBuf {
        let spool = open(root, 1);
        for record in ["first", "second"] {
            spool.new_segment(PacketBatch::TOPIC).unwrap().append(record.as_bytes()).unwrap();
        }
        spool.leave_last_words(b"killed");
        spool.own.path.clone()
    }

    const FIRST_SEGMENT: &str = "pidcap.packets-000000000000";

    #[test]
    fn one_damaged_file_costs_only_itself() {
        let damages: [fn(&Path); 6] = [
            |path| fs::write(path, b"").unwrap(),
            |path| fs::write(path, [0; 4096]).unwrap(),
            |path| fs::write(path, b"\xff\xff\xff\xff garbage").unwrap(),
            |path| fs::create_dir(path).unwrap(),
            |path| std::os::unix::fs::symlink("missing", path).unwrap(),
            |path| nix::unistd::mkfifo(path, nix::sys::stat::Mode::S_IRWXU).unwrap(),
        ];
        for damage in damages {
            for (name, expected) in [(FIRST_SEGMENT, ["second", "killed"]), (LAST_WORDS, ["first", "second"])] {
                let root = tempfile::tempdir().unwrap();
                let path = write_killed_run(root.path()).join(name);
                fs::remove_file(&path).unwrap();
                damage(&path);
                assert_eq!(inherited_packets(&open(root.path(), 2)), expected);
            }
            let root = tempfile::tempdir().unwrap();
            damage(&write_killed_run(root.path()).with_file_name("0-0"));
            assert_eq!(inherited_packets(&open(root.path(), 2)), ["first", "second", "killed"]);
        }
    }

    /// Returns the first inherited segment and its path. Reading it fails, even for root, until `saved` is moved back.
    fn inherit_unreadable_segment(root: &Path, saved: &Path) -> (Segment, PathBuf) {
        let path = write_killed_run(root).join(FIRST_SEGMENT);
        let segment = open(root, 2).take_inherited(PacketBatch::TOPIC).pop_front().unwrap();
        fs::rename(&path, saved).unwrap();
        std::os::unix::fs::symlink(&path, &path).unwrap();
        (segment, path)
    }

    #[test]
    fn a_transient_read_error_loses_nothing() {
        let root = tempfile::tempdir().unwrap();
        let saved = root.path().join("saved");
        let (mut segment, path) = inherit_unreadable_segment(root.path(), &saved);
        let start = Instant::now();
        assert_eq!(segment.read(start), None);
        fs::rename(saved, path).unwrap();
        assert_eq!(segment.read(start + Duration::from_secs(2)).unwrap(), [b"first"]);
    }

    #[test]
    fn a_segment_that_stays_unreadable_is_skipped_and_quarantined() {
        let root = tempfile::tempdir().unwrap();
        let (mut segment, _) = inherit_unreadable_segment(root.path(), &root.path().join("saved"));
        let start = Instant::now();
        assert_eq!(segment.read(start), None);
        assert_eq!(segment.read(start + Duration::from_secs(61)), Some(Vec::new()));
        segment.delete();
        assert_eq!(fs::read_dir(root.path().join("web").join(QUARANTINE)).unwrap().count(), 1);
    }

    #[test]
    fn a_spool_of_version_1_is_read_whole() {
        let root = tempfile::tempdir().unwrap();
        let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/vectors/v1-spool/web");
        assert!(std::process::Command::new("cp").args(["-r", stored]).arg(root.path()).status().unwrap().success());
        let heir = open(root.path(), 1);
        assert_eq!(inherited_packets(&heir), ["first", "second", "killed"]);
        assert_eq!(heir.take_inherited(ProcessBatch::TOPIC)[0].read(Instant::now()).unwrap(), [b"facts"]);
    }

    #[test]
    fn packets_cannot_crowd_out_facts_and_nothing_passes_the_limit() {
        let root = tempfile::tempdir().unwrap();
        let spool = open(root.path(), 1);
        let mut segment = spool.new_segment(PacketBatch::TOPIC).unwrap();
        segment.append(&[1; 1200]).unwrap();
        assert!(!spool.has_room(Priority::Packets) && spool.has_room(Priority::Facts));
        assert!(segment.append(&[1; 400]).is_err());
        segment.delete();
        assert!(spool.has_room(Priority::Packets));
    }

    #[test]
    fn a_folder_that_leads_elsewhere_is_refused() {
        let root = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink(root.path(), root.path().join("web")).unwrap();
        assert!(Spool::open(root.path(), &"web".parse().unwrap(), 1, 1600).is_err());
    }
}
