/* Runs the classic BPF that libpcap makes of a filter expression, on the frame as it will be filed. */
#pragma once

#include <linux/filter.h>
#include "frame.h"

#define INSTRUCTIONS_MAX BPF_MAXINSNS
#define FILTER_GOES_ON 0
#define FILTER_ENDS 1

const volatile __u32 filter_length;
const volatile struct sock_filter filter[INSTRUCTIONS_MAX];

struct machine {
	struct frame frame;
	__u32 next, a, x, verdict;
	__u32 memory[BPF_MEMWORDS];
};

static __always_inline __s64 load(struct __sk_buff *skb, const struct machine *machine, __u16 code, __u32 k)
{
	__u64 bytes = BPF_SIZE(code) == BPF_W ? 4 : BPF_SIZE(code) == BPF_H ? 2 : 1;
	__s64 number;

	switch (BPF_MODE(code)) {
	case BPF_IMM:
		return k;
	case BPF_LEN:
		return machine->frame.wire_bytes;
	case BPF_MEM:
		return machine->memory[k % BPF_MEMWORDS];
	}
	number = frame_number(skb, &machine->frame, (__u64)k + (BPF_MODE(code) == BPF_IND ? machine->x : 0),
	                      bytes);
	return BPF_MODE(code) == BPF_MSH && number >= 0 ? (number & 0xf) * 4 : number;
}

/* -1 for a division by zero. */
static __always_inline __s64 calculate(__u16 code, __u32 a, __u32 b)
{
	switch (BPF_OP(code)) {
	case BPF_ADD:
		return a + b;
	case BPF_SUB:
		return a - b;
	case BPF_MUL:
		return a * b;
	case BPF_DIV:
		return b ? (__s64)(a / b) : -1;
	case BPF_MOD:
		return b ? (__s64)(a % b) : -1;
	case BPF_OR:
		return a | b;
	case BPF_AND:
		return a & b;
	case BPF_XOR:
		return a ^ b;
	case BPF_LSH:
		return b < 32 ? a << b : 0;
	case BPF_RSH:
		return b < 32 ? a >> b : 0;
	}
	return -a;
}

static __always_inline bool holds(__u16 code, __u32 a, __u32 b)
{
	switch (BPF_OP(code)) {
	case BPF_JEQ:
		return a == b;
	case BPF_JGT:
		return a > b;
	case BPF_JGE:
		return a >= b;
	}
	return a & b;
}

__noinline int run_instruction(struct __sk_buff *skb, struct machine *machine)
{
	if (!machine)
		return FILTER_ENDS;
	const volatile struct sock_filter *instruction = &filter[machine->next++ % INSTRUCTIONS_MAX];
	__u32 k = instruction->k;
	__u16 code = instruction->code;
	__u32 operand = BPF_SRC(code) == BPF_X ? machine->x : k;
	__s64 result = 0;

	switch (BPF_CLASS(code)) {
	case BPF_LD:
		machine->a = result = load(skb, machine, code, k);
		break;
	case BPF_LDX:
		machine->x = result = load(skb, machine, code, k);
		break;
	case BPF_ST:
	case BPF_STX:
		machine->memory[k % BPF_MEMWORDS] = BPF_CLASS(code) == BPF_ST ? machine->a : machine->x;
		break;
	case BPF_ALU:
		machine->a = result = calculate(code, machine->a, operand);
		break;
	case BPF_JMP:
		if (BPF_OP(code) == BPF_JA)
			machine->next += k;
		else
			machine->next += holds(code, machine->a, operand) ? instruction->jt : instruction->jf;
		break;
	case BPF_MISC:
		if (BPF_MISCOP(code) == BPF_TAX)
			machine->x = machine->a;
		else
			machine->a = machine->x;
		break;
	default:
		machine->verdict = BPF_RVAL(code) == BPF_A ? machine->a : k;
		return FILTER_ENDS;
	}
	return result < 0 ? FILTER_ENDS : FILTER_GOES_ON;
}

struct filter_run {
	struct __sk_buff *skb;
	struct machine machine;
};

static long step_filter(__u32 step, struct filter_run *run)
{
	return stop_if(run_instruction(run->skb, &run->machine) == FILTER_ENDS);
}

__noinline int filter_accepts(struct __sk_buff *skb, const struct frame *frame)
{
	if (!frame)
		return 0;
	struct filter_run run = {.skb = skb, .machine.frame = *frame};

	/* "protochain" jumps backwards, so the steps can outnumber the instructions. */
	bpf_loop(INSTRUCTIONS_MAX, step_filter, &run, 0);
	return run.machine.verdict != 0;
}
