package pidcap.enricher.decode;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.ArrayList;
import java.util.List;
import pidcap.enricher.model.FiveTuple;
import pidcap.enricher.model.Flow;
import pidcap.enricher.model.MalformedRecordException;
import pidcap.enricher.model.Packet;
import pidcap.enricher.model.Time;

/**
 * Parses the packed block of a packet batch. Frames are untrusted: tuple fields that cannot be read
 * stay zero, as they do in the probe's BPF hooks.
 */
final class HeaderParser {
  static final int PACKETS_MAX = 4096;
  private static final int CAPTURED_BYTES_MAX = 262_144;
  static final int RECORD_HEADER_BYTES = 36;
  private static final int VLAN_TAGS_MAX = 3;
  private static final int EXTENSION_HEADERS_MAX = 8;
  private static final int FRAGMENT_HEADER = 44;

  // The fields of the little-endian header before each frame. packets.proto defines the layout.
  private static final int TIME_OFFSET = 0;
  private static final int SOCKET_COOKIE_OFFSET = 8;
  private static final int IFINDEX_OFFSET = 16;
  private static final int WIRE_BYTES_OFFSET = 20;
  private static final int CAPTURED_BYTES_OFFSET = 24;
  private static final int AGE_OFFSET = 28;
  private static final int USE_SEQUENCE_OFFSET = 32;
  private static final int FLAGS_OFFSET = 34;

  private final ByteBuffer records;
  private final ByteBuffer frames;
  private final PayloadSampler sampler;

  // The state of the frame that is being parsed. Offsets are relative to the block.
  private int cursor;
  private int capturedEnd;
  private int datagramEnd;
  private int protocol;
  private int addressBytes;
  private int addressesOffset;
  private int fragmentFlags;
  private int fragmentId;

  private HeaderParser(ByteBuffer block, PayloadSampler sampler) {
    this.sampler = sampler;
    records = block.slice().order(ByteOrder.LITTLE_ENDIAN);
    frames = block.slice().order(ByteOrder.BIG_ENDIAN);
  }

  /** Returns the packets in {@code block}. {@code sampler} is null if the analysis is disabled. */
  static List<Packet> parsePackets(ByteBuffer block, PayloadSampler sampler)
      throws MalformedRecordException {
    HeaderParser parser = new HeaderParser(block, sampler);
    List<Packet> packets = new ArrayList<>();
    for (int recordOffset = 0;
        recordOffset < parser.records.limit();
        recordOffset = parser.capturedEnd) {
      packets.add(parser.readRecord(recordOffset, packets.size()));
    }
    return packets;
  }

  private Packet readRecord(int recordOffset, int index) throws MalformedRecordException {
    checkRecordHeader(recordOffset, index);
    long timeNs = records.getLong(recordOffset + TIME_OFFSET);
    int wireBytes = records.getInt(recordOffset + WIRE_BYTES_OFFSET);
    int capturedBytes = records.getInt(recordOffset + CAPTURED_BYTES_OFFSET);

    cursor = recordOffset + RECORD_HEADER_BYTES;
    capturedEnd = cursor + capturedBytes;
    datagramEnd = cursor + Math.min(wireBytes, Integer.MAX_VALUE - cursor);
    readNetworkHeaders();
    boolean hasTransport = addressBytes > 0 && fragmentFlags != Flow.LATER_FRAGMENT;
    boolean isTcp = hasTransport && protocol == FiveTuple.TCP && hasBytes(16);
    boolean hasPorts = isTcp || (hasTransport && protocol != FiveTuple.TCP && hasBytes(8));
    Flow flow =
        new Flow(
            buildTuple(hasPorts ? readPorts() : 0),
            records.getLong(recordOffset + SOCKET_COOKIE_OFFSET),
            records.getInt(recordOffset + IFINDEX_OFFSET),
            records.getChar(recordOffset + FLAGS_OFFSET) | fragmentFlags,
            fragmentFlags == 0 ? 0 : fragmentId);
    if (sampler != null) {
      addToSampler(
          wireBytes, isTcp, hasTransport && protocol == FiveTuple.UDP && fragmentFlags == 0);
    }
    return new Packet(
        flow,
        timeNs,
        Math.max(0, records.getInt(recordOffset + AGE_OFFSET)),
        records.getChar(recordOffset + USE_SEQUENCE_OFFSET),
        isTcp ? frames.getInt(cursor + 4) : 0,
        isTcp ? Math.max(0, datagramEnd - cursor - (readUnsignedByte(12) >> 4) * 4) : 0,
        isTcp ? frames.get(cursor + 13) : 0);
  }

  private void checkRecordHeader(int recordOffset, int index) throws MalformedRecordException {
    int remainingBytes = records.limit() - recordOffset - RECORD_HEADER_BYTES;
    checkPacket(index < PACKETS_MAX, index, "is one too many");
    checkPacket(remainingBytes >= 0, index, "is cut short");
    int wireBytes = records.getInt(recordOffset + WIRE_BYTES_OFFSET);
    int capturedBytes = records.getInt(recordOffset + CAPTURED_BYTES_OFFSET);
    checkPacket(
        capturedBytes >= 0 && capturedBytes <= Math.min(wireBytes, CAPTURED_BYTES_MAX),
        index,
        "has an impossible length");
    checkPacket(capturedBytes <= remainingBytes, index, "is cut short");
    checkPacket(
        Time.isInRange(records.getLong(recordOffset + TIME_OFFSET)),
        index,
        "has an impossible time");
  }

  private void addToSampler(int wireBytes, boolean isTcp, boolean isUdp) {
    int end = Math.min(capturedEnd, datagramEnd);
    sampler.recordPayloadRange(
        isTcp ? cursor + Math.max(5, readUnsignedByte(12) >> 4) * 4 : isUdp ? cursor + 8 : end,
        end);
    int label = 0;
    int tos = 0;
    int ttl = 0;
    if (addressBytes == 4) {
      label = frames.getChar(addressesOffset - 8);
      tos = frames.get(addressesOffset - 11);
      ttl = frames.get(addressesOffset - 4);
    } else if (addressBytes == 16) {
      label = frames.getInt(addressesOffset - 8) & 0xfffff;
      tos = frames.getInt(addressesOffset - 8) >> 20;
      ttl = frames.get(addressesOffset - 1);
    }
    int ackNumber = isTcp ? frames.getInt(cursor + 8) : 0;
    HeaderDetails.writeEntry(
        sampler.details,
        wireBytes,
        ackNumber,
        label,
        tos,
        ttl,
        isTcp ? readUnsignedByte(12) & 0xf : 0);
  }

  private static void checkPacket(boolean isValid, int index, String reason)
      throws MalformedRecordException {
    if (!isValid) {
      throw new MalformedRecordException("packet " + index + " of the batch " + reason);
    }
  }

  /** Reads the Ethernet, VLAN and IP headers, and leaves {@code cursor} at the transport header. */
  private void readNetworkHeaders() {
    protocol = addressBytes = fragmentFlags = 0;
    cursor += 12;
    for (int tagCount = 0; tagCount < VLAN_TAGS_MAX + 1 && hasBytes(2); tagCount++) {
      protocol = frames.getChar(cursor);
      cursor += 2;
      if (protocol != 0x8100 && protocol != 0x88a8) {
        break;
      }
      cursor += 2;
    }
    if (protocol == 0x0800
        && hasBytes(20)
        && readUnsignedByte(0) >> 4 == 4
        && (readUnsignedByte(0) & 0xf) >= 5) {
      readIpv4();
    } else if (protocol == 0x86dd && hasBytes(40) && readUnsignedByte(0) >> 4 == 6) {
      readIpv6();
    } else if (protocol < 0x600) {
      // An IEEE 802.3 length, which could be mistaken for an IP protocol.
      protocol = 0;
    }
  }

  private void readIpv4() {
    addressBytes = 4;
    addressesOffset = cursor + 12;
    protocol = readUnsignedByte(9);
    limitDatagram(frames.getChar(cursor + 2), 0);
    int fragment = frames.getChar(cursor + 6);
    if ((fragment & 0x3fff) != 0) {
      fragmentFlags = (fragment & 0x1fff) == 0 ? Flow.FIRST_FRAGMENT : Flow.LATER_FRAGMENT;
      fragmentId = protocol << 16 | frames.getChar(cursor + 4);
    }
    cursor += (readUnsignedByte(0) & 0xf) * 4;
  }

  private void readIpv6() {
    addressBytes = 16;
    addressesOffset = cursor + 8;
    protocol = readUnsignedByte(6);
    limitDatagram(frames.getChar(cursor + 4), 40);
    cursor += 40;
    for (int headerCount = 0;
        headerCount < EXTENSION_HEADERS_MAX
            && isExtension(protocol)
            && fragmentFlags != Flow.LATER_FRAGMENT
            && hasBytes(8);
        headerCount++) {
      boolean isFragmentHeader = protocol == FRAGMENT_HEADER;
      if (isFragmentHeader) {
        fragmentFlags =
            (frames.getChar(cursor + 2) & 0xfff8) == 0 ? Flow.FIRST_FRAGMENT : Flow.LATER_FRAGMENT;
        fragmentId = frames.getInt(cursor + 4);
      }
      protocol = readUnsignedByte(0);
      cursor += isFragmentHeader ? 8 : (readUnsignedByte(1) + 1) * 8;
    }
  }

  private static boolean isExtension(int protocol) {
    return protocol == 0 || protocol == 43 || protocol == FRAGMENT_HEADER || protocol == 60;
  }

  /**
   * Excludes Ethernet padding. {@code lengthField} is 0 in an offloaded segment that is too long
   * for the field.
   */
  private void limitDatagram(int lengthField, int uncountedBytes) {
    if (lengthField != 0) {
      datagramEnd = Math.min(datagramEnd, cursor + uncountedBytes + lengthField);
    }
  }

  /**
   * Returns the source port in the high 16 bits and the destination port in the low 16 bits. An
   * ICMP echo has its identifier as the requester's port; other ICMP has 0xff00 plus its type as
   * both.
   */
  private int readPorts() {
    if (protocol == FiveTuple.TCP || protocol == FiveTuple.UDP) {
      return frames.getInt(cursor);
    }
    if (protocol != FiveTuple.ICMP && protocol != FiveTuple.ICMPV6) {
      return 0;
    }
    int type = readUnsignedByte(0);
    int identifier = frames.getChar(cursor + 4);
    if (type == (protocol == FiveTuple.ICMP ? 8 : 128)) {
      return identifier << 16;
    }
    return type == (protocol == FiveTuple.ICMP ? 0 : 129) ? identifier : (0xff00 | type) * 0x10001;
  }

  private FiveTuple buildTuple(int ports) {
    if (addressBytes == 0) {
      return FiveTuple.fromEtherType(protocol);
    }
    int destinationOffset = addressesOffset + addressBytes;
    return new FiveTuple(
        protocol,
        addressBytes,
        readHighWord(addressesOffset),
        readLowWord(addressesOffset),
        ports >>> 16,
        readHighWord(destinationOffset),
        readLowWord(destinationOffset),
        ports & 0xffff);
  }

  private long readHighWord(int addressOffset) {
    return addressBytes == 4 ? 0 : frames.getLong(addressOffset);
  }

  private long readLowWord(int addressOffset) {
    return addressBytes == 4
        ? Integer.toUnsignedLong(frames.getInt(addressOffset))
        : frames.getLong(addressOffset + 8);
  }

  private boolean hasBytes(int byteCount) {
    return cursor + byteCount <= capturedEnd;
  }

  private int readUnsignedByte(int offset) {
    return frames.get(cursor + offset) & 0xff;
  }
}
