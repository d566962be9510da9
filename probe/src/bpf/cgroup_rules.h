/* Finds which rules' cgroups hold the sockets at a packet's ends. */
#pragma once

#include "interfaces.h"
#include "paths.h"
#include "receivers.h"
#include "rules.h"
#include "scan.h"

#define CGROUP_FLOWS_MAX 65536
#define CONTAINER_NETWORKS_MAX 32768

struct cgroup_flow {
	struct tuple inbound;
	__u64 policy;
};

/* The cgroup rules for inbound packets of sockets that cannot be looked up from our namespace. */
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, CGROUP_FLOWS_MAX);
	__type(key, struct cgroup_flow);
	__type(value, __u64);
} cgroup_flows SEC(".maps");

struct container_network {
	__u32 network, policy;
};

/* By network namespace other than ours, the rules whose cgroups have had a socket there. */
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, CONTAINER_NETWORKS_MAX);
	__type(key, struct container_network);
	__type(value, __u64);
} container_networks SEC(".maps");

/* Nonzero for each port on which a packet from outside has reached a socket in our own namespace. */
__u8 delivered_ports[1 << 16];

/* Scratch space. The kernel makes one cgroup at a time. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct reversed_path);
} cgroup_path SEC(".maps");

struct cgroup_match {
	struct policy *policy;
	struct cgroup *cgroup;
	__u64 rules;
};

__noinline int is_within(__u64 cgroup, __u64 depth, __u64 id)
{
	struct cgroup *ancestor = cgroup_ancestor((void *)cgroup, scope.cgroup_level + depth);

	return ancestor && BPF_CORE_READ(ancestor, kn, id) == id;
}

static long match_cgroup(__u32 index, struct cgroup_match *match)
{
	struct rule *rule = &match->policy->rules[index % RULES_MAX];

	match->rules |= (__u64)(is_within((__u64)match->cgroup, rule->cgroup_depth, rule->cgroup_id) & 1)
	                << index;
	return 0;
}

/* A bit for each rule whose cgroup holds the socket. */
__noinline __u64 rules_of_socket(__u32 number, __u64 sk)
{
	struct cgroup_match match = {
	    .policy = policy_numbered(number),
	    .cgroup = BPF_CORE_READ((struct sock *)sk, sk_cgrp_data.cgroup),
	};

	bpf_loop(match.policy->count, match_cgroup, &match, 0);
	return match.rules;
}

/* With container rules an absent flow is an unknown one, so a flow that no rule covers is stored too. */
__noinline int note_cgroup_flow(__u32 number, const struct tuple *inbound, __u64 rules)
{
	if (!inbound)
		return 0;
	struct cgroup_flow flow = {*inbound, number};
	__u64 *known = bpf_map_lookup_elem(&cgroup_flows, &flow);

	if (known ? *known != rules : rules || policy_numbered(number)->container_rules)
		bpf_map_update_elem(&cgroup_flows, &flow, &rules, BPF_ANY);
	return 0;
}

/* Adds the flow's rules to `rules`, and returns whether the flow is known. */
__noinline int add_flow_rules(__u32 number, const struct tuple *inbound, __u64 *rules)
{
	if (!inbound || !rules)
		return false;
	struct cgroup_flow flow = {*inbound, number};
	__u64 *known = bpf_map_lookup_elem(&cgroup_flows, &flow);

	if (!known)
		return false;
	*rules |= *known;
	return true;
}

/* The far side of NAT sees a socket's inbound packets under another tuple. */
__noinline int follow_cgroup_translation(__u32 number, const struct translation *translation)
{
	struct tuple inbound;
	__u64 rules = 0;

	if (!translation)
		return 0;
	reverse_tuple(&inbound, &translation->initiator);
	if (add_flow_rules(number, &inbound, &rules))
		note_cgroup_flow(number, &translation->responder, rules);
	reverse_tuple(&inbound, &translation->responder);
	rules = 0;
	if (add_flow_rules(number, &inbound, &rules))
		note_cgroup_flow(number, &translation->initiator, rules);
	return 0;
}

/* For a packet that has reached its socket. `network` is 0 for our own namespace. */
static __always_inline void note_cgroup_delivery(struct __sk_buff *skb, const struct tuple *tuple,
                                                 __u32 network)
{
	__u32 number = READ_ONCE(policy_in_force);
	struct policy *policy = policy_numbered(number);

	if (!policy->by_cgroup)
		return;
	if (!network && skb->ifindex != LOOPBACK_IFINDEX)
		delivered_ports[tuple->destination_port] = 1;
	if (network || policy->container_rules)
		note_cgroup_flow(number, tuple, rules_of_socket(number, (__u64)kernel_socket(skb->sk)));
}

__noinline int match_sender_cgroups(struct __sk_buff *skb, struct rule_search *search)
{
	struct bpf_sock *sender = skb->sk;
	struct tuple reply;

	if (!search)
		return 0;
	reverse_tuple(&reply, &search->tuple);
	sender = sender ? bpf_sk_fullsock(sender) : NULL;
	if (!sender || is_kernel_socket(kernel_socket(sender)))
		return add_flow_rules(search->number, &reply, &search->cgroup.certain);
	search->cgroup.certain = rules_of_socket(search->number, (__u64)kernel_socket(sender));
	return note_cgroup_flow(search->number, &reply, search->cgroup.certain);
}

/* For a packet that is arriving, or on the loopback device. */
__noinline int match_inbound_cgroups(struct __sk_buff *skb, struct rule_search *search, bool is_loopback)
{
	__u64 rules = 0, receiver;
	bool is_known;

	if (!search)
		return 0;
	const struct tuple *tuple = &search->tuple;
	struct sock *sk = (void *)find_receiver(skb, tuple);

	receiver = sk && !is_routed_onward(skb, tuple);
	/* Destination NAT comes after this hook, and can divert a packet from an unconnected socket. */
	if (receiver && (is_loopback || BPF_CORE_READ(sk, __sk_common.skc_dport) || is_kernel_socket(sk)))
		is_known = true;
	else
		is_known = add_flow_rules(search->number, tuple, &rules) ||
		           (receiver && delivered_ports[tuple->destination_port]);
	if (receiver)
		rules |= rules_of_socket(search->number, (__u64)sk);
	if (receiver && is_known)
		note_cgroup_flow(search->number, tuple, rules);
	search->cgroup.certain |= rules;
	if (!is_known && !is_loopback && has_ports(tuple))
		search->cgroup.possible = policy_numbered(search->number)->container_rules;
	return 0;
}

/* For a packet that is leaving, possibly into a container. */
__noinline int match_outbound_cgroups(struct __sk_buff *skb, struct rule_search *search,
                                      const struct interface *interface)
{
	if (!search || !interface || add_flow_rules(search->number, &search->tuple, &search->cgroup.certain))
		return 0;
	__u64 container_rules = policy_numbered(search->number)->container_rules;

	if (!container_rules || !has_ports(&search->tuple))
		return 0;
	if (interface->repeats_members) {
		search->cgroup.possible = container_rules;
	} else if (interface->has_peer) {
		struct container_network key = {get_peer_network(skb), search->number};
		__u64 *rules = bpf_map_lookup_elem(&container_networks, &key);

		search->cgroup.possible = rules ? *rules : 0;
	}
	/* A transit flow reaches no socket here, so this is the only chance to learn that it has none. */
	if (!search->cgroup.possible && skb->ingress_ifindex)
		note_cgroup_flow(search->number, &search->tuple, 0);
	return 0;
}

/* `index` is that of either policy, since the spare one may be about to apply. */
__noinline int note_container_socket(__u32 index, __u64 sk)
{
	struct policy *policy = policy_numbered(index);
	struct container_network key = {get_socket_network((void *)sk), policy->number};
	__u64 rules, *known;

	if (!policy->by_cgroup || key.network == scope.network)
		return 0;
	rules = rules_of_socket(index, sk);
	if (!rules)
		return 0;
	__sync_fetch_and_or(&policy->container_rules, rules);
	bpf_map_update_elem(&container_networks, &key, &rules, BPF_NOEXIST);
	known = bpf_map_lookup_elem(&container_networks, &key);
	if (known)
		__sync_fetch_and_or(known, rules);
	return 0;
}

SEC("?cgroup/sock_create")
int note_created_socket(struct bpf_sock *view)
{
	__u64 sk = (__u64)kernel_socket(view);

	note_container_socket(0, sk);
	note_container_socket(1, sk);
	return 1;
}

/* Run for the spare policy before it applies. */
SEC("?iter/task_file")
int scan_container_sockets(struct bpf_iter__task_file *ctx)
{
	struct sock *sk = get_scanned_socket(ctx);

	if (sk && read_socket_kind(sk))
		note_container_socket(policy_in_force + 1, (__u64)sk);
	return 0;
}

struct cgroup_naming {
	struct reversed_path *path;
	__u64 hash, id;
};

/* FNV-1a. */
static long hash_path_byte(__u32 index, struct cgroup_naming *naming)
{
	naming->hash = (naming->hash ^ naming->path->names[index % PATH_BYTES_MAX]) * 0x100000001b3;
	return 0;
}

static long adopt_cgroup(__u32 index, struct cgroup_naming *naming)
{
	struct rule *rule = &policy_numbered(index / RULES_MAX)->rules[index % RULES_MAX];

	if (rule->cgroup_hash == naming->hash)
		rule->cgroup_id = naming->id;
	return 0;
}

/* A service that restarts gets a new cgroup of the same name, which its rule must cover from the start. */
SEC("?tp_btf/cgroup_mkdir")
int BPF_PROG(cgroup_made, struct cgroup *cgroup)
{
	__u32 zero = 0;
	struct cgroup_naming naming = {bpf_map_lookup_elem(&cgroup_path, &zero), 0xcbf29ce484222325,
	                               cgroup->kn->id};

	if (!naming.path || (__u64)cgroup_ancestor(cgroup, scope.cgroup_level) != scope.cgroup)
		return 0;
	spell_cgroup(naming.path, cgroup);
	bpf_loop(naming.path->bytes, hash_path_byte, &naming, 0);
	bpf_loop(2 * RULES_MAX, adopt_cgroup, &naming, 0);
	return 0;
}
