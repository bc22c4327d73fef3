//! Setting a SCRAM password, which the client salts so that it never travels (RFC 5802).

use std::{collections::BTreeMap, fmt, num::NonZeroU32, ops::RangeInclusive};

use bytes::Bytes;
use ring::{digest, pbkdf2};

use super::{ScramCredentialUpsertion, ScramMechanism};
use crate::{
    admin::{Admin, Outcomes, call::AdminCall},
    error::{Error, ErrorKind, Result},
    runtime::Runtime,
};

/// What brokers take.
const ITERATIONS: RangeInclusive<u32> = 4096..=16_384;

/// A user's new password. `Debug` leaves the password out.
#[derive(Clone)]
#[must_use]
#[doc(alias = "UserScramCredentialUpsertion")]
pub struct ScramPassword {
    user: String,
    mechanism: ScramMechanism,
    password: String,
    iterations: u32,
}

impl ScramPassword {
    /// A password with 4096 iterations, as Apache's tool makes it.
    pub fn new(
        user: impl Into<String>,
        mechanism: ScramMechanism,
        password: impl Into<String>,
    ) -> Self {
        Self {
            user: user.into(),
            mechanism,
            password: password.into(),
            iterations: *ITERATIONS.start(),
        }
    }

    /// How many rounds of the hash a login takes, from 4096 to 16,384.
    pub fn iterations(self, iterations: u32) -> Self {
        Self { iterations, ..self }
    }

    async fn salted(self, runtime: &Runtime) -> Result<ScramCredentialUpsertion> {
        let refuse = |why: &str| {
            let message = format!("cannot set the password of {}: {why}", self.user);
            Err(Error::new(ErrorKind::InvalidUse, message))
        };
        let (algorithm, length) = match self.mechanism {
            ScramMechanism::Sha256 => (pbkdf2::PBKDF2_HMAC_SHA256, digest::SHA256_OUTPUT_LEN),
            ScramMechanism::Sha512 => (pbkdf2::PBKDF2_HMAC_SHA512, digest::SHA512_OUTPUT_LEN),
            ScramMechanism::Unknown => return refuse("its mechanism is unknown"),
        };
        let iterations = match NonZeroU32::new(self.iterations) {
            Some(count) if ITERATIONS.contains(&count.get()) => count,
            _ => return refuse("the iterations must be from 4096 to 16384"),
        };
        if self.password.is_empty() {
            return refuse("it is empty");
        }
        let salt = Bytes::from_iter((0..3).flat_map(|_| runtime.random().to_be_bytes()));
        let hash = move || {
            let mut salted = vec![0; length];
            let password = self.password.as_bytes();
            pbkdf2::derive(algorithm, iterations, &salt, password, &mut salted);
            ScramCredentialUpsertion {
                name: self.user,
                mechanism: self.mechanism as i8,
                iterations: iterations.get() as i32,
                salt,
                salted_password: salted.into(),
            }
        };
        let salted = runtime.spawn_blocking(hash).await;
        salted.map_err(|_| Error::new(ErrorKind::Closed, "the tokio runtime has shut down"))
    }
}

impl fmt::Debug for ScramPassword {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScramPassword")
            .field("user", &self.user)
            .field("mechanism", &self.mechanism)
            .finish_non_exhaustive()
    }
}

impl Admin {
    /// Creates SCRAM users, or replaces their passwords. It needs Kafka 2.7, or 3.5 in KRaft mode.
    ///
    /// The broker gets a salted hash and never the password. That hash is enough to log in, so use
    /// TLS. A broker may take a replaced password for a moment after the call has ended.
    #[doc(alias = "alterUserScramCredentials")]
    pub async fn set_scram_passwords(
        &self,
        passwords: impl IntoIterator<Item = ScramPassword>,
    ) -> Outcomes<(String, ScramMechanism), ()> {
        let mut upsertions = BTreeMap::new();
        for password in Vec::from_iter(passwords) {
            let key = (password.user.clone(), password.mechanism);
            let salted = password.salted(self.network.runtime()).await;
            upsertions.insert(key, salted.map(Some));
        }
        AdminCall::new(self).alter_credentials(upsertions).await
    }
}
