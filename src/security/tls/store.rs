//! Tells a store's format from its content, since its name and declared type are so often wrong,
//! and reads PEM.

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::jks;
#[cfg(feature = "pkcs12")]
use super::pkcs12;
use crate::{config::invalid, error::Result};

const DER_INTEGER: u8 = 0x02;
const DER_SEQUENCE: u8 = 0x30;

#[derive(Clone, Copy)]
pub(crate) enum Purpose<'a> {
    /// The certificates to trust. Keys stay locked.
    Trust,
    /// The first private key, and its chain.
    Identity { key_password: Option<&'a str> },
}

#[derive(Default)]
pub(crate) struct Store {
    pub(super) key: Option<PrivateKeyDer<'static>>,
    pub(super) certificates: Vec<CertificateDer<'static>>,
}

impl Store {
    pub(crate) fn open(bytes: &[u8], purpose: Purpose<'_>, password: Option<&str>) -> Result<Self> {
        let first_field = split_der(bytes)
            .filter(|_| bytes[0] == DER_SEQUENCE)
            .map(|(fields, _)| fields);
        match (bytes, first_field) {
            ([0xfe, 0xed, 0xfe, 0xed, ..], _) => jks::open(bytes, purpose, password),
            (_, Some([DER_INTEGER, 1, 3, ..])) | ([DER_SEQUENCE, 0x80, ..], _) => {
                pkcs12::open(bytes, purpose, password)
            }
            (_, Some([DER_SEQUENCE, ..])) => Ok(Self {
                key: None,
                certificates: vec![bytes.to_vec().into()],
            }),
            _ => from_pem(&encoding_rs::UTF_8.decode(bytes).0, purpose),
        }
    }
}

impl Purpose<'_> {
    pub(super) fn password_setting(self) -> &'static str {
        match self {
            Self::Trust => "ssl.truststore.password",
            Self::Identity { .. } => "ssl.keystore.password",
        }
    }
}

/// The content of the first DER element, and what follows it.
pub(super) fn split_der(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    match *bytes {
        [_, length @ ..=0x7f, ref rest @ ..] => rest.split_at_checked(length.into()),
        [_, width @ 0x81..=0x84, ref rest @ ..] => {
            let (length, rest) = rest.split_at_checked(usize::from(width - 0x80))?;
            rest.split_at_checked(
                length
                    .iter()
                    .fold(0, |length, &byte| length << 8 | usize::from(byte)),
            )
        }
        _ => None,
    }
}

/// PEM in a properties file has lost its line breaks, which PEM libraries insist on.
fn from_pem(text: &str, purpose: Purpose<'_>) -> Result<Store> {
    if !text.contains("-----BEGIN ") {
        return Err(invalid("it is not PEM, PKCS#12 or JKS, or it is cut short"));
    }
    let mut store = Store::default();
    for section in text.split("-----BEGIN ").skip(1) {
        let parts = section
            .split_once("-----")
            .and_then(|(label, rest)| Some((label, rest.split_once("-----END ")?.0)));
        let (label, body) = parts.ok_or_else(|| invalid("a PEM section has no END line"))?;
        let der = || {
            let digits: String = body.replace("\\n", "").split_whitespace().collect();
            BASE64
                .decode(digits)
                .map_err(|_| invalid("a PEM section is damaged"))
        };
        match (label, purpose) {
            ("CERTIFICATE", _) => store.certificates.push(der()?.into()),
            (_, Purpose::Identity { key_password })
                if label.ends_with("PRIVATE KEY") && store.key.is_none() =>
            {
                if body.contains("ENCRYPTED") {
                    let advice = "Convert it: openssl pkcs8 -topk8 -in old.pem -out new.pem";
                    return Err(
                        invalid("the private key has OpenSSL's old encryption").advice(advice)
                    );
                }
                let der = if label.starts_with("ENCRYPTED") {
                    pkcs12::decrypt_key(&der()?, key_password)?
                } else {
                    der()?
                };
                store.key = Some(private_key(der)?);
            }
            _ => {}
        }
    }
    Ok(store)
}

pub(super) fn private_key(der: Vec<u8>) -> Result<PrivateKeyDer<'static>> {
    der.try_into()
        .map_err(|_| invalid("the private key is not PKCS#8, PKCS#1 or SEC1"))
}

#[cfg(not(feature = "pkcs12"))]
mod pkcs12 {
    use super::{Purpose, Result, Store};
    use crate::security::missing_feature;

    pub(super) fn open(_: &[u8], _: Purpose<'_>, _: Option<&str>) -> Result<Store> {
        Err(missing_feature("a PKCS#12 store", "pkcs12"))
    }

    pub(super) fn decrypt_key(_: &[u8], _: Option<&str>) -> Result<Vec<u8>> {
        Err(missing_feature("an encrypted PEM key", "pkcs12"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn pem_is_read_whatever_became_of_its_line_breaks() {
        for line_break in ["\n", "\r\n", " ", "", "\\n"] {
            let text =
                "Bag Attributes|-----BEGIN CERTIFICATE-----|AQID|BA==|-----END CERTIFICATE-----|"
                    .repeat(2);
            let store = Store::open(
                text.replace('|', line_break).as_bytes(),
                Purpose::Trust,
                None,
            )
            .unwrap();
            assert_eq!(
                store.certificates,
                vec![CertificateDer::from(vec![1, 2, 3, 4]); 2]
            );
        }
    }

    proptest! {
        #[test]
        fn a_damaged_store_gives_no_key_and_no_panic(
            start in prop::sample::select(vec![&b"\xfe\xed\xfe\xed\0\0\0\x02"[..], b"\x30\x20\x02\x01\x03", b"\x30\x84", b"-----BEGIN "]),
            rest in prop::collection::vec(prop::sample::select(vec![0, 0, 0, 1, 2, b'-', 0x30, 0xff]), 0..80),
        ) {
            let store = Store::open(&[start, &rest].concat(), Purpose::Identity { key_password: Some("x") }, None);
            prop_assert!(store.ok().and_then(|store| store.key).is_none());
        }
    }
}
