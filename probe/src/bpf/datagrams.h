/* The users of UDP, ping, raw and packet sockets. */
#pragma once

#include "queue.h"

/* Raw and packet sockets are named only on what they read, so each read is stated, up to this rate. */
#define READ_STATED_EVERY_NS MILLISECOND
#define READS_STATED_IN_A_BURST 256
/* No hook sees a packet socket go, so its use is restated, and forgotten when that stops. */
#define PACKET_USE_RESTATED_NS (10 * SECOND)

#define IPSEC_OVER_UDP_PORT 4500

/* For any use but a read. `user` is current_user() or NOBODY. Returns its turn. */
__noinline __u32 begin_datagram_use(struct socket_state *state, __u64 user)
{
	if (!state)
		return 0;
	struct socket_use use = {.turn = take_turn(state, user)};

	place_in_queue(&use, &state->queue, READ_ONCE(state->queue.read_through_ns),
	               !state->queue.unsettled_since_ns);
	if (user != NOBODY)
		name_current(&use);
	state_use(state, &use);
	return use.turn;
}

/*
 * The sender's turn. A packet can go on in another task's time: in that of whoever gives NFQUEUE its
 * verdict over netlink, and in anyone's once hardware has encrypted it.
 */
static __always_inline __u32 sending_turn(struct __sk_buff *skb, struct socket_state *state,
                                          const struct tuple *tuple)
{
	__u32 turn = turn_of(state, current_user());
	struct sock *busy_with;
	bool in_doubt;

	if (turn)
		return turn;
	busy_with = (void *)syscall_socket();
	if (tuple->protocol == IPPROTO_ESP || tuple->source_port == IPSEC_OVER_UDP_PORT)
		in_doubt = busy_with != kernel_socket(skb->sk);
	else
		in_doubt = busy_with && BPF_CORE_READ(busy_with, __sk_common.skc_family) == AF_NETLINK;
	return begin_datagram_use(state, in_doubt ? NOBODY : current_user());
}

/* Packet sockets pass no cgroup hook, so capture asks: 0 unless the sender is still in its call. */
__noinline __u32 packet_socket_turn(struct __sk_buff *skb, const struct tuple *tuple)
{
	struct bpf_sock *view = skb->sk;
	struct socket_state *state;
	struct sock *sk;
	__u64 now;
	__u32 turn;

	view = view ? bpf_sk_fullsock(view) : NULL;
	if (!view)
		return 0;
	sk = kernel_socket(view);
	if ((__u64)sk != syscall_socket() || !current_in_scope())
		return 0;
	state = find_socket(view) ?: adopt_socket(view, sk, bpf_get_socket_cookie(skb), SOCKET_PACKET);
	if (!state)
		return 0;
	now = bpf_ktime_get_boot_ns();
	struct onset onset = {now, now};

	if (tuple && tuple->address_bytes)
		state_lease(state, ROLE_SENT, tuple, &onset, 0);
	turn = turn_of(state, current_user());
	if (turn && now - state->adopted_ns < PACKET_USE_RESTATED_NS && state->epoch == epoch)
		return turn;
	state->epoch = epoch;
	state->adopted_ns = now;
	return begin_datagram_use(state, current_user());
}

/* A packet socket that reads one EtherType is its receiver. One that reads IP or all is a sniffer. */
static __always_inline bool claim_ethertype(struct socket_state *state, struct sock *sk, __u64 now)
{
	struct packet_sock *packet = (void *)sk;
	struct onset onset = {now - SECOND, now};
	struct tuple tuple = {.address_bytes = 4};

	if (!bpf_core_type_exists(struct packet_sock) || state->network)
		return false;
	tuple.protocol = bpf_ntohs(BPF_CORE_READ(packet, num));
	tuple.source[0] = bpf_htonl(BPF_CORE_READ(packet, ifindex));
	if (tuple.protocol < ETH_P_802_3_MIN || tuple.protocol == ETH_P_IP || tuple.protocol == ETH_P_IPV6 ||
	    tuple.protocol == ETH_P_ARP)
		return false;
	if (onset.from_ns < state->queue.read_through_ns)
		onset.from_ns = state->queue.read_through_ns;
	state_lease(state, ROLE_COPY, &tuple, &onset, 0);
	return true;
}

static __always_inline bool may_state_read(struct socket_state *state, __u64 now)
{
	if (state->reads_stated_until_ns > now + READS_STATED_IN_A_BURST * READ_STATED_EVERY_NS)
		return false;
	if (state->reads_stated_until_ns < now)
		state->reads_stated_until_ns = now;
	state->reads_stated_until_ns += READ_STATED_EVERY_NS;
	return true;
}

static __always_inline void datagram_read(struct sock *sk, int bytes, int flags)
{
	__u32 kind = socket_kind(sk->__sk_common.skc_family, sk->sk_type, sk->sk_protocol);
	struct socket_use use = {.reading = true};
	struct socket_state *state;
	__u64 user, now = 0;
	__s64 reads = 0;

	if (kind <= SOCKET_TCP || bytes < 0 || flags & (MSG_PEEK | MSG_ERRQUEUE))
		return;
	state = find_socket(sk);
	if (!state) {
		if (!current_in_scope() || is_kernel_socket(sk))
			return;
		state = adopt_socket(sk, sk, bpf_get_socket_cookie(sk), kind);
		if (!state)
			return;
		/* This datagram too is older than the probe. */
		state->queue.consumed--;
	}
	if (kind != SOCKET_DATAGRAM)
		now = bpf_ktime_get_boot_ns();
	if (kind == SOCKET_PACKET) {
		/* A sniffer's reads matter only if it has sent, since they may be the answers. */
		if (!claim_ethertype(state, sk, now) &&
		    (!state->latest.turn || now - state->adopted_ns > 3 * PACKET_USE_RESTATED_NS))
			return;
		count_frame_read(&state->queue, queued_datagrams(sk, kind), now, &use);
	} else {
		reads = count_read(state, sk, &use);
	}
	user = current_user();
	if ((now && may_state_read(state, now)) || !turn_of(state, user))
		use.turn = take_turn(state, user);
	if (kind != SOCKET_PACKET)
		end_read(&state->queue, reads, &use);
	if (!use.turn)
		return;
	name_current(&use);
	state_use(state, &use);
}

SEC("cgroup/sock_create")
int socket_created(struct bpf_sock *view)
{
	__u32 kind = socket_kind(view->family, view->type, view->protocol);

	if (kind > SOCKET_TCP && current_in_scope())
		begin_datagram_use(adopt_socket(view, kernel_socket(view), bpf_get_socket_cookie(view), kind),
		                   current_user());
	return 1;
}

SEC("cgroup/sock_release")
int socket_released(struct bpf_sock *view)
{
	if (view->type != SOCK_STREAM)
		state_gone(find_socket(view), bpf_get_socket_cookie(view));
	return 1;
}

SEC("?tp_btf/sock_recv_length")
int BPF_PROG(socket_read, struct sock *sk, int bytes, int flags)
{
	if (sk)
		datagram_read(sk, bytes, flags);
	return 0;
}

/* Without that tracepoint, each family's own function. */
#define READ_EXIT(function)                                                                          \
	SEC("?fexit/" #function)                                                                     \
	int BPF_PROG(function##_exited, struct socket *socket, void *message, __u64 size, int flags, \
	             int bytes)                                                                      \
	{                                                                                            \
		struct sock *sk = socket->sk;                                                        \
		if (sk)                                                                              \
			datagram_read(sk, bytes, flags);                                             \
		return 0;                                                                            \
	}

READ_EXIT(inet_recvmsg)
READ_EXIT(inet6_recvmsg)
READ_EXIT(sock_common_recvmsg)
READ_EXIT(packet_recvmsg)
