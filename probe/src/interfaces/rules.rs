//! Which policy rules apply on each interface.
//!
//! A rule that names a bridge, a bond, a VLAN or a tunnel must also hold where that device's packets are captured:
//! on its members, on its parent, and inside outer packets.

use foldhash::HashMap;

use super::netlink::{Link, Topology};
use crate::policy::Policy;

/// `TUNNEL_IFINDEX` in `bpf/interfaces.h`.
pub const TUNNEL_INDEX: u32 = 0;
/// The kernel's `MAX_NEST_DEV`.
const STACK_DEPTH_MAX: usize = 8;

/// A bit for each rule.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct InterfaceRules {
    /// Those that apply to every packet on the interface.
    pub own: u64,
    /// Those of the VLANs on it, or for `TUNNEL_INDEX` those of the tunnels.
    pub upper: u64,
}

/// By interface index, with an entry for `TUNNEL_INDEX`.
pub fn assign_rules(policy: &Policy, links: &[Link]) -> HashMap<u32, InterfaceRules> {
    let match_names = |link: &Link| {
        let names = [&link.name].into_iter().chain(&link.topology.alternative_names);
        names.fold(0, |rules, name| rules | policy.rules_for_interface(name))
    };
    let mut rules: HashMap<u32, InterfaceRules> =
        links.iter().map(|link| (link.index, InterfaceRules { own: match_names(link), upper: 0 })).collect();
    let stacked_links: Vec<_> =
        links.iter().filter(|link| link.topology.master.or(link.topology.vlan_parent).is_some()).collect();
    for link in (0..STACK_DEPTH_MAX).flat_map(|_| &stacked_links) {
        let Topology { master, vlan_parent, .. } = link.topology;
        let inherited = master.and_then(|master| rules.get(&master)).copied().unwrap_or_default();
        let link_rules = rules.entry(link.index).or_default();
        link_rules.own |= inherited.own;
        link_rules.upper |= inherited.upper;
        let tagged_rules = link_rules.own | link_rules.upper;
        if let Some(parent) = vlan_parent {
            rules.entry(parent).or_default().upper |= tagged_rules;
        }
    }
    let tunnels = links.iter().filter(|link| link.topology.is_tunnel).map(|link| rules[&link.index]);
    let upper = tunnels.fold(0, |all, tunnel| all | tunnel.own | tunnel.upper);
    rules.insert(TUNNEL_INDEX, InterfaceRules { own: policy.rules_for_any_interface(), upper });
    rules
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_follows_its_device_to_where_the_packets_are_captured() {
        let names = ["bond0", "br7", "vxlan0", "uplink", "any"];
        let text = names.map(|name| format!("[[rule]]\ninterface = '{name}'\nkeep = 'nothing'\n")).concat();
        let policy = Policy::parse(&text, &|_| false).unwrap();
        let create_link = |index, name: &str, topology| Link { index, name: name.into(), topology, ..Link::default() };
        let links = [
            create_link(1, "eth0", Topology { master: Some(2), ..Topology::default() }),
            create_link(2, "bond0", Topology::default()),
            create_link(3, "bond0.7", Topology { master: Some(4), vlan_parent: Some(2), ..Topology::default() }),
            create_link(4, "br7", Topology::default()),
            create_link(5, "vxlan0", Topology { is_tunnel: true, ..Topology::default() }),
            create_link(6, "eth1", Topology { alternative_names: vec!["uplink".into()], ..Topology::default() }),
        ];
        let rules = assign_rules(&policy, &links);
        assert_eq!(rules[&1], InterfaceRules { own: 0b10001, upper: 0b10010 });
        assert_eq!(rules[&6], InterfaceRules { own: 0b11000, upper: 0 });
        assert_eq!(rules[&TUNNEL_INDEX], InterfaceRules { own: 0b10000, upper: 0b10100 });
    }
}
