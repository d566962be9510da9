//! `pidcap export --anonymize`

use std::{collections::BTreeSet, fs, net::IpAddr, process::Command};

use pidcap_tests::{hex, host::Host, peer, run, sh, tshark, unhex};

use super::scene;
use crate::scratch;

const ADDRESSES: [&str; 9] = [
    "ip.src",
    "ip.dst",
    "ipv6.src",
    "ipv6.dst",
    "arp.src.proto_ipv4",
    "arp.dst.proto_ipv4",
    "ip.rec_rt",
    "icmpv6.nd.ns.target_address",
    "icmpv6.mldr.mar.multicast_address",
];

#[test]
fn no_address_or_name_survives_anywhere_in_the_file() {
    let (scene, host, folder) = (scene(), Host::new("confidential"), scratch("anonymous"));
    let probe = host.probe(&scene.stack, &["--max-rate", "1GB", "not host 192.0.2.99"]);
    host.sh(&format!(
        "cp /usr/bin/ping {folder:?}/tattletale; ip link set eth0 down; ip link set eth0 name enx0277secret up
         ip -6 address replace fd77::{}/64 dev enx0277secret nodad
         {folder:?}/tattletale -R -c 1 -p 7461747461 {v4}; ping -c 1 -s 3000 {v4}; ping -c 1 -s 3000 {v6}
         for to in {v4} {v6}; do
             setpriv --reuid 54321 bash -c \"echo confidential $to >/dev/udp/$to/9; echo >/dev/tcp/$to/9 || true\"
         done
         curl --disable --noproxy '*' -sf http://{}/",
        host.number,
        scene.site.address(),
        v4 = peer::V4,
        v6 = peer::V6,
    ));
    probe.stop();
    let originals = scene.stack.evidence(&host.name);
    let export = |name: &str, key: &str| {
        let query = format!("machine confidential and (not host {} or host {})", peer::V4, peer::V4);
        run(scene
            .pidcap("export")
            .arg("--anonymize")
            .arg(folder.join(key))
            .arg("-w")
            .arg(folder.join(name))
            .arg(query));
        fs::read(folder.join(name)).unwrap()
    };
    let (bytes, file) = (export("shared.pcapng", "key"), [folder.join("shared.pcapng")]);
    assert!(bytes == export("again.pcapng", "key") && bytes != export("other.pcapng", "other key"));
    for kind in [
        "arp",
        "icmp.type == 3 && udp",
        "icmpv6.type == 1 && udp",
        "icmpv6.type == 135",
        "ip.flags.mf == 1",
        "ipv6.fraghdr",
        "tcp.options.mss",
    ] {
        assert!(
            tshark::count(&file, kind) > 0 && tshark::count(&file, kind) == tshark::count(&originals, kind),
            "{kind}"
        );
    }

    let values = |files, fields: &[&str]| {
        tshark::fields(files, "", fields).concat().concat().into_iter().collect::<BTreeSet<_>>()
    };
    let (addresses, macs) = (values(&originals, &ADDRESSES), values(&originals, &["eth.src", "eth.dst"]));
    let binary =
        addresses.iter().map(|text| text.parse().unwrap()).filter(|it: &IpAddr| !it.is_unspecified()).map(|address| {
            match address {
                IpAddr::V4(address) => address.octets().to_vec(),
                IpAddr::V6(address) => address.octets().to_vec(),
            }
        });
    let macs = macs.iter().filter(|mac| !mac.starts_with("ff:ff")).map(|mac| unhex(&mac.replace(':', "")));
    let names = "confidential tattletale tatta ping curl bash /usr/ secret 0277 UID=54321 192.0.2 welcome".split(' ');
    let texts = names
        .chain(addresses.iter().map(String::as_str).filter(|text| text.len() > 2))
        .map(|text| text.as_bytes().to_vec());
    assert!(addresses.len() >= 8);
    for secret in binary.chain(macs).chain(texts) {
        assert!(
            !bytes.windows(secret.len()).any(|found| found == secret),
            "{} {}",
            hex(&secret),
            String::from_utf8_lossy(&secret)
        );
    }
    assert!(values(&file, &ADDRESSES).is_disjoint(&addresses));

    // All are in 10.77.0.0/24, so they still share their first three bytes.
    let networks: BTreeSet<_> =
        values(&file, &["ip.src"]).iter().map(|it| it.rsplit_once('.').unwrap().0.to_owned()).collect();
    assert_eq!(networks.len(), 1);
    let shape = ["frame.time_epoch", "frame.len", "tcp.seq_raw", "udp.dstport", "frame.packet_flags_direction"];
    assert_eq!(tshark::lines(&file, "", &shape), tshark::lines(&originals, "", &shape));
    assert!(tshark::count(&file, r#"frame.comment matches "^NAME=process-[0-9a-f]{12}$""#) > 10);
    let checked = |filter: &str| {
        let options = ["ip", "tcp", "udp"].map(|layer| format!("-o {layer}.check_checksum:TRUE")).join(" ");
        sh(&format!("tshark {options} -r {:?} -Y '{filter}'", file[0])).lines().count()
    };
    assert_eq!(
        checked(
            "ip.checksum.status == 0 || tcp.checksum.status == 0 || udp.checksum.status == 0 || icmp.checksum.status == 0 || icmpv6.checksum.status == 0"
        ),
        0
    );
    assert!(checked("tcp.checksum.status == 1 && ip") > 0 && checked("tcp.checksum.status == 1 && ipv6") > 0);
    run(Command::new("tcpdump").args(["-Z", "root", "-nr"]).arg(&file[0]));
}
