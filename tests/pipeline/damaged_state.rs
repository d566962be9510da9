//! The archiver's state files are damaged while it is down, and holds are placed and tampered with.

use std::{ops::Range, process::Command};

use pidcap_tests::{
    run,
    simulated::{Simulated, flat, now_s},
    stack::Stack,
    tshark, wait_until,
};

use crate::own_stack;

const SECONDS: usize = 180;
const PACKETS_PER_SECOND: usize = 5;

/// A host, and shell commands that damage its state. `$host` is its name.
const DAMAGE_BY_HOST: [(&str, &str); 8] = [
    ("intact", "true"),
    ("truncated-cursor", "truncate -s 40 _cursors/$host/*"),
    ("empty-cursor", "truncate -s 0 _cursors/$host/*"),
    ("garbage-cursor", "head -c 300 /bin/sh | tee _cursors/$host/* > /dev/null"),
    ("deleted-cursor", "rm -r _cursors/$host"),
    ("deleted-state", "rm -r _cursors/$host _chains/$host.*"),
    ("garbage-journal", "echo { > _chains/$host.pending; : > _chains/$host.json"),
    ("damaged-manifest", "tar -cf ../manifests.tar $host/*/*.manifest; truncate -s 40 $host/*/*.manifest"),
];

fn run_in_archive(stack: &Stack, script: &str) {
    run(Command::new("bash").args(["-ec", script]).current_dir(stack.archive()));
}

fn assert_deleted_hold_is_reported_and_stays_in_force(stack: &Stack) {
    let hold = run(stack.pidcap("hold").args(["--host", "intact"]));
    let hold_id = hold.split_whitespace().next().unwrap();
    run(stack.pidcap("hold").args(["--host", "not-yet-deployed"]));
    run_in_archive(stack, &format!("rm _holds/{hold_id}.json"));
    run(stack.pidcap("expire").args(["--max-size", "1kB", "--key"]).arg(stack.folder.join("keys/signing-key")));
    assert_eq!(tshark::count(&stack.files("intact", "pcapng"), "udp"), SECONDS * PACKETS_PER_SECOND);
    let report = String::from_utf8(stack.verify().output().unwrap().stdout).unwrap();
    assert!(report.contains(&format!("MISSING _holds/{hold_id}.json")), "{report}");
    run(stack.pidcap("hold").args(["--release", hold_id]));

    let late_hold = stack.pidcap("hold").args(["--host", "empty-cursor"]).output().unwrap();
    assert!(late_hold.status.success());
    assert!(String::from_utf8(late_hold.stderr).unwrap().contains("has already expired"));
    run(&mut stack.verify());
}

#[test]
fn damaged_state_files_neither_stop_the_archiver_nor_change_what_it_archives() {
    let stack = own_stack();
    let start_s = now_s() / 60 * 60;
    let hosts =
        DAMAGE_BY_HOST.map(|(name, _)| Simulated::new(name, start_s, SECONDS as u64, PACKETS_PER_SECOND as u64));
    let publish = |seconds: Range<usize>| {
        for host in &hosts {
            let (events, packets) = (host.facts(), host.packets());
            stack.publish(&host.host, flat(&events[seconds.clone()]).chain(flat(&packets[seconds.clone()])));
        }
    };
    publish(0..90);
    wait_until("the first minute is sealed", || {
        hosts.iter().all(|host| stack.archive().join(format!("_chains/{}.json", host.host)).exists())
    });
    stack.kill("archiver");
    for (host, damage) in DAMAGE_BY_HOST {
        run_in_archive(&stack, &format!("host={host}; {damage}"));
    }
    run_in_archive(&stack, "truncate -s 9 _keys/1.pub; rm ../keys/signing-key.pub; echo > _rejected");
    stack.resume();
    publish(90..SECONDS);
    stack.drain();

    run_in_archive(&stack, "tar -xf ../manifests.tar");
    for Simulated { host, .. } in &hosts {
        let status = stack.status(host).unwrap();
        assert_eq!(status.lost(), 0, "{host}");
        assert_eq!(status.count("/archived"), SECONDS * PACKETS_PER_SECOND, "{host}");
        assert_eq!(tshark::count(&stack.files(host, "pcapng"), "udp"), SECONDS * PACKETS_PER_SECOND, "{host}");
    }
    run(&mut stack.verify());
    assert_deleted_hold_is_reported_and_stays_in_force(&stack);
    ["archiver", "console", "disk-monitor", "enricher", "kafka"].into_iter().for_each(|part| stack.kill(part));
}
