//! The topics' settings: those that evidence needs, and those that a new topic merely starts with.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use futures_executor::block_on;
use jiff::SignedDuration;
use pidcap_kafka::{GRANT, KafkaArgs};
use pidcap_schemas::{Attribution, ChainHead, Enrolment, Record};
use rdkafka::admin::{AlterConfig, ConfigEntry, ConfigSource, ResourceSpecifier};

use super::{Admin, Review, STREAMS, options};

type Settings = BTreeMap<String, String>;

const WEEK_MS: &str = "604800000";
pub const ONLY_ON_NEW_BROKERS: &str = "max.decompressed.message.bytes";
/// More than is needed does no harm.
const LOWER_BOUNDS: [&str; 3] = ["max.message.bytes", "segment.bytes", "min.insync.replicas"];

fn settings<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Settings {
    pairs.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}

fn needed(topic: &str, replication: usize, retention: Option<SignedDuration>) -> Settings {
    let own: &[_] = match topic {
        // A host's latest head never expires.
        ChainHead::TOPIC => &[("cleanup.policy", "compact")],
        // A replay judges records by the enrolments of their time.
        Enrolment::TOPIC => &[("retention.ms", "-1"), ("retention.bytes", "-1")],
        // A record must also fit in a segment.
        Attribution::TOPIC => &[("max.message.bytes", "67108864"), ("segment.bytes", "67108864")],
        // Or one host's record could unpack to more than the job's memory.
        _ => &[("max.message.bytes", "2097152"), (ONLY_ON_NEW_BROKERS, "2097152")],
    };
    let retention_ms = retention.filter(|_| STREAMS.contains(&topic)).map(|age| age.as_millis().to_string());
    let common = [
        ("cleanup.policy", "delete"),
        // A host's clock must decide neither when records expire nor which keys are in force.
        ("message.timestamp.type", "LogAppendTime"),
        ("unclean.leader.election.enable", "false"),
        ("min.insync.replicas", if replication > 1 { "2" } else { "1" }),
    ];
    settings(
        common.into_iter().chain(own.iter().copied()).chain(retention_ms.as_deref().map(|ms| ("retention.ms", ms))),
    )
}

pub fn for_new(topic: &str, replication: usize, retention: Option<SignedDuration>) -> Settings {
    let mut all = settings([
        ("min.compaction.lag.ms", WEEK_MS),
        ("retention.ms", WEEK_MS),
        ("retention.bytes", "-1"),
        ("segment.ms", if topic == Enrolment::TOPIC { WEEK_MS } else { "3600000" }),
        ("compression.type", "producer"),
    ]);
    all.extend(needed(topic, replication, retention));
    all
}

fn describe(admin: &Admin, topic: &str) -> Result<Vec<ConfigEntry>> {
    let described = block_on(admin.describe_configs([&ResourceSpecifier::Topic(topic)], &options()))?;
    let entries: Vec<_> = described.into_iter().flatten().flat_map(|resource| resource.entries).collect();
    ensure!(!entries.is_empty(), "Kafka denies this user the settings of {topic}: {GRANT}");
    Ok(entries)
}

fn value_of<'a>(entries: &'a [ConfigEntry], key: &str) -> Option<&'a str> {
    entries.iter().find(|entry| entry.name == key)?.value.as_deref()
}

/// None if it keeps records for ever.
pub fn retention_of(kafka: &KafkaArgs, topic: &str) -> Result<Option<SignedDuration>> {
    let entries = describe(&super::admin(kafka)?, topic)?;
    let ms: i64 = value_of(&entries, "retention.ms").context("Kafka states no retention")?.parse()?;
    Ok((ms >= 0).then(|| SignedDuration::from_millis(ms)))
}

pub(super) fn review(
    admin: &Admin,
    topic: &str,
    replication: usize,
    retention: Option<SignedDuration>,
    review: &mut Review,
) -> Result<()> {
    let (entries, mut changes) = (describe(admin, topic)?, needed(topic, replication, retention));
    changes.retain(|key, needed| match value_of(&entries, key) {
        Some(found) if LOWER_BOUNDS.contains(&&**key) => found.parse::<u64>().ok() < needed.parse().ok(),
        None => key != ONLY_ON_NEW_BROKERS,
        found => found != Some(needed),
    });
    if changes.is_empty() {
        return Ok(());
    }
    let listed: Vec<_> = changes.iter().map(|(key, value)| format!("{key}={value}")).collect();
    review.change(format!("set {} on {topic}", listed.join(", ")), || {
        // The request replaces all of the topic's own settings.
        let own = entries.iter().filter(|entry| entry.source == ConfigSource::DynamicTopic);
        let mut all = settings(own.filter_map(|entry| Some((&*entry.name, entry.value.as_deref()?))));
        all.extend(changes);
        let request = AlterConfig::new(ResourceSpecifier::Topic(topic));
        let request = all.iter().fold(request, |request, (key, value)| request.set(key, value));
        block_on(admin.alter_configs([&request], &options()))?.into_iter().try_for_each(|outcome| {
            outcome.map(drop).map_err(|(_, error)| anyhow!("cannot alter {topic} ({error}): use a user who may"))
        })
    })
}
