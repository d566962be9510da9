//! A client's errors: kept to explain a failure, and reported without flooding the log.

use std::{
    sync::{Mutex, MutexGuard},
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};

use crate::say;

/// An outage is reported this often, not at every attempt to reconnect.
const PERIOD: Duration = Duration::from_secs(30);

pub const GRANT: &str = "grant the ACLs with pidcap topics";

const LOGIN_REQUIRED: &str = "it closed the connection, as a broker that requires a login does: for pidcap-stack, add \
    -F DIR/probe.properties to a probe, -F DIR/reader.properties to replay, verify and drain, and \
    -F DIR/admin.properties to other commands; for the compose lab, -F lab/archive-keys/reader.properties; \
    for your own brokers, see --user and --tls";

#[derive(Default)]
pub struct Complaints(Mutex<State>);

#[derive(Default)]
struct State {
    first: Option<String>,
    /// The latest failure of TLS or of a login, with its remedy.
    refusal: Option<String>,
    denials: Vec<(RDKafkaErrorCode, String)>,
    program: Option<&'static str>,
    last_printed: Option<Instant>,
}

/// Says which of TLS and the login failed, and what to do.
fn refusal(code: Option<RDKafkaErrorCode>, reason: &str) -> Option<String> {
    // Without the address before it, and the connection's state after it.
    let cause = |after: &str| {
        let cause = reason.split_once(after).map_or(reason, |(_, cause)| cause);
        cause.split_once(" (after ").map_or(cause, |(cause, _)| cause)
    };
    match code? {
        RDKafkaErrorCode::Authentication => {
            Some(format!("the login was refused ({}): check --user and --password-file, or -F", cause("error: ")))
        }
        _ if reason.contains("certificate verify failed") => Some(
            "the broker's certificate is not trusted: give --tls-ca its authority, and --brokers a name that it bears"
                .into(),
        ),
        _ if reason.contains(" alert ") => {
            Some(format!("the broker refused TLS ({}): check --tls-cert and --tls-key", cause("routines::")))
        }
        RDKafkaErrorCode::SSL => Some(format!("TLS failed ({}): check that this port speaks TLS", cause("failed: "))),
        _ => None,
    }
}

impl Complaints {
    /// Starts printing. Until then errors are only kept, to explain a failure to start.
    pub fn print_as(&self, program: &'static str) {
        self.state().program = Some(program);
    }

    /// For a client's error callback.
    pub fn note_error(&self, error: &KafkaError, reason: &str) {
        use RDKafkaErrorCode::{GroupAuthorizationFailed, TopicAuthorizationFailed};
        let code = error.rdkafka_error_code();
        if let Some(code @ (GroupAuthorizationFailed | TopicAuthorizationFailed)) = code {
            let denials = &mut self.state().denials;
            denials.retain(|(earlier, _)| *earlier != code);
            denials.push((code, reason.to_owned()));
        } else if let Some(refusal) = refusal(code, reason) {
            self.note(&refusal);
            self.state().refusal = Some(refusal);
        } else {
            self.note(reason);
        }
    }

    pub fn note(&self, reason: &str) {
        let mut state = self.state();
        state.first.get_or_insert_with(|| reason.to_owned());
        if let Some(program) = state.program
            && state.last_printed.is_none_or(|last| last.elapsed() >= PERIOD)
        {
            state.last_printed = Some(Instant::now());
            say!("{program}: Kafka: {reason}; retrying");
        }
    }

    /// To wait would not help.
    pub fn fail_if_denied(&self, code: RDKafkaErrorCode) -> Result<()> {
        match self.state().denials.iter().find(|(denied, _)| *denied == code) {
            Some((_, reason)) => bail!("Kafka denies this user access ({reason}): {GRANT}"),
            None => Ok(()),
        }
    }

    /// Why a client that has never been served is refused.
    pub(crate) fn refusal(&self) -> Option<String> {
        let state = self.state();
        // librdkafka reports a failure to connect before that summary, but not a connection that the broker closed.
        let was_disconnected = state.first.as_ref().is_some_and(|reason| reason.ends_with("brokers are down"));
        state.refusal.clone().or_else(|| was_disconnected.then(|| LOGIN_REQUIRED.to_owned()))
    }

    pub(crate) fn first(&self) -> Option<String> {
        self.state().first.clone()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no holder of this lock panics")
    }
}
