//! Loads the BPF object, and is the only way to it.

mod flows;
mod globals;
pub mod hooks;
mod packet_ring;
pub mod prerequisites;
pub mod privileges;
mod ring;

#[allow(clippy::undocumented_unsafe_blocks, reason = "generated")]
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/probe.skel.rs"));
}

use std::{
    fs::File,
    io::Read,
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    path::PathBuf,
    sync::Mutex,
};

use anyhow::{Context, Result, anyhow};
use libbpf_rs::{
    Iter, Link, MapCore, MapFlags, MapHandle, PrintLevel, ProgramInput, ProgramMut, libbpf_sys,
    skel::{OpenSkel, Skel, SkelBuilder},
};
use pidcap_schemas::Omission;

pub use flows::{Flow, MONITORED_FLOWS_MAX};
pub use globals::Globals;
pub use packet_ring::PacketRing;
pub use ring::Ring;
pub use skeleton::types;

use crate::{clock::Clock, stack_marker::Listener};
use hooks::Hooks;
use packet_ring::Layout;

/// How many processes or sockets a scan may report between two drains of the ring.
const SCAN_STEP: usize = 256;

/// libbpf's warnings, kept to explain a failure.
static LOADER_LOG: Mutex<String> = Mutex::new(String::new());

pub struct Settings<'a> {
    pub ring_bytes: u32,
    pub snaplen: u32,
    pub filter: &'a [types::sock_filter],
    pub has_policy: bool,
    pub has_max_rate: bool,
    /// It must stay open while the programs run.
    pub stack_marker: Option<BorrowedFd<'a>>,
}

pub struct Kernel {
    skeleton: skeleton::ProbeSkel<'static>,
    links: Vec<Link>,
    layout: Layout,
    pub hooks: Hooks,
    pub cgroup_root: PathBuf,
    pub globals: Globals,
    pub clock: Clock,
}

impl Kernel {
    /// Loads every program and attaches none.
    pub fn load(settings: &Settings) -> Result<Self> {
        prerequisites::privileges()?;
        let btf = prerequisites::btf()?;
        let cgroup_root = prerequisites::cgroup_root()?;
        let hooks = Hooks::choose(&btf)?;
        libbpf_rs::set_print(Some((PrintLevel::Warn, |_, line| LOADER_LOG.lock().unwrap().push_str(&line))));

        // The programs live as long as the process, and their memory is shared with other threads.
        let storage = Box::leak(Box::new(MaybeUninit::uninit()));
        let mut open = skeleton::ProbeSkelBuilder::default().open(storage)?;
        let constants = open.maps.rodata_data.as_deref_mut().context("no constants")?;
        let secret = || getrandom::u64().map_err(|error| anyhow!("no random numbers: {error}"));
        let layout = Layout { ring_bytes: settings.ring_bytes, tag_secret: secret()? };
        (constants.hash_secret, constants.tag_secret) = (secret()?, layout.tag_secret);
        (constants.packet_ring_bytes, constants.packet_chunk_bits) =
            (layout.ring_bytes.into(), layout.chunk_bits().into());
        constants.stores_keep_order = cfg!(target_arch = "x86_64");
        constants.snaplen = settings.snaplen;
        constants.packet_wake_bytes = u64::from(settings.ring_bytes / 8).min(2 << 20);
        constants.has_policy = settings.has_policy;
        constants.has_max_rate = settings.has_max_rate;
        constants.filter_length = settings.filter.len() as u32;
        constants.filter[..settings.filter.len()].copy_from_slice(settings.filter);
        constants.probe_marker_fd = settings.stack_marker.map_or(-1, |marker| marker.as_raw_fd());
        open.maps.packet_chunks.set_max_entries(layout.chunks())?;
        open.maps.packet_chunks.set_value_size(layout.stride())?;
        if settings.has_policy {
            open.progs.cgroup_made.set_autoload(true);
            open.progs.note_created_socket.set_autoload(true);
            open.progs.scan_container_sockets.set_autoload(true);
        } else {
            open.maps.container_networks.set_max_entries(1)?;
            open.maps.cgroup_flows.set_max_entries(1)?;
            open.maps.fragments_kept.set_max_entries(1)?;
        }
        if settings.stack_marker.is_some() {
            open.progs.learn_stack_marker.set_autoload(true);
            open.progs.note_stack_listen.set_autoload(true);
            open.progs.note_stack_handshake.set_autoload(true);
            open.progs.scan_stack_listeners.set_autoload(true);
            open.progs.scan_stack_connections.set_autoload(true);
        } else {
            open.maps.stack_listeners.set_max_entries(1)?;
            open.maps.stack_connections.set_max_entries(1)?;
        }
        for mut program in open.open_object_mut().progs_mut() {
            if hooks.needs(&program.section().to_string_lossy()) {
                program.set_autoload(true);
            }
        }

        let mut skeleton = open.load().map_err(|error| hooks.explain_refusal(&error))?;
        let globals = Globals::new(skeleton.maps.bss_data.take().context("no globals")?);
        let clock = Clock::calibrate(|| {
            skeleton.progs.learn_scope.test_run(ProgramInput::default()).map(|_| globals.kernel_boot_ns())
        })?;
        if settings.stack_marker.is_some() {
            skeleton.progs.learn_stack_marker.test_run(ProgramInput::default())?;
        }
        Ok(Self { skeleton, links: Vec::new(), layout, hooks, cgroup_root, globals, clock })
    }

    /// What libbpf and the verifier had to say.
    pub fn loader_log() -> String {
        LOADER_LOG.lock().unwrap().clone()
    }

    /// Attaches the programs that report processes and sockets.
    pub fn attach_fact_hooks(&mut self) -> Result<()> {
        let root = &self.cgroup_root;
        let cgroup = File::open(root).with_context(|| format!("cannot open {root:?}: run as root"))?;
        for program in self.skeleton.object_mut().progs_mut().filter(|program| program.autoload()) {
            let section = program.section().to_string_lossy();
            let link = match section.trim_start_matches('?').split('/').next() {
                Some("tp_btf" | "fentry" | "fexit") => program.attach(),
                Some("cgroup" | "cgroup_skb" | "sockops") => program.attach_cgroup(cgroup.as_raw_fd()),
                _ => continue,
            };
            self.links.push(link.map_err(|error| {
                anyhow!("cannot attach to {section} ({error}): run as root, on a kernel that allows that hook")
            })?);
        }
        Ok(())
    }

    /// Has the kernel describe every process and, the first time, note who holds each socket.
    /// `drain` empties the fact ring on the way.
    pub fn scan(&self, mut drain: impl FnMut()) -> Result<()> {
        let holders = (!self.globals.holders_are_known()).then_some(&self.skeleton.progs.scan_holders);
        for program in [&self.skeleton.progs.scan_processes].into_iter().chain(holders) {
            run_iterator(program, &mut drain)?;
        }
        self.globals.set_holders_known();
        Ok(())
    }

    /// Has the kernel find the stack's listeners and connections that are older than its hooks.
    pub fn scan_stack(&self, listeners: &[Listener]) -> Result<()> {
        self.globals.set_stack_listeners(listeners);
        run_iterator(&self.skeleton.progs.scan_stack_listeners, || {})?;
        run_iterator(&self.skeleton.progs.scan_stack_connections, || {})
    }

    /// Has the kernel note which of the spare policy's cgroups have sockets in other network namespaces.
    pub fn scan_container_sockets(&self) -> Result<()> {
        run_iterator(&self.skeleton.progs.scan_container_sockets, || {})
    }

    /// Facts that found no room, and events that the kernel kept from a program that was already running.
    pub fn facts_lost(&self) -> u64 {
        let tracing = self
            .skeleton
            .object()
            .progs()
            .filter(|program| program.autoload() && program.prog_type() == libbpf_rs::ProgramType::Tracing);
        self.globals.facts_lost() + tracing.map(|program| program_info(program.as_fd()).recursion_misses).sum::<u64>()
    }

    pub fn packet_ring(&self) -> Result<PacketRing> {
        PacketRing::map(&self.skeleton.maps.packet_chunks, self.layout, self.globals)
    }

    pub fn fact_ring(&self) -> Result<Ring> {
        Ring::map(&self.skeleton.maps.facts)
    }

    /// Either ring wakes user space through it.
    pub fn wakeup_fd(&self) -> BorrowedFd<'_> {
        self.skeleton.maps.facts.as_fd()
    }

    /// For ingress and for egress.
    pub fn capture_programs(&self) -> [BorrowedFd<'_>; 2] {
        [self.skeleton.progs.pidcap_ingress.as_fd(), self.skeleton.progs.pidcap_egress.as_fd()]
    }

    pub fn interface_table(&self) -> Result<InterfaceTable> {
        let maps = &self.skeleton.maps;
        Ok(InterfaceTable { first: (&maps.first_interfaces).try_into()?, later: (&maps.later_interfaces).try_into()? })
    }

    pub fn count(&self, counter: types::counter) -> Result<u64> {
        let by_cpu = self.skeleton.maps.counters.lookup_percpu(&counter.0.to_ne_bytes(), MapFlags::ANY)?;
        Ok(by_cpu.iter().flatten().filter_map(|bytes| bytes.first_chunk().copied()).map(u64::from_ne_bytes).sum())
    }

    pub fn count_omitted(&self, cause: Omission) -> Result<u64> {
        self.count(match cause {
            Omission::ExcludedProbe => types::counter::COUNTER_EXCLUDED_PROBE,
            Omission::ExcludedStack => types::counter::COUNTER_EXCLUDED_STACK,
            Omission::ExcludedUndecided => types::counter::COUNTER_EXCLUDED_UNDECIDED,
            Omission::CutBroker => types::counter::COUNTER_CUT_BROKER,
            Omission::CutFeedback => types::counter::COUNTER_CUT_FEEDBACK,
            Omission::CutUndecided => types::counter::COUNTER_CUT_UNDECIDED,
            Omission::CutPolicy => types::counter::COUNTER_CUT_POLICY,
            Omission::CutSnaplen => types::counter::COUNTER_CUT_SNAPLEN,
        })
    }
}

/// Runs an iterator program to its end, and calls `drain` before each step.
fn run_iterator(program: &ProgramMut<'_>, mut drain: impl FnMut()) -> Result<()> {
    let mut scan = Iter::new(&program.attach()?)?;
    loop {
        drain();
        match scan.read(&mut [0; SCAN_STEP]) {
            Ok(0) => return Ok(()),
            // The kernel pauses after a million objects that were none of ours.
            Err(error) if error.kind() != std::io::ErrorKind::WouldBlock => return Err(error.into()),
            _ => {}
        }
    }
}

/// What the capture programs know of each interface.
pub struct InterfaceTable {
    first: MapHandle,
    later: MapHandle,
}

impl InterfaceTable {
    pub fn set(&self, index: u32, interface: types::interface) -> Result<()> {
        // SAFETY: the struct is integers without padding.
        let bytes: [u8; size_of::<types::interface>()] = unsafe { std::mem::transmute(interface) };
        let map = if index < self.first.max_entries() { &self.first } else { &self.later };
        map.update(&index.to_ne_bytes(), &bytes, MapFlags::ANY).context("there are too many interfaces: remove some")
    }

    pub fn remove(&self, index: u32) -> Result<()> {
        if index < self.first.max_entries() {
            self.set(index, types::interface::default())
        } else {
            Ok(self.later.delete(&index.to_ne_bytes())?)
        }
    }
}

pub fn program_info(program: BorrowedFd<'_>) -> libbpf_sys::bpf_prog_info {
    let mut info = libbpf_sys::bpf_prog_info::default();
    let mut bytes = size_of_val(&info) as u32;
    // SAFETY: `bytes` is the size of `info`, whose null pointers ask for no arrays.
    let status = unsafe { libbpf_sys::bpf_prog_get_info_by_fd(program.as_raw_fd(), &mut info, &mut bytes) };
    assert_eq!(status, 0, "a program that we hold can be described");
    info
}
