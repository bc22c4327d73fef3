//! Java's own key store format.

use bytes::Buf;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA1_OUTPUT_LEN, digest};
use tokio_rustls::rustls::pki_types::CertificateDer;

use super::store::{KeyEntry, Purpose, Store, private_key};
use crate::{config::invalid, error::Result, security::der};

const KEY_ENTRY: u32 = 1;
const CERTIFICATE_ENTRY: u32 = 2;

/// The format mixes these words into the file's checksum.
const CHECKSUM_WORDS: &[u8] = b"Mighty Aphrodite";

struct JksEntry<'a> {
    locked_key: Option<&'a [u8]>,
    chain: Vec<CertificateDer<'static>>,
}

/// As in Java, the checksum is verified only when there is a password.
pub(super) fn open(bytes: &[u8], purpose: Purpose<'_>, password: Option<&str>) -> Result<Store> {
    let damaged = || invalid("the JKS store is damaged");
    let (body, checksum) = bytes
        .split_last_chunk::<SHA1_OUTPUT_LEN>()
        .ok_or_else(damaged)?;
    let entries = entries(body).ok_or_else(damaged)?;
    if password
        .is_some_and(|password| keyed_hash(password, &[CHECKSUM_WORDS, body].concat()) != checksum)
    {
        return Err(invalid(format_args!(
            "{} is wrong, or the JKS store is damaged",
            purpose.password_setting()
        )));
    }
    let Purpose::Identity {
        key_password,
        key_password_setting,
    } = purpose
    else {
        let certificates = entries
            .into_iter()
            .filter_map(|entry| entry.chain.into_iter().next())
            .collect();
        return Ok(Store {
            keys: Vec::new(),
            certificates,
        });
    };
    // Each key has a password of its own, and those for other uses stay locked.
    let mut store = Store::default();
    let mut fault = None;
    for JksEntry { locked_key, chain } in entries {
        let Some(locked) = locked_key else { continue };
        let key = unlock(locked, key_password.unwrap_or_default()).ok_or_else(|| {
            invalid(format_args!(
                "{key_password_setting} does not unlock the private key"
            ))
        });
        match key.and_then(private_key) {
            Ok(key) => store.keys.push(KeyEntry { key, chain }),
            Err(error) => fault = Some(error),
        }
    }
    match fault {
        Some(fault) if store.keys.is_empty() => Err(fault),
        _ => Ok(store),
    }
}

fn entries(mut input: &[u8]) -> Option<Vec<JksEntry<'_>>> {
    let input = &mut input;
    let _magic_and_version = input.try_get_u64().ok()?;
    let count = input.try_get_u32().ok()?;
    (0..count).map(|_| entry(input)).collect()
}

fn entry<'a>(input: &mut &'a [u8]) -> Option<JksEntry<'a>> {
    let kind = input.try_get_u32().ok()?;
    let _alias = sized(input, 2)?;
    let _date = input.try_get_u64().ok()?;
    let (locked_key, certificates) = match kind {
        KEY_ENTRY => (Some(sized(input, 4)?), input.try_get_u32().ok()?),
        CERTIFICATE_ENTRY => (None, 1),
        _ => return None,
    };
    let certificate = |_| {
        let _type = sized(input, 2)?;
        Some(sized(input, 4)?.to_vec().into())
    };
    Some(JksEntry {
        locked_key,
        chain: (0..certificates).map(certificate).collect::<Option<_>>()?,
    })
}

fn sized<'a>(input: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let length = input.try_get_uint(width).ok()?;
    input.split_off(..length as usize)
}

/// The key is XORed with a chain of hashes that starts from a salt, and is followed by a hash of
/// itself.
fn unlock(locked: &[u8], password: &str) -> Option<Vec<u8>> {
    let after_algorithm = der::elements(der::read(locked)?.content).nth(1)?;
    let (salt, rest) = after_algorithm.content.split_at_checked(SHA1_OUTPUT_LEN)?;
    let (hidden, checksum) = rest.split_last_chunk::<SHA1_OUTPUT_LEN>()?;
    let hashes = std::iter::successors(Some(salt.to_vec()), |previous| {
        Some(keyed_hash(password, previous))
    });
    let key: Vec<u8> = hidden
        .iter()
        .zip(hashes.skip(1).flatten())
        .map(|(a, b)| a ^ b)
        .collect();
    (keyed_hash(password, &key) == checksum).then_some(key)
}

fn keyed_hash(password: &str, data: &[u8]) -> Vec<u8> {
    let input: Vec<u8> = password
        .encode_utf16()
        .flat_map(u16::to_be_bytes)
        .chain(data.iter().copied())
        .collect();
    digest(&SHA1_FOR_LEGACY_USE_ONLY, &input).as_ref().to_vec()
}
