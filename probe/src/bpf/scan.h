/*
 * Finds the processes that are older than the probe, and which sockets they hold. Such a socket is
 * stated when it first sees a packet: an iterator may not reach socket storage on every kernel, and
 * idle sockets then cost nothing.
 */
#pragma once

#include "tcp.h"

#define OLDER_SOCKETS_MAX (1 << 18)

/* Until somebody uses a socket, a sole holder is its user, and with several nobody is known to be. */
struct holder {
	__u64 process;
	__u32 uid;
};

/* By socket_identity(). A socket past the limit names nobody until it is used. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, OLDER_SOCKETS_MAX);
	__type(key, __u64);
	__type(value, struct holder);
} holders SEC(".maps");

/* Set by user space when the scan is over. */
__u32 holders_known;

/* The address alone may pass to another socket. */
static __always_inline __u64 socket_identity(struct sock *sk)
{
	return mix((__u64)sk, BPF_CORE_READ(sk, sk_socket, file, f_inode, i_ino));
}

/* Facts go through the ring, in order with live ones. This byte lets user space pace a scan by its reads. */
static __always_inline void pace(struct bpf_iter_meta *meta)
{
	__u8 tick = 0;

	bpf_seq_write(meta->seq, &tick, sizeof(tick));
}

SEC("iter.s/task")
int scan_processes(struct bpf_iter__task *ctx)
{
	struct task_struct *task = ctx->task;

	if (task && !(task->flags & PF_EXITING) && describe(task, REACH_SLEEPING) > PROCESS_KERNEL)
		pace(ctx->meta);
	return 0;
}

/* NULL if the iterator's file is not a socket. */
static __always_inline struct sock *get_scanned_socket(struct bpf_iter__task_file *ctx)
{
	struct file *file = ctx->file;
	struct socket *socket = file ? bpf_sock_from_file(file) : NULL;

	return socket ? BPF_CORE_READ(socket, sk) : NULL;
}

/* 0 for NULL, and for a kind that the probe does not follow. */
static __always_inline __u32 read_socket_kind(struct sock *sk)
{
	return socket_kind(BPF_CORE_READ(sk, __sk_common.skc_family), BPF_CORE_READ(sk, sk_type),
	                   BPF_CORE_READ(sk, sk_protocol));
}

SEC("iter/task_file")
int scan_holders(struct bpf_iter__task_file *ctx)
{
	struct task_struct *task = ctx->task;
	struct sock *sk = get_scanned_socket(ctx);
	struct holder holder = {}, *known;
	__u64 identity;

	if (!task || !sk || !read_socket_kind(sk))
		return 0;
	holder.process = describe(task, REACH_NONE);
	holder.uid = effective_uid(task);
	if (holder.process <= PROCESS_KERNEL)
		return 0;
	identity = socket_identity(sk);
	known = bpf_map_lookup_elem(&holders, &identity);
	if (!known)
		bpf_map_update_elem(&holders, &identity, &holder, BPF_ANY);
	else if (known->process != holder.process)
		*known = (struct holder){PROCESS_UNKNOWN};
	pace(ctx->meta);
	return 0;
}

/* Gives state to the packet's socket if a process in scope held it at the start, or is sending on it now. */
__noinline int adopt_older_socket(struct __sk_buff *skb, bool sending)
{
	struct bpf_sock *view = skb->sk;
	struct socket_use use = {};
	struct socket_state *state;
	struct holder *holder;
	struct sock *sk;
	__u64 identity;
	__u32 kind;

	view = view ? bpf_sk_fullsock(view) : NULL;
	if (!view)
		return 0;
	sk = kernel_socket(view);
	kind = socket_kind(view->family, view->type, view->protocol);
	/* The kernel's own sockets send resets and ICMP from softirqs, in any task's time. */
	if (!kind || is_kernel_socket(sk))
		return 0;
	identity = socket_identity(sk);
	holder = holders_known ? bpf_map_lookup_elem(&holders, &identity) : NULL;
	if (!holder && !(sending && kind != SOCKET_TCP && current_in_scope()))
		return 0;
	state = adopt_socket(view, sk, bpf_get_socket_cookie(skb), kind);
	if (!state || !holder)
		return 0;
	if (kind == SOCKET_TCP) {
		use.write_from = written_upto(sk);
		use.read_from = state->read_upto = copied_upto(sk);
		state_connection(state, sk, SECOND);
	}
	use.process = holder->process;
	use.uid = holder->uid;
	use.turn = take_turn(state, NOBODY);
	state_use(state, &use);
	bpf_map_delete_elem(&holders, &identity);
	return 0;
}
