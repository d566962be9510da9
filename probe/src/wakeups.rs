//! What the main loop sleeps on: a filling ring, a signal, a step of the clock, or its timer.

use std::{os::fd::BorrowedFd, time::Duration};

use anyhow::Result;
use nix::{
    errno::Errno,
    sys::{
        epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout},
        signal::{SigSet, Signal},
        signalfd::{SfdFlags, SignalFd},
        time::TimeSpec,
        timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags},
    },
};

const RING: u64 = 0;
const SIGNAL: u64 = 1;
const CLOCK_STEP: u64 = 2;

#[derive(Default)]
pub struct Woken {
    pub stop: bool,
    pub reload: bool,
    pub clock_stepped: bool,
}

pub struct Wakeups {
    epoll: Epoll,
    signals: SignalFd,
    clock_step: TimerFd,
}

impl Wakeups {
    /// Call it before any thread starts, so that they all leave these signals alone.
    pub fn new(ring: BorrowedFd<'_>) -> Result<Self> {
        let wanted = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
        wanted.thread_block()?;
        let wakeups = Self {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            signals: SignalFd::with_flags(&wanted, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?,
            clock_step: TimerFd::new(ClockId::CLOCK_REALTIME, TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC)?,
        };
        // A ring is readable whenever it holds anything, so only its edges are of use.
        wakeups.epoll.add(ring, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, RING))?;
        wakeups.epoll.add(&wakeups.signals, EpollEvent::new(EpollFlags::EPOLLIN, SIGNAL))?;
        wakeups.epoll.add(&wakeups.clock_step, EpollEvent::new(EpollFlags::EPOLLIN, CLOCK_STEP))?;
        wakeups.watch_clock()?;
        Ok(wakeups)
    }

    /// A timer that never expires, but is cancelled when the clock is set or the host resumes.
    fn watch_clock(&self) -> Result<()> {
        let flags = TimerSetTimeFlags::TFD_TIMER_ABSTIME | TimerSetTimeFlags::TFD_TIMER_CANCEL_ON_SET;
        match self.clock_step.set(Expiration::OneShot(TimeSpec::new(i64::MAX / 2, 0)), flags) {
            // It is set all the same; the error reports the step that we are handling.
            Ok(()) | Err(Errno::ECANCELED) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    pub fn wait(&mut self, timeout: Duration) -> Result<Woken> {
        let mut events = [EpollEvent::empty(); 4];
        let count = match self.epoll.wait(&mut events, EpollTimeout::try_from(timeout)?) {
            Err(Errno::EINTR) => 0,
            other => other?,
        };
        let mut woken = Woken::default();
        for event in &events[..count] {
            if event.data() == CLOCK_STEP {
                woken.clock_stepped = true;
                self.watch_clock()?;
            }
            while event.data() == SIGNAL
                && let Some(signal) = self.signals.read_signal()?
            {
                let hangup = signal.ssi_signo == Signal::SIGHUP as u32;
                woken.reload |= hangup;
                woken.stop |= !hangup;
            }
        }
        Ok(woken)
    }
}
