/* Tells pidcap's own traffic from the rest, also inside the kernel's tunnels. */
#pragma once

#include "encapsulation.h"
#include "stack.h"

#define TUNNEL_PATHS_MAX 4096

enum traffic {
	TRAFFIC_ORDINARY,
	/* Between a broker and a client other than this probe. */
	TRAFFIC_BROKER,
	TRAFFIC_STACK,
	TRAFFIC_PROBE
};

/*
 * The tunnels that have carried such traffic out, by the tuple of their inbound packets without its source
 * port. The value says whether all those packets count as TRAFFIC_BROKER, since they cannot be parsed.
 */
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, TUNNEL_PATHS_MAX);
	__type(key, struct tuple);
	__type(value, bool);
} tunnel_paths SEC(".maps");

/* For a TCP segment. Returns an `enum traffic`. */
__noinline int classify_segment(struct __sk_buff *skb, const struct headers *headers, bool is_loopback)
{
	if (!headers || headers->tuple.protocol != IPPROTO_TCP || !has_back_end_port(&headers->tuple))
		return TRAFFIC_ORDINARY;
	enum kafka_traffic kafka = kafka_traffic(&headers->tuple);

	if (kafka == KAFKA_OWN)
		return TRAFFIC_PROBE;
	if (has_stack()) {
		if (is_connection_request(headers))
			restart_stack_connection(skb, &headers->tuple, is_loopback);
		enum stack_connection connection = find_stack_connection(&headers->tuple);

		if (connection == STACK_CONNECTION_LOOPBACK ||
		    (connection == STACK_CONNECTION_EXTERNAL &&
		     !(headers->tcp_flags & (TCP_SYN | TCP_FIN | TCP_RST))))
			return TRAFFIC_STACK;
	}
	return kafka == KAFKA_OTHERS ? TRAFFIC_BROKER : TRAFFIC_ORDINARY;
}

__noinline int note_tunnel_path(const struct tuple *outbound, bool is_opaque)
{
	struct tuple inbound;

	if (!outbound)
		return 0;
	reverse_tuple(&inbound, outbound);
	inbound.source_port = 0;
	/* VXLAN and Geneve vary the source port, and use one destination port in both directions. */
	if (!is_opaque)
		inbound.destination_port = outbound->destination_port;
	if (!bpf_map_lookup_elem(&tunnel_paths, &inbound))
		bpf_map_update_elem(&tunnel_paths, &inbound, &is_opaque, BPF_ANY);
	back_end_ports[inbound.destination_port] = 1;
	return 0;
}

/*
 * For a packet other than TCP that this host has made. A tunnel leaves the inner packet's socket on the outer
 * one, even if it encrypts. Inner headers are believed only if no process can have written them.
 */
__noinline int classify_outbound_tunnel(struct __sk_buff *skb, const struct headers *outer)
{
	struct bpf_sock *view = skb->sk;
	struct headers inner = {};
	enum traffic traffic;
	struct sock *sk;
	bool is_parsed;

	view = view ? bpf_sk_fullsock(view) : NULL;
	sk = view ? kernel_socket(view) : NULL;
	if (!outer || (view && socket_kind(view->family, view->type, view->protocol) != SOCKET_TCP &&
	               !is_kernel_socket(sk)))
		return TRAFFIC_ORDINARY;
	is_parsed = parse_encapsulation(skb, outer, &inner) == ENCAPSULATION_TUNNEL;
	if (!is_parsed) {
		if (!sk || is_kernel_socket(sk))
			return TRAFFIC_ORDINARY;
		inner = (struct headers){};
		read_socket_tuple(&inner.tuple, sk);
	}
	traffic = classify_segment(skb, &inner, false);
	/* Only acknowledgements come back to a probe, which is no reason to cut a whole tunnel. */
	if (traffic != TRAFFIC_ORDINARY && !outer->later_fragment && (is_parsed || traffic != TRAFFIC_PROBE))
		note_tunnel_path(&outer->tuple, !is_parsed);
	return traffic;
}

/* For an arriving packet other than TCP. Inner headers are believed only from the peer of a known tunnel. */
__noinline int classify_inbound_tunnel(struct __sk_buff *skb, const struct headers *outer)
{
	struct headers inner = {};
	bool *is_opaque;

	if (!outer)
		return TRAFFIC_ORDINARY;
	inner.tuple = outer->tuple;
	inner.tuple.source_port = 0;
	is_opaque = bpf_map_lookup_elem(&tunnel_paths, &inner.tuple);
	if (!is_opaque)
		return TRAFFIC_ORDINARY;
	if (*is_opaque)
		return TRAFFIC_BROKER;
	inner = (struct headers){};
	if (parse_encapsulation(skb, outer, &inner) != ENCAPSULATION_TUNNEL)
		return TRAFFIC_ORDINARY;
	return classify_segment(skb, &inner, false);
}

/* Ordinary traffic costs only the tests here. */
static __always_inline enum traffic classify_packet(struct __sk_buff *skb, const struct headers *headers,
                                                    const struct packet_header *header)
{
	const struct tuple *tuple = &headers->tuple;

	if (tuple->protocol == IPPROTO_TCP)
		return has_back_end_port(tuple)
		           ? classify_segment(skb, headers, header->flags & PACKET_LOOPBACK_DEVICE)
		           : TRAFFIC_ORDINARY;
	if (!(header->flags & PACKET_EGRESS))
		return back_end_ports[tuple->destination_port] ? classify_inbound_tunnel(skb, headers)
		                                               : TRAFFIC_ORDINARY;
	/* Only a process's own datagram has a turn. */
	if (header->turn || header->flags & PACKET_FORWARDED || !tuple->address_bytes)
		return TRAFFIC_ORDINARY;
	return classify_outbound_tunnel(skb, headers);
}
