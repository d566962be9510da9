//! What a workload knows that it did, and the judge who holds the archive against it.
//! A payload carries a mark, `<<` and 12 hex digits and `>>`, that ties a packet to its record.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fmt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{peer, tshark, unhex};

pub const MARK_BYTES: usize = 16;

#[derive(Serialize, Deserialize)]
pub enum Truth {
    Marked {
        case: String,
        mark: String,
        /// It came from the peer.
        inbound: bool,
        /// Every copy of it has all of these comments, or else `or`.
        comments: Vec<String>,
        or: Option<String>,
        /// It must show on at least this many interfaces.
        interfaces: usize,
    },
    /// A process that may be named on the case's packets without data.
    Holder {
        case: String,
        pid: u32,
    },
    Port {
        case: String,
        port: u16,
    },
}

pub fn marks(payload: &[u8]) -> HashSet<String> {
    let is_mark = |bytes: &&[u8]| {
        bytes.starts_with(b"<<") && bytes.ends_with(b">>") && bytes[2..14].iter().all(u8::is_ascii_hexdigit)
    };
    payload.windows(MARK_BYTES).filter(is_mark).map(|bytes| String::from_utf8_lossy(bytes).into()).collect()
}

#[derive(Default, Clone, Copy, Debug, PartialEq)]
pub struct Tally {
    pub right: usize,
    /// Not named, where the truth allows that.
    pub excused: usize,
    pub blank: usize,
    pub wrong: usize,
    pub lost: usize,
}

#[derive(Default)]
pub struct Score {
    pub cases: BTreeMap<String, Tally>,
    faults: Vec<String>,
}

impl Score {
    pub fn total(&self, count: impl Fn(&Tally) -> usize) -> usize {
        self.cases.values().map(count).sum()
    }

    #[track_caller]
    pub fn assert_clean(&self) {
        let is_clean = |tally: &Tally| tally.right + tally.excused > 0 && tally.blank + tally.wrong + tally.lost == 0;
        assert!(!self.cases.is_empty() && self.cases.values().all(is_clean), "{self}");
    }

    fn note(&mut self, case: &str, right: bool, found: &[String], describe: impl Fn() -> String) {
        let tally = self.cases.entry(case.to_owned()).or_default();
        let named = found.iter().any(|comment| comment.starts_with("PID="));
        *(if right {
            &mut tally.right
        } else if named {
            &mut tally.wrong
        } else {
            &mut tally.blank
        }) += 1;
        if !right && tally.wrong + tally.blank <= 4 {
            self.faults.push(format!("{case}: {}, but has {found:?}", describe()));
        }
    }
}

impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.cases.iter().try_for_each(|(case, tally)| writeln!(f, "{case:32} {tally:?}"))?;
        self.faults.iter().try_for_each(|fault| writeln!(f, "{fault}"))
    }
}

pub fn judge(truth: &Path, files: &[PathBuf]) -> Score {
    let text = std::fs::read_to_string(truth).unwrap();
    let truths: Vec<Truth> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let (mut marked, mut holders, mut ports) = (HashMap::new(), HashSet::new(), HashMap::new());
    let mut score = Score::default();
    for truth in &truths {
        match truth {
            Truth::Marked { case, mark, inbound, comments, .. } => {
                marked.insert((mark.clone(), *inbound), (truth, HashSet::new()));
                holders.extend(
                    comments.iter().filter(|comment| comment.starts_with("PID=")).map(|pid| (case, pid.clone())),
                );
            }
            Truth::Holder { case, pid } => drop(holders.insert((case, format!("PID={pid}")))),
            Truth::Port { case, port } => {
                score.cases.entry(case.clone()).or_default();
                ports.insert(port.to_string(), case);
            }
        }
    }

    let names = [
        "frame.comment",
        "frame.interface_name",
        "ip.src",
        "ipv6.src",
        "eth.src",
        "tcp.port",
        "tcp.payload",
        "udp.payload",
        "data.data",
        "_ws.col.Info",
    ];
    // An ICMP error quotes another packet, and an order to the peer quotes its marks.
    let filter = format!("!(icmp.type == 3 || icmpv6.type == 1 || tcp.port == {})", peer::CONTROL_PORT);
    for row in tshark::fields(files, &filter, &names) {
        let [found, interface, v4, v6, mac, tcp_ports, payloads @ .., info] = &row[..] else { panic!("{row:?}") };
        let source = v4.first().or(v6.first()).or(mac.first()).unwrap();
        let inbound = [peer::V4.to_string(), peer::V6.to_string()].contains(source)
            || source.replace(':', "") == crate::hex(&peer::MAC);
        let marks: HashSet<_> = payloads.iter().flatten().flat_map(|payload| marks(&unhex(payload))).collect();
        let describe =
            |expected: &dyn fmt::Debug| format!("{source} on {interface:?} {info:?} should have {expected:?}");
        let mut judged = HashSet::new();
        for mark in &marks {
            let Some((Truth::Marked { case, comments, or, .. }, seen_on)) = marked.get_mut(&(mark.clone(), inbound))
            else {
                continue;
            };
            seen_on.insert(interface.clone());
            if !judged.insert(comments) {
                continue;
            }
            if or.as_ref().is_some_and(|excuse| found.contains(excuse)) {
                score.cases.entry(case.clone()).or_default().excused += 1;
            } else {
                score.note(case, comments.iter().all(|comment| found.contains(comment)), found, || describe(comments));
            }
        }
        if let Some(case) = tcp_ports.iter().find_map(|port| ports.get(port)).filter(|_| marks.is_empty()) {
            let expects_holder = holders.iter().any(|(holders_case, _)| holders_case == case);
            let right = if expects_holder {
                holders.contains(&(*case, found[0].clone()))
            } else {
                found[0].starts_with("NONE=")
            };
            score.note(case, right, found, || describe(&"one of the socket's holders, if any"));
        }
    }
    for (truth, seen_on) in marked.into_values() {
        if let Truth::Marked { case, interfaces, .. } = truth {
            score.cases.entry(case.clone()).or_default().lost += interfaces.saturating_sub(seen_on.len());
        }
    }
    score
}
