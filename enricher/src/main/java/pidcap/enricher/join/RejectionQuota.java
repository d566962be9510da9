package pidcap.enricher.join;

import java.time.Duration;
import java.util.HashMap;
import java.util.Map;

/**
 * Limits how many bytes of rejected records are sent to the archiver. The archiver keeps only a
 * sample, so copying all that a revoked host sends would only delay other hosts. Each source task
 * has one instance.
 */
public final class RejectionQuota {
  static final int SAMPLE_BYTES_MAX = 1 << 20;

  /** The number of bytes copied from a record once the quota is used up. */
  static final int PREFIX_BYTES = 256;

  /** The sample limits, this one and SAMPLES_MAX, match the archiver's. */
  static final int SAMPLES_PER_REASON_MAX = 20;

  static final int SAMPLES_MAX = 1000;

  private static final Duration PERIOD = Duration.ofHours(1);

  private final Map<String, Integer> sampleCountByReason = new HashMap<>();
  private int sampleCount;
  private long periodStartNs = System.nanoTime();

  /** Returns how many bytes may be copied of the next record that is rejected for this reason. */
  int acquireBytes(String reason) {
    if (System.nanoTime() - periodStartNs > PERIOD.toNanos()) {
      periodStartNs = System.nanoTime();
      sampleCountByReason.clear();
      sampleCount = 0;
    }
    if (sampleCount == SAMPLES_MAX
        || sampleCountByReason.getOrDefault(reason, 0) == SAMPLES_PER_REASON_MAX) {
      return PREFIX_BYTES;
    }
    sampleCount++;
    sampleCountByReason.merge(reason, 1, Integer::sum);
    return SAMPLE_BYTES_MAX;
  }
}
