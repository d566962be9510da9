//! Decides who may have what. The page itself holds no data, and is open to all.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http_body_util::{Either, Full, channel::Channel};
use hyper::{
    Method, Response, StatusCode,
    header::{self, HeaderValue},
    http::{request::Parts, uri::Authority},
};
use serde_json::{Value, json};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    task::spawn_blocking,
};

use super::{
    Console,
    answers::{self, Asked},
    downloads::{self, Format},
    tokens::Person,
};
use crate::{histogram::field::Field, query::Mistake, search::Refusal};

type Answer = Response<Either<Full<Bytes>, Channel<Bytes, io::Error>>>;

static SEARCHES: Semaphore = Semaphore::const_new(8);
static DOWNLOADS: Semaphore = Semaphore::const_new(4);
const QUEUE_TIME_MAX: Duration = Duration::from_secs(10);

macro_rules! assets {
    ($($name:literal),*) => { [$((concat!("/", $name), include_str!(concat!("page/", $name)))),*] };
}
const ASSETS: [(&str, &str); 13] = assets![
    "index.html",
    "style.css",
    "icon.svg",
    "app.js",
    "api.js",
    "dom.js",
    "downloads.js",
    "fleet.js",
    "histogram.js",
    "place.js",
    "process.js",
    "search.js",
    "timeline.js"
];

/// Names come from intruders. Should one ever reach the page as markup, it can neither run nor load anything.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

#[derive(Debug, thiserror::Error)]
#[error("{1}")]
struct Denial(StatusCode, &'static str);

const NO_TOKEN: Denial =
    Denial(StatusCode::UNAUTHORIZED, "give a valid token, as the header Authorization: Bearer TOKEN");
const NO_PAYLOAD: Denial =
    Denial(StatusCode::FORBIDDEN, "your token has no right to payloads: ask for one with --payload");
const NOT_FOUND: Denial = Denial(StatusCode::NOT_FOUND, "there is no such thing here");

fn whole(status: StatusCode, media_type: &'static str, body: Bytes) -> Answer {
    let mut answer = Response::new(Either::Left(Full::new(body)));
    *answer.status_mut() = status;
    answer.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type));
    answer
}

fn in_json(status: StatusCode, value: &Value) -> Answer {
    whole(status, "application/json", format!("{value}\n").into())
}

fn failure(error: &anyhow::Error) -> Answer {
    let (mistake, denial) = (error.downcast_ref::<Mistake>(), error.downcast_ref::<Denial>());
    let is_askers = mistake.is_some() || error.is::<Refusal>();
    let status =
        denial.map_or(if is_askers { StatusCode::BAD_REQUEST } else { StatusCode::INTERNAL_SERVER_ERROR }, |it| it.0);
    let words = mistake.map_or_else(|| format!("{error:#}"), |mistake| mistake.problem.clone());
    in_json(status, &json!({ "error": words, "mistake": mistake }))
}

pub async fn answer(console: Arc<Console>, client: SocketAddr, request: Parts) -> Answer {
    let mut answer = route(console, client, request).await.unwrap_or_else(|error| failure(&error));
    let challenge = (answer.status() == StatusCode::UNAUTHORIZED).then_some((header::WWW_AUTHENTICATE, "Bearer"));
    let always = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
        (header::REFERRER_POLICY, "no-referrer"),
    ];
    answer
        .headers_mut()
        .extend(always.into_iter().chain(challenge).map(|(name, value)| (name, HeaderValue::from_static(value))));
    answer
}

/// Another site can give its name our address, and would then be let in by a console without tokens.
fn is_for_loopback(request: &Parts) -> bool {
    let host = request.headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let is_address =
        |host: &str| host.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok_and(|it| it.is_loopback());
    host.is_some_and(|host| host.host() == "localhost" || is_address(host.host()))
}

fn person(console: &Console, token: &str) -> Result<Person> {
    let anyone = || Ok(Person { name: "anyone".to_owned(), payload: true });
    console.tokens.as_ref().map_or_else(anyone, |tokens| tokens.holder(token)?.ok_or(NO_TOKEN.into()))
}

async fn turn(turns: &'static Semaphore) -> Result<SemaphorePermit<'static>> {
    let busy = Denial(StatusCode::SERVICE_UNAVAILABLE, "the console is busy: try again");
    Ok(tokio::time::timeout(QUEUE_TIME_MAX, turns.acquire()).await.or(Err(busy))??)
}

async fn route(console: Arc<Console>, client: SocketAddr, request: Parts) -> Result<Answer> {
    ensure!(request.method == Method::GET, Denial(StatusCode::METHOD_NOT_ALLOWED, "only GET is served"));
    ensure!(console.tokens.is_some() || is_for_loopback(&request), Denial(StatusCode::FORBIDDEN, "ask for localhost"));
    let path = request.uri.path();
    if let Some(secret) = path.strip_prefix("/download/") {
        return download(console, client, secret).await;
    }
    let Some(view) = path.strip_prefix("/api/").map(str::to_owned) else { return asset(path) };
    let credentials = request.headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let token =
        credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).unwrap_or_default().1.to_owned();
    let person = person(&console, &token)?;
    let asked = serde_urlencoded::from_str(request.uri.query().unwrap_or_default());
    let (asked, turn): (Asked, _) = (asked.map_err(|error| Refusal(error.to_string()))?, turn(&SEARCHES).await?);
    let answer = spawn_blocking(move || {
        let _held_though_the_client_goes = turn;
        api(&console, (&person, &token, client), &view, &asked)
    });
    Ok(in_json(StatusCode::OK, &answer.await??))
}

fn asset(path: &str) -> Result<Answer> {
    let path = if path == "/" { "/index.html" } else { path };
    let (_, text) = ASSETS.iter().find(|(name, _)| *name == path).ok_or(NOT_FOUND)?;
    let media_type = match path.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript",
    };
    Ok(whole(StatusCode::OK, media_type, Bytes::from_static(text.as_bytes())))
}

pub(super) fn api(
    console: &Console,
    (person, token, client): (&Person, &str, SocketAddr),
    view: &str,
    asked: &Asked,
) -> Result<Value> {
    let note = |outcome| console.audit.note((&person.name, client), view, asked, outcome);
    let denial = || note(Some("denied")).and(Err(NO_PAYLOAD.into()));
    match view {
        "me" => Ok(json!(person)),
        "progress" => console.downloads.progress(&console.receipts, &person.name, asked),
        "fleet" => note(None).and_then(|()| answers::fleet(console, asked)),
        "histogram" if asked.shape()?.field == Field::IcmpPayload && !person.payload => denial(),
        "histogram" => note(None).and_then(|()| answers::histogram(console, asked)),
        "timeline" => note(None).and_then(|()| answers::timeline(console, asked)),
        "connections" => note(None).and_then(|()| answers::connections(console, asked)),
        "tree" => note(None).and_then(|()| answers::tree(console, asked)),
        "ticket" if asked.format.unwrap_or_default() == Format::Pcapng && !person.payload => denial(),
        "ticket" => note(None).and_then(|()| console.downloads.issue(console, (&person.name, token), asked)),
        _ => Err(NOT_FOUND.into()),
    }
}

async fn download(console: Arc<Console>, client: SocketAddr, secret: &str) -> Result<Answer> {
    let spent = Denial(StatusCode::NOT_FOUND, "a ticket works once, within a minute: ask for another");
    let turn = turn(&DOWNLOADS).await?;
    let ticket = console.downloads.redeem(secret).context(spent)?;
    console.audit.note((&person(&console, &ticket.token)?.name, client), "download", &ticket.asked, None)?;
    let (sender, body) = Channel::new(2);
    let answer = Response::builder()
        .header(header::CONTENT_TYPE, ticket.asked.format.unwrap_or_default().names()[1])
        .header(header::CONTENT_DISPOSITION, format!("attachment; filename=\"{}\"", ticket.file()));
    spawn_blocking(move || {
        downloads::send(&console, &ticket, client, sender);
        drop(turn);
    });
    Ok(answer.body(Either::Right(body))?)
}
