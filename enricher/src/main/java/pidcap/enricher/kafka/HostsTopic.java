package pidcap.enricher.kafka;

import java.io.Serializable;
import java.util.Properties;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.errors.InterruptException;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import pidcap.enricher.model.Topics;
import pidcap.v1.Enrolment;

/**
 * The job's access to {@code pidcap.hosts}. The job graph contains this record, so it survives a
 * task restart.
 *
 * @param topicId Kafka's id of the topic when the job started; null if Kafka was unreachable then
 * @param isLive false in a replay, which neither writes to the topic nor waits for it
 */
public record HostsTopic(Properties clientProperties, String topicId, boolean isLive)
    implements Serializable {
  private static final String REMEDY =
      "enrol and revoke the hosts again, then run pidcap hosts close or pidcap hosts open";

  static final String MISSING_MESSAGE =
      "there is no topic %s, so revoked hosts are unknown: create it with pidcap topics, %s"
          .formatted(Topics.HOSTS, REMEDY);
  static final String INCOMPLETE_MESSAGE =
      "%s was recreated, so revoked hosts are unknown: %s".formatted(Topics.HOSTS, REMEDY);

  /** Publishes {@code entry}, and returns once the brokers have stored it. */
  void publishEntry(Enrolment.Builder entry) {
    byte[] value = entry.setVersion(Topics.VERSION).build().toByteArray();
    try (Producer<byte[], byte[]> producer =
        new KafkaProducer<>(
            clientProperties, new ByteArraySerializer(), new ByteArraySerializer())) {
      producer.send(new ProducerRecord<>(Topics.HOSTS, 0, null, value)).get();
    } catch (ExecutionException error) {
      throw new IllegalStateException(
          "cannot write %s to %s".formatted(entry.getAction(), Topics.HOSTS), error.getCause());
    } catch (InterruptedException error) {
      throw new InterruptException(error);
    }
  }
}
