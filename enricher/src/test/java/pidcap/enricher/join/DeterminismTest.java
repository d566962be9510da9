package pidcap.enricher.join;

import static org.assertj.core.api.Assertions.assertThat;
import static pidcap.enricher.testing.FakeProbe.buildBinding;
import static pidcap.enricher.testing.FakeProbe.buildExit;
import static pidcap.enricher.testing.FakeProbe.buildReceiverEvents;
import static pidcap.enricher.testing.FakeProbe.buildSocketClosed;
import static pidcap.enricher.testing.FakeProbe.millisToNanos;
import static pidcap.enricher.testing.Frames.buildFragment;
import static pidcap.enricher.testing.Frames.buildUdp;
import static pidcap.v1.Claim.Role.ROLE_DELIVERY;

import com.google.protobuf.Message;
import java.util.ArrayList;
import java.util.List;
import java.util.Random;
import org.junit.jupiter.api.Test;
import pidcap.enricher.model.FiveTuple;
import pidcap.enricher.model.Time;
import pidcap.enricher.testing.FakeProbe;
import pidcap.enricher.testing.Frames;
import pidcap.enricher.testing.Frames.CapturedPacket;
import pidcap.v1.Attribution;
import pidcap.v1.Fact;

/** Checks that the output depends only on the records in the two topics. */
class DeterminismTest {
  private static final FiveTuple OUTBOUND = Frames.buildTuple(FiveTuple.UDP, 1, 53, 2, 4000);
  private static final FiveTuple INBOUND = OUTBOUND.reversed();

  /**
   * A run's records. {@code expectedOwners} is valid only without timeout markers and fragments.
   */
  private record Scenario(
      List<Message> eventBatches, List<Message> packetBatches, List<String> expectedOwners) {
    JoinHarness joinInOrder(int firstEventBatch, int firstPacketBatch) throws Exception {
      JoinHarness join = new JoinHarness();
      join.sendRecords(
          eventBatches.subList(firstEventBatch, eventBatches.size()).toArray(Message[]::new));
      join.sendRecords(
          packetBatches.subList(firstPacketBatch, packetBatches.size()).toArray(Message[]::new));
      return join;
    }

    JoinHarness joinShuffled(Random random, boolean hasDuplicates) throws Exception {
      JoinHarness join = new JoinHarness();
      List<List<Message>> streams = List.of(eventBatches, packetBatches);
      int[] next = {0, 0};
      double eventProbability = random.nextDouble(0.1, 0.9);
      while (next[0] < eventBatches.size() || next[1] < packetBatches.size()) {
        int stream = random.nextDouble() < eventProbability ? 0 : 1;
        if (next[stream] < streams.get(stream).size()) {
          join.sendRecords(streams.get(stream).get(next[stream]++));
          next[stream] -= hasDuplicates && random.nextInt(10) == 0 ? Math.min(next[stream], 3) : 0;
        }
        if (random.nextInt(40) == 0) {
          join.checkpointAndRestore();
        }
      }
      return join;
    }
  }

  @Test
  void ownersAreCorrectForAnyInterleaving() throws Exception {
    for (int seed = 0; seed < 25; seed++) {
      Random random = new Random(seed);
      Scenario scenario = generateScenario(random, false);
      JoinHarness ordered = scenario.joinInOrder(0, 0);
      assertThat(ordered.listOwners()).as("seed %d", seed).isEqualTo(scenario.expectedOwners());
      JoinHarness shuffled = scenario.joinShuffled(random, true);
      assertThat(shuffled.attributions).as("seed %d", seed).isEqualTo(ordered.attributions);
      assertThat(shuffled.connections)
          .as("seed %d", seed)
          .isNotEmpty()
          .isEqualTo(ordered.connections);
    }
  }

  @Test
  void markersAndFragmentsIgnoreInterleaving() throws Exception {
    for (int seed = 0; seed < 40; seed++) {
      Random random = new Random(seed);
      Scenario scenario = generateScenario(random, true);
      assertThat(scenario.joinShuffled(random, false).attributions)
          .as("seed %d", seed)
          .isEqualTo(scenario.joinInOrder(0, 0).attributions);
    }
  }

  @Test
  void truncatedTopicsRecoverAtNextSnapshot() throws Exception {
    int comparedCount = 0;
    for (int seed = 0; seed < 40; seed++) {
      Random random = new Random(seed);
      Scenario scenario = generateScenario(random, true);
      List<Attribution> complete =
          scenario.joinInOrder(0, 0).attributions.stream()
              .map(JoinHarness::stripConnectionLog)
              .toList();
      List<Attribution> truncated =
          scenario.joinInOrder(random.nextInt(1, 20), random.nextInt(20)).attributions;
      long recoveredNs =
          truncated.stream()
              .filter(candidate -> candidate.hasNames() && !candidate.getNames().getLacksSnapshot())
              .mapToLong(
                  candidate -> candidate.getHeader().getCompleteBeforeNs() + millisToNanos(3000))
              .findFirst()
              .orElse(Time.NEVER);
      for (Attribution attribution : truncated) {
        if (attribution.getHeader().getCompleteBeforeNs() > recoveredNs) {
          assertThat(complete)
              .as("seed %d", seed)
              .contains(JoinHarness.stripConnectionLog(attribution));
          comparedCount++;
        }
      }
    }
    assertThat(comparedCount).isGreaterThan(500);
  }

  /** Generates a run in which successive sockets bind one tuple, with gaps and snapshots. */
  private static Scenario generateScenario(Random random, boolean hasMarkersAndFragments) {
    Scenario scenario = new Scenario(new ArrayList<>(), new ArrayList<>(), new ArrayList<>());
    FakeProbe probe = new FakeProbe("random");
    scenario.eventBatches().add(probe.nextSnapshot());
    int ownerPid = 0;
    long nowNs = 0;
    for (int step = 2; step < 60; step++) {
      List<Fact> events = new ArrayList<>();
      if (ownerPid != 0 && random.nextInt(3) == 0) {
        events.addAll(List.of(buildSocketClosed(++nowNs, ownerPid), buildExit(++nowNs, ownerPid)));
        ownerPid = 0;
      }
      if (ownerPid == 0 && random.nextBoolean()) {
        ownerPid = step;
        events.addAll(List.of(buildReceiverEvents(++nowNs, ownerPid, OUTBOUND)));
      } else if (ownerPid != 0) {
        events.add(buildBinding(++nowNs, ownerPid, ROLE_DELIVERY, OUTBOUND));
      }
      CapturedPacket[] captured = new CapturedPacket[random.nextInt(4)];
      for (int index = 0; index < captured.length; index++) {
        if (hasMarkersAndFragments && random.nextBoolean()) {
          captured[index] =
              buildFragment(++nowNs, INBOUND, random.nextInt(3), random.nextBoolean());
        } else if (ownerPid != 0 && random.nextBoolean()) {
          captured[index] = buildUdp(++nowNs, OUTBOUND).withSender(ownerPid, 1);
        } else {
          captured[index] = buildUdp(++nowNs, INBOUND);
        }
        scenario.expectedOwners().add(ownerPid == 0 ? "NO_SOCKET" : "p" + ownerPid);
      }
      nowNs += millisToNanos(random.nextInt(1, 700));
      scenario.packetBatches().add(probe.nextPacketBatch(nowNs, captured));
      scenario.eventBatches().add(probe.nextEventBatch(nowNs, events.toArray(Fact[]::new)));
      if (random.nextInt(8) == 0) {
        scenario
            .eventBatches()
            .add(
                ownerPid == 0
                    ? probe.nextSnapshot()
                    : probe.nextSnapshot(buildReceiverEvents(nowNs - 1, ownerPid, OUTBOUND)));
      }
      if (hasMarkersAndFragments && random.nextInt(8) == 0) {
        scenario.packetBatches().add(probe.buildPacketTimeoutMarker(random.nextInt(2)));
      }
      if (hasMarkersAndFragments && random.nextInt(8) == 0) {
        scenario.eventBatches().add(probe.buildEventTimeoutMarker(random.nextInt(8)));
      }
    }
    scenario.packetBatches().add(probe.endPacketStream(nowNs));
    scenario.eventBatches().add(probe.endEventStream(nowNs));
    return scenario;
  }
}
