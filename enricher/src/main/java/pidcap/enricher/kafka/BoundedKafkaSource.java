package pidcap.enricher.kafka;

import java.io.IOException;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import org.apache.flink.api.common.serialization.DeserializationSchema;
import org.apache.flink.api.connector.source.Boundedness;
import org.apache.flink.api.connector.source.Source;
import org.apache.flink.api.connector.source.SourceReader;
import org.apache.flink.api.connector.source.SourceReaderContext;
import org.apache.flink.api.connector.source.SplitEnumerator;
import org.apache.flink.api.connector.source.SplitEnumeratorContext;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.connector.base.source.reader.RecordsWithSplitIds;
import org.apache.flink.connector.base.source.reader.synchronization.FutureCompletingBlockingQueue;
import org.apache.flink.connector.kafka.source.KafkaSource;
import org.apache.flink.connector.kafka.source.enumerator.KafkaSourceEnumState;
import org.apache.flink.connector.kafka.source.metrics.KafkaSourceReaderMetrics;
import org.apache.flink.connector.kafka.source.reader.KafkaPartitionSplitReader;
import org.apache.flink.connector.kafka.source.reader.KafkaRecordEmitter;
import org.apache.flink.connector.kafka.source.reader.KafkaSourceReader;
import org.apache.flink.connector.kafka.source.reader.deserializer.KafkaRecordDeserializationSchema;
import org.apache.flink.connector.kafka.source.reader.fetcher.KafkaSourceFetcherManager;
import org.apache.flink.connector.kafka.source.split.KafkaPartitionSplit;
import org.apache.flink.core.io.SimpleVersionedSerializer;
import org.apache.flink.metrics.MetricGroup;
import org.apache.flink.util.UserCodeClassLoader;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import pidcap.enricher.join.InputRecord;

/**
 * A bounded Kafka source that supports watermark alignment. The connector's own reader fails if it
 * is told to pause a partition that it has just read to its end.
 */
public record BoundedKafkaSource(
    KafkaSource<InputRecord> delegate,
    Properties clientProperties,
    KafkaRecordDeserializationSchema<InputRecord> deserializer)
    implements Source<InputRecord, KafkaPartitionSplit, KafkaSourceEnumState> {

  @SuppressWarnings("try") // The inherited close() may throw anything.
  private static final class SplitReader extends KafkaPartitionSplitReader {
    SplitReader(
        Properties clientProperties,
        SourceReaderContext context,
        KafkaSourceReaderMetrics metrics) {
      super(clientProperties, context, metrics);
    }

    @Override
    public void pauseOrResumeSplits(
        Collection<KafkaPartitionSplit> splitsToPause,
        Collection<KafkaPartitionSplit> splitsToResume) {
      splitsToResume.forEach(split -> pauseOrResumeUnlessFinished(List.of(), List.of(split)));
      splitsToPause.forEach(split -> pauseOrResumeUnlessFinished(List.of(split), List.of()));
    }

    private void pauseOrResumeUnlessFinished(
        List<KafkaPartitionSplit> splitsToPause, List<KafkaPartitionSplit> splitsToResume) {
      try {
        super.pauseOrResumeSplits(splitsToPause, splitsToResume);
      } catch (IllegalStateException noLongerAssigned) {
        // The partition is finished, so there is nothing to pause or resume.
      }
    }
  }

  @Override
  public SourceReader<InputRecord, KafkaPartitionSplit> createReader(SourceReaderContext context)
      throws Exception {
    deserializer.open(
        new DeserializationSchema.InitializationContext() {
          @Override
          public MetricGroup getMetricGroup() {
            return context.metricGroup();
          }

          @Override
          public UserCodeClassLoader getUserCodeClassLoader() {
            return context.getUserCodeClassLoader();
          }
        });
    Properties consumerProperties = new Properties();
    consumerProperties.putAll(clientProperties);
    String deserializerClass = ByteArrayDeserializer.class.getName();
    consumerProperties.putAll(
        Map.of(
            "key.deserializer",
            deserializerClass,
            "value.deserializer",
            deserializerClass,
            "enable.auto.commit",
            "false",
            "auto.offset.reset",
            "earliest"));
    KafkaSourceReaderMetrics metrics = new KafkaSourceReaderMetrics(context.metricGroup());
    FutureCompletingBlockingQueue<RecordsWithSplitIds<ConsumerRecord<byte[], byte[]>>> fetched =
        new FutureCompletingBlockingQueue<>();
    return new KafkaSourceReader<>(
        fetched,
        new KafkaSourceFetcherManager(
            fetched, () -> new SplitReader(consumerProperties, context, metrics), finished -> {}),
        new KafkaRecordEmitter<>(deserializer),
        new Configuration(),
        context,
        metrics);
  }

  @Override
  public Boundedness getBoundedness() {
    return Boundedness.BOUNDED;
  }

  @Override
  public SplitEnumerator<KafkaPartitionSplit, KafkaSourceEnumState> createEnumerator(
      SplitEnumeratorContext<KafkaPartitionSplit> context) {
    return delegate.createEnumerator(context);
  }

  @Override
  public SplitEnumerator<KafkaPartitionSplit, KafkaSourceEnumState> restoreEnumerator(
      SplitEnumeratorContext<KafkaPartitionSplit> context, KafkaSourceEnumState state)
      throws IOException {
    return delegate.restoreEnumerator(context, state);
  }

  @Override
  public SimpleVersionedSerializer<KafkaPartitionSplit> getSplitSerializer() {
    return delegate.getSplitSerializer();
  }

  @Override
  public SimpleVersionedSerializer<KafkaSourceEnumState> getEnumeratorCheckpointSerializer() {
    return delegate.getEnumeratorCheckpointSerializer();
  }
}
