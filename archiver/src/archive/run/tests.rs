use std::{collections::BTreeMap, fs};

use fastrand::Rng;
use pcap_file::pcapng::{
    Block, PcapNgReader,
    blocks::{
        enhanced_packet::EnhancedPacketOption, interface_statistics::InterfaceStatisticsOption,
        opt_common::CommonOption,
    },
};
use pidcap_schemas::{
    CaptureSettings, Fact, Header, Label, NamedProcess, Names, PacketBatch, PacketCounts, Process, ProcessHistory,
    fact::Kind, packet::PacketHeader,
};
use prost::Message;

use super::*;
use crate::{
    archive::{run_list, store::Store},
    seal::{
        counts::Counts,
        manifest::{self, Capture, Manifest},
        tests::Archive,
    },
};

mod damaged_state;

const SECOND: u64 = 1_000_000_000;
const CLOCK_OFFSET_NS: i64 = 1_800_000_000 * SECOND as i64;

/// A batch with its attribution. Each packet's frame is its number in the run.
#[derive(Clone)]
struct Published(Header, Names, Vec<u8>);

#[derive(Default)]
struct Probe {
    batches: Vec<Published>,
    packets: u64,
    lost: u64,
    clock_step_ns: i64,
}

impl Probe {
    fn publish(&mut self, mark_ns: u64, times_ns: &[u64], lost: u64) {
        let sequence = self.batches.last().map_or(1, |last| last.0.sequence + 1);
        let header = Header { host: "web".into(), run: 1, sequence, complete_before_ns: mark_ns, end: false };
        let mut block = Vec::new();
        for &boot_ns in times_ns {
            PacketHeader { boot_ns, wire_bytes: 8, captured_bytes: 8, ..Default::default() }.write(&mut block);
            block.extend(self.packets.to_be_bytes());
            self.packets += 1;
        }
        self.lost += lost;
        let counts = Some(PacketCounts { published: self.packets, lost_ring_full: self.lost, ..Default::default() });
        let batch = PacketBatch {
            counts,
            version: 1,
            header: Some(header.clone()),
            clock_offset_ns: CLOCK_OFFSET_NS + self.clock_step_ns,
            settings: Some(CaptureSettings { snaplen: 99, ..Default::default() }),
            packets: block.into(),
            ..Default::default()
        };
        let process = Process { pid: sequence as u32, ..Default::default() };
        let news = vec![Fact { time_ns: mark_ns.saturating_sub(SECOND), kind: Some(Kind::Process(process)) }];
        let names = Names {
            counts,
            clock_offset_ns: batch.clock_offset_ns,
            history: Some(ProcessHistory { news, ..Default::default() }).filter(|_| mark_ns > 0),
            published: self.packets,
            lost,
            processes: vec![NamedProcess {
                process: Some(Process { pid: 7, ..Default::default() }),
                parent_name: None,
            }],
            labels: vec![Label::default()],
            span_labels: vec![0],
            span_packets: vec![times_ns.len() as u32],
            ..Default::default()
        };
        self.batches.push(Published(header, names, batch.encode_to_vec()));
    }
}

fn resume(archive: &Archive, file_bytes_max: usize) -> Run<'_> {
    Run { file_bytes_max, ..Run::resume(Store::live(&archive.chains).run(&"web".parse().unwrap(), 1)).unwrap() }
}

fn add(run: &mut Run, batch: Batch, offset: usize) {
    let missing = Lost { expired: run.tally().missing_before(&batch), ..Lost::default() };
    run.add(batch, missing, offset as i64).unwrap();
}

fn give(run: &mut Run, batches: &[Published], offset: usize) {
    let Published(header, names, value) = &batches[offset];
    if run.wants(header.sequence) {
        add(run, Batch::pair(header, names.clone(), value.clone().into()).unwrap(), offset);
    }
}

/// The finished packet files.
fn files(archive: &Archive) -> BTreeMap<String, Vec<u8>> {
    let days = fs::read_dir(archive.root().join("web")).into_iter().flatten();
    let files = days.flat_map(|day| fs::read_dir(day.unwrap().path()).unwrap()).map(Result::unwrap);
    let files = files.filter(|file| file.path().extension().unwrap() == "pcapng");
    files.map(|file| (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap())).collect()
}

/// In the order of the chain.
fn captures(archive: &Archive) -> Vec<Capture> {
    let paths = manifest::paths(&archive.root().join("web")).unwrap();
    let mut manifests: Vec<_> = paths.iter().map(|path| Manifest::read(path).unwrap().0).collect();
    manifests.sort_by_key(|manifest| manifest.link);
    manifests.iter().filter_map(Manifest::capture).cloned().collect()
}

fn archived(batches: &[Published], file_bytes_max: usize) -> Archive {
    let archive = Archive::new();
    let mut run = resume(&archive, file_bytes_max);
    (0..batches.len()).for_each(|offset| give(&mut run, batches, offset));
    run.close(Then::Stopped).unwrap();
    archive
}

fn archive(batches: &[Published], file_bytes_max: usize) -> BTreeMap<String, Vec<u8>> {
    files(&archived(batches, file_bytes_max))
}

#[derive(Default)]
struct Contents {
    numbers: Vec<u64>,
    times: Vec<std::time::Duration>,
    introductions: usize,
    drop_counts: Vec<(u64, u64)>,
    lost: u64,
    causes: Vec<String>,
}

fn read(file: &[u8]) -> Contents {
    let (mut reader, mut contents) = (PcapNgReader::new(file).unwrap(), Contents::default());
    while let Some(block) = reader.next_block() {
        match block.unwrap().0 {
            Block::EnhancedPacket(packet) => {
                let number = u64::from_be_bytes(packet.data[..].try_into().unwrap_or_default());
                contents.numbers.push(number);
                contents.times.push(packet.timestamp);
                for option in packet.options {
                    match option {
                        EnhancedPacketOption::DropCount(count) => contents.drop_counts.push((number, count)),
                        EnhancedPacketOption::Common(CommonOption::Comment(text)) if text == "PPID=0" => {
                            contents.introductions += 1
                        }
                        _ => {}
                    }
                }
            }
            Block::InterfaceStatistics(block) => {
                for option in block.options {
                    match option {
                        InterfaceStatisticsOption::IsbOsDrop(count) => contents.lost += count,
                        InterfaceStatisticsOption::Common(CommonOption::Comment(text)) => {
                            contents.causes.push(text.into())
                        }
                        other => panic!("{other:?}"),
                    }
                }
            }
            _ => {}
        }
    }
    contents
}

#[test]
fn packets_are_sorted_across_batches_and_divided_by_minute() {
    let mut probe = Probe::default();
    probe.publish(59 * SECOND, &[61 * SECOND, 58 * SECOND], 0);
    probe.publish(62 * SECOND, &[60 * SECOND, 59 * SECOND + 5], 0);
    let files = archive(&probe.batches, FILE_BYTES_MAX);
    let names = [
        "web_20270115T080000Z_58000000000-0000000000000001.pcapng",
        "web_20270115T080100Z_00000000000-0000000000000001.pcapng",
    ];
    assert!(files.keys().eq(names), "{:?}", files.keys());
    assert!(files.values().map(|file| read(file).numbers).eq([[1, 3], [2, 0]]));
    assert!(files.values().all(|file| read(file).introductions == 1));
}

#[test]
fn an_offset_is_needed_until_its_file_is_finished() {
    let (folder, mut probe) = (Archive::new(), Probe::default());
    for (mark, times_ns) in [(1, &[][..]), (3, &[2 * SECOND]), (59, &[]), (60, &[])] {
        probe.publish(mark * SECOND, times_ns, 0);
    }
    let mut run = resume(&folder, FILE_BYTES_MAX);
    let after = |offset| {
        give(&mut run, &probe.batches, offset);
        (run.needed_offset(), files(&folder).len())
    };
    assert_eq!([0, 1, 2, 3].map(after), [(Some(0), 0), (Some(0), 0), (Some(0), 0), (Some(3), 1)]);
}

#[test]
fn loss_shows_on_the_next_packet_whether_in_the_probe_or_in_kafka() {
    let mut probe = Probe::default();
    probe.publish(2, &[1], 5);
    probe.publish(4, &[3], 0);
    probe.publish(7, &[5, 6], 0);
    probe.publish(9, &[8], 1);
    probe.batches.remove(2);
    let contents = read(archive(&probe.batches, FILE_BYTES_MAX).values().next().unwrap());
    assert_eq!((contents.drop_counts, contents.lost), (vec![(1, 5), (4, 2)], 8));
    assert_eq!(contents.causes, ["LOST=ring-full:6", "LOST=expired:2"]);
}

#[test]
fn quiet_minutes_are_covered_without_a_packet_file_and_a_suspend_is_not() {
    let mut probe = Probe::default();
    for mark in [50, 70, 130, 400, 410] {
        probe.publish(mark * SECOND, &[], 0);
    }
    let archive = archived(&probe.batches, FILE_BYTES_MAX);
    let second = |time: jiff::Timestamp| time.as_second() - 1_800_000_000;
    let covered: Vec<_> = captures(&archive).iter().map(|capture| second(capture.from)..second(capture.to)).collect();
    assert_eq!((covered, files(&archive).len()), (vec![50..60, 60..120, 120..180, 360..410], 0));
}

#[test]
fn a_runs_last_batches_are_counted_even_if_they_expire() {
    let (archive, mut probe) = (Archive::new(), Probe::default());
    probe.publish(2, &[1], 0);
    probe.publish(5, &[3, 4], 7);
    let (mut run, Published(header, names, _)) = (resume(&archive, FILE_BYTES_MAX), probe.batches[1].clone());
    give(&mut run, &probe.batches, 0);
    add(&mut run, Batch::stand_in(&header, names).unwrap(), 1);
    run.close(Then::Stopped).unwrap();
    assert_eq!(captures(&archive).last().unwrap().packets.lost, Lost { expired: 2, ring_full: 7, ..Lost::default() });
}

#[test]
fn a_cursor_of_version_1_is_resumed_and_its_last_file_completed() {
    let (archive, mut probe) = (Archive::new(), Probe::default());
    probe.publish(59 * SECOND, &[1], 100);
    probe.publish(61 * SECOND, &[59 * SECOND, 60 * SECOND], 3);
    probe.publish(63 * SECOND, &[], 4);
    archive.sh(
        r#"mkdir -p _cursors/web web/day; echo > web/day/old.pcapng.partial; cat > _cursors/web/0000000000000001.json <<< \
        '{"version":1,"file":"day/old.pcapng","done_sequence":1,"published":1,"seen_sequence":2,"last":[59000000000,2,1]}'"#,
    );
    let mut run = resume(&archive, FILE_BYTES_MAX);
    (0..3).for_each(|offset| give(&mut run, &probe.batches, offset));
    run.close(Then::Stopped).unwrap();
    let mut files = files(&archive);
    assert!(files.remove("old.pcapng").is_some());
    assert!(files.values().map(|file| read(file)).map(|file| (file.numbers, file.lost)).eq([(vec![2], 7)]));
}

#[test]
fn a_finished_file_is_never_replaced() {
    let (folder, mut first, mut second) = (Archive::new(), Probe::default(), Probe::default());
    first.publish(61 * SECOND, &[1], 0);
    second.publish(61 * SECOND, &[1, 2], 0);
    for probe in [&first, &first, &second] {
        give(&mut resume(&folder, FILE_BYTES_MAX), &probe.batches, 0);
        fs::remove_dir_all(folder.root().join("_cursors")).unwrap();
        // Otherwise the cursor would be recovered, and the batch skipped.
        run_list::write_runs(&folder.root().join("_chains/web.runs"), &Default::default()).unwrap();
    }
    let found: Vec<_> =
        files(&folder).iter().map(|(name, file)| (name.contains("-conflict"), read(file).numbers.len())).collect();
    assert_eq!(found, [(true, 2), (false, 1)]);
    assert_eq!(folder.problems(), []);
}

/// Reordered packets, loss, batches missing from Kafka, and clock steps. Returns how many packets were lost.
fn random_run(rng: &mut Rng, probe: &mut Probe) -> u64 {
    let (mut mark_ns, mut lost) = (0, 0);
    for _ in 0..60 {
        let span_ns = rng.u64(1..20 * SECOND);
        let times_ns: Vec<_> = (0..rng.usize(..8)).map(|_| mark_ns + rng.u64(..span_ns + SECOND)).collect();
        mark_ns += if rng.bool() { span_ns } else { 0 };
        probe.clock_step_ns += if rng.u8(..20) == 0 { 86_400 * SECOND as i64 } else { 0 };
        let lost_now = if rng.u8(..8) == 0 { rng.u64(1..9) } else { 0 };
        if rng.u8(..12) == 0 {
            probe.packets += 3;
            lost += 3;
        }
        probe.publish(mark_ns, &times_ns, lost_now);
        lost += lost_now;
    }
    lost
}

#[test]
fn crashes_and_repeats_leave_the_same_bytes() {
    for seed in 0..60 {
        let (mut rng, mut probe) = (Rng::with_seed(seed), Probe::default());
        let lost = random_run(&mut rng, &mut probe);
        let (batches, file_bytes_max) = (&probe.batches, rng.usize(300..3000));
        let unbroken = archived(batches, file_bytes_max);
        let expected = files(&unbroken);
        let contents: Vec<_> = expected.values().map(|file| read(file)).collect();
        let mut numbers: Vec<_> = contents.iter().flat_map(|file| file.numbers.clone()).collect();
        numbers.sort();
        numbers.dedup();
        let sent: u32 = batches.iter().map(|batch| batch.1.span_packets[0]).sum();
        assert_eq!(
            (numbers.len() as u32, contents.iter().map(|file| file.numbers.len() as u32).sum()),
            (sent, sent),
            "seed {seed}"
        );
        assert_eq!(contents.iter().map(|file| file.lost).sum::<u64>(), lost, "seed {seed}");
        assert!(contents.iter().all(|file| file.times.is_sorted()), "seed {seed}");

        let folder = Archive::new();
        let (mut run, mut next, mut committed) = (resume(&folder, file_bytes_max), 0, 0);
        while next < batches.len() {
            give(&mut run, batches, next);
            give(&mut run, batches, rng.usize(..=next));
            next += 1;
            if rng.bool() {
                committed = run.needed_offset().map_or(next, |offset| offset as usize);
            }
            if rng.u8(..15) == 0 {
                drop(run);
                (run, next) = (resume(&folder, file_bytes_max), committed);
            }
        }
        run.close(Then::Stopped).unwrap();
        assert!(files(&folder) == expected, "seed {seed}");
        let [found, wanted] = [&folder, &unbroken].map(|archive| serde_json::to_value(captures(archive)).unwrap());
        assert_eq!(found, wanted, "seed {seed}");
        let facts: u64 = captures(&folder).iter().map(|capture| capture.process_facts).sum();
        assert_eq!(facts as usize, batches.iter().filter(|batch| batch.1.history.is_some()).count(), "seed {seed}");
        assert_eq!(folder.problems(), [], "seed {seed}");
    }
}

#[test]
fn batches_that_expire_during_a_crash_cost_exactly_what_was_not_sealed() {
    for seed in 0..200 {
        let (mut rng, mut probe, archive) = (Rng::with_seed(seed), Probe::default(), Archive::new());
        random_run(&mut rng, &mut probe);
        let (batches, file_bytes_max) = (&probe.batches, rng.usize(300..3000));
        // The offsets before which packets, and their attributions too, have expired.
        let (mut packets_from, mut next) = (0, 0);
        let mut run = resume(&archive, file_bytes_max);
        while next < batches.len() {
            let Published(header, names, _) = &batches[next];
            if next >= packets_from {
                give(&mut run, batches, next);
            } else if run.wants(header.sequence) {
                add(&mut run, Batch::stand_in(header, names.clone()).unwrap(), next);
            }
            next += 1;
            if rng.u8(..10) == 0 {
                let committed = run.needed_offset().map_or(next, |offset| offset as usize);
                packets_from = packets_from.max(committed + rng.usize(..4)).min(batches.len() - 1);
                (run, next) = (resume(&archive, file_bytes_max), rng.usize(committed..=packets_from.max(committed)));
            }
        }
        run.close(Then::Stopped).unwrap();
        let mut counts = Counts::default();
        captures(&archive).iter().for_each(|capture| counts += capture.packets);
        assert_eq!(
            (counts.archived + counts.lost.expired, counts.lost.ring_full),
            (probe.packets, probe.lost),
            "seed {seed}"
        );
    }
}

fn mutate(rng: &mut Rng, bytes: &mut Vec<u8>) {
    for _ in 0..rng.usize(..4) {
        let at = rng.usize(..=bytes.len());
        let until = rng.usize(at..=bytes.len().min(at + 10));
        let replacement = match rng.u8(..4) {
            0 => vec![0xff; until - at],
            1 => bytes[at..until].iter().map(|byte| byte ^ 1 << rng.u8(..8)).collect(),
            2 => bytes[at..until].iter().map(|_| 0).collect(),
            _ => (0..rng.usize(..4)).map(|_| rng.u8(..)).collect(),
        };
        bytes.splice(at..until, replacement);
    }
}

/// `make fuzz` raises the number of rounds.
#[test]
fn fuzzed_batches_are_refused_or_give_files_that_read_and_verify() {
    let (rounds, mut filed) = (60 * std::env::var("FUZZ_SCALE").map_or(1, |scale| scale.parse().unwrap()), 0);
    for seed in 0..rounds {
        let (mut rng, mut probe, archive) = (Rng::with_seed(seed), Probe::default(), Archive::new());
        random_run(&mut rng, &mut probe);
        let mut run = resume(&archive, FILE_BYTES_MAX);
        for Published(header, names, value) in &probe.batches {
            let mutant = |rng: &mut Rng| {
                let mut parts = [names.encode_to_vec(), value.clone()];
                let part = rng.usize(..2);
                mutate(rng, &mut parts[part]);
                let [names, value] = parts;
                let header =
                    PacketBatch::decode(&value[..]).ok().and_then(|batch| batch.header).unwrap_or(header.clone());
                let names = Names::decode(&names[..]).ok()?;
                if rng.u8(..20) == 0 {
                    Batch::stand_in(&header, names).ok()
                } else {
                    Batch::pair(&header, names, value.into()).ok()
                }
            };
            let mutants: Vec<_> = (0..20).filter_map(|_| mutant(&mut rng)).collect();
            if let Some(mut batch) = mutants.into_iter().next_back() {
                batch.header.sequence = header.sequence;
                add(&mut run, batch, 0);
                filed += 1;
            }
        }
        run.close(Then::Stopped).unwrap();
        let packets: usize = files(&archive).values().map(|file| read(file).times.len()).sum();
        assert_eq!(
            packets as u64,
            captures(&archive).iter().map(|capture| capture.packets.archived).sum::<u64>(),
            "seed {seed}"
        );
        assert_eq!(archive.problems(), [], "seed {seed}");
    }
    assert!(filed > 30 * rounds);
}

/// Each takes a few steps, then freezes for the other. Whichever is overtaken starts again, as the service does.
#[test]
fn two_archivers_that_both_own_a_run_leave_what_one_would() {
    let mut probe = Probe::default();
    (1..=24).for_each(|step| probe.publish(step * 10 * SECOND, &[step * 10 * SECOND - 2, step * 10 * SECOND - 1], 0));
    let (batches, mut overtaken) = (&probe.batches, 0);
    let alone = archived(batches, FILE_BYTES_MAX);
    for seed in 0..20 {
        let (mut rng, archive) = (Rng::with_seed(seed), Archive::new());
        let mut rivals = [(); 2].map(|()| (resume(&archive, FILE_BYTES_MAX), 0));
        while rivals.iter().any(|(_, offset)| *offset < batches.len()) {
            let (run, offset) = &mut rivals[rng.usize(..2)];
            for _ in 0..rng.usize(1..15) {
                let Some(Published(header, names, value)) = batches.get(*offset) else { break };
                let batch = Batch::pair(header, names.clone(), value.clone().into()).unwrap();
                *offset += 1;
                if let Some(Err(error)) = run.wants(header.sequence).then(|| run.add(batch, Lost::default(), 0)) {
                    assert!(error.is::<crate::archive::store::Overtaken>(), "seed {seed}: {error:#}");
                    (*run, *offset, overtaken) = (resume(&archive, FILE_BYTES_MAX), 0, overtaken + 1);
                }
            }
        }
        let mut last = resume(&archive, FILE_BYTES_MAX);
        (0..batches.len()).for_each(|offset| give(&mut last, batches, offset));
        last.close(Then::Stopped).unwrap();
        assert_eq!(files(&archive), files(&alone), "seed {seed}");
        let stretches =
            |archive| captures(archive).iter().map(|one| (one.from, one.to, one.packets)).collect::<Vec<_>>();
        assert_eq!(stretches(&archive), stretches(&alone), "seed {seed}");
        let report = crate::seal::verify::verify(archive.root(), None, None, &Default::default()).unwrap();
        assert_eq!(report.problems, [], "seed {seed}");
    }
    assert!(overtaken > 20);
}

#[test]
fn the_longest_host_name_fits_in_every_file_name() {
    let (archive, host) = (Archive::new(), "h".repeat(200));
    let mut run = Run::resume(Store::live(&archive.chains).run(&host.parse().unwrap(), 1)).unwrap();
    let mut probe = Probe::default();
    // The second goes back to the time of the first, and the last minute is quiet.
    probe.publish(5 * SECOND, &[SECOND, 2 * SECOND], 0);
    probe.publish(6 * SECOND, &[SECOND], 0);
    probe.publish(130 * SECOND, &[], 0);
    probe.batches.iter_mut().for_each(|published| published.1.history = None);
    (0..3).for_each(|offset| give(&mut run, &probe.batches, offset));
    run.close(Then::Stopped).unwrap();
    let names = format!("{:?}", manifest::paths(&archive.root().join(host)).unwrap());
    assert!(names.contains("conflict") && names.contains("quiet"), "{names}");
    assert_eq!(crate::seal::verify::verify(archive.root(), None, None, &Default::default()).unwrap().problems, []);
}
