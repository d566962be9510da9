//! The console's certificate: the operator's, or else one that it makes and signs itself.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use openssl::{
    asn1::Asn1Time,
    bn::BigNum,
    ec::{EcGroup, EcKey},
    hash::MessageDigest,
    nid::Nid,
    pkey::{PKey, Private},
    ssl::{SslAcceptor, SslMethod},
    x509::{X509, X509Name, X509VerifyResult, extension::SubjectAlternativeName},
};
use pidcap_kafka::say;

use crate::disk;

#[derive(clap::Args)]
pub struct TlsArgs {
    /// Its certificate and chain, in PEM [default: one that it signs itself]
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// That certificate's key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

const OWN_CERTIFICATE_DAYS: u32 = 3650;

fn self_signed(key: &PKey<Private>) -> Result<X509> {
    let (mut certificate, mut name) = (X509::builder()?, X509Name::builder()?);
    name.append_entry_by_nid(Nid::COMMONNAME, "pidcap console")?;
    let (name, machine) = (name.build(), nix::unistd::gethostname()?);
    certificate.set_version(2)?;
    certificate.set_serial_number(&*BigNum::from_u32(fastrand::u32(1..))?.to_asn1_integer()?)?;
    certificate.set_subject_name(&name)?;
    certificate.set_issuer_name(&name)?;
    certificate.set_not_before(&*Asn1Time::days_from_now(0)?)?;
    certificate.set_not_after(&*Asn1Time::days_from_now(OWN_CERTIFICATE_DAYS)?)?;
    certificate.set_pubkey(key)?;
    let mut names = SubjectAlternativeName::new();
    names.dns("localhost").dns(&machine.to_string_lossy()).ip("127.0.0.1");
    certificate.append_extension(names.build(&certificate.x509v3_context(None, None))?)?;
    certificate.sign(key, MessageDigest::sha256())?;
    Ok(certificate.build())
}

fn is_valid_pair(certificate_pem: &[u8], key_pem: &[u8]) -> bool {
    let check = || -> Result<bool> {
        let key = PKey::private_key_from_pem_passphrase(key_pem, b"")?;
        let certificate = X509::from_pem(certificate_pem)?;
        let is_self_signed = certificate.issued(&certificate) == X509VerifyResult::OK;
        Ok(certificate.public_key()?.public_eq(&key) && (!is_self_signed || certificate.verify(&key)?))
    };
    check().unwrap_or(false)
}

/// A damaged pair is replaced, since nothing else depends on it.
fn own_certificate(state: &Path) -> Result<(PathBuf, PathBuf)> {
    let (certificate, key_path) = (state.join("certificate.pem"), state.join("certificate-key.pem"));
    let read_pem = |path: &Path| disk::if_present(std::fs::read(path)).with_context(|| format!("cannot read {path:?}"));
    let pair = read_pem(&certificate)?.zip(read_pem(&key_path)?);
    if !pair.is_some_and(|(certificate_pem, key_pem)| is_valid_pair(&certificate_pem, &key_pem)) {
        if certificate.exists() {
            say!(
                "pidcap: {certificate:?} or {key_path:?} is damaged, so both are replaced: clients must accept the new one"
            );
        }
        let key = PKey::from_ec_key(EcKey::generate(&*EcGroup::from_curve_name(Nid::X9_62_PRIME256V1)?)?)?;
        disk::write_secret(&key_path, &key.private_key_to_pem_pkcs8()?)?;
        disk::write_durably(&certificate, &self_signed(&key)?.to_pem()?)?;
    }
    Ok((certificate, key_path))
}

impl TlsArgs {
    pub fn acceptor(&self, state: &Path, is_loopback: bool) -> Result<Option<SslAcceptor>> {
        let (certificate, key) = match self.tls_cert.clone().zip(self.tls_key.clone()) {
            Some(given) => given,
            None if is_loopback => return Ok(None),
            None => own_certificate(state)?,
        };
        let (mut acceptor, mut chain) =
            (SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server())?, read_chain(&certificate)?.into_iter());
        let own = chain
            .next()
            .with_context(|| format!("{certificate:?} holds no certificate: give --tls-cert one in PEM"))?;
        acceptor.set_certificate(&own)?;
        chain.try_for_each(|issuer| acceptor.add_extra_chain_cert(issuer))?;
        // With a passphrase, so that OpenSSL does not ask for one.
        let read_key = || Ok::<_, anyhow::Error>(PKey::private_key_from_pem_passphrase(&std::fs::read(&key)?, b"")?);
        let key = read_key()
            .with_context(|| format!("cannot read {key:?}: give --tls-key a key in PEM, without a passphrase"))?;
        acceptor
            .set_private_key(&key)
            .and_then(|()| acceptor.check_private_key())
            .ok()
            .context("--tls-key is not the key of --tls-cert")?;
        say!("pidcap: the certificate {certificate:?} has the SHA-256 {}", disk::sha256(&own.to_der()?));
        Ok(Some(acceptor.build()))
    }
}

fn read_chain(path: &Path) -> Result<Vec<X509>> {
    let read = || Ok::<_, anyhow::Error>(X509::stack_from_pem(&std::fs::read(path)?)?);
    read().with_context(|| format!("cannot read {path:?}: give --tls-cert a certificate in PEM"))
}
