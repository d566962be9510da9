/* The rules of the operator's policy, and the search for those that match a packet. */
#pragma once

#include "headers.h"

#define RULES_MAX 64
#define ALL_RULES (~0ULL)

/* Ordered: a greater value keeps less. */
enum keep {
	KEEP_PACKETS,
	KEEP_HEADERS,
	KEEP_NOTHING
};

/* Interfaces carry a bit for each rule that their name allows. */
struct rule {
	__u32 network[4], mask[4];
	/* 0 for any network. */
	__u32 address_bytes;
	__u16 port_low, port_high;
	__u32 by_port;
	enum keep keep;
	/* How far below the root its cgroup is, 0 for any; its id while it exists; a hash of its path. */
	__u64 cgroup_depth, cgroup_id, cgroup_hash;
};

struct policy {
	__u32 count, by_cgroup;
	/* The value of `policy_in_force` while this policy applies. */
	__u64 number;
	/* A bit for each rule whose cgroup has had a socket in another network namespace. */
	__u64 container_rules;
	struct rule rules[RULES_MAX];
};

/* A reload fills the policy that is not in force, then switches. */
struct policy policies[2];
__u32 policy_in_force;
/* Lets the verifier skip all of this on hosts that have no policy. */
const volatile bool has_policy;

static __always_inline struct policy *policy_numbered(__u32 number)
{
	return &policies[number % 2];
}

static __always_inline bool in_network(const struct rule *rule, const __u32 *address)
{
	__u32 difference = 0;

	for (int i = 0; i < 4; i++)
		difference |= (address[i] ^ rule->network[i]) & rule->mask[i];
	return !difference;
}

static __always_inline bool in_ports(const struct rule *rule, __u16 port)
{
	return port >= rule->port_low && port <= rule->port_high;
}

/* A bit for each rule whose condition holds, and for each whose condition may hold. */
struct rule_masks {
	__u64 certain, possible;
};

struct rule_search {
	struct tuple tuple;
	struct rule_masks interface, cgroup;
	__u32 number;
	__u16 addresses_unknown, ports_unknown;
	/* The results, which accumulate over searches: the least that a matching rule keeps, and the least
	 * that a possibly matching rule before it keeps. */
	enum keep keep, possible_keep;
};

/* Returns whether the search is over. */
__noinline int try_rule(__u32 index, struct rule_search *search)
{
	if (!search)
		return 1;
	const struct rule *rule = &policy_numbered(search->number)->rules[index % RULES_MAX];
	const struct tuple *tuple = &search->tuple;
	__u64 certain = search->interface.certain, possible = certain | search->interface.possible;

	if (rule->cgroup_depth) {
		certain &= search->cgroup.certain;
		possible &= search->cgroup.certain | search->cgroup.possible;
	}
	if (!(possible >> index & 1))
		return 0;
	if (rule->address_bytes && search->addresses_unknown)
		certain = 0;
	else if (rule->address_bytes &&
	         (rule->address_bytes != tuple->address_bytes ||
	          !(in_network(rule, tuple->source) || in_network(rule, tuple->destination))))
		return 0;
	if (rule->by_port && search->ports_unknown)
		certain = 0;
	else if (rule->by_port && !(has_ports(tuple) && (in_ports(rule, tuple->source_port) ||
	                                                 in_ports(rule, tuple->destination_port))))
		return 0;
	if (!(certain >> index & 1)) {
		if (rule->keep > search->possible_keep)
			search->possible_keep = rule->keep;
		return 0;
	}
	if (rule->keep > search->keep)
		search->keep = rule->keep;
	return 1;
}

static long step_rules(__u32 index, struct rule_search **search)
{
	return stop_if(try_rule(index, *search));
}

__noinline int search_rules(struct rule_search *search)
{
	if (search)
		bpf_loop(policy_numbered(search->number)->count, step_rules, &search, 0);
	return 0;
}
