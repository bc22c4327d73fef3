//! Which library does the cryptography, and words for the algorithms that it lacks.

use tokio_rustls::rustls::crypto::{self, CryptoProvider};

/// What makes a key or a signature unusable: a part of its DER, its name, and whether aws-lc-rs has
/// it. The parts are object identifiers, with their tags.
const KNOWN: [(&[u8], &str, bool); 10] = [
    (b"\x06\x05\x2b\x81\x04\x00\x23", "ECDSA with P-521", true),
    (
        b"\x06\x08\x2a\x86\x48\xce\x3d\x04\x03\x04",
        "ECDSA with SHA-512, as with P-521 keys",
        true,
    ),
    (
        b"\x06\x05\x2b\x81\x04\x00\x0a",
        "ECDSA with secp256k1",
        false,
    ),
    (
        b"\x06\x09\x2b\x24\x03\x03\x02\x08\x01\x01",
        "ECDSA with a Brainpool curve",
        false,
    ),
    (b"\x06\x03\x2b\x65\x71", "Ed448", false),
    (
        b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01\x05",
        "RSA with SHA-1",
        false,
    ),
    (
        b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01\x04",
        "RSA with MD5",
        false,
    ),
    (
        b"\x06\x07\x2a\x86\x48\xce\x3d\x04\x01",
        "ECDSA with SHA-1",
        false,
    ),
    (b"\x06\x07\x2a\x86\x48\xce\x38\x04", "DSA", false),
    (
        b"\x06\x09\x60\x86\x48\x01\x65\x03\x04\x03\x02",
        "DSA",
        false,
    ),
];

const USE_AWS_LC: &str = "Build with the feature `aws-lc-rs` of the crate ottla, which has it";

pub(super) const ISSUE_AGAIN: &str = "Issue it again with a key of RSA-2048 or better, P-256 or P-384, and signed with SHA-256 or SHA-384";

/// Named, since rustls cannot choose a default when a program enables two providers.
#[cfg(feature = "aws-lc-rs")]
pub(crate) fn provider() -> CryptoProvider {
    crypto::aws_lc_rs::default_provider()
}

#[cfg(not(feature = "aws-lc-rs"))]
#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but it is quick to build"
)]
pub(crate) fn provider() -> CryptoProvider {
    crypto::ring::default_provider()
}

/// The name of the algorithm in `der` that was refused, and the remedy.
pub(super) fn name_lacking(der: &[u8]) -> Option<(&'static str, &'static str)> {
    let (_, name, is_in_aws_lc) = KNOWN
        .iter()
        .find(|(part, ..)| der.windows(part.len()).any(|window| window == *part))?;
    Some((
        name,
        if *is_in_aws_lc {
            USE_AWS_LC
        } else {
            ISSUE_AGAIN
        },
    ))
}
