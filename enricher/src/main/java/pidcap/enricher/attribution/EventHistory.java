package pidcap.enricher.attribution;

import java.util.ArrayList;
import java.util.List;
import pidcap.enricher.model.Time;
import pidcap.v1.Fact;
import pidcap.v1.Header;
import pidcap.v1.Loss;
import pidcap.v1.ProcessBatch;

/**
 * One probe run's events, grouped by the snapshot that they follow. A packet is attributed from the
 * latest snapshot before it and from nothing older, so the result does not depend on where reading
 * began.
 */
public final class EventHistory {
  /**
   * A snapshot and the events after it. {@code firstRecord} is the number of the snapshot's first
   * stored record.
   */
  private record Generation(long snapshotNs, long firstRecord, EventIndex events) {}

  private final List<Generation> generations = new ArrayList<>();

  /** Process, exit and loss events that have not been added to the process history yet. */
  private final List<Fact> pendingProcessEvents = new ArrayList<>();

  private boolean hasFirstRecord;
  private long nextRecord;
  private long sequence;
  private long watermarkNs;

  /** The number of the expected next part of the newest snapshot, or 0. */
  private int nextPart;

  public EventHistory(long firstRecord) {
    nextRecord = firstRecord;
    EventIndex beforeAnySnapshot = new EventIndex();
    beforeAnySnapshot.markLostFrom(0);
    generations.add(new Generation(Long.MIN_VALUE, firstRecord, beforeAnySnapshot));
  }

  /** Adds {@code batch}, which must be the stored record number {@link #nextRecord}. */
  public void addBatch(ProcessBatch batch) {
    long recordNumber = nextRecord++;
    if (batch.hasCut()) {
      return;
    }
    Header header = batch.getHeader();
    hasFirstRecord |= header.getSequence() == 1;
    if (header.getSequence() != sequence + 1) {
      generations.forEach(generation -> generation.events().markLostFrom(watermarkNs));
      pendingProcessEvents.add(
          Fact.newBuilder()
              .setTimeNs(watermarkNs)
              .setLoss(Loss.newBuilder().setFromNs(watermarkNs))
              .build());
    }
    sequence = header.getSequence();
    watermarkNs = header.getEnd() ? Time.NEVER : header.getCompleteBeforeNs();
    if (!batch.hasSnapshot()) {
      nextPart = 0;
      generations.forEach(
          generation -> batch.getFactsList().forEach(generation.events()::addEvent));
      batch.getFactsList().stream()
          .filter(EventHistory::isProcessEvent)
          .forEach(pendingProcessEvents::add);
      return;
    }
    if (batch.getSnapshot().getPart() == 0) {
      generations.add(
          new Generation(batch.getSnapshot().getTakenNs(), recordNumber, new EventIndex()));
      nextPart = 0;
    }
    if (batch.getSnapshot().getPart() == nextPart) {
      nextPart++;
      addFromSnapshot(batch);
    }
  }

  private static boolean isProcessEvent(Fact event) {
    return event.hasProcess()
        || event.hasExit()
        || (event.hasLoss() && !event.getLoss().getLeasesOnly());
  }

  /**
   * Adds one part of a snapshot. At the start of a run, and after a loss, a snapshot is the first
   * report of some processes.
   */
  private void addFromSnapshot(ProcessBatch batch) {
    Generation newest = generations.get(generations.size() - 1);
    EventIndex previous = generations.get(Math.max(0, generations.size() - 2)).events();
    for (Fact event : batch.getFactsList()) {
      if (event.hasProcess() && previous.findProcess(event.getProcess().getId()) == null) {
        pendingProcessEvents.add(event.toBuilder().setTimeNs(newest.snapshotNs()).build());
      }
      newest.events().addFromSnapshot(event);
    }
  }

  /**
   * Removes the pending process events before {@code untilNs}, and returns those from {@code
   * fromNs} on. Older ones were returned before a restore.
   */
  List<Fact> drainProcessEvents(long fromNs, long untilNs) {
    List<Fact> drained =
        pendingProcessEvents.stream()
            .filter(event -> event.getTimeNs() >= fromNs && event.getTimeNs() < untilNs)
            .toList();
    pendingProcessEvents.removeIf(event -> event.getTimeNs() < untilNs);
    return drained;
  }

  /**
   * Returns whether attribution may still depend on events that retention has deleted from the
   * topic.
   */
  public boolean lacksSnapshot() {
    return !hasFirstRecord && generations.get(0).snapshotNs() == Long.MIN_VALUE;
  }

  public long getSequence() {
    return sequence;
  }

  public long getNextRecord() {
    return nextRecord;
  }

  /** Returns the time before which every event has been added or declared lost. */
  public long getWatermarkNs() {
    return watermarkNs;
  }

  EventIndex getEventsAt(long timeNs) {
    return generations.get(findGenerationIndex(timeNs)).events();
  }

  /**
   * Drops the generations that no packet from {@code timeNs} on needs. Returns the number of the
   * first record that is still needed.
   */
  public long pruneBefore(long timeNs) {
    generations.subList(0, findGenerationIndex(timeNs)).clear();
    return generations.get(0).firstRecord();
  }

  private int findGenerationIndex(long timeNs) {
    int index = generations.size() - 1;
    while (index > 0 && generations.get(index).snapshotNs() > timeNs) {
      index--;
    }
    return index;
  }
}
