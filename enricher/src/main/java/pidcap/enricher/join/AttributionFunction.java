package pidcap.enricher.join;

import java.io.IOException;
import java.time.Duration;
import java.util.HashMap;
import java.util.Map;
import java.util.function.Consumer;
import org.apache.flink.api.common.functions.OpenContext;
import org.apache.flink.api.common.state.MapState;
import org.apache.flink.api.common.state.MapStateDescriptor;
import org.apache.flink.api.common.state.ValueState;
import org.apache.flink.api.common.state.ValueStateDescriptor;
import org.apache.flink.api.common.typeinfo.PrimitiveArrayTypeInfo;
import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.TaskManagerOptions;
import org.apache.flink.metrics.Counter;
import org.apache.flink.streaming.api.TimerService;
import org.apache.flink.streaming.api.functions.co.KeyedCoProcessFunction;
import org.apache.flink.streaming.api.operators.StreamingRuntimeContext;
import org.apache.flink.util.Collector;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import pidcap.enricher.analysis.AnalysisOptions;
import pidcap.enricher.analysis.AnalysisPool;
import pidcap.enricher.analysis.RunAnalysis;
import pidcap.enricher.model.OutputRecord;
import pidcap.enricher.model.Topics;
import pidcap.state.FlowTable;
import pidcap.state.RunProgress;
import pidcap.v1.Header;
import pidcap.v1.PacketBatch;
import pidcap.v1.ProcessBatch;

/**
 * Keeps the {@link RunJoin} of each probe run in Flink's keyed state. A run is one execution of a
 * probe on one host. Runs advance by the watermarks in their own records, never by Flink's. The
 * wall clock decides only when a run times out, and that decision takes effect only after it has
 * been written to Kafka as a timeout marker (the protobuf {@code Cut}) and read back.
 *
 * <p>The packet stream gets its marker first. Reading that marker back proves that Kafka is
 * available and the probe is idle. Only then does the process stream get one, which leaves the
 * packets of the last second unattributed.
 */
public final class AttributionFunction
    extends KeyedCoProcessFunction<String, InputRecord, InputRecord, OutputRecord> {
  /** Idle time before each of the two timeout markers. Must exceed the probe's reconnect jitter. */
  static final Duration IDLE_TIMEOUT = Duration.ofSeconds(15);

  /**
   * The time for which an active run's batches wait for process events, unless they exceed
   * PENDING_BYTES_MAX first.
   */
  static final Duration EVENTS_TIMEOUT = Duration.ofMinutes(10);

  private static final long PENDING_BYTES_MAX = 256L << 20;

  /**
   * Idle time after which a run's state is deleted. If the run resumes, attribution resumes at its
   * next snapshot. A replay gives the same result, because by then the topics have deleted the
   * earlier records too.
   */
  static final Duration STATE_RETENTION = Duration.ofDays(8);

  public static final String REJECTED_METRIC = "rejectedRecords";

  /** The log line that deploy/stack waits for. */
  public static final String READY_MESSAGE = "joining packets and processes";

  private static final long serialVersionUID = 1;
  private static final Logger LOG = LoggerFactory.getLogger(AttributionFunction.class);

  /**
   * The in-memory state of a run. Its timeouts restart after a restore, because the job caused that
   * delay.
   */
  private static final class ActiveRun {
    final RunJoin join;
    final RunAnalysis analysis;
    long lastReleaseMs;
    long lastSeenMs;

    ActiveRun(RunJoin join, RunAnalysis analysis, long nowMs) {
      this.analysis = analysis;
      this.join = join;
      lastReleaseMs = nowMs;
      lastSeenMs = nowMs;
    }
  }

  /** The wall-clock time of a replay's end offsets. Null for the live job. */
  private final Long replayEndMs;

  private final AnalysisOptions options;

  private transient ValueState<byte[]> progressState;
  private transient ValueState<byte[]> analysisState;
  private transient AnalysisPool analysisPool;
  private transient MapState<Long, byte[]> eventBatches;
  private transient MapState<Long, byte[]> flowTables;
  private transient Map<String, ActiveRun> activeRuns;
  private transient Counter rejectedCounter;

  AttributionFunction(Long replayEndMs, AnalysisOptions options) {
    this.options = options;
    this.replayEndMs = replayEndMs;
  }

  @Override
  public void open(OpenContext context) {
    TypeInformation<byte[]> byteArrayType = PrimitiveArrayTypeInfo.BYTE_PRIMITIVE_ARRAY_TYPE_INFO;
    progressState =
        getRuntimeContext().getState(new ValueStateDescriptor<>("progress-v1", byteArrayType));
    analysisState =
        getRuntimeContext().getState(new ValueStateDescriptor<>("analysis-v1", byteArrayType));
    eventBatches =
        getRuntimeContext()
            .getMapState(new MapStateDescriptor<>("facts-v1", Types.LONG, byteArrayType));
    flowTables =
        getRuntimeContext()
            .getMapState(new MapStateDescriptor<>("flow-tables-v1", Types.LONG, byteArrayType));
    activeRuns = new HashMap<>();
    Configuration clusterConfiguration =
        ((StreamingRuntimeContext) getRuntimeContext())
            .getTaskManagerRuntimeInfo()
            .getConfiguration();
    analysisPool =
        new AnalysisPool(
            options,
            options.getHeapBytesMax()
                / clusterConfiguration.get(TaskManagerOptions.NUM_TASK_SLOTS));
    rejectedCounter = getRuntimeContext().getMetricGroup().counter(REJECTED_METRIC);
    LOG.info(READY_MESSAGE);
  }

  @Override
  public void processElement1(InputRecord packets, Context context, Collector<OutputRecord> out)
      throws Exception {
    if (!forwardIfRejected(packets, out)) {
      ActiveRun run = getOrRestoreRun(context);
      run.join.addPackets(packets.value(), packets.applicationSamples());
      advanceRun(run, context, out);
    }
  }

  @Override
  public void processElement2(InputRecord processes, Context context, Collector<OutputRecord> out)
      throws Exception {
    if (!forwardIfRejected(processes, out)) {
      ActiveRun run = getOrRestoreRun(context);
      run.join.addEvents(processes.value(), processes.partition(), processes.signed());
      advanceRun(run, context, out);
    }
  }

  private boolean forwardIfRejected(InputRecord input, Collector<OutputRecord> out) {
    if (!input.isRejected()) {
      return false;
    }
    rejectedCounter.inc();
    out.collect(new OutputRecord(Topics.ATTRIBUTIONS, input.runKey(), null, input.value()));
    return true;
  }

  private ActiveRun getOrRestoreRun(Context context) throws Exception {
    ActiveRun run = activeRuns.get(context.getCurrentKey());
    if (run == null) {
      byte[] stored = progressState.value();
      RunAnalysis analysis = analysisPool.openAnalysis(analysisState.value());
      RunJoin join =
          new RunJoin(
              stored == null ? RunProgress.getDefaultInstance() : RunProgress.parseFrom(stored),
              eventBatches,
              flowTables,
              analysis);
      run = new ActiveRun(join, analysis, context.timerService().currentProcessingTime());
      activeRuns.put(context.getCurrentKey(), run);
    }
    return run;
  }

  private void advanceRun(ActiveRun run, Context context, Collector<OutputRecord> out)
      throws Exception {
    long nowMs = context.timerService().currentProcessingTime();
    run.lastSeenMs = nowMs;
    releaseBatches(run, context.getCurrentKey(), out);
    RunProgress.Builder progress = run.join.getProgress();
    if (replayEndMs != null) {
      progress.setLastSeenMs(Math.max(progress.getLastSeenMs(), context.timestamp()));
      context.timerService().registerEventTimeTimer(Long.MAX_VALUE);
      return;
    }
    long dueMs = nowMs + IDLE_TIMEOUT.toMillis();
    saveProgress(
        progress.setLastSeenMs(nowMs),
        progress.getTimerMs() == 0 ? dueMs : Math.min(progress.getTimerMs(), dueMs),
        context.timerService());
  }

  private static void releaseBatches(ActiveRun run, String runKey, Collector<OutputRecord> out)
      throws Exception {
    Header header = InputRecord.parseRunKey(runKey);
    run.join.releaseBatches(
        header,
        attribution -> {
          run.lastReleaseMs = run.lastSeenMs;
          out.collect(
              new OutputRecord(
                  Topics.ATTRIBUTIONS,
                  header.getHost(),
                  run.join.getPacketPartition(),
                  attribution.toByteArray()));
        });
    run.analysis.drainOutputs().forEach(out::collect);
  }

  /**
   * Writes the analyses to keyed state before a checkpoint. Writing them after each batch would
   * cost more than the analysis itself.
   */
  void storeAnalyses(Consumer<String> selectRun) throws IOException {
    for (Map.Entry<String, ActiveRun> run : activeRuns.entrySet()) {
      selectRun.accept(run.getKey());
      storeAnalysis(run.getValue());
    }
  }

  private void storeAnalysis(ActiveRun run) throws IOException {
    if (run.analysis.hasChanged()) {
      byte[] stored = run.analysis.serializeState();
      if (stored == null || run.join.getProgress().getFinished()) {
        analysisState.clear();
      } else {
        analysisState.update(stored);
      }
    }
  }

  @Override
  public void onTimer(long dueMs, OnTimerContext context, Collector<OutputRecord> out)
      throws Exception {
    ActiveRun run = getOrRestoreRun(context);
    RunProgress.Builder progress = run.join.getProgress();
    boolean isOpen =
        !progress.getFinished() && (!run.join.isTimedOut() || run.join.hasPendingBatches());
    if (replayEndMs != null) {
      if (isOpen && progress.getLastSeenMs() + 2 * IDLE_TIMEOUT.toMillis() < replayEndMs) {
        applyTimeoutImmediately(run, context.getCurrentKey(), out);
      }
    } else if (isOpen) {
      checkTimeouts(run, context, out);
    } else {
      unloadRun(run, context);
    }
  }

  /** Publishes a timeout marker if one is due, and sets the timer for the next check. */
  private void checkTimeouts(ActiveRun run, Context context, Collector<OutputRecord> out)
      throws Exception {
    long nowMs = context.timerService().currentProcessingTime();
    RunProgress.Builder progress = run.join.getProgress();
    Header runHeader = InputRecord.parseRunKey(context.getCurrentKey());
    long idleDeadlineMs = run.lastSeenMs + IDLE_TIMEOUT.toMillis();
    if (nowMs >= idleDeadlineMs) {
      out.collect(
          run.join.isTimedOut()
              ? buildEventTimeoutMarker(runHeader, run.join)
              : buildPacketTimeoutMarker(runHeader, run.join));
      saveProgress(progress, nowMs + IDLE_TIMEOUT.toMillis(), context.timerService());
      return;
    }
    boolean isOverdue = nowMs >= run.lastReleaseMs + EVENTS_TIMEOUT.toMillis();
    if (run.join.hasPendingBatches()
        && (isOverdue || progress.getPendingBytes() > PENDING_BYTES_MAX)) {
      out.collect(buildEventTimeoutMarker(runHeader, run.join));
    }
    saveProgress(progress, idleDeadlineMs, context.timerService());
  }

  /** Removes an ended or timed-out run from memory, and deletes its state after STATE_RETENTION. */
  private void unloadRun(ActiveRun run, Context context) throws Exception {
    storeAnalysis(run);
    analysisPool.closeAnalysis(run.analysis);
    activeRuns.remove(context.getCurrentKey());
    RunProgress.Builder progress = run.join.getProgress();
    long expiryMs = progress.getLastSeenMs() + STATE_RETENTION.toMillis();
    if (context.timerService().currentProcessingTime() < expiryMs) {
      saveProgress(progress, expiryMs, context.timerService());
    } else {
      progressState.clear();
      analysisState.clear();
      eventBatches.clear();
      flowTables.clear();
    }
  }

  /**
   * Applies both timeout markers without publishing them, for a replay of topics that no live job
   * has read.
   */
  private static void applyTimeoutImmediately(
      ActiveRun run, String runKey, Collector<OutputRecord> out) throws Exception {
    run.join.addPackets(
        FlowTable.newBuilder()
            .setTimeoutMarker(run.join.buildTimeoutMarker())
            .build()
            .toByteArray(),
        new byte[0]);
    run.join.addEvents(
        buildEventTimeoutMarker(InputRecord.parseRunKey(runKey), run.join).value(), 0, true);
    releaseBatches(run, runKey, out);
  }

  private static OutputRecord buildPacketTimeoutMarker(Header runHeader, RunJoin join) {
    RunProgress.Builder progress = join.getProgress();
    LOG.warn(
        "{} is idle: publishing a timeout marker to seal its file after batch {}",
        runHeader.getHost(),
        progress.getPacketSequence());
    PacketBatch.Builder record =
        PacketBatch.newBuilder().setVersion(Topics.VERSION).setHeader(runHeader);
    return new OutputRecord(
        Topics.PACKETS,
        runHeader.getHost(),
        join.getPacketPartition(),
        record.setCut(join.buildTimeoutMarker()).build().toByteArray());
  }

  private static OutputRecord buildEventTimeoutMarker(Header runHeader, RunJoin join) {
    RunProgress.Builder progress = join.getProgress();
    LOG.warn(
        "timed out waiting for the process events of {} up to batch {}",
        runHeader.getHost(),
        progress.getPacketSequence());
    ProcessBatch.Builder record =
        ProcessBatch.newBuilder().setVersion(Topics.VERSION).setHeader(runHeader);
    return new OutputRecord(
        Topics.PROCESSES,
        runHeader.getHost(),
        progress.hasEventPartition() ? progress.getEventPartition() : null,
        record.setCut(join.buildTimeoutMarker()).build().toByteArray());
  }

  /** Stores {@code progress} and moves the run's only timer to {@code timerMs}. */
  private void saveProgress(RunProgress.Builder progress, long timerMs, TimerService timers)
      throws Exception {
    if (timerMs != progress.getTimerMs()) {
      timers.deleteProcessingTimeTimer(progress.getTimerMs());
      timers.registerProcessingTimeTimer(timerMs);
    }
    progressState.update(progress.setTimerMs(timerMs).build().toByteArray());
  }
}
