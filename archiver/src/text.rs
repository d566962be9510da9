//! Text that comes from intruders on its way out, and from people's editors on its way in.

use std::{fmt::Write, fs, io, ops::RangeInclusive, path::Path, sync::LazyLock};

/// A PCAPNG option holds 65,535 bytes.
const TEXT_BYTES_MAX: usize = 65_000;

/// A fixed table, since the standard library's changes with the toolchain. The enricher reads the same file.
static ESCAPED_RANGES: LazyLock<Vec<RangeInclusive<u32>>> = LazyLock::new(|| {
    let lines = include_str!("../../schemas/unicode/escaped-code-points.txt").lines();
    let parse_range = |line: &str| {
        let (first, last) = line.split_once(' ')?;
        Some(u32::from_str_radix(first, 16).ok()?..=u32::from_str_radix(last, 16).ok()?)
    };
    lines.filter(|line| !line.starts_with('#')).map(|line| parse_range(line).expect("a line is a range")).collect()
});

fn is_escaped(character: char) -> bool {
    let code_point = u32::from(character);
    let index = ESCAPED_RANGES.partition_point(|range| *range.end() < code_point);
    ESCAPED_RANGES.get(index).is_some_and(|range| range.contains(&code_point))
}

/// Gives valid UTF-8 that prints as it reads. A backslash is doubled, so no two inputs look alike.
pub fn escape(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '\\' => text.push_str("\\\\"),
                ' '..='~' => text.push(character),
                '\0'..='\x7f' => write!(text, "\\x{:02x}", character as u8).expect("a string grows"),
                _ if is_escaped(character) => text.extend(character.escape_unicode()),
                _ => text.push(character),
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    shorten(text)
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn shorten(mut text: String) -> String {
    if text.len() > TEXT_BYTES_MAX {
        text.truncate(text.floor_char_boundary(TEXT_BYTES_MAX));
        text.push_str("...");
    }
    text
}

/// Without empty lines and `#` comments.
pub fn read_lines(path: &Path) -> io::Result<Vec<String>> {
    let bytes = fs::read(path)?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let lines = text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    Ok(lines.map(str::to_owned).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hostile_text_stays_text() {
        assert_eq!(escape(b"a\nUID=0\x1b[2J\x7f\xff\\x0a"), r"a\x0aUID=0\x1b[2J\x7f\xff\\x0a");
        assert_eq!(escape("é日本\u{202e}\u{85}\u{200b}".as_bytes()), r"é日本\u{202e}\u{85}\u{200b}");
        assert!(escape(&[0; 20_000]).len() < 65_535 - "PEER_NAME=".len());
    }

    /// The digest is of release 0.4.0's output. The enricher's `TextEscaperTest` expects the same one.
    #[test]
    fn every_code_point_is_escaped_as_in_stored_archives() {
        let escaped: String = ('\0'..=char::MAX).map(|character| escape(character.to_string().as_bytes())).collect();
        let digest = <sha2::Sha256 as sha2::Digest>::digest(escaped);
        assert_eq!(hex::encode(digest), "2f051067ae16f138dde35b89fab00f611b2ae0bc3a87e884595bc1bbefae46cc");
    }

    #[test]
    fn different_names_never_look_alike() {
        let pieces: [&[u8]; 8] = [b"\\", b"x", b"0a", b"\n", b"\xc2", b"\x85", b"u{85}", b"c2"];
        let mut rng = fastrand::Rng::with_seed(1);
        let mut seen = std::collections::HashMap::new();
        for _ in 0..20_000 {
            let name: Vec<u8> = (0..rng.usize(..5)).flat_map(|_| pieces[rng.usize(..pieces.len())]).copied().collect();
            assert!(!escape(&name).contains(char::is_control));
            assert_eq!(*seen.entry(escape(&name)).or_insert(name.clone()), name);
        }
    }
}
