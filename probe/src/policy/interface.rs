//! A rule's `interface`: one or more name patterns, separated by commas.

use std::fmt;

use anyhow::{Result, anyhow, ensure};
use globset::{Glob, GlobSet};

/// IFNAMSIZ less its NUL. Alternative names may be longer.
const NAME_BYTES_MAX: usize = 15;
/// The kernel refuses the first few in a name. The rest are other tools' syntax: `eth+`, `!lo`, `eth0@if5`, `a|b`.
const REFUSED_CHARACTERS: &str = "/:%+!@|;^$()\"'\\~&=";

pub struct InterfacePatterns {
    patterns: Vec<String>,
    matcher: GlobSet,
}

/// Splits at the commas that are outside `{…}`.
fn split_patterns(text: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    let is_separator = move |character| {
        depth += i32::from(character == '{') - i32::from(character == '}');
        character == ',' && depth == 0
    };
    text.split(is_separator).map(str::trim)
}

/// `is_existing_name` admits a name that is unusual, or too long for anything but an alternative name.
fn check_pattern(pattern: &str, is_existing_name: &impl Fn(&str) -> bool) -> Result<()> {
    // Each class or alternation stands for at least one character, which is all that matters here.
    let mut literal = String::new();
    for part in pattern.split(['[', '{']).enumerate().map(|(index, part)| match part.split_once([']', '}']) {
        Some((_, rest)) if index > 0 => format!("?{rest}"),
        _ => part.to_owned(),
    }) {
        literal.extend(part.chars().filter(|&character| character != '*'));
    }
    let is_refused = |character: char| character.is_control() || REFUSED_CHARACTERS.contains(character);
    let is_possible = !matches!(pattern, "" | "." | ".." | ".*" | "default")
        && literal.len() <= NAME_BYTES_MAX
        && !pattern.contains(char::is_whitespace)
        && !literal.contains(is_refused);
    ensure!(
        is_possible || is_existing_name(pattern),
        "interface {pattern:?} matches no interface name: write \"eth0\", \"veth*\", \"eth0,lo\" or \"any\""
    );
    Ok(())
}

impl InterfacePatterns {
    /// None if every interface matches.
    pub fn parse(text: &str, is_existing_name: &impl Fn(&str) -> bool) -> Result<Option<Self>> {
        let patterns: Vec<String> = split_patterns(text).map(str::to_owned).collect();
        let mut matcher = GlobSet::builder();
        for pattern in &patterns {
            check_pattern(pattern, is_existing_name)?;
            matcher.add(Glob::new(pattern).map_err(|error| anyhow!("interface {pattern:?}: {}", error.kind()))?);
        }
        if patterns.iter().any(|pattern| matches!(&*pattern.to_ascii_lowercase(), "any" | "all")) {
            return Ok(None);
        }
        Ok(Some(Self { patterns, matcher: matcher.build()? }))
    }

    pub fn matches_name(&self, name: &str) -> bool {
        self.matcher.is_match(name)
    }

    /// Whether it surely matches every name that `other` does.
    pub fn covers_patterns(&self, other: &Self) -> bool {
        other.patterns.iter().all(|pattern| {
            let is_literal = !pattern.contains(['*', '?', '[', '{']);
            self.patterns.iter().any(|own| own == pattern || own == "*") || (is_literal && self.matches_name(pattern))
        })
    }
}

impl fmt::Display for InterfacePatterns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.patterns.join(","))
    }
}
