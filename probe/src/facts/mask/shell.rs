//! Splits arguments and shell scripts into commands and words, each byte with its offset in the original arguments.
//! It expands nothing, and accepts any bytes.

use std::ops::Range;

/// A word without its quotes and escapes.
#[derive(Default)]
pub struct Word {
    pub text: Vec<u8>,
    offsets: Vec<usize>,
}

impl Word {
    pub fn new(text: &[u8], offset: usize) -> Self {
        Self { text: text.to_vec(), offsets: (offset..offset + text.len()).collect() }
    }

    /// Where `text[range]` is in the original arguments. None if `range` is empty.
    pub fn locate(&self, range: Range<usize>) -> Option<Range<usize>> {
        let offsets = self.offsets.get(range)?;
        Some(*offsets.first()?..offsets.last()? + 1)
    }

    pub fn locate_from(&self, start: usize) -> Option<Range<usize>> {
        self.locate(start..self.text.len())
    }

    pub fn is_option(&self) -> bool {
        self.text.starts_with(b"-")
    }

    /// The program that it would name: the end of a path, or of `--entrypoint=NAME`.
    pub fn base_name(&self) -> &[u8] {
        self.text.rsplit(|byte| b"/=".contains(byte)).next().unwrap_or_default()
    }

    fn append(&mut self, source: &Word, range: Range<usize>) {
        self.text.extend(&source.text[range.clone()]);
        self.offsets.extend(&source.offsets[range]);
    }
}

#[derive(Default)]
pub struct Command {
    pub words: Vec<Word>,
    /// Here-strings and here-documents.
    pub inputs: Vec<Word>,
    /// The index of the first command whose output may reach this one's input; its own if there is none.
    pub pipeline_start: usize,
}

/// What the next word is.
#[derive(Default, PartialEq)]
enum Role {
    #[default]
    Argument,
    HereString,
    HereDocumentDelimiter,
    RedirectedFile,
}

#[derive(Default)]
struct Parser {
    commands: Vec<Command>,
    current: Command,
    word: Option<Word>,
    role: Role,
    /// The `pipeline_start` of each open `(` or `{`.
    groups: Vec<usize>,
    /// Here-documents that begin on the next line: the command's index, and the delimiter.
    here_documents: Vec<(usize, Vec<u8>)>,
}

impl Parser {
    fn end_word(&mut self) {
        let Some(word) = self.word.take() else { return };
        match (std::mem::take(&mut self.role), &word.text[..]) {
            (Role::Argument, b"{") => self.open_group(),
            (Role::Argument, b"}") => self.close_group(),
            (Role::Argument, _) => self.current.words.push(word),
            (Role::HereString, _) => self.current.inputs.push(word),
            (Role::HereDocumentDelimiter, _) => self.here_documents.push((self.commands.len(), word.text)),
            (Role::RedirectedFile, _) => {}
        }
    }

    /// The next command is in the same pipeline.
    fn end_command(&mut self) {
        self.end_word();
        self.role = Role::Argument;
        let next = Command { pipeline_start: self.current.pipeline_start, ..Command::default() };
        self.commands.push(std::mem::replace(&mut self.current, next));
    }

    fn end_pipeline(&mut self) {
        self.end_command();
        self.current.pipeline_start = self.commands.len();
    }

    fn open_group(&mut self) {
        self.end_command();
        self.groups.push(self.current.pipeline_start);
    }

    fn close_group(&mut self) {
        self.end_command();
        self.current.pipeline_start = self.groups.pop().unwrap_or(self.current.pipeline_start);
    }

    fn redirect(&mut self, role: Role) {
        // The 2 of 2>FILE is no argument.
        self.word.take_if(|word| matches!(word.text[..], [b'0'..=b'9']) && self.role == Role::Argument);
        self.end_word();
        self.role = role;
    }

    /// `start` follows the opening quote. Returns the index after the closing one.
    fn read_quoted(&mut self, script: &Word, start: usize) -> usize {
        let quote = script.text[start - 1];
        let word = self.word.get_or_insert_default();
        let mut index = start;
        while script.text.get(index).is_some_and(|&byte| byte != quote) {
            let is_escape = matches!(script.text[index..], [b'\\', b'"' | b'\\' | b'$' | b'`', ..]);
            index += usize::from(is_escape && quote == b'"');
            word.append(script, index..index + 1);
            index += 1;
        }
        index + 1
    }

    /// `start` is the beginning of a line. Returns the index after the last delimiter's line.
    fn read_here_documents(&mut self, script: &Word, mut start: usize) -> usize {
        for (command_index, delimiter) in std::mem::take(&mut self.here_documents) {
            let mut body = Word::default();
            for line in script.text[start..].split_inclusive(|&byte| byte == b'\n') {
                start += line.len();
                if line.trim_ascii() == delimiter {
                    break;
                }
                body.append(script, start - line.len()..start);
            }
            body.text.truncate(body.text.trim_ascii_end().len());
            self.commands[command_index].inputs.push(body);
        }
        start
    }

    /// Consumes one token or byte at `index`, and returns the index after it.
    fn advance(&mut self, script: &Word, index: usize) -> usize {
        let mut length = 1;
        match script.text[index..] {
            [b'\'' | b'"', ..] => return self.read_quoted(script, index + 1),
            [b'\n', ..] => {
                self.end_word();
                // A pipeline continues on the line after a trailing |.
                if !self.current.words.is_empty() || !self.here_documents.is_empty() {
                    self.end_pipeline();
                }
                return self.read_here_documents(script, index + 1);
            }
            // \r and \n end the lines of a protocol in a printf format.
            [b'|', b'|', ..] | [b'\\', b'r' | b'n', ..] => {
                self.end_pipeline();
                length = 2;
            }
            [b'\\', b'\n', ..] => length = 2,
            [b'\\', _, ..] => {
                self.word.get_or_insert_default().append(script, index + 1..index + 2);
                length = 2;
            }
            [b'|', b'&', ..] => {
                self.end_command();
                length = 2;
            }
            [b'|', ..] => self.end_command(),
            [b';' | b'&', ..] => self.end_pipeline(),
            [b'(', ..] => self.open_group(),
            [b')', ..] => self.close_group(),
            [b'<', b'<', b'<', ..] => {
                self.redirect(Role::HereString);
                length = 3;
            }
            [b'<', b'<', ref rest @ ..] => {
                self.redirect(Role::HereDocumentDelimiter);
                length = 2 + usize::from(rest.starts_with(b"-"));
            }
            [b'<' | b'>', ref rest @ ..] => {
                self.redirect(Role::RedirectedFile);
                length = 1 + usize::from(rest.starts_with(b"&"));
            }
            [b' ' | b'\t' | b'\r', ..] => self.end_word(),
            _ => self.word.get_or_insert_default().append(script, index..index + 1),
        }
        index + length
    }

    fn finish(mut self) -> Vec<Command> {
        self.end_command();
        self.commands
    }
}

pub fn parse_script(script: &Word) -> Vec<Command> {
    let mut parser = Parser::default();
    let mut index = 0;
    while index < script.text.len() {
        index = parser.advance(script, index);
    }
    parser.finish()
}

/// `arguments` has a NUL after each. An argument may be an operator, since ssh joins them into a script.
pub fn parse_arguments(arguments: &[u8]) -> Vec<Command> {
    let mut parser = Parser::default();
    let mut offset = 0;
    for argument in arguments.strip_suffix(b"\0").unwrap_or(arguments).split(|&byte| byte == 0) {
        match argument {
            b"|" => parser.end_command(),
            b";" | b"&&" | b"||" => parser.end_pipeline(),
            b"<<<" => parser.redirect(Role::HereString),
            _ => {
                parser.word = Some(Word::new(argument, offset));
                parser.end_word();
            }
        }
        offset += argument.len() + 1;
    }
    parser.finish()
}
