//! Kafka client settings that the probe and the archiver share.

mod complaints;
mod security;

use std::{
    fs::File,
    io::{BufReader, Write},
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rdkafka::{
    ClientConfig, ClientContext,
    client::Client,
    config::{FromClientConfigAndContext, RDKafkaLogLevel},
    error::{KafkaError, RDKafkaErrorCode},
    metadata::Metadata,
};

pub use complaints::{Complaints, GRANT};
pub use security::{ClearText, Security};

/// `eprintln!` that does not panic, since a service's log may be on the very disk that is full.
#[macro_export]
macro_rules! say {
    ($($words:tt)*) => {{
        use std::io::Write as _;
        let _unheard = std::io::stderr().write_all(format!("{}\n", format_args!($($words)*)).as_bytes());
    }};
}

/// How long a broker may take to answer a request that we wait for.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a first connection may take while it has not failed. TLS and SCRAM are slow on an overloaded host.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(60);

/// The property by which an embedded back end's `probe.properties` names its marker file. librdkafka never sees it.
const STACK_MARKER: &str = "pidcap.stack.marker";

/// The properties of a login that the Flink job takes too.
const LOGIN_PROPERTIES: [&str; 5] =
    ["security.protocol", "sasl.mechanism", "sasl.username", "sasl.password", "ssl.ca.pem"];

#[derive(Clone, clap::Args)]
// clap makes no group of a struct that flattens another, and tells by the group whether an optional one was given.
#[group(id = "kafka", args = ["brokers"])]
#[command(next_help_heading = "Kafka")]
pub struct KafkaArgs {
    /// Kafka brokers, separated by commas
    #[arg(short, long, value_name = "HOST:PORT")]
    pub brokers: String,

    /// A librdkafka property; may be repeated
    #[arg(short = 'X', value_name = "KEY=VALUE")]
    properties: Vec<String>,

    /// A file of librdkafka properties, such as a login that pidcap-stack wrote; -X overrides it
    #[arg(short = 'F', long, value_name = "FILE")]
    kafka_config: Option<PathBuf>,

    #[command(flatten)]
    pub security: Security,

    /// Read once, since a file may be a pipe.
    #[arg(skip)]
    from_files: Arc<OnceLock<Vec<(String, String)>>>,
}

impl KafkaArgs {
    /// A client with `defaults`, which the user may override, and `fixed`, on which evidence depends.
    pub fn client<C: ClientContext, T: FromClientConfigAndContext<C>>(
        &self,
        defaults: &[(&str, &str)],
        fixed: &[(&str, &str)],
        context: C,
    ) -> Result<T> {
        self.allow_clear_text(self.brokers.split(',').map(str::to_owned))?;
        let mut config = ClientConfig::new();
        config.set_log_level(RDKafkaLogLevel::Emerg).set("bootstrap.servers", &self.brokers);
        for (key, value) in defaults.iter().chain(fixed) {
            config.set(*key, *value);
        }
        for (key, value) in self.user_properties()?.into_iter().filter(|(key, _)| key != STACK_MARKER) {
            if let Some((_, needed)) = fixed.iter().find(|(name, _)| *name == key) {
                ensure!(
                    value == *needed,
                    "Kafka property {key} must stay {needed}, or evidence can be lost: remove it"
                );
            }
            config.set(key, value);
        }
        config.create_with_context(context).map_err(|error| match error {
            // The library's own text would repeat the value, which may be a password.
            KafkaError::ClientConfig(_, cause, key, _) => anyhow!("Kafka property {key:?}: {cause}: correct -X or -F"),
            other => anyhow!("{other}: correct the --tls options, -X or -F"),
        })
    }

    /// As if `-X` had given it last.
    pub fn with(&self, key: &str, value: &str) -> Self {
        let mut changed = self.clone();
        changed.properties.push(format!("{key}={value}"));
        changed
    }

    fn allow_clear_text(&self, mut brokers: impl Iterator<Item = String>) -> Result<()> {
        let protocol = self.user_properties()?.into_iter().rfind(|(key, _)| key == "security.protocol");
        if !protocol.is_some_and(|(_, protocol)| protocol.to_lowercase().ends_with("ssl")) {
            brokers.try_for_each(|broker| self.security.allow_clear_text(&broker))?;
        }
        Ok(())
    }

    fn read_files(&self) -> Result<Vec<(String, String)>> {
        let own = self.security.properties()?.into_iter();
        let mut properties: Vec<_> = own.map(|(key, value)| (key.to_owned(), value)).collect();
        if let Some(path) = &self.kafka_config {
            let unreadable =
                || format!("cannot read Kafka properties from {path:?}: give -F a file of KEY=VALUE lines");
            let file = BufReader::new(File::open(path).with_context(unreadable)?);
            java_properties::PropertiesIter::new_with_encoding(file, encoding_rs::UTF_8)
                .read_into(|key, value| properties.push((key, value.trim_end().to_owned())))
                .with_context(unreadable)?;
        }
        Ok(properties)
    }

    fn user_properties(&self) -> Result<Vec<(String, String)>> {
        if self.from_files.get().is_none() {
            let _another_thread_was_first = self.from_files.set(self.read_files()?);
        }
        let mut properties = self.from_files.wait().clone();
        for property in &self.properties {
            let (key, value) = property.split_once('=').context("-X lacks an equals sign: write -X KEY=VALUE")?;
            properties.push((key.to_owned(), value.to_owned()));
        }
        Ok(properties)
    }

    /// The file that every process of the embedded back end holds open, if the properties name one.
    pub fn get_stack_marker(&self) -> Result<Option<PathBuf>> {
        Ok(self.user_properties()?.into_iter().rfind(|(key, _)| key == STACK_MARKER).map(|(_, path)| path.into()))
    }

    /// Writes the login that `-F` and `-X` give as a properties file for the Flink job.
    pub fn write_login(&self, output: impl Write) -> Result<()> {
        let mut writer = java_properties::PropertiesWriter::new_with_encoding(output, encoding_rs::UTF_8);
        for (key, value) in self.user_properties()? {
            if LOGIN_PROPERTIES.contains(&key.as_str()) {
                writer.write(&key, &value)?;
            }
        }
        Ok(writer.finish()?)
    }

    /// Whether a client has files to read, such as a key. This reads `-F` and `--password-file`, so those do not count.
    pub fn has_file_properties(&self) -> Result<bool> {
        let names_file = |key: &str| [".location", ".keytab", ".paths"].iter().any(|suffix| key.ends_with(suffix));
        Ok(self.user_properties()?.iter().any(|(key, value)| names_file(key) && value != "probe"))
    }

    pub fn unreachable(&self, cause: &str) -> anyhow::Error {
        anyhow!("cannot reach Kafka at {} ({cause}): check --brokers, and that the broker is running", self.brokers)
    }

    /// A topic's metadata, or one line on why there is none. `poll` serves the client's error callback.
    pub fn topic<C: ClientContext + AsRef<Complaints>>(
        &self,
        client: &Client<C>,
        topic: &str,
        timeout: Duration,
        poll: impl Fn(),
    ) -> Result<Metadata> {
        self.topic_if_present(client, topic, timeout, poll)?
            .with_context(|| format!("there is no topic {topic} at {}: create it with pidcap topics", self.brokers))
    }

    pub fn topic_if_present<C: ClientContext + AsRef<Complaints>>(
        &self,
        client: &Client<C>,
        topic: &str,
        timeout: Duration,
        poll: impl Fn(),
    ) -> Result<Option<Metadata>> {
        let brokers = &self.brokers;
        let complaints: &Complaints = (**client.context()).as_ref();
        let began = Instant::now();
        let metadata = loop {
            let error = match client.fetch_metadata(Some(topic), timeout) {
                Ok(metadata) => break metadata,
                Err(error) => error,
            };
            // One call serves one event, and an unreachable broker queues several.
            (0..20).for_each(|_| poll());
            if let Some(refusal) = complaints.refusal() {
                bail!("Kafka at {brokers}: {refusal}");
            }
            let may_be_connecting = complaints.first().is_none() && began.elapsed() < HANDSHAKE_TIMEOUT;
            if !may_be_connecting || timeout < ANSWER_TIMEOUT {
                return Err(self.unreachable(&complaints.first().unwrap_or_else(|| error.to_string())));
            }
        };
        // Records go to the addresses that the brokers advertise.
        self.allow_clear_text(metadata.brokers().iter().map(|broker| broker.host().to_owned()))?;
        match metadata.topics().first().and_then(|topic| topic.error()).map(RDKafkaErrorCode::from) {
            None => Ok(Some(metadata)),
            Some(RDKafkaErrorCode::UnknownTopicOrPartition) => Ok(None),
            Some(RDKafkaErrorCode::TopicAuthorizationFailed) => {
                bail!("Kafka denies this user access to {topic}: {GRANT}")
            }
            Some(error) => bail!("cannot use topic {topic} at {brokers} ({error}): check it with pidcap topics"),
        }
    }
}

#[cfg(test)]
mod tests {
    use rdkafka::producer::{BaseProducer, DefaultProducerContext};

    use super::*;

    fn args(properties: &[&str], kafka_config: Option<PathBuf>) -> KafkaArgs {
        let properties = properties.iter().map(|p| p.to_string()).collect();
        KafkaArgs {
            brokers: String::new(),
            properties,
            kafka_config,
            security: Security::default(),
            from_files: Arc::default(),
        }
    }

    fn refusal(args: KafkaArgs) -> String {
        let client: Result<BaseProducer> = args.client(&[], &[("acks", "all")], DefaultProducerContext);
        format!("{:#}", client.err().unwrap())
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        for text in ["a=1\nb=é 2\n", "\u{feff}a=1\r\nb=é 2", "# note\n\n a = 1 \n\nb: é 2\n"] {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, text).unwrap();
            let properties = args(&["c=x=y"], Some(file.path().into())).user_properties().unwrap();
            let expected = [("a", "1"), ("b", "é 2"), ("c", "x=y")].map(|(k, v)| (k.to_owned(), v.to_owned()));
            assert_eq!(properties, expected, "{text:?}");
        }
    }

    #[test]
    fn settings_from_a_pipe_hold_for_every_client() {
        use std::os::fd::AsRawFd;
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(b"security.protocol=ssl").unwrap();
        drop(writer);
        let args = args(&[], Some(format!("/dev/fd/{}", reader.as_raw_fd()).into()));
        assert_eq!([args.clone(), args].map(|args| args.user_properties().unwrap().len()), [1, 1]);
    }

    #[test]
    fn a_property_that_protects_evidence_cannot_be_changed() {
        assert!(refusal(args(&["acks=0"], None)).contains("acks must stay all"));
    }

    #[test]
    fn a_mistyped_property_is_named_without_its_value() {
        let message = refusal(args(&["sasl.pasword=hunter2"], None));
        assert!(message.contains("sasl.pasword") && !message.contains("hunter2"), "{message}");
    }
}
