/** Kafka sources and sinks, their configuration, and access to the hosts topic. */
package pidcap.enricher.kafka;
