use std::fs;

use super::{command::list_expired_periods, *};
use crate::{
    retention::{
        Policy, Retention,
        tests::{expire_before, hold as place_hold, minutes as list_minutes},
    },
    seal::{
        audit::Fault,
        heads::{self, Heads},
        recovery_tests::get_key,
        signer::KeyArgs,
        tests::{Archive, at},
    },
};

const NO_KEY: KeyArgs = KeyArgs { key: None };

fn expire_all(archive: &Archive) {
    expire_before(archive, Timestamp::now()).unwrap();
}

fn place_unbounded_hold(archive: &Archive, host: &str) -> Result<Hold> {
    place(archive.root(), &host.parse().unwrap(), Period::default(), String::new())
}

fn has_unsigned_holds(archive: &Archive) -> bool {
    archive.verify(None, &Heads::new()).unproved.iter().any(|line| line.contains("not signed"))
}

#[test]
fn a_changed_or_deleted_hold_file_is_reported_and_the_hold_stays_in_force() {
    for (damage, fault) in [
        ("rm _holds/*", Fault::Missing),
        ("rm -r _holds", Fault::Missing),
        ("sed -i s/2027/2020/ _holds/*", Fault::Changed),
        ("sed -i s/web/www/ _holds/*", Fault::Changed),
        ("truncate -s 9 _holds/*", Fault::Changed),
    ] {
        let archive = Archive::of(3);
        let hold = place_hold(&archive, 70, 80);
        archive.sh(damage);
        expire_all(&archive);
        assert_eq!(list_minutes(&archive, "web"), [1], "{damage}");
        assert_eq!(list_minutes(&archive, "db"), [0; 0], "{damage}");
        assert_eq!(archive.problems(), [(fault, format!("_holds/{}.json", hold.id))], "{damage}");
        assert!(read_all(archive.root()).unwrap().contains(&hold), "{damage}");
        release(archive.root(), &get_key(&archive), &hold.id).unwrap();
        assert_eq!(archive.problems(), [], "{damage}");
    }
}

#[test]
fn a_changed_or_deleted_hold_record_holds_the_whole_host_until_a_signed_release() {
    for damage in ["rm -r web/_holds", "sed -i s/2027/2020/ web/_holds/*.manifest", "rm web/_holds/*.sig"] {
        for later_minutes in [2..2, 2..4] {
            let archive = Archive::of(2);
            place_hold(&archive, 70, 80);
            later_minutes.clone().for_each(|minute| archive.seal_minute("web", minute));
            archive.sh(&format!("rm -r _holds; {damage}"));
            archive.seal_minute("web", 9);
            expire_all(&archive);
            assert_eq!(list_minutes(&archive, "web").len() as i64, later_minutes.end + 1, "{damage}");
            assert_eq!(list_minutes(&archive, "db"), [0; 0], "{damage}");
            assert!(archive.problems()[0].1.starts_with("web/_holds/"), "{damage}");

            release(archive.root(), &get_key(&archive), &read_all(archive.root()).unwrap()[0].id).unwrap();
            expire_all(&archive);
            assert_eq!(list_minutes(&archive, "web"), [0; 0], "{damage}");
        }
    }
}

#[test]
fn a_hold_outlasts_a_reverted_head_file() {
    let archive = Archive::of(2);
    archive.sh("cp _chains/web.json ..");
    place_hold(&archive, 70, 80);
    archive.sh("rm -r _holds; mv ../web.json _chains");
    expire_all(&archive);
    assert_eq!(list_minutes(&archive, "web"), [1]);
}

#[test]
fn known_heads_reveal_a_hold_that_was_cut_off_the_chain() {
    let archive = Archive::of(1);
    archive.sh("cp _chains/web.json ..");
    place_hold(&archive, 10, 20);
    let heads = heads::from_archive(archive.root()).unwrap();
    archive.sh("rm -r _holds web/_holds; mv ../web.json _chains");
    assert_eq!(archive.verify(None, &heads).problems[0].fault, Fault::Missing);
}

#[test]
fn without_the_key_a_hold_is_in_force_and_signed_later_but_cannot_be_released() {
    let archive = Archive::of(1);
    let hold = place_unbounded_hold(&archive, "web").unwrap();
    assert!(has_unsigned_holds(&archive));
    assert!(release(archive.root(), &NO_KEY, &hold.id).unwrap_err().to_string().contains("give --key"));
    expire_all(&archive);
    assert_eq!(list_minutes(&archive, "web"), [0]);
    assert!(!has_unsigned_holds(&archive));
}

#[test]
fn the_key_of_a_stack_directory_is_found() {
    let archive = Archive::of(1);
    archive.sh("mkdir ../keys; cp ../key ../keys/signing-key");
    let hold = place_unbounded_hold(&archive, "web").unwrap();
    assert!(!has_unsigned_holds(&archive));
    release(archive.root(), &NO_KEY, &hold.id).unwrap();
    assert_eq!(read_all(archive.root()).unwrap(), []);
}

#[test]
fn a_host_without_evidence_can_be_held_unless_only_its_letter_case_differs() {
    let archive = Archive::of(1);
    place_unbounded_hold(&archive, "mail").unwrap();
    expire_all(&archive);
    archive.seal_minute("mail", 0);
    expire_all(&archive);
    assert_eq!(list_minutes(&archive, "mail"), [0]);
    assert_eq!(archive.problems(), []);
    assert!(place_unbounded_hold(&archive, "WEB").unwrap_err().to_string().contains("letter case"));
}

#[test]
fn a_hold_of_version_0_4_stays_in_force_and_is_signed_unchanged() {
    let vector = concat!(env!("CARGO_MANIFEST_DIR"), "/vectors/v1-archive/_holds");
    let archive = Archive::of(3);
    archive.sh(&format!("cp -r '{vector}' ."));
    expire_all(&archive);
    assert_eq!(list_minutes(&archive, "web"), [1, 2]);
    archive.sh(&format!("diff -r '{vector}' _holds; rm _holds/*"));
    assert_eq!(archive.problems(), [(Fault::Missing, "_holds/b3ef0887cc77.json".into())]);
}

#[test]
fn a_hold_after_an_interrupted_deletion_keeps_what_remains_and_names_the_expired_period() {
    let archive = Archive::of(3);
    archive.sh("cp -r web/day ..");
    expire_all(&archive);
    archive.sh("mv ../day web");
    let hold = place_hold(&archive, 70, 80);
    let expired_periods = list_expired_periods(archive.root(), &"web".parse().unwrap(), &hold).unwrap();
    assert_eq!(expired_periods, [[at(70), at(80)]]);
    archive.seal_minute("web", 5);
    expire_all(&archive);
    assert_eq!(list_minutes(&archive, "web"), [1]);
    assert_eq!(archive.problems(), []);

    release(archive.root(), &get_key(&archive), &hold.id).unwrap();
    Retention::new(&archive.chains, Policy::default()).unwrap();
    assert_eq!(list_minutes(&archive, "web"), [0; 0]);
}

#[test]
fn nothing_is_deleted_after_a_concurrent_hold_returns() {
    for _ in 0..5 {
        let archive = Archive::new();
        (0..100).for_each(|minute| archive.seal_minute("web", minute));
        let count_files = || fs::read_dir(archive.root().join("web/day")).map_or(0, Iterator::count);
        let count_at_return = std::thread::scope(|scope| {
            let expiry = scope.spawn(|| expire_all(&archive));
            // The record is written immediately before the deletion.
            while !archive.root().join("web/_expired").exists() && !expiry.is_finished() {
                std::thread::yield_now();
            }
            place_unbounded_hold(&archive, "web").unwrap();
            count_files()
        });
        assert_eq!(count_files(), count_at_return);
    }
}

#[test]
fn a_release_that_is_signed_by_a_planted_key_has_no_effect() {
    let archive = Archive::of(1);
    let hold = place_hold(&archive, 10, 20);
    let other = Archive::new();
    other.sh(&format!("cp -r {0:?}/{{web,_holds,_chains}} .", archive.root()));
    release(other.root(), &get_key(&other), &hold.id).unwrap();
    release(other.root(), &get_key(&other), &read_all(other.root()).unwrap()[0].id).unwrap();
    archive.sh(&format!("rm -r _holds; mv _keys/{{1,2}}.pub; cp -r {0:?}/{{web,_chains,_keys}} .", other.root()));
    let chains = chain::Chains::open(archive.root(), &get_key(&archive)).unwrap();
    let archive = Archive { chains, ..archive };
    expire_all(&archive);
    assert_eq!(list_minutes(&archive, "web"), [0]);
}
