//! The files and inline texts that the settings name, and the trust and identity that they add up
//! to.

use std::{io, path::Path};

use tokio_rustls::rustls::{crypto::CryptoProvider, pki_types::CertificateDer};

use super::{
    identity::ClientIdentities,
    store::{Purpose, Store},
};
use crate::{
    config::{
        Settings, invalid,
        keys::{self, ConfigKey},
        read_file, redacted,
    },
    error::Result,
};

type TextKey = ConfigKey<Option<String>>;

const IDENTITY_FILES: [TextKey; 3] = [
    keys::SSL_KEYSTORE_LOCATION,
    keys::SSL_KEY_LOCATION,
    keys::SSL_CERTIFICATE_LOCATION,
];
const IDENTITY_TEXTS: [TextKey; 2] = [keys::SSL_KEYSTORE_KEY, keys::SSL_KEYSTORE_CERTIFICATE_CHAIN];

/// The bytes as they were read, so that a change shows without any being decrypted.
#[derive(PartialEq)]
pub(super) struct TlsMaterial {
    trust: Vec<MaterialBytes>,
    identity: Vec<MaterialBytes>,
}

#[derive(PartialEq)]
struct MaterialBytes {
    /// The setting, and the file if there is one.
    origin: String,
    bytes: Vec<u8>,
}

impl TlsMaterial {
    pub(super) fn read(settings: &Settings) -> Result<Self> {
        Ok(Self {
            trust: pieces(
                settings,
                [keys::SSL_TRUSTSTORE_LOCATION],
                [keys::SSL_TRUSTSTORE_CERTIFICATES],
            )?,
            identity: pieces(settings, IDENTITY_FILES, IDENTITY_TEXTS)?,
        })
    }

    pub(super) fn names_identity(settings: &Settings) -> bool {
        IDENTITY_FILES
            .into_iter()
            .chain(IDENTITY_TEXTS)
            .any(|key| settings.get(key).is_some())
    }

    pub(super) fn trusted(&self, settings: &Settings) -> Result<Vec<CertificateDer<'static>>> {
        if self.trust.is_empty() {
            return Ok(rustls_native_certs::load_native_certs().certs);
        }
        let password = settings.get(keys::SSL_TRUSTSTORE_PASSWORD);
        let mut trusted = Vec::new();
        for piece in &self.trust {
            let store = piece.open(Purpose::Trust, password.as_deref())?;
            if store.certificates.is_empty() {
                return Err(invalid(format_args!(
                    "{} holds no certificate",
                    piece.origin
                )));
            }
            trusted.extend(store.certificates);
        }
        Ok(trusted)
    }

    pub(super) fn identity(
        &self,
        settings: &Settings,
        provider: &CryptoProvider,
    ) -> Result<Option<ClientIdentities>> {
        if self.identity.is_empty() {
            return Ok(None);
        }
        let (password, key_password) = (
            settings.get(keys::SSL_KEYSTORE_PASSWORD),
            settings.get(keys::SSL_KEY_PASSWORD),
        );
        let purpose = Purpose::Identity {
            key_password: key_password.as_deref().or(password.as_deref()),
            key_password_setting: keys::SSL_KEY_PASSWORD.name(),
        };
        let (mut entries, mut loose_chain) = (Vec::new(), Vec::new());
        for piece in &self.identity {
            let store = piece.open(purpose, password.as_deref())?;
            if entries.is_empty() {
                entries = store.keys;
            }
            if loose_chain.is_empty() {
                loose_chain = store.certificates;
            }
        }
        if let Some(entry) = entries.first_mut()
            && entry.chain.is_empty()
        {
            entry.chain = loose_chain;
        }
        let origins = Vec::from_iter(self.identity.iter().map(|piece| &*piece.origin));
        ClientIdentities::new(entries, provider)
            .map(Some)
            .map_err(|error| error.context(origins.join(" and ")))
    }
}

impl MaterialBytes {
    fn open(&self, purpose: Purpose<'_>, password: Option<&str>) -> Result<Store> {
        Store::open(&self.bytes, purpose, password).map_err(|error| error.context(&self.origin))
    }
}

fn pieces(
    settings: &Settings,
    files: impl IntoIterator<Item = TextKey>,
    texts: impl IntoIterator<Item = TextKey>,
) -> Result<Vec<MaterialBytes>> {
    let mut pieces = Vec::new();
    for key in files {
        let name = key.name();
        // To librdkafka, `probe` means the system's authorities.
        let Some(path) = settings.get(key).filter(|path| path != "probe") else {
            continue;
        };
        if path.contains("-----BEGIN") {
            return Err(invalid(format_args!(
                "{name} must be a file's path, and not PEM text"
            )));
        }
        let origin = format!("{name} ({})", redacted(&path));
        let bytes = read_all(Path::new(&path))
            .map_err(|cause| invalid(format_args!("cannot read {origin}: {cause}")))?;
        pieces.push(MaterialBytes { origin, bytes });
    }
    let inline = |key: TextKey| {
        Some(MaterialBytes {
            origin: key.name().into(),
            bytes: settings.get(key)?.into(),
        })
    };
    pieces.extend(texts.into_iter().filter_map(inline));
    Ok(pieces)
}

/// A file, or the PEM files of a directory joined in the order of their names.
fn read_all(path: &Path) -> io::Result<Vec<u8>> {
    if !path.is_dir() {
        return read_file(path);
    }
    let mut files = path
        .read_dir()?
        .map(|entry| Ok(entry?.path()))
        .collect::<io::Result<Vec<_>>>()?;
    files.sort();
    let contents = files
        .iter()
        .filter(|file| file.is_file())
        .map(|file| read_file(file))
        .collect::<io::Result<Vec<_>>>()?;
    Ok(contents
        .into_iter()
        .filter(|bytes| str::from_utf8(bytes).is_ok())
        .flatten()
        .collect())
}
