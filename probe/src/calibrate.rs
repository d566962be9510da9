//! `--calibrate`: runs real probes on traffic of its own, and prints what they lose.
//! It works in new network and PID namespaces, so it sees nothing of the host and sends nothing out of it.

use std::{
    io::{BufRead, BufReader, Read},
    net::UdpSocket,
    os::{fd::AsRawFd, unix::process::CommandExt},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    sched::{CloneFlags, unshare},
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use pidcap_schemas::{PacketBatch, ProcessBatch, Record};
use rdkafka::mocking::MockCluster;

use crate::{args::Args, kernel::prerequisites};

const FRAME_BYTES: [usize; 3] = [64, 512, 1500];
/// The last stands for as fast as one core can send.
const RATES: [u64; 3] = [50_000, 200_000, u64::MAX];
const TRIAL: Duration = Duration::from_secs(2);
const HEADER_BYTES: usize = 14 + 20 + 8;
const BUFFER_KIB_MAX: u32 = 256 * 1024;
const SHORT_SNAPLEN: u32 = 96;
/// Set for the copy of this program that runs in the namespaces.
const INSIDE: &str = "PIDCAP_CALIBRATING";

pub fn run(args: &Args) -> Result<()> {
    prerequisites::privileges()?;
    if std::env::var_os(INSIDE).is_some() && std::process::id() == 1 {
        return measure(args);
    }
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWPID).context("cannot make namespaces: run as root")?;
    raise_loopback()?;
    let mut inside = Command::new("/proc/self/exe");
    inside.args(std::env::args_os().skip(1)).env(INSIDE, "1");
    // SAFETY: prctl() is safe between fork and exec.
    unsafe { inside.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) };
    ensure!(inside.status()?.success(), "the calibration did not finish");
    Ok(())
}

fn raise_loopback() -> Result<()> {
    let socket = UdpSocket::bind("0.0.0.0:0")?;
    // SAFETY: the request is integers and arrays, and outlives the call.
    let status = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request)
    };
    nix::errno::Errno::result(status).map(drop).context("cannot bring up the namespace's loopback")
}

/// Returns how many packets it sent.
fn send(frame_bytes: usize, rate: u64) -> Result<u64> {
    let (unread, socket) = (UdpSocket::bind("127.0.0.1:0")?, UdpSocket::bind("127.0.0.1:0")?);
    socket.connect(unread.local_addr()?)?;
    let (payload, began, mut sent) = (vec![0; frame_bytes - HEADER_BYTES], Instant::now(), 0);
    while began.elapsed() < TRIAL {
        let due = ((began.elapsed().as_secs_f64() * rate as f64) as u64).min(sent + 1000);
        (sent..due).try_for_each(|_| socket.send(&payload).map(drop))?;
        if due - std::mem::replace(&mut sent, due) < 1000 {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    Ok(sent)
}

#[derive(Clone, Copy)]
struct Options {
    buffer_kib: u32,
    snaplen: u32,
}

/// Returns how many packets were sent, and how many of them were lost.
fn trial(brokers: &str, options: Options, frame_bytes: usize, rate: u64) -> Result<(u64, u64)> {
    let mut probe = Command::new("/proc/self/exe");
    // A spool would hide for a while that the probe cannot keep up.
    probe.args(["--brokers", brokers, "--host", "calibration", "--spool-size", "0"]);
    probe.args(["-B", &options.buffer_kib.to_string(), "-s", &options.snaplen.to_string()]);
    let mut probe = probe.stderr(Stdio::piped()).spawn()?;
    let (mut said, mut log) = (BufReader::new(probe.stderr.take().expect("it is piped")), String::new());
    while !log.contains("capturing on") {
        ensure!(said.read_line(&mut log)? > 0, "{}", log.trim().trim_start_matches("pidcap-probe: "));
    }
    let sent = send(frame_bytes, rate)?;
    kill(Pid::from_raw(probe.id() as i32), Signal::SIGINT)?;
    said.read_to_string(&mut log)?;
    let captured = log.lines().find_map(|line| line.strip_suffix(" packets captured")?.parse().ok());
    let (Some(captured), true) = (captured, probe.wait()?.success()) else { bail!("a probe failed: {}", log.trim()) };
    Ok((sent, sent.saturating_sub(captured)))
}

/// The least change under which nothing is lost: a larger ring first, since that keeps every byte.
fn remedy(brokers: &str, given: Options, frame_bytes: usize, rate: u64) -> Result<String> {
    let rings = [4, 16, 64]
        .map(|factor| given.buffer_kib.saturating_mul(factor))
        .into_iter()
        .filter(|&kib| kib <= BUFFER_KIB_MAX);
    let larger: Vec<_> = rings.map(|buffer_kib| Options { buffer_kib, ..given }).collect();
    let shorter =
        [given, *larger.last().unwrap_or(&given)].map(|options| Options { snaplen: SHORT_SNAPLEN, ..options });
    let cuts = SHORT_SNAPLEN < given.snaplen.min(frame_bytes as u32);
    for options in larger.into_iter().chain(shorter.into_iter().filter(|_| cuts)) {
        if trial(brokers, options, frame_bytes, rate)?.1 == 0 {
            let snaplen =
                if options.snaplen == given.snaplen { String::new() } else { format!(" -s {}", options.snaplen) };
            return Ok(format!("-B {}{snaplen}", options.buffer_kib));
        }
    }
    Ok("a filter, or a policy".to_owned())
}

fn measure(args: &Args) -> Result<()> {
    // librdkafka's own stand-in for a broker, so that batches are checksummed and sent as they always are.
    let cluster = MockCluster::new(1)?;
    [PacketBatch::TOPIC, ProcessBatch::TOPIC].into_iter().try_for_each(|topic| cluster.create_topic(topic, 1, 1))?;
    let (brokers, given) =
        (cluster.bootstrap_servers(), Options { buffer_kib: args.ring_bytes() / 1024, snaplen: args.snaplen() });
    println!("With -B {} -s {}, no spool, and brokers that keep up:", given.buffer_kib, given.snaplen);
    println!("bytes  packets/s  MB/s to Kafka     lost  to lose none");
    for (frame_bytes, rate) in FRAME_BYTES.into_iter().flat_map(|frame_bytes| RATES.map(|rate| (frame_bytes, rate))) {
        let (sent, lost) = trial(&brokers, given, frame_bytes, rate)?;
        let remedy = if lost == 0 { "as it is".to_owned() } else { remedy(&brokers, given, frame_bytes, rate)? };
        let reached = (sent / TRIAL.as_secs()).next_multiple_of(1000);
        let record_bytes = frame_bytes.min(given.snaplen as usize) + pidcap_schemas::packet::HEADER_BYTES;
        let (megabytes, percent) =
            (reached * record_bytes as u64 / 1_000_000, 100.0 * lost as f64 / sent.max(1) as f64);
        println!("{frame_bytes:5}  {reached:9}  {megabytes:13}  {percent:6.2}%  {remedy}");
    }
    Ok(())
}
