/* Spells out the paths of files and cgroups. */
#pragma once

#include "records.h"
#include "scope.h"

#define PATH_STEPS_MAX 128

/* Returns whether there was room. */
static __always_inline bool append_name(struct reversed_path *path, const void *name)
{
	__u64 at = READ_ONCE(path->bytes);
	long bytes;

	if (at > PATH_BYTES_MAX)
		return false;
	bytes = bpf_probe_read_kernel_str(path->names + at, NAME_BYTES_MAX, name);
	if (bytes <= 0)
		return false;
	path->bytes = at + bytes;
	return true;
}

struct file_walk {
	struct reversed_path *path;
	struct dentry *dentry;
	struct mount *mount;
};

static long climb_file(__u32 step, struct file_walk *walk)
{
	struct dentry *dentry = walk->dentry, *parent = BPF_CORE_READ(dentry, d_parent);
	struct mount *mount = walk->mount, *below = BPF_CORE_READ(mount, mnt_parent);

	if (dentry == BPF_CORE_READ(mount, mnt.mnt_root)) {
		walk->path->whole = below == mount;
		walk->dentry = BPF_CORE_READ(mount, mnt_mountpoint);
		walk->mount = below;
		return below == mount;
	}
	if (!append_name(walk->path, BPF_CORE_READ(dentry, d_name.name)))
		return 1;
	/* A file in no folder, such as a memfd, is its own parent. */
	walk->path->whole = parent == dentry;
	walk->dentry = parent;
	return parent == dentry;
}

/* The path in the mount namespace of whoever opened the file. */
static __always_inline void spell_file(struct reversed_path *path, struct file *file)
{
	struct file_walk walk = {
	    .path = path,
	    .dentry = BPF_CORE_READ(file, f_path.dentry),
	    .mount = (void *)BPF_CORE_READ(file, f_path.mnt) - bpf_core_field_offset(struct mount, mnt),
	};

	path->bytes = path->whole = 0;
	if (file)
		bpf_loop(PATH_STEPS_MAX, climb_file, &walk, 0);
}

struct cgroup_walk {
	struct reversed_path *path;
	struct cgroup *cgroup;
};

static long climb_cgroup(__u32 step, struct cgroup_walk *walk)
{
	struct cgroup *cgroup = walk->cgroup;

	walk->path->whole = (__u64)cgroup == scope.cgroup;
	if (walk->path->whole || !append_name(walk->path, BPF_CORE_READ(cgroup, kn, name)))
		return 1;
	walk->cgroup = (void *)BPF_CORE_READ(cgroup, self.parent);
	return 0;
}

/* The path below the root of the probe's cgroup namespace. */
static __always_inline void spell_cgroup(struct reversed_path *path, struct cgroup *cgroup)
{
	struct cgroup_walk walk = {.path = path, .cgroup = cgroup};

	path->bytes = path->whole = 0;
	bpf_loop(PATH_STEPS_MAX, climb_cgroup, &walk, 0);
}
