/*
 * Lets hooks leave notes for each other about one packet without touching it. A note can be filed under
 * the packet's skb, which survives a copy of its data, and under its data, which survives a clone of
 * its skb. Any note may be missing: both were replaced, or another packet took the slot.
 */
#pragma once

#include "headers.h"

#define TRAIL_SLOTS (1 << 16)
/* How far ahead of its delivery a packet without a note may have been captured. */
#define TRANSIT_NS_MAX (50 * MILLISECOND)

struct trail {
	/* Ties the rest to one packet, and shows a note torn between two CPUs. */
	__u64 check;
	/* When it was first captured, or 0. */
	__u64 captured_ns;
	/* Who sent it, or 0. */
	__u64 socket;
	__u32 turn;
	/* Where it was bound for when captured. */
	__u32 destination_port, destination[4];
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, TRAIL_SLOTS);
	__type(key, __u32);
	__type(value, struct trail);
} trails SEC(".maps");

/* An address above the packet's mark. The lowest bit keeps TCP's many notes away from the rest. */
static __always_inline __u64 trail_key(__u32 address, const struct headers *headers)
{
	return (__u64)((address & ~1U) | (headers->tuple.protocol == IPPROTO_TCP)) << 32 | headers->mark;
}

static __always_inline __u64 skb_key(struct __sk_buff *skb, const struct headers *headers)
{
	return trail_key(low_bits(skb), headers);
}

static __always_inline __u64 data_key(struct __sk_buff *skb, const struct headers *headers)
{
	/* IPv6 moves its header to add or remove a fragment header. */
	__u32 address, shift = headers->fragment && headers->tuple.address_bytes == 16 ? 8 : 0;

	/* As low_bits(), which the compiler would fold into the load. */
	asm volatile("%0 = *(u32 *)(%1 + %2); %0 = %0"
	             : "=w"(address)
	             : "r"(skb), "i"(__builtin_offsetof(struct __sk_buff, data)));
	return trail_key(address + headers->network + shift, headers);
}

/* By address alone, so that the few buffers in busy use keep to a few slots. */
static __always_inline struct trail *trail_slot(__u64 key)
{
	__u32 address = key >> 32,
	      slot = ((address >> 1) * 0x9e3779b1 >> 17 << 1 | (address & 1)) % TRAIL_SLOTS;

	return bpf_map_lookup_elem(&trails, &slot);
}

static __always_inline __u64 trail_check(__u64 key, const struct trail *trail)
{
	return key + trail->captured_ns + (trail->socket << 16) + trail->turn;
}

static __always_inline void leave_trail(__u64 key, struct trail *trail)
{
	struct trail *slot = trail_slot(key);

	trail->check = trail_check(key, trail);
	if (slot)
		*slot = *trail;
}

static __always_inline bool follow_trail(__u64 key, struct trail *trail)
{
	struct trail *slot = trail_slot(key);

	if (slot)
		*trail = *slot;
	return slot && trail->check == trail_check(key, trail);
}

/* The turn in which that socket's user sent the packet, or 0. */
static __always_inline __u32 turn_on_trail(__u64 key, __u64 socket)
{
	struct trail *slot = trail_slot(key), trail;

	if (!slot)
		return 0;
	trail.captured_ns = READ_ONCE(slot->captured_ns);
	trail.socket = socket;
	trail.turn = READ_ONCE(slot->turn);
	return slot->socket == socket && slot->check == trail_check(key, &trail) ? trail.turn : 0;
}

/* Finds the note made when the packet was captured. If there are two, the older is another packet's. */
__noinline int follow_capture(struct __sk_buff *skb, const struct headers *headers, struct trail *trail,
                              __u64 now)
{
	struct trail by_data;

	if (!headers || !trail)
		return false;
	if (!follow_trail(skb_key(skb, headers), trail))
		trail->captured_ns = 0;
	if (follow_trail(data_key(skb, headers), &by_data) && by_data.captured_ns > trail->captured_ns)
		*trail = by_data;
	return now - trail->captured_ns < SECOND;
}
