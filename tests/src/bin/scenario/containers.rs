//! Processes in network namespaces and cgroups of their own, behind a bridge or a route.

use std::{
    fs::{self, File},
    net::{SocketAddr, TcpListener, UdpSocket},
    os::{fd::OwnedFd, unix::net::UnixStream},
};

use nix::sched::{CloneFlags, setns};
use pidcap_tests::{
    peer::{Order, order},
    sh,
};

use crate::case::*;

crate::cases![
    masquerade,
    masquerade_clash,
    masqueraded_fragments,
    published_ports,
    routed,
    between_containers,
    container_to_host,
    foreign_loopback,
    redirected
];

const CONTAINER: &str = "c0ffee123456";
const POD: &str = "6f1c2a3b-1111-4222-8333-0123456789ab";

/// "left" and "right" share a masqueraded bridge. "routed" has an address that the peer can reach.
pub fn build_network(number: u8) {
    order(Order::Route(format!("10.79.{number}.0/24"), [10, 77, 0, number].into()));
    sh(&format!(
        "echo 1 > /proc/sys/net/ipv4/ip_forward
         ip link add br0 type bridge; ip address add 10.78.0.1/24 dev br0; ip link set br0 up
         plug() {{
             ip netns add $1; ip link add to-$1 up $4 type veth peer name eth0 netns $1
             printf 'link set lo up\\naddress add %s/24 dev eth0\\nlink set eth0 up\\nroute add default via %s\\n' $2 $3 | ip -n $1 -batch -
         }}
         plug left 10.78.0.2 10.78.0.1 'master br0'; plug right 10.78.0.3 10.78.0.1 'master br0'
         plug routed 10.79.{number}.2 10.79.{number}.1; ip address add 10.79.{number}.1/24 dev to-routed
         nft 'add table ip nat
              add chain ip nat pre {{ type nat hook prerouting priority -100; }}
              add chain ip nat post {{ type nat hook postrouting priority 100; }}
              add rule ip nat post ip saddr 10.78.0.0/24 oifname eth0 masquerade'"
    ));
}

pub fn address(c: &Case, container: &str) -> SocketAddr {
    let address = match container {
        "left" => [10, 78, 0, 2],
        "right" => [10, 78, 0, 3],
        _ => [10, 79, c.number, 2],
    };
    (address, c.port).into()
}

fn enter(c: &Case, container: &str) {
    setns(File::open(format!("/run/netns/{container}")).unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
    c.interfaces.set(2);
}

/// Sockets that live in the container, for a process that stays outside to give orders to the peer.
fn made_in<const N: usize>(c: &Case, container: &str, make: impl FnOnce() -> [OwnedFd; N]) -> [OwnedFd; N] {
    let outside = File::open("/proc/self/ns/net").unwrap();
    enter(c, container);
    let sockets = make();
    setns(outside, CloneFlags::CLONE_NEWNET).unwrap();
    sockets
}

fn servers_in(c: &Case, container: &str) -> (TcpListener, OwnedFd) {
    let [listener, datagrams] = made_in(c, container, || [c.listen().into(), UdpSocket::bind(c.any()).unwrap().into()]);
    (listener.into(), datagrams)
}

fn masquerade(c: &Case) {
    let cgroup = format!("/sys/fs/cgroup/kubepods/pod{POD}/{CONTAINER}{}", "0".repeat(52));
    fs::create_dir_all(&cgroup).unwrap();
    fs::write(format!("{cgroup}/cgroup.procs"), "0").unwrap();
    enter(c, "left");
    let sockets = c.both_kinds();
    // The first packet of its flow, on each side of NAT, has the context too.
    write(&sockets[1], &c.mine_with(&[format!("CONTAINER={CONTAINER}"), format!("POD={POD}")]));
    c.receive(&sockets[1]);
    for socket in &sockets {
        c.round_trip(socket);
        in_child(|| c.round_trip(socket));
    }
}

/// The host and two containers all pick one source port, so NAT must move two of them.
fn masquerade_clash(c: &Case) {
    let echo = c.echo();
    let (ours, theirs) = UnixStream::pair().unwrap();
    let (go, gate) = UnixStream::pair().unwrap();
    let talk = |container: Option<&str>| {
        container.inspect(|container| enter(c, container));
        let sockets = [socket2::Type::STREAM, socket2::Type::DGRAM].map(|kind| bound(kind, ([0; 4], c.port)));
        for socket in &sockets {
            socket.connect(&echo.into()).unwrap();
            c.round_trip(socket);
        }
        write(&theirs, b".");
        read(&gate, 1);
        sockets.iter().for_each(|socket| c.round_trip(socket));
    };
    let talkers = [Some("left"), None, Some("right")].map(|container| (spawn(|| talk(container)), read(&ours, 1)).0);
    write(&go, b"...");
    talkers.into_iter().for_each(Child::join);
}

fn masqueraded_fragments(c: &Case) {
    enter(c, "right");
    let socket = udp_to(c.echo());
    for _ in 0..2 {
        write(&socket, &c.mine().repeat(300));
        c.receive(&socket);
    }
}

fn published_ports(c: &Case) {
    let published = SocketAddr::new(c.v4().ip(), c.port + 1000);
    // As Docker's proxy does, the host holds the port too.
    let _proxy = UdpSocket::bind(published).unwrap();
    let (listener, datagrams) = servers_in(c, "right");
    sh(&format!(
        "nft add rule ip nat pre iifname eth0 meta l4proto '{{ tcp, udp }}' th dport {} dnat to {}",
        published.port(),
        address(c, "right")
    ));
    for _ in 0..2 {
        c.client_of(published);
        in_child(|| c.serve_one(&listener));
    }
    order(Order::Datagrams(0, published, (0..4).map(|_| c.mark()).collect()));
    (0..4).for_each(|_| in_child(|| c.receive(&datagrams)));
}

fn routed(c: &Case) {
    let (listener, datagrams) = servers_in(c, "routed");
    c.client_of(address(c, "routed"));
    in_child(|| c.serve_one(&listener));
    c.datagram_to(address(c, "routed"));
    in_child(|| c.receive(&datagrams));
    enter(c, "routed");
    c.both_kinds().iter().for_each(|socket| c.round_trip(socket));
}

fn talk_to_parent(
    c: &Case,
    from: &str,
    to: SocketAddr,
    interfaces: usize,
    (listener, datagrams): &(TcpListener, OwnedFd),
) {
    let peer = [format!("PEER_PID={}", std::process::id())];
    in_child(|| {
        enter(c, from);
        c.interfaces.set(interfaces);
        write(&tcp_to(to), &c.mine_with(&peer));
        write(&udp_to(to), &c.mine_with(&peer));
    });
    read(&listener.accept().unwrap().0, 99);
    read(datagrams, 99);
}

fn between_containers(c: &Case) {
    let servers = servers_in(c, "right");
    talk_to_parent(c, "left", address(c, "right"), 2, &servers);
    talk_to_parent(c, "routed", address(c, "right"), 2, &servers);
}

fn container_to_host(c: &Case) {
    talk_to_parent(c, "left", c.v4(), 1, &(c.listen(), UdpSocket::bind(c.any()).unwrap().into()));
}

/// A container's loopback has the same tuples as the host's.
fn foreign_loopback(c: &Case) {
    let (server, client) =
        (SocketAddr::from(([127, 0, 0, 1], c.port)), SocketAddr::from(([127, 0, 0, 1], c.port + 1000)));
    let pair = || [server, client].map(|address| UdpSocket::bind(address).unwrap());
    let [receiver, sender] = pair();
    for _ in 0..2 {
        in_child(|| {
            enter(c, "left");
            let [receiver, sender] = pair();
            sender.send_to(b"unseen", server).unwrap();
            read(&receiver, 99);
        });
        sender.send_to(&c.mine_with(&[format!("PEER_PID={}", std::process::id())]), server).unwrap();
        read(&receiver, 99);
    }
}

fn redirected(c: &Case) {
    let public = SocketAddr::new(c.v4().ip(), c.port + 1000);
    sh(&format!(
        "nft add rule ip nat pre meta l4proto '{{ tcp, udp }}' th dport {} redirect to {}",
        public.port(),
        c.port
    ));
    let (listener, datagrams) = (c.listen(), UdpSocket::bind(c.any()).unwrap());
    c.client_of(public);
    in_child(|| c.serve_one(&listener));
    c.datagram_to(public);
    in_child(|| c.receive(&datagrams));
}
