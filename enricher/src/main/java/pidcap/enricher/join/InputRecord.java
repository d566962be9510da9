package pidcap.enricher.join;

import com.google.protobuf.ByteString;
import com.google.protobuf.CodedInputStream;
import com.google.protobuf.Parser;
import com.google.protobuf.UnsafeByteOperations;
import java.io.IOException;
import java.util.regex.Pattern;
import pidcap.enricher.analysis.AnalysisOptions;
import pidcap.enricher.decode.FlowTables;
import pidcap.enricher.decode.PayloadSampler;
import pidcap.enricher.model.MalformedRecordException;
import pidcap.enricher.model.Time;
import pidcap.enricher.model.Topics;
import pidcap.enricher.model.UnauthorizedRecordException;
import pidcap.state.FlowTable;
import pidcap.v1.Attribution;
import pidcap.v1.Fact;
import pidcap.v1.Header;
import pidcap.v1.PacketBatch;
import pidcap.v1.Position;
import pidcap.v1.Process;
import pidcap.v1.ProcessBatch;
import pidcap.v1.Rejection;
import pidcap.v1.Versioned;

/**
 * A validated source record on its way to the join, without most of its packet bytes. Flink
 * serializes the components in the order of their names, so a rename must keep that order.
 *
 * @param runKey the host and run, or for a rejected record a slash and its partition
 * @param signed whether an enrolled key signed the record
 * @param value a flow table or a process batch; for a rejected record, the attribution that reports
 *     it
 * @param applicationSamples the packed payload samples of {@link PayloadSampler}
 */
@SuppressWarnings("ArrayRecordComponent") // Never compared, and Flink serializes arrays best.
public record InputRecord(
    String runKey, int partition, boolean signed, byte[] value, byte[] applicationSamples) {
  /**
   * The key prefix of rejected records. Host names are not empty, so no run's key begins with it.
   */
  private static final String REJECTED_PREFIX = "/";

  private static final Pattern HOST_NAME = Pattern.compile("[A-Za-z0-9][A-Za-z0-9._-]{0,199}");
  private static final byte[] NO_SAMPLES = {};

  /**
   * The limit on a process's name, container and pod together; above what a probe sends. An
   * attribution never omits these, and must fit in a Kafka record.
   */
  private static final int PROCESS_NAME_BYTES_MAX = 512;

  /**
   * Decides whether a host may have written a record, and returns the enrolled key that signed it,
   * or an empty key.
   */
  public interface Authorizer {
    ByteString authorizeRecord(String host, boolean isTimeoutMarker)
        throws UnauthorizedRecordException;
  }

  /** Wraps {@code value} without copying. A tombstone's null value becomes empty. */
  public static ByteString wrapBytes(byte[] value) {
    return value == null ? ByteString.EMPTY : UnsafeByteOperations.unsafeWrap(value);
  }

  /**
   * Returns whether the record was rejected. In an unaligned checkpoint of release 0.4.0, such a
   * record has an empty key.
   */
  boolean isRejected() {
    return runKey.isEmpty() || runKey.startsWith(REJECTED_PREFIX);
  }

  /**
   * Validates and converts a Kafka record. A malformed or unauthorized record yields a rejection,
   * not an exception.
   */
  public static InputRecord parseRecord(
      String topic,
      int partition,
      long offset,
      byte[] value,
      Authorizer authorizer,
      RejectionQuota quota,
      AnalysisOptions analysisOptions) {
    Position position = Position.newBuilder().setPartition(partition).setOffset(offset).build();
    ByteString bytes = wrapBytes(value);
    try {
      return topic.equals(Topics.PACKETS)
          ? parsePacketBatch(bytes, position, authorizer, analysisOptions)
          : parseProcessBatch(value, partition, authorizer);
    } catch (MalformedRecordException | UnauthorizedRecordException error) {
      int copiedBytes = Math.min(bytes.size(), quota.acquireBytes(error.getMessage()));
      Rejection.Builder rejection =
          Rejection.newBuilder()
              .setTopic(topic)
              .setPosition(position)
              .setReason(error.getMessage())
              .setUnauthorized(error instanceof UnauthorizedRecordException)
              .setRecord(bytes.substring(0, copiedBytes));
      Attribution.Builder attribution =
          Attribution.newBuilder().setVersion(Topics.VERSION).setRejection(rejection);
      return new InputRecord(
          REJECTED_PREFIX + partition,
          partition,
          false,
          attribution.build().toByteArray(),
          NO_SAMPLES);
    }
  }

  private static InputRecord parsePacketBatch(
      ByteString value, Position position, Authorizer authorizer, AnalysisOptions analysisOptions)
      throws MalformedRecordException, UnauthorizedRecordException {
    PacketBatch batch = decodeVersioned(PacketBatch.parser(), value);
    String runKey = buildRunKey(batch.getHeader());
    ByteString hostKey = authorizer.authorizeRecord(batch.getHeader().getHost(), batch.hasCut());
    PayloadSampler sampler =
        analysisOptions.isEnabled()
            ? new PayloadSampler(batch.getPackets().asReadOnlyByteBuffer())
            : null;
    FlowTable table =
        FlowTables.buildTable(batch, position, sampler).toBuilder().setHostKey(hostKey).build();
    byte[] samples = analysisOptions.isConnectionLogEnabled() ? sampler.packSamples() : NO_SAMPLES;
    return new InputRecord(
        runKey, position.getPartition(), !hostKey.isEmpty(), table.toByteArray(), samples);
  }

  private static InputRecord parseProcessBatch(byte[] value, int partition, Authorizer authorizer)
      throws MalformedRecordException, UnauthorizedRecordException {
    ProcessBatch batch = decodeVersioned(ProcessBatch.parser(), wrapBytes(value));
    String runKey = buildRunKey(batch.getHeader());
    ByteString hostKey = authorizer.authorizeRecord(batch.getHeader().getHost(), batch.hasCut());
    for (Fact event : batch.getFactsList()) {
      checkRecord(Time.isInRange(event.getTimeNs()), "a fact has an impossible time");
      Process process = event.getProcess();
      checkRecord(
          process.getName().size() + process.getContainer().length() + process.getPod().length()
              <= PROCESS_NAME_BYTES_MAX,
          "a process's name is too long");
    }
    return new InputRecord(runKey, partition, !hostKey.isEmpty(), value, NO_SAMPLES);
  }

  /**
   * Decodes {@code value} without copying. Throws if it is malformed or has an unknown format
   * version.
   */
  public static <T> T decodeVersioned(Parser<T> parser, ByteString value)
      throws MalformedRecordException {
    try {
      int version = Versioned.parseFrom(openAliasingStream(value)).getVersion();
      if (version != Topics.VERSION) {
        throw new MalformedRecordException(
            "format version %s is unknown: this release reads version %d; upgrade it"
                .formatted(Integer.toUnsignedString(version), Topics.VERSION));
      }
      return parser.parseFrom(openAliasingStream(value));
    } catch (IOException error) {
      throw new MalformedRecordException("not a pidcap record: " + error.getMessage());
    }
  }

  private static CodedInputStream openAliasingStream(ByteString value) {
    CodedInputStream in = value.newCodedInput();
    in.enableAliasing(true);
    return in;
  }

  private static String buildRunKey(Header header) throws MalformedRecordException {
    checkRecord(HOST_NAME.matcher(header.getHost()).matches(), "its host name is unfit for a path");
    checkRecord(Time.isInRange(header.getCompleteBeforeNs()), "its progress mark is impossible");
    return header.getHost() + "/" + Long.toHexString(header.getRun());
  }

  /** Returns a header with the host and run of {@code runKey}. */
  static Header parseRunKey(String runKey) {
    int slashIndex = runKey.indexOf('/');
    return Header.newBuilder()
        .setHost(runKey.substring(0, slashIndex))
        .setRun(Long.parseUnsignedLong(runKey.substring(slashIndex + 1), 16))
        .build();
  }

  private static void checkRecord(boolean isValid, String reason) throws MalformedRecordException {
    if (!isValid) {
      throw new MalformedRecordException(reason);
    }
  }
}
