//! The connection log, against tshark on the same traffic.

use std::{fs, path::PathBuf, sync::LazyLock};

use pidcap_tests::{
    host::Host,
    peer::{self, Order, Service},
    run, sh, tshark, wait_until,
};
use serde_json::Value;

use super::scene;
use crate::{own_stack, scratch};

pub const TOPIC: &str = "pidcap.connections";

struct Talk {
    records: Vec<Value>,
    files: Vec<PathBuf>,
    lossy_port: u16,
}

/// Real programs, on ports that are not theirs, over a link whose segments are too short for a hello.
fn talk() -> &'static Talk {
    static TALK: LazyLock<Talk> = LazyLock::new(|| {
        let (stack, client, server, work) =
            (&scene().stack, Host::new("talker"), Host::new("answerer"), scratch("talk"));
        let (to, lossy_port) = (server.address(), peer::order(Order::Serve(Service::Discard)));
        server.sh(&format!(
            "cd {work:?}; exec >log 2>&1
             openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=x -keyout key -out cert
             openssl s_server -accept 7443 -key key -cert cert -www &
             busybox httpd -p 7080
             dnsmasq --conf-file=/dev/null --no-resolv --no-hosts --pid-file= --user=root --port 7053 --local=/example/ \
                 --host-record=real.example,192.0.2.7,2001:db8::7 --cname=www.alias.example,real.example
             busybox nc -ll -p 7022 -e printf 'SSH-2.0-server\\r\\n' &
             busybox nc -ll -p 7025 -e printf '220 mail ESMTP\\r\\n' &
             nft 'add table ip t; add chain ip t c {{ type filter hook input priority 0; }}; add rule ip t c tcp dport 7999 drop'
             until [[ $(ss -Hltn '( sport = 7443 or sport = 7022 or sport = 7025 )' | wc -l) == 3 ]]; do sleep 0.05; done"
        ));
        sh(&format!(
            "nft 'add table ip lossy; add chain ip lossy c {{ type filter hook input priority 0; }}'
             nft add rule ip lossy c tcp dport {lossy_port} numgen inc mod 40 == 20 drop"
        ));
        client.sh(&format!("ip route add {to} dev eth0 mtu lock 200; ip link set eth0 gso_max_segs 1"));
        let probe = client.probe(stack, &[]);
        client.sh(&format!(
            "get() {{ curl --disable --noproxy '*' -sk -o /dev/null --resolve Secret.Example:7443:{to} --resolve plain.example:7080:{to} \"$@\"; }}
             get https://Secret.Example:7443/; get --tls-max 1.2 https://Secret.Example:7443/
             get -u me:hunter2 'http://plain.example:7080/missing?key=hunter2'
             dig -p 7053 @{to} www.alias.example; dig +tcp -p 7053 @{to} real.example AAAA
             for port in 7022 7025; do exec 3<>/dev/tcp/{to}/$port; read -r _ <&3; exec 3>&-; done
             get http://{to}:7998/ || get --max-time 1.2 http://{to}:7999/ || true
             head -c 500k /dev/zero >/dev/tcp/{}/{lossy_port}
             while ss -Htn 'dport = {lossy_port}' | grep -q .; do sleep 0.05; done",
            peer::V4
        ));
        probe.stop();
        let (files, mut records) = (stack.evidence(&client.name), Vec::new());
        let whole = tshark::count(&files, "(tcp || udp) && !icmp") as u64;
        wait_until("every packet is in a final record", || {
            records = stack.json_records(TOPIC, &client.name);
            records.retain(|record| record["pidcap"]["final"] == true && record["source"]["port"].is_u64());
            records.iter().map(|record| record["network"]["packets"].as_u64().unwrap()).sum::<u64>() >= whole
        });
        Talk { records, files, lossy_port }
    });
    &TALK
}

impl Talk {
    fn to(&self, port: u16) -> Vec<&Value> {
        let mut found: Vec<_> = self.records.iter().filter(|record| record["destination"]["port"] == port).collect();
        found.sort_by_key(|record| record["event"]["start"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
        found
    }

    /// With its analysis of TCP, and over all files as one.
    fn tshark(&self, filter: &str, field: &str) -> Vec<String> {
        let decode = "-d tcp.port==7443,tls -d tcp.port==7080,http -d udp.port==7053,dns -d tcp.port==7053,dns -d tcp.port==7022,ssh";
        let files: String = self.files.iter().map(|file| format!("{file:?} ")).collect();
        let found = sh(&format!(
            "mergecap -w - {files} | tshark -nr - --enable-protocol communityid {decode} -Y '{filter}' -T fields -e {field}"
        ));
        found.split([',', '\n']).filter(|value| !value.is_empty()).map(str::to_owned).collect()
    }
}

fn texts(records: &[&Value], pointer: &str) -> Vec<String> {
    let values = records.iter().filter_map(|record| record.pointer(pointer));
    values.map(|value| value.as_str().map_or(value.to_string(), str::to_owned)).collect()
}

#[test]
fn names_and_outcomes_are_those_that_tshark_reads() {
    let talk = talk();
    assert_eq!(
        texts(&talk.to(7443), "/tls/client/server_name"),
        talk.tshark("tls.handshake.type == 1", "tls.handshake.extensions_server_name")
    );
    assert_eq!(talk.tshark("tls.handshake.type == 1 && tcp.segment.count > 1", "frame.number").len(), 2);
    assert_eq!(texts(&talk.to(7443), "/tls/version"), ["1.3", "1.2"]);
    assert_eq!(texts(&talk.to(7080), "/http/request/method"), talk.tshark("http", "http.request.method"));
    assert_eq!(texts(&talk.to(7080), "/http/response/status_code"), talk.tshark("http", "http.response.code"));
    assert_eq!(texts(&talk.to(7080), "/url/domain"), ["plain.example"]);
    assert_eq!(texts(&talk.to(7053), "/dns/question/name"), talk.tshark("dns.flags.response == 0", "dns.qry.name"));
    assert_eq!(
        texts(&talk.to(7053), "/dns/resolved_ip/0"),
        [talk.tshark("dns", "dns.a"), talk.tshark("dns", "dns.aaaa")].concat()
    );
    assert_eq!(texts(&talk.to(7053), "/dns/answers/0/data")[0], talk.tshark("dns", "dns.cname")[0]);
    assert_eq!(texts(&talk.to(7022), "/pidcap/banner/server"), talk.tshark("ssh", "ssh.protocol"));
    let of_each = |pointer| [7025, 7080, 7998, 7999].map(|port| texts(&talk.to(port), pointer).concat());
    assert_eq!(of_each("/pidcap/outcome"), ["established", "established", "refused", "timed-out"]);
    assert_eq!(of_each("/network/protocol"), ["smtp", "http", "", ""]);
    assert_eq!(of_each("/process/name"), ["bash", "curl", "curl", "curl"]);
    assert!(
        talk.records
            .iter()
            .all(|record| record["network"]["direction"] == "egress" && !record.to_string().contains("hunter2"))
    );
}

#[test]
fn counts_and_times_are_those_that_tshark_works_out() {
    let talk = talk();
    for record in talk.to(7443).into_iter().chain(talk.to(7999)) {
        let (port, number) =
            (&record["source"]["port"], |pointer| record.pointer(pointer).map_or(0.0, |it| it.as_f64().unwrap()));
        let numbers = |filter: &str, field| {
            talk.tshark(&format!("tcp.port == {port} && {filter}"), field)
                .iter()
                .map(|it| it.parse::<f64>().unwrap())
                .collect::<Vec<_>>()
        };
        assert_eq!(record["network"]["community_id"], talk.tshark(&format!("tcp.port == {port}"), "communityid")[0]);
        let sent = numbers(&format!("tcp.srcport == {port}"), "frame.len");
        assert_eq!([number("/source/packets"), number("/source/bytes")], [sent.len() as f64, sent.iter().sum()]);
        assert_eq!(number("/pidcap/retransmissions"), numbers("tcp.analysis.retransmission", "frame.len").len() as f64);
        let least = |trips: &Vec<f64>| trips.iter().copied().reduce(f64::min).unwrap_or(0.0);
        let sides = ["srcport", "dstport"].map(|end| numbers(&format!("tcp.{end} == {port}"), "tcp.analysis.ack_rtt"));
        let trips = sides.iter().max_by(|one, other| least(one).total_cmp(&least(other))).unwrap();
        let changes: f64 = trips.windows(2).map(|pair| (pair[1] - pair[0]).abs()).sum();
        let count = trips.len() as f64;
        let expected = [
            ("min", least(trips)),
            ("mean", trips.iter().sum::<f64>() / count.max(1.0)),
            ("jitter", changes / (count - 1.0).max(1.0)),
        ];
        // It takes no samples around a retransmission, which a busy machine may cause.
        for (name, seconds) in expected.into_iter().filter(|_| number("/pidcap/retransmissions") == 0.0) {
            assert!(
                (record["pidcap"]["rtt"][name].as_f64().unwrap() - seconds * 1e9).abs() < 2.0,
                "{name} {trips:?} {record}"
            );
        }
    }
    // At a sender nothing is out of order, though tshark calls a quick retransmission so.
    let again = "tcp.analysis.retransmission || tcp.analysis.out_of_order";
    let expected = talk.tshark(&format!("tcp.port == {} && ({again})", talk.lossy_port), "frame.number").len();
    let lossy = &talk.to(talk.lossy_port).into_iter().max_by_key(|it| it["event"]["end"].as_str()).unwrap()["pidcap"];
    assert!(expected >= 5 && lossy["retransmissions"] == expected && lossy["reordered"] == 0, "{expected} {lossy}");
}

#[test]
fn searches_show_the_log_and_a_replay_gives_it_again() {
    let (scene, talk, folder) = (scene(), talk(), scratch("talk"));
    for how in [&["--host", "talker"][..], &["--host", "talker", "--no-index"]] {
        let found = |query, key: &str| {
            texts(&scene.lines("connections", &[how, &[query]].concat()).iter().collect::<Vec<_>>(), key)
        };
        assert_eq!(found("domain SECRET.example.", "/tls_version"), ["1.3", "1.2"]);
        assert_eq!(found("domain alias.example or domain ain.example", "/dns_answers"), ["real.example 192.0.2.7"]);
        assert_eq!(found("domain example and not port 7443", "/application"), ["http", "dns", "dns"]);
        assert_eq!(found("port 7998-7999", "/outcome"), ["refused", "timed-out"]);
        assert_eq!(found("port 7443", "/rtt_ns"), texts(&talk.to(7443), "/pidcap/rtt/mean"));
    }
    run(scene.pidcap("export").arg("-w").arg(folder.join("tls.pcapng")).arg("domain secret.example"));
    assert_eq!(tshark::count(&[folder.join("tls.pcapng")], ""), tshark::count(&talk.files, "tcp.port == 7443"));

    run(scene.stack.replay().args(["--host", "talker", "--archive"]).arg(folder.join("archive")));
    let replayed = pidcap_tests::stack::Stack { folder, brokers: String::new(), client: Vec::new() };
    let logs = |stack: &pidcap_tests::stack::Stack| {
        stack.files("talker", "zst").iter().map(|file| fs::read(file).unwrap()).collect::<Vec<_>>()
    };
    assert!(!logs(&replayed).is_empty() && logs(&replayed) == logs(&scene.stack));
}

#[test]
fn packets_are_named_without_the_topic_and_without_the_log() {
    let (stack, host) = (own_stack(), Host::new("unlogged"));
    let visit = |port: u16| {
        let probe = host.probe(&stack, &[]);
        host.sh(&format!("dig +time=1 +tries=1 -p {port} @{} lost.example || true", peer::V4));
        probe.stop();
        let named = format!(r#"udp.dstport == {port} && !icmp && frame.comment == "NAME=dig""#);
        assert_eq!(tshark::count(&stack.evidence(&host.name), &named), 1);
        let found = stack.pidcap("connections").arg(format!("port {port} and domain lost.example")).output().unwrap();
        String::from_utf8([found.stdout, found.stderr].concat()).unwrap()
    };
    stack.delete_topic(TOPIC);
    assert!(visit(7001).contains("  lost.example  "));
    stack.kill("enricher");
    run(stack.script("up").arg("--no-connection-log"));
    let unlogged = visit(7002);
    assert!(
        unlogged.contains("no connection matches") && unlogged.contains("the connection log was not kept"),
        "{unlogged}"
    );
    assert_eq!(stack.json_records(TOPIC, &host.name), Vec::<Value>::new());
    stack.down();
}
