package pidcap.enricher.decode;

import static org.assertj.core.api.Assertions.assertThat;

import com.google.protobuf.ByteString;
import java.util.Arrays;
import java.util.List;
import java.util.Random;
import org.junit.jupiter.api.Test;
import pidcap.enricher.analysis.AnalysisOptions;
import pidcap.enricher.join.InputRecord;
import pidcap.enricher.join.JoinHarness;
import pidcap.enricher.join.RejectionQuota;
import pidcap.enricher.model.FiveTuple;
import pidcap.enricher.model.Flow;
import pidcap.enricher.model.MalformedRecordException;
import pidcap.enricher.model.Packet;
import pidcap.enricher.model.Topics;
import pidcap.enricher.testing.FakeProbe;
import pidcap.enricher.testing.Frames;
import pidcap.enricher.testing.Frames.CapturedPacket;
import pidcap.state.FlowTable;
import pidcap.v1.Attribution;
import pidcap.v1.Claim;

class HeaderParserTest {
  /** The multiplier of fuzz iterations, which {@code make fuzz} raises. */
  private static final int FUZZ_SCALE =
      Integer.parseInt(System.getenv().getOrDefault("FUZZ_SCALE", "1"));

  private static Packet parseFrame(byte[] frame) throws MalformedRecordException {
    return HeaderParser.parsePackets(
            Frames.packPackets(List.of(new CapturedPacket(1, frame))).asReadOnlyByteBuffer(), null)
        .get(0);
  }

  private static FiveTuple generateTuple(Random random, int protocol) {
    return random.nextBoolean()
        ? Frames.buildTuple(
            protocol,
            random.nextInt(255),
            random.nextInt(65_536),
            random.nextInt(255),
            random.nextInt(65_536))
        : new FiveTuple(
            protocol,
            16,
            random.nextLong(),
            random.nextLong(),
            random.nextInt(65_536),
            random.nextLong(),
            random.nextLong(),
            random.nextInt(65_536));
  }

  private static byte[] insertBytes(byte[] frame, int offset, byte[] bytes) {
    return ByteString.copyFrom(frame, 0, offset)
        .concat(ByteString.copyFrom(bytes))
        .concat(ByteString.copyFrom(frame).substring(offset))
        .toByteArray();
  }

  /** Adds IP options or extension headers, VLAN tags and padding. */
  private static byte[] addOptionalHeaders(Random random, byte[] plain, boolean isIpv4) {
    byte[] frame = plain;
    for (int i = random.nextInt(4); i > 0; i--) {
      frame =
          insertBytes(
              frame,
              isIpv4 ? 34 : 54,
              isIpv4 ? new byte[8] : new byte[] {frame[20], 0, 0, 0, 0, 0, 0, 0});
      frame[isIpv4 ? 17 : 19] = (byte) (frame[isIpv4 ? 17 : 19] + 8);
      frame[isIpv4 ? 14 : 20] =
          (byte) (isIpv4 ? frame[14] + 2 : new int[] {0, 43, 60}[random.nextInt(3)]);
    }
    for (int i = random.nextInt(3); i > 0; i--) {
      frame = insertBytes(frame, 12, new byte[] {(byte) 0x81, 0, 0, 5});
    }
    return Arrays.copyOf(frame, frame.length + random.nextInt(10));
  }

  @Test
  void skipsVlanTagsOptionsAndExtensions() throws Exception {
    for (int seed = 0; seed < 2000; seed++) {
      Random random = new Random(seed);
      FiveTuple tuple = generateTuple(random, FiveTuple.TCP);
      int sequence = random.nextInt();
      int bytes = random.nextInt(100);
      Packet packet =
          parseFrame(
              addOptionalHeaders(
                  random,
                  Frames.buildTcp(1, tuple, Packet.ACK, sequence, bytes).frame,
                  tuple.addressBytes() == 4));
      assertThat(packet)
          .as("seed %d", seed)
          .isEqualTo(new Packet(new Flow(tuple, 0, 2, 0, 0), 1, 0, 0, sequence, bytes, Packet.ACK));
      assertThat(FiveTuple.fromProto(tuple.toProto())).isEqualTo(tuple);
    }
  }

  @Test
  void echoRequestAndReplyShareAFlow() throws Exception {
    FiveTuple request = Frames.buildTuple(FiveTuple.ICMP, 1, 0x1234, 2, 0);
    assertThat(
            parseFrame(Frames.buildIpFrame(request, 0, new byte[] {8, 0, 0, 0, 0x12, 0x34, 0, 1}))
                .flow()
                .tuple())
        .isEqualTo(request);
    assertThat(
            parseFrame(
                    Frames.buildIpFrame(
                        request.reversed(), 0, new byte[] {0, 0, 0, 0, 0x12, 0x34, 0, 1}))
                .flow()
                .tuple())
        .isEqualTo(request.reversed());
  }

  @Test
  void oversizedSegmentUsesWireLength() throws Exception {
    byte[] frame =
        Arrays.copyOf(
            Frames.buildTcp(1, Frames.buildTuple(FiveTuple.TCP, 1, 1, 2, 2), 0, 0, 0).frame,
            54 + 100_000);
    frame[17] = 0;
    assertThat(parseFrame(frame).payloadBytes()).isEqualTo(100_000);
  }

  @Test
  void fuzzedFramesRoundTripThroughFlowTable() throws Exception {
    for (int seed = 0; seed < 20_000 * FUZZ_SCALE; seed++) {
      Random random = new Random(seed);
      FiveTuple tuple = generateTuple(random, new int[] {1, 6, 17, 44, 58}[random.nextInt(5)]);
      byte[] frame =
          addOptionalHeaders(
              random, Frames.buildTcp(1, tuple, 0, 0, 0).frame, tuple.addressBytes() == 4);
      for (int i = random.nextInt(6); i > 0; i--) {
        frame[random.nextInt(frame.length)] = (byte) random.nextInt();
      }
      frame = Arrays.copyOf(frame, random.nextInt(frame.length + 1));
      byte[] record =
          new FakeProbe("web").nextPacketBatch(1, new CapturedPacket(1, frame)).toByteArray();
      FlowTable table =
          FlowTable.parseFrom(
              InputRecord.parseRecord(
                      Topics.PACKETS,
                      0,
                      0,
                      record,
                      JoinHarness.ALLOW_ALL,
                      new RejectionQuota(),
                      new AnalysisOptions())
                  .value());
      assertThat(FlowTables.unpackPackets(table))
          .as("seed %d", seed)
          .containsExactly(parseFrame(frame));
    }
  }

  @Test
  void fuzzedRecordsNeverFailTheJoin() throws Exception {
    for (int round = 0; round < FUZZ_SCALE; round++) {
      fuzzRecords(3000 * round);
    }
  }

  private static void fuzzRecords(int firstSeed) throws Exception {
    FiveTuple tuple = Frames.buildTuple(FiveTuple.TCP, 1, 1, 2, 2);
    JoinHarness join = new JoinHarness();
    int rejectedCount = 0;
    for (int seed = firstSeed; seed < firstSeed + 3000; seed++) {
      Random random = new Random(seed);
      FakeProbe probe = new FakeProbe("host-" + seed);
      byte[][] records = {
        probe
            .nextSnapshot(
                FakeProbe.buildProcess(7),
                FakeProbe.buildStreamUse(1, 1, 1, 7, 0, 0),
                FakeProbe.buildStreamUse(2, 1, 2, 7, 5, 5),
                FakeProbe.buildDatagramUse(3, 1, 3, 7, 1, 2),
                FakeProbe.buildBinding(1, 1, Claim.Role.ROLE_CONNECTION, tuple, 0, 1),
                FakeProbe.buildTranslation(1, tuple, tuple))
            .toByteArray(),
        probe
            .nextPacketBatch(
                9,
                Frames.buildTcp(5, tuple, 0, 3, 4).withSender(1, 2),
                Frames.buildTcp(5, tuple.reversed(), 0, 3, 4))
            .toByteArray(),
        probe.endEventStream(9).toByteArray()
      };
      byte[] damaged = records[random.nextInt(2)];
      for (int count = 1 + random.nextInt(3); count > 0; count--) {
        damaged[random.nextInt(damaged.length)] = (byte) random.nextInt();
      }
      for (int index = 0; index < records.length; index++) {
        join.sendRawRecord(index == 1 ? Topics.PACKETS : Topics.PROCESSES, seed, records[index]);
      }
    }
    for (Attribution attribution : join.attributions) {
      rejectedCount += attribution.hasRejection() ? 1 : 0;
    }
    assertThat(rejectedCount).isBetween(300, 2900);
    assertThat(join.listOwners()).contains("p7");
  }
}
