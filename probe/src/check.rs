//! `--check`: tries everything that capture needs, short of capturing, and reports it.

use std::os::fd::AsFd;

use anyhow::Result;
use pidcap_schemas::packet::CAPTURED_BYTES_MAX;

use crate::{
    args::Args,
    filter,
    interfaces::{self, tc},
    kernel::{Kernel, Settings},
    policy::Policy,
    stack_marker::StackMarker,
};

pub fn run(args: &Args) -> Result<()> {
    args.host()?;
    interfaces::Selection::new(&args.interfaces)?;
    filter::compile(&args.expression())?;
    let policy = args.policy.as_deref().map(Policy::read).transpose()?.unwrap_or_default();
    let stack_marker = args.kafka.as_ref().map(StackMarker::open_configured).transpose()?.flatten();
    stack_marker.as_ref().map(StackMarker::read_listeners).transpose()?;
    let stderr = std::io::stderr();
    // With a filter, a policy, a rate and some descriptor for a marker, so that the verifier judges all of the code.
    let settings = Settings {
        ring_bytes: 1 << 20,
        snaplen: CAPTURED_BYTES_MAX as u32,
        filter: &filter::compile("ip")?,
        has_policy: true,
        has_max_rate: true,
        stack_marker: Some(stderr.as_fd()),
    };
    let mut kernel = Kernel::load(&settings).inspect_err(|_| print!("{}", Kernel::loader_log()))?;
    kernel.attach_fact_hooks()?;
    println!("cgroup2: {}", kernel.cgroup_root.display());
    println!("packets: {}", if tc::has_tcx() { "tcx" } else { "clsact" });
    for (job, hooks) in &kernel.hooks.0 {
        println!("{job}: {}", hooks.join(", "));
    }
    println!("interfaces: {}", interfaces::default_names()?);
    if stack_marker.is_some() {
        println!("stack: on this host, and its traffic is excluded");
    }
    policy.to_string().lines().for_each(|rule| println!("policy: {rule}"));
    if let Some(path) = &args.host_key {
        println!("host key: {} {}", args.host()?, crate::host_key::open(path)?.1);
    }
    println!("this host is supported");
    Ok(())
}
