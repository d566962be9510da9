//! An index that was altered, truncated or overwritten.

use std::{
    fs,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use clap::Parser;

use super::{fixture::create_archive, *};
use crate::{
    index::{database, follower, piece},
    seal::audit::Fault,
};

fn create_indexed_archive() -> Archive {
    let archive = create_archive();
    index::update(archive.root(), &AtomicBool::new(false)).unwrap();
    archive
}

fn execute_sql(archive: &Archive, statements: &str) {
    rusqlite::Connection::open(database::path(archive.root())).unwrap().execute_batch(statements).unwrap();
}

fn assert_index_is_reported(archive: &Archive, case: &str) {
    let mut problems = archive.problems();
    problems.dedup();
    assert_eq!(problems, [(Fault::Changed, "_index/index.sqlite".to_owned())], "{case}");
}

#[test]
fn verify_reports_an_altered_index() {
    let (piece_id, file_id) = ("(SELECT max(id) FROM pieces)", "(SELECT min(id) FROM files)");
    let no_actors = hex::encode(piece::pack(&Vec::<piece::Activity>::new()));
    for statements in [
        &format!("DELETE FROM pieces WHERE id = {piece_id}"),
        &format!("UPDATE pieces SET actors = x'{no_actors}' WHERE id = {piece_id}"),
        &format!("UPDATE pieces SET strands = (SELECT strands FROM pieces ORDER BY id) WHERE id = {piece_id}"),
        &format!(
            "INSERT INTO pieces SELECT id + 1, file, actors, strands, positions FROM pieces WHERE id = {piece_id}"
        ),
        &format!("DELETE FROM piece_words WHERE rowid = {piece_id}"),
        &format!("UPDATE piece_words SET words = 'o53' WHERE rowid = {piece_id}"),
        &format!("UPDATE fact_words SET words = 'm776562 p1 q0' WHERE rowid = {file_id}"),
        "DELETE FROM fact_words WHERE rowid = (SELECT max(id) FROM files)",
        "DELETE FROM files WHERE link = 2",
        "UPDATE files SET clock_offset = 1 WHERE link = 2",
        "UPDATE files SET has_log = 0",
        "INSERT INTO files SELECT id + 1, host, link, stem, run, clock_offset, has_log FROM files WHERE link = 2",
        "DELETE FROM stretches WHERE first_link = 2",
        "UPDATE stretches SET stretch = replace(stretch, ':7', ':0')",
        "UPDATE stretches SET stretch = replace(stretch, '22:17:00', '22:16:05')",
        "UPDATE stretches SET stretch = replace(stretch, 'stopped', 'went-on')",
        "UPDATE stretches SET to_s = 0",
        r#"UPDATE hosts SET expired = '[{"last": ' || head || ', "packets": {}}]'"#,
        "DROP INDEX pieces_by_file",
        "DROP TABLE growth",
    ] {
        let archive = create_indexed_archive();
        execute_sql(&archive, statements);
        assert_index_is_reported(&archive, statements);
        index::run(archive.root(), true).unwrap();
        assert_eq!(archive.problems(), [], "{statements}");
    }
}

/// Returns its receipt.
fn export_bundle(archive: &Archive, query: &str) -> String {
    let [output, key] = ["case.pcapng", "operator-key"].map(|name| archive.folder.path().join(name));
    let [root, output, key] = [archive.root(), &output, &key].map(|path| path.to_str().unwrap().to_owned());
    let arguments = ["pidcap", "export", "--bundle", "--archive", &root, "--key", &key, "-w", &output, query];
    crate::run(crate::Command::parse_from(arguments)).unwrap();
    fs::read_to_string(format!("{output}.receipt")).unwrap()
}

#[test]
fn a_bundle_has_the_packets_and_the_loss_that_the_index_hides() {
    let archive = create_indexed_archive();
    execute_sql(&archive, "DELETE FROM piece_words; UPDATE stretches SET stretch = replace(stretch, ':7', ':0')");
    assert_eq!(exported(&open(archive.root(), "port 80", true).unwrap()).unwrap(), []);
    let receipt = export_bundle(&archive, "port 80");
    for expected in [r#""packets": 6"#, "7 packets lost", r#""used_index": false"#] {
        assert!(receipt.contains(expected), "{expected}: {receipt}");
    }
}

#[test]
fn a_bundle_waits_until_its_packets_are_sealed() {
    let archive = followed();
    let mut recorder = cases::recorder(&archive, 1);
    for second in 1..4 {
        let packet = cases::sent(second * 1000 - 1, cases::udp(1, 53), &cases::process(1, "dig"));
        recorder.add(second * SECOND_NS, &[packet], Default::default(), 0);
    }
    Follower::new(archive.root()).unwrap().round(archive.chains.news.as_ref().unwrap()).unwrap();
    std::thread::scope(|scope| {
        let export = scope.spawn(|| export_bundle(&archive, "port 53"));
        // Time for an export that does not wait to finish; one that waits passes however long this takes.
        std::thread::sleep(Duration::from_millis(300));
        recorder.close(crate::seal::manifest::Then::Stopped);
        assert!(export.join().unwrap().contains(r#""packets": 3"#));
    });
}

#[test]
fn an_index_that_0_4_0_wrote_is_used_and_verifies() {
    let archive = create_indexed_archive();
    execute_sql(&archive, "DROP TABLE skipped");
    let search = open(archive.root(), "tree 1", true).unwrap();
    assert_eq!(search.caveats().unindexed_files, 0);
    assert_eq!(exported(&search).unwrap().len(), 9);
    assert_eq!(archive.problems(), []);
    assert_eq!(index::update(archive.root(), &AtomicBool::new(false)).unwrap(), 0);
}

#[test]
fn verify_checks_the_files_although_it_cannot_open_the_index() {
    let archive = create_archive();
    archive.sh("mkdir -p _index/index.sqlite");
    let report = archive.verify(None, &Default::default());
    assert_eq!(report.problems, []);
    assert!(report.unproved.concat().contains("that the index matches the files"), "{:?}", report.unproved);
}

#[test]
fn verify_finds_no_fault_beside_an_archiver_that_seals_expires_and_rebuilds() {
    let (archive, is_done) = (Archive::new(), AtomicBool::new(false));
    let write = || {
        let mut rng = Rng::with_seed(1);
        let mut host = world::Host::new(&archive.chains, "web", &mut rng);
        let age = jiff::SignedDuration::from_hours(1);
        let mut retention = Retention::new(&archive.chains, Policy { max_age: Some(age), max_size: None }).unwrap();
        let mut seal_times = Vec::new();
        for minute in 0..24 {
            (minute * 60..minute * 60 + 60).for_each(|second| drop(host.live(&mut rng, second)));
            seal_times.push(jiff::Timestamp::now());
            if minute % 4 == 3 {
                retention.enforce(seal_times[minute as usize - 3] + age, false).unwrap();
            }
            if minute % 10 == 9 {
                database::empty(archive.root()).unwrap();
            }
            index::update(archive.root(), &AtomicBool::new(false)).unwrap();
        }
    };
    std::thread::scope(|scope| {
        let writer = scope.spawn(write);
        while !is_done.swap(writer.is_finished(), Relaxed) {
            assert_eq!(archive.verify(None, &Default::default()).problems, []);
        }
    });
}

#[test]
fn a_damaged_index_file_is_reported_is_not_believed_and_is_rebuilt_by_the_archiver() {
    type Damage = fn(&mut Vec<u8>);
    let damages: [Damage; 4] = [
        |bytes| bytes.truncate(bytes.len() / 2),
        |bytes| bytes.truncate(bytes.len() - 100),
        |bytes| bytes[..100].fill(1),
        |bytes| bytes[5 * 4096..].fill(0),
    ];
    for (case, damage) in damages.into_iter().enumerate() {
        let archive = create_indexed_archive();
        let (root, stopping) = (archive.root(), AtomicBool::new(false));
        let mut bytes = fs::read(database::path(root)).unwrap();
        damage(&mut bytes);
        fs::write(database::path(root), bytes).unwrap();
        assert_index_is_reported(&archive, &case.to_string());
        let error = open(root, "port 80", true).and_then(|search| exported(&search)).unwrap_err();
        assert!(format!("{error:#}").contains("pidcap index --rebuild"), "{case}: {error:#}");
        std::thread::scope(|scope| {
            scope.spawn(|| follower::keep_sweeping(root, &stopping));
            let is_level = |search: Search| search.catalog.has_index() && search.caveats().unindexed_files == 0;
            let start = Instant::now();
            while !open(root, "", true).is_ok_and(is_level) && start.elapsed() < Duration::from_secs(20) {
                std::thread::sleep(Duration::from_millis(10));
            }
            stopping.store(true, Relaxed);
        });
        assert_eq!(exported(&open(root, "port 80", true).unwrap()).unwrap().len(), 6, "{case}");
        assert_eq!(archive.problems(), [], "{case}");
    }
}

#[test]
fn an_answer_says_so_if_a_rebuild_lost_the_start_of_an_unsealed_process_log() {
    let archive = followed();
    let (news, mut follower) = (archive.chains.news.as_ref().unwrap(), Follower::new(archive.root()).unwrap());
    let (mut recorder, mut second) = (cases::recorder(&archive, 1), 0);
    let mut get_notes = || {
        for _ in 0..3 {
            second += 1;
            recorder.add(second * SECOND_NS, &[], Default::default(), 0);
            follower.round(news).unwrap();
        }
        open(archive.root(), "", true).unwrap().caveats().lines().concat()
    };
    assert!(get_notes().contains("no loss"));
    database::empty(archive.root()).unwrap();
    assert!(get_notes().contains("trees may be incomplete"));
}
