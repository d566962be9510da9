//! `make dist`: the .deb files on a fresh Debian under its own systemd, and what the others hold.

use std::process::Command;

use pidcap_tests::{host::Host, project, run, service::Service, sh, stack::Stack, tshark, wait_until};

use crate::scratch;

/// Nothing in the sandbox has this address. Logins and a replay must work while DNS queries get no answer.
const UNREACHABLE_DNS_SERVER: &str = "10.77.0.253";

#[test]
fn the_packages_install_and_their_hardened_services_capture_and_archive() {
    let (root, host) = (scratch("debian"), Host::new("installed"));
    let dist = root.join("dist");
    sh(&format!("tar -C {root:?} --exclude ./dev/* -xf {:?}", project("target/base-image.tar")));
    run(Command::new(project("deploy/packages/build")).arg(&dist));

    let listed = sh(&format!("cd {dist:?}; rpm -qlp *.rpm"));
    let in_debs =
        sh(&format!("cd {dist:?}; for deb in *.deb; do dpkg --fsys-tarfile $deb | tar -t; done | grep -v /$"));
    let in_tarball = sh(&format!("cd {dist:?}; tar -tf *.tar.gz"));
    for file in in_debs.lines().map(|file| file.trim_start_matches("./usr")) {
        assert!(listed.contains(file) && in_tarball.contains(file), "{file}");
    }
    for file in
        ["man1/pidcap-probe.1", "man1/pidcap-hosts-enrol.1", "completions/pidcap.bash", "site-functions/_pidcap-probe"]
    {
        assert!(in_debs.contains(file), "{file}");
    }
    for need in sh(&format!("rpm -qp --requires {dist:?}/pidcap-probe*.rpm")).lines() {
        let is_glibcs = ["libc.so", "libm.so", "ld-linux", "rtld(", "libgcc_s.so", "rpmlib(", "/bin/sh"]
            .iter()
            .any(|part| need.starts_with(part));
        let minor =
            need.split("GLIBC_2.").nth(1).map_or(0, |rest| rest.split(['.', ')']).next().unwrap().parse().unwrap());
        assert!(is_glibcs && minor <= 34, "the probe needs {need}");
    }

    let _systemd = Service::start(host.command(project("tests/boot")).arg(&root), root.join("boot.log"));
    wait_until("systemd is up", || {
        host.command("pgrep").args(["-x", "systemd-journal"]).output().unwrap().status.success()
    });
    let enter = format!(
        r#"echo $$ >/sys/fs/cgroup/booted/init.scope/cgroup.procs
           exec env -i PATH=/usr/sbin:/usr/bin nsenter --all --target {} bash -ec "$0""#,
        host.sh("pgrep -x systemd").trim()
    );
    let inside = |script: &str| run(host.command("bash").args(["-ec", &enter, script]));
    let brokers = format!("{}:9092", host.address());
    inside(&format!(
        "echo 127.0.0.1 $HOSTNAME >>/etc/hosts
         echo nameserver {UNREACHABLE_DNS_SERVER} >/etc/resolv.conf
         dpkg --install /dist/*.deb
         pidcap-stack up --dir /srv/stack --listen {brokers}
         kill $(cat /srv/stack/{{archiver,console}}.pid)
         mkdir /etc/pidcap; cd /etc/pidcap
         install -m 600 -o pidcap-probe /srv/stack/probe.properties .
         install -m 600 -o pidcap-archiver /srv/stack/admin.properties .
         echo 'OPTIONS=--brokers {brokers} --host installed' >probe.conf
         echo 'OPTIONS=--brokers {brokers} -F /etc/pidcap/admin.properties -X group.instance.id=stack' >archiver.conf
         systemctl start pidcap-archiver pidcap-probe"
    ));
    let journal = || inside("journalctl --output cat");
    wait_until("it has failed", || journal().contains("pidcap-probe.service: Failed"));
    assert!(journal().contains("would travel in clear text"), "{}", journal());
    inside(
        "sed -i 's|$| -F /etc/pidcap/probe.properties udp port 9|' /etc/pidcap/probe.conf; systemctl restart pidcap-probe",
    );
    wait_until("it captures", || journal().contains("capturing on"));
    inside(&format!(
        "pidcap hosts enrol --brokers {brokers} -F /srv/stack/admin.properties --host installed /var/lib/pidcap-probe/host-key.pub
         systemctl restart pidcap-probe
         curl --silent --fail --retry 60 --retry-delay 1 --retry-all-errors 127.0.0.1:946{{4,5}}/health
         echo packaged >/dev/udp/10.77.0.1/9
         systemctl stop pidcap-probe
         pidcap drain --brokers {brokers} -F /srv/stack/reader.properties
         pidcap verify --archive /var/lib/pidcap/archive --brokers {brokers} -F /srv/stack/reader.properties \\
             --trust /var/lib/pidcap/signing-key.pub
         pidcap replay --brokers {brokers} -F /srv/stack/reader.properties --compare /var/lib/pidcap/archive"
    ));
    let installed = Stack { folder: root.join("var/lib/pidcap"), brokers, client: Vec::new() };
    let files = installed.files("installed", "pcapng");
    assert_eq!(tshark::count(&files, r#"frame contains "packaged" && frame.comment == "NAME=bash""#), 1);
    assert!(pidcap_tests::file_holds(&files[0].with_extension("manifest"), r#""authenticated": true"#));

    let found = inside(
        "systemctl start pidcap-console; cd /var/lib/pidcap-console
         curl --silent --fail --retry 60 --retry-delay 1 --retry-all-errors 127.0.0.1:9470 >/dev/null
         curl --silent --oauth2-bearer $(cat owner-token) 127.0.0.1:9470/api/connections?q=port+9",
    );
    assert!(found.contains(r#""name":"bash""#) && found.contains(r#""used_index":true"#), "{found}");
    inside(
        "for unit in pidcap-probe pidcap-archiver pidcap-console; do systemd-analyze security --threshold 25 $unit; done",
    );
    inside(
        "dpkg --remove pidcap pidcap-probe; ! systemctl is-active pidcap-archiver && test -d /var/lib/pidcap/archive/installed",
    );
    inside("systemctl exit --force");
}
