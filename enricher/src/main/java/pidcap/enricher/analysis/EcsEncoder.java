package pidcap.enricher.analysis;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.core.JsonProcessingException;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.node.ArrayNode;
import com.fasterxml.jackson.databind.node.ObjectNode;
import com.google.protobuf.ByteString;
import java.nio.ByteBuffer;
import java.time.Instant;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.function.Function;
import pidcap.enricher.model.Addresses;
import pidcap.enricher.model.FiveTuple;
import pidcap.enricher.model.Owner;
import pidcap.enricher.model.TextEscaper;
import pidcap.enricher.model.Topics;
import pidcap.v1.Application;
import pidcap.v1.Connection;
import pidcap.v1.DnsRecord;
import pidcap.v1.Header;
import pidcap.v1.Outcome;
import pidcap.v1.Process;
import pidcap.v1.RoundTrip;
import pidcap.v1.Tuple;

/**
 * Encodes one batch's JSON records, with Elastic Common Schema (ECS) field names where they exist.
 */
final class EcsEncoder {
  private static final ObjectMapper JSON = new ObjectMapper();
  private static final String VERSION = "8.11.0";
  private static final int ID_BYTES = 16;
  private static final Map<Integer, String> TRANSPORTS =
      Map.of(
          FiveTuple.ICMP,
          "icmp",
          FiveTuple.TCP,
          "tcp",
          FiveTuple.UDP,
          "udp",
          FiveTuple.ICMPV6,
          "ipv6-icmp",
          FiveTuple.SCTP,
          "sctp");

  private final Header header;
  private final long clockOffsetNs;
  private final Map<Long, JsonNode> processNodes = new HashMap<>();

  EcsEncoder(Header header, long clockOffsetNs) {
    this.header = header;
    this.clockOffsetNs = clockOffsetNs;
  }

  private static String formatTime(long utcNs) {
    return Instant.ofEpochSecond(0, utcNs).toString();
  }

  /** Formats a protobuf enum value as PCAPNG comments do: REASON_NO_SOCKET becomes "no-socket". */
  private static String formatEnum(Enum<?> value) {
    return value
        .name()
        .substring(value.name().indexOf('_') + 1)
        .replace('_', '-')
        .toLowerCase(Locale.ROOT);
  }

  /**
   * Returns a hash of the host, the run and {@code parts}, which is the same each time that the run
   * is processed.
   */
  private String computeId(Object... parts) {
    StringBuilder text = new StringBuilder(header.getHost()).append('/').append(header.getRun());
    for (Object part : parts) {
      text.append('/').append(part);
    }
    return HexFormat.of()
        .formatHex(
            Addresses.computeSha1(ByteBuffer.wrap(text.toString().getBytes(UTF_8))), 0, ID_BYTES);
  }

  private ObjectNode createRecord(long utcNs, String id, String kind, String topic, String action) {
    ObjectNode record = JSON.createObjectNode().put("@timestamp", formatTime(utcNs));
    record.putObject("ecs").put("version", VERSION);
    record.putObject("host").put("name", header.getHost());
    ObjectNode event =
        record
            .putObject("event")
            .put("id", id)
            .put("kind", kind)
            .put("dataset", topic)
            .put("action", action);
    event.putArray("category").add(kind.equals("alert") ? "intrusion_detection" : "network");
    return record;
  }

  private static byte[] serializeRecord(ObjectNode record) {
    try {
      return JSON.writeValueAsBytes(record);
    } catch (JsonProcessingException error) {
      throw new IllegalStateException("cannot serialize a JSON tree", error);
    }
  }

  private static void addEndpoints(ObjectNode record, Tuple tuple, boolean hasPorts) {
    ObjectNode source =
        record
            .putObject("source")
            .put("ip", Addresses.formatAddress(tuple.getSource().toByteArray()));
    ObjectNode destination =
        record
            .putObject("destination")
            .put("ip", Addresses.formatAddress(tuple.getDestination().toByteArray()));
    ObjectNode network =
        record.putObject("network").put("type", tuple.getSource().size() == 4 ? "ipv4" : "ipv6");
    network.put("iana_number", Integer.toString(tuple.getProtocol()));
    putIfNotEmpty(network, "transport", TRANSPORTS.get(tuple.getProtocol()));
    putIfNotEmpty(network, "community_id", hasPorts ? Addresses.computeCommunityId(tuple) : null);
    if (hasPorts
        && (tuple.getProtocol() == FiveTuple.TCP || tuple.getProtocol() == FiveTuple.UDP)) {
      source.put("port", tuple.getSourcePort());
      destination.put("port", tuple.getDestinationPort());
    }
  }

  private static void putIfNotEmpty(ObjectNode node, String name, String value) {
    if (value != null && !value.isEmpty()) {
      node.put(name, value);
    }
  }

  /**
   * Returns the ECS process object. Arguments are omitted, because they may hold an unmasked
   * password.
   */
  private JsonNode describeProcess(Process process) {
    ObjectNode node =
        JSON.createObjectNode()
            .put("pid", Integer.toUnsignedLong(process.getPid()))
            .put("name", TextEscaper.escapeBytes(process.getName()));
    putIfNotEmpty(node, "executable", TextEscaper.escapeBytes(process.getExecutable()));
    node.put("start", formatTime(process.getStartNs() + clockOffsetNs))
        .put("entity_id", computeId(process.getPid(), process.getStartNs()));
    node.putObject("parent").put("pid", Integer.toUnsignedLong(process.getParentPid()));
    return node;
  }

  private void addProcess(ObjectNode record, Owner owner) {
    if (!owner.hasProcess()) {
      record.withObjectProperty("pidcap").put("none", formatEnum(owner.reason()));
      return;
    }
    Process process = owner.process();
    record.set(
        "process",
        processNodes.computeIfAbsent(process.getId(), unused -> describeProcess(process)));
    record.putObject("user").put("id", Integer.toUnsignedString(owner.uid()));
    if (!process.getContainer().isEmpty()) {
      record.putObject("container").put("id", TextEscaper.escapeBytes(process.getContainerBytes()));
    }
  }

  byte[] encodeConnection(
      TrackedConnection tracked, Connection connection, ProcessTraffic traffic) {
    Owner owner = traffic.owner;
    String id =
        computeId(
            tracked.firstNs,
            tracked.tuple.formatKey(),
            traffic.side,
            owner.hasProcess() ? owner.process().getId() : 0,
            owner.uid(),
            traffic.firstUtcNs);
    ObjectNode record =
        createRecord(
            traffic.lastUtcNs,
            id + "-" + traffic.recordCount,
            "event",
            Topics.CONNECTIONS,
            "network_flow");
    addEventFields(record, connection, traffic);
    addEndpoints(record, connection.getTuple(), true);
    addTrafficFields(record, traffic);
    ObjectNode pidcapFields = record.putObject("pidcap").put("connection_id", id);
    addTransportFields(pidcapFields, connection, tracked.tcp != null);
    addProcess(record, owner);
    addApplication(record, connection.getApplication());
    return serializeRecord(record);
  }

  private static void addEventFields(
      ObjectNode record, Connection connection, ProcessTraffic traffic) {
    ObjectNode event =
        record
            .withObjectProperty("event")
            .put("start", formatTime(traffic.firstUtcNs))
            .put("end", formatTime(traffic.lastUtcNs));
    event
        .put("duration", traffic.lastUtcNs - traffic.firstUtcNs)
        .put("sequence", traffic.recordCount);
    event.putArray("type").add("connection").add(connection.getFinal() ? "end" : "info");
    event.put(
        "outcome",
        switch (connection.getOutcome()) {
          case OUTCOME_ESTABLISHED, OUTCOME_ANSWERED -> "success";
          case OUTCOME_REFUSED, OUTCOME_TIMED_OUT, OUTCOME_ABORTED -> "failure";
          default -> "unknown";
        });
  }

  private static void addTrafficFields(ObjectNode record, ProcessTraffic traffic) {
    record
        .withObjectProperty("source")
        .put("packets", traffic.packetCounts[0])
        .put("bytes", traffic.byteCounts[0]);
    record
        .withObjectProperty("destination")
        .put("packets", traffic.packetCounts[1])
        .put("bytes", traffic.byteCounts[1]);
    ObjectNode network = record.withObjectProperty("network");
    network
        .put("packets", traffic.packetCounts[0] + traffic.packetCounts[1])
        .put("bytes", traffic.byteCounts[0] + traffic.byteCounts[1]);
    network.put(
        "direction",
        traffic.side == ProcessTraffic.NO_SIDE
            ? "unknown"
            : traffic.side == 0 ? "egress" : "ingress");
  }

  private static void addTransportFields(
      ObjectNode pidcapFields, Connection connection, boolean isTcp) {
    Outcome outcome = connection.getOutcome();
    pidcapFields.put("final", connection.getFinal());
    pidcapFields.put(
        "outcome", outcome == Outcome.OUTCOME_UNSPECIFIED ? "unknown" : formatEnum(outcome));
    if (isTcp) {
      pidcapFields
          .put("retransmissions", connection.getRetransmissions())
          .put("reordered", connection.getReordered());
    }
    if (connection.hasRoundTrip()) {
      RoundTrip roundTrip = connection.getRoundTrip();
      ObjectNode roundTripFields =
          pidcapFields
              .putObject("rtt")
              .put("min", roundTrip.getMinNs())
              .put("mean", roundTrip.getMeanNs());
      roundTripFields.put("jitter", roundTrip.getJitterNs()).put("samples", roundTrip.getSamples());
    }
  }

  private static void addApplication(ObjectNode record, Application application) {
    putIfNotEmpty(record.withObjectProperty("network"), "protocol", application.getProtocol());
    ByteString name = application.getServerName();
    if (!name.isEmpty()) {
      record.withObjectProperty("destination").put("domain", TextEscaper.escapeBytes(name));
      boolean isTls = application.getHttpMethod().isEmpty();
      record
          .withObject(isTls ? "/tls/client" : "/url")
          .put(isTls ? "server_name" : "domain", TextEscaper.escapeBytes(name));
    }
    int minorVersion = application.getTlsVersion() - 0x301;
    if (minorVersion >= -1 && minorVersion <= 3) {
      record
          .withObjectProperty("tls")
          .put("version", minorVersion < 0 ? "3.0" : "1." + minorVersion)
          .put("version_protocol", minorVersion < 0 ? "ssl" : "tls");
    }
    if (!application.getHttpMethod().isEmpty()) {
      record.withObject("/http/request").put("method", application.getHttpMethod());
    }
    if (application.getHttpStatus() != 0) {
      record.withObject("/http/response").put("status_code", application.getHttpStatus());
    }
    if (!application.getClientBanner().isEmpty()) {
      record
          .withObject("/pidcap/banner")
          .put("client", TextEscaper.escapeBytes(application.getClientBanner()));
    }
    if (!application.getServerBanner().isEmpty()) {
      record
          .withObject("/pidcap/banner")
          .put("server", TextEscaper.escapeBytes(application.getServerBanner()));
    }
    if (application.getDnsQuestionsCount() > 0) {
      addDns(record.putObject("dns"), application);
    }
  }

  private static void addDns(ObjectNode dns, Application application) {
    ObjectNode question = dns.putObject("question");
    question.set("name", buildScalarOrArray(application.getDnsQuestionsList(), DnsRecord::getName));
    question.set("type", buildScalarOrArray(application.getDnsQuestionsList(), DnsRecord::getType));
    putIfNotEmpty(dns, "response_code", application.getDnsResponseCode());
    for (DnsRecord answer : application.getDnsAnswersList()) {
      ObjectNode node =
          dns.withArrayProperty("answers")
              .addObject()
              .put("name", answer.getName())
              .put("type", answer.getType());
      putIfNotEmpty(node, "data", answer.getData());
      if (answer.getType().equals("A") || answer.getType().equals("AAAA")) {
        dns.withArrayProperty("resolved_ip").add(answer.getData());
      }
    }
  }

  private static JsonNode buildScalarOrArray(
      List<DnsRecord> records, Function<DnsRecord, String> field) {
    ArrayNode values = JSON.createArrayNode();
    records.stream().map(field).distinct().forEach(values::add);
    return values.size() == 1 ? values.get(0) : values;
  }

  byte[] encodeOmission(String topic, long omittedCount) {
    long utcNs = header.getCompleteBeforeNs() + clockOffsetNs;
    ObjectNode record =
        createRecord(
            utcNs,
            computeId(header.getSequence(), topic),
            "pipeline_error",
            topic,
            "records_omitted");
    record.putObject("pidcap").put("omitted", omittedCount);
    return serializeRecord(record);
  }

  byte[] encodeAlert(CovertChannelDetector.Alert alert, long utcNs) {
    Process process = alert.sender().process();
    String field = alert.field().getNameFor(alert.tuple());
    ObjectNode record =
        createRecord(
            utcNs,
            computeId(alert.sinceNs(), alert.tuple().formatKey(), process.getId(), field),
            "alert",
            Topics.ALERTS,
            "covert_channel");
    record.put("message", "a process varies %s as no ordinary program does".formatted(field));
    addEndpoints(record, alert.tuple().toProto(), !alert.spansFlows());
    addProcess(record, alert.sender());
    record
        .putObject("pidcap")
        .put("field", field)
        .put("packets", alert.packetCount())
        .put("query", buildAlertQuery(record, alert));
    return serializeRecord(record);
  }

  /** Returns the search query for the packets of {@code alert}, from the fields of its record. */
  private String buildAlertQuery(ObjectNode record, CovertChannelDetector.Alert alert) {
    JsonNode communityId = record.at("/network/community_id");
    String packetFilter =
        communityId.isMissingNode()
            ? "host %s and ip proto %d"
                .formatted(record.at("/destination/ip").asText(), alert.tuple().protocol())
            : "community-id " + communityId.asText();
    return "machine \"%s\" and pid %s@%s and %s and after %s"
        .formatted(
            header.getHost(),
            record.at("/process/pid"),
            record.at("/process/start").asText(),
            packetFilter,
            formatTime(alert.sinceNs() + clockOffsetNs));
  }
}
