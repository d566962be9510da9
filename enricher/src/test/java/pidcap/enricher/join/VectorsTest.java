package pidcap.enricher.join;

import static org.assertj.core.api.Assertions.assertThat;

import com.google.protobuf.ByteString;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import org.junit.jupiter.api.Test;
import pidcap.enricher.analysis.AnalysisOptions;
import pidcap.enricher.auth.HostKeyRegistry;
import pidcap.enricher.decode.FlowTables;
import pidcap.enricher.model.FiveTuple;
import pidcap.enricher.model.Flow;
import pidcap.enricher.model.Packet;
import pidcap.enricher.model.Topics;
import pidcap.state.FlowTable;
import pidcap.v1.Attribution;
import pidcap.v1.Claim;
import pidcap.v1.Enrolment;
import pidcap.v1.Fact;
import pidcap.v1.Fact.KindCase;
import pidcap.v1.Names;
import pidcap.v1.Process;
import pidcap.v1.ProcessBatch;
import pidcap.v1.Reason;
import pidcap.v1.Rejection;

/** Decodes the same vectors as the Rust crate's tests. */
class VectorsTest {
  private static final FiveTuple TUPLE =
      new FiveTuple(FiveTuple.UDP, 4, 0, 0xc0000201L, 40_000, 0, 0xc0000235L, 53);

  private static byte[] readVector(String name) throws IOException {
    return Files.readAllBytes(Path.of("../schemas/vectors", name + ".binpb"));
  }

  @Test
  void decodesPacketBatch() throws Exception {
    InputRecord input =
        InputRecord.parseRecord(
            Topics.PACKETS,
            3,
            9,
            readVector("v1-packets"),
            JoinHarness.ALLOW_ALL,
            new RejectionQuota(),
            new AnalysisOptions());
    assertThat(input.runKey()).isEqualTo("web-1/fedcba9876543210");
    FlowTable table = FlowTable.parseFrom(input.value());
    assertThat(table.getCounts().getLostUnwatched()).isEqualTo(40);
    assertThat(FlowTables.unpackPackets(table))
        .containsExactly(
            new Packet(new Flow(TUPLE, 41, 2, 9, 0), 8_000_000_001L, 5, 65_535, 0, 0, 0));
  }

  @Test
  void decodesProcessBatch() throws Exception {
    List<Fact> events =
        ProcessBatch.parseFrom(
                InputRecord.parseRecord(
                        Topics.PROCESSES,
                        0,
                        0,
                        readVector("v1-processes"),
                        JoinHarness.ALLOW_ALL,
                        new RejectionQuota(),
                        new AnalysisOptions())
                    .value())
            .getFactsList();
    assertThat(events)
        .extracting(Fact::getKindCase)
        .containsExactly(
            KindCase.PROCESS,
            KindCase.EXIT,
            KindCase.USE,
            KindCase.CLAIM,
            KindCase.GONE,
            KindCase.TRANSLATION,
            KindCase.FORWARDING,
            KindCase.LOSS);
    Process process = events.get(0).getProcess();
    assertThat(process.getName().toByteArray()).containsExactly('d', 'i', 'g', -1);
    assertThat(process.getArgumentsList())
        .extracting(ByteString::toStringUtf8)
        .containsExactly("dig", "", "a b");
    assertThat(events.get(2).getUse().getProcess())
        .isEqualTo(process.getId())
        .isEqualTo(0x8000000000000002L);
    assertThat(events.get(2).getUse().getWriteFrom()).isEqualTo(0xfffffffe);
    assertThat(events.get(3).getClaim().getRole()).isEqualTo(Claim.Role.ROLE_DELIVERY);
    assertThat(FiveTuple.fromProto(events.get(3).getClaim().getTuple())).isEqualTo(TUPLE);
  }

  @Test
  void verifiesSignedPacketBatch() throws Exception {
    Enrolment enrollment = Enrolment.parseFrom(readVector("v1-hosts"));
    HostKeyRegistry registry = new HostKeyRegistry();
    registry.addEnrollment(enrollment, 0);
    assertThat(
            registry.authorizeRecord(
                "web-1",
                false,
                Topics.PACKETS,
                readVector("v1-signed"),
                HostKeyRegistry.ACTIVATION_DELAY_MS))
        .isEqualTo(enrollment.getKey());
  }

  @Test
  void decodesAttribution() throws Exception {
    Attribution attribution =
        InputRecord.decodeVersioned(
            Attribution.parser(), ByteString.copyFrom(readVector("v1-attributions")));
    Names names = attribution.getNames();
    assertThat(names.getBatch().getOffset()).isEqualTo(1L << 40);
    assertThat(names.getLabels(0).hasPeer()).isTrue();
    assertThat(names.getLabels(1).getNone()).isEqualTo(Reason.REASON_EVENTS_LOST);
    assertThat(names.getSpanPacketsList()).containsExactly(300, 1);
  }

  @Test
  void rejectsUnknownMajorVersion() throws Exception {
    for (String topic : List.of(Topics.PACKETS, Topics.PROCESSES)) {
      Rejection rejection =
          Attribution.parseFrom(
                  InputRecord.parseRecord(
                          topic,
                          3,
                          9,
                          readVector("v99"),
                          JoinHarness.ALLOW_ALL,
                          new RejectionQuota(),
                          new AnalysisOptions())
                      .value())
              .getRejection();
      assertThat(rejection.getReason()).startsWith("format version 99 is unknown");
      assertThat(rejection.getTopic()).isEqualTo(topic);
      assertThat(rejection.getPosition().getOffset()).isEqualTo(9);
    }
  }
}
