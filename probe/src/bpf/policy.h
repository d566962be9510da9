/*
 * Applies the operator's policy: the first rule that matches says how much of a packet to keep. Where a rule
 * may match but that cannot be known yet, the packet gets the least that any possible outcome keeps.
 */
#pragma once

#include "cgroup_rules.h"
#include "encapsulation.h"

#define DATAGRAMS_IN_FLIGHT_MAX 4096
/* After this long, a datagram's identification may have passed to another. */
#define FRAGMENT_LIFETIME_NS SECOND
/* A verdict is an `enum keep`, with this bit if a rule that only possibly matches decided it. */
#define VERDICT_UNDECIDED 4
#define VERDICT_KEEP_MASK 3

struct fragmented_datagram {
	/* With the datagram's identification for ports. */
	struct tuple tuple;
	__u64 ifindex;
};

struct fragment_verdict {
	__u64 expiry_ns, verdict;
};

/* The verdict on each first fragment. Later fragments have no ports, and so follow it. */
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, DATAGRAMS_IN_FLIGHT_MAX);
	__type(key, struct fragmented_datagram);
	__type(value, struct fragment_verdict);
} fragments_kept SEC(".maps");

struct policy_evaluation {
	struct rule_search search;
	/* The inner packet's, and those of any packet inside that. */
	struct headers inner, nested;
};

/* Too large for the stack. The capture programs run with softirqs disabled, and so one at a time on a CPU. */
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct policy_evaluation);
} policy_evaluations SEC(".maps");

static __always_inline struct fragmented_datagram identify_datagram(struct __sk_buff *skb,
                                                                    const struct headers *headers)
{
	struct fragmented_datagram datagram = {headers->tuple, skb->ifindex};

	datagram.tuple.source_port = headers->fragment_id;
	datagram.tuple.destination_port = headers->fragment_id >> 16;
	return datagram;
}

/* Gives the search the results of the first fragment's, and returns whether there were any. */
__noinline int load_fragment_verdict(struct __sk_buff *skb, const struct headers *headers,
                                     struct rule_search *search)
{
	if (!headers || !search)
		return false;
	struct fragmented_datagram datagram = identify_datagram(skb, headers);
	struct fragment_verdict *first = bpf_map_lookup_elem(&fragments_kept, &datagram);

	if (!first || first->expiry_ns < bpf_ktime_get_boot_ns())
		return false;
	enum keep keep = first->verdict & VERDICT_KEEP_MASK;

	if (first->verdict & VERDICT_UNDECIDED)
		search->possible_keep = keep > search->possible_keep ? keep : search->possible_keep;
	else
		search->keep = keep > search->keep ? keep : search->keep;
	return true;
}

__noinline int store_fragment_verdict(struct __sk_buff *skb, const struct headers *headers, __u32 verdict)
{
	if (!headers || !headers->fragment || headers->later_fragment)
		return 0;
	struct fragmented_datagram datagram = identify_datagram(skb, headers);
	struct fragment_verdict first = {bpf_ktime_get_boot_ns() + FRAGMENT_LIFETIME_NS, verdict};

	return bpf_map_update_elem(&fragments_kept, &datagram, &first, BPF_ANY);
}

/* Searches the rules for one layer of the packet. `search->interface` is set. */
__noinline int evaluate_layer(struct __sk_buff *skb, struct rule_search *search,
                              const struct headers *headers, const struct interface *interface,
                              bool is_inbound)
{
	if (!search || !headers || !interface)
		return 0;
	search->tuple = headers->tuple;
	/* In IPv6 the protocol of a later fragment can be that of an extension header. */
	search->ports_unknown = headers->later_fragment && !is_icmp(headers->tuple.protocol);
	search->cgroup = (struct rule_masks){.possible = headers->later_fragment ? ALL_RULES : 0};
	if (policy_numbered(search->number)->by_cgroup && !headers->later_fragment) {
		match_sender_cgroups(skb, search);
		if (is_inbound || interface->loopback)
			match_inbound_cgroups(skb, search, interface->loopback);
		else
			match_outbound_cgroups(skb, search, interface);
	}
	return search_rules(search);
}

/* For an inner packet of which nothing is known. */
static __always_inline void evaluate_unknown_layer(struct rule_search *search)
{
	search->addresses_unknown = search->ports_unknown = true;
	search->cgroup = (struct rule_masks){.possible = ALL_RULES};
	search_rules(search);
}

/* Whether a process, and not a tunnel device, sends or receives this datagram. */
__noinline int is_process_datagram(struct __sk_buff *skb, const struct tuple *tuple,
                                   const struct packet_header *header)
{
	if (!tuple || !header || tuple->protocol != IPPROTO_UDP)
		return false;
	if (header->turn)
		return true;
	struct sock *receiver = header->flags & PACKET_EGRESS ? NULL : (void *)find_receiver(skb, tuple);

	return receiver && !is_kernel_socket(receiver) && !is_routed_onward(skb, tuple);
}

static __always_inline const struct interface *get_tunnel_interface(void)
{
	__u32 ifindex = TUNNEL_IFINDEX;

	return bpf_map_lookup_elem(&first_interfaces, &ifindex);
}

/* For a fragment that has arrived ahead of its first. */
static __always_inline bool may_belong_to_tunnel(const struct headers *headers)
{
	const struct interface *tunnel = get_tunnel_interface();

	return tunnel && tunnel->present && headers->tuple.protocol != IPPROTO_TCP &&
	       !is_icmp(headers->tuple.protocol);
}

/* Sets the interface conditions for a packet inside a tunnel, whose device is not known. */
static __always_inline void select_tunnel_rules(struct rule_search *search)
{
	const struct interface *tunnel = get_tunnel_interface();

	if (!tunnel)
		return;
	search->interface.possible |= search->interface.certain | tunnel->upper_rules[search->number % 2];
	search->interface.certain = tunnel->rules[search->number % 2];
}

static __always_inline __u32 get_verdict(const struct rule_search *search)
{
	return search->possible_keep > search->keep ? search->possible_keep | VERDICT_UNDECIDED
	                                            : search->keep;
}

/* Adds what the rules say of the packet inside this one, if there is one. */
static __always_inline void evaluate_inner_packet(struct __sk_buff *skb, struct policy_evaluation *evaluation,
                                                  const struct headers *outer,
                                                  const struct packet_header *header,
                                                  const struct interface *interface)
{
	struct rule_search *search = &evaluation->search;
	struct headers *inner = &evaluation->inner;
	enum keep outer_keep = search->keep, outer_possible_keep = search->possible_keep;
	enum encapsulation encapsulation;

	*inner = (struct headers){};
	encapsulation = parse_encapsulation(skb, outer, inner);
	if (encapsulation == ENCAPSULATION_NONE)
		return;
	if (encapsulation != ENCAPSULATION_QUOTE)
		select_tunnel_rules(search);
	evaluation->nested = (struct headers){};
	if (encapsulation == ENCAPSULATION_UNPARSED || encapsulation == ENCAPSULATION_ENCRYPTED) {
		evaluate_unknown_layer(search);
	} else if (!inner->later_fragment || !load_fragment_verdict(skb, inner, search)) {
		evaluate_layer(skb, search, inner, interface,
		               encapsulation == ENCAPSULATION_TUNNEL && !(header->flags & PACKET_EGRESS));
		if (parse_encapsulation(skb, inner, &evaluation->nested) != ENCAPSULATION_NONE)
			evaluate_unknown_layer(search);
		store_fragment_verdict(skb, inner, get_verdict(search));
	}
	/*
	 * The outer headers stay where they reveal nothing of the inner packet, and where a process could
	 * forge an inner packet to hide its own flow.
	 */
	if ((get_verdict(search) & VERDICT_KEEP_MASK) != KEEP_PACKETS &&
	    (encapsulation == ENCAPSULATION_ENCRYPTED || is_process_datagram(skb, &outer->tuple, header))) {
		search->keep = outer_keep;
		search->possible_keep =
		    outer_possible_keep > KEEP_HEADERS ? outer_possible_keep : KEEP_HEADERS;
	}
}

/* Returns the verdict on the packet. */
__noinline int apply_policy(struct __sk_buff *skb, const struct headers *headers,
                            const struct packet_header *header, const struct interface *interface)
{
	__u32 zero = 0, number = READ_ONCE(policy_in_force), verdict;
	struct policy_evaluation *evaluation = bpf_map_lookup_elem(&policy_evaluations, &zero);

	if (!evaluation || !headers || !header || !interface)
		return KEEP_NOTHING | VERDICT_UNDECIDED;
	struct rule_search *search = &evaluation->search;

	*search = (struct rule_search){.number = number};
	if (headers->later_fragment && load_fragment_verdict(skb, headers, search))
		return get_verdict(search);
	search->interface.certain = interface->rules[number % 2];
	if (skb->vlan_present || headers->network > ETH_HLEN)
		search->interface.possible = interface->upper_rules[number % 2];
	evaluate_layer(skb, search, headers, interface, !(header->flags & PACKET_EGRESS));
	if (headers->later_fragment && may_belong_to_tunnel(headers)) {
		select_tunnel_rules(search);
		evaluate_unknown_layer(search);
	} else if (headers->tuple.protocol != IPPROTO_TCP) {
		evaluate_inner_packet(skb, evaluation, headers, header, interface);
	}
	verdict = get_verdict(search);
	store_fragment_verdict(skb, headers, verdict);
	return verdict;
}
