package pidcap.enricher.model;

import java.nio.ByteBuffer;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.Arrays;
import java.util.Base64;
import org.apache.flink.util.NetUtils;
import pidcap.v1.Tuple;

/** Formats IP addresses and flow identifiers as other network tools do. */
public final class Addresses {
  private Addresses() {}

  public static String formatAddress(byte[] address) {
    try {
      String text = NetUtils.ipAddressToUrlString(java.net.InetAddress.getByAddress(address));
      return text.startsWith("[") ? text.substring(1, text.length() - 1) : text;
    } catch (java.net.UnknownHostException error) {
      throw new IllegalArgumentException(
          "an IP address must have 4 or 16 bytes, not " + address.length, error);
    }
  }

  /**
   * Returns the Community ID, version 1 with seed 0; or null for SCTP, whose ports are not parsed.
   */
  public static String computeCommunityId(Tuple tuple) {
    int protocol = tuple.getProtocol();
    if (protocol == FiveTuple.SCTP) {
      return null;
    }
    int[] ports = {tuple.getSourcePort(), tuple.getDestinationPort()};
    boolean isEcho = protocol == FiveTuple.ICMP || protocol == FiveTuple.ICMPV6;
    if (isEcho) {
      // Each endpoint's port is the ICMP type that it sends. The requester has the identifier.
      int requester = tuple.getDestinationPort() == 0 ? 0 : 1;
      ports[requester] = protocol == FiveTuple.ICMP ? 8 : 128;
      ports[1 - requester] = protocol == FiveTuple.ICMP ? 0 : 129;
    }
    byte[][] addresses = {tuple.getSource().toByteArray(), tuple.getDestination().toByteArray()};
    int order = Arrays.compareUnsigned(addresses[0], addresses[1]);
    int lowerSide = order < 0 || (order == 0 && ports[0] < ports[1]) ? 0 : 1;
    ByteBuffer hashInput =
        ByteBuffer.allocate(40)
            .putChar((char) 0)
            .put(addresses[lowerSide])
            .put(addresses[1 - lowerSide]);
    hashInput.put((byte) protocol).put((byte) 0);
    if (isEcho || protocol == FiveTuple.TCP || protocol == FiveTuple.UDP) {
      hashInput.putChar((char) ports[lowerSide]).putChar((char) ports[1 - lowerSide]);
    }
    return "1:" + Base64.getEncoder().encodeToString(computeSha1(hashInput.flip()));
  }

  public static byte[] computeSha1(ByteBuffer bytes) {
    try {
      MessageDigest digest = MessageDigest.getInstance("SHA-1");
      digest.update(bytes);
      return digest.digest();
    } catch (NoSuchAlgorithmException error) {
      throw new IllegalStateException("the JVM does not provide SHA-1", error);
    }
  }
}
