//! `pidcap capture`, which does tcpdump's job on a temporary back end.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
};

use nix::sys::signal::Signal;
use pidcap_tests::{
    built,
    host::{Host, Tool},
    peer, project, run, sh, tshark, wait_until,
};

use crate::{bad_input::assert_one_line, scratch};

const SUDO_UID: u32 = 1234;

/// As under sudo, in `directory`, with its temporary files in `directory/tmp`.
fn build_capture_command(host: &Host, directory: &Path, options: &[&str]) -> Command {
    fs::create_dir_all(directory.join("tmp")).unwrap();
    let mut command = host.command(built("pidcap"));
    command.arg("capture").args(options).current_dir(directory);
    command.env("TMPDIR", directory.join("tmp")).env("XDG_STATE_HOME", directory.join("state"));
    command.env("SUDO_UID", SUDO_UID.to_string()).env("SUDO_GID", SUDO_UID.to_string());
    command
}

fn list_product_processes(host: &Host) -> String {
    host.sh("pgrep --list-full 'java|pidcap|stack|flock' || true")
}

fn count_temporary_files(directory: &Path) -> usize {
    fs::read_dir(directory.join("tmp")).unwrap().count()
}

#[test]
fn an_interrupt_leaves_a_named_sealed_export_and_nothing_else() {
    let host = Host::new("captured");
    let directory = scratch("captured");
    host.sh(&format!("WEB=127.0.0.1 WEB6= OUTSIDE=127.0.0.1 {:?} {directory:?}", project("lab/demo/serve")));
    let mut capture = Tool::start(&mut build_capture_command(&host, &directory, &["-w", "out file.pcapng"]));
    host.sh("curl --disable --noproxy '*' --silent --fail http://127.0.0.1/");
    capture.signal(Signal::SIGINT);
    wait_until("it seals", || capture.log().contains("sealing"));
    let status = capture.end(Signal::SIGINT);
    assert!(status.success(), "{status}: {}", capture.log());

    let files = [directory.join("out file.pcapng")];
    assert_eq!(tshark::count(&files, r#"http.request && frame.comment == "NAME=curl""#), 1);
    assert_eq!(tshark::lines(&files, "tcp && tcp.port != 80", &["tcp.port"]), [""; 0], "the back end's own traffic");
    assert!(capture.log().contains(" 0 not sealed yet"), "{}", capture.log());
    sh(&format!(
        "cd {directory:?}; sha256sum --check *.receipt
         echo \"operator $(cat state/pidcap/operator-key.pub)\" >signers
         ssh-keygen -Y verify -f signers -I operator -n pidcap-receipt -s *.receipt.sig <'out file.pcapng.receipt'"
    ));
    assert_eq!(files[0].metadata().unwrap().uid(), SUDO_UID);
    assert_eq!(list_product_processes(&host), "");
    assert_eq!(count_temporary_files(&directory), 0);
}

#[test]
fn tcpdump_options_select_the_packets() {
    let host = Host::new("capture-options");
    let directory = scratch("capture-options");
    let options = ["-i", "eth0", "-s", "50", "-c", "3", "-w", "three.pcapng", "udp", "port", "9"];
    let capture = Tool::start(&mut build_capture_command(&host, &directory, &options));
    let send = |address: &str, port: u16| host.sh(&format!("echo more-than-eight-bytes >/dev/udp/{address}/{port}"));
    send("127.0.0.1", 9);
    send(&peer::V4.to_string(), 10);
    for _ in 0..5 {
        send(&peer::V4.to_string(), 9);
    }
    capture.wait_for_exit();

    let files: [PathBuf; 1] = [directory.join("three.pcapng")];
    let fields = ["frame.interface_name", "frame.cap_len", "udp.dstport"];
    assert_eq!(tshark::lines(&files, "frame", &fields), ["eth0 50 9"; 3]);
    assert_eq!(tshark::count(&files, r#"frame.comment == "NAME=bash""#), 3);
    assert!(run(&mut build_capture_command(&host, &directory, &["-D"])).contains(".eth0"));
}

#[test]
fn a_killed_capture_leaves_nothing_running() {
    let host = Host::new("capture-killed");
    let directory = scratch("capture-killed");
    Tool::start(&mut build_capture_command(&host, &directory, &["-w", "out.pcapng"])).end(Signal::SIGKILL);
    wait_until("the back end has stopped", || list_product_processes(&host).is_empty());
}

#[test]
fn mistakes_are_refused_before_the_back_end_starts() {
    let host = Host::new("capture-mistaken");
    let directory = scratch("capture-mistaken");
    for (options, cause, remedy) in [
        (&["-w", "/proc/out.pcapng"][..], "cannot write", "give -w"),
        (&["-w", "tmp"], "is a directory", "give -w"),
        (&["-w", "out.pcapng", "-i", "eth7"], "no interface \"eth7\"", "one of lo, eth0"),
        (&["-w", "out.pcapng", "tcp", "prot", "80"], "cannot use the filter", "pcap-filter"),
        (&["-w", "out.pcapng", "--host", "../up"], "is unfit for a path", "--host"),
    ] {
        assert_one_line(&mut build_capture_command(&host, &directory, options), cause, remedy);
    }
    assert_eq!(count_temporary_files(&directory), 0);
}
