package pidcap.enricher.analysis;

import static org.assertj.core.api.Assertions.assertThat;

import com.fasterxml.jackson.databind.JsonNode;
import com.google.protobuf.Message;
import com.google.protobuf.Parser;
import java.io.DataInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HexFormat;
import java.util.List;
import org.apache.flink.runtime.checkpoint.Checkpoints;
import org.apache.flink.runtime.checkpoint.OperatorSubtaskState;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;
import pidcap.enricher.join.JoinHarness;
import pidcap.state.AnalysisState;
import pidcap.v1.Attribution;
import pidcap.v1.PacketBatch;
import pidcap.v1.ProcessBatch;

/** Restores a checkpoint that release 0.4.0 wrote. The fixture's README describes its files. */
class CheckpointUpgradeTest {
  private static final Path FIXTURE = Path.of("src/test/resources/checkpoint-0.4.0");
  private static final String RUN_KEY = "web/fffffffffffffff9";

  private static <T extends Message> List<T> readMessages(String fileName, Parser<T> parser)
      throws IOException {
    List<T> messages = new ArrayList<>();
    try (InputStream input = Files.newInputStream(FIXTURE.resolve(fileName))) {
      for (T message = parser.parseDelimitedFrom(input);
          message != null;
          message = parser.parseDelimitedFrom(input)) {
        messages.add(message);
      }
    }
    return messages;
  }

  /** Sends the fixture's records; {@code phase} is "before" or "after" the checkpoint. */
  private static void sendRecords(JoinHarness join, String phase) throws Exception {
    join.sendRecords(
        readMessages("processes-" + phase + ".binpb", ProcessBatch.parser())
            .toArray(Message[]::new));
    join.sendRecords(
        readMessages("packets-" + phase + ".binpb", PacketBatch.parser()).toArray(Message[]::new));
  }

  private static JoinHarness restoreFixture() throws Exception {
    try (DataInputStream input =
        new DataInputStream(Files.newInputStream(FIXTURE.resolve("_metadata")))) {
      OperatorSubtaskState state =
          Checkpoints.loadCheckpointMetadata(input, JoinHarness.class.getClassLoader(), null)
              .getOperatorStates()
              .iterator()
              .next()
              .getState(0);
      JoinHarness join = new JoinHarness();
      join.analysisOptions.isDetectionEnabled = true;
      join.restoreFrom(state);
      return join;
    }
  }

  private static List<String> formatLines(List<JsonNode> records) {
    return records.stream().map(JsonNode::toString).toList();
  }

  private static void assertOutputMatchesFixture(JoinHarness join) throws IOException {
    assertThat(join.attributions)
        .isEqualTo(readMessages("attributions.binpb", Attribution.parser()));
    assertThat(formatLines(join.connections))
        .isEqualTo(Files.readAllLines(FIXTURE.resolve("connections.jsonl")));
    assertThat(formatLines(join.alerts))
        .isEqualTo(Files.readAllLines(FIXTURE.resolve("alerts.jsonl")));
  }

  @Test
  void resumedJobProducesTheSameOutput() throws Exception {
    JoinHarness join = restoreFixture();
    sendRecords(join, "after");
    assertOutputMatchesFixture(join);
  }

  @Test
  void convertedStateSurvivesAnotherRestore() throws Exception {
    JoinHarness join = restoreFixture();
    join.sendRecords(
        readMessages("processes-after.binpb", ProcessBatch.parser()).toArray(Message[]::new));
    join.checkpointAndRestore();
    assertThat(KryoStateReader.isKryoState(join.readValueState(RUN_KEY, "analysis-v1"))).isFalse();
    sendRecords(join, "after");
    assertOutputMatchesFixture(join);
  }

  @Test
  void convertedStateEqualsTheStateBuiltFromTheSameRecords() throws Exception {
    JoinHarness join = new JoinHarness();
    join.analysisOptions.isDetectionEnabled = true;
    sendRecords(join, "before");
    join.checkpointAndRestore();
    assertThat(KryoStateReader.readState(restoreFixture().readValueState(RUN_KEY, "analysis-v1")))
        .isEqualTo(AnalysisState.parseFrom(join.readValueState(RUN_KEY, "analysis-v1")));
  }

  @Test
  void everyFieldSurvivesARoundTrip() throws Exception {
    byte[] kryoState = restoreFixture().readValueState(RUN_KEY, "analysis-v1");
    AnalysisPool pool = new AnalysisPool(new AnalysisOptions(), Long.MAX_VALUE);
    assertThat(AnalysisState.parseFrom(pool.openAnalysis(kryoState).serializeState()))
        .isEqualTo(KryoStateReader.readState(kryoState));
  }

  /** The cases are an empty value, truncated Kryo, truncated protobuf and version 2. */
  @ParameterizedTest
  @ValueSource(strings = {"", "06", "08", "0802"})
  void unreadableStateCountsAsAFault(String hex) throws Exception {
    AnalysisPool pool = new AnalysisPool(new AnalysisOptions(), Long.MAX_VALUE);
    byte[] stored = pool.openAnalysis(HexFormat.of().parseHex(hex)).serializeState();
    assertThat(AnalysisState.parseFrom(stored).getUnreportedFaultCount()).isEqualTo(1);
  }
}
