//! The far end of every test's traffic. It runs in the sandbox itself, outside every probe's scope,
//! and takes its orders over the network so that a virtual machine can give them too.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    sync::Once,
    thread,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, SockAddrStorage, Socket, Type};

pub const V4: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);
pub const V6: Ipv6Addr = Ipv6Addr::new(0xfd77, 0, 0, 0, 0, 0, 0, 1);
pub const MAC: [u8; 6] = [2, 0x77, 0, 0, 0, 1];
pub const CONTROL_PORT: u16 = 7000;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Service {
    Echo,
    Discard,
    /// Discards, but starts to read only after this long.
    Stall(Duration),
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// On TCP and UDP. Answers with the port.
    Serve(Service),
    /// Connects, sends each piece as a segment of its own, and discards what comes back. Answers 0 if refused.
    Connect(SocketAddr, Vec<Vec<u8>>),
    /// From this port, or 0 for any.
    Datagrams(u16, SocketAddr, Vec<Vec<u8>>),
    /// An IP packet's payload, with its protocol.
    Raw(IpAddr, u8, Vec<u8>),
    /// On the bridge port of the host with this number.
    Frame(u8, Vec<u8>),
    /// To a network, through a host.
    Route(String, IpAddr),
}

/// Returns once the order has been carried out.
pub fn order(order: Order) -> u16 {
    let mut control = TcpStream::connect((V4, CONTROL_PORT)).unwrap();
    control.write_all(format!("{}\n", serde_json::to_string(&order).unwrap()).as_bytes()).unwrap();
    io::read_to_string(control).unwrap().parse().unwrap()
}

pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let listener = TcpListener::bind((V4, CONTROL_PORT)).unwrap();
        thread::spawn(move || {
            for mut control in listener.incoming().flatten() {
                let order = BufReader::new(&control).lines().next().unwrap().unwrap();
                write!(control, "{}", obey(serde_json::from_str(&order).unwrap())).unwrap();
            }
        });
    });
}

/// Bound to an interface and, unless that is 0, receiving one EtherType.
pub fn packet_socket(interface: &str, ether_type: u16) -> Socket {
    let socket = Socket::new(Domain::PACKET, Type::RAW, None).unwrap();
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: the storage has room for any kind of address, and this one is filled in below.
    let address = unsafe {
        let link = storage.view_as::<libc::sockaddr_ll>();
        (link.sll_family, link.sll_protocol) = (libc::AF_PACKET as u16, ether_type.to_be());
        link.sll_ifindex = nix::net::if_::if_nametoindex(interface).unwrap() as i32;
        SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as u32)
    };
    socket.bind(&address).unwrap();
    socket
}

fn obey(order: Order) -> u16 {
    match order {
        Order::Serve(service) => return serve(service),
        Order::Connect(to, pieces) => {
            let Ok(mut stream) = TcpStream::connect(to) else { return 0 };
            stream.set_nodelay(true).unwrap();
            for piece in pieces {
                socket2::SockRef::from(&stream).send_with_flags(&piece, libc::MSG_EOR).unwrap();
            }
            thread::spawn(move || io::copy(&mut stream, &mut io::sink()));
        }
        Order::Datagrams(from_port, to, datagrams) => {
            let own: IpAddr = if to.is_ipv4() { V4.into() } else { V6.into() };
            let socket = UdpSocket::bind((own, from_port)).unwrap();
            socket.set_broadcast(true).unwrap();
            for datagram in datagrams {
                socket.send_to(&datagram, to).unwrap();
            }
            return socket.local_addr().unwrap().port();
        }
        Order::Raw(to, protocol, payload) => {
            let to = SocketAddr::new(to, 0);
            let socket = Socket::new(Domain::for_address(to), Type::RAW, Some(i32::from(protocol).into())).unwrap();
            socket.send_to(&payload, &to.into()).unwrap();
        }
        Order::Frame(host, frame) => {
            packet_socket(&format!("host{host}"), 0).send(&frame).unwrap();
        }
        Order::Route(network, through) => drop(crate::sh(&format!("ip route replace {network} via {through}"))),
    }
    1
}

fn serve(service: Service) -> u16 {
    let both = || {
        let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, 0)).unwrap();
        Some((UdpSocket::bind(listener.local_addr().unwrap()).ok()?, listener))
    };
    let (datagrams, listener) = std::iter::repeat_with(both).flatten().next().unwrap();
    let port = listener.local_addr().unwrap().port();
    socket2::SockRef::from(&listener).listen(4096).unwrap();
    thread::spawn(move || {
        let mut buffer = vec![0; 65_536];
        while let Ok((bytes, from)) = datagrams.recv_from(&mut buffer) {
            if let Service::Echo = service {
                datagrams.send_to(&buffer[..bytes], from).unwrap();
            }
        }
    });
    thread::spawn(move || {
        listener.incoming().flatten().for_each(|stream| drop(thread::spawn(move || talk(stream, service))))
    });
    port
}

fn talk(mut stream: TcpStream, service: Service) -> io::Result<()> {
    stream.set_nodelay(true)?;
    if let Service::Stall(pause) = service {
        thread::sleep(pause);
    }
    let mut buffer = vec![0; 65_536];
    loop {
        match (stream.read(&mut buffer)?, service) {
            (0, _) => return Ok(()),
            (bytes, Service::Echo) => stream.write_all(&buffer[..bytes])?,
            _ => {}
        }
    }
}
