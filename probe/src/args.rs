//! The command line.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use bytesize::ByteSize;
use pidcap_kafka::KafkaArgs;
use pidcap_schemas::{HostName, packet::CAPTURED_BYTES_MAX};
use pidcap_service::monitor::MonitorArgs;

use crate::publisher::SpoolSettings;

/// It must hold what is in memory when an outage begins.
const SPOOL_SIZE_MIN: ByteSize = ByteSize::mib(64);

fn spool_size(text: &str) -> Result<u64, String> {
    match text.parse::<ByteSize>() {
        Ok(size) if size.0 == 0 || size >= SPOOL_SIZE_MIN => Ok(size.0),
        _ => Err(format!("give a size such as 2GiB, at least {SPOOL_SIZE_MIN}, or 0 for no spool")),
    }
}

fn rate(text: &str) -> Result<u64, String> {
    let size = text.trim().trim_end_matches("/s");
    // Networks are measured in bits, and this would pass for bytes.
    let may_be_bits = size.ends_with('b') && size.contains(char::is_uppercase);
    let rate = size.parse::<ByteSize>().ok().filter(|rate| (1..1 << 50).contains(&rate.0) && !may_be_bits);
    rate.map(|rate| rate.0).ok_or_else(|| "give bytes a second, not bits, such as 10MB".to_owned())
}

/// Captures packets with the processes that send and receive them, and publishes both to Kafka.
#[derive(clap::Parser)]
#[command(version, mut_arg("brokers", |arg| arg.required(false).required_unless_present_any(["check", "calibrate", "dry_run", "list_interfaces", "write", "write_manual"])))]
pub struct Args {
    /// This host's name in the archive [default: its host name, or "imported" with -r]
    #[arg(long, value_name = "NAME")]
    host: Option<String>,

    /// Sign every record with this Ed25519 key; made if it is missing
    #[arg(long, value_name = "FILE", overrides_with = "host_key")]
    pub host_key: Option<PathBuf>,

    /// Capture only on this interface, by name or by its number in -D; may be repeated [default: any]
    #[arg(short, long = "interface", value_name = "IFACE")]
    pub interfaces: Vec<String>,

    /// List the interfaces, numbered, and exit
    #[arg(short = 'D', long)]
    pub list_interfaces: bool,

    /// Stop after this many packets
    #[arg(short, long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..),
          conflicts_with = "calibrate")]
    pub count: Option<u64>,

    /// tcpdump's option, accepted only to name the command that has it
    #[arg(short, value_name = "FILE", hide = true)]
    pub write: Option<PathBuf>,

    /// Publish this pcap or pcapng file instead of capturing, and exit; - for standard input
    #[arg(short, long, value_name = "FILE",
          conflicts_with_all = ["interfaces", "policy", "max_rate", "check", "calibrate", "dry_run"])]
    pub read: Option<PathBuf>,

    /// Bytes to keep of each packet; 0 means the default
    #[arg(short, long = "snapshot-length", value_name = "SNAPLEN", default_value_t = CAPTURED_BYTES_MAX as u32,
          value_parser = clap::value_parser!(u32).range(0..=CAPTURED_BYTES_MAX as i64))]
    snaplen: u32,

    /// Size of the kernel's packet buffer, rounded up to a power of two
    #[arg(short = 'B', long = "buffer-size", value_name = "KiB", default_value_t = 32 * 1024,
          value_parser = clap::value_parser!(u32).range(1..=2 * 1024 * 1024))]
    buffer_kib: u32,

    /// Rules for how much of which packets to keep; read again on SIGHUP
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,

    /// Above this many bytes a second, such as 10MB, keep only headers
    #[arg(long, value_name = "BYTES", value_parser = rate)]
    pub max_rate: Option<u64>,

    /// Where to keep records while Kafka is away [default: /var/spool/pidcap]
    #[arg(long, value_name = "DIR", overrides_with = "spool")]
    pub spool: Option<PathBuf>,

    /// The most that the spool may hold; 0 for no spool
    #[arg(long, value_name = "BYTES", default_value = "1GiB", value_parser = spool_size)]
    spool_size: u64,

    /// Publish passwords and tokens in process arguments instead of masking them
    #[arg(long)]
    pub no_mask: bool,

    /// Report what this host supports, check the policy and expression, and exit
    #[arg(long)]
    pub check: bool,

    /// Measure, in namespaces of its own, what this host would lose with these -B and -s, and exit
    #[arg(long, conflicts_with = "check")]
    pub calibrate: bool,

    /// Capture for this long without sending anything, estimate the GB a day, and exit [default: 60]
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, require_equals = true, default_missing_value = "60",
          value_parser = clap::value_parser!(u32).range(1..), conflicts_with_all = ["check", "calibrate"])]
    pub dry_run: Option<u32>,

    /// Write the man page and completions under this folder, for packaging
    #[arg(long, value_name = "SHARE", hide = true)]
    pub write_manual: Option<PathBuf>,

    #[command(flatten)]
    pub monitor: MonitorArgs,

    /// A tcpdump filter expression
    #[arg(value_name = "EXPRESSION")]
    expression: Vec<String>,

    #[command(flatten)]
    pub kafka: Option<KafkaArgs>,
}

impl Args {
    pub fn host(&self) -> Result<HostName> {
        let name = match &self.host {
            Some(name) => name.clone(),
            // A file must not pass for what this machine has captured.
            None if self.read.is_some() => "imported".to_owned(),
            None => nix::unistd::gethostname()?.to_string_lossy().into_owned(),
        };
        name.parse().map_err(|error| anyhow!("{error}, and give it with --host"))
    }

    pub fn snaplen(&self) -> u32 {
        if self.snaplen == 0 { CAPTURED_BYTES_MAX as u32 } else { self.snaplen }
    }

    pub fn ring_bytes(&self) -> u32 {
        (self.buffer_kib * 1024).next_power_of_two().max(procfs::page_size() as u32)
    }

    pub fn spool_settings(&self) -> SpoolSettings {
        SpoolSettings { folder: self.spool.clone(), bytes_max: self.spool_size }
    }

    pub fn expression(&self) -> String {
        self.expression.join(" ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_read_as_typed_and_never_taken_for_bits() {
        for text in ["10MB", "10 MB/s", "10mb", "10M", "10000000"] {
            assert_eq!(rate(text), Ok(10_000_000), "{text}");
        }
        for text in ["10Mb", "10Mb/s", "10Mbit", "10mbps", "0", ""] {
            assert!(rate(text).is_err(), "{text}");
        }
    }
}
