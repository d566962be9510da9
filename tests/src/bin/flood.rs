//! Sends numbered UDP with random payloads at a steady rate.
//!
//! Usage: flood ADDRESS:PORT FRAME_BYTES PACKETS_A_SECOND PACKETS [FLOWS]

use std::net::{SocketAddr, UdpSocket};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use pidcap_tests::pace;

const HEADER_BYTES: usize = 14 + 20 + 8;
/// Further flows go to further ports.
const SOCKETS_MAX: usize = 10_000;

fn main() {
    let arguments: Vec<String> = std::env::args().collect();
    let [frame_bytes, rate, packets, flows] =
        [2, 3, 4, 5].map(|index| arguments.get(index).map_or(1, |number| number.parse().unwrap()));
    let (to, (_, files_max)) =
        (arguments[1].parse::<SocketAddr>().unwrap(), getrlimit(Resource::RLIMIT_NOFILE).unwrap());
    setrlimit(Resource::RLIMIT_NOFILE, files_max, files_max).unwrap();
    let sockets: Vec<_> = (0..flows.min(SOCKETS_MAX)).map(|_| UdpSocket::bind("0.0.0.0:0").unwrap()).collect();
    if flows == 1 {
        sockets[0].connect(to).unwrap();
    }
    let mut noise = pace::noise();
    pace::repeat(packets, rate, |number| {
        let at = fastrand::usize(..noise.len() - frame_bytes);
        let (payload, flow) = (&mut noise[at..at + frame_bytes - HEADER_BYTES], number % flows);
        payload[..4].copy_from_slice(&(number as u32).to_be_bytes());
        match flows {
            1 => sockets[0].send(payload),
            _ => sockets[flow % SOCKETS_MAX].send_to(payload, (to.ip(), to.port() + (flow / SOCKETS_MAX) as u16)),
        }
        .unwrap();
    });
}
