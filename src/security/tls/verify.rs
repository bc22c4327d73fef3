//! Judges a broker's certificate, and puts the refusals of TLS into words.

use tokio_rustls::rustls::{
    AlertDescription as Alert, CertificateError, DigitallySignedStruct, Error, RootCertStore,
    SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{
        CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

use super::algorithms;
use crate::{
    config::invalid,
    error::Result,
    security::{Failure, Problem, Stage},
};

/// The checks of rustls, with two things that Java allows: no check of the name, and a broker's own
/// certificate as the one that is trusted.
#[derive(Debug)]
pub(super) struct BrokerCertVerifier {
    trusted: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    check_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl BrokerCertVerifier {
    pub(super) fn new(
        trusted: Vec<CertificateDer<'static>>,
        check_name: bool,
        provider: &CryptoProvider,
    ) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        if roots.is_empty() {
            return Err(invalid(
                "no usable certificate authority was found. Name one in ssl.truststore.location",
            ));
        }
        Ok(Self {
            trusted,
            roots,
            check_name,
            algorithms: provider.signature_verification_algorithms,
        })
    }
}

impl ServerCertVerifier for BrokerCertVerifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let parsed = ParsedCertificate::try_from(own)?;
        match verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &self.roots,
            issuers,
            now,
            self.algorithms.all,
        ) {
            // The dates are checked before the issuer, so a certificate that is trusted itself
            // still expires.
            Err(Error::InvalidCertificate(fault))
                if lacks_issuer(&fault) && self.trusted.contains(own) => {}
            other => other?,
        }
        if self.check_name {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, own, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, own, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn lacks_issuer(fault: &CertificateError) -> bool {
    matches!(fault, CertificateError::UnknownIssuer) || is_other(fault, "CaUsedAsEndEntity")
}

/// rustls passes some of its verifier's errors on in a box, where only their names tell them apart.
fn is_other(fault: &CertificateError, name: &str) -> bool {
    matches!(fault, CertificateError::Other(other) if format!("{other:?}").contains(name))
}

/// `None` if the other side does not seem to speak TLS at all.
pub(super) fn explain(error: &Error, has_identity: bool) -> Option<Failure> {
    let (problem, cause, remedy) = match error {
        Error::InvalidMessage(_) => return None,
        Error::InvalidCertificate(fault) => explain_certificate(fault),
        Error::AlertReceived(
            alert @ (Alert::BadCertificate
            | Alert::CertificateRequired
            | Alert::CertificateUnknown
            | Alert::CertificateExpired
            | Alert::CertificateRevoked
            | Alert::UnsupportedCertificate
            | Alert::UnknownCA),
        ) => {
            if has_identity {
                (
                    Problem::ClientCertificateRejected,
                    format!("the broker rejected the client's certificate ({alert:?})"),
                    "Check that the certificate in ssl.keystore.location is current, comes with its chain, and is from an authority that the broker trusts",
                )
            } else {
                (
                    Problem::ClientCertificateRequired,
                    "the broker demands a client certificate".into(),
                    "Set ssl.keystore.location and ssl.keystore.password",
                )
            }
        }
        Error::PeerIncompatible(_)
        | Error::AlertReceived(Alert::HandshakeFailure | Alert::ProtocolVersion) => (
            Problem::TlsMismatch,
            format!("the two sides could not agree ({error})"),
            "Compare ssl.enabled.protocols and ssl.cipher.suites with the broker's. If it demands a client certificate, set ssl.keystore.location. A broker whose key is P-521 needs the feature `aws-lc-rs`",
        ),
        _ => (
            Problem::Other,
            error.to_string(),
            "The broker's log may say more",
        ),
    };
    Some(Failure::new(Stage::Tls, problem, cause, remedy))
}

fn explain_certificate(fault: &CertificateError) -> (Problem, String, &'static str) {
    use CertificateError::*;
    let about = |what: &str| format!("the broker's certificate {what}");
    let hours = |from: &UnixTime, to: &UnixTime| to.as_secs().saturating_sub(from.as_secs()) / 3600;
    let renew = "Renew the broker's certificates, or correct this machine's clock";
    match fault {
        _ if lacks_issuer(fault) || matches!(fault, BadSignature) => (
            Problem::UntrustedCertificate,
            about("is not signed by a trusted authority"),
            "Put the authority's certificate in ssl.truststore.location, and check that the broker sends its whole chain",
        ),
        ExpiredContext { time, not_after } => (
            Problem::ExpiredCertificate,
            about(&format!("expired {} hours ago", hours(not_after, time))),
            renew,
        ),
        NotValidYetContext { time, not_before } => (
            Problem::ExpiredCertificate,
            about(&format!(
                "is not valid for another {} hours",
                hours(time, not_before)
            )),
            renew,
        ),
        Expired | NotValidYet => (
            Problem::ExpiredCertificate,
            about("is outside its dates"),
            renew,
        ),
        NotValidForNameContext { presented, .. } if presented.is_empty() => (
            Problem::MisnamedCertificate,
            about("has no subject alternative name, and a common name (CN) alone is not accepted"),
            "Issue it again with a subjectAltName, or set ssl.endpoint.identification.algorithm to nothing to trust any name",
        ),
        NotValidForNameContext {
            expected,
            presented,
        } => (
            Problem::MisnamedCertificate,
            about(&format!(
                "is not for {}, but for {}",
                expected.to_str(),
                presented.join(", ")
            )),
            "Use one of its names, or set ssl.endpoint.identification.algorithm to nothing to trust any name",
        ),
        UnsupportedSignatureAlgorithmContext {
            signature_algorithm_id,
            ..
        } => lacks_algorithm(signature_algorithm_id),
        UnsupportedSignatureAlgorithmForPublicKeyContext {
            signature_algorithm_id,
            public_key_algorithm_id,
        } => lacks_algorithm(&[&signature_algorithm_id[..], public_key_algorithm_id].concat()),
        _ if is_other(fault, "UnsupportedCertVersion") => (
            Problem::UnusableCertificate,
            about("is of X.509 version 1"),
            "Issue it again as version 3: give openssl x509 -req an -extfile with a subjectAltName",
        ),
        _ => (
            Problem::UnusableCertificate,
            about(&format!("is not accepted: {fault}")),
            "Issue it again for serverAuth, signed with SHA-256 or better, with a key of RSA-2048 or better, P-256 or P-384",
        ),
    }
}

fn lacks_algorithm(der: &[u8]) -> (Problem, String, &'static str) {
    let (name, remedy) =
        algorithms::name_lacking(der).unwrap_or(("an unusual algorithm", algorithms::ISSUE_AGAIN));
    let cause =
        format!("the broker's certificate or its issuer's uses {name}, which this build lacks");
    (Problem::UnsupportedAlgorithm, cause, remedy)
}
