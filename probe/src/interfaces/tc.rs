//! Puts a capture program at the front of an interface's chain, and leaves the rest of it alone.

use std::{
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::net::UnixDatagram,
    },
};

use anyhow::{Result, anyhow, ensure};
use libbpf_rs::{TC_EGRESS, TC_INGRESS, TcHook, libbpf_sys as sys};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::{
    instances::{self, ProbePrograms},
    netlink::{self, Filter},
};
use crate::kernel::program_info;

pub const INGRESS: usize = 0;
pub const EGRESS: usize = 1;

const TCX_ATTACH_TYPES: [sys::bpf_attach_type; 2] = [sys::BPF_TCX_INGRESS, sys::BPF_TCX_EGRESS];
const TCX_PROGRAMS_MAX: usize = 64;
const LOOPBACK_INDEX: u32 = 1;
/// "pid" in ASCII, plus a probe's slot.
const CLSACT_HANDLE: u32 = 0x7069_6400;
const CLSACT_PARENTS: [u32; 2] = [0xffff_fff2, 0xffff_fff3];
const PROGRAM_NAMES: [&[u8]; 2] = [b"pidcap_ingress:", b"pidcap_egress:"];
/// A quarter of the descriptor limit, up to this many, is kept for Kafka, the spool and netlink.
const RESERVED_DESCRIPTORS_MAX: u64 = 1024;

/// The ids of the programs in a tcx chain, in order.
fn tcx_chain(index: u32, direction: usize) -> io::Result<Vec<u32>> {
    let mut ids = vec![0; TCX_PROGRAMS_MAX];
    let mut query = sys::bpf_prog_query_opts {
        sz: size_of::<sys::bpf_prog_query_opts>() as _,
        prog_ids: ids.as_mut_ptr(),
        __bindgen_anon_1: sys::bpf_prog_query_opts__bindgen_ty_1 { count: TCX_PROGRAMS_MAX as u32 },
        ..Default::default()
    };
    // SAFETY: `ids` has room for `count` numbers, and both members of the union are that one number.
    let (status, count) = unsafe {
        (sys::bpf_prog_query_opts(index as i32, TCX_ATTACH_TYPES[direction], &mut query), query.__bindgen_anon_1.count)
    };
    ids.truncate(count as usize);
    if status < 0 { Err(io::Error::from_raw_os_error(-status)) } else { Ok(ids) }
}

pub fn has_tcx() -> bool {
    tcx_chain(LOOPBACK_INDEX, INGRESS).is_ok()
}

/// Each tcx link takes a descriptor, and the usual soft limit is 1,024. Returns the limit now in force.
fn raise_descriptor_limit() -> Result<u64> {
    let (soft_limit, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit).map_or(soft_limit, |()| hard_limit))
}

/// The slot of the probe that attached this filter, if one did.
fn get_probe_slot(filter: &Filter, direction: usize) -> Option<u32> {
    filter.handle.checked_sub(CLSACT_HANDLE).filter(|_| filter.program_name.starts_with(PROGRAM_NAMES[direction]))
}

pub enum Attachment {
    /// The kernel detaches it when the probe ends, in any way.
    Tcx { _link: OwnedFd },
    /// Outlives `kill -9`, until the next probe removes it.
    Clsact { filter: TcHook },
}

// SAFETY: TcHook is plain numbers, but for a qdisc name that we leave null.
unsafe impl Send for Attachment {}

impl Drop for Attachment {
    fn drop(&mut self) {
        // The qdisc stays, even if we made it: others may have come to use it.
        if let Self::Clsact { filter } = self {
            let _already_gone = filter.detach();
        }
    }
}

pub struct Programs {
    programs: [OwnedFd; 2],
    ids: [u32; 2],
    /// Without tcx.
    clsact_handle: Option<u32>,
    _slot_lock: Option<UnixDatagram>,
    probe_programs: ProbePrograms,
    descriptor_limit: u64,
}

impl Programs {
    pub fn new(programs: [BorrowedFd<'_>; 2]) -> Result<Self> {
        let descriptor_limit = raise_descriptor_limit()?;
        let ids = programs.map(|program| program_info(program).id);
        let probe_programs = ProbePrograms::announce(&ids)?;
        let (slot, slot_lock) = (!has_tcx()).then(instances::lock_free_slot).transpose()?.unzip();
        let clsact_handle = slot.map(|slot| CLSACT_HANDLE + slot);
        let programs = [programs[INGRESS].try_clone_to_owned()?, programs[EGRESS].try_clone_to_owned()?];
        Ok(Self { programs, ids, clsact_handle, _slot_lock: slot_lock, probe_programs, descriptor_limit })
    }

    /// Whether another attachment would leave the rest of the probe its reserve of descriptors.
    pub fn has_spare_descriptor(&self) -> bool {
        let reserved_count = RESERVED_DESCRIPTORS_MAX.min(self.descriptor_limit / 4);
        // A new descriptor gets the lowest free number.
        let is_spare = |descriptor: OwnedFd| descriptor.as_raw_fd() as u64 + reserved_count < self.descriptor_limit;
        self.clsact_handle.is_some() || self.programs[INGRESS].try_clone().is_ok_and(is_spare)
    }

    pub fn attach(&self, index: u32, direction: usize) -> Result<Attachment> {
        let Some(handle) = self.clsact_handle else {
            return self.attach_tcx(index, direction);
        };
        ensure!(!netlink::has_ingress_qdisc(index)?, "its ingress qdisc has no egress side: replace it with clsact");
        let mut filter = TcHook::new(self.programs[direction].as_fd());
        filter.ifindex(index as i32).attach_point([TC_INGRESS, TC_EGRESS][direction]).create()?;
        filter.priority(1);
        // Within one priority the newest filter runs first, but a replaced one keeps its place. So ours is removed,
        // with those that killed probes have left.
        for found in netlink::list_filters(index, CLSACT_PARENTS[direction])? {
            let dead_slot_lock = get_probe_slot(&found, direction).and_then(|slot| instances::lock_slot(slot).ok());
            if found.handle == handle || dead_slot_lock.is_some() {
                // Best effort: it may have gone meanwhile.
                let _ = filter.handle(found.handle).detach();
            }
        }
        let filter = filter.handle(handle).attach().map_err(|error| {
            anyhow!("{error}: if a filter of another kind has priority 1, give that a higher number")
        })?;
        Ok(Attachment::Clsact { filter })
    }

    fn attach_tcx(&self, index: u32, direction: usize) -> Result<Attachment> {
        let options = sys::bpf_link_create_opts {
            sz: size_of::<sys::bpf_link_create_opts>() as _,
            flags: sys::BPF_F_BEFORE,
            ..Default::default()
        };
        let program = self.programs[direction].as_raw_fd();
        // SAFETY: the options state their own size and hold no pointers.
        let link = unsafe { sys::bpf_link_create(program, index as i32, TCX_ATTACH_TYPES[direction], &options) };
        ensure!(link >= 0, io::Error::from_raw_os_error(-link));
        // SAFETY: the descriptor is new, and ours alone.
        Ok(Attachment::Tcx { _link: unsafe { OwnedFd::from_raw_fd(link) } })
    }

    /// Whether it is attached, and behind nothing that could end the chain.
    pub fn is_in_place(&mut self, index: u32, direction: usize) -> bool {
        match self.clsact_handle {
            None => tcx_chain(index, direction).is_ok_and(|ids| {
                let own = self.ids[direction];
                ids.into_iter().find(|&id| id == own || !self.probe_programs.contains(id)) == Some(own)
            }),
            Some(own) => netlink::list_filters(index, CLSACT_PARENTS[direction]).is_ok_and(|filters| {
                let first =
                    filters.iter().find(|filter| filter.handle == own || get_probe_slot(filter, direction).is_none());
                first.is_some_and(|filter| filter.handle == own)
            }),
        }
    }
}
