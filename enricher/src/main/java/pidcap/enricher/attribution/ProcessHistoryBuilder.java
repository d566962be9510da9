package pidcap.enricher.attribution;

import java.util.List;
import java.util.function.Consumer;
import pidcap.enricher.model.Time;
import pidcap.state.FlowTable;
import pidcap.state.RunProgress;
import pidcap.v1.Fact;
import pidcap.v1.ProcessHistory;

/** Builds the process history that the archive stores beside each minute's packets. */
public final class ProcessHistoryBuilder {
  /**
   * The size above which processes lose their executable and arguments. Above BYTES_MAX, events are
   * only counted.
   */
  private static final int UNABRIDGED_BYTES_MAX = 16 << 20;

  private static final int BYTES_MAX = 24 << 20;

  private final ProcessHistory.Builder processHistory = ProcessHistory.newBuilder();
  private long totalBytes;

  private ProcessHistoryBuilder() {}

  /**
   * Returns the history from the previous batch to the watermark of {@code table}, and records that
   * position in {@code progress}. A new minute starts with its live processes.
   */
  public static ProcessHistory.Builder buildForBatch(
      FlowTable table, EventHistory history, RunProgress.Builder progress) {
    ProcessHistoryBuilder builder = new ProcessHistoryBuilder();
    long watermarkNs = table.getHeader().getCompleteBeforeNs();
    long fromNs = progress.getHistoryBeforeNs();
    long untilNs =
        table.getHeader().getEnd() ? Time.NEVER : Math.min(watermarkNs, history.getWatermarkNs());
    if (untilNs <= fromNs) {
      return builder.processHistory;
    }
    long minute = Math.floorDiv(watermarkNs + table.getClockOffsetNs(), Time.MINUTE);
    if (minute != progress.getHistoryMinute()) {
      long minuteStartNs = Math.max(fromNs, minute * Time.MINUTE - table.getClockOffsetNs());
      builder.addEvents(
          history.getEventsAt(minuteStartNs).listLiveProcesses(minuteStartNs),
          builder.processHistory::addStanding);
    }
    builder.addEvents(history.drainProcessEvents(fromNs, untilNs), builder.processHistory::addNews);
    progress.setHistoryBeforeNs(untilNs).setHistoryMinute(minute);
    return builder.processHistory;
  }

  private void addEvents(List<Fact> events, Consumer<Fact> destination) {
    for (Fact original : events) {
      Fact event =
          original.hasProcess() && totalBytes > UNABRIDGED_BYTES_MAX
              ? original.toBuilder()
                  .setProcess(BatchLabeler.abridgeProcess(original.getProcess()))
                  .build()
              : original;
      totalBytes += event.getSerializedSize();
      if (totalBytes > BYTES_MAX) {
        processHistory.setOmitted(processHistory.getOmitted() + 1);
      } else {
        destination.accept(event);
      }
    }
  }
}
