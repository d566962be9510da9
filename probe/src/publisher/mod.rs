//! The probe's two streams to Kafka.

mod known_brokers;
mod outbox;
mod pace;
mod queue;
mod segment;
mod spool;

use std::{marker::PhantomData, path::PathBuf, rc::Rc, time::Duration};

use anyhow::{Result, anyhow, bail};
use pidcap_kafka::{ANSWER_TIMEOUT, ClearText, KafkaArgs, say};
use pidcap_schemas::{Header, HostName, PacketBatch, ProcessBatch, Record, signature::HostKey};
use rdkafka::{
    bindings::rd_kafka_msg_partitioner_murmur2,
    producer::{BaseProducer, Producer},
};

pub use outbox::Outbox;
use queue::Deliveries;
pub use queue::SendState;
pub use spool::{Priority, Spool};

use crate::clock::MILLISECOND;

/// A batch is sent as soon as it is this large.
pub const BATCH_BYTES: usize = 512 * 1024;
/// A stream with nothing to say still reports its progress, at the first report after this long.
const HEARTBEAT_NS: u64 = 450 * MILLISECOND;

/// Brokers that have answered before are given this long at a start. After that they count as away.
const KNOWN_BROKERS_TIMEOUT: Duration = Duration::from_secs(1);

const DEFAULTS: &[(&str, &str)] = &[
    ("client.id", "pidcap-probe"),
    // The batches of one drain share a request, which is a sixth cheaper. The topics take 2 MiB.
    ("linger.ms", "1"),
    ("batch.size", "2000000"),
    ("message.max.bytes", "2000000"),
    // The kernel learns who the brokers are from our connections. Two probes beside two brokers
    // would otherwise feed on each other.
    ("enable.sparse.connections", "false"),
    ("reconnect.backoff.max.ms", "2000"),
    ("enable.metrics.push", "false"),
];
const FIXED: &[(&str, &str)] = &[
    ("enable.idempotence", "true"),
    ("acks", "all"),
    ("message.timeout.ms", "0"),
    ("delivery.timeout.ms", "0"),
    ("allow.auto.create.topics", "false"),
    // By this option bpf/tcp.h tells the Kafka connections from the probe's others.
    ("socket.keepalive.enable", "true"),
    // The streams bound their own queues.
    ("queue.buffering.max.messages", "0"),
    ("queue.buffering.max.kbytes", "2147483647"),
];

/// It lives as long as the process, since records in flight point to it.
pub struct Connection {
    /// None in a dry run.
    producer: Option<BaseProducer<Deliveries>>,
    host: HostName,
    key: Option<HostKey>,
    run: u64,
    /// Of both topics, for the whole run, so that it stays in order when partitions are added.
    partition: i32,
}

pub struct SpoolSettings {
    /// None for the default.
    pub folder: Option<PathBuf>,
    pub bytes_max: u64,
}

impl SpoolSettings {
    /// A host with no writable disk is still captured, unless the operator named a folder.
    fn open(&self, host: &HostName, run: u64) -> Result<Option<Spool>> {
        if self.bytes_max == 0 {
            return Ok(None);
        }
        let own_state = dirs::state_dir().filter(|_| !nix::unistd::geteuid().is_root());
        let default = own_state.map_or("/var/spool/pidcap".into(), |state| state.join("pidcap/spool"));
        let folder = self.folder.as_ref().unwrap_or(&default);
        Spool::open(folder, host, run, self.bytes_max).map(Some).or_else(|error| {
            let problem = format!("cannot spool to {folder:?} ({error}): give --spool a writable folder");
            if self.folder.is_some() {
                bail!(problem);
            }
            say!("pidcap-probe: {problem}, or an outage of Kafka is ridden out in memory alone");
            Ok(None)
        })
    }
}

/// As Java's client chooses for that key.
fn partition_of(host: &HostName, count: i32) -> i32 {
    let (key, none) = (host.as_str(), std::ptr::null_mut());
    // SAFETY: this partitioner reads only the key.
    unsafe { rd_kafka_msg_partitioner_murmur2(std::ptr::null(), key.as_ptr().cast(), key.len(), count, none, none) }
}

pub struct Publisher {
    connection: &'static Connection,
    pub spool: Option<Rc<Spool>>,
}

impl Publisher {
    /// Fails if these brokers have never answered, since their name may be mistyped.
    pub fn connect(kafka: &KafkaArgs, host: HostName, key: Option<HostKey>, spool: &SpoolSettings) -> Result<Self> {
        let producer: BaseProducer<Deliveries> = kafka.client(DEFAULTS, FIXED, Deliveries::default())?;
        let run = getrandom::u64().map_err(|error| anyhow!("no random numbers: {error}"))?;
        let spool = spool.open(&host, run)?;
        let last = spool.as_ref().and_then(|spool| spool.partition_at(&kafka.brokers));
        let timeout = if last.is_some() { KNOWN_BROKERS_TIMEOUT } else { ANSWER_TIMEOUT };
        let count = |topic| {
            let metadata =
                kafka.topic(producer.client(), topic, timeout, || producer.poll(Duration::from_millis(1)))?;
            Ok::<_, anyhow::Error>(metadata.topics().iter().flat_map(|topic| topic.partitions()).count() as i32)
        };
        let partition = match (count(PacketBatch::TOPIC).and_then(|one| Ok(count(ProcessBatch::TOPIC)?.min(one))), last)
        {
            // What earlier runs left must follow what they sent.
            (Ok(count), Some(last)) if last < count && spool.as_ref().is_some_and(Spool::has_inherited) => last,
            (Ok(count), _) => partition_of(&host, count.max(1)),
            (Err(error), Some(last)) if !error.is::<ClearText>() => {
                say!("pidcap-probe: {error}; spooling meanwhile");
                last
            }
            (Err(error), _) => return Err(error),
        };
        spool.iter().for_each(|spool| spool.note_partition(&kafka.brokers, partition));
        producer.context().complaints.print_as("pidcap-probe");
        let connection = Connection { producer: Some(producer), host, key, run, partition };
        Ok(Self { connection: Box::leak(Box::new(connection)), spool: spool.map(Rc::new) })
    }

    /// It counts records as delivered, and sends none.
    pub fn discarding(host: HostName) -> Self {
        let connection = Connection { producer: None, host, key: None, run: 0, partition: 0 };
        Self { connection: Box::leak(Box::new(connection)), spool: None }
    }

    pub fn stream<R: Record>(&self, priority: Priority) -> Stream<R> {
        let (connection, outbox) =
            (self.connection, Outbox::new(self.connection, R::TOPIC, priority, self.spool.clone()));
        Stream { connection, outbox, sequence: 0, complete_before_ns: 0, record: PhantomData }
    }
}

/// How far a record takes its stream.
#[derive(Clone, Copy)]
pub enum Progress {
    Unchanged,
    CompleteBefore(u64),
    Ended(u64),
}

pub struct Stream<R> {
    connection: &'static Connection,
    pub outbox: Outbox,
    sequence: u64,
    complete_before_ns: u64,
    record: PhantomData<R>,
}

impl<R: Record> Stream<R> {
    pub fn next_header(&mut self, progress: Progress) -> Option<Header> {
        self.sequence += 1;
        if let Progress::CompleteBefore(time_ns) | Progress::Ended(time_ns) = progress {
            self.complete_before_ns = time_ns;
        }
        Some(self.header(self.sequence, matches!(progress, Progress::Ended(_))))
    }

    /// That of the record that would end the stream now.
    pub fn end_header(&self) -> Option<Header> {
        Some(self.header(self.sequence + 1, true))
    }

    fn header(&self, sequence: u64, end: bool) -> Header {
        let Connection { host, run, .. } = self.connection;
        Header { host: host.to_string(), run: *run, sequence, complete_before_ns: self.complete_before_ns, end }
    }

    /// Whether a record with nothing else in it is worth sending.
    pub fn must_report(&self, progress: Progress) -> bool {
        match progress {
            Progress::Unchanged => false,
            Progress::CompleteBefore(time_ns) => time_ns >= self.complete_before_ns + HEARTBEAT_NS,
            Progress::Ended(_) => true,
        }
    }
}
