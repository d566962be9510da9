//! `pidcap histogram`

use std::io::{self, BufWriter, Write};

use anyhow::Result;
use jiff::SignedDuration;

use super::{BITS_DEFAULT, BITS_MAX, Histogram, Shape, field::Field};
use crate::{search::SearchArgs, text::counted};

const BAR_CHARS: u64 = 40;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    search: SearchArgs,
    /// The header field to count
    #[arg(long, ignore_case = true)]
    field: Field,
    /// Count into 2^N equal bins
    #[arg(short = 'n', long, value_name = "N", default_value_t = BITS_DEFAULT, value_parser = clap::value_parser!(u8).range(..=i64::from(BITS_MAX)))]
    bits: u8,
    /// One for each such interval, such as 1s or 5min [default: one for the whole period]
    #[arg(long, value_name = "TIME", value_parser = super::interval)]
    interval: Option<SignedDuration>,
    /// A line of JSON for each
    #[arg(long)]
    json: bool,
    /// Such as: name curl and after 45m ago
    query: Vec<String>,
}

/// Empty bins are left out.
fn draw(histogram: &Histogram, out: &mut impl Write) -> io::Result<()> {
    let Histogram { host, pid, name, first, last, values, bin_width, bin_count, bins, .. } = histogram;
    let who = pid.zip(name.as_ref()).map_or("unattributed".to_owned(), |(pid, name)| format!("PID {pid} {name}"));
    writeln!(
        out,
        "{host}  {first:.3} to {last:.3}  {} in {} of {bin_count} bins  {who}",
        counted(*values, "value"),
        bins.len()
    )?;
    let (most, digits) = (bins.values().max().unwrap_or(&1), (bin_width * u64::from(*bin_count) - 1).to_string().len());
    for (&bin, count) in bins {
        let least = u64::from(bin) * bin_width;
        let upper = if *bin_width > 1 { format!(" to {:digits$}", least + bin_width - 1) } else { String::new() };
        writeln!(
            out,
            "  {least:digits$}{upper} {count:10} {}",
            "#".repeat((count * BAR_CHARS).div_ceil(*most) as usize)
        )?;
    }
    Ok(())
}

pub fn run(args: &Args) -> Result<()> {
    let (search, mut out, mut count) =
        (args.search.open(args.search.query(&args.query)?.0)?, BufWriter::new(io::stdout()), 0);
    let shape = Shape { field: args.field, bits: args.bits, interval: args.interval };
    super::each(&search, shape, |histogram| {
        count += 1;
        Ok(if args.json {
            writeln!(out, "{}", serde_json::to_string(&histogram)?)
        } else {
            draw(&histogram, &mut out)
        }?)
    })?;
    out.flush()?;
    if count == 0 {
        pidcap_kafka::say!("pidcap: no matching packet has that field");
    }
    search.caveats().print();
    Ok(())
}
