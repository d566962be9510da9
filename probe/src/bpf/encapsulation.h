/*
 * Parses the packet inside a tunnel's outer packet or an ICMP error. UDP tunnels are recognised by their
 * headers, since their ports are configurable. Any sender can forge those, so callers check its origin.
 */
#pragma once

#include "headers.h"

#define GRE_CHECKSUM 0x80
#define GRE_KEY 0x20
#define GRE_SEQUENCE 0x10
#define VXLAN_VALID_VNI 0x08
#define VXLAN_GROUP_POLICY 0x80
#define WIREGUARD_DATA 4
#define PROTOCOL_ETHERIP 97
#define PROTOCOL_L2TP 115

enum encapsulation {
	ENCAPSULATION_NONE,
	/* VXLAN, Geneve, GRE or IP in IP. */
	ENCAPSULATION_TUNNEL,
	/* The start of the packet that caused an ICMP error. */
	ENCAPSULATION_QUOTE,
	/* A tunnel in clear text whose inner headers are not parsed. */
	ENCAPSULATION_UNPARSED,
	/* ESP or WireGuard. */
	ENCAPSULATION_ENCRYPTED,
};

struct tunnel_header {
	__u8 flags, version;
	__be16 ethertype;
	__u8 identifier[3], reserved;
};

static __always_inline bool is_parsed_ethertype(__be16 ethertype)
{
	return ethertype == bpf_htons(ETH_P_TEB) || ethertype == bpf_htons(ETH_P_IP) ||
	       ethertype == bpf_htons(ETH_P_IPV6);
}

/* Sets `header->ethertype`, and advances `offset` past the tunnel's header. */
static __always_inline enum encapsulation parse_udp_tunnel(struct tunnel_header *header, __u32 *offset)
{
	if (header->flags == WIREGUARD_DATA && !header->version && !header->ethertype)
		return ENCAPSULATION_ENCRYPTED;
	if (header->reserved)
		return ENCAPSULATION_NONE;
	/* Geneve's first byte has its version, 0, and the length of its options in words. */
	if (header->flags < 0x40 && is_parsed_ethertype(header->ethertype))
		*offset += header->flags * 4;
	else if ((header->flags & ~VXLAN_GROUP_POLICY) == VXLAN_VALID_VNI)
		header->ethertype = bpf_htons(ETH_P_TEB);
	else
		return ENCAPSULATION_NONE;
	*offset += sizeof(*header);
	return ENCAPSULATION_TUNNEL;
}

static __always_inline bool is_icmp_error(const struct tuple *tuple)
{
	/* See set_icmp_ports(). */
	__u16 type = tuple->source_port ^ 0xff00;

	if (tuple->source_port != tuple->destination_port)
		return false;
	if (tuple->protocol == IPPROTO_ICMPV6)
		return type >= 1 && type <= 4;
	return (type >= 3 && type <= 5) || type == 11 || type == 12;
}

/* Returns an `enum encapsulation`. For a tunnel or a quote it fills `inner`, which must be zeroed. */
__noinline int parse_encapsulation(struct __sk_buff *skb, const struct headers *outer, struct headers *inner)
{
	enum encapsulation encapsulation = ENCAPSULATION_TUNNEL;
	struct tunnel_header header __attribute__((aligned(4)));

	if (!outer || !inner || !outer->tuple.address_bytes || outer->later_fragment)
		return ENCAPSULATION_NONE;
	__u32 offset = outer->end;

	if (load_header(skb, offset, &header, sizeof(header)))
		return ENCAPSULATION_NONE;
	switch (outer->tuple.protocol) {
	case IPPROTO_UDP:
		encapsulation = parse_udp_tunnel(&header, &offset);
		break;
	case IPPROTO_GRE:
		offset += 4 + (header.flags & GRE_CHECKSUM ? 4 : 0) + (header.flags & GRE_KEY ? 4 : 0) +
		          (header.flags & GRE_SEQUENCE ? 4 : 0);
		if (!is_parsed_ethertype(header.ethertype))
			return ENCAPSULATION_UNPARSED;
		break;
	case IPPROTO_ICMP:
	case IPPROTO_ICMPV6:
		encapsulation = is_icmp_error(&outer->tuple) ? ENCAPSULATION_QUOTE : ENCAPSULATION_NONE;
		/* fallthrough */
	case IPPROTO_IPIP:
	case IPPROTO_IPV6:
		header.ethertype = header.flags >> 4 == 4 ? bpf_htons(ETH_P_IP) : bpf_htons(ETH_P_IPV6);
		break;
	case IPPROTO_ESP:
		return ENCAPSULATION_ENCRYPTED;
	case IPPROTO_AH:
	case IPPROTO_ETHERNET:
	case IPPROTO_MPLS:
	case PROTOCOL_ETHERIP:
	case PROTOCOL_L2TP:
		return ENCAPSULATION_UNPARSED;
	default:
		return ENCAPSULATION_NONE;
	}
	if (encapsulation != ENCAPSULATION_TUNNEL && encapsulation != ENCAPSULATION_QUOTE)
		return encapsulation;
	inner->network = offset;
	if (header.ethertype == bpf_htons(ETH_P_TEB))
		header.ethertype = parse_ethernet(skb, offset, inner);
	parse_network(skb, header.ethertype, inner);
	return encapsulation;
}
