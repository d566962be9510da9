//! Sends a netlink request, and tells a complete response from one that is not.

use std::io;

use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_MULTIPART, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NLMSG_OVERRUN, NetlinkBuffer,
};
use netlink_sys::Socket;

const HEADER_BYTES: usize = size_of::<libc::nlmsghdr>();
const DUMP_ATTEMPTS_MAX: usize = 8;

#[derive(Debug, Default)]
pub struct Response {
    /// Without their netlink headers.
    pub messages: Vec<Vec<u8>>,
    /// The objects changed during the dump, so some may be missing or repeated.
    pub is_interrupted: bool,
}

impl Response {
    /// Adds the messages of one datagram, and returns whether they end the response.
    fn add_datagram(&mut self, mut datagram: &[u8]) -> io::Result<bool> {
        while !datagram.is_empty() {
            let message = NetlinkBuffer::new_checked(&datagram)
                .map_err(|error| io::Error::other(format!("a netlink message is truncated: {error}")))?;
            self.is_interrupted |= message.flags() & NLM_F_DUMP_INTR != 0;
            match message.message_type() {
                // Both begin with a negated errno, or 0.
                NLMSG_DONE | NLMSG_ERROR => {
                    return match message.payload().first_chunk().copied().map(i32::from_ne_bytes) {
                        Some(0..) => Ok(true),
                        Some(status) => Err(io::Error::from_raw_os_error(status.saturating_neg())),
                        None => Err(io::Error::other("a netlink status is truncated")),
                    };
                }
                NLMSG_OVERRUN => return Err(io::Error::from_raw_os_error(libc::ENOBUFS)),
                _ => self.messages.push(message.payload().to_vec()),
            }
            if message.flags() & NLM_F_MULTIPART == 0 {
                return Ok(true);
            }
            datagram = datagram.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        }
        Ok(false)
    }
}

pub fn send_request(protocol: isize, kind: u16, flags: u16, selector: &[u8]) -> io::Result<Response> {
    let socket = Socket::new(protocol)?;
    let mut request = [&[0; HEADER_BYTES], selector].concat();
    let length = request.len() as u32;
    let mut header = NetlinkBuffer::new(&mut request);
    header.set_length(length);
    header.set_message_type(kind);
    header.set_flags(NLM_F_REQUEST | flags);
    socket.send(&request, 0)?;
    let mut response = Response::default();
    while !response.add_datagram(&socket.recv_from_full()?.0)? {}
    Ok(response)
}

/// Repeats a dump that fails or is interrupted. If none is complete, the response has the messages of all of them.
pub fn dump(protocol: isize, kind: u16, selector: &[u8]) -> io::Result<Response> {
    retry_dump(|| send_request(protocol, kind, NLM_F_DUMP, selector))
}

fn retry_dump(mut attempt: impl FnMut() -> io::Result<Response>) -> io::Result<Response> {
    let mut merged = Response::default();
    let mut last_error = None;
    for _ in 0..DUMP_ATTEMPTS_MAX {
        match attempt() {
            Ok(response) if !response.is_interrupted => return Ok(response),
            Ok(response) => {
                merged.is_interrupted = true;
                merged.messages.extend(response.messages);
            }
            Err(error) => last_error = Some(error),
        }
    }
    last_error.filter(|_| !merged.is_interrupted).map_or(Ok(merged), Err)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode_message(kind: u16, flags: u16, payload: [u8; 4]) -> Vec<u8> {
        let length = (HEADER_BYTES + payload.len()) as u32;
        let flags = flags | NLM_F_MULTIPART;
        [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &payload].concat()
    }

    fn encode_dump(payload: &[u8; 4], flags: [u16; 2], status: i32) -> Vec<u8> {
        let done = encode_message(NLMSG_DONE, flags[1], status.to_ne_bytes());
        [encode_message(libc::RTM_NEWLINK, flags[0], *payload), done].concat()
    }

    /// Each attempt gets the next of `datagrams`, and the last one repeats.
    fn dump_from(datagrams: &[Vec<u8>]) -> io::Result<Response> {
        let mut datagrams = datagrams.iter().chain(std::iter::repeat(datagrams.last().unwrap()));
        retry_dump(|| {
            let mut response = Response::default();
            assert!(response.add_datagram(datagrams.next().unwrap())?);
            Ok(response)
        })
    }

    #[test]
    fn an_incomplete_dump_is_repeated() {
        let mut truncated = encode_dump(b"part", [0, 0], 0);
        truncated.pop();
        for incomplete in [
            encode_dump(b"part", [NLM_F_DUMP_INTR, 0], 0),
            encode_dump(b"part", [0, NLM_F_DUMP_INTR], 0),
            encode_dump(b"part", [0, 0], -libc::EMSGSIZE),
            encode_message(NLMSG_OVERRUN, 0, [0; 4]),
            truncated,
        ] {
            assert_eq!(dump_from(&[incomplete, encode_dump(b"full", [0, 0], 0)]).unwrap().messages, [b"full"]);
        }
    }

    #[test]
    fn a_dump_that_is_always_interrupted_says_so() {
        assert!(dump_from(&[encode_dump(b"part", [NLM_F_DUMP_INTR, 0], 0)]).unwrap().is_interrupted);
    }

    #[test]
    fn a_dump_that_always_ends_in_an_error_fails_with_it() {
        let error = dump_from(&[encode_dump(b"part", [0, 0], -libc::EMSGSIZE)]).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EMSGSIZE));
    }
}
