package pidcap.enricher.protocol;

import com.google.protobuf.ByteString;
import java.nio.BufferUnderflowException;
import java.nio.ByteBuffer;
import pidcap.v1.Application;

/** Parses the server name from a ClientHello, or the negotiated version from a ServerHello. */
public final class TlsHelloParser {
  private static final byte HANDSHAKE = 22;
  private static final int CLIENT_HELLO = 1;
  private static final int SERVER_HELLO = 2;
  private static final int SERVER_NAME = 0;
  private static final int SUPPORTED_VERSIONS = 43;
  private static final int RECORD_HEADER_BYTES = 5;
  private static final int NAME_BYTES_MAX = 255;

  private TlsHelloParser() {}

  public static boolean isPlausibleStart(ByteBuffer stream) {
    return stream.get(0) == HANDSHAKE && (stream.limit() < 2 || stream.get(1) == 3);
  }

  /** Concatenates the leading handshake records, because a hello may span several. */
  private static ByteBuffer joinHandshakeRecords(ByteBuffer stream) {
    ByteBuffer joined = ByteBuffer.allocate(stream.limit());
    for (int offset = 0;
        offset + RECORD_HEADER_BYTES <= stream.limit() && stream.get(offset) == HANDSHAKE; ) {
      int length = stream.getChar(offset + 3);
      offset += RECORD_HEADER_BYTES;
      joined.put(stream.slice(offset, Math.min(length, stream.limit() - offset)));
      offset += length;
    }
    return joined.flip();
  }

  /**
   * Returns the parsed fields, or null if more bytes are needed. {@code isComplete} means that no
   * more bytes will be provided.
   */
  public static Application parseHello(ByteBuffer stream, boolean isComplete) {
    ByteBuffer hello = joinHandshakeRecords(stream);
    int messageHeader = hello.remaining() < 4 ? -1 : hello.getInt();
    int length = messageHeader & 0xffffff;
    if (hello.remaining() < length && !isComplete) {
      return null;
    }
    int type = messageHeader >>> 24;
    if (type != CLIENT_HELLO && type != SERVER_HELLO) {
      return Application.getDefaultInstance();
    }
    Application.Builder application = Application.newBuilder().setProtocol("tls");
    try {
      parseBody(
          consumeBytes(hello, Math.min(length, hello.remaining())),
          type == CLIENT_HELLO,
          application);
    } catch (BufferUnderflowException truncated) {
      // The fields that were parsed before the truncation are still valid.
    }
    return application.build();
  }

  private static void parseBody(
      ByteBuffer hello, boolean isFromClient, Application.Builder application) {
    int version = hello.getChar();
    consumeBytes(hello, 32);
    consumeBytes(hello, hello.get() & 0xff);
    // Skip the cipher suites and compression methods: lists from a client, one of each from a
    // server.
    consumeBytes(hello, isFromClient ? hello.getChar() : 2);
    consumeBytes(hello, isFromClient ? hello.get() & 0xff : 1);
    consumeBytes(hello, Math.min(2, hello.remaining()));
    while (hello.hasRemaining()) {
      int type = hello.getChar();
      ByteBuffer extension = consumeBytes(hello, hello.getChar());
      if (isFromClient && type == SERVER_NAME) {
        consumeBytes(extension, 3);
        application.setServerName(
            ByteString.copyFrom(
                consumeBytes(extension, Math.min(extension.getChar(), NAME_BYTES_MAX))));
      } else if (!isFromClient && type == SUPPORTED_VERSIONS) {
        version = extension.getChar();
      }
    }
    application.setTlsVersion(isFromClient ? 0 : version);
  }

  private static ByteBuffer consumeBytes(ByteBuffer buffer, int byteCount) {
    if (byteCount > buffer.remaining()) {
      throw new BufferUnderflowException();
    }
    buffer.position(buffer.position() + byteCount);
    return buffer.slice(buffer.position() - byteCount, byteCount);
  }
}
