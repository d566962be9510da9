//! Sockets other than plain connected ones, and packets with more to them than a tuple.

use std::{
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    os::{fd::AsRawFd, unix::net::UnixStream},
};

use pidcap_tests::peer::{self, Order, Service, order, packet_socket};
use socket2::{Domain, Protocol, Socket, Type};

use crate::case::*;

crate::cases![
    unconnected,
    ping_socket,
    two_raw_pings,
    raw_reader,
    raw_protocol,
    borrowed_tuples,
    packet_sockets,
    own_ip_stack,
    multicast,
    broadcast,
    two_group_members,
    fragments,
    header_options
];

const EXPERIMENTAL_ETHER_TYPE: u16 = 0x88b5;
const EXPERIMENTAL_PROTOCOL: u8 = 253;

fn unconnected(c: &Case) {
    let (socket, port) = (UdpSocket::bind("[::]:0").unwrap(), c.echo().port());
    for address in [peer::V4.to_ipv6_mapped(), peer::V6] {
        in_child(|| assert!(socket.send_to(&c.mine(), (address, port)).is_ok()));
        in_child(|| c.receive(&socket));
    }
}

fn to_peer(kind: Type, protocol: Protocol) -> Socket {
    let socket = Socket::new(Domain::IPV4, kind, Some(protocol)).unwrap();
    socket.connect(&SocketAddr::from((peer::V4, 0)).into()).unwrap();
    socket
}

fn ping_socket(c: &Case) {
    std::fs::write("/proc/sys/net/ipv4/ping_group_range", "0 0").unwrap();
    let socket = to_peer(Type::DGRAM, Protocol::ICMPV4);
    for _ in 0..3 {
        in_child(|| write(&socket, &echo_request(0, &c.mine())));
        in_child(|| c.receive(&socket));
    }
}

/// Each is handed the other's reply too, and reads it.
fn two_raw_pings(c: &Case) {
    let sockets = [1, 2].map(|identifier| (identifier, to_peer(Type::RAW, Protocol::ICMPV4)));
    let ping = |(identifier, socket): &(u8, Socket)| {
        let mark = c.mine();
        c.got(&mark);
        write(socket, &echo_request(*identifier, &mark));
        (0..2).for_each(|_| drop(read(socket, 999)));
    };
    sockets.each_ref().map(|each| spawn(|| ping(each))).into_iter().for_each(Child::join);
}

/// As a backdoor that waits for a knock would.
fn raw_reader(c: &Case) {
    let socket = to_peer(Type::RAW, Protocol::ICMPV4);
    order(Order::Raw(c.v4().ip(), 1, echo_request(3, &c.mark())));
    in_child(|| c.receive(&socket));
}

fn raw_protocol(c: &Case) {
    let socket = to_peer(Type::RAW, i32::from(EXPERIMENTAL_PROTOCOL).into());
    order(Order::Raw(c.v4().ip(), EXPERIMENTAL_PROTOCOL, c.mark()));
    in_child(|| c.receive(&socket));
    in_child(|| c.send(&socket));
}

fn ipv4_packet(protocol: u8, from: SocketAddr, to: SocketAddr, rest: &[u8]) -> Vec<u8> {
    let [SocketAddr::V4(from), SocketAddr::V4(to)] = [from, to] else { panic!("not IPv4") };
    let header = [
        &[0x45, 0, 0, 24 + rest.len() as u8, 0, 1, 0, 0, 64, protocol, 0, 0][..],
        &from.ip().octets(),
        &to.ip().octets(),
    ];
    [&checksummed(header.concat(), 10), &from.port().to_be_bytes()[..], &to.port().to_be_bytes(), rest].concat()
}

fn frame(to: [u8; 6], from: [u8; 6], ether_type: u16, payload: &[u8]) -> Vec<u8> {
    [&to[..], &from, &ether_type.to_be_bytes(), payload].concat()
}

fn borrowed_tuples(c: &Case) {
    let discard = c.service(Service::Discard);
    let (stream, datagrams) = (tcp_to(discard), udp_to(discard));
    let forged = || {
        let segment = [&[0, 0, 0, 1, 0, 0, 0, 0, 0x50, 0x18, 1, 0, 0, 0, 0, 0][..], &c.mine()].concat();
        let datagram = [&[0, 24, 0, 0][..], &c.mine()].concat();
        [
            ipv4_packet(6, stream.local_addr().unwrap(), discard, &segment),
            ipv4_packet(17, datagrams.local_addr().unwrap(), discard, &datagram),
        ]
    };
    for _ in 0..2 {
        c.send(&stream);
        c.send(&datagrams);
        in_child(|| forged().iter().for_each(|packet| write(&to_peer(Type::RAW, libc::IPPROTO_RAW.into()), packet)));
        in_child(|| {
            forged()
                .iter()
                .for_each(|packet| write(&packet_socket("eth0", 0), &frame(peer::MAC, [2; 6], 0x0800, packet)))
        });
    }
}

fn packet_sockets(c: &Case) {
    let socket = packet_socket("eth0", EXPERIMENTAL_ETHER_TYPE);
    for _ in 0..2 {
        in_child(|| write(&socket, &frame(peer::MAC, [2; 6], EXPERIMENTAL_ETHER_TYPE, &c.mine())));
        order(Order::Frame(c.number, frame([0xff; 6], peer::MAC, EXPERIMENTAL_ETHER_TYPE, &c.mark())));
        in_child(|| c.receive(&socket));
    }
}

/// As a DHCP client or a scanner does: the question and its answer both bypass the kernel's IP.
fn own_ip_stack(c: &Case) {
    let (echo, mark) = (c.echo(), c.mine());
    let socket = packet_socket("eth0", libc::ETH_P_IP as u16);
    let datagram = ipv4_packet(17, c.v4(), echo, &[&[0, 24, 0, 0][..], &mark].concat());
    let own_mac = std::fs::read_to_string("/sys/class/net/eth0/address").unwrap().replace(':', "");
    write(&socket, &frame(peer::MAC, pidcap_tests::unhex(&own_mac).try_into().unwrap(), 0x0800, &datagram));
    while !read(&socket, 2000).ends_with(&mark) {}
    c.got(&mark);
}

fn member(c: &Case, group: Ipv4Addr) -> UdpSocket {
    let socket = UdpSocket::from(bound(Type::DGRAM, (Ipv4Addr::UNSPECIFIED, c.port)));
    socket.join_multicast_v4(&group, &Ipv4Addr::new(10, 77, 0, c.number)).unwrap();
    socket
}

fn multicast(c: &Case) {
    let group = Ipv4Addr::new(239, 77, 0, c.number);
    let socket = member(c, group);
    c.datagram_to((group, c.port).into());
    in_child(|| c.receive(&socket));
    let peer = [format!("PEER_PID={}", std::process::id())];
    in_child(|| write(&udp_to((group, c.port)), &c.mine_with(&peer)));
    read(&socket, 99);
}

fn broadcast(c: &Case) {
    let everyone = SocketAddr::from(([10, 77, 0, 255], c.port));
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, c.port)).unwrap();
    c.datagram_to(everyone);
    in_child(|| c.receive(&socket));
    socket.set_broadcast(true).unwrap();
    socket.send_to(&c.mine(), everyone).unwrap();
}

fn two_group_members(c: &Case) {
    let group = Ipv4Addr::new(239, 77, 1, c.number);
    let (ours, theirs) = UnixStream::pair().unwrap();
    let listen = || {
        let socket = member(c, group);
        write(&theirs, b".");
        read(&socket, 99);
    };
    let members = [(); 2].map(|()| (spawn(listen), read(&ours, 1)).0);
    order(Order::Datagrams(0, (group, c.port).into(), vec![c.nobodys("ambiguous")]));
    members.into_iter().for_each(Child::join);
}

fn fragments(c: &Case) {
    let port = c.echo().port();
    for socket in [udp_to((peer::V4, port)), udp_to((peer::V6, port))] {
        for _ in 0..2 {
            in_child(|| write(&socket, &c.mine().repeat(300)));
            in_child(|| c.receive(&socket));
        }
    }
}

fn set_option(socket: &impl AsRawFd, level: i32, name: i32, value: &[u8]) {
    // SAFETY: the length is that of the value.
    let status =
        unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value.as_ptr().cast(), value.len() as u32) };
    assert_eq!(status, 0);
}

/// Between two local processes, so that both ends must see past the options.
fn header_options(c: &Case) {
    let (listener, datagrams) = (c.listen(), UdpSocket::bind(c.any()).unwrap());
    let peer = [format!("PEER_PID={}", std::process::id())];
    for address in [c.v4(), c.v6()] {
        in_child(|| {
            for socket in [std::os::fd::OwnedFd::from(tcp_to(address)), udp_to(address).into()] {
                if address.is_ipv4() {
                    set_option(&socket, libc::IPPROTO_IP, libc::IP_OPTIONS, &[1, 1, 1, 1, 1, 1, 1, 0]);
                } else {
                    set_option(&socket, libc::IPPROTO_IPV6, libc::IPV6_HOPOPTS, &[0, 0, 1, 4, 0, 0, 0, 0]);
                    set_option(&socket, libc::IPPROTO_IPV6, libc::IPV6_DSTOPTS, &[0, 0, 1, 4, 0, 0, 0, 0]);
                }
                write(&socket, &c.mine_with(&peer));
            }
        });
        read(&listener.accept().unwrap().0, 99);
        read(&datagrams, 99);
    }
}
