//! A back end, and hosts that never stop sending. tcpdump on each keeps the truth.

use std::{
    fs,
    path::PathBuf,
    time::{Instant, SystemTime},
};

use fastrand::Rng;
use pidcap_tests::{
    host::{Host, Tool},
    peer, sh,
    simulated::Simulated,
    stack::Stack,
    stream::Stream,
    wait_until,
};

use crate::scratch;

pub const PROBE_OPTIONS: &[&str] = &["--spool-size", "64MiB", "ip and udp"];

pub struct Sender {
    pub host: Host,
    pub probe: Tool,
    pub witness: Tool,
    pub stream: Stream,
    /// tcpdump's files of all that was sent under this name.
    pub truth: Vec<PathBuf>,
}

pub struct World {
    pub stack: Stack,
    pub rng: Rng,
    /// Its probe runs throughout.
    pub steady: Sender,
    /// Its probe is killed and stopped.
    pub frail: Sender,
    /// The host from which a second probe claims the steady one's name.
    pub twin: Host,
    pub sink: String,
    pub simulated: Vec<Simulated>,
    /// When retention last took the heads of the topics.
    pub topics_expired: Option<SystemTime>,
    pub probe_kills: usize,
    markers: usize,
}

pub fn witness(host: &Host, file: &std::path::Path) -> Tool {
    host.tcpdump(&["-i", "any", "-s", "96", "--immediate-mode", "-w", file.to_str().unwrap(), "ip and udp"])
}

impl Sender {
    fn start(name: &str, stack: &Stack) -> Self {
        let (host, truth) = (Host::new(name), stack.folder.join(format!("{name}.pcap")));
        let (probe, witness) = (host.probe(stack, PROBE_OPTIONS), witness(&host, &truth));
        Self { stream: Stream::start(&host, 500), host, probe, witness, truth: vec![truth] }
    }
}

impl World {
    pub fn start(name: &str, seed: u64) -> Self {
        let stack = Stack::unstarted(&scratch(name));
        // A disk of its own, to be filled.
        fs::create_dir_all(stack.archive()).unwrap();
        sh(&format!("mount -t tmpfs -o size=1g none {:?}", stack.archive()));
        stack.resume();
        let [steady, frail] = ["steady", "frail"].map(|role| Sender::start(&format!("{name}-{role}"), &stack));
        let (twin, sink) = (Host::new(&format!("{name}-twin")), steady.host.add_sink());
        let mut world = Self {
            stack,
            rng: Rng::with_seed(seed),
            steady,
            frail,
            twin,
            sink,
            simulated: Vec::new(),
            topics_expired: None,
            probe_kills: 0,
            markers: 0,
        };
        world.await_progress();
        world
    }

    /// Until something that both hosts sent after now has been written to the archive.
    pub fn await_progress(&mut self) {
        self.markers += 1;
        let (words, mut said, mut repeats) = (format!("-step{}.", self.markers), None::<Instant>, 0);
        let mut hosts = vec![&self.steady.host, &self.frail.host];
        wait_until("the archive has caught up", || {
            // A full spool may cost a marker.
            if said.is_none_or(|said| said.elapsed().as_secs() >= 2) {
                (said, repeats) = (Some(Instant::now()), repeats + 1);
                hosts
                    .iter()
                    .for_each(|host| drop(host.sh(&format!("echo {repeats}{words} > /dev/udp/{}/9", peer::V4))));
            }
            hosts.retain(|host| !self.stack.has_archived(&host.name, &words));
            hosts.is_empty()
        });
    }
}
