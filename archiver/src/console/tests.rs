use std::{fs, path::Path};

use clap::Parser;
use http_body_util::{BodyExt, channel::Channel};
use serde_json::Value;

use super::{tokens::Person, *};
use crate::{
    seal::tests::Archive,
    search::tests::fixture::{SHELL_PRELUDE, create_archive},
};

const CLIENT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 1);
const VIEWS: [&str; 6] = ["fleet", "timeline", "connections", "tree", "histogram", "ticket"];

fn open_console(archive: &Archive) -> Console {
    let state = archive.folder.path();
    Console {
        root: archive.root().to_owned(),
        tokens: None,
        audit: Audit::open(state).unwrap(),
        downloads: Downloads::default(),
        receipts: Receipts::open(state).unwrap(),
        trusted: None,
        search_timeout: SEARCH_TIMEOUT,
        download_timeout: DOWNLOAD_TIMEOUT,
    }
}

fn request(console: &Console, view: &str, parameters: &str) -> Result<Value> {
    let person = Person { name: "tester".to_owned(), payload: true };
    routes::api(console, (&person, "", CLIENT), view, &serde_urlencoded::from_str(parameters)?)
}

/// Runs the download of a ticket to its end, and returns the parameters that ask for its progress.
fn download(console: &Console, ticket: &Value) -> String {
    let secret = ticket["url"].as_str().unwrap().strip_prefix("download/").unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (sender, body) = Channel::new(2);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let _context = runtime.enter();
            downloads::send(console, &console.downloads.redeem(secret).unwrap(), CLIENT, sender);
        });
        drop(runtime.block_on(body.collect()));
    });
    format!("id={}", ticket["id"].as_str().unwrap())
}

fn assert_fails_with<T>(outcome: Result<T>, expected: &str) {
    let message = format!("{:#}", outcome.err().expect(expected));
    assert!(message.contains(expected), "{message}");
}

fn truncate_file(path: &Path) {
    let bytes = fs::read(path).unwrap();
    fs::write(path, &bytes[..bytes.len() / 2]).unwrap();
}

#[test]
fn every_request_that_searches_has_a_deadline() {
    let archive = create_archive();
    let mut console = open_console(&archive);
    for view in VIEWS {
        console.search_timeout = SEARCH_TIMEOUT;
        request(&console, view, "q=tree+1&pid=1&field=ipv4.ttl").unwrap();
        console.search_timeout = Duration::ZERO;
        assert_fails_with(request(&console, view, "q=tree+1&pid=1&field=ipv4.ttl"), "takes longer than");
    }
}

#[test]
fn resolving_and_sending_a_download_each_have_a_deadline() {
    let archive = create_archive();
    for format in ["pcapng", "csv", "jsonl"] {
        for (search_timeout, download_timeout) in [(Duration::ZERO, DOWNLOAD_TIMEOUT), (SEARCH_TIMEOUT, Duration::ZERO)]
        {
            let console = open_console(&archive);
            let ticket = request(&console, "ticket", &format!("q=tree+1&format={format}")).unwrap();
            let console = Console { search_timeout, download_timeout, ..console };
            let progress = request(&console, "progress", &download(&console, &ticket)).unwrap();
            assert!(progress["error"].to_string().contains("takes longer than"), "{format}: {progress}");
        }
    }
}

#[test]
fn every_view_refuses_a_changed_process_log() {
    let archive = create_archive();
    crate::index::run(archive.root(), false).unwrap();
    archive.sh(&format!("{SHELL_PRELUDE}gzip </dev/null >$FIRST.processes.jsonl.gz"));
    for view in VIEWS {
        let outcome = request(&open_console(&archive), view, "q=tree+1&pid=1&field=ipv4.ttl");
        assert_fails_with(outcome, "changed since it was sealed");
    }
}

#[test]
fn a_damaged_receipt_is_not_served() {
    let archive = create_archive();
    let console = open_console(&archive);
    for extension in ["receipt", "receipt.sig"] {
        let ticket = request(&console, "ticket", "").unwrap();
        let parameters = download(&console, &ticket);
        assert!(request(&console, "progress", &parameters).unwrap()["receipt"].is_string());
        truncate_file(&archive.folder.path().join(format!("receipts/{}.{extension}", ticket["id"].as_str().unwrap())));
        assert_fails_with(request(&console, "progress", &parameters), "download the packets again");
    }
}

#[test]
fn a_damaged_receipt_key_can_be_deleted_and_its_public_key_is_kept() {
    let state = tempfile::tempdir().unwrap();
    Receipts::open(state.path()).unwrap();
    let (key_path, public_key) =
        (state.path().join("receipt-key"), fs::read(state.path().join("receipt-key.pub")).unwrap());
    truncate_file(&key_path);
    assert_fails_with(Receipts::open(state.path()), "delete it to sign with a new key");
    fs::remove_file(key_path).unwrap();
    Receipts::open(state.path()).unwrap();
    assert!(crate::disk::entries(state.path()).unwrap().iter().any(|path| fs::read(path).unwrap() == public_key));
}

#[test]
fn damaged_tokens_admit_nobody_and_can_be_deleted() {
    let state = tempfile::tempdir().unwrap();
    let read_token = || fs::read_to_string(state.path().join("owner-token")).unwrap();
    let tokens = Tokens::open_for_serving(state.path()).unwrap();
    truncate_file(&state.path().join("tokens.json"));
    assert_fails_with(tokens.holder(&read_token()), "delete it and add each token again");
    assert_fails_with(Tokens::open_for_serving(state.path()), "delete it and add each token again");
    fs::remove_file(state.path().join("tokens.json")).unwrap();
    assert!(Tokens::open_for_serving(state.path()).unwrap().holder(&read_token()).unwrap().is_some());
}

#[test]
fn a_truncated_audit_line_does_not_damage_the_next() {
    let archive = create_archive();
    let (console, path) = (open_console(&archive), archive.folder.path().join("audit.jsonl"));
    request(&console, "fleet", "").unwrap();
    truncate_file(&path);
    request(&console, "timeline", "").unwrap();
    let entry: Value = serde_json::from_str(fs::read_to_string(path).unwrap().lines().last().unwrap()).unwrap();
    assert_eq!(entry["event"], "timeline");
}

#[test]
fn a_damaged_own_certificate_is_replaced_and_an_intact_one_is_kept() {
    #[derive(Parser)]
    struct Options {
        #[command(flatten)]
        tls: tls::TlsArgs,
    }
    let state = tempfile::tempdir().unwrap();
    let start_tls = || {
        Options::parse_from(["serve"]).tls.acceptor(state.path(), false).unwrap();
        fs::read(state.path().join("certificate.pem")).unwrap()
    };
    for name in ["certificate.pem", "certificate-key.pem"] {
        let certificate = start_tls();
        assert_eq!(start_tls(), certificate);
        truncate_file(&state.path().join(name));
        assert_ne!(start_tls(), certificate, "{name}");
    }
}
