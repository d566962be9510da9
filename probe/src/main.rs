//! `pidcap-probe`: captures packets and process facts, and publishes them to Kafka.

mod args;
mod calibrate;
mod capture;
mod check;
mod clock;
mod estimate;
mod facts;
mod feedback;
mod filter;
mod host_key;
mod import;
mod interfaces;
mod kernel;
mod metrics;
mod packets;
mod policy;
mod publisher;
mod stack_marker;
mod wakeups;

use std::process::ExitCode;

use anyhow::anyhow;
use clap::{CommandFactory, Parser};
use pidcap_kafka::say;

fn main() -> ExitCode {
    let args = args::Args::parse();
    let outcome = match &args.write_manual {
        Some(share) => pidcap_service::manual::write(args::Args::command(), share),
        None if args.write.is_some() => Err(anyhow!(
            "-w is not supported, since the probe only publishes to Kafka: to write a file, run sudo pidcap capture -w FILE"
        )),
        None if args.list_interfaces => interfaces::print_list(),
        None if let Some(file) = &args.read => import::run(&args, file),
        None if args.calibrate => calibrate::run(&args),
        None if args.check => check::run(&args),
        None => capture::run(&args, args.kafka.as_ref().filter(|_| args.dry_run.is_none())),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            say!("pidcap-probe: {error:#}");
            ExitCode::FAILURE
        }
    }
}
