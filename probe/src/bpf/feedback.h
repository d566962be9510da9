/* The kernel half of the feedback detector, which probe/src/feedback describes. */
#pragma once

#include "headers.h"

#define FLOW_SAMPLES 64
/* On average one packet is sampled in 2^15 captured bytes. */
#define SAMPLE_INTERVAL_BITS 15
#define MONITORED_FLOWS_MAX 16

/* A flow is one direction of a tuple on one interface. */
struct flow_sample {
	__u64 id;
	struct tuple tuple;
};

/* The latest samples, at `flow_sample_count` modulo their number. */
struct flow_sample flow_samples[FLOW_SAMPLES];
__u64 flow_sample_count;

struct monitored_flow {
	/* 0 for a free slot. */
	__u64 id;
	/* Its packets are cut to their headers while `bytes` is below `cut_until_bytes`. */
	__u64 bytes, cut_until_bytes;
};

/* User space uses the slots below `monitored_flow_count`, which is normally 0. */
struct monitored_flow monitored_flows[MONITORED_FLOWS_MAX];
__u32 monitored_flow_count;

static __always_inline __u64 get_flow_id(struct __sk_buff *skb, const struct tuple *tuple)
{
	return hash_tuple(mix(hash_secret, skb->ifindex), tuple) | 1;
}

/* `entropy` need only differ between packets, as their times do. */
static __always_inline bool is_sample_due(__u64 entropy, __u32 captured_bytes)
{
	return entropy * 0x9e3779b97f4a7c15 >> (64 - SAMPLE_INTERVAL_BITS) < captured_bytes;
}

__noinline int sample_flow(struct __sk_buff *skb, const struct tuple *tuple)
{
	if (!tuple)
		return 0;
	struct flow_sample *sample =
	    &flow_samples[__sync_fetch_and_add(&flow_sample_count, 1) % FLOW_SAMPLES];

	sample->id = get_flow_id(skb, tuple);
	sample->tuple = *tuple;
	return 0;
}

/* Counts the packet if its flow is monitored, and returns whether it is to be cut as feedback. */
__noinline int monitor_flow(struct __sk_buff *skb, const struct tuple *tuple)
{
	if (!tuple)
		return false;
	__u64 id = get_flow_id(skb, tuple);

	for (__u32 slot = 0; slot < MONITORED_FLOWS_MAX && slot < monitored_flow_count; slot++) {
		struct monitored_flow *flow = &monitored_flows[slot];

		if (flow->id == id)
			return __sync_fetch_and_add(&flow->bytes, skb->len) <
			       READ_ONCE(flow->cut_until_bytes);
	}
	return false;
}
