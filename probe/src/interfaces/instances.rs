//! How the probes of one network namespace recognise each other: by abstract socket names, which are free again
//! however a process ends. Any user can bind any such name, so a name alone neither blocks a probe nor proves one.

use std::{
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

use anyhow::{Context, Result, anyhow};
use foldhash::HashSet;
use nix::unistd::{User, geteuid};

use super::netlink;

const NAME_PREFIX: &str = "pidcap-probe/";
/// The packaged service runs as this user.
const SERVICE_USER: &str = "pidcap-probe";
/// Release 0.4.0 recognises only these slots, so they are tried first.
const LOW_SLOT_COUNT: u32 = 256;
/// Nobody can hold the names of this many.
const SLOT_COUNT: u32 = 1 << 31;
const RANDOM_SLOT_ATTEMPTS: usize = 16;

fn build_address(name: &str) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("{NAME_PREFIX}{name}"))
}

fn bind_name(name: &str) -> io::Result<UnixDatagram> {
    UnixDatagram::bind_addr(&build_address(name)?)
}

fn generate_random() -> Result<u64> {
    getrandom::u64().map_err(|error| anyhow!("no random numbers: {error}"))
}

/// Holds the slot until the socket is dropped. Fails if a live process has it.
pub fn lock_slot(slot: u32) -> io::Result<UnixDatagram> {
    bind_name(&format!("seat/{slot}"))
}

/// A slot gives a probe's clsact filters a handle that no other live probe uses.
pub fn lock_free_slot() -> Result<(u32, UnixDatagram)> {
    let random_slots = (0..RANDOM_SLOT_ATTEMPTS).filter_map(|_| Some(generate_random().ok()? as u32 % SLOT_COUNT));
    let mut slots = (0..LOW_SLOT_COUNT).chain(random_slots);
    slots.find_map(|slot| Some((slot, lock_slot(slot).ok()?))).context("cannot bind a Unix socket: allow AF_UNIX")
}

/// Tells the BPF programs of probes from all others, which may end a tcx chain.
pub struct ProbePrograms {
    trusted_uids: Vec<u32>,
    /// Grows by two for each probe that starts beside this one. The kernel does not reuse program ids.
    known_ids: HashSet<u32>,
    _own_names: Vec<UnixDatagram>,
}

impl ProbePrograms {
    /// Announces this probe's programs as `program/ID`, and as `program/ID/RANDOM` in case that name is taken.
    pub fn announce(own_ids: &[u32]) -> Result<Self> {
        let random = generate_random()?;
        let names = own_ids.iter().flat_map(|id| [format!("program/{id}"), format!("program/{id}/{random:x}")]);
        let service_uid = User::from_name(SERVICE_USER).ok().flatten().map(|user| user.uid.as_raw());
        Ok(Self {
            trusted_uids: [0, geteuid().as_raw()].into_iter().chain(service_uid).collect(),
            known_ids: HashSet::default(),
            _own_names: names.filter_map(|name| bind_name(&name).ok()).collect(),
        })
    }

    /// Whether a socket of root, of the service's user or of our own user announces this program.
    pub fn contains(&mut self, program_id: u32) -> bool {
        if self.known_ids.contains(&program_id) {
            return true;
        }
        let Ok(sockets) = netlink::list_abstract_sockets() else {
            // Without CONFIG_UNIX_DIAG the owner is unknown. Two probes must not keep displacing each other.
            let address = build_address(&format!("program/{program_id}"));
            return address.and_then(|address| UnixDatagram::unbound()?.connect_addr(&address)).is_ok();
        };
        let trusted = sockets.iter().filter(|socket| self.trusted_uids.contains(&socket.uid));
        self.known_ids.extend(trusted.filter_map(|socket| parse_program_id(&socket.name)));
        self.known_ids.contains(&program_id)
    }
}

fn parse_program_id(name: &[u8]) -> Option<u32> {
    str::from_utf8(name).ok()?.strip_prefix(NAME_PREFIX)?.strip_prefix("program/")?.split('/').next()?.parse().ok()
}
