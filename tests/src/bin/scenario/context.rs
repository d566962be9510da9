//! What the first packet of a flow says about its process.

use std::{
    fs,
    os::unix::{net::UnixStream, process::CommandExt},
    process::Command,
};

use nix::sys::prctl;
use pidcap_tests::peer::Service;

use crate::case::*;

crate::cases![program_and_arguments, long_script_name, orphan, hostile_name];

/// Runs the command with a new socket as its output, and the mark in its environment.
fn run_with_socket(c: &Case, command: &mut Command, comments: &[&str]) {
    let discard = c.service(Service::Discard);
    in_child(|| {
        let (mark, pid, parent) = (c.mark(), std::process::id(), std::os::unix::process::parent_id());
        let own = [format!("PID={pid}"), format!("PPID={parent}"), "PARENT=scenario".to_owned()];
        c.expect(&mark, false, own.into_iter().chain(comments.iter().map(|comment| comment.to_string())).collect());
        let socket = std::os::fd::OwnedFd::from(udp_to(discard));
        panic!("{}", command.env("MARK", str::from_utf8(&mark).unwrap()).stdout(socket).exec());
    });
}

fn program_and_arguments(c: &Case) {
    fs::write("/proc/self/loginuid", "4321").unwrap();
    let executable = format!("EXE={}", fs::canonicalize("/bin/bash").unwrap().display());
    let mut bash = Command::new("/bin/bash");
    bash.args(["-c", "printf $MARK", "two words", "", "--password=hunter2", "https://bob:hunter2@example.com/"]);
    let line = "CMD=/bin/bash -c 'printf $MARK' 'two words' '' '--password=***' 'https://bob:***@example.com/'";
    run_with_socket(c, &mut bash, &["NAME=bash", &executable, line, "LOGINUID=4321"]);
}

fn long_script_name(c: &Case) {
    let folder = tempfile::tempdir().unwrap();
    let script = folder.path().join("a-script-with-a-long-name.sh");
    fs::write(&script, "#!/bin/sh\nprintf $MARK\n").unwrap();
    fs::set_permissions(&script, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    run_with_socket(c, &mut Command::new(script), &["NAME=a-script-with-a-long-name.sh"]);
}

fn orphan(c: &Case) {
    let discard = c.service(Service::Discard);
    let (ours, theirs) = UnixStream::pair().unwrap();
    in_child(|| {
        prctl::set_name(c"launcher").unwrap();
        let parent = [format!("PPID={}", std::process::id()), "PARENT=launcher".to_owned()];
        spawn(|| {
            read(&theirs, 1);
            prctl::set_name(c"daemon").unwrap();
            write(&udp_to(discard), &c.mine_with(&parent));
            write(&theirs, b".");
        });
    });
    write(&ours, b".");
    read(&ours, 1);
}

fn hostile_name(c: &Case) {
    let (socket, mark) = (udp_to(c.service(Service::Discard)), c.mark());
    prctl::set_name(c"x\nUID=7\x1b[2J\xff").unwrap();
    c.expect(&mark, false, vec![r"NAME=x\x0aUID=7\x1b[2J\xff".into(), "UID=0".into()]);
    write(&socket, &mark);
}
