package pidcap.enricher.testing;

import com.google.protobuf.ByteString;
import java.util.List;
import pidcap.enricher.model.FiveTuple;
import pidcap.enricher.model.Time;
import pidcap.enricher.testing.Frames.CapturedPacket;
import pidcap.v1.Claim;
import pidcap.v1.Cut;
import pidcap.v1.Exit;
import pidcap.v1.Fact;
import pidcap.v1.Gone;
import pidcap.v1.Header;
import pidcap.v1.Loss;
import pidcap.v1.Onset;
import pidcap.v1.PacketBatch;
import pidcap.v1.Process;
import pidcap.v1.ProcessBatch;
import pidcap.v1.Snapshot;
import pidcap.v1.SocketKind;
import pidcap.v1.Translation;
import pidcap.v1.Use;

/** Builds the Kafka records of one probe run. A process's id is its PID. */
public final class FakeProbe {
  private final String host;
  private long packetSequence;
  private long eventSequence;
  private long eventWatermarkNs;

  public FakeProbe(String host) {
    this.host = host;
  }

  public static long millisToNanos(long milliseconds) {
    return milliseconds * Time.MILLISECOND;
  }

  private Header.Builder buildHeader(long sequence, long watermarkNs) {
    return Header.newBuilder()
        .setHost(host)
        .setRun(-7)
        .setSequence(sequence)
        .setCompleteBeforeNs(watermarkNs);
  }

  public PacketBatch nextPacketBatch(long watermarkNs, CapturedPacket... packets) {
    return PacketBatch.newBuilder()
        .setVersion(1)
        .setHeader(buildHeader(++packetSequence, watermarkNs))
        .setPackets(Frames.packPackets(List.of(packets)))
        .build();
  }

  public PacketBatch endPacketStream(long watermarkNs) {
    return PacketBatch.newBuilder()
        .setVersion(1)
        .setHeader(buildHeader(++packetSequence, watermarkNs).setEnd(true))
        .build();
  }

  public ProcessBatch nextEventBatch(long watermarkNs, Fact... events) {
    eventWatermarkNs = watermarkNs;
    return ProcessBatch.newBuilder()
        .setVersion(1)
        .setHeader(buildHeader(++eventSequence, watermarkNs))
        .addAllFacts(List.of(events))
        .build();
  }

  public ProcessBatch nextSnapshot(Fact... events) {
    return nextEventBatch(eventWatermarkNs, events).toBuilder()
        .setSnapshot(Snapshot.newBuilder().setTakenNs(eventWatermarkNs))
        .build();
  }

  public ProcessBatch endEventStream(long watermarkNs) {
    return ProcessBatch.newBuilder()
        .setVersion(1)
        .setHeader(buildHeader(++eventSequence, watermarkNs).setEnd(true))
        .build();
  }

  /**
   * Builds a marker as the job publishes it, positioned {@code batchesBack} batches before the
   * latest.
   */
  public PacketBatch buildPacketTimeoutMarker(int batchesBack) {
    return PacketBatch.newBuilder()
        .setVersion(1)
        .setHeader(buildHeader(0, 0))
        .setCut(buildMarker(batchesBack))
        .build();
  }

  public ProcessBatch buildEventTimeoutMarker(int batchesBack) {
    return ProcessBatch.newBuilder()
        .setVersion(1)
        .setHeader(buildHeader(0, 0))
        .setCut(buildMarker(batchesBack))
        .build();
  }

  private Cut.Builder buildMarker(int batchesBack) {
    return Cut.newBuilder().setLastPacketSequence(Math.max(0, packetSequence - batchesBack));
  }

  /**
   * Builds the events of a process whose socket, with the PID as its cookie, receives the datagrams
   * of {@code localTuple}.
   */
  public static Fact[] buildReceiverEvents(long timeNs, int pid, FiveTuple localTuple) {
    return new Fact[] {
      buildProcess(pid).toBuilder().setTimeNs(timeNs).build(),
      buildDatagramUse(timeNs, pid, 1, pid, 0, 0),
      buildBinding(timeNs, pid, Claim.Role.ROLE_DELIVERY, localTuple)
    };
  }

  private static Fact.Builder createEvent(long timeNs) {
    return Fact.newBuilder().setTimeNs(timeNs);
  }

  public static Fact buildProcess(int pid) {
    return createEvent(0)
        .setProcess(
            Process.newBuilder().setId(pid).setPid(pid).setName(ByteString.copyFromUtf8("p" + pid)))
        .build();
  }

  public static Fact buildExit(long timeNs, int pid) {
    return createEvent(timeNs).setExit(Exit.newBuilder().setPid(pid)).build();
  }

  private static Use.Builder createUse(long socket, SocketKind kind, int useSequence, int pid) {
    return Use.newBuilder()
        .setSocket(socket)
        .setKind(kind)
        .setTurn(useSequence)
        .setFirst(useSequence == 1)
        .setProcess(pid);
  }

  public static Fact buildStreamUse(
      long timeNs, long socket, int useSequence, int pid, int writeFrom, int readFrom) {
    return createEvent(timeNs)
        .setUse(
            createUse(socket, SocketKind.SOCKET_KIND_TCP, useSequence, pid)
                .setWriteFrom(writeFrom)
                .setReadFrom(readFrom))
        .build();
  }

  public static Fact buildDatagramUse(
      long timeNs, long socket, int useSequence, int pid, long readFromNs, long readSureNs) {
    return createEvent(timeNs)
        .setUse(
            createUse(socket, SocketKind.SOCKET_KIND_DATAGRAM, useSequence, pid)
                .setReadFromNs(readFromNs)
                .setReadSureNs(readSureNs))
        .build();
  }

  private static Onset buildExactOnset(long timeNs) {
    return Onset.newBuilder().setFromNs(timeNs).setSureNs(timeNs).build();
  }

  public static Fact buildBinding(long timeNs, long socket, Claim.Role role, FiveTuple tuple) {
    return buildBinding(timeNs, socket, role, tuple, 0, 0);
  }

  public static Fact buildBinding(
      long timeNs, long socket, Claim.Role role, FiveTuple tuple, int network, long listener) {
    Claim.Builder claim =
        Claim.newBuilder()
            .setSocket(socket)
            .setRole(role)
            .setTuple(tuple.toProto())
            .setOnset(buildExactOnset(timeNs));
    return createEvent(timeNs).setClaim(claim.setNetwork(network).setListener(listener)).build();
  }

  public static Fact buildSocketClosed(long timeNs, long socket) {
    return createEvent(timeNs).setGone(Gone.newBuilder().setSocket(socket)).build();
  }

  public static Fact buildTranslation(long timeNs, FiveTuple initiator, FiveTuple responder) {
    return createEvent(timeNs)
        .setTranslation(
            Translation.newBuilder()
                .setInitiator(initiator.toProto())
                .setResponder(responder.toProto())
                .setOnset(buildExactOnset(timeNs)))
        .build();
  }

  public static Fact buildLoss(long fromNs, long untilNs, boolean leasesOnly) {
    return createEvent(untilNs)
        .setLoss(Loss.newBuilder().setFromNs(fromNs).setLeasesOnly(leasesOnly))
        .build();
  }
}
