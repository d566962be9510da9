//! That a probe does not capture its own records again, whatever their route to Kafka.

use std::{
    fs::File,
    io::{Read, Write},
    net::UdpSocket,
    path::PathBuf,
    thread,
};

use pidcap_tests::{
    built,
    host::Host,
    peer::{self, Order, order},
    run, sh, tshark, wait_until,
};

use crate::{packets::create_tun, shared_stack, virtual_machine::VirtualMachine};

const LOAD_PACKETS: usize = 5000;

/// Routes the host's traffic to the brokers through `device`, which both it and the sandbox have.
fn route_through_tunnel(host: &Host, device: &str) {
    let network = format!("10.90.{}", host.number);
    sh(&format!("ip address add {network}.1/24 dev {device}; ip link set {device} mtu 1400 up"));
    host.sh(&format!(
        "ip address add {network}.2/24 dev {device}; ip link set {device} mtu 1400 up; ip route add {} via {network}.1",
        peer::V4
    ));
}

fn send_load(host: &Host, sink: &str) {
    run(host.command(built("flood")).args([sink, "1400", "10000", &LOAD_PACKETS.to_string()]));
}

fn wait_until_archived(host: &Host, sink: &str, text: &str) {
    host.sh(&format!("echo {text} > /dev/udp/{}", sink.replace(':', "/")));
    wait_until(text, || shared_stack().has_archived(&host.name, text));
}

fn count_whole_load_packets(files: &[PathBuf]) -> usize {
    tshark::count(files, r#"frame.comment == "NAME=flood" && frame.cap_len == frame.len"#)
}

#[test]
fn own_traffic_through_vxlan_is_excluded_and_the_rest_is_kept() {
    let (stack, host) = (shared_stack(), Host::new("overlay"));
    let (sink, number) = (host.add_sink(), host.number);
    sh(&format!("ip link add overlay type vxlan id 7 local fd77::1 remote fd77::{number} dstport 8472"));
    host.sh("ip link add overlay type vxlan id 7 remote fd77::1 dstport 8472");
    route_through_tunnel(&host, "overlay");
    let probe = host.probe(stack, &[]);
    host.sh(&format!("ping -c 1 {}", peer::V4));
    send_load(&host, &sink);
    wait_until_archived(&host, &sink, "after-the-load");
    probe.stop();

    let files = stack.evidence(&host.name);
    assert_eq!(count_whole_load_packets(&files), LOAD_PACKETS);
    // The protocol of an inner IPv4 packet, behind the UDP, VXLAN and Ethernet headers.
    let count_outer_packets = |protocol: &str| {
        tshark::count(
            &files,
            &format!("udp.dstport == 8472 && udp.payload[20:2] == 08:00 && udp.payload[31] == {protocol}"),
        )
    };
    assert_eq!(count_outer_packets("06"), 0);
    assert_eq!(count_outer_packets("01"), 2);
}

/// One end of a VPN whose ciphertext is the packet with its bits inverted.
fn start_vpn_end(tun: File, socket: UdpSocket) {
    let invert = |bytes: &mut [u8]| bytes.iter_mut().for_each(|byte| *byte = !*byte);
    socket2::SockRef::from(&socket).set_recv_buffer_size(4 << 20).unwrap();
    let (mut tun_reader, sender) = (tun.try_clone().unwrap(), socket.try_clone().unwrap());
    thread::spawn(move || {
        let mut buffer = [0; 2000];
        while let Ok(length) = tun_reader.read(&mut buffer) {
            invert(&mut buffer[..length]);
            sender.send(&buffer[..length]).unwrap();
        }
    });
    thread::spawn(move || {
        let mut buffer = [0; 2000];
        while let Ok(length) = socket.recv(&mut buffer) {
            invert(&mut buffer[..length]);
            // It fails until the device is up.
            let _ = (&tun).write(&buffer[..length]);
        }
    });
}

#[test]
fn feedback_through_a_user_space_vpn_is_cut_and_counted() {
    let (stack, host) = (shared_stack(), Host::new("vpn"));
    let sink = host.add_sink();
    let far_socket = UdpSocket::bind((peer::V6, 0)).unwrap();
    let (near_tun, near_socket) = host.in_network(|| (create_tun("vpn"), UdpSocket::bind("[::]:0").unwrap()));
    let vpn_port = far_socket.local_addr().unwrap().port();
    near_socket.connect((peer::V6, vpn_port)).unwrap();
    far_socket.connect(near_socket.local_addr().unwrap()).unwrap();
    start_vpn_end(near_tun, near_socket);
    start_vpn_end(create_tun("vpn"), far_socket);
    route_through_tunnel(&host, "vpn");
    let probe = host.probe(stack, &[]);
    send_load(&host, &sink);
    wait_until("the feedback is found", || probe.log().contains(&format!(":{vpn_port} (IP protocol 17) carries")));
    send_load(&host, &sink);
    wait_until_archived(&host, &sink, "after-the-load");
    probe.stop();

    let files = stack.evidence(&host.name);
    let archived_bytes: u64 = files.iter().map(|file| file.metadata().unwrap().len()).sum();
    println!("{} bytes of load became {archived_bytes}", 2 * 1400 * LOAD_PACKETS);
    assert_eq!(count_whole_load_packets(&files), 2 * LOAD_PACKETS);
    let lengths = tshark::fields(&files, &format!("udp.dstport == {vpn_port}"), &["frame.len", "frame.cap_len"]);
    let after_detection: Vec<bool> = lengths.iter().map(|row| row[0] != row[1]).skip_while(|is_cut| !is_cut).collect();
    let cut_count = after_detection.iter().filter(|is_cut| **is_cut).count();
    assert!(cut_count >= LOAD_PACKETS, "{cut_count}");
    assert_eq!(cut_count, after_detection.len());
    assert_eq!(stack.status(&host.name).unwrap().count("/omitted/cut_feedback"), cut_count);
}

/// Each tunnel's name and its `ip link` type. `$local` and `$remote` are the ends' outer addresses.
const KERNEL_TUNNELS: [(&str, &str); 6] = [
    ("geneve", "geneve id 1 remote $remote"),
    ("gre", "gre local $local remote $remote key 5"),
    ("gretap", "gretap local $local remote $remote"),
    ("ipip", "ipip local $local remote $remote"),
    ("wireguard", "wireguard"),
    ("ipsec", "xfrm dev wire if_id 1"),
];

/// The probe runs in the namespace `near`, and the guest's own namespace routes between the tunnels and the brokers.
const TUNNEL_SCRIPT: &str = r#"
    ip netns add near; ip link add wire up type veth peer name wire netns near; echo 1 > /proc/sys/net/ipv4/ip_forward
    near() { nsenter --net=/run/netns/near "$@"; }
    near ip -batch - <<< $'link set wire up\nlink set lo up\naddress add 10.91.0.2/32 dev lo'
    umask 077; for end in 1 2; do wg genkey > /run/key$end; done
    add_end() {
        local name=$1 number=$2 type=$3 end=$4 prefix=$5 local=10.92.$2.$4 remote=10.92.$2.$((3 - $4))
        $prefix ip -batch - <<< "address add $local/24 dev wire
            link add via-$name up mtu 1400 type $(eval echo "$type")
            address add 10.93.$number.$end/24 dev via-$name"
        case $name in
        wireguard) $prefix wg set via-$name listen-port 51820 private-key /run/key$end \
            peer $(wg pubkey < /run/key$((3 - end))) endpoint $remote:51820 allowed-ips 0.0.0.0/0 ;;
        ipsec) for way in "out $local $remote" "in $remote $local" "fwd $remote $local"; do set -- $way
            [ $1 = fwd ] || echo "xfrm state add src $2 dst $3 proto esp spi 256 mode tunnel if_id 1 aead rfc4106(gcm(aes)) 0x$(printf %040d 1) 128"
            echo "xfrm policy add dir $1 if_id 1 tmpl src $2 dst $3 proto esp mode tunnel"
        done | $prefix ip -batch - ;;
        esac
    }
    use_tunnel() {
        add_end "$@" 1 ''; add_end "$@" 2 near
        ip route replace 10.91.0.2 via 10.93.$2.2; near ip route replace 10.77.0.1 via 10.93.$2.1 src 10.91.0.2
        [ -e /run/log ] || { nsenter --net=/run/netns/near "${probe[@]}" 2>/run/log & }
        until grep -qs capturing /run/log; do kill -0 $! || { cat /run/log; exit 1; }; sleep 0.1; done
        near ping -c 1 -s 1000 10.93.$2.1 >/dev/null
        near bash -c 'for _ in 1 2 3; do dd if=/dev/zero bs=60000 count=1 status=none > /dev/udp/127.0.0.1/9; done'
        until (($(< /sys/class/net/via-$1/statistics/rx_bytes) > 150000)); do sleep 0.1; done
    }
"#;

#[test]
fn own_traffic_through_each_kernel_tunnel_is_excluded() {
    let (stack, machine) = (shared_stack(), VirtualMachine::new("6.1", "tunnels"));
    order(Order::Route("10.91.0.2".into(), format!("10.77.0.{}", machine.number).parse().unwrap()));
    // With a policy and a marker, so that the oldest supported verifier judges all of the code.
    let options = "--policy /run/policy -X pidcap.stack.marker=/run/key1";
    let mut script = format!(
        "{TUNNEL_SCRIPT}
         echo 'rule = [{{ cgroup = \"/absent\", keep = \"packets\" }}]' > /run/policy
         probe=({:?} {} --host {} {options})\n",
        built("pidcap-probe"),
        stack.format_client_arguments("probe"),
        machine.name
    );
    for (number, (name, link_type)) in KERNEL_TUNNELS.iter().enumerate() {
        script += &format!("use_tunnel {name} {number} '{link_type}'\n");
    }
    machine.sh(&format!("{script} kill $!; wait $!"));

    // The only large outer packets that remain are the pings.
    let files = stack.evidence(&machine.name);
    let filter = r#"frame.interface_name == "wire" && frame.packet_flags_direction == 2 && frame.len > 1000"#;
    let destinations: Vec<_> =
        tshark::fields(&files, filter, &["ip.dst"]).iter().map(|row| row[0][0].clone()).collect();
    let expected: Vec<_> = (0..KERNEL_TUNNELS.len()).map(|number| format!("10.92.{number}.1")).collect();
    assert_eq!(destinations, expected);
}
