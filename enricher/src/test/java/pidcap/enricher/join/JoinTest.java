package pidcap.enricher.join;

import static org.assertj.core.api.Assertions.assertThat;
import static pidcap.enricher.testing.FakeProbe.buildDatagramUse;
import static pidcap.enricher.testing.FakeProbe.buildExit;
import static pidcap.enricher.testing.FakeProbe.buildLoss;
import static pidcap.enricher.testing.FakeProbe.buildProcess;
import static pidcap.enricher.testing.FakeProbe.buildSocketClosed;
import static pidcap.enricher.testing.FakeProbe.millisToNanos;
import static pidcap.enricher.testing.Frames.buildFragment;
import static pidcap.enricher.testing.Frames.buildUdp;

import com.google.protobuf.ByteString;
import com.google.protobuf.Message;
import java.time.Duration;
import java.util.List;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import pidcap.enricher.model.FiveTuple;
import pidcap.enricher.testing.FakeProbe;
import pidcap.enricher.testing.Frames;
import pidcap.enricher.testing.Frames.CapturedPacket;
import pidcap.v1.Attribution;
import pidcap.v1.Fact;
import pidcap.v1.PacketBatch;
import pidcap.v1.PacketCounts;
import pidcap.v1.ProcessBatch;
import pidcap.v1.ProcessHistory;

/** Checks when the join releases batches, times out and clears its state. */
class JoinTest {
  private static final FiveTuple OUTBOUND = Frames.buildTuple(FiveTuple.UDP, 1, 53, 2, 4000);
  private static final FiveTuple INBOUND = OUTBOUND.reversed();

  private final FakeProbe probe = new FakeProbe("web");
  private JoinHarness join;

  @BeforeEach
  void createHarness() throws Exception {
    join = new JoinHarness();
  }

  private static Fact[] buildReceiver(long timeNs, int pid) {
    return FakeProbe.buildReceiverEvents(timeNs, pid, OUTBOUND);
  }

  @Test
  void packetsWaitForLookAhead() throws Exception {
    join.sendRecords(
        probe.nextPacketBatch(millisToNanos(200), buildUdp(millisToNanos(100), INBOUND)),
        probe.nextSnapshot(),
        probe.nextEventBatch(millisToNanos(1200), buildReceiver(millisToNanos(100), 7)));
    assertThat(join.attributions).isEmpty();
    join.sendRecords(probe.nextEventBatch(millisToNanos(1201)));
    assertThat(join.listOwners()).containsExactly("p7");
  }

  @Test
  void eventsAreRetainedForLatePackets() throws Exception {
    join.sendRecords(
        probe.nextSnapshot(),
        probe.nextEventBatch(millisToNanos(200), buildReceiver(millisToNanos(100), 7)),
        probe.nextEventBatch(millisToNanos(900_000), buildSocketClosed(millisToNanos(300), 7)),
        probe.nextSnapshot());
    join.sendRecords(
        probe.nextPacketBatch(
            millisToNanos(500),
            buildUdp(millisToNanos(100), INBOUND),
            buildUdp(millisToNanos(400), INBOUND)));
    assertThat(join.listOwners()).containsExactly("p7", "NO_SOCKET");
  }

  @Test
  void endOfEventsReleasesAllBatches() throws Exception {
    join.sendRecords(
        probe.nextSnapshot(buildReceiver(0, 7)),
        probe.nextPacketBatch(millisToNanos(200), buildUdp(millisToNanos(100), INBOUND)),
        probe.endEventStream(millisToNanos(200)));
    assertThat(join.listOwners()).containsExactly("p7");
  }

  @Test
  void ignoresDuplicateRecords() throws Exception {
    Message[] records = {
      probe.nextSnapshot(buildReceiver(0, 7)),
      probe.nextPacketBatch(millisToNanos(200), buildUdp(millisToNanos(100), INBOUND)),
      probe.nextEventBatch(millisToNanos(2000))
    };
    join.sendRecords(records[0], records[1], records[1]);
    join.sendRecords(records);
    join.sendRecords(records);
    assertThat(join.listOwners()).containsExactly("p7");
  }

  @Test
  void hostsAdvanceIndependently() throws Exception {
    FakeProbe stalled = new FakeProbe("stalled");
    FakeProbe ahead = new FakeProbe("ahead");
    join.sendRecords(
        stalled.nextPacketBatch(millisToNanos(200), buildUdp(millisToNanos(100), INBOUND)),
        ahead.nextSnapshot(),
        ahead.nextEventBatch(Duration.ofDays(7).toNanos()));
    join.sendRecords(
        probe.nextSnapshot(),
        probe.nextPacketBatch(millisToNanos(200), buildUdp(millisToNanos(100), INBOUND)),
        probe.nextEventBatch(millisToNanos(2000), buildReceiver(millisToNanos(100), 7)));
    assertThat(join.listOwners()).containsExactly("p7");
  }

  @Test
  void missingEventsTimeOutAndReleaseBatches() throws Exception {
    join.sendRecords(
        probe.nextSnapshot(buildReceiver(0, 7)), probe.nextEventBatch(millisToNanos(1500)));
    join.sendRecords(
        probe.nextPacketBatch(
            millisToNanos(2000),
            buildUdp(millisToNanos(100), INBOUND),
            buildUdp(millisToNanos(1400), OUTBOUND).withSender(7, 1),
            buildUdp(millisToNanos(1400), INBOUND),
            buildUdp(millisToNanos(1600), OUTBOUND).withSender(7, 1)));
    join.triggerTimeout();
    join.advanceTime(AttributionFunction.IDLE_TIMEOUT);
    assertThat(join.attributions).isEmpty();

    // Events after the timeout marker are not used, even if they are read before the packets are
    // released.
    join.sendRecords(join.timeoutMarkers.get(0), probe.nextEventBatch(millisToNanos(9000)));
    assertThat(join.listOwners()).containsExactly("p7", "p7", "EVENTS_LOST", "EVENTS_LOST");
    assertThat(join.attributions).extracting(Attribution::hasCut).containsExactly(false, true);
    join.sendRecords(
        probe.nextPacketBatch(millisToNanos(3000), buildUdp(millisToNanos(2500), INBOUND)));
    assertThat(join.listOwners()).hasSize(5).endsWith("p7");
  }

  @Test
  void replayTimesOutIdleRunAtEndOfInput() throws Exception {
    for (long replayEndMs : new long[] {29_000, 31_000}) {
      JoinHarness replay = new JoinHarness(replayEndMs);
      FakeProbe replayedProbe = new FakeProbe("web");
      replay.sendRecords(
          replayedProbe.nextSnapshot(),
          replayedProbe.nextPacketBatch(millisToNanos(200), buildUdp(millisToNanos(100), INBOUND)));
      replay.advanceTime(AttributionFunction.EVENTS_TIMEOUT);
      replay.sendFinalWatermark();
      assertThat(replay.attributions).isEmpty();
      replay.endInput();
      assertThat(replay.attributions).hasSize(replayEndMs > 30_000 ? 2 : 0);
      assertThat(replay.timeoutMarkers).isEmpty();
    }
  }

  @Test
  void kafkaOutageLosesNoAttribution() throws Exception {
    join.sendRecords(
        probe.nextSnapshot(buildReceiver(0, 7)),
        probe.nextPacketBatch(millisToNanos(200), buildUdp(millisToNanos(100), INBOUND)));
    for (int round = 0; round < 100; round++) {
      join.advanceTime(AttributionFunction.IDLE_TIMEOUT);
    }
    join.sendRecords(join.timeoutMarkers.toArray(Message[]::new));
    join.advanceTime(AttributionFunction.IDLE_TIMEOUT.minusSeconds(1));
    assertThat(join.timeoutMarkers).allMatch(PacketBatch.class::isInstance);
    join.sendRecords(probe.nextEventBatch(millisToNanos(2000)));
    assertThat(join.listOwners()).containsExactly("p7");
  }

  @Test
  void activeProbeGetsTheEventsTimeout() throws Exception {
    Duration elapsed = Duration.ZERO;
    while (join.timeoutMarkers.isEmpty()) {
      join.sendRecords(
          probe.nextPacketBatch(elapsed.toNanos() + 2, buildUdp(elapsed.toNanos() + 1, INBOUND)));
      join.advanceTime(Duration.ofSeconds(5));
      elapsed = elapsed.plusSeconds(5);
    }
    assertThat(elapsed.toMinutes()).isEqualTo(AttributionFunction.EVENTS_TIMEOUT.toMinutes());
    join.sendRecords(join.timeoutMarkers.get(0));
    assertThat(join.listOwners()).isNotEmpty().containsOnly("EVENTS_LOST");
  }

  @Test
  void historyListsLiveProcessesAndAncestors() throws Exception {
    Fact.Builder child = buildProcess(8).toBuilder().setTimeNs(millisToNanos(1500));
    child.getProcessBuilder().setParentId(7);
    join.sendRecords(
        probe.nextSnapshot(buildProcess(7), buildProcess(9)),
        probe.nextPacketBatch(millisToNanos(1000)));
    join.sendRecords(
        probe.nextEventBatch(
            millisToNanos(3000),
            child.build(),
            buildExit(millisToNanos(1600), 7),
            buildExit(millisToNanos(1700), 9)));
    join.checkpointAndRestore();
    join.sendRecords(
        probe.nextPacketBatch(millisToNanos(2000)),
        probe.nextPacketBatch(millisToNanos(61_000)),
        probe.nextEventBatch(millisToNanos(90_000)));
    List<ProcessHistory> histories =
        join.attributions.stream().map(attribution -> attribution.getNames().getHistory()).toList();
    assertThat(histories)
        .extracting(history -> formatPids(history.getStandingList()))
        .containsExactly("[]", "[]", "[8, 7, -7]");
    assertThat(histories)
        .extracting(history -> formatPids(history.getNewsList()))
        .containsExactly("[7, 9]", "[8, -7, -9]", "[]");
  }

  /** Formats the PIDs of {@code events}, with an exit as a negative number. */
  private static String formatPids(List<Fact> events) {
    return events.stream()
        .map(event -> event.getProcess().getPid() - event.getExit().getPid())
        .toList()
        .toString();
  }

  @Test
  void restoreResetsIdleTimeout() throws Exception {
    join.sendRecords(
        probe.nextPacketBatch(millisToNanos(200), buildUdp(millisToNanos(100), INBOUND)));
    join.advanceTime(AttributionFunction.IDLE_TIMEOUT.minusSeconds(1));
    join.checkpointAndRestore();
    join.advanceTime(Duration.ofSeconds(2));
    assertThat(join.timeoutMarkers).isEmpty();
    join.advanceTime(AttributionFunction.IDLE_TIMEOUT);
    assertThat(join.timeoutMarkers).hasSize(1);
  }

  @Test
  void eventLossLastsUntilNextSnapshot() throws Exception {
    for (boolean declared : new boolean[] {true, false}) {
      FakeProbe lossy = new FakeProbe("declared-" + declared);
      join.sendRecords(
          lossy.nextSnapshot(buildReceiver(0, 7)), lossy.nextEventBatch(millisToNanos(2000)));
      ProcessBatch loss =
          lossy.nextEventBatch(
              millisToNanos(3000), buildLoss(millisToNanos(2000), millisToNanos(2500), false));
      join.sendRecords(
          declared ? loss : lossy.nextEventBatch(millisToNanos(3000)),
          lossy.nextSnapshot(buildReceiver(0, 7)),
          lossy.nextEventBatch(millisToNanos(9000)));
      join.sendRecords(
          lossy.nextPacketBatch(
              millisToNanos(4000),
              buildUdp(millisToNanos(500), INBOUND),
              buildUdp(millisToNanos(1500), INBOUND),
              buildUdp(millisToNanos(2800), INBOUND),
              buildUdp(millisToNanos(3000), INBOUND)));
      assertThat(join.listOwners()).endsWith("p7", "EVENTS_LOST", "EVENTS_LOST", "p7");
    }
  }

  @Test
  void packetsBeforeFirstSnapshotHaveNoOwner() throws Exception {
    probe.nextSnapshot();
    join.sendRecords(
        probe.nextEventBatch(millisToNanos(2000), buildReceiver(millisToNanos(100), 7)),
        probe.nextPacketBatch(millisToNanos(200), buildUdp(millisToNanos(100), INBOUND)));
    assertThat(join.listOwners()).containsExactly("EVENTS_LOST");
  }

  @Test
  void matchesFragmentsAcrossBatchesAndRestores() throws Exception {
    join.sendRecords(
        probe.nextSnapshot(buildReceiver(0, 7)), probe.nextEventBatch(millisToNanos(9000)));
    join.sendRecords(
        probe.nextPacketBatch(
            millisToNanos(100),
            buildFragment(millisToNanos(99), INBOUND, 1, true),
            buildFragment(millisToNanos(99), INBOUND, 2, false)));
    join.sendRecords(
        probe.nextPacketBatch(
            millisToNanos(200),
            buildFragment(millisToNanos(101), INBOUND, 1, false),
            buildFragment(millisToNanos(101), INBOUND, 2, true),
            buildFragment(millisToNanos(102), INBOUND, 3, false)));
    join.sendRecords(probe.nextPacketBatch(millisToNanos(1150)));
    assertThat(join.listOwners()).hasSize(2);
    join.checkpointAndRestore();
    join.sendRecords(probe.nextPacketBatch(millisToNanos(2000)));
    assertThat(join.listOwners()).containsExactly("p7", "p7", "p7", "p7", "NO_SOCKET");
  }

  @Test
  void reportsProbeLossOnceDespiteMissingBatch() throws Exception {
    join.sendRecords(probe.endEventStream(0));
    for (long lost : new long[] {0, 5, 9, 9, 9}) {
      PacketBatch batch =
          probe.nextPacketBatch(0).toBuilder()
              .setCounts(PacketCounts.newBuilder().setLostRingFull(lost))
              .build();
      if (lost != 5) {
        join.sendRecords(batch);
      }
    }
    assertThat(join.attributions)
        .extracting(attribution -> attribution.getNames().getLost())
        .containsExactly(0L, 9L, 0L, 0L);
  }

  @Test
  void hugeCommandLinesFitInOneRecord() throws Exception {
    join.sendRecords(probe.nextSnapshot());
    CapturedPacket[] packets = new CapturedPacket[100];
    for (int index = 0; index < packets.length; index++) {
      Fact.Builder processEvent = buildProcess(2 + index).toBuilder();
      processEvent.getProcessBuilder().addArguments(ByteString.copyFrom(new byte[1 << 20]));
      join.sendRecords(
          probe.nextEventBatch(
              0, processEvent.build(), buildDatagramUse(1, 2 + index, 1, 2 + index, 0, 0)));
      packets[index] = buildUdp(5, OUTBOUND).withSender(2 + index, 1);
    }
    join.sendRecords(probe.nextPacketBatch(9, packets), probe.endEventStream(9));
    assertThat(join.attributions.get(0).getSerializedSize()).isLessThan(64 << 20);
    assertThat(join.listOwners()).hasSize(100).endsWith("p101");
  }

  @Test
  void clearsStateOfEndedAndIdleRuns() throws Exception {
    FakeProbe idle = new FakeProbe("idle");
    join.sendRecords(
        probe.nextSnapshot(buildReceiver(0, 7)),
        probe.nextPacketBatch(millisToNanos(200), buildUdp(millisToNanos(100), INBOUND)),
        probe.endPacketStream(millisToNanos(300)),
        probe.endEventStream(millisToNanos(300)));
    join.sendRecords(
        idle.nextSnapshot(),
        idle.nextPacketBatch(
            millisToNanos(200), buildFragment(millisToNanos(100), INBOUND, 1, true)),
        new FakeProbe("events-only").nextSnapshot());
    join.triggerTimeout();
    join.triggerTimeout();
    join.advanceTime(AttributionFunction.IDLE_TIMEOUT);
    assertThat(join.timeoutMarkers).isEmpty();
    assertThat(join.isStateEmpty()).isFalse();
    join.advanceTime(AttributionFunction.STATE_RETENTION);
    assertThat(join.isStateEmpty()).isTrue();
  }

  @Test
  void stateStaysBoundedInLongRun() throws Exception {
    long earlyBytes = 0;
    join.sendRecords(probe.nextSnapshot());
    for (int second = 1; second <= 1000; second++) {
      long nowNs = millisToNanos(1000L * second);
      join.sendRecords(
          probe.nextEventBatch(nowNs, buildReceiver(nowNs - 1, 1000 + second)),
          probe.nextPacketBatch(nowNs, buildFragment(nowNs - 1, INBOUND, second, true)));
      if (second % 10 == 0) {
        join.sendRecords(probe.nextSnapshot());
      }
      earlyBytes = second == 100 ? join.measureCheckpointBytes() : earlyBytes;
    }
    assertThat(join.measureCheckpointBytes()).isLessThan(earlyBytes + earlyBytes / 10);
  }
}
