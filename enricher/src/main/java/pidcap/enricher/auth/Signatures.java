package pidcap.enricher.auth;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.protobuf.ByteString;
import java.nio.ByteBuffer;
import java.util.Arrays;
import org.bouncycastle.crypto.digests.Blake3Digest;
import org.bouncycastle.math.ec.rfc8032.Ed25519;

/**
 * Creates and verifies the signature at the end of a source record; {@code PacketBatch.signature}
 * defines the format. Uses Bouncy Castle, because the JDK's Ed25519 is several times slower.
 */
public final class Signatures {
  private static final byte[] PREFIX = {15 << 3 | 2, 96};
  private static final int TRAILER_BYTES =
      PREFIX.length + Ed25519.PUBLIC_KEY_SIZE + Ed25519.SIGNATURE_SIZE;

  private Signatures() {}

  private static byte[] buildSignedMessage(String topic, byte[] record, int length) {
    Blake3Digest blake3 = new Blake3Digest();
    byte[] hash = new byte[blake3.getDigestSize()];
    blake3.update(record, 0, length);
    blake3.doFinal(hash, 0);
    return concatenateBytes(topic.getBytes(UTF_8), new byte[1], hash);
  }

  private static byte[] concatenateBytes(byte[]... parts) {
    ByteBuffer joined =
        ByteBuffer.allocate(Arrays.stream(parts).mapToInt(part -> part.length).sum());
    Arrays.stream(parts).forEach(joined::put);
    return joined.array();
  }

  public static ByteString derivePublicKey(byte[] seed) {
    byte[] key = new byte[Ed25519.PUBLIC_KEY_SIZE];
    Ed25519.generatePublicKey(seed, 0, key, 0);
    return ByteString.copyFrom(key);
  }

  public static byte[] signRecord(byte[] seed, String topic, byte[] record) {
    byte[] message = buildSignedMessage(topic, record, record.length);
    byte[] signature = new byte[Ed25519.SIGNATURE_SIZE];
    Ed25519.sign(seed, 0, message, 0, message.length, signature, 0);
    return concatenateBytes(record, PREFIX, derivePublicKey(seed).toByteArray(), signature);
  }

  /**
   * Returns the unverified public key in the record's trailer, or an empty key if there is no
   * trailer.
   */
  public static ByteString readClaimedKey(byte[] record) {
    int offset = record.length - TRAILER_BYTES;
    return offset >= 0
            && Arrays.equals(record, offset, offset + PREFIX.length, PREFIX, 0, PREFIX.length)
        ? ByteString.copyFrom(record, offset + PREFIX.length, Ed25519.PUBLIC_KEY_SIZE)
        : ByteString.EMPTY;
  }

  /** Returns whether the signature is valid. {@code record} must have a trailer. */
  static boolean verifyRecord(String topic, byte[] record) {
    int length = record.length - TRAILER_BYTES;
    byte[] message = buildSignedMessage(topic, record, length);
    int signatureOffset = record.length - Ed25519.SIGNATURE_SIZE;
    return Ed25519.verify(
        record, signatureOffset, record, length + PREFIX.length, message, 0, message.length);
  }
}
