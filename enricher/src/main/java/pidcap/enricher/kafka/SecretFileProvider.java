package pidcap.enricher.kafka;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.io.StringReader;
import java.io.UncheckedIOException;
import java.net.URLDecoder;
import java.net.URLEncoder;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import java.util.Properties;
import java.util.Set;
import org.apache.kafka.common.config.ConfigData;
import org.apache.kafka.common.config.provider.ConfigProvider;

/**
 * Reads a secret from a file when a Kafka client is created. The job graph, which Flink stores and
 * distributes, holds only the file's path.
 */
public final class SecretFileProvider implements ConfigProvider {
  private static final String PROVIDER_NAME = "pidcap";
  private static final String PASSWORD_PROPERTY = "sasl.password";

  static void registerProvider(Properties clientProperties) {
    clientProperties.put("config.providers", PROVIDER_NAME);
    clientProperties.put(
        "config.providers." + PROVIDER_NAME + ".class", SecretFileProvider.class.getName());
  }

  static String referToText(Path file) {
    return formatReference(file, "text");
  }

  /** Returns a reference to the first line of {@code file}, escaped for a quoted JAAS value. */
  static String referToPassword(Path file) {
    return formatReference(file, "password");
  }

  /**
   * Returns a reference to the sasl.password of a properties file, escaped for a quoted JAAS value.
   */
  static String referToPasswordProperty(Path file) {
    return formatReference(file, PASSWORD_PROPERTY);
  }

  /**
   * Formats a Kafka config reference. The path is URL-encoded, because a colon or brace in it would
   * end the reference.
   */
  private static String formatReference(Path file, String key) {
    String path = URLEncoder.encode(file.toAbsolutePath().toString(), UTF_8).replace("%2F", "/");
    return "${%s:%s:%s}".formatted(PROVIDER_NAME, path, key);
  }

  static String escapeForJaas(String value) {
    return value.replace("\\", "\\\\").replace("\"", "\\\"");
  }

  /** Reads {@code file} without byte order marks, which Notepad adds. */
  static String readText(Path file) throws IOException {
    return Files.readString(file).replace("\ufeff", "");
  }

  @Override
  public ConfigData get(String path) {
    return get(path, Set.of("text", "password"));
  }

  @Override
  public ConfigData get(String path, Set<String> keys) {
    try {
      String text = readText(Path.of(URLDecoder.decode(path, UTF_8)));
      Map<String, String> values = new HashMap<>();
      values.put("text", text);
      values.put("password", escapeForJaas(text.lines().findFirst().orElse("")));
      if (keys.contains(PASSWORD_PROPERTY)) {
        Properties properties = new Properties();
        properties.load(new StringReader(text));
        values.put(PASSWORD_PROPERTY, escapeForJaas(properties.getProperty(PASSWORD_PROPERTY, "")));
      }
      return new ConfigData(values);
    } catch (IOException error) {
      throw new UncheckedIOException(
          "cannot read " + path + ": give it to every TaskManager", error);
    }
  }

  @Override
  public void configure(Map<String, ?> unused) {}

  @Override
  public void close() {}
}
