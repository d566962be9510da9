//! `pidcap connections` and `pidcap tree`. Caveats go to stderr, so that stdout has only the answer.

use std::io::{self, BufWriter};

use anyhow::Result;

use super::{
    Refusal, SearchArgs,
    listing::{self, Format},
    tree,
};
use crate::{
    out,
    query::{self, Process},
};

#[derive(clap::Args)]
pub struct ConnectionsArgs {
    #[command(flatten)]
    search: SearchArgs,
    /// A line of JSON for each
    #[arg(long)]
    json: bool,
    /// Comma-separated values, with headings
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Such as: host 192.0.2.1 and after 45m ago
    query: Vec<String>,
}

#[derive(clap::Args)]
pub struct TreeArgs {
    #[command(flatten)]
    search: SearchArgs,
    /// A line of JSON for each tree
    #[arg(long)]
    json: bool,
    /// Every process that has had this PID, or with PID@TIME the one that had it then
    #[arg(value_name = "PID", value_parser = query::process)]
    process: Process,
}

pub fn connections(args: &ConnectionsArgs) -> Result<()> {
    let search = args.search.open(args.search.query(&args.query)?.0)?;
    let format = match (args.json, args.csv) {
        (true, _) => Format::Json,
        (_, true) => Format::Csv,
        _ => Format::Table,
    };
    if listing::write(&search, format, &mut BufWriter::new(io::stdout()))? == 0 {
        pidcap_kafka::say!("pidcap: no connection matches");
    }
    search.caveats().print();
    Ok(())
}

pub fn tree(args: &TreeArgs) -> Result<()> {
    let mut search = args.search.open(args.search.query(&[])?.0)?;
    let outcome = tree::of(&mut search, args.process, |tree| {
        if args.json { out(serde_json::to_string(&tree)?) } else { out(tree.lines().join("\n")) }
    });
    // The notes say "no loss", which is unknown if a file failed its check.
    if outcome.as_ref().err().is_none_or(|error| error.is::<Refusal>()) {
        search.caveats().print();
    }
    outcome
}
