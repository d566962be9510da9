/* What the kernel hands to user space. Rust's types are generated from these. */
#pragma once

#include "kernel.h"

/* The wire format of schemas/proto/pidcap/v1/packets.proto. */
struct packet_header {
	__u64 boot_ns, socket;
	__u32 ifindex, wire_bytes, captured_bytes, age_ns;
	__u16 turn, flags;
} __attribute__((packed, aligned(4)));
_Static_assert(sizeof(struct packet_header) == 36, "the wire format changed");

#define PACKET_EGRESS 1
#define PACKET_LOOPBACK_DEVICE 2
#define PACKET_FORWARDED 4
#define PACKET_TRACED 8

#pragma clang diagnostic push
#pragma clang diagnostic error "-Wpadded"

/* Ports are in host order. An IPv4 address fills the first word. */
struct tuple {
	__u32 source[4], destination[4];
	__u16 source_port, destination_port, protocol, address_bytes;
} __attribute__((aligned(8)));

enum fact_kind {
	FACT_FORK,
	FACT_PROCESS,
	FACT_EXIT,
	FACT_USE,
	FACT_CLAIM,
	FACT_GONE,
	FACT_TRANSLATION,
	FACT_FORWARDING,
};

struct fact_header {
	__u64 boot_ns;
	enum fact_kind kind;
	__u32 unused;
};

#define NAME_BYTES_MAX 256
#define PATH_BYTES_MAX 1024
#define ARGUMENT_BYTES_MAX 4096

/* Names from the leaf up, each ending in NUL. */
struct reversed_path {
	__u32 bytes, whole;
	__u8 names[PATH_BYTES_MAX + NAME_BYTES_MAX];
};

/* All of FACT_FORK, where the program is the parent's. */
struct process_fact {
	struct fact_header header;
	__u64 id, parent_id, start_ns, exec_id;
	__u32 pid, parent_pid, login_uid, unused;
	__u8 comm[16];
	struct reversed_path cgroup;
};

/* FACT_PROCESS. */
struct program_fact {
	struct process_fact process;
	struct reversed_path executable;
	__u32 argument_bytes, arguments_cut;
	__u8 exec_name[PATH_BYTES_MAX];
	__u8 arguments[ARGUMENT_BYTES_MAX];
};

struct exit_fact {
	struct fact_header header;
	__u64 start_ns;
	__u32 pid, unused;
};

/* The remaining records, and the numbers below, are those of processes.proto. */
#define PROCESS_UNKNOWN 0
#define PROCESS_KERNEL 1

#define SOCKET_TCP 1
#define SOCKET_DATAGRAM 2
#define SOCKET_RAW 3
#define SOCKET_PACKET 4

#define ROLE_CONNECTION 1
#define ROLE_HANDSHAKE 2
#define ROLE_DELIVERY 3
#define ROLE_COPY 4
#define ROLE_SENT 5

struct socket_use {
	__u64 socket, process, read_from_ns, read_sure_ns;
	__u32 uid, write_from, read_from, turn;
	__u32 kind;
	__u16 first, reading;
};

struct use_fact {
	struct fact_header header;
	struct socket_use socket_use;
};

struct onset {
	__u64 from_ns, sure_ns;
};

struct claim_fact {
	struct fact_header header;
	__u64 socket, listener;
	struct onset onset;
	struct tuple tuple;
	__u32 role, network;
};

struct gone_fact {
	struct fact_header header;
	__u64 socket;
};

struct translation {
	struct tuple initiator, responder;
};

struct translation_fact {
	struct fact_header header;
	struct translation translation;
	struct onset onset;
};

struct forwarding_fact {
	struct fact_header header;
	struct tuple tuple;
};

#pragma clang diagnostic pop

/* Only types that a global reaches get into BTF, and so into Rust. */
const struct program_fact *exported_program;
const struct exit_fact *exported_exit;
const struct use_fact *exported_use;
const struct claim_fact *exported_claim;
const struct gone_fact *exported_gone;
const struct translation_fact *exported_translation;
const struct forwarding_fact *exported_forwarding;
