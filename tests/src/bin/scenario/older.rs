//! Sockets that are older than the probe.

use std::{net::UdpSocket, os::unix::net::UnixStream};

use pidcap_tests::peer::{Order, order};

use crate::case::*;

crate::cases![
    older_connection,
    older_idle_listener,
    older_unread_socket,
    older_shared_sockets,
    older_unaccepted_connection,
    older_queue,
    older_closed_at_once
];

fn older_connection(c: &Case) {
    let sockets = c.both_kinds();
    sockets.iter().for_each(|socket| write(socket, b"before"));
    sockets.iter().for_each(|socket| drop(read(socket, 99)));
    c.await_probe();
    sockets.iter().for_each(|socket| c.round_trip(socket));
}

/// It never accepts, so only the scan can say whose it is.
fn older_idle_listener(c: &Case) {
    let _listener = c.listen();
    c.await_probe();
    let mark = c.mark();
    c.got(&mark);
    order(Order::Connect(c.v4(), vec![mark]));
    c.echo();
}

fn older_unread_socket(c: &Case) {
    let socket = UdpSocket::bind(c.any()).unwrap();
    c.await_probe();
    let mark = c.mark();
    c.got(&mark);
    order(Order::Datagrams(0, c.v6(), vec![mark]));
    await_data(&socket);
}

fn older_shared_sockets(c: &Case) {
    let (listener, unread) = (c.listen(), UdpSocket::bind(c.any()).unwrap());
    let (go, gate) = UnixStream::pair().unwrap();
    let worker = spawn(|| {
        std::io::Read::read_exact(&mut &gate, &mut [0]).unwrap();
        c.serve_one(&listener);
    });
    c.await_probe();
    write(&go, b".");
    c.client_of(c.v4());
    worker.join();
    order(Order::Datagrams(0, c.v4(), vec![c.nobodys("ambiguous")]));
    await_data(&unread);
}

fn older_unaccepted_connection(c: &Case) {
    let listener = c.listen();
    order(Order::Connect(c.v4(), vec![]));
    c.await_probe();
    in_child(|| c.send(&listener.accept().unwrap().0));
}

fn older_queue(c: &Case) {
    let socket = UdpSocket::bind(c.any()).unwrap();
    order(Order::Datagrams(0, c.v4(), vec![b"before".to_vec(); 2]));
    c.await_probe();
    in_child(|| drop(read(&socket, 99)));
    order(Order::Datagrams(0, c.v4(), vec![c.mark(), c.mark()]));
    read(&socket, 99);
    (0..2).for_each(|_| in_child(|| c.receive(&socket)));
}

/// Its only packets are those of closing.
fn older_closed_at_once(c: &Case) {
    let sockets = c.both_kinds();
    c.await_probe();
    drop(sockets);
}
