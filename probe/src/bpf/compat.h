/* Everything that differs between kernels, builds and processors. Tests fields, never versions. */
#pragma once

#include "kernel.h"

/* As BPF_CORE_READ() of one field, but without the call where the kernel can vouch for a type. */
#define KERNEL_FIELD(type, pointer, field)                                      \
	(bpf_ksym_exists(bpf_rdonly_cast) ? bpf_core_cast(pointer, type)->field \
	                                  : BPF_CORE_READ((type *)(pointer), field))

/* The same through a chain of pointers. */
#define KERNEL_FIELD_2(type, pointer, first, second)                                    \
	(bpf_ksym_exists(bpf_rdonly_cast) ? bpf_core_cast(pointer, type)->first->second \
	                                  : BPF_CORE_READ((type *)(pointer), first, second))

/* The verifier allows no arithmetic on a program's view of a socket, so CO-RE needs a bare copy. */
static __always_inline struct sock *kernel_socket(const struct bpf_sock *view)
{
	struct sock *sk = NULL;

	bpf_probe_read_kernel(&sk, sizeof(sk), &view);
	return sk;
}

static __always_inline bool is_kernel_socket(struct sock *sk)
{
	if (bpf_ksym_exists(bpf_rdonly_cast))
		return BPF_CORE_READ_BITFIELD(bpf_core_cast(sk, struct sock), sk_kern_sock);
	return BPF_CORE_READ_BITFIELD_PROBED(sk, sk_kern_sock);
}

/* The inode number of the socket's network namespace. */
static __always_inline __u32 get_socket_network(struct sock *sk)
{
	return BPF_CORE_READ(sk, __sk_common.skc_net.net, ns.inum);
}

/* The same for the peer of the packet's device, a veth or netkit: both begin their private data with it. */
static __always_inline __u32 get_peer_network(struct __sk_buff *view)
{
	__u64 private_offset = (bpf_core_type_size(struct net_device) + NETDEV_ALIGN - 1) & -NETDEV_ALIGN;
	void *device = BPF_CORE_READ((struct sk_buff *)view, dev);
	struct net_device *peer = NULL;

	bpf_probe_read_kernel(&peer, sizeof(peer), device + private_offset);
	return BPF_CORE_READ(peer, nd_net.net, ns.inum);
}

/* NULL if the task has no such descriptor. */
static __always_inline struct file *get_task_file(struct task_struct *task, __u32 fd)
{
	struct fdtable *table = BPF_CORE_READ(task, files, fdt);
	struct file *file = NULL;

	if (fd < BPF_CORE_READ(table, max_fds))
		bpf_probe_read_kernel(&file, sizeof(file), BPF_CORE_READ(table, fd) + fd);
	return file;
}

static __always_inline __u32 login_uid(struct task_struct *task)
{
	return bpf_core_field_exists(task->loginuid) ? task->loginuid.val : -1;
}

static __always_inline bool is_multipath(struct sock *sk)
{
	return bpf_core_field_exists(struct tcp_sock, is_mptcp) &&
	       KERNEL_FIELD(struct tcp_sock, sk, is_mptcp);
}

static __always_inline __u32 socket_drops(struct sock *sk)
{
	__u32 drops = BPF_CORE_READ(sk, sk_drops.counter);

	if (bpf_core_field_exists(sk->sk_drop_counters)) {
		struct numa_drop_counters *nodes = BPF_CORE_READ(sk, sk_drop_counters);

		drops += BPF_CORE_READ(nodes, drops0.counter) + BPF_CORE_READ(nodes, drops1.counter);
	}
	return drops;
}

/* The packet's conntrack entry, if that rewrites addresses or ports. */
static __always_inline struct nf_conn *nat_entry(struct __sk_buff *view)
{
	struct nf_conn *entry;

	if (!bpf_core_field_exists(struct sk_buff, _nfct))
		return NULL;
	entry = (void *)(KERNEL_FIELD(struct sk_buff, view, _nfct) & NFCT_PTRMASK);
	return entry && KERNEL_FIELD(struct nf_conn, entry, status) & IPS_NAT_MASK ? entry : NULL;
}

/* The helper makes a cookie for a socket that has none yet. */
static __always_inline __u64 sender_cookie(struct __sk_buff *view)
{
	__u64 cookie = 0;

	if (bpf_ksym_exists(bpf_rdonly_cast))
		cookie = bpf_core_cast(view, struct sk_buff)->sk->__sk_common.skc_cookie.counter;
	return cookie ?: bpf_get_socket_cookie(view);
}

static __always_inline __u32 first_syscall_argument(struct task_struct *task)
{
	struct pt_regs___x86 *x86 = (void *)bpf_task_pt_regs(task);
	struct pt_regs___arm64 *arm64 = (void *)x86;

	if (bpf_core_field_exists(x86->di))
		return BPF_CORE_READ(x86, di);
	if (bpf_core_field_exists(arm64->orig_x0))
		return BPF_CORE_READ(arm64, orig_x0);
	return -1;
}
