package pidcap.enricher.decode;

import java.nio.ByteBuffer;

/** The packed header fields of a batch's packets that only the analysis needs. */
public record HeaderDetails(ByteBuffer packed) {
  public static final int BYTES = 15;

  /**
   * Appends one packet's fields. {@code label} is the IPv4 identification or the IPv6 flow label.
   */
  static void writeEntry(
      ByteBuffer out, int wireBytes, int ackNumber, int label, int tos, int ttl, int reservedBits) {
    out.putInt(wireBytes).putInt(ackNumber).putInt(label);
    out.put((byte) tos).put((byte) ttl).put((byte) reservedBits);
  }

  public int getWireBytes(int packetIndex) {
    return packed.getInt(packetIndex * BYTES);
  }

  public int getAckNumber(int packetIndex) {
    return packed.getInt(packetIndex * BYTES + 4);
  }

  public int getLabel(int packetIndex) {
    return packed.getInt(packetIndex * BYTES + 8);
  }

  public int getTos(int packetIndex) {
    return packed.get(packetIndex * BYTES + 12) & 0xff;
  }

  public int getTtl(int packetIndex) {
    return packed.get(packetIndex * BYTES + 13) & 0xff;
  }

  /** Returns the four reserved bits of the TCP header. */
  public int getReservedBits(int packetIndex) {
    return packed.get(packetIndex * BYTES + 14);
  }
}
