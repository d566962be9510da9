//! `pidcap serve`: the JSON API and the web console. It writes nothing to the archive.

mod answers;
mod audit;
mod downloads;
mod listener;
mod receipts;
mod routes;
#[cfg(test)]
mod tests;
mod tls;
pub mod tokens;

use std::{
    net::{SocketAddr, TcpListener},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use pidcap_kafka::say;
use ssh_key::PublicKey;

use crate::{
    Folder,
    seal::verify::TrustArgs,
    search::{SearchOptions, deadline::Deadline},
};
use audit::Audit;
use downloads::Downloads;
use receipts::Receipts;
use tokens::Tokens;

/// For each API request, and for resolving the query of a download.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(60);
/// For reading and sending a download, which holds one of a few slots meanwhile.
const DOWNLOAD_TIMEOUT: Duration = Duration::from_mins(30);

#[derive(clap::Args)]
pub struct StateArgs {
    /// The console's own folder: tokens, log, receipts and keys [default: ~/.local/state/pidcap/console]
    #[arg(long, value_name = "DIR", global = true)]
    state: Option<PathBuf>,
}

impl StateArgs {
    fn folder(&self) -> Result<PathBuf> {
        use std::os::unix::fs::DirBuilderExt;
        let folder =
            std::path::absolute(self.state.clone().map_or_else(|| crate::own_state("console", "--state"), Ok)?)?;
        let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder);
        made.with_context(|| format!("cannot make {folder:?}: give --state a writable folder")).map(|()| folder)
    }
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    folder: Folder,
    /// Any address but a loopback one gets TLS
    #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:9470")]
    listen: SocketAddr,
    #[command(flatten)]
    state: StateArgs,
    #[command(flatten)]
    tls: tls::TlsArgs,
    /// Give every user of this machine every right; only on loopback
    #[arg(long)]
    no_tokens: bool,
    #[command(flatten)]
    trust: TrustArgs,
}

struct Console {
    root: PathBuf,
    /// None with `--no-tokens`.
    tokens: Option<Tokens>,
    audit: Audit,
    downloads: Downloads,
    receipts: Receipts,
    trusted: Option<Vec<PublicKey>>,
    search_timeout: Duration,
    download_timeout: Duration,
}

impl Console {
    /// The deadline runs from this call.
    fn create_search_options(&self) -> SearchOptions {
        SearchOptions {
            use_index: true,
            trusted_keys: self.trusted.clone(),
            deadline: Deadline::after(self.search_timeout),
        }
    }
}

pub fn serve(args: &Args) -> Result<()> {
    let (root, state) = (std::path::absolute(args.folder.existing()?)?, args.state.folder()?);
    let is_loopback = args.listen.ip().to_canonical().is_loopback();
    ensure!(is_loopback || !args.no_tokens, "--no-tokens would open the archive to the network: drop it, or --listen");
    ensure!(
        !state.canonicalize()?.starts_with(root.canonicalize()?),
        "{state:?} is inside the archive: give --state a folder elsewhere"
    );
    let listener = TcpListener::bind(args.listen)
        .with_context(|| format!("cannot listen on {} (give --listen a free port on this machine)", args.listen))?;
    let tls = args.tls.acceptor(&state, is_loopback)?;
    let console = Console {
        tokens: (!args.no_tokens).then(|| Tokens::open_for_serving(&state)).transpose()?,
        audit: Audit::open(&state)?,
        downloads: Downloads::default(),
        receipts: Receipts::open(&state)?,
        trusted: args.trust.read()?,
        search_timeout: SEARCH_TIMEOUT,
        download_timeout: DOWNLOAD_TIMEOUT,
        root,
    };
    say!(
        "pidcap: serving {:?} at {}://{}/",
        console.root,
        if tls.is_some() { "https" } else { "http" },
        listener.local_addr()?
    );
    listener::serve(listener, tls, Arc::new(console))
}
