package pidcap.enricher.kafka;

import java.io.IOException;
import java.io.StringReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import java.util.Properties;
import picocli.CommandLine.Option;

/**
 * Command-line options for connecting to Kafka. The TLS and credential options match those of the
 * Rust programs.
 */
public final class KafkaOptions {
  @Option(
      names = {"-b", "--brokers"},
      required = true,
      paramLabel = "HOST:PORT",
      description = "Kafka brokers, separated by commas")
  private String brokers;

  @Option(
      names = "-X",
      paramLabel = "KEY=VALUE",
      description = "A property for Kafka's Java client; may be repeated")
  private Map<String, String> properties = new HashMap<>();

  @Option(
      names = {"-F", "--kafka-config"},
      paramLabel = "FILE",
      description =
          "A file of such properties, or a login that pidcap-stack wrote; -X overrides it")
  private Path configFile;

  @Option(
      names = "--tls",
      description =
          "Use TLS, and trust Java's certificate authorities; the next five options imply TLS")
  private boolean useTls;

  @Option(
      names = "--tls-ca",
      paramLabel = "FILE",
      description = "Trust only the certificate authorities in this PEM file")
  private Path caFile;

  @Option(names = "--tls-cert", paramLabel = "FILE", description = "A client certificate, in PEM")
  private Path certificateFile;

  @Option(
      names = "--tls-key",
      paramLabel = "FILE",
      description = "The certificate's private key, in PKCS #8 PEM")
  private Path keyFile;

  @Option(names = "--user", paramLabel = "NAME", description = "Log in with SCRAM-SHA-512")
  private String user;

  @Option(
      names = "--password-file",
      paramLabel = "FILE",
      description = "A file whose first line is that user's password")
  private Path passwordFile;

  private static Path requireReadableFile(Path file, String option) throws StartupException {
    if (file == null || !Files.isReadable(file) || Files.isDirectory(file)) {
      throw new StartupException(
          (file == null ? option + " is missing" : "cannot read " + file)
              + ": give "
              + option
              + " a file that this user can read");
    }
    return file.toAbsolutePath();
  }

  private void configureSecurity(Properties clientProperties) throws StartupException {
    boolean usesSasl = user != null || passwordFile != null;
    boolean hasCertificate = certificateFile != null || keyFile != null;
    if (useTls || caFile != null || hasCertificate || usesSasl) {
      clientProperties.put("security.protocol", usesSasl ? "SASL_SSL" : "SSL");
      SecretFileProvider.registerProvider(clientProperties);
    }
    if (caFile != null) {
      setAuthorities(
          clientProperties,
          SecretFileProvider.referToText(requireReadableFile(caFile, "--tls-ca")));
    }
    if (hasCertificate) {
      clientProperties.put("ssl.keystore.type", "PEM");
      clientProperties.put(
          "ssl.keystore.certificate.chain",
          SecretFileProvider.referToText(requireReadableFile(certificateFile, "--tls-cert")));
      clientProperties.put(
          "ssl.keystore.key",
          SecretFileProvider.referToText(requireReadableFile(keyFile, "--tls-key")));
    }
    if (usesSasl) {
      if (user == null) {
        throw new StartupException("--password-file requires a user name: add --user");
      }
      clientProperties.put("sasl.mechanism", "SCRAM-SHA-512");
      setLogin(
          clientProperties,
          user,
          SecretFileProvider.referToPassword(requireReadableFile(passwordFile, "--password-file")));
    }
  }

  private static void setLogin(
      Properties clientProperties, String userName, String escapedPassword) {
    String module =
        "PLAIN".equals(clientProperties.get("sasl.mechanism"))
            ? "plain.PlainLoginModule"
            : "scram.ScramLoginModule";
    clientProperties.put(
        "sasl.jaas.config",
        "org.apache.kafka.common.security.%s required username=\"%s\" password=\"%s\";"
            .formatted(module, SecretFileProvider.escapeForJaas(userName), escapedPassword));
  }

  private static void setAuthorities(Properties clientProperties, String pem) {
    clientProperties.put("ssl.truststore.type", "PEM");
    clientProperties.put("ssl.truststore.certificates", pem);
  }

  /**
   * Translates librdkafka's login properties to the Java client's, so that one file serves all of
   * pidcap's clients.
   */
  private static void translateLogin(Properties clientProperties, Path file) {
    Object userName = clientProperties.remove("sasl.username");
    if (clientProperties.remove("sasl.password") != null && userName != null) {
      SecretFileProvider.registerProvider(clientProperties);
      setLogin(
          clientProperties, userName.toString(), SecretFileProvider.referToPasswordProperty(file));
    }
    if (clientProperties.remove("ssl.ca.pem") instanceof String pem) {
      setAuthorities(clientProperties, pem);
    }
  }

  public Properties buildClientProperties() throws StartupException, IOException {
    Properties clientProperties = new Properties();
    configureSecurity(clientProperties);
    if (configFile != null) {
      clientProperties.load(
          new StringReader(SecretFileProvider.readText(requireReadableFile(configFile, "-F"))));
      translateLogin(clientProperties, configFile);
    }
    clientProperties.putAll(properties);
    clientProperties.put("bootstrap.servers", brokers);
    return clientProperties;
  }
}
