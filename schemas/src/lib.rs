//! The records on pidcap's Kafka topics. `proto/` is the specification.

mod host;
mod omission;
pub mod packet;
pub mod signature;

pub use host::{HostName, UnfitHostName};
pub use omission::Omission;

include!(concat!(env!("OUT_DIR"), "/pidcap.v1.rs"));

use bytes::Bytes;
use prost::Message;

/// The major version that this code writes and reads.
pub const VERSION: u32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum Malformed {
    #[error("not a pidcap record: {0}")]
    Protobuf(#[from] prost::DecodeError),
    #[error("format version {0} is unknown: this release reads version {VERSION}; upgrade it")]
    Version(u32),
    #[error("packet {index} of the batch {fault}")]
    Packet { index: usize, fault: &'static str },
}

/// The value of a Kafka record.
pub trait Record: Message + Default {
    const TOPIC: &'static str;

    /// Decodes without copying packets, and refuses a version that is not ours.
    fn read(value: Bytes) -> Result<Self, Malformed> {
        match Versioned::decode(&value[..])?.version {
            VERSION => Ok(Self::decode(value)?),
            other => Err(Malformed::Version(other)),
        }
    }
}

impl Record for PacketBatch {
    const TOPIC: &'static str = "pidcap.packets";
}

impl Record for ProcessBatch {
    const TOPIC: &'static str = "pidcap.processes";
}

impl Record for Attribution {
    const TOPIC: &'static str = "pidcap.attributions";
}

impl Record for ChainHead {
    const TOPIC: &'static str = "pidcap.heads";
}

impl Record for Enrolment {
    const TOPIC: &'static str = "pidcap.hosts";
}
