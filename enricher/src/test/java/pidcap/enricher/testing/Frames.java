package pidcap.enricher.testing;

import com.google.protobuf.ByteString;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.List;
import pidcap.enricher.model.FiveTuple;
import pidcap.v1.PacketFlag;

/** Builds frames, and packs them as a probe does. */
public final class Frames {
  public static final int EGRESS = PacketFlag.PACKET_FLAG_EGRESS_VALUE;
  public static final int FORWARDED = EGRESS | PacketFlag.PACKET_FLAG_FORWARDED_VALUE;

  /** A frame and its capture metadata. */
  public static final class CapturedPacket {
    public final long timeNs;
    public final byte[] frame;
    long socketCookie;
    int useSequence;
    int flags;

    public CapturedPacket(long timeNs, byte[] frame) {
      this.timeNs = timeNs;
      this.frame = frame;
    }

    public CapturedPacket withSender(long socketCookie, int useSequence) {
      this.socketCookie = socketCookie;
      this.useSequence = useSequence;
      return withFlags(EGRESS);
    }

    public CapturedPacket withFlags(int flags) {
      this.flags |= flags;
      return this;
    }
  }

  private Frames() {}

  public static FiveTuple buildTuple(
      int protocol, int source, int sourcePort, int destination, int destinationPort) {
    return new FiveTuple(
        protocol,
        4,
        0,
        0x0a000000L + source,
        sourcePort,
        0,
        0x0a000000L + destination,
        destinationPort);
  }

  public static CapturedPacket buildUdp(long timeNs, FiveTuple tuple) {
    return new CapturedPacket(timeNs, buildIpFrame(tuple, 0, allocateWithPorts(tuple, 12)));
  }

  public static CapturedPacket buildTcp(
      long timeNs, FiveTuple tuple, int flags, int sequence, int payloadBytes) {
    byte[] segment = allocateWithPorts(tuple, 20 + payloadBytes);
    ByteBuffer.wrap(segment).putInt(4, sequence).put(12, (byte) 0x50).put(13, (byte) flags);
    return new CapturedPacket(timeNs, buildIpFrame(tuple, 0, segment));
  }

  public static CapturedPacket buildFragment(
      long timeNs, FiveTuple tuple, int id, boolean isFirst) {
    return new CapturedPacket(
        timeNs,
        buildIpFrame(
            tuple,
            id << 16 | (isFirst ? 0x2000 : 2),
            isFirst ? allocateWithPorts(tuple, 16) : new byte[8]));
  }

  private static byte[] allocateWithPorts(FiveTuple tuple, int bytes) {
    return ByteBuffer.allocate(bytes)
        .putChar((char) tuple.sourcePort())
        .putChar((char) tuple.destinationPort())
        .array();
  }

  public static byte[] buildIpFrame(FiveTuple tuple, int idAndFragment, byte[] payload) {
    boolean isIpv4 = tuple.addressBytes() == 4;
    ByteBuffer frame = ByteBuffer.allocate((isIpv4 ? 34 : 54) + payload.length).position(12);
    if (isIpv4) {
      frame
          .putChar((char) 0x0800)
          .putInt(0x45000000 | (20 + payload.length))
          .putInt(idAndFragment)
          .putInt(tuple.protocol() << 16);
      frame.putInt((int) tuple.sourceLow()).putInt((int) tuple.destinationLow());
    } else {
      frame
          .putChar((char) 0x86dd)
          .putInt(0x60000000)
          .putInt(payload.length << 16 | tuple.protocol() << 8);
      frame
          .putLong(tuple.sourceHigh())
          .putLong(tuple.sourceLow())
          .putLong(tuple.destinationHigh())
          .putLong(tuple.destinationLow());
    }
    return frame.put(payload).array();
  }

  public static ByteString packPackets(List<CapturedPacket> packets) {
    ByteBuffer block =
        ByteBuffer.allocate(packets.stream().mapToInt(packet -> 36 + packet.frame.length).sum());
    block.order(ByteOrder.LITTLE_ENDIAN);
    for (CapturedPacket packet : packets) {
      block
          .putLong(packet.timeNs)
          .putLong(packet.socketCookie)
          .putInt(2)
          .putInt(packet.frame.length)
          .putInt(packet.frame.length);
      block
          .putInt(0)
          .putChar((char) packet.useSequence)
          .putChar((char) packet.flags)
          .put(packet.frame);
    }
    return ByteString.copyFrom(block.array());
  }
}
