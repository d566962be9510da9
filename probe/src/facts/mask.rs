//! Masks passwords and tokens in a process's arguments, also inside a `sh -c` script.

mod operands;
mod options;
mod programs;
mod shell;
mod stdin;

use std::ops::Range;

use regex::bytes::{Regex, RegexBuilder, RegexSet, RegexSetBuilder};

use shell::{Command, Word};
use stdin::Input;

const MASK: &[u8] = b"***";
/// How many scripts within scripts are parsed. Each level reads each byte once.
const SCRIPT_DEPTH_MAX: usize = 8;

/// They apply to the arguments with a NUL after each. Every group is a secret. `PARTS` spells out `<NAMES>`.
const PATTERNS: &[&str] = &[
    // --password=x, -Ddb.password=x
    r"\x00-<KEY>=([^\x00]+)",
    // --password x
    r"[\x00\s]-<KEY>(?:\x00([^-\x00][^\x00]*)| +([^-'\x22\s\x00][^\s\x00]*|<QUOTED>))",
    // env PASSWORD='x y', as one argument that is not a script
    r"(?:(?:^|\x00)(?:[^-\x00][^\x00]*|-[^\x00]*[^c\x00]))\x00<KEY>=([^\x00]+)",
    // TOKEN=x in a script, a URL's query or a connection string
    r"(?:<KEY>|[?&](?i:key|sig|signature|code|auth))=(<QUOTED>|[^'\x22\s\x00&;]+)",
    r"\x22<KEY>\\?\x22\s*:\s*(<QUOTED>|\\\x22[^\\\x00]*\\\x22)",
    // HTTP headers
    r"(?:^|[\x00'\x22\s=]|-H)(?:(?i:(?:proxy-)?authorization|cookie)|<KEY>): ?([^'\x22\x00/][^'\x22\x00]*)",
    // user:password@ in a URL, but not host:port/path@x; and a token in the place of a user
    r"://[^\s\x00/:@]*:((?:[^\s\x00/\d]|\d+[^\s\x00/\d])[^\s\x00]*|[^\s\x00/]+)@",
    r"(?i:https?)://([^\s\x00/:@]+)@",
    r"[\x00\s]\w+:([^\s\x00/]+)@tcp\(",
    r"[\x00\s]pass:(<WORD>)",
    // Tokens that announce themselves
    r"\b((?:gh[pousr]_|github_pat_|glpat-|xox[abprs]-|sk-|sk_live_|hvs\.)[\w-]{16,}|eyJ[\w-]{8,}\.[\w-]+\.[\w-]*)",
    // Short options that are secret in certain programs
    r"\b(?:mysql|mariadb|7za?|rar|unrar)[\w-]*<THEN>-p(<WORD>)",
    r"\b(?:sshpass|mongo\w*|login|htpasswd)<THEN>-p<VALUE>",
    r"\b(?:redis|valkey)-cli<THEN>(?:-a|--pass)<VALUE>",
    r"\bldap[a-z]+<THEN>-w<VALUE>",
    r"\b(?:zip|unzip|ipmitool|sqlcmd|mosquitto_[ps]ub)<THEN>-P<VALUE>",
    r"\bopenssl<THEN>-[kK][\x00 ](<WORD>)",
    r"\bcurl<THEN>(?:-[a-zA-Z]*[uU]|--(?:proxy-)?user)(?:\x00[^:\x00]*:([^\x00]+)|[ =]?[^:\s\x00]*:([^'\x22\s\x00]+))",
    r"\b(?:smbclient|rpcclient|net)<THEN>(?:-U|--user)[\x00 =]?[^%\s\x00]*%(<WORD>)",
    r"\b(?:(?:user|group)(?:add|mod)|doveadm)<THEN>-p<VALUE>",
    r"\b(?:slappasswd|ldappasswd)<THEN>-s<VALUE>",
    r"\b(?:https?|xh)[\x00\s](?:[^|;]*?[\x00\s])??-a[\x00 ][^:\s\x00]*:(<WORD>)",
    r"\b(?:sqlplus|expdp|impdp|rman)<THEN>\w+/([^\s\x00@]+)",
];

/// Passwords in SQL and in MongoDB's shell. It applies to one word, without the shell's quoting.
const STATEMENT: &str = r"(?isx)
    \bidentified\s+(?:(?:with|via)\s+\S+\s+)?(?:by|as|using)\s+(?:(?:password|values)[\s(]*)?
        (?:<LITERAL>|([^\s;'\x22\\][^\s;'\x22]*))(?:\s+replace\s+<LITERAL>)?
    | \bset\s+password\s+for\s+[^=\s]+\s*=\s*(?:password\s*\(\s*)?<LITERAL>
    | (?:password|\bpwd|\bsecret)\s*[=:(]\s*(?:password\s*\(\s*|[en])?<LITERAL>
    | \b(?:(?:user|role|login)\s+\S+\s+(?:\w+\s+){0,8}password|identified\s+by)\s*[en]?<LITERAL>
    | \.(?:auth|changeUserPassword)\(\s*[^,\s(]+\s*,\s*<LITERAL>";

/// A whole word that names a secret.
const SECRET_NAME: &str = r"(?:^|[/:])(?:<KEY>|(?i:[\w.-]*(?:psk|rootpw|masterauth|[._]auth)))$";

const PARTS: [(&str, &str); 6] = [
    // The closing quote is optional, since arguments may be cut.
    ("<LITERAL>", r"(?:'((?:[^'\\]|''|\\.)*)'?|\x22((?:[^\x22\\]|\\.)*)\x22?)"),
    (
        "<KEY>",
        r"[\w.-]*(?i:pass(?:word|wd|phrase)?|pwd|secret|token|bearer|credentials?|(?:api|access|secret|private|account|auth)[-_]?key)",
    ),
    ("<THEN>", r"(?:[\x00\s][^|;]*?)??[\x00\s]"),
    ("<VALUE>", r"(?:\x00([^\x00]+)| ?(<WORD>))"),
    ("<WORD>", r"<QUOTED>|[^\s\x00]+"),
    ("<QUOTED>", r"'[^'\x00]*'|\x22[^\x22\x00]*\x22"),
];

pub struct Masker {
    any: RegexSet,
    each: Vec<Regex>,
    statement: Regex,
    secret_name: Regex,
}

impl Masker {
    pub fn new() -> Self {
        let spell_out =
            |pattern: &&str| PARTS.iter().fold(pattern.to_string(), |text, (name, part)| text.replace(name, part));
        let patterns: Vec<String> = PATTERNS.iter().map(spell_out).collect();
        let compile =
            |pattern: &String| RegexBuilder::new(pattern).unicode(false).build().expect("the pattern is ours");
        Self {
            any: RegexSetBuilder::new(&patterns).unicode(false).build().expect("the patterns are ours"),
            each: patterns.iter().map(compile).collect(),
            statement: compile(&spell_out(&STATEMENT)),
            secret_name: compile(&spell_out(&SECRET_NAME)),
        }
    }

    /// Applies the rules that depend on a word's position, also to each word that may be a script.
    /// Returns what the commands read from standard input.
    fn find_in_commands(&self, commands: &[Command], depth: usize, secrets: &mut Vec<Range<usize>>) -> Input {
        let mut inputs = Vec::with_capacity(commands.len());
        for command in commands {
            operands::find_named_values(&command.words, &self.secret_name, secrets);
            operands::find_protocol_passwords(&command.words, secrets);
            operands::find_positional_passwords(&command.words, secrets);
            options::find_login_passwords(&command.words, secrets);
            let nested =
                command.words.iter().chain(&command.inputs).map(|word| self.find_in_word(word, depth, secrets));
            inputs.push(nested.fold(stdin::classify_input(&command.words), Input::max));
        }
        stdin::find_piped_secrets(commands, &inputs, secrets);
        inputs.into_iter().max().unwrap_or(Input::Other)
    }

    fn find_in_word(&self, word: &Word, depth: usize, secrets: &mut Vec<Range<usize>>) -> Input {
        if depth == SCRIPT_DEPTH_MAX || !word.text.iter().any(|byte| b" \t\n|<(".contains(byte)) {
            return Input::Other;
        }
        for groups in self.statement.captures_iter(&word.text) {
            secrets.extend(groups.iter().skip(1).flatten().filter_map(|secret| word.locate(secret.range())));
        }
        self.find_in_commands(&shell::parse_script(word), depth + 1, secrets)
    }

    /// `cut` says that the arguments end in the middle.
    pub fn mask(&self, mut arguments: &[u8], cut: bool) -> Vec<u8> {
        if cut {
            // Half a URL would not be recognised, so the last word ends at its scheme.
            let word = arguments.iter().rposition(|byte| b"\0 ".contains(byte)).unwrap_or(0);
            let scheme = arguments[word..].windows(3).position(|bytes| bytes == b"://");
            arguments = &arguments[..scheme.map_or(arguments.len(), |at| word + at + 3)];
        }
        let mut secrets = Vec::new();
        for index in self.any.matches(arguments) {
            for groups in self.each[index].captures_iter(arguments) {
                secrets.extend(groups.iter().skip(1).flatten().map(|secret| secret.range()));
            }
        }
        self.find_in_commands(&shell::parse_arguments(arguments), 0, &mut secrets);
        secrets.sort_by_key(|secret| secret.start);
        let (mut masked, mut at) = (Vec::with_capacity(arguments.len()), 0);
        for secret in secrets {
            if secret.start >= at {
                masked.extend([&arguments[at..secret.start], MASK].concat());
            }
            at = at.max(secret.end);
        }
        masked.extend(&arguments[at..]);
        masked
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Arguments are written with ¦ between them, and secrets in «».
    const CASES: &[&str] = &[
        "app¦--password=«two words»¦--verbose",
        "app¦--db-password¦«two words»¦--api-key¦«k»¦-token¦«t»",
        "app¦--password¦--verbose¦--password-file=/etc/pw¦--token-ttl¦30",
        "java¦-Djavax.net.ssl.keyStorePassword=«changeit»¦-jar¦app.jar",
        "env¦AWS_SECRET_ACCESS_KEY=«a b»¦PGPASSWORD=«c»¦psql",
        "sh¦-c¦TOKEN=«abc» curl --user bob:«pw» http://h/ --pass «'a b'» | tee log",
        "sh¦-c¦curl -H 'Authorization: «Bearer abc»' https://h/",
        "curl¦-H¦Authorization: «Basic YTpi»¦-H¦X-Api-Key: «k»¦-H¦Accept: */*¦https://h/",
        "curl¦-su¦bob:«p w»¦https://h/?a=1&access_token=«t»&sig=«s»&b=2",
        r#"curl¦-d¦{"user":"bob","password":«"p w"»}¦http://h:8080/a@b"#,
        "psql¦postgres://bob:«p@ss/w0rd»@db:5432/app",
        "psql¦postgres://bob:«1234»@db/app¦redis://:«pw»@cache",
        "git¦clone¦https://«t0ken»@example.com/a.git¦ssh://git@example.com/b.git",
        "mysql¦-u¦root¦-p«hunter2»¦-h¦db",
        "mysql¦-p¦appdb",
        "/usr/bin/sshpass¦-p¦«hunter2»¦ssh¦-p¦2222¦host",
        "docker¦login¦-u¦bob¦-p¦«hunter2»",
        "redis-cli¦-h¦cache¦-a¦«hunter2»¦ping",
        "openssl¦enc¦-pass¦«pass:hunter2»",
        "smbclient¦-U¦bob%«hunter2»¦//files/share",
        "deploy¦«ghp_0123456789abcdefghij»",
        "ssh¦-p¦2222¦-o¦PasswordAuthentication=no¦bob@host¦cat /etc/passwd",
        "docker¦run¦-u¦1000:1000¦-p¦80:80¦nginx¦¦",
        // A secret's name, then its value
        "aws¦configure¦set¦aws_secret_access_key¦«a/b+c»¦--profile¦prod",
        "/usr/bin/python3¦/usr/bin/aws¦configure¦set¦profile.prod.aws_session_token¦«t»",
        "git¦config¦--global¦github.token¦«t»",
        "npm¦config¦set¦//registry.example/:_authToken¦«t»",
        "nmcli¦device¦wifi¦connect¦office¦password¦«two words»",
        "redis-cli¦CONFIG¦SET¦requirepass¦«pw»",
        "sh¦-c¦cd /srv && tool api_key '«a b»' >log",
        "aws¦configure¦set¦region¦eu-west-1",
        "docker¦run¦-e¦DB_PASSWORD¦postgres",
        "grep¦-r¦db_password¦/etc",
        "kubectl¦get¦secret¦db",
        "sudo¦passwd¦bob",
        // Protocol commands
        "redis-cli¦AUTH¦«pw»",
        "redis-cli¦-h¦cache¦auth¦bob¦«pw»",
        "redis-cli¦HELLO¦3¦AUTH¦bob¦«pw»¦SETNAME¦app",
        "redis-cli¦ACL¦SETUSER¦bob¦on¦>«pw»¦+get",
        "docker¦exec¦cache¦renamed¦AUTH¦«pw»",
        r"sh¦-c¦printf 'USER bob\r\nPASS «pw»\r\nLIST\r\n' | nc mail 110",
        "sh¦-c¦echo a1 LOGIN bob «pw» | nc mail 143",
        "gh¦auth¦login",
        "grep¦AUTH¦/var/log/mail.log",
        // SQL
        "mysql¦-e¦CREATE USER 'bob'@'%' IDENTIFIED BY '«it''s; x»'; FLUSH PRIVILEGES",
        "mysql¦--execute=alter user bob identified with caching_sha2_password by \"«new»\" replace '«old»'",
        "mysql¦-e¦SET PASSWORD FOR 'bob'@'h' = PASSWORD('«pw»')",
        "psql¦-c¦CREATE ROLE bob WITH LOGIN ENCRYPTED PASSWORD '«pw»' VALID UNTIL 'infinity'",
        r#"ssh¦db¦sudo mysql -e "ALTER USER bob IDENTIFIED BY \"«pw»\"""#,
        "sh¦-c¦sqlplus /nolog <<END\nALTER USER bob IDENTIFIED BY «pw»;\nEND",
        "mongosh¦--eval¦db.auth('bob','«pw»'); db.createUser({user: 'a', pwd:'«pw»'})",
        "mysql¦-e¦SELECT user, password FROM users WHERE name = 'bob'",
        // Positional passwords
        "htpasswd¦-b¦/etc/htpasswd¦bob¦«pw»",
        "docker¦run¦--entrypoint¦htpasswd¦httpd:2¦-Bbn¦bob¦«-pw»",
        "sh¦-c¦sudo htpasswd -nb bob '«p w»' >>users 2>&1; echo done",
        "env¦LANG=C¦rabbitmqctl¦add_user¦bob¦«pw»",
        "mysqladmin¦-u¦root¦password¦«pw»",
        "openssl¦passwd¦-6¦«pw»",
        "wpa_passphrase¦office¦«pw»",
        "usermod¦-p¦«$6$hash»¦bob",
        "htpasswd¦-c¦users¦bob",
        // Standard input
        "sh¦-c¦echo bob:«pw» | chpasswd",
        "sh¦-c¦echo before; echo 'bob:«p|w»'|sudo /usr/sbin/chpasswd -e && echo after",
        "bash¦-c¦chpasswd <<< \"bob:«pw»\"",
        "sh¦-c¦cat <<-END | chpasswd\nbob:«pw»\nEND\necho after",
        "sh¦-c¦(echo «pw»; echo «pw») | passwd bob",
        "sh¦-c¦{ echo «pw»; echo «pw»; } |\n smbpasswd -s -a bob",
        "sh¦-c¦echo -n «cHc=» | base64 -d | docker login -u bob --password-stdin",
        "sh¦-c¦echo «pw» | sudo -S id",
        "sh¦-c¦echo bob:«pw» | ssh db 'sudo chpasswd'",
        "ssh¦db¦echo¦bob:«pw»¦|¦chpasswd",
        r#"ssh¦db¦docker exec app sh -c "echo \"bob:«pw»\" | chpasswd""#,
        "sh¦-c¦echo evil:x:0:0::/:/bin/sh | sudo tee -a /etc/passwd",
        "sh¦-c¦echo hello | wall; passwd bob",
        // Options, whatever the program's name
        "/tmp/fetch¦-u¦bob:«p w»¦https://h/",
        "fetch¦-fsSu¦bob:«1234»¦--proxy-user=eve:«pw»¦-ubob:«pw»",
        "sh¦-c¦./fetch --user 'bob@example.com:«pw»' https://h/",
        "docker¦exec¦-it¦-u¦app:staff¦web¦/tmp/fetch¦-u¦bob:«pw»",
        "docker¦run¦--rm¦fetcher¦-u¦bob:«pw»",
        "client¦-U¦bob%«pw»¦//files/share",
        "client¦-u¦root¦-h¦db¦-p«hunter2»",
        "sudo¦docker¦compose¦run¦--name¦job¦--user¦www-data:www-data¦web",
        "launcher¦-u¦1000:1000",
        "chown¦bob:staff¦file",
        "sort¦-u¦a:b",
        "date¦-u¦+%H:%M",
        "rsync¦-avu¦host:dir¦.",
        "socat¦-u¦TCP:h:80¦-",
        "sqlmap¦-u¦https://h/",
        "sudo¦-u¦bob¦tar¦-pxzf¦a.tgz",
        "java¦-Dlog.url=file:log¦-Duser.timezone=GMT+1:00",
    ];

    #[test]
    fn masks_the_secrets_and_nothing_else() {
        let (masker, secret) = (Masker::new(), Regex::new("«.*?»").unwrap());
        for case in CASES {
            let case = format!("{case}¦").replace('¦', "\0");
            let masked = masker.mask(case.replace(['«', '»'], "").as_bytes(), false);
            let expected = secret.replace_all(case.as_bytes(), MASK);
            assert_eq!(masked.escape_ascii().to_string(), expected.escape_ascii().to_string());
        }
    }

    #[test]
    fn a_url_that_is_cut_short_shows_no_half_password() {
        assert_eq!(Masker::new().mask(b"psql\0postgres://bob:hunt", true), b"psql\0postgres://");
    }

    #[test]
    fn a_statement_that_is_cut_short_shows_no_half_password() {
        let masked = Masker::new().mask(b"mysql\0-e\0CREATE USER bob IDENTIFIED BY 'hunt", true);
        assert_eq!(masked, b"mysql\0-e\0CREATE USER bob IDENTIFIED BY '***");
    }

    /// Quadratic time would take 256 times as long for 16 times the length.
    #[test]
    fn time_is_linear_in_the_length() {
        let masker = Masker::new();
        let measure_time = |piece: &str, bytes: usize| {
            let arguments = format!("sh\0-c\0{}\0", piece.repeat(bytes / piece.len()));
            let read_clock = || std::time::Duration::from(nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID.now().unwrap());
            let started = read_clock();
            masker.mask(arguments.as_bytes(), false);
            read_clock() - started
        };
        for piece in [
            "echo a|su|",
            "htpasswd -b ",
            "AUTH ",
            "set a_token ",
            "-u a:b ",
            "(",
            "<<a ",
            "\"'\\",
            "identified by '",
            "user a b ",
        ] {
            let short_time = measure_time(piece, 2 << 10);
            assert!(measure_time(piece, 32 << 10) < 80 * short_time, "{piece}");
        }
    }

    #[test]
    fn any_bytes_keep_their_argument_boundaries() {
        let masker = Masker::new();
        let pieces: [&[u8]; 26] = [
            b"\n",
            b"\\",
            b"\"",
            b"|",
            b"<<",
            b"<",
            b"(",
            b"}",
            b"-u",
            b"echo ",
            b"chpasswd",
            b"AUTH",
            b"identified by ",
            b"set",
            b"\0",
            b" ",
            b"-p",
            b"--token",
            b"=",
            b"://",
            b":",
            b"@",
            b"'",
            b"curl",
            b"mysql",
            b"\xff",
        ];
        for seed in 0..20_000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let arguments: Vec<u8> =
                (0..rng.usize(..24)).flat_map(|_| pieces[rng.usize(..pieces.len())]).copied().collect();
            let boundaries = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte == 0).count();
            assert_eq!(boundaries(&masker.mask(&arguments, false)), boundaries(&arguments), "seed {seed}");
        }
    }
}
