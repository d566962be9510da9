//! Numbered datagrams from a process named "flood".

use std::{
    net::UdpSocket,
    process::{Child, Stdio},
};

use crate::{built, host::Host, peer, sh};

pub struct Stream {
    sender: Child,
    _sink: UdpSocket,
}

impl Stream {
    pub fn start(host: &Host, packets_a_second: usize) -> Self {
        let sink = UdpSocket::bind((peer::V4, 0)).unwrap();
        let arguments = [&sink.local_addr().unwrap().to_string(), "100", &packets_a_second.to_string(), "1000000000"];
        Self {
            sender: host.command(built("flood")).args(arguments).stdout(Stdio::null()).spawn().unwrap(),
            _sink: sink,
        }
    }

    pub fn stop(mut self) {
        sh(&format!("pkill --parent {}", self.sender.id()));
        self.sender.wait().unwrap();
    }
}
