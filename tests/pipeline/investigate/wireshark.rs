use std::process::Command;

use nix::sys::signal::Signal;
use pidcap_tests::{host::Host, run, service::Service, tshark, wait_until};

use super::scene;
use crate::scratch;

/// That of a user who has run `pidcap wireshark`.
fn installed(name: &str) -> impl Fn() -> Command {
    let home = scratch(name);
    let in_home = move |mut command: Command| {
        command.env("HOME", &home).env_remove("XDG_CONFIG_HOME").env_remove("WIRESHARK_CONFIG_DIR");
        command
    };
    run(&mut in_home(scene().pidcap("wireshark")));
    move || in_home(Command::new("tshark"))
}

#[test]
fn the_archive_is_an_interface_and_the_profile_has_process_columns() {
    let tshark = installed("wireshark's home");
    let interfaces = run(tshark().arg("-D"));
    assert!(interfaces.contains("pidcap-archive") && interfaces.contains("pidcap-live"), "{interfaces}");
    let shown = run(tshark().args([
        "-n",
        "-C",
        "pidcap",
        "-i",
        "pidcap-archive",
        "-f",
        "machine desk and name curl and after 1 hour ago",
    ]));
    let expected = tshark::lines(&scene().files(), r#"frame.comment == "NAME=curl""#, &["frame.comment"]);
    let columns: Vec<_> =
        shown.lines().map(|line| line.split_whitespace().skip(3).take(5).collect::<Vec<_>>().join(" ")).collect();
    assert_eq!(columns.len(), expected.len());
    assert!(columns.iter().all(|columns| *columns == format!("desk eth0 {}", expected.last().unwrap())), "{shown}");

    let refused = tshark().args(["-i", "pidcap-archive", "-f", "nmae curl"]).output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("did you mean"), "{refused:?}");
}

#[test]
fn the_live_tail_shows_each_new_packet_once_across_seals() {
    let (scene, tshark, host) = (scene(), installed("tail"), Host::new("tailed"));
    let (sink, mut probe) = (host.add_sink().replace(":9", ""), host.probe(&scene.stack, &[]));
    let send = |port: u16| host.sh(&format!("echo >/dev/udp/{sink}/{port}"));
    send(6000);
    let filter = format!("port 6001-6999 and after {}", jiff::Timestamp::now());
    let options = ["-l", "-T", "fields", "-e", "udp.dstport", "-i", "pidcap-live", "-f", &filter];
    let mut tail = Service::start(tshark().args(options), scratch("tail").join("log"));
    for port in 6001..6005 {
        send(port);
        if port == 6002 {
            probe.stop();
            probe = host.probe(&scene.stack, &[]);
        }
        tail.await_log(&format!("{port}\n"));
    }
    probe.stop();
    scene.stack.drain();
    tail.signal(Signal::SIGINT);
    wait_until("tshark has ended", || tail.has_ended());
    let ports: Vec<u16> = tail.log().lines().filter_map(|line| line.parse().ok()).collect();
    assert!(ports == [6001, 6002, 6003, 6004] && !tail.log().contains("rror"), "{}", tail.log());
}
