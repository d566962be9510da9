package pidcap.enricher.analysis;

import static org.assertj.core.api.Assertions.assertThat;
import static pidcap.enricher.testing.FakeProbe.millisToNanos;

import java.nio.ByteBuffer;
import java.util.List;
import java.util.function.IntFunction;
import java.util.stream.IntStream;
import org.junit.jupiter.api.Test;
import pidcap.enricher.join.JoinHarness;
import pidcap.enricher.model.FiveTuple;
import pidcap.enricher.model.Time;
import pidcap.enricher.testing.FakeProbe;
import pidcap.enricher.testing.Frames;
import pidcap.enricher.testing.Frames.CapturedPacket;

/** Detector cases that real senders in the pipeline tests cannot produce. */
class CovertChannelDetectorTest {
  private static final int TOS_OFFSET = 15;
  private static final int TTL_OFFSET = 22;

  /** A probe run in which one process sends a UDP packet each millisecond. */
  private static final class Scenario {
    final JoinHarness join = new JoinHarness();
    final FakeProbe probe = new FakeProbe("host");
    long nowNs = millisToNanos(1);

    Scenario() throws Exception {
      join.analysisOptions.isDetectionEnabled = true;
      join.sendRecords(
          probe.nextSnapshot(FakeProbe.buildReceiverEvents(0, 7, buildFlow(0, 0))),
          probe.endEventStream(0));
    }

    CapturedPacket buildPacket(FiveTuple flow, int ttl, int id) {
      CapturedPacket packet =
          new CapturedPacket(nowNs += millisToNanos(1), Frames.buildUdp(0, flow).frame)
              .withSender(7, 1);
      ByteBuffer.wrap(packet.frame).putChar(18, (char) id).put(TTL_OFFSET, (byte) ttl);
      return packet;
    }

    CapturedPacket buildPacketWithDscp(FiveTuple flow, int dscp) {
      CapturedPacket packet = buildPacket(flow, 64, 0);
      packet.frame[TOS_OFFSET] = (byte) (dscp << 2);
      return packet;
    }

    Scenario sendBatch(int count, IntFunction<CapturedPacket> packetFactory) throws Exception {
      CapturedPacket[] packets =
          IntStream.range(0, count).mapToObj(packetFactory).toArray(CapturedPacket[]::new);
      join.sendRecords(probe.nextPacketBatch(nowNs, packets));
      return this;
    }

    Scenario advanceSeconds(long seconds) throws Exception {
      nowNs += seconds * Time.SECOND;
      join.sendRecords(probe.nextPacketBatch(nowNs));
      return this;
    }

    List<String> extractAlertField(String pointer) {
      return join.alerts.stream().map(alert -> alert.at(pointer).asText()).toList();
    }
  }

  private static FiveTuple buildFlow(int peer, int port) {
    return Frames.buildTuple(FiveTuple.UDP, 1, 1000 + port, 2 + peer, 9);
  }

  @Test
  void detectsMultiFlowChannelAcrossRestores() throws Exception {
    Scenario scenario = new Scenario();
    for (int number = 0; number < 30; number++) {
      int port = number;
      scenario.sendBatch(
          20,
          peer -> scenario.buildPacket(buildFlow(peer, port), 64 + (peer == 5 ? port % 2 : 0), 0));
      scenario.advanceSeconds(100).join.checkpointAndRestore();
    }
    assertThat(scenario.extractAlertField("/destination/ip")).containsExactly("10.0.0.7");
    assertThat(scenario.extractAlertField("/pidcap/field")).containsExactly("ipv4.ttl");
  }

  @Test
  void allowsFourDscpValuesButNotFive() throws Exception {
    Scenario scenario = new Scenario();
    scenario.sendBatch(
        500, index -> scenario.buildPacketWithDscp(buildFlow(0, index), 1 + index % 4));
    assertThat(scenario.join.alerts).isEmpty();
    scenario.sendBatch(
        50, index -> scenario.buildPacketWithDscp(buildFlow(0, 500 + index), 1 + index % 5));
    assertThat(scenario.extractAlertField("/pidcap/field")).containsExactly("ipv4.tos");
  }

  @Test
  void sharedIdCounterRaisesNoAlert() throws Exception {
    Scenario scenario = new Scenario();
    for (int round = 0; round < 40; round++) {
      int firstId = 1 + 1000 * round;
      scenario
          .sendBatch(
              1000,
              index -> scenario.buildPacket(buildFlow(0, index == 0 ? 0 : 1), 64, firstId + index))
          .join
          .checkpointAndRestore();
    }
    assertThat(scenario.join.alerts).isEmpty();
    scenario.sendBatch(100, index -> scenario.buildPacket(buildFlow(0, 0), 64, index * 7919));
    assertThat(scenario.extractAlertField("/pidcap/field")).containsExactly("ipv4.id");
  }

  @Test
  void ordinaryPeersLeaveNoState() throws Exception {
    Scenario scenario = new Scenario();
    long initialBytes =
        scenario
            .sendBatch(1, index -> scenario.buildPacket(buildFlow(0, 0), 64, 1))
            .advanceSeconds(70)
            .join
            .measureCheckpointBytes();
    scenario
        .sendBatch(3000, peer -> scenario.buildPacket(buildFlow(peer, 0), 64, 1))
        .advanceSeconds(70);
    assertThat(scenario.join.measureCheckpointBytes()).isLessThan(initialBytes + 100);
  }

  @Test
  void countsRateLimitedAlerts() throws Exception {
    Scenario scenario = new Scenario().advanceSeconds(20);
    scenario.sendBatch(
        4000, index -> scenario.buildPacket(buildFlow(index % 160, 0), 64 + index / 160 % 2, 0));
    long omitted =
        scenario.join.alerts.stream()
            .mapToLong(alert -> alert.at("/pidcap/omitted").asLong())
            .sum();
    assertThat(omitted).isPositive();
    assertThat(scenario.extractAlertField("/event/kind"))
        .filteredOn("alert"::equals)
        .hasSize(160 - (int) omitted);
  }
}
