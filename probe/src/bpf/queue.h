/*
 * Tells which queued datagram a read took, so that a change of reader becomes a capture time.
 *
 * Arrivals and reads are counted. While arrivals = reads + what is still queued, the nth read took
 * the nth arrival. A drop, or a read still under way on another CPU, unsettles that sum, and a
 * reader who takes over meanwhile is given a span of doubt instead of a moment.
 */
#pragma once

#include "sockets.h"

#define ARRIVAL_SLOTS (1 << 16)
/* Untraced datagrams that arrive closer together may both have been captured before either did. */
#define BURST_NS MILLISECOND
/* A few microseconds, for a datagram that another CPU has counted to reach the queue. */
#define CENSUS_ATTEMPTS_MAX 512

struct arrival {
	__u64 key, captured_ns;
};

/* Shared by all sockets. An entry that is overwritten before its read only causes doubt. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, ARRIVAL_SLOTS);
	__type(key, __u32);
	__type(value, struct arrival);
} arrivals SEC(".maps");

static __always_inline __u64 arrival_key(const struct socket_state *state, __s64 index)
{
	return mix(hash_secret, state->latest.socket) + index;
}

static __always_inline struct arrival *arrival_slot(__u64 key)
{
	__u32 slot = key % ARRIVAL_SLOTS;

	return bpf_map_lookup_elem(&arrivals, &slot);
}

/* An untraced datagram has its arrival for a capture time. */
__noinline int count_arrival(struct socket_state *state, __u64 captured_ns, bool traced)
{
	if (!state)
		return 0;
	struct queue *queue = &state->queue;
	__u64 key = arrival_key(state, __sync_fetch_and_add(&queue->arrived, 1));
	__u64 previous_ns = queue->arrived_through_ns;
	struct arrival *arrival = arrival_slot(key);
	bool in_burst = captured_ns - previous_ns < BURST_NS && (!traced || queue->last_arrival_untraced);

	if (arrival)
		*arrival = (struct arrival){key, captured_ns};
	if (captured_ns <= previous_ns || in_burst) {
		__u64 from_ns = in_burst ? captured_ns - BURST_NS : captured_ns;

		if (queue->read_through_ns > queue->disorder_until_ns || from_ns < queue->disorder_from_ns ||
		    !queue->disorder_from_ns)
			queue->disorder_from_ns = from_ns;
		queue->disorder_until_ns = previous_ns;
	}
	if (captured_ns > previous_ns)
		queue->arrived_through_ns = captured_ns;
	queue->last_arrival_untraced = !traced;
	return 0;
}

/* Where the unread datagrams begin, if those captured up to `read_through_ns` are surely read. */
static __always_inline void place_in_queue(struct socket_use *use, const struct queue *queue,
                                           __u64 read_through_ns, bool settled)
{
	use->read_from_ns = use->read_sure_ns = read_through_ns + 1;
	if (read_through_ns >= queue->disorder_from_ns && read_through_ns <= queue->disorder_until_ns) {
		use->read_from_ns = queue->disorder_from_ns;
		use->read_sure_ns = queue->disorder_until_ns + 1;
	}
	if (!settled)
		use->read_sure_ns = queue->arrived_through_ns + 1;
}

/* The counts start afresh once the queue is empty and drops explain them, or have had a second to. */
static __always_inline void try_to_settle(struct queue *queue, struct sock *sk, __s64 unexplained)
{
	__u64 since_ns = READ_ONCE(queue->unsettled_since_ns);
	__u32 drops = socket_drops(sk);

	/* Another reader has just settled them. */
	if (!since_ns)
		return;
	if (unexplained != drops - queue->drops && bpf_ktime_get_boot_ns() - since_ns < SECOND)
		return;
	__sync_fetch_and_add(&queue->consumed, unexplained);
	queue->drops = drops;
	queue->read_through_ns = queue->arrived_through_ns;
	queue->unsettled_since_ns = 0;
}

struct census {
	struct socket_state *state;
	struct sock *sk;
	__s64 consumed, queued, unexplained;
};

static long take_census(__u32 attempt, struct census *census)
{
	/* In this order, a datagram that arrives meanwhile can cause doubt but cannot hide any. */
	__u32 first = queued_datagrams(census->sk, census->state->latest.kind);
	/* For an instant, datagrams that another reader is moving show in both of UDP's queues. */
	__u32 second = queued_datagrams(census->sk, census->state->latest.kind);

	census->queued = first < second ? first : second;
	census->unexplained = READ_ONCE(census->state->queue.arrived) - census->queued - census->consumed;
	return stop_if(census->unexplained <= 0);
}

/*
 * Counts a finished read, and gives `use` the place where that read began. Returns the count of reads
 * with this one, which end_read() needs.
 */
static __always_inline __s64 count_read(struct socket_state *state, struct sock *sk, struct socket_use *use)
{
	struct queue *queue = &state->queue;
	/* Reads that are counted at the same time may have taken their datagrams in either order. */
	bool alone = !__sync_fetch_and_add(&queue->readers, 1);
	__u64 read_through_ns = READ_ONCE(queue->read_through_ns);
	__s64 index = __sync_fetch_and_add(&queue->consumed, 1);
	struct census census = {state, sk, index + 1};

	if (!alone) {
		queue->contended_ns = bpf_ktime_get_boot_ns();
		if (!queue->contended_from_ns)
			queue->contended_from_ns =
			    read_through_ns > TRANSIT_NS_MAX ? read_through_ns - TRANSIT_NS_MAX : 1;
	}

	if (!take_census(0, &census) && !queue->unsettled_since_ns)
		bpf_loop(CENSUS_ATTEMPTS_MAX, take_census, &census, 0);
	__s64 unexplained = census.unexplained;
	__u64 key = arrival_key(state, index);
	struct arrival *arrival = arrival_slot(key);

	place_in_queue(use, queue, read_through_ns, alone && !unexplained && !queue->unsettled_since_ns);
	/* A negative index is a datagram older than the probe. */
	if (!unexplained && (index < 0 || (arrival && arrival->key == key))) {
		/* The exchange is a barrier: either a new user sees this read, or we see the new user. */
		if (index >= 0 && arrival)
			__sync_lock_test_and_set(&queue->read_through_ns, arrival->captured_ns);
		queue->unsettled_since_ns = 0;
		return index + 1;
	}
	if (!queue->unsettled_since_ns)
		queue->unsettled_since_ns = bpf_ktime_get_boot_ns();
	if (!census.queued)
		try_to_settle(queue, sk, unexplained);
	return index + 1;
}

/* Call once the reader has its turn. A read counted before that did not see the new turn, and has no use of
 * its own. */
static __always_inline void end_read(struct queue *queue, __s64 reads, struct socket_use *use)
{
	__u64 contended_from_ns = READ_ONCE(queue->contended_from_ns),
	      contended_ns = READ_ONCE(queue->contended_ns);

	/* The counts themselves are open to races then, so they are not trusted until a second after. */
	if (contended_from_ns && bpf_ktime_get_boot_ns() - contended_ns > SECOND)
		queue->contended_from_ns = contended_from_ns = 0;
	if (contended_from_ns && contended_from_ns < use->read_from_ns)
		use->read_from_ns = contended_from_ns;
	if (contended_from_ns || READ_ONCE(queue->consumed) != reads)
		use->read_sure_ns = READ_ONCE(queue->arrived_through_ns) + 1;
	__sync_fetch_and_sub(&queue->readers, 1);
}

/* As count_read(), for a packet socket. Its arrivals are not seen, so only an empty queue settles it. */
static __always_inline void count_frame_read(struct queue *queue, __u32 queued, __u64 now,
                                             struct socket_use *use)
{
	queue->arrived_through_ns = now;
	place_in_queue(use, queue, queue->read_through_ns, !queue->unsettled_since_ns);
	queue->unsettled_since_ns = queued ? now : 0;
	if (!queued)
		queue->read_through_ns = now;
}
