//! What `pidcap` does with the embedded back end, which the script `deploy/stack` runs.

pub mod capture;
pub mod disk_monitor;
mod sealed;
mod temporary_stack;
mod trim;

use std::path::PathBuf;

use anyhow::Result;

/// The path of one of `deploy/`'s scripts, in the installation or the checkout that this program belongs to.
pub fn find_script(name: &str) -> Result<PathBuf> {
    let program = std::env::current_exe()?;
    let installed = program.with_file_name("../lib/pidcap").join(name);
    Ok(if installed.exists() { installed } else { program.with_file_name("../../deploy").join(name) })
}
