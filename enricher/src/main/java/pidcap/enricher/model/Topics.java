package pidcap.enricher.model;

/** The names of the Kafka topics. */
public final class Topics {
  public static final String PACKETS = "pidcap.packets";
  public static final String PROCESSES = "pidcap.processes";
  public static final String ATTRIBUTIONS = "pidcap.attributions";
  public static final String CONNECTIONS = "pidcap.connections";
  public static final String ALERTS = "pidcap.alerts";
  public static final String HOSTS = "pidcap.hosts";

  /** The major version of the records that this job reads and writes. */
  public static final int VERSION = 1;

  private Topics() {}

  /** Returns whether only the analysis writes to {@code topic}. */
  public static boolean isAnalysisTopic(String topic) {
    return topic.equals(CONNECTIONS) || topic.equals(ALERTS);
  }
}
