//! The Helm chart, the alert rules and the dashboard, as far as they can be judged without Kubernetes and Grafana.

use std::{fs, process::Command};

use pidcap_tests::{built, project, run};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    image::{IMAGE, build_image},
    tool,
};
use crate::scratch;

fn helm(settings: &[&str]) -> Command {
    let mut helm = tool("helm");
    helm.current_dir(project("deploy/chart")).args(["template", "soc", ".", "--values", "example.yaml"]);
    helm.args(settings.iter().flat_map(|setting| ["--set", setting]));
    helm
}

/// The arguments of the probe, the archiver and the job.
fn arguments(settings: &[&str]) -> [Vec<String>; 3] {
    let objects: Vec<Value> = serde_saphyr::from_multiple(&run(&mut helm(settings))).unwrap();
    let pod = "/spec/template/spec/containers/0/args";
    [("DaemonSet", pod), ("Deployment", pod), ("FlinkDeployment", "/spec/job/args")].map(|(kind, pointer)| {
        Vec::deserialize(objects.iter().find(|object| object["kind"] == kind).unwrap().pointer(pointer).unwrap())
            .unwrap()
    })
}

#[test]
fn the_chart_demands_tls_unless_told_and_gives_each_program_options_that_it_has() {
    let certificates = ["probe.user=", "enricher.user=", "archiver.user=", "probe.policy=# none"];
    for (settings, has_tls) in [(&[][..], true), (&certificates, true), (&["kafka.clearText=private"], false)] {
        let mut programs = [built("pidcap-probe"), built("pidcap"), project("deploy/job")].map(Command::new);
        programs[1].arg("archive");
        programs[2].arg(tempfile::tempdir_in(scratch("chart")).unwrap().keep());
        for (mut program, arguments) in programs.into_iter().zip(arguments(settings)) {
            assert_eq!(arguments.contains(&"--tls".to_owned()), has_tls, "{arguments:?}");
            let help = run(program.arg("--help"));
            for option in arguments.iter().filter(|word| word.starts_with("--")) {
                assert!(help.contains(option.split('=').next().unwrap()), "{program:?} has no {option}");
            }
        }
    }
    for mistake in ["kafka.clearText=yes", "kafka.brokers=", "image=", "probe.policy="] {
        assert!(!helm(&[mistake]).output().unwrap().status.success(), "{mistake}");
    }
}

#[test]
fn the_probes_pod_has_what_it_takes_to_see_the_whole_node() {
    build_image();
    let objects: Vec<Value> = serde_saphyr::from_multiple(&run(&mut helm(&[]))).unwrap();
    let daemon_set = objects.iter().find(|object| object["kind"] == "DaemonSet").unwrap();
    let list = |pointer: &str| {
        Vec::<String>::deserialize(daemon_set.pointer(&format!("/spec/template/spec/containers/0/{pointer}")).unwrap())
            .unwrap()
    };
    let mut pod = Command::new("docker");
    pod.args("run --rm --network host --pid host --cgroupns private --read-only --cap-drop ALL".split(' '));
    pod.args(list("securityContext/capabilities/add").iter().map(|capability| format!("--cap-add={capability}")));
    pod.args(["--volume", "/sys/fs/cgroup:/sys/fs/cgroup:ro", IMAGE]).args(list("command"));
    // The node's mount is accepted only from within the node's cgroup namespace.
    assert!(run(pod.arg("--check")).ends_with("this host is supported\n"));
}

#[test]
fn the_alerts_fire_when_they_should_and_the_dashboards_queries_are_sound() {
    run(tool("promtool").args(["test", "rules"]).arg(project("deploy/monitoring/alerts-test.yml")));
    let dashboard: Value =
        serde_json::from_slice(&fs::read(project("deploy/monitoring/dashboard.json")).unwrap()).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rule = |(number, target): (usize, &Value)| json!({"record": format!("query{number}"), "expr": target["expr"].as_str().unwrap().replace("$__range", "6h")});
    let (rules, file): (Vec<_>, _) = (targets.enumerate().map(rule).collect(), scratch("dashboard").join("rules.yml"));
    fs::write(&file, json!({"groups": [{"name": "dashboard", "rules": rules}]}).to_string()).unwrap();
    assert!(run(tool("promtool").args(["check", "rules"]).arg(file)).contains(&format!("{} rules found", rules.len())));
}
