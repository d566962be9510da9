/* Which processes the probe may record: those in or below its PID and cgroup namespaces. */
#pragma once

#include "compat.h"

struct {
	__u64 pid_namespace, cgroup;
	__u32 pid_level, cgroup_level, network, own_tgid;
} scope;

__u64 kernel_boot_ns;

static __always_inline struct upid *upid_at(struct pid *pid, __u32 level)
{
	return (void *)pid + bpf_core_field_offset(pid->numbers) + level * bpf_core_type_size(struct upid);
}

static __always_inline struct pid *process_pid(struct task_struct *task)
{
	return BPF_CORE_READ(task, group_leader, thread_pid);
}

static __always_inline struct cgroup *cgroup_ancestor(struct cgroup *cgroup, __u32 level)
{
	struct cgroup *ancestor = NULL;

	if (BPF_CORE_READ(cgroup, level) >= (int)level)
		bpf_probe_read_kernel(&ancestor, sizeof(ancestor),
		                      (void *)cgroup + bpf_core_field_offset(cgroup->ancestors) +
		                          level * sizeof(ancestor));
	return ancestor;
}

/* The PID of the task's process in the probe's namespace, or 0 if it is outside the scope. */
static __noinline __u32 scoped_pid(struct task_struct *task)
{
	struct pid *pid = process_pid(task);
	struct upid *upid = upid_at(pid, scope.pid_level);

	if (BPF_CORE_READ(pid, level) < scope.pid_level ||
	    (__u64)BPF_CORE_READ(upid, ns) != scope.pid_namespace)
		return 0;
	if ((__u64)cgroup_ancestor(BPF_CORE_READ(task, cgroups, dfl_cgrp), scope.cgroup_level) !=
	    scope.cgroup)
		return 0;
	return BPF_CORE_READ(upid, nr);
}

static __always_inline bool current_in_scope(void)
{
	return scoped_pid(bpf_get_current_task_btf());
}

/* Run once by the probe itself, before anything is attached. */
SEC("raw_tp")
int learn_scope(void *ctx)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct cgroup *root = BPF_CORE_READ(task, nsproxy, cgroup_ns, root_cset, dfl_cgrp);
	struct pid *pid = process_pid(task);

	scope.pid_level = BPF_CORE_READ(pid, level);
	struct upid *upid = upid_at(pid, scope.pid_level);

	scope.pid_namespace = (__u64)BPF_CORE_READ(upid, ns);
	scope.cgroup = (__u64)root;
	scope.cgroup_level = BPF_CORE_READ(root, level);
	scope.network = BPF_CORE_READ(task, nsproxy, net_ns, ns.inum);
	scope.own_tgid = task->tgid;
	/* A time namespace shifts the probe's own boot clock. */
	kernel_boot_ns = bpf_ktime_get_boot_ns();
	return 0;
}
