//! That packets are all there, and as they were.

use std::{
    net::UdpSocket,
    path::{Path, PathBuf},
    process::Command,
    time::{SystemTime, UNIX_EPOCH},
};

use nix::sys::signal::Signal;
use pcap_file::pcapng::{Block, PcapNgReader, blocks::interface_statistics::InterfaceStatisticsOption};
use pidcap_tests::{
    built, file_holds,
    host::{Host, Tool},
    peer::{self, Order, Service, order, packet_socket},
    run, tshark, wait_until,
};

use crate::{scratch, shared_stack, virtual_machine::VirtualMachine};

/// Leaves out what comes at times of its own, and so may fall outside one of two captures.
const TEST_TRAFFIC: &str = "not (tcp port 9092 or arp or icmp6 or igmp or ip6 multicast)";

/// Each frame as tcpdump reads it: its length on the wire, and its bytes. Sorted.
fn frames(files: &[PathBuf], filter: &str) -> Vec<String> {
    let filter = format!("{TEST_TRAFFIC} and ({filter})");
    let dump =
        |file: &PathBuf| run(Command::new("tcpdump").args(["-Z", "root", "-ntqe", "-xx", "-r"]).arg(file).arg(&filter));
    let text: String = files.iter().map(dump).collect();
    let mut frames: Vec<_> = text.replace("\n\t", " ").lines().map(str::to_owned).collect();
    frames.sort();
    frames
}

fn tagged(tags: &[[u8; 4]], text: &str) -> Vec<u8> {
    let ip = [0x45, 0, 0, 28 + text.len() as u8, 0, 0, 0, 0, 64, 17, 0, 0, 10, 77, 9, 1, 10, 77, 9, 2];
    let udp = [0, 53, 0, 53, 0, 8 + text.len() as u8, 0, 0];
    [&[2; 6][..], &peer::MAC, tags.as_flattened(), &[8, 0], &ip, &udp, text.as_bytes()].concat()
}

/// Datagrams of every short length and some long ones, TCP that the device segments, and VLAN tags in both directions.
fn varied_traffic(host: &Host) {
    let port = order(Order::Serve(Service::Echo));
    let tag_sets = [&[][..], &[[0x81, 0, 0xa0, 7]], &[[0x81, 0, 0, 0]], &[[0x88, 0xa8, 0, 5], [0x81, 0, 0, 6]]];
    for tags in tag_sets {
        order(Order::Frame(host.number, tagged(tags, "inbound")));
    }
    host.in_network(|| {
        for tags in tag_sets {
            packet_socket("eth0", 0).send(&tagged(tags, "outbound")).unwrap();
        }
        let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
        let mut payload = vec![0; 65_507];
        fastrand::Rng::with_seed(1).fill(&mut payload);
        for bytes in (0..230).chain([1472, 1473, 9000, 36_000, 65_507]) {
            socket.send_to(&payload[..bytes], ("127.0.0.1", socket.local_addr().unwrap().port())).unwrap();
            socket.recv(&mut [0]).unwrap();
            socket.send_to(&payload[..bytes], (peer::V4, port)).unwrap();
            socket.recv(&mut [0]).unwrap();
        }
    });
    host.sh(&format!(
        "exec 3<>/dev/tcp/{}/{port}; head -c 400000 /dev/urandom | dd bs=400000 iflag=fullblock >&3 & head -c 400000 <&3 >/dev/null
         exec 3>&-; until [ -z \"$(ss -Htn exclude time-wait dport {port})\" ]; do sleep 0.01; done",
        peer::V6
    ));
}

#[test]
fn frames_are_byte_for_byte_what_tcpdump_sees() {
    let (stack, host, folder) = (shared_stack(), Host::new("faithful"), scratch("faithful"));
    let references = ["eth0", "lo"].map(|interface| {
        let file = folder.join(interface);
        (host.tcpdump(&["-U", "-i", interface, "-w", file.to_str().unwrap()]), file)
    });
    let probe = host.probe(stack, &[]);
    varied_traffic(&host);
    host.sh(&format!("for to in 127.0.0.1 {}; do echo the-end > /dev/udp/$to/9; done", peer::V4));
    probe.stop();
    let references = references.map(|(tcpdump, file)| {
        wait_until("tcpdump has it all", || file_holds(&file, "the-end"));
        assert_eq!(tcpdump.stop().of("packets dropped by kernel"), 0);
        file
    });

    let files = stack.evidence(&host.name);
    let (ours, theirs) = (frames(&files, "len > 0"), frames(&references, "len > 0"));
    let differing = ours.iter().zip(&theirs).find(|(our, their)| our != their);
    assert_eq!((differing, ours.len()), (None, theirs.len()));
    assert_eq!(tshark::count(&files, "frame.len == 65549 && frame.cap_len == 65549"), 1);
    assert!(tshark::count(&files, "tcp.len > 1500") > 0);
    let tags = tshark::lines(&files, "vlan", &["frame.packet_flags_direction", "ieee8021ad.id", "vlan.id"]);
    assert_eq!(tags, ["1 7", "1 0", "1 5 6", "2 7", "2 0", "2 5 6"].map(|tags| format!("0x0000000{tags}")));
}

#[test]
fn filters_choose_what_tcpdump_would_and_the_rest_is_counted() {
    let (stack, host) = (shared_stack(), Host::new("filters"));
    let expressions = [
        "udp port 53",
        "vlan 7 or (vlan and udp)",
        "ip6 and tcp and greater 1000",
        "ip[6:2] & 0x1fff != 0 or ip6[40 + 13] & tcp-fin != 0",
        "((udp[4:2] * 3 / 2) % 5) < 3 and not dst net 127.0.0.0/8",
        "ip6 protochain 6 and less 100",
        "udp[9000] >> 4 != udp[9001] << 1",
    ];
    let name = |index: usize| format!("filter-{index}");
    let everything = host.probe(stack, &[]);
    let start = |(index, expression): (usize, &&str)| {
        host.probe_as(&name(index), stack, &expression.split(' ').collect::<Vec<_>>())
    };
    let probes: Vec<Tool> = expressions.iter().enumerate().map(start).collect();
    varied_traffic(&host);
    let counts: Vec<_> = probes.into_iter().map(Tool::stop).collect();
    everything.stop();

    let all = stack.evidence(&host.name);
    for (index, expression) in expressions.iter().enumerate() {
        let (kept, expected) = (frames(&stack.files(&name(index), "pcapng"), "len > 0"), frames(&all, expression));
        assert!(!kept.is_empty() && kept == expected, "{expression}: {} kept, {} expected", kept.len(), expected.len());
        assert!(counts[index].of("packets filtered out") >= frames(&all, "len > 0").len() - kept.len());
    }
}

#[test]
fn a_short_snaplen_on_one_interface_costs_no_names() {
    let (stack, host) = (shared_stack(), Host::new("short"));
    let port = order(Order::Serve(Service::Echo));
    let probe = host.probe(stack, &["-s", "58", "-i", "eth0"]);
    host.sh(&format!(
        "echo local > /dev/udp/127.0.0.1/9; exec 3<>/dev/tcp/{}/{port}; printf '%0999d\\n' 1 >&3; read -r _ <&3",
        peer::V6
    ));
    probe.stop();

    let files = stack.evidence(&host.name);
    assert_eq!(tshark::count(&files, r#"frame.cap_len > 58 || frame.interface_name != "eth0""#), 0);
    assert_eq!(tshark::count(&files, r#"frame.len > 1000 && frame.cap_len == 58 && frame.comment == "NAME=bash""#), 2);
}

/// In the network namespace of the calling thread.
pub fn create_tun(name: &str) -> std::fs::File {
    let tun = std::fs::File::options().read(true).write(true).open("/dev/net/tun").unwrap();
    let mut request = [0u8; size_of::<libc::ifreq>()];
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&((libc::IFF_TUN | libc::IFF_NO_PI) as u16).to_ne_bytes());
    // SAFETY: the request has the size of an ifreq, with its name and flags in place.
    assert_eq!(unsafe { libc::ioctl(std::os::fd::AsRawFd::as_raw_fd(&tun), libc::TUNSETIFF, request.as_mut_ptr()) }, 0);
    tun
}

fn add_tun(host: &Host, name: &str, network: u8) -> std::fs::File {
    let tun = host.in_network(|| create_tun(name));
    host.sh(&format!("ip address add 10.80.{network}.1/24 dev {name}; ip link set {name} up"));
    tun
}

#[test]
fn tun_and_ethernet_share_a_file_that_every_reader_opens() {
    let (stack, host) = (shared_stack(), Host::new("tunnel"));
    let mut tun = add_tun(&host, "tun0", 0);
    let probe = host.probe(stack, &[]);
    host.sh(&format!("echo out > /dev/udp/10.80.0.2/9; echo plain > /dev/udp/{}/9", peer::V4));
    std::io::Write::write_all(&mut tun, &tagged(&[], "in")[14..]).unwrap();
    probe.stop();

    let files = stack.evidence(&host.name);
    let seen = tshark::lines(&files, "udp && !icmp", &["frame.interface_name", "eth.dst", "ip.dst"]);
    assert_eq!(
        seen,
        ["tun0 00:00:00:00:00:00 10.80.0.2", "eth0 02:77:00:00:00:01 10.77.0.1", "tun0 00:00:00:00:00:00 10.77.9.2"]
    );
    assert_eq!(
        tshark::count(&files, r#"frame.interface_description contains "not Ethernet" && frame.comment == "NAME=bash""#),
        1
    );
    assert_eq!(frames(&files, "udp").len(), 3);
    run(Command::new("capinfos").args(&files));
}

#[test]
fn interfaces_come_go_and_are_renamed() {
    let (stack, host) = (shared_stack(), Host::new("plugging"));
    let probe = host.probe(stack, &[]);
    let send_until_archived = |network: u8, text: &str| {
        wait_until(text, || {
            host.sh(&format!("echo {text} > /dev/udp/10.80.{network}.2/9"));
            stack.has_archived(&host.name, text)
        });
    };
    let tun = add_tun(&host, "first", 1);
    send_until_archived(1, "on-the-first");
    host.sh(r"ip link set first down; ip link set first name $'re\xffnamed' up");
    send_until_archived(1, "after-renaming");
    drop(tun);
    // Long-lived container hosts get to large indexes.
    host.sh("ip link add second index 70000 up type veth peer name far index 70001; ip link set far up
             ip address add 10.80.2.1/24 dev second; ip neighbour add 10.80.2.2 lladdr 02:00:00:00:00:01 dev second");
    send_until_archived(2, "on-the-second");
    probe.stop();

    let files = stack.evidence(&host.name);
    let last_on = |text: &str| {
        tshark::lines(
            &files,
            &format!("frame contains {text:?} && frame.packet_flags_direction == 2"),
            &["frame.interface_name"],
        )
        .pop()
        .unwrap()
    };
    assert_eq!(["on-the-first", "after-renaming", "on-the-second"].map(last_on), ["first", r"re\xffnamed", "second"]);
}

/// What a file's statistics say was lost.
pub fn lost_by_statistics(file: &PathBuf) -> usize {
    let mut reader = PcapNgReader::new(std::fs::File::open(file).unwrap()).unwrap();
    let mut lost = 0;
    while let Some(block) = reader.next_block() {
        if let Block::InterfaceStatistics(statistics) = block.unwrap().0 {
            let [.., InterfaceStatisticsOption::IsbOsDrop(count)] = statistics.options[..] else {
                panic!("{statistics:?}")
            };
            lost += count as usize;
        }
    }
    lost
}

#[test]
fn every_packet_is_archived_or_counted_as_lost() {
    const SENT: usize = 5000;
    let (stack, host) = (shared_stack(), Host::new("lossy"));
    let discard = format!("{}:{}", peer::V4, order(Order::Serve(Service::Discard)));
    let probe = host.probe(stack, &["-B", "64", "ip", "and", "udp"]);
    probe.pause();
    run(host.command(built("flood")).args([&discard, "64", "100000", &SENT.to_string()]));
    host.sh("ip link add late type veth peer name later; ip link set late up; ip link set later up");
    host.in_network(|| (0..7).for_each(|_| assert!(packet_socket("late", 0).send(&tagged(&[], "unwatched")).is_ok())));
    probe.signal(Signal::SIGCONT);
    wait_until("the ring has been drained", || stack.has_archived(&host.name, "NAME=flood"));
    let counts = probe.stop();

    let files = stack.evidence(&host.name);
    let (ring_full, unwatched) = (counts.of("lost: buffer full"), counts.of("lost: interface not yet watched"));
    assert!(ring_full > 0 && unwatched >= 2 * 7, "{counts:?}");
    assert_eq!(tshark::count(&files, "udp") + ring_full, SENT);
    assert_eq!(files.iter().map(lost_by_statistics).sum::<usize>(), ring_full + unwatched);
}

#[test]
fn a_ring_of_several_chunks_keeps_every_byte_across_their_ends() {
    const SENT: usize = 5000;
    let (stack, host) = (shared_stack(), Host::new("chunked"));
    let probe = host.probe(stack, &["-B", "131072", "udp"]);
    let payload = |number: usize| vec![number as u8; 30_000 + number];
    host.in_network(|| {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        for number in 0..SENT {
            socket.send_to(&payload(number), socket.local_addr().unwrap()).unwrap();
            std::thread::sleep(std::time::Duration::from_micros(200));
        }
    });
    probe.stop();
    let mut number = 0;
    for file in stack.evidence(&host.name) {
        let mut reader = PcapNgReader::new(std::fs::File::open(file).unwrap()).unwrap();
        while let Some(block) = reader.next_block() {
            if let Block::EnhancedPacket(packet) = block.unwrap().0 {
                assert!(packet.data[42..] == payload(number), "packet {number}");
                number += 1;
            }
        }
    }
    assert_eq!(number, SENT);
}

#[test]
fn a_flood_of_small_packets_arrives_whole_and_named() {
    const SENT: usize = 1_500_000;
    let (stack, host) = (shared_stack(), Host::new("flood"));
    let sink = host.add_sink();
    let probe = host.probe(stack, &[]);
    run(host.command(built("flood")).args([&sink, "64", "300000", &SENT.to_string()]));
    assert_eq!(probe.stop().of("lost: buffer full"), 0);

    let files = stack.evidence(&host.name);
    let numbers = |file: &PathBuf| {
        // Dissecting any further would take minutes.
        let mut tshark = Command::new("tshark");
        tshark.args([
            "--disable-protocol",
            "ip",
            "-Y",
            r#"frame.comment == "NAME=flood""#,
            "-T",
            "fields",
            "-e",
            "data.data",
            "-r",
        ]);
        run(tshark.arg(file))
            .lines()
            .map(|packet| usize::from_str_radix(&packet[56..64], 16).unwrap())
            .collect::<Vec<_>>()
    };
    assert!(files.iter().flat_map(numbers).eq(0..SENT));
}

/// Each datagram holds the time at which it was sent.
fn assert_times_match_payloads(files: &[PathBuf], count: usize) {
    let rows =
        tshark::fields(files, "udp.dstport == 9 && !icmp", &["frame.time_epoch", "udp.payload", "frame.comment"]);
    assert_eq!(rows.len(), count);
    for row in rows {
        let payload = String::from_utf8(pidcap_tests::unhex(&row[1][0])).unwrap();
        let delay = row[0][0].parse::<f64>().unwrap() - payload.trim().parse::<f64>().unwrap();
        assert!((0.0..60.0).contains(&delay) && row[2][1] == "NAME=date", "{delay} {row:?}");
    }
}

#[test]
fn times_stay_right_when_the_clock_is_stepped() {
    let (stack, machine) = (shared_stack(), VirtualMachine::new("6.12", "clock"));
    machine.sh(&format!(
        "{0:?} --check --host clock
         {0:?} {1} --host clock 2>/run/log & until grep -qs capturing /run/log; do kill -0 $!; sleep 0.1; done
         for step in now '+3 days' '-1 year' '+1 hour'; do date -s \"$step\"; date +%s.%N > /dev/udp/{2}/9; done
         kill $!; wait $!",
        built("pidcap-probe"),
        stack.format_client_arguments("probe"),
        peer::V4
    ));
    assert_times_match_payloads(&stack.evidence("clock"), 4);
}

#[test]
fn files_are_named_and_protected_as_promised_even_in_a_time_namespace() {
    let (stack, host) = (shared_stack(), Host::new("shifted"));
    let mut command = host.command("unshare");
    command.args(["--time", "--boottime", "1000000"]).arg(built("pidcap-probe"));
    let probe =
        Tool::start(command.args(stack.get_client_arguments("probe")).args(["--host", "shifted", "udp port 9"]));
    let seconds = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    host.sh(&format!("date +%s.%N > /dev/udp/{}/9", peer::V4));
    probe.stop();

    let files = stack.evidence(&host.name);
    assert_times_match_payloads(&files, 1);
    let name = |seconds: u64| pidcap_tests::sh(&format!("date -ud @{seconds} +shifted/%F/shifted_%Y%m%dT%H%M00Z_"));
    let found = files[0].strip_prefix(stack.archive()).unwrap().to_str().unwrap();
    assert!([seconds, seconds + 60].iter().any(|&minute| found.starts_with(name(minute).trim())), "{found}");
    let mode = |path: &Path| std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap());
    assert!(files[0].ancestors().take(4).all(|path| mode(path) & 0o007 == 0));
}
