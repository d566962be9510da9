package pidcap.enricher.kafka;

import java.time.Duration;
import java.util.List;
import java.util.Properties;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.DescribeTopicsOptions;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.ConsumerRecords;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.InterruptException;
import org.apache.kafka.common.errors.TimeoutException;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import pidcap.enricher.auth.HostKeyRegistry;
import pidcap.enricher.join.InputRecord;
import pidcap.enricher.model.MalformedRecordException;
import pidcap.enricher.model.Topics;
import pidcap.v1.Enrolment;

/**
 * Reads {@code pidcap.hosts} into a {@link HostKeyRegistry}, and detects that the topic was
 * recreated.
 */
final class HostKeyRegistryReader implements AutoCloseable {
  private static final Logger LOG = LoggerFactory.getLogger(HostKeyRegistryReader.class);
  private static final TopicPartition PARTITION = new TopicPartition(Topics.HOSTS, 0);
  private static final Duration TIMEOUT = Duration.ofSeconds(5);

  private final HostsTopic hostsTopic;
  private final Admin admin;
  private Consumer<byte[], byte[]> consumer;
  private HostKeyRegistry registry;

  /** The id of the topic that {@link #consumer} reads, and of the one that the job began with. */
  private String topicId;

  private String originalTopicId;

  HostKeyRegistryReader(HostsTopic hostsTopic) {
    this.hostsTopic = hostsTopic;
    originalTopicId = hostsTopic.topicId();
    admin = Admin.create(hostsTopic.clientProperties());
  }

  /**
   * Returns all of the topic's entries. Throws a RetriableException while Kafka is unreachable, and
   * its subclass UnknownTopicOrPartitionException while the topic is missing.
   */
  HostKeyRegistry readToEnd() {
    String currentId = fetchTopicId();
    if (currentId.equals(topicId)) {
      readNewEntries();
    }
    // The id is checked after the first read too, to confirm that the entries came from that topic.
    while (!currentId.equals(topicId)) {
      resetConsumer();
      readNewEntries();
      topicId = currentId;
      currentId = fetchTopicId();
    }
    if (originalTopicId == null) {
      originalTopicId = topicId;
    }
    if (!topicId.equals(originalTopicId) && !registry.isRecreated()) {
      Enrolment.Builder marker =
          Enrolment.newBuilder().setAction(Enrolment.Action.ACTION_RECREATED);
      // Later jobs and replays never saw the original topic, so they need this entry.
      if (hostsTopic.isLive()) {
        hostsTopic.publishEntry(marker);
      }
      registry.addEnrollment(marker.build(), 0);
    }
    return registry;
  }

  private String fetchTopicId() {
    DescribeTopicsOptions options = new DescribeTopicsOptions().timeoutMs((int) TIMEOUT.toMillis());
    try {
      return admin
          .describeTopics(List.of(Topics.HOSTS), options)
          .topicNameValues()
          .get(Topics.HOSTS)
          .get()
          .topicId()
          .toString();
    } catch (ExecutionException error) {
      throw error.getCause() instanceof KafkaException cause
          ? cause
          : new KafkaException(error.getCause());
    } catch (InterruptedException error) {
      throw new InterruptException(error);
    }
  }

  private void resetConsumer() {
    if (consumer != null) {
      consumer.close();
    }
    Properties properties = new Properties();
    properties.putAll(hostsTopic.clientProperties());
    properties.remove("group.id");
    properties.put("allow.auto.create.topics", "false");
    properties.put("auto.offset.reset", "earliest");
    properties.put("enable.metrics.push", "false");
    // A broker answers requests in order, and delays an empty fetch by this long.
    properties.put("fetch.max.wait.ms", "50");
    properties.put("default.api.timeout.ms", Long.toString(TIMEOUT.toMillis()));
    topicId = null;
    registry = new HostKeyRegistry();
    consumer =
        new KafkaConsumer<>(properties, new ByteArrayDeserializer(), new ByteArrayDeserializer());
    consumer.assign(List.of(PARTITION));
  }

  private void readNewEntries() {
    long endOffset = consumer.endOffsets(List.of(PARTITION)).get(PARTITION);
    while (consumer.position(PARTITION) < endOffset) {
      ConsumerRecords<byte[], byte[]> records = consumer.poll(TIMEOUT);
      if (records.isEmpty()) {
        throw new TimeoutException("no record arrived before offset " + endOffset);
      }
      for (ConsumerRecord<byte[], byte[]> record : records) {
        try {
          registry.addEnrollment(
              InputRecord.decodeVersioned(
                  Enrolment.parser(), InputRecord.wrapBytes(record.value())),
              record.timestamp());
        } catch (MalformedRecordException error) {
          LOG.warn("skipping {} offset {}: {}", Topics.HOSTS, record.offset(), error.getMessage());
        }
      }
    }
  }

  @Override
  public void close() {
    if (consumer != null) {
      consumer.close();
    }
    admin.close(Duration.ZERO);
  }
}
