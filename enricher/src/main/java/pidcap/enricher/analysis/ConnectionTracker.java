package pidcap.enricher.analysis;

import com.google.protobuf.CodedOutputStream;
import java.io.IOException;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.IdentityHashMap;
import java.util.LinkedHashMap;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.stream.IntStream;
import pidcap.enricher.attribution.FlowAttributor.PacketOwners;
import pidcap.enricher.decode.HeaderDetails;
import pidcap.enricher.model.FiveTuple;
import pidcap.enricher.model.Flow;
import pidcap.enricher.model.Owner;
import pidcap.enricher.model.Packet;
import pidcap.enricher.model.Time;
import pidcap.state.AnalysisState;
import pidcap.state.FlowTable;
import pidcap.state.StoredConnection;
import pidcap.state.StoredTracker;
import pidcap.v1.Application;
import pidcap.v1.Header;

/**
 * Tracks the connections of one probe run from its attributed packets. Time comes only from packets
 * and watermarks, and the table keeps insertion order, so the same batches always produce the same
 * records.
 */
final class ConnectionTracker {
  static final int CONNECTIONS_MAX = 16_384;

  private static final int OWNERS_MAX = 16;
  private static final long INTERIM_PERIOD_NS = Time.MINUTE;

  /**
   * The connection and sending side of a flow, cached within a batch to avoid a lookup for each
   * packet.
   */
  private record ConnectionSide(TrackedConnection connection, int side) {}

  private final Map<FiveTuple, TrackedConnection> connections = new LinkedHashMap<>();
  private final CovertChannelDetector detector = new CovertChannelDetector();
  private long nowNs;
  private long lastSweepNs;

  /** The mean heap size of a connection at the latest sweep. */
  private long meanConnectionBytes = TrackedConnection.BASE_HEAP_BYTES;

  void restoreState(AnalysisState state, AnalysisStateCodec codec) {
    for (StoredConnection storedConnection : state.getConnectionsList()) {
      TrackedConnection connection = new TrackedConnection(storedConnection, codec);
      connections.put(connection.tuple, connection);
    }
    StoredTracker stored = state.getTracker();
    detector.restoreState(stored.getDetector(), codec);
    nowNs = stored.getNowNs();
    lastSweepNs = stored.getLastSweepNs();
    meanConnectionBytes = stored.getMeanConnectionBytes();
  }

  /**
   * Writes AnalysisState.connections one at a time, which is faster than building the whole list.
   */
  void writeConnections(CodedOutputStream output, AnalysisStateCodec codec) throws IOException {
    for (TrackedConnection connection : connections.values()) {
      output.writeMessage(AnalysisState.CONNECTIONS_FIELD_NUMBER, connection.encodeState(codec));
    }
  }

  StoredTracker encodeState(AnalysisStateCodec codec) {
    StoredTracker.Builder stored =
        StoredTracker.newBuilder()
            .setNowNs(nowNs)
            .setLastSweepNs(lastSweepNs)
            .setMeanConnectionBytes(meanConnectionBytes);

    return stored.setDetector(detector.encodeState(codec)).build();
  }

  /**
   * Returns whether {@code tuple} can be a connection: any IP traffic except ICMP other than echo.
   */
  private static boolean isTracked(FiveTuple tuple) {
    return tuple.isIp()
        && !(tuple.isIcmp()
            && tuple.sourcePort() == tuple.destinationPort()
            && tuple.sourcePort() >= 0xff00);
  }

  /**
   * Returns the packets' indexes in time order. Packets captured on different CPUs can be out of
   * order.
   */
  private static int[] sortIndexesByTime(List<Packet> packets) {
    IntStream indexes = IntStream.range(0, packets.size());
    for (int index = 1; index < packets.size(); index++) {
      if (packets.get(index).timeNs() < packets.get(index - 1).timeNs()) {
        return indexes
            .boxed()
            .sorted(Comparator.comparingLong(packetIndex -> packets.get(packetIndex).timeNs()))
            .mapToInt(packetIndex -> packetIndex)
            .toArray();
      }
    }
    return indexes.toArray();
  }

  void addBatch(
      FlowTable batch, List<Packet> packets, PacketOwners[] packetOwners, BatchReport report) {
    HeaderDetails details = new HeaderDetails(batch.getDetails().asReadOnlyByteBuffer().slice());
    Map<Integer, Application> applications = batch.getApplicationsMap();
    boolean[] hasApplication = new boolean[packets.size()];
    applications.keySet().forEach(packetIndex -> hasApplication[packetIndex] = true);
    IdentityHashMap<Flow, ConnectionSide> sidesByFlow = new IdentityHashMap<>();
    Set<TrackedConnection> connectionsWithNewDomain = new LinkedHashSet<>();
    for (int index : sortIndexesByTime(packets)) {
      Packet packet = packets.get(index);
      PacketOwners owners = packetOwners[index];
      if (!isTracked(owners.tuple())) {
        continue;
      }
      advanceTo(packet.timeNs(), report);
      long utcNs = packet.timeNs() + batch.getClockOffsetNs();
      ConnectionSide connectionSide = sidesByFlow.get(packet.flow());
      if (connectionSide == null
          || connectionSide.connection().hasEnded
          || packet.opensConnection()) {
        connectionSide =
            findOrCreateConnection(
                owners.tuple(), packet, details.getAckNumber(index), utcNs, report);
        sidesByFlow.put(packet.flow(), connectionSide);
      }
      TrackedConnection connection = connectionSide.connection();
      boolean isCounted = connection.observePacket(packet, connectionSide.side(), utcNs);
      if (isCounted) {
        countPacket(connectionSide, owners, details.getWireBytes(index), utcNs, report);
        analyzeHeaders(connectionSide, owners, packet, details, index, report);
      }
      if (hasApplication[index]
          && mergeApplication(connection, applications.get(index), !isCounted, report)) {
        connectionsWithNewDomain.add(connection);
      }
    }
    finishBatch(batch.getHeader(), connectionsWithNewDomain, report);
  }

  /** Passes the packet at {@code index} to the TCP state machine and the detector. */
  private void analyzeHeaders(
      ConnectionSide connectionSide,
      PacketOwners owners,
      Packet packet,
      HeaderDetails details,
      int index,
      BatchReport report) {
    TrackedConnection connection = connectionSide.connection();
    if (connection.tcp != null) {
      connection.tcp.addSegment(packet, connectionSide.side(), details.getAckNumber(index));
    }
    if (report.isDetectionEnabled() && owners.isPrimarySender()) {
      detector.inspectPacket(
          connection, connectionSide.side(), owners, packet, details, index, report);
    }
  }

  private void finishBatch(
      Header header, Set<TrackedConnection> connectionsWithNewDomain, BatchReport report) {
    advanceTo(header.getCompleteBeforeNs(), report);
    if (header.getEnd()) {
      connections.values().forEach(connection -> endConnection(connection, report));
      connections.clear();
    }
    // Archive these now, so that a search by domain finds a connection as soon as its packets.
    connectionsWithNewDomain.stream()
        .filter(candidate -> !candidate.hasEnded)
        .forEach(candidate -> report.archiveConnection(candidate, nowNs));
  }

  private boolean mergeApplication(
      TrackedConnection connection, Application parsed, boolean isDuplicate, BatchReport report) {
    if (connection.exceedsApplicationLimit()) {
      report.reportConnection(connection, connection.trafficByOwner, nowNs);
      connection.clearDnsRecords();
    }
    return connection.mergeApplication(parsed, isDuplicate);
  }

  private ConnectionSide findOrCreateConnection(
      FiveTuple packetTuple, Packet packet, int ackNumber, long utcNs, BatchReport report) {
    TrackedConnection connection = connections.get(packetTuple);
    connection = connection == null ? connections.get(packetTuple.reversed()) : connection;
    if (connection != null && connection.tcp != null && connection.tcp.isReplacedBy(packet)) {
      endConnection(connections.remove(connection.tuple), report);
      connection = null;
    }
    if (connection == null) {
      if (connections.size() >= CONNECTIONS_MAX) {
        evictConnections(report);
      }
      connection = new TrackedConnection(packetTuple, packet, ackNumber, utcNs);
      connections.put(connection.tuple, connection);
    }
    return new ConnectionSide(connection, connection.tuple.equals(packetTuple) ? 0 : 1);
  }

  long estimateHeapBytes() {
    return connections.size() * meanConnectionBytes + detector.estimateHeapBytes();
  }

  void evictEntries(BatchReport report) {
    evictConnections(report);
    detector.evictEntries();
  }

  private void evictConnections(BatchReport report) {
    Eviction.evictQuarter(connections, TrackedConnection::getRetentionPriority)
        .forEach(connection -> endConnection(connection, report));
  }

  private void countPacket(
      ConnectionSide connectionSide,
      PacketOwners owners,
      int wireBytes,
      long utcNs,
      BatchReport report) {
    int senderSide = connectionSide.side();
    int ownerSide = owners.isPrimarySender() ? senderSide : 1 - senderSide;
    findOrCreateTraffic(connectionSide.connection(), owners.primary(), ownerSide, utcNs, report)
        .addPacket(senderSide, wireBytes, utcNs);
    if (owners.peer().hasProcess()) {
      findOrCreateTraffic(connectionSide.connection(), owners.peer(), 1 - senderSide, utcNs, report)
          .addPacket(senderSide, wireBytes, utcNs);
    }
  }

  private ProcessTraffic findOrCreateTraffic(
      TrackedConnection connection, Owner owner, int side, long utcNs, BatchReport report) {
    List<ProcessTraffic> trafficByOwner = connection.trafficByOwner;
    for (int index = trafficByOwner.size() - 1; index >= 0; index--) {
      if (trafficByOwner.get(index).matchesOwner(owner, side)) {
        return trafficByOwner.get(index);
      }
    }
    if (trafficByOwner.size() == OWNERS_MAX) {
      report.publishFinalTraffic(connection, trafficByOwner.remove(0), nowNs);
    }
    trafficByOwner.add(
        new ProcessTraffic(owner, owner.hasProcess() ? side : connection.localSide, utcNs));
    return trafficByOwner.get(trafficByOwner.size() - 1);
  }

  /**
   * Advances the clock. Once a second, also ends expired connections and reports long-lived ones.
   */
  private void advanceTo(long timeNs, BatchReport report) {
    nowNs = Math.max(nowNs, timeNs);
    if (nowNs - lastSweepNs < Time.SECOND) {
      return;
    }
    lastSweepNs = nowNs;
    detector.removeIdlePeers(nowNs);
    long totalBytes = TrackedConnection.BASE_HEAP_BYTES;
    for (var iterator = connections.values().iterator(); iterator.hasNext(); ) {
      TrackedConnection connection = iterator.next();
      if (connection.isExpiredAt(nowNs)) {
        iterator.remove();
        endConnection(connection, report);
        continue;
      }
      if (nowNs - connection.lastReportedNs >= INTERIM_PERIOD_NS) {
        reportInterim(connection, report);
      }
      totalBytes += connection.estimateHeapBytes();
    }
    meanConnectionBytes = totalBytes / (connections.size() + 1);
  }

  private void reportInterim(TrackedConnection connection, BatchReport report) {
    if (connection.lastNs >= connection.lastReportedNs) {
      List<ProcessTraffic> unreported = new ArrayList<>(connection.trafficByOwner);
      unreported.removeIf(traffic -> !traffic.hasUnreportedPackets);
      report.reportConnection(connection, unreported, nowNs);
      connection.lastReportedNs = nowNs + 1;
    }
  }

  /**
   * Publishes the traffic since each connection's last record. Called when a run times out, because
   * the run may never end.
   */
  void publishUnreportedTraffic(BatchReport report) {
    for (TrackedConnection connection : connections.values()) {
      report.publishTraffic(
          connection,
          connection.trafficByOwner.stream()
              .filter(traffic -> traffic.hasUnreportedPackets)
              .toList(),
          nowNs);
    }
  }

  private void endConnection(TrackedConnection connection, BatchReport report) {
    connection.hasEnded = true;
    report.reportConnection(connection, connection.trafficByOwner, nowNs);
  }
}
