//! Gives up what the probe no longer needs.

use anyhow::Result;
use caps::{CapSet, Capability};

/// Keeps `CAP_NET_ADMIN`, for the interfaces that are still to come. If there are files still to read, it
/// also keeps `CAP_DAC_READ_SEARCH`, since under sudo they are often in somebody's private folder.
/// Capabilities belong to a thread, so call it before any other starts.
pub fn shed(reads_files: bool) -> Result<()> {
    nix::sys::prctl::set_no_new_privs()?;
    if caps::has_cap(None, CapSet::Effective, Capability::CAP_SETPCAP)? {
        caps::clear(None, CapSet::Bounding)?;
    }
    caps::clear(None, CapSet::Ambient)?;
    caps::clear(None, CapSet::Inheritable)?;
    let mut kept = caps::read(None, CapSet::Effective)?;
    kept.retain(|&held| held == Capability::CAP_NET_ADMIN || (reads_files && held == Capability::CAP_DAC_READ_SEARCH));
    caps::set(None, CapSet::Effective, &kept)?;
    caps::set(None, CapSet::Permitted, &kept)?;
    Ok(())
}
