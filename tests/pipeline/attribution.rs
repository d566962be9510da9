//! Who is named. The cases are in `src/bin/scenario`.

use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use pidcap_schemas::{ProcessBatch, Record};
use pidcap_tests::{
    DEADLINE, built,
    host::Host,
    peer::{self, Order, Service, order},
    run,
    truth::{self, Score},
    tshark, wait_until,
};
use rdkafka::{
    Message,
    consumer::{BaseConsumer, Consumer},
    error::KafkaError,
};

use crate::{scratch, shared_stack, virtual_machine::VirtualMachine};

fn scenario(name: &str, number: u8, truth: &Path, plan: &str) -> String {
    let (scenario, probe, client) =
        (built("scenario"), built("pidcap-probe"), shared_stack().format_client_arguments("probe"));
    format!("{scenario:?} {truth:?} {number} {plan} {probe:?} {client} --host {name}")
}

fn score(name: &str, truth: &Path) -> (Score, Vec<PathBuf>) {
    let files = shared_stack().evidence(name);
    let score = truth::judge(truth, &files);
    println!("{score}");
    (score, files)
}

fn on_this_kernel(name: &str, plan: &str) -> (Score, Vec<PathBuf>) {
    let (host, truth) = (Host::new(name), scratch(name).join("truth"));
    print!("{}", host.sh(&scenario(name, host.number, &truth, plan)));
    score(name, &truth)
}

fn assert_all_cases_right((score, files): (Score, Vec<PathBuf>)) {
    score.assert_clean();
    let named = r#"frame.comment matches "^PID=""#;
    assert_eq!(tshark::count(&files, &format!(r#"!({named}) && !(frame.comment matches "^NONE=")"#)), 0);
    let made_by_kernel =
        "arp || icmpv6.type == 135 || icmpv6.type == 136 || igmp || icmp.type == 3 || icmpv6.type == 1";
    assert!(tshark::count(&files, made_by_kernel) > 10);
    assert_eq!(
        tshark::lines(&files, &format!("({made_by_kernel}) && {named}"), &["frame.comment", "_ws.col.Info"]),
        [""; 0]
    );
    assert_eq!(tshark::count(&files, r#"frame.comment contains "hunter2" || tcp.port == 9092"#), 0);
}

#[test]
fn every_case_on_this_kernel() {
    assert_all_cases_right(on_this_kernel("cases", "cases"));
}

fn every_case_on_debian(series: &'static str) {
    let machine = VirtualMachine::new(series, &format!("cases-{series}"));
    let truth = machine.shared.join("truth");
    print!("{}", machine.sh(&scenario(&machine.name, machine.number, &truth, "cases")));
    assert_all_cases_right(score(&machine.name, &truth));
}

#[test]
fn every_case_on_linux_6_1() {
    every_case_on_debian("6.1");
}

#[test]
fn every_case_on_linux_6_12() {
    every_case_on_debian("6.12");
}

#[test]
fn a_random_workload_has_no_wrong_name() {
    let seed = std::env::var("SEED").unwrap_or("1".into());
    let (score, _) = on_this_kernel("random", &format!("random:{seed}:100000"));
    let (right, blank) = (score.total(|tally| tally.right), score.total(|tally| tally.blank));
    assert_eq!((score.total(|tally| tally.wrong), score.total(|tally| tally.lost)), (0, 0), "seed {seed}\n{score}");
    assert!(right >= 100_000 && blank * 10_000 <= right, "seed {seed}\n{score}");
}

#[test]
fn lost_process_events_cost_names_for_a_moment_and_never_give_a_wrong_one() {
    let (stack, host) = (shared_stack(), Host::new("events-lost"));
    let (port, folder) = (order(Order::Serve(Service::Echo)), scratch("events-lost"));
    let probe = host.probe(stack, &[]);
    // Each step is a round trip by a new process, on a connection that outlives the loss.
    let script = format!(
        "cd {folder:?}; exec 3<>/dev/tcp/{}/{port}
         while read -r step; do
             if [ $step = flood ]; then for i in $(seq 1500); do /bin/true; done; fi
             bash -c 'printf $0-$$. >&3; read -rd . _ <&3' $step; touch $step
         done",
        peer::V4
    );
    let mut shell = host.command("bash").args(["-ec", &script]).stdin(std::process::Stdio::piped()).spawn().unwrap();
    let mut step = |name: &str| {
        std::io::Write::write_all(shell.stdin.as_mut().unwrap(), format!("{name}\n").as_bytes()).unwrap();
        wait_until(name, || folder.join(name).exists());
    };
    let is_archived = |text: &str| stack.has_archived(&host.name, text);
    step("before");
    wait_until("the look-ahead has passed", || is_archived("before-"));
    probe.pause();
    step("flood");
    probe.signal(Signal::SIGCONT);
    wait_until("the probe has caught up", || is_archived("flood-"));
    step("after");
    assert!(probe.stop().of("process events lost") > 0);
    drop(shell.stdin.take());
    shell.wait().unwrap();

    let rows = tshark::fields(
        &stack.evidence(&host.name),
        &format!("tcp.port == {port} && tcp.len > 0"),
        &["tcp.payload", "frame.comment"],
    );
    assert_eq!(rows.len(), 6);
    for row in rows {
        let payload = String::from_utf8(pidcap_tests::unhex(&row[0][0])).unwrap();
        let (step, pid) = payload.trim_end_matches('.').split_once('-').unwrap();
        assert_eq!(
            row[1][0],
            if step == "flood" { "NONE=events-lost".into() } else { format!("PID={pid}") },
            "{payload}"
        );
    }
}

/// The snapshots that a host has published.
fn snapshots(host: &str) -> usize {
    let mut config = shared_stack().client_config();
    config.set("group.id", "test").set("enable.partition.eof", "true");
    let consumer: BaseConsumer = config.create().unwrap();
    let mut partitions = rdkafka::TopicPartitionList::new();
    (0..4).for_each(|partition| {
        partitions.add_partition_offset(ProcessBatch::TOPIC, partition, rdkafka::Offset::Beginning).unwrap()
    });
    consumer.assign(&partitions).unwrap();
    let (mut count, mut ended) = (0, std::collections::HashSet::new());
    while ended.len() < 4 {
        match consumer.poll(DEADLINE).unwrap() {
            Err(KafkaError::PartitionEOF(partition)) => drop(ended.insert(partition)),
            record => {
                let batch = ProcessBatch::read(record.unwrap().payload().unwrap().to_vec().into()).unwrap();
                count += usize::from(
                    batch.header.unwrap().host == host && batch.snapshot.is_some_and(|snapshot| snapshot.part == 0),
                );
            }
        }
    }
    count
}

#[test]
fn names_carry_on_through_snapshots() {
    const STEPS: usize = 4500;
    let (stack, host) = (shared_stack(), Host::new("snapshots"));
    let port = order(Order::Serve(Service::Echo));
    let probe = host.probe(stack, &[]);
    // Long command lines bring snapshots on sooner. One process outlives them all on sockets of its own.
    host.sh(&format!(
        r#"exec 3<>/dev/tcp/{0}/{port} 4<>/dev/udp/{0}/{port} 5<>/dev/tcp/{0}/{port} 6<>/dev/udp/{0}/{port}
           talk='for fd in $fds; do printf %09d $$ >&$fd; read -rN 9 _ <&$fd; done'
           padding=$(printf %04000d 0)
           for _ in $(seq {STEPS}); do
               fds='3 4' bash -c "$talk" $padding
               fds='5 6'; eval "$talk"
           done"#,
        peer::V4
    ));
    assert_eq!(probe.stop().of("process events lost"), 0);

    let files = stack.evidence(&host.name);
    assert!(snapshots(&host.name) >= 3);
    let rows = tshark::fields(
        &files,
        &format!("(tcp.port == {port} && tcp.len > 0) || udp.port == {port}"),
        &["frame.comment", "tcp.payload", "udp.payload"],
    );
    assert!(rows.len() >= 8 * STEPS);
    for row in rows {
        let pid: u32 = String::from_utf8(pidcap_tests::unhex(&row[1..].concat()[0])).unwrap().parse().unwrap();
        assert_eq!(row[0][0], format!("PID={pid}"));
    }
}

#[test]
fn a_probe_records_nothing_of_processes_outside_its_namespaces() {
    let (stack, watched, other) = (shared_stack(), Host::new("watched"), Host::new("unwatched"));
    let port = order(Order::Serve(Service::Echo));
    let probe = watched.probe(stack, &["--no-mask"]);
    let talk = format!("exec 3<>/dev/tcp/{}/{port}; echo $0 >&3; read -r _ <&3", peer::V4);
    run(other.command("bash").args(["-c", &talk, "a-stranger"]));
    // It shares the watched host's network, and nothing else.
    run(std::process::Command::new("nsenter").args([
        "--net",
        "--target",
        &probe.pid.to_string(),
        "bash",
        "-c",
        &talk,
        "a-lodger",
    ]));
    run(watched.command("bash").args(["-c", &talk, "a-resident", "--password=unmasked"]));
    probe.stop();

    let files = stack.evidence(&watched.name);
    assert_eq!(tshark::count(&files, r#"frame contains "a-stranger""#), 0);
    assert_eq!(tshark::lines(&files, r#"frame contains "a-lodger""#, &["frame.comment"]), ["NONE=no-socket"; 2]);
    assert_eq!(tshark::count(&files, r#"frame contains "a-resident" && frame.comment == "NAME=bash""#), 2);
    let facts = |word: &str| {
        pidcap_tests::sh(&format!("grep -rlaF -e {word} {:?}/kafka/data/pidcap.processes-* || true", stack.folder))
    };
    assert_eq!((facts("a-stranger"), facts("a-lodger")), Default::default());
    assert_ne!(facts("--password=unmasked"), "");
}
