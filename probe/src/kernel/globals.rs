//! The BPF programs' global variables, which they use while we do.

use std::{
    ops::Range,
    sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering::SeqCst},
};

use super::{
    flows::{FLOW_SAMPLES, Flow},
    types,
};
use crate::stack_marker::Listener;

#[derive(Clone, Copy)]
pub struct Globals(*mut types::bss);

macro_rules! atomic {
    ($atomic:ident, $globals:expr, $($field:tt)+) => {
        // SAFETY: the mapping is never undone, the field is aligned, and we only reach it atomically.
        unsafe { $atomic::from_ptr(&raw mut (*$globals.0).$($field)+) }
    };
}

/// Raises `allowed` by `bytes`, but to no more than `saved_max` above `spent`.
fn extend_allowance(spent: &AtomicU64, allowed: &AtomicU64, bytes: u64, saved_max: u64) {
    let spent = spent.load(SeqCst);
    allowed.store((allowed.load(SeqCst).max(spent) + bytes).min(spent + saved_max), SeqCst);
}

impl Globals {
    pub fn new(mapping: &'static mut types::bss) -> Self {
        Self(mapping)
    }

    pub fn kernel_boot_ns(self) -> u64 {
        atomic!(AtomicU64, self, kernel_boot_ns).load(SeqCst)
    }

    pub fn facts_lost(self) -> u64 {
        atomic!(AtomicU64, self, facts_lost).load(SeqCst)
    }

    pub fn leases_lost(self) -> u64 {
        atomic!(AtomicU64, self, leases_lost).load(SeqCst)
    }

    /// How much of the packet ring has been reserved, and how much released.
    pub fn packet_positions(self) -> [&'static AtomicU64; 2] {
        [atomic!(AtomicU64, self, packets_reserved.bytes), atomic!(AtomicU64, self, packets_released.bytes)]
    }

    pub fn stop_capture(self) {
        atomic!(AtomicU32, self, capture_stopped).store(1, SeqCst);
    }

    /// Stops capture in the kernel after `count` packets, so that later packets count as neither lost nor filtered.
    pub fn set_packet_limit(self, count: u64) {
        atomic!(AtomicU64, self, packet_limit).store(count, SeqCst);
    }

    /// Lets more bytes be captured whole. What is unused adds up to `saved_max` at most.
    pub fn allow_bytes(self, bytes: u64, saved_max: u64) {
        let (spent, allowed) = (atomic!(AtomicU64, self, bytes_spent), atomic!(AtomicU64, self, bytes_allowed));
        extend_allowance(spent, allowed, bytes, saved_max);
    }

    pub fn get_flow_sample_count(self) -> u64 {
        atomic!(AtomicU64, self, flow_sample_count).load(SeqCst)
    }

    /// The samples with these numbers, as far as the kernel still holds them.
    pub fn read_flow_samples(self, numbers: Range<u64>) -> Vec<Flow> {
        let indexes = numbers.rev().take(FLOW_SAMPLES).map(|number| number as usize % FLOW_SAMPLES);
        // SAFETY: the mapping is never undone. A sample is plain integers, so one that is being written is harmless.
        indexes.map(|index| Flow(unsafe { (&raw const (*self.0).flow_samples[index]).read_volatile() })).collect()
    }

    /// Starts or stops counting a flow's bytes. Nothing of it is cut until `allow_flow_cut`.
    pub fn set_monitored_flow(self, slot: usize, flow: Option<Flow>, used_slot_count: usize) {
        atomic!(AtomicU64, self, monitored_flows[slot].cut_until_bytes).store(0, SeqCst);
        atomic!(AtomicU64, self, monitored_flows[slot].id).store(flow.map_or(0, |flow| flow.id()), SeqCst);
        atomic!(AtomicU32, self, monitored_flow_count).store(used_slot_count as u32, SeqCst);
    }

    /// A total that never falls, over all the flows that the slot has had.
    pub fn get_flow_bytes(self, slot: usize) -> u64 {
        atomic!(AtomicU64, self, monitored_flows[slot].bytes).load(SeqCst)
    }

    /// Lets more of a monitored flow be cut to its headers. What is unused adds up to `saved_max` at most.
    pub fn allow_flow_cut(self, slot: usize, bytes: u64, saved_max: u64) {
        let spent = atomic!(AtomicU64, self, monitored_flows[slot].bytes);
        extend_allowance(spent, atomic!(AtomicU64, self, monitored_flows[slot].cut_until_bytes), bytes, saved_max);
    }

    pub fn set_stack_listeners(self, listeners: &[Listener]) {
        let mut listings = vec![0; usize::from(u16::MAX) + 1];
        for Listener { port, is_published } in listeners {
            let listing =
                if *is_published { types::port_listing::PORT_PUBLISHED } else { types::port_listing::PORT_LISTED };
            listings[usize::from(*port)] |= listing.0 as u8;
        }
        for (port, listing) in listings.into_iter().enumerate() {
            atomic!(AtomicU8, self, port_listings[port]).store(listing, SeqCst);
        }
    }

    pub fn restate_leases(self) {
        // Far from any period that the kernel adds to it.
        atomic!(AtomicU64, self, lease_epoch).fetch_add(1 << 32, SeqCst);
    }

    pub fn restate_processes_and_sockets(self) {
        atomic!(AtomicU64, self, epoch).fetch_add(1, SeqCst);
    }

    pub fn holders_are_known(self) -> bool {
        atomic!(AtomicU32, self, holders_known).load(SeqCst) != 0
    }

    pub fn set_holders_known(self) {
        atomic!(AtomicU32, self, holders_known).store(1, SeqCst);
    }

    /// Which of the two policies is not in force.
    pub fn spare_policy(self) -> usize {
        (atomic!(AtomicU32, self, policy_in_force).load(SeqCst) as usize + 1) % 2
    }

    pub fn fill_spare_policy(self, mut policy: types::policy) {
        policy.number = u64::from(atomic!(AtomicU32, self, policy_in_force).load(SeqCst)) + 1;
        // SAFETY: the mapping is never undone, and no program decides by the spare policy.
        unsafe { (&raw mut (*self.0).policies[self.spare_policy()]).write_volatile(policy) }
    }

    /// Leaves an id alone that the kernel has set meanwhile, since that is the newer one.
    pub fn offer_spare_cgroup_id(self, rule: usize, id: u64) {
        let spare = self.spare_policy();
        let _ = atomic!(AtomicU64, self, policies[spare].rules[rule].cgroup_id).compare_exchange(0, id, SeqCst, SeqCst);
    }

    pub fn switch_policy(self) {
        atomic!(AtomicU32, self, policy_in_force).fetch_add(1, SeqCst);
    }
}
