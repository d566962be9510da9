//! Each BPF program's share, by the kernel's own statistics.

use std::{
    collections::BTreeMap,
    os::fd::{FromRawFd, OwnedFd},
};

use libbpf_rs::{libbpf_sys as sys, query::ProgInfoIter};
use pidcap_tests::host::Tool;

use crate::{Rig, work::Work};

/// By name, how often each of the probe's programs has run, and for how many nanoseconds.
fn totals(probe: &Tool) -> BTreeMap<String, (u64, u64)> {
    let ids: Vec<_> = probe.descriptors("prog_id").collect();
    let own = ProgInfoIter::default().filter(|program| ids.contains(&program.id.into()));
    own.map(|program| (program.name.to_string_lossy().into(), (program.run_cnt, program.run_time_ns))).collect()
}

pub fn report<'a>(works: impl Iterator<Item = &'a Work>) {
    let rig = Rig::without_enricher_and_archiver();
    // SAFETY: the call takes no pointer, and returns a new descriptor or an error.
    let _statistics_are_on = unsafe {
        let descriptor = sys::bpf_enable_stats(sys::BPF_STATS_RUN_TIME);
        assert!(descriptor >= 0, "the kernel refuses BPF statistics");
        OwnedFd::from_raw_fd(descriptor)
    };
    println!("\nEach hook's share of the time in BPF programs; calls for each unit; ns a call, with the timing's own");
    for work in works {
        let probe = rig.host.probe(&rig.stack, &[]);
        let before = totals(&probe);
        work.run(&rig.host);
        let spent =
            totals(&probe).into_iter().map(|(name, (calls, ns))| (ns - before[&name].1, calls - before[&name].0, name));
        let mut spent: Vec<_> = spent.collect();
        spent.sort_by(|one, other| other.cmp(one));
        let total_ns: u64 = spent.iter().map(|(ns, ..)| ns).sum();
        println!("{}", work.name);
        for (ns, calls, name) in spent.iter().filter(|(ns, ..)| *ns > total_ns / 100) {
            println!(
                "  {name:16} {:3}% {:8.3} {:6}",
                100 * ns / total_ns,
                *calls as f64 / work.unit.1 as f64,
                ns / calls
            );
        }
        probe.stop();
    }
}
