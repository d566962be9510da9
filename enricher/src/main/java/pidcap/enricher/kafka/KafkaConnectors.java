package pidcap.enricher.kafka;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.protobuf.ByteString;
import java.time.Duration;
import java.util.Arrays;
import java.util.Map;
import java.util.Properties;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.serialization.DeserializationSchema;
import org.apache.flink.api.common.serialization.SerializationSchema;
import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.connector.base.DeliveryGuarantee;
import org.apache.flink.connector.kafka.sink.KafkaRecordSerializationSchema;
import org.apache.flink.connector.kafka.sink.KafkaSink;
import org.apache.flink.connector.kafka.source.KafkaSource;
import org.apache.flink.connector.kafka.source.enumerator.initializer.OffsetsInitializer;
import org.apache.flink.connector.kafka.source.reader.deserializer.KafkaRecordDeserializationSchema;
import org.apache.flink.util.Collector;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.record.TimestampType;
import pidcap.enricher.analysis.AnalysisOptions;
import pidcap.enricher.auth.Signatures;
import pidcap.enricher.join.InputRecord;
import pidcap.enricher.join.RejectionQuota;
import pidcap.enricher.model.OutputRecord;
import pidcap.enricher.model.Topics;
import pidcap.enricher.model.UnauthorizedRecordException;

/**
 * Creates the job's Kafka sources and sinks. {@code clientProperties} has the brokers and the
 * user's properties.
 */
public final class KafkaConnectors {
  private static final Map<String, String> CONSUMER_DEFAULTS =
      Map.of(
          "group.id", "pidcap-enricher",
          "allow.auto.create.topics", "false",
          "enable.metrics.push", "false",
          "partition.discovery.interval.ms", "10000",
          "max.partition.fetch.bytes", "4194304",
          "fetch.max.bytes", "16777216",
          // Bounds the decompressed size of one poll.
          "max.poll.records", "100",
          // A fetch costs client and broker far more than a small record does.
          "fetch.min.bytes", "1048576",
          "fetch.max.wait.ms", "100",
          "receive.buffer.bytes", "-1");

  private static final Map<String, String> PRODUCER_DEFAULTS =
      Map.of(
          "enable.idempotence", "true",
          "enable.metrics.push", "false",
          "linger.ms", "50",
          "batch.size", "262144",
          "compression.type", "lz4",
          // Enough for 4,096 packets that each have their own processes.
          "max.request.size", "67108864",
          "buffer.memory", "134217728");

  private static final Duration WATERMARK_DRIFT_MAX = Duration.ofSeconds(30);
  private static final Duration SOURCE_IDLE_TIMEOUT = Duration.ofSeconds(1);

  private KafkaConnectors() {}

  /**
   * Creates a source that starts at the oldest record if there is no checkpoint, because
   * attribution depends on earlier events.
   */
  public static KafkaSource<InputRecord> createSource(
      String topic, HostsTopic hostsTopic, AnalysisOptions analysisOptions) {
    return KafkaSource.<InputRecord>builder()
        .setProperties(buildConsumerProperties(topic, hostsTopic.clientProperties()))
        .setDeserializer(new InputDeserializer(null, hostsTopic, analysisOptions))
        .setTopics(topic)
        .setStartingOffsets(OffsetsInitializer.earliest())
        .build();
  }

  public static Properties buildConsumerProperties(String topic, Properties clientProperties) {
    Properties properties = withDefaults(clientProperties, CONSUMER_DEFAULTS);
    properties.putIfAbsent("client.id.prefix", "enricher-" + topic);
    return properties;
  }

  /**
   * Aligns the two topics by broker timestamps while a backlog is read; otherwise the topic that is
   * ahead would fill the heap. Alignment affects only when a record is read, never the result.
   */
  public static WatermarkStrategy<InputRecord> createAlignmentStrategy(Duration period) {
    return WatermarkStrategy.<InputRecord>forMonotonousTimestamps()
        // If a topic uses producer timestamps, one host's wrong clock must not stall it.
        .withTimestampAssigner(
            (input, appendedMs) -> Math.min(appendedMs, System.currentTimeMillis()))
        .withIdleness(SOURCE_IDLE_TIMEOUT)
        .withWatermarkAlignment("sources", WATERMARK_DRIFT_MAX, period);
  }

  public static KafkaSink<OutputRecord> createEvidenceSink(HostsTopic hostsTopic) {
    return KafkaSink.<OutputRecord>builder()
        .setKafkaProducerConfig(withDefaults(hostsTopic.clientProperties(), PRODUCER_DEFAULTS))
        .setDeliveryGuarantee(DeliveryGuarantee.AT_LEAST_ONCE)
        .setRecordSerializer(new OutputSerializer(hostsTopic))
        .build();
  }

  public static BestEffortKafkaSink createBestEffortSink(
      String topic, Properties clientProperties) {
    Properties producerProperties = withDefaults(clientProperties, PRODUCER_DEFAULTS);
    // During a Kafka outage, keep records for as long as attribution waits.
    producerProperties.putIfAbsent("delivery.timeout.ms", Integer.toString(Integer.MAX_VALUE));
    return new BestEffortKafkaSink(topic, producerProperties);
  }

  private static Properties withDefaults(
      Properties clientProperties, Map<String, String> defaults) {
    Properties properties = new Properties();
    properties.putAll(defaults);
    properties.putAll(clientProperties);
    return properties;
  }

  public static final class InputDeserializer
      implements KafkaRecordDeserializationSchema<InputRecord> {
    private static final long serialVersionUID = 1;

    private final String hostFilter;
    private final HostsTopic hostsTopic;
    private final AnalysisOptions analysisOptions;
    private transient HostKeyRegistryCache registryCache;
    private transient RejectionQuota quota;

    /**
     * Creates a deserializer that skips hosts other than {@code hostFilter}, or none if that is
     * null.
     */
    public InputDeserializer(
        String hostFilter, HostsTopic hostsTopic, AnalysisOptions analysisOptions) {
      this.analysisOptions = analysisOptions;
      this.hostFilter = hostFilter;
      this.hostsTopic = hostsTopic;
    }

    @Override
    public void open(DeserializationSchema.InitializationContext context) {
      quota = new RejectionQuota();
      registryCache =
          HostKeyRegistryCache.getInstance(hostsTopic, context.getUserCodeClassLoader());
    }

    @Override
    public void deserialize(ConsumerRecord<byte[], byte[]> record, Collector<InputRecord> out) {
      if (hostFilter == null || Arrays.equals(record.key(), hostFilter.getBytes(UTF_8))) {
        InputRecord.Authorizer authorizer =
            (claimedHost, isTimeoutMarker) -> authorizeRecord(record, claimedHost, isTimeoutMarker);
        out.collect(
            InputRecord.parseRecord(
                record.topic(),
                record.partition(),
                record.offset(),
                record.value(),
                authorizer,
                quota,
                analysisOptions));
      }
    }

    private ByteString authorizeRecord(
        ConsumerRecord<byte[], byte[]> record, String claimedHost, boolean isTimeoutMarker)
        throws UnauthorizedRecordException {
      // A producer could backdate its record to before a revocation.
      long timeMs =
          record.timestampType() == TimestampType.LOG_APPEND_TIME
              ? record.timestamp()
              : System.currentTimeMillis();
      if (isTimeoutMarker) {
        registryCache.isEnrolledMarkerKey(Signatures.readClaimedKey(record.value()));
      }
      return registryCache
          .getRegistryAt(timeMs)
          .authorizeRecord(claimedHost, isTimeoutMarker, record.topic(), record.value(), timeMs);
    }

    @Override
    public TypeInformation<InputRecord> getProducedType() {
      return TypeInformation.of(InputRecord.class);
    }
  }

  private static final class OutputSerializer
      implements KafkaRecordSerializationSchema<OutputRecord> {
    private static final long serialVersionUID = 1;

    private final HostsTopic hostsTopic;
    private transient TimeoutMarkerSigner markerSigner;

    OutputSerializer(HostsTopic hostsTopic) {
      this.hostsTopic = hostsTopic;
    }

    @Override
    public void open(SerializationSchema.InitializationContext context, KafkaSinkContext unused) {
      markerSigner =
          new TimeoutMarkerSigner(
              hostsTopic,
              HostKeyRegistryCache.getInstance(hostsTopic, context.getUserCodeClassLoader()));
    }

    @Override
    public ProducerRecord<byte[], byte[]> serialize(
        OutputRecord output, KafkaSinkContext context, Long timestamp) {
      String topic = output.topic();
      byte[] value =
          topic.equals(Topics.ATTRIBUTIONS)
              ? output.value()
              : markerSigner.signMarker(topic, output.value());
      return new ProducerRecord<>(topic, output.partition(), output.host().getBytes(UTF_8), value);
    }
  }
}
