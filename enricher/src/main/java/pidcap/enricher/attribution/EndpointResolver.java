package pidcap.enricher.attribution;

import java.util.List;
import java.util.function.Function;
import java.util.function.Predicate;
import pidcap.enricher.attribution.TupleEvents.Binding;
import pidcap.enricher.attribution.TupleEvents.Entry;
import pidcap.enricher.model.FiveTuple;
import pidcap.enricher.model.Owner;
import pidcap.enricher.model.Packet;
import pidcap.enricher.model.Time;
import pidcap.v1.Claim.Role;
import pidcap.v1.SocketKind;

/**
 * Finds the owner of one endpoint of a flow from the socket that is bound to its 5-tuple at a
 * packet's time, following NAT if necessary.
 */
final class EndpointResolver {
  private final EventIndex events;
  private final FiveTuple tuple;
  private final TupleEvents tupleEvents;

  /** Creates the resolver of the endpoint that is the source of {@code tuple}. */
  EndpointResolver(EventIndex events, FiveTuple tuple) {
    this.events = events;
    this.tuple = tuple;
    tupleEvents = events.getTupleEvents(tuple);
  }

  /**
   * Returns the sender of a packet that has no known socket cookie. {@code isOtherNamespace} says
   * whether the socket must be outside the probe's network namespace, or inside it.
   */
  Owner resolveSender(Packet packet, boolean isOtherNamespace) {
    Predicate<Binding> inNamespace =
        binding -> (binding.networkNamespace() != 0) == isOtherNamespace;
    return resolveThroughNat(
        packet, candidates -> resolveSenderAmong(candidates, packet, inNamespace));
  }

  private Owner resolveSenderAmong(
      TupleEvents candidates, Packet packet, Predicate<Binding> inNamespace) {
    Function<SocketHistory, Owner> resolver = socket -> socket.resolveWriter(packet);
    Owner boundOwner =
        tuple.protocol() == FiveTuple.TCP
            ? resolveByBinding(candidates, packet, inNamespace, resolver)
            : Owner.NO_SOCKET;
    boolean isUntraced = packet.flow().isUntraced();
    long timeNs = packet.timeNs();
    long sentNs = timeNs - (isUntraced ? Time.SEND_DELAY : 0);
    // A raw socket can send with a connection's tuple, but it is a candidate only if the packet is
    // untraced: otherwise the packet would carry its cookie.
    Predicate<Binding> isEligible =
        inNamespace
            .and(binding -> !binding.socket().isClosedAt(sentNs))
            .and(
                binding ->
                    binding.socket().isRawOrPacketSocket() ? isUntraced : boundOwner.isNoSocket());
    return boundOwner.mergeWith(
        mergeLeaseHolders(candidates.sendBindings.listUpTo(timeNs), timeNs, isEligible, resolver));
  }

  Owner resolveReceiver(Packet packet) {
    return resolveThroughNat(
        packet,
        candidates -> {
          Owner owner =
              resolveByBinding(
                  candidates, packet, binding -> true, socket -> socket.resolveReader(packet));
          return owner.isNoSocket() ? resolveCopyReceiver(candidates, packet) : owner;
        });
  }

  /** Returns whether the tuple belongs to an open connection, whose owner no lease can change. */
  boolean isOpenConnection(long timeNs) {
    List<Entry<Binding>> bindings = tupleEvents.exclusiveBindings.listUpTo(timeNs);
    return !bindings.isEmpty()
        && bindings.get(0).value().role() == Role.ROLE_CONNECTION
        && !bindings.get(0).value().socket().isClosedAt(timeNs);
  }

  /**
   * Returns whether packets for this endpoint are forwarded to another host, with or without NAT.
   */
  boolean isForwardedAway(long timeNs) {
    Entry<FiveTuple> alias = findActiveLease(tupleEvents.natAliases.listUpTo(timeNs), timeNs);
    FiveTuple egressTuple = (alias == null ? tuple : alias.value()).reversed();
    return findActiveLease(events.getTupleEvents(egressTuple).forwardings.listUpTo(timeNs), timeNs)
        != null;
  }

  private static <T> Entry<T> findActiveLease(List<Entry<T>> entries, long timeNs) {
    return entries.isEmpty() || !entries.get(0).isLeasedAt(timeNs) ? null : entries.get(0);
  }

  /**
   * Applies {@code resolver} to the events of the tuple that the endpoint's socket uses, which NAT
   * may have changed.
   */
  private Owner resolveThroughNat(Packet packet, Function<TupleEvents, Owner> resolver) {
    if (tupleEvents.natAliases.isEmpty()) {
      return tupleEvents == TupleEvents.EMPTY ? Owner.NO_SOCKET : resolver.apply(tupleEvents);
    }
    long timeNs = packet.timeNs();
    List<Entry<FiveTuple>> aliases = tupleEvents.natAliases.listUpTo(timeNs);
    Entry<FiveTuple> alias = findActiveLease(aliases, timeNs);
    if (alias == null || isTakenOverSince(alias, timeNs)) {
      // NAT to a local socket is reported only when that socket replies.
      Owner direct = resolver.apply(tupleEvents);
      Entry<FiveTuple> next = tupleEvents.natAliases.findNextAfter(timeNs);
      return direct.isNoSocket() && next != null
          ? resolver.apply(events.getTupleEvents(next.value()))
          : direct;
    }
    Owner owner = resolver.apply(events.getTupleEvents(alias.value()));
    boolean mayUsePreviousAlias =
        timeNs < alias.certainNs() && aliases.size() > 1 && aliases.get(1).isLeasedAt(timeNs);
    return mayUsePreviousAlias && !packet.opensConnection()
        ? resolver.apply(events.getTupleEvents(aliases.get(1).value())).mergeWith(owner)
        : owner;
  }

  /**
   * Returns whether a local socket has bound the untranslated tuple since {@code alias}. That can
   * happen because a lease can outlast its conntrack entry.
   */
  private boolean isTakenOverSince(Entry<FiveTuple> alias, long timeNs) {
    List<Entry<Binding>> bindings = tupleEvents.exclusiveBindings.listUpTo(timeNs);
    if (bindings.isEmpty()
        || bindings.get(0).certainNs() <= alias.emittedNs()
        || timeNs < bindings.get(0).certainNs()) {
      return false;
    }
    // If the conntrack entry still exists, the new socket's tuple is translated too.
    Entry<FiveTuple> reverseAlias =
        findActiveLease(
            events.getTupleEvents(tuple.reversed()).natAliases.listUpTo(timeNs), timeNs);
    return reverseAlias == null || reverseAlias.emittedNs() < bindings.get(0).certainNs();
  }

  /**
   * Applies {@code resolver} to the socket that has the tuple exclusively, and merges in any
   * competing earlier socket.
   */
  private static Owner resolveByBinding(
      TupleEvents candidates,
      Packet packet,
      Predicate<Binding> isEligible,
      Function<SocketHistory, Owner> resolver) {
    long timeNs = packet.timeNs();
    Entry<Binding> next = candidates.exclusiveBindings.findNextAfter(timeNs);
    Owner owner = Owner.NO_SOCKET;
    Entry<Binding> current = null;
    for (Entry<Binding> entry : candidates.exclusiveBindings.listUpTo(timeNs)) {
      Binding binding = entry.value();
      boolean isCertain = timeNs >= entry.certainNs();
      if (!isEligible.test(binding)
          || (!isCertain && binding.role() == Role.ROLE_HANDSHAKE && !packet.opensConnection())) {
        continue;
      }
      if (current == null) {
        current = entry;
        if (!coversPacket(entry, packet)) {
          break;
        }
        owner =
            resolver.apply(
                isAcceptedFrom(next, binding.cookie()) ? next.value().socket() : binding.socket());
      } else if (isCompetingBinding(entry, current, packet)) {
        owner = resolver.apply(binding.socket()).mergeWith(owner);
      }
    }
    // The SYN preceded the snapshot, and this packet is the ACK that completes the handshake.
    boolean completesHandshake =
        owner.isNoSocket()
            && next != null
            && next.value().listenerCookie() != 0
            && next.earliestNs() - timeNs < Time.TRANSIT;
    return completesHandshake && !packet.opensConnection() && isEligible.test(next.value())
        ? resolver.apply(next.value().socket())
        : owner;
  }

  private static boolean isAcceptedFrom(Entry<Binding> entry, long listener) {
    return entry != null && entry.value().listenerCookie() == listener;
  }

  private static boolean coversPacket(Entry<Binding> entry, Packet packet) {
    long timeNs = packet.getFirstCapturedNs();
    SocketHistory socket = entry.value().socket();
    if (entry.value().role() != Role.ROLE_CONNECTION) {
      return entry.isLeasedAt(timeNs) && !socket.isClosedAt(timeNs);
    }
    // A new SYN, or the reset that refuses one, does not belong to a closed connection.
    return !socket.isClosedAt(
        packet.opensConnection() || packet.refusesConnection() ? timeNs : timeNs - Time.LINGER);
  }

  /**
   * Returns whether an earlier binding may still own the packet, because the handover time is
   * uncertain or its socket is open in another network namespace.
   */
  private static boolean isCompetingBinding(
      Entry<Binding> earlier, Entry<Binding> current, Packet packet) {
    Binding binding = earlier.value();
    if (binding.cookie() == current.value().listenerCookie()
        || binding.cookie() == current.value().cookie()
        || !coversPacket(earlier, packet)) {
      return false;
    }
    boolean isInOtherNamespace =
        binding.networkNamespace() != current.value().networkNamespace()
            && !binding.socket().isClosedAt(packet.timeNs());
    return isInOtherNamespace
        || (packet.timeNs() < current.certainNs() && !packet.opensConnection());
  }

  /**
   * Returns the receiver of a packet that several sockets may get a copy of. In order of priority:
   * ordinary sockets, a raw socket that sent the request, and any raw socket that reads soon
   * afterwards.
   */
  private Owner resolveCopyReceiver(TupleEvents candidates, Packet packet) {
    long timeNs = packet.timeNs();
    List<Entry<Binding>> copied = candidates.copyBindings.listUpTo(timeNs);
    List<Entry<Binding>> sent = candidates.sendBindings.listUpTo(timeNs);
    List<Predicate<Binding>> priorities =
        List.of(
            binding -> !binding.socket().isRawOrPacketSocket(),
            binding ->
                sent.stream()
                    .anyMatch(
                        request ->
                            request.value().cookie() == binding.cookie()
                                && request.isLeasedAt(timeNs)),
            binding -> binding.socket().readsSoonAfter(timeNs) && !isHandledByKernel(packet));
    for (Predicate<Binding> priority : priorities) {
      Owner owner =
          mergeLeaseHolders(
              copied,
              timeNs,
              priority.and(binding -> !binding.socket().isClosedAt(timeNs)),
              socket -> socket.resolveReader(packet));
      if (!owner.isNoSocket()) {
        return owner;
      }
    }
    // No hook observes delivery to a packet socket, so it must both have sent a request and be
    // reading.
    return mergeLeaseHolders(
        sent,
        timeNs,
        binding ->
            binding.socket().getKind() == SocketKind.SOCKET_KIND_PACKET
                && binding.socket().readsSoonAfter(timeNs),
        socket -> socket.resolveReader(packet));
  }

  /**
   * Returns whether the kernel handles the packet even if a raw socket gets a copy: TCP without
   * payload, address resolution, and ICMP that this host sends.
   */
  private boolean isHandledByKernel(Packet packet) {
    return tuple.protocol() == FiveTuple.TCP
        ? packet.payloadBytes() == 0
        : tuple.isAddressResolution() || (tuple.isIcmp() && packet.flow().isLocalEgress());
  }

  /** Merges the owners of all eligible bindings whose lease is active at {@code timeNs}. */
  private static Owner mergeLeaseHolders(
      List<Entry<Binding>> leases,
      long timeNs,
      Predicate<Binding> isEligible,
      Function<SocketHistory, Owner> resolver) {
    Owner owner = Owner.NO_SOCKET;
    for (Entry<Binding> lease : leases) {
      if (lease.isLeasedAt(timeNs) && isEligible.test(lease.value())) {
        owner = owner.mergeWith(resolver.apply(lease.value().socket()));
      }
    }
    return owner;
  }
}
