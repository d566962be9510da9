package pidcap.enricher.attribution;

import pidcap.enricher.model.FiveTuple;
import pidcap.enricher.model.Flow;
import pidcap.enricher.model.Owner;
import pidcap.enricher.model.Packet;
import pidcap.enricher.model.Time;
import pidcap.v1.PacketFlag;
import pidcap.v1.SocketKind;

/** Attributes the packets of one flow to processes. docs/attribution.md gives the rules. */
public final class FlowAttributor {
  /**
   * The attribution of one packet.
   *
   * @param primary the sender if that is a process; otherwise the receiver, or the reason why there
   *     is no process
   * @param peer the receiver if both endpoints are processes; otherwise {@link Owner#NO_SOCKET}
   */
  public record PacketOwners(FiveTuple tuple, Owner primary, Owner peer, boolean isPrimarySender) {
    /** Returns a copy with only the components that a label stores. */
    PacketOwners toLabelKey() {
      return new PacketOwners(tuple, primary, peer, false);
    }

    boolean hasSameOwners(PacketOwners other) {
      return primary.equals(other.primary) && peer.equals(other.peer);
    }
  }

  private final EventIndex events;
  private final Flow flow;
  private final long lostFromNs;
  private final SocketHistory sendingSocket;
  private final EndpointResolver source;
  private final EndpointResolver destination;

  /** Creates an attributor that treats events from {@code knownBeforeNs} on as lost. */
  FlowAttributor(EventIndex events, Flow flow, long knownBeforeNs) {
    this.events = events;
    this.flow = flow;
    lostFromNs = Math.min(events.getLostFromNs(), knownBeforeNs);
    sendingSocket = events.findSocket(flow.socketCookie());
    source = new EndpointResolver(events, flow.tuple());
    destination = new EndpointResolver(events, flow.tuple().reversed());
  }

  EventIndex getEvents() {
    return events;
  }

  PacketOwners attributePacket(Packet packet) {
    Owner sender =
        flow.hasFlag(PacketFlag.PACKET_FLAG_IMPORTED_VALUE)
            ? Owner.IMPORTED
            : resolveSender(packet);
    if (sender.isUncertain() || sender.equals(Owner.IMPORTED)) {
      return new PacketOwners(flow.tuple(), sender, Owner.NO_SOCKET, false);
    }
    Owner receiver = resolveReceiver(packet);
    if (sender.hasProcess()) {
      return new PacketOwners(
          flow.tuple(), sender, receiver.hasProcess() ? receiver : Owner.NO_SOCKET, true);
    }
    Owner primary = receiver.isNoSocket() ? sender : receiver;
    return new PacketOwners(
        flow.tuple(),
        primary.isNoSocket() ? classifyUnownedPacket(packet) : primary,
        Owner.NO_SOCKET,
        false);
  }

  private Owner resolveSender(Packet packet) {
    long timeNs = packet.timeNs();
    boolean isTcp = flow.tuple().protocol() == FiveTuple.TCP;
    boolean hasSocketCookie = flow.socketCookie() != 0;
    // The kernel sends TIME_WAIT replies, handshakes and resets on behalf of a socket. They have no
    // payload.
    boolean mayBeSentForSocket =
        isTcp && packet.payloadBytes() == 0 && (hasSocketCookie || flow.isLocalEgress());
    boolean hasLostSocketCookie = !hasSocketCookie && flow.isUntraced() && flow.tuple().isIp();
    if (!hasSocketCookie && !mayBeSentForSocket && !hasLostSocketCookie) {
      return Owner.NO_SOCKET;
    }
    if (timeNs >= lostFromNs) {
      return Owner.EVENTS_LOST;
    }
    if (sendingSocket != null && sendingSocket.isKnownFor(timeNs)) {
      // A tunnel's outer packet inherits the socket, but not the sequence numbers that identify the
      // writer.
      boolean isTunneled = sendingSocket.getKind() == SocketKind.SOCKET_KIND_TCP && !isTcp;
      return isTunneled ? Owner.KERNEL : sendingSocket.resolveWriter(packet);
    }
    if (!mayBeSentForSocket && !hasLostSocketCookie) {
      return Owner.NO_SOCKET;
    }
    return isAffectedByLeaseLoss(source, timeNs)
        ? Owner.EVENTS_LOST
        : source.resolveSender(packet, !flow.isLocalEgress());
  }

  private Owner resolveReceiver(Packet packet) {
    long timeNs = packet.timeNs();
    FiveTuple tuple = flow.tuple();
    if (tuple.protocol() == FiveTuple.ARP || (!tuple.isIp() && flow.isEgress())) {
      return Owner.NO_SOCKET;
    }
    if (timeNs + Time.LOOK_AHEAD >= lostFromNs || isAffectedByLeaseLoss(destination, timeNs)) {
      return tuple.isAddressResolution() ? Owner.NO_SOCKET : Owner.EVENTS_LOST;
    }
    if (tuple.isIp()) {
      return destination.resolveReceiver(packet);
    }
    return new EndpointResolver(events, tuple.withInterface(0))
        .resolveReceiver(packet)
        .mergeWith(
            new EndpointResolver(events, tuple.withInterface(flow.ifindex()))
                .resolveReceiver(packet));
  }

  private boolean isAffectedByLeaseLoss(EndpointResolver endpoint, long timeNs) {
    return events.hasLostLeasesAt(timeNs) && !endpoint.isOpenConnection(timeNs);
  }

  /** Returns the reason why neither endpoint of {@code packet} has a socket. */
  private Owner classifyUnownedPacket(Packet packet) {
    long timeNs = packet.timeNs();
    FiveTuple tuple = flow.tuple();
    if (tuple.isAddressResolution()) {
      return flow.isForwarded() ? Owner.FORWARDED : Owner.KERNEL;
    }
    if (flow.isForwarded() || (!flow.isEgress() && destination.isForwardedAway(timeNs))) {
      return Owner.FORWARDED;
    }
    boolean isTcp = tuple.protocol() == FiveTuple.TCP;
    if (isTcp
        && !packet.opensConnection()
        && !packet.refusesConnection()
        && events.isRecoveringAt(timeNs)) {
      return Owner.EVENTS_LOST;
    }
    boolean isKernelProtocol = tuple.isIcmp() || tuple.protocol() == FiveTuple.IGMP;
    boolean isSentByKernel =
        flow.isEgress() && (flow.socketCookie() == 0 || (packet.tcpFlags() & Packet.RST) != 0);
    return isKernelProtocol || isSentByKernel ? Owner.KERNEL : Owner.NO_SOCKET;
  }
}
