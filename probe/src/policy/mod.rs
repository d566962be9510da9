//! The policy file, which says how much of which packets to keep. `bpf/policy.h` applies it.

mod cgroup;
mod interface;

use std::{fmt, net::IpAddr, os::unix::fs::MetadataExt, path::Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ipnet::IpNet;
use serde::Deserialize;

use crate::kernel::{Kernel, types};
use cgroup::parse_cgroup;
use interface::InterfacePatterns;

const RULES_MAX: usize = 64;
const FILE_BYTES_MAX: u64 = 1 << 20;
const VALUE_BYTES_MAX: usize = 512;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    rule: Option<Vec<WrittenRule>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenRule {
    interface: Option<String>,
    port: Option<toml::Value>,
    network: Option<String>,
    cgroup: Option<String>,
    keep: String,
}

struct Rule {
    interface: Option<InterfacePatterns>,
    ports: Option<(u16, u16)>,
    network: Option<IpNet>,
    /// Its names from the root down; none for any cgroup.
    cgroup: Vec<String>,
    keep: (&'static str, types::keep),
}

const KEEPS: [(&str, types::keep); 3] = [
    ("packets", types::keep::KEEP_PACKETS),
    ("headers", types::keep::KEEP_HEADERS),
    ("nothing", types::keep::KEEP_NOTHING),
];

fn parse_ports(port: &toml::Value) -> Result<(u16, u16)> {
    let text = port.as_str().map_or_else(|| port.to_string(), str::to_owned);
    let (low, high) = text.split_once('-').unwrap_or((&text, &text));
    match (low.trim().parse(), high.trim().parse()) {
        (Ok(low), Ok(high)) if low <= high && high > 0 => Ok((low, high)),
        _ => bail!("port {text:?} is no port: write a number from 1 to 65535, or a range such as \"8000-8099\""),
    }
}

fn parse_network(text: &str) -> Result<IpNet> {
    let network = text.trim().parse().or_else(|_| text.trim().parse::<IpAddr>().map(IpNet::from));
    // An IPv4-mapped address is how a socket shows a peer. The packets have the IPv4 address.
    let unmap = |network: IpNet| match (network.addr().to_canonical(), network.prefix_len().checked_sub(96)) {
        (address @ IpAddr::V4(_), Some(prefix_length)) => IpNet::new_assert(address, prefix_length),
        _ => network,
    };
    network
        .map(|network| unmap(network).trunc())
        .map_err(|_| anyhow!("network {text:?} is no network: write it as \"192.0.2.0/24\""))
}

impl Rule {
    fn parse(written: &WrittenRule, is_existing_name: &impl Fn(&str) -> bool) -> Result<Self> {
        let parse_interface = |text| InterfacePatterns::parse(text, is_existing_name);
        let mut texts = [&written.interface, &written.cgroup].into_iter().flatten();
        ensure!(texts.all(|text| text.len() <= VALUE_BYTES_MAX), "a value is over {VALUE_BYTES_MAX} bytes: shorten it");
        let keep = KEEPS.into_iter().find(|(word, _)| word.eq_ignore_ascii_case(written.keep.trim()));
        Ok(Self {
            interface: written.interface.as_deref().map(parse_interface).transpose()?.flatten(),
            ports: written.port.as_ref().map(parse_ports).transpose()?,
            network: written.network.as_deref().map(parse_network).transpose()?,
            cgroup: written.cgroup.as_deref().map(parse_cgroup).transpose()?.unwrap_or_default(),
            keep: keep.with_context(|| {
                format!("cannot keep {:?}: write \"packets\", \"headers\" or \"nothing\"", written.keep)
            })?,
        })
    }

    /// Whether every packet that matches `other` matches this rule too.
    fn covers_rule(&self, other: &Self) -> bool {
        fn covers<T>(own: &Option<T>, other: &Option<T>, contains: impl Fn(&T, &T) -> bool) -> bool {
            own.as_ref().is_none_or(|own| other.as_ref().is_some_and(|other| contains(own, other)))
        }
        covers(&self.interface, &other.interface, InterfacePatterns::covers_patterns)
            && covers(&self.ports, &other.ports, |own, other| own.0 <= other.0 && other.1 <= own.1)
            && covers(&self.network, &other.network, |own, other| own.contains(other))
            && other.cgroup.starts_with(&self.cgroup)
    }

    fn for_kernel(&self) -> types::rule {
        let words = |address: IpAddr| -> [u32; 4] {
            let bytes = match address {
                IpAddr::V4(address) => (u128::from(address.to_bits()) << 96).to_be_bytes(),
                IpAddr::V6(address) => address.octets(),
            };
            std::array::from_fn(|word| u32::from_ne_bytes(bytes.as_chunks().0[word]))
        };
        // FNV-1a of the path as the kernel spells it: from the leaf up, with a NUL after each name.
        let spelt = self.cgroup.iter().rev().flat_map(|name| name.bytes().chain([0]));
        let hash =
            spelt.fold(0xcbf2_9ce4_8422_2325, |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
        let (port_low, port_high) = self.ports.unwrap_or_default();
        types::rule {
            network: self.network.map(|network| words(network.network())).unwrap_or_default(),
            mask: self.network.map(|network| words(network.netmask())).unwrap_or_default(),
            address_bytes: self.network.map_or(0, |network| u32::from(network.max_prefix_len()) / 8),
            port_low,
            port_high,
            by_port: self.ports.is_some().into(),
            keep: self.keep.1,
            cgroup_depth: self.cgroup.len() as u64,
            cgroup_id: 0,
            cgroup_hash: hash,
        }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "keep {}", self.keep.0)?;
        if let Some(interface) = &self.interface {
            write!(f, " interface {interface}")?;
        }
        match self.ports {
            Some((low, high)) if low == high => write!(f, " port {low}")?,
            Some((low, high)) => write!(f, " port {low}-{high}")?,
            None => {}
        }
        if let Some(network) = self.network {
            write!(f, " network {network}")?;
        }
        if !self.cgroup.is_empty() {
            write!(f, " cgroup {:?}", format!("/{}", self.cgroup.join("/")))?;
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Policy(Vec<Rule>);

impl Policy {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let mut file = std::io::Read::take(std::fs::File::open(path)?, FILE_BYTES_MAX + 1);
            let text = std::io::read_to_string(&mut file).context("save it as UTF-8 text")?;
            ensure!(file.limit() > 0, "it is over {FILE_BYTES_MAX} bytes: give --policy a file of rules");
            Self::parse(&text, &crate::interfaces::is_existing_name)
        };
        read().with_context(|| format!("cannot use the policy {path:?}"))
    }

    /// `is_existing_name` says whether an interface has that name now.
    pub fn parse(text: &str, is_existing_name: &impl Fn(&str) -> bool) -> Result<Self> {
        let file: File = toml::from_str(text).map_err(|error| {
            let line = 1 + text[..error.span().map_or(0, |span| span.start)].matches('\n').count();
            anyhow!("line {line}: {}", error.message().escape_debug())
        })?;
        // A file that was caught half written must not lift every rule.
        let written = file.rule.context("it has no rules: add some, or write rule = [] to keep everything")?;
        ensure!(written.len() <= RULES_MAX, "it has {} rules and the limit is {RULES_MAX}: merge some", written.len());
        let rules = written
            .iter()
            .zip(1..)
            .map(|(rule, number)| Rule::parse(rule, is_existing_name).with_context(|| format!("rule {number}")));
        let policy = Self(rules.collect::<Result<_>>()?);
        policy.check_order()?;
        Ok(policy)
    }

    /// Refuses a rule that can never apply because an earlier one, which keeps more, takes all its packets.
    fn check_order(&self) -> Result<()> {
        for (index, rule) in self.0.iter().enumerate() {
            if let Some(earlier) = self.0[..index].iter().position(|earlier| earlier.covers_rule(rule)) {
                let (number, earlier_number) = (index + 1, earlier + 1);
                ensure!(
                    self.0[earlier].keep.1.0 >= rule.keep.1.0,
                    "rule {number} never applies, since rule {earlier_number} matches all its packets: move it up"
                );
            }
        }
        Ok(())
    }

    /// A bit for each rule that has no `interface`.
    pub fn rules_for_any_interface(&self) -> u64 {
        self.select_rules(|rule| rule.interface.is_none())
    }

    fn select_rules(&self, is_selected: impl Fn(&Rule) -> bool) -> u64 {
        self.0.iter().enumerate().filter(|(_, rule)| is_selected(rule)).map(|(index, _)| 1 << index).sum()
    }

    /// A bit for each rule that applies on an interface of this name.
    pub fn rules_for_interface(&self, name: &[u8]) -> u64 {
        let name = String::from_utf8_lossy(name);
        self.select_rules(|rule| rule.interface.as_ref().is_none_or(|patterns| patterns.matches_name(&name)))
    }

    /// Makes it the kernel's spare policy.
    pub fn stage(&self, kernel: &Kernel) -> Result<()> {
        let (globals, cgroup_root) = (kernel.globals, &kernel.cgroup_root);
        let mut policy = types::policy { count: self.0.len() as u32, ..Default::default() };
        policy.by_cgroup = self.0.iter().any(|rule| !rule.cgroup.is_empty()).into();
        for (slot, rule) in policy.rules.iter_mut().zip(&self.0) {
            *slot = rule.for_kernel();
        }
        globals.fill_spare_policy(policy);
        // From here the kernel sees new cgroups, so none slips by. A cgroup's id is its inode number.
        for (index, rule) in self.0.iter().enumerate() {
            if let Ok(cgroup) = cgroup_root.join(rule.cgroup.join("/")).metadata() {
                globals.offer_spare_cgroup_id(index, cgroup.ino());
            }
        }
        if policy.by_cgroup != 0 {
            kernel.scan_container_sockets()?;
        }
        Ok(())
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|rule| writeln!(f, "{rule}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "[[rule]]\nport = 22\nnetwork = \"10.0.0.0/8\"\nkeep = \"headers\"\n\
                         [[rule]]\ninterface = \"veth*\"\nport = \"80-89\"\ncgroup = \"/a/b\"\nkeep = \"nothing\"\n";

    fn parse_policy(text: &str) -> Result<Policy> {
        Policy::parse(text, &|name| name == "an-existing-alternative-name")
    }

    fn parse_condition(key: &str, value: &str) -> Result<Policy> {
        parse_policy(&format!("[[rule]]\n{key} = {}\nkeep = 'nothing'", toml::Value::from(value)))
    }

    #[test]
    fn no_process_can_match_the_back_end_policy_by_choosing_a_port() {
        let policy = parse_policy(include_str!("../../../deploy/back-end-policy.toml")).unwrap();
        assert!(policy.0.iter().all(|rule| rule.network.is_some() || !rule.cgroup.is_empty()), "{policy}");
    }

    #[test]
    fn an_interface_may_be_any_or_a_list() {
        for (value, expected_matches) in [
            ("any", [1, 1, 1]),
            ("ALL", [1, 1, 1]),
            ("eth0,lo", [1, 1, 0]),
            (" eth[0-9] , w?0", [1, 0, 1]),
            ("{eth0,wg0},an-existing-alternative-name", [1, 0, 1]),
            ("[!l]*", [1, 0, 1]),
        ] {
            let policy = parse_condition("interface", value).unwrap();
            let matches = ["eth0", "lo", "wg0"].map(|name| policy.rules_for_interface(name.as_bytes()));
            assert_eq!(matches, expected_matches, "{value}");
        }
    }

    #[test]
    fn a_value_that_can_never_match_is_refused() {
        let interfaces =
            ["", "eth0,", "eth0 lo", "eth0|lo", "!lo", "eth+", "eth0:1", "eth0@if5", "sixteen-letters-", "["];
        let cgroups =
            ["backup.service", "/a,/b", "/a /b", "/a?", "4:memory:/a", "/sys/fs/cgroup/cpu,cpuacct/a", "/a\0"];
        for (key, values) in [("interface", &interfaces[..]), ("cgroup", &cgroups), ("port", &["0"])] {
            for value in values {
                let error = format!("{:#}", parse_condition(key, value).err().expect(value));
                assert!(error.starts_with(&format!("rule 1: {key} ")), "{error}");
            }
        }
    }

    #[test]
    fn a_value_is_converted_to_what_packets_and_sockets_show() {
        for (key, value, expected) in [
            ("network", "::ffff:10.1.2.3", "10.1.2.3/32"),
            ("network", "::ffff:10.1.2.3/104", "10.0.0.0/8"),
            ("cgroup", "/sys/fs/cgroup/unified/a", "\"/a\""),
            ("cgroup", "0::/a", "\"/a\""),
        ] {
            assert_eq!(parse_condition(key, value).unwrap().to_string(), format!("keep nothing {key} {expected}\n"));
        }
    }

    #[test]
    fn a_rule_is_refused_if_an_earlier_one_takes_its_packets_and_keeps_more() {
        let (wide, narrow) = ("interface = 'e*', port = '1-99'", "interface = 'eth0', port = 22, cgroup = '/a'");
        let parse_pair = |first, second| {
            parse_policy(&format!("rule = [{{ {first}, keep = 'headers' }}, {{ {second}, keep = 'nothing' }}]"))
        };
        assert!(parse_pair(wide, narrow).err().unwrap().to_string().starts_with("rule 2 never applies"));
        assert!(parse_pair(narrow, wide).is_ok());
    }

    #[test]
    fn reads_the_same_however_it_was_saved_or_typed() {
        let expected =
            "keep headers port 22 network 10.0.0.0/8\nkeep nothing interface \"veth*\" port 80-89 cgroup \"/a/b\"\n";
        for text in [
            CLEAN.to_owned(),
            format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")),
            CLEAN.replace('\n', "  \n\n# note\n"),
            CLEAN.replace("headers", "Headers").replace("22", "\"22\"").replace("80-89", "80 - 89"),
            CLEAN.replace("10.0.0.0", "10.1.2.3").replace("/a/b", "/sys/fs/cgroup/a/b/"),
        ] {
            assert_eq!(parse_policy(&text).unwrap().to_string(), expected, "{text:?}");
        }
    }

    #[test]
    fn a_mistake_gets_one_line_that_names_it() {
        for (right, wrong, message) in [
            ("port = 22", "prot = 22", "line 2: unknown field `prot`"),
            ("22", "70000", "rule 1: port \"70000\" is no port"),
            ("80-89", "89-80", "rule 2: port \"89-80\" is no port"),
            ("/8", "/33", "rule 1: network"),
            ("/a/b", "/a/../b", "rule 2: cgroup"),
            ("nothing", "none", "rule 2: cannot keep \"none\""),
        ] {
            let error = format!("{:#}", parse_policy(&CLEAN.replace(right, wrong)).err().unwrap());
            assert!(error.starts_with(message) && !error.contains('\n'), "{error}");
        }
        assert!(parse_policy("\n").is_err() && parse_policy("rule = []").is_ok());
        assert!(parse_policy(&CLEAN.repeat(33)).err().unwrap().to_string().contains("the limit is 64"));
    }

    #[test]
    fn interfaces_get_the_rules_that_match_their_names() {
        let policy = parse_policy(CLEAN).unwrap();
        assert_eq!((policy.rules_for_interface(b"eth0"), policy.rules_for_interface(b"veth\xff")), (0b01, 0b11));
    }
}
