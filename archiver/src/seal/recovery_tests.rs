//! Damage to the chains' state files and to the public keys.

use std::fs;

use super::{
    audit::Fault,
    chain::Chains,
    heads,
    signer::{self, KeyArgs},
    tests::Archive,
};

/// Shell commands that damage the file `$f`.
pub const DAMAGE_COMMANDS: [&str; 5] =
    ["truncate -s 40 $f", ": > $f", "yes $'\\xff' | head -c 300 > $f", "rm $f", "rm $f; mkdir $f"];

pub fn get_key(archive: &Archive) -> KeyArgs {
    KeyArgs { key: Some(archive.folder.path().join("key")) }
}

fn restart(archive: Archive) -> Archive {
    let chains = Chains::open(archive.root(), &get_key(&archive)).unwrap();
    chains.repair_head(&"web".parse().unwrap()).unwrap();
    Archive { chains, ..archive }
}

#[test]
fn a_damaged_head_file_is_restored() {
    let edits = [r#"sed -i 's/"link": 3/"link": 7/' $f"#, "sed -i s/m120/m60/ $f", "sed -i s/m120/m121/ $f"];
    for damage in DAMAGE_COMMANDS.into_iter().chain(edits) {
        let archive = Archive::of(3);
        let expected_heads = heads::from_archive(archive.root()).unwrap();
        archive.sh(&format!("f=_chains/web.json; {damage}"));
        let archive = restart(archive);
        assert_eq!(heads::from_archive(archive.root()).unwrap(), expected_heads, "{damage}");
        archive.seal_minute("web", 3);
        assert_eq!(archive.problems(), [], "{damage}");
    }
}

#[test]
fn the_chain_continues_after_a_damaged_newest_manifest() {
    for damage in &DAMAGE_COMMANDS[..3] {
        let archive = Archive::of(2);
        archive.sh(&format!("f=web/day/m60.manifest; cp $f ..; {damage}"));
        let archive = restart(archive);
        archive.seal_minute("web", 2);
        assert_eq!(archive.problems(), [(Fault::Changed, "web/day/m60.manifest".into())], "{damage}");
        archive.sh("mv ../m60.manifest web/day");
        assert_eq!(archive.problems(), [], "{damage}");
    }
}

#[test]
fn damaged_public_keys_are_restored() {
    for (rotation_count, name) in
        [(0, "_keys/1.pub"), (0, "../key.pub"), (2, "_keys/1.pub"), (2, "_keys/2.pub"), (2, "_keys/3.pub")]
    {
        let replace_key = "cp ../other.pub $f";
        for damage in DAMAGE_COMMANDS.into_iter().chain([replace_key]) {
            let archive = Archive::of(1);
            fs::copy(Archive::new().root().join("_keys/1.pub"), archive.folder.path().join("other.pub")).unwrap();
            for minute in 1..=rotation_count {
                signer::rotate(archive.root(), &get_key(&archive), false).unwrap();
                archive.seal_minute("web", minute);
            }
            let expected = fs::read(archive.root().join(name)).unwrap();
            archive.sh(&format!("f={name}; {damage}"));
            let archive = restart(archive);
            assert_eq!(fs::read(archive.root().join(name)).ok(), Some(expected), "{name}: {damage}");
            archive.seal_minute("web", 9);
            assert_eq!(archive.problems(), [], "{name}: {damage}");
        }
    }
}

#[test]
fn another_key_is_refused_even_if_the_public_keys_are_deleted() {
    let archive = Archive::of(1);
    archive.sh("rm -r _keys");
    let other_key = KeyArgs { key: Some(archive.folder.path().join("other")) };
    assert!(Chains::open(archive.root(), &other_key).err().unwrap().to_string().contains("is not the key that signs"));
    assert_eq!(restart(archive).problems(), []);
}
