//! Each mistake gets one line, with its cause and its remedy.

use std::process::Command;

use pidcap_tests::{built, host::Host, project};

use crate::{scratch, shared_stack};

/// Returns the line.
#[track_caller]
pub fn assert_one_line(command: &mut Command, cause: &str, remedy: &str) -> String {
    let output = command.output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    let is_clear = said.lines().count() == 1 && said.contains(cause) && said.contains(remedy);
    assert!(is_clear && output.status.code() == Some(1), "{command:?}: {}: {said}", output.status);
    said
}

#[test]
fn the_probe_explains_what_stops_it() {
    let (host, client) = (Host::new("mistaken"), shared_stack().format_client_arguments("probe"));
    let probe = |setting: &str, options: &str| {
        let mut command = host.command("unshare");
        let script = format!("{setting} {:?} {options}", built("pidcap-probe"));
        command.args(["--mount", "bash", "-ec", &script]);
        command
    };
    let usual = format!("{client} --host mistaken");
    for (setting, options, cause, remedy) in [
        ("setpriv --bounding-set -all", usual.clone(), "not privileged", "run as root"),
        ("mount -t tmpfs none /sys/kernel/btf;", usual.clone(), "cannot read BTF", "CONFIG_DEBUG_INFO_BTF=y"),
        ("umount /sys/fs/cgroup;", usual.clone(), "no cgroup2", "mount -t cgroup2"),
        ("", format!("{usual} -i eth7"), "no interface \"eth7\"", "one of lo, eth0"),
        ("", format!("{client} --host ../up"), "\"../up\" is unfit for a path", "--host"),
        ("", format!("{usual} tcp prot 80"), "cannot use the filter \"tcp prot 80\"", "pcap-filter"),
        ("", format!("{usual} --policy /run/none"), "cannot use the policy \"/run/none\"", "No such file"),
        ("", format!("{usual} --spool /proc/spool"), "cannot spool to \"/proc/spool\"", "a writable folder"),
        ("", format!("{usual} -X acks=1"), "acks must stay all", "remove it"),
        ("", "--brokers 192.0.2.1:9092".into(), "in clear text to 192.0.2.1", "--clear-text anywhere"),
        ("", format!("{usual} --host-key /proc/key"), "cannot make the key", "a writable folder"),
        ("", format!("{usual} --metrics 192.0.2.1:1"), "cannot listen on", "a free port"),
        ("", "--brokers 127.0.0.1:1 --host mistaken".into(), "Connection refused", "check --brokers"),
    ] {
        assert_one_line(&mut probe(setting, &options), cause, remedy);
    }
}

#[test]
fn a_cgroup_mount_from_outside_the_namespace_is_not_used() {
    let host = Host::new("nested");
    let script = format!(
        "mkdir /sys/fs/cgroup/inner; echo 0 > /sys/fs/cgroup/inner/cgroup.procs; unshare --cgroup {:?} --check",
        built("pidcap-probe")
    );
    assert_one_line(host.command("bash").args(["-ec", &script]), "no cgroup2", "mount -t cgroup2");
    assert!(
        host.sh(&format!("{:?} --check", built("pidcap-probe")))
            .ends_with("interfaces: lo, eth0\nthis host is supported\n")
    );
}

#[test]
fn the_back_end_explains_what_stops_it() {
    let archive = |brokers: &str, folder: &std::path::Path| {
        let mut command = Command::new(built("pidcap"));
        command.args(["archive", "--brokers", brokers, "--archive"]).arg(folder);
        command.arg("-F").arg(shared_stack().get_login_file("admin"));
        command.env("XDG_STATE_HOME", scratch("state"));
        command
    };
    assert_one_line(
        &mut archive(&shared_stack().brokers, "/proc/archive".as_ref()),
        "cannot write to the archive",
        "a writable folder",
    );
    assert_one_line(&mut archive("127.0.0.1:1", &scratch("unreachable")), "Connection refused", "check --brokers");

    let stack = |arguments: &[&str]| {
        let mut command = Command::new(project("deploy/stack"));
        command.args(arguments);
        command
    };
    let folder = scratch("taken").into_os_string().into_string().unwrap();
    assert_one_line(&mut stack(&["up", "--dir", "/proc/stack"]), "cannot write to /proc/stack", "a writable directory");
    assert_one_line(&mut stack(&["down", "--dir", &folder]), "no stack has run", "check --dir");
    assert_one_line(&mut stack(&["up", "--dir", &folder, "--listen", "9092"]), "is no address", "ADDR:PORT");
    assert_one_line(
        &mut stack(&["up", "--dir", &folder, "--listen", &shared_stack().brokers]),
        "Address already in use",
        "kafka.log",
    );
}

#[test]
fn the_lab_says_that_it_needs_root() {
    // Through standard input, since other users may not be able to reach the checkout.
    let mut command = Command::new("setpriv");
    command.args(["--reuid", "65534", "bash", "-s", "lab"]).current_dir("/");
    assert_one_line(command.stdin(std::fs::File::open(project("deploy/prerequisites")).unwrap()), "needs root", "sudo");
}
