/* Reads a packet's tuple, by the same rules as the enricher: see Tuple in common.proto. */
#pragma once

#include "rings.h"

#define EXTENSION_HEADERS_MAX 8
#define VLAN_TAGS_MAX 3
#define VLAN_TAG_BYTES 4
#define ARP_BYTES 28
#define TCP_FIN 0x01
#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_ACK 0x10

struct headers {
	struct tuple tuple;
	/* Where the IP header starts, and where the headers end. */
	__u32 network, end;
	/* Bits that NAT and routing keep, and that differ between the packets of a flow. */
	__u32 mark;
	__u8 tcp_flags, fragment, later_fragment, for_a_group;
	__u32 fragment_id;
};

static __always_inline void reverse_tuple(struct tuple *reversed, const struct tuple *tuple)
{
	__builtin_memcpy(reversed->source, tuple->destination, sizeof(tuple->source));
	__builtin_memcpy(reversed->destination, tuple->source, sizeof(tuple->source));
	reversed->source_port = tuple->destination_port;
	reversed->destination_port = tuple->source_port;
	reversed->protocol = tuple->protocol;
	reversed->address_bytes = tuple->address_bytes;
}

static __always_inline __u64 hash_tuple(__u64 hash, const struct tuple *tuple)
{
	const __u64 *words = (const void *)tuple;

	return mix(mix(mix(mix(mix(hash, words[0]), words[1]), words[2]), words[3]), words[4]);
}

static __always_inline bool has_ports(const struct tuple *tuple)
{
	return tuple->protocol == IPPROTO_TCP || tuple->protocol == IPPROTO_UDP;
}

static __always_inline bool is_icmp(__u16 protocol)
{
	return protocol == IPPROTO_ICMP || protocol == IPPROTO_ICMPV6;
}

static __always_inline void set_icmp_ports(struct tuple *tuple, __u8 type, __u16 identifier)
{
	bool v6 = tuple->protocol == IPPROTO_ICMPV6;

	tuple->source_port = tuple->destination_port = 0;
	if (type == (v6 ? 128 : 8))
		tuple->source_port = identifier;
	else if (type == (v6 ? 129 : 0))
		tuple->destination_port = identifier;
	else
		tuple->source_port = tuple->destination_port = 0xff00 | type;
}

/* As bpf_skb_load_bytes() for an even number of bytes, but without the call if they are at hand. */
static __always_inline long load_header(struct __sk_buff *skb, __u64 at, void *to, __u32 bytes)
{
	void *from = (void *)(long)skb->data;

	barrier_var(at);
	if (at > 0xff || from + at + bytes > (void *)(long)skb->data_end)
		return bpf_skb_load_bytes(skb, at, to, bytes);
	if (bytes % 4)
		__builtin_memcpy((__u16 *)to, (__u16 *)(from + at), bytes);
	else
		__builtin_memcpy((__u32 *)to, (__u32 *)(from + at), bytes);
	return 0;
}

static __always_inline bool parse_ipv4(struct __sk_buff *skb, struct headers *headers)
{
	struct iphdr ip;

	if (load_header(skb, headers->network, &ip, sizeof(ip)) || ip.version != 4 || ip.ihl < 5)
		return false;
	headers->tuple.address_bytes = 4;
	headers->tuple.protocol = ip.protocol;
	headers->tuple.source[0] = ip.saddr;
	headers->tuple.destination[0] = ip.daddr;
	headers->end = headers->network + ip.ihl * 4;
	headers->mark = headers->fragment_id = ip.id;
	headers->fragment = (ip.frag_off & bpf_htons(0x3fff)) != 0;
	headers->later_fragment = (ip.frag_off & bpf_htons(0x1fff)) != 0;
	return true;
}

static __always_inline bool is_at_extension(const struct headers *headers)
{
	__u16 kind = headers->tuple.protocol;

	return !headers->later_fragment && (kind == IPPROTO_HOPOPTS || kind == IPPROTO_ROUTING ||
	                                    kind == IPPROTO_FRAGMENT || kind == IPPROTO_DSTOPTS);
}

/* Returns whether the header was whole. */
__noinline int skip_extension(struct __sk_buff *skb, struct headers *headers)
{
	struct {
		__u8 next, length;
		__be16 fragment_offset;
		__u32 fragment_id;
	} extension;
	__u16 kind;

	if (!headers)
		return 0;
	kind = headers->tuple.protocol;
	if (bpf_skb_load_bytes(skb, headers->end, &extension, sizeof(extension)))
		return 0;
	headers->tuple.protocol = extension.next;
	headers->end += kind == IPPROTO_FRAGMENT ? 8 : (extension.length + 1) * 8;
	if (kind == IPPROTO_FRAGMENT) {
		headers->fragment = true;
		headers->fragment_id = extension.fragment_id;
		headers->later_fragment = (extension.fragment_offset & bpf_htons(0xfff8)) != 0;
	}
	return 1;
}

static __always_inline bool parse_ipv6(struct __sk_buff *skb, struct headers *headers)
{
	struct ipv6hdr ip;

	if (load_header(skb, headers->network, &ip, sizeof(ip)) || ip.version != 6)
		return false;
	headers->tuple.address_bytes = 16;
	headers->tuple.protocol = ip.nexthdr;
	__builtin_memcpy(headers->tuple.source, &ip.saddr, 16);
	__builtin_memcpy(headers->tuple.destination, &ip.daddr, 16);
	headers->end = headers->network + sizeof(ip);
	headers->mark = ip.flow_lbl[1] << 8 | ip.flow_lbl[2];
	for (int i = 0; i < EXTENSION_HEADERS_MAX && is_at_extension(headers) && skip_extension(skb, headers);
	     i++)
		;
	return true;
}

static __always_inline void parse_transport(struct __sk_buff *skb, struct headers *headers)
{
	struct tuple *tuple = &headers->tuple;
	bool tcp = tuple->protocol == IPPROTO_TCP;
	union {
		__u8 bytes[16];
		__be16 halves[8];
		__u32 words[4];
	} header;

	if (!tcp && tuple->protocol != IPPROTO_UDP && !is_icmp(tuple->protocol))
		return;
	if (load_header(skb, headers->end, &header, 16) &&
	    (tcp || bpf_skb_load_bytes(skb, headers->end, &header, 8)))
		return;
	tuple->source_port = bpf_ntohs(header.halves[0]);
	tuple->destination_port = bpf_ntohs(header.halves[1]);
	if (tcp) {
		headers->mark ^= header.words[1];
		headers->tcp_flags = header.bytes[13];
		headers->end += header.bytes[12] >> 4 < 5 ? 20 : header.bytes[12] >> 4 << 2;
		return;
	}
	headers->end += 8;
	/* A failed load has zeroed them. */
	headers->mark ^= header.words[2] ^ header.words[3] << 1;
	if (tuple->protocol == IPPROTO_UDP) {
		headers->mark ^= header.halves[2] << 16;
	} else {
		headers->mark ^= header.halves[3] << 16;
		set_icmp_ports(tuple, header.bytes[0], bpf_ntohs(header.halves[2]));
	}
}

static __always_inline bool is_vlan(__be16 ethertype)
{
	return ethertype == bpf_htons(ETH_P_8021Q) || ethertype == bpf_htons(ETH_P_8021AD);
}

/* For the frame at `offset`, returns the EtherType behind any tags. */
static __always_inline __be16 parse_ethernet(struct __sk_buff *skb, __u32 offset, struct headers *headers)
{
	struct ethhdr ethernet __attribute__((aligned(2)));
	__be16 ethertype;

	load_header(skb, offset, &ethernet, sizeof(ethernet));
	headers->for_a_group = ethernet.h_dest[0] & 1;
	headers->network = offset + ETH_HLEN;
	ethertype = ethernet.h_proto;
	for (int i = 0; i < VLAN_TAGS_MAX && is_vlan(ethertype); i++) {
		headers->network += VLAN_TAG_BYTES;
		bpf_skb_load_bytes(skb, headers->network - sizeof(ethertype), &ethertype, sizeof(ethertype));
	}
	return ethertype;
}

/* Parses from `headers->network` on, and returns whether that is IP. */
static __always_inline int parse_network(struct __sk_buff *skb, __be16 ethertype, struct headers *headers)
{
	bool is_ip = ethertype == bpf_htons(ETH_P_IP)
	                 ? parse_ipv4(skb, headers)
	                 : ethertype == bpf_htons(ETH_P_IPV6) && parse_ipv6(skb, headers);

	if (!is_ip)
		headers->end = headers->network + (ethertype == bpf_htons(ETH_P_ARP) ? ARP_BYTES : 0);
	else if (!headers->later_fragment)
		parse_transport(skb, headers);
	return is_ip;
}

/* Fills zeroed `headers`, and returns whether the packet is IP. */
static __always_inline int parse_headers(struct __sk_buff *skb, bool has_ethernet, struct headers *headers)
{
	/* On the way out, skb->protocol is only what the sender says. */
	return parse_network(skb, has_ethernet ? parse_ethernet(skb, 0, headers) : skb->protocol, headers);
}
