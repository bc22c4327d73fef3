//! SCRAM users (KIP-554).

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Admin, Outcomes,
    call::{AdminCall, check, check_change},
    report::report,
    wire_enum::wire_enum,
};
use crate::{
    error::{Error, ErrorKind, Result},
    protocol::messages::{
        AlterUserScramCredentialsRequest, DescribeUserScramCredentialsRequest,
        DescribeUserScramCredentialsResponse,
        alter_user_scram_credentials_request::{ScramCredentialDeletion, ScramCredentialUpsertion},
    },
};

#[cfg(feature = "scram")]
mod password;
#[cfg(feature = "scram")]
pub use self::password::ScramPassword;

wire_enum! {
    /// The hash of a SCRAM password. A user has a password of its own for each.
    ScramMechanism {
        /// `SCRAM-SHA-256`.
        Sha256 = 1 "SCRAM-SHA-256",
        /// `SCRAM-SHA-512`.
        Sha512 = 2 "SCRAM-SHA-512",
    }
}

report! {
    /// What a broker tells of a user's password.
    #[doc(alias = "ScramCredentialInfo")]
    ScramCredential {
        /// The user's name.
        user: String => &str,
        /// Its hash.
        mechanism: ScramMechanism => ScramMechanism,
        /// How many rounds of the hash a login takes.
        iterations: u32 => u32,
    }
}

/// A user and a mechanism.
type CredentialKey = (String, ScramMechanism);

impl Admin {
    /// Every SCRAM credential, by user and mechanism. It needs Kafka 2.7.
    #[doc(alias = "describeUserScramCredentials")]
    pub async fn list_scram_credentials(&self) -> Result<Vec<ScramCredential>> {
        let call = &AdminCall::new(self);
        let list = || async { read_credentials(call.ask_any(&ALL_USERS).await?) };
        let listed = call.retry("cannot list the SCRAM users", list).await?;
        let credential = |((user, mechanism), iterations): (CredentialKey, i32)| ScramCredential {
            user,
            mechanism,
            iterations: iterations.unsigned_abs(),
        };
        Ok(listed.into_iter().map(credential).collect())
    }

    /// Deletes each user's password for a mechanism. Connections that have logged in stay open. It
    /// needs Kafka 2.7.
    ///
    /// A credential that does not exist has the code `RESOURCE_NOT_FOUND`.
    #[doc(alias = "alterUserScramCredentials")]
    pub async fn delete_scram_credentials(
        &self,
        credentials: impl IntoIterator<Item = (impl AsRef<str>, ScramMechanism)>,
    ) -> Outcomes<(String, ScramMechanism), ()> {
        let deletions = credentials
            .into_iter()
            .map(|(user, mechanism)| ((user.as_ref().to_owned(), mechanism), Ok(None)))
            .collect();
        AdminCall::new(self).alter_credentials(deletions).await
    }
}

const ALL_USERS: DescribeUserScramCredentialsRequest =
    DescribeUserScramCredentialsRequest { users: None };

impl AdminCall<'_> {
    /// `None` deletes a credential, and an error is its outcome.
    async fn alter_credentials(
        &self,
        changes: BTreeMap<CredentialKey, Result<Option<ScramCredentialUpsertion>>>,
    ) -> Outcomes<CredentialKey, ()> {
        let changes = &changes;
        let validate = |key: &CredentialKey| match &changes[key] {
            Err(error) => Err(error.clone()),
            Ok(_) => key.1.check_known(),
        };
        // A request may name a user only once.
        let attempt = |keys: Vec<CredentialKey>| async move {
            let mechanisms = BTreeSet::from_iter(keys.iter().map(|&(_, mechanism)| mechanism));
            let mut results = Vec::new();
            for mechanism in mechanisms {
                let keys = Vec::from_iter(keys.iter().filter(|key| key.1 == mechanism).cloned());
                let mut request = AlterUserScramCredentialsRequest::default();
                for key in &keys {
                    match &changes[key] {
                        Ok(Some(upsertion)) => request.upsertions.push(upsertion.clone()),
                        _ => request.deletions.push(ScramCredentialDeletion {
                            name: key.0.clone(),
                            mechanism: mechanism as i8,
                        }),
                    }
                }
                match self.ask_controller(&request).await {
                    Ok(reply) => results.extend(reply.results.into_iter().map(|row| {
                        let action =
                            format!("cannot change the {mechanism} password of {}", row.user);
                        let result = check_change(row.error_code, row.error_message, action);
                        ((row.user, mechanism), result)
                    })),
                    Err(error) => {
                        results.extend(keys.into_iter().map(|key| (key, Err(error.clone()))));
                    }
                }
            }
            Ok(results)
        };
        let keys = changes.keys().cloned().collect();
        let outcomes = self.retry_valid(keys, validate, attempt).await;
        let changed = &outcomes;
        let shows_changes = |broker| async move {
            let listed = read_credentials(self.ask(broker, &ALL_USERS).await?)?;
            Ok(changed.values().all(|(key, ())| match &changes[key] {
                Ok(Some(upsertion)) => listed.get(key) == Some(&upsertion.iterations),
                _ => !listed.contains_key(key),
            }))
        };
        self.await_brokers(changed, shows_changes).await;
        outcomes
    }
}

impl ScramMechanism {
    fn check_known(self) -> Result<()> {
        if self == Self::Unknown {
            let message = "this release does not know the SCRAM mechanism";
            return Err(Error::new(ErrorKind::InvalidUse, message));
        }
        Ok(())
    }
}

/// The iterations of each credential.
fn read_credentials(
    reply: DescribeUserScramCredentialsResponse,
) -> Result<BTreeMap<CredentialKey, i32>> {
    const ACTION: &str = "cannot list the SCRAM users";
    check(reply.error_code, reply.error_message, ACTION)?;
    let mut credentials = BTreeMap::new();
    for row in reply.results {
        check(row.error_code, row.error_message, ACTION)?;
        for info in row.credential_infos {
            let mechanism = ScramMechanism::from_code(info.mechanism);
            credentials.insert((row.user.clone(), mechanism), info.iterations);
        }
    }
    Ok(credentials)
}
