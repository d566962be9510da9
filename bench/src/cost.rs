//! The CPU that each tool adds to the same work.

use std::{ffi::OsStr, fs, process::Command, time::Duration};

use pidcap_tests::{host::Tool, run};

use crate::{
    Rig, median,
    work::{SECONDS, Work},
};

/// tcpdump takes its last packets from the kernel only after its one-second timeout.
pub const CATCH_UP: Duration = Duration::from_millis(1200);
/// A peer need not say when it is ready.
const PEER_START: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
enum Capture<'a> {
    Nothing,
    Tcpdump,
    Pidcap,
    Peer(&'a str),
}

/// Times are for each unit of work.
#[derive(Clone, Copy, Default)]
struct Sample {
    work_ns: f64,
    tool_ns: f64,
    /// The share of its rate that the workload kept up.
    pace: f64,
    /// Those that are in none of its files so far.
    lost: usize,
    peak_kib: usize,
}

fn count_packets(files: &[impl AsRef<OsStr>]) -> usize {
    let table = run(Command::new("capinfos").args(["-Trc"]).args(files));
    table.lines().map(|line| line.rsplit('\t').next().unwrap().parse::<usize>().unwrap()).sum()
}

fn measure(rig: &Rig, capture: Capture, work: &Work) -> Sample {
    let (Rig { host, stack, .. }, file, units) = (rig, rig.path("capture"), work.unit.1 as f64);
    let tool = match capture {
        Capture::Nothing => None,
        Capture::Tcpdump => Some(host.tcpdump(&["-i", work.interface, "-w", &file])),
        Capture::Pidcap => Some(host.probe(stack, &["--spool", &rig.path("spool")])),
        Capture::Peer(command) => {
            let command = command.replace("{interface}", work.interface).replace("{file}", &file);
            let command = command.replace("{brokers}", &stack.brokers);
            let command = command.replace("{client}", &stack.format_client_arguments("probe"));
            let script = format!("echo listening on >&2; exec {command}");
            Some(Tool::start(host.command("bash").args(["-c", &script]))).inspect(|_| std::thread::sleep(PEER_START))
        }
    };
    let cpu_ns = |tool: &Tool| tool.cpu_time().as_nanos() as f64;
    let (tool_before_ns, done) = (tool.as_ref().map_or(0.0, cpu_ns), work.run(host));
    let sample =
        Sample { work_ns: done.cpu_ns / units, pace: SECONDS as f64 * 1e9 / done.elapsed_ns, ..Sample::default() };
    let Some(tool) = tool else { return sample };
    std::thread::sleep(CATCH_UP);
    let (tool_ns, peak_kib) = ((cpu_ns(&tool) - tool_before_ns) / units, tool.peak_kib());
    tool.stop();
    let kept = if fs::exists(&file).unwrap() { count_packets(&[&file]) } else { 0 };
    let _pidcap_has_none = fs::remove_file(file);
    // Or one round's writing would slow the next.
    nix::unistd::sync();
    Sample { tool_ns, lost: done.packets.saturating_sub(kept), peak_kib, ..sample }
}

fn report_work(work: &Work, captures: &[Capture], rounds: usize) {
    let rig = Rig::without_enricher_and_archiver();
    // The broker compiles its code in the first seconds of a load.
    let warming = measure(&rig, Capture::Pidcap, work);
    let round = |_| captures.iter().map(|&capture| measure(&rig, capture, work)).collect();
    let rounds: Vec<Vec<Sample>> = (0..rounds * work.repeats).map(round).collect();
    rig.stack.resume();
    let archived = count_packets(&rig.stack.evidence(&rig.host.name));

    let uncaptured = median(rounds.iter().map(|round| round[0].work_ns));
    println!(
        "\n{}: ns for each {}, which takes {uncaptured:.0} uncaptured; {} rounds",
        work.name,
        work.unit.0,
        rounds.len()
    );
    println!("           in kernel  in tool    added  of a core   lost   memory  pace  against tcpdump (quartiles)");
    for (index, capture) in captures.iter().enumerate().skip(1) {
        let in_kernel = |round: &[Sample], index: usize| round[index].work_ns - round[0].work_ns;
        let added = |round: &[Sample], index: usize| in_kernel(round, index) + round[index].tool_ns;
        let samples = || rounds.iter().map(|round| round[index]);
        let tcpdump = median(rounds.iter().map(|round| added(round, 1)));
        let mut ratios: Vec<_> = rounds.iter().map(|round| added(round, index) / tcpdump).collect();
        ratios.sort_by(f64::total_cmp);
        let [low, ratio, high] = [1, 2, 3].map(|quarters| ratios[ratios.len() * quarters / 4]);
        let (added, lost) = (ratio * tcpdump, samples().map(|sample| sample.lost).sum::<usize>());
        let (name, lost) = match capture {
            Capture::Pidcap => ("pidcap", (warming.lost + lost).saturating_sub(archived)),
            Capture::Peer(command) => (command.split(' ').next().unwrap().rsplit('/').next().unwrap(), lost),
            _ => ("tcpdump", lost),
        };
        let has_no_file = matches!(capture, Capture::Peer(command) if !command.contains("{file}"));
        let lost = if has_no_file { "?".to_owned() } else { lost.to_string() };
        println!(
            "  {name:8.8} {:9.0} {:8.0} {added:8.0} {:9.2}% {lost:>6} {:4} MiB  {:3.0}%  {ratio:.2} ({low:.2} to {high:.2})",
            median(rounds.iter().map(|round| in_kernel(round, index))),
            median(samples().map(|sample| sample.tool_ns)),
            added * work.unit.1 as f64 / SECONDS as f64 / 1e7,
            samples().map(|sample| sample.peak_kib).max().unwrap() / 1024,
            100.0 * median(samples().map(|sample| sample.pace)),
        );
    }
}

pub fn report<'a>(works: impl Iterator<Item = &'a Work>, peers: &[String], rounds: usize) {
    println!("\nCPU added on the monitored host: medians of rounds of {SECONDS} s");
    let own = [Capture::Nothing, Capture::Tcpdump, Capture::Pidcap].into_iter();
    let captures: Vec<_> = own.chain(peers.iter().map(|command| Capture::Peer(command))).collect();
    works.for_each(|work| report_work(work, &captures, rounds));
}
