/* Finds the local socket that a packet is for, before the kernel delivers it. */
#pragma once

#include "compat.h"
#include "headers.h"

/* A wildcard socket would also match what is only passing through. */
__noinline int is_routed_onward(struct __sk_buff *skb, const struct tuple *tuple)
{
	if (!tuple)
		return 0;
	struct bpf_fib_lookup route = {.family = tuple->address_bytes == 4 ? AF_INET : AF_INET6,
	                               .ifindex = skb->ifindex};
	long result;

	__builtin_memcpy(route.ipv6_src, tuple->source, 16);
	__builtin_memcpy(route.ipv6_dst, tuple->destination, 16);
	result = bpf_fib_lookup(skb, &route, sizeof(route), 0);
	return result != BPF_FIB_LKUP_RET_NOT_FWDED && result != BPF_FIB_LKUP_RET_FWD_DISABLED;
}

/* The address of the socket in our namespace that would receive the packet, or 0. */
__noinline __u64 find_receiver(struct __sk_buff *skb, const struct tuple *tuple)
{
	struct bpf_sock_tuple key;
	struct bpf_sock *view;
	__u32 bytes = sizeof(key.ipv6);
	__u64 sk;

	if (!tuple || !has_ports(tuple))
		return 0;
	__builtin_memcpy(key.ipv6.saddr, tuple->source, 16);
	__builtin_memcpy(key.ipv6.daddr, tuple->destination, 16);
	key.ipv6.sport = bpf_htons(tuple->source_port);
	key.ipv6.dport = bpf_htons(tuple->destination_port);
	if (tuple->address_bytes == 4) {
		bytes = sizeof(key.ipv4);
		key.ipv4.daddr = tuple->destination[0];
		key.ipv4.sport = key.ipv6.sport;
		key.ipv4.dport = key.ipv6.dport;
	}
	if (tuple->protocol == IPPROTO_TCP)
		view = bpf_sk_lookup_tcp(skb, &key, bytes, BPF_F_CURRENT_NETNS, 0);
	else
		view = bpf_sk_lookup_udp(skb, &key, bytes, BPF_F_CURRENT_NETNS, 0);
	if (!view)
		return 0;
	sk = (__u64)kernel_socket(view);
	bpf_sk_release(view);
	return sk;
}
