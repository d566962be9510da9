//! The policy file.

use std::{collections::BTreeSet, fs, path::PathBuf, process::Command};

use nix::sys::signal::Signal;
use pidcap_tests::{
    host::Host,
    peer::{self, Order, Service, order},
    run, tshark, wait_until,
};

use crate::{scratch, shared_stack};

fn policy_file(name: &str, text: &str) -> PathBuf {
    let file = scratch(name).join("policy.toml");
    fs::write(&file, text).unwrap();
    // As under sudo, it is somebody's private file.
    pidcap_tests::sh(&format!("chown 1000 {file:?}; chmod 600 {file:?}"));
    file
}

/// For each packet, whether it has its payload.
fn kept(files: &[PathBuf], filter: &str) -> Vec<bool> {
    let lengths = tshark::fields(files, &format!("({filter}) && !icmp && !icmpv6"), &["frame.len", "frame.cap_len"]);
    lengths.iter().map(|row| row[0] == row[1]).collect()
}

#[test]
fn the_first_matching_rule_decides_and_a_reload_is_recorded() {
    let (stack, host) = (shared_stack(), Host::new("policy"));
    let rules = r#"rule = [
        { port = 1000, network = "10.77.0.0/31", keep = "packets" },
        { port = "1000-1001", keep = "headers" },
        { interface = "l*", keep = "nothing" },
        { network = "fd77::1", keep = "nothing" },
    ]"#;
    let file = policy_file("policy", rules);
    let probe = host.probe(stack, &["--policy", file.to_str().unwrap()]);
    let send = |to: &str, bytes: usize| host.sh(&format!("dd if=/dev/zero bs={bytes} count=1 > /dev/udp/{to}"));
    for to in ["10.77.0.1/1000", "10.77.0.1/1001", "10.77.0.1/1002", "127.0.0.1/1000", "127.0.0.1/1003", "fd77::1/1004"]
    {
        send(to, 100);
    }
    send("10.77.0.1/1001", 4000);
    for (text, words) in [("rule = 1", "the old policy stays"), ("[[rule]]\nport = 1002\nkeep = 'nothing'", "reloaded")]
    {
        fs::write(&file, text).unwrap();
        probe.signal(Signal::SIGHUP);
        wait_until(words, || probe.log().contains(words));
        ["10.77.0.1/1002", "127.0.0.1/1003"].into_iter().for_each(|to| drop(send(to, 200)));
    }
    assert!(probe.stop().of("packets filtered out") >= 4);

    let files = stack.evidence(&host.name);
    let by_port = |port: u16| kept(&files, &format!("udp.dstport == {port}"));
    assert_eq!(
        [1000, 1001, 1002, 1003, 1004].map(by_port),
        [vec![true, false], vec![false; 2], vec![true; 2], vec![true], vec![]]
    );
    assert_eq!(kept(&files, "ip.frag_offset > 0"), [false; 2]);
    let recorded = |file: &PathBuf| {
        let comments = run(Command::new("capinfos").arg("-k").arg(file));
        comments.lines().filter_map(|line| Some(line.split_once("POLICY=")?.1)).collect::<Vec<_>>().join("; ")
    };
    let expected = [
        "keep packets port 1000 network 10.77.0.0/31; keep headers port 1000-1001; keep nothing interface \"l*\"; keep nothing network fd77::1/128",
        "keep nothing port 1002",
    ];
    assert_eq!(files.iter().map(recorded).collect::<BTreeSet<_>>(), expected.map(str::to_owned).into());
}

#[test]
fn a_cgroup_rule_covers_both_directions_containers_and_restarts() {
    let (stack, host) = (shared_stack(), Host::new("cgroups"));
    let [private, boxed, public] = [(); 3].map(|()| order(Order::Serve(Service::Echo)));
    let file = policy_file("cgroups", "[[rule]]\ncgroup = '/services/private'\nkeep = 'headers'");
    host.sh(
        "mkdir -p /sys/fs/cgroup/services/{private,public}; echo 1 > /proc/sys/net/ipv4/ip_forward
         ip netns add box; ip link add to-box up type veth peer name eth0 netns box; ip address add 10.78.0.1/24 dev to-box
         ip -n box address add 10.78.0.2/24 dev eth0; ip -n box link set eth0 up; ip -n box route add default via 10.78.0.1
         nft 'add table ip nat; add chain ip nat post { type nat hook postrouting priority 100; }
              add rule ip nat post ip saddr 10.78.0.2 masquerade'",
    );
    let probe = host.probe(stack, &["--policy", file.to_str().unwrap()]);
    let join = |cgroup: &str| {
        format!("mkdir -p /sys/fs/cgroup/services/{cgroup}; echo 0 > /sys/fs/cgroup/services/{cgroup}/cgroup.procs")
    };
    let talk = |cgroup: &str, wrapper: &str, port: u16| {
        let round_trips = format!(
            "for kind in tcp udp; do exec 3<>/dev/$kind/{}/{port}; echo words >&3; head -c 6 <&3; done",
            peer::V4
        );
        host.sh(&format!("{}; {wrapper} bash -ec '{round_trips}'", join(cgroup)));
    };
    talk("private", "", private);
    talk("public", "", public);
    host.sh("rmdir /sys/fs/cgroup/services/private");
    talk("private/restarted", "", private);
    talk("private", "nsenter --net=/run/netns/box", boxed);
    host.sh(&format!(
        "{}; dnsmasq --conf-file=/dev/null --no-resolv --pid-file= --log-facility=/dev/null --port 2000",
        join("private")
    ));
    order(Order::Datagrams(0, format!("{}:2000", host.address()).parse().unwrap(), vec![b"unasked".to_vec()]));
    order(Order::Serve(Service::Echo));
    probe.stop();

    let files = stack.evidence(&host.name);
    let with_data = |port: u16| kept(&files, &format!("udp.port == {port} || (tcp.port == {port} && tcp.len > 0)"));
    assert_eq!(
        [private, boxed, public, 2000].map(with_data),
        [vec![false; 8], vec![false; 8], vec![true; 4], vec![false]]
    );
}

/// The words of `sent` that are anywhere in the host's packet files.
fn find_archived_words<'a>(host: &Host, sent: &[&'a str]) -> Vec<&'a str> {
    let files = shared_stack().evidence(&host.name);
    sent.iter().copied().filter(|word| tshark::count(&files, &format!("frame contains {word:?}")) > 0).collect()
}

#[test]
fn an_interface_rule_covers_any_lists_bridges_and_tunnels() {
    let (stack, host) = (shared_stack(), Host::new("interface-rules"));
    let rules = r#"rule = [
        { interface = "any", port = 1001, keep = "nothing" },
        { interface = "eth0,lo", port = 1002, keep = "nothing" },
        { interface = "br0,overlay", keep = "nothing" },
    ]"#;
    let file = policy_file("interface-rules", rules);
    let probe = host.probe(stack, &["--policy", file.to_str().unwrap()]);
    host.add_sink();
    host.sh("ip link add br0 up type bridge; ip address flush dev sink; ip link set sink master br0
             ip link add overlay up type vxlan id 99 remote 10.77.0.1 dstport 4799
             ip address add 10.82.0.1/24 dev br0; ip neighbour add 10.82.0.2 lladdr 02:00:00:00:00:01 dev br0
             ip address add 10.83.0.1/24 dev overlay; ip neighbour add 10.83.0.2 lladdr 02:00:00:00:00:01 dev overlay
             ip link add last up type veth peer name last-peer
             ip address add 10.84.0.1/24 dev last; ip neighbour add 10.84.0.2 lladdr 02:00:00:00:00:01 dev last
             ip link set last-peer up");
    wait_until("the probe has seen the new interfaces", || {
        host.sh("echo on-the-last > /dev/udp/10.84.0.2/9");
        stack.has_archived(&host.name, "on-the-last")
    });
    // The ports are closed, so ICMP errors quote these datagrams.
    let datagrams = [
        ("secret-any", "10.77.0.1/1001"),
        ("secret-eth0", "10.77.0.1/1002"),
        ("secret-lo", "127.0.0.1/1002"),
        ("secret-bridge", "10.82.0.2/9"),
        ("secret-overlay", "10.83.0.2/9"),
        ("public", "10.77.0.1/1003"),
    ];
    // From a file, since arguments are archived too.
    let script = scratch("interface-rules").join("send");
    fs::write(&script, datagrams.map(|(word, to)| format!("echo {word} > /dev/udp/{to}\n")).concat()).unwrap();
    run(host.command("bash").arg(script));
    probe.stop();
    assert_eq!(find_archived_words(&host, &datagrams.map(|(word, _)| word)), ["public"]);
}

/// An IPv4 packet of UDP, or one fragment of it. `fragment_field` is the header's flags and offset.
fn build_ipv4_frame(destination: [u8; 4], id: u8, fragment_field: [u8; 2], payload: &[u8]) -> Vec<u8> {
    let start = [0x45, 0, 0, 20 + payload.len() as u8, 0, id];
    [&[2; 6][..], &peer::MAC, &[8, 0], &start, &fragment_field, &[64, 17, 0, 0, 10, 77, 9, 1], &destination, payload]
        .concat()
}

fn build_datagram(port: u16, payload: &[u8]) -> Vec<u8> {
    [&[4, 0][..], &port.to_be_bytes(), &[0, 8 + payload.len() as u8, 0, 0], payload].concat()
}

#[test]
fn early_fragments_and_outer_packets_keep_the_lesser() {
    let (stack, host) = (shared_stack(), Host::new("undecided"));
    let file = policy_file(
        "undecided",
        "rule = [{ port = 1001, keep = 'nothing' }, { network = '10.9.0.0/16', keep = 'nothing' }]",
    );
    let probe = host.probe(stack, &["--policy", file.to_str().unwrap()]);
    let (public, private) = ([10, 77, 9, 2], [10, 9, 0, 1]);
    let build_frame = |to, port, payload: &[u8]| build_ipv4_frame(to, 0, [0, 0], &build_datagram(port, payload));
    let wrap_in_vxlan = |frame: Vec<u8>| [&[8, 0, 0, 0, 0, 0, 1, 0][..], &frame].concat();
    let wrap_in_geneve = |frame: Vec<u8>| [&[1, 0, 0x65, 0x58, 0, 0, 1, 0, 0, 0, 0, 0][..], &frame].concat();
    for frame in [
        build_ipv4_frame(public, 1, [0, 2], b"secret-early"),
        build_ipv4_frame(public, 1, [0x20, 0], &build_datagram(1001, b"12345678")),
        build_ipv4_frame(public, 2, [0x20, 0], &build_datagram(1002, b"12345678")),
        build_ipv4_frame(public, 2, [0, 2], b"public-fragment"),
        build_frame(public, 8472, &wrap_in_vxlan(build_frame(public, 1001, b"secret-vxlan"))),
        build_frame(public, 6081, &wrap_in_geneve(build_frame(private, 1002, b"secret-geneve"))),
        build_frame(public, 8472, &wrap_in_vxlan(build_frame(public, 1002, b"public-vxlan"))),
    ] {
        order(Order::Frame(host.number, frame));
    }
    let gre = [&[0x20, 0, 0x65, 0x58, 0, 0, 0, 1][..], &build_frame(public, 1001, b"secret-gre")].concat();
    order(Order::Raw(host.address().parse().unwrap(), 47, gre));
    // A process that forges an inner packet hides its payload at most, and not its flow.
    let forged = scratch("undecided").join("forged");
    fs::write(&forged, wrap_in_vxlan(build_frame(private, 1002, b"secret-forged"))).unwrap();
    host.sh(&format!("cat {forged:?} > /dev/udp/10.77.0.1/4790"));
    probe.stop();

    let sent = [
        "secret-early",
        "secret-vxlan",
        "secret-geneve",
        "secret-gre",
        "secret-forged",
        "public-fragment",
        "public-vxlan",
    ];
    assert_eq!(find_archived_words(&host, &sent), ["public-fragment", "public-vxlan"]);
    assert_eq!(kept(&stack.evidence(&host.name), r#"udp.dstport == 4790 && frame.comment == "NAME=cat""#), [false]);
    assert!(stack.status(&host.name).unwrap().count("/omitted/excluded_undecided") > 0);
}

#[test]
fn a_cgroup_rule_covers_a_containers_first_packets() {
    let (stack, host) = (shared_stack(), Host::new("first-packets"));
    let echo_port = order(Order::Serve(Service::Echo));
    let file = policy_file("first-packets", "[[rule]]\ncgroup = '/private'\nkeep = 'nothing'");
    let serve = "dnsmasq --conf-file=/dev/null --no-resolv --pid-file= --log-facility=/dev/null --port";
    let start_container_service = |port: u16| {
        host.sh(&format!("echo 0 > /sys/fs/cgroup/private/cgroup.procs; nsenter --net=/run/netns/box {serve} {port}"))
    };
    // As with Docker, the host has a proxy on the published port too.
    host.sh(&format!(
        "mkdir /sys/fs/cgroup/private; echo 1 > /proc/sys/net/ipv4/ip_forward; {serve} 2000
         ip netns add box; ip link add to-box up type veth peer name eth0 netns box; ip address add 10.78.0.1/24 dev to-box
         ip -n box address add 10.78.0.2/24 dev eth0; ip -n box link set eth0 up; ip -n box route add default via 10.78.0.1
         nft 'add table ip nat; add chain ip nat pre {{ type nat hook prerouting priority -100; }}
              add rule ip nat pre iif eth0 udp dport 2000 dnat to 10.78.0.2'"
    ));
    start_container_service(2000);
    let probe = host.probe(stack, &["--policy", file.to_str().unwrap()]);
    start_container_service(2001);
    let published = format!("{}:2000", host.address()).parse().unwrap();
    order(Order::Datagrams(0, published, vec![b"secret-published".to_vec(); 3]));
    let script = scratch("first-packets").join("send");
    let commands = format!(
        "echo secret-local > /dev/udp/10.78.0.2/2001
         exec 3<>/dev/udp/10.77.0.1/{echo_port}; echo public >&3; head -c 7 <&3"
    );
    fs::write(&script, commands).unwrap();
    run(host.command("bash").arg(script));
    probe.stop();

    assert_eq!(find_archived_words(&host, &["secret-published", "secret-local", "public"]), ["public"]);
    assert_eq!(kept(&stack.evidence(&host.name), &format!("udp.port == {echo_port}")), [true; 2]);
}
