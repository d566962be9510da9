//! Sockets that change hands, and processes that change under them.

use std::{
    net::{TcpListener, UdpSocket},
    os::{
        fd::AsFd,
        unix::{net::UnixStream, process::CommandExt},
    },
    process::Command,
    time::Duration,
};

use nix::{
    poll::{PollFd, PollFlags, poll},
    sys::prctl,
    unistd::{Uid, seteuid},
};
use pidcap_tests::{
    peer::{self, Order, Service, order},
    sh,
};
use socket2::{SockRef, Type};

use crate::case::*;

crate::cases![
    inherited,
    passed,
    survives_exec,
    prefork,
    listener_of_a_dead_parent,
    reuseport,
    privilege_drop,
    threads,
    renamed,
    short_lived,
    reused_pid,
    nested_pid_namespace,
    reused_tcp_tuple,
    reused_udp_tuple,
    data_after_death,
    blocking_write,
    writers_take_turns_blocking,
    concurrent_senders,
    senders_kept_waiting,
    both_ends_local
];

fn inherited(c: &Case) {
    for socket in c.both_kinds() {
        for _ in 0..3 {
            c.round_trip(&socket);
            in_child(|| c.round_trip(&socket));
            in_child(|| c.send(&socket));
            in_child(|| c.receive(&socket));
        }
    }
}

fn passed(c: &Case) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let taker = spawn(|| (0..2).for_each(|_| c.round_trip(&take(&theirs).1.unwrap())));
    for socket in c.both_kinds() {
        c.round_trip(&socket);
        pass(&ours, b".", Some(&socket));
    }
    taker.join();
}

fn survives_exec(c: &Case) {
    for socket in c.both_kinds() {
        in_child(|| {
            c.round_trip(&socket);
            let mark = c.mark();
            c.expect(&mark, false, vec![format!("PID={}", std::process::id()), "NAME=printf".into()]);
            panic!(
                "{}",
                Command::new("printf").arg(str::from_utf8(&mark).unwrap()).stdout(socket.try_clone().unwrap()).exec()
            );
        });
        c.receive(&socket);
    }
}

fn prefork(c: &Case) {
    let listener = c.listen();
    let workers: Vec<_> = (0..4).map(|_| spawn(|| c.serve_one(&listener))).collect();
    [c.v4(), c.v6(), c.v4(), c.v6()].into_iter().for_each(|address| c.client_of(address));
    workers.into_iter().for_each(Child::join);
}

fn listener_of_a_dead_parent(c: &Case) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    in_child(|| pass(&theirs, b".", Some(&TcpListener::bind(c.any()).unwrap().into())));
    let listener = take(&ours).1.unwrap().into();
    c.client_of(c.v4());
    c.serve_one(&listener);
}

fn reuseport(c: &Case) {
    const CLIENTS: usize = 12;
    let (ours, theirs) = UnixStream::pair().unwrap();
    let (stop, stopped) = UnixStream::pair().unwrap();
    let serve = || {
        c.holds();
        let (listener, datagrams) = (bound(Type::STREAM, c.any()), bound(Type::DGRAM, c.any()));
        listener.listen(16).unwrap();
        let listener = TcpListener::from(listener);
        loop {
            write(&theirs, b".");
            let mut waits =
                [listener.as_fd(), datagrams.as_fd(), stopped.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            poll(&mut waits, 60_000u16).unwrap();
            match waits.iter().position(|wait| wait.any().unwrap()) {
                Some(0) => c.serve_one(&listener),
                Some(1) => c.receive(&datagrams),
                _ => return,
            }
        }
    };
    let workers: Vec<_> = (0..3).map(|_| (spawn(serve), read(&ours, 1)).0).collect();
    for _ in 0..CLIENTS {
        c.client_of(c.v4());
        read(&ours, 1);
        c.datagram_to(c.v4());
        read(&ours, 1);
    }
    write(&stop, b".");
    workers.into_iter().for_each(Child::join);
}

fn privilege_drop(c: &Case) {
    let sockets = c.both_kinds();
    for uid in [0, 1234, 0, 65_534] {
        seteuid(Uid::from_raw(uid)).unwrap();
        sockets.iter().for_each(|socket| c.round_trip(socket));
    }
}

fn threads(c: &Case) {
    for socket in c.both_kinds() {
        let mark = c.mine();
        let work = move || (write(&socket, &mark), read(&socket, 99)).1;
        c.got(&std::thread::Builder::new().name("not-the-name".into()).spawn(work).unwrap().join().unwrap());
    }
}

fn renamed(c: &Case) {
    let sockets = c.both_kinds();
    for name in [c"before", c"after", c"before"] {
        prctl::set_name(name).unwrap();
        sockets.iter().for_each(|socket| c.round_trip(socket));
    }
}

fn short_lived(c: &Case) {
    let discard = c.service(Service::Discard);
    for _ in 0..25 {
        in_child(|| c.send(&udp_to(discard)));
        in_child(|| c.send(&tcp_to(discard)));
    }
}

fn reused_pid(c: &Case) {
    let [_, socket] = c.both_kinds();
    let mut pids = Vec::new();
    for name in [c"first", c"second", c"third", c"fourth"] {
        std::fs::write("/proc/sys/kernel/ns_last_pid", "9000").unwrap();
        let child = spawn(|| {
            prctl::set_name(name).unwrap();
            c.round_trip(&socket);
        });
        pids.push(child.pid());
        child.join();
    }
    assert!(pids.windows(2).any(|pair| pair[0] == pair[1]), "{pids:?}");
}

/// It is named by the PID that the probe's namespace has for it, not by the 1 that it has for itself.
fn nested_pid_namespace(c: &Case) {
    let (socket, mark) = (udp_to(c.service(Service::Discard)), c.mark());
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWPID).unwrap();
    let child = spawn(|| write(&socket, &mark));
    c.expect(&mark, false, vec![format!("PID={}", child.pid())]);
    child.join();
}

fn reused_tcp_tuple(c: &Case) {
    let echo = c.echo();
    for _ in 0..5 {
        in_child(|| {
            let socket = bound(Type::STREAM, c.v4());
            socket.connect(&echo.into()).unwrap();
            c.round_trip(&socket);
            socket.set_linger(Some(Duration::ZERO)).unwrap();
        });
    }
}

fn reused_udp_tuple(c: &Case) {
    let from = order(Order::Datagrams(0, c.v4(), vec![c.nobodys("no-socket")]));
    for _ in 0..5 {
        in_child(|| {
            let socket = UdpSocket::bind(c.v4()).unwrap();
            order(Order::Datagrams(from, c.v4(), vec![c.mark()]));
            c.receive(&socket);
        });
        order(Order::Datagrams(from, c.v4(), vec![c.nobodys("no-socket")]));
    }
}

/// A mark repeated, so that any segment of it has one.
fn bulk(mark: Vec<u8>, bytes: usize) -> Vec<u8> {
    mark.repeat(bytes / mark.len())
}

fn data_after_death(c: &Case) {
    let stalled = c.service(Service::Stall(Duration::from_millis(1500)));
    let (ours, theirs) = UnixStream::pair().unwrap();
    in_child(|| {
        let stream = tcp_to(stalled);
        nix::sys::socket::setsockopt(&stream, nix::sys::socket::sockopt::SndBufForce, &(4 << 20)).unwrap();
        write(&stream, &[bulk(c.mine(), 1 << 20), c.mine()].concat());
        write(&theirs, stream.local_addr().unwrap().port().to_string().as_bytes());
    });
    let port = String::from_utf8(read(&ours, 5)).unwrap();
    pidcap_tests::wait_until("the orphan has sent all", || {
        sh(&format!("ss -Htn state fin-wait-1 sport {port}")).is_empty()
    });
}

fn blocking_write(c: &Case) {
    c.holds();
    let stream = tcp_to(c.service(Service::Stall(Duration::from_millis(2500))));
    SockRef::from(&stream).set_send_buffer_size(16_384).unwrap();
    in_child(|| write(&stream, &bulk(c.mine(), 1 << 20)));
    hang_up(&stream);
}

/// Two writers block on one connection, and their bytes interleave as they wake.
fn writers_take_turns_blocking(c: &Case) {
    c.holds();
    let stream = tcp_to(c.service(Service::Stall(Duration::from_millis(300))));
    SockRef::from(&stream).set_send_buffer_size(16_384).unwrap();
    // A segment may hold bytes of both.
    c.excuse.set(Some("NONE=ambiguous"));
    let writers = [(); 2].map(|()| spawn(|| write(&stream, &bulk(c.mine(), 1 << 20))));
    writers.into_iter().for_each(Child::join);
    hang_up(&stream);
}

fn hang_up(stream: &std::net::TcpStream) {
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    assert!(read(stream, 1).is_empty());
}

fn concurrent_senders(c: &Case) {
    let socket = udp_to(c.service(Service::Discard));
    let send_many = || (0..300).map(|_| c.mine()).collect::<Vec<_>>().iter().for_each(|mark| write(&socket, mark));
    [(); 3].map(|()| spawn(send_many)).into_iter().for_each(Child::join);
}

/// Both datagrams wait for the neighbour's address, and leave after their senders have died.
/// Over IPv6, since the probe's own traffic would crowd them out of IPv4's queue.
fn senders_kept_waiting(c: &Case) {
    let socket = udp_to((peer::V6, c.echo().port()));
    sh(&format!(
        "nft 'add table ip6 hold; add chain ip6 hold in {{ type filter hook input priority 0; policy drop; }}'
         ip neighbour flush to {}",
        peer::V6
    ));
    (0..2).for_each(|_| in_child(|| c.send(&socket)));
    sh("nft delete table ip6 hold");
    (0..2).for_each(|_| c.receive(&socket));
}

fn both_ends_local(c: &Case) {
    let (listener, datagrams) = (c.listen(), UdpSocket::bind(c.any()).unwrap());
    let peer = [format!("PEER_PID={}", std::process::id()), "PEER_NAME=scenario".to_owned()];
    for address in ["127.0.0.1".parse().unwrap(), "::1".parse().unwrap(), c.v4().ip()] {
        in_child(|| {
            write(&tcp_to((address, c.port)), &c.mine_with(&peer));
            write(&udp_to((address, c.port)), &c.mine_with(&peer));
        });
        read(&listener.accept().unwrap().0, 99);
        read(&datagrams, 99);
    }
}
