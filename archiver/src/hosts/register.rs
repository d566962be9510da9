//! Which keys each host has had, and when. The enricher's `Register` is the one that decides what is archived.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use pidcap_kafka::KafkaArgs;
use pidcap_schemas::{
    Enrolment, HostName, Record,
    enrolment::Action,
    signature::{self, PublicKey},
};

use crate::client::{self, Fetched};

/// See hosts.proto.
pub const DELAY_MS: i64 = 6000;

/// What to do once the topic's entries are lost.
pub const REMEDY: &str = "enrol and revoke the hosts again, then run pidcap hosts close or pidcap hosts open";

/// Each list is in the topic's order, with the times from which its entries are in force.
#[derive(Default)]
pub struct Register {
    hosts: BTreeMap<HostName, Vec<(i64, Action, Option<PublicKey>)>>,
    closed: Vec<(i64, bool)>,
    is_recreated: bool,
}

impl Register {
    /// For judging records. Fails if the topic is missing or incomplete, since revoked hosts would be admitted.
    pub fn read(kafka: &KafkaArgs) -> Result<Self> {
        let register = Self::read_unchecked(kafka)?;
        ensure!(
            !register.is_incomplete(),
            "{} was recreated, so revoked hosts are unknown: {REMEDY}",
            Enrolment::TOPIC
        );
        Ok(register)
    }

    /// For listing and changing entries. Fails if the topic is missing.
    pub(super) fn read_unchecked(kafka: &KafkaArgs) -> Result<Self> {
        let mut register = Self::default();
        client::read_topic(kafka, Enrolment::TOPIC, |record| {
            if let (0, Ok(entry)) = (record.partition, Enrolment::read(record.value)) {
                register.add(&entry, record.appended_ms);
            }
        })?;
        Ok(register)
    }

    /// Whether entries were lost, and no administrator has yet declared the new ones complete.
    pub(super) fn is_incomplete(&self) -> bool {
        self.is_recreated && self.closed.is_empty()
    }

    fn add(&mut self, entry: &Enrolment, appended_ms: i64) {
        let from_ms = appended_ms + DELAY_MS;
        match (entry.action(), entry.host.parse()) {
            (action @ (Action::Enrol | Action::Revoke), Ok(host)) => {
                self.hosts.entry(host).or_default().push((from_ms, action, entry.key[..].try_into().ok()));
            }
            (action @ (Action::Close | Action::Open), _) => self.closed.push((from_ms, action == Action::Close)),
            (Action::Recreated, _) => self.is_recreated = true,
            _ => {}
        }
    }

    pub fn hosts(&self) -> impl Iterator<Item = &HostName> {
        self.hosts.keys()
    }

    pub fn is_closed(&self, time_ms: i64) -> bool {
        self.closed.iter().rfind(|(from_ms, _)| *from_ms <= time_ms).is_some_and(|(_, closed)| *closed)
    }

    /// None if the host had never been enrolled or revoked by then.
    pub fn keys(&self, host: &HostName, time_ms: i64) -> Option<BTreeSet<PublicKey>> {
        let mut keys = None;
        for (_, action, key) in self.hosts.get(host)?.iter().filter(|(from_ms, ..)| *from_ms <= time_ms) {
            let keys: &mut BTreeSet<_> = keys.get_or_insert_default();
            match action {
                Action::Enrol => keys.extend(key),
                _ => keys.retain(|held| key.is_some_and(|key| key != *held)),
            }
        }
        keys
    }

    /// For a record that is no cut.
    pub fn admits(&self, host: &HostName, topic: &str, record: &Fetched) -> bool {
        let restored_ms = self.closed.first().filter(|_| self.is_recreated).map(|(from_ms, _)| *from_ms);
        let time_ms = record.appended_ms.max(restored_ms.unwrap_or(i64::MIN));
        match self.keys(host, time_ms) {
            Some(keys) => signature::signer(topic, &record.value).is_some_and(|key| keys.contains(&key)),
            None => !self.is_closed(time_ms),
        }
    }
}

#[cfg(test)]
mod tests {
    use pidcap_schemas::signature::HostKey;

    use super::*;

    /// The enricher's tests go through the same cases.
    #[test]
    fn the_shared_cases_are_judged_as_they_say() {
        check_cases("../schemas/vectors/enrolments.txt");
        check_cases("../schemas/vectors/enrolments-recreated.txt");
    }

    fn check_cases(path: &str) {
        let (mut register, key) = (Register::default(), |seed: &str| Some(HostKey::new(&[seed.parse().ok()?; 32])));
        for line in crate::text::read_lines(path.as_ref()).unwrap() {
            let [time_ms, word, host, seed] = line.split_whitespace().collect::<Vec<_>>()[..] else { panic!("{line}") };
            let appended_ms = time_ms.parse().unwrap();
            if let Some(action) = Action::from_str_name(&format!("ACTION_{word}")) {
                let key = key(seed).map(|key| key.public().to_vec()).unwrap_or_default().into();
                register.add(&Enrolment { version: 1, action: action.into(), host: host.into(), key }, appended_ms);
                continue;
            }
            let mut value = b"record".to_vec();
            key(seed).iter().for_each(|key| key.sign("topic", &mut value));
            let record = Fetched { partition: 0, offset: 0, appended_ms, value: value.into() };
            assert_eq!(register.admits(&host.parse().unwrap(), "topic", &record), word != "refused", "{line}");
        }
    }
}
