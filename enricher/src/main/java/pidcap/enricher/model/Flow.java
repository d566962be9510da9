package pidcap.enricher.model;

import java.nio.ByteBuffer;
import pidcap.v1.PacketFlag;

/**
 * The fields that many packets of a batch have in common.
 *
 * @param socketCookie the sending socket's cookie, or 0
 * @param flags {@link PacketFlag} bits, FIRST_FRAGMENT and LATER_FRAGMENT
 */
public record Flow(FiveTuple tuple, long socketCookie, int ifindex, int flags, int fragmentId) {
  public static final int FIRST_FRAGMENT = 1 << 16;
  public static final int LATER_FRAGMENT = 1 << 17;
  public static final int BYTES = 62;

  public static Flow readFrom(ByteBuffer in) {
    FiveTuple tuple =
        new FiveTuple(
            in.getChar(),
            in.getInt(),
            in.getLong(),
            in.getLong(),
            in.getChar(),
            in.getLong(),
            in.getLong(),
            in.getChar());
    return new Flow(tuple, in.getLong(), in.getInt(), in.getInt(), in.getInt());
  }

  public void writeTo(ByteBuffer out) {
    out.putChar((char) tuple.protocol()).putInt(tuple.addressBytes());
    out.putLong(tuple.sourceHigh()).putLong(tuple.sourceLow()).putChar((char) tuple.sourcePort());
    out.putLong(tuple.destinationHigh())
        .putLong(tuple.destinationLow())
        .putChar((char) tuple.destinationPort());
    out.putLong(socketCookie).putInt(ifindex).putInt(flags).putInt(fragmentId);
  }

  /** Compares explicitly for speed, like {@link FiveTuple#equals}. */
  @Override
  public boolean equals(Object other) {
    return other instanceof Flow that
        && tuple.equals(that.tuple)
        && socketCookie == that.socketCookie
        && ifindex == that.ifindex
        && flags == that.flags
        && fragmentId == that.fragmentId;
  }

  @Override
  public int hashCode() {
    return (((tuple.hashCode() * 31 + Long.hashCode(socketCookie)) * 31 + ifindex) * 31 + flags)
            * 31
        + fragmentId;
  }

  public boolean hasFlag(int flag) {
    return (flags & flag) != 0;
  }

  public boolean isEgress() {
    return hasFlag(PacketFlag.PACKET_FLAG_EGRESS_VALUE);
  }

  public boolean isForwarded() {
    return hasFlag(PacketFlag.PACKET_FLAG_FORWARDED_VALUE);
  }

  /** Returns whether the packet is forwarded and the probe did not capture its arrival. */
  public boolean isUntraced() {
    return isForwarded() && !hasFlag(PacketFlag.PACKET_FLAG_TRACED_VALUE);
  }

  /** Returns whether the packet originates in the probe's network namespace. */
  public boolean isLocalEgress() {
    return isEgress() && !isForwarded();
  }
}
