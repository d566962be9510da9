//! Secrets that are operands: after their name, in a protocol's command, or at a position that the program defines.

use std::ops::Range;

use regex::bytes::Regex;

use super::{
    programs::{find_arguments_of, has_short_option, is_one_of, strip_name_operands},
    shell::Word,
};

/// After one of these, `NAME VALUE` is an assignment.
const SETTERS: &[&str] = &["config", "configure", "connect", "mod", "modify", "set", "setenv", "setx"];
/// They follow a secret's name in SQL, whose literals `STATEMENT` finds.
const SQL_KEYWORDS: &[&str] = &["=", "as", "by", "for", "from", "using"];
const REDIS_CLIENTS: &[&str] = &["keydb-cli", "redis-cli", "valkey-cli"];

enum Position {
    /// The operand with this index after the subcommand, or after the program if there is none.
    Operand(usize),
    Last,
    /// The last argument, if the program has this short option.
    LastWithOption(u8),
}

/// Programs, subcommands, and where the password is.
const POSITIONAL_PASSWORDS: &[(&[&str], &[&str], Position)] = &[
    (&["htpasswd", "htdbm", "mosquitto_passwd"], &[], Position::LastWithOption(b'b')),
    (&["mkpasswd"], &[], Position::Last),
    (&["wpa_passphrase"], &[], Position::Operand(1)),
    (&["rabbitmqctl"], &["add_user", "authenticate_user", "change_password"], Position::Operand(1)),
    (&["mysqladmin", "mariadb-admin"], &["password", "old-password"], Position::Operand(0)),
    (&["openssl"], &["passwd"], Position::Last),
    (&["ipmitool"], &["password"], Position::Operand(1)),
    (&["net"], &["user", "password"], Position::Operand(1)),
    (&["vault", "bao"], &["login", "unseal"], Position::Last),
    (&["rclone"], &["obscure"], Position::Operand(0)),
    (&["mc", "mcli"], &["set", "add"], Position::Last),
    (&["ngrok"], &["authtoken"], Position::Operand(0)),
];

/// `aws configure set aws_secret_access_key VALUE`. `secret_name` matches a whole word.
pub fn find_named_values(words: &[Word], secret_name: &Regex, secrets: &mut Vec<Range<usize>>) {
    let mut follows_setter = false;
    for window in strip_name_operands(words).windows(3) {
        let [previous, name, value] = window else { continue };
        let verbs = previous.base_name().split(|byte| b":-".contains(byte));
        follows_setter |= !previous.is_option()
            && verbs.into_iter().any(|verb| SETTERS.iter().any(|setter| verb.eq_ignore_ascii_case(setter.as_bytes())));
        // `docker run -e DB_PASSWORD IMAGE` has no value, and `passwd USER` is a program.
        let is_variable = name.text.contains(&b'_') && !name.text.contains(&b'/') && !previous.is_option();
        let is_value = !value.is_option() || (follows_setter && value.text.len() > 2 && value.text[1] != b'-');
        let is_keyword = || is_one_of(&value.text.to_ascii_lowercase(), SQL_KEYWORDS);
        if (follows_setter || is_variable)
            && is_value
            && !name.is_option()
            && secret_name.is_match(&name.text)
            && !is_keyword()
        {
            secrets.extend(value.locate_from(0));
        }
    }
}

/// `AUTH [USER] PASSWORD`, `PASS PASSWORD`, `LOGIN USER PASSWORD`, and Redis's `ACL SETUSER NAME >PASSWORD`.
pub fn find_protocol_passwords(words: &[Word], secrets: &mut Vec<Range<usize>>) {
    let is_redis = find_arguments_of(words, REDIS_CLIENTS).is_some();
    let words = strip_name_operands(words);
    let mut follows_setuser = false;
    for (index, word) in words.iter().enumerate() {
        // In lower case these are common subcommands, as in `gh auth login`.
        let is_keyword = |keyword: &str| {
            word.text == keyword.as_bytes() || (is_redis && word.text.eq_ignore_ascii_case(keyword.as_bytes()))
        };
        let password = match &words[index + 1..] {
            [_, password] if is_keyword("AUTH") || is_keyword("LOGIN") => Some(password),
            [_, password, next, ..] if is_keyword("AUTH") && next.text.eq_ignore_ascii_case(b"SETNAME") => {
                Some(password)
            }
            [_, password, ..] if is_keyword("AUTH2") => Some(password),
            [password, ..] if is_keyword("AUTH") || is_keyword("PASS") => Some(password),
            _ => None,
        };
        secrets.extend(password.and_then(|password| password.locate_from(0)));
        follows_setuser |= word.text.eq_ignore_ascii_case(b"SETUSER");
        if follows_setuser && matches!(word.text.first(), Some(b'>' | b'<')) {
            secrets.extend(word.locate_from(1));
        }
    }
}

pub fn find_positional_passwords(words: &[Word], secrets: &mut Vec<Range<usize>>) {
    let reachable_count = strip_name_operands(words).len();
    for (programs, subcommands, position) in POSITIONAL_PASSWORDS {
        let Some(mut arguments) = find_arguments_of(words, programs) else { continue };
        if words.len() - arguments.len() > reachable_count {
            continue;
        }
        if !subcommands.is_empty() {
            let Some(index) = arguments.iter().position(|word| is_one_of(&word.text, subcommands)) else { continue };
            arguments = &arguments[index + 1..];
        }
        let password = match position {
            Position::Operand(index) => arguments.iter().filter(|word| !word.is_option()).nth(*index),
            Position::Last => arguments.iter().rfind(|word| !word.is_option()),
            Position::LastWithOption(letter) => arguments.last().filter(|_| has_short_option(arguments, *letter)),
        };
        secrets.extend(password.and_then(|password| password.locate_from(0)));
    }
}
