package pidcap.enricher.model;

/** Rejects a Kafka record that cannot be decoded. The message is stored as the reason. */
public final class MalformedRecordException extends Exception {
  private static final long serialVersionUID = 1;

  public MalformedRecordException(String reason) {
    super(reason);
  }
}
