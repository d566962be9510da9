//! A browser cannot add a token to a download, so it first asks for a ticket: an address that works once.

use std::{
    collections::VecDeque,
    io::{self, BufWriter, Write},
    net::SocketAddr,
    sync::{Mutex, MutexGuard},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::channel::Sender;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::runtime::Handle;

use super::{Console, answers::Asked, receipts::Receipts, tokens};
use crate::{
    disk::{self, Hashed},
    export::{self, receipt::Receipt},
    search::{Refusal, Search, deadline::Deadline, listing},
};

const TICKET_LIFE: Duration = Duration::from_secs(60);
/// The oldest then goes.
const TICKETS_MAX: usize = 256;
const STALL_MAX: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Pcapng,
    Csv,
    Jsonl,
}

impl Format {
    /// Its extension and its media type.
    pub fn names(self) -> [&'static str; 2] {
        match self {
            Self::Pcapng => ["pcapng", "application/x-pcapng"],
            Self::Csv => ["csv", "text/csv; charset=utf-8"],
            Self::Jsonl => ["jsonl", "application/jsonl"],
        }
    }
}

#[derive(Clone, Default, Serialize)]
#[serde(tag = "state", rename_all = "lowercase")]
enum Progress {
    #[default]
    Waiting,
    Running,
    Done,
    Failed {
        error: String,
    },
}

#[derive(Clone)]
pub struct Ticket {
    secret: String,
    /// So that it is void once that is revoked.
    pub token: String,
    person: String,
    /// Its `id` is the name of its file.
    pub asked: Asked,
    made: Instant,
    progress: Progress,
}

impl Ticket {
    pub fn file(&self) -> &str {
        self.asked.id.as_deref().unwrap_or_default()
    }
}

#[derive(Default)]
pub struct Downloads {
    tickets: Mutex<VecDeque<Ticket>>,
}

impl Downloads {
    fn tickets(&self) -> MutexGuard<'_, VecDeque<Ticket>> {
        self.tickets.lock().expect("no holder of this lock panics")
    }

    pub fn issue(&self, console: &Console, (person, token): (&str, &str), asked: &Asked) -> Result<Value> {
        // A mistake must show on the page, and not as a download that fails.
        Search::open(&console.root, asked.query()?.0, &console.create_search_options())?;
        let (secret, now, mut asked) = (tokens::secret()?, jiff::Timestamp::now(), asked.clone());
        let [extension, _] = asked.format.unwrap_or_default().names();
        let file = format!("pidcap_{}_{:08x}.{extension}", now.strftime("%Y%m%dT%H%M%SZ"), fastrand::u32(..));
        let (answer, mut tickets) = (json!({ "url": format!("download/{secret}"), "id": file }), self.tickets());
        asked.id = Some(file);
        if tickets.len() == TICKETS_MAX {
            tickets.pop_front();
        }
        let (token, person) = (token.to_owned(), person.to_owned());
        tickets.push_back(Ticket { secret, token, person, asked, made: Instant::now(), progress: Progress::Waiting });
        Ok(answer)
    }

    pub fn redeem(&self, secret: &str) -> Option<Ticket> {
        let (mut tickets, hash) = (self.tickets(), disk::sha256(secret.as_bytes()));
        // Hashes, so that the time which this takes tells nothing.
        let ticket = tickets.iter_mut().find(|ticket| disk::sha256(ticket.secret.as_bytes()) == hash)?;
        let is_valid = matches!(ticket.progress, Progress::Waiting) && ticket.made.elapsed() < TICKET_LIFE;
        is_valid.then(|| {
            ticket.progress = Progress::Running;
            ticket.clone()
        })
    }

    /// How a person's download stands, with its receipt once it has one.
    pub fn progress(&self, receipts: &Receipts, person: &str, asked: &Asked) -> Result<Value> {
        let ticket =
            self.tickets().iter().find(|ticket| ticket.asked.id == asked.id && ticket.person == person).cloned();
        let ticket =
            ticket.context(Refusal("you have no such recent download: its receipt is on the server".to_owned()))?;
        let mut answer = json!(ticket.progress);
        if matches!(ticket.progress, Progress::Done) && ticket.asked.format.unwrap_or_default() == Format::Pcapng {
            [answer["receipt"], answer["signature"]] = receipts.read(ticket.file())?.map(Value::from);
        }
        Ok(answer)
    }
}

/// Fails once the deadline has passed, however slowly the client reads.
struct Body<'a>(&'a mut Sender<Bytes, io::Error>, Handle, Deadline);

impl Write for Body<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.2.check().map_err(io::Error::other)?;
        let sent = self
            .1
            .block_on(async { tokio::time::timeout(STALL_MAX, self.0.send_data(Bytes::copy_from_slice(bytes))).await });
        sent?.map(|()| bytes.len()).map_err(|_| io::Error::other("the client has gone"))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Returns the hash of what it sent.
fn write(console: &Console, ticket: &Ticket, body: Body) -> Result<String> {
    let (query, text) = &ticket.asked.query()?;
    let mut search = Search::open(&console.root, query.clone(), &console.create_search_options())?;
    search.catalog.deadline = body.2;
    let mut out = Hashed::new(body);
    let format = match ticket.asked.format.unwrap_or_default() {
        Format::Csv => listing::Format::Csv,
        Format::Jsonl => listing::Format::Json,
        Format::Pcapng => {
            let sources = export::write(text, &search, None, &mut out)?;
            let sha256 = out.finish().1;
            let receipt =
                Receipt::new((text, &search), &ticket.person, [ticket.file().to_owned(), sha256.clone()], sources);
            console.receipts.store(ticket.file(), &receipt)?;
            return Ok(sha256);
        }
    };
    listing::write(&search, format, &mut BufWriter::new(&mut out))?;
    Ok(out.finish().1)
}

/// A download that fails is broken off, so that no client takes it for a whole one.
pub fn send(console: &Console, ticket: &Ticket, client: SocketAddr, mut sender: Sender<Bytes, io::Error>) {
    let outcome =
        write(console, ticket, Body(&mut sender, Handle::current(), Deadline::after(console.download_timeout)));
    let words =
        outcome.as_ref().map_or_else(|error| format!("failed: {error:#}"), |sha256| format!("sent, SHA-256 {sha256}"));
    let logged = console.audit.note((&ticket.person, client), "download-end", &ticket.asked, Some(&words));
    let progress =
        outcome.and(logged).map_or_else(|error| Progress::Failed { error: format!("{error:#}") }, |()| Progress::Done);
    if let Some(ticket) = console.downloads.tickets().iter_mut().find(|other| other.asked.id == ticket.asked.id) {
        ticket.progress = progress.clone();
    }
    if let Progress::Failed { error } = progress {
        sender.abort(io::Error::other(error));
    }
}
