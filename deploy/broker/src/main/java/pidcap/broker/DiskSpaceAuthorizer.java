package pidcap.broker;

import java.io.File;
import java.time.Duration;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.stream.Stream;
import org.apache.kafka.common.errors.KafkaStorageException;
import org.apache.kafka.common.protocol.ApiKeys;
import org.apache.kafka.metadata.authorizer.StandardAuthorizer;
import org.apache.kafka.server.authorizer.Action;
import org.apache.kafka.server.authorizer.AuthorizableRequestContext;
import org.apache.kafka.server.authorizer.AuthorizationResult;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Kafka's authorizer, with backpressure for a disk that the broker shares with the archive.
 *
 * <p>Records leave the topics only once they are sealed, and sealing needs disk space. So probes
 * get a retriable error, and spool, while the free space could not hold the files for the packets
 * that the broker has. Their silence makes the job seal those files.
 */
public final class DiskSpaceAuthorizer extends StandardAuthorizer {
  private static final Logger LOG = LoggerFactory.getLogger(DiskSpaceAuthorizer.class);
  private static final String PROBE_USER = "probe";
  private static final String PACKET_TOPIC = "pidcap.packets";

  /** With their comments, small packets take up to twice as many bytes in a file as in Kafka. */
  private static final int FILE_BYTES_PER_TOPIC_BYTE = 2;

  /** Process events are admitted this much longer, so that every admitted packet gets its name. */
  private static final Duration EVENT_GRACE_PERIOD = Duration.ofSeconds(3);

  private File dataDirectory;
  private long marginBytes;
  private long packetBytes;
  private long freeBytesAtScan;
  private boolean isPaused;
  private long pausedAtNanos;

  @Override
  public void configure(Map<String, ?> settings) {
    super.configure(settings);
    dataDirectory = new File(settings.get("log.dirs").toString());
    marginBytes = Long.parseLong(settings.get("pidcap.disk.margin.bytes").toString());
  }

  @Override
  public List<AuthorizationResult> authorize(
      AuthorizableRequestContext context, List<Action> actions) {
    if (context.requestType() == ApiKeys.PRODUCE.id
        && context.principal().getName().equals(PROBE_USER)
        && !hasCapacityFor(actions)) {
      throw new KafkaStorageException("the broker's disk is nearly full");
    }
    return super.authorize(context, actions);
  }

  private synchronized boolean hasCapacityFor(List<Action> actions) {
    updatePauseState();
    if (!isPaused) {
      return true;
    }
    return System.nanoTime() - pausedAtNanos < EVENT_GRACE_PERIOD.toNanos()
        && actions.stream().noneMatch(it -> it.resourcePattern().name().equals(PACKET_TOPIC));
  }

  private void updatePauseState() {
    long freeBytes = dataDirectory.getUsableSpace();
    if (isPaused || Math.abs(freeBytes - freeBytesAtScan) > marginBytes / 8) {
      packetBytes = measurePacketBytes();
      freeBytesAtScan = freeBytes;
    }
    // Resuming takes half a margin more, so that the state does not change with every request.
    long requiredBytes =
        FILE_BYTES_PER_TOPIC_BYTE * packetBytes + marginBytes + (isPaused ? marginBytes / 2 : 0);
    if (!isPaused && freeBytes < requiredBytes) {
      isPaused = true;
      pausedAtNanos = System.nanoTime();
      LOG.warn(
          "probes must spool: {} MB of the disk are free, and sealing needs {} MB",
          freeBytes / 1_000_000,
          requiredBytes / 1_000_000);
    } else if (isPaused && freeBytes >= requiredBytes) {
      isPaused = false;
      LOG.warn("probes may publish again: {} MB of the disk are free", freeBytes / 1_000_000);
    }
  }

  private long measurePacketBytes() {
    return listFiles(dataDirectory)
        .filter(partition -> partition.getName().startsWith(PACKET_TOPIC + "-"))
        .flatMap(DiskSpaceAuthorizer::listFiles)
        .filter(segment -> segment.getName().endsWith(".log"))
        .mapToLong(File::length)
        .sum();
  }

  private static Stream<File> listFiles(File directory) {
    return Stream.ofNullable(directory.listFiles()).flatMap(Arrays::stream);
  }
}
