package pidcap.enricher.attribution;

import static org.assertj.core.api.Assertions.assertThat;
import static pidcap.enricher.model.Packet.ACK;
import static pidcap.enricher.model.Packet.RST;
import static pidcap.enricher.model.Packet.SYN;
import static pidcap.enricher.testing.FakeProbe.buildBinding;
import static pidcap.enricher.testing.FakeProbe.buildDatagramUse;
import static pidcap.enricher.testing.FakeProbe.buildExit;
import static pidcap.enricher.testing.FakeProbe.buildLoss;
import static pidcap.enricher.testing.FakeProbe.buildProcess;
import static pidcap.enricher.testing.FakeProbe.buildSocketClosed;
import static pidcap.enricher.testing.FakeProbe.buildStreamUse;
import static pidcap.enricher.testing.FakeProbe.buildTranslation;
import static pidcap.enricher.testing.FakeProbe.millisToNanos;
import static pidcap.enricher.testing.Frames.EGRESS;
import static pidcap.enricher.testing.Frames.FORWARDED;
import static pidcap.enricher.testing.Frames.buildTcp;
import static pidcap.enricher.testing.Frames.buildTuple;
import static pidcap.enricher.testing.Frames.buildUdp;
import static pidcap.v1.Claim.Role.ROLE_CONNECTION;
import static pidcap.v1.Claim.Role.ROLE_DELIVERY;
import static pidcap.v1.Claim.Role.ROLE_HANDSHAKE;

import java.util.ArrayList;
import java.util.List;
import java.util.Random;
import org.junit.jupiter.api.Test;
import pidcap.enricher.join.JoinHarness;
import pidcap.enricher.model.FiveTuple;
import pidcap.enricher.testing.FakeProbe;
import pidcap.enricher.testing.Frames.CapturedPacket;
import pidcap.v1.Fact;

/**
 * Attribution rules that are hard to trigger on a real kernel: long delays, wraparounds and races.
 */
class AttributionRulesTest {
  private static final FiveTuple STREAM = buildTuple(FiveTuple.TCP, 1, 80, 2, 4000);
  private static final FiveTuple DATAGRAM = buildTuple(FiveTuple.UDP, 1, 53, 2, 4000);
  private static final int CONTAINER = 99;

  private final List<Fact> events = new ArrayList<>();

  private void addEvents(Fact... added) {
    events.addAll(List.of(added));
  }

  private List<String> attributePackets(CapturedPacket... packets) throws Exception {
    FakeProbe probe = new FakeProbe("web");
    JoinHarness join = new JoinHarness();
    join.sendRecords(
        probe.nextSnapshot(buildProcess(7), buildProcess(8), buildProcess(9)),
        probe.nextEventBatch(0, events.toArray(Fact[]::new)));
    join.sendRecords(
        probe.endEventStream(0), probe.nextPacketBatch(0, packets), probe.endPacketStream(0));
    return join.listOwners();
  }

  private static CapturedPacket buildInbound(long timeNs, int flags, int sequence, int bytes) {
    return buildTcp(timeNs, STREAM.reversed(), flags, sequence, bytes);
  }

  private static CapturedPacket buildOutbound(long timeNs, int sequence, int bytes) {
    return buildTcp(timeNs, STREAM, ACK, sequence, bytes).withSender(1, 0);
  }

  @Test
  void closedConnectionLingersExceptForNewSyn() throws Exception {
    addEvents(
        buildStreamUse(1, 1, 1, 7, 0, 0),
        buildBinding(1, 1, ROLE_CONNECTION, STREAM),
        buildSocketClosed(millisToNanos(10), 1));
    assertThat(
            attributePackets(
                buildInbound(millisToNanos(20), SYN, 5, 0),
                buildTcp(millisToNanos(20), STREAM, RST | ACK, 0, 0).withSender(555, 0),
                buildInbound(millisToNanos(60_009), ACK, 5, 0),
                buildTcp(millisToNanos(60_009), STREAM, ACK, 5, 0).withSender(555, 0),
                buildInbound(millisToNanos(60_010), ACK, 5, 0)))
        .containsExactly("NO_SOCKET", "KERNEL", "p7", "p7", "NO_SOCKET");
  }

  @Test
  void dataBelongsToReaderWithinLookAhead() throws Exception {
    addEvents(
        buildStreamUse(1, 1, 1, 7, 0, 0),
        buildBinding(1, 1, ROLE_CONNECTION, STREAM),
        buildStreamUse(millisToNanos(2000), 1, 2, 8, 0, 100));
    assertThat(
            attributePackets(
                buildInbound(millisToNanos(999), ACK, 100, 10),
                buildInbound(millisToNanos(1000), ACK, 110, 10),
                buildInbound(millisToNanos(1000), ACK, 120, 0),
                buildInbound(millisToNanos(2000), ACK, 120, 0),
                buildInbound(millisToNanos(3000), ACK, 90, 10)))
        .containsExactly("p7", "p8", "p7", "p8", "p7");
  }

  @Test
  void handshakeBelongsToLiveListener() throws Exception {
    addEvents(
        buildStreamUse(1, 5, 1, 7, 0, 0),
        buildBinding(millisToNanos(10), 5, ROLE_HANDSHAKE, STREAM),
        buildBinding(millisToNanos(12), 1, ROLE_CONNECTION, STREAM, 0, 5),
        buildStreamUse(millisToNanos(20), 1, 1, 8, 0, 1));
    CapturedPacket[] packets = {
      buildInbound(millisToNanos(10), SYN, 0, 0),
      buildTcp(millisToNanos(10), STREAM, SYN | ACK, 0, 0).withSender(1, 0),
      buildInbound(millisToNanos(11), ACK, 1, 9),
      buildInbound(millisToNanos(21), ACK, 10, 0)
    };
    assertThat(attributePackets(packets)).containsExactly("p7", "p7", "p8", "p8");
    addEvents(buildExit(millisToNanos(5), 7));
    assertThat(attributePackets(packets)).containsOnly("p8");
  }

  @Test
  void writerSurvivesRetransmissionAndWraparound() throws Exception {
    for (int seed = 0; seed < 50; seed++) {
      Random random = new Random(seed);
      events.clear();
      List<CapturedPacket> packets = new ArrayList<>();
      List<String> expected = new ArrayList<>();
      int position = random.nextInt();
      String previous = null;
      addEvents(buildBinding(1, 1, ROLE_CONNECTION, STREAM));
      for (int useSequence = 1; useSequence <= 60; useSequence++) {
        int pid = 7 + random.nextInt(3);
        int bytes = random.nextInt(3) == 0 ? 0 : 20 + random.nextInt(1 << 28);
        addEvents(buildStreamUse(millisToNanos(useSequence), 1, useSequence, pid, position, 0));
        if (bytes > 0) {
          packets.add(
              buildOutbound(millisToNanos(useSequence), position + random.nextInt(bytes - 10), 10));
          expected.add("p" + pid);
          if (previous != null) {
            packets.addAll(
                List.of(
                    buildOutbound(millisToNanos(useSequence), position - 10, 10),
                    buildOutbound(millisToNanos(useSequence), position - 5, 10)));
            expected.addAll(List.of(previous, previous.equals("p" + pid) ? previous : "AMBIGUOUS"));
          }
          previous = "p" + pid;
        }
        position += bytes;
      }
      assertThat(attributePackets(packets.toArray(CapturedPacket[]::new)))
          .as("seed %d", seed)
          .isEqualTo(expected);
    }
  }

  @Test
  void useSequenceSurvivesReorderingAndWraparound() throws Exception {
    Fact afterWrap = buildDatagramUse(millisToNanos(2), 1, 1, 9, 0, 0);
    afterWrap =
        afterWrap.toBuilder().setUse(afterWrap.getUse().toBuilder().setFirst(false)).build();
    addEvents(
        buildDatagramUse(millisToNanos(1), 1, 65_534, 7, 0, 0),
        afterWrap,
        buildDatagramUse(millisToNanos(3), 1, 65_535, 8, 0, 0));
    assertThat(
            attributePackets(
                buildUdp(millisToNanos(4), DATAGRAM).withSender(1, 65_534),
                buildUdp(millisToNanos(4), DATAGRAM).withSender(1, 65_535),
                buildUdp(millisToNanos(4), DATAGRAM).withSender(1, 1),
                buildUdp(millisToNanos(4), DATAGRAM).withSender(1, 65_533)))
        .containsExactly("p7", "p8", "p9", "AMBIGUOUS");
  }

  @Test
  void lateTimestampDoesNotDelayNextUse() throws Exception {
    addEvents(
        buildDatagramUse(1, 1, 1, 7, 0, 0),
        buildDatagramUse(millisToNanos(9), 1, 2, 8, 0, 0),
        buildDatagramUse(millisToNanos(2), 1, 3, 9, 0, 0));
    assertThat(
            attributePackets(
                buildUdp(millisToNanos(3), DATAGRAM).withSender(1, 3),
                buildUdp(millisToNanos(10), DATAGRAM).withSender(1, 2)))
        .containsExactly("p9", "p8");
  }

  @Test
  void unnumberedDatagramRequiresSoleUser() throws Exception {
    addEvents(
        buildDatagramUse(1, 1, 1, 7, 0, 0), buildDatagramUse(millisToNanos(100), 1, 2, 8, 0, 0));
    assertThat(
            attributePackets(
                buildUdp(millisToNanos(50), DATAGRAM).withSender(1, 0),
                buildUdp(millisToNanos(3000), DATAGRAM).withSender(1, 0),
                buildUdp(millisToNanos(3100), DATAGRAM).withSender(1, 0)))
        .containsExactly("p7", "AMBIGUOUS", "p8");
  }

  @Test
  void datagramOwnerFollowsHandoverAndLease() throws Exception {
    addEvents(
        buildDatagramUse(1, 1, 1, 7, 0, 0),
        buildBinding(1, 1, ROLE_DELIVERY, DATAGRAM),
        buildDatagramUse(millisToNanos(50), 1, 2, 8, millisToNanos(10), millisToNanos(20)));
    FiveTuple inbound = DATAGRAM.reversed();
    assertThat(
            attributePackets(
                buildUdp(millisToNanos(9), inbound),
                buildUdp(millisToNanos(10), inbound),
                buildUdp(millisToNanos(20), inbound),
                buildUdp(millisToNanos(11_001), inbound)))
        .containsExactly("p7", "AMBIGUOUS", "p8", "NO_SOCKET");
  }

  @Test
  void lateReaderMakesDatagramsAmbiguous() throws Exception {
    addEvents(buildDatagramUse(1, 1, 1, 7, 0, 0), buildBinding(1, 1, ROLE_DELIVERY, DATAGRAM));
    addEvents(
        buildDatagramUse(millisToNanos(50), 1, 2, 8, millisToNanos(20), millisToNanos(20)),
        buildDatagramUse(millisToNanos(51), 1, 3, 9, millisToNanos(10), millisToNanos(30)));
    FiveTuple inbound = DATAGRAM.reversed();
    assertThat(
            attributePackets(
                buildUdp(millisToNanos(9), inbound),
                buildUdp(millisToNanos(15), inbound),
                buildUdp(millisToNanos(25), inbound),
                buildUdp(millisToNanos(30), inbound)))
        .containsExactly("p7", "AMBIGUOUS", "AMBIGUOUS", "p9");
  }

  @Test
  void sameTupleInTwoNamespacesIsAmbiguous() throws Exception {
    addEvents(
        buildStreamUse(1, 1, 1, 7, 0, 0),
        buildBinding(1, 1, ROLE_CONNECTION, STREAM, CONTAINER, 0));
    addEvents(
        buildStreamUse(millisToNanos(10), 2, 1, 8, 0, 0),
        buildBinding(millisToNanos(10), 2, ROLE_CONNECTION, STREAM, CONTAINER + 1, 0),
        buildSocketClosed(millisToNanos(30), 1));
    assertThat(
            attributePackets(
                buildInbound(millisToNanos(5), ACK, 0, 0),
                buildInbound(millisToNanos(20), ACK, 0, 0),
                buildInbound(millisToNanos(40), ACK, 0, 0)))
        .containsExactly("p7", "AMBIGUOUS", "p8");
  }

  @Test
  void spoofedSourceHasNoSender() throws Exception {
    addEvents(
        buildStreamUse(1, 1, 1, 7, 0, 0),
        buildBinding(1, 1, ROLE_CONNECTION, STREAM, CONTAINER, 0));
    assertThat(
            attributePackets(
                buildTcp(millisToNanos(1), STREAM, ACK, 0, 0),
                buildTcp(millisToNanos(1), STREAM, ACK, 0, 9),
                buildTcp(millisToNanos(1), STREAM, ACK, 0, 9).withFlags(EGRESS)))
        .containsExactly("NO_SOCKET", "NO_SOCKET", "KERNEL");
  }

  @Test
  void natTupleMovesFromContainerToHost() throws Exception {
    FiveTuple inner = buildTuple(FiveTuple.TCP, 50, 80, 2, 4000);
    addEvents(
        buildStreamUse(1, 2, 1, 7, 0, 0),
        buildBinding(1, 2, ROLE_CONNECTION, inner, CONTAINER, 0),
        buildTranslation(2, inner, STREAM.reversed()),
        buildSocketClosed(millisToNanos(10), 2));
    addEvents(
        buildStreamUse(millisToNanos(20), 1, 1, 8, 0, 0),
        buildBinding(millisToNanos(20), 1, ROLE_CONNECTION, STREAM));
    assertThat(
            attributePackets(
                buildTcp(millisToNanos(1), STREAM, ACK, 0, 9).withFlags(FORWARDED),
                buildInbound(millisToNanos(2), ACK, 0, 9),
                buildInbound(millisToNanos(21), ACK, 0, 9)))
        .containsExactly("p7", "p7", "p8");
  }

  @Test
  void leaseLossAffectsOnlyLeasesInItsInterval() throws Exception {
    addEvents(
        buildStreamUse(1, 1, 1, 7, 0, 0),
        buildBinding(1, 1, ROLE_CONNECTION, STREAM),
        buildDatagramUse(1, 2, 1, 8, 0, 0),
        buildBinding(1, 2, ROLE_DELIVERY, DATAGRAM));
    addEvents(buildLoss(millisToNanos(100), millisToNanos(200), true));
    assertThat(
            attributePackets(
                buildInbound(millisToNanos(150), ACK, 0, 9),
                buildUdp(millisToNanos(150), DATAGRAM).withSender(2, 1),
                buildUdp(millisToNanos(150), DATAGRAM.reversed()),
                buildUdp(millisToNanos(201), DATAGRAM.reversed())))
        .containsExactly("p7", "p8", "EVENTS_LOST", "p8");
  }
}
