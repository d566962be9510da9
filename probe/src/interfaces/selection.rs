//! The interfaces that `-D` lists and `-i` selects.

use std::io::{self, Write};

use anyhow::{Context, Result};

use super::netlink::{self, Link};

/// The pseudo-device that stands for every interface that is captured by default.
const ANY: &[u8] = b"any";
const UP_AND_RUNNING: u32 = (libc::IFF_UP | libc::IFF_RUNNING) as u32;

pub fn list<'a>(links: impl Iterator<Item = &'a Link>) -> String {
    links.map(|link| link.name.escape_ascii().to_string()).collect::<Vec<_>>().join(", ")
}

/// The interfaces that are captured without `-i`.
pub fn default_names() -> Result<String> {
    Ok(list(netlink::links()?.iter().filter(|link| !link.repeats_members)))
}

fn has_flag(link: &Link, flag: libc::c_int) -> bool {
    link.flags & flag as u32 != 0
}

/// Adds `any` and sorts in libpcap's order, so that running interfaces have the numbers that tcpdump gives them.
fn sort_devices(mut devices: Vec<Link>) -> Vec<Link> {
    devices.push(Link { name: ANY.to_vec(), flags: UP_AND_RUNNING, ..Link::default() });
    devices.sort_by_key(|device| {
        let is_any = device.name == ANY;
        (
            !has_flag(device, libc::IFF_RUNNING),
            !has_flag(device, libc::IFF_UP),
            device.is_loopback,
            is_any,
            device.index,
        )
    });
    devices
}

fn format_device(device: &Link) -> String {
    let description = match (device.name == ANY, device.repeats_members) {
        (true, _) => " (all that are captured by default)",
        (false, false) => " (captured by default)",
        (false, true) => "",
    };
    let flag_names = [(libc::IFF_UP, "Up"), (libc::IFF_RUNNING, "Running"), (libc::IFF_LOOPBACK, "Loopback")];
    let flags: Vec<_> = flag_names.iter().filter(|(flag, _)| has_flag(device, *flag)).map(|(_, name)| *name).collect();
    let flags = if flags.is_empty() { "none".to_owned() } else { flags.join(", ") };
    format!("{}{description} [{flags}]", device.name.escape_ascii())
}

/// `-D`.
pub fn print_list() -> Result<()> {
    let devices = sort_devices(netlink::links()?);
    let lines = (1..).zip(&devices).map(|(number, device)| format!("{number}.{}\n", format_device(device)));
    match io::stdout().write_all(lines.collect::<String>().as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the interface list"),
    }
}

/// What `-i` asks for.
pub struct Selection {
    any: bool,
    names: Vec<Vec<u8>>,
}

impl Selection {
    /// Each argument is an interface's name or, if none has that name, its number in `-D`.
    pub fn new(arguments: &[String]) -> Result<Self> {
        let links = netlink::links()?;
        let devices = sort_devices(links.clone());
        let resolve_name = |argument: &String| {
            let by_name = devices.iter().find(|device| device.name == argument.as_bytes());
            let device = by_name.or_else(|| devices.get(argument.parse::<usize>().ok()?.checked_sub(1)?));
            device.map(|device| device.name.clone()).with_context(|| {
                let names = list(links.iter());
                format!("there is no interface {argument:?}: give -i one of {names}, or a number from -D")
            })
        };
        let names: Vec<_> = arguments.iter().map(resolve_name).collect::<Result<_>>()?;
        Ok(Self { any: names.is_empty() || names.iter().any(|name| name == ANY), names })
    }

    pub(super) fn wants(&self, link: &Link) -> bool {
        (self.any && !link.repeats_members) || self.names.contains(&link.name)
    }
}
