//! Finds a process's container and pod in the names of its cgroups.

use regex::bytes::{Regex, RegexBuilder};

pub struct Containers {
    container: Regex,
    pod: Regex,
}

impl Containers {
    pub fn new() -> Self {
        let regex = |pattern| RegexBuilder::new(pattern).unicode(false).build().expect("the pattern is ours");
        Self {
            container: regex(
                r"^(?:(?:docker|cri-containerd|nerdctl|crio|libpod|libpod-payload)-|.*:)?([0-9a-f]{12})[0-9a-f]{52}(?:\.scope)?$",
            ),
            pod: regex(r"(?:^|-)pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})(?:$|\.slice)"),
        }
    }

    /// Takes the names from the root down, and stops at the first container: a process inside one can
    /// give its own cgroups any name.
    pub fn identify<'a>(&self, names: impl Iterator<Item = &'a [u8]>) -> (String, String) {
        let found = |regex: &Regex, name| Some(String::from_utf8_lossy(&regex.captures(name)?[1]).replace('_', "-"));
        let mut pod = None;
        // Nothing shorter matches, and most names are.
        for name in names.filter(|name| name.len() >= 32) {
            pod = pod.or_else(|| found(&self.pod, name));
            if let Some(container) = found(&self.container, name) {
                return (container, pod.unwrap_or_default());
            }
        }
        (String::new(), pod.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";
    const POD: &str = "6f1c2a3b-1111-4222-8333-0123456789ab";

    fn identify(path: &str) -> (String, String) {
        let path = path.replace("ID", ID).replace("P_D", &POD.replace('-', "_")).replace("POD", POD);
        Containers::new().identify(path.split('/').map(str::as_bytes))
    }

    #[test]
    fn finds_each_runtime_with_either_cgroup_driver() {
        for (path, pod) in [
            ("docker/ID", ""),
            ("system.slice/docker-ID.scope", ""),
            ("default/ID", ""),
            ("machine.slice/libpod-ID.scope/container", ""),
            ("libpod_parent/libpod-ID", ""),
            ("kubepods/burstable/podPOD/ID", POD),
            ("kubepods/besteffort/podPOD/crio-ID", POD),
            ("kubepods.slice/kubepods-burstable.slice/kubepods-burstable-podP_D.slice/cri-containerd-ID.scope", POD),
            ("kubepods.slice/kubepods-podP_D.slice/crio-ID.scope/container", POD),
            ("system.slice/containerd.service/kubepods-burstable-podP_D.slice:cri-containerd:ID", POD),
        ] {
            assert_eq!(identify(path), ("0123456789ab".into(), pod.into()), "{path}");
        }
    }

    #[test]
    fn a_containers_monitor_is_not_in_it() {
        for path in
            ["machine.slice/libpod-conmon-ID.scope", "system.slice/crio-conmon-ID.scope", "system.slice/ssh.service"]
        {
            assert_eq!(identify(path).0, "", "{path}");
        }
    }

    #[test]
    fn a_container_cannot_pose_as_another() {
        assert_eq!(identify(&format!("docker/ID/podPOD/{}", "f".repeat(64))), ("0123456789ab".into(), String::new()));
    }
}
