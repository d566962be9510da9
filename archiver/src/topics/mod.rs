//! `pidcap topics`: makes the topics and their ACLs what pidcap needs, or says how they differ.

mod access;
mod acl;
mod settings;

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use futures_executor::block_on;
use jiff::SignedDuration;
use pidcap_kafka::{ANSWER_TIMEOUT, KafkaArgs};
use pidcap_schemas::{Attribution, ChainHead, Enrolment, PacketBatch, ProcessBatch, Record};
use rdkafka::{
    admin::{AdminClient, AdminOptions, NewPartitions, NewTopic, TopicReplication, TopicResult},
    client::DefaultClientContext,
    error::RDKafkaErrorCode,
};

use crate::{
    client::{self, Consumer},
    out,
};
pub use settings::retention_of;

/// A run's records have one partition number in these. So they grow in this order, the last to be written first.
const STREAMS: [&str; 3] = [Attribution::TOPIC, ProcessBatch::TOPIC, PacketBatch::TOPIC];
/// These two are JSON, for others to read.
pub const CONNECTIONS: &str = "pidcap.connections";
const ALERTS: &str = "pidcap.alerts";
const TOPICS: [&str; 7] = [STREAMS[0], STREAMS[1], STREAMS[2], ChainHead::TOPIC, Enrolment::TOPIC, CONNECTIONS, ALERTS];
const PARTITIONS: usize = 12;
const REPLICATION: usize = 3;
const VISIBILITY_POLL_INTERVAL: Duration = Duration::from_millis(10);

pub type Admin = AdminClient<DefaultClientContext>;

#[derive(clap::Args)]
pub struct Args {
    /// Change nothing, and exit 1 if anything would change
    #[arg(long)]
    check: bool,
    /// At least this many; topics that have fewer grow [default for new topics: 12]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    partitions: Option<u16>,
    /// Copies of each partition [default for new topics: 3]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    replication: Option<u16>,
    /// How long Kafka keeps packets, facts and attributions [default for new topics: 7d]
    #[arg(long, value_name = "AGE", value_parser = crate::times::age)]
    retention: Option<SignedDuration>,
    #[command(flatten)]
    users: access::Users,
    #[command(flatten)]
    kafka: KafkaArgs,
}

#[derive(Clone, Copy)]
struct Shape {
    partitions: usize,
    replication: usize,
}

struct Review {
    may_change: bool,
    faults: usize,
}

impl Review {
    /// `deed` continues "will".
    fn change(&mut self, deed: String, make: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.may_change {
            make().and_then(|()| out(format_args!("done: {deed}")))
        } else {
            self.fault(format!("to do: {deed}"))
        }
    }

    fn fault(&mut self, line: String) -> Result<()> {
        self.faults += 1;
        out(line)
    }
}

pub fn admin(kafka: &KafkaArgs) -> Result<Admin> {
    kafka.client(&[], &[], DefaultClientContext)
}

pub fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(2 * ANSWER_TIMEOUT)).operation_timeout(Some(ANSWER_TIMEOUT))
}

fn all_done(outcomes: Vec<TopicResult>, verb: &str) -> Result<()> {
    match outcomes.into_iter().find_map(Result::err) {
        Some((name, error)) => {
            bail!("cannot {verb} {name} ({error}): check --replication, and that this user may {verb} it")
        }
        None => Ok(()),
    }
}

fn shapes(kafka: &KafkaArgs, consumer: &Consumer) -> Result<Vec<Option<Shape>>> {
    let shape = |topic| {
        Ok(client::metadata_if_present(kafka, consumer, topic)?.map(|metadata| {
            let partitions = || metadata.topics().iter().flat_map(|topic| topic.partitions());
            let replication = partitions().map(|partition| partition.replicas().len()).min().unwrap_or_default();
            Shape { partitions: partitions().count(), replication }
        }))
    };
    TOPICS.into_iter().map(shape).collect()
}

fn create(admin: &Admin, name: &str, shape: Shape, retention: Option<SignedDuration>) -> Result<()> {
    let mut settings = settings::for_new(name, shape.replication, retention);
    loop {
        let topic = NewTopic::new(name, shape.partitions as i32, TopicReplication::Fixed(shape.replication as i32));
        let topic = settings.iter().fold(topic, |topic, (key, value)| topic.set(key, value));
        let outcomes = block_on(admin.create_topics([&topic], &options()))?;
        let is_unknown = matches!(outcomes[..], [Err((_, RDKafkaErrorCode::InvalidConfig))]);
        if !is_unknown || settings.remove(settings::ONLY_ON_NEW_BROKERS).is_none() {
            return all_done(outcomes, "create");
        }
    }
}

/// A broker learns of a new topic a moment after the controller has created it.
fn wait_until_visible(kafka: &KafkaArgs, consumer: &Consumer, name: &str) -> Result<()> {
    let began = Instant::now();
    loop {
        match client::partitions(kafka, consumer, name) {
            Err(_) if began.elapsed() < ANSWER_TIMEOUT => std::thread::sleep(VISIBILITY_POLL_INTERVAL),
            outcome => return outcome.map(drop),
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let consumer = client::consumer(&args.kafka)?;
    let (found, admin) = (shapes(&args.kafka, &consumer)?, admin(&args.kafka)?);
    let most = found[..STREAMS.len()].iter().flatten().map(|shape| shape.partitions).max();
    let partitions = most.max(args.partitions.map(usize::from)).unwrap_or(PARTITIONS);
    let replication = args.replication.map(usize::from);
    let new_replication =
        replication.or(found.iter().flatten().map(|shape| shape.replication).max()).unwrap_or(REPLICATION);
    let mut review = Review { may_change: !args.check, faults: 0 };
    // The hosts topic comes first, so that an interrupted first run does not look like its deletion.
    let mut topics: Vec<_> = TOPICS.into_iter().zip(&found).collect();
    topics.sort_by_key(|(name, _)| *name != Enrolment::TOPIC);
    for (name, shape) in topics {
        let is_stream = STREAMS.contains(&name);
        let Some(shape) = shape else {
            let shape = Shape {
                partitions: if is_stream || name == CONNECTIONS { partitions } else { 1 },
                replication: new_replication,
            };
            let deed = format!("create {name}, with partitions {} and replication {new_replication}", shape.partitions);
            review.change(deed, || {
                create(&admin, name, shape, args.retention)?;
                wait_until_visible(&args.kafka, &consumer, name)
            })?;
            // The streams are created after it, so it has been deleted.
            if name == Enrolment::TOPIC && most.is_some() && !args.check {
                crate::hosts::mark_recreated(&args.kafka)?;
            }
            continue;
        };
        out(format_args!("{name} has partitions {} and replication {}", shape.partitions, shape.replication))?;
        if is_stream && shape.partitions < partitions {
            let grow = || block_on(admin.create_partitions([&NewPartitions::new(name, partitions)], &options()));
            review.change(format!("grow {name} to {partitions} partitions"), || all_done(grow()?, "alter"))?;
        }
        if name == Enrolment::TOPIC && shape.partitions > 1 {
            out(format_args!("only the first partition of {name} is used"))?;
        }
        if let Some(wanted) = replication.filter(|&wanted| shape.replication < wanted) {
            review.fault(format!("to do by hand: give {name} {wanted} replicas, with kafka-reassign-partitions"))?;
        }
        settings::review(&admin, name, shape.replication, args.retention, &mut review)?;
    }
    args.users.review(&admin, &mut review)?;
    if found[..STREAMS.len()].iter().all(Option::is_some) {
        // An administrator need not be allowed to read records.
        crate::replay::describe_reach(&args.kafka).ok().flatten().map(out).transpose()?;
    }
    ensure!(
        review.faults == 0,
        "the topics are not as pidcap needs them: see the {} lines of \"to do\"",
        review.faults
    );
    Ok(())
}
