/* Recognises Kafka traffic, on which a probe must not feed. */
#pragma once

#include "headers.h"

#define CONNECTIONS_MAX 4096

/* Nonzero for each port that a broker, the stack or their tunnels have used. Other packets skip all lookups.
 */
__u8 back_end_ports[1 << 16];

/* The probe's own connections, by tuple. */
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, CONNECTIONS_MAX);
	__type(key, struct tuple);
	__type(value, __u8);
} own_connections SEC(".maps");

/* Brokers, as the destination of a tuple that has no source. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, CONNECTIONS_MAX);
	__type(key, struct tuple);
	__type(value, __u8);
} brokers SEC(".maps");

enum kafka_traffic {
	KAFKA_NONE,
	KAFKA_OTHERS,
	KAFKA_OWN
};

static __always_inline void forget_source(struct tuple *tuple)
{
	__builtin_memset(tuple->source, 0, sizeof(tuple->source));
	tuple->source_port = 0;
}

/* These two take a tuple that runs from client to broker, and spoil it. */
static __always_inline void note_kafka_traffic(struct tuple *tuple, enum kafka_traffic traffic)
{
	__u8 present = 1;

	if (traffic == KAFKA_OWN)
		bpf_map_update_elem(&own_connections, tuple, &present, BPF_NOEXIST);
	else
		bpf_map_delete_elem(&own_connections, tuple);
	if (traffic == KAFKA_NONE)
		return;
	forget_source(tuple);
	bpf_map_update_elem(&brokers, tuple, &present, BPF_NOEXIST);
	back_end_ports[tuple->destination_port] = 1;
}

static __always_inline enum kafka_traffic traffic_toward(struct tuple *tuple)
{
	if (!back_end_ports[tuple->destination_port])
		return KAFKA_NONE;
	if (bpf_map_lookup_elem(&own_connections, tuple))
		return KAFKA_OWN;
	forget_source(tuple);
	return bpf_map_lookup_elem(&brokers, tuple) ? KAFKA_OTHERS : KAFKA_NONE;
}

static __always_inline bool has_back_end_port(const struct tuple *tuple)
{
	return back_end_ports[tuple->source_port] | back_end_ports[tuple->destination_port];
}

__noinline int kafka_traffic(const struct tuple *tuple)
{
	struct tuple key;
	enum kafka_traffic traffic;

	if (!tuple)
		return KAFKA_NONE;
	key = *tuple;
	traffic = traffic_toward(&key);
	if (traffic != KAFKA_NONE)
		return traffic;
	reverse_tuple(&key, tuple);
	return traffic_toward(&key);
}

/* A connection to a broker is still one after NAT. */
__noinline int follow_kafka_translation(const struct translation *translation)
{
	struct tuple key;
	enum kafka_traffic traffic;

	if (!translation || translation->initiator.protocol != IPPROTO_TCP)
		return 0;
	key = translation->initiator;
	traffic = traffic_toward(&key);
	if (traffic != KAFKA_NONE) {
		reverse_tuple(&key, &translation->responder);
		note_kafka_traffic(&key, traffic);
	}
	return 0;
}
