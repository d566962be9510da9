//! A probe with nothing to do: its start, its CPU, and the kernel memory that its resident size leaves out.

use std::time::{Duration, Instant};

use crate::{Rig, median};

const IDLE: Duration = Duration::from_secs(20);

pub fn report() {
    let rig = Rig::without_enricher_and_archiver();
    let start = || (Instant::now(), rig.host.probe(&rig.stack, &[]));
    let starts = (0..5).map(|_| start()).map(|(began, _probe)| began.elapsed().as_secs_f64());
    println!("\nFrom start to capturing: {:.2} s, the median of 5", median(starts));
    let (_, probe) = start();
    std::thread::sleep(Duration::from_secs(2));
    let before = probe.cpu_time();
    std::thread::sleep(IDLE);
    println!("Idle for {IDLE:?}: {:.3}% of a core", 100.0 * (probe.cpu_time() - before).div_duration_f64(IDLE));
    let locked_mib = probe.descriptors("memlock").sum::<u64>() >> 20;
    println!(
        "Resident: {} MiB. All BPF maps and programs, the rings again among them: {locked_mib} MiB",
        probe.peak_kib() >> 10
    );
}
