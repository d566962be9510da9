//! An answer from an archive with a changed or missing file is either an error or the true one.

use super::{
    fixture::{SHELL_PRELUDE, create_archive},
    *,
};
use crate::histogram::{self, Shape, field::Field};

#[derive(Clone, Copy, Debug, PartialEq)]
enum IndexState {
    Unused,
    BuiltBefore,
    BuiltAfter,
}

#[derive(Clone, Copy, Debug)]
enum Command {
    Export,
    Connections,
    Tree,
    Histogram,
}

const COMMANDS: [Command; 4] = [Command::Export, Command::Connections, Command::Tree, Command::Histogram];
const REMOVE_CHILD: &str = "for log in *.gz; do zcat $log | sed /child/d | gzip >new; mv new $log; done";

/// Returns the answer with its coverage.
fn run_command(root: &Path, command: Command, text: &str, use_index: bool) -> Result<String> {
    let (mut search, mut output) = (open(root, text, use_index)?, Vec::new());
    match command {
        Command::Export => output.extend(format!("{:?}", exported(&search)?).bytes()),
        Command::Connections => drop(listing::write(&search, listing::Format::Json, &mut output)?),
        Command::Tree => {
            let process = query::Process { pid: 1, at: None };
            tree::of(&mut search, process, |tree| Ok(serde_json::to_writer(&mut output, &tree)?))?;
        }
        Command::Histogram => {
            let shape = Shape { field: Field::Ttl, bits: 4, interval: None };
            histogram::each(&search, shape, |found| Ok(serde_json::to_writer(&mut output, &found)?))?;
        }
    }
    serde_json::to_writer(&mut output, &search.caveats().hosts)?;
    Ok(String::from_utf8(output)?)
}

fn update_index(archive: &Archive) {
    index::update(archive.root(), &AtomicBool::new(false)).unwrap();
}

/// An unchanged copy is left in `../original`.
fn create_tampered_archive(script: &str, state: IndexState) -> Archive {
    let archive = create_archive();
    archive.sh("cp -r . ../original");
    if state == IndexState::BuiltBefore {
        update_index(&archive);
    }
    archive.sh(&format!("{SHELL_PRELUDE}{script}"));
    if state == IndexState::BuiltAfter {
        update_index(&archive);
    }
    archive
}

fn list_tamperings() -> Vec<String> {
    let mut scripts = [
        REMOVE_CHILD,
        "sed -i s/NAME=child/NAME=other/ $SECOND.pcapng",
        "sed -i 's/\": 7/\": 0/' $SECOND.manifest",
        "truncate -s -2 $SECOND.manifest.sig",
        "rm $FIRST.* $SECOND.*",
        "rm $THIRD.* $QUIET.*",
        "rm -r ../../web",
    ]
    .map(String::from)
    .to_vec();
    let extensions = ["pcapng", "processes.jsonl.gz", "manifest", "manifest.sig", "*"];
    scripts.extend(extensions.map(|extension| format!("rm $SECOND.{extension}")));
    scripts
}

#[test]
fn a_scan_and_a_later_index_refuse_every_changed_or_missing_file() {
    for script in list_tamperings() {
        for state in [IndexState::Unused, IndexState::BuiltAfter] {
            let archive = create_tampered_archive(&script, state);
            for (command, text) in COMMANDS.into_iter().flat_map(|it| [(it, "tree 1"), (it, "port 9999")]) {
                let outcome = run_command(archive.root(), command, text, state != IndexState::Unused);
                let message = outcome.map_or_else(|error| format!("{error:#}"), |answer| format!("answered {answer}"));
                assert!(message.contains("(run pidcap verify)"), "{script}, {state:?}, {command:?} {text}: {message}");
            }
        }
    }
}

#[test]
fn an_earlier_index_gives_the_true_answer_or_an_error() {
    for script in list_tamperings() {
        let archive = create_tampered_archive(&script, IndexState::BuiltBefore);
        for (command, text) in COMMANDS.into_iter().flat_map(|it| [(it, "tree 1"), (it, "name child")]) {
            let expected = run_command(&archive.root().join("../original"), command, text, false).unwrap();
            match run_command(archive.root(), command, text, true) {
                Ok(answer) => assert_eq!(answer, expected, "{script}, {command:?} {text}"),
                Err(error) => assert!(format!("{error:#}").contains("pidcap verify"), "{script}: {error:#}"),
            }
        }
    }
}

#[test]
fn an_indexed_search_checks_each_file_that_it_reads() {
    let cases = [
        (REMOVE_CHILD, "tree 1", "changed since it was sealed"),
        (": >$QUIET.connections.pb.zst", "domain plain.example", "changed"),
        ("sed -i s/NAME=child/NAME=other/ $SECOND.pcapng", "before 2023-11-14 22:15:03", "changed since it was sealed"),
        ("rm $SECOND.pcapng", "port 80", "No such file"),
        ("rm $SECOND.manifest", "port 80", "No such file"),
    ];
    for (script, text, expected) in cases {
        let archive = create_tampered_archive(script, IndexState::BuiltBefore);
        let error = run_command(archive.root(), Command::Connections, text, true).unwrap_err();
        assert!(format!("{error:#}").contains(expected), "{script}: {error:#}");
    }
}

#[test]
fn a_packet_file_that_only_the_notes_depend_on_is_checked() {
    let archive = create_tampered_archive("sed -i s/HOST=/HOST:/ $SECOND.pcapng", IndexState::Unused);
    let error = run_command(archive.root(), Command::Export, "tree 99", false).unwrap_err();
    assert!(format!("{error:#}").contains("changed since it was sealed"), "{error:#}");
}

#[test]
fn a_fault_outside_the_period_is_listed_in_the_notes() {
    for script in ["rm $FIRST.*", "echo >>$FIRST.processes.jsonl.gz"] {
        for state in [IndexState::Unused, IndexState::BuiltAfter] {
            let archive = create_tampered_archive(script, state);
            let search =
                open(archive.root(), "tree 1 and after 2023-11-14 22:16", state != IndexState::Unused).unwrap();
            assert_eq!(exported(&search).unwrap().len(), 3, "{script}, {state:?}");
            let notes = search.caveats().lines().concat();
            assert!(notes.contains("cannot read 2023-11-14/web_20231114T221400Z"), "{script}, {state:?}: {notes}");
        }
    }
}

#[test]
fn restored_files_are_searched_without_a_rebuild() {
    for script in list_tamperings() {
        let archive = create_tampered_archive(&script, IndexState::BuiltAfter);
        archive.sh("cp -r ../original/web .");
        let [found, expected] = [true, false].map(|it| run_command(archive.root(), Command::Tree, "", it).unwrap());
        assert_eq!(found, expected, "{script}");
        assert_eq!(archive.problems(), [], "{script}");
    }
}

#[test]
fn an_outdated_or_missing_record_of_the_head_hides_nothing_from_a_scan() {
    let archive = create_archive();
    let (_, first) =
        index::backlog::walk(&open(archive.root(), "", false).unwrap().catalog.seals, &"web".parse().unwrap(), None, 9)
            .unwrap()
            .remove(0);
    let head_path = archive.root().join("_chains/web.json");
    std::fs::write(&head_path, serde_json::json!({ "head": first, "files": [] }).to_string()).unwrap();
    assert_eq!(exported(&open(archive.root(), "", false).unwrap()).unwrap().len(), 9);
    std::fs::remove_file(head_path).unwrap();
    let notes = open(archive.root(), "", false).unwrap().caveats().lines().concat();
    assert!(notes.contains("cannot read _chains/web.json"), "{notes}");
}

#[test]
fn a_search_with_a_trusted_key_refuses_an_archive_that_another_key_signed() {
    let archive = create_tampered_archive("", IndexState::BuiltBefore);
    for use_index in [true, false] {
        let open_trusting = |keys| {
            let options = SearchOptions { use_index, trusted_keys: Some(keys), deadline: Deadline::default() };
            Search::open(archive.root(), query::parse("port 9999").unwrap(), &options).map(drop)
        };
        open_trusting(archive.trusted()).unwrap();
        let error = open_trusting(Archive::new().trusted()).unwrap_err();
        assert!(format!("{error:#}").contains("that you do not trust"), "{error:#}");
    }
}

#[test]
fn the_indexer_checks_a_file_that_it_read_while_it_was_being_written() {
    let archive = followed();
    let (news, mut follower) = (archive.chains.news.as_ref().unwrap(), Follower::new(archive.root()).unwrap());
    let mut recorder = cases::recorder(&archive, 1);
    for second in 1..4 {
        let packet = cases::sent(second * 1000 - 1, cases::udp(1, 53), &cases::process(1, "dig"));
        recorder.add(second * SECOND_NS, &[packet], Default::default(), 0);
    }
    // In place, since the archiver has it open.
    let rename =
        |from, to| format!("f=$(ls web/*/*.pcapng*); sed s/NAME={from}/NAME={to}/ $f >../new; cat ../new 1<>$f");
    archive.sh(&rename("dig", "cat"));
    follower.round(news).unwrap();
    assert_eq!(lines(&open(archive.root(), "", true).unwrap())[0]["name"], "cat");
    archive.sh(&rename("cat", "dig"));
    recorder.close(crate::seal::manifest::Then::Stopped);
    follower.round(news).unwrap();
    assert_eq!(lines(&open(archive.root(), "", true).unwrap())[0]["name"], "dig");
}
