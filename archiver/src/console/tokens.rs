//! `pidcap token`: one for each person. Only their hashes are kept, and those are read anew for each request.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use pidcap_kafka::say;
use serde::{Deserialize, Serialize};

use super::StateArgs;
use crate::{disk, out, text::escape};

const NAME_BYTES_MAX: usize = 200;
const FIRST_PERSON: &str = "owner";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    state: StateArgs,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print a new token for a person
    Add {
        /// As the log and receipts are to have it
        name: String,
        /// With the right to download packets
        #[arg(long)]
        payload: bool,
    },
    /// List who has one
    List,
    /// Take a person's token back, at once
    Revoke { name: String },
}

#[derive(Clone, PartialEq, Serialize)]
pub struct Person {
    pub name: String,
    pub payload: bool,
}

#[derive(Serialize, Deserialize)]
struct Token {
    sha256: String,
    payload: bool,
    made: Timestamp,
}

pub fn secret() -> Result<String> {
    let mut bytes = [0; 24];
    openssl::rand::rand_bytes(&mut bytes)?;
    Ok(hex::encode(bytes))
}

pub struct Tokens(PathBuf);

impl Tokens {
    fn at(state: &Path) -> Self {
        Self(state.join("tokens.json"))
    }

    /// A console that has never had one gets a token for whoever started it. That goes to a file, since logs travel.
    pub fn open_for_serving(state: &Path) -> Result<Self> {
        let (tokens, first) = (Self::at(state), state.join(format!("{FIRST_PERSON}-token")));
        if !tokens.0.exists() {
            let token = secret()?;
            disk::write_secret(&first, format!("{token}\n").as_bytes())?;
            tokens.add(FIRST_PERSON, true, &token)?;
        }
        if tokens.read()?.contains_key(FIRST_PERSON) && first.exists() {
            if tokens.holder(&std::fs::read_to_string(&first).unwrap_or_default())?.is_some() {
                say!("pidcap: sign in with the token in {first:?}; pidcap token add makes one for each other person");
            } else {
                say!(
                    "pidcap: {first:?} holds no valid token: for a new one, run pidcap token revoke {FIRST_PERSON} and \
                     pidcap token add {FIRST_PERSON} --payload, with --state {state:?}"
                );
            }
        }
        Ok(tokens)
    }

    fn read(&self) -> Result<BTreeMap<String, Token>> {
        let remedy = "cannot read the tokens (restore the file, or delete it and add each token again)";
        Ok(disk::read_json(&self.0).context(remedy)?.unwrap_or_default())
    }

    fn change(&self, change: impl FnOnce(&mut BTreeMap<String, Token>) -> Result<()>) -> Result<()> {
        let (_lock, mut tokens) = (disk::lock(&self.0.with_extension("lock"))?, self.read()?);
        change(&mut tokens)?;
        disk::write_durably(&self.0, &disk::json(&tokens)).with_context(|| format!("cannot write {:?}", self.0))?;
        Ok(disk::give_to_owner_of(self.0.parent().unwrap_or(&self.0), &self.0)?)
    }

    fn add(&self, name: &str, payload: bool, token: &str) -> Result<()> {
        let is_fit = (1..=NAME_BYTES_MAX).contains(&name.len()) && escape(name.as_bytes()) == name;
        ensure!(is_fit, "give a name of 1 to {NAME_BYTES_MAX} bytes, without backslashes or control characters");
        self.change(|tokens| {
            let earlier = tokens.insert(
                name.to_owned(),
                Token { sha256: disk::sha256(token.as_bytes()), payload, made: Timestamp::now() },
            );
            ensure!(earlier.is_none(), "{name} has a token: revoke that first");
            Ok(())
        })
    }

    pub fn holder(&self, token: &str) -> Result<Option<Person>> {
        let sha256 = disk::sha256(token.trim().as_bytes());
        let found = self.read()?.into_iter().find(|(_, token)| token.sha256 == sha256);
        Ok(found.map(|(name, token)| Person { name, payload: token.payload }))
    }
}

pub fn run(args: &Args) -> Result<()> {
    let tokens = Tokens::at(&args.state.folder()?);
    match &args.command {
        Command::Add { name, payload } => {
            let token = secret()?;
            tokens.add(name.trim(), *payload, &token)?;
            out(token)
        }
        Command::List => tokens.read()?.iter().try_for_each(|(name, Token { payload, made, .. })| {
            out(format_args!("{made:.0}  {}  {name}", if *payload { "search, payload" } else { "search         " }))
        }),
        Command::Revoke { name } => tokens.change(|tokens| {
            tokens
                .remove(name.trim())
                .map(drop)
                .with_context(|| format!("{name:?} has no token: pidcap token list shows who has"))
        }),
    }
}
