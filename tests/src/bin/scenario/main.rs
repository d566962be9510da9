//! Runs on a test host: starts a probe, uses sockets in awkward ways, and records who really did what.
//!
//! Usage: scenario TRUTH_FILE HOST_NUMBER cases|random:SEED:MARKS PROBE_COMMAND...

mod case;
mod containers;
mod context;
mod holders;
mod kernel_made;
mod older;
mod queues;
mod random;
mod socket_kinds;
mod transfers;

use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
    process::Command,
};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::{Pid, getpgrp, setpgid},
};
use pidcap_tests::host::Tool;

use case::{Case, spawn};

pub type Cases = &'static [(&'static str, fn(&Case))];

#[macro_export]
macro_rules! cases {
    ($($case:ident),* $(,)?) => {
        pub const CASES: $crate::Cases = &[$((stringify!($case), $case)),*];
    };
}

/// Processes that wait for one that has failed would otherwise wait for ever.
fn end_everything_on_failure() {
    setpgid(Pid::from_raw(0), Pid::from_raw(0)).unwrap();
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        let _ = nix::unistd::seteuid(0.into());
        let _ = killpg(getpgrp(), Signal::SIGKILL);
    }));
}

fn main() {
    let arguments: Vec<String> = std::env::args().collect();
    if arguments[1] == random::WORKER {
        return random::resume_worker(&arguments[2..]);
    }
    end_everything_on_failure();
    let (truth, number, plan) = (&arguments[1], arguments[2].parse().unwrap(), &arguments[3]);
    let start_probe = || Tool::start(Command::new(&arguments[4]).args(&arguments[5..]));
    if let ["random", seed, marks] = plan.split(':').collect::<Vec<_>>()[..] {
        let probe = start_probe();
        random::run(&Case::new("random", truth, number, 0, None), seed.parse().unwrap(), marks.parse().unwrap());
        return print!("{}", probe.stop().0);
    }

    containers::build_network(number);
    let groups = [
        holders::CASES,
        queues::CASES,
        transfers::CASES,
        socket_kinds::CASES,
        kernel_made::CASES,
        containers::CASES,
        context::CASES,
    ];
    let early = older::CASES.iter().map(|case| (case, true));
    let all = early.chain(groups.into_iter().flatten().map(|case| (case, false)));
    let waiting: Vec<_> = (all.zip(0..))
        .map(|((&(name, body), starts_early), index)| {
            let (mut gate, theirs) = UnixStream::pair().unwrap();
            let process = spawn(|| {
                let case = Case::new(name, truth, number, index, Some(theirs));
                if !starts_early {
                    case.await_probe();
                }
                body(&case);
            });
            gate.read_exact(&mut [0]).unwrap_or_else(|_| panic!("{name} did not get ready"));
            (name, gate, process)
        })
        .collect();
    let probe = start_probe();
    for (name, mut gate, process) in waiting {
        eprintln!("{name}");
        gate.write_all(&[0]).unwrap();
        process.join();
    }
    print!("{}", probe.stop().0);
}
