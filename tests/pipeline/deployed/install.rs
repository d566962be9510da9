//! `make install`, from a clone.

use pidcap_tests::{
    host::{Host, Tool},
    peer, project, sh,
    stack::Stack,
    tshark,
};

use crate::scratch;

#[test]
fn fleet_hosts_can_install_from_a_clone() {
    let (home, host, checkout) = (scratch("from-source"), Host::new("from-source"), project(""));
    // The sandbox reaches no registry, so the clone builds with the libraries that the checkout's build fetched.
    sh(&format!(
        "cd {home:?}; git clone --quiet file://{checkout:?} clone
         CARGO_NET_OFFLINE=true MAVEN_OPTS=-Dmaven.offline=true make -C clone install PREFIX={home:?}/prefix MAVEN='mvn --batch-mode --offline'
         rm -rf clone"
    ));
    let stack = Stack::unstarted(&home);
    let pidcap_stack = |action| {
        sh(&format!("{home:?}/prefix/bin/pidcap-stack {action} --dir {:?} --listen {}", stack.folder, stack.brokers))
    };
    pidcap_stack("up");
    let probe = Tool::start(
        host.command(home.join("prefix/bin/pidcap-probe"))
            .args(stack.get_client_arguments("probe"))
            .args(["--host", &host.name]),
    );
    host.sh(&format!("echo installed >/dev/udp/{}/9", peer::V4));
    probe.stop();
    pidcap_stack("down");
    assert_eq!(
        tshark::count(
            &stack.files(&host.name, "pcapng"),
            r#"!icmp && frame contains "installed" && frame.comment == "NAME=bash""#
        ),
        1
    );
}
