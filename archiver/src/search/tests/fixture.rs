//! A small archive for the tests that damage one.

use std::path::PathBuf;

use pidcap_schemas::{Fact, Process, ProcessHistory, fact::Kind};

use super::{
    cases::{process, recorder, sent, udp},
    world::START_NS,
};
use crate::{
    contents::{CONNECTIONS, PROCESSES},
    disk,
    seal::{
        manifest::{Capture, Content, Then},
        tests::Archive,
    },
    times::{MINUTE_NS, SECOND_NS, utc},
};

/// Changes to the day's directory, and sets a variable to the stem of each minute's files.
pub const SHELL_PRELUDE: &str =
    "cd web/2*; set -- $(ls *.manifest | sed s/.manifest//); FIRST=$1 SECOND=$2 THIRD=$3 QUIET=$4\n";

/// The host `web` has three minutes from 22:14 on 2023-11-14, and then one with only a connection log. In each of the
/// three, `parent` (PID 1) sends a packet to port 53 and its `child` (PID 2) two to port 80. The second loses 7 packets.
pub fn create_archive() -> Archive {
    let archive = Archive::new();
    let parent = process(1, "parent");
    let child = Process { parent_id: parent.id, parent_pid: 1, ..process(2, "child") };
    let facts = [&parent, &child].map(|it| Fact { time_ns: 1, kind: Some(Kind::Process(it.clone())) }).to_vec();
    let mut recorder = recorder(&archive, 1);
    for minute in 0..3 {
        let start_ms = minute * 60_000;
        let packets = [(1000, 53, &parent), (2000, 80, &child), (4000, 80, &child)]
            .map(|(offset_ms, port, sender)| sent(start_ms + offset_ms, udp(1, port), sender));
        let news = if minute == 0 { facts.clone() } else { Vec::new() };
        let history = ProcessHistory { news, ..ProcessHistory::default() };
        recorder.add(minute * MINUTE_NS + 5 * SECOND_NS, &packets, history, if minute == 1 { 7 } else { 0 });
        if minute < 2 {
            let history = ProcessHistory { standing: facts.clone(), ..ProcessHistory::default() };
            recorder.add((minute + 1) * MINUTE_NS, &[], history, 0);
        }
    }
    recorder.close(Then::Stopped);
    seal_connection_log(&archive);
    archive
}

fn seal_connection_log(archive: &Archive) {
    let host = "web".parse().unwrap();
    let chain = archive.chains.lock(&host).unwrap();
    let stem = PathBuf::from("2023-11-14/web_20231114T221700Z_quiet-link4");
    let process_log = flate2::write::GzEncoder::new(Vec::new(), Default::default()).finish().unwrap();
    let connection_log = include_bytes!("../../../vectors/v1.connections.pb.zst");
    let files = [(PROCESSES, &process_log[..]), (CONNECTIONS, connection_log)].map(|(extension, bytes)| {
        let path = chain.folder().join(&stem).with_added_extension(extension);
        disk::write_unfinished(&path, bytes).unwrap();
        (path.file_name().unwrap().to_str().unwrap().to_owned(), disk::sha256(bytes))
    });
    let [from, to] = [3, 4].map(|minute| utc(START_NS + minute * MINUTE_NS));
    let capture = Capture { run: "2".into(), from, to, then: Then::Stopped, ..Capture::default() };
    chain.append(stem.with_added_extension("manifest"), Content::Capture(capture.into()), files.into(), None).unwrap();
}
