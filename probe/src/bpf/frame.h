/* A packet as the Ethernet frame that tcpdump would show. */
#pragma once

#include "headers.h"

#define PREFIX_BYTES_MAX 16

/* The frame is `prefix`, then the skb's bytes from `skipped` on. */
struct frame {
	union {
		__u8 bytes[PREFIX_BYTES_MAX];
		__be16 halves[PREFIX_BYTES_MAX / 2];
	} prefix;
	__u32 prefix_bytes, skipped, wire_bytes;
};

/* Fills a zeroed frame. */
static __always_inline void shape_frame(struct frame *frame, struct __sk_buff *skb, bool has_ethernet)
{
	if (!has_ethernet) {
		frame->prefix.halves[ETH_ALEN] = skb->protocol;
		frame->prefix_bytes = ETH_HLEN;
	} else if (skb->vlan_present) {
		/* The kernel holds the outer tag apart from the data. */
		bpf_skb_load_bytes(skb, 0, frame->prefix.bytes, 2 * ETH_ALEN);
		frame->prefix.halves[ETH_ALEN] = skb->vlan_proto;
		frame->prefix.halves[ETH_ALEN + 1] = bpf_htons(skb->vlan_tci);
		frame->prefix_bytes = 2 * ETH_ALEN + VLAN_TAG_BYTES;
		frame->skipped = 2 * ETH_ALEN;
	}
	frame->wire_bytes = skb->len + frame->prefix_bytes - frame->skipped;
}

/* The big-endian number of 1, 2 or 4 bytes at `at`, or -1 past the frame's end. */
__noinline __s64 frame_number(struct __sk_buff *skb, const struct frame *frame, __u64 at, __u64 bytes)
{
	__u32 number = 0;

	if (!frame || at + bytes > frame->wire_bytes)
		return -1;
	for (__u64 i = 0; i < 4 && i < bytes; i++) {
		__u8 byte = 0;

		if (at + i < frame->prefix_bytes)
			byte = frame->prefix.bytes[(at + i) % PREFIX_BYTES_MAX];
		else
			bpf_skb_load_bytes(skb, at + i - frame->prefix_bytes + frame->skipped, &byte, 1);
		number = number << 8 | byte;
	}
	return number;
}
