package pidcap.enricher.protocol;

import static java.nio.charset.StandardCharsets.ISO_8859_1;

import com.google.protobuf.ByteString;
import java.util.Locale;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import pidcap.v1.Application;

/**
 * Identifies protocols that begin with a line of text: HTTP, SSH, SMTP and FTP. From a client it
 * keeps only the HTTP method, the host and the SSH banner, because a URL, header or command may
 * hold a password.
 */
public final class TextProtocolParser {
  private static final int BANNER_CHARS_MAX = 255;

  // The quantifiers are possessive, so that no input causes backtracking.
  private static final Pattern REQUEST =
      Pattern.compile("([A-Z-]{3,20}+) [^ \r\n]++ HTTP/\\d\\.\\d\r?\n");
  private static final Pattern HOST =
      Pattern.compile(
          "\nhost:[ \t]*+(\\[[0-9a-f:.]{2,45}+]|[\\w.-]{1,255}+)(:\\d{0,5}+)?+[ \t]*+\r?\n",
          Pattern.CASE_INSENSITIVE);
  private static final Pattern HEADERS_END = Pattern.compile("\n\r?\n");
  private static final Pattern STATUS = Pattern.compile("HTTP/\\d\\.\\d (\\d{3})");
  private static final Pattern SMTP_COMMAND =
      Pattern.compile("(EHLO|HELO)\\s", Pattern.CASE_INSENSITIVE);
  private static final Pattern FTP_COMMAND =
      Pattern.compile("(USER|AUTH|FEAT|SYST|OPTS|HOST)\\s", Pattern.CASE_INSENSITIVE);

  private TextProtocolParser() {}

  /**
   * Returns the parsed fields, or null if more bytes are needed. {@code isComplete} means that no
   * more bytes will be provided.
   */
  public static Application parseText(String text, boolean isFromClient, boolean isComplete) {
    int lineEnd = text.indexOf('\n');
    if (lineEnd < 0) {
      return isComplete ? Application.getDefaultInstance() : null;
    }
    String line = text.substring(0, Math.min(lineEnd, BANNER_CHARS_MAX)).stripTrailing();
    Application.Builder application = Application.newBuilder();
    if (line.startsWith("SSH-")) {
      ByteString banner = ByteString.copyFrom(line, ISO_8859_1);
      return (isFromClient
              ? application.setClientBanner(banner)
              : application.setServerBanner(banner))
          .setProtocol("ssh")
          .build();
    }
    if (isFromClient) {
      return parseClientText(text, isComplete);
    }
    if (line.startsWith("220 ") || line.startsWith("220-")) {
      String upperCaseLine = line.toUpperCase(Locale.ROOT);
      application.setProtocol(
          upperCaseLine.contains("SMTP") ? "smtp" : upperCaseLine.contains("FTP") ? "ftp" : "");
      return application.setServerBanner(ByteString.copyFrom(line, ISO_8859_1)).build();
    }
    return parseHttpResponse(text, isComplete);
  }

  private static Application parseClientText(String text, boolean isComplete) {
    Application.Builder application = Application.newBuilder();
    Matcher request = REQUEST.matcher(text);
    if (request.lookingAt()) {
      Matcher headersEnd = HEADERS_END.matcher(text);
      boolean hasAllHeaders = headersEnd.find();
      Matcher host = HOST.matcher(text).region(0, hasAllHeaders ? headersEnd.end() : text.length());
      if (host.find()) {
        application.setServerName(ByteString.copyFrom(host.group(1), ISO_8859_1));
      } else if (!hasAllHeaders && !isComplete) {
        return null;
      }
      application.setProtocol("http").setHttpMethod(request.group(1));
    } else if (SMTP_COMMAND.matcher(text).lookingAt()) {
      application.setProtocol("smtp");
    } else if (FTP_COMMAND.matcher(text).lookingAt()) {
      application.setProtocol("ftp");
    }
    return application.build();
  }

  private static Application parseHttpResponse(String text, boolean isComplete) {
    Matcher status = STATUS.matcher(text);
    Matcher headersEnd = HEADERS_END.matcher(text);
    if (!status.lookingAt()) {
      return Application.getDefaultInstance();
    }
    int statusCode = Integer.parseInt(status.group(1));
    // "100 Continue" and "103 Early Hints" precede the final response.
    while (statusCode == 100 || statusCode == 103) {
      if (!headersEnd.find() || !status.region(headersEnd.end(), text.length()).lookingAt()) {
        return isComplete ? Application.newBuilder().setProtocol("http").build() : null;
      }
      statusCode = Integer.parseInt(status.group(1));
    }
    return Application.newBuilder().setProtocol("http").setHttpStatus(statusCode).build();
  }
}
