package pidcap.enricher.join;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.google.protobuf.ByteString;
import com.google.protobuf.Message;
import java.io.IOException;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.stream.Stream;
import org.apache.flink.api.common.state.ValueStateDescriptor;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.api.common.typeutils.base.array.BytePrimitiveArraySerializer;
import org.apache.flink.runtime.checkpoint.OperatorSubtaskState;
import org.apache.flink.runtime.state.KeyedStateBackend;
import org.apache.flink.runtime.state.VoidNamespace;
import org.apache.flink.runtime.state.VoidNamespaceSerializer;
import org.apache.flink.runtime.state.storage.JobManagerCheckpointStorage;
import org.apache.flink.streaming.api.watermark.Watermark;
import org.apache.flink.streaming.util.KeyedTwoInputStreamOperatorTestHarness;
import pidcap.enricher.analysis.AnalysisOptions;
import pidcap.enricher.model.OutputRecord;
import pidcap.enricher.model.Topics;
import pidcap.v1.Attribution;
import pidcap.v1.Label;
import pidcap.v1.Names;
import pidcap.v1.PacketBatch;
import pidcap.v1.ProcessBatch;

/**
 * Runs the production operator on Flink's test harness, with input prepared as the Kafka sources
 * prepare it.
 */
public final class JoinHarness {
  private static final ObjectMapper JSON = new ObjectMapper();
  public static final InputRecord.Authorizer ALLOW_ALL =
      (host, isTimeoutMarker) -> ByteString.EMPTY;

  public InputRecord.Authorizer authorizer = ALLOW_ALL;
  public final List<Attribution> attributions = new ArrayList<>();
  public final AnalysisOptions analysisOptions = new AnalysisOptions();
  public final List<JsonNode> connections = new ArrayList<>();
  public final List<JsonNode> alerts = new ArrayList<>();
  final List<Message> timeoutMarkers = new ArrayList<>();
  private KeyedTwoInputStreamOperatorTestHarness<String, InputRecord, InputRecord, OutputRecord>
      harness;
  private final RejectionQuota quota = new RejectionQuota();
  private long nowMs = 1;

  private final Long replayEndMs;

  public JoinHarness() throws Exception {
    this(null);
  }

  JoinHarness(Long replayEndMs) throws Exception {
    this(replayEndMs, true);
  }

  public JoinHarness(Long replayEndMs, boolean isConnectionLogEnabled) throws Exception {
    analysisOptions.isConnectionLogDisabled = !isConnectionLogEnabled;
    this.replayEndMs = replayEndMs;
    startOperator(null);
  }

  private void startOperator(OperatorSubtaskState state) throws Exception {
    harness =
        new KeyedTwoInputStreamOperatorTestHarness<>(
            new JoinOperator(replayEndMs, analysisOptions),
            InputRecord::runKey,
            InputRecord::runKey,
            Types.STRING);
    harness.setCheckpointStorage(new JobManagerCheckpointStorage(64 << 20));
    if (state != null) {
      harness.initializeState(state);
    }
    harness.open();
    harness.setProcessingTime(nowMs);
  }

  public void sendRecords(Message... records) throws Exception {
    for (Message record : records) {
      sendRawRecord(
          record instanceof PacketBatch ? Topics.PACKETS : Topics.PROCESSES,
          0,
          record.toByteArray());
    }
  }

  public void sendRawRecord(String topic, long offset, byte[] value) throws Exception {
    if (topic.equals(Topics.PACKETS)) {
      harness.processElement1(
          InputRecord.parseRecord(topic, 0, offset, value, authorizer, quota, analysisOptions), 0);
    } else {
      harness.processElement2(
          InputRecord.parseRecord(topic, 0, offset, value, authorizer, quota, analysisOptions), 0);
    }
    collectOutput();
  }

  void advanceTime(Duration time) throws Exception {
    nowMs += time.toMillis();
    harness.setProcessingTime(nowMs);
    collectOutput();
  }

  /** Advances time by the idle timeout, and sends the resulting timeout markers back as input. */
  void triggerTimeout() throws Exception {
    advanceTime(AttributionFunction.IDLE_TIMEOUT);
    List<Message> published = List.copyOf(timeoutMarkers);
    timeoutMarkers.clear();
    sendRecords(published.toArray(Message[]::new));
  }

  void sendFinalWatermark() throws Exception {
    harness.processBothWatermarks(Watermark.MAX_WATERMARK);
    collectOutput();
  }

  void endInput() throws Exception {
    harness.getOperator().finish();
    collectOutput();
  }

  public void checkpointAndRestore() throws Exception {
    restoreFrom(harness.snapshot(1, nowMs));
  }

  public void restoreFrom(OperatorSubtaskState state) throws Exception {
    harness.close();
    startOperator(state);
  }

  public List<String> listStateKeys(String stateName) {
    try (Stream<String> keys =
        harness
            .getOperator()
            .<String>getKeyedStateBackend()
            .getKeys(stateName, VoidNamespace.INSTANCE)) {
      return keys.toList();
    }
  }

  public byte[] readValueState(String runKey, String stateName) throws Exception {
    KeyedStateBackend<String> backend = harness.getOperator().getKeyedStateBackend();
    backend.setCurrentKey(runKey);
    ValueStateDescriptor<byte[]> descriptor =
        new ValueStateDescriptor<>(stateName, BytePrimitiveArraySerializer.INSTANCE);
    return backend
        .getPartitionedState(VoidNamespace.INSTANCE, VoidNamespaceSerializer.INSTANCE, descriptor)
        .value();
  }

  public long measureCheckpointBytes() throws Exception {
    return harness.snapshot(1, nowMs).getStateSize();
  }

  boolean isStateEmpty() {
    return harness.numKeyedStateEntries() == 0;
  }

  private void collectOutput() throws IOException {
    for (OutputRecord output : harness.extractOutputValues()) {
      if (output.topic().equals(Topics.ATTRIBUTIONS)) {
        attributions.add(Attribution.parseFrom(output.value()));
      } else if (Topics.isAnalysisTopic(output.topic())) {
        (output.topic().equals(Topics.ALERTS) ? alerts : connections)
            .add(JSON.readTree(output.value()));
      } else if (output.topic().equals(Topics.PACKETS)) {
        timeoutMarkers.add(PacketBatch.parseFrom(output.value()));
      } else {
        timeoutMarkers.add(ProcessBatch.parseFrom(output.value()));
      }
    }
    harness.getOutput().clear();
  }

  /**
   * Returns the owner of each packet so far: "p7", "p7>p8" with a peer, or a reason such as
   * "NO_SOCKET".
   */
  public List<String> listOwners() {
    List<String> owners = new ArrayList<>();
    for (Attribution attribution : attributions) {
      Names names = attribution.getNames();
      for (int span = 0; span < names.getSpanLabelsCount(); span++) {
        Label label = names.getLabels(names.getSpanLabels(span));
        String name =
            label.getNoneValue() != 0
                ? label.getNone().name().replace("REASON_", "")
                : getProcessName(names, label.getProcess());
        owners.addAll(
            Collections.nCopies(
                names.getSpanPackets(span),
                label.hasPeer() ? name + ">" + getProcessName(names, label.getPeer()) : name));
      }
    }
    return owners;
  }

  public static Attribution stripConnectionLog(Attribution attribution) {
    return attribution.hasNames()
        ? attribution.toBuilder()
            .setNames(attribution.getNames().toBuilder().clearConnectionLog())
            .build()
        : attribution;
  }

  private static String getProcessName(Names names, int index) {
    return names.getProcesses(index).getProcess().getName().toStringUtf8();
  }
}
