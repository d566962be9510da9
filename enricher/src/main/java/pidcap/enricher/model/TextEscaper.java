package pidcap.enricher.model;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.protobuf.ByteString;
import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.nio.CharBuffer;
import java.nio.charset.CharsetDecoder;
import java.util.BitSet;

/**
 * Escapes untrusted text as the archive's PCAPNG comments do, so that a name is the same in both.
 */
public final class TextEscaper {
  /**
   * A fixed table, because the JDK's Unicode data changes between versions. The archiver reads the
   * same file.
   */
  private static final BitSet ESCAPED_CODE_POINTS = readCodePoints("/escaped-code-points.txt");

  private TextEscaper() {}

  private static BitSet readCodePoints(String resource) {
    BitSet codePoints = new BitSet();
    try (InputStream table = TextEscaper.class.getResourceAsStream(resource)) {
      new String(table.readAllBytes(), UTF_8)
          .lines()
          .filter(line -> !line.startsWith("#"))
          .map(line -> line.split(" ", -1))
          .forEach(
              range ->
                  codePoints.set(
                      Integer.parseInt(range[0], 16), Integer.parseInt(range[1], 16) + 1));
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
    return codePoints;
  }

  public static String escapeBytes(ByteString bytes) {
    ByteBuffer in = ByteBuffer.wrap(bytes.toByteArray());
    CharBuffer decoded = CharBuffer.allocate(bytes.size());
    CharsetDecoder decoder = UTF_8.newDecoder();
    StringBuilder text = new StringBuilder(bytes.size());
    while (in.hasRemaining()) {
      boolean isMalformed = decoder.reset().decode(in, decoded.clear(), true).isError();
      for (int offset = 0, end = decoded.flip().limit(); offset < end; ) {
        int codePoint = Character.codePointAt(decoded, offset);
        appendEscaped(text, codePoint);
        offset += Character.charCount(codePoint);
      }
      if (isMalformed) {
        text.append("\\x%02x".formatted(in.get()));
      }
    }
    return text.toString();
  }

  private static void appendEscaped(StringBuilder text, int codePoint) {
    if (codePoint >= ' ' && codePoint <= '~') {
      text.append(codePoint == '\\' ? "\\" : "").append((char) codePoint);
    } else if (codePoint < 0x80) {
      text.append("\\x%02x".formatted(codePoint));
    } else if (ESCAPED_CODE_POINTS.get(codePoint)) {
      text.append("\\u{%x}".formatted(codePoint));
    } else {
      text.appendCodePoint(codePoint);
    }
  }
}
