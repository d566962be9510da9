//! `make bench`. docs/performance.md has the method.

mod back_end;
mod chart;
mod cost;
mod detect;
mod hooks;
mod idle;
mod loss;
mod office;
mod search;
mod work;

use std::path::{Path, PathBuf};

use clap::{Parser, ValueEnum};
use pidcap_tests::{host::Host, project, sh, stack::Stack};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Section {
    Cost,
    Hooks,
    Idle,
    Loss,
    Calibrate,
    BackEnd,
    Replay,
    Delay,
    Search,
    Analysis,
    Detect,
}

#[derive(Parser)]
struct Args {
    /// What to measure [default: everything]
    sections: Vec<Section>,
    /// Another tool, as a shell command that captures on {interface} into {file}, or to {brokers} with the login in {client}, until SIGINT; may be repeated
    #[arg(long, value_name = "COMMAND")]
    peer: Vec<String>,
    /// Only the workloads whose names contain this
    #[arg(long, default_value = "")]
    only: String,
    #[arg(long, default_value_t = 7)]
    rounds: usize,
    /// Keep the archives that are searched in this folder, and use them again
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    /// Where the charts go
    #[arg(long, default_value = "target/charts")]
    charts: PathBuf,
}

/// A monitored host, and a back end that has seen nothing yet.
struct Rig {
    stack: Stack,
    host: Host,
    folder: tempfile::TempDir,
}

impl Rig {
    fn new() -> Self {
        Self::with_options(&[])
    }

    /// For `deploy/stack up`.
    fn with_options(options: &[&str]) -> Self {
        static COUNT: std::sync::atomic::AtomicU8 = std::sync::atomic::AtomicU8::new(0);
        let folder = tempfile::tempdir_in(project("target")).unwrap();
        let host = Host::new(&format!("bench{}", COUNT.fetch_add(1, std::sync::atomic::Ordering::Relaxed)));
        work::wire(&host);
        let mut stack = Stack::unstarted(folder.path());
        // The peers encrypt nothing, so neither does the probe here.
        let protocols = "CONTROLLER:SASL_PLAINTEXT,INTERNAL:SASL_PLAINTEXT,EXTERNAL:SASL_PLAINTEXT";
        std::fs::create_dir_all(stack.folder.join("kafka")).unwrap();
        std::fs::write(
            stack.folder.join("kafka/override.properties"),
            format!("listener.security.protocol.map={protocols}"),
        )
        .unwrap();
        stack.client.push(("security.protocol", "SASL_PLAINTEXT".to_owned()));
        pidcap_tests::run(stack.script("up").args(options));
        Self { stack, host, folder }
    }

    /// They are not on a monitored host, and here they would share its cores and caches. The broker must stay.
    fn without_enricher_and_archiver() -> Self {
        let rig = Self::new();
        ["enricher", "archiver"].into_iter().for_each(|part| rig.stack.kill(part));
        rig
    }

    fn path(&self, name: &str) -> String {
        Path::join(self.folder.path(), name).into_os_string().into_string().unwrap()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        for part in ["disk-monitor", "console", "archiver", "enricher", "kafka"] {
            if self.stack.folder.join(format!("{part}.pid")).exists()
                && Path::new(&format!("/proc/{}", self.stack.pid(part))).exists()
            {
                self.stack.kill(part);
            }
        }
        sh("ip link delete far");
    }
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() {
    let args = Args::parse();
    std::fs::create_dir_all(&args.charts).unwrap();
    work::serve();
    let works = || work::WORKS.iter().filter(|work| work.name.contains(&args.only));
    for section in
        Section::value_variants().iter().filter(|section| args.sections.is_empty() || args.sections.contains(section))
    {
        match section {
            Section::Cost => cost::report(works(), &args.peer, args.rounds),
            Section::Hooks => hooks::report(works()),
            Section::Idle => idle::report(),
            Section::Loss => loss::report(&args.charts),
            Section::Calibrate => loss::check_calibration(),
            Section::BackEnd => back_end::report_cost(&args.only, &args.charts),
            Section::Replay => back_end::report_replay(),
            Section::Delay => back_end::report_delay(),
            Section::Analysis => back_end::report_analysis(&args.only),
            Section::Detect => detect::report(),
            Section::Search => search::report(&args.only, args.rounds, args.keep.as_deref()),
        }
    }
}
