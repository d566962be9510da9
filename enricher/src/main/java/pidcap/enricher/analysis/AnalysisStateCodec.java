package pidcap.enricher.analysis;

import com.google.protobuf.InvalidProtocolBufferException;
import java.util.ArrayList;
import java.util.IdentityHashMap;
import java.util.List;
import pidcap.enricher.model.FiveTuple;
import pidcap.enricher.model.Owner;
import pidcap.state.AnalysisState;
import pidcap.state.StoredOwner;
import pidcap.state.StoredTuple;
import pidcap.v1.Process;

/**
 * Converts the values that all parts of an {@link AnalysisState} share. An instance serves one
 * state, and holds its process table, so that a process with many connections is stored once.
 */
final class AnalysisStateCodec {
  private static final int VERSION = 1;

  private final List<Process> processes;
  private final IdentityHashMap<Process, Integer> processIndexes = new IdentityHashMap<>();

  /** Creates a codec that encodes a new state. */
  AnalysisStateCodec() {
    processes = new ArrayList<>();
  }

  /** Creates a codec that decodes the parts of {@code state}. */
  AnalysisStateCodec(AnalysisState state) {
    processes = state.getProcessesList();
  }

  /** Parses a value of "analysis-v1". Throws a RuntimeException if it is empty or malformed. */
  static AnalysisState parseState(byte[] stored) {
    if (KryoStateReader.isKryoState(stored)) {
      return KryoStateReader.readState(stored);
    }
    try {
      AnalysisState state = AnalysisState.parseFrom(stored);
      if (state.getVersion() != VERSION) {
        throw new IllegalArgumentException(
            "the analysis state has version %d, but this release reads version %d"
                .formatted(state.getVersion(), VERSION));
      }
      return state;
    } catch (InvalidProtocolBufferException error) {
      throw new IllegalArgumentException("the analysis state is malformed", error);
    }
  }

  /** Adds the version and the process table to {@code state}, whose owners are all encoded. */
  AnalysisState buildState(AnalysisState.Builder state) {
    return state.setVersion(VERSION).addAllProcesses(processes).build();
  }

  StoredOwner encodeOwner(Owner owner) {
    StoredOwner.Builder stored =
        StoredOwner.newBuilder().setUid(owner.uid()).setReason(owner.reason());
    if (owner.hasProcess()) {
      stored.setProcessIndex(processIndexes.computeIfAbsent(owner.process(), this::addProcess));
    }
    return stored.build();
  }

  private int addProcess(Process process) {
    processes.add(process);
    return processes.size() - 1;
  }

  Owner decodeOwner(StoredOwner stored) {
    Process process = stored.hasProcessIndex() ? processes.get(stored.getProcessIndex()) : null;
    return new Owner(process, stored.getUid(), stored.getReason());
  }

  static StoredTuple encodeTuple(FiveTuple tuple) {
    return StoredTuple.newBuilder()
        .setProtocol(tuple.protocol())
        .setAddressBytes(tuple.addressBytes())
        .setSourceHigh(tuple.sourceHigh())
        .setSourceLow(tuple.sourceLow())
        .setSourcePort(tuple.sourcePort())
        .setDestinationHigh(tuple.destinationHigh())
        .setDestinationLow(tuple.destinationLow())
        .setDestinationPort(tuple.destinationPort())
        .build();
  }

  static FiveTuple decodeTuple(StoredTuple stored) {
    return new FiveTuple(
        stored.getProtocol(),
        stored.getAddressBytes(),
        stored.getSourceHigh(),
        stored.getSourceLow(),
        stored.getSourcePort(),
        stored.getDestinationHigh(),
        stored.getDestinationLow(),
        stored.getDestinationPort());
  }
}
