//! Runs the Flink job over a plan's spans, and reads its attributions from a pipe.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Read},
    path::PathBuf,
    process::{Child, ChildStdout, Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use pidcap_kafka::KafkaArgs;
use pidcap_schemas::HostName;
use tempfile::TempDir;

use super::plan::Span;
use crate::{disk, embedded};

#[derive(clap::Args)]
#[command(next_help_heading = "Flink")]
pub struct JobArgs {
    /// How many of the job's tasks run side by side
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=128))]
    parallelism: u16,
    /// A file of properties for the job's Kafka client, which is Java's [default: the login in -F and -X]
    #[arg(long, value_name = "FILE")]
    job_config: Option<PathBuf>,
    /// The script that starts the job [default: the one that was installed or built with pidcap]
    #[arg(long, value_name = "FILE")]
    job: Option<PathBuf>,
}

pub struct Job {
    child: Child,
    attributions: BufReader<ChildStdout>,
    scratch: TempDir,
}

impl Job {
    pub fn start(args: &JobArgs, kafka: &KafkaArgs, only: Option<&HostName>, spans: &[Span]) -> Result<Self> {
        let script = args.job.clone().map_or_else(|| embedded::find_script("job"), Ok)?;
        let scratch = disk::create_private_temporary_directory(&std::env::temp_dir())?;
        let login_file = scratch.path().join("login.properties");
        kafka.write_login(File::create(&login_file)?)?;
        let mut command = Command::new(&script);
        command.arg(scratch.path()).args(["--brokers", &kafka.brokers, "-Drestart-strategy.type=none"]);
        command.args(kafka.security.as_arguments());
        command.arg(format!("-Dparallelism.default={}", args.parallelism));
        for Span { topic, partition, offsets } in spans {
            command.arg(format!("--replay={topic}:{partition}:{}:{}", offsets.start, offsets.end));
        }
        command.args(only.map(|host| format!("--host={host}")));
        command.arg("-F").arg(args.job_config.as_ref().unwrap_or(&login_file));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(File::create(scratch.path().join("log"))?);
        let mut child =
            command.spawn().with_context(|| format!("cannot run {script:?}: give --job the script deploy/job"))?;
        let attributions = BufReader::with_capacity(1 << 16, child.stdout.take().expect("it is piped"));
        Ok(Self { child, attributions, scratch })
    }

    /// None once the job has ended well.
    pub fn next_attribution(&mut self) -> Result<Option<Bytes>> {
        if !self.attributions.fill_buf()?.is_empty() {
            let (mut length, mut record) = ([0; 4], Vec::new());
            if self.attributions.read_exact(&mut length).is_ok() {
                let length = u64::from(u32::from_le_bytes(length));
                if self.attributions.by_ref().take(length).read_to_end(&mut record)? as u64 == length {
                    return Ok(Some(record.into()));
                }
            }
        }
        let status = self.child.wait()?;
        let log = String::from_utf8_lossy(&fs::read(self.scratch.path().join("log"))?).into_owned();
        if let Some(explained) = log.lines().find_map(|line| line.strip_prefix("pidcap-enricher: ")) {
            bail!("the Flink job cannot start: {explained}");
        }
        let cause = log.lines().rfind(|line| line.starts_with("Caused by")).or(log.lines().last()).unwrap_or_default();
        ensure!(status.success(), "the Flink job failed ({status}: {cause}): check --job-config, and that Kafka is up");
        Ok(None)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _it_has_ended = self.child.kill().and_then(|()| self.child.wait());
    }
}
