//! A host that is a whole machine, under one of Debian's kernels.

use std::{fs, path::PathBuf, process::Command};

use pidcap_tests::{host, project, sh};

use crate::scratch;

pub struct VirtualMachine {
    series: &'static str,
    pub name: String,
    pub number: u8,
    /// The one folder that it can write to for us.
    pub shared: PathBuf,
}

impl VirtualMachine {
    pub fn new(series: &'static str, name: &str) -> Self {
        let number = host::next_number();
        sh(&format!("ip tuntap add host{number} mode tap; ip link set host{number} master lan up"));
        Self { series, name: name.to_owned(), number, shared: scratch(name) }
    }

    /// Boots, runs the script, and returns what it printed.
    pub fn sh(&self, script: &str) -> String {
        let (number, output) = (self.number, self.shared.join("output"));
        let script = format!(
            "exec >{output:?} 2>&1; ip link set eth0 address 02:77:00:00:01:{number:02x} allmulticast on up
             ip address add 10.77.0.{number}/24 broadcast + dev eth0; ip address add fd77::{number}/64 dev eth0 nodad
             ip route add default via 10.77.0.1
             {script}"
        );
        let mut guest = Command::new("timeout");
        guest.args(["600".as_ref(), project("tests/guest").as_os_str(), self.series.as_ref(), self.shared.as_os_str()]);
        let console = guest.args([&format!("host{number}"), "bash", "-ec", &script]).output().unwrap();
        let printed = fs::read_to_string(output).unwrap_or_default();
        assert!(
            console.status.success(),
            "{printed}\n{}\n{}",
            String::from_utf8_lossy(&console.stdout),
            String::from_utf8_lossy(&console.stderr)
        );
        printed
    }
}
