package pidcap.enricher;

import static org.assertj.core.api.Assertions.assertThat;

import java.io.IOException;
import java.lang.reflect.Modifier;
import java.util.HexFormat;
import java.util.List;
import java.util.Objects;
import java.util.Properties;
import org.apache.flink.api.common.serialization.SerializerConfigImpl;
import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.core.memory.DataOutputSerializer;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.graph.StreamNode;
import org.junit.jupiter.api.Test;
import picocli.CommandLine;
import pidcap.enricher.join.AttributionFunction;
import pidcap.enricher.join.InputRecord;
import pidcap.enricher.join.JoinHarness;
import pidcap.enricher.kafka.BestEffortKafkaSink;
import pidcap.enricher.kafka.HostsTopic;
import pidcap.enricher.kafka.KafkaConnectors;
import pidcap.enricher.model.OutputRecord;
import pidcap.enricher.model.Time;
import pidcap.enricher.model.Topics;
import pidcap.enricher.testing.FakeProbe;

/** Pins the names that checkpoints, brokers, scripts and dashboards depend on. */
class StableNamesTest {
  private static <T> String serializeToHex(Class<T> type, T value) throws IOException {
    DataOutputSerializer output = new DataOutputSerializer(64);
    TypeInformation.of(type).createSerializer(new SerializerConfigImpl()).serialize(value, output);
    return HexFormat.of().formatHex(output.getCopyOfBuffer());
  }

  @Test
  void mainClassKeepsItsName() throws Exception {
    Class<?> mainClass = Class.forName("pidcap.enricher.Enricher");
    assertThat(mainClass.getMethod("main", String[].class).getModifiers())
        .isEqualTo(Modifier.PUBLIC | Modifier.STATIC);
  }

  @Test
  void operatorsKeepTheirUids() {
    Enricher enricher = new Enricher();
    new CommandLine(enricher).parseArgs("--brokers", "127.0.0.1:1", "--detect");
    Properties clientProperties = new Properties();
    clientProperties.put("bootstrap.servers", "127.0.0.1:1");
    StreamExecutionEnvironment environment = StreamExecutionEnvironment.createLocalEnvironment();
    enricher.addOperators(environment, new HostsTopic(clientProperties, null, true));
    List<String> uids =
        environment.getStreamGraph().getStreamNodes().stream()
            .map(StreamNode::getTransformationUID)
            .filter(Objects::nonNull)
            .toList();
    assertThat(uids)
        .containsExactlyInAnyOrder(
            "pidcap.packets",
            "pidcap.processes",
            "attribute-packets",
            "evidence",
            "pidcap.attributions",
            "Sink Committer: pidcap.attributions",
            "pidcap.connections",
            "pidcap.alerts");
  }

  @Test
  void statesKeepTheirNamesAndKeyFormat() throws Exception {
    JoinHarness join = new JoinHarness();
    FakeProbe probe = new FakeProbe("web");
    join.sendRecords(
        probe.nextSnapshot(),
        probe.nextPacketBatch(1),
        probe.nextEventBatch(Time.MINUTE),
        probe.nextPacketBatch(Time.MINUTE));
    join.checkpointAndRestore();
    for (String stateName : List.of("progress-v1", "analysis-v1", "facts-v1", "flow-tables-v1")) {
      assertThat(join.listStateKeys(stateName))
          .as(stateName)
          .containsExactly("web/fffffffffffffff9");
    }
  }

  /** Flink orders a record's components by name, and an unaligned checkpoint stores the bytes. */
  @Test
  void inFlightRecordsKeepTheirFieldOrder() throws Exception {
    assertThat(
            serializeToHex(
                InputRecord.class, new InputRecord("r", 3, true, new byte[] {5}, new byte[] {7})))
        .isEqualTo("02" + "000000000107" + "0000000003" + "000272" + "0001" + "000000000105");
    assertThat(serializeToHex(OutputRecord.class, new OutputRecord("t", "h", 3, new byte[] {5})))
        .isEqualTo("02" + "000268" + "0000000003" + "000274" + "000000000105");
  }

  @Test
  void consumerGroupKeepsItsName() {
    assertThat(KafkaConnectors.buildConsumerProperties(Topics.PACKETS, new Properties()))
        .containsEntry("group.id", "pidcap-enricher");
  }

  @Test
  void metricsKeepTheirNames() {
    assertThat(AttributionFunction.REJECTED_METRIC).isEqualTo("rejectedRecords");
    assertThat(BestEffortKafkaSink.DROPPED_METRIC).isEqualTo("droppedRecords");
  }

  @Test
  void parsedLogLinesKeepTheirText() {
    assertThat(AttributionFunction.READY_MESSAGE).isEqualTo("joining packets and processes");
    assertThat(Checkpoints.RESUME_MESSAGE).isEqualTo("resuming from {}");
    assertThat(Enricher.ERROR_PREFIX).isEqualTo("pidcap-enricher: ");
  }
}
