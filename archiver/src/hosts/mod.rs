//! `pidcap hosts`: enrols and revokes the keys with which hosts sign their records.

mod register;

use std::{
    path::{Path, PathBuf},
    sync::Mutex,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use pidcap_kafka::{ANSWER_TIMEOUT, KafkaArgs};
use pidcap_schemas::{Enrolment, HostName, Record, VERSION, enrolment::Action, signature::PublicKey};
use prost::Message;
use rdkafka::{
    ClientContext,
    error::KafkaError,
    producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext},
};
use ssh_key::public::Ed25519PublicKey;

use crate::{client, out, seal::keys, text};
pub use register::Register;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Accept from these hosts only what their keys have signed
    Enrol {
        /// Lines of HOST ssh-ed25519 KEY; with --host, that host's .pub file
        file: PathBuf,
        #[arg(long, value_name = "NAME")]
        host: Option<HostName>,
        #[command(flatten)]
        kafka: KafkaArgs,
    },
    /// Accept nothing more from a host, or from one of its keys
    Revoke {
        host: HostName,
        /// Only this key, as pidcap hosts list shows it
        #[arg(long, value_name = "FINGERPRINT")]
        key: Option<String>,
        #[command(flatten)]
        kafka: KafkaArgs,
    },
    /// Set aside the records of hosts that are not enrolled
    Close(KafkaArgs),
    /// Archive hosts that are not enrolled, as unauthenticated; this is the default
    Open(KafkaArgs),
    /// Show each host with its keys
    List(KafkaArgs),
}

pub fn fingerprint(key: &PublicKey) -> String {
    keys::fingerprint(&Ed25519PublicKey(*key).into())
}

/// A key's comment is never taken for its host's name, since the host wrote it.
fn read_keys(path: &Path, host: Option<&HostName>) -> Result<Vec<(HostName, PublicKey)>> {
    let unfit = |at: String| {
        format!("cannot read keys from {path:?}{at}: give lines of HOST ssh-ed25519 KEY, or a .pub file and --host")
    };
    let read = |line: &String| {
        let words: Vec<_> = line.trim_start_matches("host key:").split_whitespace().collect();
        let (host, key) = match (host, &words[..]) {
            (Some(host), ["ssh-ed25519", key, ..]) => (host.clone(), key),
            (None, [named, "ssh-ed25519", key, ..]) => (named.parse().ok()?, key),
            _ => return None,
        };
        Some((host, ssh_key::PublicKey::from_openssh(&format!("ssh-ed25519 {key}")).ok()?.key_data().ed25519()?.0))
    };
    let lines = text::read_lines(path).with_context(|| unfit(String::new()))?;
    ensure!(!lines.is_empty(), unfit(", which is empty".into()));
    // The line itself is not shown, since the file may be the private key.
    lines
        .iter()
        .zip(1..)
        .map(|(line, number)| read(line).with_context(|| unfit(format!(" at entry {number}"))))
        .collect()
}

#[derive(Default)]
struct Failure(Mutex<Option<KafkaError>>);

impl ClientContext for Failure {}

impl ProducerContext for Failure {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        if let Err((error, _)) = result {
            *self.0.lock().expect("no holder of this lock panics") = Some(error.clone());
        }
    }
}

fn entry(action: Action, host: Option<&HostName>, key: Option<PublicKey>) -> Enrolment {
    let (host, key) =
        (host.map(HostName::to_string).unwrap_or_default(), key.map(Vec::from).unwrap_or_default().into());
    Enrolment { version: VERSION, action: action.into(), host, key }
}

/// Returns once they are in force.
fn publish(kafka: &KafkaArgs, entries: &[Enrolment]) -> Result<()> {
    client::partitions(kafka, &client::consumer(kafka)?, Enrolment::TOPIC)?;
    store_entries(kafka, entries)?;
    std::thread::sleep(Duration::from_millis(register::DELAY_MS as u64));
    Ok(())
}

/// Records in a new `pidcap.hosts` that it replaces a lost one, so that nothing takes it for "every host is admitted".
pub fn mark_recreated(kafka: &KafkaArgs) -> Result<()> {
    store_entries(kafka, &[entry(Action::Recreated, None, None)])?;
    out(format_args!("{} was missing, and the job will not run until you {}", Enrolment::TOPIC, register::REMEDY))
}

fn store_entries(kafka: &KafkaArgs, entries: &[Enrolment]) -> Result<()> {
    let fixed = [("enable.idempotence", "true"), ("queue.buffering.max.messages", "0")];
    let producer: BaseProducer<Failure> = kafka.client(&[], &fixed, Failure::default())?;
    for entry in entries {
        let value = entry.encode_to_vec();
        producer
            .send(BaseRecord::to(Enrolment::TOPIC).partition(0).key(&entry.host).payload(&value))
            .map_err(|(error, _)| error)?;
    }
    producer.flush(3 * ANSWER_TIMEOUT).map_err(|error| kafka.unreachable(&error.to_string()))?;
    if let Some(error) = producer.context().0.lock().expect("no holder of this lock panics").take() {
        bail!("cannot write to {} ({error}): use a user who may, such as the one for pidcap topics", Enrolment::TOPIC);
    }
    Ok(())
}

fn enrol(kafka: &KafkaArgs, given: &[(HostName, PublicKey)]) -> Result<()> {
    let register = Register::read_unchecked(kafka)?;
    let is_new =
        |(host, key): &&(HostName, PublicKey)| register.keys(host, i64::MAX).is_none_or(|keys| !keys.contains(key));
    let entries: Vec<_> =
        given.iter().filter(is_new).map(|(host, key)| entry(Action::Enrol, Some(host), Some(*key))).collect();
    publish(kafka, &entries)?;
    given.iter().try_for_each(|(host, key)| out(format_args!("enrolled {host} {}", fingerprint(key))))
}

fn revoke(kafka: &KafkaArgs, host: &HostName, only: Option<&str>) -> Result<()> {
    let held = Register::read_unchecked(kafka)?.keys(host, i64::MAX);
    let find = |only: &str| {
        let found = held.iter().flatten().find(|key| fingerprint(key) == only.trim()).copied();
        found.with_context(|| format!("{host} has no key {only:?}: see pidcap hosts list"))
    };
    publish(kafka, &[entry(Action::Revoke, Some(host), only.map(find).transpose()?)])?;
    match (only, held) {
        (Some(only), _) => out(format_args!("revoked {host} {}", only.trim())),
        (None, Some(_)) => out(format_args!("revoked {host}")),
        (None, None) => out(format_args!("{host} was never enrolled, and is now refused: check its spelling")),
    }
}

fn list(register: &Register) -> Result<()> {
    for host in register.hosts() {
        let keys: Vec<_> = register.keys(host, i64::MAX).iter().flatten().map(fingerprint).collect();
        out(format_args!("{host} {}", if keys.is_empty() { "revoked".to_owned() } else { keys.join(" ") }))?;
    }
    if register.is_incomplete() {
        return out(format_args!(
            "# {} was recreated, and no host is archived: {}",
            Enrolment::TOPIC,
            register::REMEDY
        ));
    }
    out(others(register.is_closed(i64::MAX)))
}

fn others(is_closed: bool) -> &'static str {
    if is_closed { "# other hosts are set aside" } else { "# other hosts are archived as unauthenticated" }
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Enrol { file, host, kafka } => enrol(&kafka, &read_keys(&file, host.as_ref())?),
        Command::Revoke { host, key, kafka } => revoke(&kafka, &host, key.as_deref()),
        Command::Close(kafka) => publish(&kafka, &[entry(Action::Close, None, None)]).and_then(|()| out(others(true))),
        Command::Open(kafka) => publish(&kafka, &[entry(Action::Open, None, None)]).and_then(|()| out(others(false))),
        Command::List(kafka) => list(&Register::read_unchecked(&kafka)?),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, host: Option<&str>) -> Result<Vec<(HostName, PublicKey)>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        read_keys(file.path(), host.map(|host| host.parse().unwrap()).as_ref())
    }

    #[test]
    fn keys_read_the_same_however_they_were_saved_and_a_host_cannot_name_itself() {
        let key = ssh_key::PublicKey::from(Ed25519PublicKey([7; 32])).to_openssh().unwrap();
        let expected = vec![("web".parse().unwrap(), [7; 32])];
        for text in [
            format!("web {key}"),
            format!("\u{feff}# keys\r\n\r\n web\t{key} note\r\n"),
            format!("host key: web {key}\n"),
        ] {
            assert_eq!(read(&text, None).unwrap(), expected, "{text:?}");
        }
        assert_eq!(read(&format!("{key} db\n"), Some("web")).unwrap(), expected);
        assert!(read(&format!("{key} db"), None).is_err() && read(&format!("db {key}"), Some("web")).is_err());
        assert!(!format!("{:#}", read("secret", None).unwrap_err()).contains("secret") && read("", None).is_err());
    }
}
