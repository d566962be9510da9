//! What a host needs before anything is loaded.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use caps::{CapSet, Capability::*};
use libbpf_rs::Btf;
use procfs::{
    FromRead,
    process::{MountInfo, MountInfos},
};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

const BTF_PATH: &str = "/sys/kernel/btf/vmlinux";

pub fn privileges() -> Result<()> {
    let held = caps::read(None, CapSet::Effective)?;
    let may_load = held.contains(&CAP_SYS_ADMIN) || (held.contains(&CAP_BPF) && held.contains(&CAP_PERFMON));
    ensure!(
        may_load && held.contains(&CAP_NET_ADMIN),
        "not privileged to capture: run as root, or with CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN"
    );
    Ok(())
}

pub fn btf() -> Result<Btf<'static>> {
    libbpf_rs::set_print(None);
    Btf::from_path(BTF_PATH).map_err(|_| {
        anyhow!("cannot read BTF from {BTF_PATH}: mount /sys, and use a kernel built with CONFIG_DEBUG_INFO_BTF=y")
    })
}

/// Where the root of our cgroup namespace is mounted. A mount from outside it would show other hosts' sockets.
pub fn cgroup_root() -> Result<PathBuf> {
    let text = std::fs::read("/proc/self/mountinfo").context("cannot read /proc/self/mountinfo: mount /proc")?;
    // Anyone who can mount can choose a name that is not UTF-8.
    let mounts = MountInfos::from_read(String::from_utf8_lossy(&text).as_bytes())?.0;
    let is_uncovered = |mount: &MountInfo| {
        let found = statx(CWD, &mount.mount_point, AtFlags::empty(), StatxFlags::MNT_ID);
        found.is_ok_and(|found| found.stx_mnt_id == mount.mnt_id as u64)
    };
    mounts
        .iter()
        .find(|mount| mount.fs_type == "cgroup2" && mount.root == "/" && is_uncovered(mount))
        .map(|mount| mount.mount_point.clone())
        .context("no cgroup2 mount shows this cgroup namespace's root: run mount -t cgroup2 none /sys/fs/cgroup")
}
