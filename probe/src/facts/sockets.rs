//! The sockets that a packet may still be named by.

use foldhash::HashMap;
use pidcap_schemas::SocketKind;

use super::record::SocketFact;
use crate::{clock::SECOND, kernel::types};

/// A TCP socket keeps its tuple for 60 s, and a packet socket in use is restated within 10.
const KEPT_NS: u64 = 61 * SECOND;
/// Covers a datagram that waits for its neighbour's address after its socket has gone.
const DATAGRAM_SOCKET_KEPT_NS: u64 = 10 * SECOND;
/// After a snapshot, bytes still under way from users before these are `ambiguous`.
const USES_KEPT_MAX: usize = 32;
/// Past this, sockets that have gone are forgotten early, and their last packets say `events-lost`.
const GONE_SOCKETS_MAX: usize = 150_000;

#[derive(Default)]
struct Socket {
    uses: Vec<types::use_fact>,
    connection: Option<Box<types::claim_fact>>,
    gone_ns: Option<u64>,
}

impl Socket {
    fn is_needed(&self, now_ns: u64) -> bool {
        let latest = self.uses.last();
        match (self.gone_ns, latest.filter(|used| used.socket_use.kind == SocketKind::Packet as u32)) {
            (Some(gone_ns), _) if self.connection.is_some() => now_ns < gone_ns + KEPT_NS,
            (Some(gone_ns), _) => now_ns < gone_ns + DATAGRAM_SOCKET_KEPT_NS,
            (None, Some(packet_use)) => now_ns < packet_use.header.boot_ns + KEPT_NS,
            (None, None) => true,
        }
    }
}

#[derive(PartialEq)]
pub enum Forgot {
    InTime,
    TooEarly,
}

#[derive(Default)]
pub struct Sockets(HashMap<u64, Socket>);

impl Sockets {
    /// Ignores leases.
    pub fn learn(&mut self, fact: SocketFact) {
        match fact {
            SocketFact::Use(used) => {
                let uses = &mut self.0.entry(used.socket_use.socket).or_default().uses;
                uses.drain(..(uses.len() + 1).saturating_sub(USES_KEPT_MAX));
                uses.reserve_exact(1);
                uses.push(used);
            }
            SocketFact::Claim(claim) if !fact.is_lease() => {
                self.0.entry(claim.socket).or_default().connection = Some(Box::new(claim));
            }
            SocketFact::Gone(gone) => self.0.entry(gone.socket).or_default().gone_ns = Some(gone.header.boot_ns),
            _ => {}
        }
    }

    pub fn forget_old(&mut self, now_ns: u64) -> Forgot {
        self.0.retain(|_, socket| socket.is_needed(now_ns));
        let mut gone_ns: Vec<u64> = self.0.values().filter_map(|socket| socket.gone_ns).collect();
        let Some(excess) = gone_ns.len().checked_sub(GONE_SOCKETS_MAX + 1) else { return Forgot::InTime };
        let (_, &mut forgotten_ns, _) = gone_ns.select_nth_unstable(excess);
        self.0.retain(|_, socket| socket.gone_ns.is_none_or(|gone_ns| gone_ns > forgotten_ns));
        Forgot::TooEarly
    }

    pub fn users(&self) -> impl Iterator<Item = u64> {
        self.0.values().flat_map(|socket| &socket.uses).map(|used| used.socket_use.process)
    }

    pub fn facts(&self) -> impl Iterator<Item = SocketFact> {
        self.0.iter().flat_map(|(&cookie, socket)| {
            let gone = socket.gone_ns.map(|boot_ns| {
                SocketFact::Gone(types::gone_fact {
                    header: types::fact_header { boot_ns, ..Default::default() },
                    socket: cookie,
                })
            });
            let connection = socket.connection.as_deref().copied().map(SocketFact::Claim);
            socket.uses.iter().copied().map(SocketFact::Use).chain(connection).chain(gone)
        })
    }
}

#[cfg(test)]
mod tests {
    use pidcap_schemas::claim::Role;

    use super::*;

    fn header(boot_ns: u64) -> types::fact_header {
        types::fact_header { boot_ns, ..Default::default() }
    }

    fn closed_connection(sockets: &mut Sockets, socket: u64, gone_ns: u64) {
        let role = Role::Connection as u32;
        sockets.learn(SocketFact::Claim(types::claim_fact { socket, role, ..Default::default() }));
        sockets.learn(SocketFact::Gone(types::gone_fact { header: header(gone_ns), socket }));
    }

    #[test]
    fn a_closed_connection_is_kept_through_time_wait() {
        let mut sockets = Sockets::default();
        closed_connection(&mut sockets, 1, SECOND);
        assert!(sockets.forget_old(61 * SECOND) == Forgot::InTime);
        assert_eq!(sockets.facts().count(), 2);
        sockets.forget_old(63 * SECOND);
        assert_eq!(sockets.facts().count(), 0);
    }

    #[test]
    fn too_many_closed_connections_cost_the_oldest_and_say_so() {
        let mut sockets = Sockets::default();
        for socket in 0..GONE_SOCKETS_MAX as u64 + 2 {
            closed_connection(&mut sockets, socket, socket);
        }
        assert!(sockets.forget_old(SECOND) == Forgot::TooEarly);
        assert_eq!((sockets.0.len(), sockets.0.keys().min()), (GONE_SOCKETS_MAX, Some(&2)));
    }

    #[test]
    fn a_busy_socket_keeps_its_latest_users() {
        let mut sockets = Sockets::default();
        for turn in 1..=100 {
            let socket_use = types::socket_use { turn, process: turn.into(), ..Default::default() };
            sockets.learn(SocketFact::Use(types::use_fact { header: header(0), socket_use }));
        }
        assert!(sockets.users().eq(69..=100));
    }
}
