package pidcap.enricher.analysis;

import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.function.Supplier;
import pidcap.enricher.attribution.FlowAttributor.PacketOwners;
import pidcap.enricher.decode.HeaderDetails;
import pidcap.enricher.model.FiveTuple;
import pidcap.enricher.model.Flow;
import pidcap.enricher.model.Owner;
import pidcap.enricher.model.Packet;
import pidcap.enricher.model.Time;
import pidcap.state.StoredDetector;
import pidcap.state.StoredIdCounter;
import pidcap.state.StoredMonitor;
import pidcap.state.StoredPeerMonitor;
import pidcap.state.StoredSharedCounter;

/**
 * Detects covert channels in the headers that local processes send. The baseline is the Linux
 * network stack: within a flow it keeps the TTL, traffic class and flow label constant, increments
 * the IPv4 identification, and leaves TCP's reserved bits clear. Each anomalous value raises a
 * field's score and each normal value lowers it, so rare changes never reach the alert threshold.
 */
final class CovertChannelDetector {

  /**
   * The score of an anomalous value. A normal value scores -1, so a score rises once more than one
   * value in nine is anomalous.
   */
  private static final int ANOMALY_WEIGHT = 8;

  private static final int ALERT_THRESHOLD = 20 * ANOMALY_WEIGHT;
  private static final int PEERS_MAX = 4096;
  private static final int PEER_HEAP_BYTES = 300;

  /** The idle time after which a shared identification counter may have any value. */
  private static final long COUNTER_TIMEOUT_NS = 66 * Time.SECOND;

  private static final long PEER_TIMEOUT_NS = 60 * Time.MINUTE;

  /**
   * The largest normal step of the identification. Segmentation offload uses one value for each
   * segment; reordering between CPUs explains the small backward steps.
   */
  private static final int ID_STEP_MAX = 512;

  private static final int ID_BACKWARD_STEP_MAX = 8;
  private static final int TRACEROUTE_HOPS_MAX = 40;

  /**
   * The number of retransmission timeouts before TCP gives up. Linux picks a new flow label at
   * each.
   */
  private static final int RETRANSMISSIONS_MAX = 16;

  /**
   * The number of DSCP values that one sender may mix. WebRTC uses one for audio and one for video,
   * and FTP one for each kind of flow.
   */
  private static final int DSCP_VALUES_MAX = 4;

  enum Field {
    TOS(0, "ipv4.tos", "ipv6.traffic-class"),
    TTL(1, "ipv4.ttl", "ipv6.hop-limit"),
    LABEL(2, "ipv4.id", "ipv6.flow-label"),
    RESERVED(3, "tcp.reserved", "tcp.reserved");

    private final int index;
    private final String ipv4Name;
    private final String ipv6Name;

    Field(int index, String ipv4Name, String ipv6Name) {
      this.index = index;
      this.ipv4Name = ipv4Name;
      this.ipv6Name = ipv6Name;
    }

    /** Returns the field's name as {@code pidcap histogram} accepts it. */
    String getNameFor(FiveTuple tuple) {
      return tuple.addressBytes() == 4 ? ipv4Name : ipv6Name;
    }
  }

  record Alert(
      Field field,
      Owner sender,
      FiveTuple tuple,
      boolean spansFlows,
      long sinceNs,
      long packetCount) {}

  /**
   * Scores a sequence of packets from one process: all packets of one flow or, if {@code
   * spansFlows}, the first packet of each flow to one address.
   */
  static final class HeaderMonitor {

    final Owner sender;
    final FiveTuple tuple;
    final long sinceNs;
    final int[] scores = new int[4];
    final IdCounter idCounter = new IdCounter();

    final boolean spansFlows;

    long latestNs;
    long packetCount;
    int tos;
    int ttl;
    int label;
    long seenDscpMask;
    int alertedFieldMask;

    HeaderMonitor(Owner sender, FiveTuple tuple, long sinceNs, boolean spansFlows) {
      this.spansFlows = spansFlows;
      this.sender = sender.trimForRetention();
      this.tuple = tuple;
      this.sinceNs = sinceNs;
    }

    HeaderMonitor(StoredMonitor stored, AnalysisStateCodec codec) {
      sender = codec.decodeOwner(stored.getSender());
      tuple = AnalysisStateCodec.decodeTuple(stored.getTuple());
      Arrays.setAll(scores, stored::getScores);
      idCounter.restoreState(stored.getIdCounter());
      sinceNs = stored.getSinceNs();
      spansFlows = stored.getSpansFlows();
      latestNs = stored.getLatestNs();
      packetCount = stored.getPacketCount();
      tos = stored.getTos();
      ttl = stored.getTtl();
      label = stored.getLabel();
      seenDscpMask = stored.getSeenDscpMask();
      alertedFieldMask = stored.getAlertedFieldMask();
    }

    StoredMonitor encodeState(AnalysisStateCodec codec) {
      StoredMonitor.Builder stored =
          StoredMonitor.newBuilder()
              .setSender(codec.encodeOwner(sender))
              .setTuple(AnalysisStateCodec.encodeTuple(tuple))
              .setIdCounter(idCounter.encodeState())
              .setSinceNs(sinceNs)
              .setSpansFlows(spansFlows)
              .setLatestNs(latestNs)
              .setPacketCount(packetCount)
              .setTos(tos)
              .setTtl(ttl)
              .setLabel(label)
              .setSeenDscpMask(seenDscpMask)
              .setAlertedFieldMask(alertedFieldMask);
      for (int score : scores) {
        stored.addScores(score);
      }
      return stored.build();
    }

    void updateScore(Field field, boolean isAnomalous, long nowNs, BatchReport report) {
      int index = field.index;
      scores[index] =
          Math.max(
              0, Math.min(ALERT_THRESHOLD, scores[index] + (isAnomalous ? ANOMALY_WEIGHT : -1)));
      if (scores[index] == ALERT_THRESHOLD && (alertedFieldMask & (1 << index)) == 0) {
        alertedFieldMask |= 1 << index;
        report.publishAlert(
            new Alert(field, sender, tuple, spansFlows, sinceNs, packetCount), nowNs);
      }
    }
  }

  static final class IdCounter {

    private int latestId;
    private long latestNs = -Time.MINUTE * 2;

    void restoreState(StoredIdCounter stored) {
      latestId = stored.getLatestId();
      latestNs = stored.getLatestNs();
    }

    StoredIdCounter encodeState() {
      return StoredIdCounter.newBuilder().setLatestId(latestId).setLatestNs(latestNs).build();
    }

    /**
     * Records {@code id} and returns whether it plausibly follows the previous value. A shared
     * counter also advances by at most one for each idle millisecond.
     */
    boolean advanceAndCheck(int id, long timeNs) {
      int step = (id - latestId) & 0xffff;
      long idleMs = (timeNs - latestNs) / Time.MILLISECOND;
      latestId = id;
      latestNs = timeNs;
      return step != 0 && (step <= ID_STEP_MAX + idleMs || step >= 0x10000 - ID_BACKWARD_STEP_MAX);
    }
  }

  private record Peer(FiveTuple addresses, long processId) {}

  /** The identification counter of each address pair, which all its flows except TCP may share. */
  private final Map<FiveTuple, IdCounter> sharedCounters = new LinkedHashMap<>();

  /**
   * Monitors of first packets. Only peers with a suspicious first packet have an entry, to bound
   * the state.
   */
  private final Map<Peer, HeaderMonitor> peerMonitors = new LinkedHashMap<>();

  private int latestFirstTtl;
  private int latestFirstTos;

  void restoreState(StoredDetector stored, AnalysisStateCodec codec) {
    for (StoredSharedCounter entry : stored.getSharedCountersList()) {
      IdCounter counter = new IdCounter();
      counter.restoreState(entry.getCounter());
      sharedCounters.put(AnalysisStateCodec.decodeTuple(entry.getAddresses()), counter);
    }
    for (StoredPeerMonitor entry : stored.getPeerMonitorsList()) {
      Peer peer =
          new Peer(AnalysisStateCodec.decodeTuple(entry.getAddresses()), entry.getProcessId());
      peerMonitors.put(peer, new HeaderMonitor(entry.getMonitor(), codec));
    }
    latestFirstTtl = stored.getLatestFirstTtl();
    latestFirstTos = stored.getLatestFirstTos();
  }

  StoredDetector encodeState(AnalysisStateCodec codec) {
    StoredDetector.Builder stored =
        StoredDetector.newBuilder()
            .setLatestFirstTtl(latestFirstTtl)
            .setLatestFirstTos(latestFirstTos);
    sharedCounters.forEach(
        (addresses, counter) ->
            stored.addSharedCounters(
                StoredSharedCounter.newBuilder()
                    .setAddresses(AnalysisStateCodec.encodeTuple(addresses))
                    .setCounter(counter.encodeState())));
    peerMonitors.forEach(
        (peer, monitor) ->
            stored.addPeerMonitors(
                StoredPeerMonitor.newBuilder()
                    .setAddresses(AnalysisStateCodec.encodeTuple(peer.addresses()))
                    .setProcessId(peer.processId())
                    .setMonitor(monitor.encodeState(codec))));
    return stored.build();
  }

  long estimateHeapBytes() {
    return (long) PEER_HEAP_BYTES * (sharedCounters.size() + peerMonitors.size());
  }

  void evictEntries() {
    Eviction.evictQuarter(sharedCounters, unused -> 0);
    Eviction.evictQuarter(peerMonitors, entry -> entry.packetCount > 1 ? 1 : 0);
  }

  void removeIdlePeers(long nowNs) {
    sharedCounters.values().removeIf(entry -> nowNs - entry.latestNs > COUNTER_TIMEOUT_NS);
    peerMonitors.values().removeIf(entry -> nowNs - entry.latestNs > PEER_TIMEOUT_NS);
  }

  void inspectPacket(
      TrackedConnection connection,
      int side,
      PacketOwners owners,
      Packet packet,
      HeaderDetails details,
      int index,
      BatchReport report) {
    if (packet.flow().hasFlag(Flow.LATER_FRAGMENT)) {
      return;
    }
    if (connection.monitors == null) {
      connection.monitors = new HeaderMonitor[2];
    }
    HeaderMonitor monitor = connection.monitors[side];
    if (monitor == null || !monitor.sender.equals(owners.primary())) {
      monitor = new HeaderMonitor(owners.primary(), owners.tuple(), packet.timeNs(), false);
      connection.monitors[side] = monitor;
      scoreFirstPacket(monitor, details, index, report);
    }
    scoreStableFields(monitor, details, index, packet.timeNs(), report);
    TcpDirectionState tcp = connection.tcp == null ? null : connection.tcp.directions[side];
    scoreLabel(monitor, tcp, details.getLabel(index), packet.timeNs(), report);
  }

  /** Scores an IPv6 flow label or IPv4 identification. {@code tcp} is null for other protocols. */
  private void scoreLabel(
      HeaderMonitor monitor, TcpDirectionState tcp, int label, long timeNs, BatchReport report) {
    if (monitor.tuple.addressBytes() == 16) {
      boolean hasChanged = monitor.packetCount != 1 && label != monitor.label;
      int retransmissionCount = tcp == null ? 0 : tcp.consecutiveRetransmissions;
      boolean mayBeRerouted = retransmissionCount > 0 && retransmissionCount <= RETRANSMISSIONS_MAX;
      monitor.updateScore(Field.LABEL, hasChanged && !mayBeRerouted, timeNs, report);
    } else if (label != 0) {
      // Both counters must record the value, so neither call may be short-circuited.
      boolean matchesFlowCounter = monitor.idCounter.advanceAndCheck(label, timeNs);
      boolean matchesSharedCounter =
          tcp == null && getSharedCounter(monitor).advanceAndCheck(label, timeNs);
      monitor.updateScore(
          Field.LABEL, !matchesFlowCounter && !matchesSharedCounter, timeNs, report);
    }
    monitor.label = label;
  }

  private <K, V> V getOrCreateEntry(Map<K, V> table, K key, Supplier<V> factory) {
    if (table.size() >= PEERS_MAX) {
      evictEntries();
    }
    return table.computeIfAbsent(key, unused -> factory.get());
  }

  private IdCounter getSharedCounter(HeaderMonitor flowMonitor) {
    return getOrCreateEntry(sharedCounters, flowMonitor.tuple.withoutPorts(), IdCounter::new);
  }

  private void scoreFirstPacket(
      HeaderMonitor flowMonitor, HeaderDetails details, int index, BatchReport report) {
    Peer peer = new Peer(flowMonitor.tuple.withoutPorts(), flowMonitor.sender.process().getId());
    boolean isSuspicious =
        details.getTtl(index) != latestFirstTtl
            || details.getTos(index) >> 2 != latestFirstTos >> 2
            || details.getReservedBits(index) > 1;
    latestFirstTtl = details.getTtl(index);
    latestFirstTos = details.getTos(index);
    if (isSuspicious || peerMonitors.containsKey(peer)) {
      // Start a minute early, so that the alert's query includes the channel's unsuspicious first
      // packets.
      long sinceNs = flowMonitor.sinceNs - Time.MINUTE;
      HeaderMonitor peerMonitor =
          getOrCreateEntry(
              peerMonitors,
              peer,
              () -> new HeaderMonitor(flowMonitor.sender, peer.addresses(), sinceNs, true));
      peerMonitor.latestNs = flowMonitor.sinceNs;
      scoreStableFields(peerMonitor, details, index, flowMonitor.sinceNs, report);
    }
  }

  /** Scores TTL, DSCP and the reserved bits, which rarely differ even between a process's flows. */
  private static void scoreStableFields(
      HeaderMonitor monitor, HeaderDetails details, int index, long timeNs, BatchReport report) {
    boolean isFirst = monitor.packetCount++ == 0;
    int ttl = details.getTtl(index);
    boolean isTraceroute = ttl <= TRACEROUTE_HOPS_MAX && (ttl == 1 || ttl == monitor.ttl + 1);
    monitor.updateScore(Field.TTL, !isFirst && ttl != monitor.ttl && !isTraceroute, timeNs, report);
    monitor.ttl = ttl;
    monitor.updateScore(
        Field.TOS,
        !isFirst && observeDscpAndCheckAnomaly(monitor, details.getTos(index) >> 2),
        timeNs,
        report);
    monitor.tos = details.getTos(index);
    // Accurate ECN uses the lowest reserved bit.
    monitor.updateScore(Field.RESERVED, details.getReservedBits(index) > 1, timeNs, report);
  }

  /**
   * Records {@code dscp} and returns whether it is anomalous. The two ECN bits are excluded,
   * because they change between packets.
   */
  private static boolean observeDscpAndCheckAnomaly(HeaderMonitor monitor, int dscp) {
    int previousDscp = monitor.tos >> 2;
    monitor.seenDscpMask |= 1L << dscp;
    boolean mayMix =
        monitor.spansFlows
            || (monitor.tuple.protocol() == FiveTuple.UDP
                && isStandardDscp(dscp)
                && isStandardDscp(previousDscp));
    return dscp != previousDscp
        && !(mayMix && Long.bitCount(monitor.seenDscpMask) <= DSCP_VALUES_MAX);
  }

  /**
   * Returns whether {@code dscp} is a class selector, assured forwarding or expedited forwarding.
   */
  private static boolean isStandardDscp(int dscp) {
    return dscp % 8 == 0 || (dscp % 2 == 0 && dscp > 8 && dscp < 40) || dscp == 46;
  }
}
