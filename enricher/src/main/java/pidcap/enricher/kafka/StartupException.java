package pidcap.enricher.kafka;

/**
 * An error that prevents the job from starting. The message is one line with the cause and the
 * remedy.
 */
public final class StartupException extends Exception {
  private static final long serialVersionUID = 1;

  StartupException(String message) {
    super(message);
  }
}
