//! TLS and credentials, and where clear text may go.

use std::{
    ffi::OsString,
    fs,
    net::{IpAddr, ToSocketAddrs},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

const DEFAULT_PORT: u16 = 9092;

/// From the nearest to the furthest.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, clap::ValueEnum)]
pub enum Reach {
    Loopback,
    #[default]
    Private,
    Anywhere,
}

impl Reach {
    fn of(address: IpAddr) -> Self {
        let is_carrier_grade = |[first, second, ..]: [u8; 4]| first == 100 && (64..128).contains(&second);
        match address.to_canonical() {
            address if address.is_loopback() || address.is_unspecified() => Self::Loopback,
            IpAddr::V4(v4) if v4.is_private() || v4.is_link_local() || is_carrier_grade(v4.octets()) => Self::Private,
            IpAddr::V6(v6) if v6.is_unique_local() || v6.is_unicast_link_local() => Self::Private,
            _ => Self::Anywhere,
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("packets would travel in clear text to {0}: give --tls or --tls-ca, or allow it with --clear-text {1}")]
pub struct ClearText(String, &'static str);

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Kafka")]
pub struct Security {
    /// Use TLS, and trust the system's authorities; the next five options imply TLS too
    #[arg(long)]
    tls: bool,
    /// Trust only the authorities in this PEM file
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// A client certificate, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Log in with SCRAM-SHA-512
    #[arg(long, value_name = "NAME", requires = "password_file")]
    user: Option<String>,
    /// A file whose first line is that user's password
    #[arg(long, value_name = "FILE", requires = "user")]
    password_file: Option<PathBuf>,
    /// How far away brokers may be without TLS
    #[arg(long, value_name = "REACH", value_enum, default_value_t, overrides_with = "clear_text")]
    clear_text: Reach,
}

fn unreadable(path: &Path, option: &str) -> String {
    format!("cannot read {path:?} (give {option} a file that this user can read)")
}

fn password(path: &Path) -> Result<String> {
    let bytes = fs::read(path).with_context(|| unreadable(path, "--password-file"))?;
    let password = encoding_rs::UTF_8.decode(&bytes).0.lines().next().unwrap_or_default().to_owned();
    ensure!(!password.is_empty(), "{path:?} starts with an empty line: write the password there");
    Ok(password)
}

impl Security {
    fn files(&self) -> impl Iterator<Item = (&'static str, &Path)> {
        let options = ["--tls-ca", "--tls-cert", "--tls-key", "--password-file"];
        let paths = [&self.tls_ca, &self.tls_cert, &self.tls_key, &self.password_file];
        options.into_iter().zip(paths).filter_map(|(option, path)| Some((option, path.as_deref()?)))
    }

    fn names_files(&self) -> bool {
        self.files().next().is_some()
    }

    /// The Flink job takes the same ones.
    pub fn as_arguments(&self) -> Vec<OsString> {
        let files = self.files().flat_map(|(option, path)| [option.into(), path.into()]);
        let user = self.user.iter().map(|user| format!("--user={user}").into());
        files.chain(user).chain(self.tls.then(|| "--tls".into())).collect()
    }

    pub(crate) fn properties(&self) -> Result<Vec<(&'static str, String)>> {
        if !self.tls && !self.names_files() {
            return Ok(Vec::new());
        }
        // librdkafka's own words for a file that it cannot read are OpenSSL's.
        for (option, path) in self.files().filter(|(option, _)| option.starts_with("--tls")) {
            fs::File::open(path).with_context(|| unreadable(path, option))?;
        }
        let text = |path: &Option<PathBuf>| path.as_ref().map(|path| path.to_string_lossy().into_owned());
        let properties = [
            ("security.protocol", Some(if self.user.is_some() { "sasl_ssl" } else { "ssl" }.to_owned())),
            // "probe" has it look where each distribution keeps them.
            ("ssl.ca.location", text(&self.tls_ca).or(Some("probe".to_owned()))),
            ("ssl.certificate.location", text(&self.tls_cert)),
            ("ssl.key.location", text(&self.tls_key)),
            ("sasl.mechanism", self.user.as_ref().map(|_| "SCRAM-SHA-512".to_owned())),
            ("sasl.username", self.user.clone()),
            ("sasl.password", self.password_file.as_deref().map(password).transpose()?),
        ];
        Ok(properties.into_iter().filter_map(|(key, value)| Some((key, value?))).collect())
    }

    /// A name that does not resolve passes, since nothing can be sent to it.
    pub(crate) fn allow_clear_text(&self, broker: &str) -> Result<(), ClearText> {
        let broker = broker.trim().rsplit("://").next().unwrap_or_default();
        let found =
            broker.to_socket_addrs().or_else(|_| (broker.trim_matches(['[', ']']), DEFAULT_PORT).to_socket_addrs());
        match found.into_iter().flatten().map(|found| Reach::of(found.ip())).find(|reach| *reach > self.clear_text) {
            None => Ok(()),
            Some(reach) => {
                let word = if reach == Reach::Private { "private" } else { "anywhere" };
                Err(ClearText(broker.escape_debug().to_string(), word))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clear_text_goes_only_as_far_as_it_is_allowed() {
        let needs = |broker: &str| {
            let allows =
                |&clear_text: &Reach| Security { clear_text, ..Security::default() }.allow_clear_text(broker).is_ok();
            [Reach::Loopback, Reach::Private, Reach::Anywhere].into_iter().find(allows).unwrap()
        };
        for broker in ["127.0.0.1:9092", "[::1]:1", "127.9.9.9", "[::ffff:127.0.0.1]:1"] {
            assert_eq!(needs(broker), Reach::Loopback, "{broker}");
        }
        for broker in ["10.0.0.1:1", " 172.31.0.1:1", "192.168.0.1", "100.64.0.1:1", "[fd00::1]:1", "[fe80::1]"] {
            assert_eq!(needs(broker), Reach::Private, "{broker}");
        }
        for broker in
            ["192.0.2.1:1", "172.32.0.1", "PLAINTEXT://192.0.2.1:1", "[2001:db8::1]:1", "[::ffff:192.0.2.1]:1"]
        {
            assert_eq!(needs(broker), Reach::Anywhere, "{broker}");
        }
    }

    #[test]
    fn a_password_reads_the_same_however_it_was_saved() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for text in ["pä ss ", "pä ss \n", "\u{feff}pä ss \r\n\r\n"] {
            fs::write(&file, text).unwrap();
            assert_eq!(password(file.path()).unwrap(), "pä ss ", "{text:?}");
        }
    }
}
