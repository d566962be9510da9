//! `pidcap replay` by host and by period, with and without the head of the topics.

use std::{collections::BTreeMap, fs, path::Path, process::Command};

use pidcap_schemas::{Attribution, ChainHead, PacketBatch, ProcessBatch, Record};
use pidcap_tests::{
    built, run, sh,
    simulated::{Simulated, now_s},
};

use crate::own_stack;

/// By name.
fn packet_files(archive: &Path) -> BTreeMap<String, Vec<u8>> {
    let names = sh(&format!("cd {archive:?}; find . -name '*.pcapng*'"));
    names.lines().map(|name| (name.to_owned(), fs::read(archive.join(name)).unwrap())).collect()
}

/// Whether it succeeded, and all that it said.
fn outcome(command: &mut Command) -> (bool, String) {
    let output = command.output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn any_host_and_period_is_regenerated_byte_for_byte() {
    let (stack, start_s) = (own_stack(), (now_s() - 3600) / 60 * 60);
    let week_later_s = start_s + 7 * 86_400;
    let hosts = [("web", start_s), ("db", start_s + 7), ("ahead", week_later_s)]
        .map(|(host, start_s)| Simulated::new(host, start_s, 590, 20));
    let publish = |seconds: std::ops::Range<usize>| {
        // The hosts take turns, since the job would seal the file of one that is silent for 15 s.
        let mut records = Vec::new();
        for list_records in [Simulated::facts, Simulated::packets] {
            let records_by_host = hosts.each_ref().map(|host| (host.host.as_str(), list_records(host)));
            for second in seconds.clone() {
                for (host, by_second) in &records_by_host {
                    records.extend(by_second[second].iter().map(|(topic, value)| (*host, *topic, value.clone())));
                }
            }
        }
        stack.publish_for_hosts(records);
        [PacketBatch::TOPIC, ProcessBatch::TOPIC].map(|topic| (topic, stack.end_offsets(topic)))
    };
    let heads_of_topics = publish(0..130);
    publish(130..590);
    stack.drain();
    let live = packet_files(&stack.archive());
    assert_eq!(live.len(), 30);
    let published = || {
        [PacketBatch::TOPIC, ProcessBatch::TOPIC, Attribution::TOPIC, ChainHead::TOPIC]
            .map(|topic| stack.end_offsets(topic))
    };
    // Once the archiver has gone, no head is still on its way.
    ["archiver", "enricher"].into_iter().for_each(|part| stack.kill(part));
    let published_before = published();

    let replay = |name: &str, options: &[&str]| {
        let folder = stack.folder.join(name);
        let (is_done, said) = outcome(stack.replay().arg("--archive").arg(&folder).args(options));
        (is_done, said, packet_files(&folder))
    };
    let (is_done, said, all) = replay("all", &["--parallelism", "3"]);
    assert!(is_done && all == live, "{said}");
    run(Command::new(built("pidcap")).args(["verify", "--archive"]).arg(stack.folder.join("all")));
    let (is_done, said, _) = replay("all", &[]);
    assert!(!is_done && said.contains("never overwritten"), "{said}");

    let [from, to] = [200, 300].map(|second| format!("@{}", week_later_s + second));
    let (is_done, said, part) = replay("part", &["--host", "ahead", "--from", &from, "--to", &to]);
    let of_ahead = live.iter().filter(|(name, _)| name.starts_with("./ahead"));
    assert!(is_done && part.iter().eq(of_ahead.skip(3).take(2)), "{said}: {:?}", part.keys());
    assert_eq!(published(), published_before);

    heads_of_topics.iter().for_each(|(topic, offsets)| stack.expire_before(topic, offsets));
    let tampered = live.keys().next_back().unwrap();
    sh(&format!("cd {:?}; sed -i s/NAME=sender/NAME=framed/ {tampered}", stack.archive()));
    let (is_done, said, rest) = replay("rest", &["--compare", stack.archive().to_str().unwrap()]);
    assert!(!is_done && said.contains(&format!("TAMPERED {}", &tampered[2..])), "{said}");
    assert!(said.contains("Kafka no longer holds") && said.contains("pidcap: 1 files of"), "{said}");
    // The first snapshot that is left is from the fifth minute.
    let later = live.iter().enumerate().filter(|(index, _)| index % 10 >= 5);
    assert!(later.into_iter().all(|(_, (name, file))| rest[name] == *file));
    let (is_done, said, _) =
        replay("gone", &["--host", "web", "--from", &format!("@{start_s}"), "--to", &format!("@{}", start_s + 60)]);
    assert!(!is_done && said.contains("no longer holds all of that period"), "{said}");
    let (is_done, said, last) = replay("last", &["--host", "db", "--from", &format!("@{}", start_s + 540)]);
    assert!(is_done && last.iter().eq(live.iter().skip(19).take(1)), "{said}");
    stack.kill("kafka");
}
