package pidcap.enricher.analysis;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import pidcap.enricher.model.Packet;
import pidcap.enricher.model.Time;
import pidcap.state.StoredGap;
import pidcap.state.StoredTcpDirection;
import pidcap.v1.RoundTrip;

/**
 * Tracks retransmissions, reordering and round-trip times (RTT) in one direction of a TCP
 * connection. Sequence numbers wrap, so they are compared by subtraction.
 */
final class TcpDirectionState {
  private static final int GAPS_MAX = 8;
  private static final int PENDING_SEGMENTS_MAX = 64;

  /** A range of sequence numbers that later segments have skipped. {@code end} is exclusive. */
  private record Gap(int start, int end, long sinceNs) {}

  long retransmissionCount;
  long reorderedCount;

  /** The number of consecutive retransmissions up to the latest segment. */
  int consecutiveRetransmissions;

  private boolean hasStarted;
  private int nextSequence;
  private List<Gap> gaps = List.of();

  // Unacknowledged segments that are being timed, oldest first.
  private int[] pendingEndSequences = new int[2];
  private long[] pendingSentNs = new long[2];
  private int pendingCount;

  private long rttSampleCount;
  private long rttMinNs = Time.NEVER;
  private long rttSumNs;
  private long rttLatestNs;
  private long rttVariationSumNs;

  TcpDirectionState() {}

  TcpDirectionState(StoredTcpDirection stored) {
    retransmissionCount = stored.getRetransmissionCount();
    reorderedCount = stored.getReorderedCount();
    consecutiveRetransmissions = stored.getConsecutiveRetransmissions();
    hasStarted = stored.getHasStarted();
    nextSequence = stored.getNextSequence();
    rttSampleCount = stored.getRttSampleCount();
    rttMinNs = stored.getRttMinNs();
    rttSumNs = stored.getRttSumNs();
    rttLatestNs = stored.getRttLatestNs();
    rttVariationSumNs = stored.getRttVariationSumNs();
    gaps =
        stored.getGapsList().stream()
            .map(gap -> new Gap(gap.getStartSequence(), gap.getEndSequence(), gap.getSinceNs()))
            .toList();
    for (int index = 0; index < stored.getPendingEndSequencesCount(); index++) {
      addPendingSegment(stored.getPendingEndSequences(index), stored.getPendingSentNs(index));
    }
  }

  StoredTcpDirection encodeState() {
    StoredTcpDirection.Builder stored =
        StoredTcpDirection.newBuilder()
            .setRetransmissionCount(retransmissionCount)
            .setReorderedCount(reorderedCount)
            .setConsecutiveRetransmissions(consecutiveRetransmissions)
            .setHasStarted(hasStarted)
            .setNextSequence(nextSequence)
            .setRttSampleCount(rttSampleCount)
            .setRttMinNs(rttMinNs)
            .setRttSumNs(rttSumNs)
            .setRttLatestNs(rttLatestNs)
            .setRttVariationSumNs(rttVariationSumNs);
    for (Gap gap : gaps) {
      stored.addGaps(
          StoredGap.newBuilder()
              .setStartSequence(gap.start())
              .setEndSequence(gap.end())
              .setSinceNs(gap.sinceNs()));
    }
    for (int index = 0; index < pendingCount; index++) {
      stored
          .addPendingEndSequences(pendingEndSequences[index])
          .addPendingSentNs(pendingSentNs[index]);
    }
    return stored.build();
  }

  /**
   * Adds a sent segment. One that fills a gap within {@code roundTripNs} is reordered, because a
   * retransmission would take longer.
   */
  void addSegment(Packet packet, long roundTripNs) {
    int controlFlagCount = Integer.bitCount(packet.tcpFlags() & (Packet.SYN | Packet.FIN));
    int previousRetransmissions = consecutiveRetransmissions;
    consecutiveRetransmissions = 0;
    int start = packet.sequence();
    int end = start + packet.payloadBytes() + controlFlagCount;
    boolean isKeepAlive =
        hasStarted
            && controlFlagCount == 0
            && packet.payloadBytes() == 1
            && end == nextSequence
            && gaps.isEmpty();
    if (start == end || isKeepAlive) {
      return;
    }
    if (!hasStarted) {
      hasStarted = true;
      nextSequence = start;
    }
    if (start - nextSequence < 0) {
      if (packet.timeNs() - fillGap(start, end) < roundTripNs) {
        reorderedCount++;
      } else {
        retransmissionCount++;
        consecutiveRetransmissions = previousRetransmissions + 1;
      }
      // Karn's rule: the next acknowledgement may be for either copy, or delayed by this one.
      pendingCount = 0;
    } else {
      if (start != nextSequence) {
        replaceGaps(gaps, new Gap(nextSequence, start, packet.timeNs()));
      }
      addPendingSegment(end, packet.timeNs());
    }
    nextSequence = end - nextSequence > 0 ? end : nextSequence;
  }

  /**
   * Removes the range from the gap that contains {@code start}. Returns when that gap opened, or a
   * time before boot if there is none.
   */
  private long fillGap(int start, int end) {
    for (Gap gap : gaps) {
      if (start - gap.start() >= 0 && start - gap.end() < 0) {
        List<Gap> others = new ArrayList<>(gaps);
        others.remove(gap);
        replaceGaps(
            others,
            new Gap(gap.start(), start, gap.sinceNs()),
            new Gap(end, gap.end(), gap.sinceNs()));
        return gap.sinceNs();
      }
    }
    return -Time.MINUTE;
  }

  private void replaceGaps(List<Gap> older, Gap... newer) {
    List<Gap> combined = new ArrayList<>(older);
    Arrays.stream(newer).filter(gap -> gap.end() - gap.start() > 0).forEach(combined::add);
    gaps = List.copyOf(combined.subList(Math.max(0, combined.size() - GAPS_MAX), combined.size()));
  }

  private void addPendingSegment(int end, long timeNs) {
    if (pendingCount == pendingEndSequences.length && pendingCount < PENDING_SEGMENTS_MAX) {
      pendingEndSequences = Arrays.copyOf(pendingEndSequences, 2 * pendingCount);
      pendingSentNs = Arrays.copyOf(pendingSentNs, 2 * pendingCount);
    }
    if (pendingCount < pendingEndSequences.length) {
      pendingEndSequences[pendingCount] = end;
      pendingSentNs[pendingCount++] = timeNs;
    }
  }

  void addAcknowledgement(int ackNumber, long timeNs) {
    int acknowledgedCount = 0;
    while (acknowledgedCount < pendingCount
        && ackNumber - pendingEndSequences[acknowledgedCount] >= 0) {
      acknowledgedCount++;
    }
    if (acknowledgedCount == 0) {
      return;
    }
    if (pendingEndSequences[acknowledgedCount - 1] == ackNumber) {
      addRttSample(timeNs - pendingSentNs[acknowledgedCount - 1]);
    }
    pendingCount -= acknowledgedCount;
    System.arraycopy(pendingEndSequences, acknowledgedCount, pendingEndSequences, 0, pendingCount);
    System.arraycopy(pendingSentNs, acknowledgedCount, pendingSentNs, 0, pendingCount);
  }

  private void addRttSample(long rttNs) {
    if (rttNs >= 0) {
      rttVariationSumNs += rttSampleCount++ == 0 ? 0 : Math.abs(rttNs - rttLatestNs);
      rttLatestNs = rttNs;
      rttMinNs = Math.min(rttMinNs, rttNs);
      rttSumNs += rttNs;
    }
  }

  /** Returns the RTT statistics, or the default instance if there is no sample. */
  RoundTrip buildRoundTrip() {
    return rttSampleCount == 0
        ? RoundTrip.getDefaultInstance()
        : RoundTrip.newBuilder()
            .setMinNs(rttMinNs)
            .setMeanNs(rttSumNs / rttSampleCount)
            .setJitterNs(rttVariationSumNs / Math.max(1, rttSampleCount - 1))
            .setSamples(rttSampleCount)
            .build();
  }
}
