//! What the broker, the enricher and the archiver cost; how fast a replay is; how soon a packet is in its file.

use std::{
    net::UdpSocket,
    path::Path,
    time::{Duration, Instant},
};

use nix::unistd::Pid;
use pidcap_tests::{
    host, peer, run,
    simulated::{Simulated, now_s},
    stack::Stack,
};

use crate::{
    Rig,
    chart::{self, Line, Panel},
};

const PARTS: [&str; 3] = ["kafka", "enricher", "archiver"];
const SECONDS: u64 = 30;
/// Ordinary traffic has few packets a second, and in a short load half of the enricher's time is Java's compiler.
const ORDINARY_SECONDS: u64 = 90;

#[derive(Clone, Copy)]
struct Load {
    hosts: u64,
    frame_bytes: usize,
    /// In all.
    packets: u64,
    /// On each host.
    flows: u64,
    /// The traffic of `office.rs` instead, at its own rate.
    is_ordinary: bool,
}

const SMALL: Load = Load { hosts: 1, frame_bytes: 64, packets: 12_000_000, flows: 100, is_ordinary: false };
const MANY_FLOWS: Load = Load { hosts: 100, flows: 1000, ..SMALL };
const LARGE: Load = Load { frame_bytes: 1400, packets: 900_000, ..SMALL };
const ORDINARY: Load =
    Load { hosts: 100, frame_bytes: 360, packets: 100 * ORDINARY_SECONDS * 833, flows: 0, is_ordinary: true };

impl Load {
    /// As fast as the broker takes it.
    fn publish(self, stack: &Stack, name: &str) {
        if self.is_ordinary {
            return crate::office::publish(stack, name, self.hosts as u8, ORDINARY_SECONDS);
        }
        let (start_s, packets_a_second) = (now_s() / 60 * 60, self.packets / self.hosts / SECONDS);
        let host = |number| Simulated {
            frame_bytes: self.frame_bytes,
            flows: self.flows,
            ..Simulated::new(&format!("{name}-{number}"), start_s, SECONDS, packets_a_second)
        };
        let hosts: Vec<_> = (0..self.hosts).map(host).collect();
        let facts: Vec<_> = hosts.iter().map(Simulated::facts).collect();
        let of_second = |second: u64| {
            hosts.iter().zip(&facts).flat_map(move |(host, facts)| {
                let records = facts[second as usize].clone().into_iter().chain(host.packets_of(second));
                records.map(|(topic, value)| (&*host.host, topic, value))
            })
        };
        stack.publish_for_hosts((0..SECONDS).flat_map(of_second));
    }

    /// For each part, CPU-seconds and resident MiB at its peak.
    fn measure(self, options: &[&str]) -> [(f64, f64); 3] {
        let rig = Rig::with_options(options);
        let pids = PARTS.map(|part| Pid::from_raw(rig.stack.pid(part) as i32));
        let [_, _, seconds] = ["cold", "warming", "measured"].map(|name| {
            let before = pids.map(host::cpu_time);
            self.publish(&rig.stack, name);
            rig.stack.drain();
            [0, 1, 2].map(|part| (host::cpu_time(pids[part]) - before[part]).as_secs_f64())
        });
        let status = rig.stack.status(&format!("measured-{}", self.hosts - 1)).unwrap();
        assert!(status.count("/archived") as u64 >= self.packets / self.hosts && status.lost() == 0);
        [0, 1, 2].map(|part| (seconds[part], (host::peak_kib(pids[part]) >> 10) as f64))
    }
}

pub fn report_cost(only: &str, charts: &Path) {
    let loads = [
        ("1 host", SMALL),
        ("100 hosts", Load { hosts: 100, ..SMALL }),
        ("1,000 hosts", Load { hosts: 1000, ..SMALL }),
        ("100 hosts, 10x flows", MANY_FLOWS),
        ("1,400 bytes", LARGE),
        ("ordinary traffic", ORDINARY),
    ];
    println!("\nThe back end, warm: ns for each packet and peak MiB of {PARTS:?}; then what a CPU-second takes");
    let mut found = Vec::new();
    for (name, load) in loads.into_iter().filter(|(name, _)| name.contains(only)) {
        let parts = load.measure(&[]).map(|(seconds, mib)| (seconds * 1e9 / load.packets as f64, mib));
        let millions = 1e3 / parts.iter().map(|(ns, _)| ns).sum::<f64>();
        let each = parts.map(|(ns, mib)| format!("{ns:6.0} ns {mib:5} MiB")).join("  ");
        println!("  {name:21} {each}  {millions:5.2} million packets, {:4.0} MB", millions * load.frame_bytes as f64);
        found.extend((load.frame_bytes == SMALL.frame_bytes).then_some((name.to_owned(), parts)));
    }
    if found.len() > 1 {
        let panel = |title: &str, value: fn((f64, f64)) -> f64| {
            let values = |colour: usize| found.iter().map(|(_, parts)| value(parts[colour])).collect();
            let line =
                |colour: usize| Line { name: PARTS[colour].to_owned(), colour, dashed: false, values: values(colour) };
            Panel { title: title.to_owned(), lines: (0..3).map(line).collect() }
        };
        let panels =
            [panel("CPU for each 64-byte packet, ns", |part| part.0), panel("Peak resident MiB", |part| part.1)];
        chart::draw(
            &charts.join("back-end.svg"),
            ("", &found.iter().map(|(name, _)| name.clone()).collect::<Vec<_>>()),
            0.0,
            &panels,
        );
    }
}

pub fn report_analysis(only: &str) {
    const ROUNDS: usize = 3;
    println!(
        "\nThe back end without the connection log, and with it and the detector: ns for each packet of {PARTS:?}"
    );
    let loads = [
        ("100 hosts", Load { hosts: 100, ..SMALL }),
        ("100 hosts, 10x flows", MANY_FLOWS),
        ("1,400 bytes", LARGE),
        ("ordinary traffic", ORDINARY),
    ];
    for (name, load) in loads.into_iter().filter(|(name, _)| name.contains(only)) {
        let rounds = [(); ROUNDS].map(|()| ["--no-connection-log", "--detect"].map(|option| load.measure(&[option])));
        let ns = |kind: usize, part: usize| {
            crate::median(rounds.iter().map(|it| it[kind][part].0 * 1e9 / load.packets as f64))
        };
        let [without, with] = [0, 1].map(|kind| [0, 1, 2].map(|part| ns(kind, part).round()));
        let added = with.iter().sum::<f64>() / without.iter().sum::<f64>() - 1.0;
        println!("  {name:21} {without:?} {with:?} {:+.0}%", 100.0 * added);
    }
}

pub fn report_replay() {
    let rig = Rig::without_enricher_and_archiver();
    let [start_up, whole] = [("tiny", SECONDS), ("large", SMALL.packets)].map(|(name, packets)| {
        Load { packets, ..SMALL }.publish(&rig.stack, name);
        nix::unistd::sync();
        let began = Instant::now();
        run(rig.stack.replay().args(["--host", &format!("{name}-0"), "--archive", &rig.path(name)]));
        began.elapsed().as_secs_f64()
    });
    let millions = SMALL.packets as f64 / 1e6;
    println!(
        "\nReplay: {start_up:.1} s to start, then {:.2} million packets a second, of {millions} million",
        millions / (whole - start_up)
    );
}

pub fn report_delay() {
    const MARKERS: u16 = 200;
    const FIRST_PORT: u16 = 20_000;
    let Rig { stack, host, .. } = &Rig::new();
    let (_probe, socket) = (host.probe(stack, &[]), host.in_network(|| UdpSocket::bind("0.0.0.0:0").unwrap()));
    let (mut sent, mut delays, mut due) = (Vec::new(), [Vec::new(), Vec::new()], Instant::now());
    while delays[1].len() < MARKERS.into() {
        if sent.len() < MARKERS.into() && Instant::now() >= due {
            socket
                .send_to(format!("marker {}.", sent.len()).as_bytes(), (peer::V4, FIRST_PORT + sent.len() as u16))
                .unwrap();
            sent.push(Instant::now());
            // Some find the probe busy, and some idle.
            due = Instant::now()
                + Duration::from_millis(if fastrand::u8(..10) == 0 { 900 } else { fastrand::u64(..100) });
        }
        let [filed, searchable] = &mut delays;
        while filed.len() < sent.len() && stack.has_archived(&host.name, &format!("marker {}.", filed.len())) {
            filed.push(sent[filed.len()].elapsed().as_secs_f64());
        }
        let found = run(stack
            .pidcap("connections")
            .args(["--json", &format!("udp port {FIRST_PORT}-{}", FIRST_PORT + MARKERS)]));
        searchable
            .extend(sent[searchable.len()..found.lines().count()].iter().map(|sent| sent.elapsed().as_secs_f64()));
        std::thread::sleep(Duration::from_millis(5));
    }
    for (place, mut delays) in ["open file", "a search's answer"].into_iter().zip(delays) {
        delays.sort_by(f64::total_cmp);
        let [median, worst] = [50, 99].map(|percent| delays[delays.len() * percent / 100]);
        println!("\nPacket to {place}, of {MARKERS}: median {median:.2} s, 99th percentile {worst:.2} s");
    }
}
