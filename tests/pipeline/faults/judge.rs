//! Holds the archive against what was really sent.

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
};

use pidcap_tests::{hex, run, sh, simulated::Simulated, stack::Stack, tshark};

use super::world::{Sender, World};
use crate::packets::lost_by_statistics;

/// tcpdump and the probe stamp a packet at different hooks, and its sender may lose the CPU in between.
const STAMP_SKEW_S: f64 = 0.05;

#[derive(Debug, Default)]
pub struct Totals(pub BTreeMap<String, usize>);

impl Totals {
    pub fn add(&mut self, name: &str, count: usize) {
        *self.0.entry(name.to_owned()).or_default() += count;
    }
}

/// By the start of its payload, each packet's time and sender.
type Sent = HashMap<String, (f64, String)>;

fn key(payload: &str) -> String {
    payload.chars().take(44).collect()
}

fn witnessed(files: &[PathBuf]) -> Sent {
    let rows = tshark::fields(files, "udp", &["udp.payload", "frame.time_epoch"]);
    let sender = |payload: &str| if payload.contains(&hex(b"-step")) { "bash" } else { "flood" }.to_owned();
    let sent: Sent =
        rows.iter().map(|row| (key(&row[0][0]), (row[1][0].parse().unwrap(), sender(&row[0][0])))).collect();
    assert_eq!(sent.len(), rows.len());
    sent
}

fn simulated(host: &Simulated) -> Sent {
    let time = |number| host.start_s as f64 + host.time_ns(number) as f64 / 1e9;
    let packet = |number| (hex(&Simulated::payload(number)), (time(number), host.name_of_sender(number)));
    (0..host.seconds * host.packets_a_second).map(packet).collect()
}

/// Every packet is there once, under the right name, or is counted, or lies in a declared gap.
/// Only a host that is `hurt` may have packets in gaps, or packets without names.
fn account(stack: &Stack, host: &str, mut sent: Sent, hurt: bool, totals: &mut Totals) {
    totals.add("sent", sent.len());
    let (files, status) = (stack.files(host, "pcapng"), stack.status(host).unwrap());
    let rows = tshark::fields(&files, "frame", &["udp.payload", "frame.comment"]);
    for row in &rows {
        let (_, sender) =
            sent.remove(&key(&row[0][0])).unwrap_or_else(|| panic!("{host} has {row:?} twice, or never sent it"));
        let is_named = row[1].contains(&format!("NAME={sender}"));
        assert!(is_named || (hurt && row[1] == ["NONE=events-lost"]), "{host}: {row:?} is from {sender}");
        totals.add(if is_named { "archived and named" } else { "archived as events-lost" }, 1);
    }
    assert_eq!(status.count("/archived"), rows.len(), "{host}");
    assert_eq!(status.lost(), files.iter().map(lost_by_statistics).sum::<usize>(), "{host}");

    // The time after the last record is listed as a gap only once that has lasted two minutes.
    let (mut gaps, [first, last]) = (status.gaps(), status.extent());
    gaps.extend([(0.0, first, "before the first record"), (last, f64::MAX, "after the last")]);
    let is_in_gap =
        |time: f64| hurt && gaps.iter().any(|(from, to, _)| (from - STAMP_SKEW_S..to + STAMP_SKEW_S).contains(&time));
    let outside_gaps = sent.values().filter(|(time, _)| !is_in_gap(*time)).count();
    assert!(
        (outside_gaps..=sent.len()).contains(&status.lost()),
        "{host} lacks {}, {outside_gaps} outside gaps: {status:?}",
        sent.len()
    );
    totals.add("uncounted, in declared gaps", sent.len() - status.lost());
    for cause in status.0["lost"].as_object().unwrap().keys() {
        totals.add(cause, status.count(&format!("/lost/{cause}")));
    }
}

impl Sender {
    /// Returns its name, and what it sent.
    fn stop(self) -> (String, Sent) {
        self.stream.stop();
        assert!(self.probe.peak_kib() < 160 << 10, "{} KiB", self.probe.peak_kib());
        self.probe.stop();
        assert_eq!(self.witness.stop().of("dropped by kernel"), 0);
        (self.host.name, witnessed(&self.truth))
    }
}

impl World {
    pub fn judge(mut self) -> Totals {
        let (stack, mut totals, had_twins) = (&self.stack, Totals::default(), self.steady.truth.len() > 1);
        let [(steady, steadily_sent), (frail, frailly_sent)] = [self.steady, self.frail].map(Sender::stop);
        stack.drain();
        if self.topics_expired.is_none() {
            let [steady, frail] = [&steady, &frail].map(|host| stack.status(host).unwrap());
            assert!(
                steady.gaps().len() == 1 && had_twins != steady.0["overlaps"].as_array().unwrap().is_empty(),
                "{steady:?}"
            );
            // What was spooled outlives a probe. A kill costs only what it held in memory, a few seconds at most.
            let gaps = |cause| frail.gaps().iter().filter(|gap| gap.2 == cause).count();
            assert_eq!(
                (gaps("probe-died"), gaps("probe-silent"), gaps("no-records")),
                (self.probe_kills, 0, 0),
                "{frail:?}"
            );
            assert!(
                frail.lost() == frail.count("/lost/probe_died") && frail.lost() <= 4000 * self.probe_kills,
                "{frail:?}"
            );
        }
        account(stack, &steady, steadily_sent, self.topics_expired.is_some(), &mut totals);
        account(stack, &frail, frailly_sent, true, &mut totals);
        for host in &self.simulated {
            account(stack, &host.host, simulated(host), !host.ends, &mut totals);
        }

        run(&mut stack.verify());
        let mut replay = stack.replay();
        replay.args(["--parallelism", &self.rng.u8(1..=3).to_string(), "--compare"]).arg(stack.archive());
        for line in run(&mut replay).lines().filter(|line| !line.ends_with("files match")) {
            let verdict = line.split(' ').next().unwrap();
            assert!(verdict == "MATCH" || (verdict == "UNCHECKED" && self.topics_expired.is_some()), "{line}");
            totals.add(&format!("files: {verdict}"), 1);
        }
        stack.down();
        sh(&format!("umount {:?}", stack.archive()));
        totals
    }
}
