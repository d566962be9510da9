package pidcap.enricher.analysis;

import java.util.Arrays;
import pidcap.enricher.model.Owner;
import pidcap.state.StoredTraffic;

/**
 * Counts the packets of one connection that are attributed to one process, or all its packets that
 * have no process.
 */
final class ProcessTraffic {
  static final int NO_SIDE = -1;

  final Owner owner;

  /** The owner's side of the connection: 0 for the source, 1 for the destination, or NO_SIDE. */
  final int side;

  final long firstUtcNs;
  long lastUtcNs;

  // Both are indexed by the sending side.
  final long[] packetCounts = new long[2];
  final long[] byteCounts = new long[2];

  /** The number of records that have been published for this owner. */
  int recordCount;

  boolean hasUnreportedPackets;

  ProcessTraffic(Owner owner, int side, long firstUtcNs) {
    this.owner = owner.trimForRetention();
    this.side = side;
    this.firstUtcNs = firstUtcNs;
  }

  ProcessTraffic(StoredTraffic stored, AnalysisStateCodec codec) {
    owner = codec.decodeOwner(stored.getOwner());
    side = stored.getSide();
    firstUtcNs = stored.getFirstUtcNs();
    lastUtcNs = stored.getLastUtcNs();
    recordCount = stored.getRecordCount();
    hasUnreportedPackets = stored.getHasUnreportedPackets();
    Arrays.setAll(packetCounts, stored::getPacketCounts);
    Arrays.setAll(byteCounts, stored::getByteCounts);
  }

  StoredTraffic encodeState(AnalysisStateCodec codec) {
    return StoredTraffic.newBuilder()
        .setOwner(codec.encodeOwner(owner))
        .setSide(side)
        .setFirstUtcNs(firstUtcNs)
        .setLastUtcNs(lastUtcNs)
        .setRecordCount(recordCount)
        .setHasUnreportedPackets(hasUnreportedPackets)
        .addPacketCounts(packetCounts[0])
        .addPacketCounts(packetCounts[1])
        .addByteCounts(byteCounts[0])
        .addByteCounts(byteCounts[1])
        .build();
  }

  boolean matchesOwner(Owner other, int otherSide) {
    return owner.hasProcess() ? side == otherSide && owner.equals(other) : !other.hasProcess();
  }

  void addPacket(int senderSide, int wireBytes, long utcNs) {
    packetCounts[senderSide]++;
    byteCounts[senderSide] += wireBytes;
    lastUtcNs = Math.max(lastUtcNs, utcNs);
    hasUnreportedPackets = true;
  }
}
