//! Archivers that share a folder, hosts that share an archiver, and topics that grow.

use std::process::Command;

use nix::sys::signal::Signal;
use pidcap_schemas::{PacketBatch, Record};
use pidcap_tests::{
    built,
    host::Host,
    run,
    service::Service,
    sh,
    simulated::{Simulated, flat, now_s},
    stack::Stack,
    tshark, wait_until,
};

use crate::{own_stack, scratch, shared_stack};

fn archiver(stack: &Stack, name: &str) -> Service {
    let mut command = stack.pidcap("archive");
    command.args(stack.get_client_arguments("admin")).args([
        "-X",
        "session.timeout.ms=6000",
        "-X",
        "heartbeat.interval.ms=500",
        "--key",
    ]);
    Service::start(command.arg(stack.folder.join("keys/signing-key")), stack.folder.join(format!("{name}.log")))
}

fn await_partitions(archiver: &Service, count: usize) {
    let holds = |line: &str| line.contains(&format!("archiving {count} "));
    wait_until("it has its share", || {
        archiver.log().lines().rfind(|line| line.contains("archiving")).is_some_and(holds)
    });
}

fn assert_as_a_replay(stack: &Stack) {
    run(&mut stack.verify());
    let compared = run(stack.replay().arg("--compare").arg(stack.archive()));
    assert!(compared.lines().rev().skip(1).all(|line| line.starts_with("MATCH")), "{compared}");
}

#[test]
fn an_archiver_that_freezes_and_wakes_doubles_nothing_and_forks_no_chain() {
    const SECONDS: usize = 300;
    let stack = own_stack();
    stack.kill("archiver");
    let (steady, frozen) = (archiver(&stack, "steady"), archiver(&stack, "frozen"));
    [&steady, &frozen].into_iter().for_each(|archiver| await_partitions(archiver, 2));
    let hosts: Vec<_> = (0..8)
        .map(|number| Simulated::new(&format!("shared{number}"), now_s() / 60 * 60, SECONDS as u64, 20))
        .collect();
    let publish = |seconds: std::ops::Range<usize>| {
        for host in &hosts {
            stack.publish(
                &host.host,
                flat(&host.facts()[seconds.clone()]).chain(flat(&host.packets()[seconds.clone()])),
            );
        }
    };
    publish(0..30);
    // Packets in its files show that it has let go of their hosts' locks.
    wait_until("every file is open", || hosts.iter().all(|host| stack.has_archived(&host.host, "NAME=sender")));
    frozen.signal(Signal::SIGSTOP);
    // It wakes with its files open and these records at hand, after the other has sealed them.
    publish(30..150);
    wait_until("they are sealed", || hosts.iter().all(|host| stack.files(&host.host, "pcapng").len() >= 2));
    frozen.signal(Signal::SIGCONT);
    publish(150..SECONDS);
    stack.drain();
    await_partitions(&frozen, 2);

    for host in &hosts {
        let status = stack.status(&host.host).unwrap();
        let in_files = tshark::count(&stack.evidence(&host.host), "udp");
        assert_eq!((status.count("/archived"), status.lost(), in_files), (20 * SECONDS, 0, 20 * SECONDS));
    }
    assert_as_a_replay(&stack);
    drop((steady, frozen));
    ["enricher", "kafka"].into_iter().for_each(|part| stack.kill(part));
}

#[test]
fn a_host_with_too_many_runs_has_its_oldest_sealed_and_loses_nothing() {
    let (stack, minute_s) = (shared_stack(), now_s() / 60 * 60);
    let runs: Vec<_> = (0..70).map(|run| Simulated::new("crowd", minute_s - 60 * run, 6, 1)).collect();
    let publish = |seconds: std::ops::Range<usize>| {
        let of_run =
            |run: &Simulated| [&run.facts()[seconds.clone()], &run.packets()[seconds.clone()]].concat().concat();
        stack.publish_for_hosts(runs.iter().flat_map(of_run).map(|(topic, value)| ("crowd", topic, value)));
    };
    publish(0..4);
    wait_until("64 are open", || {
        (stack.files("crowd", "partial").len(), stack.files("crowd", "pcapng").len()) == (64, 6)
    });
    publish(4..6);
    stack.drain();
    let status = stack.status("crowd").unwrap();
    assert_eq!((status.count("/archived"), status.lost()), (6 * 70, 0));
}

#[test]
fn partitions_are_added_under_a_running_probe_and_a_spool_and_nothing_is_lost() {
    let (stack, host, spools) = (own_stack(), Host::new("growing"), scratch("spools"));
    let sink = host.add_sink();
    // Among 7 partitions, each of these names has one of the new ones.
    let probe = |name| host.probe_as(name, &stack, &["--spool", spools.to_str().unwrap(), "ip and udp"]);
    let send = || run(host.command(built("flood")).args([&sink, "100", "1000", "1000"]));
    let (running, mut killed) = (probe("lasting"), probe("killed"));
    send();
    // Its run's last record waits in the spool.
    wait_until("all is in a file", || tshark_count(&stack, "killed") == 1000);
    killed.end(Signal::SIGKILL);

    let topics = |options: &str| {
        sh(&format!("{:?} topics {} {options}", built("pidcap"), stack.format_client_arguments("admin")))
    };
    assert_eq!(topics("--partitions 7").matches("done: grow").count(), 3);
    wait_until("the check passes", || {
        Command::new(built("pidcap"))
            .args(["topics", "--check", "--partitions", "7"])
            .args(stack.get_client_arguments("admin"))
            .output()
            .unwrap()
            .status
            .success()
    });
    let (heir, newcomer) = (probe("killed"), probe("new"));
    send();
    [running, heir, newcomer].into_iter().for_each(|probe| drop(probe.stop()));
    for (name, sent) in [("lasting", 2000), ("killed", 2000), ("new", 1000)] {
        assert_eq!(tshark::count(&stack.evidence(name), r#"frame.comment == "NAME=flood""#), sent, "{name}");
        let partitions =
            sh(&format!("grep -rh '\"partition\"' {:?}/{name} | tr -dc '0-9\\n' | sort -u", stack.archive()));
        let partition: i32 = partitions.trim().parse().expect(&partitions);
        assert_eq!(partition >= 4, name == "new", "{name} is in partition {partition} of {}", PacketBatch::TOPIC);
    }
    assert_as_a_replay(&stack);
    stack.down();
}

/// In its files so far, the unfinished one too.
fn tshark_count(stack: &Stack, host: &str) -> usize {
    let script = format!("cat {:?}/{host}/*/*.pcapng* 2>/dev/null | tshark -r - 2>/dev/null | wc -l", stack.archive());
    sh(&script).trim().parse().unwrap()
}
