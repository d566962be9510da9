//! `pidcap-probe -r`, as a user without privileges.

use std::{
    fs,
    io::Write,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use etherparse::PacketBuilder;
use pidcap_tests::{built, host::Host, peer, sh, tshark, wait_until};

use super::{log::TOPIC, scene};
use crate::scratch;

const NOBODY: u32 = 65_534;
const FIELDS: [&str; 6] = ["frame.time_epoch", "ip.src", "ip.len", "ipv6.plen", "udp.payload", "tcp.seq_raw"];

/// Returns whether it succeeded, and what it said. It may not enter our folders, so both files are open already.
pub fn import(host: &str, file: &Path, options: &[&str]) -> (bool, String) {
    let mut probe = Command::new("/proc/self/fd/1");
    let login = tempfile::NamedTempFile::new().unwrap();
    fs::copy(scene().stack.get_login_file("probe"), &login).unwrap();
    std::os::unix::fs::chown(&login, Some(NOBODY), None).unwrap();
    probe.args(["--brokers", &scene().stack.brokers, "-F"]).arg(login.path());
    probe.args(["--host", host, "-r", "-"]).args(options).uid(NOBODY).gid(NOBODY);
    sh(&format!("chmod a+r {file:?}"));
    let output = probe
        .stdin(fs::File::open(file).unwrap())
        .stdout(fs::File::open(built("pidcap-probe")).unwrap())
        .output()
        .unwrap();
    (output.status.success(), String::from_utf8(output.stderr).unwrap())
}

/// Big-endian, with nanoseconds.
pub fn write_pcap(path: &Path, packets: impl IntoIterator<Item = (u64, Vec<u8>)>) {
    let mut file = std::io::BufWriter::new(fs::File::create(path).unwrap());
    file.write_all(&[0xa1b2_3c4d_u32, 0x0002_0004, 0, 0, 65_535, 1].map(u32::to_be_bytes).concat()).unwrap();
    for (time_ns, frame) in packets {
        let head =
            [1_600_000_000 + time_ns / 1_000_000_000, time_ns % 1_000_000_000, frame.len() as u64, frame.len() as u64];
        file.write_all(&[head.map(|word| (word as u32).to_be_bytes()).concat(), frame].concat()).unwrap();
    }
}

fn sorted(files: &[PathBuf]) -> Vec<String> {
    let mut lines = tshark::lines(files, "", &FIELDS);
    lines.sort();
    lines
}

#[test]
fn each_kind_of_file_is_archived_whole_and_in_order() {
    let (stack, host, folder) = (&scene().stack, Host::new("recorded"), scratch("import"));
    for link in ["LINUX_SLL", "LINUX_SLL2", "EN10MB"] {
        let (interface, file) = (if link == "EN10MB" { "eth0" } else { "any" }, folder.join(link));
        let mut tcpdump =
            host.tcpdump(&["-i", interface, "-y", link, "-U", "--immediate-mode", "-w", file.to_str().unwrap()]);
        host.sh(&format!(
            "ping -c 1 {}; for word in first second last; do echo $word >/dev/udp/{}/9; done",
            peer::V6,
            peer::V4
        ));
        wait_until("it has them", || pidcap_tests::file_holds(&file, "last"));
        tcpdump.end(nix::sys::signal::Signal::SIGINT);
    }
    let (mut rng, datagram) = (fastrand::Rng::with_seed(1), |number: u64| {
        let mut frame = Vec::new();
        PacketBuilder::ethernet2([2; 6], [4; 6])
            .ipv4([10, 0, 0, 1], [10, 0, 0, 2], 9)
            .udp(9, 9)
            .write(&mut frame, &number.to_be_bytes())
            .unwrap();
        frame
    });
    write_pcap(&folder.join("shuffled"), (0..10_000).map(|number| (rng.u64(..150_000_000_000), datagram(number))));
    sh(&format!(
        "cd {folder:?}; editcap -F pcapng -C 14 -L -T rawip EN10MB raw
         mergecap -F pcapng -w mixed LINUX_SLL2 EN10MB raw; cat mixed mixed | gzip >mixed.gz
         head -c 300010 shuffled >cut; gzip <shuffled | head -c 50000 >cut.gz; head -c -9 mixed >cut.pcapng"
    ));
    let names = ["LINUX_SLL", "LINUX_SLL2", "raw", "mixed.gz", "shuffled", "cut", "cut.gz", "cut.pcapng"];
    for name in names {
        let (succeeded, said) = import(name, &folder.join(name), &[]);
        assert!(succeeded && said.contains("is cut short after packet") == name.starts_with("cut"), "{name}: {said}");
    }
    assert!(
        import("filtered", &folder.join("EN10MB"), &["-s", "50", "udp and greater 48"])
            .1
            .contains("2 packets imported")
    );
    stack.drain();
    for name in names {
        let (files, readable) = (stack.files(name, "pcapng"), folder.join(format!("{name}.readable")));
        // tshark fails at a cut, and editcap keeps what came before.
        sh(&format!("editcap {:?} {readable:?} || true", folder.join(name)));
        let (found, expected) =
            (tshark::lines(&files, r#"frame.comment == "NONE=imported""#, &FIELDS), sorted(&[readable]));
        assert!(found.is_sorted_by_key(|line| line.split(' ').next()) && !found.is_empty(), "{name}");
        assert!(
            sorted(&files) == expected && found.len() == expected.len(),
            "{name}: {} of {}",
            found.len(),
            expected.len()
        );
    }
    assert_eq!(stack.files("shuffled", "pcapng").len(), 4);
    assert_eq!(
        tshark::count(&stack.files("LINUX_SLL", "pcapng"), "udp && !icmp && frame.packet_flags_direction == 2"),
        3
    );
    assert_eq!(tshark::count(&stack.files("shuffled", "pcapng"), "frame.packet_flags_direction"), 0);

    sh(&format!("cd {folder:?}; editcap -T ieee-802-11 EN10MB wireless; echo words and more words >text; touch empty"));
    for (name, words) in
        [("wireless", "its link type is 105"), ("text", "no pcap or pcapng"), ("empty", "no pcap or pcapng")]
    {
        let (succeeded, said) = import(name, &folder.join(name), &[]);
        assert!(!succeeded && said.contains(words), "{said}");
    }
}

#[test]
fn a_count_imports_the_packets_that_tcpdump_would_read() {
    let directory = scratch("import-count");
    let build_datagram = |number: u16| {
        let builder = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([10, 0, 0, 1], [10, 0, 0, 2], 9);
        let mut frame = Vec::new();
        builder.udp(9, 9 + number % 2).write(&mut frame, &number.to_be_bytes()).unwrap();
        (u64::from(number) * 1_000_000_000, frame)
    };
    write_pcap(&directory.join("all"), (0..200).map(build_datagram));
    sh(&format!("cd {directory:?}; tcpdump -Z root -r all -w expected -c 3 dst port 10"));
    let (succeeded, message) = import("first-three", &directory.join("all"), &["-c", "3", "dst port 10"]);
    assert!(succeeded, "{message}");

    let stack = &scene().stack;
    assert_eq!(sorted(&stack.evidence("first-three")), sorted(&[directory.join("expected")]));
    assert_eq!(stack.status("first-three").unwrap().extent()[1].round(), 1_600_000_005.0);
}

#[test]
fn reordering_is_told_from_retransmission_as_tshark_tells_it() {
    let (stack, file) = (&scene().stack, scratch("import").join("disorder"));
    let segment = |(ms, is_clients, sequence, flags, bytes): (u64, bool, u32, u8, usize)| {
        let (mut ends, mut frame) = ([([10, 0, 0, 1], 40_000), ([10, 0, 0, 2], 9)], Vec::new());
        ends.rotate_left(usize::from(!is_clients));
        let ip = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4(ends[0].0, ends[1].0, 9);
        ip.tcp(ends[0].1, ends[1].1, sequence, 9999)
            .ack(u32::from(flags != 2))
            .write(&mut frame, &vec![0; bytes])
            .unwrap();
        frame[47] = flags;
        (ms * 1_000_000, frame)
    };
    // The round trip takes 50 ms. Two segments are 1 ms late, one 300 ms, and one comes twice.
    let data = [(100, 1), (101, 201), (102, 101), (103, 401), (104, 301), (105, 601), (405, 501), (700, 601)];
    let opening = [(0, true, 0, 0x02, 0), (50, false, 0, 0x12, 0), (51, true, 1, 0x10, 0)];
    write_pcap(
        &file,
        opening.into_iter().chain(data.map(|(ms, sequence)| (ms, false, sequence, 0x10, 100))).map(segment),
    );
    assert!(import("disorder", &file, &[]).0);
    wait_until("it is logged", || !stack.json_records(TOPIC, "disorder").is_empty());
    let record = stack.json_records(TOPIC, "disorder").remove(0);
    let count = |kind: &str| sh(&format!("tshark -r {file:?} -Y tcp.analysis.{kind}")).lines().count();
    assert_eq!([count("out_of_order"), count("retransmission")], [2, 2]);
    assert!(record["pidcap"]["reordered"] == 2 && record["pidcap"]["retransmissions"] == 2, "{record}");
    assert!(record["pidcap"]["rtt"]["min"] == 50_000_000 && record["pidcap"]["none"] == "imported", "{record}");
}
