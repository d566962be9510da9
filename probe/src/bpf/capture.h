/* Copies packets to the ring. It never changes a packet or its fate. */
#pragma once

#include "datagrams.h"
#include "feedback.h"
#include "filter.h"
#include "packet_ring.h"
#include "policy.h"
#include "traffic.h"

/* "Go on to the next program", to both tcx and clsact. */
#define NEXT -1

const volatile __u32 snaplen;
const volatile bool has_max_rate;
__u32 capture_stopped;
/* Under -c: the packet count at which capture stops, and the count so far. The limit is 0 without -c. */
__u64 packet_limit, packets_recorded;
/* Under --max-rate: what has been captured whole, and what user space has allowed so far. */
__u64 bytes_spent, bytes_allowed;

enum counter {
	COUNTER_FILTERED,
	COUNTER_RING_FULL,
	COUNTER_TRUNCATED,
	COUNTER_EXCLUDED_PROBE,
	COUNTER_EXCLUDED_STACK,
	COUNTER_EXCLUDED_UNDECIDED,
	COUNTER_CUT_BROKER,
	COUNTER_CUT_FEEDBACK,
	COUNTER_CUT_UNDECIDED,
	COUNTER_CUT_POLICY,
	COUNTER_CUT_SNAPLEN,
	COUNTERS
};

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, COUNTERS);
	__type(key, enum counter);
	__type(value, __u64);
} counters SEC(".maps");

static __always_inline void count(enum counter counter)
{
	__u64 *total = bpf_map_lookup_elem(&counters, &counter);

	if (total)
		__sync_fetch_and_add(total, 1);
}

/* Above the rate, cuts the packet to its headers. */
static __always_inline void keep_to_rate(struct packet_header *header, __u32 header_bytes)
{
	if (header->captured_bytes <= header_bytes)
		return;
	if (READ_ONCE(bytes_spent) < READ_ONCE(bytes_allowed)) {
		__sync_fetch_and_add(&bytes_spent, header->captured_bytes);
	} else {
		header->captured_bytes = header_bytes;
		count(COUNTER_TRUNCATED);
	}
}

/* Why the packet keeps only its headers, or else COUNTER_CUT_SNAPLEN. */
static __always_inline enum counter choose_cut(struct __sk_buff *skb, const struct headers *headers,
                                               enum traffic traffic, __u32 verdict)
{
	if (verdict != KEEP_PACKETS)
		return verdict & VERDICT_UNDECIDED ? COUNTER_CUT_UNDECIDED : COUNTER_CUT_POLICY;
	if (traffic == TRAFFIC_BROKER)
		return COUNTER_CUT_BROKER;
	if (monitored_flow_count && monitor_flow(skb, &headers->tuple))
		return COUNTER_CUT_FEEDBACK;
	return COUNTER_CUT_SNAPLEN;
}

/* Records as much of the packet as is wanted, and returns its time if it did. */
static __always_inline __u64 record_packet(struct __sk_buff *skb, const struct interface *interface,
                                           const struct headers *headers, struct packet_header *header)
{
	enum traffic traffic = classify_packet(skb, headers, header);
	__u32 verdict = KEEP_PACKETS, bytes;
	struct frame frame = {};
	enum counter cut;
	__u64 now;

	if (traffic == TRAFFIC_PROBE || traffic == TRAFFIC_STACK) {
		count(traffic == TRAFFIC_PROBE ? COUNTER_EXCLUDED_PROBE : COUNTER_EXCLUDED_STACK);
		return 0;
	}
	if (has_policy)
		verdict = apply_policy(skb, headers, header, interface);
	shape_frame(&frame, skb, interface->has_ethernet);
	if (verdict == KEEP_NOTHING || (filter_length && !filter_accepts(skb, &frame))) {
		count(COUNTER_FILTERED);
		return 0;
	}
	if (verdict == (KEEP_NOTHING | VERDICT_UNDECIDED)) {
		count(COUNTER_EXCLUDED_UNDECIDED);
		return 0;
	}
	cut = choose_cut(skb, headers, traffic, verdict);
	/* The join needs the headers whatever the snaplen, so the archiver makes the final cut. */
	bytes = headers->end + frame.prefix_bytes - frame.skipped;
	if (cut != COUNTER_CUT_SNAPLEN && frame.wire_bytes > bytes)
		count(cut);
	else if (frame.wire_bytes > snaplen)
		count(COUNTER_CUT_SNAPLEN);
	if (cut == COUNTER_CUT_SNAPLEN && bytes < snaplen)
		bytes = snaplen;
	if (bytes < frame.prefix_bytes)
		bytes = frame.prefix_bytes;
	header->wire_bytes = frame.wire_bytes;
	header->captured_bytes = bytes < frame.wire_bytes ? bytes : frame.wire_bytes;
	if (has_max_rate)
		keep_to_rate(header, headers->end + frame.prefix_bytes - frame.skipped);
	now = copy_packet(skb, &frame, header);
	if (!now)
		count(COUNTER_RING_FULL);
	else if (packet_limit && __sync_fetch_and_add(&packets_recorded, 1) + 1 >= packet_limit)
		capture_stopped = 1;
	/* A packet that is lost is sampled too, since feedback soon fills the ring. */
	if (is_sample_due(now ?: bpf_get_prandom_u32(), header->captured_bytes))
		sample_flow(skb, &headers->tuple);
	return now;
}

/* Who sent the packet: its socket, and which of that socket's users. */
static __always_inline void find_sender(struct __sk_buff *skb, const struct headers *headers,
                                        struct packet_header *header)
{
	struct bpf_sock *view = skb->sk;

	if (!view)
		return;
	bool from_packet_socket = view->family == AF_PACKET;

	header->socket = sender_cookie(skb);
	if (from_packet_socket)
		header->turn = packet_socket_turn(skb, &headers->tuple);
	else if (headers->tuple.protocol != IPPROTO_TCP)
		header->turn = turn_on_trail(skb_key(skb, headers), header->socket);
}

/* For the hooks that the packet meets further inside the host. */
static __always_inline void mark_arrival(struct __sk_buff *skb, const struct headers *headers,
                                         const struct packet_header *header, __u64 now)
{
	struct trail trail = {
	    .captured_ns = now ?: bpf_ktime_get_boot_ns(),
	    .socket = header->socket,
	    .turn = header->turn,
	    .destination_port = headers->tuple.destination_port,
	};

	__builtin_memcpy(trail.destination, headers->tuple.destination, sizeof(trail.destination));
	leave_trail(skb_key(skb, headers), &trail);
	leave_trail(data_key(skb, headers), &trail);
}

/* Out of line, since older kernels have no stack to spare on the way out. */
__noinline int mark_arrival_on_egress(struct __sk_buff *skb, const struct headers *headers,
                                      const struct packet_header *header, __u64 now)
{
	if (headers && header)
		mark_arrival(skb, headers, header, now);
	return 0;
}

/* When the original of a multicast's own copy left, or 0 if the copy has come back first. */
__noinline __u64 original_left_ns(struct __sk_buff *skb, const struct headers *headers)
{
	struct trail trail;

	if (!headers || !follow_trail(data_key(skb, headers), &trail) || !trail.socket)
		return 0;
	return bpf_ktime_get_boot_ns() - trail.captured_ns < TRANSIT_NS_MAX ? trail.captured_ns : 0;
}

static __always_inline struct interface *watched_interface(struct __sk_buff *skb)
{
	__u32 ifindex = skb->ifindex;
	struct interface *interface = bpf_map_lookup_elem(&first_interfaces, &ifindex)
	                                  ?: bpf_map_lookup_elem(&later_interfaces, &ifindex);

	return interface && interface->present && !capture_stopped ? interface : NULL;
}

SEC("tc")
int pidcap_ingress(struct __sk_buff *skb)
{
	struct interface *interface = watched_interface(skb);
	struct packet_header header = {.ifindex = skb->ifindex};
	/* A multicast's own copy comes back without an Ethernet header. */
	bool looped_back = skb->pkt_type == PACKET_LOOPBACK;
	struct headers headers = {};
	__u64 now = 0;

	if (!interface || interface->loopback || (interface->repeats_members && !interface->captured))
		return NEXT;
	parse_headers(skb, interface->has_ethernet && !looped_back, &headers);
	find_sender(skb, &headers, &header);
	/* What the host sends to itself is recorded on its way out. */
	if (looped_back)
		now = original_left_ns(skb, &headers);
	else if (interface->captured)
		now = record_packet(skb, interface, &headers, &header);
	mark_arrival(skb, &headers, &header, now);
	return NEXT;
}

/* For a packet that has been through ingress: one that is forwarded, or whose own copy came back first. */
__noinline int trace_to_ingress(struct __sk_buff *skb, const struct headers *headers,
                                struct packet_header *header, struct onset *onset)
{
	__u64 now = bpf_ktime_get_boot_ns();
	struct trail trail = {};

	if (!header || !onset)
		return 0;
	*onset = (struct onset){now - TRANSIT_NS_MAX, now};
	if (!follow_capture(skb, headers, &trail, now))
		return 0;
	onset->from_ns = onset->sure_ns = trail.captured_ns;
	header->flags |= PACKET_TRACED;
	header->boot_ns = trail.captured_ns;
	/* Forwarding takes the socket away. */
	if (skb->ingress_ifindex && !header->socket) {
		header->socket = trail.socket;
		header->turn = trail.turn;
	}
	return 0;
}

/* States what NAT does to the packet. `onset` is zero for a packet of our own. */
__noinline int follow_translation(struct __sk_buff *skb, struct onset *onset)
{
	struct translation translation;

	if (!onset || !read_translation(skb, &translation))
		return 0;
	follow_kafka_translation(&translation);
	if (has_policy && policy_numbered(policy_in_force)->by_cgroup)
		follow_cgroup_translation(policy_in_force, &translation);
	if (!onset->sure_ns)
		onset->from_ns = onset->sure_ns = bpf_ktime_get_boot_ns();
	return state_translation(&translation, onset);
}

/* States how a packet that is leaving has been forwarded or translated. */
__noinline int follow_route(struct __sk_buff *skb, const struct headers *headers,
                            struct packet_header *header)
{
	struct onset onset = {};

	if (!headers || !header)
		return 0;
	if (skb->ingress_ifindex || headers->for_a_group)
		trace_to_ingress(skb, headers, header, &onset);
	if (skb->ingress_ifindex) {
		header->flags |= PACKET_FORWARDED;
		if (headers->tuple.address_bytes)
			state_forwarding(&headers->tuple, onset.sure_ns);
	}
	return follow_translation(skb, &onset);
}

SEC("tc")
int pidcap_egress(struct __sk_buff *skb)
{
	struct interface *interface = watched_interface(skb);
	struct packet_header header = {.ifindex = skb->ifindex, .flags = PACKET_EGRESS};
	struct headers headers = {};
	__u64 now = 0;

	if (!interface)
		return NEXT;
	if (interface->loopback)
		header.flags |= PACKET_LOOPBACK_DEVICE;
	parse_headers(skb, interface->has_ethernet, &headers);
	find_sender(skb, &headers, &header);
	if (skb->ingress_ifindex || headers.for_a_group || nat_entry(skb))
		follow_route(skb, &headers, &header);
	if (interface->captured)
		now = record_packet(skb, interface, &headers, &header);
	if (interface->loopback ||
	    (headers.for_a_group && !(header.flags & (PACKET_TRACED | PACKET_FORWARDED))))
		mark_arrival_on_egress(skb, &headers, &header, now);
	return NEXT;
}
