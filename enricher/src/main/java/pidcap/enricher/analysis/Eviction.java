package pidcap.enricher.analysis;

import java.util.Comparator;
import java.util.List;
import java.util.Map;
import java.util.function.ToIntFunction;

/** The eviction policy of the analysis's bounded tables. */
final class Eviction {
  private Eviction() {}

  /**
   * Removes and returns a quarter of the entries: lowest priority first, and oldest first within a
   * priority. A flood therefore evicts its own entries. {@code table} must iterate in insertion
   * order.
   */
  static <K, V> List<V> evictQuarter(Map<K, V> table, ToIntFunction<V> retentionPriority) {
    List<K> keys =
        table.entrySet().stream()
            .sorted(
                Comparator.comparingInt(entry -> retentionPriority.applyAsInt(entry.getValue())))
            .limit((table.size() + 3) / 4)
            .map(Map.Entry::getKey)
            .toList();
    return keys.stream().map(table::remove).toList();
  }
}
