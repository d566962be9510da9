//! Header histograms, and the detector.

use std::collections::BTreeMap;

use pidcap_tests::{
    browser::Browser,
    channels,
    host::Host,
    peer::{self, Order, Service},
    run, tshark,
};

use super::scene;
use crate::scratch;

#[test]
fn every_channel_raises_an_alert_whose_query_exports_it_and_ordinary_traffic_none() {
    let (scene, host, file) = (scene(), Host::new("leaky"), scratch("covert").join("leak.pcapng"));
    let (probe, port) = (host.probe(&scene.stack, &[]), peer::order(Order::Serve(Service::Discard)));
    host.sh(&format!(
        "for to in {} {}; do
             ping -q -c 300 -i 0.002 $to; head -c 20M /dev/zero >/dev/tcp/$to/{port}
             exec 3>/dev/udp/$to/{port}; for ((n = 0; n < 300; n++)); do echo >&3; echo >/dev/udp/$to/{port}; done
         done",
        peer::V4,
        peer::V6
    ));
    let sent = channels::send_all(&host);
    let alerts = channels::alerts_so_far(&scene.stack, &host);
    probe.stop();
    scene.stack.drain();
    let found: Vec<_> = alerts
        .iter()
        .map(|it| (it["process"]["pid"].as_u64().unwrap(), it["pidcap"]["field"].as_str().unwrap()))
        .collect();
    assert_eq!(found, sent.iter().map(|channel| (channel.pid, channel.field)).collect::<Vec<_>>(), "{sent:?}");
    for alert in &alerts {
        let lines = scene.lines("connections", &[alert["pidcap"]["query"].as_str().unwrap()]);
        assert_eq!(lines.iter().map(|line| line["source_bytes"].as_u64().unwrap()).sum::<u64>() % 200, 0, "{alert}");
        assert!(!lines.is_empty() && alert["process"]["name"] == "covert");
    }
    let query = alerts[8]["pidcap"]["query"].as_str().unwrap();
    run(scene.pidcap("export").arg("-w").arg(&file).arg(query));
    assert_eq!(tshark::count(&[file], "tcp.dstport == 9"), 200);

    let ((url, token), browser) = (scene.stack.console(), Browser::start(&scratch("covert")));
    browser.sign_in(&format!("{url}#/histogram?q=machine+leaky&field=ipv4.ttl&bits=8"), &token);
    assert!(
        browser.texts("figure")[0].starts_with("covert")
            && browser.texts("figure").last().unwrap().contains("in 1 of 256 bins")
    );
    browser.screenshot("histograms");
    browser.tab_to("Field");
    browser.drawing(|browser| browser.keys("udp"));
    assert!(browser.texts("figure").concat().contains("65,535") && browser.texts("figure")[0].starts_with("bash"));
}

#[test]
fn histograms_count_what_tshark_sees() {
    let scene = scene();
    let fields = [
        ("ipv4.tos", "ip.dsfield", 8),
        ("ipv4.ttl", "ip.ttl", 8),
        ("ipv4.id", "ip.id", 16),
        ("ipv4.fragment-offset", "ip.frag_offset", 13),
        ("ipv6.traffic-class", "ipv6.tclass", 8),
        ("ipv6.flow-label", "ipv6.flow", 20),
        ("ipv6.hop-limit", "ipv6.hlim", 8),
        ("ipv6.next-header", "ipv6.nxt", 8),
        ("ipv6.payload-length", "ipv6.plen", 16),
        ("tcp.ack", "tcp.ack_raw", 32),
        ("tcp.timestamp", "tcp.options.timestamp.tsval", 32),
        ("udp.checksum", "udp.checksum", 16),
    ];
    let names: Vec<_> =
        ["frame.comment", "frame.time_epoch"].into_iter().chain(fields.map(|(_, name, _)| name)).collect();
    let packets = tshark::fields(&scene.stack.files("desk", "pcapng"), r#"frame.comment matches "^PID=""#, &names);
    for ((field, _, bits), column) in fields.into_iter().zip(2..) {
        let (mut expected, mut found) = (BTreeMap::new(), BTreeMap::new());
        for packet in packets.iter().filter(|packet| !packet[column].is_empty()) {
            let text = &packet[column][0];
            let value =
                text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16)).unwrap();
            let second: i64 = packet[1][0].split('.').next().unwrap().parse().unwrap();
            *expected
                .entry((packet[0][0].clone(), second, (value >> (bits - 12.min(bits))).to_string()))
                .or_insert(0) += 1;
        }
        for line in scene.lines(
            "histogram",
            &["--field", field, "-n", "12", "--interval", "1s", "machine desk and not unattributed"],
        ) {
            let second = line["first"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_second();
            for (bin, count) in line["bins"].as_object().unwrap() {
                *found.entry((format!("PID={}", line["pid"]), second, bin.clone())).or_insert(0) +=
                    count.as_u64().unwrap();
            }
        }
        assert!(!expected.is_empty() && found == expected, "{field}: {found:?} {expected:?}");
    }
    let drawn = run(scene.pidcap("histogram").args([
        "--field",
        "icmp.payload",
        "-n",
        "1",
        "machine desk and icmp and name ping",
    ]));
    assert!(drawn.contains("224 values in") && drawn.contains("    0 to 127") && drawn.contains("####"), "{drawn}");
    assert!(
        run(scene.pidcap("histogram").args(["--field", "tcp.reserved", "machine desk"])).contains("in 1 of 16 bins")
    );
}
