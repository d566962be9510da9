package pidcap.enricher.analysis;

import java.util.Arrays;
import pidcap.enricher.model.Packet;
import pidcap.enricher.model.Time;
import pidcap.state.StoredTcp;
import pidcap.v1.Outcome;
import pidcap.v1.RoundTrip;

/**
 * Tracks the handshake and close of a TCP connection. Side 0 is its source, and side 1 its
 * destination.
 */
final class TcpState {

  /** The round-trip time that is assumed until a handshake measures it. */
  private static final long DEFAULT_ROUND_TRIP_NS = 3 * Time.MILLISECOND;

  final TcpDirectionState[] directions = {new TcpDirectionState(), new TcpDirectionState()};

  private final boolean hasHandshake;
  private final int initialSequence;
  private long synNs;
  private long handshakeRoundTripNs = DEFAULT_ROUND_TRIP_NS;
  private boolean isAccepted;
  private Outcome outcome = Outcome.OUTCOME_UNSPECIFIED;

  // Both have one bit for each side.
  private int activeSides;
  private int closedSides;

  TcpState(Packet firstPacket, int ackNumber) {
    hasHandshake = (firstPacket.tcpFlags() & Packet.SYN) != 0;
    initialSequence = firstPacket.opensConnection() ? firstPacket.sequence() : ackNumber - 1;
    synNs = firstPacket.timeNs();
  }

  TcpState(StoredTcp stored) {
    Arrays.setAll(directions, side -> new TcpDirectionState(stored.getDirections(side)));
    hasHandshake = stored.getHasHandshake();
    initialSequence = stored.getInitialSequence();
    synNs = stored.getSynNs();
    handshakeRoundTripNs = stored.getHandshakeRoundTripNs();
    isAccepted = stored.getIsAccepted();
    outcome = stored.getOutcome();
    activeSides = stored.getActiveSides();
    closedSides = stored.getClosedSides();
  }

  StoredTcp encodeState() {
    return StoredTcp.newBuilder()
        .addDirections(directions[0].encodeState())
        .addDirections(directions[1].encodeState())
        .setHasHandshake(hasHandshake)
        .setInitialSequence(initialSequence)
        .setSynNs(synNs)
        .setHandshakeRoundTripNs(handshakeRoundTripNs)
        .setIsAccepted(isAccepted)
        .setOutcome(outcome)
        .setActiveSides(activeSides)
        .setClosedSides(closedSides)
        .build();
  }

  boolean isReplacedBy(Packet packet) {
    return packet.opensConnection() && !(hasHandshake && packet.sequence() == initialSequence);
  }

  void addSegment(Packet packet, int side, int ackNumber) {
    int flags = packet.tcpFlags();
    if ((flags & Packet.RST) != 0) {
      closedSides = 3;
      if (hasHandshake && !hasOutcome()) {
        outcome = side == 1 && !isAccepted ? Outcome.OUTCOME_REFUSED : Outcome.OUTCOME_ABORTED;
      }
      return;
    }
    closedSides |= (flags & Packet.FIN) << side;
    if (outcome != Outcome.OUTCOME_ESTABLISHED) {
      advanceHandshake(packet, side);
    }
    if ((flags & Packet.ACK) != 0) {
      directions[1 - side].addAcknowledgement(ackNumber, packet.timeNs());
    }
    directions[side].addSegment(packet, handshakeRoundTripNs);
  }

  private void advanceHandshake(Packet packet, int side) {
    if (packet.opensConnection()) {
      synNs = packet.timeNs();
      closedSides = 0;
      return;
    }
    isAccepted |= side == 1;
    activeSides |= 1 << side;
    if (activeSides == 3) {
      outcome = Outcome.OUTCOME_ESTABLISHED;
      handshakeRoundTripNs = hasHandshake ? packet.timeNs() - synNs : handshakeRoundTripNs;
    }
  }

  boolean hasOutcome() {
    return outcome != Outcome.OUTCOME_UNSPECIFIED;
  }

  boolean isEstablished() {
    return outcome == Outcome.OUTCOME_ESTABLISHED;
  }

  boolean isClosed() {
    return closedSides == 3;
  }

  /**
   * Returns the handshake's outcome. {@code isResponseOverdue} means that a response to the SYN
   * would have arrived by now.
   */
  Outcome getOutcome(boolean isResponseOverdue) {
    return !hasOutcome() && hasHandshake && isResponseOverdue ? Outcome.OUTCOME_TIMED_OUT : outcome;
  }

  /**
   * Returns the larger of the two directions' round trips. Captured at one endpoint, only the data
   * that this endpoint sends makes a full round trip.
   */
  RoundTrip buildRoundTrip() {
    RoundTrip sourceRoundTrip = directions[0].buildRoundTrip();
    RoundTrip destinationRoundTrip = directions[1].buildRoundTrip();
    return sourceRoundTrip.getMinNs() >= destinationRoundTrip.getMinNs()
        ? sourceRoundTrip
        : destinationRoundTrip;
  }
}
