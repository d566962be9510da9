use pcap_file::{
    DataLink,
    pcapng::{
        PcapNgWriter,
        blocks::{
            enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption},
            interface_description::InterfaceDescriptionBlock,
            opt_common::CommonOption,
        },
    },
};
use pidcap_schemas::{Header, Names};

use super::*;
use crate::{
    seal::{manifest::Capture, tests::Archive},
    search::tests::fixture,
};

const STEM: &str = "web_20270115T080000Z_00000000000-0000000000000001";

fn archive(frame: &str, comment: &str, rules: u32) -> Archive {
    let mut writer = PcapNgWriter::new(Vec::new()).unwrap();
    writer.write_pcapng_block(InterfaceDescriptionBlock::new(DataLink::ETHERNET, 99)).unwrap();
    let options = vec![EnhancedPacketOption::Common(CommonOption::Comment(comment.into()))];
    let packet = EnhancedPacketBlock { data: frame.as_bytes().into(), original_len: 99, options, ..Default::default() };
    writer.write_pcapng_block(packet).unwrap();
    let archive = Archive::new();
    archive.seal(
        "web",
        STEM,
        Capture { rules: Rules { attribution: rules, file: 2 }, ..Capture::default() },
        &writer.into_inner(),
    );
    archive
}

fn verdict(archived: &Archive, trusted: Option<&[PublicKey]>, first_sequence: u64) -> Verdict {
    let mut extents = Extents::new();
    let header = Header {
        sequence: first_sequence,
        complete_before_ns: 1_800_000_000_000_000_000,
        end: true,
        ..Header::default()
    };
    extents.entry(("web".parse().unwrap(), 1)).or_default().follow(&header, &Names::default());
    let replayed = archive("frame", "NAME=new", 3);
    let findings = compare((archived.root(), trusted), replayed.root(), None, &(0..u64::MAX), &extents).unwrap();
    assert_eq!(findings.len(), 1);
    findings[0].verdict
}

#[test]
fn newer_rules_are_told_from_tampering() {
    let cases = [
        (archive("frame", "NAME=new", 3), Verdict::Match),
        (archive("frame", "NAME=old", 2), Verdict::Rules),
        (archive("frame", "NAME=framed", 3), Verdict::Differs),
        (archive("other", "NAME=old", 2), Verdict::Differs),
        (Archive::new(), Verdict::Absent),
    ];
    for (archived, expected) in &cases {
        assert_eq!(verdict(archived, None, 1), *expected);
    }
    let older = &cases[1].0;
    assert_eq!(verdict(older, None, 2), Verdict::Unchecked);
    assert_eq!(verdict(older, Some(&cases[0].0.trusted()), 1), Verdict::Tampered);
    older.sh("sed -i s/NAME=old/NAME=odd/ web/day/*.pcapng");
    assert_eq!(verdict(older, None, 1), Verdict::Tampered);
    cases[2].0.sh("sed -i 's/\"attribution\": 3/\"attribution\": 2/' web/day/*.manifest");
    assert_eq!(verdict(&cases[2].0, None, 1), Verdict::Tampered);
}

/// Compares an archive with an unchanged copy of itself, after running `script` in its host's day directory.
fn list_verdicts_after(script: &str, is_replay_empty: bool) -> Vec<Verdict> {
    let archive = fixture::create_archive();
    archive.sh(&format!("cp -r . ../replay; {}{script}", fixture::SHELL_PRELUDE));
    let (empty, copy) = (Archive::new(), archive.folder.path().join("replay"));
    let mut extents = Extents::new();
    let header = Header { sequence: 1, complete_before_ns: u64::MAX / 4, end: true, ..Header::default() };
    extents.entry(("web".parse().unwrap(), 1)).or_default().follow(&header, &Names::default());
    let replay = if is_replay_empty { empty.root() } else { &copy };
    let findings = compare((archive.root(), None), replay, None, &(0..u64::MAX), &extents).unwrap();
    findings.iter().map(|finding| finding.verdict).collect()
}

#[test]
fn any_changed_or_missing_file_of_a_manifest_is_tampering() {
    use Verdict::{Match, Tampered};
    assert_eq!(list_verdicts_after("", false), [Match; 3]);
    for extension in ["pcapng", "processes.jsonl.gz", "manifest", "manifest.sig", "*"] {
        for script in [format!("rm $SECOND.{extension}"), format!("truncate -s -2 $SECOND.{extension}")] {
            assert_eq!(list_verdicts_after(&script, false), [Match, Tampered, Match], "{script}");
            assert!(list_verdicts_after(&script, true).contains(&Tampered), "{script}");
        }
    }
    assert_eq!(list_verdicts_after("rm $FIRST.* $SECOND.*", false), [Tampered, Tampered, Match]);
    assert_eq!(list_verdicts_after("echo >>$QUIET.connections.pb.zst", false), [Match, Match, Match, Tampered]);
}
