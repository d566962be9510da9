package pidcap.enricher.model;

/**
 * A record to publish to Kafka.
 *
 * @param host the record's key
 * @param partition null to choose the partition by key
 */
@SuppressWarnings("ArrayRecordComponent") // Never compared, and Flink serializes arrays best.
public record OutputRecord(String topic, String host, Integer partition, byte[] value) {}
