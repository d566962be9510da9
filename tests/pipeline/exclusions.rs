//! That the probe excludes or cuts the back end's traffic and nothing else, and says so.

use std::fs;

use pidcap_tests::{
    built, file_holds,
    host::Host,
    peer::{Order, order},
    run, sh,
    stack::Stack,
    tshark, wait_until,
};

use crate::{scratch, shared_stack};

#[test]
fn only_a_listener_that_holds_the_marker_is_excluded() {
    let (stack, host, directory) = (shared_stack(), Host::new("marker"), scratch("marker"));
    sh(&format!(
        "cd {directory:?}; umask 077; touch marker other
         printf '0.0.0.0:%s\\n' 8001 8002 8006 > marker.listeners; echo 'published 127.0.0.1:8007' >> marker.listeners"
    ));
    host.sh("ip netns add box; ip link add to-box up type veth peer name eth0 netns box; ip address add 10.78.0.1/24 dev to-box
             ip -n box address add 10.78.0.2/24 dev eth0; ip -n box link set eth0 up");
    let start_console = |port: u16, prefix: &str| {
        host.sh(&format!(
            "cd {directory:?}; rm -f {port}.log
             {prefix} {:?} serve --archive {:?} --state state-{port} --listen 0.0.0.0:{port} >{port}.log 2>&1 &
             until grep -qs serving {port}.log; do kill -0 $!; sleep 0.01; done; echo $! >{port}.pid",
            built("pidcap"),
            stack.archive()
        ))
    };
    let request = |address: &str, port: u16| host.sh(&format!("curl -sk https://{address}:{port}/"));
    start_console(8001, "7>>marker");
    start_console(8007, "");
    let probe = host.probe(stack, &[&format!("-Xpidcap.stack.marker={}", directory.join("marker").display())]);
    start_console(8002, "7>>marker");
    start_console(8003, "7>>marker");
    start_console(8004, "7>>other");
    start_console(8005, "7<marker");
    start_console(8006, "7>>marker nsenter --net=/run/netns/box");
    for port in [8001, 8002, 8003, 8004, 8005, 8007] {
        request("127.0.0.1", port);
    }
    request("10.78.0.2", 8006);
    for port in [8001, 8003, 8007] {
        order(Order::Connect(format!("{}:{port}", host.address()).parse().unwrap(), vec![b"from-outside".to_vec()]));
    }
    // Another process takes the port of a part that has ended.
    host.sh(&format!("cd {directory:?}; kill -9 $(cat 8002.pid); while ss -Hltn | grep -q :8002; do sleep 0.01; done"));
    start_console(8002, "");
    request("127.0.0.2", 8002);
    probe.stop();

    let files = stack.evidence(&host.name);
    let find_archived_ports = |filter: &str| -> Vec<u16> {
        let mut ports = tshark::lines(&files, &format!("tcp.dstport in {{8001..8007}} && {filter}"), &["tcp.dstport"]);
        ports.sort();
        ports.dedup();
        ports.iter().map(|port| port.parse().unwrap()).collect()
    };
    assert_eq!(find_archived_ports("ip.dst == 127.0.0.1"), [8004, 8005]);
    assert_eq!(find_archived_ports("ip.dst == 127.0.0.2 && tcp.len > 0"), [8002]);
    assert_eq!(find_archived_ports("ip.dst != 127.0.0.0/8 && tcp.len > 0"), [8003, 8007]);
    assert_eq!(find_archived_ports("ip.dst != 127.0.0.0/8 && tcp.flags.syn == 1"), [8001, 8003, 8006, 8007]);
}

#[test]
fn only_kafka_peers_are_brokers_and_every_cut_is_stated() {
    let (stack, host, directory) = (shared_stack(), Host::new("resolver"), scratch("resolver"));
    host.sh(&format!(
        "cd {directory:?}; printf 'nameserver 127.0.0.1\\noptions use-vc\\n' > resolv.conf; mount --bind resolv.conf /etc/resolv.conf
         dnsmasq --conf-file=/dev/null --no-resolv --pid-file= --user=root --log-queries --log-facility=\"$PWD/queries\" --local=/test/"
    ));
    let with_name =
        Stack { brokers: format!("{},absent.test:9", stack.brokers), folder: stack.folder.clone(), client: Vec::new() };
    let probe = host.probe(&with_name, &[]);
    wait_until("the probe has made a lookup over TCP", || file_holds(&directory.join("queries"), "absent.test"));
    host.sh(&format!(
        "getent hosts other.test || true; printf 'not Kafka' > /dev/tcp/{}",
        stack.brokers.replace(':', "/")
    ));
    probe.stop();

    let files = stack.evidence(&host.name);
    assert!(tshark::count(&files, r#"tcp && dns.qry.name == "other.test" && frame.comment == "NAME=getent""#) > 0);
    let cut_count = tshark::count(&files, "frame.cap_len < frame.len");
    assert_eq!(stack.status(&host.name).unwrap().count("/omitted/cut_broker"), cut_count);
    let statement = format!("{cut_count} packets cut to their headers: other traffic with the brokers");
    assert!(run(stack.pidcap("status").args(["--host", &host.name])).contains(&statement));
    let export = directory.join("export.pcapng");
    let mut command = stack.pidcap("export");
    command.env("XDG_STATE_HOME", &directory).arg("-w").arg(&export).arg("machine resolver");
    let notes = String::from_utf8(command.output().unwrap().stderr).unwrap();
    assert!(notes.contains(&statement), "{notes}");
    assert!(notes.contains("own Kafka traffic is excluded"), "{notes}");
    let receipt = fs::read_to_string(directory.join("export.pcapng.receipt")).unwrap();
    assert!(receipt.contains(&format!("\"cut_broker\": {cut_count}")), "{receipt}");
}
