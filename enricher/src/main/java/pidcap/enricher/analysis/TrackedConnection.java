package pidcap.enricher.analysis;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.stream.Stream;
import pidcap.enricher.model.FiveTuple;
import pidcap.enricher.model.Flow;
import pidcap.enricher.model.Packet;
import pidcap.enricher.model.Time;
import pidcap.state.StoredConnection;
import pidcap.v1.Application;
import pidcap.v1.Connection;
import pidcap.v1.DnsRecord;
import pidcap.v1.Outcome;
import pidcap.v1.PacketFlag;
import pidcap.v1.RoundTrip;

/**
 * The state of one connection of any protocol. Side 0 is its source, and side 1 its destination.
 */
final class TrackedConnection {

  /**
   * The estimated heap size of a connection and its table entry, without traffic and application.
   */
  static final int BASE_HEAP_BYTES = 1000;

  private static final int TRAFFIC_HEAP_BYTES = 200;

  /** The approximate ratio of a protobuf message's heap size to its serialized size. */
  private static final int PROTOBUF_HEAP_FACTOR = 8;

  // Idle timeouts by connection state. Linux waits up to 64 s between two SYNs.
  private static final long CLOSED_TIMEOUT_NS = 2 * Time.SECOND;
  private static final long HANDSHAKE_TIMEOUT_NS = 70 * Time.SECOND;
  private static final long ESTABLISHED_TIMEOUT_NS = 10 * Time.MINUTE;
  private static final long DATAGRAM_TIMEOUT_NS = 30 * Time.SECOND;

  /** The delay before Linux first retransmits a SYN. */
  private static final long SYN_RETRANSMIT_NS = Time.SECOND;

  /** The idle time after which a side's packets may be counted on another interface. */
  private static final long CAPTURE_POINT_TIMEOUT_NS = Time.SECOND;

  private static final int APPLICATION_BYTES_MAX = 2048;

  final FiveTuple tuple;
  final long firstNs;
  final long firstUtcNs;

  /** Null unless the protocol is TCP. */
  final TcpState tcp;

  /** The side that is on the capturing host, inferred from the first packet, or NO_SIDE. */
  final int localSide;

  final List<ProcessTraffic> trafficByOwner = new ArrayList<>(1);
  long lastNs;
  long lastUtcNs;
  long lastReportedNs;
  boolean hasEnded;
  Application application = Application.getDefaultInstance();

  /** The detector's monitors, indexed by side. Null until the detector inspects a packet. */
  CovertChannelDetector.HeaderMonitor[] monitors;

  // Indexed by side: the interface and direction on which its packets are counted, and the time of
  // its latest packet there.
  private final long[] capturePoints = {-1, -1};
  private final long[] lastSeenNs = new long[2];

  private long responseDelayNs = -1;
  private int pendingDnsQueryCount;

  TrackedConnection(FiveTuple packetTuple, Packet firstPacket, int ackNumber, long utcNs) {
    boolean isSynAck = (firstPacket.tcpFlags() & Packet.SYN) != 0 && !firstPacket.opensConnection();
    Flow flow = firstPacket.flow();
    tuple = isSynAck ? packetTuple.reversed() : packetTuple;
    firstNs = lastNs = lastReportedNs = firstPacket.timeNs();
    firstUtcNs = utcNs;
    tcp = packetTuple.protocol() == FiveTuple.TCP ? new TcpState(firstPacket, ackNumber) : null;
    boolean isRemote = flow.isForwarded() || flow.hasFlag(PacketFlag.PACKET_FLAG_IMPORTED_VALUE);
    localSide = isRemote ? ProcessTraffic.NO_SIDE : flow.isEgress() == isSynAck ? 1 : 0;
  }

  TrackedConnection(StoredConnection stored, AnalysisStateCodec codec) {
    tuple = AnalysisStateCodec.decodeTuple(stored.getTuple());
    tcp = stored.hasTcp() ? new TcpState(stored.getTcp()) : null;
    firstNs = stored.getFirstNs();
    firstUtcNs = stored.getFirstUtcNs();
    localSide = stored.getLocalSide();
    lastNs = stored.getLastNs();
    lastUtcNs = stored.getLastUtcNs();
    lastReportedNs = stored.getLastReportedNs();
    hasEnded = stored.getHasEnded();
    application = stored.getApplication();
    responseDelayNs = stored.getResponseDelayNs();
    pendingDnsQueryCount = stored.getPendingDnsQueryCount();
    Arrays.setAll(capturePoints, stored::getCapturePoints);
    Arrays.setAll(lastSeenNs, stored::getLastSeenNs);
    stored
        .getTrafficList()
        .forEach(traffic -> trafficByOwner.add(new ProcessTraffic(traffic, codec)));
    if (stored.hasSourceMonitor() || stored.hasDestinationMonitor()) {
      monitors =
          new CovertChannelDetector.HeaderMonitor[] {
            stored.hasSourceMonitor()
                ? new CovertChannelDetector.HeaderMonitor(stored.getSourceMonitor(), codec)
                : null,
            stored.hasDestinationMonitor()
                ? new CovertChannelDetector.HeaderMonitor(stored.getDestinationMonitor(), codec)
                : null
          };
    }
  }

  StoredConnection encodeState(AnalysisStateCodec codec) {
    StoredConnection.Builder stored =
        StoredConnection.newBuilder()
            .setTuple(AnalysisStateCodec.encodeTuple(tuple))
            .setFirstNs(firstNs)
            .setFirstUtcNs(firstUtcNs)
            .setLocalSide(localSide)
            .setLastNs(lastNs)
            .setLastUtcNs(lastUtcNs)
            .setLastReportedNs(lastReportedNs)
            .setHasEnded(hasEnded)
            .setApplication(application)
            .setResponseDelayNs(responseDelayNs)
            .setPendingDnsQueryCount(pendingDnsQueryCount);
    for (int side = 0; side < 2; side++) {
      stored.addCapturePoints(capturePoints[side]).addLastSeenNs(lastSeenNs[side]);
    }
    trafficByOwner.forEach(traffic -> stored.addTraffic(traffic.encodeState(codec)));
    if (tcp != null) {
      stored.setTcp(tcp.encodeState());
    }
    if (monitors != null && monitors[0] != null) {
      stored.setSourceMonitor(monitors[0].encodeState(codec));
    }
    if (monitors != null && monitors[1] != null) {
      stored.setDestinationMonitor(monitors[1].encodeState(codec));
    }
    return stored.build();
  }

  /**
   * Updates the timestamps. Returns false if {@code packet} duplicates one that was captured on
   * another interface.
   */
  boolean observePacket(Packet packet, int side, long utcNs) {
    long capturePoint = 2L * packet.flow().ifindex() + (packet.flow().isEgress() ? 1 : 0);
    boolean isDuplicate =
        capturePoints[side] >= 0
            && capturePoints[side] != capturePoint
            && packet.timeNs() - lastSeenNs[side] < CAPTURE_POINT_TIMEOUT_NS;
    lastNs = Math.max(lastNs, packet.timeNs());
    lastUtcNs = Math.max(lastUtcNs, utcNs);
    if (isDuplicate) {
      return false;
    }
    if (side == 1 && responseDelayNs < 0) {
      responseDelayNs = Math.max(0, packet.timeNs() - firstNs);
    }
    capturePoints[side] = capturePoint;
    lastSeenNs[side] = packet.timeNs();
    return true;
  }

  /**
   * Merges {@code parsed} into the application fields. Returns whether that added a domain name.
   */
  boolean mergeApplication(Application parsed, boolean isDuplicate) {
    Application previous = application;
    Application.Builder merged = previous.toBuilder().mergeFrom(parsed);
    merged
        .clearDnsQuestions()
        .addAllDnsQuestions(
            mergeDistinct(previous.getDnsQuestionsList(), parsed.getDnsQuestionsList()));
    merged
        .clearDnsAnswers()
        .addAllDnsAnswers(mergeDistinct(previous.getDnsAnswersList(), parsed.getDnsAnswersList()));
    // POP3 and IRC clients also start with USER, but their servers send no 220 greeting.
    if (merged.getProtocol().equals("ftp") && merged.getServerBanner().isEmpty()) {
      merged.clearProtocol();
    }
    if (parsed.getDnsQuestionsCount() > 0 && !isDuplicate) {
      pendingDnsQueryCount += parsed.getDnsResponseCode().isEmpty() ? 1 : -1;
    }
    application = merged.build();
    return application.getDnsQuestionsCount() > previous.getDnsQuestionsCount()
        || !application.getServerName().equals(previous.getServerName());
  }

  private static List<DnsRecord> mergeDistinct(List<DnsRecord> existing, List<DnsRecord> added) {
    return existing.isEmpty()
        ? added
        : Stream.concat(existing.stream(), added.stream()).distinct().toList();
  }

  boolean exceedsApplicationLimit() {
    return application.getSerializedSize() > APPLICATION_BYTES_MAX;
  }

  void clearDnsRecords() {
    application = application.toBuilder().clearDnsQuestions().clearDnsAnswers().build();
  }

  boolean isAnswered() {
    return tcp == null ? responseDelayNs >= 0 : tcp.isEstablished();
  }

  boolean isExpiredAt(long nowNs) {
    long idleNs = nowNs - lastNs;
    if (tcp != null) {
      return idleNs
          >= (tcp.isClosed()
              ? CLOSED_TIMEOUT_NS
              : tcp.isEstablished() ? ESTABLISHED_TIMEOUT_NS : HANDSHAKE_TIMEOUT_NS);
    }
    boolean isResolved = !application.getDnsResponseCode().isEmpty() && pendingDnsQueryCount <= 0;
    return idleNs >= (isResolved ? CLOSED_TIMEOUT_NS : DATAGRAM_TIMEOUT_NS);
  }

  int estimateHeapBytes() {
    return BASE_HEAP_BYTES
        + TRAFFIC_HEAP_BYTES * trafficByOwner.size()
        + PROTOBUF_HEAP_FACTOR * application.getSerializedSize();
  }

  /**
   * Returns the priority for eviction, lowest first: closed, unanswered, answered; and inbound
   * before outbound.
   */
  int getRetentionPriority() {
    return tcp != null && tcp.isClosed() ? 0 : (isAnswered() ? 3 : 1) + (localSide == 0 ? 1 : 0);
  }

  Connection buildRecord(long nowNs) {
    Connection.Builder record =
        Connection.newBuilder()
            .setTuple(tuple.toProto())
            .setFirstUtcNs(firstUtcNs)
            .setLastUtcNs(lastUtcNs)
            .setFinal(hasEnded);
    if (application.getSerializedSize() > 0) {
      record.setApplication(application);
    }
    RoundTrip roundTrip = RoundTrip.getDefaultInstance();
    if (tcp != null) {
      roundTrip = tcp.buildRoundTrip();
      record
          .setOutcome(tcp.getOutcome(hasEnded && nowNs - firstNs >= SYN_RETRANSMIT_NS))
          .setRetransmissions(
              tcp.directions[0].retransmissionCount + tcp.directions[1].retransmissionCount)
          .setReordered(tcp.directions[0].reorderedCount + tcp.directions[1].reorderedCount);
    } else if (isAnswered()) {
      roundTrip =
          RoundTrip.newBuilder()
              .setMinNs(responseDelayNs)
              .setMeanNs(responseDelayNs)
              .setSamples(1)
              .build();
      record.setOutcome(Outcome.OUTCOME_ANSWERED);
    } else {
      record.setOutcome(Outcome.OUTCOME_UNANSWERED);
    }
    return (roundTrip.getSamples() > 0 ? record.setRoundTrip(roundTrip) : record).build();
  }
}
