//! pidcap as it is deployed: in containers, from packages, and on a Kafka with TLS and ACLs.

mod chart;
mod cluster;
mod compose;
mod fleet;
mod flink;
mod image;
mod install;
mod packages;
mod security;

use std::{process::Command, sync::Once};

use pidcap_tests::{project, run};

use crate::scratch;

fn tool(name: &str) -> Command {
    Command::new(project("target/tools/bin").join(name))
}

/// It ends with the sandbox.
fn start_engine() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let (home, path) = (scratch("engine"), std::env::var("PATH").unwrap());
        let settings = [
            ("DOCKER_HOST", "unix:///run/docker.sock".to_owned()),
            ("DOCKER_CONFIG", home.join("client").display().to_string()),
            ("PATH", format!("{}:{path}", project("target/tools/bin").display())),
        ];
        // SAFETY: tests run one at a time, and no other thread reads the environment meanwhile.
        settings.iter().for_each(|(name, value)| unsafe { std::env::set_var(name, value) });
        run(Command::new(project("tests/engine")).arg("start").arg(home));
    });
}

/// None if it does not answer with success.
fn fetch(url: &str) -> Option<String> {
    let output =
        Command::new("curl").args(["--disable", "--noproxy", "*", "-sf", "--max-time", "20", url]).output().unwrap();
    output.status.success().then(|| String::from_utf8(output.stdout).unwrap())
}
