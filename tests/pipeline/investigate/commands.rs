use std::{collections::BTreeMap, fs, path::Path, process::Command};

use pidcap_tests::{built, host::Host, run, sh, tshark, wait_until};

use super::{HOSTILE, SCANNED_PORTS, scene};
use crate::scratch;

const FIELDS: [&str; 4] = ["frame.time_epoch", "frame.len", "frame.packet_flags_direction", "frame.comment"];

#[test]
fn connections_are_those_that_tshark_sees() {
    let (scene, mut expected, mut found) = (scene(), BTreeMap::new(), BTreeMap::new());
    // tshark gives an ICMP error the id of the packet that it quotes, and a fragment none.
    let filter = "(tcp || udp || icmp.type in {0, 8}) && !(icmp.type == 3) && !icmpv6";
    for file in scene.stack.files("desk", "pcapng") {
        let mut tshark = Command::new("tshark");
        tshark
            .args(["--enable-protocol", "communityid", "-Y", filter, "-T", "fields", "-E", "occurrence=f", "-nr"])
            .arg(file);
        for line in run(tshark.args(["-e", "communityid", "-e", "frame.comment", "-e", "frame.len"])).lines() {
            let (key, bytes) = line.rsplit_once('\t').unwrap();
            let sums: &mut [u64; 2] = expected.entry(key.to_owned()).or_default();
            *sums = [sums[0] + 1, sums[1] + bytes.parse::<u64>().unwrap()];
        }
    }
    for line in scene.lines("connections", &["--host", "desk", "tcp or udp or (icmp and name ping)"]) {
        let who = line["none"].as_str().map_or(format!("PID={}", line["pid"]), |reason| format!("NONE={reason}"));
        let sums = ["packets", "bytes"].map(|key| line[key].as_u64().unwrap());
        assert_eq!(found.insert(format!("{}\t{who}", line["community_id"].as_str().unwrap()), sums), None);
    }
    assert!(found.len() > SCANNED_PORTS);
    assert_eq!(found, expected);

    let web = scene.lines("connections", &["port", "80", "and", "(machine", "desk", "or", "machine", "site)"]);
    assert!(
        web.iter().all(|line| line["source"] == scene.desk.address() && line["community_id"] == web[0]["community_id"])
    );
    assert!(
        web.iter().any(|line| line["host"] == "site") && web.iter().any(|line| line["exe"] == "/usr/bin/curl"),
        "{web:?}"
    );
    let table = run(scene.pidcap("connections").arg("udp port 4444"));
    assert!(table.lines().count() == 2 && table.ends_with(&format!("  {}\n", HOSTILE[1])), "{table}");
}

#[test]
fn a_tree_leads_from_a_packet_to_what_launched_its_sender_and_what_else_that_did() {
    let scene = scene();
    let sender = scene.lines("connections", &["udp port 4444"]).remove(0);
    let parent = scene.lines("tree", &["--host", "desk", &sender["ppid"].to_string()]).remove(0);
    let nodes = parent["nodes"].as_array().unwrap();
    let last = |node: &serde_json::Value, key| {
        node["programs"].as_array().unwrap().last().unwrap()[key].as_str().unwrap().to_owned()
    };
    let subject = nodes.iter().position(|node| node["is_subject"] == true).unwrap();
    assert!(
        last(&nodes[subject], "cmd") == "bash -e dropper"
            && last(&nodes[subject - 1], "cmd").contains("; bash -e dropper;")
    );
    let names: Vec<_> = nodes[subject + 1..].iter().map(|node| last(node, "name")).collect();
    assert_eq!(names, [HOSTILE[1], "curl", "ping", "ping", "bash"]);
    let packets: u64 = nodes[subject..].iter().map(|node| node["packets"].as_u64().unwrap()).sum();
    let pids: Vec<_> =
        nodes[subject..].iter().map(|node| format!("frame.comment == \"PID={}\"", node["pid"])).collect();
    assert_eq!(packets as usize, tshark::count(&scene.stack.files("desk", "pcapng"), &pids.join(" || ")));
    assert!(run(scene.pidcap("tree").arg(sender["pid"].to_string())).contains("'<script>alert(2)</script>'"));
}

#[test]
fn an_export_has_the_packets_and_comments_of_both_hosts_in_order() {
    let (scene, file) = (scene(), scratch("export").join("all of it.pcapng"));
    let files = [file.clone()];
    run(scene.pidcap("export").arg("-w").arg(&file).arg("machine desk or machine site"));
    let (mut expected, mut found) = (tshark::lines(&scene.files(), "", &FIELDS), tshark::lines(&files, "", &FIELDS));
    assert!(run(Command::new("capinfos").arg("-o").arg(&file)).contains("True"));
    expected.sort();
    found.sort();
    assert!(
        found.len() == expected.len()
            && found.iter().zip(&expected).all(|(found, expected)| found.starts_with(expected))
    );
    assert_eq!(sh(&format!("tcpdump -Z root -nr {file:?} | wc -l")).trim(), found.len().to_string());
    let of_site = tshark::count(&files, r#"frame.interface_description matches "^site ""#);
    assert_eq!(of_site, tshark::count(&scene.stack.files("site", "pcapng"), ""));

    let reply = &tshark::lines(&scene.stack.files("desk", "pcapng"), "http.response", &["frame.time_epoch"])[0];
    let query = format!("machine desk and name curl and after {reply}");
    let pipe = format!("{:?} export --archive {:?} -w - {query}", built("pidcap"), scene.stack.archive());
    let first = sh(&format!("set -o pipefail; {pipe} | tshark -r - -T fields -e frame.time_epoch -e frame.comment"));
    assert!(
        first.starts_with(reply) && first.lines().next().unwrap().contains("UID=0,EXE=/usr/bin/curl,CMD=curl"),
        "{first}"
    );

    let empty = scene.pidcap("export").arg("-w").arg(&file).arg("host 192.0.2.1").output().unwrap();
    let said = String::from_utf8_lossy(&empty.stderr);
    assert!(said.contains("0 packets") && said.contains("the probe was stopped"), "{said}");
    assert_eq!(sh(&format!("tcpdump -Z root -nr {file:?}")), "");
}

/// The steps in a bundle, as a third party would run them.
pub fn passes_its_steps(bundle: &Path, damage: &str) -> bool {
    let steps = fs::read_to_string(bundle.join("README.md")).unwrap();
    let steps: String = steps.split("```sh").skip(1).map(|block| block.split("```").next().unwrap()).collect();
    let script = format!("rm -rf ../copy; cp -r . ../copy; cd ../copy; {damage}\n{steps}");
    Command::new("bash").args(["-ec", &script]).current_dir(bundle).output().unwrap().status.success()
}

#[test]
fn a_bundle_can_be_checked_without_pidcap_and_holds_its_sources() {
    let (scene, folder) = (scene(), scratch("bundle"));
    let (copy, key) = (folder.join("archive"), scene.stack.folder.join("keys/signing-key"));
    sh(&format!(
        "mkdir {copy:?}; cd {:?}; cp -a --parents _chains/{{desk,site}}.json _keys desk site {copy:?}",
        scene.stack.archive()
    ));
    let pidcap = |arguments: &str| {
        format!("cd {folder:?}; XDG_STATE_HOME=$PWD {:?} {arguments} --archive archive 2>&1", built("pidcap"))
    };
    sh(&pidcap("index"));
    sh(&pidcap(&format!("export -w case.pcapng --bundle --operator 'on call' --trust {key:?}.pub udp port 4444")));
    let bundle = folder.join("case.pcapng.bundle");
    assert!(passes_its_steps(&bundle, ""));
    for damage in [
        "echo >>case.pcapng",
        "sed -i s/call/duty/ *.receipt",
        "sed -i s/desk/site/ manifests/*/*/*t",
        "rm -r manifests/*",
    ] {
        assert!(!passes_its_steps(&bundle, damage), "{damage}");
    }
    let receipt = fs::read_to_string(bundle.join("case.pcapng.receipt")).unwrap();
    for words in [r#""query": "udp port 4444""#, r#""operator": "on call""#, r#""cause": "probe-stopped""#] {
        assert!(receipt.contains(words), "{receipt}");
    }
    let refused = |arguments: &str| sh(&format!("! ({})", pidcap(&format!("export -w other.pcapng {arguments}"))));
    assert!(refused("--trust pidcap/operator-key.pub").contains("that you do not trust"));

    wait_until("the rest has expired", || {
        sh(&pidcap(&format!("expire --key {key:?} --max-age 1s")));
        sh(&pidcap("connections machine site")).contains("no connection matches")
    });
    assert!(sh(&pidcap("connections port 80")).contains("site: retired by retention"));
    assert!(sh(&pidcap("connections port 4444")).contains("<img"));
    sh(&format!("sed -i s/stolen/sto1en/ {copy:?}/desk/*/*.pcapng"));
    assert!(refused("port 4444").contains("changed since it was sealed") && !folder.join("other.pcapng").exists());
}

#[test]
fn no_command_answers_from_a_process_log_that_lacks_a_childs_lines() {
    let (scene, directory) = (scene(), scratch("edited-log"));
    let parent_pid = scene.lines("connections", &["udp port 4444"])[0]["ppid"].to_string();
    sh(&format!(
        "mkdir {directory:?}/archive; cd {:?}; cp -a --parents _chains/desk.json _keys desk {directory:?}/archive",
        scene.stack.archive()
    ));
    let run_pidcap = |arguments: &str| {
        let mut command = Command::new(built("pidcap"));
        command.args(arguments.split(' ')).args(["--archive", "archive"]).current_dir(&directory);
        command.env("XDG_STATE_HOME", &directory).output().unwrap()
    };
    assert!(run_pidcap("index").status.success());
    sh(&format!(
        "cd {directory:?}; for log in archive/desk/*/*.gz; do zcat $log | sed /onerror/d | gzip >new; mv new $log; done"
    ));
    fs::copy(scene.stack.folder.join("keys/signing-key.pub"), directory.join("trusted.pub")).unwrap();
    for command in ["export -w case.pcapng tree", "connections tree", "histogram --field ipv4.ttl tree", "tree"] {
        for index_option in ["", " --no-index"] {
            let output = run_pidcap(&format!("{command} {parent_pid} --trust trusted.pub{index_option}"));
            let message = String::from_utf8_lossy(&output.stderr);
            assert_eq!(output.status.code(), Some(1), "{command}{index_option}: {message}");
            assert!(message.contains("changed since it was sealed"), "{command}{index_option}: {message}");
            assert!(!message.contains("no loss"), "{command}{index_option}: {message}");
        }
    }
    assert!(!directory.join("case.pcapng.receipt").exists());
}

#[test]
fn packets_and_their_ancestry_are_found_before_they_are_sealed() {
    let (scene, host, file) = (scene(), Host::new("fresh"), scratch("fresh").join("fresh.pcapng"));
    let (sink, probe) = (host.add_sink().replace(":9", ""), host.probe(&scene.stack, &[]));
    // A minute may end at any moment.
    for port in 5000.. {
        let shell = host.sh(&format!("echo $$; bash -c 'bash -c \"echo >/dev/udp/{sink}/{port}; true\"; true'; true"));
        let query = format!("port {port} and tree {}", shell.trim());
        wait_until("it is found", || scene.lines("connections", &[&query]).len() == 1);
        run(scene.pidcap("export").arg("-w").arg(&file).arg(&query));
        assert_eq!(tshark::count(std::slice::from_ref(&file), &format!("udp.dstport == {port}")), 1);
        if pidcap_tests::file_holds(&file.with_added_extension("receipt"), r#""seal": null"#) {
            break;
        }
        assert!(port < 5005, "they are found only once they are sealed");
    }
    probe.stop();
    scene.stack.drain();
    let all = |how: &[&str]| scene.lines("connections", &[&["--host", "fresh"], how].concat());
    assert_eq!(all(&[]), all(&["--no-index"]));
}
