package pidcap.enricher.model;

import java.nio.ByteBuffer;
import java.util.List;

/**
 * The fields of one packet that attribution needs.
 *
 * @param ageNs the time since the host first captured the packet
 * @param useSequence the number of the socket use that sent it, or 0
 * @param sequence the TCP sequence number
 * @param payloadBytes the TCP payload length
 */
public record Packet(
    Flow flow,
    long timeNs,
    int ageNs,
    int useSequence,
    int sequence,
    int payloadBytes,
    int tcpFlags) {
  public static final int FIN = 0x01;
  public static final int SYN = 0x02;
  public static final int RST = 0x04;
  public static final int ACK = 0x10;
  public static final int BYTES = 25;

  public static Packet readFrom(ByteBuffer in, List<Flow> flows) {
    return new Packet(
        flows.get(in.getChar()),
        in.getLong(),
        in.getInt(),
        in.getChar(),
        in.getInt(),
        in.getInt(),
        in.get());
  }

  public void writeTo(ByteBuffer out, int flowIndex) {
    out.putChar((char) flowIndex).putLong(timeNs).putInt(ageNs).putChar((char) useSequence);
    out.putInt(sequence).putInt(payloadBytes).put((byte) tcpFlags);
  }

  public boolean opensConnection() {
    return (tcpFlags & (SYN | ACK)) == SYN;
  }

  /** Returns whether this is the reset with which a closed port answers a SYN. */
  public boolean refusesConnection() {
    return (tcpFlags & (RST | ACK)) == (RST | ACK) && sequence == 0;
  }

  public int getFirstDataSequence() {
    return (tcpFlags & SYN) != 0 ? sequence + 1 : sequence;
  }

  public long getFirstCapturedNs() {
    return timeNs - ageNs;
  }
}
