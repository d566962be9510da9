package pidcap.enricher.attribution;

import java.util.ArrayList;
import java.util.List;
import java.util.function.ToLongFunction;
import pidcap.enricher.model.BinarySearch;
import pidcap.enricher.model.Owner;
import pidcap.enricher.model.Packet;
import pidcap.enricher.model.Time;
import pidcap.v1.SocketKind;
import pidcap.v1.Use;

/**
 * The processes that have used one socket, and the rules for which of them wrote or read a packet.
 * The probe emits a use event, with the next use sequence number, whenever the socket's user
 * changes.
 */
final class SocketHistory {
  /** The number of candidate uses above which a packet is ambiguous without further search. */
  private static final int CANDIDATES_MAX = 64;

  /**
   * One use of the socket. Every numeric component is non-decreasing along the list of uses.
   *
   * @param connectionNumber counts how often a TCP socket has been opened
   * @param writeFrom the unwrapped sequence number of the first byte that this use may write
   * @param readFrom the same for reading TCP; for other sockets, a capture time
   */
  private record UseEntry(
      Use use, long timeNs, int connectionNumber, long writeFrom, long readFrom) {
    UseEntry clampTo(long timeNsMax, long readFromMax) {
      return new UseEntry(
          use,
          Math.min(timeNs, timeNsMax),
          connectionNumber,
          writeFrom,
          Math.min(readFrom, readFromMax));
    }
  }

  private final EventIndex events;
  private final List<UseEntry> uses = new ArrayList<>(2);
  private final List<Long> readTimesNs = new ArrayList<>(0);
  private SocketKind kind = SocketKind.SOCKET_KIND_TCP;
  private long listenerCookie;
  private long firstEventNs = Time.NEVER;
  private long closedNs = Time.NEVER;

  /** The latest use that resolved to a process. Only that result is final, so only it is cached. */
  private Use cachedUse;

  private Owner cachedOwner;

  SocketHistory(EventIndex events) {
    this.events = events;
  }

  void addUse(Use use, long timeNs) {
    kind = use.getKind();
    firstEventNs = Math.min(firstEventNs, timeNs);
    if (use.getReading() && isRawOrPacketSocket()) {
      readTimesNs.add(timeNs);
    }
    // Two CPUs may report uses out of order, and the probe emits a use again after a loss.
    int insertIndex = uses.size();
    while (insertIndex > 0
        && uses.size() - insertIndex < CANDIDATES_MAX
        && isSameOrJustAfter(uses.get(insertIndex - 1).use(), use)) {
      insertIndex--;
    }
    List<UseEntry> laterUses = new ArrayList<>(uses.subList(insertIndex, uses.size()));
    if (laterUses.isEmpty() || laterUses.get(0).use().getTurn() != use.getTurn()) {
      uses.subList(insertIndex, uses.size()).clear();
      appendUse(use, timeNs);
      laterUses.forEach(entry -> appendUse(entry.use(), entry.timeNs()));
    }
  }

  private static boolean isSameOrJustAfter(Use existing, Use arriving) {
    return (char) (existing.getTurn() - arriving.getTurn()) < CANDIDATES_MAX;
  }

  private void appendUse(Use use, long timeNs) {
    UseEntry last = uses.isEmpty() ? null : uses.get(uses.size() - 1);
    boolean isTcp = kind == SocketKind.SOCKET_KIND_TCP;
    long readFrom = isTcp ? use.getReadFrom() : use.getReadFromNs();
    if (last == null) {
      uses.add(new UseEntry(use, timeNs, 0, use.getWriteFrom(), readFrom));
      return;
    }
    // A use starts before it is timestamped, so the earlier uses had started by timeNs too. A
    // delayed reader may also have read a datagram from before theirs, so their range is extended
    // back.
    long readFromMax = isTcp ? Long.MAX_VALUE : readFrom;
    for (int index = uses.size() - 1;
        index >= 0
            && (uses.get(index).timeNs() > timeNs || uses.get(index).readFrom() > readFromMax);
        index--) {
      uses.set(index, uses.get(index).clampTo(timeNs, readFromMax));
    }
    uses.add(
        new UseEntry(
            use,
            timeNs,
            last.connectionNumber() + (use.getFirst() ? 1 : 0),
            unwrapSequence(use.getWriteFrom(), last.writeFrom()),
            isTcp ? unwrapSequence(use.getReadFrom(), last.readFrom()) : readFrom));
  }

  private static long unwrapSequence(int sequence, long reference) {
    return reference + (sequence - (int) reference);
  }

  void addConnection(long listenerCookie, long timeNs) {
    this.listenerCookie = listenerCookie;
    firstEventNs = Math.min(firstEventNs, timeNs);
  }

  void setClosed(long timeNs) {
    closedNs = timeNs;
  }

  SocketKind getKind() {
    return kind;
  }

  /**
   * Returns whether the socket can receive copies of packets that are addressed to other sockets.
   */
  boolean isRawOrPacketSocket() {
    return kind == SocketKind.SOCKET_KIND_RAW || kind == SocketKind.SOCKET_KIND_PACKET;
  }

  boolean isKnownFor(long timeNs) {
    return firstEventNs <= timeNs + Time.LOOK_AHEAD;
  }

  boolean isClosedAt(long timeNs) {
    return closedNs <= timeNs;
  }

  boolean readsSoonAfter(long timeNs) {
    int last =
        BinarySearch.findLastIndex(readTimesNs, readNs -> readNs <= timeNs + Time.LOOK_AHEAD);
    return last >= 0 && readTimesNs.get(last) >= timeNs;
  }

  Owner resolveWriter(Packet packet) {
    if (kind != SocketKind.SOCKET_KIND_TCP) {
      return packet.useSequence() != 0
          ? resolveByUseSequence(packet)
          : resolveSoleRecentUser(packet.timeNs());
    }
    // A write is reported before its bytes are sent, so no look-ahead is needed.
    return resolveStreamUser(packet, UseEntry::writeFrom, packet.timeNs());
  }

  Owner resolveReader(Packet packet) {
    if (kind == SocketKind.SOCKET_KIND_TCP) {
      return resolveStreamUser(packet, UseEntry::readFrom, packet.timeNs() + Time.LOOK_AHEAD);
    }
    Owner reader = resolveDatagramReader(packet.getFirstCapturedNs(), packet.timeNs());
    // Readers are selected by the time of the first capture, which an untraced copy lacks.
    return packet.flow().isUntraced()
        ? reader.mergeWith(
            resolveDatagramReader(packet.timeNs() - Time.MILLISECOND, packet.timeNs()))
        : reader;
  }

  /**
   * Returns the owner of a packet without payload: the socket's latest user, or else its
   * listener's.
   */
  Owner resolveLatestUser(long timeNs) {
    int latestIndex = findLastUseIndex(timeNs);
    if (latestIndex >= 0) {
      return resolveUser(latestIndex, timeNs);
    }
    boolean isUsedSoon = findLastUseIndex(timeNs + Time.LOOK_AHEAD) >= 0;
    SocketHistory listenerSocket = listenerCookie == 0 ? null : events.findSocket(listenerCookie);
    int listenerUseIndex =
        listenerSocket == null ? -1 : listenerSocket.findLastUseIndex(timeNs + Time.TRANSIT);
    if (listenerUseIndex < 0) {
      return isUsedSoon ? resolveUser(0, timeNs) : events.getUnknownOwner(timeNs);
    }
    // A daemon's listener may have been opened by a parent that has exited.
    Owner listenerOwner = listenerSocket.resolveUser(listenerUseIndex, timeNs);
    boolean isListenerOwnerAlive =
        listenerOwner.hasProcess() && !events.hasExited(listenerOwner.process(), timeNs);
    return isUsedSoon && !(isListenerOwnerAlive && uses.get(0).use().getFirst())
        ? resolveUser(0, timeNs)
        : listenerOwner;
  }

  /**
   * Returns the user whose byte range contains a TCP segment's payload, among the uses up to {@code
   * knownByNs}. {@code startPosition} selects the write or the read position.
   */
  private Owner resolveStreamUser(
      Packet packet, ToLongFunction<UseEntry> startPosition, long knownByNs) {
    long timeNs = packet.timeNs();
    if (packet.payloadBytes() == 0 || findLastUseIndex(timeNs + Time.LOOK_AHEAD) < 0) {
      return resolveLatestUser(timeNs);
    }
    int currentIndex = Math.max(0, findLastUseIndex(timeNs));
    int connectionNumber = uses.get(currentIndex).connectionNumber();
    int startIndex =
        BinarySearch.findLastIndex(uses, entry -> entry.connectionNumber() < connectionNumber) + 1;
    int lastKnownIndex =
        BinarySearch.findLastIndex(
            uses,
            entry -> entry.connectionNumber() <= connectionNumber && entry.timeNs() <= knownByNs);
    int endIndex = Math.max(currentIndex, lastKnownIndex);
    // The use that opened a connection precedes the peer's choice of sequence numbers, so unwrap
    // against a later one.
    UseEntry reference = uses.get(Math.min(endIndex, Math.max(currentIndex, startIndex + 1)));
    long firstByte =
        unwrapSequence(packet.getFirstDataSequence(), startPosition.applyAsLong(reference));
    List<UseEntry> successors = uses.subList(startIndex + 1, endIndex + 1);
    int ownerIndex =
        startIndex
            + 1
            + BinarySearch.findLastIndex(
                successors, entry -> startPosition.applyAsLong(entry) <= firstByte);
    if (ownerIndex == startIndex
        && !uses.get(startIndex).use().getFirst()
        && startPosition.applyAsLong(uses.get(startIndex)) > firstByte) {
      return events.getUnknownOwner(timeNs);
    }
    return mergeSegmentUsers(
        ownerIndex, endIndex, startPosition, firstByte + packet.payloadBytes(), timeNs);
  }

  /**
   * Merges the user at {@code firstIndex} with each later user, up to {@code lastIndex}, whose byte
   * range is not empty and starts before {@code endByte}.
   */
  private Owner mergeSegmentUsers(
      int firstIndex,
      int lastIndex,
      ToLongFunction<UseEntry> startPosition,
      long endByte,
      long timeNs) {
    Owner owner = resolveUser(firstIndex, timeNs);
    for (int index = firstIndex + 1; index <= lastIndex; index++) {
      long startByte = startPosition.applyAsLong(uses.get(index));
      if (startByte >= endByte) {
        break;
      }
      if (index - firstIndex > CANDIDATES_MAX) {
        return Owner.AMBIGUOUS;
      }
      if (index == lastIndex || startPosition.applyAsLong(uses.get(index + 1)) > startByte) {
        owner = owner.mergeWith(resolveUser(index, timeNs));
      }
    }
    return owner;
  }

  private Owner resolveByUseSequence(Packet packet) {
    int latestIndex = findLastUseIndex(packet.timeNs());
    if (latestIndex >= 0) {
      // Use sequence numbers are consecutive, except that they skip 0.
      int index =
          latestIndex
              - Math.floorMod(uses.get(latestIndex).use().getTurn() - packet.useSequence(), 0xffff);
      if (index >= 0 && uses.get(index).use().getTurn() == packet.useSequence()) {
        return resolveUser(index, packet.timeNs());
      }
    }
    return events.getUnknownOwner(packet.timeNs());
  }

  /**
   * Returns the sender of a datagram that has no use sequence number and may have been queued:
   * ambiguous, unless one process was the only recent user.
   */
  private Owner resolveSoleRecentUser(long timeNs) {
    int latestIndex = findLastUseIndex(timeNs);
    int earliestIndex = Math.max(0, findLastUseIndex(timeNs - Time.SEND_DELAY));
    if (latestIndex < 0
        || kind == SocketKind.SOCKET_KIND_PACKET
        || latestIndex - earliestIndex > CANDIDATES_MAX) {
      return events.getUnknownOwner(timeNs);
    }
    Owner owner = Owner.NO_SOCKET;
    for (int index = latestIndex; index >= earliestIndex; index--) {
      owner = owner.mergeWith(resolveUser(index, timeNs));
    }
    return owner;
  }

  private Owner resolveDatagramReader(long capturedNs, long timeNs) {
    int last =
        BinarySearch.findLastIndex(
            uses,
            entry -> entry.readFrom() <= capturedNs && entry.timeNs() <= timeNs + Time.LOOK_AHEAD);
    Owner owner = Owner.NO_SOCKET;
    for (int index = last; index >= 0 && last - index < CANDIDATES_MAX; index--) {
      owner = owner.mergeWith(resolveUser(index, timeNs));
      Use use = uses.get(index).use();
      if (use.getFirst() || use.getReadSureNs() <= capturedNs) {
        return owner;
      }
    }
    return events.getUnknownOwner(timeNs);
  }

  private int findLastUseIndex(long timeNs) {
    int last = uses.size() - 1;
    // Fast path: nearly every packet is later than the latest use.
    return last < 0 || uses.get(last).timeNs() <= timeNs
        ? last
        : BinarySearch.findLastIndex(uses, entry -> entry.timeNs() <= timeNs);
  }

  @SuppressWarnings("ReferenceEquality") // The comparison only checks a cache.
  private Owner resolveUser(int index, long timeNs) {
    Use use = uses.get(index).use();
    if (use != cachedUse) {
      Owner owner = events.resolveUser(use, timeNs);
      if (!owner.hasProcess()) {
        return owner;
      }
      cachedUse = use;
      cachedOwner = owner;
    }
    return cachedOwner;
  }
}
