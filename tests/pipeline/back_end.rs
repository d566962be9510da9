//! Kafka, Flink and the archiver when records are bad, parts die, or the probe is their neighbour.

use std::{fs, net::UdpSocket, path::PathBuf, process::Command, time::Instant};

use nix::sys::signal::Signal;
use pidcap_schemas::{Attribution, Header, Names, PacketBatch, Position, ProcessBatch, Record, attribution::Kind};
use pidcap_tests::{DEADLINE, built, host::Host, peer, project, run, sh, stack::Stack, tshark, wait_until};
use prost::Message;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::{own_stack, scratch, shared_stack};

fn say(host: &Host, words: &str) {
    host.sh(&format!("echo {words} > /dev/udp/{}/9", peer::V4));
}

fn named_copies(files: &[PathBuf], words: &str) -> usize {
    tshark::count(files, &format!(r#"!icmp && frame contains {words:?} && frame.comment == "NAME=bash""#))
}

#[test]
fn malformed_records_are_set_aside_and_stop_nobody() {
    let (stack, host) = (own_stack(), Host::new("bystander"));
    let probe = host.probe(&stack, &[]);
    say(&host, "before-the-garbage");
    let producer: BaseProducer = stack.client_config().create().unwrap();
    let header = |host: &str| Some(Header { host: host.into(), sequence: 1, ..Header::default() });
    let names = |partition, offset| {
        Some(Kind::Names(Names { batch: Some(Position { partition, offset }), ..Names::default() }.into()))
    };
    let mut records = vec![
        (
            PacketBatch::TOPIC,
            PacketBatch { version: 1, header: header("cut"), packets: vec![0; 7].into(), ..Default::default() }
                .encode_to_vec(),
            "is cut short",
        ),
        (
            PacketBatch::TOPIC,
            PacketBatch { version: 1, header: header("../up"), ..Default::default() }.encode_to_vec(),
            "unfit for a path",
        ),
        (
            Attribution::TOPIC,
            Attribution { version: 1, header: header("../up"), kind: names(0, 0) }.encode_to_vec(),
            "unfit for a path",
        ),
        (
            Attribution::TOPIC,
            Attribution { version: 1, header: header("lost"), kind: names(0, 5000) }.encode_to_vec(),
            "does not hold",
        ),
        (
            Attribution::TOPIC,
            Attribution { version: 1, header: header("lost"), kind: names(99, 0) }.encode_to_vec(),
            "does not hold",
        ),
    ];
    for topic in [PacketBatch::TOPIC, ProcessBatch::TOPIC, Attribution::TOPIC] {
        records.push((topic, b"\xff\xff not protobuf".to_vec(), "not a pidcap record"));
        records.push((topic, fs::read(project("schemas/vectors/v99.binpb")).unwrap(), "format version 99 is unknown"));
        records.push((topic, Vec::new(), "format version 0 is unknown"));
    }
    for partition in 0..4 {
        for (topic, value, _) in &records {
            producer.send(BaseRecord::<(), _>::to(topic).partition(partition).payload(value)).unwrap();
        }
    }
    producer.flush(DEADLINE).unwrap();
    say(&host, "after-the-garbage");
    probe.stop();

    let files = stack.evidence(&host.name);
    assert_eq!((named_copies(&files, "before-the-garbage"), named_copies(&files, "after-the-garbage")), (1, 1));
    wait_until("all are counted", || stack.log("archiver").contains(&format!("({} so far)", 4 * records.len())));
    let set_aside: Vec<_> =
        fs::read_dir(stack.archive().join("_rejected")).unwrap().map(|entry| entry.unwrap().path()).collect();
    for (topic, value, reason) in &records {
        let is_it = |file: &&PathBuf| {
            file.file_name().unwrap().to_str().unwrap().starts_with(topic)
                && file.extension().unwrap() == "bin"
                && fs::read(file).unwrap() == *value
                && fs::read_to_string(file.with_extension("txt")).unwrap().contains(reason)
        };
        assert_eq!(set_aside.iter().filter(is_it).count(), 4, "{topic}: {reason}");
    }
    stack.down();
}

fn await_progress(stack: &Stack, host: &Host, words: &str) {
    say(host, words);
    wait_until(words, || stack.has_archived(&host.name, words));
}

#[test]
fn without_a_spool_a_stalled_broker_costs_counted_packets_and_neither_memory_nor_a_core() {
    const SENT: usize = 150_000;
    let (stack, host) = (own_stack(), Host::new("patient"));
    let sink = host.add_sink();
    let probe = host.probe(&stack, &["--spool-size", "0", "ip and udp"]);
    sh(&format!("kill -STOP {}", stack.pid("kafka")));
    let (began, cpu_before) = (Instant::now(), probe.cpu_time());
    run(host.command(built("flood")).args([&sink, "1400", "50000", &SENT.to_string()]));
    // Waiting by spinning would take all of the time, on a machine of any speed.
    assert!(probe.cpu_time() - cpu_before < began.elapsed() / 2);
    assert!(probe.peak_kib() < 160 << 10, "{} KiB", probe.peak_kib());
    sh(&format!("kill -CONT {}", stack.pid("kafka")));
    let counts = probe.stop();
    let lost = counts.of("lost: spool full") + counts.of("lost: buffer full");
    stack.down();

    let named = tshark::count(&stack.files(&host.name, "pcapng"), r#"frame.comment == "NAME=flood""#);
    assert!(lost > 0 && named + lost == SENT, "{named} named, {lost} lost");
}

#[test]
fn a_spool_on_a_full_disk_leaves_a_stall_to_memory() {
    const SENT: usize = 15_000;
    let (stack, host, disk) = (own_stack(), Host::new("crowded"), scratch("crowded"));
    let sink = host.add_sink();
    host.sh(&format!("mount -t tmpfs -o size=20m none {disk:?}; head -c 19900K /dev/zero >{disk:?}/ballast"));
    let probe = host.probe(&stack, &["--spool", disk.to_str().unwrap(), "ip and udp"]);
    sh(&format!("kill -STOP {}", stack.pid("kafka")));
    // More than makes it turn to the spool, and less than its memory holds.
    run(host.command(built("flood")).args([&sink, "1400", "10000", &SENT.to_string()]));
    sh(&format!("kill -CONT {}", stack.pid("kafka")));
    assert!(!probe.log().contains("cannot spool"), "{}", probe.log());
    assert_eq!(probe.stop().of("packets captured"), SENT);
    stack.down();
    assert_eq!(tshark::count(&stack.files(&host.name, "pcapng"), r#"frame.comment == "NAME=flood""#), SENT);
}

#[test]
fn a_killed_probes_packets_are_sealed_after_a_while() {
    let (stack, host) = (shared_stack(), Host::new("killed"));
    let mut probe = host.probe(stack, &[]);
    await_progress(stack, &host, "last-words");
    probe.end(Signal::SIGKILL);
    assert_eq!(named_copies(&stack.evidence(&host.name), "last-words"), 1);
    assert_eq!(stack.status(&host.name).unwrap().gaps().last().unwrap().2, "probe-silent");
}

#[test]
fn a_probe_beside_the_back_end_does_not_feed_on_itself() {
    let (host, folder) = (Host::new("all-in-one"), scratch("all-in-one"));
    fs::write(folder.join("notes.txt"), "not the stack's").unwrap();
    let stack = Stack { folder, brokers: "127.0.0.1:9092".into(), client: Vec::new() };
    let script = |action: &str| host.sh(&format!("{:?} {action} --dir {:?}", project("deploy/stack"), stack.folder));
    script("up");
    let listeners = host.sh("ss -Hlntu");
    assert!(listeners.contains(":9092 ") && listeners.lines().all(|line| line.contains("127.0.0.1")), "{listeners}");
    let answering =
        host.sh("for port in $(ss -Hltn | awk '{ sub(/.*:/, \"\", $4); print $4 }'); do for scheme in http https; do
             curl --noproxy '*' -skfm 5 $scheme://127.0.0.1:$port/jobs || true
         done; done");
    assert_eq!(answering, "", "Flink takes jobs from any local user");

    let probe = host.probe(&stack, &[]);
    let sink = UdpSocket::bind((peer::V4, 0)).unwrap();
    run(host.command(built("flood")).args([&sink.local_addr().unwrap().to_string(), "1400", "10000", "10000"]));
    // Each round takes a look-ahead, in which an echo would grow many times over.
    (0..4).for_each(|round| await_progress(&stack, &host, &format!("round-{round}.")));
    let token_file = stack.folder.join("console/owner-token");
    let download = format!(
        "curl -sf -H @<(printf 'Authorization: Bearer '; cat {token_file:?}) 'http://127.0.0.1:9470/api/connections?q=udp'"
    );
    host.sh(&download);
    // The listeners of restarted parts are younger than the probe.
    for part in ["console", "archiver"] {
        host.sh(&format!("kill -9 {}; flock {:?} true", stack.pid(part), stack.folder.join(format!("{part}.log"))));
    }
    script("up");
    host.sh(&download);
    probe.stop();
    script("down");
    assert_eq!(host.sh("pgrep 'java|pidcap' || true"), "");

    let files = stack.files(&host.name, "pcapng");
    assert_eq!(tshark::lines(&files, "tcp", &["tcp.srcport", "tcp.dstport", "tcp.flags"]), Vec::<String>::new());
    assert!(!stack.has_archived(&host.name, fs::read_to_string(token_file).unwrap().trim()));
    let status = stack.status(&host.name).unwrap();
    assert!(status.count("/omitted/excluded_stack") > 0);
    assert!(status.count("/omitted/excluded_probe") > 0);
}

#[test]
fn the_same_jar_runs_on_a_cluster() {
    let (stack, host, folder) = (own_stack(), Host::new("clustered"), scratch("cluster"));
    stack.kill("enricher");
    let settings = format!(
        "jobmanager.rpc.address: 127.0.0.1\nrest.address: 127.0.0.1\ntaskmanager.host: 127.0.0.1\nparallelism.default: 2
taskmanager.numberOfTaskSlots: 2\ntaskmanager.cpu.cores: 2\nio.tmp.dirs: {}\n{}",
        folder.display(),
        ["task.heap.size", "task.off-heap.size", "framework.heap.size", "framework.off-heap.size", "managed.size", "network.min", "network.max", "jvm-metaspace.size", "jvm-overhead.min", "jvm-overhead.max"]
            .map(|pool| format!("taskmanager.memory.{pool}: 128m\n"))
            .concat()
    );
    fs::write(folder.join("config.yaml"), settings).unwrap();
    let flink = |class: &str| {
        let mut java = Command::new("java");
        java.env("FLINK_CONF_DIR", &folder).arg("--add-opens=java.base/java.util=ALL-UNNAMED");
        java.arg("-cp").arg(project("enricher/target/flink/*")).arg(format!("org.apache.flink.{class}"));
        java
    };
    let daemons = ["runtime.entrypoint.StandaloneSessionClusterEntrypoint", "runtime.taskexecutor.TaskManagerRunner"]
        .map(|class| {
            let log = fs::File::create(folder.join(format!("{class}.log"))).unwrap();
            flink(class).arg("--configDir").arg(&folder).stderr(log).spawn().unwrap()
        });
    wait_until("the cluster listens", || std::net::TcpStream::connect("127.0.0.1:8081").is_ok());
    let mut submit = flink("client.cli.CliFrontend");
    run(submit
        .args(["run", "--detached"])
        .arg(project("enricher/target/pidcap-enricher.jar"))
        .args(stack.get_client_arguments("admin")));

    let probe = host.probe(&stack, &[]);
    say(&host, "through-the-cluster");
    probe.stop();
    assert_eq!(named_copies(&stack.evidence(&host.name), "through-the-cluster"), 1);
    for mut daemon in daemons {
        daemon.kill().unwrap();
        daemon.wait().unwrap();
    }
    ["archiver", "kafka"].into_iter().for_each(|part| stack.kill(part));
}
