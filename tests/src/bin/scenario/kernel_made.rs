//! Packets that are nobody's, with processes around that could be blamed.

use std::{
    net::UdpSocket,
    os::{fd::AsRawFd, unix::net::UnixStream},
};

use nix::sys::socket::{self, AddressFamily, SockFlag, SockProtocol, SockType};
use pidcap_tests::{
    peer::{Order, Service, order, packet_socket},
    sh,
};
use socket2::{Domain, Protocol, Socket, Type};

use crate::case::*;

crate::cases![closed_port, overheard, answered_ping, firewalled, passing_through, held_for_a_verdict];

fn bystanders() -> [Socket; 4] {
    let raw = |protocol| Socket::new(Domain::IPV4, Type::RAW, Some(protocol)).unwrap();
    [raw(Protocol::TCP), raw(Protocol::UDP), raw(Protocol::ICMPV4), packet_socket("eth0", libc::ETH_P_ALL as u16)]
}

fn closed_port(c: &Case) {
    let _bystanders = bystanders();
    for address in [c.v4(), c.v6()] {
        order(Order::Datagrams(0, address, vec![c.nobodys("no-socket")]));
        assert_eq!(order(Order::Connect(address, vec![])), 0);
    }
}

/// These raw sockets do read a SYN to a closed port, and an ICMP error that goes round through loopback.
fn overheard(c: &Case) {
    let [tcp, _, icmp, _] = bystanders();
    let sniffer = spawn(|| {
        while !read(&icmp, 999).ends_with(b"the end") {}
        tcp.set_nonblocking(true).unwrap();
        while nix::unistd::read(&tcp, &mut [0; 999]).is_ok() {}
    });
    assert_eq!(order(Order::Connect(c.v4(), vec![])), 0);
    write(&udp_to(([127, 0, 0, 1], c.port)), b"the end");
    sniffer.join();
}

fn answered_ping(c: &Case) {
    let bystanders = bystanders();
    let mark = c.nobodys("kernel");
    c.expect(&mark, false, vec!["NONE=kernel".into()]);
    order(Order::Raw(c.v4().ip(), 1, echo_request(9, &mark)));
    await_data(&bystanders[2]);
}

fn firewalled(c: &Case) {
    let _socket = UdpSocket::bind(c.any()).unwrap();
    sh(&format!(
        "nft 'add table inet wall; add chain inet wall in {{ type filter hook input priority 0; }}; add rule inet wall in udp dport {} drop'",
        c.port
    ));
    order(Order::Datagrams(0, c.v4(), vec![c.nobodys("no-socket")]));
    c.echo();
    sh("nft delete table inet wall");
}

/// A socket here has the same port, on every address of its own namespace.
fn passing_through(c: &Case) {
    let (_socket, _bystanders) = (UdpSocket::bind(c.any()).unwrap(), bystanders());
    c.interfaces.set(2);
    order(Order::Datagrams(0, crate::containers::address(c, "routed"), vec![c.nobodys("forwarded")]));
    c.echo();
}

fn netfilter_message(kind: u8, attribute: u16, value: &[u8]) -> Vec<u8> {
    let header = [
        &(24 + value.len() as u32).to_ne_bytes()[..],
        &[kind, libc::NFNL_SUBSYS_QUEUE as u8],
        &1u16.to_ne_bytes(),
        &[0; 12],
    ];
    [&header.concat()[..], &(4 + value.len() as u16).to_ne_bytes(), &attribute.to_ne_bytes(), value].concat()
}

/// The packet goes on in the time of the process that lets it pass.
fn held_for_a_verdict(c: &Case) {
    let discard = c.service(Service::Discard);
    let (ready, told) = UnixStream::pair().unwrap();
    let firewall = spawn(|| {
        let queue =
            socket::socket(AddressFamily::Netlink, SockType::Raw, SockFlag::empty(), SockProtocol::NetlinkNetFilter)
                .unwrap();
        let tell = |message: Vec<u8>| socket::send(queue.as_raw_fd(), &message, socket::MsgFlags::empty()).unwrap();
        tell(netfilter_message(
            libc::NFQNL_MSG_CONFIG as u8,
            libc::NFQA_CFG_CMD as u16,
            &[libc::NFQNL_CFG_CMD_BIND as u8, 0, 0, 0],
        ));
        tell(netfilter_message(
            libc::NFQNL_MSG_CONFIG as u8,
            libc::NFQA_CFG_PARAMS as u16,
            &[0, 0, 0, 0, libc::NFQNL_COPY_META as u8, 0, 0, 0],
        ));
        write(&ready, b".");
        let packet_id = &read(&queue, 4096)[24..28];
        tell(netfilter_message(
            libc::NFQNL_MSG_VERDICT as u8,
            libc::NFQA_VERDICT_HDR as u16,
            &[&1u32.to_be_bytes(), packet_id].concat(),
        ));
    });
    read(&told, 1);
    sh(&format!("iptables -A OUTPUT -p udp --dport {} -j NFQUEUE", discard.port()));
    c.excuse.set(Some("NONE=ambiguous"));
    let socket = udp_to(discard);
    in_child(|| c.send(&socket));
    firewall.join();
    sh("iptables -F OUTPUT");
}
