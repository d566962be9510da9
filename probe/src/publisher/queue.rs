//! One topic's records in memory, each kept until Kafka has taken it.

use std::{
    collections::VecDeque,
    ffi::CString,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use pidcap_kafka::Complaints;
use rdkafka::{
    ClientContext, IntoOpaque, bindings as sys,
    error::KafkaError,
    producer::{DeliveryResult, Producer, ProducerContext},
};

use super::{BATCH_BYTES, Connection};

/// With five unanswered records on a partition and more waiting, librdkafka spins until one is answered.
/// A slow broker would cost the host a whole core, so the rest wait here.
const IN_FLIGHT_MAX: usize = 4;

/// What one drain of the ring fills, and what is still in flight then.
const SPARE_MAX: usize = 12;

struct Topic(*mut sys::rd_kafka_topic_t);

// SAFETY: librdkafka's handles may be used from any thread.
unsafe impl Send for Topic {}
// SAFETY: as above.
unsafe impl Sync for Topic {}

pub struct Queue {
    connection: &'static Connection,
    name: &'static str,
    topic: Option<Topic>,
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    /// The first few are in flight.
    pub records: VecDeque<Vec<u8>>,
    in_flight: usize,
    /// If set, no more than this many records are handed over, counting from the first of the run.
    send_limit: Option<u64>,
    pub bytes: usize,
    pub delivered: u64,
    pub delivered_bytes: u64,
    /// Since the last delivery, or since there was something to deliver.
    waiting_since: Option<Instant>,
    /// The buffers of delivered batches, to be filled again without faulting their pages in.
    pub spare: Vec<Vec<u8>>,
    pub refusal: Option<KafkaError>,
}

#[derive(Clone, Copy, Default)]
pub struct SendState {
    pub delivered_count: u64,
    pub delivered_bytes: u64,
    pub in_flight_count: u64,
    /// In memory, and not yet handed over.
    pub waiting_count: u64,
}

impl State {
    pub fn get_send_state(&self) -> SendState {
        SendState {
            delivered_count: self.delivered,
            delivered_bytes: self.delivered_bytes,
            in_flight_count: self.in_flight as u64,
            waiting_count: (self.records.len() - self.in_flight) as u64,
        }
    }

    fn pass_first(&mut self) {
        let record = self.records.pop_front().expect("records are delivered in order");
        self.delivered += 1;
        self.delivered_bytes += record.len() as u64;
        self.bytes -= record.len();
        self.waiting_since = (!self.records.is_empty()).then(Instant::now);
        if record.capacity() >= BATCH_BYTES && self.spare.len() < SPARE_MAX {
            self.spare.push(record);
        }
    }

    pub fn has_more_than_is_in_flight(&self) -> bool {
        self.records.len() > self.in_flight
    }

    pub fn stalled_for(&self) -> Duration {
        self.waiting_since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

impl Queue {
    pub fn new(connection: &'static Connection, topic: &'static str) -> Arc<Self> {
        let name = CString::new(topic).expect("a topic's name has no NUL");
        let handle = connection.producer.as_ref().map(|producer| {
            // SAFETY: the client lives as long as the process, and copies the name.
            let handle =
                unsafe { sys::rd_kafka_topic_new(producer.client().native_ptr(), name.as_ptr(), std::ptr::null_mut()) };
            assert!(!handle.is_null(), "the topic's name and settings are sound");
            Topic(handle)
        });
        Arc::new(Self { connection, name: topic, topic: handle, state: Mutex::default() })
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder of this lock panics")
    }

    /// We do it ourselves: a thread for that would be woken for every record.
    pub fn take_in_deliveries(&self) {
        let Some(producer) = &self.connection.producer else { return };
        let (events, mut served) = (|| producer.context().events.load(Relaxed), None);
        // Each call serves one event, and both topics' come through it.
        while served.replace(events()) != Some(events()) {
            producer.poll(Duration::ZERO);
        }
    }

    /// Signed only now, so that what has waited in the spool bears the key that is enrolled today.
    pub fn push(self: &Arc<Self>, mut record: Vec<u8>) {
        self.connection.key.iter().for_each(|key| key.sign(self.name, &mut record));
        let mut state = self.lock();
        state.bytes += record.len();
        state.records.push_back(record);
        state.waiting_since.get_or_insert_with(Instant::now);
        self.hand_over(&mut state);
    }

    pub fn set_send_limit(self: &Arc<Self>, send_limit: Option<u64>) {
        let mut state = self.lock();
        state.send_limit = send_limit;
        for _ in 0..state.records.len().min(IN_FLIGHT_MAX) {
            self.hand_over(&mut state);
        }
    }

    /// Through the C interface, since the Rust one always has the record copied.
    fn hand_over(self: &Arc<Self>, state: &mut State) {
        let Some(topic) = &self.topic else { return state.pass_first() };
        let is_allowed = state.send_limit.is_none_or(|limit| state.delivered + (state.in_flight as u64) < limit);
        if is_allowed && state.in_flight < IN_FLIGHT_MAX.min(state.records.len()) {
            let (record, key) = (&state.records[state.in_flight], self.connection.host.as_str());
            // SAFETY: librdkafka copies the key, and only reads the record. That stays as it is until its delivery is
            // reported, in a queue which the opaque pointer keeps alive.
            let error = unsafe {
                let (partition, value, queue) =
                    (self.connection.partition, record.as_ptr().cast_mut(), self.clone().into_ptr());
                let status = sys::rd_kafka_produce(
                    topic.0,
                    partition,
                    0,
                    value.cast(),
                    record.len(),
                    key.as_ptr().cast(),
                    key.len(),
                    queue,
                );
                (status != 0).then(|| sys::rd_kafka_last_error())
            };
            state.in_flight += 1;
            state.refusal = state.refusal.take().or(error.map(|code| KafkaError::MessageProduction(code.into())));
        }
    }
}

#[derive(Default)]
pub struct Deliveries {
    pub complaints: Complaints,
    events: AtomicU64,
}

impl AsRef<Complaints> for Deliveries {
    fn as_ref(&self) -> &Complaints {
        &self.complaints
    }
}

impl ClientContext for Deliveries {
    fn error(&self, error: KafkaError, reason: &str) {
        self.events.fetch_add(1, Relaxed);
        self.complaints.note_error(&error, reason);
    }
}

impl ProducerContext for Deliveries {
    type DeliveryOpaque = Arc<Queue>;

    fn delivery(&self, result: &DeliveryResult<'_>, queue: Arc<Queue>) {
        self.events.fetch_add(1, Relaxed);
        let mut state = queue.lock();
        match result {
            // After a refusal the records stay, from the refused one on, to go to the spool in order.
            Ok(_) if state.refusal.is_some() => {}
            Ok(_) => {
                state.in_flight -= 1;
                state.pass_first();
                queue.hand_over(&mut state);
            }
            Err((error, _)) => state.refusal = Some(error.clone()),
        }
    }
}
