package pidcap.enricher.model;

import java.util.List;
import java.util.function.Predicate;

/** Binary search by predicate. */
public final class BinarySearch {
  private BinarySearch() {}

  /**
   * Returns the index of the last element that matches {@code predicate}, or -1. All matching
   * elements must precede the others.
   */
  public static <T> int findLastIndex(List<T> list, Predicate<T> predicate) {
    int low = 0;
    int high = list.size();
    while (low < high) {
      int middle = (low + high) >>> 1;
      if (predicate.test(list.get(middle))) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low - 1;
  }
}
