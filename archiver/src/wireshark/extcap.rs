//! Answers Wireshark as an external capture program. The capture filter is a query.

use std::{fs::File, path::PathBuf};

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::{export, out, query, search::SearchArgs};

#[derive(Clone, Copy, ValueEnum)]
enum Interface {
    PidcapArchive,
    PidcapLive,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    search: SearchArgs,
    #[arg(long)]
    extcap_interfaces: bool,
    #[arg(long, num_args = 0..=1)]
    extcap_version: Option<String>,
    #[arg(long)]
    extcap_interface: Option<Interface>,
    #[arg(long)]
    extcap_dlts: bool,
    #[arg(long)]
    extcap_config: bool,
    #[arg(long, default_value = "", allow_hyphen_values = true)]
    extcap_capture_filter: String,
    #[arg(long)]
    capture: bool,
    #[arg(long)]
    fifo: Option<PathBuf>,
}

const INTERFACES: &str = concat!(
    "extcap {version=",
    env!("CARGO_PKG_VERSION"),
    "}\n",
    "interface {value=pidcap-archive}{display=pidcap: the archive}\n",
    "interface {value=pidcap-live}{display=pidcap: live tail}"
);
const LINK_TYPES: &str = "dlt {number=1}{name=EN10MB}{display=Ethernet}";
const OPTIONS: &str = "\
arg {number=0}{call=--host}{display=Host}{type=string}{tooltip=All if it is empty}
arg {number=1}{call=--from}{display=From}{type=string}{tooltip=Such as 45m ago. The capture filter takes a whole query}
arg {number=2}{call=--to}{display=To}{type=string}
arg {number=3}{call=--trust}{display=Trusted key}{type=fileselect}{mustexist=true}{tooltip=The .pub file of the archive}";

pub fn run(args: &Args) -> Result<()> {
    let text = &args.extcap_capture_filter;
    match args.extcap_interface {
        Some(interface) if args.capture => {
            // First, since Wireshark waits for that.
            let mut fifo = File::options().write(true).open(args.fifo.as_ref().context("give --fifo")?)?;
            let (query, text) = args.search.query(std::slice::from_ref(text))?;
            match interface {
                Interface::PidcapArchive => {
                    let search = args.search.open(query)?;
                    export::write(&text, &search, None, &mut fifo).map(drop)
                }
                Interface::PidcapLive => {
                    export::follow::write((&text, query), &args.search, None, &mut fifo, &*crate::stop_signal()?)
                        .map(drop)
                }
            }
        }
        Some(_) if args.extcap_dlts => out(LINK_TYPES),
        Some(_) if args.extcap_config => out(OPTIONS),
        // It asks whether a filter is sound as that is typed. Silence says so.
        Some(_) => query::parse(text).err().map_or(Ok(()), |mistake| out(mistake.problem)),
        None => out(INTERFACES),
    }
}
