package pidcap.enricher.model;

/** The durations that the attribution rules depend on, in nanoseconds of a host's boot clock. */
public final class Time {
  public static final long MILLISECOND = 1_000_000;
  public static final long SECOND = 1_000_000_000;
  public static final long MINUTE = 60 * SECOND;
  public static final long NEVER = Long.MAX_VALUE;

  /** A packet is attributed from the events up to this long after it. */
  public static final long LOOK_AHEAD = SECOND;

  /** A lease expires this long after the probe last emitted it. */
  public static final long LEASE = 11 * SECOND;

  /** A TCP socket keeps its tuple this long after it has closed. */
  public static final long LINGER = 60 * SECOND;

  /** The maximum delay of a packet between an interface and its socket. */
  public static final long TRANSIT = 50 * MILLISECOND;

  /** The maximum time for which a datagram waits for neighbor resolution. */
  public static final long SEND_DELAY = 3 * SECOND;

  private Time() {}

  /**
   * Returns whether {@code timeNs} is between 0 and 36 years, so that adding any of these durations
   * cannot overflow.
   */
  public static boolean isInRange(long timeNs) {
    return timeNs >>> 60 == 0;
  }
}
