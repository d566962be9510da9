package pidcap.enricher.analysis;

import static java.nio.charset.StandardCharsets.ISO_8859_1;

import com.google.protobuf.ByteString;
import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.BitSet;
import java.util.LinkedHashMap;
import java.util.Map;
import pidcap.enricher.decode.PayloadSampler;
import pidcap.enricher.model.FiveTuple;
import pidcap.enricher.model.Packet;
import pidcap.enricher.model.Time;
import pidcap.enricher.protocol.DnsParser;
import pidcap.enricher.protocol.TextProtocolParser;
import pidcap.enricher.protocol.TlsHelloParser;
import pidcap.state.FlowTable;
import pidcap.state.StoredReassembler;
import pidcap.state.StoredStream;
import pidcap.v1.Application;

/**
 * Reassembles the first bytes of one run's TCP streams as batches arrive, and parses them and DNS
 * datagrams. Each result is stored in the flow table under the packet that completed it; the
 * payload is discarded.
 */
final class StreamReassembler {
  private static final int BYTES_MAX = PayloadSampler.STREAM_PREFIX_BYTES_MAX;

  private static final int STREAMS_MAX = 4096;
  private static final int STREAM_HEAP_BYTES = 200;
  private static final long STREAM_TIMEOUT_NS = 2 * Time.MINUTE;
  private static final int DNS_MESSAGES_PER_SECOND = 5000;

  /** One direction of a TCP connection whose application protocol is not identified yet. */
  private static final class Stream {

    final int firstSequence;
    final long openedNs;
    final boolean isFromClient;
    final boolean isOpenedLocally;

    /** Null until a segment has to be buffered. Usually the first segment is enough. */
    byte[] buffer;

    BitSet receivedOffsets;

    Stream(Packet syn) {
      firstSequence = syn.getFirstDataSequence();
      openedNs = syn.timeNs();
      isFromClient = syn.opensConnection();
      isOpenedLocally = isFromClient == syn.flow().isEgress();
    }

    Stream(StoredStream stored) {
      firstSequence = stored.getFirstSequence();
      openedNs = stored.getOpenedNs();
      isFromClient = stored.getIsFromClient();
      isOpenedLocally = stored.getIsOpenedLocally();
      if (stored.hasBuffer()) {
        buffer = stored.getBuffer().toByteArray();
        receivedOffsets = BitSet.valueOf(stored.getReceivedOffsets().toByteArray());
      }
    }

    StoredStream encodeState(FiveTuple tuple) {
      StoredStream.Builder stored =
          StoredStream.newBuilder()
              .setTuple(AnalysisStateCodec.encodeTuple(tuple))
              .setFirstSequence(firstSequence)
              .setOpenedNs(openedNs)
              .setIsFromClient(isFromClient)
              .setIsOpenedLocally(isOpenedLocally);
      if (buffer != null) {
        stored
            .setBuffer(ByteString.copyFrom(buffer))
            .setReceivedOffsets(ByteString.copyFrom(receivedOffsets.toByteArray()));
      }
      return stored.build();
    }

    /**
     * Returns the parsed application, or null if more bytes are needed. Where segments overlap, the
     * first one wins.
     */
    Application addPayload(int offset, ByteBuffer segment) {
      if (buffer == null) {
        Application application = offset == 0 ? parsePrefix(segment, isFromClient) : null;
        if (application != null) {
          return application;
        }
        buffer = new byte[0];
        receivedOffsets = new BitSet();
      }
      int end = Math.min(BYTES_MAX, offset + segment.limit());
      int previousLength = receivedOffsets.nextClearBit(0);
      buffer = Arrays.copyOf(buffer, Math.max(buffer.length, end));
      for (int position = receivedOffsets.nextClearBit(offset);
          position < end;
          position = receivedOffsets.nextClearBit(position)) {
        buffer[position] = segment.get(position - offset);
        receivedOffsets.set(position);
      }
      int contiguousLength = receivedOffsets.nextClearBit(0);
      return contiguousLength > previousLength
          ? parsePrefix(ByteBuffer.wrap(buffer, 0, contiguousLength).slice(), isFromClient)
          : null;
    }
  }

  private final Map<FiveTuple, Stream> streams = new LinkedHashMap<>();
  private final TokenBucket dnsRateLimit = new TokenBucket(DNS_MESSAGES_PER_SECOND);

  void restoreState(StoredReassembler stored) {
    for (StoredStream stream : stored.getStreamsList()) {
      streams.put(AnalysisStateCodec.decodeTuple(stream.getTuple()), new Stream(stream));
    }
    dnsRateLimit.emptyAtNs = stored.getDnsEmptyAtNs();
  }

  StoredReassembler encodeState() {
    StoredReassembler.Builder stored = StoredReassembler.newBuilder();
    streams.forEach((tuple, stream) -> stored.addStreams(stream.encodeState(tuple)));
    return stored.setDnsEmptyAtNs(dnsRateLimit.emptyAtNs).build();
  }

  /**
   * Parses the start of a stream as TLS, a text protocol or DNS. Returns null if more bytes are
   * needed.
   */
  private static Application parsePrefix(ByteBuffer prefix, boolean isFromClient) {
    boolean isComplete = prefix.limit() >= BYTES_MAX;
    if (TlsHelloParser.isPlausibleStart(prefix)) {
      return TlsHelloParser.parseHello(prefix, isComplete);
    }
    if (prefix.get(0) > ' ') {
      String text = new String(prefix.array(), prefix.arrayOffset(), prefix.limit(), ISO_8859_1);
      return TextProtocolParser.parseText(text, isFromClient, isComplete);
    }
    if (prefix.limit() < 2 + DnsParser.BYTES_MIN) {
      return null;
    }
    int length = prefix.getChar(0);
    if (!DnsParser.isPlausibleMessage(prefix, 2, length) || 2 + length > BYTES_MAX) {
      return Application.getDefaultInstance();
    }
    return prefix.limit() < 2 + length ? null : DnsParser.parseMessage(prefix.slice(2, length));
  }

  /** Parses a batch's packed samples, and returns the fields to add to its flow table. */
  FlowTable parseSamples(byte[] samples, long watermarkNs) {
    FlowTable.Builder table = FlowTable.newBuilder();
    for (PayloadSampler.Sample sample : PayloadSampler.unpackSamples(samples)) {
      Application application = null;
      if (sample.packet().flow().tuple().protocol() == FiveTuple.TCP) {
        application = addSegment(sample.packet(), sample.payload());
      } else if (dnsRateLimit.tryAcquire(sample.packet().timeNs())) {
        application = DnsParser.parseMessage(sample.payload());
      } else {
        table.setUnparsedDnsCount(table.getUnparsedDnsCount() + 1);
      }
      if (application != null && application.getSerializedSize() > 0) {
        table.putApplications(sample.packetIndex(), application);
      }
    }
    var oldest = streams.values().iterator();
    while (oldest.hasNext() && oldest.next().openedNs + STREAM_TIMEOUT_NS < watermarkNs) {
      oldest.remove();
    }
    return table.build();
  }

  long estimateHeapBytes() {
    long totalBytes = 0;
    for (Stream stream : streams.values()) {
      totalBytes += STREAM_HEAP_BYTES + (stream.buffer == null ? 0 : stream.buffer.length);
    }
    return totalBytes;
  }

  void evictEntries() {
    Eviction.evictQuarter(
        streams, stream -> (stream.buffer == null ? 0 : 1) + (stream.isOpenedLocally ? 2 : 0));
  }

  private Application addSegment(Packet packet, ByteBuffer payload) {
    FiveTuple tuple = packet.flow().tuple();
    Stream stream = streams.get(tuple);
    if ((packet.tcpFlags() & Packet.SYN) != 0
        && (stream == null || stream.firstSequence != packet.getFirstDataSequence())) {
      streams.remove(tuple);
      if (streams.size() >= STREAMS_MAX) {
        evictEntries();
      }
      stream = new Stream(packet);
      streams.put(tuple, stream);
    }
    int offset = stream == null ? -1 : packet.getFirstDataSequence() - stream.firstSequence;
    if (offset < 0 || offset >= BYTES_MAX || !payload.hasRemaining()) {
      return null;
    }
    Application application = stream.addPayload(offset, payload);
    if (application != null) {
      streams.remove(tuple);
    }
    return application;
  }
}
