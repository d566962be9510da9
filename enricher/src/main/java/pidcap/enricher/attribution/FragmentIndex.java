package pidcap.enricher.attribution;

import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.Deque;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import pidcap.enricher.model.BinarySearch;
import pidcap.enricher.model.FiveTuple;
import pidcap.enricher.model.Flow;
import pidcap.enricher.model.Packet;
import pidcap.enricher.model.Time;
import pidcap.v1.PacketFlag;

/**
 * Finds the first fragment of an IP datagram. Later fragments have no ports, so they take its
 * attribution.
 */
public final class FragmentIndex {
  private record DatagramKey(FiveTuple addresses, int ifindex, int direction, int id) {
    static DatagramKey fromFlow(Flow flow) {
      return new DatagramKey(
          flow.tuple().withAddressesOnly(),
          flow.ifindex(),
          flow.flags() & PacketFlag.PACKET_FLAG_EGRESS_VALUE,
          flow.fragmentId());
    }
  }

  private final Map<DatagramKey, List<Packet>> firstFragments = new HashMap<>();
  private final Deque<Packet> expiryQueue = new ArrayDeque<>();

  public void addPackets(List<Packet> packets) {
    for (Packet packet : packets) {
      if (packet.flow().hasFlag(Flow.FIRST_FRAGMENT)) {
        firstFragments
            .computeIfAbsent(DatagramKey.fromFlow(packet.flow()), unused -> new ArrayList<>(1))
            .add(packet);
        expiryQueue.add(packet);
      }
    }
  }

  /**
   * Returns the matching first fragment that is nearest in time and within the look-ahead, or
   * {@code laterFragment} if there is none.
   */
  Packet findFirstFragment(Packet laterFragment) {
    List<Packet> candidates =
        firstFragments.getOrDefault(DatagramKey.fromFlow(laterFragment.flow()), List.of());
    int previousIndex =
        BinarySearch.findLastIndex(candidates, first -> first.timeNs() <= laterFragment.timeNs());
    return candidates
        .subList(Math.max(0, previousIndex), Math.min(candidates.size(), previousIndex + 2))
        .stream()
        .filter(first -> Math.abs(first.timeNs() - laterFragment.timeNs()) < Time.LOOK_AHEAD)
        .min(Comparator.comparingLong(first -> Math.abs(first.timeNs() - laterFragment.timeNs())))
        .orElse(laterFragment);
  }

  public void pruneBefore(long timeNs) {
    while (!expiryQueue.isEmpty() && expiryQueue.peek().timeNs() < timeNs) {
      firstFragments.computeIfPresent(
          DatagramKey.fromFlow(expiryQueue.remove().flow()),
          (datagram, candidates) -> {
            candidates
                .subList(
                    0, BinarySearch.findLastIndex(candidates, first -> first.timeNs() < timeNs) + 1)
                .clear();
            return candidates.isEmpty() ? null : candidates;
          });
    }
  }
}
