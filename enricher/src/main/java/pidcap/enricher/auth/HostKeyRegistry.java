package pidcap.enricher.auth;

import com.google.protobuf.ByteString;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CopyOnWriteArrayList;
import pidcap.enricher.model.UnauthorizedRecordException;
import pidcap.v1.Enrolment;
import pidcap.v1.Enrolment.Action;

/**
 * The history of each host's signing keys. A record is checked against the keys at the time when
 * the broker appended it, so a revocation is not retroactive and a replay reaches the same result.
 * One thread may add entries while others authorize records.
 */
public final class HostKeyRegistry {
  /** The delay after which an entry takes effect. See hosts.proto. */
  public static final long ACTIVATION_DELAY_MS = 6000;

  private record Entry(long effectiveMs, Action action, ByteString key) {}

  private final Map<String, List<Entry>> entriesByHost = new ConcurrentHashMap<>();
  private final List<Entry> policyChanges = new CopyOnWriteArrayList<>();
  private final Set<ByteString> markerKeys = ConcurrentHashMap.newKeySet();
  private volatile boolean isRecreated;

  public void addEnrollment(Enrolment enrollment, long appendedMs) {
    Entry entry =
        new Entry(appendedMs + ACTIVATION_DELAY_MS, enrollment.getAction(), enrollment.getKey());
    switch (entry.action()) {
      case ACTION_ENROL, ACTION_REVOKE ->
          entriesByHost
              .computeIfAbsent(enrollment.getHost(), host -> new CopyOnWriteArrayList<>())
              .add(entry);
      case ACTION_CLOSE, ACTION_OPEN -> policyChanges.add(entry);
      case ACTION_CUT -> markerKeys.add(entry.key());
      case ACTION_RECREATED -> isRecreated = true;
      default -> {}
    }
  }

  public boolean isRecreated() {
    return isRecreated;
  }

  /**
   * Returns whether entries were lost and no administrator has yet declared the new ones complete.
   */
  public boolean isIncomplete() {
    return isRecreated && policyChanges.isEmpty();
  }

  public boolean isMarkerKey(ByteString key) {
    return markerKeys.contains(key);
  }

  private boolean isClosed(long timeMs) {
    boolean isClosed = false;
    for (Entry entry : policyChanges) {
      isClosed = entry.effectiveMs() <= timeMs ? entry.action() == Action.ACTION_CLOSE : isClosed;
    }
    return isClosed;
  }

  /**
   * Returns the host's valid keys at {@code timeMs}, or null if it had never been enrolled or
   * revoked.
   */
  private Set<ByteString> findHostKeys(String host, long timeMs) {
    Set<ByteString> keys = null;
    for (Entry entry : entriesByHost.getOrDefault(host, List.of())) {
      if (entry.effectiveMs() <= timeMs) {
        keys = keys == null ? new HashSet<>() : keys;
        if (entry.action() == Action.ACTION_ENROL) {
          keys.add(entry.key());
        } else {
          keys.removeIf(key -> entry.key().isEmpty() || key.equals(entry.key()));
        }
      }
    }
    return keys;
  }

  /**
   * Returns the enrolled key that signed {@code record}, or an empty key if the host is admitted
   * without enrollment. Throws if the record must be rejected.
   */
  public ByteString authorizeRecord(
      String host, boolean isTimeoutMarker, String topic, byte[] record, long appendedMs)
      throws UnauthorizedRecordException {
    long timeMs =
        isRecreated && !policyChanges.isEmpty()
            ? Math.max(appendedMs, policyChanges.get(0).effectiveMs())
            : appendedMs;
    Set<ByteString> keys = findHostKeys(host, timeMs);
    if (keys == null && !isClosed(timeMs)) {
      return ByteString.EMPTY;
    }
    ByteString key = Signatures.readClaimedKey(record);
    String reason = null;
    if (isTimeoutMarker && !isMarkerKey(key)) {
      reason = "but is a cut that the enricher has not signed";
    } else if (!isTimeoutMarker && keys == null) {
      reason = "which is not enrolled";
    } else if (key.isEmpty()) {
      reason = "but is not signed";
    } else if (!isTimeoutMarker && !keys.contains(key)) {
      reason = "but its key is revoked, or was never that host's";
    } else if (!Signatures.verifyRecord(topic, record)) {
      reason = "but does not match its signature";
    }
    if (reason != null) {
      throw new UnauthorizedRecordException(host, reason);
    }
    return key;
  }
}
