//! Secrets that a script pipes or redirects to a program that reads a password.

use std::ops::Range;

use super::{
    programs::{find_arguments_of, has_short_option, is_one_of, strip_name_operands},
    shell::{Command, Word},
};

const LOGIN_READERS: &[&str] = &["chgpasswd", "chpasswd", "newusers"];
/// Besides those whose names end in "passwd".
const PASSWORD_READERS: &[&str] = &["adduser", "cryptsetup", "kinit", "realm", "ssh-add", "sshpass", "su", "veracrypt"];
const PRINTERS: &[&str] = &["echo", "printf", "yes"];

/// What a command reads from its standard input.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Input {
    Other,
    /// Lines of `USER:PASSWORD`.
    Logins,
    Password,
}

/// `--password-stdin`, `--passphrase-fd`, `--with-token`, or openssl's `-pass stdin`.
fn is_stdin_option(text: &[u8]) -> bool {
    let contains = |part: &str| text.windows(part.len()).any(|window| window == part.as_bytes());
    let names_secret = || ["pass", "secret", "token", "key"].into_iter().any(contains);
    text == b"stdin"
        || (text.starts_with(b"-") && ["stdin", "-fd", "with-"].into_iter().any(contains) && names_secret())
}

pub fn classify_input(words: &[Word]) -> Input {
    let words = strip_name_operands(words);
    if find_arguments_of(words, LOGIN_READERS).is_some() {
        return Input::Logins;
    }
    let is_reader = |word: &Word| {
        let name = word.base_name();
        let is_program = !word.text.starts_with(b"/etc/") && !word.text.contains(&b' ') && !word.is_option();
        (is_program && (name.ends_with(b"passwd") || is_one_of(name, PASSWORD_READERS))) || is_stdin_option(&word.text)
    };
    let sudo_reads = find_arguments_of(words, &["sudo"]).is_some_and(|arguments| {
        has_short_option(arguments, b'S') || arguments.iter().any(|word| word.text == b"--stdin")
    });
    let stores_secret = find_arguments_of(words, &["secret", "secrets", "secret-tool"]).is_some();
    if sudo_reads || stores_secret || words.iter().any(is_reader) { Input::Password } else { Input::Other }
}

fn locate_secret(word: &Word, input: Input) -> Option<Range<usize>> {
    let colon = word.text.iter().position(|&byte| byte == b':').filter(|_| input == Input::Logins);
    word.locate_from(colon.map_or(0, |index| index + 1))
}

/// `inputs` has what each of `commands` reads.
pub fn find_piped_secrets(commands: &[Command], inputs: &[Input], secrets: &mut Vec<Range<usize>>) {
    // The reader downstream, if any: what it reads, and the first command whose output reaches it.
    let mut reader: Option<(Input, usize)> = None;
    for (index, (command, &input)) in commands.iter().zip(inputs).enumerate().rev() {
        reader = reader.filter(|&(_, start)| start <= index);
        if let (Some((read, _)), Some(printed)) = (reader, find_arguments_of(&command.words, PRINTERS)) {
            let operands = printed.iter().skip_while(|word| is_one_of(&word.text, &["-e", "-n", "-en", "-ne", "-E"]));
            secrets.extend(operands.filter_map(|word| locate_secret(word, read)));
        }
        if input != Input::Other {
            let start = reader.map_or(command.pipeline_start, |(_, start)| start.min(command.pipeline_start));
            reader = Some((input, start));
        }
        if let Some((read, _)) = reader {
            secrets.extend(command.inputs.iter().filter_map(|word| locate_secret(word, read)));
        }
    }
}
