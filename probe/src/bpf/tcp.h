/* TCP sockets. Users change under the socket's lock, so sequence numbers divide the bytes exactly. */
#pragma once

#include "brokers.h"
#include "sockets.h"

/* A use is restated this often, so that sequence numbers can be compared across their wrap. */
#define USE_BYTES_MAX (1U << 28)
#define TCP_CONGESTION 13

static __always_inline __u32 written_upto(struct sock *sk)
{
	return KERNEL_FIELD(struct tcp_sock, sk, write_seq);
}

static __always_inline __u32 copied_upto(struct sock *sk)
{
	return KERNEL_FIELD(struct tcp_sock, sk, copied_seq);
}

static __always_inline void read_socket_tuple(struct tuple *tuple, struct sock *sk)
{
	*tuple = (struct tuple){
	    .source_port = bpf_ntohs(KERNEL_FIELD(struct inet_sock, sk, inet_sport)),
	    .destination_port = bpf_ntohs(KERNEL_FIELD(struct sock, sk, __sk_common.skc_dport)),
	    .protocol = IPPROTO_TCP,
	    .address_bytes = 16,
	};
	if (KERNEL_FIELD(struct sock, sk, __sk_common.skc_family) == AF_INET6) {
		__u32 *peer = tuple->destination;

		bpf_core_read(tuple->source, 16, &sk->__sk_common.skc_v6_rcv_saddr);
		bpf_core_read(peer, 16, &sk->__sk_common.skc_v6_daddr);
		if (peer[0] || peer[1] || peer[2] != bpf_htonl(0xffff))
			return;
		__builtin_memset(tuple, 0, sizeof(tuple->source) + sizeof(tuple->destination));
	}
	tuple->address_bytes = 4;
	tuple->source[0] = KERNEL_FIELD(struct sock, sk, __sk_common.skc_rcv_saddr);
	tuple->destination[0] = KERNEL_FIELD(struct sock, sk, __sk_common.skc_daddr);
}

static __always_inline bool stays_in_its_network(const struct tuple *tuple)
{
	const __u32 *peer = tuple->destination;

	if (tuple->address_bytes == 4)
		return bpf_ntohl(peer[0]) >> 24 == 127;
	return !peer[0] && !peer[1] && !peer[2] && peer[3] == bpf_htonl(1);
}

/* `age_ns` is how long the connection may have existed unseen. */
static __noinline int state_connection(struct socket_state *state, struct sock *sk, __u64 age_ns)
{
	struct claim_fact *fact;
	struct onset onset;
	struct tuple tuple;

	read_socket_tuple(&tuple, sk);
	/* Another namespace's loopback is not captured, and its tuples would clash with ours. */
	if (!tuple.destination_port || (state->network && stays_in_its_network(&tuple)))
		return 0;
	fact = reserve_fact(FACT_CLAIM, sizeof(*fact));
	if (fact) {
		onset = (struct onset){fact->header.boot_ns - age_ns, fact->header.boot_ns};
		fill_claim(fact, state, ROLE_CONNECTION, &tuple, &onset);
		submit_fact(fact);
	}
	return 0;
}

/* After a loss, each socket is stated again when it next sees a packet or a use. */
static __noinline int restate_socket(struct socket_state *state, struct sock *sk)
{
	__u8 tcp_state = KERNEL_FIELD(struct sock, sk, __sk_common.skc_state);

	/* Until it is established, an accepted socket has its listener's state. */
	if (state->own || tcp_state == BPF_TCP_SYN_RECV)
		return 0;
	state->epoch = epoch;
	if (state->latest.turn)
		restate_use(&state->latest);
	if (state->latest.kind == SOCKET_TCP)
		state_connection(state, sk, SECOND);
	return 0;
}

static __noinline int begin_stream_use(struct socket_state *state, struct sock *sk, bool first)
{
	struct socket_use use = {
	    .turn = take_turn(state, current_user()),
	    .write_from = written_upto(sk),
	    .read_from = state->read_upto,
	    .first = first,
	};

	/* Multipath TCP's subflows are written and read by the kernel for users that we cannot see. */
	if (!state->impersonal)
		name_current(&use);
	else if (!is_multipath(sk))
		use.process = PROCESS_KERNEL;
	return state_use(state, &use);
}

static __always_inline void stream_used(struct sock *sk, bool reading)
{
	struct socket_state *state = find_socket(sk);
	struct tcp_sock *tcp;

	/* Without the lock this is a softirq, and the current task a bystander. */
	if ((state && state->own) || !sk->sk_lock.owned || !(tcp = bpf_skc_to_tcp_sock(sk)))
		return;
	if (!state) {
		/* It is older than the probe. */
		if (!current_in_scope() || is_kernel_socket(sk))
			return;
		state = adopt_socket(sk, sk, bpf_get_socket_cookie(sk), SOCKET_TCP);
		if (!state)
			return;
		state->read_upto = tcp->copied_seq - reading;
		state_connection(state, sk, SECOND);
	}
	if (state->epoch != epoch)
		restate_socket(state, sk);
	/* A peek consumes nothing. */
	if (state->impersonal || (reading && tcp->copied_seq == state->read_upto))
		return;
	if (!turn_of(state, current_user()) || tcp->write_seq - state->latest.write_from > USE_BYTES_MAX ||
	    state->read_upto - state->latest.read_from > USE_BYTES_MAX)
		begin_stream_use(state, sk, false);
	if (reading)
		state->read_upto = tcp->copied_seq;
}

/*
 * For the probe's own connections. BBR's pacing timers take a fifth of its CPU under load. A route's
 * congctl is applied later, and so has the last word.
 */
static __always_inline void avoid_pacing(struct bpf_sock_ops *ctx)
{
	char name[16] = {}, unpaced[] = "cubic";

	if (!bpf_getsockopt(ctx, IPPROTO_TCP, TCP_CONGESTION, name, sizeof(name)) && name[0] == 'b' &&
	    name[1] == 'b' && name[2] == 'r')
		bpf_setsockopt(ctx, IPPROTO_TCP, TCP_CONGESTION, unpaced, sizeof(unpaced));
}

/*
 * Whether this is the probe's Kafka client, which has SO_KEEPALIVE set before it connects. The probe's other
 * connections, such as the resolver's, are ordinary traffic and their peers are not brokers.
 */
static __always_inline bool is_own_kafka_socket(struct sock *sk)
{
	return (__u32)bpf_get_current_task_btf()->tgid == scope.own_tgid &&
	       BPF_CORE_READ(sk, __sk_common.skc_flags) >>
	               bpf_core_enum_value(enum sock_flags, SOCK_KEEPOPEN) &
	           1;
}

static __always_inline void stream_opened(struct bpf_sock_ops *ctx, struct bpf_sock *view, struct sock *sk)
{
	bool connecting = ctx->op == BPF_SOCK_OPS_TCP_CONNECT_CB;
	bool own = connecting && is_own_kafka_socket(sk);
	struct socket_state *state = find_socket(view);
	struct tuple tuple;

	if (own)
		avoid_pacing(ctx);
	if (connecting) {
		read_socket_tuple(&tuple, sk);
		if (own || back_end_ports[tuple.destination_port])
			note_kafka_traffic(&tuple, own ? KAFKA_OWN : KAFKA_NONE);
	}
	if (!state && current_in_scope())
		state = adopt_socket(view, sk, bpf_get_socket_cookie(ctx), SOCKET_TCP);
	if (!state)
		return;
	state->own = own;
	if (own)
		return;
	state->impersonal = is_multipath(sk) ? connecting : is_kernel_socket(sk);
	begin_stream_use(state, sk, true);
	if (connecting)
		state_connection(state, sk, 0);
}

static __always_inline void stream_accepted(struct bpf_sock_ops *ctx, struct socket_state *state,
                                            struct sock *sk)
{
	state->listener = state->latest.socket;
	state->latest = (struct socket_use){.socket = bpf_get_socket_cookie(ctx), .kind = SOCKET_TCP};
	state->user = 0;
	state->epoch = epoch;
	state->impersonal |= is_multipath(sk);
	state_connection(state, sk, 0);
	if (state->impersonal)
		begin_stream_use(state, sk, true);
}

SEC("sockops")
int stream_changed(struct bpf_sock_ops *ctx)
{
	__u32 op = ctx->op;
	bool opened = op == BPF_SOCK_OPS_TCP_CONNECT_CB || op == BPF_SOCK_OPS_TCP_LISTEN_CB;
	bool accepted = op == BPF_SOCK_OPS_PASSIVE_ESTABLISHED_CB;
	struct socket_state *state;
	struct bpf_sock *view;
	struct sock *sk;

	if (!opened && !accepted && op != BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB)
		return 1;
	view = ctx->sk;
	if (!view)
		return 1;
	sk = kernel_socket(view);
	if (opened) {
		stream_opened(ctx, view, sk);
		return 1;
	}
	state = find_socket(view);
	if (!state)
		return 1;
	state->read_upto = state->latest.read_from = copied_upto(sk);
	if (accepted)
		stream_accepted(ctx, state, sk);
	return 1;
}

/* Fires before each part of a write is queued, and so also when a blocked writer resumes. */
SEC("?tp_btf/tcp_sendmsg_locked")
int BPF_PROG(stream_writing, struct sock *sk)
{
	stream_used(sk, false);
	return 0;
}

/* Without that tracepoint it takes these three. */
SEC("?fentry/tcp_sendmsg_locked")
int BPF_PROG(stream_write_entered, struct sock *sk)
{
	stream_used(sk, false);
	return 0;
}

SEC("?fexit/sk_stream_wait_memory")
int BPF_PROG(stream_write_resumed, struct sock *sk)
{
	stream_used(sk, false);
	return 0;
}

SEC("?fentry/do_tcp_sendpages")
int BPF_PROG(stream_pages_entered, struct sock *sk)
{
	stream_used(sk, false);
	return 0;
}

/* Fires after each copy to a reader, by recv, splice or io_uring alike. */
SEC("tp_btf/tcp_rcv_space_adjust")
int BPF_PROG(stream_read, struct sock *sk)
{
	stream_used(sk, true);
	return 0;
}

SEC("tp_btf/tcp_destroy_sock")
int BPF_PROG(stream_destroyed, struct sock *sk)
{
	struct socket_state *state = find_socket(sk);

	if (state)
		state_gone(state, bpf_get_socket_cookie(sk));
	return 0;
}
