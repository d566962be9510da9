//! Reads capture files through tshark, which has the last word on what they hold.

use std::{path::PathBuf, process::Command};

use crate::run;

/// For each packet that passes the filter, for each field, its values.
pub fn fields(files: &[PathBuf], filter: &str, fields: &[&str]) -> Vec<Vec<Vec<String>>> {
    let mut rows = Vec::new();
    for file in files {
        let mut tshark = Command::new("tshark");
        tshark.arg("-nr").arg(file).args(["-Y", filter, "-T", "fields", "-E", "aggregator=\x01"]);
        for setting in ["ip.defragment", "ipv6.defragment", "tcp.desegment_tcp_streams", "tcp.analyze_sequence_numbers"]
        {
            tshark.args(["-o", &format!("{setting}:FALSE")]);
        }
        let values = |field: &str| field.split('\x01').filter(|value| !value.is_empty()).map(str::to_owned).collect();
        let output = run(tshark.args(fields.iter().flat_map(|field| ["-e", field])));
        rows.extend(output.lines().map(|line| line.split('\t').map(values).collect()));
    }
    rows
}

/// A line for each packet, with its values joined by spaces.
pub fn lines(files: &[PathBuf], filter: &str, names: &[&str]) -> Vec<String> {
    fields(files, filter, names).into_iter().map(|row| row.concat().join(" ")).collect()
}

pub fn count(files: &[PathBuf], filter: &str) -> usize {
    fields(files, filter, &["frame.number"]).len()
}
