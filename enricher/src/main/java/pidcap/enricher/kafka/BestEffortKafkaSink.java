package pidcap.enricher.kafka;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.time.Duration;
import java.util.Properties;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import org.apache.flink.api.connector.sink2.Sink;
import org.apache.flink.api.connector.sink2.SinkWriter;
import org.apache.flink.api.connector.sink2.WriterInitContext;
import org.apache.flink.metrics.Counter;
import org.apache.flink.metrics.ThreadSafeSimpleCounter;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import pidcap.enricher.model.OutputRecord;

/**
 * Publishes the connection or alert topic. Flink's Kafka sink would stop the job, and therefore
 * attribution, if that topic were missing, denied or slow. This sink drops and counts the records
 * that it cannot queue or deliver.
 */
public record BestEffortKafkaSink(String topic, Properties clientProperties)
    implements Sink<OutputRecord> {
  public static final String DROPPED_METRIC = "droppedRecords";

  private static final Logger LOG = LoggerFactory.getLogger(BestEffortKafkaSink.class);
  private static final int QUEUED_BYTES_MAX = 64 << 20;

  /**
   * The time for which a checkpoint waits for queued records. It does not wait while the topic is
   * stalled.
   */
  private static final Duration FLUSH_TIMEOUT = Duration.ofMillis(500);

  private static final Duration WARNING_PERIOD = Duration.ofMinutes(1);

  @Override
  public SinkWriter<OutputRecord> createWriter(WriterInitContext context) {
    return new Writer(
        this, context.metricGroup().counter(DROPPED_METRIC, new ThreadSafeSimpleCounter()));
  }

  private static final class Writer implements SinkWriter<OutputRecord> {
    private final String topic;
    private final Counter droppedCounter;
    private final Producer<byte[], byte[]> producer;
    private final BlockingQueue<OutputRecord> queue = new LinkedBlockingQueue<>();

    /** One permit for each byte of queue capacity. Permits are released when a send completes. */
    private final Semaphore freeBytes = new Semaphore(QUEUED_BYTES_MAX);

    private final Thread sender = new Thread(this::sendQueuedRecords, "best-effort-sender");
    private boolean isStalled;
    private long lastWarningMs;

    Writer(BestEffortKafkaSink sink, Counter droppedCounter) {
      topic = sink.topic();
      this.droppedCounter = droppedCounter;
      producer =
          new KafkaProducer<>(
              sink.clientProperties(), new ByteArraySerializer(), new ByteArraySerializer());
      sender.setDaemon(true);
      sender.start();
    }

    @Override
    public void write(OutputRecord output, Context context) {
      if (!output.topic().equals(topic)) {
        return;
      }
      if (freeBytes.tryAcquire(output.value().length)) {
        queue.add(output);
      } else {
        countDroppedRecord("the send queue is full");
      }
    }

    private void sendQueuedRecords() {
      try {
        while (true) {
          OutputRecord output = queue.take();
          int recordBytes = output.value().length;
          try {
            var unused =
                producer.send(
                    new ProducerRecord<>(topic, output.host().getBytes(UTF_8), output.value()),
                    (metadata, error) -> completeSend(recordBytes, error));
          } catch (KafkaException | IllegalStateException error) {
            completeSend(recordBytes, error);
          }
        }
      } catch (InterruptedException closed) {
        Thread.currentThread().interrupt();
      }
    }

    private void completeSend(int recordBytes, Exception error) {
      freeBytes.release(recordBytes);
      if (error != null) {
        countDroppedRecord(error.getMessage());
      }
    }

    private synchronized void countDroppedRecord(String reason) {
      droppedCounter.inc();
      if (System.currentTimeMillis() - lastWarningMs > WARNING_PERIOD.toMillis()) {
        lastWarningMs = System.currentTimeMillis();
        LOG.warn(
            "{} records of {} are dropped so far ({}): run pidcap topics --check",
            droppedCounter.getCount(),
            topic,
            reason);
      }
    }

    @Override
    public void flush(boolean endOfInput) throws InterruptedException {
      isStalled =
          !freeBytes.tryAcquire(
              QUEUED_BYTES_MAX, isStalled ? 0 : FLUSH_TIMEOUT.toMillis(), TimeUnit.MILLISECONDS);
      freeBytes.release(isStalled ? 0 : QUEUED_BYTES_MAX);
    }

    @Override
    public void close() {
      sender.interrupt();
      producer.close(FLUSH_TIMEOUT);
    }
  }
}
