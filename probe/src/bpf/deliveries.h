/*
 * Sees each packet with the socket that the kernel really chose for it, so that wildcard binds,
 * reuseport groups, multicast and firewalls need no imitation.
 */
#pragma once

#include "cgroup_rules.h"
#include "datagrams.h"
#include "scan.h"

/* The state of the packet's socket; none for an open TCP connection, which tcp.h follows. */
static __always_inline struct socket_state *socket_to_follow(struct __sk_buff *skb, bool sending)
{
	struct bpf_sock *view = skb->sk;
	struct socket_state *state;

	if (!view)
		return NULL;
	state = find_socket(view);
	if (!state) {
		adopt_older_socket(skb, sending);
		state = find_socket(view);
		if (!state)
			return NULL;
	}
	if (state->epoch != epoch && !state->own)
		restate_socket(state, kernel_socket(view));
	return state->latest.kind == SOCKET_TCP && view->state != BPF_TCP_LISTEN ? NULL : state;
}

static __always_inline bool on_foreign_loopback(struct __sk_buff *skb, const struct socket_state *state)
{
	return state->network && skb->ifindex == LOOPBACK_IFINDEX;
}

static __always_inline bool is_for_a_group(struct __sk_buff *skb, const struct tuple *tuple)
{
	__u8 first = tuple->destination[0];

	return skb->pkt_type != PACKET_HOST || (tuple->address_bytes == 4 ? first >= 224 : first == 0xff);
}

/* One-way traffic that NAT turned to a local socket leaves by no interface to show its conntrack entry. */
__noinline int state_redirection(const struct tuple *delivered, const struct trail *trail,
                                 const struct onset *onset)
{
	struct translation translation;

	if (!delivered || !trail)
		return 0;
	translation.initiator = *delivered;
	translation.initiator.destination_port = trail->destination_port;
	__builtin_memcpy(translation.initiator.destination, trail->destination, sizeof(trail->destination));
	if (hash_tuple(0, &translation.initiator) == hash_tuple(0, delivered))
		return 0;
	reverse_tuple(&translation.responder, delivered);
	return state_translation(&translation, onset);
}

static __always_inline void delivered(struct __sk_buff *skb, struct socket_state *state, __u32 kind)
{
	__u64 now = bpf_ktime_get_boot_ns();
	struct onset onset = {now - TRANSIT_NS_MAX, now};
	struct headers headers = {};
	struct tuple own_end;
	struct trail trail = {};
	__u32 role;
	bool traced;

	parse_headers(skb, false, &headers);
	traced = follow_capture(skb, &headers, &trail, now);
	if (traced)
		onset.from_ns = onset.sure_ns = trail.captured_ns;
	else if (onset.from_ns < state->adopted_ns)
		onset.from_ns = state->adopted_ns;

	if (kind != SOCKET_TCP)
		count_arrival(state, onset.sure_ns, traced);
	else if ((headers.tcp_flags & (TCP_SYN | TCP_ACK)) != TCP_SYN)
		return;
	if (!headers.tuple.address_bytes || on_foreign_loopback(skb, state))
		return;
	if (kind == SOCKET_TCP)
		role = ROLE_HANDSHAKE;
	else
		role = kind == SOCKET_RAW || is_for_a_group(skb, &headers.tuple) ? ROLE_COPY : ROLE_DELIVERY;
	reverse_tuple(&own_end, &headers.tuple);
	/* Each new SYN is stated, since a connection may have had the tuple since the last. */
	state_lease(state, role, &own_end, &onset, kind == SOCKET_TCP ? headers.mark : 0);
	if (has_policy)
		note_cgroup_delivery(skb, &headers.tuple, state->network);
	if (traced && role == ROLE_DELIVERY && !state->network)
		state_redirection(&headers.tuple, &trail, &onset);
}

SEC("cgroup_skb/ingress")
int packet_delivered(struct __sk_buff *skb)
{
	struct socket_state *state = socket_to_follow(skb, false);

	if (state)
		delivered(skb, state, state->latest.kind);
	return PASS;
}

/* The turn of the current user, if it is known to be the socket's latest. */
static __always_inline __u32 remembered_turn(__u64 socket)
{
	__u64 *slot = sender_slot(socket), sender = slot ? READ_ONCE(*slot) : 0;

	return sender && (sender & ~TURN_MASK) == sender_hash(socket, current_user()) ? sender & TURN_MASK
	                                                                              : 0;
}

SEC("cgroup_skb/egress")
int packet_sent(struct __sk_buff *skb)
{
	struct trail trail = {.socket = sender_cookie(skb)};
	struct socket_state *state = NULL;
	struct headers headers = {};
	struct onset onset;
	bool is_ip;

	trail.turn = remembered_turn(trail.socket);
	if (!trail.turn && !(state = socket_to_follow(skb, true)))
		return PASS;
	is_ip = parse_headers(skb, false, &headers);
	if (!state || state->latest.kind != SOCKET_TCP) {
		if (state)
			trail.turn = sending_turn(skb, state, &headers.tuple);
		leave_trail(skb_key(skb, &headers), &trail);
	}
	if (!state)
		return PASS;
	/* On our own interfaces the packet shows its socket's cookie. Beyond a router it does not. */
	if (state->latest.kind == SOCKET_DATAGRAM && !state->network) {
		remember_sender(trail.socket, current_user(), trail.turn, &state->user);
	} else if (is_ip && !on_foreign_loopback(skb, state)) {
		onset.from_ns = onset.sure_ns = bpf_ktime_get_boot_ns();
		/* A listener's SYN-ACK may be repeated for longer than the SYN's lease lasts. */
		state_lease(state, ROLE_SENT, &headers.tuple, &onset, 0);
	}
	return PASS;
}
