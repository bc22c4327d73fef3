//! Tells a store's format from its content, since its name and declared type are so often wrong,
//! and reads PEM.

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::jks;
#[cfg(feature = "pkcs12")]
use super::pkcs12;
use crate::{config::invalid, error::Result, security::der};

#[derive(Clone, Copy)]
pub(crate) enum Purpose<'a> {
    /// The certificates to trust. Keys stay locked.
    Trust,
    /// The private keys, and their chains.
    Identity {
        key_password: Option<&'a str>,
        key_password_setting: &'static str,
    },
}

#[derive(Default)]
pub(crate) struct Store {
    pub(crate) keys: Vec<KeyEntry>,
    /// Those that are no key's chain. In PEM that is all of them.
    pub(super) certificates: Vec<CertificateDer<'static>>,
}

pub(crate) struct KeyEntry {
    pub(crate) key: PrivateKeyDer<'static>,
    pub(super) chain: Vec<CertificateDer<'static>>,
}

impl Store {
    pub(crate) fn open(bytes: &[u8], purpose: Purpose<'_>, password: Option<&str>) -> Result<Self> {
        let first_field = der::read(bytes)
            .filter(|whole| whole.tag == der::SEQUENCE)
            .map(|whole| whole.content);
        match (bytes, first_field) {
            ([0xfe, 0xed, 0xfe, 0xed, ..], _) => jks::open(bytes, purpose, password),
            (_, Some([der::INTEGER, 1, 3, ..])) | ([der::SEQUENCE, 0x80, ..], _) => {
                pkcs12::open(bytes, purpose, password)
            }
            (_, Some([der::SEQUENCE, ..])) => Ok(Self {
                keys: Vec::new(),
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
            (
                _,
                Purpose::Identity {
                    key_password,
                    key_password_setting,
                },
            ) if label.ends_with("PRIVATE KEY") && store.keys.is_empty() => {
                if body.contains("ENCRYPTED") {
                    let advice = "Convert it: openssl pkcs8 -topk8 -in old.pem -out new.pem";
                    return Err(
                        invalid("the private key has OpenSSL's old encryption").advice(advice)
                    );
                }
                let der = if label.starts_with("ENCRYPTED") {
                    pkcs12::decrypt_key(&der()?, key_password, key_password_setting)?
                } else {
                    der()?
                };
                store.keys.push(KeyEntry {
                    key: private_key(der)?,
                    chain: Vec::new(),
                });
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

    pub(super) fn decrypt_key(_: &[u8], _: Option<&str>, _: &str) -> Result<Vec<u8>> {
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
            let store = Store::open(&[start, &rest].concat(), Purpose::Identity { key_password: Some("x"), key_password_setting: "" }, None);
            prop_assert!(!store.is_ok_and(|store| !store.keys.is_empty()));
        }
    }
}
