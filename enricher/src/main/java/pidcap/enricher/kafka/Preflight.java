package pidcap.enricher.kafka;

import static org.apache.kafka.common.acl.AclOperation.READ;
import static org.apache.kafka.common.acl.AclOperation.WRITE;

import java.security.cert.CertificateException;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.Set;
import java.util.concurrent.ExecutionException;
import org.apache.flink.util.ExceptionUtils;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.DescribeTopicsOptions;
import org.apache.kafka.clients.admin.TopicDescription;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.KafkaFuture;
import org.apache.kafka.common.acl.AclOperation;
import org.apache.kafka.common.errors.RetriableException;
import org.apache.kafka.common.errors.SaslAuthenticationException;
import org.apache.kafka.common.errors.SslAuthenticationException;
import org.apache.kafka.common.errors.TopicAuthorizationException;
import org.apache.kafka.common.errors.UnknownTopicOrPartitionException;
import pidcap.enricher.model.Topics;

/**
 * Checks topics, permissions and credentials at startup, so that a misconfiguration gives a
 * one-line error instead of a restart loop. Unreachable brokers are not an error: the job waits for
 * them.
 */
public final class Preflight {
  private static final int TIMEOUT_MS = 10_000;
  private static final List<String> READ_TOPICS =
      List.of(Topics.PACKETS, Topics.PROCESSES, Topics.HOSTS);

  private Preflight() {}

  public static HostsTopic checkCluster(Properties clientProperties, boolean isLive)
      throws StartupException, InterruptedException {
    Map<String, TopicDescription> topics =
        describeTopics(clientProperties, listRequiredOperations(isLive));
    TopicDescription attributions = topics.get(Topics.ATTRIBUTIONS);
    TopicDescription packets = topics.get(Topics.PACKETS);
    if (attributions != null
        && packets != null
        && attributions.partitions().size() < packets.partitions().size()) {
      throw new StartupException(
          "%s has fewer partitions than %s: run pidcap topics"
              .formatted(Topics.ATTRIBUTIONS, Topics.PACKETS));
    }
    TopicDescription hosts = topics.get(Topics.HOSTS);
    HostsTopic hostsTopic =
        new HostsTopic(clientProperties, hosts == null ? null : hosts.topicId().toString(), isLive);
    if (hosts != null) {
      checkRegistry(hostsTopic);
    }
    return hostsTopic;
  }

  private static Map<String, Set<AclOperation>> listRequiredOperations(boolean isLive) {
    // Ordered, so that a cluster without topics is reported by the first one.
    Map<String, Set<AclOperation>> requiredOperations = new LinkedHashMap<>();
    READ_TOPICS.forEach(
        topic -> requiredOperations.put(topic, isLive ? Set.of(READ, WRITE) : Set.of(READ)));
    if (isLive) {
      requiredOperations.put(Topics.ATTRIBUTIONS, Set.of(WRITE));
    }
    return requiredOperations;
  }

  /** Returns the topics that Kafka describes in time. Throws if one is missing or denied. */
  private static Map<String, TopicDescription> describeTopics(
      Properties clientProperties, Map<String, Set<AclOperation>> requiredOperations)
      throws StartupException, InterruptedException {
    Map<String, TopicDescription> topics = new HashMap<>();
    try (Admin admin = Admin.create(clientProperties)) {
      DescribeTopicsOptions options =
          new DescribeTopicsOptions().includeAuthorizedOperations(true).timeoutMs(TIMEOUT_MS);
      Map<String, KafkaFuture<TopicDescription>> descriptions =
          admin.describeTopics(requiredOperations.keySet(), options).topicNameValues();
      for (String topic : requiredOperations.keySet()) {
        try {
          TopicDescription description = descriptions.get(topic).get();
          if (description.authorizedOperations() != null
              && !description.authorizedOperations().containsAll(requiredOperations.get(topic))) {
            throw createAccessError(topic);
          }
          topics.put(topic, description);
        } catch (ExecutionException error) {
          throwIfMisconfigured(topic, error.getCause());
        }
      }
    } catch (KafkaException error) {
      throw new StartupException(
          "cannot make a Kafka client (%s): check --brokers, the --tls options, -X and -F"
              .formatted(getRootCauseMessage(error)));
    }
    return topics;
  }

  private static void checkRegistry(HostsTopic hostsTopic) throws StartupException {
    try (HostKeyRegistryReader reader = new HostKeyRegistryReader(hostsTopic)) {
      if (reader.readToEnd().isIncomplete()) {
        throw new StartupException(HostsTopic.INCOMPLETE_MESSAGE);
      }
    } catch (RetriableException error) {
      // HostKeyRegistryCache repeats the check before any record is authorized.
    }
  }

  private static StartupException createAccessError(String topic) {
    return new StartupException(
        "Kafka denies this user access to " + topic + ": grant the ACLs with pidcap topics");
  }

  private static String getRootCauseMessage(Throwable error) {
    return error.getCause() == null ? error.getMessage() : getRootCauseMessage(error.getCause());
  }

  private static void throwIfMisconfigured(String topic, Throwable cause) throws StartupException {
    if (cause instanceof TopicAuthorizationException) {
      throw createAccessError(topic);
    } else if (cause instanceof UnknownTopicOrPartitionException) {
      throw new StartupException(
          topic.equals(Topics.HOSTS)
              ? HostsTopic.MISSING_MESSAGE
              : "there is no topic " + topic + ": create it with pidcap topics");
    } else if (cause instanceof SaslAuthenticationException) {
      throw new StartupException(
          "the login was refused (%s): check --user and --password-file"
              .formatted(cause.getMessage()));
    } else if (ExceptionUtils.findThrowable(cause, CertificateException.class).isPresent()) {
      throw new StartupException(
          "the broker's certificate is not trusted: give --tls-ca its certificate authority, and --brokers a name that it lists");
    } else if (cause instanceof SslAuthenticationException) {
      throw new StartupException(
          "the broker refused TLS (%s): check --tls-cert and --tls-key"
              .formatted(getRootCauseMessage(cause)));
    }
  }
}
