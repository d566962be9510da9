mod cases;
mod damaged_index;
pub mod fixture;
mod tampering;
mod world;

use std::{collections::BTreeMap, path::Path, sync::atomic::AtomicBool};

use fastrand::Rng;
use pcap_file::pcapng::{
    Block, PcapNgReader,
    blocks::{
        enhanced_packet::EnhancedPacketOption, interface_description::InterfaceDescriptionOption,
        opt_common::CommonOption,
    },
};
use serde_json::Value;

use super::*;
use crate::{
    export,
    index::{
        self,
        follower::{Follower, News},
    },
    retention::{Policy, Retention},
    seal::tests::Archive,
    times::{SECOND_NS, utc},
};
use world::{HOSTS, SECONDS, START_NS, Truth};

fn open(root: &Path, text: &str, use_index: bool) -> Result<Search> {
    Search::open(
        root,
        query::parse(text)?,
        &SearchOptions { use_index, trusted_keys: None, deadline: Deadline::default() },
    )
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Exported {
    time_ns: u64,
    host: String,
    frame: Vec<u8>,
    comments: Vec<String>,
}

fn exported(search: &Search) -> Result<Vec<Exported>> {
    let (mut file, mut packets) = (Vec::new(), Vec::new());
    export::write("", search, None, &mut file)?;
    let (mut reader, mut hosts) = (PcapNgReader::new(&file[..]).unwrap(), Vec::new());
    while let Some(block) = reader.next_block() {
        match block.unwrap().0 {
            Block::InterfaceDescription(interface) => {
                let InterfaceDescriptionOption::IfDescription(text) = &interface.options[1] else { panic!() };
                hosts.push(text.split(' ').next().unwrap().to_owned());
            }
            Block::EnhancedPacket(packet) => {
                let comment = |option: &EnhancedPacketOption| match option {
                    EnhancedPacketOption::Common(CommonOption::Comment(text)) => Some(text.to_string()),
                    _ => None,
                };
                packets.push(Exported {
                    time_ns: packet.timestamp.as_nanos() as u64,
                    host: hosts[packet.interface_id as usize].clone(),
                    frame: packet.data.to_vec(),
                    comments: packet.options.iter().filter_map(comment).collect(),
                });
            }
            other => panic!("{other:?}"),
        }
    }
    Ok(packets)
}

fn listed(search: &Search, format: listing::Format) -> String {
    let mut text = Vec::new();
    listing::write(search, format, &mut text).unwrap();
    String::from_utf8(text).unwrap()
}

fn lines(search: &Search) -> Vec<Value> {
    listed(search, listing::Format::Json).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn check_export(search: &Search, wanted: &[&Truth], text: &str) {
    let mut found = exported(search).unwrap();
    assert!(found.is_sorted_by_key(|packet| packet.time_ns), "{text}");
    found.sort();
    assert_eq!(found.len(), wanted.len(), "{text}");
    let mut introduced = std::collections::HashSet::new();
    for (packet, Truth { time_ns, host, sent, .. }) in found.iter().zip(wanted) {
        assert_eq!((packet.time_ns, &*packet.host, &packet.frame), (*time_ns, *host, &sent.frame), "{text}");
        let Some(process) = &sent.process else { continue };
        assert_eq!(packet.comments[0], format!("PID={}", process.pid));
        let start = format!("START={:.9}", utc(time_ns - sent.boot_ns + process.start_ns));
        let is_first = introduced.insert((host, process.pid, process.start_ns, sent.tuple.protocol));
        assert!(!is_first || packet.comments.contains(&start), "{text}: {packet:?}");
    }
}

fn check_connections(search: &Search, wanted: &[&Truth], text: &str) {
    let (mut expected, mut found, all) = (BTreeMap::new(), BTreeMap::new(), lines(search));
    let add = |sums: &mut BTreeMap<String, [u64; 4]>, key, [packets, bytes, first, last]: [u64; 4]| {
        let sum = sums.entry(key).or_insert([0, 0, first, last]);
        *sum = [sum[0] + packets, sum[1] + bytes, sum[2].min(first), sum[3].max(last)];
    };
    for Truth { host, time_ns, sent, ends, .. } in wanted {
        let who = sent
            .process
            .as_ref()
            .map(|it| (it.pid, time_ns - sent.boot_ns + it.start_ns, crate::text::escape(&it.executable)));
        let mut ends: Vec<_> = ends.iter().flatten().map(ToString::to_string).collect();
        ends.sort();
        add(&mut expected, format!("{host} {who:?} {ends:?}"), [1, sent.frame.len() as u64, *time_ns, *time_ns]);
    }
    for line in &all {
        let (number, text) = (|key: &str| line[key].as_u64(), |key: &str| line[key].as_str());
        let time = |key| ns_of(text(key).unwrap().parse().unwrap());
        let who = number("pid").map(|pid| (pid, time("start"), text("exe").unwrap()));
        let mut ends: Vec<_> = ["source", "destination"].into_iter().filter_map(text).collect();
        ends.sort();
        let sums = [number("packets").unwrap(), number("bytes").unwrap(), time("first"), time("last")];
        add(&mut found, format!("{} {who:?} {ends:?}", text("host").unwrap()), sums);
    }
    assert_eq!(found, expected, "{text}");
    for places in [0..7, all.len() / 3..all.len() / 3 + 40] {
        let (page, has_more) = connections::page(search, places.clone()).unwrap();
        let page: Vec<_> = page.iter().map(|it| serde_json::to_value(it.line()).unwrap()).collect();
        assert_eq!(
            (&page[..], has_more),
            (&all[places.start..places.end.min(all.len())], all.len() > places.end),
            "{text}"
        );
    }
}

fn check_timeline(search: &Search, wanted: &[&Truth], text: &str) {
    let timeline = timeline::of(search, [START_NS, START_NS + SECONDS * SECOND_NS].map(utc)).unwrap();
    let (mut expected, mut found) = ([0; 54], [0; 54]);
    wanted.iter().for_each(|it| expected[((it.time_ns - START_NS) / SECOND_NS / timeline.step_s) as usize] += 1);
    timeline.series.iter().for_each(|it| found.iter_mut().zip(&it.steps).for_each(|(sum, step)| *sum += step.packets));
    assert_eq!(found, expected, "{text}");
}

/// `is_sealed` if a scan, which leaves out unsealed files, must give the same.
fn check_queries(root: &Path, truths: &[Truth], rng: &mut Rng, is_sealed: bool) {
    let mut with_answers = 0;
    for _ in 0..25 {
        let (text, holds) = world::query(rng, truths, 0);
        let mut wanted: Vec<_> = truths.iter().filter(|truth| holds(truth)).collect();
        wanted.sort_by_key(|truth| (truth.time_ns, truth.host));
        with_answers += usize::from(!wanted.is_empty() && wanted.len() < truths.len());
        let search = match open(root, &text, true) {
            Err(error) if error.to_string().contains("swap them") && wanted.is_empty() => continue,
            search => search.unwrap(),
        };
        check_export(&search, &wanted, &text);
        check_connections(&search, &wanted, &text);
        check_timeline(&search, &wanted, &text);
        if is_sealed {
            let scan = open(root, &text, false).unwrap();
            assert_eq!(lines(&scan), lines(&search), "{text}");
            assert_eq!(exported(&scan).unwrap(), exported(&search).unwrap(), "{text}");
            assert_eq!(serde_json::json!(scan.caveats().hosts), serde_json::json!(search.caveats().hosts), "{text}");
        }
    }
    assert!(with_answers >= 5, "these queries test little");
}

fn followed() -> Archive {
    let mut archive = Archive::new();
    archive.chains.news = Some(News::default());
    archive
}

#[test]
fn an_indexed_query_gives_exactly_what_was_captured_and_what_a_scan_gives() {
    for seed in 0..4 {
        let (archive, mut rng, mut truths) = (followed(), Rng::with_seed(seed), Vec::new());
        let (root, news, mut half_time) = (archive.root(), archive.chains.news.as_ref().unwrap(), None);
        let (mut hosts, mut follower) =
            (HOSTS.map(|name| world::Host::new(&archive.chains, name, &mut rng)), Follower::new(root).unwrap());
        for second in 0..SECONDS {
            hosts.iter_mut().for_each(|host| truths.extend(host.live(&mut rng, second)));
            half_time = half_time.or((second == 130).then(jiff::Timestamp::now));
            if rng.u8(..5) == 0 || second == SECONDS - 1 {
                follower.round(news).unwrap();
            }
        }
        println!("seed {seed}: with unsealed files");
        check_queries(root, &truths, &mut rng, false);
        assert_eq!(archive.problems(), []);
        println!("sealed, and the index behind");
        hosts.into_iter().for_each(world::Host::stop);
        check_queries(root, &truths, &mut rng, true);
        assert_eq!(archive.problems(), []);
        println!("the index level");
        follower.round(news).unwrap();
        assert!(open(root, "", true).unwrap().catalog.recent_files().next().is_none());
        check_queries(root, &truths, &mut rng, true);

        println!("two minutes expired, and the index behind");
        let (age, bytes) = (jiff::SignedDuration::from_hours(1), index::database::bytes(root));
        let mut retention = Retention::new(&archive.chains, Policy { max_age: Some(age), max_size: None }).unwrap();
        assert_eq!(retention.enforce(half_time.unwrap() + age, false).unwrap(), 2 * HOSTS.len());
        truths.retain(|truth| truth.time_ns >= START_NS + 120 * SECOND_NS);
        check_queries(root, &truths, &mut rng, true);
        assert_eq!(archive.problems(), []);
        println!("the index level");
        index::update(root, &AtomicBool::new(false)).unwrap();
        assert!(index::database::bytes(root) < bytes);
        check_queries(root, &truths, &mut rng, true);
        assert_eq!(archive.problems(), []);
        println!("the index built again");
        index::database::empty(root).unwrap();
        index::update(root, &AtomicBool::new(false)).unwrap();
        check_queries(root, &truths, &mut rng, true);
        assert_eq!(archive.problems(), []);
    }
}
