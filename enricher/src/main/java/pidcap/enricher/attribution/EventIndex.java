package pidcap.enricher.attribution;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import pidcap.enricher.attribution.TupleEvents.Binding;
import pidcap.enricher.attribution.TupleEvents.Entry;
import pidcap.enricher.model.BinarySearch;
import pidcap.enricher.model.FiveTuple;
import pidcap.enricher.model.Owner;
import pidcap.enricher.model.ProcessKey;
import pidcap.enricher.model.Time;
import pidcap.v1.Claim;
import pidcap.v1.Exit;
import pidcap.v1.Fact;
import pidcap.v1.Process;
import pidcap.v1.SpecialProcess;
import pidcap.v1.Translation;
import pidcap.v1.Use;

/**
 * One snapshot of a host and the events after it, indexed by process, socket and tuple. Entries are
 * never removed.
 */
final class EventIndex {
  private record Interval(long fromNs, long untilNs) {}

  private final Map<Long, Fact> processes = new LinkedHashMap<>();
  private final Map<ProcessKey, Long> exitTimesNs = new HashMap<>();
  private final Map<Long, SocketHistory> sockets = new HashMap<>();
  private final Map<FiveTuple, TupleEvents> tuples = new HashMap<>();
  private final List<Interval> leaseLosses = new ArrayList<>();
  private long lostFromNs = Time.NEVER;

  /** The time until which a gap in the snapshot may be due to events that were lost before it. */
  private long recoveredNs;

  void addFromSnapshot(Fact event) {
    if (event.hasLoss()) {
      recoveredNs = event.getTimeNs() + Time.LINGER;
    } else {
      addEvent(event);
    }
  }

  void addEvent(Fact event) {
    long timeNs = event.getTimeNs();
    switch (event.getKindCase()) {
      case PROCESS -> processes.putIfAbsent(event.getProcess().getId(), event);
      case EXIT ->
          exitTimesNs.putIfAbsent(
              new ProcessKey(event.getExit().getPid(), event.getExit().getStartNs()), timeNs);
      case USE -> getOrCreateSocket(event.getUse().getSocket()).addUse(event.getUse(), timeNs);
      case CLAIM -> addBinding(event.getClaim(), timeNs);
      case GONE -> getOrCreateSocket(event.getGone().getSocket()).setClosed(timeNs);
      case TRANSLATION -> addTranslation(event.getTranslation(), timeNs);
      case FORWARDING -> {
        FiveTuple tuple = FiveTuple.fromProto(event.getForwarding());
        getOrCreateTuple(tuple)
            .forwardings
            .addEntry(new Entry<>(tuple, timeNs - Time.TRANSIT, timeNs, timeNs));
      }
      case LOSS -> {
        if (event.getLoss().getLeasesOnly()) {
          leaseLosses.add(new Interval(event.getLoss().getFromNs() - Time.TRANSIT, timeNs));
        } else {
          markLostFrom(event.getLoss().getFromNs());
        }
      }
      case KIND_NOT_SET -> {
        // An event kind from a later minor version, which is optional by definition.
      }
    }
  }

  private void addBinding(Claim claim, long timeNs) {
    SocketHistory socket = getOrCreateSocket(claim.getSocket());
    Binding binding =
        new Binding(
            claim.getSocket(), socket, claim.getRole(), claim.getNetwork(), claim.getListener());
    Entry<Binding> entry = Entry.fromOnset(binding, claim.getOnset(), timeNs);
    TupleEvents tupleEvents = getOrCreateTuple(FiveTuple.fromProto(claim.getTuple()));
    switch (claim.getRole()) {
      case ROLE_CONNECTION -> {
        socket.addConnection(claim.getListener(), timeNs);
        tupleEvents.exclusiveBindings.addEntry(entry);
      }
      case ROLE_HANDSHAKE, ROLE_DELIVERY -> tupleEvents.exclusiveBindings.addEntry(entry);
      case ROLE_COPY -> tupleEvents.copyBindings.addEntry(entry);
      case ROLE_SENT -> tupleEvents.sendBindings.addEntry(entry);
      case ROLE_UNSPECIFIED, UNRECOGNIZED -> {}
    }
  }

  /**
   * Adds a NAT mapping. After translation, one endpoint's tuple is the reverse of the other
   * endpoint's.
   */
  private void addTranslation(Translation translation, long timeNs) {
    FiveTuple initiator = FiveTuple.fromProto(translation.getInitiator());
    FiveTuple responder = FiveTuple.fromProto(translation.getResponder());
    getOrCreateTuple(responder.reversed())
        .natAliases
        .addEntry(Entry.fromOnset(initiator, translation.getOnset(), timeNs));
    getOrCreateTuple(initiator.reversed())
        .natAliases
        .addEntry(Entry.fromOnset(responder, translation.getOnset(), timeNs));
  }

  void markLostFrom(long timeNs) {
    lostFromNs = Math.min(lostFromNs, timeNs);
  }

  private SocketHistory getOrCreateSocket(long cookie) {
    return sockets.computeIfAbsent(cookie, unused -> new SocketHistory(this));
  }

  private TupleEvents getOrCreateTuple(FiveTuple tuple) {
    return tuples.computeIfAbsent(tuple, unused -> new TupleEvents());
  }

  /** Returns the socket's history, or null if no event mentions {@code cookie}. */
  SocketHistory findSocket(long cookie) {
    return sockets.get(cookie);
  }

  /** Returns the process, or null if no event describes {@code id}. */
  Process findProcess(long id) {
    Fact event = processes.get(id);
    return event == null ? null : event.getProcess();
  }

  /**
   * Returns events for the processes that are alive at {@code timeNs} and for their ancestors, then
   * the exits of the dead ancestors.
   */
  List<Fact> listLiveProcesses(long timeNs) {
    Map<Long, Fact> live = new LinkedHashMap<>();
    for (Fact event : processes.values()) {
      if (event.getTimeNs() < timeNs && !hasExited(event.getProcess(), timeNs - 1)) {
        Fact ancestor = event;
        while (ancestor != null
            && live.putIfAbsent(ancestor.getProcess().getId(), ancestor) == null) {
          ancestor = processes.get(ancestor.getProcess().getParentId());
        }
      }
    }
    List<Fact> events = new ArrayList<>(live.values());
    for (Fact event : live.values()) {
      Process process = event.getProcess();
      if (hasExited(process, timeNs - 1)) {
        Exit.Builder exit =
            Exit.newBuilder().setPid(process.getPid()).setStartNs(process.getStartNs());
        events.add(
            Fact.newBuilder()
                .setTimeNs(exitTimesNs.get(ProcessKey.fromProcess(process)))
                .setExit(exit)
                .build());
      }
    }
    return events;
  }

  TupleEvents getTupleEvents(FiveTuple tuple) {
    return tuples.getOrDefault(tuple, TupleEvents.EMPTY);
  }

  Owner resolveUser(Use use, long timeNs) {
    if (use.getProcess() == SpecialProcess.SPECIAL_PROCESS_KERNEL_VALUE) {
      return Owner.KERNEL;
    }
    if (use.getProcess() == SpecialProcess.SPECIAL_PROCESS_UNKNOWN_VALUE) {
      return Owner.AMBIGUOUS;
    }
    Process process = findProcess(use.getProcess());
    return process == null ? getUnknownOwner(timeNs) : Owner.fromProcess(process, use.getUid());
  }

  /** Returns the owner to report when a socket's events do not reach back to {@code timeNs}. */
  Owner getUnknownOwner(long timeNs) {
    return isRecoveringAt(timeNs) ? Owner.EVENTS_LOST : Owner.AMBIGUOUS;
  }

  boolean hasExited(Process process, long timeNs) {
    return exitTimesNs.getOrDefault(ProcessKey.fromProcess(process), Time.NEVER) <= timeNs;
  }

  boolean isRecoveringAt(long timeNs) {
    return timeNs < recoveredNs;
  }

  long getLostFromNs() {
    return lostFromNs;
  }

  boolean hasLostLeasesAt(long timeNs) {
    int lastIndex = BinarySearch.findLastIndex(leaseLosses, loss -> loss.fromNs() <= timeNs);
    return lastIndex >= 0 && timeNs <= leaseLosses.get(lastIndex).untilNs();
  }
}
