//! `docker compose up`, with the project's own compose file.

use std::{fs, os::unix::fs::MetadataExt, path::Path, process::Command};

use pidcap_tests::{browser, built, project, run, sh, stack::Stack, tshark, wait_until};

use super::{
    image::{IMAGE, build_image},
    tool,
};
use crate::scratch;

const OWNER: u32 = 4321;
const OTHER_USER: u32 = 4322;

/// Those that the alerts and the dashboard use.
fn watched_metrics() -> Vec<String> {
    let folder = project("deploy/monitoring");
    sh(&format!("cd {folder:?}; grep -ohE '(pidcap|flink)_[A-Za-z_]+' alerts.yml dashboard.json | sort -u"))
        .lines()
        .map(str::to_owned)
        .collect()
}

fn create_compose_command(home: &Path, arguments: &str) -> Command {
    let mut command = tool("docker-compose");
    command.current_dir(home).args(arguments.split(' '));
    command
}

/// The service's bridge address, and the TCP ports on which it listens beyond its own loopback.
fn list_reachable_ports(service: &str) -> (String, Vec<u16>) {
    let inspect =
        |format: &str| sh(&format!("docker inspect --format '{format}' pidcap-{service}-1")).trim().to_owned();
    let sockets = sh(&format!("nsenter --target {} --net ss -Hltn", inspect("{{.State.Pid}}")));
    let mut ports: Vec<u16> = sockets
        .lines()
        .map(|socket| socket.split_whitespace().nth(3).unwrap())
        .filter(|address| !address.contains("127.0.0."))
        .map(|address| address.rsplit(':').next().unwrap().parse().unwrap())
        .collect();
    ports.sort();
    (inspect("{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}"), ports)
}

#[track_caller]
fn assert_fails_with(command: &mut Command, expected_error: &str) {
    let output = command.output().unwrap();
    assert!(!output.status.success(), "{command:?}");
    assert!(String::from_utf8_lossy(&output.stderr).contains(expected_error), "{command:?}: {output:?}");
}

/// Checks every port of the running back end, and its files, as a local user without the owner's keys.
fn assert_other_users_are_refused(home: &Path) {
    for (service, expected_ports) in [("kafka", &[9092, 19092][..]), ("archiver", &[]), ("console", &[9470])] {
        assert_eq!(list_reachable_ports(service).1, expected_ports, "{service}");
    }
    let machine_sockets = sh("ss -Hltnp");
    assert!(!machine_sockets.contains("pidcap-probe"), "{machine_sockets}");

    for (service, expected_ports) in
        [("jobmanager", &[6123, 6124, 6125, 8081][..]), ("taskmanager", &[6121, 6122, 6125])]
    {
        let (address, ports) = list_reachable_ports(service);
        assert_eq!(ports, expected_ports, "{service}");
        for port in ports {
            let handshake =
                sh(&format!("openssl s_client -state -connect {address}:{port} </dev/null 2>&1 || echo status $?"));
            assert!(handshake.contains("read server certificate request"), "{service}:{port}: {handshake}");
            assert!(handshake.ends_with("status 1\n"), "{service}:{port}: {handshake}");
        }
    }

    let reader_login = fs::read_to_string(home.join("lab/archive-keys/reader.properties")).unwrap();
    let wrong_login = scratch("compose").join("wrong.properties");
    fs::write(&wrong_login, reader_login.replace("sasl.password=", "sasl.password=wrong")).unwrap();
    let mut drain = Command::new(built("pidcap"));
    drain.args(["drain", "--brokers", &format!("{}:19092", list_reachable_ports("kafka").0), "-F"]).arg(wrong_login);
    assert_fails_with(drain.arg("-Xssl.endpoint.identification.algorithm=none"), "the login was refused");

    assert_eq!(browser::get("https://localhost:9470/api/fleet", &["--insecure"]).0, 401);
    let readable_paths = sh(&format!(
        "cd {home:?}/lab; setpriv --reuid {OTHER_USER} --regid {OTHER_USER} --clear-groups \
             find archive archive-keys -maxdepth 0 '(' -readable -o -executable ')'"
    ));
    assert_eq!(readable_paths, "");
}

#[test]
fn probes_are_exempt_from_apparmor_and_selinux() {
    let settings = run(&mut create_compose_command(&project(""), "--profile machine config --format json"));
    let settings: serde_json::Value = serde_json::from_str(&settings).unwrap();
    for service in ["web", "laptop", "machine"] {
        let expected = serde_json::json!(["no-new-privileges:true", "apparmor:unconfined", "label:disable"]);
        assert_eq!(settings["services"][service]["security_opt"], expected, "{service}");
    }
}

#[test]
fn a_probe_that_may_not_mount_reports_why_it_cannot_start() {
    build_image();
    let login_file = scratch("unprivileged-probe").join("probe.properties");
    fs::write(&login_file, "").unwrap();
    // Without SYS_ADMIN mount is denied, as under AppArmor. The tmpfs hides any cgroup2 that Docker mounts.
    let mut probe = Command::new("docker");
    probe.args("run --rm --tmpfs /sys/fs/cgroup --volume".split(' '));
    probe.arg(format!("{}:/lab/probe-login/probe.properties", login_file.display()));
    assert_fails_with(probe.args([IMAGE, "/usr/lib/pidcap/lab/start", "laptop"]), "not privileged to capture");
}

#[test]
fn the_lab_comes_up_gives_its_evidence_to_its_owner_and_keeps_its_data() {
    let home = build_image();
    // So that `up` has to build it, from the builder's cache.
    sh(&format!("docker rmi --force {IMAGE}; chown {OWNER} {home:?}/docker-compose.yml"));
    let compose = |arguments: &str| run(&mut create_compose_command(home, arguments));
    let lab = Stack { folder: home.join("lab"), brokers: "127.0.0.1:9092".into(), client: Vec::new() };
    let keys = home.join("lab/archive-keys");
    let run_as_reader = |arguments: &[&str]| {
        let mut command = Command::new(built("pidcap"));
        command.args(arguments).args(["--brokers", &lab.brokers, "-F"]);
        run(command.arg(keys.join("reader.properties")).env("XDG_STATE_HOME", scratch("compose")))
    };
    let uploads = || {
        tshark::count(
            &lab.files("laptop", "pcapng"),
            r#"frame contains "name,salary" && frame.comment == "NAME=update-check""#,
        )
    };

    let settings: serde_json::Value = serde_json::from_str(&compose("--profile machine config --format json")).unwrap();
    for service in settings["services"].as_object().unwrap().values() {
        let mut ports = service["ports"].as_array().into_iter().flatten();
        assert!(service["privileged"].is_null() && ports.all(|port| port["host_ip"] == "127.0.0.1"), "{service}");
    }
    // The first run has Flink's Prometheus reporter, to check the metrics that the alerts use.
    let reporter =
        "-Dmetrics.reporter.prometheus.factory.class=org.apache.flink.metrics.prometheus.PrometheusReporterFactory";
    let services = serde_json::json!({"jobmanager": {"command": ["jobmanager", reporter]}});
    let override_file = scratch("compose").join("metrics.json");
    fs::write(&override_file, serde_json::json!({"services": services}).to_string()).unwrap();
    run(create_compose_command(home, "--file docker-compose.yml --file").arg(override_file).args(["up", "--wait"]));
    wait_until("the upload is in a file", || lab.has_archived("laptop", "name,salary"));
    let token = fs::read_to_string(home.join("lab/archive-keys/console/owner-token")).unwrap();
    let certificate = home.join("lab/archive-keys/console/certificate.pem");
    let options = ["--oauth2-bearer", token.trim(), "--cacert", certificate.to_str().unwrap()];
    wait_until("the console finds it", || {
        browser::get("https://localhost:9470/api/connections?q=port+8080", &options).1.contains("update-check")
    });
    let metrics = || {
        let inside = |service, port| compose(&format!("exec -T {service} curl -sf http://127.0.0.1:{port}/metrics"));
        [inside("archiver", 9465), inside("laptop", 9464), inside("jobmanager", 9249)].concat()
    };
    wait_until("the lag is measured", || metrics().contains("pidcap_retention_seconds 604800"));
    let is_checkpoint =
        |line: &str| line.starts_with("flink_jobmanager_job_numberOfCompleted") && !line.ends_with(" 0.0");
    wait_until("there is a checkpoint", || metrics().lines().any(is_checkpoint));
    let shown = metrics();
    watched_metrics()
        .iter()
        .for_each(|name| assert!(shown.lines().any(|line| line.starts_with(name)), "no {name} in {shown}"));
    let flink_authority = keys.join("flink.crt").display().to_string();
    let flink_key = format!("{}:pidcap", keys.join("flink.p12").display());
    let flink_login = ["--cacert", &flink_authority, "--cert-type", "P12", "--cert", &flink_key];
    assert!(browser::get("https://localhost:8081/", &flink_login).1.contains("Flink"));
    compose("stop");
    assert_eq!(compose("ps --all --format {{.ExitCode}} archiver laptop web"), "0\n0\n0\n");
    compose("down");

    let (first, laptop) = (uploads(), lab.files("laptop", "pcapng"));
    assert!(first > 0 && ["laptop", "web"].iter().all(|host| lab.files(host, "partial").is_empty()));
    for (host, name, filter) in [
        ("laptop", "curl", "http.response"),
        ("laptop", "dig", "dns"),
        ("laptop", "ping", "icmp"),
        ("web", "httpd", "http"),
        ("web", "dnsmasq", "dns"),
    ] {
        assert!(
            tshark::count(&lab.files(host, "pcapng"), &format!(r#"frame.comment == "NAME={name}" && {filter}"#)) > 0,
            "{name}"
        );
    }
    assert_eq!(fs::metadata(&laptop[0]).unwrap().uid(), OWNER);

    // The machine is the sandbox here.
    compose("--profile machine up --wait");
    assert!(compose("logs jobmanager").contains("resuming from"));
    assert_other_users_are_refused(home);
    let machine = sh("hostname").trim().to_owned();
    sh("echo from-the-machine >/dev/udp/127.0.0.1/9");
    wait_until("both are in files", || {
        lab.has_archived(&machine, "from-the-machine") && lab.has_archived(&machine, "name,salary")
    });
    compose("--profile machine stop machine laptop web");
    run_as_reader(&["drain"]);
    let (archive, public_key) = (lab.archive(), keys.join("signing-key.pub"));
    run_as_reader(&["verify", "--archive", archive.to_str().unwrap(), "--trust", public_key.to_str().unwrap()]);
    // Kafka still holds the first run.
    let compared = run_as_reader(&["replay", "--host", "laptop", "--compare", archive.to_str().unwrap()]);
    assert!(
        compared.contains(&format!(
            "MATCH laptop/{}",
            laptop[0].strip_prefix(lab.archive().join("laptop")).unwrap().display()
        )),
        "{compared}"
    );
    compose("--profile machine down --volumes");

    let of_machine = |filter: &str| tshark::count(&lab.files(&machine, "pcapng"), filter);
    assert!(uploads() > first);
    assert_eq!(of_machine(r#"!icmp && frame contains "from-the-machine" && frame.comment == "NAME=bash""#), 1);
    assert!(of_machine(r#"frame.comment == "NAME=update-check" && frame.comment contains "CONTAINER=""#) > 0);
    assert_eq!(of_machine("tcp.port in {9092, 19092} && frame.cap_len > 100"), 0, "it feeds on itself");
}
