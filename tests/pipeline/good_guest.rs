//! That the probe disturbs nothing on its host, and is not blinded by others.

use std::{fs, process::Stdio};

use libbpf_rs::libbpf_sys as sys;
use nix::{net::if_::if_nametoindex, sys::signal::Signal};
use pidcap_tests::{
    built,
    host::{Host, Tool},
    run, tshark, wait_until,
};

use crate::{shared_stack, virtual_machine::VirtualMachine};

/// A link whose far end is in another namespace, so that pings cross it. It needs no ARP, which would be dropped.
const WIRE: &str = "
    ip netns add far
    ip link add wire address 02:00:00:00:00:01 up type veth peer name eth0 address 02:00:00:00:00:02 netns far
    ip address add 10.81.0.1/24 dev wire; ip neighbour add 10.81.0.2 lladdr 02:00:00:00:00:02 dev wire
    ip -n far address add 10.81.0.2/24 dev eth0; ip -n far link set eth0 up
    ip -n far neighbour add 10.81.0.1 lladdr 02:00:00:00:00:01 dev eth0
    ping -c 1 -w 60 10.81.0.2";

/// Puts a program that ends the chain, with this verdict, first on the wire's ingress.
fn attach_in_front(host: &Host, verdict: i32) {
    let instruction = |code: u32, imm: i32| sys::bpf_insn { code: code as u8, imm, ..Default::default() };
    let code = [instruction(sys::BPF_ALU64 | sys::BPF_MOV, verdict), instruction(sys::BPF_JMP | sys::BPF_EXIT, 0)];
    // SAFETY: every pointer is to something that outlives the call, or null where that is allowed.
    host.in_network(|| unsafe {
        let program = sys::bpf_prog_load(
            sys::BPF_PROG_TYPE_SCHED_CLS,
            c"other".as_ptr(),
            c"GPL".as_ptr(),
            code.as_ptr(),
            2,
            std::ptr::null_mut(),
        );
        let options = sys::bpf_prog_attach_opts {
            sz: size_of::<sys::bpf_prog_attach_opts>() as _,
            flags: sys::BPF_F_BEFORE,
            ..Default::default()
        };
        assert_eq!(
            sys::bpf_prog_attach_opts(program, if_nametoindex("wire").unwrap() as i32, sys::BPF_TCX_INGRESS, &options),
            0
        );
    });
}

/// The ids of the programs on an interface's ingress, in order.
fn list_programs(host: &Host, interface: &str) -> Vec<u32> {
    let mut ids = vec![0; 64];
    // SAFETY: `ids` has room for `count` numbers, and both members of the union are that count.
    let count = host.in_network(|| unsafe {
        let mut query = sys::bpf_prog_query_opts {
            sz: size_of::<sys::bpf_prog_query_opts>() as _,
            prog_ids: ids.as_mut_ptr(),
            __bindgen_anon_1: sys::bpf_prog_query_opts__bindgen_ty_1 { count: ids.len() as u32 },
            ..Default::default()
        };
        assert_eq!(
            sys::bpf_prog_query_opts(if_nametoindex(interface).unwrap() as i32, sys::BPF_TCX_INGRESS, &mut query),
            0
        );
        query.__bindgen_anon_1.count
    });
    ids.truncate(count as usize);
    ids
}

fn programs_on_wire(host: &Host) -> usize {
    list_programs(host, "wire").len()
}

/// A command that returns once a process of the user nobody holds the abstract names that the Perl list gives.
fn format_name_holder(names: &str) -> String {
    format!(
        r#"setpriv --reuid 65534 --clear-groups perl -MSocket -e '
             for ({names}) {{ socket($held{{$_}}, AF_UNIX, SOCK_DGRAM, 0); bind($held{{$_}}, pack("S", AF_UNIX) . "\0pidcap-probe/$_") or die }}
             exit if fork; close STDOUT; close STDERR; sleep'"#
    )
}

#[test]
fn only_a_real_probe_may_stay_in_front_of_another() {
    const PASS: i32 = 0;
    let host = Host::new("impersonated");
    host.sh(WIRE);
    let start_probe = || Tool::start(host.command(built("pidcap-probe")).arg("--dry-run=600").stdout(Stdio::null()));
    let probes = [start_probe(), start_probe()];
    let original_order = list_programs(&host, "wire");
    // A probe checks the wire before it attaches to a newer interface.
    host.sh("ip link add newer type bridge");
    wait_until("both have checked", || list_programs(&host, "newer").len() == 2);
    assert_eq!(list_programs(&host, "wire"), original_order);

    probes.iter().for_each(Tool::pause);
    attach_in_front(&host, PASS);
    let other_id = list_programs(&host, "wire")[0];
    host.sh(&format_name_holder(&format!(r#""program/{other_id}""#)));
    probes.iter().for_each(|probe| probe.signal(Signal::SIGCONT));
    wait_until("both are back in front", || list_programs(&host, "wire").get(2) == Some(&other_id));
}

fn answers(host: &Host, pattern: &str) -> bool {
    host.command("ping")
        .args(["-c", "1", "-W", "2", "-p", &pidcap_tests::hex(pattern.as_bytes()), "10.81.0.2"])
        .output()
        .unwrap()
        .status
        .success()
}

#[test]
fn it_sees_past_programs_that_end_the_chain_and_leaves_them_be() {
    const PASS: i32 = 0;
    const DROP: i32 = 2;
    let (stack, host) = (shared_stack(), Host::new("neighbourly"));
    host.sh(WIRE);
    attach_in_front(&host, DROP);
    for _ in 0..3 {
        host.probe_as("neighbourly-killed", stack, &["udp port 1"]).end(Signal::SIGKILL);
    }
    wait_until("the killed probes' programs have gone", || programs_on_wire(&host) == 1);
    let probe = host.probe(stack, &[]);
    assert_eq!(programs_on_wire(&host), 2);
    assert!(!answers(&host, "dropped-replies."));

    attach_in_front(&host, PASS);
    assert!(answers(&host, "passed-replies.."));
    // Or the error would quote the datagram on its way out.
    host.sh("nft 'add table ip quiet; add chain ip quiet in { type filter hook input priority 0; }; add rule ip quiet in udp dport 9 drop'");
    wait_until("the probe is back in front", || {
        let mut from_afar = host.command("nsenter");
        run(from_afar.args(["--net=/run/netns/far", "bash", "-c", "printf seen-%s again > /dev/udp/10.81.0.1/9"]));
        stack.has_archived(&host.name, "seen-again")
    });
    probe.stop();
    wait_until("only the others are left", || programs_on_wire(&host) == 2);

    let files = stack.evidence(&host.name);
    assert_eq!(tshark::count(&files, r#"icmp.type == 0 && frame contains "dropped-replies""#), 1);
}

#[test]
fn without_tcx_it_shares_the_qdisc_and_leaves_no_doubled_hooks() {
    let (stack, machine) = (shared_stack(), VirtualMachine::new("6.1", "clsact"));
    let name_holder = format_name_holder(r#"map "seat/$_", 0..255"#);
    let printed = machine.sh(&format!(
        "{WIRE} >/dev/null
         tc qdisc add dev wire clsact
         tc filter add dev wire ingress priority 1 bpf bytecode '1,6 0 0 4294967295' action drop
         theirs=$(tc filter show dev wire ingress)
         start() {{ rm -f /run/log; {:?} {} --host $1 2>/run/log & until grep -qs capturing /run/log; do kill -0 $!; sleep 0.1; done; }}
         {name_holder}
         for _ in 1 2; do start clsact-killed; kill -9 $!; wait $! 2>/dev/null || true; done
         start clsact
         echo hooks: $(for side in ingress egress; do tc filter show dev wire $side; done | grep -c pidcap_)
         ping -c 1 -W 1 10.81.0.2 >/dev/null || echo dropped
         tc filter add dev wire egress priority 1 bpf bytecode '1,6 0 0 4294967295' action pass
         until tc filter show dev wire egress | grep -m 1 handle | grep -q pidcap_; do sleep 0.1; done
         ping -c 1 -W 1 10.81.0.2 >/dev/null || echo dropped
         kill -STOP $!; ip link add old type veth peer name older; tc qdisc add dev old ingress; kill -CONT $!
         until grep -q 'old: its ingress qdisc has no egress side' /run/log; do sleep 0.1; done
         kill $!; wait $!
         [ \"$theirs\" = \"$(tc filter show dev wire ingress)\" ] && echo undisturbed",
        built("pidcap-probe"),
        stack.format_client_arguments("probe")
    ));
    assert_eq!(printed, "hooks: 2\ndropped\ndropped\nundisturbed\n");
    assert_eq!(tshark::lines(&stack.evidence("clsact"), "icmp", &["icmp.type"]), ["8", "0", "8", "0"]);
}

#[test]
fn every_thread_keeps_only_the_capability_for_new_interfaces() {
    let probe = Host::new("humble").probe(shared_stack(), &[]);
    let threads: Vec<_> = fs::read_dir(format!("/proc/{}/task", probe.pid)).unwrap().collect();
    assert!(threads.len() > 2);
    for thread in threads {
        let Ok(status) = fs::read_to_string(thread.unwrap().path().join("status")) else { continue };
        for line in ["CapPrm:\t0000000000001000", "CapBnd:\t0000000000000000", "NoNewPrivs:\t1"] {
            assert!(status.contains(line), "{status}");
        }
    }
    probe.stop();
}

#[test]
fn a_calibration_gives_its_table_and_sends_nothing_on_the_host() {
    let host = Host::new("calibrated");
    let sent = || host.sh("cat /sys/class/net/lo/statistics/tx_packets");
    let (before, table) = (sent(), host.sh(&format!("{:?} --calibrate -s 96", built("pidcap-probe"))));
    let rates = table.lines().skip(2).map(|row| row.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap());
    assert!(table.starts_with("With -B 32768 -s 96") && rates.filter(|&rate| rate > 0).count() == 9, "{table}");
    assert_eq!((sent(), host.sh("pgrep exe || true")), (before, String::new()));
}

#[test]
fn a_dry_run_sends_nothing_and_estimates_what_a_real_one_archives() {
    let (stack, host, report) = (shared_stack(), Host::new("estimated"), tempfile::NamedTempFile::new().unwrap());
    let (sink, ends) = (host.add_sink(), || host.sh("ss --no-header --tcp --all | wc -l"));
    let mut dry = host.command(built("pidcap-probe"));
    let dry = Tool::start(
        dry.args(["--dry-run=600", "--brokers", &stack.brokers, "ip and udp"]).stdout(report.reopen().unwrap()),
    );
    assert_eq!(ends().trim(), "0");
    let real = host.probe(stack, &["ip and udp"]);
    run(host.command(built("flood")).args([&sink, "500", "10000", "20000"]));
    assert_eq!(dry.stop().of("packets captured"), 20_000);
    real.stop();

    let report = fs::read_to_string(report).unwrap();
    let numbers: Vec<f64> = report.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    let [_, seconds, _, gb_a_day] = numbers[..] else { panic!("{report}") };
    let bytes: u64 = stack.evidence(&host.name).iter().map(|file| file.metadata().unwrap().len()).sum();
    let share = gb_a_day * 1e9 / 86_400.0 * seconds / bytes as f64;
    assert!((0.95..1.05).contains(&share), "{share}: {report}");
}
