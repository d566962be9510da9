//! The embedded back end on a disk that its traffic, or another program, would fill.

use std::{fs, path::Path};

use pidcap_tests::{built, host::Host, run, sh, stack::Stack, tshark, wait_until};

use crate::scratch;

const FRAME_BYTES: usize = 1400;

fn send_packets(host: &Host, sink: &str, packet_count: usize) {
    run(host.command(built("flood")).args([sink, &FRAME_BYTES.to_string(), "10000", &packet_count.to_string()]));
}

fn is_running(stack: &Stack, part: &str) -> bool {
    fs::read(format!("/proc/{}/environ", stack.pid(part))).is_ok_and(|environment| !environment.is_empty())
}

/// Takes all free space, and again whatever the stack frees, until Kafka has exited.
fn fill_disk(stack: &Stack, filler_file: &Path) {
    wait_until("Kafka has exited", || {
        sh(&format!("cat /dev/zero >>{filler_file:?} || true"));
        !is_running(stack, "kafka")
    });
}

#[test]
fn topics_shrink_to_fit_and_a_full_disk_recovers_without_loss() {
    // 42 MB, which is more than the broker may hold unsealed on this disk.
    const BURST_PACKETS: usize = 30_000;
    const LATER_PACKETS: usize = 1000;
    let disk = scratch("small-disk");
    sh(&format!("mount -t tmpfs -o size=160m none {disk:?}"));
    let stack = Stack::unstarted(&disk);
    let host = Host::new("small-disk");
    let sink = host.add_sink();
    stack.resume();
    let probe = host.probe(&stack, &["ip and udp"]);

    send_packets(&host, &sink, BURST_PACKETS);
    wait_until("the topics shrink", || stack.log("disk-monitor").contains("replay reaches back to 20"));
    assert!(stack.log("kafka").contains("probes must spool"), "{}", stack.log("kafka"));
    let filler_file = disk.join("filler");
    fill_disk(&stack, &filler_file);
    send_packets(&host, &sink, LATER_PACKETS);
    fs::remove_file(filler_file).unwrap();
    wait_until("Kafka is restarted", || is_running(&stack, "kafka"));
    let count_archived = || stack.status(&host.name).map_or(0, |status| status.count("/archived"));
    wait_until("the spool is archived", || count_archived() >= BURST_PACKETS + LATER_PACKETS);
    probe.stop();
    stack.drain();

    let named_count = tshark::count(&stack.files(&host.name, "pcapng"), r#"frame.comment == "NAME=flood""#);
    assert_eq!(named_count, BURST_PACKETS + LATER_PACKETS);
    assert_eq!(stack.status(&host.name).unwrap().lost(), 0);
    run(&mut stack.verify());
    assert!(run(&mut stack.script("up")).contains("Replay reaches back to 20"));
    stack.down();
    sh(&format!("umount {disk:?}"));
}
