package pidcap.enricher.kafka;

import com.google.protobuf.ByteString;
import java.time.Duration;
import java.util.HashMap;
import java.util.Map;
import org.apache.flink.util.UserCodeClassLoader;
import org.apache.kafka.common.errors.InterruptException;
import org.apache.kafka.common.errors.RetriableException;
import org.apache.kafka.common.errors.UnknownTopicOrPartitionException;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import pidcap.enricher.auth.HostKeyRegistry;
import pidcap.enricher.model.Topics;

/**
 * Keeps a {@link HostKeyRegistry} current for the records that it authorizes. Once {@code
 * pidcap.hosts} has been read to its end, the registry has every entry that can apply to a record
 * appended by then, or within the next second. The rest of {@link
 * HostKeyRegistry#ACTIVATION_DELAY_MS} allows for clock skew between brokers.
 */
final class HostKeyRegistryCache {
  private static final Logger LOG = LoggerFactory.getLogger(HostKeyRegistryCache.class);
  private static final Duration CACHE_TTL = Duration.ofSeconds(1);
  private static final Duration RETRY_DELAY = Duration.ofMillis(250);

  /**
   * The assumed error of the local clock, which is used only to avoid a refresh for each second of
   * a backlog.
   */
  private static final Duration CLOCK_ERROR_MAX = Duration.ofMinutes(1);

  /**
   * The instances that a job's tasks in this JVM share, because Flink never closes a deserializer.
   */
  private static final Map<HostsTopic, HostKeyRegistryCache> INSTANCES = new HashMap<>();

  private final HostsTopic hostsTopic;
  private final HostKeyRegistryReader reader;
  private HostKeyRegistry registry = new HostKeyRegistry();
  private long validUntilMs = Long.MIN_VALUE;
  private long lastRefreshNs;

  private HostKeyRegistryCache(HostsTopic hostsTopic) {
    this.hostsTopic = hostsTopic;
    reader = new HostKeyRegistryReader(hostsTopic);
  }

  static synchronized HostKeyRegistryCache getInstance(
      HostsTopic hostsTopic, UserCodeClassLoader jobClassLoader) {
    jobClassLoader.registerReleaseHookIfAbsent(Topics.HOSTS, () -> closeInstance(hostsTopic));
    return INSTANCES.computeIfAbsent(hostsTopic, HostKeyRegistryCache::new);
  }

  private static synchronized void closeInstance(HostsTopic hostsTopic) {
    HostKeyRegistryCache cache = INSTANCES.remove(hostsTopic);
    if (cache != null) {
      cache.reader.close();
    }
  }

  /**
   * Returns the registry for a fetched record that was appended at {@code appendedMs}. Blocks while
   * Kafka is unreachable, or the topic is missing or incomplete.
   */
  synchronized HostKeyRegistry getRegistryAt(long appendedMs) {
    if (appendedMs > validUntilMs || System.nanoTime() - lastRefreshNs > CACHE_TTL.toNanos()) {
      long startMs = System.currentTimeMillis();
      refreshRegistry();
      validUntilMs =
          Math.max(appendedMs + CACHE_TTL.toMillis(), startMs - CLOCK_ERROR_MAX.toMillis());
    }
    return registry;
  }

  /**
   * Returns whether {@code markerKey} is enrolled for timeout markers. Such a key is enrolled
   * before its first use, so an unknown key causes a refresh.
   */
  synchronized boolean isEnrolledMarkerKey(ByteString markerKey) {
    if (!markerKey.isEmpty() && !registry.isMarkerKey(markerKey)) {
      refreshRegistry();
    }
    return registry.isMarkerKey(markerKey);
  }

  private void refreshRegistry() {
    String loggedReason = null;
    while (true) {
      String reason;
      try {
        HostKeyRegistry current = reader.readToEnd();
        if (!current.isIncomplete()) {
          registry = current;
          lastRefreshNs = System.nanoTime();
          return;
        }
        reason = failIfReplay(HostsTopic.INCOMPLETE_MESSAGE);
      } catch (UnknownTopicOrPartitionException error) {
        reason = failIfReplay(HostsTopic.MISSING_MESSAGE);
      } catch (RetriableException error) {
        reason = "cannot read %s (%s)".formatted(Topics.HOSTS, error.getClass().getSimpleName());
      }
      if (!reason.equals(loggedReason)) {
        LOG.warn("{}; records wait in Kafka meanwhile", reason);
        loggedReason = reason;
      }
      try {
        Thread.sleep(RETRY_DELAY.toMillis());
      } catch (InterruptedException error) {
        throw new InterruptException(error);
      }
    }
  }

  private String failIfReplay(String reason) {
    if (!hostsTopic.isLive()) {
      throw new IllegalStateException(reason);
    }
    return reason;
  }
}
