//! SCRAM (RFC 5802) as Kafka speaks it (KIP-84): the password is its plain UTF-8, without SASLprep.

use std::{num::NonZeroU32, ops::RangeInclusive};

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use ring::{digest, hmac, pbkdf2};

use super::{SaslError, SaslLogin, SaslMechanism, password::CHECK_PASSWORD};
use crate::{config::jaas::JaasOptions, error::BoxError, security::Problem};

/// Fewer would let an impostor guess the password cheaply, and more would let it burn the client's
/// processor.
const ITERATIONS: RangeInclusive<u32> = 4096..=1_000_000;

#[derive(Clone)]
pub(super) struct Scram {
    name: &'static str,
    hash: hmac::Algorithm,
    stretch: pbkdf2::Algorithm,
    user: String,
    password: String,
    /// Whether the user and the password are a delegation token's id and HMAC (KIP-48).
    delegated: bool,
}

/// The client's last message, and the signature that a broker who knows the password answers with.
struct ScramProof {
    message: String,
    server_key: hmac::Key,
    transcript: String,
}

impl SaslMechanism for Scram {
    fn name(&self) -> &str {
        self.name
    }

    async fn log_in(&self, login: &mut SaslLogin<'_>) -> Result<(), BoxError> {
        let runtime = login.runtime;
        let nonce = format!("{:016x}{:016x}", runtime.random(), runtime.random());
        let challenge = login
            .exchange(format!("n,,{}", self.greeting(&nonce)))
            .await?;
        let scram = self.clone();
        let proof = runtime
            .spawn_blocking(move || scram.prove(&nonce, &String::from_utf8_lossy(&challenge)))
            .await?
            .map_err(|why| {
                SaslError::new(
                    Problem::Other,
                    format_args!("the broker's SCRAM challenge {why}"),
                    "Check that the address is the broker's, and its SCRAM credentials",
                )
            })?;
        let verdict = login.exchange(proof.message.clone()).await?;
        if proof.is_confirmed_by(&String::from_utf8_lossy(&verdict)) {
            return Ok(());
        }
        Err(SaslError::new(
            Problem::WrongCredentials,
            "the broker could not prove that it knows the password",
            "Check the password, and that the address is the broker's",
        )
        .into())
    }

    fn remedy(&self) -> &str {
        CHECK_PASSWORD
    }
}

impl Scram {
    pub(super) fn new(
        mechanism: &str,
        (user, password): (String, String),
        options: &JaasOptions,
    ) -> Self {
        let (name, hash, stretch) = match mechanism {
            "scram-sha-256" => (
                "SCRAM-SHA-256",
                hmac::HMAC_SHA256,
                pbkdf2::PBKDF2_HMAC_SHA256,
            ),
            _ => (
                "SCRAM-SHA-512",
                hmac::HMAC_SHA512,
                pbkdf2::PBKDF2_HMAC_SHA512,
            ),
        };
        let delegated = options
            .get("tokenauth")
            .is_some_and(|flag| flag.eq_ignore_ascii_case("true"));
        Self {
            name,
            hash,
            stretch,
            user,
            password,
            delegated,
        }
    }

    fn greeting(&self, nonce: &str) -> String {
        let user = self.user.replace('=', "=3D").replace(',', "=2C");
        format!(
            "n={user},r={nonce}{}",
            if self.delegated {
                ",tokenauth=true"
            } else {
                ""
            }
        )
    }

    fn prove(&self, nonce: &str, challenge: &str) -> Result<ScramProof, &'static str> {
        let joint_nonce = field(challenge, "r=")
            .filter(|joint| joint.len() > nonce.len() && joint.starts_with(nonce));
        let joint_nonce = joint_nonce.ok_or("does not extend the client's nonce")?;
        let salt = field(challenge, "s=")
            .and_then(|salt| BASE64.decode(salt).ok())
            .ok_or("has no salt")?;
        let iterations = field(challenge, "i=").and_then(|count| count.parse::<NonZeroU32>().ok());
        let iterations = iterations.filter(|count| ITERATIONS.contains(&count.get()));
        let iterations =
            iterations.ok_or("asks for fewer than 4096 iterations, or more than a million")?;

        let mut salted = vec![0; self.hash.digest_algorithm().output_len()];
        pbkdf2::derive(
            self.stretch,
            iterations,
            &salt,
            self.password.as_bytes(),
            &mut salted,
        );
        let sign =
            |key: &[u8], text: &str| hmac::sign(&hmac::Key::new(self.hash, key), text.as_bytes());
        let client_key = sign(&salted, "Client Key");
        let stored_key = digest::digest(self.hash.digest_algorithm(), client_key.as_ref());

        let unproven = format!("c=biws,r={joint_nonce}");
        let transcript = format!("{},{challenge},{unproven}", self.greeting(nonce));
        let signature = sign(stored_key.as_ref(), &transcript);
        let proof: Vec<u8> = client_key
            .as_ref()
            .iter()
            .zip(signature.as_ref())
            .map(|(a, b)| a ^ b)
            .collect();
        let server_key = hmac::Key::new(self.hash, sign(&salted, "Server Key").as_ref());
        Ok(ScramProof {
            message: format!("{unproven},p={}", BASE64.encode(proof)),
            server_key,
            transcript,
        })
    }
}

impl ScramProof {
    fn is_confirmed_by(&self, verdict: &str) -> bool {
        let signature = field(verdict, "v=").and_then(|signature| BASE64.decode(signature).ok());
        signature.is_some_and(|signature| {
            hmac::verify(&self.server_key, self.transcript.as_bytes(), &signature).is_ok()
        })
    }
}

fn field<'a>(message: &'a str, prefix: &str) -> Option<&'a str> {
    message
        .split(',')
        .find_map(|field| field.strip_prefix(prefix))
}

#[cfg(test)]
mod tests {
    use super::*;

    // The example of RFC 7677.
    const NONCE: &str = "rOprNGfwEbeRWgbNEkqO";
    const CHALLENGE: &str =
        "r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096";

    fn scram(user: &str) -> Scram {
        Scram::new(
            "scram-sha-256",
            (user.into(), "pencil".into()),
            &JaasOptions::new(),
        )
    }

    #[test]
    fn the_proof_matches_the_rfc_and_only_the_right_signature_confirms_it() {
        let proof = scram("user").prove(NONCE, CHALLENGE).unwrap();
        let expected = "c=biws,r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=";
        assert_eq!(proof.message, expected);
        assert!(proof.is_confirmed_by("v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4="));
        for verdict in [
            "v=7rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=",
            "v=",
            "e=other-error",
            "",
        ] {
            assert!(!proof.is_confirmed_by(verdict), "{verdict}");
        }
    }

    #[test]
    fn a_comma_or_equals_sign_in_the_name_is_escaped() {
        assert_eq!(scram("a=2C,b").greeting("x"), "n=a=3D2C=2Cb,r=x");
    }

    #[test]
    fn a_foreign_nonce_or_a_weak_or_endless_hash_gets_no_proof() {
        for (from, to, why) in [
            ("r=rO", "r=xx", "nonce"),
            ("4096", "4095", "iterations"),
            ("4096", "2000000000", "iterations"),
            ("s=W", "s=!", "salt"),
        ] {
            assert!(
                scram("user")
                    .prove(NONCE, &CHALLENGE.replace(from, to))
                    .is_err_and(|it| it.contains(why)),
                "{to}"
            );
        }
    }
}
