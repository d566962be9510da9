package pidcap.enricher.protocol;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.Set;
import org.xbill.DNS.DClass;
import org.xbill.DNS.Flags;
import org.xbill.DNS.Message;
import org.xbill.DNS.Rcode;
import org.xbill.DNS.Record;
import org.xbill.DNS.Section;
import org.xbill.DNS.Type;
import pidcap.enricher.model.Addresses;
import pidcap.v1.Application;
import pidcap.v1.DnsRecord;

/** Parses the question and answers of a DNS message. */
public final class DnsParser {
  /** The size of a header and the shortest question. */
  public static final int BYTES_MIN = 17;

  private static final int ANSWER_BYTES_MAX = 2048;

  /**
   * The record types whose data is an address or a name. The data of others, such as TXT, is
   * payload and is not logged.
   */
  private static final Set<Integer> TYPES_WITH_DATA =
      Set.of(Type.A, Type.AAAA, Type.CNAME, Type.DNAME, Type.PTR, Type.NS, Type.MX, Type.SRV);

  private DnsParser() {}

  /**
   * Returns whether the header at {@code offset} is that of a standard query or response, with one
   * question and fewer than 256 records in each section.
   */
  public static boolean isPlausibleMessage(ByteBuffer bytes, int offset, int length) {
    return length >= BYTES_MIN
        && (bytes.getInt(offset + 2) & 0x7840ffff) == 1
        && (bytes.get(offset + 6) | bytes.get(offset + 8) | bytes.get(offset + 10)) == 0
        && (bytes.get(offset + 12) & 0xc0) == 0;
  }

  /** Returns the message's fields, or the default instance if {@code bytes} is not DNS. */
  public static Application parseMessage(ByteBuffer bytes) {
    Message message;
    try {
      message = new Message(copyBytes(bytes));
    } catch (IOException | IllegalArgumentException error) {
      return Application.getDefaultInstance();
    }
    Record question = message.getQuestion();
    // Multicast DNS uses the top bit of the class as a flag.
    if (question == null
        || !Set.of(DClass.IN, DClass.CH, DClass.ANY).contains(question.getDClass() & 0x7fff)) {
      return Application.getDefaultInstance();
    }
    Application.Builder application =
        Application.newBuilder().setProtocol("dns").addDnsQuestions(createRecordBuilder(question));
    if (message.getHeader().getFlag(Flags.QR)) {
      application.setDnsResponseCode(Rcode.string(message.getRcode()));
    }
    int answerBytes = 0;
    for (Record answer : message.getSection(Section.ANSWER)) {
      String data = TYPES_WITH_DATA.contains(answer.getType()) ? formatData(answer) : "";
      DnsRecord record = createRecordBuilder(answer).setData(data).build();
      answerBytes += record.getSerializedSize();
      if (answerBytes > ANSWER_BYTES_MAX) {
        break;
      }
      application.addDnsAnswers(record);
    }
    return application.build();
  }

  private static byte[] copyBytes(ByteBuffer bytes) {
    int start = bytes.arrayOffset() + bytes.position();
    return Arrays.copyOfRange(bytes.array(), start, start + bytes.remaining());
  }

  private static String formatData(Record answer) {
    if (answer instanceof org.xbill.DNS.AAAARecord) {
      return Addresses.formatAddress(answer.rdataToWireCanonical());
    }
    String text = answer.rdataToString();
    return text.endsWith(".") ? text.substring(0, text.length() - 1) : text;
  }

  private static DnsRecord.Builder createRecordBuilder(Record record) {
    return DnsRecord.newBuilder()
        .setName(record.getName().toString(true))
        .setType(Type.string(record.getType()));
  }
}
