//! Asks `pidcap` about a stack's archive.

use std::process::Command;

use serde_json::Value;

use crate::{built, run, stack::Stack};

/// Its status line for one host.
#[derive(Debug)]
pub struct Status(pub Value);

fn seconds(time: &Value) -> Option<f64> {
    Some(time.as_str()?.parse::<jiff::Timestamp>().unwrap().as_duration().as_secs_f64())
}

impl Status {
    #[track_caller]
    pub fn count(&self, pointer: &str) -> usize {
        self.0.pointer(pointer).unwrap().as_u64().unwrap() as usize
    }

    pub fn lost(&self) -> usize {
        self.0["lost"].as_object().unwrap().values().map(|count| count.as_u64().unwrap() as usize).sum()
    }

    /// In seconds since 1970, each with its cause.
    pub fn gaps(&self) -> Vec<(f64, f64, &str)> {
        let gaps = self.0["gaps"].as_array().unwrap().iter();
        gaps.map(|gap| {
            (seconds(&gap["from"]).unwrap(), seconds(&gap["to"]).unwrap_or(f64::MAX), gap["cause"].as_str().unwrap())
        })
        .collect()
    }

    /// The first and the last time that it claims to cover.
    pub fn extent(&self) -> [f64; 2] {
        ["from", "to"].map(|end| seconds(&self.0[end]).unwrap())
    }
}

impl Stack {
    pub fn pidcap(&self, action: &str) -> Command {
        let mut command = Command::new(built("pidcap"));
        command.args([action, "--archive"]).arg(self.archive());
        command
    }

    /// None until something of the host is sealed.
    pub fn status(&self, host: &str) -> Option<Status> {
        let lines = run(self.pidcap("status").arg("--json"));
        let mut all = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        all.find(|status| status["host"] == host && !status["from"].is_null()).map(Status)
    }

    /// With the stack's public key and the heads in Kafka.
    pub fn verify(&self) -> Command {
        let mut command = self.pidcap("verify");
        command.args(self.get_client_arguments("reader")).arg("--trust").arg(self.folder.join("keys/signing-key.pub"));
        command
    }

    /// Its default key is made in the stack's folder.
    pub fn replay(&self) -> Command {
        let mut command = Command::new(built("pidcap"));
        command
            .arg("replay")
            .args(self.get_client_arguments("reader"))
            .env("XDG_STATE_HOME", self.folder.join("state"));
        command
    }
}
