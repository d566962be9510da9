package pidcap.enricher.kafka;

import com.google.protobuf.ByteString;
import java.security.SecureRandom;
import org.bouncycastle.math.ec.rfc8032.Ed25519;
import pidcap.enricher.auth.Signatures;
import pidcap.v1.Enrolment;

/**
 * Signs timeout markers, because they go to topics that every probe can write. The key is enrolled
 * at the first marker and exists only in memory, so operators have no key to manage.
 */
final class TimeoutMarkerSigner {
  private final HostsTopic hostsTopic;
  private final HostKeyRegistryCache registryCache;
  private final byte[] seed = new byte[Ed25519.SECRET_KEY_SIZE];
  private final ByteString publicKey;

  TimeoutMarkerSigner(HostsTopic hostsTopic, HostKeyRegistryCache registryCache) {
    this.hostsTopic = hostsTopic;
    this.registryCache = registryCache;
    new SecureRandom().nextBytes(seed);
    publicKey = Signatures.derivePublicKey(seed);
  }

  byte[] signMarker(String topic, byte[] marker) {
    // The check also enrolls the key again after the topic has been recreated.
    if (!registryCache.isEnrolledMarkerKey(publicKey)) {
      hostsTopic.publishEntry(
          Enrolment.newBuilder().setAction(Enrolment.Action.ACTION_CUT).setKey(publicKey));
    }
    return Signatures.signRecord(seed, topic, marker);
  }
}
