/*
 * The ring of packets, in memory that user space maps. A BPF ring buffer would cost five kernel calls
 * and a lock for each packet, and room for a size class in place of the packet's own size.
 *
 * A record is a tag, then the wire record. It is whole once its tag is its position, scrambled with a
 * secret so that no payload of an earlier lap can pose as one. The ring is cut into chunks, each with
 * room for a record to run past its end.
 */
#pragma once

#include "frame.h"

#define CAPTURED_BYTES_MAX 262144
/* Each failure means that another CPU has just succeeded. */
#define RESERVE_ATTEMPTS_MAX 32
#define COPY_STEP_BYTES 32
/* Up to here, a copy in place is quicker than a call. */
#define SHORT_PACKET_BYTES_MAX 256

struct packet_record {
	__u64 tag;
	struct packet_header header;
	__u8 frame[];
};

/* User space gives it its sizes. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(key_size, sizeof(__u32));
	__uint(value_size, sizeof(__u64));
} packet_chunks SEC(".maps");

/* The sizes are powers of two. */
const volatile __u64 packet_ring_bytes, packet_chunk_bits, packet_wake_bytes, tag_secret;
/* On x86 no store overtakes another, and an exchange would wait for the copy to reach the cache. */
const volatile bool stores_keep_order;

/* Counts of bytes, each on a cache line of its own. */
struct position {
	__u64 bytes, unshared[15];
} __attribute__((aligned(64))) packets_reserved, packets_released;

static __always_inline bool reserve_packet(__u64 bytes, __u64 *position)
{
	__u64 start = READ_ONCE(packets_reserved.bytes);

	for (int i = 0; i < RESERVE_ATTEMPTS_MAX; i++) {
		__s64 used = start + bytes - READ_ONCE(packets_released.bytes);

		if (used > (__s64)packet_ring_bytes)
			return false;
		*position = start;
		start = __sync_val_compare_and_swap(&packets_reserved.bytes, start, start + bytes);
		if (start == *position)
			return true;
	}
	return false;
}

static __always_inline bool copy_step(struct __sk_buff *skb, __u8 *to, __u64 at)
{
	void *from = (void *)(long)skb->data + at;

	if (from + COPY_STEP_BYTES > (void *)(long)skb->data_end)
		return false;
	__builtin_memcpy((__u64 *)(to + at), (__u64 *)from, COPY_STEP_BYTES);
	return true;
}

/* The last step overlaps the one before, so that nothing is written past the record. */
static __always_inline bool copy_short_packet(struct __sk_buff *skb, __u8 *to, __u64 bytes)
{
	__u64 last = bytes - COPY_STEP_BYTES;

	barrier_var(last);
	if (last > SHORT_PACKET_BYTES_MAX - COPY_STEP_BYTES || !copy_step(skb, to, last))
		return false;
	for (__u64 at = 0; at < SHORT_PACKET_BYTES_MAX - COPY_STEP_BYTES; at += COPY_STEP_BYTES)
		if (at >= last || !copy_step(skb, to, at))
			break;
	return true;
}

static __always_inline void copy_frame(struct __sk_buff *skb, const struct frame *frame, __u8 *to,
                                       __u64 bytes)
{
	__u64 prefix_bytes = frame->prefix_bytes, last = bytes - prefix_bytes - 1;

	if (!prefix_bytes && copy_short_packet(skb, to, bytes))
		return;
	/* The record has room for the whole prefix, since it is rounded up and has the Ethernet header. */
	if (prefix_bytes)
		__builtin_memcpy((__u32 *)to, (__u32 *)&frame->prefix, PREFIX_BYTES_MAX);
	/* Older verifiers cannot learn from a comparison that a length is not zero. */
	barrier_var(last);
	barrier_var(prefix_bytes);
	if (prefix_bytes <= PREFIX_BYTES_MAX && last < CAPTURED_BYTES_MAX)
		bpf_skb_load_bytes(skb, frame->skipped, to + prefix_bytes, last + 1);
}

/* `header` has the time of an earlier capture, if any. Returns this one's, or 0 if the ring is full. */
static __always_inline __u64 copy_packet(struct __sk_buff *skb, const struct frame *frame,
                                         const struct packet_header *header)
{
	__u64 bytes = (__builtin_offsetof(struct packet_record, frame) + header->captured_bytes + 7) & ~7ULL;
	struct packet_record *record;
	__u64 position, now;
	__u32 chunk;

	if (!reserve_packet(bytes, &position))
		return 0;
	/* After the reservation: see stamp_fact(). */
	now = bpf_ktime_get_boot_ns();
	chunk = (position & (packet_ring_bytes - 1)) >> packet_chunk_bits;
	record = bpf_map_lookup_elem(&packet_chunks, &chunk);
	if (!record)
		return 0;
	record = (void *)record + (position & ((1ULL << packet_chunk_bits) - 1) & ~7ULL);
	record->header = *header;
	record->header.boot_ns = now;
	if (header->boot_ns)
		record->header.age_ns = now - header->boot_ns;
	copy_frame(skb, frame, record->frame, header->captured_bytes);
	barrier();
	if (stores_keep_order)
		READ_ONCE(record->tag) = position ^ tag_secret;
	else
		__sync_lock_test_and_set(&record->tag, position ^ tag_secret);
	if ((position ^ (position + bytes)) >= packet_wake_bytes)
		wake_user_space();
	return now;
}
