//! A rule's `cgroup`: a path in the cgroup2 hierarchy.

use anyhow::{Result, ensure};

/// `PATH_STEPS_MAX` in `bpf/paths.h`.
const DEPTH_MAX: usize = 128;
const NAME_BYTES_MAX: usize = 255;
/// The directories under `/sys/fs/cgroup` that hold version 1 hierarchies.
const VERSION_1_MOUNTS: [&str; 14] = [
    "blkio",
    "cpu",
    "cpuacct",
    "cpuset",
    "devices",
    "freezer",
    "hugetlb",
    "memory",
    "misc",
    "net_cls",
    "net_prio",
    "perf_event",
    "pids",
    "systemd",
];

/// Returns the names from the root down. Takes the path as `/proc/PID/cgroup` or the file system shows it, too.
pub fn parse_cgroup(text: &str) -> Result<Vec<String>> {
    let path = text.trim().trim_start_matches("0::");
    let mut names: Vec<&str> = path.split('/').filter(|name| !name.is_empty()).collect();
    let mut is_version_1 = !path.starts_with('/') && names.first().is_some_and(|name| name.ends_with(':'));
    if let ["sys", "fs", "cgroup", mount, ..] = names[..] {
        is_version_1 = mount.split(',').all(|controller| VERSION_1_MOUNTS.contains(&controller));
        names.drain(..if mount == "unified" { 4 } else { 3 });
    } else if names == ["sys", "fs", "cgroup"] {
        names.clear();
    }
    ensure!(!is_version_1, "cgroup {text:?} is a version 1 path: write the one after \"0::\" in /proc/PID/cgroup");

    // A pattern or a list would be taken for a name that no cgroup has.
    let is_possible = |name: &&str| {
        !matches!(*name, "." | "..")
            && name.len() <= NAME_BYTES_MAX
            && !name.contains(|character: char| character.is_control() || "*?[{".contains(character))
            && name.trim().trim_end_matches([',', ';', '|']) == *name
    };
    // systemd puts every unit in a slice.
    let is_unit_name =
        !path.contains('/') && path != "init.scope" && (path.ends_with(".service") || path.ends_with(".scope"));
    ensure!(
        (1..=DEPTH_MAX).contains(&names.len()) && names.iter().all(is_possible) && !is_unit_name,
        "cgroup {text:?} is no cgroup: write one whole path, such as \"/system.slice/backup.service\""
    );
    Ok(names.into_iter().map(str::to_owned).collect())
}
