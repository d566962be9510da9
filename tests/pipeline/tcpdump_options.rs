//! The probe's `-c`, `-D` and `-w`, compared with tcpdump's.

use nix::sys::signal::Signal;
use pidcap_tests::{built, host::Host, run, tshark};

use crate::shared_stack;

#[test]
fn a_count_publishes_the_first_packets_and_reports_no_loss_after_them() {
    const COUNT: usize = 10;
    let stack = shared_stack();
    let host = Host::new("counted");
    let sink = host.add_sink();
    let probe = host.probe(stack, &["-c", &COUNT.to_string(), "-B", "64", "ip and udp"]);
    // While the probe is paused, the packets after COUNT would overflow the ring.
    probe.pause();
    run(host.command(built("flood")).args([&sink, "64", "100000", "5000"]));
    probe.signal(Signal::SIGCONT);
    let counts = probe.wait_for_exit();

    assert_eq!(counts.of("packets captured"), COUNT);
    assert_eq!(counts.of("lost: buffer full"), 0);
    let files = stack.evidence(&host.name);
    let payloads = tshark::lines(&files, r#"frame.comment == "NAME=flood""#, &["udp.payload"]);
    let numbers: Vec<_> = payloads.iter().map(|payload| usize::from_str_radix(&payload[..8], 16).unwrap()).collect();
    assert_eq!(numbers, Vec::from_iter(0..COUNT));
    let status = stack.status(&host.name).unwrap();
    assert_eq!(status.lost(), 0);
    let last_time: f64 = tshark::lines(&files, "", &["frame.time_epoch"])[COUNT - 1].parse().unwrap();
    assert!(status.extent()[1] - last_time < 0.001, "coverage must end at {last_time}: {status:?}");
}

#[test]
fn interfaces_are_listed_and_selected_by_the_numbers_that_tcpdump_gives() {
    let host = Host::new("numbered");
    host.sh("ip link add unused type bridge");
    // A descriptor reaches the program wherever the checkout is.
    let listing =
        host.sh(&format!("setpriv --reuid 65534 --clear-groups /proc/self/fd/3 -D 3<{:?}", built("pidcap-probe")));
    assert_eq!(
        listing,
        "1.eth0 (captured by default) [Up, Running]\n\
         2.any (all that are captured by default) [Up, Running]\n\
         3.lo (captured by default) [Up, Running, Loopback]\n\
         4.unused [none]\n"
    );
    assert_eq!(host.sh("tcpdump -D | grep Running | cut -d ' ' -f 1"), "1.eth0\n2.any\n3.lo\n");
    let probe = host.probe(shared_stack(), &["-i", "3"]);
    assert!(probe.log().contains("capturing on lo\n"), "{}", probe.log());
}

#[test]
fn writing_a_file_is_refused_with_the_command_that_does_it() {
    let host = Host::new("writing");
    for options in [&["-w", "out.pcap"][..], &["--brokers", "127.0.0.1:9", "-i", "lo", "-w", "-"]] {
        let output = host.command(built("pidcap-probe")).args(options).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{message}");
        assert!(message.contains("sudo pidcap capture -w FILE"), "{message}");
    }
}
