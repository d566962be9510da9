//! The part of `pidcap verify` that compares the files in `_holds/` with the signed hold records.
//! The records themselves are links of their chains, and are checked with those.

use std::{collections::BTreeSet, fs::File, path::Path};

use anyhow::Result;
use pidcap_schemas::HostName;

use super::{HoldFiles, HostHolds, get_file_path};
use crate::{
    disk,
    seal::{
        audit::{Fault, Problem},
        chain,
        keys::Keys,
        manifest,
        verify::Report,
    },
};

fn report_problem(report: &mut Report, id: &str, fault: Fault, detail: String) {
    report.problems.push(Problem { path: get_file_path(Path::new(""), id), fault, detail });
}

pub fn audit_holds(root: &Path, keys: &Keys, only_host: Option<&HostName>, report: &mut Report) -> Result<()> {
    let is_selected = |host: &str| only_host.is_none_or(|only_host| only_host.as_str() == host);
    let files = HoldFiles::read_unchecked(root)?;
    let mut signed_ids = BTreeSet::new();
    for host in chain::list_all_hosts(root)?.iter().filter(|host| is_selected(host.as_str())) {
        // A release changes the record and the file under this lock.
        let lock = disk::if_present(File::open(chain::lock_path(root, host)))?;
        lock.iter().try_for_each(File::lock_shared)?;
        let holds = HostHolds::read(root, keys, host, &files)?;
        for hold in holds.signed.iter().filter(|_| !holds.is_record_damaged) {
            signed_ids.insert(hold.id.clone());
            let detail = format!("this signed hold stays in force until it is released: {hold}");
            match disk::if_present(manifest::read_bounded(&get_file_path(root, &hold.id))) {
                Ok(Some(bytes)) if bytes == disk::json(hold) => {}
                Ok(None) => report_problem(report, &hold.id, Fault::Missing, detail),
                _ => report_problem(report, &hold.id, Fault::Changed, detail),
            }
        }
    }
    let mut unsigned_count = 0;
    for (id, hold) in files.0.iter().filter(|(id, _)| !signed_ids.contains(*id)) {
        match hold {
            Some(hold) => unsigned_count += usize::from(is_selected(&hold.host)),
            None if only_host.is_some() => {}
            None => report_problem(report, id, Fault::Changed, "it is not a valid hold, so nothing expires".to_owned()),
        }
    }
    if unsigned_count > 0 {
        report.unproved.push(format!("anything of {unsigned_count} holds that the archiver has not signed yet"));
    }
    Ok(())
}
