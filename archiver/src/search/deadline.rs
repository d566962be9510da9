//! The time limit of a search.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::Refusal;

/// The default never expires.
#[derive(Clone, Copy, Default)]
pub struct Deadline(Option<(Instant, Duration)>);

impl Deadline {
    pub fn after(timeout: Duration) -> Self {
        Self(Some((Instant::now(), timeout)))
    }

    pub fn check(&self) -> Result<()> {
        match self.0 {
            Some((start, timeout)) if start.elapsed() >= timeout => {
                bail!(Refusal(format!("this takes longer than {timeout:?}: narrow it, or use the command line")))
            }
            _ => Ok(()),
        }
    }
}
