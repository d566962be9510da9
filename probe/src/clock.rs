//! The kernel's boot clock, which stamps packets and facts, and its distance from UTC.

use nix::time::{ClockId, clock_gettime};
use pidcap_schemas::ClockState;

pub const MILLISECOND: u64 = 1_000_000;
pub const SECOND: u64 = 1_000_000_000;

fn read_ns(clock: ClockId) -> i64 {
    let time = clock_gettime(clock).expect("Linux has this clock");
    time.tv_sec() * SECOND as i64 + time.tv_nsec()
}

/// What a time daemon has told the kernel.
pub fn state() -> ClockState {
    // SAFETY: the struct is all integers, and with no mode set the call only fills it.
    let (status, state) = unsafe {
        let mut state: libc::timex = std::mem::zeroed();
        (libc::adjtimex(&mut state), state)
    };
    ClockState { synchronized: ![-1, libc::TIME_ERROR].contains(&status), max_error_us: state.maxerror as u64 }
}

#[derive(Clone, Copy)]
pub struct Clock {
    /// Undoes a time namespace.
    shift_ns: i64,
}

impl Clock {
    /// `kernel_boot_ns` reads the clock as BPF programs see it.
    pub fn calibrate<E>(mut kernel_boot_ns: impl FnMut() -> Result<u64, E>) -> Result<Self, E> {
        let (mut at_least, mut at_most) = (i64::MIN, i64::MAX);
        for _ in 0..5 {
            let before = read_ns(ClockId::CLOCK_BOOTTIME);
            let kernel = kernel_boot_ns()? as i64;
            at_least = at_least.max(kernel - read_ns(ClockId::CLOCK_BOOTTIME));
            at_most = at_most.min(kernel - before);
        }
        // Never ahead of the kernel, or a progress mark would promise too much.
        Ok(Self { shift_ns: if (at_least..=at_most).contains(&0) { 0 } else { at_least } })
    }

    pub fn now_ns(self) -> u64 {
        (read_ns(ClockId::CLOCK_BOOTTIME) + self.shift_ns) as u64
    }

    /// UTC minus the boot clock. NTP slews both alike, so only a step or a resume changes it.
    pub fn utc_offset_ns(self) -> i64 {
        let samples = (0..5).map(|_| {
            let (before, utc, after) = (self.now_ns(), read_ns(ClockId::CLOCK_REALTIME), self.now_ns());
            (after - before, utc - before.midpoint(after) as i64)
        });
        samples.min().expect("there are samples").1
    }
}
