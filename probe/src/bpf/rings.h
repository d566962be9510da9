/* The ring of facts. User space drains both rings on a timer, and is woken in between only under load. */
#pragma once

#include "records.h"

#define FACT_RING_BYTES (8 << 20)

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, FACT_RING_BYTES);
} facts SEC(".maps");

/* Keeps an intruder from choosing a name or tuple whose hash equals another's. */
const volatile __u64 hash_secret;

__u64 facts_lost, leases_lost;

static __always_inline __u64 mix(__u64 hash, __u64 word)
{
	hash = (hash ^ word) * 0x9e3779b97f4a7c15;
	return (hash ^ hash >> 32) + hash_secret;
}

/* A 32-bit move is the one way to make a number of a pointer. */
static __always_inline __u32 low_bits(const void *pointer)
{
	__u32 bits;

	asm volatile("%0 = %1" : "=w"(bits) : "w"((__u32)(long)pointer));
	return bits;
}

/*
 * Flags for bpf_ringbuf_submit() that wake user space about once for each `interval` bytes, a power
 * of two. A record's address says how far the ring has got, and asking the kernel would cost a call.
 */
static __always_inline __u64 wake_at_intervals(const void *record, __u32 bytes, __u32 interval)
{
	__u32 start = low_bits(record) - BPF_RINGBUF_HDR_SZ,
	      end = start + BPF_RINGBUF_HDR_SZ + ((bytes + 7) & ~7);

	return (start ^ end) >= interval ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP;
}

/* If the ring is full, user space is already awake. */
static __always_inline void wake_user_space(void)
{
	void *nothing = bpf_ringbuf_reserve(&facts, sizeof(__u64), 0);

	if (nothing)
		bpf_ringbuf_discard(nothing, BPF_RB_FORCE_WAKEUP);
}

static __always_inline void count_lost_fact(void)
{
	__sync_fetch_and_add(&facts_lost, 1);
}

/*
 * The time is read after the place in the ring is taken. So once user space has drained all that was
 * reserved by time T, it has everything stamped before T.
 */
static __always_inline void *stamp_fact(struct fact_header *header, enum fact_kind kind)
{
	if (header)
		*header = (struct fact_header){.boot_ns = bpf_ktime_get_boot_ns(), .kind = kind};
	return header;
}

static __always_inline void *reserve_fact(enum fact_kind kind, __u64 bytes)
{
	void *fact = bpf_ringbuf_reserve(&facts, bytes, 0);

	if (!fact)
		count_lost_fact();
	return stamp_fact(fact, kind);
}

/* Remote traffic causes leases, so they get half the ring: a flood cannot crowd out the rest. */
static __always_inline void *reserve_lease(enum fact_kind kind, __u64 bytes)
{
	void *fact = NULL;

	if (bpf_ringbuf_query(&facts, BPF_RB_AVAIL_DATA) < FACT_RING_BYTES / 2)
		fact = bpf_ringbuf_reserve(&facts, bytes, 0);
	if (!fact)
		__sync_fetch_and_add(&leases_lost, 1);
	return stamp_fact(fact, kind);
}

#define submit_fact(fact) \
	bpf_ringbuf_submit(fact, wake_at_intervals(fact, sizeof(*(fact)), FACT_RING_BYTES / 16))
