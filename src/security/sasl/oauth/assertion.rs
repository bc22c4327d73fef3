//! The JWT by which a client proves itself to a token endpoint (RFC 7523). Its files are read for
//! each one, so a rotation needs no restart.

use std::path::Path;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64_URL, Engine};
use serde_json::{Map, Value};
use tokio_rustls::rustls::{SignatureScheme, sign::Signer};

use super::token::read_token;
use crate::{
    config::{Settings, invalid, keys, read_file, redacted},
    error::Result,
    runtime::Runtime,
    security::{
        Problem, SaslError, der,
        tls::{
            self,
            store::{Purpose, Store},
        },
    },
};

const P256_BYTES: usize = 32;

type JsonObject = Map<String, Value>;

pub(super) enum AssertionSource {
    /// A path.
    File(String),
    Signed(Settings),
}

impl AssertionSource {
    /// `None` if the settings name no assertion.
    pub(super) fn new(settings: &Settings) -> Result<Option<Self>> {
        if let Some(path) = settings.get(keys::ASSERTION_FILE) {
            return Ok(Some(Self::File(path)));
        }
        let key_sources = [
            keys::ASSERTION_PRIVATE_KEY_FILE,
            keys::ASSERTION_PRIVATE_KEY_PEM,
        ];
        if key_sources
            .into_iter()
            .all(|key| settings.get(key).is_none())
        {
            return Ok(None);
        }
        // A bad key or template is refused when the client is built.
        signer(settings)?;
        template(settings)?;
        Ok(Some(Self::Signed(settings.clone())))
    }

    pub(super) async fn get(&self, runtime: &Runtime) -> Result<String, SaslError> {
        let settings = match self {
            Self::File(path) => {
                let assertion = read_token(runtime, path).await;
                return assertion.map_err(|error| self.refused(error.0.cause()));
            }
            Self::Signed(settings) => settings.clone(),
        };
        let now = runtime.wall_clock_ms() / 1000;
        let id = format!("{:016x}{:016x}", runtime.random(), runtime.random());
        let assertion = runtime
            .spawn_blocking(move || sign(&settings, now, id))
            .await
            .map_err(SaslError::unavailable)?;
        assertion.map_err(|error| SaslError::new(Problem::NoToken, error, "Check that file"))
    }

    /// The error for an assertion that the endpoint does not take. A file may yet be replaced.
    pub(super) fn refused(&self, cause: &str) -> SaslError {
        match self {
            Self::File(_) => SaslError::new(
                Problem::NoToken,
                cause,
                "Check that sasl.oauthbearer.assertion.file is kept fresh, and that the server trusts its issuer",
            ),
            Self::Signed(_) => SaslError::new(
                Problem::WrongCredentials,
                cause,
                "Check the assertion's key and its claims iss, sub and aud. Some servers demand sasl.oauthbearer.assertion.claim.jti.include=true",
            ),
        }
    }
}

/// As in Java, the template overrides the claims of the settings, and the times override both.
fn sign(settings: &Settings, now: i64, id: String) -> Result<String> {
    let signer = signer(settings)?;
    let is_rsa = signer.scheme() == SignatureScheme::RSA_PKCS1_SHA256;
    let [mut header, mut claims] = template(settings)?;
    header.insert("alg".into(), if is_rsa { "RS256" } else { "ES256" }.into());
    header.insert("typ".into(), "JWT".into());
    for (name, key) in [
        ("iss", keys::ASSERTION_CLAIM_ISS),
        ("sub", keys::ASSERTION_CLAIM_SUB),
        ("aud", keys::ASSERTION_CLAIM_AUD),
    ] {
        if let Some(value) = settings.get(key) {
            claims.entry(name).or_insert(value.into());
        }
    }
    let seconds = |key| i64::from(settings.get::<i32>(key));
    claims.insert("iat".into(), now.into());
    claims.insert(
        "exp".into(),
        (now + seconds(keys::ASSERTION_CLAIM_EXP_SECONDS)).into(),
    );
    claims.insert(
        "nbf".into(),
        (now - seconds(keys::ASSERTION_CLAIM_NBF_SECONDS)).into(),
    );
    if settings.get(keys::ASSERTION_CLAIM_JTI_INCLUDE) {
        claims.insert("jti".into(), id.into());
    }
    let content = [header, claims]
        .map(|part| BASE64_URL.encode(Value::Object(part).to_string()))
        .join(".");
    let signature = match signer.sign(content.as_bytes()) {
        Ok(signature) if is_rsa => Some(signature),
        Ok(signature) => fixed_width(&signature),
        Err(_) => None,
    };
    let signature = signature.ok_or_else(|| invalid("the assertion's key cannot sign"))?;
    Ok(format!("{content}.{}", BASE64_URL.encode(signature)))
}

/// TLS has an ECDSA signature as two numbers in DER, and a JWT has them side by side (RFC 7518, 3.4).
fn fixed_width(signature: &[u8]) -> Option<Vec<u8>> {
    let mut both = Vec::new();
    for number in der::elements(der::read(signature)?.content) {
        let padded = [&[0; P256_BYTES], number.content].concat();
        both.extend(padded.last_chunk::<P256_BYTES>()?);
    }
    Some(both)
}

fn signer(settings: &Settings) -> Result<Box<dyn Signer>> {
    let (origin, bytes) = match settings.get(keys::ASSERTION_PRIVATE_KEY_FILE) {
        Some(path) => named_file(keys::ASSERTION_PRIVATE_KEY_FILE.name(), &path)?,
        None => {
            let text = settings
                .get(keys::ASSERTION_PRIVATE_KEY_PEM)
                .unwrap_or_default();
            (keys::ASSERTION_PRIVATE_KEY_PEM.name().into(), text.into())
        }
    };
    let passphrase = settings.get(keys::ASSERTION_PRIVATE_KEY_PASSPHRASE);
    let purpose = Purpose::Identity {
        key_password: passphrase.as_deref(),
        key_password_setting: keys::ASSERTION_PRIVATE_KEY_PASSPHRASE.name(),
    };
    let store = Store::open(&bytes, purpose, None).map_err(|error| error.context(&origin))?;
    let (wanted, schemes): (_, &[_]) = match settings.get(keys::ASSERTION_ALGORITHM) {
        "ES256" => (
            "P-256, for ES256",
            &[SignatureScheme::ECDSA_NISTP256_SHA256],
        ),
        _ if settings.is_set(keys::ASSERTION_ALGORITHM) => (
            "RSA of 2048 bits or more, for RS256",
            &[SignatureScheme::RSA_PKCS1_SHA256],
        ),
        _ => (
            "RSA of 2048 bits or more, or P-256",
            &[
                SignatureScheme::RSA_PKCS1_SHA256,
                SignatureScheme::ECDSA_NISTP256_SHA256,
            ],
        ),
    };
    let provider = tls::algorithms::provider().key_provider;
    let mut keys = store.keys.into_iter();
    keys.find_map(|entry| {
        provider
            .load_private_key(entry.key)
            .ok()?
            .choose_scheme(schemes)
    })
    .ok_or_else(|| invalid(format_args!("{origin} must hold a private key: {wanted}")))
}

/// The template's header and its payload.
fn template(settings: &Settings) -> Result<[JsonObject; 2]> {
    let Some(path) = settings.get(keys::ASSERTION_TEMPLATE_FILE) else {
        return Ok(Default::default());
    };
    let (origin, bytes) = named_file(keys::ASSERTION_TEMPLATE_FILE.name(), &path)?;
    let template: Value = serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0)
        .map_err(|cause| invalid(format_args!("{origin} is not JSON: {cause}")))?;
    match ["header", "payload"].map(|name| template[name].as_object().cloned()) {
        [None, None] => Err(invalid(format_args!(
            "{origin} has neither an object \"header\" nor an object \"payload\""
        ))),
        parts => Ok(parts.map(Option::unwrap_or_default)),
    }
}

/// Words for the file, and its content.
fn named_file(key: &str, path: &str) -> Result<(String, Vec<u8>)> {
    let origin = format!("{key} ({})", redacted(path));
    match read_file(Path::new(path)) {
        Ok(bytes) => Ok((origin, bytes)),
        Err(cause) => Err(invalid(format_args!("cannot read {origin}: {cause}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ecdsa_signature_has_64_bytes_however_long_its_numbers_are() {
        let signature = [&[0x30, 38, 2, 33, 0][..], &[0x80; 32], &[2, 1, 7]].concat();
        assert_eq!(
            fixed_width(&signature).unwrap(),
            [&[0x80; 32][..], &[0; 31], &[7]].concat()
        );
    }
}
