//! Reads the fact ring's records, and turns those about sockets into their wire form.

use bytes::Bytes;
use pidcap_schemas::{Claim, Fact, Gone, Onset, Translation, Tuple, Use, claim::Role, fact::Kind};

use crate::kernel::types::{self, fact_kind};

pub enum Record<'a> {
    Fork(&'a types::process_fact),
    Program(&'a types::program_fact),
    Exit(&'a types::exit_fact),
    Socket(SocketFact),
}

#[derive(Clone, Copy)]
pub enum SocketFact {
    Use(types::use_fact),
    Claim(types::claim_fact),
    Gone(types::gone_fact),
    Translation(types::translation_fact),
    Forwarding(types::forwarding_fact),
}

/// `T` must be one of the structs of `bpf/records.h`.
fn view<T>(bytes: &[u8]) -> &T {
    assert!(bytes.len() >= size_of::<T>() && bytes.as_ptr().cast::<T>().is_aligned());
    // SAFETY: size and alignment are checked, and those structs are integers without padding.
    unsafe { &*bytes.as_ptr().cast() }
}

impl<'a> Record<'a> {
    pub fn read(bytes: &'a [u8]) -> Self {
        match view::<types::fact_header>(bytes).kind {
            fact_kind::FACT_FORK => Self::Fork(view(bytes)),
            fact_kind::FACT_PROCESS => Self::Program(view(bytes)),
            fact_kind::FACT_EXIT => Self::Exit(view(bytes)),
            fact_kind::FACT_USE => Self::Socket(SocketFact::Use(*view(bytes))),
            fact_kind::FACT_CLAIM => Self::Socket(SocketFact::Claim(*view(bytes))),
            fact_kind::FACT_GONE => Self::Socket(SocketFact::Gone(*view(bytes))),
            fact_kind::FACT_TRANSLATION => Self::Socket(SocketFact::Translation(*view(bytes))),
            fact_kind::FACT_FORWARDING => Self::Socket(SocketFact::Forwarding(*view(bytes))),
            other => unreachable!("our own programs wrote a fact of kind {other:?}"),
        }
    }
}

impl SocketFact {
    pub fn is_lease(&self) -> bool {
        match self {
            Self::Use(_) | Self::Gone(_) => false,
            Self::Claim(claim) => claim.role != Role::Connection as u32,
            Self::Translation(_) | Self::Forwarding(_) => true,
        }
    }
}

fn tuple(tuple: types::tuple) -> Tuple {
    let address = |words: [u32; 4]| {
        Bytes::copy_from_slice(&words.map(u32::to_ne_bytes).as_flattened()[..tuple.address_bytes.into()])
    };
    Tuple {
        protocol: tuple.protocol.into(),
        source: address(tuple.source),
        source_port: tuple.source_port.into(),
        destination: address(tuple.destination),
        destination_port: tuple.destination_port.into(),
    }
}

fn onset(onset: types::onset) -> Option<Onset> {
    Some(Onset { from_ns: onset.from_ns, sure_ns: onset.sure_ns })
}

fn socket_use(used: types::socket_use) -> Use {
    Use {
        socket: used.socket,
        kind: used.kind as i32,
        process: used.process,
        uid: used.uid,
        turn: used.turn,
        first: used.first != 0,
        reading: used.reading != 0,
        write_from: used.write_from,
        read_from: used.read_from,
        read_from_ns: used.read_from_ns,
        read_sure_ns: used.read_sure_ns,
    }
}

fn claim(fact: types::claim_fact) -> Claim {
    Claim {
        socket: fact.socket,
        role: fact.role as i32,
        tuple: Some(tuple(fact.tuple)),
        onset: onset(fact.onset),
        network: fact.network,
        listener: fact.listener,
    }
}

fn translation(fact: types::translation_fact) -> Translation {
    Translation {
        initiator: Some(tuple(fact.translation.initiator)),
        responder: Some(tuple(fact.translation.responder)),
        onset: onset(fact.onset),
    }
}

impl From<SocketFact> for Fact {
    fn from(fact: SocketFact) -> Self {
        let (header, kind) = match fact {
            SocketFact::Use(fact) => (fact.header, Kind::Use(socket_use(fact.socket_use))),
            SocketFact::Claim(fact) => (fact.header, Kind::Claim(claim(fact))),
            SocketFact::Gone(fact) => (fact.header, Kind::Gone(Gone { socket: fact.socket })),
            SocketFact::Translation(fact) => (fact.header, Kind::Translation(translation(fact))),
            SocketFact::Forwarding(fact) => (fact.header, Kind::Forwarding(tuple(fact.tuple))),
        };
        Self { time_ns: header.boot_ns, kind: Some(kind) }
    }
}
