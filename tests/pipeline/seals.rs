//! Manifests as a third party checks them, and what is sealed beside the packets.

use std::{fs, process::Command};

use pidcap_tests::{built, host::Host, peer, project, run, sh, stack::Stack, tshark, wait_until};
use serde_json::Value;

use crate::{own_stack, scratch, shared_stack};

fn capture_once(stack: &Stack, host: &Host) {
    let probe = host.probe(stack, &[]);
    host.sh(&format!("echo words > /dev/udp/{}/9", peer::V4));
    probe.stop();
    stack.drain();
}

#[test]
fn the_steps_in_the_docs_check_a_file_without_pidcap() {
    let (stack, host, folder) = (shared_stack(), Host::new("witnessed"), scratch("third-party"));
    capture_once(stack, &host);
    let file = stack.files(&host.name, "pcapng").pop().unwrap();
    sh(&format!("cp {:?}.* {:?} {folder:?}", file.with_extension(""), stack.folder.join("keys/signing-key.pub")));
    let docs = fs::read_to_string(project("docs/seals.md")).unwrap();
    let steps =
        docs.split("## Without pidcap").nth(1).unwrap().split("```").nth(1).unwrap().strip_prefix("sh").unwrap();
    let steps = steps.replace("NAME", file.file_stem().unwrap().to_str().unwrap());
    let passes = |damage: &str| {
        let script = format!("rm -rf copy; mkdir copy; cp *.* copy; cd copy; {damage}\n{steps}");
        Command::new("bash").args(["-ec", &script]).current_dir(&folder).output().unwrap().status.success()
    };
    assert!(passes(""));
    assert!(!passes("echo >> *.pcapng") && !passes("sed -i s/stopped/died/ *.manifest"));
}

#[test]
fn processes_without_packets_are_sealed_with_their_ancestry() {
    let (stack, host) = (shared_stack(), Host::new("hushed"));
    let probe = host.probe(stack, &["udp port 1"]);
    host.sh("cp /bin/true $'/run/no\\npackets'; $'/run/no\\npackets' --quietly; true");
    probe.stop();
    assert_eq!(stack.evidence(&host.name), Vec::<std::path::PathBuf>::new());
    let text = run(Command::new("zcat").args(stack.files(&host.name, "gz")));
    let facts: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let mut process = facts.iter().find(|fact| fact["name"] == "no\\x0apackets").unwrap();
    assert!(process["cmd"].as_str().unwrap().ends_with("--quietly"));
    assert!(facts.iter().any(|fact| fact["event"] == "exit" && fact["pid"] == process["pid"]));
    process = facts.iter().find(|fact| fact["id"] == process["parent_id"]).unwrap();
    assert_eq!(process["name"], "bash");
    assert!(facts.iter().any(|fact| fact["name"] == "sleep"), "one that is older than the probe: {text}");

    let status = stack.status(&host.name).unwrap();
    assert!(status.count("/archived") == 0 && status.gaps().len() == 1, "a quiet host is covered: {status:?}");
}

#[test]
fn above_the_rate_headers_are_kept_and_counted() {
    let (stack, host) = (shared_stack(), Host::new("throttled"));
    let (sink, began) = (host.add_sink(), std::time::Instant::now());
    let probe = host.probe(stack, &["--max-rate", "100kB", "ip and udp"]);
    run(host.command(built("flood")).args([&sink, "1000", "5000", "10000"]));
    let (cut, allowed) = (probe.stop().of("cut to their headers"), 100 * (began.elapsed().as_secs() as usize + 2));
    let files = stack.evidence(&host.name);
    let named = |length: usize| {
        tshark::count(&files, &format!(r#"frame.cap_len == {length} && frame.comment == "NAME=flood""#))
    };
    assert_eq!(
        (named(42), named(1000), stack.status(&host.name).unwrap().count("/truncated")),
        (cut, 10_000 - cut, cut)
    );
    assert!((101..allowed).contains(&(10_000 - cut)), "{cut} cut");
}

#[test]
fn a_running_archiver_follows_a_new_key_expires_around_a_hold_and_publishes_its_heads() {
    let (stack, kept, expired) = (own_stack(), Host::new("kept"), Host::new("expired"));
    let (key, first_key) = (stack.folder.join("keys/signing-key"), stack.folder.join("first.pub"));
    capture_once(&stack, &kept);
    fs::copy(key.with_extension("pub"), &first_key).unwrap();
    run(stack.pidcap("rotate-key").arg("--key").arg(&key));
    capture_once(&stack, &expired);
    run(stack.pidcap("verify").arg("--trust").arg(&first_key));

    let hold = run(stack.pidcap("hold").args(["--host", "kept", "--from", "1h ago", "--reason", "case 7"]));
    assert_eq!(run(stack.pidcap("hold").arg("--list")), hold);
    stack.kill("archiver");
    run(stack.script("up").args(["--max-age", "1s"]));
    wait_until("all else has expired", || {
        stack.files("expired", "gz").is_empty() && stack.files("expired", "pcapng").is_empty()
    });
    assert!(!stack.files("kept", "pcapng").is_empty());
    wait_until("the heads prove everything", || !run(&mut stack.verify()).contains("not proved"));
    assert!(run(&mut stack.pidcap("status")).contains("retired by retention"));

    sh(&format!("cd {:?}; rm -r kept _chains/kept.json", stack.archive()));
    run(&mut stack.pidcap("verify"));
    let caught = stack.verify().output().unwrap();
    assert!(!caught.status.success() && String::from_utf8(caught.stdout).unwrap().contains("MISSING kept"));
    stack.down();
}
