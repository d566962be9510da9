//! The flow samples and the monitored flows of `bpf/feedback.h`.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use super::types;

pub const MONITORED_FLOWS_MAX: usize = 16;
pub const FLOW_SAMPLES: usize = 64;

/// One direction of a tuple on one interface.
#[derive(Clone, Copy)]
pub struct Flow(pub(super) types::flow_sample);

impl Flow {
    pub fn id(&self) -> u64 {
        self.0.id
    }
}

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tuple = &self.0.tuple;
        let get_endpoint = |words: [u32; 4], port| {
            let octets = words.map(u32::to_ne_bytes);
            let address = match <[u8; 16]>::try_from(octets.as_flattened()) {
                Ok(octets) if tuple.address_bytes == 16 => IpAddr::from(octets),
                _ => IpAddr::from(octets[0]),
            };
            SocketAddr::new(address, port)
        };
        let source = get_endpoint(tuple.source, tuple.source_port);
        let destination = get_endpoint(tuple.destination, tuple.destination_port);
        write!(f, "{source} > {destination} (IP protocol {})", tuple.protocol)
    }
}
