//! What cases are written with.

use std::{
    cell::Cell,
    fs::{File, OpenOptions},
    io::{IoSlice, IoSliceMut, Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
        unix::net::UnixStream,
    },
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use nix::{
    poll::{PollFd, PollFlags, poll},
    sys::{
        socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg},
        wait::{WaitStatus, waitpid},
    },
    unistd::{ForkResult, Pid, fork, geteuid},
};
use pidcap_tests::{
    peer::{self, Order, Service, order},
    truth::{self, Truth},
};
use socket2::{Domain, Socket, Type};

const PATIENCE: Duration = Duration::from_secs(20);

pub struct Child(Pid);

impl Child {
    pub fn pid(&self) -> u32 {
        self.0.as_raw() as u32
    }

    pub fn join(self) {
        assert_eq!(waitpid(self.0, None).unwrap(), WaitStatus::Exited(self.0, 0));
    }
}

/// Does the work in a new process.
pub fn spawn(work: impl FnOnce()) -> Child {
    // SAFETY: no case forks while it has a second thread.
    match unsafe { fork() }.unwrap() {
        ForkResult::Parent { child } => Child(child),
        // SAFETY: it only ends the process, without the parent's destructors.
        ForkResult::Child => unsafe { libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into()) },
    }
}

pub fn in_child(work: impl FnOnce()) {
    spawn(work).join();
}

/// Waits until there is something to read, without using the socket.
pub fn await_data(socket: &impl AsFd) {
    assert_eq!(
        poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], PATIENCE.as_millis() as u16),
        Ok(1),
        "nothing came"
    );
}

pub fn read(socket: &impl AsFd, bytes_max: usize) -> Vec<u8> {
    await_data(socket);
    let mut buffer = vec![0; bytes_max];
    let bytes = nix::unistd::read(socket, &mut buffer).unwrap();
    buffer.truncate(bytes);
    buffer
}

pub fn write(socket: &impl AsFd, bytes: &[u8]) {
    assert_eq!(nix::unistd::write(socket, bytes), Ok(bytes.len()));
}

pub fn pass(through: &UnixStream, message: &[u8], socket: Option<&OwnedFd>) {
    let descriptors: Vec<_> = socket.iter().map(|socket| socket.as_raw_fd()).collect();
    let rights = [ControlMessage::ScmRights(&descriptors)];
    sendmsg::<()>(through.as_raw_fd(), &[IoSlice::new(message)], &rights[..descriptors.len()], MsgFlags::empty(), None)
        .unwrap();
}

pub fn take(through: &UnixStream) -> (Vec<u8>, Option<OwnedFd>) {
    let (mut message, mut space) = (vec![0; 1024], nix::cmsg_space!(i32));
    let mut buffers = [IoSliceMut::new(&mut message)];
    let received =
        recvmsg::<()>(through.as_raw_fd(), &mut buffers, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC).unwrap();
    let socket = received.cmsgs().unwrap().next().map(|rights| match rights {
        // SAFETY: the descriptor is new, and ours alone.
        ControlMessageOwned::ScmRights(descriptors) => unsafe { OwnedFd::from_raw_fd(descriptors[0]) },
        other => panic!("{other:?}"),
    });
    let bytes = received.bytes;
    (message[..bytes].to_vec(), socket)
}

/// With both options for reuse.
pub fn bound(kind: Type, address: impl Into<SocketAddr>) -> Socket {
    let address = address.into();
    let socket = Socket::new(Domain::for_address(address), kind, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.set_reuse_port(true).unwrap();
    socket.bind(&address.into()).unwrap();
    socket
}

pub fn tcp_to(address: impl Into<SocketAddr>) -> TcpStream {
    let stream = TcpStream::connect(address.into()).unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}

pub fn udp_to(address: impl Into<SocketAddr>) -> UdpSocket {
    let address = address.into();
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None).unwrap();
    socket.connect(&address.into()).unwrap();
    socket.into()
}

/// Sets the Internet checksum that starts at `at`.
pub fn checksummed(mut bytes: Vec<u8>, at: usize) -> Vec<u8> {
    let sum: u32 = bytes.chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0))).sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    bytes[at..at + 2].copy_from_slice(&(!((folded + (folded >> 16)) as u16)).to_be_bytes());
    bytes
}

pub fn echo_request(identifier: u8, payload: &[u8]) -> Vec<u8> {
    checksummed([&[8, 0, 0, 0, 0, identifier, 0, 1], payload].concat(), 2)
}

pub struct Case {
    pub name: &'static str,
    pub truth_path: String,
    pub number: u8,
    /// A port on this host that is this case's alone.
    pub port: u16,
    /// How many interfaces the next marks cross.
    pub interfaces: Cell<usize>,
    /// A comment that the next marks may have instead of their names.
    pub excuse: Cell<Option<&'static str>>,
    truth: File,
    gate: Option<UnixStream>,
}

impl Case {
    pub fn new(name: &'static str, truth_path: &str, number: u8, index: u16, gate: Option<UnixStream>) -> Self {
        let truth = OpenOptions::new().append(true).create(true).open(truth_path).unwrap();
        let (interfaces, excuse, truth_path) = (Cell::new(1), Cell::new(None), truth_path.to_owned());
        let case = Self { name, truth_path, number, port: 20_000 + index, interfaces, excuse, truth, gate };
        case.record(Truth::Port { case: name.into(), port: case.port });
        case
    }

    pub fn await_probe(&self) {
        let mut gate = self.gate.as_ref().unwrap();
        gate.write_all(&[0]).unwrap();
        gate.read_exact(&mut [0]).unwrap();
        // Ends a case that hangs.
        nix::unistd::alarm::set(PATIENCE.as_secs() as u32 + 1);
    }

    fn record(&self, truth: Truth) {
        (&self.truth).write_all(format!("{}\n", serde_json::to_string(&truth).unwrap()).as_bytes()).unwrap();
    }

    pub fn v4(&self) -> SocketAddr {
        (Ipv4Addr::new(10, 77, 0, self.number), self.port).into()
    }

    pub fn v6(&self) -> SocketAddr {
        (format!("fd77::{}", self.number).parse::<IpAddr>().unwrap(), self.port).into()
    }

    pub fn any(&self) -> SocketAddr {
        (Ipv6Addr::UNSPECIFIED, self.port).into()
    }

    /// Where the peer now offers the service.
    pub fn service(&self, service: Service) -> SocketAddr {
        let port = order(Order::Serve(service));
        self.record(Truth::Port { case: self.name.into(), port });
        (peer::V4, port).into()
    }

    pub fn echo(&self) -> SocketAddr {
        self.service(Service::Echo)
    }

    pub fn listen(&self) -> TcpListener {
        self.holds();
        TcpListener::bind(self.any()).unwrap()
    }

    /// This process may be named on the case's packets without data.
    pub fn holds(&self) {
        self.record(Truth::Holder { case: self.name.into(), pid: std::process::id() });
    }

    pub fn mark(&self) -> Vec<u8> {
        let mut random = [0; 6];
        // SAFETY: it fills the buffer. A generator in memory would repeat itself after a fork.
        assert_eq!(unsafe { libc::getrandom(random.as_mut_ptr().cast(), random.len(), 0) }, 6);
        format!("<<{}>>", pidcap_tests::hex(&random)).into_bytes()
    }

    /// The comments that name this process.
    pub fn me(&self) -> Vec<String> {
        let name = std::fs::read("/proc/self/comm").unwrap();
        let name = String::from_utf8_lossy(name.trim_ascii_end());
        vec![format!("PID={}", std::process::id()), format!("NAME={name}"), format!("UID={}", geteuid())]
    }

    pub fn expect(&self, payload: &[u8], inbound: bool, comments: Vec<String>) {
        let marks = truth::marks(payload);
        assert!(!marks.is_empty(), "{} expected a mark in {}", self.name, payload.escape_ascii());
        for mark in marks {
            let (case, or, interfaces) =
                (self.name.into(), self.excuse.get().map(str::to_owned), self.interfaces.get());
            self.record(Truth::Marked { case, mark, inbound, comments: comments.clone(), or, interfaces });
        }
    }

    /// A payload that this process is about to send.
    pub fn mine(&self) -> Vec<u8> {
        self.mine_with(&[])
    }

    pub fn mine_with(&self, more_comments: &[String]) -> Vec<u8> {
        let mark = self.mark();
        self.expect(&mark, false, [&self.me(), more_comments].concat());
        mark
    }

    /// A payload for the peer to send, that no process here will get.
    pub fn nobodys(&self, reason: &str) -> Vec<u8> {
        let mark = self.mark();
        self.expect(&mark, true, vec![format!("NONE={reason}")]);
        mark
    }

    pub fn got(&self, payload: &[u8]) {
        self.expect(payload, true, self.me());
    }

    pub fn send(&self, socket: &impl AsFd) {
        write(socket, &self.mine());
    }

    pub fn receive(&self, socket: &impl AsFd) {
        self.got(&read(socket, 65_536));
    }

    pub fn round_trip(&self, socket: &impl AsFd) {
        self.send(socket);
        self.receive(socket);
    }

    /// Has the peer send one datagram.
    pub fn datagram_to(&self, address: SocketAddr) {
        order(Order::Datagrams(0, address, vec![self.mark()]));
    }

    /// Has the peer connect and send one piece.
    pub fn client_of(&self, address: SocketAddr) {
        assert_eq!(order(Order::Connect(address, vec![self.mark()])), 1);
    }

    pub fn serve_one(&self, listener: &TcpListener) {
        let (stream, _) = listener.accept().unwrap();
        self.receive(&stream);
        self.send(&stream);
    }

    /// A connection and a datagram socket, both to the peer's echo.
    pub fn both_kinds(&self) -> [OwnedFd; 2] {
        let echo = self.echo();
        self.holds();
        [tcp_to(echo).into(), udp_to(echo).into()]
    }
}
