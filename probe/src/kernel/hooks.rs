//! Chooses among hooks that do the same job, by what the running kernel has.

use anyhow::{Result, anyhow, bail};
use libbpf_rs::{
    Btf,
    btf::types::{Func, Typedef},
};

/// A way to see something. It takes every `needed` hook, and each `extra` one that the kernel has.
struct Way {
    needed: &'static [&'static str],
    extra: &'static [&'static str],
}

/// The best way first. Hardened hosts refuse `fentry` and `fexit`.
const JOBS: [(&str, [Way; 2]); 2] = [
    (
        "TCP writes",
        [
            Way { needed: &["tp_btf/tcp_sendmsg_locked"], extra: &[] },
            Way {
                needed: &["fentry/tcp_sendmsg_locked", "fexit/sk_stream_wait_memory"],
                extra: &["fentry/do_tcp_sendpages"],
            },
        ],
    ),
    (
        "datagram reads",
        [
            Way { needed: &["tp_btf/sock_recv_length"], extra: &[] },
            Way {
                needed: &["fexit/inet_recvmsg", "fexit/sock_common_recvmsg"],
                extra: &["fexit/inet6_recvmsg", "fexit/packet_recvmsg"],
            },
        ],
    ),
];

/// Each job with its hooks, named as BPF sections are.
pub struct Hooks(pub Vec<(&'static str, Vec<&'static str>)>);

fn exists(btf: &Btf<'_>, hook: &str) -> bool {
    match hook.split_once('/') {
        Some(("tp_btf", name)) => btf.type_by_name::<Typedef<'_>>(&format!("btf_trace_{name}")).is_some(),
        // A tracepoint's class may have the function's name, so a look-up by name alone could find that.
        Some((_, name)) => btf.type_by_kind::<Func<'_>>().any(|function| function.name().is_some_and(|n| n == name)),
        None => false,
    }
}

impl Hooks {
    pub fn choose(btf: &Btf<'_>) -> Result<Self> {
        Self::among(|hook| exists(btf, hook))
    }

    fn among(exists: impl Fn(&str) -> bool) -> Result<Self> {
        let mut chosen = Vec::new();
        for (job, ways) in &JOBS {
            let Some(way) = ways.iter().find(|way| way.needed.iter().all(|hook| exists(hook))) else {
                let missing = ways.each_ref().map(|way| way.needed.join(" with ")).join(", or ");
                bail!("this kernel has no hook for {job}, so names could be wrong: use one that has {missing}");
            };
            let extra = way.extra.iter().filter(|hook| exists(hook));
            chosen.push((*job, way.needed.iter().chain(extra).copied().collect()));
        }
        Ok(Self(chosen))
    }

    pub fn needs(&self, section: &str) -> bool {
        self.0.iter().any(|(_, hooks)| hooks.contains(&section.trim_start_matches('?')))
    }

    pub fn explain_refusal(&self, error: &libbpf_rs::Error) -> anyhow::Error {
        let traces_functions = self.0.iter().flat_map(|(_, hooks)| hooks).any(|hook| !hook.starts_with("tp_btf"));
        let also = if traces_functions { " that allows fentry and fexit programs" } else { "" };
        anyhow!("the kernel refused the probe's programs ({error}): use Linux 6.1 or later{also}; --check tells more")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefers_tracepoints() {
        let hooks = Hooks::among(|_| true).unwrap();
        assert!(hooks.needs("?tp_btf/tcp_sendmsg_locked") && !hooks.needs("?fentry/tcp_sendmsg_locked"));
    }

    #[test]
    fn refuses_a_kernel_that_cannot_see_writes_and_says_what_is_missing() {
        let error = Hooks::among(|hook| !hook.contains("tcp_sendmsg_locked")).err().unwrap().to_string();
        assert!(error.contains("TCP writes") && error.contains("fentry/tcp_sendmsg_locked"), "{error}");
    }
}
