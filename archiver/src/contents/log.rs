//! The records of the connection log, and the domains that they name.

use std::io::Read;

use anyhow::Result;
use bytes::Bytes;
use pidcap_schemas::Connection;
use prost::Message;

use super::seals::SealedFile;
use crate::text::escape;

/// Above what the largest file unpacks to.
const BYTES_MAX: u64 = 1 << 30;

pub fn each_in(records: Vec<u8>, mut take: impl FnMut(Connection)) -> Result<()> {
    let mut rest = Bytes::from(records);
    while !rest.is_empty() {
        take(Connection::decode_length_delimited(&mut rest)?);
    }
    Ok(())
}

pub fn each_in_file(file: &SealedFile, take: impl FnMut(Connection)) -> Result<()> {
    decode_compressed(&file.read_log()?, take)
}

fn decode_compressed(compressed: &[u8], take: impl FnMut(Connection)) -> Result<()> {
    let mut records = Vec::new();
    zstd::Decoder::new(compressed)?.take(BYTES_MAX).read_to_end(&mut records)?;
    each_in(records, take)
}

/// Its server name, and what it has looked up: escaped, in lower case and without a final dot.
pub fn domains(connection: &Connection) -> impl Iterator<Item = String> {
    let found = connection.application.iter();
    let names = found.flat_map(|it| it.dns_questions.iter().map(|it| it.name.as_bytes()).chain([&it.server_name[..]]));
    names.map(|name| escape(name).trim_end_matches('.').to_lowercase()).filter(|name| !name.is_empty())
}

/// The domain itself, and each that it lies under.
pub fn suffixes(domain: &str) -> impl DoubleEndedIterator<Item = &str> {
    [domain].into_iter().chain(domain.match_indices('.').map(|(at, _)| &domain[at + 1..]))
}

#[cfg(test)]
mod tests {
    use pidcap_schemas::Outcome;

    use super::*;

    #[test]
    fn a_log_of_version_1_reads_the_same() {
        let mut records = Vec::new();
        decode_compressed(include_bytes!("../../vectors/v1.connections.pb.zst"), |record| records.push(record))
            .unwrap();
        let to = |port| {
            let is_it = |it: &&Connection| it.r#final && it.tuple.as_ref().unwrap().destination_port == port;
            records.iter().find(is_it).unwrap()
        };
        let found = |port| to(port).application.clone().unwrap();
        assert_eq!([7443, 7080].map(|port| domains(to(port)).collect::<String>()), ["secret.example", "plain.example"]);
        assert_eq!((found(7443).tls_version, &*found(7080).http_method, found(7080).http_status), (0x304, "GET", 404));
        assert!(found(7022).server_banner == "SSH-2.0-server" && found(7053).dns_answers[0].name.ends_with("example"));
        assert_eq!([7443, 7998].map(|port| to(port).outcome()), [Outcome::Established, Outcome::Refused]);
        assert!(to(7443).round_trip.is_some_and(|trip| 0 < trip.min_ns && trip.min_ns < trip.mean_ns));
    }
}
