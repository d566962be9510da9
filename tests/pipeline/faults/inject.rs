//! The faults. Each ends with everything running again, and the archive up to date.

use std::{
    fs,
    time::{Duration, SystemTime},
};

use nix::sys::signal::Signal;
use pidcap_schemas::{Attribution, ChainHead, PacketBatch, ProcessBatch, Record};
use pidcap_tests::{
    built, run, sh,
    simulated::{Simulated, flat, now_s},
    wait_until,
};

use super::world::{PROBE_OPTIONS, World, witness};

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Kill(&'static [&'static str]),
    LoseCheckpoint,
    LongOutage,
    FullDisk,
    FactsBehind,
    PacketsBehind,
    WeekAhead,
    Silent,
    TwoProbes,
    Garbage,
    OvertakeEnricher,
    OvertakeArchiver,
}

impl Fault {
    pub const KEEPING_THE_TOPICS: [Self; 15] = [
        Self::Kill(&["probe"]),
        Self::Kill(&["kafka"]),
        Self::Kill(&["enricher"]),
        Self::Kill(&["archiver"]),
        Self::Kill(&["enricher", "archiver"]),
        Self::Kill(&["kafka", "enricher", "archiver", "probe"]),
        Self::LoseCheckpoint,
        Self::LongOutage,
        Self::FullDisk,
        Self::FactsBehind,
        Self::PacketsBehind,
        Self::WeekAhead,
        Self::Silent,
        Self::TwoProbes,
        Self::Garbage,
    ];
}

impl World {
    pub fn inject(&mut self, fault: Fault) {
        // The seed chooses the moment too.
        std::thread::sleep(Duration::from_millis(self.rng.u64(..1000)));
        match fault {
            Fault::Kill(parts) => self.kill(parts),
            Fault::LoseCheckpoint => {
                self.stack.kill("enricher");
                fs::remove_dir_all(self.stack.folder.join("enricher/checkpoints")).unwrap();
            }
            Fault::LongOutage => self.long_outage(),
            Fault::FullDisk => self.fill_disk(),
            Fault::FactsBehind | Fault::PacketsBehind | Fault::WeekAhead | Fault::Silent => self.simulate(fault),
            Fault::TwoProbes => self.claim_a_name_twice(),
            Fault::Garbage => self.publish_garbage(),
            Fault::OvertakeEnricher => self.overtake("enricher", &[PacketBatch::TOPIC, ProcessBatch::TOPIC]),
            Fault::OvertakeArchiver => self.overtake("archiver", &[PacketBatch::TOPIC, Attribution::TOPIC]),
        }
        self.stack.resume();
        self.await_progress();
    }

    fn restart_probe(&mut self) {
        self.frail.probe = self.frail.host.probe(&self.stack, PROBE_OPTIONS);
    }

    /// Kafka notes once a minute which records it was told to delete, and a crash before that brings them back.
    fn kill_kafka(&self) {
        let noted = || {
            fs::metadata(self.stack.folder.join("kafka/data/log-start-offset-checkpoint"))
                .and_then(|file| file.modified())
                .ok()
        };
        wait_until("the deletion is for good", || self.topics_expired.is_none() || noted() > self.topics_expired);
        self.stack.kill("kafka");
    }

    fn kill(&mut self, parts: &[&str]) {
        for &part in parts {
            if part == "probe" {
                // With Kafka gone, the probe then holds packets that it has not yet spooled.
                std::thread::sleep(Duration::from_millis(self.rng.u64(300..1000)));
                self.frail.probe.end(Signal::SIGKILL);
                self.probe_kills += 1;
            } else if part == "kafka" {
                self.kill_kafka();
            } else {
                self.stack.kill(part);
            }
        }
        if parts.contains(&"probe") {
            self.restart_probe();
        }
    }

    /// Longer than the enricher waits for a probe. One spool overflows, and the other probe is stopped and killed.
    fn long_outage(&mut self) {
        self.kill_kafka();
        let outage = std::thread::spawn(|| std::thread::sleep(Duration::from_secs(35)));
        run(self.steady.host.command(built("flood")).args([&self.sink, "1400", "10000", "45000"]));
        assert!(self.frail.probe.end(Signal::SIGTERM).success(), "{}", self.frail.probe.log());
        self.restart_probe();
        outage.join().unwrap();
        self.kill(&["probe"]);
    }

    fn fill_disk(&mut self) {
        let (ballast, complaints) =
            (self.stack.archive().join("_ballast"), || self.stack.log("archiver").matches("is full").count());
        let (before, archiver) = (complaints(), self.stack.pid("archiver"));
        sh(&format!("cat /dev/zero > {ballast:?} 2>/dev/null || true"));
        wait_until("the archiver says that the disk is full", || complaints() > before);
        fs::remove_file(ballast).unwrap();
        self.await_progress();
        assert_eq!(self.stack.pid("archiver"), archiver);
    }

    fn new_simulated(&self, start_s: u64, ends: bool) -> Simulated {
        Simulated { ends, ..Simulated::new(&format!("simulated{}", self.simulated.len()), start_s, 200, 5) }
    }

    fn await_end_of(&mut self, host: Simulated) {
        let has_ended = || {
            self.stack
                .status(&host.host)
                .is_some_and(|status| status.gaps().last().is_some_and(|gap| gap.2 == "probe-stopped"))
        };
        wait_until("the simulated host is sealed", || !host.ends || has_ended());
        self.simulated.push(host);
    }

    fn simulate(&mut self, fault: Fault) {
        let start_s = if let Fault::WeekAhead = fault { now_s() + 7 * 86_400 } else { now_s() - 200 };
        let host = self.new_simulated(start_s, !matches!(fault, Fault::Silent));
        let (first, second) = if let Fault::FactsBehind = fault {
            (host.packets(), host.facts())
        } else {
            (host.facts(), host.packets())
        };
        self.stack.publish(&host.host, flat(&first));
        if let Fault::FactsBehind | Fault::PacketsBehind = fault {
            self.await_progress();
        }
        self.stack.publish(&host.host, flat(&second));
        self.await_end_of(host);
    }

    fn claim_a_name_twice(&mut self) {
        let (name, truth) =
            (&self.steady.host.name, self.stack.folder.join(format!("twin{}.pcap", self.steady.truth.len())));
        let (probe, witness) = (self.twin.probe_as(name, &self.stack, PROBE_OPTIONS), witness(&self.twin, &truth));
        run(self.twin.command(built("flood")).args([&self.sink, "100", "1000", "1000"]));
        probe.stop();
        witness.stop();
        self.steady.truth.push(truth);
    }

    /// Noise under a real host's key, and a host one of whose batches is cut short.
    fn publish_garbage(&mut self) {
        let topics = [PacketBatch::TOPIC, ProcessBatch::TOPIC, Attribution::TOPIC, ChainHead::TOPIC];
        let mut noise = |start: &[u8]| {
            start.iter().copied().chain((0..self.rng.usize(..300)).map(|_| self.rng.u8(..))).collect::<Vec<_>>()
        };
        let records: Vec<_> = topics
            .iter()
            .map(|&topic| [&[][..], &[8, 1], &[8, 99]].map(|start| (topic, noise(start))).to_vec())
            .collect();
        self.stack.publish(&self.steady.host.name, flat(&records));
        let host = self.new_simulated(now_s() - 200, true);
        let mut packets = host.packets();
        packets[self.rng.usize(1..199)][0].1.pop();
        self.stack.publish(&host.host, flat(&host.facts()).chain(flat(&packets)));
        self.await_end_of(host);
    }

    fn overtake(&mut self, consumer: &str, topics: &[&str]) {
        self.stack.kill(consumer);
        let published = || self.stack.end_offsets(topics[1]).iter().sum::<i64>();
        let before = published();
        wait_until("the consumer is behind", || published() > before + 10);
        for topic in topics {
            self.stack.expire_before(topic, &self.stack.end_offsets(topic));
        }
        self.topics_expired = Some(SystemTime::now());
    }
}
