//! Data that waits in a socket while its readers change.

use std::{mem::MaybeUninit, net::UdpSocket, os::fd::AsFd};

use pidcap_tests::{
    peer::{Order, order},
    truth::MARK_BYTES,
};
use socket2::SockRef;

use crate::case::*;

crate::cases![
    queued_datagrams,
    queued_fragments,
    queued_segments,
    peeks,
    never_read,
    racing_readers,
    overflow,
    two_readers_of_one_segment
];

fn marks(c: &Case, count: usize) -> Vec<Vec<u8>> {
    (0..count).map(|_| c.mark()).collect()
}

fn queued_datagrams(c: &Case) {
    let socket = UdpSocket::bind(c.any()).unwrap();
    order(Order::Datagrams(0, c.v4(), marks(c, 8)));
    order(Order::Datagrams(0, c.v6(), marks(c, 8)));
    for count in [1, 3, 1, 2, 1] {
        in_child(|| (0..count).for_each(|_| c.receive(&socket)));
        (0..count).for_each(|_| c.receive(&socket));
    }
}

fn queued_fragments(c: &Case) {
    // Now and then a reassembled datagram has lost the note of its capture time.
    c.excuse.set(Some("NONE=ambiguous"));
    let socket = UdpSocket::bind(c.any()).unwrap();
    for address in [c.v4(), c.v6()] {
        order(Order::Datagrams(0, address, marks(c, 4).iter().map(|mark| mark.repeat(250)).collect()));
        (0..4).for_each(|_| in_child(|| c.receive(&socket)));
    }
}

fn queued_segments(c: &Case) {
    let listener = c.listen();
    order(Order::Connect(c.v4(), marks(c, 6)));
    let (stream, _) = listener.accept().unwrap();
    (0..6).for_each(|_| in_child(|| c.got(&read(&stream, MARK_BYTES))));
}

fn peek(socket: &impl AsFd) {
    await_data(socket);
    SockRef::from(socket).peek(&mut [MaybeUninit::uninit(); 99]).unwrap();
}

fn peeks(c: &Case) {
    for socket in c.both_kinds() {
        for _ in 0..2 {
            c.send(&socket);
            in_child(|| peek(&socket));
            in_child(|| c.receive(&socket));
        }
    }
}

fn never_read(c: &Case) {
    for socket in c.both_kinds() {
        c.round_trip(&socket);
        in_child(|| {
            let mark = c.mine();
            c.got(&mark);
            write(&socket, &mark);
            await_data(&socket);
        });
    }
}

/// Reads that overlap may be ambiguous, but never wrong.
fn racing_readers(c: &Case) {
    // All of them must fit in the queue of a virtual machine's tap device.
    const EACH: usize = 40;
    let socket = UdpSocket::bind(c.any()).unwrap();
    nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::RcvBufForce, &(4 << 20)).unwrap();
    c.excuse.set(Some("NONE=ambiguous"));
    let reader = || {
        let mut datagrams = [[0; MARK_BYTES]; EACH];
        for datagram in &mut datagrams {
            socket.recv(datagram).unwrap();
        }
        c.got(datagrams.as_flattened());
    };
    let readers = [(); 4].map(|()| spawn(reader));
    order(Order::Datagrams(0, c.v4(), marks(c, 4 * EACH)));
    readers.into_iter().for_each(Child::join);
}

/// Drops spoil the count only until the queue has emptied.
fn overflow(c: &Case) {
    let socket = UdpSocket::bind(c.any()).unwrap();
    SockRef::from(&socket).set_recv_buffer_size(4096).unwrap();
    order(Order::Datagrams(0, c.v4(), marks(c, 60)));
    // The answer to a later order shows that all of them have arrived.
    c.echo();
    c.excuse.set(Some("NONE=ambiguous"));
    socket.set_nonblocking(true).unwrap();
    while socket.peek(&mut [0]).is_ok() {
        in_child(|| c.receive(&socket));
    }
    c.excuse.set(None);
    order(Order::Datagrams(0, c.v4(), marks(c, 2)));
    (0..2).for_each(|_| in_child(|| c.receive(&socket)));
}

fn two_readers_of_one_segment(c: &Case) {
    let [stream, _] = c.both_kinds();
    let mark = c.mine();
    c.expect(&mark, true, vec!["NONE=ambiguous".into()]);
    write(&stream, &mark);
    for _ in 0..2 {
        in_child(|| {
            c.holds();
            read(&stream, MARK_BYTES / 2);
        });
    }
}
