package pidcap.enricher.join;

import static org.assertj.core.api.Assertions.assertThat;

import com.google.protobuf.ByteString;
import java.util.List;
import java.util.stream.IntStream;
import org.junit.jupiter.api.Test;
import pidcap.enricher.analysis.AnalysisOptions;
import pidcap.enricher.model.Topics;
import pidcap.enricher.model.UnauthorizedRecordException;
import pidcap.v1.Attribution;
import pidcap.v1.Header;
import pidcap.v1.PacketBatch;

class RejectionTest {
  private static final int BLOCK_BYTES = 100_000;

  private final RejectionQuota quota = new RejectionQuota();

  private static byte[] buildBatch(String host) {
    return PacketBatch.newBuilder()
        .setVersion(Topics.VERSION)
        .setHeader(Header.newBuilder().setHost(host))
        .setPackets(ByteString.copyFrom(new byte[BLOCK_BYTES]))
        .build()
        .toByteArray();
  }

  private InputRecord rejectBatch(String host, int partition) {
    InputRecord.Authorizer denyAll =
        (claimedHost, isTimeoutMarker) -> {
          throw new UnauthorizedRecordException(claimedHost, "which is not enrolled");
        };
    return InputRecord.parseRecord(
        Topics.PACKETS, partition, 0, buildBatch(host), denyAll, quota, new AnalysisOptions());
  }

  @Test
  void copiesOnlyASampleOfRejectedBatches() throws Exception {
    List<InputRecord> inputs =
        IntStream.range(0, 500).mapToObj(index -> rejectBatch("revoked", 0)).toList();
    assertThat(inputs.subList(0, RejectionQuota.SAMPLES_PER_REASON_MAX))
        .allMatch(input -> input.value().length > BLOCK_BYTES);
    assertThat(inputs.subList(RejectionQuota.SAMPLES_PER_REASON_MAX, inputs.size()))
        .allMatch(input -> input.value().length < 2 * RejectionQuota.PREFIX_BYTES);
    assertThat(Attribution.parseFrom(rejectBatch("other", 0).value()).getRejection().getRecord())
        .isEqualTo(ByteString.copyFrom(buildBatch("other")));
  }

  @Test
  void inventedHostNamesDoNotExtendTheQuota() {
    assertThat(
            IntStream.range(0, 1500)
                .filter(index -> rejectBatch("host" + index, 0).value().length > BLOCK_BYTES)
                .count())
        .isEqualTo(RejectionQuota.SAMPLES_MAX);
  }

  @Test
  void rejectionsAreKeyedByPartition() {
    assertThat(
            IntStream.range(0, 12)
                .mapToObj(partition -> rejectBatch("revoked", partition).runKey()))
        .doesNotHaveDuplicates();
  }
}
