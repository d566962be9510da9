package pidcap.enricher.model;

import pidcap.v1.Process;
import pidcap.v1.Reason;

/**
 * The owner of one endpoint of a packet: a process and its UID, or the reason why there is no
 * process.
 */
public record Owner(Process process, int uid, Reason reason) {
  /** No local socket is at this endpoint. */
  public static final Owner NO_SOCKET = fromReason(Reason.REASON_NO_SOCKET);

  public static final Owner KERNEL = fromReason(Reason.REASON_KERNEL);
  public static final Owner FORWARDED = fromReason(Reason.REASON_FORWARDED);
  public static final Owner IMPORTED = fromReason(Reason.REASON_IMPORTED);
  public static final Owner AMBIGUOUS = fromReason(Reason.REASON_AMBIGUOUS);
  public static final Owner EVENTS_LOST = fromReason(Reason.REASON_EVENTS_LOST);

  private static final int RETAINED_BYTES_MAX = 1024;

  public static Owner fromProcess(Process process, int uid) {
    return new Owner(process, uid, Reason.REASON_UNSPECIFIED);
  }

  private static Owner fromReason(Reason reason) {
    return new Owner(null, 0, reason);
  }

  /**
   * Returns this owner without oversized arguments, for state that outlives the process's events.
   */
  public Owner trimForRetention() {
    boolean isOversized = hasProcess() && process.getSerializedSize() > RETAINED_BYTES_MAX;
    return isOversized ? fromProcess(process.toBuilder().clearArguments().build(), uid) : this;
  }

  public boolean hasProcess() {
    return process != null;
  }

  public boolean isNoSocket() {
    return reason == Reason.REASON_NO_SOCKET;
  }

  public boolean isUncertain() {
    return reason == Reason.REASON_AMBIGUOUS || reason == Reason.REASON_EVENTS_LOST;
  }

  /**
   * Returns the owner when either this or {@code other} may be correct. If both are the same
   * process, even before and after an exec, the result is this one.
   */
  public Owner mergeWith(Owner other) {
    if (isNoSocket() || other.reason == Reason.REASON_EVENTS_LOST) {
      return other;
    }
    if (other.isNoSocket() || isUncertain()) {
      return this;
    }
    boolean isSame =
        (hasProcess() && other.hasProcess())
            ? ProcessKey.fromProcess(process).equals(ProcessKey.fromProcess(other.process))
            : reason == other.reason;
    return isSame ? this : AMBIGUOUS;
  }

  @Override
  public boolean equals(Object other) {
    return other instanceof Owner that
        && getProcessId() == that.getProcessId()
        && uid == that.uid
        && reason == that.reason;
  }

  @Override
  public int hashCode() {
    return Long.hashCode(getProcessId()) + uid + reason.getNumber();
  }

  private long getProcessId() {
    return process == null ? 0 : process.getId();
  }
}
