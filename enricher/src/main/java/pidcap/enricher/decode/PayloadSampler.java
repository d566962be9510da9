package pidcap.enricher.decode;

import com.google.protobuf.ByteString;
import com.google.protobuf.UnsafeByteOperations;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import pidcap.enricher.model.FiveTuple;
import pidcap.enricher.model.Flow;
import pidcap.enricher.model.Packet;
import pidcap.enricher.protocol.DnsParser;

/**
 * Collects what the analysis needs from a batch before its packet bytes are dropped: the {@link
 * HeaderDetails} of each packet, and payload samples. A source task does not know where a stream
 * began, so it samples each SYN, the first bytes of each TCP flow in the batch, and each datagram
 * that looks like DNS. Samples are never stored in keyed state.
 */
public final class PayloadSampler {
  /** A packet and the start of its payload. {@code packetIndex} is its index in the batch. */
  public record Sample(int packetIndex, Packet packet, ByteBuffer payload) {}

  /**
   * The number of bytes at the start of a TCP stream that are examined for an application protocol.
   */
  public static final int STREAM_PREFIX_BYTES_MAX = 4096;

  private static final int SAMPLE_HEADER_BYTES = 4 + Flow.BYTES + Packet.BYTES;

  private final ByteBuffer block;
  final ByteBuffer details;
  private final int[] payloadStarts;
  private final int[] payloadEnds;
  private int packetCount;

  /** Indexed by the flow's index in the flow table. */
  private final int[] sampledBytesByFlow;

  private final List<Sample> samples = new ArrayList<>();
  private int totalSampleBytes;

  public PayloadSampler(ByteBuffer block) {
    this.block = block.slice();
    int packetCountMax =
        Math.min(HeaderParser.PACKETS_MAX, block.remaining() / HeaderParser.RECORD_HEADER_BYTES);
    details = ByteBuffer.allocate(packetCountMax * HeaderDetails.BYTES);
    payloadStarts = new int[packetCountMax];
    payloadEnds = new int[packetCountMax];
    sampledBytesByFlow = new int[packetCountMax];
  }

  /** Records the payload range of the next packet, as offsets in the block. */
  void recordPayloadRange(int start, int end) {
    payloadStarts[packetCount] = Math.min(start, end);
    payloadEnds[packetCount++] = end;
  }

  void samplePacket(int packetIndex, Packet packet, int flowIndex) {
    int start = payloadStarts[packetIndex];
    int payloadBytes = Math.min(payloadEnds[packetIndex] - start, STREAM_PREFIX_BYTES_MAX);
    int protocol = packet.flow().tuple().protocol();
    boolean shouldSample =
        protocol == FiveTuple.UDP && DnsParser.isPlausibleMessage(block, start, payloadBytes);
    if (protocol == FiveTuple.TCP) {
      boolean isSyn = (packet.tcpFlags() & Packet.SYN) != 0;
      int sampledBytes = isSyn ? 0 : sampledBytesByFlow[flowIndex];
      shouldSample = isSyn || (payloadBytes > 0 && sampledBytes < STREAM_PREFIX_BYTES_MAX);
      sampledBytesByFlow[flowIndex] = sampledBytes + payloadBytes;
    }
    if (shouldSample) {
      samples.add(new Sample(packetIndex, packet, block.slice(start, payloadBytes)));
      totalSampleBytes += SAMPLE_HEADER_BYTES + payloadBytes;
    }
  }

  ByteString packDetails() {
    return UnsafeByteOperations.unsafeWrap(details.array(), 0, details.position());
  }

  public byte[] packSamples() {
    ByteBuffer out = ByteBuffer.allocate(totalSampleBytes);
    for (Sample sample : samples) {
      out.putChar((char) sample.packetIndex()).putChar((char) sample.payload().remaining());
      sample.packet().flow().writeTo(out);
      sample.packet().writeTo(out, 0);
      out.put(sample.payload());
    }
    return out.array();
  }

  public static List<Sample> unpackSamples(byte[] packed) {
    List<Sample> samples = new ArrayList<>();
    for (ByteBuffer in = ByteBuffer.wrap(packed); in.hasRemaining(); ) {
      int packetIndex = in.getChar();
      int payloadBytes = in.getChar();
      Packet packet = Packet.readFrom(in, List.of(Flow.readFrom(in)));
      samples.add(new Sample(packetIndex, packet, in.slice(in.position(), payloadBytes)));
      in.position(in.position() + payloadBytes);
    }
    return samples;
  }
}
