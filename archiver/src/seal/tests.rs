use std::{
    fs,
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use tempfile::TempDir;

use super::{
    audit::Fault,
    chain::{self, Chains},
    counts::Counts,
    heads::{self, Heads},
    keys,
    manifest::{Capture, Content, Then},
    signer::{self, KeyArgs},
    verify::{self, Report},
};
use crate::disk;

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + second).unwrap()
}

pub struct Archive {
    pub folder: TempDir,
    pub chains: Chains,
}

impl Archive {
    pub fn new() -> Self {
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        let key = KeyArgs { key: Some(folder.path().join("key")) };
        Self { chains: Chains::open(&folder.path().join("archive"), &key).unwrap(), folder }
    }

    /// With these minutes of each of two hosts.
    pub fn of(minutes: i64) -> Self {
        let archive = Self::new();
        for minute in 0..minutes {
            archive.seal_minute("web", minute);
            archive.seal_minute("db", minute);
        }
        archive
    }

    pub fn root(&self) -> &Path {
        &self.chains.root
    }

    fn key(&self) -> KeyArgs {
        KeyArgs { key: Some(self.folder.path().join("key")) }
    }

    pub fn seal(&self, host: &str, stem: &str, capture: Capture, packets: &[u8]) {
        let (host, name) = (host.parse().unwrap(), PathBuf::from(format!("day/{stem}.manifest")));
        let chain = self.chains.lock(&host).unwrap();
        disk::write_unfinished(&chain.folder().join(name.with_extension("pcapng")), packets).unwrap();
        let files = [(format!("{stem}.pcapng"), disk::sha256(packets))].into();
        chain.append(name, Content::Capture(capture.into()), files, None).unwrap();
    }

    pub fn seal_stretch(&self, host: &str, run: &str, from: i64, to: i64, then: Then) {
        let packets = Counts { archived: 1, ..Counts::default() };
        let capture = Capture { run: run.into(), from: at(from), to: at(to), then, packets, ..Capture::default() };
        self.seal(host, &format!("{run}{from}"), capture, format!("packets of {host} {run} {from}").as_bytes());
    }

    /// As `HOST/day/m{60 * minute}`.
    pub fn seal_minute(&self, host: &str, minute: i64) {
        self.seal_stretch(host, "m", 60 * minute, 60 * minute + 60, Then::WentOn);
    }

    pub fn trusted(&self) -> Vec<ssh_key::PublicKey> {
        keys::read_trusted(&self.folder.path().join("key.pub")).unwrap()
    }

    pub fn verify(&self, trusted: Option<&[ssh_key::PublicKey]>, heads: &Heads) -> Report {
        verify::verify(self.root(), None, trusted, heads).unwrap()
    }

    pub fn problems(&self) -> Vec<(Fault, String)> {
        listed(self.verify(None, &Heads::new()))
    }

    pub fn sh(&self, script: &str) {
        let status = std::process::Command::new("bash").args(["-ec", script]).current_dir(self.root()).status();
        assert!(status.unwrap().success(), "{script}");
    }
}

fn listed(report: Report) -> Vec<(Fault, String)> {
    report.problems.into_iter().map(|problem| (problem.fault, problem.path.display().to_string())).collect()
}

#[test]
fn every_changed_byte_is_named() {
    let archive = Archive::new();
    archive.seal_minute("web", 0);
    signer::rotate(archive.root(), &archive.key(), false).unwrap();
    archive.seal_minute("web", 1);
    assert_eq!(archive.problems(), []);
    let mut rng = fastrand::Rng::with_seed(1);
    let names = ["pcapng", "manifest", "manifest.sig"].map(|extension| format!("web/day/m60.{extension}"));
    for name in names.iter().map(String::as_str).chain(["_keys/2.pub", "_keys/1-endorses-2.sig"]) {
        let path = archive.root().join(name);
        let whole = fs::read(&path).unwrap();
        for at in 0..=whole.len() {
            let mut changed = whole.clone();
            match changed.get_mut(at) {
                Some(byte) => *byte ^= 1 << rng.u8(..8),
                None => changed.push(b'\n'),
            }
            fs::write(&path, changed).unwrap();
            let said = verify::verify(archive.root(), None, None, &Heads::new())
                .map_or_else(|error| error.to_string(), |report| format!("{:?}", report.problems));
            // A key that is changed into another key shows as that which it no longer matches.
            let named = if name.ends_with(".pub") { "_keys/" } else { name.trim_end_matches(".sig") };
            assert!(said.contains(named), "{name} at {at}: {said}");
        }
        fs::write(&path, whole).unwrap();
    }
}

#[test]
fn missing_swapped_and_added_files_are_named() {
    use Fault::*;
    let cases: [(&str, &[(Fault, &str)]); 14] = [
        ("rm web/day/m60.pcapng", &[(Missing, "web/day/m60.pcapng")]),
        ("rm web/day/m60.manifest.sig", &[(Missing, "web/day/m60.manifest.sig")]),
        ("rm web/day/m0.*", &[(Missing, "web/day/m0.manifest")]),
        ("rm web/day/m60.*", &[(Missing, "web/day/m60.manifest")]),
        ("rm web/day/m120.*", &[(Missing, "web/day/m120.manifest")]),
        ("rm web/day/m120.* _chains/web.json", &[(Missing, "_chains/web.json")]),
        ("rm -r web", &[(Missing, "web/day/m120.manifest")]),
        (
            "cd web/day; mv m0.pcapng x; mv m60.pcapng m0.pcapng; mv x m60.pcapng",
            &[(Swapped, "web/day/m0.pcapng"), (Swapped, "web/day/m60.pcapng")],
        ),
        ("cp db/day/m60.* web/day", &[(Swapped, "web/day/m60.manifest")]),
        ("mv web/day/m60.pcapng{,.partial}", &[(Missing, "web/day/m60.pcapng")]),
        ("cd web/day; mv m0.pcapng ../../..; ln -s ../../../m0.pcapng", &[(Changed, "web/day/m0.pcapng")]),
        ("cd web/day; rm m0.manifest; mkfifo m0.manifest", &[(Changed, "web/day/m0.manifest")]),
        ("touch web/day/x.pcapng web/day/y.pcapng.partial", &[(Added, "web/day/x.pcapng")]),
        ("mkdir new; touch new/x _keys/x.pcapng x", &[(Added, "_keys/x.pcapng"), (Added, "x"), (Added, "new/x")]),
    ];
    for (script, expected) in cases {
        let archive = Archive::of(3);
        archive.sh(script);
        let expected: Vec<_> = expected.iter().map(|&(fault, name)| (fault, name.to_owned())).collect();
        assert_eq!(archive.problems(), expected, "{script}");
    }
}

#[test]
fn a_chain_that_is_signed_again_needs_a_trusted_key_or_a_head_to_be_caught() {
    let (true_one, forged) = (Archive::of(2), Archive::of(2));
    let (none, heads) = (Heads::new(), heads::from_archive(true_one.root()).unwrap());
    let blind = forged.verify(None, &none);
    assert!(blind.problems.is_empty() && blind.unproved.len() == 2, "{:?}", blind.unproved);
    assert_eq!(listed(forged.verify(Some(&true_one.trusted()), &none))[0], (Fault::Untrusted, "_keys".to_owned()));
    assert_eq!(listed(forged.verify(None, &heads))[0], (Fault::Rewritten, "db/day/m60.manifest".to_owned()));
    let sighted = true_one.verify(Some(&true_one.trusted()), &heads);
    assert!(sighted.problems.is_empty() && sighted.unproved.is_empty());
}

#[test]
fn a_shortened_chain_needs_a_head_to_be_caught_even_if_it_grows_again() {
    let archive = Archive::of(2);
    archive.sh("cp _chains/web.json ..");
    archive.seal_minute("web", 2);
    let (trusted, heads) = (archive.trusted(), heads::from_archive(archive.root()).unwrap());
    archive.sh("rm -r web/day/m120.* db _chains/db.json; mv ../web.json _chains");
    assert_eq!(listed(archive.verify(Some(&trusted), &Heads::new())), []);
    assert_eq!(listed(archive.verify(None, &heads)), [(Fault::Missing, "db".into()), (Fault::Missing, "web".into())]);
    (3..5).for_each(|minute| archive.seal_minute("web", minute));
    assert_eq!(listed(archive.verify(None, &heads))[1], (Fault::Rewritten, "web/day/m180.manifest".into()));
}

#[test]
fn either_key_of_a_rotation_vouches_for_the_other_unless_one_was_lost() {
    let archive = Archive::of(1);
    let rotate = |lost, minute| {
        signer::rotate(archive.root(), &archive.key(), lost).unwrap();
        archive.seal_minute("web", minute);
        archive.trusted()
    };
    let untrusted = |key: &[ssh_key::PublicKey]| listed(archive.verify(Some(key), &Heads::new()));
    let (first, second) = (archive.trusted(), rotate(false, 1));
    assert_eq!((untrusted(&first), untrusted(&second)), (vec![], vec![]));
    archive.sh("rm ../key*");
    assert!(Chains::open(archive.root(), &archive.key()).err().unwrap().to_string().contains("rotate-key --lost"));
    assert!(signer::rotate(archive.root(), &archive.key(), false).is_err());
    let third = rotate(true, 2);
    assert_eq!(
        (untrusted(&first), untrusted(&third)),
        (vec![(Fault::Untrusted, "web/day/m120.manifest".into())], vec![])
    );
}

#[test]
fn every_manifest_signed_by_a_retired_key_is_named() {
    let archive = Archive::of(1);
    archive.sh("cp ../key ../retired");
    signer::rotate(archive.root(), &archive.key(), false).unwrap();
    archive.seal_minute("web", 1);
    archive.sh("mkdir ../later; mv _keys/2.pub _keys/*.sig ../later");
    let retired_key = KeyArgs { key: Some(archive.folder.path().join("retired")) };
    let forger = Archive { chains: Chains::open(archive.root(), &retired_key).unwrap(), ..archive };
    (2..5).for_each(|minute| forger.seal_minute("web", minute));
    forger.sh("mv ../later/* _keys");
    let expected = [120, 180, 240].map(|second| (Fault::Untrusted, format!("web/day/m{second}.manifest")));
    assert_eq!(forger.problems(), expected);
}

#[test]
fn a_key_inside_the_archive_is_refused() {
    let archive = Archive::new();
    archive.sh("ln -s archive ../alias");
    for inside in ["archive/new/key", "alias/key"] {
        let key = KeyArgs { key: Some(archive.folder.path().join(inside)) };
        assert!(Chains::open(archive.root(), &key).err().unwrap().to_string().contains("inside the archive"));
    }
}

#[test]
fn a_crash_while_files_are_renamed_is_no_problem_and_is_completed() {
    for renamed in ["m60.pcapng m60.manifest.sig m60.manifest", "m60.manifest.sig m60.manifest", "m60.manifest", ""] {
        let archive = Archive::of(1);
        archive.sh("cp _chains/web.json ..");
        archive.seal_minute("web", 1);
        archive.sh(&format!(
            "mv _chains/web.{{json,pending}}; mv ../web.json _chains; cd web/day; for f in {renamed}; do mv $f $f.partial; done"
        ));
        assert_eq!(archive.problems(), [], "{renamed}");
        archive.seal_minute("web", 2);
        assert!(
            archive.problems().is_empty() && !chain::pending_path(archive.root(), &"web".parse().unwrap()).exists()
        );
        archive.sh("test -f web/day/m60.pcapng -a -f web/day/m60.manifest");
    }
}

#[test]
fn files_from_before_manifests_verify_once_adopted() {
    let archive = Archive::of(1);
    archive.sh("echo old > web/day/web_20270102T091000Z_52770899871-423ce03a1c4f96be.pcapng");
    assert_eq!(archive.problems().len(), 1);
    assert_eq!([(); 2].map(|()| super::adopt::adopt(&archive.chains).unwrap()), [1, 0]);
    let report = archive.verify(None, &Heads::new());
    assert!(report.problems.is_empty() && report.unproved.iter().any(|what| what.contains("before they were adopted")));
}

#[test]
fn keys_and_heads_read_the_same_however_they_were_saved() {
    let archive = Archive::of(1);
    let (heads, file) = (heads::from_archive(archive.root()).unwrap(), archive.folder.path().join("saved"));
    let (key, lines) =
        (keys::public_text(&archive.trusted()[0]).unwrap(), heads::lines(&heads).collect::<Vec<_>>().join("\n"));
    let saved_ways = |text: &str| {
        let windows = format!("\u{feff}# note\r\n\r\n {} \r\n", text.replace('\n', "\r\n"));
        [
            text.into(),
            windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            windows.into_bytes(),
            text.replace('\n', "\r").into(),
        ]
    };
    for saved in saved_ways(&lines) {
        fs::write(&file, saved).unwrap();
        assert_eq!(heads::from_file(&file).unwrap(), heads);
    }
    for saved in saved_ways(&key).into_iter().chain([format!("pidcap {} a note", key.trim()).into()]) {
        fs::write(&file, saved).unwrap();
        assert_eq!(keys::read_trusted(&file).unwrap(), archive.trusted());
    }
    assert!(keys::read_trusted(&archive.folder.path().join("key")).is_err() && heads::from_file(&file).is_err());
}

#[test]
fn an_archive_of_version_1_verifies_and_goes_on() {
    let archive = Archive::new();
    archive.sh(concat!("rm -r _keys ../key*; cp -r '", env!("CARGO_MANIFEST_DIR"), "/vectors/v1-archive/.' ."));
    let report = archive.verify(None, &Heads::new());
    assert_eq!((report.problems, &*report.summary[0]), (vec![], "web: 2 packet files under 3 manifests; 1 expired"));
    assert_eq!(crate::retention::hold::read_all(archive.root()).unwrap().len(), 1);
    signer::rotate(archive.root(), &archive.key(), true).unwrap();
    let (host, chains) = ("web".parse().unwrap(), Chains::open(archive.root(), &archive.key()).unwrap());
    assert_eq!(crate::archive::Store::live(&chains).run(&host, 1).resume().unwrap().tally.published, 3);
    archive.seal_minute("web", 9);
    assert_eq!(archive.problems(), []);
}
