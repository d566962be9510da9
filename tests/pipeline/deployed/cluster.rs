//! Brokers in containers, as an operator would have them: TLS on every port, SCRAM or certificates, and ACLs.

use std::{
    fs,
    path::PathBuf,
    process::Command,
    sync::{
        Once,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
    time::Duration,
};

use pidcap_tests::{built, peer, project, run, service::Service, sh, stack::Stack};
use testcontainers::{
    Container, GenericImage, ImageExt,
    core::{Mount, WaitFor},
    runners::SyncRunner,
};

use super::start_engine;
use crate::scratch;

/// Debian with a JRE. The brokers run from the checkout, so they do not wait for the Dockerfile's build.
const JAVA_IMAGE: &str = "pidcap-java";
/// The enricher and the reader have certificates instead. "nobody" has no ACL.
const USERS: [&str; 5] = ["admin", "probe", "archiver", "siem", "nobody"];
/// Every password starts so.
pub const SECRET: &str = "s3cr\"t\\ ";
pub const GRANTS: [&str; 10] = [
    "--probe",
    "probe",
    "--enricher",
    "CN=enricher",
    "--archiver",
    "archiver",
    "--reader",
    "CN=reader",
    "--siem",
    "siem",
];

pub struct Cluster {
    /// For its archive, and to publish as a probe.
    pub stack: Stack,
    first_port: u16,
    pub brokers: Vec<Container<GenericImage>>,
}

const SCRAM: u16 = 0;
const CERTIFICATES: u16 = 1;
const CONTROLLER: u16 = 2;

fn address(first_port: u16, broker: usize, listener: u16) -> String {
    format!("{}:{}", peer::V4, first_port + 3 * broker as u16 + listener)
}

fn make_credentials(folder: &PathBuf) {
    sh(&format!(
        "cd {folder:?}; new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2'
         for name in ca other-ca; do $new -subj /CN=$name -keyout $name.key -out $name.crt; done
         for name in broker enricher reader; do
             $new -CA ca.crt -CAkey ca.key -subj /CN=$name -keyout $name.key -out $name.crt \
                 -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{}
         done
         cat broker.key broker.crt >broker.pem",
        peer::V4
    ));
    for user in USERS.into_iter().chain(["wrong"]) {
        fs::write(folder.join(format!("{user}.password")), format!("{SECRET}{user}\r\n")).unwrap();
    }
}

fn properties(first_port: u16, broker: usize, count: usize) -> String {
    let [scram, certificates, controller] =
        [SCRAM, CERTIFICATES, CONTROLLER].map(|listener| address(first_port, broker, listener));
    let voters: Vec<_> =
        (0..count).map(|voter| format!("{voter}@{}", address(first_port, voter, CONTROLLER))).collect();
    let voters = voters.join(",");
    format!(
        "process.roles=broker,controller
         node.id={broker}
         controller.quorum.voters={voters}
         controller.listener.names=CONTROLLER
         listeners=SASL_SSL://{scram},SSL://{certificates},CONTROLLER://{controller}
         listener.security.protocol.map=SASL_SSL:SASL_SSL,SSL:SSL,CONTROLLER:SSL
         inter.broker.listener.name=SSL
         ssl.client.auth=required
         ssl.keystore.type=PEM
         ssl.keystore.location=/given/broker.pem
         ssl.truststore.type=PEM
         ssl.truststore.location=/given/ca.crt
         sasl.enabled.mechanisms=SCRAM-SHA-512
         listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required;
         authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
         super.users=User:CN=broker;User:admin
         log.dirs=data
         auto.create.topics.enable=false
         offsets.topic.replication.factor={count}
         offsets.topic.num.partitions=1
         group.initial.rebalance.delay.ms=0
         log.cleaner.dedupe.buffer.size=8388608
        "
    )
}

fn import_java_image() {
    static IMPORTED: Once = Once::new();
    start_engine();
    IMPORTED.call_once(|| drop(sh(&format!("docker import {:?} {JAVA_IMAGE}", project("target/base-image.tar")))));
}

impl Cluster {
    pub fn start(name: &str, count: usize) -> Self {
        static NEXT_PORT: AtomicU16 = AtomicU16::new(9200);
        import_java_image();
        let (folder, first_port) = (scratch(name), NEXT_PORT.fetch_add(10, Relaxed));
        make_credentials(&folder);
        let start = |broker: usize| {
            fs::write(folder.join(format!("{broker}.properties")), properties(first_port, broker, count)).unwrap();
            let users = USERS.map(|user| format!("--add-scram=SCRAM-SHA-512=[name={user},password={SECRET}{user}]"));
            GenericImage::new(JAVA_IMAGE, "latest")
                .with_wait_for(WaitFor::message_on_stderr("Kafka Server started"))
                .with_startup_timeout(Duration::from_secs(240))
                .with_network("host")
                .with_env_var("CLUSTER_ID", "cGlkY2FwLXRlc3QtMDAwMQ")
                .with_env_var("PIDCAP_JAVA_OPTIONS", std::env::var("PIDCAP_JAVA_OPTIONS").unwrap_or_default())
                .with_mount(Mount::bind_mount(folder.to_str().unwrap(), "/given"))
                .with_mount(Mount::bind_mount(project("deploy").to_str().unwrap(), "/deploy"))
                .with_cmd(["/deploy/kafka".to_owned(), format!("/given/{broker}.properties")].into_iter().chain(users))
                .start()
                .unwrap()
        };
        // None is ready until most are.
        let brokers = std::thread::scope(|scope| {
            let starting: Vec<_> = (0..count).map(|broker| scope.spawn(move || start(broker))).collect();
            starting.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        let client = vec![
            ("security.protocol", "sasl_ssl".to_owned()),
            ("ssl.ca.location", folder.join("ca.crt").display().to_string()),
            ("sasl.mechanism", "SCRAM-SHA-512".to_owned()),
            ("sasl.username", "probe".to_owned()),
            ("sasl.password", format!("{SECRET}probe")),
        ];
        let addresses: Vec<_> = (0..count).map(|broker| address(first_port, broker, SCRAM)).collect();
        Self { stack: Stack { folder, brokers: addresses.join(","), client }, first_port, brokers }
    }

    /// For one of the users that have a password.
    pub fn stack_of(&self, user: &str) -> Stack {
        let login = [("sasl.username", user.to_owned()), ("sasl.password", format!("{SECRET}{user}"))];
        let Stack { folder, brokers, client } = &self.stack;
        Stack { folder: folder.clone(), brokers: brokers.clone(), client: [client, &login[..]].concat() }
    }

    pub fn path(&self, name: &str) -> String {
        self.stack.folder.join(name).display().to_string()
    }

    /// The options that every program takes.
    pub fn login(&self, user: &str) -> Vec<String> {
        let file = |extension: &str| self.path(&format!("{user}.{extension}"));
        let (listener, own) = match USERS.contains(&user) {
            true => (SCRAM, ["--user".into(), user.into(), "--password-file".into(), file("password")]),
            false => (CERTIFICATES, ["--tls-cert".into(), file("crt"), "--tls-key".into(), file("key")]),
        };
        let brokers: Vec<_> =
            (0..self.brokers.len()).map(|broker| address(self.first_port, broker, listener)).collect();
        [["--brokers".into(), brokers.join(","), "--tls-ca".into(), self.path("ca.crt")], own].concat()
    }

    pub fn pidcap(&self, user: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(built("pidcap"));
        command.args(arguments).args(self.login(user)).env("XDG_STATE_HOME", self.path("state"));
        command
    }

    pub fn make_topics(&self, partitions: &str) {
        let replication = self.brokers.len().to_string();
        run(self.pidcap("admin", &["topics", "--partitions", partitions, "--replication", &replication]).args(GRANTS));
    }

    pub fn archiver(&self, name: &str, options: &[&str]) -> Service {
        let mut command = self
            .pidcap("archiver", &["archive", "--archive", &self.path("archive"), "--key", &self.path("signing-key")]);
        Service::start(command.args(options), self.path(&format!("{name}.log")).into())
    }

    pub fn drain(&self) {
        run(&mut self.pidcap("reader", &["drain"]));
    }

    pub fn verify(&self) -> String {
        run(&mut self.pidcap(
            "reader",
            &["verify", "--archive", &self.path("archive"), "--trust", &self.path("signing-key.pub")],
        ))
    }
}
