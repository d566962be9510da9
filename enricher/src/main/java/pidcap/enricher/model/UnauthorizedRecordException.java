package pidcap.enricher.model;

/**
 * Rejects a Kafka record that {@code pidcap.hosts} does not authorize. The message is stored as the
 * reason.
 */
public final class UnauthorizedRecordException extends Exception {
  private static final long serialVersionUID = 1;

  public UnauthorizedRecordException(String host, String reason) {
    super("it claims to be from " + host + ", " + reason);
  }
}
