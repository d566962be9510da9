package pidcap.enricher;

import java.io.IOException;
import java.nio.file.Path;
import java.time.Duration;
import java.util.HashMap;
import java.util.Map;
import java.util.Properties;
import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.api.connector.source.Source;
import org.apache.flink.configuration.CheckpointingOptions;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.PipelineOptions;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import picocli.CommandLine;
import picocli.CommandLine.ArgGroup;
import picocli.CommandLine.Command;
import picocli.CommandLine.Mixin;
import picocli.CommandLine.Option;
import picocli.CommandLine.ParameterException;
import pidcap.enricher.analysis.AnalysisOptions;
import pidcap.enricher.join.InputRecord;
import pidcap.enricher.join.JoinOperator;
import pidcap.enricher.kafka.HostsTopic;
import pidcap.enricher.kafka.KafkaConnectors;
import pidcap.enricher.kafka.KafkaOptions;
import pidcap.enricher.kafka.Preflight;
import pidcap.enricher.kafka.StartupException;
import pidcap.enricher.model.OutputRecord;
import pidcap.enricher.model.Topics;

/**
 * The entry point of the Flink job. {@code flink run} submits the job to a cluster; {@code java}
 * runs it embedded.
 */
@Command(
    name = "pidcap-enricher",
    description =
        "Joins packets and process events, and publishes who sent or received each packet.")
public final class Enricher {
  /** The prefix by which deploy/stack and {@code pidcap replay} find a startup error. */
  static final String ERROR_PREFIX = "pidcap-enricher: ";

  private static final Duration CHECKPOINT_PERIOD = Duration.ofSeconds(5);

  /**
   * The interval at which the sources compare watermarks. A backlog advances by at most the allowed
   * drift in each interval.
   */
  private static final Duration ALIGNMENT_PERIOD = Duration.ofMillis(200);

  private static final Duration REPLAY_ALIGNMENT_PERIOD = Duration.ofMillis(20);

  @Mixin private KafkaOptions kafkaOptions = new KafkaOptions();
  @Mixin private AnalysisOptions analysisOptions = new AnalysisOptions();

  @Option(
      names = "--checkpoints",
      paramLabel = "DIR",
      description = "Keep checkpoints in this directory, and resume from the newest")
  private Path checkpointDirectory;

  @Option(names = "-D", paramLabel = "KEY=VALUE", description = "A Flink setting; may be repeated")
  private Map<String, String> flinkSettings = new HashMap<>();

  @ArgGroup(exclusive = false)
  private ReplayOptions replayOptions;

  @Option(
      names = {"-h", "--help"},
      usageHelp = true,
      description = "Print help")
  private boolean isHelpRequested;

  public static void main(String[] arguments) throws Exception {
    Enricher enricher = new Enricher();
    StreamExecutionEnvironment environment;
    try {
      CommandLine commandLine = new CommandLine(enricher);
      commandLine.parseArgs(arguments);
      if (enricher.isHelpRequested) {
        commandLine.usage(System.out);
        return;
      }
      environment = enricher.buildEnvironment();
    } catch (ParameterException | IOException | StartupException error) {
      String remedy = error instanceof StartupException ? "" : ": see --help";
      System.err.println(
          ERROR_PREFIX + (error instanceof IOException ? error : error.getMessage()) + remedy);
      System.exit(error instanceof StartupException ? 1 : 2);
      return;
    }
    environment.execute("pidcap-enricher");
  }

  private StreamExecutionEnvironment buildEnvironment()
      throws IOException, StartupException, InterruptedException {
    Properties clientProperties = kafkaOptions.buildClientProperties();
    HostsTopic hostsTopic = Preflight.checkCluster(clientProperties, replayOptions == null);

    Configuration flinkConfiguration = new Configuration();
    flinkConfiguration.set(PipelineOptions.GENERIC_TYPES, false);
    flinkConfiguration.set(PipelineOptions.OBJECT_REUSE, true);
    flinkConfiguration.set(PipelineOptions.AUTO_WATERMARK_INTERVAL, getAlignmentPeriod());
    if (checkpointDirectory != null) {
      Checkpoints.configureRecovery(checkpointDirectory, flinkConfiguration);
    }
    flinkSettings.forEach(flinkConfiguration::setString);
    StreamExecutionEnvironment environment =
        StreamExecutionEnvironment.getExecutionEnvironment(flinkConfiguration);
    if (replayOptions == null && !environment.getCheckpointConfig().isCheckpointingEnabled()) {
      environment.enableCheckpointing(CHECKPOINT_PERIOD.toMillis());
    }

    addOperators(environment, hostsTopic);
    return environment;
  }

  /** Adds the sources, the join and the sinks. Checkpoints refer to them by their uids. */
  void addOperators(StreamExecutionEnvironment environment, HostsTopic hostsTopic) {
    analysisOptions.hasCheckpointDirectory =
        environment.getConfiguration().get(CheckpointingOptions.CHECKPOINTS_DIRECTORY) != null;
    analysisOptions.isPublishingEnabled = replayOptions == null;
    DataStream<OutputRecord> outputs =
        addSource(environment, Topics.PACKETS, hostsTopic)
            .connect(addSource(environment, Topics.PROCESSES, hostsTopic))
            .keyBy(InputRecord::runKey, InputRecord::runKey)
            .transform(
                "attribute-packets",
                TypeInformation.of(OutputRecord.class),
                new JoinOperator(
                    replayOptions == null ? null : System.currentTimeMillis(), analysisOptions))
            .uid("attribute-packets");
    outputs
        .filter(output -> !Topics.isAnalysisTopic(output.topic()))
        .name("evidence")
        .uid("evidence")
        .sinkTo(
            replayOptions == null
                ? KafkaConnectors.createEvidenceSink(hostsTopic)
                : new ReplayOptions.StdoutSink())
        .name(Topics.ATTRIBUTIONS)
        .uid(Topics.ATTRIBUTIONS);
    if (analysisOptions.isPublishingEnabled && analysisOptions.isConnectionLogEnabled()) {
      outputs
          .sinkTo(
              KafkaConnectors.createBestEffortSink(
                  Topics.CONNECTIONS, hostsTopic.clientProperties()))
          .name(Topics.CONNECTIONS)
          .uid(Topics.CONNECTIONS);
    }
    if (analysisOptions.isPublishingEnabled && analysisOptions.isDetectionEnabled) {
      outputs
          .sinkTo(
              KafkaConnectors.createBestEffortSink(Topics.ALERTS, hostsTopic.clientProperties()))
          .name(Topics.ALERTS)
          .uid(Topics.ALERTS);
    }
  }

  private Duration getAlignmentPeriod() {
    return replayOptions == null ? ALIGNMENT_PERIOD : REPLAY_ALIGNMENT_PERIOD;
  }

  private DataStream<InputRecord> addSource(
      StreamExecutionEnvironment environment, String topic, HostsTopic hostsTopic) {
    Source<InputRecord, ?, ?> source =
        replayOptions == null
            ? KafkaConnectors.createSource(topic, hostsTopic, analysisOptions)
            : replayOptions.createSource(topic, hostsTopic, analysisOptions);
    return environment
        .fromSource(
            source,
            KafkaConnectors.createAlignmentStrategy(getAlignmentPeriod()),
            topic,
            TypeInformation.of(InputRecord.class))
        .uid(topic);
  }
}
