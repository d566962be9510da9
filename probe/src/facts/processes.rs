//! The processes that are alive, that last used a socket, or that are ancestors of those.

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use pidcap_schemas::{Exit, Fact, Process, fact::Kind};

use super::{container::Containers, mask::Masker};
use crate::kernel::types;

/// The kernel cuts a name to this length.
const COMM_BYTES: usize = 15;
/// Dead ancestors further up than this are forgotten, or a daemon that keeps forking would pile them up.
const ANCESTORS_MAX: usize = 64;
const NO_LOGIN_UID: u32 = u32::MAX;

/// What a process runs. It passes to children, and lasts until the next exec.
#[derive(Clone, Default)]
struct Program {
    exec_id: u64,
    exec_name: Bytes,
    executable: Bytes,
    arguments: Vec<Bytes>,
    arguments_cut: bool,
}

struct Described {
    time_ns: u64,
    process: Process,
    exec_id: u64,
    exec_name: Bytes,
}

impl Described {
    fn program(&self) -> Program {
        Program {
            exec_id: self.exec_id,
            exec_name: self.exec_name.clone(),
            executable: self.process.executable.clone(),
            arguments: self.process.arguments.clone(),
            arguments_cut: self.process.arguments_cut,
        }
    }

    fn fact(&self) -> Fact {
        Fact { time_ns: self.time_ns, kind: Some(Kind::Process(self.process.clone())) }
    }
}

/// One process, whatever it is called.
struct Life {
    /// A socket that is older than the probe may yet be stated with this id for its holder.
    first_id: u64,
    latest_id: u64,
    alive: bool,
    exited_ns: Option<u64>,
}

pub struct Processes {
    by_id: HashMap<u64, Described>,
    /// By PID and start time.
    lives: HashMap<(u32, u64), Life>,
    masker: Option<Masker>,
    containers: Containers,
}

fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

fn base_name(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or_default()
}

/// From the root down.
fn path_names(path: &types::reversed_path) -> impl Iterator<Item = &[u8]> {
    path.names[..path.bytes as usize].rsplit(|&byte| byte == 0).skip(1)
}

fn spell_path(path: &types::reversed_path) -> Bytes {
    let mut spelt = if path.whole == 0 && path.bytes > 0 { b"...".to_vec() } else { Vec::new() };
    for name in path_names(path) {
        spelt.push(b'/');
        spelt.extend(name);
    }
    spelt.into()
}

fn complete_name(comm: &[u8], program: &Program) -> Bytes {
    let paths = [Some(&program.exec_name), Some(&program.executable), program.arguments.first()];
    let mut names = paths.into_iter().flatten().map(|path| base_name(path));
    Bytes::copy_from_slice(names.find(|name| comm.len() == COMM_BYTES && name.starts_with(comm)).unwrap_or(comm))
}

fn exit_fact(time_ns: u64, (pid, start_ns): (u32, u64)) -> Fact {
    Fact { time_ns, kind: Some(Kind::Exit(Exit { pid, start_ns })) }
}

impl Processes {
    pub fn new(mask_secrets: bool) -> Self {
        Self {
            by_id: HashMap::default(),
            lives: HashMap::default(),
            masker: mask_secrets.then(Masker::new),
            containers: Containers::new(),
        }
    }

    fn read_program(&self, fact: &types::program_fact) -> Program {
        let (raw, arguments_cut) = (&fact.arguments[..fact.argument_bytes as usize], fact.arguments_cut != 0);
        let joined = Bytes::from(match &self.masker {
            Some(masker) => masker.mask(raw, arguments_cut),
            None => raw.to_vec(),
        });
        let arguments = joined.split_inclusive(|&byte| byte == 0).map(|argument| joined.slice_ref(until_nul(argument)));
        Program {
            exec_id: fact.process.exec_id,
            exec_name: Bytes::copy_from_slice(base_name(until_nul(&fact.exec_name))),
            executable: spell_path(&fact.executable),
            arguments: arguments.collect(),
            arguments_cut,
        }
    }

    /// Takes in a description; one without a program is of a fork.
    pub fn describe(&mut self, fact: &types::process_fact, program: Option<&types::program_fact>) -> Fact {
        let key = (fact.pid, fact.start_ns);
        let earlier = self.lives.get(&key).and_then(|life| self.by_id.get(&life.latest_id));
        // A process can overwrite its arguments, so those seen at exec stand until the next.
        let inherited = earlier.or(self.by_id.get(&fact.parent_id).filter(|_| program.is_none()));
        let program = match (inherited.filter(|known| known.exec_id == fact.exec_id), program) {
            (Some(known), Some(program)) if known.process.arguments.is_empty() => self.read_program(program),
            (Some(known), _) => known.program(),
            (None, Some(program)) => self.read_program(program),
            (None, None) => Program { exec_id: fact.exec_id, ..Program::default() },
        };
        // An orphan keeps the parent that forked it.
        let (parent_id, parent_pid) = earlier
            .map_or((fact.parent_id, fact.parent_pid), |known| (known.process.parent_id, known.process.parent_pid));
        let (container, pod) = self.containers.identify(path_names(&fact.cgroup));
        let process = Process {
            id: fact.id,
            pid: fact.pid,
            start_ns: fact.start_ns,
            name: complete_name(until_nul(&fact.comm), &program),
            executable: program.executable,
            arguments: program.arguments,
            arguments_cut: program.arguments_cut,
            parent_id,
            parent_pid,
            login_uid: Some(fact.login_uid).filter(|&uid| uid != NO_LOGIN_UID),
            container,
            pod,
        };
        let time_ns = fact.header.boot_ns;
        let described = Described { time_ns, process, exec_id: program.exec_id, exec_name: program.exec_name };
        let (first_id, exited_ns) =
            self.lives.get(&key).map_or((fact.id, None), |life| (life.first_id, life.exited_ns));
        self.lives.insert(key, Life { first_id, latest_id: fact.id, alive: exited_ns.is_none(), exited_ns });
        self.by_id.entry(fact.id).insert_entry(described).get().fact()
    }

    pub fn exit(&mut self, fact: &types::exit_fact) -> Fact {
        let (key, time_ns) = ((fact.pid, fact.start_ns), fact.header.boot_ns);
        if let Some(life) = self.lives.get_mut(&key) {
            (life.alive, life.exited_ns) = (false, Some(time_ns));
        }
        exit_fact(time_ns, key)
    }

    /// After a loss, only the processes that are described again count as alive.
    pub fn doubt_all(&mut self) {
        self.lives.values_mut().for_each(|life| life.alive = false);
    }

    pub fn forget_all_but(&mut self, users: impl Iterator<Item = u64>) {
        let mut needed = HashSet::<u64>::default();
        let mut generation: HashSet<u64> = self
            .lives
            .values()
            .filter(|life| life.alive)
            .flat_map(|life| [life.first_id, life.latest_id])
            .chain(users)
            .collect();
        for _ in 0..=ANCESTORS_MAX {
            needed.extend(&generation);
            let parents = generation.iter().filter_map(|id| self.by_id.get(id)).map(|known| known.process.parent_id);
            generation = parents.filter(|id| !needed.contains(id)).collect();
        }
        self.by_id.retain(|id, _| needed.contains(id));
        let kept: HashSet<_> = self.by_id.values().map(|known| (known.process.pid, known.process.start_ns)).collect();
        self.lives.retain(|key, _| kept.contains(key));
    }

    pub fn facts(&self) -> impl Iterator<Item = Fact> {
        let exits = self.lives.iter().filter_map(|(&key, life)| Some(exit_fact(life.exited_ns?, key)));
        self.by_id.values().map(Described::fact).chain(exits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn description(id: u64, pid: u32, parent_id: u64, comm: &str) -> types::program_fact {
        let mut fact = types::program_fact::default();
        fact.process = types::process_fact { id, pid, parent_id, parent_pid: parent_id as u32, ..fact.process };
        fact.process.comm[..comm.len()].copy_from_slice(comm.as_bytes());
        fact
    }

    fn with_arguments(mut fact: types::program_fact, arguments: &str) -> types::program_fact {
        fact.arguments[..arguments.len()].copy_from_slice(arguments.as_bytes());
        fact.argument_bytes = arguments.len() as u32;
        fact
    }

    fn describe(processes: &mut Processes, fact: &types::program_fact) -> Process {
        match processes.describe(&fact.process, Some(fact)).kind {
            Some(Kind::Process(process)) => process,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_cut_name_is_completed_from_the_first_base_name_that_it_begins() {
        let program = |exec_name: &'static str, executable: &'static str, first: &'static str| Program {
            exec_name: exec_name.into(),
            executable: executable.into(),
            arguments: vec![first.into()],
            ..Program::default()
        };
        let comm = b"systemd-resolve";
        assert_eq!(complete_name(comm, &program("systemd-resolveA", "/a/systemd-resolveB", "x")), "systemd-resolveA");
        assert_eq!(complete_name(comm, &program("9", "/a/systemd-resolveB", "systemd-resolveC")), "systemd-resolveB");
        assert_eq!(complete_name(comm, &program("9", "/bin/sh", "./systemd-resolveC")), "systemd-resolveC");
        assert_eq!(complete_name(comm, &program("9", "/bin/sh", "sh")), "systemd-resolve");
        assert_eq!(complete_name(b"py", &program("python3", "/bin/python3", "python3")), "py");
    }

    #[test]
    fn a_renamed_orphan_keeps_its_parent_and_the_arguments_of_its_exec() {
        let mut processes = Processes::new(true);
        describe(&mut processes, &with_arguments(description(10, 7, 5, "implant"), "implant\0\0-x\0"));
        let renamed = describe(&mut processes, &with_arguments(description(11, 7, 1, "kworker"), "[kworker]\0"));
        assert_eq!((&renamed.name[..], renamed.parent_id), (&b"kworker"[..], 5));
        assert_eq!(renamed.arguments, ["implant", "", "-x"]);
    }

    #[test]
    fn the_dead_are_kept_only_as_ancestors_or_users() {
        let mut processes = Processes::new(true);
        for (id, parent_id) in [(2, 0), (3, 2), (4, 3), (5, 2), (6, 2)] {
            describe(&mut processes, &description(id, id as u32, parent_id, "p"));
        }
        for pid in [2, 3, 5, 6] {
            processes.exit(&types::exit_fact { pid, ..Default::default() });
        }
        processes.forget_all_but([6].into_iter());
        assert_eq!(processes.by_id.keys().copied().collect::<HashSet<_>>(), HashSet::from_iter([2, 3, 4, 6]));
        assert_eq!(processes.lives.len(), 4);
    }
}
