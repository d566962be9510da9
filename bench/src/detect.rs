//! How soon the detector finds each channel, and what it says of ordinary traffic.

use pidcap_tests::{built, channels, peer, run, sh};

use crate::{Rig, work};

/// Real programs on the real stack, under loss, ECN and rerouting, beside the benchmark's own workloads.
const TROUBLE: &str = "sysctl -qw net.ipv4.tcp_ecn=1
    nft 'add table inet lossy; add chain inet lossy c { type filter hook prerouting priority 0; }'
    nft add rule inet lossy c tcp sport 7001 numgen random mod 50 == 0 drop";
const ROUNDS: usize = 3;

pub fn report() {
    let Rig { stack, host, folder } = &Rig::with_options(&["--detect"]);
    peer::start();
    let probe = host.probe(stack, &["-s", "128"]);
    let sent = channels::send_all(host);
    let alerts = channels::alerts_so_far(stack, host);
    println!("\nCovert channels of 200 packets: the packet at which each is found");
    for channel in sent {
        let alert =
            alerts.iter().find(|it| it["process"]["pid"] == channel.pid && it["pidcap"]["field"] == channel.field);
        println!(
            "  {:19} {:18} {}",
            channel.field,
            channel.how,
            alert.map_or("never".to_owned(), |it| it["pidcap"]["packets"].to_string())
        );
    }
    probe.stop();
    stack.drain();
    let (before, alarms_before) = (stack.status(&host.name).unwrap().count("/archived"), alerts.len() + 1);

    let port = peer::order(peer::Order::Serve(peer::Service::Discard));
    sh(&format!(
        "nft 'add table inet lossy; add chain inet lossy c {{ type filter hook input priority 0; }}; add rule inet lossy c tcp dport {port} numgen random mod 30 == 0 drop'"
    ));
    host.sh(&format!("{TROUBLE}; ip link set eth0 gso_max_segs 4"));
    let probe = host.probe(stack, &["-s", "128"]);
    for _ in 0..ROUNDS {
        work::WORKS.iter().for_each(|work| _ = work.run(host));
        host.sh(&format!(
            "for to in {} {}; do
                 head -c 100M /dev/zero >/dev/tcp/$to/{port} & ping -qf -c 50000 $to & ping -qf -c 5000 -s 4000 $to &
                 dd if=/dev/zero bs=100 count=100k status=none >/dev/udp/$to/{port} &
                 busybox traceroute -n -I -q 10 $to || true
             done >/dev/null 2>&1; wait",
            peer::V4,
            peer::V6
        ));
    }
    probe.stop();
    // The attribution tests' cases: containers, NAT, raw sockets, shared sockets and a random workload.
    for plan in ["cases", "random:11:100000"] {
        let mut scenario = host.command(built("scenario"));
        scenario.arg(folder.path().join("truth")).args([&host.number.to_string(), plan]).arg(built("pidcap-probe"));
        run(scenario.args(stack.get_client_arguments("probe")).args(["--host", &host.name]));
    }
    stack.drain();
    let (packets, _probe) = (stack.status(&host.name).unwrap().count("/archived") - before, host.probe(stack, &[]));
    let alarms = channels::alerts_so_far(stack, host).split_off(alarms_before);
    println!("Alarms in {packets} ordinary packets: {}", alarms.len());
    alarms
        .iter()
        .take(10)
        .for_each(|alarm| println!("  {} {} {}", alarm["process"]["name"], alarm["network"], alarm["pidcap"]));
}
