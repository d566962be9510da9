/* Facts that traffic reveals. Each is stated when it changes, and again every 8.6 s while it is in use. */
#pragma once

#include "compat.h"
#include "trail.h"

#define LEASE_SLOTS (1 << 19)
#define LEASE_PERIOD_BITS 33

/* By subject, a hash of what was stated last. A collision only repeats a fact. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, LEASE_SLOTS);
	__type(key, __u32);
	__type(value, __u64);
} leases SEC(".maps");

/* User space changes it to have every lease stated again. */
__u64 lease_epoch;

struct lease {
	__u64 *slot, statement;
};

static __always_inline bool lease_is_due(struct lease *lease, __u64 subject, __u64 holder, __u64 now)
{
	__u32 slot = subject % LEASE_SLOTS;
	/* The subject staggers the periods, so that leases do not all fall due at once. */
	__u64 period = (now + (subject >> (64 - LEASE_PERIOD_BITS))) >> LEASE_PERIOD_BITS;

	lease->slot = bpf_map_lookup_elem(&leases, &slot);
	lease->statement = mix(mix(subject, holder), period + lease_epoch);
	return lease->slot && *lease->slot != lease->statement;
}

static __always_inline void mark_stated(struct lease *lease)
{
	*lease->slot = lease->statement;
}

__noinline int state_translation(const struct translation *translation, const struct onset *onset)
{
	struct translation_fact *fact;
	struct lease lease;

	if (!translation || !onset)
		return 0;
	__u64 initiator = hash_tuple(FACT_TRANSLATION, &translation->initiator);
	__u64 responder = hash_tuple(~FACT_TRANSLATION, &translation->responder);
	struct lease mirror;
	/* Either end may pass to another connection and come back. */
	bool due = lease_is_due(&lease, initiator, responder, onset->sure_ns);

	due |= lease_is_due(&mirror, responder, initiator, onset->sure_ns);
	if (!due || !lease.slot || !mirror.slot)
		return 0;
	fact = reserve_lease(FACT_TRANSLATION, sizeof(*fact));
	if (fact) {
		fact->translation = *translation;
		fact->onset = *onset;
		mark_stated(&mirror);
		submit_fact(fact);
		mark_stated(&lease);
	}
	return 0;
}

__noinline int state_forwarding(const struct tuple *tuple, __u64 now)
{
	struct forwarding_fact *fact;
	struct lease lease;

	if (!tuple || !lease_is_due(&lease, hash_tuple(FACT_FORWARDING, tuple), 0, now))
		return 0;
	fact = reserve_lease(FACT_FORWARDING, sizeof(*fact));
	if (fact) {
		fact->tuple = *tuple;
		submit_fact(fact);
		mark_stated(&lease);
	}
	return 0;
}

static __always_inline void read_conntrack_tuple(struct tuple *tuple, struct nf_conntrack_tuple *from)
{
	tuple->address_bytes = BPF_CORE_READ(from, src.l3num) == AF_INET ? 4 : 16;
	tuple->protocol = BPF_CORE_READ(from, dst.protonum);
	bpf_core_read(tuple->source, 16, &from->src.u3);
	bpf_core_read(tuple->destination, 16, &from->dst.u3);
	tuple->source_port = bpf_ntohs(BPF_CORE_READ(from, src.u.all));
	tuple->destination_port = bpf_ntohs(BPF_CORE_READ(from, dst.u.all));
	if (is_icmp(tuple->protocol))
		set_icmp_ports(tuple, tuple->destination_port >> 8, tuple->source_port);
	else if (tuple->protocol != IPPROTO_TCP && tuple->protocol != IPPROTO_UDP)
		tuple->source_port = tuple->destination_port = 0;
}

/* Returns whether NAT applies to the packet. */
static __always_inline bool read_translation(struct __sk_buff *skb, struct translation *translation)
{
	struct nf_conn *entry = nat_entry(skb);

	if (!entry)
		return false;
	read_conntrack_tuple(&translation->initiator, &entry->tuplehash[0].tuple);
	read_conntrack_tuple(&translation->responder, &entry->tuplehash[1].tuple);
	return true;
}
