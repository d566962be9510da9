//! One topic's records on their way to Kafka, oldest first: the queue, the spool's segments, the tail.
//! - While Kafka keeps up, records go straight to the queue, and the disk is not touched.
//! - When it stalls, the queue is copied to the spool and later records are diverted there. So what a
//!   killed probe loses is always the end of its run.
//! - A segment is deleted once Kafka has taken all of it. One that is sent twice does no harm.

use std::{
    collections::VecDeque,
    io,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use pidcap_kafka::say;

use super::{
    BATCH_BYTES, Connection,
    pace::Pace,
    queue::{Queue, SendState},
    segment::Segment,
    spool::{Priority, Spool},
};

const STALL: Duration = Duration::from_secs(2);
/// The queue goes to the spool at half of this.
const QUEUE_BYTES_MAX: usize = 32 << 20;
const TAIL_BYTES_MAX: usize = 1 << 20;
const SEGMENT_BYTES: u64 = 4 << 20;
const WRITE_RETRY: Duration = Duration::from_secs(1);

pub struct Outbox {
    topic: &'static str,
    priority: Priority,
    queue: Arc<Queue>,
    /// How many records have entered the queue, and how many had when it was last wholly on disk.
    queued: u64,
    queued_on_disk: u64,
    /// Segments whose records are in the queue, each with the count of deliveries that ends it.
    loaded: VecDeque<(u64, Segment)>,
    spool: Option<Rc<Spool>>,
    diverting: bool,
    spooled: VecDeque<Segment>,
    /// What the disk has not taken yet.
    tail: VecDeque<Vec<u8>>,
    write_failed: Option<Instant>,
    pace: Pace,
    added_bytes: u64,
    outage: Duration,
}

impl Outbox {
    pub fn new(
        connection: &'static Connection,
        topic: &'static str,
        priority: Priority,
        spool: Option<Rc<Spool>>,
    ) -> Self {
        let spooled = spool.as_ref().map(|spool| spool.take_inherited(topic)).unwrap_or_default();
        let mut pace = Pace::new(Instant::now(), connection.run as f64 / u64::MAX as f64);
        if spooled.iter().map(Segment::bytes).sum::<u64>() > SEGMENT_BYTES {
            pace.resume_after(Duration::MAX, Instant::now());
        }
        Self {
            topic,
            priority,
            queue: Queue::new(connection, topic),
            queued: 0,
            queued_on_disk: 0,
            loaded: VecDeque::new(),
            spool,
            diverting: !spooled.is_empty(),
            spooled,
            tail: VecDeque::new(),
            write_failed: None,
            pace,
            added_bytes: 0,
            outage: Duration::ZERO,
        }
    }

    /// Takes the record, and leaves an empty buffer for the next.
    pub fn send(&mut self, buffer: &mut Vec<u8>) {
        let record = if buffer.len() < BATCH_BYTES / 2 {
            buffer.clone()
        } else {
            std::mem::replace(buffer, self.queue.lock().spare.pop().unwrap_or_default())
        };
        buffer.clear();
        if self.diverting {
            self.tail.push_back(record);
        } else {
            self.enqueue(record);
        }
        self.queue.take_in_deliveries();
        self.spool_if_behind();
    }

    fn enqueue(&mut self, record: Vec<u8>) {
        self.queued += 1;
        self.queue.push(record);
    }

    pub fn has_room(&self, priority: Priority) -> bool {
        match &self.spool {
            Some(spool) if self.diverting => self.tail_bytes() < TAIL_BYTES_MAX && spool.has_room(priority),
            _ => self.queue.lock().bytes < QUEUE_BYTES_MAX,
        }
    }

    fn tail_bytes(&self) -> usize {
        self.tail.iter().map(Vec::len).sum()
    }

    fn spool_if_behind(&mut self) {
        let is_behind = {
            let queue = self.queue.lock();
            queue.bytes > QUEUE_BYTES_MAX / 2 || queue.stalled_for() > STALL
        };
        // On a disk that is already full, memory holds more.
        let has_room = || self.spool.as_ref().is_some_and(|spool| spool.has_room(self.priority));
        if (self.diverting || (is_behind && has_room()))
            && self.write_failed.is_none_or(|failed| failed.elapsed() > WRITE_RETRY)
        {
            let outcome = self.write_to_spool();
            if let (Err(error), None) = (&outcome, self.write_failed) {
                say!(
                    "pidcap-probe: cannot spool {} ({error}): what memory cannot hold is lost, and counted",
                    self.topic
                );
            }
            self.write_failed = outcome.is_err().then(Instant::now);
        }
    }

    fn write_to_spool(&mut self) -> io::Result<()> {
        let Some(spool) = &self.spool else { return Ok(()) };
        if !self.diverting {
            let queue = self.queue.lock();
            let on_disk = self.queued_on_disk.saturating_sub(queue.delivered) as usize;
            if on_disk < queue.records.len() {
                let mut segment = spool.new_segment(self.topic)?;
                if let Err(error) = queue.records.range(on_disk..).try_for_each(|record| segment.append(record)) {
                    segment.delete();
                    return Err(error);
                }
                self.loaded.push_back((self.queued, segment));
            }
            (self.diverting, self.queued_on_disk) = (true, self.queued);
        }
        while let Some(record) = self.tail.front() {
            let segment = match self.spooled.back_mut() {
                Some(last) if last.is_open() => last,
                _ => self.spooled.push_back_mut(spool.new_segment(self.topic)?),
            };
            if let Err(error) = segment.append(record) {
                self.spooled.pop_back_if(|last| last.bytes() == 0).into_iter().for_each(Segment::delete);
                return Err(error);
            }
            if segment.bytes() >= SEGMENT_BYTES {
                segment.close();
            }
            self.added_bytes += record.len() as u64;
            self.tail.pop_front();
        }
        Ok(())
    }

    /// Keeps records moving. `may_load` is false while another topic goes first.
    pub fn tend(&mut self, may_load: bool, paced: bool) -> Result<()> {
        self.queue.take_in_deliveries();
        self.spool_if_behind();
        let (delivered, stalled_for) = {
            let queue = self.queue.lock();
            // librdkafka retries whatever can be retried, so a refusal is final.
            if let Some(error) = &queue.refusal {
                bail!(
                    "Kafka refused a record for {} ({error}): check its limits and ACLs with pidcap topics",
                    self.topic
                );
            }
            (queue.delivered, queue.stalled_for())
        };
        while let Some((_, segment)) = self.loaded.pop_front_if(|(end, _)| *end <= delivered) {
            segment.delete();
        }
        let now = Instant::now();
        if stalled_for > STALL {
            self.outage = stalled_for;
        } else if !self.outage.is_zero() {
            self.pace.resume_after(std::mem::take(&mut self.outage), now);
            self.added_bytes = 0;
        }
        if self.diverting && delivered == self.queued && may_load && (!paced || self.pace.allows(now)) {
            self.load(now);
        }
        Ok(())
    }

    fn load(&mut self, now: Instant) {
        if let Some(mut segment) = self.spooled.pop_front() {
            let Some(records) = segment.read(now) else { return self.spooled.push_front(segment) };
            records.into_iter().for_each(|record| self.enqueue(record));
            // What was added counts towards this segment and the following ones.
            self.pace.spend(segment.bytes(), self.added_bytes, now);
            self.added_bytes = self.added_bytes.saturating_sub(segment.bytes());
            self.queued_on_disk = self.queued;
            self.loaded.push_back((self.queued, segment));
        }
        if self.spooled.is_empty() {
            std::mem::take(&mut self.tail).into_iter().for_each(|record| self.enqueue(record));
            (self.diverting, self.added_bytes) = (false, 0);
        }
    }

    /// Whether something waits only for us to look again.
    pub fn is_busy(&self) -> bool {
        let queue = self.queue.lock();
        (self.diverting || queue.has_more_than_is_in_flight()) && queue.stalled_for() < Duration::from_secs(1)
    }

    pub fn has_backlog(&self) -> bool {
        self.diverting
    }

    pub fn stalled_for(&self) -> Duration {
        self.queue.lock().stalled_for()
    }

    pub fn delivered_bytes(&self) -> u64 {
        self.queue.lock().delivered_bytes
    }

    pub fn get_send_state(&self) -> SendState {
        self.queue.lock().get_send_state()
    }

    /// Holds back the records after the first `send_limit` of the run.
    pub fn set_send_limit(&self, send_limit: Option<u64>) {
        self.queue.set_send_limit(send_limit);
    }

    pub fn is_empty(&self) -> bool {
        !self.diverting && self.loaded.is_empty() && self.queue.lock().records.is_empty()
    }

    /// Leaves all that Kafka has not taken on disk, for the next probe.
    pub fn persist(&mut self) -> io::Result<()> {
        if self.spool.is_none() && !self.is_empty() {
            return Err(io::Error::other("there is no spool"));
        }
        self.write_to_spool()?;
        self.loaded.iter().map(|(_, segment)| segment).chain(&self.spooled).try_for_each(Segment::sync)
    }
}
