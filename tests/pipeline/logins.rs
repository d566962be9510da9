//! The embedded back end admits only those who hold its logins.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    os::unix::fs::PermissionsExt,
    process::Command,
};

use pidcap_tests::{DEADLINE, built, host::Host, peer, run, sh, stack::Stack, tshark};

use crate::{bad_input::assert_one_line, scratch, shared_stack};

/// Kafka's UNSUPPORTED_SASL_MECHANISM. A listener that needs no login answers ILLEGAL_SASL_STATE.
const UNSUPPORTED_MECHANISM: u8 = 33;

fn requires_kafka_login(address: &str) -> bool {
    // SaslHandshake, version 1, for the mechanism PLAIN.
    let request = b"\0\0\0\x11\0\x11\0\x01\0\0\0\x01\0\0\0\x05PLAIN";
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    stream.write_all(request).unwrap();
    let mut response = [0; 10];
    stream.read_exact(&mut response).is_ok() && response[4..] == [0, 0, 0, 1, 0, UNSUPPORTED_MECHANISM]
}

fn requires_client_certificate(address: &str) -> bool {
    let handshake = sh(&format!("timeout 60 openssl s_client -tls1_2 -msg -connect {address} </dev/null 2>&1 || true"));
    let has_completed = handshake.lines().any(|line| line.starts_with("<<<") && line.ends_with("Finished"));
    handshake.contains("CertificateRequest") && !has_completed
}

fn list_listeners(stack: &Stack, part: &str) -> Vec<String> {
    let addresses = sh(&format!("ss -Hltunp | awk '/pid={},/ {{ print $5 }}'", stack.pid(part)));
    addresses.lines().map(str::to_owned).collect()
}

fn build_drain_command(brokers: &str) -> Command {
    let mut command = Command::new(built("pidcap"));
    command.args(["drain", "--brokers", brokers]);
    command
}

#[test]
fn every_port_requires_a_login_or_a_key() {
    let stack = shared_stack();
    let mut kafka_addresses = list_listeners(stack, "kafka");
    kafka_addresses.retain(|address| address.contains("127.0.0.1"));
    assert_eq!(kafka_addresses.len(), 2, "the controller's and the parts' listeners");
    for address in kafka_addresses {
        assert!(requires_kafka_login(&address), "{address}");
    }
    let flink_addresses = list_listeners(stack, "enricher");
    assert_eq!(flink_addresses.len(), 2, "the REST and blob servers");
    for address in flink_addresses {
        assert!(requires_client_certificate(&address), "{address}");
    }
    for part in ["archiver", "disk-monitor"] {
        assert_eq!(list_listeners(stack, part), [""; 0], "{part}");
    }
}

#[test]
fn no_other_user_can_read_a_login_or_see_it_in_arguments() {
    let stack = shared_stack();
    for user in ["probe", "reader", "admin"] {
        let login_file = stack.get_login_file(user);
        assert_eq!(login_file.metadata().unwrap().permissions().mode() & 0o777, 0o600, "{user}");
        let properties = java_properties::read(fs::File::open(login_file).unwrap()).unwrap();
        assert!(!sh("ps -eww -o args").contains(&properties["sasl.password"]), "{user}");
    }
    for name in ["", "private", "kafka", "enricher", "archive", "console"] {
        assert_eq!(stack.folder.join(name).metadata().unwrap().permissions().mode() & 0o777, 0o700, "{name}");
    }
}

#[test]
fn a_client_without_the_right_login_is_told_which_file_to_give() {
    let stack = shared_stack();
    let host = Host::new("anonymous");
    let mut probe = host.command(built("pidcap-probe"));
    probe.args(["--brokers", &stack.brokers, "--host", &host.name]);
    let with_login = |user: &str, options: &[&str]| {
        let mut command = build_drain_command(&stack.brokers);
        command.arg("-F").arg(stack.get_login_file(user)).args(options);
        command
    };
    let cases = [
        (probe, "requires a login", "-F DIR/probe.properties"),
        (build_drain_command(&stack.brokers), "requires a login", "-F DIR/reader.properties"),
        (with_login("reader", &["-Xsecurity.protocol=sasl_plaintext"]), "requires a login", "--tls"),
        (with_login("reader", &["-Xsasl.password=guess"]), "the login was refused", "-F"),
        (with_login("probe", &[]), "denies this user access", "ACLs"),
    ];
    // Some wait 10 s for the broker to answer.
    std::thread::scope(|scope| {
        for (mut command, cause, remedy) in cases {
            scope.spawn(move || assert_one_line(&mut command, cause, remedy));
        }
    });
}

#[test]
fn the_reader_cannot_forge_records() {
    let host = Host::new("forger");
    let mut probe = host.command(built("pidcap-probe"));
    probe.args(shared_stack().get_client_arguments("reader")).args(["--host", &host.name, "--spool-size", "0"]);
    let output = probe.output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("Kafka refused a record"), "{output:?}");
}

#[test]
fn the_printed_command_captures_after_the_state_files_were_damaged() {
    let stack = Stack::unstarted(&scratch("damaged: state"));
    let host = Host::new("printed");
    stack.resume();
    sh(&format!(
        "cd {:?}; truncate --size 0 *.pid *.properties private/*.properties private/logins/* kafka/listen",
        stack.folder
    ));
    let printed = run(&mut stack.script("up"));
    let (_, command) = printed.lines().last().unwrap().split_once(": sudo ").unwrap();
    let probe =
        pidcap_tests::host::Tool::start(host.command("bash").arg("-c").arg(format!("exec {command} --host printed")));
    host.sh(&format!("echo logged-in >/dev/udp/{}/9", peer::V4));
    probe.stop();
    stack.down();
    let filter = r#"!icmp && frame contains "logged-in" && frame.comment == "NAME=bash""#;
    assert_eq!(tshark::count(&stack.files(&host.name, "pcapng"), filter), 1);
    assert_eq!(sh(&format!("grep -lsF {:?} /proc/[0-9]*/environ || true", stack.folder)), "");
}
