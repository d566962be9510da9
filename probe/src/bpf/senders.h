/*
 * Which user last sent on a datagram socket of our own network, and in which turn. The socket's storage
 * says so too, but behind three pointers, each a cache miss on a host with many sockets.
 */
#pragma once

#include "processes.h"

#define TURN_MASK 0xffffULL
#define SENDER_SLOTS (1 << 17)

/* By cookie, a hash of socket and user above the turn, or 0. A collision only costs the shortcut. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, SENDER_SLOTS);
	__type(key, __u32);
	__type(value, __u64);
} senders SEC(".maps");

static __always_inline __u64 *sender_slot(__u64 socket)
{
	__u32 slot = socket % SENDER_SLOTS;

	return bpf_map_lookup_elem(&senders, &slot);
}

/* After a loss nothing matches, so that the socket is stated again. */
static __always_inline __u64 sender_hash(__u64 socket, __u64 user)
{
	return mix(mix(user, socket), epoch) & ~TURN_MASK;
}

static __always_inline void forget_sender(__u64 socket)
{
	__u64 *slot = sender_slot(socket);

	if (slot)
		*slot = 0;
}

/* `latest` is the socket's word for its latest user and turn. */
static __always_inline void remember_sender(__u64 socket, __u64 user, __u32 turn, __u64 *latest)
{
	__u64 *slot = sender_slot(socket);

	/* A sender in doubt has a turn that is not its own. */
	if (!slot || READ_ONCE(*latest) != (user | turn))
		return;
	/* The exchange is a barrier: either a new user clears the slot after it, or we see the new user. */
	__sync_lock_test_and_set(slot, sender_hash(socket, user) | turn);
	if (READ_ONCE(*latest) != (user | turn))
		*slot = 0;
}
