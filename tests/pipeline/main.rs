//! The whole pipeline on real BPF, Kafka and Flink, judged by tshark and tcpdump. `make pipeline-test` runs it.

mod attribution;
mod back_end;
mod bad_input;
mod capture_command;
mod damaged_state;
mod deployed;
mod exclusions;
mod faults;
mod feedback;
mod good_guest;
mod investigate;
mod lab;
mod logins;
mod packets;
mod policy;
mod probe_resources;
mod replay;
mod seals;
mod sharing;
mod small_disk;
mod tcpdump_options;
mod virtual_machine;

use std::{
    path::{Path, PathBuf},
    sync::LazyLock,
};

use pidcap_tests::{peer, project, stack::Stack};

/// Logs and files stay here until the next run, to be looked at after a failure.
fn scratch(name: &str) -> PathBuf {
    static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
        // Sandboxes may run side by side.
        let root = project("target/pipeline").join(std::env::var("SUITE").unwrap());
        let _none_before = std::fs::remove_dir_all(&root);
        root
    });
    let folder = Path::join(&ROOT, name);
    std::fs::create_dir_all(&folder).unwrap();
    folder
}

/// A back end for one test alone.
fn own_stack() -> Stack {
    let stack = Stack::up(&scratch(""));
    peer::start();
    stack
}

/// For the tests that do the back end no harm. It ends with the sandbox.
fn shared_stack() -> &'static Stack {
    static STACK: LazyLock<Stack> = LazyLock::new(own_stack);
    &STACK
}
