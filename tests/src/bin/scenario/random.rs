//! A seeded random workload. Directors, side by side, each have workers fork, exec, open, pass, use and
//! reuse sockets.

use std::{
    ffi::CString,
    net::SocketAddr,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::Command,
    time::Duration,
};

use fastrand::Rng;
use nix::{
    sys::prctl,
    unistd::{Uid, seteuid},
};
use pidcap_tests::{peer, truth::MARK_BYTES};
use serde::{Deserialize, Serialize};
use socket2::Type;

use crate::case::*;

pub const WORKER: &str = "--worker";
const DIRECTORS: u64 = 3;
const WORKERS: usize = 5;
const SOCKETS: usize = 6;

#[derive(Serialize, Deserialize)]
enum Job {
    Open { tcp: bool, port: u16, to: SocketAddr },
    Send(usize),
    Receive(usize),
    RoundTrips(usize),
    InChild(Box<Job>),
    Exec,
    Rename(u16),
    BecomeUser(u32),
    Exit,
}

fn perform(c: &Case, director: &UnixStream, job: Job, socket: Option<&OwnedFd>) {
    match job {
        Job::Open { tcp, port, to } => {
            c.holds();
            let own =
                if to.is_ipv4() { SocketAddr::new(c.v4().ip(), port) } else { SocketAddr::new(c.v6().ip(), port) };
            let socket = bound(if tcp { Type::STREAM } else { Type::DGRAM }, own);
            if tcp {
                socket.set_tcp_nodelay(true).unwrap();
                // A reset frees the tuple at once for the next connection.
                socket.set_linger(Some(Duration::ZERO)).unwrap();
            }
            socket.connect(&to.into()).unwrap();
            let socket = OwnedFd::from(socket);
            pass(director, b".", Some(&socket));
        }
        Job::Send(count) => (0..count).for_each(|_| c.send(socket.unwrap())),
        Job::Receive(count) => (0..count).for_each(|_| c.got(&read(socket.unwrap(), MARK_BYTES))),
        Job::RoundTrips(count) => (0..count).for_each(|_| c.round_trip(socket.unwrap())),
        Job::InChild(job) => in_child(|| perform(c, director, *job, socket)),
        Job::Rename(number) => prctl::set_name(&CString::new(format!("worker-{number}")).unwrap()).unwrap(),
        Job::BecomeUser(uid) => [0, uid].into_iter().for_each(|uid| seteuid(Uid::from_raw(uid)).unwrap()),
        Job::Exec => {
            seteuid(Uid::from_raw(0)).unwrap();
            let mut again = Command::new(std::env::current_exe().unwrap());
            again.args([WORKER, &c.truth_path, &c.number.to_string()]);
            panic!("{}", again.stdin(director.as_fd().try_clone_to_owned().unwrap()).exec());
        }
        Job::Exit => std::process::exit(0),
    }
}

fn work(c: &Case, director: &UnixStream) {
    loop {
        pass(director, b".", None);
        let (job, socket) = take(director);
        perform(c, director, serde_json::from_slice(&job).unwrap(), socket.as_ref());
    }
}

pub fn resume_worker(arguments: &[String]) {
    let director = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
    work(&Case::new("random", &arguments[0], arguments[1].parse().unwrap(), 0, None), &director);
}

struct Worker(UnixStream, Child);

impl Worker {
    /// It lets go of the director's sockets, so that closing one there frees its tuple.
    fn hire(c: &Case, sockets: &mut [Option<(OwnedFd, bool)>]) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let child = spawn(|| {
            sockets.fill_with(|| None);
            work(c, &theirs);
        });
        take(&ours);
        Self(ours, child)
    }

    fn tell(&self, job: &Job, socket: Option<&OwnedFd>) {
        pass(&self.0, &serde_json::to_vec(job).unwrap(), socket);
    }

    fn have(&self, job: Job, socket: Option<&OwnedFd>) -> Option<OwnedFd> {
        self.tell(&job, socket);
        let (_, opened) = take(&self.0);
        opened.inspect(|_| drop(take(&self.0)))
    }

    fn dismiss(self) {
        self.tell(&Job::Exit, None);
        self.1.join();
    }
}

fn direct(c: &Case, mut rng: Rng, first_port: u16, marks: usize) {
    let port = c.echo().port();
    let mut sockets: [Option<(OwnedFd, bool)>; SOCKETS] = Default::default();
    let mut workers: Vec<_> = (0..WORKERS).map(|_| Worker::hire(c, &mut sockets)).collect();
    let mut made = 0;
    while made < marks {
        let (slot, choice) = (rng.usize(..SOCKETS), rng.u8(..20));
        let mut casting = rng.fork();
        let mut by_anyone = |job: Job, socket: Option<&OwnedFd>| {
            let job = if casting.u8(..3) == 0 && socket.is_some() { Job::InChild(job.into()) } else { job };
            workers[casting.usize(..WORKERS)].have(job, socket)
        };
        match (&sockets[slot], choice) {
            (None, _) | (_, 0..=1) => {
                sockets[slot] = None;
                let (tcp, to) =
                    (rng.bool(), if rng.bool() { (peer::V4, port).into() } else { (peer::V6, port).into() });
                sockets[slot] =
                    Some((by_anyone(Job::Open { tcp, port: first_port + slot as u16, to }, None).unwrap(), tcp));
            }
            (_, 2) => drop(by_anyone(Job::Exec, None)),
            (_, 3) => drop(by_anyone(Job::Rename(rng.u16(..)), None)),
            (_, 4) => drop(by_anyone(Job::BecomeUser(rng.u32(..3) * 1000), None)),
            (_, 5) => {
                let leaver = workers.swap_remove(rng.usize(..WORKERS));
                let pid = leaver.1.pid();
                leaver.dismiss();
                std::fs::write("/proc/sys/kernel/ns_last_pid", (pid - 1).to_string()).unwrap();
                workers.push(Worker::hire(c, &mut sockets));
            }
            (Some((socket, tcp)), 6..=12) => {
                // Datagrams queue up for several readers. Segments could merge, and then have two.
                let count = if *tcp { 1 } else { rng.usize(1..6) };
                (0..count).for_each(|_| drop(by_anyone(Job::Send(1), Some(socket))));
                (0..count).for_each(|_| drop(by_anyone(Job::Receive(1), Some(socket))));
                made += 2 * count;
            }
            (Some((socket, _)), _) => {
                let count = rng.usize(1..12);
                by_anyone(Job::RoundTrips(count), Some(socket));
                made += 2 * count;
            }
        }
    }
    workers.into_iter().for_each(Worker::dismiss);
}

pub fn run(c: &Case, seed: u64, marks: usize) {
    let director = |index| {
        spawn(|| {
            direct(
                c,
                Rng::with_seed(seed * DIRECTORS + index),
                21_000 + 100 * index as u16,
                marks.div_ceil(DIRECTORS as usize),
            )
        })
    };
    (0..DIRECTORS).map(director).collect::<Vec<_>>().into_iter().for_each(Child::join);
}
