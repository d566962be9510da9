//! Options that hold a password whatever the program is called: `-u USER:PASSWORD` and `-u USER -pPASSWORD`.

use std::ops::Range;

use super::{programs::is_one_of, shell::Word};

/// Their own `-u` takes `USER:GROUP`, and they go on to run another command.
const LAUNCHERS: &[&str] =
    &["buildah", "chpst", "crun", "ctr", "docker", "docker-compose", "nerdctl", "podman", "runc"];
const LAUNCHER_SUBCOMMANDS: &[&str] = &["compose", "container", "create", "exec", "run", "service", "task", "update"];
/// Their `-u` is a flag, or names no login, and their operands often have a colon.
const OTHER_MEANINGS: &[&str] =
    &["cp", "date", "diff", "find", "nc", "ncat", "rsync", "sed", "socat", "sort", "tar", "uniq"];
const LONG_LOGIN_SUFFIXES: &[&str] = &["auth", "creds", "login", "user", "userpwd"];

fn is_numeric(text: &[u8]) -> bool {
    text.iter().all(|byte| byte.is_ascii_digit() || b".:".contains(byte))
}

/// Whether the word after it may be its value.
fn may_take_value(word: &Word) -> bool {
    let is_flag = match &word.text[..] {
        b"--rm" | b"--init" | b"--privileged" | b"--detach" | b"--interactive" | b"--tty" => true,
        [b'-', letters @ ..] => letters.iter().all(|letter| b"ditT".contains(letter)),
        _ => true,
    };
    word.is_option() && !is_flag && !word.text.contains(&b'=')
}

/// If `option` takes a login: the index in it at which the value begins, which is its length if the next word is that.
fn find_login_value(option: &[u8]) -> Option<usize> {
    if let Some(long) = option.strip_prefix(b"--") {
        let name = long.split(|&byte| byte == b'=').next()?;
        let last_part = name.rsplit(|&byte| byte == b'-').next()?;
        return is_one_of(last_part, LONG_LOGIN_SUFFIXES).then(|| option.len().min(name.len() + 3));
    }
    let letters = option.strip_prefix(b"-")?;
    let index =
        letters.iter().take_while(|letter| letter.is_ascii_alphabetic()).position(|letter| b"uU".contains(letter))?;
    // Deep in a word, as in -Xbootclasspath/u:PATH or -Dfoo.url=URL, it is no option letter.
    (index + 1 == letters.len() || letters[..index].iter().all(|flag| b"fiksvLS".contains(flag))).then_some(index + 2)
}

/// The index at which the password begins in `USER:PASSWORD` or Samba's `USER%PASSWORD`.
fn find_password(login: &[u8]) -> Option<usize> {
    let index = login.iter().position(|byte| b":%".contains(byte))?;
    let (user, password) = (&login[..index], &login[index + 1..]);
    let is_user = user.iter().all(|byte| !b"=/ ".contains(byte)) && !user.starts_with(b"+") && !user.starts_with(b"-");
    (is_user && !is_numeric(login) && !password.starts_with(b"//")).then_some(index + 1)
}

pub fn find_login_passwords(words: &[Word], secrets: &mut Vec<Range<usize>>) {
    let mut in_launcher_options = false;
    // Since the last operand, so that the -u of `sudo -u bob mkdir -pv` is not mkdir's.
    let mut has_user_option = false;
    for (index, word) in words.iter().enumerate() {
        if !word.is_option() {
            if index == 0 || !may_take_value(&words[index - 1]) {
                if is_one_of(word.base_name(), OTHER_MEANINGS) && !in_launcher_options {
                    return;
                }
                has_user_option = false;
                in_launcher_options &= is_one_of(&word.text, LAUNCHER_SUBCOMMANDS);
            }
            in_launcher_options |= is_one_of(word.base_name(), LAUNCHERS);
        } else if in_launcher_options {
            continue;
        } else if let Some(start) = find_login_value(&word.text) {
            has_user_option = true;
            let value =
                if start < word.text.len() { Some((word, start)) } else { words.get(index + 1).map(|next| (next, 0)) };
            secrets
                .extend(value.and_then(|(word, start)| word.locate_from(start + find_password(&word.text[start..])?)));
        } else if has_user_option
            && word.text.strip_prefix(b"-p").is_some_and(|value| value.len() > 3 && !is_numeric(value))
        {
            secrets.extend(word.locate_from(2));
        }
    }
}
