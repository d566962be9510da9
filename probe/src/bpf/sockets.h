/* What is kept for each socket, and the facts that all kinds of socket share. */
#pragma once

#include "leases.h"
#include "senders.h"

#define TURN_RACES_MAX 4
/* A user that no task is. */
#define NOBODY 0

/* Tells which datagram a read took. See datagrams.h. */
struct queue {
	__s64 arrived, consumed;
	/* Reads that are being counted now. */
	__s64 readers;
	/* While reads keep overlapping: a capture time before the first overlap, and the time of the latest.
	 */
	__u64 contended_from_ns, contended_ns;
	/* Capture times: of the latest arrival, and of the last datagram that is surely read. */
	__u64 arrived_through_ns, read_through_ns;
	/* Datagrams captured in this span may not have been queued in that order. */
	__u64 disorder_from_ns, disorder_until_ns;
	/* Since when the counts have not added up, or 0. */
	__u64 unsettled_since_ns;
	__u32 drops, last_arrival_untraced;
};

struct socket_state {
	/* A hash of the latest user above its turn, in one word so that they change together. */
	__u64 user;
	/* The latest use, with the socket's cookie and kind. */
	struct socket_use latest;
	__u64 epoch, adopted_ns, reads_stated_until_ns, listener;
	__u32 network;
	/* TCP: the first byte that has not been read. */
	__u32 read_upto;
	/* Its facts are not wanted, or name nobody whoever uses it. */
	__u8 own, impersonal;
	struct queue queue;
};

struct {
	__uint(type, BPF_MAP_TYPE_SK_STORAGE);
	/* An accepted socket starts with a copy, and so learns its listener. */
	__uint(map_flags, BPF_F_NO_PREALLOC | BPF_F_CLONE);
	__type(key, int);
	__type(value, struct socket_state);
} sockets SEC(".maps");

static __always_inline __u32 socket_kind(__u32 family, __u32 type, __u32 protocol)
{
	if (family == AF_PACKET)
		return SOCKET_PACKET;
	if (family != AF_INET && family != AF_INET6)
		return 0;
	if (type == SOCK_STREAM)
		return protocol == IPPROTO_TCP ? SOCKET_TCP : 0;
	if (type == SOCK_DGRAM)
		return protocol == IPPROTO_UDP || is_icmp(protocol) ? SOCKET_DATAGRAM : 0;
	return type == SOCK_RAW ? SOCKET_RAW : 0;
}

static __always_inline __u32 queued_datagrams(struct sock *sk, __u32 kind)
{
	__u32 queued = 0;

	/* A reader moves datagrams from the second to the first, and none may be counted twice. */
	if (kind == SOCKET_DATAGRAM && KERNEL_FIELD(struct sock, sk, sk_protocol) == IPPROTO_UDP)
		queued = KERNEL_FIELD(struct udp_sock, sk, reader_queue.qlen);
	asm volatile("" : "+r"(queued) : : "memory");
	return queued + KERNEL_FIELD(struct sock, sk, sk_receive_queue.qlen);
}

static __always_inline struct socket_state *find_socket(void *handle)
{
	return bpf_sk_storage_get(&sockets, handle, NULL, 0);
}

/* `handle` is the socket as this kind of program passes it to helpers. */
static __always_inline struct socket_state *adopt_socket(void *handle, struct sock *sk, __u64 cookie,
                                                         __u32 kind)
{
	struct socket_state *state = bpf_sk_storage_get(&sockets, handle, NULL, BPF_SK_STORAGE_GET_F_CREATE);
	__u32 network = KERNEL_FIELD_2(struct sock, sk, __sk_common.skc_net.net, ns.inum);

	if (!state) {
		count_lost_fact();
		return NULL;
	}
	state->epoch = epoch;
	state->latest.socket = cookie;
	state->latest.kind = kind;
	state->network = network == scope.network ? 0 : network;
	state->adopted_ns = bpf_ktime_get_boot_ns();
	if (kind != SOCKET_TCP) {
		state->queue.consumed = -(__s64)queued_datagrams(sk, kind);
		state->queue.drops = socket_drops(sk);
	}
	return state;
}

static __always_inline __u32 effective_uid(struct task_struct *task)
{
	return task->real_cred->euid.val;
}

static __always_inline __u64 current_user(void)
{
	struct task_struct *task = bpf_get_current_task_btf();

	return mix(process_id(task), effective_uid(task)) & ~TURN_MASK;
}

/* The turn of `user` if it is the socket's latest, else 0. */
static __always_inline __u32 turn_of(struct socket_state *state, __u64 user)
{
	__u64 latest = READ_ONCE(state->user);

	return (latest & ~TURN_MASK) == user ? latest & TURN_MASK : 0;
}

/* Makes `user` the latest, and returns its turn; or 0, with the loss counted. */
__noinline __u32 take_turn(struct socket_state *state, __u64 user)
{
	for (int i = 0; state && i < TURN_RACES_MAX; i++) {
		__u64 latest = READ_ONCE(state->user), turn = (latest & TURN_MASK) % TURN_MASK + 1;

		if (__sync_val_compare_and_swap(&state->user, latest, user | turn) != latest)
			continue;
		if (state->latest.kind == SOCKET_DATAGRAM)
			forget_sender(state->latest.socket);
		return turn;
	}
	count_lost_fact();
	return 0;
}

static __always_inline void restate_use(const struct socket_use *use)
{
	struct use_fact *fact = reserve_fact(FACT_USE, sizeof(*fact));

	if (fact) {
		fact->socket_use = *use;
		submit_fact(fact);
	}
}

/* The caller gives the turn, the process and the place in the socket's data. */
__noinline int state_use(struct socket_state *state, struct socket_use *use)
{
	if (!state || !use || !use->turn)
		return 0;
	use->socket = state->latest.socket;
	use->kind = state->latest.kind;
	use->first |= !state->latest.turn;
	state->latest = *use;
	restate_use(use);
	return 0;
}

static __always_inline void name_current(struct socket_use *use)
{
	use->process = describe_current();
	use->uid = use->process > PROCESS_KERNEL ? effective_uid(bpf_get_current_task_btf()) : 0;
}

static __always_inline void fill_claim(struct claim_fact *fact, const struct socket_state *state, __u32 role,
                                       const struct tuple *tuple, const struct onset *onset)
{
	fact->socket = state->latest.socket;
	fact->listener = state->listener;
	fact->network = state->network;
	fact->role = role;
	fact->tuple = *tuple;
	fact->onset = *onset;
}

/* `occasion` makes a new statement of a lease that is otherwise the same. */
__noinline int state_lease(const struct socket_state *state, __u32 role, const struct tuple *tuple,
                           const struct onset *onset, __u32 occasion)
{
	struct claim_fact *fact;
	struct lease lease;

	if (!state || !tuple || !onset)
		return 0;
	__u64 socket = state->latest.socket;
	/* One socket at a time is handed a tuple's unicast packets. Any number may play the other roles. */
	bool sole = role == ROLE_HANDSHAKE || role == ROLE_DELIVERY;
	__u64 subject = hash_tuple(mix(role, sole ? state->network : socket), tuple);

	if (!lease_is_due(&lease, subject, mix(socket, occasion), onset->sure_ns))
		return 0;
	fact = reserve_lease(FACT_CLAIM, sizeof(*fact));
	if (fact) {
		fill_claim(fact, state, role, tuple, onset);
		submit_fact(fact);
		mark_stated(&lease);
	}
	return 0;
}

static __always_inline void state_gone(const struct socket_state *state, __u64 cookie)
{
	struct gone_fact *fact;

	/* A connection that never got established still has its listener's copy. */
	if (!state || state->own || state->latest.socket != cookie)
		return;
	fact = reserve_fact(FACT_GONE, sizeof(*fact));
	if (fact) {
		fact->socket = cookie;
		submit_fact(fact);
	}
}

/* The socket that the current system call is about, if its first argument is one. */
__noinline __u64 syscall_socket(void)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct file *file = get_task_file(task, first_syscall_argument(task));
	struct socket *socket = BPF_CORE_READ(file, private_data);

	return file && BPF_CORE_READ(socket, file) == file ? (__u64)BPF_CORE_READ(socket, sk) : 0;
}
