package pidcap.enricher.attribution;

import java.util.ArrayList;
import java.util.List;
import pidcap.enricher.model.BinarySearch;
import pidcap.enricher.model.FiveTuple;
import pidcap.enricher.model.Time;
import pidcap.v1.Claim;
import pidcap.v1.Onset;

/** The events about one 5-tuple, as timelines of socket bindings, NAT mappings and forwardings. */
final class TupleEvents {
  /** The shared instance for a tuple that no event mentions. */
  static final TupleEvents EMPTY = new TupleEvents();

  /** The maximum number of timeline entries that one lookup returns. */
  private static final int OVERLAPPING_MAX = 256;

  /**
   * An event that took effect between {@code earliestNs} and {@code certainNs}, and that the probe
   * emitted at {@code emittedNs}.
   */
  record Entry<T>(T value, long earliestNs, long certainNs, long emittedNs) {
    static <T> Entry<T> fromOnset(T value, Onset onset, long emittedNs) {
      return new Entry<>(value, onset.getFromNs(), onset.getSureNs(), emittedNs);
    }

    boolean isKnownFor(long timeNs) {
      return emittedNs <= timeNs + Time.LOOK_AHEAD;
    }

    boolean isLeasedAt(long timeNs) {
      return timeNs <= emittedNs + Time.LEASE;
    }
  }

  /**
   * A socket's binding to the tuple. {@code networkNamespace} is 0 for the probe's own namespace.
   */
  record Binding(
      long cookie,
      SocketHistory socket,
      Claim.Role role,
      int networkNamespace,
      long listenerCookie) {}

  /** Entries in the order in which they took effect. */
  static final class Timeline<T> {
    private final List<Entry<T>> entries = new ArrayList<>(0);

    void addEntry(Entry<T> entry) {
      entries.add(
          BinarySearch.findLastIndex(
                  entries, existing -> existing.earliestNs() <= entry.earliestNs())
              + 1,
          entry);
    }

    boolean isEmpty() {
      return entries.isEmpty();
    }

    /**
     * Returns the most recent entries that may have taken effect by {@code timeNs}, newest first.
     */
    List<Entry<T>> listUpTo(long timeNs) {
      if (entries.isEmpty()) {
        return List.of();
      }
      List<Entry<T>> matches = new ArrayList<>(2);
      for (int index = findLastIndexAt(timeNs);
          index >= 0 && matches.size() < OVERLAPPING_MAX;
          index--) {
        Entry<T> entry = entries.get(index);
        if (entry.isKnownFor(timeNs)) {
          matches.add(entry);
          if (!entry.isLeasedAt(timeNs) && matches.size() > 1) {
            break;
          }
        }
      }
      return matches;
    }

    /**
     * Returns the first entry that takes effect after {@code timeNs} and within the look-ahead, or
     * null.
     */
    Entry<T> findNextAfter(long timeNs) {
      int nextIndex = findLastIndexAt(timeNs) + 1;
      return nextIndex < entries.size() && entries.get(nextIndex).isKnownFor(timeNs)
          ? entries.get(nextIndex)
          : null;
    }

    private int findLastIndexAt(long timeNs) {
      return BinarySearch.findLastIndex(entries, entry -> entry.earliestNs() <= timeNs);
    }
  }

  /** Connections, handshakes and unicast deliveries. Each replaces the previous binding. */
  final Timeline<Binding> exclusiveBindings = new Timeline<>();

  final Timeline<Binding> copyBindings = new Timeline<>();
  final Timeline<Binding> sendBindings = new Timeline<>();

  /** The tuple's form on the other side of NAT, where its socket is. */
  final Timeline<FiveTuple> natAliases = new Timeline<>();

  final Timeline<FiveTuple> forwardings = new Timeline<>();
}
