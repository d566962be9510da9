//! A run must give the same files and counts whichever state file is damaged while the archiver is down.

use super::*;
use crate::seal::{recovery_tests::DAMAGE_COMMANDS, signer};

const CURSOR: &str = "_cursors/web/0000000000000001.json";

/// Rewrites the manifests as version 0.4.0 wrote them, without a cursor.
fn remove_cursor_copies(archive: &Archive) {
    let key = pidcap_service::key::read(&archive.folder.path().join("key"), "--key").unwrap().unwrap();
    let paths = manifest::paths(&archive.root().join("web")).unwrap();
    let mut manifests: Vec<_> = paths.iter().map(|path| (Manifest::read(path).unwrap().0, path)).collect();
    manifests.sort_by_key(|(manifest, _)| manifest.link);
    let mut previous = None;
    for (manifest, path) in manifests {
        let manifest = Manifest { cursor: None, previous, ..manifest };
        let text = manifest.to_text();
        fs::write(path, &text).unwrap();
        fs::write(manifest::signature_of(path), signer::sign(&key, "pidcap", text.as_bytes()).unwrap()).unwrap();
        previous = Some(manifest.as_link(text.as_bytes()));
    }
    archive.sh("rm -f _chains/web.{json,runs}");
    archive.chains.repair_head(&"web".parse().unwrap()).unwrap();
}

/// Archives the batches before `crash_offset`, calls `damage`, and resumes at `rewind_count` before the committed offset.
fn archive_with_crash(
    batches: &[Published],
    crash_offset: usize,
    rewind_count: usize,
    damage: impl Fn(&Archive),
) -> Archive {
    let archive = Archive::new();
    let mut run = resume(&archive, FILE_BYTES_MAX);
    (0..crash_offset).for_each(|offset| give(&mut run, batches, offset));
    let committed_offset = run.needed_offset().map_or(crash_offset, |offset| offset as usize);
    drop(run);
    damage(&archive);
    let mut run = resume(&archive, FILE_BYTES_MAX);
    (committed_offset.saturating_sub(rewind_count)..batches.len()).for_each(|offset| give(&mut run, batches, offset));
    run.close(Then::Stopped).unwrap();
    archive
}

/// The packets, by cause of loss too, and the process events.
fn sum_counts(archive: &Archive) -> (Counts, u64) {
    let mut counts = Counts::default();
    let captures = captures(archive);
    captures.iter().for_each(|capture| counts += capture.packets);
    (counts, captures.iter().map(|capture| capture.process_facts).sum())
}

/// Two packets in each of 24 batches, which span 4 minutes.
fn create_steady_batches() -> Vec<Published> {
    let mut probe = Probe::default();
    (1..=24).for_each(|step| probe.publish(step * 10 * SECOND, &[step * 10 * SECOND - 2, step * 10 * SECOND - 1], 0));
    probe.batches
}

fn assert_recovers_from_cursor_damage(prepare: fn(&Archive)) {
    let other_damage = [
        "rm -r _cursors",
        "rm -rf _cursors _chains/web.{json,runs}",
        "rm -r _cursors; echo > _cursors",
        "rm $f; echo [] > _chains/web.runs",
        r#"sed -i 's/"published": /&1/' $f"#,
    ];
    for (seed, damage) in (0..30).zip(DAMAGE_COMMANDS.iter().chain(&other_damage).cycle()) {
        let mut rng = Rng::with_seed(seed);
        let mut probe = Probe::default();
        random_run(&mut rng, &mut probe);
        let expected = archived(&probe.batches, FILE_BYTES_MAX);
        let rewind_count = if rng.bool() { 0 } else { rng.usize(..60) };
        let archive = archive_with_crash(&probe.batches, rng.usize(35..60), rewind_count, |archive| {
            prepare(archive);
            archive.sh(&format!("f={CURSOR}; {damage}"));
        });
        assert_eq!(sum_counts(&archive), sum_counts(&expected), "seed {seed}: {damage}");
        assert!(files(&archive) == files(&expected), "seed {seed}: {damage}");
        assert_eq!(archive.problems(), [], "seed {seed}: {damage}");
    }
}

#[test]
fn a_damaged_cursor_is_recovered_from_its_copy() {
    assert_recovers_from_cursor_damage(|_| ());
}

#[test]
fn a_damaged_cursor_is_recovered_from_manifests_of_version_0_4() {
    assert_recovers_from_cursor_damage(remove_cursor_copies);
}

#[test]
fn a_damaged_cursor_and_newest_manifest_neither_double_packets_nor_invent_loss() {
    let batches = create_steady_batches();
    let expected = files(&archived(&batches, FILE_BYTES_MAX));
    for rewind_count in [0, 3, 24] {
        let archive = archive_with_crash(&batches, 15, rewind_count, |archive| {
            archive.sh(&format!("truncate -s 9 {CURSOR} web/*/*T080100Z*.manifest"));
        });
        assert!(files(&archive) == expected, "{rewind_count}");
    }
}

#[test]
fn a_deleted_cursor_is_recovered_after_the_manifests_have_expired() {
    let batches = create_steady_batches();
    let archive = archive_with_crash(&batches, 15, 0, |archive| {
        crate::retention::tests::expire_before(archive, jiff::Timestamp::now()).unwrap();
        archive.sh("rm -r _cursors");
    });
    assert_eq!(sum_counts(&archive).0, Counts { archived: 24, ..Counts::default() });
}

#[test]
fn the_cursor_of_a_run_that_has_ended_is_recovered_at_start() {
    let host = "web".parse().unwrap();
    for damage in DAMAGE_COMMANDS {
        let archive = archived(&create_steady_batches(), FILE_BYTES_MAX);
        archive.sh(&format!("f={CURSOR}; {damage}"));
        crate::archive::recovery::repair_cursors(&archive.chains, &host).unwrap();
        assert_eq!(crate::archive::read_sealed_sequence(archive.root(), &host, 1), 24, "{damage}");
    }
}

#[test]
fn an_interrupted_append_is_completed_without_its_journal() {
    let batches = create_steady_batches();
    let expected = archived(&batches, FILE_BYTES_MAX);
    for renamed_count in 0..=5 {
        for damage in DAMAGE_COMMANDS {
            let archive = Archive::new();
            let mut run = resume(&archive, FILE_BYTES_MAX);
            (0..11).for_each(|offset| give(&mut run, &batches, offset));
            archive.sh(&format!("cp _chains/web.json ../head; cp {CURSOR} ../cursor"));
            give(&mut run, &batches, 11);
            drop(run);
            let journal = crate::seal::chain_state::read_journal(&archive.root().join("_chains/web.json")).unwrap();
            for path in journal.files[renamed_count..].iter().map(|file| archive.root().join(file)) {
                fs::rename(&path, crate::disk::unfinished(&path)).unwrap();
            }
            archive.sh(&format!(
                "[[ -f {CURSOR} ]] || mv ../cursor {CURSOR}; f=_chains/web.pending; mv _chains/web.json $f; mv ../head _chains/web.json; {damage}"
            ));
            let mut run = resume(&archive, FILE_BYTES_MAX);
            (5..batches.len()).for_each(|offset| give(&mut run, &batches, offset));
            run.close(Then::Stopped).unwrap();
            assert_eq!(sum_counts(&archive), sum_counts(&expected), "{renamed_count}: {damage}");
            assert!(files(&archive) == files(&expected), "{renamed_count}: {damage}");
            assert_eq!(archive.problems(), [], "{renamed_count}: {damage}");
        }
    }
}
