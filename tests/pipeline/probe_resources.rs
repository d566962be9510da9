//! The probe when descriptors run out, a port is taken, or its spool cannot be read.

use std::{fs, net::TcpListener, os::unix::fs::symlink};

use pidcap_tests::{
    built,
    host::{Host, Tool},
    peer::{self, packet_socket},
    tshark, wait_until,
};

use crate::{scratch, shared_stack};

const VETH_PAIR_COUNT: usize = 40;
const FRAME_COUNT: usize = 7;

/// Sends `FRAME_COUNT` frames over the last of many interfaces. Returns how many were captured, and how many lost.
fn capture_under_descriptor_limit(host_name: &str, soft_and_hard_limit: &str) -> (usize, usize) {
    let stack = shared_stack();
    let host = Host::new(host_name);
    host.sh(&format!(
        "echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6
         for n in $(seq {VETH_PAIR_COUNT}); do echo link add a$n up type veth peer name b$n; echo link set b$n up; done | ip -batch -"
    ));
    let mut command = host.command("prlimit");
    command.arg(format!("--nofile={soft_and_hard_limit}")).arg(built("pidcap-probe"));
    let probe = Tool::start(command.args(stack.get_client_arguments("probe")).args([
        "--host",
        host_name,
        "ether proto 0x88b5",
    ]));
    let frame = [&[2; 12][..], &[0x88, 0xb5], &[0; 50]].concat();
    host.in_network(|| {
        let socket = packet_socket(&format!("a{VETH_PAIR_COUNT}"), 0);
        (0..FRAME_COUNT).for_each(|_| assert_eq!(socket.send(&frame).unwrap(), frame.len()));
    });
    let counts = probe.stop();
    (counts.of("packets captured"), counts.of("lost: interface not yet watched"))
}

#[test]
fn a_low_soft_descriptor_limit_loses_nothing() {
    assert_eq!(capture_under_descriptor_limit("soft-limit", "128:1024"), (2 * FRAME_COUNT, 0));
}

#[test]
fn interfaces_beyond_the_hard_descriptor_limit_are_counted_as_loss() {
    assert_eq!(capture_under_descriptor_limit("hard-limit", "128:128"), (0, 2 * FRAME_COUNT));
}

#[test]
fn an_occupied_metrics_port_delays_only_the_metrics() {
    let host = Host::new("port-taken");
    let listener = host.in_network(|| TcpListener::bind("127.0.0.1:9464").unwrap());
    let probe = host.probe(shared_stack(), &["--metrics", "127.0.0.1:9464"]);
    drop(listener);
    wait_until("it serves metrics", || host.sh("curl --noproxy '*' -s 127.0.0.1:9464/health || true") == "ok\n");
    probe.stop();
}

#[test]
fn a_spool_segment_survives_a_transient_read_error() {
    let stack = shared_stack();
    let host = Host::new("unreadable");
    let spool = scratch("unreadable");
    let probe = host.probe(stack, &["--spool", spool.to_str().unwrap(), "udp port 9"]);
    let port = stack.brokers.rsplit(':').next().unwrap();
    host.sh(&format!(
        "nft 'add table ip outage; add chain ip outage out {{ type filter hook output priority 0; }}; add rule ip outage out tcp dport {port} drop'"
    ));
    let find_segment = |pattern: &str| {
        let mut path = String::new();
        wait_until("it is spooled", || {
            path = host.sh(&format!("grep -rl --include 'pidcap.packets-*' {pattern} {spool:?} || true"));
            !path.is_empty()
        });
        path.trim().to_owned()
    };
    // The first segment is only a copy of what is in memory.
    find_segment(&host.name);
    host.sh(&format!("echo spooled-datagram >/dev/udp/{}/9", peer::V4));
    let segment = find_segment("spooled-datagram");
    // A symlink loop cannot be read, even by root.
    let saved = spool.join("saved");
    fs::rename(&segment, &saved).unwrap();
    symlink(&segment, &segment).unwrap();
    host.sh("nft delete table ip outage");
    wait_until("the read fails", || probe.log().contains("cannot read"));
    fs::rename(&saved, &segment).unwrap();
    probe.stop();

    assert_eq!(tshark::count(&stack.evidence(&host.name), r#"frame contains "spooled-datagram""#), 1);
    assert_eq!(stack.status(&host.name).unwrap().lost(), 0);
}
