/* What user space tells the capture programs about each interface. */
#pragma once

#include "kernel.h"

#define FIRST_INTERFACES 1024
#define LATER_INTERFACES_MAX 16384
/*
 * No device has this index. Its entry stands for the unknown tunnel device that an inner packet crosses, and
 * is `present` if there is any.
 */
#define TUNNEL_IFINDEX 0

/* Interfaces that are not captured are still followed, for what they show of NAT and forwarding. */
struct interface {
	/* For each of the two policies, the rules that its names allow. */
	__u64 rules[2];
	/* The rules that name a device stacked on it: a VLAN, or for TUNNEL_IFINDEX any tunnel. */
	__u64 upper_rules[2];
	__u8 captured, loopback, has_ethernet, repeats_members;
	/* `has_peer` is set for a veth or netkit device. */
	__u16 has_peer, present;
};

/* By index. The first few have an array, which is quicker. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, FIRST_INTERFACES);
	__type(key, __u32);
	__type(value, struct interface);
} first_interfaces SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, LATER_INTERFACES_MAX);
	__type(key, __u32);
	__type(value, struct interface);
} later_interfaces SEC(".maps");
