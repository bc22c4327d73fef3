//! The client's keys, and the choice among them.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use tokio_rustls::rustls::{
    self, AlertDescription, InconsistentKeys, SignatureScheme, client::ResolvesClientCert,
    crypto::CryptoProvider, sign::CertifiedKey,
};

use super::{algorithms, store::KeyEntry};
use crate::{
    config::invalid,
    error::{Error, Result},
    security::der,
};

/// Never empty.
#[derive(Debug)]
pub(super) struct ClientIdentities(Vec<Arc<CertifiedKey>>);

impl ClientIdentities {
    /// A store may hold keys for other uses, so one that is usable is enough.
    pub(super) fn new(entries: Vec<KeyEntry>, provider: &CryptoProvider) -> Result<Self> {
        let mut usable = Vec::new();
        let mut first_fault: Option<Error> = None;
        for entry in entries {
            match certified(entry, provider) {
                Ok(identity) => usable.push(Arc::new(identity)),
                Err(fault) => _ = first_fault.get_or_insert(fault),
            }
        }
        if usable.is_empty() {
            return Err(first_fault.unwrap_or_else(|| invalid("there is no private key")));
        }
        Ok(Self(usable))
    }
}

impl ResolvesClientCert for ClientIdentities {
    /// Like Java, this prefers a chain from an issuer that the broker names. Where Java would then
    /// send none, the first is sent: a broker need not name all that it trusts.
    fn resolve(&self, issuers: &[&[u8]], schemes: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        let rank = |identity: &&Arc<CertifiedKey>| {
            let cannot_sign = identity.key.choose_scheme(schemes).is_none();
            let mut own_issuers = identity.cert.iter().filter_map(|it| issuer(it));
            (
                cannot_sign,
                !own_issuers.any(|name| issuers.contains(&name)),
            )
        };
        self.0.iter().min_by_key(rank).cloned()
    }

    fn has_certs(&self) -> bool {
        true
    }
}

/// Stands in for the keys in one handshake, to learn whether the broker asks for one.
#[derive(Debug, Default)]
pub(super) struct NoClientIdentity {
    was_asked_for: AtomicBool,
}

impl NoClientIdentity {
    /// TLS 1.2 has no alert for a missing certificate. Newer JDKs send the one that also means
    /// "no cipher suite in common".
    pub(super) fn name_refusal(&self, error: io::Error) -> io::Error {
        let vague = rustls::Error::AlertReceived(AlertDescription::HandshakeFailure);
        let is_vague = error.get_ref().and_then(|it| it.downcast_ref()) == Some(&vague);
        if is_vague && self.was_asked_for.load(Ordering::Relaxed) {
            let exact = rustls::Error::AlertReceived(AlertDescription::CertificateRequired);
            return io::Error::new(error.kind(), exact);
        }
        error
    }
}

impl ResolvesClientCert for NoClientIdentity {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.was_asked_for.store(true, Ordering::Relaxed);
        None
    }

    fn has_certs(&self) -> bool {
        false
    }
}

fn certified(entry: KeyEntry, provider: &CryptoProvider) -> Result<CertifiedKey> {
    let lacking = algorithms::name_lacking(entry.key.secret_der());
    let key = provider
        .key_provider
        .load_private_key(entry.key)
        .map_err(|_| match lacking {
            Some((name, remedy)) => invalid(format_args!(
                "the private key is for {name}, which this build lacks"
            ))
            .advice(remedy),
            None => invalid(
                "the private key must be RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519",
            )
            .advice("With the feature `aws-lc-rs` it may also be P-521, or RSA of up to 8192 bits"),
        })?;
    let identity = CertifiedKey::new(entry.chain, key);
    // A certificate that rustls cannot parse, such as one of version 1, is for the broker to judge.
    match identity.keys_match() {
        Err(rustls::Error::NoCertificatesPresented) => {
            Err(invalid("there is no certificate for the private key"))
        }
        Err(rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch)) => Err(invalid(
            "the private key does not belong to the first certificate",
        )),
        _ => Ok(identity),
    }
}

/// The issuer's name in DER. It follows the serial number and the algorithm (RFC 5280, 4.1).
fn issuer(certificate: &[u8]) -> Option<&[u8]> {
    let signed_part = der::read(der::read(certificate)?.content)?;
    let mut fields =
        der::elements(signed_part.content).skip_while(|field| field.tag != der::INTEGER);
    Some(fields.nth(2)?.whole)
}
