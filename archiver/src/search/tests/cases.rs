//! What a random fleet does not bring about.

use std::fs;

use etherparse::PacketBuilder;
use pidcap_schemas::{Fact, Process, ProcessHistory, fact::Kind};

use super::*;
use crate::{
    archive::testing::{Recorder, Sent},
    seal::manifest::Then,
};

pub fn process(pid: u32, name: &'static str) -> Process {
    Process { id: 100 + u64::from(pid), pid, name: name.into(), executable: name.into(), ..Process::default() }
}

pub fn sent(millisecond: u64, frame: Vec<u8>, by: &Process) -> Sent {
    Sent { boot_ns: millisecond * 1_000_000, frame, process: Some(by.clone()), ..Sent::default() }
}

fn tcp(from_client: bool, sequence: u32, flags: u8) -> Vec<u8> {
    let (mut ends, mut frame) = ([([10, 0, 0, 9], 50_000), ([10, 0, 0, 1], 80)], Vec::new());
    ends.rotate_left(usize::from(!from_client));
    let ip = PacketBuilder::ethernet2([0; 6], [0; 6]).ipv4(ends[0].0, ends[1].0, 9);
    ip.tcp(ends[0].1, ends[1].1, sequence, 9).write(&mut frame, &[]).unwrap();
    frame[47] = flags;
    frame
}

pub fn udp(to: u32, port: u16) -> Vec<u8> {
    let mut frame = Vec::new();
    PacketBuilder::ethernet2([0; 6], [0; 6])
        .ipv4([10, 0, 0, 1], to.to_be_bytes(), 9)
        .udp(9, port)
        .write(&mut frame, &[0; 8])
        .unwrap();
    frame
}

pub fn recorder(archive: &Archive, run: u64) -> Recorder<'_> {
    Recorder::new(&archive.chains, "web", run, START_NS as i64)
}

fn indexed(packets: &[Sent]) -> Archive {
    let archive = Archive::new();
    let mut recorder = recorder(&archive, 1);
    for batch in packets.chunks(4000) {
        let processes = batch.iter().flat_map(|sent| [&sent.process, &sent.peer]).flatten().take(9).cloned();
        let news = processes.map(|process| Fact { time_ns: 1, kind: Some(Kind::Process(process)) }).collect();
        recorder.add(batch.last().unwrap().boot_ns + 1, batch, ProcessHistory { news, ..Default::default() }, 0);
    }
    recorder.close(Then::Stopped);
    index::update(archive.root(), &AtomicBool::new(false)).unwrap();
    archive
}

fn shown(archive: &Archive, text: &str, keys: &[&str]) -> Vec<String> {
    let lines = lines(&open(archive.root(), text, true).unwrap());
    lines
        .iter()
        .map(|line| keys.iter().map(|key| line[key].to_string().replace('"', "")).collect::<Vec<_>>().join(" "))
        .collect()
}

#[test]
fn a_connection_is_one_line_across_files_until_a_new_syn_takes_its_tuple() {
    let (listener, worker) = (process(1, "listener"), process(2, "worker"));
    let archive = indexed(&[
        sent(1, tcp(true, 7, 0x02), &listener),
        sent(2, tcp(true, 7, 0x02), &listener),
        sent(3, tcp(false, 1, 0x18), &worker),
        sent(200_000, tcp(false, 1, 0x11), &worker),
        sent(200_001, tcp(true, 99, 0x02), &listener),
        sent(200_002, tcp(false, 1, 0x18), &worker),
    ]);
    let found = shown(&archive, "", &["name", "packets", "source", "destination_port"]);
    assert_eq!(
        found,
        ["listener 2 10.0.0.9 80", "worker 2 10.0.0.9 80", "listener 1 10.0.0.9 80", "worker 1 10.0.0.9 80"]
    );
}

#[test]
fn later_fragments_have_the_ports_of_their_first() {
    let (by, mut fragments) = (process(1, "dig"), [udp(1, 53), udp(1, 80)]);
    (fragments[0][20], fragments[1][20], fragments[1][21]) = (0x20, 0, 2);
    let [first, later] = fragments;
    let archive = indexed(&[sent(1, first, &by), sent(2, later, &by)]);
    assert_eq!(
        (shown(&archive, "port 53", &["packets"]), shown(&archive, "port 80", &[])),
        (vec!["2".to_owned()], vec![])
    );
}

#[test]
fn a_process_has_the_packets_that_a_local_one_sent_it() {
    let (client, server) = (process(1, "dig"), process(2, "dnsmasq"));
    let archive = indexed(&[Sent { peer: Some(client), ..sent(1, udp(1, 53), &server) }]);
    for text in ["pid 1", "name dig", "tree 1", "pid 1@now", "tree 1@now"] {
        assert_eq!(shown(&archive, text, &["name", "peer_name"]), ["dnsmasq dig"], "{text}");
    }
}

#[test]
fn a_flood_of_flows_is_all_there() {
    let by = process(1, "scan");
    let packets: Vec<_> =
        (0..140_000).map(|n| Sent { boot_ns: n + 1, ..sent(0, udp(n as u32 % 70_000, 53), &by) }).collect();
    let archive = indexed(&packets);
    assert_eq!(shown(&archive, "host 0.1.17.111", &["packets", "exe"]), ["2 scan"]);
    assert_eq!(listed(&open(archive.root(), "name scan", true).unwrap(), listing::Format::Csv).lines().count(), 70_001);
}

#[test]
fn a_name_is_no_formula_in_a_spreadsheet_and_no_column_in_a_table() {
    let archive = indexed(&[sent(1, udp(1, 53), &process(1, "=2+3;@x,\"\n\x1b"))]);
    let search = open(archive.root(), "", true).unwrap();
    assert!(listed(&search, listing::Format::Csv).contains(r#","'=2+3;'@x,""\x0a\x1b","#));
    assert!(listed(&search, listing::Format::Table).ends_with("  1    =2+3;@x,\"\\x0a\\x1b\n"));
}

#[test]
fn an_answer_states_the_gaps_loss_policy_and_lag_of_its_period() {
    let (archive, by) = (followed(), process(1, "dig"));
    let (mut first, mut second) = (recorder(&archive, 1), recorder(&archive, 2));
    first.add(10 * SECOND_NS, &[sent(1, udp(1, 53), &by)], ProcessHistory::default(), 7);
    first.close(Then::Died);
    (second.settings.filter, second.settings.snaplen) = ("tcp".into(), 96);
    [130, 200, 249, 250].into_iter().for_each(|mark| second.add(mark * SECOND_NS, &[], ProcessHistory::default(), 0));
    Follower::new(archive.root()).unwrap().round(archive.chains.news.as_ref().unwrap()).unwrap();
    let notes = |text: &str| open(archive.root(), text, true).unwrap().caveats().lines();
    let all = notes("host 192.0.2.1");
    assert_eq!(
        all[1..5],
        [
            "web: gap 2023-11-14T22:14:10.000Z to 2023-11-14T22:16:10.000Z: the probe died",
            "web: 7 packets lost: ring-full",
            "web: captured under FILTER=tcp",
            "web: captured under SNAPLEN=96",
        ]
    );
    assert!(all[5].starts_with("lag: packets after 2023-11-14T22:18:10.000Z"), "{all:?}");
    assert_eq!(
        notes("after 2023-11-14 22:17 and before 2023-11-14 22:18")[..2],
        [
            "searched 1 host from 2023-11-14T22:17:00.000Z to 2023-11-14T22:18:00.000Z; no gaps; no loss; no lag",
            "web: captured under FILTER=tcp",
        ]
    );
    assert!(open(archive.root(), "machine Web", true).err().unwrap().to_string().contains("did you mean web?"));
}

#[test]
fn a_search_for_a_domain_says_so_if_the_log_was_off_for_a_part_of_a_minute() {
    for logs in [[true, true], [true, false], [false, true]] {
        let (archive, by) = (Archive::new(), process(1, "dig"));
        let mut recorder = recorder(&archive, 1);
        for (logs, second) in logs.into_iter().zip(1..) {
            recorder.logs_connections = logs;
            recorder.add(second * SECOND_NS, &[sent(second * 1000 - 1, udp(1, 53), &by)], ProcessHistory::default(), 0);
        }
        recorder.close(Then::Stopped);
        let notes = open(archive.root(), "domain example.com", true).unwrap().caveats().lines().concat();
        assert_eq!(notes.contains("the connection log was not kept"), logs.contains(&false), "{notes}");
    }
}

#[test]
fn an_export_refuses_a_file_that_is_not_as_it_was_sealed() {
    let tamperings = [
        ("sed -i s/NAME=dig/NAME=dog/ web/*/*.pcapng", "changed since it was sealed"),
        ("truncate -s -4 web/*/*.pcapng", "cut short"),
        ("echo >>$(ls web/*/*.pcapng)", "cut short"),
        ("rm web/*/*.pcapng", "No such file"),
        ("sed -i s/stopped/went-on/ web/*/*.manifest", "does not match its signature"),
    ];
    for (tampering, words) in tamperings {
        let archive = indexed(&[sent(1, udp(1, 53), &process(1, "dig"))]);
        archive.sh(tampering);
        let error = format!("{:#}", exported(&open(archive.root(), "port 53", true).unwrap()).unwrap_err());
        assert!(error.contains(words) && error.contains("pidcap verify"), "{error}");
    }
}

#[test]
fn an_index_that_is_not_of_this_archive_or_is_damaged_is_not_believed() {
    let [one, other] = ["dig", "cat"].map(|name| indexed(&[sent(1, udp(1, 53), &process(1, name))]));
    let path = index::database::path(one.root());
    fs::copy(index::database::path(other.root()), &path).unwrap();
    assert_eq!(shown(&one, "", &["name"]), ["dig"]);
    assert_eq!(index::update(one.root(), &AtomicBool::new(false)).unwrap(), 1);
    assert_eq!(shown(&one, "", &["name"]), ["dig"]);
    fs::write(&path, [1; 8192]).unwrap();
    assert!(open(one.root(), "", true).err().unwrap().to_string().contains("pidcap index --rebuild"));
    index::run(one.root(), true).unwrap();
    assert_eq!(shown(&one, "", &["name"]), ["dig"]);
}

#[test]
fn an_archive_from_before_the_index_is_searched_and_indexed() {
    let archive = Archive::new();
    archive.sh(concat!("rm -r _keys; cp -r '", env!("CARGO_MANIFEST_DIR"), "/vectors/v1-archive/.' ."));
    for _ in ["scanned", "indexed"] {
        assert_eq!(exported(&open(archive.root(), "pid 7", true).unwrap()).unwrap().len(), 2);
        let notes = open(archive.root(), "domain example.com", true).unwrap().caveats().lines().concat();
        assert!(notes.contains("retired") && notes.contains("the connection log was not kept"), "{notes}");
        index::run(archive.root(), false).unwrap();
    }
}

#[test]
fn a_file_that_cannot_be_indexed_fails_the_searches_that_need_it() {
    let archive = indexed(&[sent(1, udp(1, 53), &process(1, "dig"))]);
    archive.sh("truncate -s -4 web/*/*.pcapng");
    index::run(archive.root(), true).unwrap();
    let error = listing::write(&open(archive.root(), "", true).unwrap(), listing::Format::Json, &mut Vec::new());
    assert!(format!("{:#}", error.unwrap_err()).contains("it is cut short"));
}

#[test]
fn fuzzed_files_are_read_or_refused() {
    let packets = [tcp(true, 7, 2), tcp(false, 1, 0x12), udp(1, 53)].map(|frame| sent(1, frame, &process(1, "dig")));
    let (archive, mut rng, mut refused) = (indexed(&packets), Rng::with_seed(1), 0);
    let search = open(archive.root(), "", false).unwrap();
    let path = search.catalog.recent_files().next().unwrap().path(archive.root());
    let (sound, rounds) =
        (fs::read(&path).unwrap(), 2000 * std::env::var("FUZZ_SCALE").map_or(1, |it| it.parse().unwrap()));
    for _ in 0..rounds {
        let mut bytes = sound.clone();
        (0..rng.u8(1..4)).for_each(|_| bytes[rng.usize(..sound.len())] = if rng.bool() { rng.u8(..) } else { 0xff });
        fs::write(&path, &bytes).unwrap();
        let is_listed = listing::write(&search, listing::Format::Table, &mut Vec::new()).is_ok();
        assert_eq!(is_listed, bytes == sound);
        refused += usize::from(!is_listed);
        assert_eq!(exported(&search).is_ok(), bytes == sound);
    }
    assert!(refused > 0);
}
