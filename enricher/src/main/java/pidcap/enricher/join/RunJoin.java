package pidcap.enricher.join;

import java.util.List;
import java.util.Objects;
import java.util.function.Consumer;
import org.apache.flink.api.common.state.MapState;
import org.bouncycastle.util.Arrays;
import pidcap.enricher.analysis.RunAnalysis;
import pidcap.enricher.attribution.BatchLabeler;
import pidcap.enricher.attribution.EventHistory;
import pidcap.enricher.attribution.FlowAttributor.PacketOwners;
import pidcap.enricher.attribution.FragmentIndex;
import pidcap.enricher.attribution.ProcessHistoryBuilder;
import pidcap.enricher.decode.FlowTables;
import pidcap.enricher.model.Packet;
import pidcap.enricher.model.Time;
import pidcap.enricher.model.Topics;
import pidcap.state.FlowTable;
import pidcap.state.RunProgress;
import pidcap.v1.Attribution;
import pidcap.v1.Cut;
import pidcap.v1.Header;
import pidcap.v1.Names;
import pidcap.v1.ProcessBatch;

/**
 * Joins the packet stream and the process stream of one probe run.
 *
 * <p>Records of both streams are stored on arrival. Batches are released in order, each once the
 * process stream's watermark has passed its end by the look-ahead, and events are loaded only that
 * far. The result therefore does not depend on which stream is ahead, and all in-memory state can
 * be rebuilt from the stored records. This class reads no clock: a wait ends early only at a
 * timeout marker (the protobuf {@code Cut}), which has an offset in a topic.
 */
final class RunJoin {
  /**
   * The version of the attribution rules. Increment it with any change that can attribute the same
   * records differently.
   */
  private static final int RULES_VERSION = 2;

  private static final String SOFTWARE_VERSION =
      Objects.toString(RunJoin.class.getPackage().getImplementationVersion(), "");

  private final RunProgress.Builder progress;
  private final MapState<Long, byte[]> eventBatches;
  private final MapState<Long, byte[]> flowTables;
  private final RunAnalysis analysis;
  private final EventHistory history;
  private final FragmentIndex fragments = new FragmentIndex();

  /** The next batch to release, once it has been loaded from state. */
  private FlowTable nextTable;

  /**
   * The number of the first table whose fragments are not loaded yet. The loaded ones reach
   * fragmentsWatermarkNs.
   */
  private long fragmentsEnd;

  private long fragmentsWatermarkNs;

  /**
   * Creates the join. Flink's current key must be this run's whenever a method is called, because
   * it scopes both maps.
   */
  RunJoin(
      RunProgress stored,
      MapState<Long, byte[]> eventBatches,
      MapState<Long, byte[]> flowTables,
      RunAnalysis analysis) {
    this.analysis = analysis;
    this.progress = stored.toBuilder();
    this.eventBatches = eventBatches;
    this.flowTables = flowTables;
    history = new EventHistory(stored.getEventsStart());
  }

  RunProgress.Builder getProgress() {
    return progress;
  }

  /**
   * Returns the partition of the run's first batch, or null before that batch. Attributions use the
   * same partition, so that they stay in order when partitions are added.
   */
  Integer getPacketPartition() {
    return progress.hasPacketPartition() ? progress.getPacketPartition() : null;
  }

  boolean hasPendingBatches() {
    return progress.getTablesReleased() < progress.getTablesEnd();
  }

  /** Returns a timeout marker positioned after all records that have been read. */
  Cut buildTimeoutMarker() {
    return Cut.newBuilder()
        .setLastPacketSequence(progress.getPacketSequence())
        .setLastFactSequence(progress.getEventSequence())
        .build();
  }

  /**
   * Returns whether the packet stream has a timeout marker and the probe has sent nothing since.
   */
  boolean isTimedOut() {
    return progress.getPacketMarker().getLastPacketSequence() == progress.getPacketSequence()
        && progress.getPacketMarker().getLastFactSequence() >= progress.getEventSequence();
  }

  /** Stores a serialized flow table or timeout marker, unless it is a duplicate or outdated. */
  void addPackets(byte[] encoded, byte[] samples) throws Exception {
    FlowTable table = FlowTable.parseFrom(encoded);
    Header header = table.getHeader();
    boolean isAccepted =
        table.hasTimeoutMarker()
            ? acceptTimeoutMarker(table.getTimeoutMarker())
            : acceptBatch(table);
    if (!isAccepted) {
      return;
    }
    byte[] applications =
        table.hasTimeoutMarker()
            ? new byte[0]
            : analysis.parseSamples(samples, header.getCompleteBeforeNs());
    // Concatenated protobuf messages parse as one message with the fields of both.
    flowTables.put(
        progress.getTablesEnd(),
        applications.length == 0 ? encoded : Arrays.concatenate(encoded, applications));
    progress
        .setTablesEnd(progress.getTablesEnd() + 1)
        .setPendingBytes(progress.getPendingBytes() + measurePendingBytes(table));
  }

  /** Records a marker that follows the latest batch, and returns whether it must be stored. */
  private boolean acceptTimeoutMarker(Cut marker) {
    if (marker.getLastPacketSequence() != progress.getPacketSequence()) {
      return false;
    }
    progress.setPacketMarker(marker);
    return !progress.getPacketsEnded();
  }

  /** Records the position of a new batch. Returns false for a duplicate, or after the run's end. */
  private boolean acceptBatch(FlowTable table) {
    Header header = table.getHeader();
    if (progress.getPacketsEnded() || header.getSequence() <= progress.getPacketSequence()) {
      return false;
    }
    progress.setPacketSequence(header.getSequence()).setPacketsEnded(header.getEnd());
    if (!progress.hasPacketPartition()) {
      progress.setPacketPartition(table.getPosition().getPartition());
    }
    return true;
  }

  /**
   * Returns the table's size without the analysis's fields, which must not cause a timeout marker.
   */
  private static int measurePendingBytes(FlowTable table) {
    return table.toBuilder()
        .clearDetails()
        .clearApplications()
        .clearUnparsedDnsCount()
        .build()
        .getSerializedSize();
  }

  /** Stores a serialized process batch or timeout marker, unless it is a duplicate or outdated. */
  void addEvents(byte[] encoded, int partition, boolean isSigned) throws Exception {
    ProcessBatch batch = ProcessBatch.parseFrom(encoded);
    long markerSequence = batch.getCut().getLastPacketSequence();
    if (progress.getFinished()
        || (batch.hasCut()
            ? markerSequence <= progress.getEventMarkerSequence()
            : batch.getHeader().getSequence() <= progress.getEventSequence())) {
      return;
    }
    if (batch.hasCut()) {
      progress.setEventMarkerSequence(markerSequence);
    } else {
      progress.setEventSequence(batch.getHeader().getSequence()).setEventPartition(partition);
    }
    if (!isSigned) {
      progress.clearSignedEventsStart();
    } else if (!progress.hasSignedEventsStart()) {
      progress.setSignedEventsStart(progress.getEventsEnd());
    }
    eventBatches.put(progress.getEventsEnd(), encoded);
    progress.setEventsEnd(progress.getEventsEnd() + 1);
  }

  /** Emits an attribution for each batch that is ready. {@code runHeader} has the host and run. */
  void releaseBatches(Header runHeader, Consumer<Attribution> out) throws Exception {
    while (hasPendingBatches()) {
      if (nextTable == null) {
        nextTable = loadTable(progress.getTablesReleased());
      }
      if (nextTable.hasTimeoutMarker()) {
        Header lastHeader =
            runHeader.toBuilder()
                .setSequence(nextTable.getTimeoutMarker().getLastPacketSequence())
                .build();
        out.accept(createAttribution(lastHeader).setCut(nextTable.getTimeoutMarker()).build());
        analysis.handleTimeout(lastHeader);
        markReleased(nextTable);
      } else if (loadEventsFor(nextTable) && loadFragmentsFor(nextTable)) {
        Names.Builder batchAttribution = attributeBatch(nextTable);
        markReleased(nextTable);
        pruneState(nextTable);
        batchAttribution.setLacksSnapshot(history.lacksSnapshot());
        out.accept(createAttribution(nextTable.getHeader()).setNames(batchAttribution).build());
      } else {
        return;
      }
      nextTable = null;
    }
  }

  /**
   * Loads the events that {@code table} needs. Returns true if they are complete or have timed out.
   */
  private boolean loadEventsFor(FlowTable table) throws Exception {
    long sequence = table.getHeader().getSequence();
    long requiredNs = table.getEndNs() + Time.LOOK_AHEAD;
    while (history.getWatermarkNs() <= requiredNs
        && history.getNextRecord() < progress.getEventsEnd()) {
      ProcessBatch batch = ProcessBatch.parseFrom(eventBatches.get(history.getNextRecord()));
      if (batch.hasCut() && batch.getCut().getLastPacketSequence() >= sequence) {
        return true;
      }
      history.addBatch(batch);
    }
    return history.getWatermarkNs() > requiredNs;
  }

  /**
   * Loads the first fragments that {@code table} needs, which may be in later batches. Returns true
   * if they are complete or have timed out.
   */
  private boolean loadFragmentsFor(FlowTable table) throws Exception {
    if (!table.getHasFragments()) {
      return true;
    }
    long requiredNs = table.getEndNs() + Time.LOOK_AHEAD;
    fragmentsEnd = Math.max(fragmentsEnd, progress.getTablesStart());
    for (;
        fragmentsWatermarkNs <= requiredNs && fragmentsEnd < progress.getTablesEnd();
        fragmentsEnd++) {
      if (!flowTables.contains(fragmentsEnd)) {
        continue;
      }
      FlowTable next = loadTable(fragmentsEnd);
      if (next.hasTimeoutMarker()) {
        return true;
      }
      if (next.getHasFragments()) {
        fragments.addPackets(FlowTables.unpackPackets(next));
      }
      Header header = next.getHeader();
      fragmentsWatermarkNs = header.getEnd() ? Time.NEVER : header.getCompleteBeforeNs();
    }
    return fragmentsWatermarkNs > requiredNs;
  }

  private Names.Builder attributeBatch(FlowTable table) {
    long lostPacketCount =
        table.getCounts().getLostRingFull() + table.getCounts().getLostUnwatched();
    List<Packet> packets = FlowTables.unpackPackets(table);
    PacketOwners[] packetOwners = new PacketOwners[packets.size()];
    Names.Builder batchAttribution =
        BatchLabeler.labelPackets(
                packets, history, fragments, history.getWatermarkNs(), packetOwners)
            .setBatch(table.getPosition())
            .setPublished(table.getCounts().getPublished())
            .setLost(Math.max(0, lostPacketCount - progress.getReleasedLostCount()))
            .setCounts(table.getCounts())
            .setClockOffsetNs(table.getClockOffsetNs())
            .setFactSequence(history.getSequence())
            .setRules(RULES_VERSION)
            .setSoftware(SOFTWARE_VERSION)
            .setHistory(ProcessHistoryBuilder.buildForBatch(table, history, progress));
    if (progress.hasSignedEventsStart()
        && progress.getSignedEventsStart() <= progress.getEventsStart()) {
      batchAttribution.setHostKey(table.getHostKey());
    }
    analysis.analyzeBatch(table, packets, packetOwners, batchAttribution);
    progress.setReleasedLostCount(lostPacketCount).setFinished(table.getHeader().getEnd());
    return batchAttribution;
  }

  private void markReleased(FlowTable released) throws Exception {
    if (!released.getHasFragments()) {
      flowTables.remove(progress.getTablesReleased());
    }
    progress
        .setTablesReleased(progress.getTablesReleased() + 1)
        .setPendingBytes(progress.getPendingBytes() - measurePendingBytes(released));
  }

  private static Attribution.Builder createAttribution(Header header) {
    return Attribution.newBuilder().setVersion(Topics.VERSION).setHeader(header);
  }

  private void pruneState(FlowTable released) throws Exception {
    // Later packets follow the watermark, but their first fragments may precede it by the look-
    // ahead.
    long requiredNs = released.getHeader().getCompleteBeforeNs() - Time.LOOK_AHEAD;
    long firstNeeded = history.pruneBefore(requiredNs);
    if (progress.getFinished()) {
      eventBatches.clear();
      flowTables.clear();
      progress.setEventsStart(progress.getEventsEnd()).setTablesStart(progress.getTablesEnd());
      return;
    }
    fragments.pruneBefore(requiredNs);
    long tableNumber = progress.getTablesStart();
    while (tableNumber < progress.getTablesReleased()
        && (!flowTables.contains(tableNumber) || loadTable(tableNumber).getEndNs() < requiredNs)) {
      flowTables.remove(tableNumber++);
    }
    progress.setTablesStart(tableNumber);
    for (long recordNumber = progress.getEventsStart();
        recordNumber < firstNeeded;
        recordNumber++) {
      eventBatches.remove(recordNumber);
    }
    progress.setEventsStart(firstNeeded);
  }

  private FlowTable loadTable(long tableNumber) throws Exception {
    return FlowTable.parseFrom(flowTables.get(tableNumber));
  }
}
