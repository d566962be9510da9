/*
 * Recognises TCP connections to the embedded back end, whose processes hold a marker file open for writing.
 * Only its owner can open that file, and the kernel compares inodes, so a name or a port proves nothing.
 */
#pragma once

#include "receivers.h"
#include "scan.h"

#define STACK_MARKER_FD 7
#define STACK_LISTENERS_MAX 1024
#define STACK_CONNECTIONS_MAX 16384

/* The probe's own descriptor of the marker, which keeps its inode in memory; or -1. */
const volatile int probe_marker_fd = -1;
/* The address of that inode. */
__u64 marker_inode;

enum port_listing {
	/* A marker holder that listens on this port may have peers beyond the loopback device. */
	PORT_LISTED = 1,
	/* A listener of root's on this port relays loopback connections to the stack. */
	PORT_PUBLISHED = 2,
};

/* By port, `enum port_listing` bits. Written by user space. */
__u8 port_listings[1 << 16];
/* Brings the type into BTF, and so into Rust. */
const enum port_listing *exported_port_listing;

enum stack_role {
	STACK_ROLE_NONE,
	STACK_ROLE_PART,
	STACK_ROLE_PROXY
};

enum stack_connection {
	STACK_CONNECTION_NONE,
	/* Its SYN, FIN and RST segments are recorded, so that no contact with another host goes unseen. */
	STACK_CONNECTION_EXTERNAL,
	STACK_CONNECTION_LOOPBACK
};

/* By socket_identity(). */
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, STACK_LISTENERS_MAX);
	__type(key, __u64);
	__type(value, enum stack_role);
} stack_listeners SEC(".maps");

/* By the tuple from client to listener. */
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, STACK_CONNECTIONS_MAX);
	__type(key, struct tuple);
	__type(value, enum stack_connection);
} stack_connections SEC(".maps");

static __always_inline bool has_stack(void)
{
	return probe_marker_fd >= 0;
}

static __always_inline __u64 get_local_port(struct sock *sk)
{
	__u64 port = bpf_ntohs(BPF_CORE_READ((struct inet_sock *)sk, inet_sport));

	/* Older verifiers forget a value's range at a byte swap. */
	barrier_var(port);
	return port & 0xffff;
}

/* The role of a socket that `task` holds. */
static __always_inline enum stack_role get_stack_role(struct task_struct *task, struct sock *sk)
{
	struct file *file = get_task_file(task, STACK_MARKER_FD);

	if (file && (__u64)BPF_CORE_READ(file, f_inode) == marker_inode &&
	    BPF_CORE_READ(file, f_mode) & FMODE_WRITE)
		return STACK_ROLE_PART;
	if (port_listings[get_local_port(sk)] & PORT_PUBLISHED && !effective_uid(task))
		return STACK_ROLE_PROXY;
	return STACK_ROLE_NONE;
}

static __always_inline void note_stack_listener(struct task_struct *task, struct sock *sk)
{
	enum stack_role role = get_stack_role(task, sk);
	__u64 identity;

	if (role == STACK_ROLE_NONE)
		return;
	identity = socket_identity(sk);
	bpf_map_update_elem(&stack_listeners, &identity, &role, BPF_ANY);
	back_end_ports[get_local_port(sk)] = 1;
}

static __always_inline enum stack_role get_listener_role(struct sock *sk)
{
	__u64 identity = socket_identity(sk);
	enum stack_role *role = bpf_map_lookup_elem(&stack_listeners, &identity);

	return role ? *role : STACK_ROLE_NONE;
}

/* `sk` is the listening end, and `tuple` runs toward it. */
static __always_inline void note_stack_connection(const struct tuple *tuple, struct sock *sk,
                                                  enum stack_role role, bool is_loopback)
{
	enum stack_connection connection =
	    is_loopback ? STACK_CONNECTION_LOOPBACK : STACK_CONNECTION_EXTERNAL;
	/* Another namespace's loopback is not captured, and its tuples would clash with ours. */
	bool is_excluded =
	    is_loopback ? role != STACK_ROLE_NONE && get_socket_network(sk) == scope.network
	                : role == STACK_ROLE_PART && port_listings[tuple->destination_port] & PORT_LISTED;

	if (is_excluded)
		bpf_map_update_elem(&stack_connections, tuple, &connection, BPF_ANY);
}

static __always_inline bool is_connection_request(const struct headers *headers)
{
	return (headers->tcp_flags & (TCP_SYN | TCP_ACK)) == TCP_SYN;
}

/* For a captured SYN: an earlier connection's tuple gives no exemption to the next. */
__noinline int restart_stack_connection(struct __sk_buff *skb, const struct tuple *tuple, bool is_loopback)
{
	struct tuple key;

	if (!tuple)
		return 0;
	reverse_tuple(&key, tuple);
	bpf_map_delete_elem(&stack_connections, &key);
	key = *tuple;
	bpf_map_delete_elem(&stack_connections, &key);
	/* Elsewhere the listener is known only at delivery. */
	struct sock *listener = is_loopback ? (void *)find_receiver(skb, tuple) : NULL;

	if (listener)
		note_stack_connection(&key, listener, get_listener_role(listener), true);
	return 0;
}

/* Returns an `enum stack_connection`, for a tuple in either direction. */
__noinline int find_stack_connection(const struct tuple *tuple)
{
	enum stack_connection *connection;
	struct tuple key;

	if (!tuple)
		return STACK_CONNECTION_NONE;
	key = *tuple;
	connection = bpf_map_lookup_elem(&stack_connections, &key);
	if (!connection) {
		reverse_tuple(&key, tuple);
		connection = bpf_map_lookup_elem(&stack_connections, &key);
	}
	return connection ? *connection : STACK_CONNECTION_NONE;
}

/* Run once by the probe itself, before anything is attached. */
SEC("?raw_tp")
int learn_stack_marker(void *ctx)
{
	struct file *file = get_task_file(bpf_get_current_task_btf(), probe_marker_fd);

	marker_inode = (__u64)BPF_CORE_READ(file, f_inode);
	return 0;
}

SEC("?sockops")
int note_stack_listen(struct bpf_sock_ops *ctx)
{
	struct bpf_sock *view = ctx->op == BPF_SOCK_OPS_TCP_LISTEN_CB ? ctx->sk : NULL;

	if (view)
		note_stack_listener(bpf_get_current_task_btf(), kernel_socket(view));
	return PASS;
}

SEC("?cgroup_skb/ingress")
int note_stack_handshake(struct __sk_buff *skb)
{
	struct bpf_sock *view = skb->sk;
	struct headers headers = {};
	struct sock *sk;

	if (!view || view->state != BPF_TCP_LISTEN)
		return PASS;
	sk = kernel_socket(view);
	parse_headers(skb, false, &headers);
	if (back_end_ports[headers.tuple.destination_port] && is_connection_request(&headers))
		note_stack_connection(&headers.tuple, sk, get_listener_role(sk),
		                      skb->ifindex == LOOPBACK_IFINDEX);
	return PASS;
}

/* NULL unless the iterator's file is a TCP socket in that state. */
static __always_inline struct sock *get_scanned_tcp_socket(struct bpf_iter__task_file *ctx, __u8 tcp_state)
{
	struct sock *sk = get_scanned_socket(ctx);

	return read_socket_kind(sk) == SOCKET_TCP && BPF_CORE_READ(sk, __sk_common.skc_state) == tcp_state
	           ? sk
	           : NULL;
}

SEC("?iter/task_file")
int scan_stack_listeners(struct bpf_iter__task_file *ctx)
{
	struct sock *sk = get_scanned_tcp_socket(ctx, BPF_TCP_LISTEN);
	struct task_struct *task = ctx->task;

	if (task && sk)
		note_stack_listener(task, sk);
	return 0;
}

static __always_inline bool has_equal_addresses(const struct tuple *tuple)
{
	__u32 difference = 0;

	for (int i = 0; i < 4; i++)
		difference |= tuple->source[i] ^ tuple->destination[i];
	return !difference;
}

/* Run after scan_stack_listeners(), for the connections that those listeners have accepted. */
SEC("?iter/task_file")
int scan_stack_connections(struct bpf_iter__task_file *ctx)
{
	struct sock *sk = get_scanned_tcp_socket(ctx, BPF_TCP_ESTABLISHED);
	struct task_struct *task = ctx->task;
	struct tuple outbound, inbound;

	if (!task || !sk || !back_end_ports[get_local_port(sk)])
		return 0;
	read_socket_tuple(&outbound, sk);
	reverse_tuple(&inbound, &outbound);
	note_stack_connection(&inbound, sk, get_stack_role(task, sk),
	                      stays_in_its_network(&outbound) || has_equal_addresses(&outbound));
	return 0;
}
