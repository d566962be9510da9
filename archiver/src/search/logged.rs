//! What the connection log adds to a search: the flows of a domain, and what is known of each connection.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use foldhash::HashMap;
use pidcap_schemas::{Application, Connection as Record, HostName, Outcome};
use rayon::prelude::*;

use super::{BATCH_FILES, Refusal, Search, connections::Connection};
use crate::{
    contents::{CONNECTIONS, flow::Flow, log},
    index::{piece, terms},
    query::Spans,
    text::escape,
    times::{MINUTE_NS, SECOND_NS, minute_of},
};

/// A record follows each packet within this time, whether it is an interim or a final one.
const RECORD_DELAY_NS: u64 = 75 * SECOND_NS;
const RECORD_DELAY_MINUTES: u64 = RECORD_DELAY_NS.div_ceil(MINUTE_NS);
const FLOWS_MAX: usize = 2_000_000;
/// Of one line.
const NAMES_MAX: usize = 32;

/// Of a line's whole connection, as of the latest record that was found. Text is escaped.
#[derive(Default)]
pub struct Logged {
    last_ns: u64,
    is_final: bool,
    pub outcome: Option<&'static str>,
    pub rtt_ns: Option<u64>,
    pub jitter_ns: Option<u64>,
    pub retransmissions: Option<u64>,
    pub reordered: Option<u64>,
    pub application: Option<String>,
    /// With spaces between them, as are the answers.
    pub domain: Option<String>,
    pub dns_answers: Option<String>,
    pub tls_version: Option<&'static str>,
    pub http_method: Option<String>,
    pub http_status: Option<u32>,
    pub client_banner: Option<String>,
    pub server_banner: Option<String>,
}

fn add_words(words: &mut Option<String>, more: impl Iterator<Item = String>) {
    for word in more.map(|word| word.replace(' ', "\\x20")).filter(|word| !word.is_empty()) {
        match words {
            None => *words = Some(word),
            Some(words)
                if words.split(' ').enumerate().any(|(place, known)| known == word || place + 1 == NAMES_MAX) => {}
            Some(words) => words.extend([" ", &word]),
        }
    }
}

impl Logged {
    fn add(&mut self, record: &Record, is_tcp: bool) {
        let nothing = Application::default();
        let found = record.application.as_ref().unwrap_or(&nothing);
        add_words(&mut self.domain, log::domains(record));
        add_words(&mut self.dns_answers, found.dns_answers.iter().map(|answer| escape(answer.data.as_bytes())));
        if (record.last_utc_ns, record.r#final) < (self.last_ns, self.is_final) {
            return;
        }
        let text = |bytes: &[u8]| (!bytes.is_empty()).then(|| escape(bytes));
        *self = Self {
            last_ns: record.last_utc_ns,
            is_final: record.r#final,
            outcome: match record.outcome() {
                Outcome::Unspecified => None,
                Outcome::Established => Some("established"),
                Outcome::Refused => Some("refused"),
                Outcome::TimedOut => Some("timed-out"),
                Outcome::Aborted => Some("aborted"),
                Outcome::Answered => Some("answered"),
                Outcome::Unanswered => Some("unanswered"),
            },
            rtt_ns: record.round_trip.map(|trip| trip.mean_ns),
            jitter_ns: record.round_trip.filter(|trip| trip.samples > 1).map(|trip| trip.jitter_ns),
            retransmissions: is_tcp.then_some(record.retransmissions),
            reordered: is_tcp.then_some(record.reordered),
            application: text(found.protocol.as_bytes()),
            domain: self.domain.take(),
            dns_answers: self.dns_answers.take(),
            tls_version: ["ssl-3.0", "1.0", "1.1", "1.2", "1.3"]
                .get(found.tls_version.wrapping_sub(0x300) as usize)
                .copied(),
            http_method: text(found.http_method.as_bytes()),
            http_status: Some(found.http_status).filter(|&status| status > 0),
            client_banner: text(&found.client_banner),
            server_banner: text(&found.server_banner),
        };
    }
}

impl Search {
    /// Hands over the records that `keep` picks, from these indexed files and from the others of those minutes.
    fn each_record(
        &self,
        mut stems: Vec<(HostName, String)>,
        is_wanted: impl Fn(&HostName, u64) -> bool,
        keep: impl Fn(&HostName, &Flow, &Record) -> bool + Sync,
        mut take: impl FnMut(&HostName, Flow, Record) -> Result<()>,
    ) -> Result<()> {
        let picked = |host, record: Record| {
            Flow::of_tuple(record.tuple.as_ref()?).filter(|flow| keep(host, flow, &record)).map(|flow| (flow, record))
        };
        for (name, host) in &self.catalog.hosts {
            let unindexed = host.unindexed.iter().filter(|files| files.has_log && is_wanted(name, files.minute));
            stems.extend(unindexed.map(|files| (name.clone(), files.stem.clone())));
        }
        for stems in stems.chunks(BATCH_FILES) {
            self.must_be_in_time()?;
            let found = stems.par_iter().map(|(host, stem)| {
                let mut found = Vec::new();
                self.catalog.seals.read_file(host, stem, CONNECTIONS, |file| {
                    log::each_in_file(file, |record| found.extend(picked(host, record)))
                })?;
                Ok(found)
            });
            for ((host, _), found) in stems.iter().zip(found.collect::<Result<Vec<_>>>()?) {
                found.into_iter().try_for_each(|(flow, record)| take(host, flow, record))?;
            }
        }
        for (name, host) in &self.catalog.hosts {
            let unsealed = host.unsealed.iter().filter(|open| is_wanted(name, minute_of(open.tail.stretch.from)));
            for packed in unsealed.flat_map(|open| &open.log) {
                let mut found = Vec::new();
                log::each_in(piece::unpack(packed)?, |record| found.extend(picked(name, record)))?;
                found.into_iter().try_for_each(|(flow, record)| take(name, flow, record))?;
            }
        }
        Ok(())
    }

    /// When each flow was that of a connection which names the domain, or one under it.
    pub fn flows_of(&self, domain: &str, period: crate::times::Period) -> Result<BTreeMap<HostName, Spans>> {
        let minutes = [
            minute_of(period.start()).saturating_sub(RECORD_DELAY_MINUTES),
            minute_of(period.end()) + RECORD_DELAY_MINUTES,
        ];
        let files = self.catalog.log_files(Some(terms::of_domain(domain)), minutes)?;
        let (mut ends, stems) = (HashMap::default(), files.into_iter().map(|file| (file.host, file.stem)).collect());
        let names_it = |_: &_, _: &_, record: &Record| {
            log::domains(record).any(|name| log::suffixes(&name).any(|it| it == domain))
        };
        self.each_record(
            stems,
            |_, minute| (minutes[0]..=minutes[1]).contains(&minute),
            names_it,
            |host, flow, record| {
                let end = (
                    record.r#final,
                    record.last_utc_ns.saturating_add(if record.r#final { 0 } else { RECORD_DELAY_NS }),
                );
                let known = ends.entry((host.clone(), flow, record.first_utc_ns)).or_insert(end);
                *known = end.max(*known);
                ensure!(
                    ends.len() <= FLOWS_MAX,
                    Refusal(format!("over {FLOWS_MAX} connections name {domain}: give a shorter period"))
                );
                Ok(())
            },
        )?;
        let mut spans = BTreeMap::<_, Spans>::new();
        for ((host, flow, first_ns), (_, last_ns)) in ends {
            spans.entry(host).or_default().entry(flow).or_default().push([first_ns, last_ns]);
        }
        Ok(spans)
    }

    /// Reads on from each one's last minute, until its final record is found or none can come.
    pub fn add_logged(&self, connections: &mut [Connection]) -> Result<()> {
        for later in 0..=RECORD_DELAY_MINUTES {
            let (mut wanted, mut places) =
                (BTreeMap::<u64, BTreeSet<HostName>>::new(), BTreeMap::<_, HashMap<_, Vec<_>>>::new());
            for (place, Connection { party, strand, logged }) in connections.iter().enumerate() {
                if strand.flow.ports().is_some() && logged.as_ref().is_none_or(|logged| !logged.is_final) {
                    let hosts = wanted.entry(strand.tally.last_ns / MINUTE_NS + later).or_default();
                    if !hosts.contains(&party.host) {
                        hosts.insert(party.host.clone());
                        places.entry(party.host.clone()).or_default();
                    }
                    places
                        .get_mut(&party.host)
                        .into_iter()
                        .for_each(|it| it.entry(strand.flow).or_default().push(place));
                }
            }
            let mut stems = Vec::new();
            for (&minute, hosts) in &wanted {
                let files = self.catalog.log_files(None, [minute; 2])?.into_iter();
                stems.extend(files.filter(|file| hosts.contains(&file.host)).map(|file| (file.host, file.stem)));
            }
            let is_wanted = |host: &HostName, minute| wanted.get(&minute).is_some_and(|hosts| hosts.contains(host));
            self.each_record(
                stems,
                is_wanted,
                |host, flow, _| places[host].contains_key(flow),
                |host, flow, record| {
                    for &place in &places[host][&flow] {
                        let Connection { strand, logged, .. } = &mut connections[place];
                        if record.first_utc_ns <= strand.tally.last_ns && record.last_utc_ns >= strand.tally.first_ns {
                            logged.get_or_insert_default().add(&record, flow.is_tcp());
                        }
                    }
                    Ok(())
                },
            )?;
        }
        Ok(())
    }
}
