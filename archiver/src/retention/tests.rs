use super::*;
use crate::{
    seal::{
        audit::Fault,
        heads,
        manifest::Hold,
        recovery_tests::get_key,
        tests::{Archive, at},
    },
    times::Period,
};

const DAY: SignedDuration = SignedDuration::from_hours(24);

/// Expires what was sealed before that time.
pub fn expire_before(archive: &Archive, time: Timestamp) -> Result<usize> {
    Retention::new(&archive.chains, Policy { max_age: Some(DAY), max_size: None })?.enforce(time + DAY, false)
}

pub fn minutes(archive: &Archive, host: &str) -> Vec<i64> {
    (0..20).filter(|minute| archive.root().join(format!("{host}/day/m{}.pcapng", 60 * minute)).exists()).collect()
}

pub fn hold(archive: &Archive, from: i64, to: i64) -> Hold {
    let period = Period { from: Some(at(from)), to: Some(at(to)) };
    hold::place_with_key(archive.root(), &get_key(archive), &"web".parse().unwrap(), period, String::new()).unwrap()
}

fn limit_size(archive: &Archive, page_count: u64) -> Retention<'_> {
    Retention::new(&archive.chains, Policy { max_age: None, max_size: Some(Size::Bytes(page_count * 4096)) }).unwrap()
}

#[test]
fn expiry_is_told_from_deletion() {
    let archive = Archive::of(2);
    let (heads, between) = (heads::from_archive(archive.root()).unwrap(), Timestamp::now());
    (2..4).for_each(|minute| archive.seal_minute("web", minute));
    assert_eq!(expire_before(&archive, between).unwrap(), 4);
    assert_eq!((minutes(&archive, "web"), minutes(&archive, "db")), (vec![2, 3], vec![]));
    assert_eq!(archive.verify(Some(&archive.trusted()), &heads).problems, []);
    archive.sh("rm web/day/m120.*");
    assert_eq!(archive.problems(), [(Fault::Missing, "web/day/m120.manifest".into())]);
}

#[test]
fn a_deletion_is_never_passed_off_as_expiry() {
    let archive = Archive::of(4);
    archive.sh("rm web/day/m60.* db/day/m60.pcapng; sed -i s/m120/m121/ db/day/m120.manifest");
    let before = archive.problems();
    assert_eq!(expire_before(&archive, Timestamp::now()).unwrap(), 5);
    assert_eq!((archive.problems(), before.len()), (before, 3));
}

#[test]
fn a_hold_protects_its_host_and_period_until_it_is_released() {
    let archive = Archive::of(5);
    let placed = hold(&archive, 130, 190);
    expire_before(&archive, Timestamp::now()).unwrap();
    assert_eq!((minutes(&archive, "web"), minutes(&archive, "db"), archive.problems()), (vec![2, 3], vec![], vec![]));
    archive.sh("echo { > _holds/damaged.json");
    hold::release(archive.root(), &get_key(&archive), &placed.id).unwrap();
    assert!(expire_before(&archive, Timestamp::now()).is_err() && minutes(&archive, "web") == [2, 3]);
    archive.sh("rm _holds/damaged.json");
    assert_eq!([(); 2].map(|()| expire_before(&archive, Timestamp::now()).unwrap()), [2, 0]);
    assert_eq!(archive.problems(), []);
}

#[test]
fn by_size_the_oldest_of_all_hosts_go_first() {
    let archive = Archive::of(4);
    // Each minute is three files of a page each.
    let policy = Policy { max_age: None, max_size: Some(Size::Bytes(5 * 3 * 4096)) };
    assert_eq!(Retention::new(&archive.chains, policy).unwrap().enforce(Timestamp::now(), false).unwrap(), 3);
    assert_eq!(
        (minutes(&archive, "web"), minutes(&archive, "db"), archive.problems()),
        (vec![2, 3], vec![1, 2, 3], vec![])
    );
    assert!(["500", "0%", "100%", "lots"].into_iter().all(|text| size(text).is_err()));
}

#[test]
fn a_deletion_that_a_crash_interrupts_is_no_problem_and_is_completed() {
    let archive = Archive::of(2);
    archive.sh("cp -r web/day ..");
    expire_before(&archive, Timestamp::now()).unwrap();
    archive.sh("mv ../day web; rm web/day/{m0.manifest,m60.manifest.sig}");
    assert_eq!(archive.problems(), []);
    archive.sh("mv web/day/m0.pcapng ..; echo planted > web/day/m0.pcapng");
    assert_eq!(archive.problems(), [(Fault::Added, "web/day/m0.pcapng".into())]);
    Retention::new(&archive.chains, Policy::default()).unwrap();
    assert_eq!(minutes(&archive, "web"), [0], "a file that differs from the record is kept");
    archive.sh("mv ../m0.pcapng web/day");
    Retention::new(&archive.chains, Policy::default()).unwrap();
    assert_eq!(minutes(&archive, "web"), [0; 0]);
}

#[test]
fn a_changed_file_is_not_expired_until_it_is_restored() {
    let archive = Archive::of(3);
    archive.sh("cp web/day/m60.pcapng ..; printf P | dd of=web/day/m60.pcapng conv=notrunc status=none");
    let mut retention = limit_size(&archive, 1);
    assert_eq!(retention.enforce(Timestamp::now(), false).unwrap(), 5);
    assert_eq!(minutes(&archive, "web"), [1]);
    assert_eq!(archive.problems(), [(Fault::Changed, "web/day/m60.pcapng".into())]);
    archive.sh("mv ../m60.pcapng web/day");
    assert_eq!(retention.enforce(Timestamp::now(), false).unwrap(), 1);
    assert_eq!(archive.problems(), []);
}

#[test]
fn a_changed_file_is_hashed_once() {
    const FILE_BYTES: u64 = 8 << 20;
    let count_bytes_read = || {
        let counters = fs::read_to_string("/proc/thread-self/io").unwrap();
        counters.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse::<u64>().ok()).unwrap()
    };
    let archive = Archive::of(1);
    archive.sh(&format!("truncate -s {FILE_BYTES} web/day/m0.pcapng"));
    let mut retention = limit_size(&archive, 1);
    let bytes_before = count_bytes_read();
    for _ in 0..3 {
        retention.enforce(Timestamp::now(), false).unwrap();
    }
    assert_eq!((count_bytes_read() - bytes_before) / FILE_BYTES, 1);
}

#[test]
fn max_size_does_not_count_links_that_it_cannot_expire() {
    for damage in ["echo >> web/day/m0.pcapng", "echo >> web/day/m0.manifest.sig"] {
        let archive = Archive::of(4);
        archive.sh(damage);
        assert_eq!(limit_size(&archive, 5 * 3).enforce(Timestamp::now(), false).unwrap(), 3, "{damage}");
        assert_eq!(minutes(&archive, "web"), [0, 2, 3], "{damage}");
        assert_eq!(minutes(&archive, "db"), [2, 3], "{damage}");
    }
}

#[test]
fn a_damaged_expiry_record_does_not_stop_other_hosts_from_reaching_max_size() {
    let archive = Archive::of(1);
    expire_before(&archive, Timestamp::now()).unwrap();
    for minute in 1..4 {
        archive.seal_minute("web", minute);
        archive.seal_minute("db", minute);
    }
    archive.sh("truncate -s 9 web/_expired/*.manifest");
    // Two records of 2 pages each, and 4 of the 6 minutes of 3 pages each.
    limit_size(&archive, 2 * 2 + 4 * 3).enforce(Timestamp::now(), false).unwrap();
    assert_eq!(minutes(&archive, "web"), [1, 2, 3]);
    assert_eq!(minutes(&archive, "db"), [3]);
}

#[test]
fn max_size_does_not_count_files_that_it_cannot_delete() {
    let archive = Archive::of(4);
    archive.sh("chmod -R a+rwX ..; chmod a-w web/day");
    // The file system user id is per thread, and any but 0 is subject to the directory's mode.
    let original_uid = nix::unistd::setfsuid(65534.into());
    let result = limit_size(&archive, 6 * 3).enforce(Timestamp::now(), false);
    nix::unistd::setfsuid(original_uid);
    archive.sh("chmod a+w web/day");
    result.unwrap();
    assert_eq!(minutes(&archive, "web"), [0, 1, 2, 3]);
    assert_eq!(minutes(&archive, "db"), [2, 3]);
    assert_eq!(archive.problems(), []);
    Retention::new(&archive.chains, Policy::default()).unwrap();
    assert_eq!(minutes(&archive, "web"), [2, 3], "the deletion is completed once it is possible");
}

#[test]
fn a_damaged_reserve_is_replaced() {
    for damage in [": > _reserve/space", "rm _reserve/space; mkdir _reserve/space", "rm -r _reserve; echo > _reserve"] {
        let archive = Archive::of(1);
        expire_before(&archive, at(-1_000_000_000)).unwrap();
        archive.sh(damage);
        assert_eq!(expire_before(&archive, Timestamp::now()).unwrap(), 2, "{damage}");
        let reserve = archive.root().join("_reserve/space").metadata().unwrap();
        assert_eq!(reserve.len(), RESERVE_BYTES as u64, "{damage}");
    }
}

#[test]
fn any_course_of_sealing_holding_and_expiring_verifies() {
    for seed in 0..30 {
        let (mut rng, archive) = (fastrand::Rng::with_seed(seed), Archive::of(1));
        let (mut times, mut holds) = (vec![Timestamp::now()], Vec::new());
        for minute in 1..20 {
            archive.seal_minute("web", minute);
            times.push(Timestamp::now());
            match rng.u8(..4) {
                0 => holds.push((minute, hold(&archive, 60 * minute + 10, 60 * minute + 20))),
                1 if !holds.is_empty() => {
                    hold::release(archive.root(), &get_key(&archive), &holds.remove(rng.usize(..holds.len())).1.id)
                        .unwrap()
                }
                _ => drop(expire_before(&archive, times[rng.usize(..times.len())]).unwrap()),
            }
            assert_eq!(archive.problems(), [], "seed {seed}");
            assert!(holds.iter().all(|(held, _)| minutes(&archive, "web").contains(held)), "seed {seed}");
        }
    }
}
