package pidcap.enricher;

import com.google.protobuf.CodedOutputStream;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.IOException;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import org.apache.flink.api.connector.sink2.Sink;
import org.apache.flink.api.connector.sink2.SinkWriter;
import org.apache.flink.api.connector.sink2.WriterInitContext;
import org.apache.flink.connector.kafka.source.KafkaSource;
import org.apache.flink.connector.kafka.source.enumerator.initializer.OffsetsInitializer;
import org.apache.kafka.common.TopicPartition;
import picocli.CommandLine.Option;
import pidcap.enricher.analysis.AnalysisOptions;
import pidcap.enricher.join.InputRecord;
import pidcap.enricher.kafka.BoundedKafkaSource;
import pidcap.enricher.kafka.HostsTopic;
import pidcap.enricher.kafka.KafkaConnectors;
import pidcap.enricher.model.OutputRecord;

/**
 * The options, source and sink for {@code pidcap replay}, which reads fixed offset ranges and
 * writes attributions to standard output.
 */
final class ReplayOptions {
  @Option(
      names = "--replay",
      required = true,
      paramLabel = "TOPIC:PARTITION:FROM:UNTIL",
      description =
          "Read these offsets, and write attributions to standard output; may be repeated")
  private List<String> offsetRanges;

  @Option(names = "--host", paramLabel = "NAME", description = "Replay only this host")
  private String host;

  BoundedKafkaSource createSource(
      String topic, HostsTopic hostsTopic, AnalysisOptions analysisOptions) {
    Map<TopicPartition, Long> startOffsets = new HashMap<>();
    Map<TopicPartition, Long> endOffsets = new HashMap<>();
    for (String offsetRange : offsetRanges) {
      String[] fields = offsetRange.split(":", -1);
      if (fields[0].equals(topic)) {
        TopicPartition partition = new TopicPartition(topic, Integer.parseInt(fields[1]));
        startOffsets.put(partition, Long.parseLong(fields[2]));
        endOffsets.put(partition, Long.parseLong(fields[3]));
      }
    }
    Properties consumerProperties =
        KafkaConnectors.buildConsumerProperties(topic, hostsTopic.clientProperties());
    consumerProperties.put("group.id", "pidcap-replay");
    KafkaConnectors.InputDeserializer deserializer =
        new KafkaConnectors.InputDeserializer(host, hostsTopic, analysisOptions);
    KafkaSource<InputRecord> source =
        KafkaSource.<InputRecord>builder()
            .setProperties(consumerProperties)
            .setDeserializer(deserializer)
            .setPartitions(new HashSet<>(startOffsets.keySet()))
            .setStartingOffsets(OffsetsInitializer.offsets(startOffsets))
            .setBounded(OffsetsInitializer.offsets(endOffsets))
            .build();
    return new BoundedKafkaSource(source, consumerProperties, deserializer);
  }

  /**
   * Writes each record to standard output, prefixed with its length as a little-endian 32-bit
   * integer.
   */
  static final class StdoutSink implements Sink<OutputRecord> {
    private static final long serialVersionUID = 1;
    private static final CodedOutputStream STDOUT =
        CodedOutputStream.newInstance(new FileOutputStream(FileDescriptor.out));

    private static synchronized void writeRecord(OutputRecord output) throws IOException {
      STDOUT.writeFixed32NoTag(output.value().length);
      STDOUT.writeRawBytes(output.value());
      STDOUT.flush();
    }

    @Override
    public SinkWriter<OutputRecord> createWriter(WriterInitContext unused) {
      return new SinkWriter<>() {
        @Override
        public void write(OutputRecord output, Context context) throws IOException {
          writeRecord(output);
        }

        @Override
        public void flush(boolean endOfInput) {}

        @Override
        public void close() {}
      };
    }
  }
}
