//! The Flink job when `pidcap.hosts` is lost, or its newest checkpoint is damaged.

use std::{fs, process::Command};

use pidcap_schemas::{Enrolment, Record};
use pidcap_tests::{
    built, run, sh,
    simulated::{Simulated, flat, now_s},
    stack::Stack,
    tshark, wait_until,
};

use crate::own_stack;

const PACKET_COUNT: usize = 10;

fn publish_run(stack: &Stack, host_name: &str) {
    let host = Simulated::new(host_name, now_s() - 600, 2, 5);
    stack.publish(host_name, flat(&host.facts()).chain(flat(&host.packets())));
}

fn build_command(stack: &Stack, arguments: &[&str]) -> Command {
    let mut command = Command::new(built("pidcap"));
    command.args(arguments).args(stack.get_client_arguments("admin"));
    command
}

#[track_caller]
fn assert_refused(command: &mut Command, expected: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success(), "{command:?}: {message}");
    assert!(message.contains(expected), "{command:?}: {message}");
}

fn assert_readers_refuse(stack: &Stack, expected: &str) {
    assert_refused(&mut build_command(stack, &["drain"]), expected);
    assert_refused(stack.replay().arg("--archive").arg(stack.folder.join("replayed")), expected);
}

#[test]
fn a_revoked_host_is_never_admitted_after_the_hosts_topic_is_lost() {
    const MISSING: &str = "no topic pidcap.hosts";
    const RECREATED: &str = "pidcap.hosts was recreated";
    let stack = own_stack();
    stack.delete_topic(Enrolment::TOPIC);
    wait_until("the topic has gone", || !build_command(&stack, &["hosts", "list"]).output().unwrap().status.success());
    publish_run(&stack, "revoked");
    publish_run(&stack, "bystander");
    wait_until("the job waits", || stack.log("enricher").contains(MISSING));
    assert_readers_refuse(&stack, MISSING);

    // With Kafka's own API, so that only the job can tell that it is another topic.
    stack.create_topic(Enrolment::TOPIC);
    wait_until("the job still waits", || stack.log("enricher").contains(RECREATED));
    assert_readers_refuse(&stack, RECREATED);

    // The job does not start either, although stack up creates the topic.
    stack.kill("enricher");
    stack.delete_topic(Enrolment::TOPIC);
    wait_until("the topic has gone", || !build_command(&stack, &["hosts", "list"]).output().unwrap().status.success());
    assert_refused(&mut stack.script("up"), RECREATED);

    run(&mut build_command(&stack, &["hosts", "revoke", "revoked"]));
    run(&mut build_command(&stack, &["hosts", "open"]));
    stack.resume();
    assert_eq!(tshark::count(&stack.evidence("bystander"), "udp"), PACKET_COUNT);
    wait_until("the revoked host is set aside", || stack.log("archiver").contains("claims to be from revoked"));
    assert!(!stack.archive().join("revoked").exists());

    check_recovery_from_a_truncated_checkpoint(&stack);
    stack.down();
}

/// On the same stack, since starting one takes most of a test's time.
fn check_recovery_from_a_truncated_checkpoint(stack: &Stack) {
    let list_newest_first =
        || sh(&format!("ls -t {:?}/*/chk-*/_metadata || true", stack.folder.join("enricher/checkpoints")));
    wait_until("there are two checkpoints", || list_newest_first().lines().count() >= 2);
    stack.kill("enricher");
    let listing = list_newest_first();
    let newest = listing.lines().next().unwrap();
    fs::write(newest, &fs::read(newest).unwrap()[..100]).unwrap();
    publish_run(stack, "later");
    stack.resume();
    assert_eq!(tshark::count(&stack.evidence("later"), "udp"), PACKET_COUNT);
    let log = stack.log("enricher");
    assert!(log.contains("is damaged and will not be used"), "{log}");
    assert!(log.contains("resuming from"), "{log}");
}
