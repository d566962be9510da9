package pidcap.enricher.model;

import com.google.protobuf.ByteString;
import java.nio.ByteBuffer;
import java.security.SecureRandom;
import pidcap.v1.Tuple;

/**
 * A {@link Tuple} of primitive fields, for fast comparison. An IPv4 address is the low half of its
 * low word.
 */
public record FiveTuple(
    int protocol,
    int addressBytes,
    long sourceHigh,
    long sourceLow,
    int sourcePort,
    long destinationHigh,
    long destinationLow,
    int destinationPort) {

  public static final int ICMP = 1;
  public static final int IGMP = 2;
  public static final int TCP = 6;
  public static final int UDP = 17;
  public static final int ICMPV6 = 58;
  public static final int SCTP = 132;
  public static final int ARP = 0x0806;

  /** A random hash seed, so that remote senders cannot choose tuples that collide. */
  private static final long HASH_SECRET = new SecureRandom().nextLong();

  public static FiveTuple fromProto(Tuple tuple) {
    ByteBuffer source = padAddress(tuple.getSource());
    ByteBuffer destination = padAddress(tuple.getDestination());
    return new FiveTuple(
        tuple.getProtocol(),
        tuple.getSource().size(),
        source.getLong(0),
        source.getLong(8),
        tuple.getSourcePort(),
        destination.getLong(0),
        destination.getLong(8),
        tuple.getDestinationPort());
  }

  /** Returns the tuple of a non-IP frame. */
  public static FiveTuple fromEtherType(int etherType) {
    return new FiveTuple(etherType, 0, 0, 0, 0, 0, 0, 0);
  }

  /**
   * Returns the tuple that a packet socket binds: this EtherType on interface {@code ifindex}, or
   * on any interface if that is 0.
   */
  public FiveTuple withInterface(int ifindex) {
    return new FiveTuple(protocol, 4, 0, Integer.toUnsignedLong(ifindex), 0, 0, 0, 0);
  }

  public Tuple toProto() {
    return Tuple.newBuilder()
        .setProtocol(protocol)
        .setSource(packAddress(sourceHigh, sourceLow))
        .setSourcePort(sourcePort)
        .setDestination(packAddress(destinationHigh, destinationLow))
        .setDestinationPort(destinationPort)
        .build();
  }

  public FiveTuple reversed() {
    return new FiveTuple(
        protocol,
        addressBytes,
        destinationHigh,
        destinationLow,
        destinationPort,
        sourceHigh,
        sourceLow,
        sourcePort);
  }

  public FiveTuple withAddressesOnly() {
    return new FiveTuple(
        0, addressBytes, sourceHigh, sourceLow, 0, destinationHigh, destinationLow, 0);
  }

  public FiveTuple withoutPorts() {
    return new FiveTuple(
        protocol, addressBytes, sourceHigh, sourceLow, 0, destinationHigh, destinationLow, 0);
  }

  /**
   * Returns a key that, unlike the hash code, is the same in every process and release. Record ids
   * depend on it.
   */
  public String formatKey() {
    return protocol
        + "/"
        + sourceHigh
        + "/"
        + sourceLow
        + "/"
        + sourcePort
        + "/"
        + destinationHigh
        + "/"
        + destinationLow
        + "/"
        + destinationPort;
  }

  public boolean isIp() {
    return addressBytes > 0;
  }

  public boolean isIcmp() {
    return protocol == ICMP || protocol == ICMPV6;
  }

  /** Returns whether this is ARP, or an IPv6 neighbor solicitation or advertisement. */
  public boolean isAddressResolution() {
    return protocol == ARP
        || (protocol == ICMPV6
            && sourcePort == destinationPort
            && (sourcePort == 0xff87 || sourcePort == 0xff88));
  }

  /**
   * Compares explicitly for speed. The generated method uses method handles, which Java 17 does not
   * inline for this many components.
   */
  @Override
  public boolean equals(Object other) {
    return other instanceof FiveTuple that
        && sourcePort == that.sourcePort
        && destinationPort == that.destinationPort
        && sourceLow == that.sourceLow
        && destinationLow == that.destinationLow
        && sourceHigh == that.sourceHigh
        && destinationHigh == that.destinationHigh
        && protocol == that.protocol
        && addressBytes == that.addressBytes;
  }

  @Override
  public int hashCode() {
    long hash =
        mixHash(HASH_SECRET, (long) protocol << 32 | (long) sourcePort << 16 | destinationPort);
    return (int)
        mixHash(
            mixHash(mixHash(mixHash(hash, sourceHigh), sourceLow), destinationHigh),
            destinationLow);
  }

  private static long mixHash(long hash, long word) {
    long product = (hash ^ word) * 0x9e3779b97f4a7c15L;
    return (product ^ (product >>> 32)) + HASH_SECRET;
  }

  private static ByteBuffer padAddress(ByteString address) {
    byte[] bytes = new byte[16];
    ByteString truncated = address.substring(0, Math.min(address.size(), bytes.length));
    truncated.copyTo(bytes, bytes.length - truncated.size());
    return ByteBuffer.wrap(bytes);
  }

  private ByteString packAddress(long high, long low) {
    byte[] bytes = ByteBuffer.allocate(16).putLong(high).putLong(low).array();
    return ByteString.copyFrom(bytes, bytes.length - addressBytes, addressBytes);
  }
}
