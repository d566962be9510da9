//! Loss by packet size and rate, beside tcpdump's, and against what `--calibrate` predicts.

use std::{fs, path::Path};

use pidcap_schemas::{PacketBatch, Record};
use pidcap_tests::{built, run};

use crate::{
    Rig,
    chart::{self, Line, Panel},
    cost::CATCH_UP,
    work::{self, SINK},
};

const SIZES: [usize; 3] = [64, 512, 1500];
/// The last is beyond the sender, which then goes as fast as it can.
const RATES: [usize; 3] = [100_000, 300_000, 1_000_000];

/// The percentage that is lost, and the rate that the sender reached.
fn lose(
    rig: &Rig,
    is_pidcap: bool,
    options: &[&str],
    (frame_bytes, rate, packets): (usize, usize, usize),
) -> (f64, f64) {
    let file = rig.path("capture");
    let tool = match is_pidcap {
        // A spool would hide for a while that the probe cannot keep up.
        true => rig.host.probe(&rig.stack, &[options, &["--spool-size", "0"]].concat()),
        false => rig.host.tcpdump(&[options, &["-i", "sink", "-w", &file]].concat()),
    };
    let [_, elapsed_ns] = work::finish(work::start(&rig.host, &format!("flood {SINK} {frame_bytes} {rate} {packets}")));
    if !is_pidcap {
        std::thread::sleep(CATCH_UP);
    }
    let lost = packets.saturating_sub(tool.stop().of("packets captured"));
    let _pidcap_has_none = fs::remove_file(file);
    rig.stack.expire_before(PacketBatch::TOPIC, &rig.stack.end_offsets(PacketBatch::TOPIC));
    (100.0 * lost as f64 / packets as f64, packets as f64 * 1e9 / elapsed_ns)
}

pub fn report(charts: &Path) {
    let (rig, mut panels) = (Rig::without_enricher_and_archiver(), Vec::new());
    lose(&rig, true, &[], (1500, 100_000, 300_000));
    println!("\nPercent lost at 100,000 and 300,000 packets a second, and from the fastest sender, with its rate");
    for (snaplen, buffer_kib) in [("0", "1024"), ("0", "65536"), ("96", "1024"), ("96", "65536")] {
        let mut panel = Panel { title: format!("Percent lost with -s {snaplen} -B {buffer_kib}"), lines: Vec::new() };
        println!("-s {snaplen} -B {buffer_kib}");
        for ((colour, frame_bytes), tool) in
            SIZES.into_iter().enumerate().flat_map(|size| [(size, "pidcap"), (size, "tcpdump")])
        {
            let options = ["-s", snaplen, "-B", buffer_kib];
            let found =
                RATES.map(|rate| lose(&rig, tool == "pidcap", &options, (frame_bytes, rate, rate.min(600_000))));
            println!(
                "  {frame_bytes:4} bytes {tool:8} {:6.2} {:6.2} {:6.2} at {:.0}",
                found[0].0, found[1].0, found[2].0, found[2].1
            );
            let (name, values) = (format!("{tool}, {frame_bytes} bytes"), found.map(|(lost, _)| lost).to_vec());
            panel.lines.push(Line { name, colour, dashed: tool != "pidcap", values });
        }
        panels.push(panel);
    }
    chart::draw(
        &charts.join("loss.svg"),
        ("packets a second", &["100,000", "300,000", "fastest"].map(String::from)),
        5.0,
        &panels,
    );
}

pub fn check_calibration() {
    let rig = Rig::without_enricher_and_archiver();
    lose(&rig, true, &[], (1500, 100_000, 300_000));
    for options in [&[][..], &["-B", "256"]] {
        let printed = run(rig.host.command(built("pidcap-probe")).arg("--calibrate").args(options));
        println!("\npidcap-probe --calibrate {}, then the same traffic to a real broker", options.join(" "));
        for line in printed.lines() {
            let numbers: Vec<usize> = line.split_whitespace().map_while(|word| word.parse().ok()).collect();
            match numbers[..] {
                [frame_bytes, rate, ..] => {
                    println!("{line:72} | really {:.2}%", lose(&rig, true, options, (frame_bytes, rate, 2 * rate)).0)
                }
                _ => println!("{line}"),
            }
        }
    }
}
