package pidcap.enricher.analysis;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static org.assertj.core.api.Assertions.assertThat;
import static pidcap.enricher.model.Packet.ACK;
import static pidcap.enricher.model.Packet.FIN;
import static pidcap.enricher.model.Packet.RST;
import static pidcap.enricher.model.Packet.SYN;
import static pidcap.enricher.testing.FakeProbe.millisToNanos;

import com.fasterxml.jackson.databind.JsonNode;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Objects;
import java.util.Random;
import javax.net.ssl.SNIHostName;
import javax.net.ssl.SSLContext;
import javax.net.ssl.SSLEngine;
import javax.net.ssl.SSLParameters;
import org.junit.jupiter.api.Test;
import org.xbill.DNS.DClass;
import org.xbill.DNS.Flags;
import org.xbill.DNS.Message;
import org.xbill.DNS.Name;
import org.xbill.DNS.Record;
import org.xbill.DNS.Section;
import org.xbill.DNS.Type;
import pidcap.enricher.join.JoinHarness;
import pidcap.enricher.model.FiveTuple;
import pidcap.enricher.model.Time;
import pidcap.enricher.testing.FakeProbe;
import pidcap.enricher.testing.Frames;
import pidcap.enricher.testing.Frames.CapturedPacket;

class ConnectionLogTest {
  private static final FiveTuple OUTBOUND = Frames.buildTuple(FiveTuple.TCP, 1, 40_000, 2, 7);
  private static final FiveTuple INBOUND = OUTBOUND.reversed();
  private static final FiveTuple DNS_QUERY = Frames.buildTuple(FiveTuple.UDP, 1, 40_000, 2, 7);

  /** The client's first sequence number, chosen to wrap within the first bytes. */
  private static final int FIRST_SEQUENCE = -20;

  /** A probe run without processes, whose process stream ends before its first packet. */
  private static final class Scenario {
    final JoinHarness join = new JoinHarness();
    final FakeProbe probe = new FakeProbe("host");
    long nowNs = millisToNanos(1);

    Scenario() throws Exception {
      join.sendRecords(probe.nextSnapshot(), probe.endEventStream(0));
    }

    CapturedPacket buildTcp(
        FiveTuple tuple, int flags, int sequence, int ackNumber, String payload) {
      byte[] bytes = payload.getBytes(ISO_8859_1);
      ByteBuffer segment = ByteBuffer.allocate(20 + bytes.length);
      segment.putChar((char) tuple.sourcePort()).putChar((char) tuple.destinationPort());
      segment.putInt(sequence).putInt(ackNumber).putChar((char) (0x5000 | flags)).put(20, bytes);
      nowNs += millisToNanos(1);
      return new CapturedPacket(nowNs, Frames.buildIpFrame(tuple, 0, segment.array()))
          .withFlags(tuple.sourceLow() == OUTBOUND.sourceLow() ? Frames.EGRESS : 0);
    }

    CapturedPacket buildUdp(FiveTuple tuple, byte[] payload) {
      ByteBuffer datagram = ByteBuffer.allocate(8 + payload.length);
      datagram
          .putChar((char) tuple.sourcePort())
          .putChar((char) tuple.destinationPort())
          .put(8, payload);
      nowNs += millisToNanos(1);
      return new CapturedPacket(nowNs, Frames.buildIpFrame(tuple, 0, datagram.array()));
    }

    Scenario sendBatch(CapturedPacket... packets) throws Exception {
      join.sendRecords(probe.nextPacketBatch(nowNs, packets));
      return this;
    }

    Scenario advanceSeconds(long seconds) throws Exception {
      nowNs += seconds * Time.SECOND;
      return sendBatch();
    }

    Scenario sendHandshake() throws Exception {
      return sendBatch(
          buildTcp(OUTBOUND, SYN, FIRST_SEQUENCE - 1, 0, ""),
          buildTcp(INBOUND, SYN | ACK, 0, FIRST_SEQUENCE, ""),
          buildTcp(OUTBOUND, ACK, FIRST_SEQUENCE, 1, ""));
    }

    List<JsonNode> endRun() throws Exception {
      join.sendRecords(probe.endPacketStream(nowNs));
      return join.connections;
    }
  }

  private static List<String> extractField(List<JsonNode> records, String pointer) {
    return records.stream().map(record -> record.at(pointer).asText()).toList();
  }

  private static JsonNode logExchange(String clientText, String server) throws Exception {
    Scenario scenario = new Scenario().sendHandshake();
    return scenario
        .sendBatch(
            scenario.buildTcp(INBOUND, ACK, 1, FIRST_SEQUENCE, server),
            scenario.buildTcp(OUTBOUND, ACK, FIRST_SEQUENCE, 1, clientText))
        .endRun()
        .get(0);
  }

  private static String buildClientHello() throws Exception {
    SSLEngine engine = SSLContext.getDefault().createSSLEngine();
    SSLParameters parameters = engine.getSSLParameters();
    parameters.setServerNames(List.of(new SNIHostName("split.example")));
    engine.setSSLParameters(parameters);
    engine.setUseClientMode(true);
    ByteBuffer hello = ByteBuffer.allocate(engine.getSession().getPacketBufferSize());
    engine.wrap(ByteBuffer.allocate(0), hello);
    return new String(hello.array(), 0, hello.position(), ISO_8859_1);
  }

  private static byte[] buildDnsMessage(String name, String... answers) throws Exception {
    Message message =
        Message.newQuery(Record.newRecord(Name.fromString(name + "."), Type.A, DClass.IN));
    message.getHeader().setID(7);
    for (String answer : answers) {
      message.getHeader().setFlag(Flags.QR);
      String[] fields = answer.split(" ", 2);
      message.addRecord(
          Record.fromString(
              Name.fromString(name + "."), Type.value(fields[0]), DClass.IN, 1, fields[1], null),
          Section.ANSWER);
    }
    return message.toWire();
  }

  @Test
  void classifiesHandshakeOutcomes() throws Exception {
    Scenario scenario = new Scenario().sendHandshake();
    scenario.sendBatch(
        scenario.buildTcp(OUTBOUND, SYN, 500, 0, ""),
        scenario.buildTcp(INBOUND, RST | ACK, 0, 501, ""));
    scenario.sendBatch(
        scenario.buildTcp(OUTBOUND, SYN, 600, 0, ""),
        scenario.buildTcp(INBOUND, SYN | ACK, 0, 601, ""),
        scenario.buildTcp(OUTBOUND, RST, 601, 0, ""));
    scenario
        .sendBatch(scenario.buildTcp(OUTBOUND, SYN, 700, 0, ""))
        .advanceSeconds(30)
        .sendBatch(scenario.buildTcp(OUTBOUND, SYN, 700, 0, ""))
        .advanceSeconds(80);
    List<JsonNode> records =
        scenario.sendBatch(scenario.buildTcp(INBOUND, SYN, 800, 0, "")).endRun();
    assertThat(extractField(records, "/pidcap/outcome"))
        .containsExactly("established", "refused", "aborted", "timed-out", "unknown");
    assertThat(extractField(records, "/network/direction"))
        .containsExactly("egress", "egress", "egress", "egress", "ingress");
    assertThat(extractField(records, "/pidcap/retransmissions"))
        .containsExactly("0", "0", "0", "1", "0");
    assertThat(extractField(records, "/event/id")).doesNotHaveDuplicates();
  }

  @Test
  void interimRecordsShareOneConnectionId() throws Exception {
    Scenario scenario = new Scenario().sendHandshake();
    for (int step = 0; step < 15; step++) {
      scenario
          .advanceSeconds(10)
          .sendBatch(scenario.buildTcp(OUTBOUND, ACK, FIRST_SEQUENCE + 2 * step, 1, "ab"));
    }
    scenario
        .advanceSeconds(100)
        .advanceSeconds(100)
        .sendBatch(
            scenario.buildTcp(OUTBOUND, FIN | ACK, FIRST_SEQUENCE + 30, 1, ""),
            scenario.buildTcp(INBOUND, FIN | ACK, 1, FIRST_SEQUENCE + 31, ""))
        .advanceSeconds(3);
    List<JsonNode> records = scenario.join.connections;
    assertThat(extractField(records, "/network/packets")).containsExactly("8", "14", "18", "20");
    assertThat(extractField(records, "/pidcap/final"))
        .containsExactly("false", "false", "false", "true");
    assertThat(extractField(records, "/pidcap/connection_id").stream().distinct()).hasSize(1);
  }

  @Test
  void packetOnTwoInterfacesCountsOnce() throws Exception {
    Scenario scenario = new Scenario().sendHandshake();
    CapturedPacket sent = scenario.buildTcp(OUTBOUND, ACK, FIRST_SEQUENCE, 1, "data");
    JsonNode record =
        scenario.sendBatch(sent, new CapturedPacket(sent.timeNs + 1, sent.frame)).endRun().get(0);
    assertThat(record.at("/network/packets").asInt()).isEqualTo(4);
    assertThat(record.at("/pidcap/retransmissions").asInt()).isZero();
  }

  @Test
  void reassemblesClientHelloAcrossRestores() throws Exception {
    String whole = buildClientHello();
    String inTwoRecords =
        "\u0016\u0003\u0001\u0000\u0003"
            + whole.substring(5, 8)
            + "\u0016\u0003\u0001"
            + (char) ((whole.length() - 8) >> 8)
            + (char) ((whole.length() - 8) & 0xff)
            + whole.substring(8);
    for (int seed = 0; seed < 30; seed++) {
      Random random = new Random(seed);
      String hello = seed % 2 == 0 ? whole : inTwoRecords;
      List<int[]> ranges = new ArrayList<>();
      for (int from = 0, to; from < hello.length(); from = to) {
        to = Math.min(hello.length(), from + 1 + random.nextInt(random.nextBoolean() ? 4 : 200));
        ranges.add(new int[] {Math.max(0, from - random.nextInt(3)), to});
      }
      Collections.shuffle(ranges, random);
      Scenario scenario = new Scenario().sendHandshake();
      for (int[] range : ranges) {
        scenario.sendBatch(
            scenario.buildTcp(
                OUTBOUND, ACK, FIRST_SEQUENCE + range[0], 1, hello.substring(range[0], range[1])));
        if (random.nextInt(8) == 0) {
          scenario.join.checkpointAndRestore();
        }
      }
      assertThat(extractField(scenario.endRun(), "/tls/client/server_name"))
          .as("seed %d", seed)
          .containsExactly("split.example");
    }
  }

  @Test
  void identifiesTextProtocolsWithoutPasswords() throws Exception {
    // Client text, server text, and the expected protocol, domain and HTTP status.
    String[][] cases = {
      {
        "GET /?key=hunter2 HTTP/1.1\r\nAuthorization: hunter2\r\nhOsT: a.example:81\r\n\r\nhunter2",
        "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 404 hunter2\r\n",
        "http",
        "a.example",
        "404"
      },
      {
        "GET http://u:hunter2@a/ HTTP/1.0\nHost: u:hunter2@a\n\nHost: hunter2\n", "", "http", "", ""
      },
      {"SSH-2.0-client\r\nhunter2", "SSH-2.0-server\r\n", "ssh", "", ""},
      {"EHLO hunter2\r\nAUTH PLAIN hunter2\r\n", "220 mail ready\r\n", "smtp", "", ""},
      {"", "220-mail ESMTP\r\n", "smtp", "", ""},
      {"USER hunter2\r\nPASS hunter2\r\n", "220 welcome\r\n", "ftp", "", ""},
      {"USER hunter2\r\n", "+OK POP3\r\n", "", "", ""},
      {"hunter2\r\n", "login: \n", "", "", ""},
    };
    for (String[] testCase : cases) {
      List<JsonNode> record = List.of(logExchange(testCase[0], testCase[1]));
      assertThat(extractField(record, "/network/protocol"))
          .as(testCase[0])
          .containsExactly(testCase[2]);
      assertThat(extractField(record, "/destination/domain"))
          .as(testCase[0])
          .containsExactly(testCase[3]);
      assertThat(extractField(record, "/http/response/status_code"))
          .as(testCase[0])
          .containsExactly(testCase[4]);

      assertThat(record.toString()).doesNotContain("hunter2");
    }
  }

  @Test
  void escapesBanners() throws Exception {
    assertThat(logExchange("SSH-\u001b[2J\u00ff\\\n", "").at("/pidcap/banner/client").asText())
        .isEqualTo("SSH-\\x1b[2J\\xff\\\\");
  }

  @Test
  void logsEveryDnsLookupWithoutTxtData() throws Exception {
    Scenario scenario = new Scenario();
    for (int number = 0; number < 300; number++) {
      String name = "name" + number + ".example";
      scenario.sendBatch(
          scenario.buildUdp(DNS_QUERY, buildDnsMessage(name)),
          scenario.buildUdp(
              DNS_QUERY.reversed(),
              buildDnsMessage(name, "A 192.0.2.1", "AAAA 2001:db8::1", "TXT hunter2")));
    }
    List<JsonNode> records = scenario.advanceSeconds(3).join.connections;
    for (int number = 0; number < 300; number++) {
      assertThat(records.toString())
          .contains(
              "{\"name\":\"name"
                  + number
                  + ".example\",\"type\":\"AAAA\",\"data\":\"2001:db8::1\"}");
    }
    assertThat(records.toString()).doesNotContain("hunter2");
    assertThat(records).allMatch(record -> record.toString().length() < 10_000);
    assertThat(extractField(records, "/pidcap/final")).endsWith("false", "true");
  }

  @Test
  void synFloodKeepsStateBounded() throws Exception {
    Scenario scenario = new Scenario().sendHandshake();
    List<Long> sizes = new ArrayList<>();
    for (int batch = 0; batch < 60; batch++) {
      CapturedPacket[] packets = new CapturedPacket[4000];
      for (int index = 0; index < packets.length; index++) {
        FiveTuple flood = Frames.buildTuple(FiveTuple.TCP, 3 + batch, index, 1, 80);
        packets[index] =
            index % 2 == 0
                ? scenario.buildTcp(flood, SYN, 1, 0, "")
                : scenario.buildTcp(
                    INBOUND, ACK, 10 * (4000 * batch + index), FIRST_SEQUENCE, "gap");
        scenario.nowNs -= millisToNanos(1) - 10_000;
      }
      scenario.sendBatch(packets);
      if (batch % 10 == 9) {
        sizes.add(scenario.join.measureCheckpointBytes());
      }
    }
    assertThat(sizes).allMatch(size -> size < 1.4 * sizes.get(0));
    List<JsonNode> records =
        scenario
            .sendBatch(scenario.buildTcp(OUTBOUND, ACK, FIRST_SEQUENCE, 1, buildClientHello()))
            .endRun();
    assertThat(extractField(records, "/tls/client/server_name")).containsOnlyOnce("split.example");
    long omitted =
        records.stream().mapToLong(record -> record.at("/pidcap/omitted").asLong()).sum();
    assertThat(omitted + records.stream().filter(record -> record.has("source")).count())
        .isEqualTo(120_001);
    assertThat(omitted).isGreaterThan(100_000);
  }

  @Test
  void fleetScanStaysWithinHeapBudget() throws Exception {
    Scenario scenario = new Scenario();
    scenario.join.analysisOptions.heapFraction = 4e6 / Runtime.getRuntime().maxMemory();
    scenario.join.checkpointAndRestore();
    scenario.sendHandshake();
    for (int host = 0; host < 40; host++) {
      FakeProbe scannedProbe = new FakeProbe("scanned" + host);
      CapturedPacket[] packets = new CapturedPacket[900];
      Arrays.setAll(
          packets,
          port ->
              scenario.buildTcp(Frames.buildTuple(FiveTuple.TCP, 3, 9, 1, port), SYN, 1, 0, ""));
      scenario.join.sendRecords(
          scannedProbe.nextSnapshot(),
          scannedProbe.endEventStream(0),
          scannedProbe.nextPacketBatch(scenario.nowNs, packets));
      scenario.sendBatch();
    }
    // Without the heap budget, all 36,000 connections would still be tracked.
    assertThat(scenario.join.connections).hasSizeGreaterThan(36_000 - 15_000);
    assertThat(scenario.join.listOwners()).hasSize(36_003);
    assertThat(extractField(scenario.join.connections, "/host/name")).doesNotContain("host");
    assertThat(extractField(scenario.endRun(), "/pidcap/outcome")).endsWith("established");
  }

  @Test
  void fuzzedPayloadsDoNotAffectAttribution() throws Exception {
    String dns =
        new String(buildDnsMessage("a.example", "CNAME b.example.", "A 192.0.2.1"), ISO_8859_1);
    String[] validPayloads = {
      buildClientHello(),
      dns,
      "\0" + (char) dns.length() + dns,
      "GET / HTTP/1.1\r\nHost: a\r\n\r\n",
      "HTTP/1.1 100 \r\n\r\n",
      "220 a\r\n"
    };
    Random random = new Random(1);
    Scenario withAnalysis = new Scenario();
    JoinHarness withoutAnalysis = new JoinHarness(null, false);
    FakeProbe other = new FakeProbe("host");
    withoutAnalysis.sendRecords(other.nextSnapshot(), other.endEventStream(0));
    withAnalysis.join.analysisOptions.isDetectionEnabled = true;
    int rounds = 100 * Integer.parseInt(Objects.toString(System.getenv("FUZZ_SCALE"), "1"));
    for (int round = 0; round < rounds; round++) {
      List<CapturedPacket> packets = new ArrayList<>();
      for (int port = 0; port < 100; port++) {
        char[] payload = validPayloads[random.nextInt(validPayloads.length)].toCharArray();
        for (int changes = random.nextInt(4); changes > 0; changes--) {
          payload[random.nextInt(Math.min(payload.length, random.nextBoolean() ? 60 : 999))] =
              (char) (random.nextBoolean() ? random.nextInt(256) : 0xc0);
        }
        String text =
            new String(
                payload,
                0,
                random.nextInt(4) == 0 ? random.nextInt(payload.length) : payload.length);
        FiveTuple tuple = Frames.buildTuple(FiveTuple.TCP, 1, port, 2, 7);
        packets.add(
            withAnalysis.buildTcp(tuple, random.nextBoolean() ? SYN : SYN | ACK, round, 0, ""));
        packets.add(
            withAnalysis.buildTcp(
                tuple, random.nextInt(32) & ~SYN, round + 1, random.nextInt(99), text));
        packets.add(
            withAnalysis.buildUdp(
                Frames.buildTuple(FiveTuple.UDP, 1, port, 2, 7), text.getBytes(ISO_8859_1)));
      }
      var batch =
          withAnalysis.probe.nextPacketBatch(
              withAnalysis.nowNs, packets.toArray(CapturedPacket[]::new));
      withAnalysis.join.sendRecords(batch);
      withoutAnalysis.sendRecords(batch);
      assertThat(withAnalysis.join.attributions.get(0).getNames().getConnectionLog().getOmitted())
          .isZero();
      assertThat(JoinHarness.stripConnectionLog(withAnalysis.join.attributions.remove(0)))
          .isEqualTo(withoutAnalysis.attributions.remove(0));
      withAnalysis
          .join
          .connections
          .subList(
              Math.min(999, withAnalysis.join.connections.size()),
              withAnalysis.join.connections.size())
          .clear();
    }
    assertThat(extractField(withAnalysis.join.connections, "/network/protocol"))
        .contains("tls", "dns", "http");
    assertThat(withoutAnalysis.connections).isEmpty();
  }
}
