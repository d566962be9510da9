package pidcap.enricher.analysis;

import com.esotericsoftware.kryo.Kryo;
import com.esotericsoftware.kryo.KryoException;
import com.esotericsoftware.kryo.Serializer;
import com.esotericsoftware.kryo.SerializerFactory.CompatibleFieldSerializerFactory;
import com.esotericsoftware.kryo.io.Input;
import com.esotericsoftware.kryo.io.Output;
import com.esotericsoftware.kryo.util.DefaultClassResolver;
import com.google.protobuf.ByteString;
import com.google.protobuf.InvalidProtocolBufferException;
import com.google.protobuf.MessageLite;
import com.google.protobuf.Parser;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import pidcap.enricher.model.FiveTuple;
import pidcap.enricher.model.Owner;
import pidcap.state.AnalysisState;
import pidcap.state.StoredConnection;
import pidcap.state.StoredDetector;
import pidcap.state.StoredGap;
import pidcap.state.StoredIdCounter;
import pidcap.state.StoredMonitor;
import pidcap.state.StoredOwner;
import pidcap.state.StoredPeerMonitor;
import pidcap.state.StoredRateLimits;
import pidcap.state.StoredReassembler;
import pidcap.state.StoredSharedCounter;
import pidcap.state.StoredStream;
import pidcap.state.StoredTcp;
import pidcap.state.StoredTcpDirection;
import pidcap.state.StoredTracker;
import pidcap.state.StoredTraffic;
import pidcap.state.StoredTuple;
import pidcap.v1.Application;
import pidcap.v1.Process;

/**
 * Converts "analysis-v1" from the Kryo format of release 0.4.0 to an {@link AnalysisState}.
 *
 * <p>Reading the topics again cannot replace this conversion. Retention may have deleted the start
 * of an open connection, and with it the handshake, the server name and the counters.
 */
final class KryoStateReader {
  /** Kryo starts with the number of fields of the root class. No protobuf tag has this value. */
  private static final byte FIRST_BYTE = 6;

  private static final String STORED_PACKAGE_PREFIX = "pidcap.enricher.";

  /** The protobuf messages read so far, which later ones refer to by index. */
  private final List<MessageLite> messages = new ArrayList<>();

  private final AnalysisStateCodec codec = new AnalysisStateCodec();

  /** Resolves a stored class name to the class in {@link KryoState} with the same simple name. */
  private static final class FrozenClassResolver extends DefaultClassResolver {
    @Override
    protected Class<?> getTypeByName(String storedName) {
      if (storedName.startsWith(STORED_PACKAGE_PREFIX)) {
        for (Class<?> frozenClass : KryoState.class.getDeclaredClasses()) {
          String simpleName = frozenClass.getSimpleName();
          if (storedName.endsWith("." + simpleName) || storedName.endsWith("$" + simpleName)) {
            return frozenClass;
          }
        }
      }
      return super.getTypeByName(storedName);
    }
  }

  /** Reads a length and a protobuf message, or the complement of an earlier message's index. */
  private final class MessageDeserializer extends Serializer<MessageLite> {
    private final Parser<? extends MessageLite> parser;

    MessageDeserializer(Parser<? extends MessageLite> parser) {
      this.parser = parser;
    }

    @Override
    public void write(Kryo kryo, Output output, MessageLite message) {
      throw new UnsupportedOperationException("the Kryo state format is read-only");
    }

    @Override
    public MessageLite read(Kryo kryo, Input input, Class<? extends MessageLite> type) {
      int length = input.readVarInt(false);
      if (length < 0) {
        return messages.get(~length);
      }
      try {
        MessageLite message = parser.parseFrom(input.readBytes(length));
        messages.add(message);
        return message;
      } catch (InvalidProtocolBufferException error) {
        throw new KryoException(error);
      }
    }
  }

  private KryoStateReader() {}

  static boolean isKryoState(byte[] stored) {
    return stored.length > 0 && stored[0] == FIRST_BYTE;
  }

  /** Throws a RuntimeException if {@code stored} is malformed. */
  static AnalysisState readState(byte[] stored) {
    KryoStateReader reader = new KryoStateReader();
    try (Input input = new Input(stored)) {
      return reader.convertState(reader.createKryo().readObject(input, KryoState.State.class));
    }
  }

  private Kryo createKryo() {
    CompatibleFieldSerializerFactory serializerFactory = new CompatibleFieldSerializerFactory();
    serializerFactory.getConfig().setReadUnknownFieldData(false);
    Kryo kryo = new Kryo(new FrozenClassResolver(), null);
    kryo.setDefaultSerializer(serializerFactory);
    kryo.setRegistrationRequired(false);
    kryo.setClassLoader(KryoState.class.getClassLoader());
    kryo.addDefaultSerializer(Process.class, new MessageDeserializer(Process.parser()));
    kryo.addDefaultSerializer(Application.class, new MessageDeserializer(Application.parser()));
    return kryo;
  }

  private AnalysisState convertState(KryoState.State old) {
    StoredRateLimits.Builder rateLimits =
        StoredRateLimits.newBuilder()
            .setAnsweredEmptyAtNs(old.rates.answered.spentUntilNs)
            .setDomainEmptyAtNs(old.rates.named.spentUntilNs)
            .setUnansweredEmptyAtNs(old.rates.unanswered.spentUntilNs)
            .setAlertsEmptyAtNs(old.rates.alerts.spentUntilNs);
    List<StoredConnection> connections =
        old.conversations.table.values().stream().map(this::convertConnection).toList();
    return codec.buildState(
        AnalysisState.newBuilder()
            .addAllConnections(connections)
            .setReassembler(convertReassembler(old.streams))
            .setTracker(convertTracker(old.conversations))
            .setRateLimits(rateLimits)
            .setClockOffsetNs(old.clockOffsetNs)
            .setFaultCount(old.faults)
            .setUnreportedFaultCount(old.untoldFaults));
  }

  private static StoredTuple convertTuple(KryoState.FiveTuple old) {
    return AnalysisStateCodec.encodeTuple(
        new FiveTuple(
            old.protocol(),
            old.addressBytes(),
            old.sourceHigh(),
            old.sourceLow(),
            old.sourcePort(),
            old.destinationHigh(),
            old.destinationLow(),
            old.destinationPort()));
  }

  private StoredOwner convertOwner(KryoState.Verdict old) {
    return codec.encodeOwner(new Owner(old.process(), old.uid(), old.reason()));
  }

  private static StoredReassembler convertReassembler(KryoState.Streams old) {
    StoredReassembler.Builder stored = StoredReassembler.newBuilder();
    old.streams.forEach((tuple, stream) -> stored.addStreams(convertStream(tuple, stream)));
    return stored.setDnsEmptyAtNs(old.dnsMessages.spentUntilNs).build();
  }

  private static StoredStream convertStream(KryoState.FiveTuple tuple, KryoState.Stream old) {
    StoredStream.Builder stored =
        StoredStream.newBuilder()
            .setTuple(convertTuple(tuple))
            .setFirstSequence(old.firstByte)
            .setOpenedNs(old.openedNs)
            .setIsFromClient(old.isClients)
            .setIsOpenedLocally(old.isOpenedHere);
    if (old.bytes != null) {
      stored
          .setBuffer(ByteString.copyFrom(old.bytes))
          .setReceivedOffsets(ByteString.copyFrom(old.filled.toByteArray()));
    }
    return stored.build();
  }

  private StoredTracker convertTracker(KryoState.Conversations old) {
    StoredTracker.Builder stored =
        StoredTracker.newBuilder()
            .setNowNs(old.nowNs)
            .setLastSweepNs(old.sweptNs)
            .setMeanConnectionBytes(old.meanBytes);

    return stored.setDetector(convertDetector(old.detector)).build();
  }

  private StoredConnection convertConnection(KryoState.Conversation old) {
    StoredConnection.Builder stored =
        StoredConnection.newBuilder()
            .setTuple(convertTuple(old.tuple))
            .setFirstNs(old.firstNs)
            .setFirstUtcNs(old.firstUtcNs)
            .setLocalSide(old.ownSide)
            .setLastNs(old.lastNs)
            .setLastUtcNs(old.lastUtcNs)
            .setLastReportedNs(old.recordedNs)
            .setHasEnded(old.hasEnded)
            .setApplication(old.application)
            .setResponseDelayNs(old.answerNs)
            .setPendingDnsQueryCount(old.unansweredQuestions);
    Arrays.stream(old.paths).forEach(stored::addCapturePoints);
    Arrays.stream(old.heardNs).forEach(stored::addLastSeenNs);
    old.parties.forEach(traffic -> stored.addTraffic(convertTraffic(traffic)));
    if (old.tcp != null) {
      stored.setTcp(convertTcp(old.tcp));
    }
    if (old.watches != null && old.watches[0] != null) {
      stored.setSourceMonitor(convertMonitor(old.watches[0]));
    }
    if (old.watches != null && old.watches[1] != null) {
      stored.setDestinationMonitor(convertMonitor(old.watches[1]));
    }
    return stored.build();
  }

  private StoredTraffic convertTraffic(KryoState.Party old) {
    StoredTraffic.Builder stored =
        StoredTraffic.newBuilder()
            .setOwner(convertOwner(old.who))
            .setSide(old.side)
            .setFirstUtcNs(old.firstUtcNs)
            .setLastUtcNs(old.lastUtcNs)
            .setRecordCount(old.records)
            .setHasUnreportedPackets(old.hasNews);
    Arrays.stream(old.packets).forEach(stored::addPacketCounts);
    Arrays.stream(old.bytes).forEach(stored::addByteCounts);
    return stored.build();
  }

  private static StoredTcp convertTcp(KryoState.TcpState old) {
    return StoredTcp.newBuilder()
        .addDirections(convertDirection(old.sides[0]))
        .addDirections(convertDirection(old.sides[1]))
        .setHasHandshake(old.hasHandshake)
        .setInitialSequence(old.openingSequence)
        .setSynNs(old.synNs)
        .setHandshakeRoundTripNs(old.handshakeNs)
        .setIsAccepted(old.isAccepted)
        .setOutcome(old.outcome)
        .setActiveSides(old.talking)
        .setClosedSides(old.finished)
        .build();
  }

  private static StoredTcpDirection convertDirection(KryoState.Sending old) {
    StoredTcpDirection.Builder stored =
        StoredTcpDirection.newBuilder()
            .setRetransmissionCount(old.retransmissions)
            .setReorderedCount(old.reordered)
            .setConsecutiveRetransmissions(old.repeats)
            .setHasStarted(old.hasBegun)
            .setNextSequence(old.next)
            .setRttSampleCount(old.samples)
            .setRttMinNs(old.minNs)
            .setRttSumNs(old.sumNs)
            .setRttLatestNs(old.latestNs)
            .setRttVariationSumNs(old.changesNs);
    for (KryoState.Hole gap : old.holes) {
      stored.addGaps(
          StoredGap.newBuilder()
              .setStartSequence(gap.from())
              .setEndSequence(gap.to())
              .setSinceNs(gap.sinceNs()));
    }
    Arrays.stream(old.ends, 0, old.timed).forEach(stored::addPendingEndSequences);
    Arrays.stream(old.sentNs, 0, old.timed).forEach(stored::addPendingSentNs);
    return stored.build();
  }

  private StoredDetector convertDetector(KryoState.Detector old) {
    StoredDetector.Builder stored =
        StoredDetector.newBuilder()
            .setLatestFirstTtl(old.latestFirstTtl)
            .setLatestFirstTos(old.latestFirstTos);
    old.counters.forEach(
        (addresses, counter) ->
            stored.addSharedCounters(
                StoredSharedCounter.newBuilder()
                    .setAddresses(convertTuple(addresses))
                    .setCounter(convertIdCounter(counter))));
    old.firstPackets.forEach(
        (peer, monitor) ->
            stored.addPeerMonitors(
                StoredPeerMonitor.newBuilder()
                    .setAddresses(convertTuple(peer.addresses()))
                    .setProcessId(peer.process())
                    .setMonitor(convertMonitor(monitor))));
    return stored.build();
  }

  private static StoredIdCounter convertIdCounter(KryoState.Identification old) {
    return StoredIdCounter.newBuilder().setLatestId(old.latest).setLatestNs(old.latestNs).build();
  }

  private StoredMonitor convertMonitor(KryoState.Watch old) {
    StoredMonitor.Builder stored =
        StoredMonitor.newBuilder()
            .setSender(convertOwner(old.sender))
            .setTuple(convertTuple(old.tuple))
            .setIdCounter(convertIdCounter(old.own))
            .setSinceNs(old.sinceNs)
            .setSpansFlows(old.spansFlows)
            .setLatestNs(old.latestNs)
            .setPacketCount(old.packets)
            .setTos(old.tos)
            .setTtl(old.ttl)
            .setLabel(old.label)
            .setSeenDscpMask(old.classes)
            .setAlertedFieldMask(old.alarmed);
    Arrays.stream(old.scores).forEach(stored::addScores);
    return stored.build();
  }
}
