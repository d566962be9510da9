package pidcap.enricher.analysis;

import java.io.Serializable;
import picocli.CommandLine.Option;

/** Options for the analysis: the connection log and the covert-channel detector. */
public final class AnalysisOptions implements Serializable {
  private static final long serialVersionUID = 1;

  @Option(
      names = "--no-connection-log",
      description = "Keep no connection log, in pidcap.connections or in the archive")
  public boolean isConnectionLogDisabled;

  @Option(
      names = "--detect",
      description = "Look for covert channels in packet headers, and publish them to pidcap.alerts")
  public boolean isDetectionEnabled;

  /** False in a replay, which writes the archive's connection log but publishes to no topic. */
  public boolean isPublishingEnabled = true;

  /** False if checkpoints are kept in memory, where one of over 5 MB fails the job. */
  public boolean hasCheckpointDirectory = true;

  /** The fraction of each JVM's heap that the analyses of all its runs may use. */
  double heapFraction = 0.25;

  public long getHeapBytesMax() {
    return (long) (heapFraction * Runtime.getRuntime().maxMemory());
  }

  public boolean isConnectionLogEnabled() {
    return !isConnectionLogDisabled;
  }

  public boolean isEnabled() {
    return isConnectionLogEnabled() || isDetectionEnabled;
  }
}
