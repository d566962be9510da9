//! Asks the kernel about network interfaces, their filters, and Unix sockets. Names need not be UTF-8.

use std::{collections::BTreeMap, io};

use anyhow::{Context, Result, ensure};
use netlink_packet_core::{NLM_F_ECHO, NlasIterator};
use netlink_sys::{
    Socket,
    protocols::{NETLINK_ROUTE, NETLINK_SOCK_DIAG},
};

use super::request::{dump, send_request};

const LINK_HEADER_BYTES: usize = size_of::<libc::ifinfomsg>();
const TC_HEADER_BYTES: usize = 20;
const TC_H_INGRESS: u32 = 0xffff_fff1;
const TCA_BPF_NAME: u16 = 7;

#[derive(Clone, Debug, Default)]
pub struct Link {
    pub index: u32,
    pub name: Vec<u8>,
    /// The `IFF_*` bits.
    pub flags: u32,
    pub is_loopback: bool,
    pub has_ethernet: bool,
    /// Every frame on it also crosses another interface of this namespace.
    pub repeats_members: bool,
    /// Received, and sent.
    pub packets: [u64; 2],
    pub topology: Topology,
}

/// What decides, with its name, which policy rules apply on a link.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Topology {
    pub alternative_names: Vec<Vec<u8>>,
    /// The index of its bridge, bond, team or VRF.
    pub master: Option<u32>,
    /// For a VLAN, the index of the link that carries its frames, if that is in this namespace.
    pub vlan_parent: Option<u32>,
    /// The kernel encapsulates its packets in IP.
    pub is_tunnel: bool,
    /// It is one end of a veth or netkit pair.
    pub has_peer: bool,
}

const TUNNEL_KINDS: [&str; 17] = [
    "bareudp",
    "erspan",
    "geneve",
    "gre",
    "gretap",
    "ip6erspan",
    "ip6gre",
    "ip6gretap",
    "ip6tnl",
    "ipip",
    "ovpn",
    "sit",
    "vti",
    "vti6",
    "vxlan",
    "wireguard",
    "xfrm",
];

fn parse_topology(attributes: &[u8], kind: &[u8]) -> Topology {
    let get_index = |kind| Some(u32::from_ne_bytes(*attribute(attributes, kind)?.first_chunk()?));
    let properties = attribute(attributes, libc::IFLA_PROP_LIST).unwrap_or_default();
    let names =
        NlasIterator::new(&properties[..]).map_while(Result::ok).filter(|nla| nla.kind() == libc::IFLA_ALT_IFNAME);
    let is_local_vlan = kind == b"vlan" && attribute(attributes, libc::IFLA_LINK_NETNSID).is_none();
    Topology {
        alternative_names: names.filter_map(|nla| Some(nla.value().strip_suffix(&[0])?.to_vec())).collect(),
        master: get_index(libc::IFLA_MASTER),
        vlan_parent: get_index(libc::IFLA_LINK).filter(|_| is_local_vlan),
        is_tunnel: TUNNEL_KINDS.iter().any(|tunnel| tunnel.as_bytes() == kind),
        has_peer: matches!(kind, b"veth" | b"netkit"),
    }
}

fn attribute(attributes: &[u8], kind: u16) -> Option<Vec<u8>> {
    NlasIterator::new(attributes).map_while(Result::ok).find(|nla| nla.kind() == kind).map(|nla| nla.value().to_vec())
}

fn text(attributes: &[u8], kind: u16) -> Option<Vec<u8>> {
    attribute(attributes, kind).and_then(|mut bytes| bytes.pop().map(|_nul| bytes))
}

fn parse_link(message: &[u8]) -> Option<Link> {
    let (header, attributes) = message.split_at_checked(LINK_HEADER_BYTES)?;
    let hardware = u16::from_ne_bytes([header[2], header[3]]);
    let kind = attribute(attributes, libc::IFLA_LINKINFO).and_then(|info| text(&info, libc::IFLA_INFO_KIND));
    let statistics = attribute(attributes, libc::IFLA_STATS64)?;
    let (counters, _) = statistics.as_chunks();
    let topology = parse_topology(attributes, kind.as_deref().unwrap_or_default());
    Some(Link {
        index: u32::from_ne_bytes(header.as_chunks().0[1]),
        name: text(attributes, libc::IFLA_IFNAME)?,
        flags: u32::from_ne_bytes(header.as_chunks().0[2]),
        is_loopback: hardware == libc::ARPHRD_LOOPBACK,
        has_ethernet: matches!(hardware, libc::ARPHRD_ETHER | libc::ARPHRD_LOOPBACK),
        repeats_members: matches!(kind.as_deref(), Some(b"bridge" | b"bond" | b"team"))
            || topology.vlan_parent.is_some(),
        packets: counters.first_chunk()?.map(u64::from_ne_bytes),
        topology,
    })
}

/// By index. While interfaces keep coming and going this is the union of several dumps, so an interface that is
/// not listed has gone only if `find_link` agrees.
pub fn links() -> Result<Vec<Link>> {
    let response =
        dump(NETLINK_ROUTE, libc::RTM_GETLINK, &[0; LINK_HEADER_BYTES]).context("cannot list the interfaces")?;
    let links = response.messages.iter().map(|message| parse_link(message).map(|link| (link.index, link)));
    let by_index: BTreeMap<_, _> =
        links.collect::<Option<_>>().context("an interface's netlink message is malformed")?;
    Ok(by_index.into_values().collect())
}

/// None if there is no such interface.
pub fn find_link(index: u32) -> Result<Option<Link>> {
    let selector = [0, index, 0, 0].map(u32::to_ne_bytes);
    match send_request(NETLINK_ROUTE, libc::RTM_GETLINK, 0, selector.as_flattened()) {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
        response => {
            let link = response?.messages.first().and_then(|message| parse_link(message));
            link.with_context(|| format!("the netlink message of interface {index} is malformed")).map(Some)
        }
    }
}

/// The old `ingress` qdisc sits where `clsact` would, and has no egress side.
pub fn has_ingress_qdisc(index: u32) -> Result<bool> {
    let selector = [0, index, 0, TC_H_INGRESS, 0].map(u32::to_ne_bytes);
    match send_request(NETLINK_ROUTE, libc::RTM_GETQDISC, NLM_F_ECHO, selector.as_flattened()) {
        // EINVAL is for the built-in qdisc that a deleted one leaves there.
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINVAL)) => Ok(false),
        response => Ok(response?.messages.iter().any(|message| {
            let kind = message.get(TC_HEADER_BYTES..).and_then(|attributes| text(attributes, libc::TCA_KIND));
            kind.as_deref() == Some(b"ingress")
        })),
    }
}

pub struct Filter {
    pub handle: u32,
    /// Empty unless it runs an eBPF program.
    pub program_name: Vec<u8>,
}

/// The filters that a packet meets under this parent, in order.
pub fn list_filters(index: u32, parent: u32) -> Result<Vec<Filter>> {
    let selector = [0, index, 0, parent, 0].map(u32::to_ne_bytes);
    let parse_filter = |message: &Vec<u8>| {
        let (header, attributes) = message.split_at_checked(TC_HEADER_BYTES)?;
        let in_first_chain = attribute(attributes, libc::TCA_CHAIN).is_none_or(|chain| chain == [0; 4]);
        let is_bpf = text(attributes, libc::TCA_KIND).as_deref() == Some(b"bpf");
        let options = attribute(attributes, libc::TCA_OPTIONS).filter(|_| is_bpf);
        let program_name = options.and_then(|options| text(&options, TCA_BPF_NAME)).unwrap_or_default();
        let handle = u32::from_ne_bytes(header.as_chunks().0[2]);
        // Each priority is announced by a message without a handle.
        (handle != 0 && in_first_chain).then_some(Filter { handle, program_name })
    };
    let response = dump(NETLINK_ROUTE, libc::RTM_GETTFILTER, selector.as_flattened())?;
    ensure!(!response.is_interrupted, "the filters of interface {index} keep changing");
    Ok(response.messages.iter().filter_map(parse_filter).collect())
}

pub struct AbstractSocket {
    pub name: Vec<u8>,
    pub uid: u32,
}

/// The Unix sockets of this network namespace that have an abstract name. See sock_diag(7).
pub fn list_abstract_sockets() -> io::Result<Vec<AbstractSocket>> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const UDIAG_SHOW_NAME_AND_UID: u32 = 0x01 | 0x40;
    const UNIX_DIAG_NAME: u16 = 0;
    const UNIX_DIAG_UID: u16 = 7;
    const UNIX_DIAG_MSG_BYTES: usize = 16;
    let family = u32::from_ne_bytes([libc::AF_UNIX as u8, 0, 0, 0]);
    let selector = [family, u32::MAX, 0, UDIAG_SHOW_NAME_AND_UID, 0, 0].map(u32::to_ne_bytes);
    let parse_socket = |message: &Vec<u8>| {
        let attributes = message.get(UNIX_DIAG_MSG_BYTES..)?;
        let name = attribute(attributes, UNIX_DIAG_NAME)?.strip_prefix(b"\0")?.to_vec();
        Some(AbstractSocket { name, uid: u32::from_ne_bytes(*attribute(attributes, UNIX_DIAG_UID)?.first_chunk()?) })
    };
    let response = dump(NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, selector.as_flattened())?;
    Ok(response.messages.iter().filter_map(parse_socket).collect())
}

/// Becomes readable when an interface comes, goes or changes.
pub struct Notices(pub Socket);

impl Notices {
    pub fn subscribe() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        socket.add_membership(libc::RTNLGRP_LINK)?;
        socket.set_non_blocking(true)?;
        Ok(Self(socket))
    }

    /// What they say does not matter, nor that some overflowed: the next dump tells all.
    pub fn discard(&self) {
        while !self.0.recv(&mut &mut [0; 1][..], 0).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {}
    }
}
