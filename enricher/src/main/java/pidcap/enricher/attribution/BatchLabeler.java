package pidcap.enricher.attribution;

import com.google.protobuf.UnknownFieldSet;
import java.util.HashMap;
import java.util.IdentityHashMap;
import java.util.List;
import java.util.Map;
import pidcap.enricher.attribution.FlowAttributor.PacketOwners;
import pidcap.enricher.model.Flow;
import pidcap.enricher.model.Packet;
import pidcap.v1.Label;
import pidcap.v1.NamedProcess;
import pidcap.v1.Names;
import pidcap.v1.Process;

/**
 * Attributes each packet of one batch, and encodes the result with each process and label listed
 * once.
 */
public final class BatchLabeler {
  /**
   * The size above which a batch's further processes are abridged, so that the attribution fits in
   * a Kafka record.
   */
  private static final int PROCESS_BYTES_MAX = 32 << 20;

  private final Names.Builder attribution = Names.newBuilder();
  private final Map<PacketOwners, Integer> labelIndexes = new HashMap<>();
  private final Map<Long, Integer> processIndexes = new HashMap<>();
  private final IdentityHashMap<Flow, FlowCache> flowCaches = new IdentityHashMap<>();
  private long processBytes;
  private int spanLabelIndex = -1;
  private int spanLength;

  /** A flow's attributor and its latest result, which saves a label lookup for most packets. */
  private static final class FlowCache {
    final FlowAttributor attributor;
    PacketOwners owners;
    int labelIndex;

    FlowCache(FlowAttributor attributor) {
      this.attributor = attributor;
    }
  }

  private BatchLabeler() {}

  /**
   * Returns the attribution of {@code packets}, and stores each packet's owners in {@code
   * packetOwners}. Events from {@code knownBeforeNs} on are missing.
   */
  public static Names.Builder labelPackets(
      List<Packet> packets,
      EventHistory history,
      FragmentIndex fragments,
      long knownBeforeNs,
      PacketOwners[] packetOwners) {
    BatchLabeler labeler = new BatchLabeler();
    int packetIndex = 0;
    for (Packet captured : packets) {
      Packet packet =
          captured.flow().hasFlag(Flow.LATER_FRAGMENT)
              ? fragments.findFirstFragment(captured)
              : captured;
      EventIndex events = history.getEventsAt(packet.timeNs());
      FlowCache cache = labeler.attributePacket(packet, events, knownBeforeNs);
      packetOwners[packetIndex++] = cache.owners;
      labeler.appendToSpan(cache.labelIndex);
    }
    labeler.endSpan();
    return labeler.attribution;
  }

  /** Returns the cache of the packet's flow, updated with the packet's owners and label. */
  private FlowCache attributePacket(Packet packet, EventIndex events, long knownBeforeNs) {
    FlowCache cache = flowCaches.get(packet.flow());
    if (cache == null || cache.attributor.getEvents() != events) {
      cache = new FlowCache(new FlowAttributor(events, packet.flow(), knownBeforeNs));
      flowCaches.put(packet.flow(), cache);
    }
    PacketOwners owners = cache.attributor.attributePacket(packet);
    if (cache.owners == null || !owners.hasSameOwners(cache.owners)) {
      cache.owners = owners;
      cache.labelIndex = getOrAddLabel(owners, events);
    }
    return cache;
  }

  /** Adds one packet to the run-length encoding, in which a span of packets shares a label. */
  private void appendToSpan(int labelIndex) {
    if (labelIndex != spanLabelIndex) {
      endSpan();
      attribution.addSpanLabels(labelIndex);
      spanLabelIndex = labelIndex;
    }
    spanLength++;
  }

  private int getOrAddLabel(PacketOwners owners, EventIndex events) {
    return labelIndexes.computeIfAbsent(owners.toLabelKey(), unused -> addLabel(owners, events));
  }

  private void endSpan() {
    if (spanLength > 0) {
      attribution.addSpanPackets(spanLength);
      spanLength = 0;
    }
  }

  private int addLabel(PacketOwners owners, EventIndex events) {
    Label.Builder label =
        Label.newBuilder().setFlow(owners.tuple().toProto()).setNone(owners.primary().reason());
    if (owners.primary().hasProcess()) {
      label
          .setProcess(getOrAddProcess(owners.primary().process(), events))
          .setUid(owners.primary().uid());
    }
    if (owners.peer().hasProcess()) {
      label.setPeer(getOrAddProcess(owners.peer().process(), events));
    }
    return attribution.addLabels(label).getLabelsCount() - 1;
  }

  static Process abridgeProcess(Process process) {
    return process.toBuilder()
        .clearExecutable()
        .clearArguments()
        .setArgumentsCut(true)
        .setUnknownFields(UnknownFieldSet.getDefaultInstance())
        .build();
  }

  private int getOrAddProcess(Process process, EventIndex events) {
    return processIndexes.computeIfAbsent(
        process.getId(),
        unused -> {
          NamedProcess.Builder namedProcess = NamedProcess.newBuilder().setProcess(process);
          processBytes += process.getSerializedSize();
          if (processBytes > PROCESS_BYTES_MAX) {
            namedProcess.setProcess(abridgeProcess(process));
          }
          Process parent = events.findProcess(process.getParentId());
          if (parent != null) {
            namedProcess.setParentName(parent.getName());
          }
          return attribution.addProcesses(namedProcess).getProcessesCount() - 1;
        });
  }
}
