package pidcap.enricher.decode;

import com.google.protobuf.ByteString;
import com.google.protobuf.UnsafeByteOperations;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import pidcap.enricher.model.Flow;
import pidcap.enricher.model.MalformedRecordException;
import pidcap.enricher.model.Packet;
import pidcap.state.FlowTable;
import pidcap.v1.PacketBatch;
import pidcap.v1.Position;

/**
 * Converts between a packet batch and its flow table, the compact form that the job shuffles and
 * stores.
 */
public final class FlowTables {
  private FlowTables() {}

  /**
   * Builds the flow table of {@code batch}. {@code sampler} is null if the analysis is disabled.
   */
  public static FlowTable buildTable(PacketBatch batch, Position position, PayloadSampler sampler)
      throws MalformedRecordException {
    if (batch.hasCut()) {
      return FlowTable.newBuilder().setTimeoutMarker(batch.getCut()).build();
    }
    List<Packet> packets =
        HeaderParser.parsePackets(batch.getPackets().asReadOnlyByteBuffer(), sampler);
    ByteBuffer packedPackets = ByteBuffer.allocate(packets.size() * Packet.BYTES);
    Map<Flow, Integer> flowIndexes = new LinkedHashMap<>();
    long endNs = batch.getHeader().getCompleteBeforeNs();
    Flow flow = null;
    int flowIndex = 0;
    for (Packet packet : packets) {
      if (!packet.flow().equals(flow)) {
        flow = packet.flow();
        Integer existingIndex = flowIndexes.get(flow);
        flowIndex = existingIndex == null ? flowIndexes.size() : existingIndex;
        if (existingIndex == null) {
          flowIndexes.put(flow, flowIndex);
        }
      }
      if (sampler != null) {
        sampler.samplePacket(packedPackets.position() / Packet.BYTES, packet, flowIndex);
      }
      packet.writeTo(packedPackets, flowIndex);
      endNs = Math.max(endNs, packet.timeNs());
    }
    ByteBuffer packedFlows = ByteBuffer.allocate(flowIndexes.size() * Flow.BYTES);
    flowIndexes.keySet().forEach(distinctFlow -> distinctFlow.writeTo(packedFlows));
    return FlowTable.newBuilder()
        .setHeader(batch.getHeader())
        .setPosition(position)
        .setCounts(batch.getCounts())
        .setClockOffsetNs(batch.getClockOffsetNs())
        .setEndNs(endNs)
        .setDetails(sampler == null ? ByteString.EMPTY : sampler.packDetails())
        .setHasFragments(
            flowIndexes.keySet().stream()
                .anyMatch(
                    distinctFlow ->
                        distinctFlow.hasFlag(Flow.FIRST_FRAGMENT | Flow.LATER_FRAGMENT)))
        .setFlows(UnsafeByteOperations.unsafeWrap(packedFlows.array()))
        .setPackets(UnsafeByteOperations.unsafeWrap(packedPackets.array()))
        .build();
  }

  /** Returns the table's packets. Packets of one flow share one {@link Flow} instance. */
  public static List<Packet> unpackPackets(FlowTable table) {
    List<Flow> flows = new ArrayList<>();
    for (ByteBuffer in = table.getFlows().asReadOnlyByteBuffer(); in.hasRemaining(); ) {
      flows.add(Flow.readFrom(in));
    }
    List<Packet> packets = new ArrayList<>(table.getPackets().size() / Packet.BYTES);
    for (ByteBuffer in = table.getPackets().asReadOnlyByteBuffer(); in.hasRemaining(); ) {
      packets.add(Packet.readFrom(in, flows));
    }
    return packets;
  }
}
