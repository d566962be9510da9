//! Recognises programs and their options among the words of a command.

use super::shell::Word;

/// Programs and subcommands whose operands are patterns, files or names, even if they look like a secret's name.
const NAME_TAKERS: &[&str] = &[
    "ag", "awk", "cat", "chmod", "chown", "cp", "delete", "describe", "diff", "egrep", "fgrep", "find", "get",
    "getent", "grep", "head", "less", "ln", "ls", "man", "mv", "pgrep", "pkill", "printenv", "rg", "rm", "sed", "tail",
    "tee", "touch", "unset", "which", "zgrep",
];

pub fn is_one_of(text: &[u8], names: &[&str]) -> bool {
    names.iter().any(|name| name.as_bytes() == text)
}

/// The words before the first of `NAME_TAKERS`.
pub fn strip_name_operands(words: &[Word]) -> &[Word] {
    &words[..words.iter().position(|word| is_one_of(word.base_name(), NAME_TAKERS)).unwrap_or(words.len())]
}

/// The words after the first that names one of `programs`. That may follow a wrapper such as sudo, ssh or docker exec.
pub fn find_arguments_of<'a>(words: &'a [Word], programs: &[&str]) -> Option<&'a [Word]> {
    let index = words.iter().position(|word| is_one_of(word.base_name(), programs))?;
    Some(&words[index + 1..])
}

/// Whether one of `words` is a cluster of short options that has `letter`.
pub fn has_short_option(words: &[Word], letter: u8) -> bool {
    words.iter().any(|word| {
        word.text
            .strip_prefix(b"-")
            .is_some_and(|rest| rest.contains(&letter) && rest.iter().all(u8::is_ascii_alphanumeric))
    })
}
