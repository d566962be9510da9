package pidcap.enricher.analysis;

import java.util.ArrayList;
import java.util.List;
import pidcap.enricher.model.OutputRecord;
import pidcap.enricher.model.Topics;
import pidcap.state.StoredRateLimits;
import pidcap.v1.Connection;
import pidcap.v1.ConnectionLog;
import pidcap.v1.Header;

/**
 * Collects the analysis results of one batch: connection records for the archive, and JSON records
 * for the connection and alert topics.
 */
final class BatchReport {
  /**
   * One run's limits, in records per second. Unanswered connections have their own limit, so that a
   * flood or scan cannot displace other records.
   */
  static final class RateLimits {

    final TokenBucket answered = new TokenBucket(10_000);
    final TokenBucket newDomain = new TokenBucket(10_000);
    final TokenBucket unanswered = new TokenBucket(1000);
    final TokenBucket alerts = new TokenBucket(10);

    void restoreState(StoredRateLimits stored) {
      answered.emptyAtNs = stored.getAnsweredEmptyAtNs();
      newDomain.emptyAtNs = stored.getDomainEmptyAtNs();
      unanswered.emptyAtNs = stored.getUnansweredEmptyAtNs();
      alerts.emptyAtNs = stored.getAlertsEmptyAtNs();
    }

    StoredRateLimits encodeState() {
      return StoredRateLimits.newBuilder()
          .setAnsweredEmptyAtNs(answered.emptyAtNs)
          .setDomainEmptyAtNs(newDomain.emptyAtNs)
          .setUnansweredEmptyAtNs(unanswered.emptyAtNs)
          .setAlertsEmptyAtNs(alerts.emptyAtNs)
          .build();
    }
  }

  /** The limit of one batch's connection log, which shares a Kafka record with the attribution. */
  private static final int LOG_BYTES_MAX = 4 << 20;

  private final Header header;
  private final long clockOffsetNs;
  private final AnalysisOptions options;
  private final RateLimits rateLimits;
  private final EcsEncoder encoder;
  private int logBytes;
  private int omittedAlertCount;

  final ConnectionLog.Builder connectionLog = ConnectionLog.newBuilder();
  final List<OutputRecord> outputs = new ArrayList<>();

  BatchReport(Header header, long clockOffsetNs, AnalysisOptions options, RateLimits rateLimits) {
    this.header = header;
    this.clockOffsetNs = clockOffsetNs;
    this.options = options;
    this.rateLimits = rateLimits;
    encoder = new EcsEncoder(header, clockOffsetNs);
  }

  boolean isDetectionEnabled() {
    return options.isDetectionEnabled && options.isPublishingEnabled;
  }

  void countOmitted(long recordCount) {
    connectionLog.setOmitted(connectionLog.getOmitted() + recordCount);
  }

  private boolean tryAdmitRecord(TokenBucket rateLimit, long nowNs) {
    boolean isAdmitted = options.isConnectionLogEnabled() && rateLimit.tryAcquire(nowNs);
    countOmitted(isAdmitted ? 0 : 1);
    return isAdmitted;
  }

  private boolean tryAdmitRecord(TrackedConnection connection, long nowNs) {
    return tryAdmitRecord(
        connection.isAnswered() ? rateLimits.answered : rateLimits.unanswered, nowNs);
  }

  /**
   * Adds a connection record to the archive's log, and publishes one JSON record for each owner.
   */
  void reportConnection(
      TrackedConnection connection, List<ProcessTraffic> trafficByOwner, long nowNs) {
    if (tryAdmitRecord(connection, nowNs)) {
      Connection record = connection.buildRecord(nowNs);
      archiveRecord(record);
      publishTraffic(connection, record, trafficByOwner);
    }
  }

  void archiveConnection(TrackedConnection connection, long nowNs) {
    if (tryAdmitRecord(rateLimits.newDomain, nowNs)) {
      archiveRecord(connection.buildRecord(nowNs));
    }
  }

  void publishTraffic(
      TrackedConnection connection, List<ProcessTraffic> trafficByOwner, long nowNs) {
    if (!trafficByOwner.isEmpty() && tryAdmitRecord(connection, nowNs)) {
      publishTraffic(connection, connection.buildRecord(nowNs), trafficByOwner);
    }
  }

  /**
   * Publishes the final record of {@code traffic}, which is being removed from a connection that
   * stays open.
   */
  void publishFinalTraffic(TrackedConnection connection, ProcessTraffic traffic, long nowNs) {
    if (tryAdmitRecord(connection, nowNs)) {
      publishTraffic(
          connection,
          connection.buildRecord(nowNs).toBuilder().setFinal(true).build(),
          List.of(traffic));
    }
  }

  private void archiveRecord(Connection record) {
    logBytes += record.getSerializedSize();
    if (logBytes > LOG_BYTES_MAX) {
      countOmitted(1);
    } else {
      connectionLog.addConnections(record);
    }
  }

  private void publishTraffic(
      TrackedConnection connection, Connection record, List<ProcessTraffic> trafficByOwner) {
    for (ProcessTraffic traffic : trafficByOwner) {
      traffic.recordCount++;
      traffic.hasUnreportedPackets = false;
      if (options.isPublishingEnabled) {
        addOutput(Topics.CONNECTIONS, encoder.encodeConnection(connection, record, traffic));
      }
    }
  }

  void publishAlert(CovertChannelDetector.Alert alert, long nowNs) {
    if (rateLimits.alerts.tryAcquire(nowNs)) {
      addOutput(Topics.ALERTS, encoder.encodeAlert(alert, nowNs + clockOffsetNs));
    } else {
      omittedAlertCount++;
    }
  }

  void publishOmissions() {
    if (options.isConnectionLogEnabled()
        && options.isPublishingEnabled
        && connectionLog.getOmitted() > 0) {
      addOutput(
          Topics.CONNECTIONS,
          encoder.encodeOmission(Topics.CONNECTIONS, connectionLog.getOmitted()));
    }
    if (omittedAlertCount > 0) {
      addOutput(Topics.ALERTS, encoder.encodeOmission(Topics.ALERTS, omittedAlertCount));
    }
  }

  private void addOutput(String topic, byte[] json) {
    outputs.add(new OutputRecord(topic, header.getHost(), null, json));
  }
}
