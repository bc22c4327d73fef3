//! PKCS#12 stores and encrypted PEM keys.

use p12_keystore::{
    Certificate, KeyStore, KeyStoreEntry, Pkcs12Archive, Pkcs12ImportPolicy,
    error::Error as StoreError,
};
use pkcs8::{
    ObjectIdentifier,
    der::{self, Any, Encode, Tag, TagNumber},
};

use super::store::{KeyEntry, Purpose, Store, private_key};
use crate::{config::invalid, error::Result};

const DATA: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.7.1");
const SHROUDED_KEY_BAG: ObjectIdentifier =
    ObjectIdentifier::new_unwrap("1.2.840.113549.1.12.10.1.2");

pub(super) fn open(bytes: &[u8], purpose: Purpose<'_>, password: Option<&str>) -> Result<Store> {
    let refusal = |cause| {
        match cause {
        StoreError::MacError(_) => invalid(format_args!("{} is wrong or missing", purpose.password_setting())),
        other => invalid(format_args!("cannot read the PKCS#12 store: {other}"))
            .advice("Write it anew with keytool -importkeystore, with one password for the store and its key"),
    }
    };
    let der = |certificate: &Certificate| certificate.as_der().to_vec().into();
    let Purpose::Identity { key_password, .. } = purpose else {
        let archive =
            Pkcs12Archive::from_pkcs12(bytes, password.unwrap_or_default()).map_err(refusal)?;
        // Java marks the certificates to trust, and OpenSSL does not.
        let unmarked = !archive.certs.iter().any(|bag| bag.trusted);
        let trusted = archive
            .certs
            .iter()
            .filter(|bag| unmarked || bag.trusted || bag.local_key_id.is_some());
        return Ok(Store {
            keys: Vec::new(),
            certificates: trusted.map(|bag| der(&bag.cert)).collect(),
        });
    };
    let password = password.or(key_password).unwrap_or_default();
    let store =
        KeyStore::from_pkcs12(bytes, password, Pkcs12ImportPolicy::Strict).map_err(refusal)?;
    let mut keys = Vec::new();
    for (_, entry) in store.entries() {
        if let KeyStoreEntry::PrivateKeyChain(entry) = entry {
            keys.push(KeyEntry {
                key: private_key(entry.key().as_der().to_vec())?,
                chain: entry.certs().iter().map(der).collect(),
            });
        }
    }
    Ok(Store {
        keys,
        certificates: Vec::new(),
    })
}

/// Older Java reads only keys encrypted with PKCS#12's own ciphers, so Kafka's users have such
/// keys. The `pkcs8` crate lacks those ciphers, but the store reader has them and the modern ones
/// too, so the key is handed to it as a store.
pub(super) fn decrypt_key(
    encrypted: &[u8],
    password: Option<&str>,
    setting: &str,
) -> Result<Vec<u8>> {
    let password = password.ok_or_else(|| {
        invalid(format_args!(
            "the private key is encrypted, and {setting} is not set"
        ))
    })?;
    let archive = as_store(encrypted)
        .map_err(StoreError::from)
        .and_then(|it| Pkcs12Archive::from_pkcs12(&it, password));
    match archive.map(|mut archive| archive.keys.pop()) {
        Ok(Some(bag)) => Ok(bag.key.as_der().to_vec()),
        Err(StoreError::UnsupportedEncryptionScheme) => {
            Err(invalid("the private key's cipher is not supported")
                .advice("Convert it: openssl pkcs8 -topk8 -in old.pem -out new.pem"))
        }
        _ => Err(invalid(format_args!(
            "{setting} does not unlock the private key"
        ))),
    }
}

fn as_store(encrypted_key: &[u8]) -> der::Result<Vec<u8>> {
    let wrap = |tag, content: &[u8]| Any::new(tag, content)?.to_der();
    let typed = |kind: ObjectIdentifier, content: &[u8]| {
        let content = wrap(
            Tag::ContextSpecific {
                constructed: true,
                number: TagNumber(0),
            },
            content,
        )?;
        wrap(Tag::Sequence, &[kind.to_der()?, content].concat())
    };
    let list_of =
        |item: Vec<u8>| typed(DATA, &wrap(Tag::OctetString, &wrap(Tag::Sequence, &item)?)?);
    let safes = list_of(list_of(typed(SHROUDED_KEY_BAG, encrypted_key)?)?)?;
    wrap(Tag::Sequence, &[3u8.to_der()?, safes].concat())
}
