//! Host names, which become folder and file names in the archive.

use std::{fmt, str::FromStr};

/// Leaves room for the rest of a file name within the usual 255 bytes.
const BYTES_MAX: usize = 200;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct HostName(String);

#[derive(Debug, thiserror::Error)]
#[error(
    "host name {0:?} is unfit for a path: use 1 to {BYTES_MAX} of A-Z a-z 0-9 . _ -, starting with a letter or digit"
)]
pub struct UnfitHostName(String);

impl FromStr for HostName {
    type Err = UnfitHostName;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let fit = name.len() <= BYTES_MAX
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        if fit { Ok(Self(name.to_owned())) } else { Err(UnfitHostName(name.chars().take(BYTES_MAX + 1).collect())) }
    }
}

impl HostName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn accepts_real_host_names() {
        for name in ["web-1", "DB_2.example.com", "7", &"a".repeat(BYTES_MAX)] {
            assert_eq!(name.parse::<HostName>().unwrap().as_str(), name);
        }
    }

    #[test]
    fn refuses_what_could_leave_or_hide_in_the_archive() {
        let long = "a".repeat(BYTES_MAX + 1);
        for name in ["", "..", ".x", "_runs", "-rf", "a/b", "a b", "a\n", "é", &long] {
            let message = name.parse::<HostName>().unwrap_err().to_string();
            assert!(message.contains("unfit for a path") && !message.contains('\n'));
        }
    }
}
