package pidcap.enricher.analysis;

import pidcap.enricher.model.Time;

/**
 * A rate limiter that runs on the captured host's clock, so that a replay omits the same records.
 */
final class TokenBucket {
  private static final long BURST_NS = 10 * Time.SECOND;

  private final long tokenIntervalNs;

  /** The time at which the bucket was, or would have been, empty. This is all of its state. */
  long emptyAtNs = -BURST_NS;

  TokenBucket(int tokensPerSecond) {
    tokenIntervalNs = Time.SECOND / tokensPerSecond;
  }

  boolean tryAcquire(long nowNs) {
    long nextEmptyAtNs = Math.max(emptyAtNs, nowNs - BURST_NS) + tokenIntervalNs;
    if (nextEmptyAtNs > nowNs) {
      return false;
    }
    emptyAtNs = nextEmptyAtNs;
    return true;
  }
}
