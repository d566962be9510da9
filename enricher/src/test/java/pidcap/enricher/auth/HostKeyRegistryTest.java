package pidcap.enricher.auth;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;
import static pidcap.enricher.testing.FakeProbe.millisToNanos;

import com.google.protobuf.ByteString;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;
import pidcap.enricher.join.JoinHarness;
import pidcap.enricher.model.UnauthorizedRecordException;
import pidcap.enricher.testing.FakeProbe;
import pidcap.v1.Enrolment;
import pidcap.v1.Enrolment.Action;

class HostKeyRegistryTest {
  private static final byte[] RECORD = "record".getBytes(UTF_8);
  private final HostKeyRegistry registry = new HostKeyRegistry();

  private static byte[] buildSeed(String fillByte) {
    byte[] seed = new byte[32];
    Arrays.fill(seed, Byte.parseByte(fillByte));
    return seed;
  }

  private void addEnrollment(String action, String host, String seed, long timeMs) {
    ByteString key =
        seed.equals("-") ? ByteString.EMPTY : Signatures.derivePublicKey(buildSeed(seed));
    registry.addEnrollment(
        Enrolment.newBuilder()
            .setAction(Action.valueOf("ACTION_" + action))
            .setHost(host)
            .setKey(key)
            .build(),
        timeMs);
  }

  private String classifyRecord(String host, boolean isTimeoutMarker, byte[] record, long timeMs) {
    try {
      return registry.authorizeRecord(host, isTimeoutMarker, "topic", record, timeMs).isEmpty()
          ? "admitted"
          : "authenticated";
    } catch (UnauthorizedRecordException error) {
      return "refused";
    }
  }

  /** The archiver's tests use the same vectors. */
  @ParameterizedTest
  @ValueSource(strings = {"enrolments.txt", "enrolments-recreated.txt"})
  void matchesSharedVectors(String file) throws Exception {
    for (String line : Files.readAllLines(Path.of("../schemas/vectors", file))) {
      String[] fields = line.split(" +", -1);
      if (line.isEmpty() || line.startsWith("#")) {
        continue;
      }
      if (Character.isUpperCase(fields[1].charAt(0))) {
        addEnrollment(fields[1], fields[2], fields[3], Long.parseLong(fields[0]));
      } else {
        byte[] record =
            fields[3].equals("-")
                ? RECORD
                : Signatures.signRecord(buildSeed(fields[3]), "topic", RECORD);
        assertThat(classifyRecord(fields[2], false, record, Long.parseLong(fields[0])))
            .as(line)
            .isEqualTo(fields[1]);
      }
    }
  }

  @Test
  void signatureCoversEveryByteAndTopic() {
    addEnrollment("ENROL", "web", "1", 0);
    byte[] signed = Signatures.signRecord(buildSeed("1"), "topic", RECORD);
    for (int offset = 0; offset < signed.length; offset++) {
      byte[] changed = signed.clone();
      changed[offset] ^= 1;
      assertThat(classifyRecord("web", false, changed, 9000)).isEqualTo("refused");
      assertThat(classifyRecord("web", false, Arrays.copyOf(signed, offset), 9000))
          .isEqualTo("refused");
    }
    assertThatThrownBy(() -> registry.authorizeRecord("web", false, "other", signed, 9000))
        .hasMessage("it claims to be from web, but does not match its signature");
  }

  @Test
  void timeoutMarkerRequiresTheJobKey() {
    addEnrollment("ENROL", "web", "1", 0);
    addEnrollment("CUT", "", "2", 9000);
    assertThat(classifyRecord("web", true, RECORD, 9000)).isEqualTo("refused");
    assertThat(
            classifyRecord(
                "web", true, Signatures.signRecord(buildSeed("1"), "topic", RECORD), 9000))
        .isEqualTo("refused");
    assertThat(
            classifyRecord(
                "web", true, Signatures.signRecord(buildSeed("2"), "topic", RECORD), 9000))
        .isEqualTo("authenticated");
  }

  @Test
  void hostKeyRequiresAllEventsSigned() throws Exception {
    FakeProbe probe = new FakeProbe("web");
    JoinHarness join = new JoinHarness();
    join.sendRecords(probe.nextSnapshot(), probe.nextEventBatch(millisToNanos(1000)));
    join.authorizer = (host, isTimeoutMarker) -> Signatures.derivePublicKey(buildSeed("1"));
    join.sendRecords(
        probe.nextSnapshot(),
        probe.nextEventBatch(millisToNanos(9000)),
        probe.nextPacketBatch(millisToNanos(3000)));
    join.checkpointAndRestore();
    join.sendRecords(probe.nextPacketBatch(millisToNanos(4000)));
    join.authorizer = JoinHarness.ALLOW_ALL;
    join.sendRecords(probe.nextPacketBatch(millisToNanos(5000)));
    assertThat(join.attributions)
        .extracting(attribution -> attribution.getNames().getHostKey().size())
        .containsExactly(0, 32, 0);
  }
}
