/*
 * Process facts. A process's id covers its program, name and cgroup, so a change to any of them
 * shows at its next fork or use of a socket, and it is described again then.
 */
#pragma once

#include "paths.h"
#include "rings.h"

#define DESCRIBED_SLOTS 65536

/* By PID, the id described last. A collision only repeats a description. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, DESCRIBED_SLOTS);
	__type(key, __u32);
	__type(value, __u64);
} described SEC(".maps");

/* User space changes it after a loss, to have every process and socket stated again. */
__u64 epoch;

static __always_inline __u64 process_id(struct task_struct *task)
{
	struct task_struct *leader = task->group_leader;
	const __u64 *comm = (const void *)leader->comm;
	__u64 id = mix(hash_secret, leader->start_boottime);

	id = mix(id, leader->self_exec_id << 32 | (__u32)leader->tgid);
	id = mix(id, task->cgroups->dfl_cgrp->kn->id);
	/* The set bit keeps it apart from PROCESS_UNKNOWN and PROCESS_KERNEL. */
	return mix(mix(id, comm[0]), comm[1]) | 2;
}

static __always_inline void fill_process(struct process_fact *fact, struct task_struct *task, __u64 id)
{
	struct task_struct *leader = task->group_leader, *parent = leader->real_parent;

	fact->id = id;
	fact->start_ns = leader->start_boottime;
	fact->exec_id = leader->self_exec_id;
	fact->pid = scoped_pid(task);
	fact->parent_pid = scoped_pid(parent);
	fact->parent_id = fact->parent_pid ? process_id(parent) : 0;
	fact->login_uid = login_uid(task);
	bpf_core_read(fact->comm, sizeof(fact->comm), &leader->comm);
	spell_cgroup(&fact->cgroup, BPF_CORE_READ(task, cgroups, dfl_cgrp));
}

/* How a hook can reach the memory of the process that it describes. */
enum reach {
	REACH_CURRENT,
	REACH_SLEEPING,
	REACH_NONE
};

static __always_inline void fill_program(struct program_fact *fact, struct task_struct *task,
                                         enum reach reach)
{
	struct mm_struct *mm = task->mm;
	void *arguments = (void *)mm->arg_start;
	/* exec leaves the name that it was given just past the environment. */
	void *exec_name = (void *)mm->env_end;
	__u64 bytes = mm->arg_end - mm->arg_start;
	long failed = 1;

	spell_file(&fact->executable, BPF_CORE_READ(task, mm, exe_file));
	fact->arguments_cut = bytes > ARGUMENT_BYTES_MAX;
	barrier_var(bytes);
	if (bytes > ARGUMENT_BYTES_MAX)
		bytes = ARGUMENT_BYTES_MAX;
	fact->exec_name[0] = 0;
	if (reach == REACH_CURRENT) {
		failed = bpf_probe_read_user(fact->arguments, bytes, arguments);
		bpf_probe_read_user_str(fact->exec_name, PATH_BYTES_MAX, exec_name);
	} else if (reach == REACH_SLEEPING) {
		/* The stack ends 8 bytes past the name, on a page boundary. */
		__u64 name_bytes = -(__u64)exec_name & (PATH_BYTES_MAX - 1);

		failed = bpf_copy_from_user_task(fact->arguments, bytes, arguments, task, 0);
		bpf_copy_from_user_task(fact->exec_name, name_bytes, exec_name, task, 0);
	}
	fact->argument_bytes = failed ? 0 : bytes;
}

static __always_inline __u64 *described_slot(struct task_struct *task)
{
	__u32 slot = (__u32)task->tgid % DESCRIBED_SLOTS;

	return bpf_map_lookup_elem(&described, &slot);
}

/* Describes the task's process unless that is done already, and returns its id. */
static __always_inline __u64 describe(struct task_struct *task, enum reach reach)
{
	__u64 id = process_id(task), *last = described_slot(task);
	struct program_fact *fact;

	if (task->flags & PF_KTHREAD)
		return scoped_pid(task) ? PROCESS_KERNEL : PROCESS_UNKNOWN;
	if (!last || *last == (id ^ epoch))
		return id;
	if (!scoped_pid(task))
		return PROCESS_UNKNOWN;
	fact = reserve_fact(FACT_PROCESS, sizeof(*fact));
	if (fact) {
		fill_process(&fact->process, task, id);
		fill_program(fact, task, reach);
		submit_fact(fact);
		*last = id ^ epoch;
	}
	return id;
}

/* Not static, so that the verifier walks it once for each program. The same goes elsewhere. */
__noinline __u64 describe_current(void)
{
	return describe(bpf_get_current_task_btf(), REACH_CURRENT);
}

SEC("tp_btf/sched_process_fork")
int BPF_PROG(process_forked, struct task_struct *parent, struct task_struct *child)
{
	struct process_fact *fact;
	__u64 id, *last;

	if (child->pid != child->tgid || child->flags & PF_KTHREAD || !scoped_pid(child))
		return 0;
	/* Without a described parent there is nothing to inherit: exec or a socket will describe it. */
	if (describe_current() <= PROCESS_KERNEL || child->real_parent->tgid != parent->tgid)
		return 0;
	fact = reserve_fact(FACT_FORK, sizeof(*fact));
	if (!fact)
		return 0;
	id = process_id(child);
	fill_process(fact, child, id);
	submit_fact(fact);
	last = described_slot(child);
	if (last)
		*last = id ^ epoch;
	return 0;
}

SEC("tp_btf/sched_process_exec")
int BPF_PROG(process_execed)
{
	describe_current();
	return 0;
}

SEC("tp_btf/sched_process_exit")
int BPF_PROG(process_exited, struct task_struct *task)
{
	struct exit_fact *fact;
	__u32 pid;

	if (task->signal->live.counter || task->flags & PF_KTHREAD)
		return 0;
	pid = scoped_pid(task);
	if (!pid)
		return 0;
	fact = reserve_fact(FACT_EXIT, sizeof(*fact));
	if (fact) {
		fact->pid = pid;
		fact->start_ns = task->group_leader->start_boottime;
		submit_fact(fact);
	}
	return 0;
}
