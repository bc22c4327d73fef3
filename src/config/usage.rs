//! Which keys the chosen protocol and mechanism use, and whether an unused one asks for more.

use super::{
    Config,
    format::{Flag, ValueFormat},
    invalid,
    keys::{self, ConfigKey},
    redact::redacted_name,
};
use crate::error::Result;

/// Attached to a [`Config`] whose own mechanism takes the place of the keys `sasl.*`.
pub(crate) struct SaslInCode;

/// Attached to a [`Config`] whose own configuration of rustls takes the place of the keys `ssl.*`.
pub(crate) struct TlsInCode;

#[derive(Clone, Copy, Debug)]
pub(super) struct Usage {
    pub(super) tls: bool,
    pub(super) sasl: bool,
    tls_in_code: bool,
    sasl_in_code: bool,
    mechanism: &'static str,
    signs_assertions: bool,
}

impl Usage {
    /// A bad value counts as the default here. It is refused where it is checked.
    pub(super) fn of(config: &Config) -> Self {
        let choice = |key: ConfigKey<&'static str>| {
            let given = config.get(key.name()).and_then(|it| key.format.parse(it));
            given.unwrap_or(key.definition.default)
        };
        let has = |key: ConfigKey<_>| config.get(key.name()).is_some_and(|it| !it.is_empty());
        let protocol = choice(keys::SECURITY_PROTOCOL);
        Self {
            tls: protocol.ends_with("ssl"),
            sasl: protocol.starts_with("sasl"),
            tls_in_code: config.attached::<TlsInCode>().is_some(),
            sasl_in_code: config.attached::<SaslInCode>().is_some(),
            mechanism: choice(keys::SASL_MECHANISM),
            signs_assertions: !has(keys::ASSERTION_FILE)
                && (has(keys::ASSERTION_PRIVATE_KEY_FILE) || has(keys::ASSERTION_PRIVATE_KEY_PEM)),
        }
    }

    /// Whether a key belongs to the chosen protocol and mechanism.
    pub(super) fn includes(&self, name: &str) -> bool {
        let sasl = self.sasl && !self.sasl_in_code;
        let under = |mechanism| sasl && self.mechanism == mechanism;
        match name.trim_start_matches("enable.") {
            name if name == keys::ASSERTION_FILE.name() => under("oauthbearer"),
            name if name.starts_with("sasl.oauthbearer.assertion.") => {
                under("oauthbearer") && self.signs_assertions
            }
            name if name.starts_with("sasl.oauthbearer.") => under("oauthbearer"),
            name if name.starts_with("https.") || name == keys::SASL_AWS_REGION.name() => {
                under("oauthbearer") || under("aws_msk_iam")
            }
            name if name.starts_with("sasl.kerberos.") || name == keys::KRB5_CONF.name() => {
                under("gssapi")
            }
            name if name.starts_with("sasl.") || name == keys::JAAS_FILE.name() => sasl,
            name if name.starts_with("ssl.") => self.tls && !self.tls_in_code,
            "security.providers" => self.sasl || self.tls,
            _ => true,
        }
    }

    /// Refuses to write in the clear, or without a login, where the user has asked for otherwise in
    /// a way that has no effect.
    pub(super) fn check_nothing_asks_for_more(&self, config: &Config) -> Result<()> {
        if self.sasl_in_code && !self.sasl {
            return Err(invalid(
                "`Config::sasl_mechanism` needs security.protocol to be SASL_SSL or SASL_PLAINTEXT",
            ));
        }
        if self.tls_in_code && !self.tls {
            return Err(invalid(
                "`Config::rustls_0_23` needs security.protocol to be SSL or SASL_SSL",
            ));
        }
        if config.get(keys::SECURITY_PROTOCOL.name()).is_some() {
            return Ok(());
        }
        for (name, value) in &config.values {
            let is_stray = config.of_other_programs.contains(name);
            if let Some(protocol) =
                asked_protocol(name, value).or(secure_protocol_in(value).filter(|_| is_stray))
            {
                return Err(invalid(format_args!(
                    "{} asks for {protocol}, but is a key of another program, so this client would connect in the clear",
                    redacted_name(name)
                ))
                .advice(format_args!(
                    "Set security.protocol to {protocol}, with the ssl and sasl keys under their own names, or to PLAINTEXT if that is meant"
                )));
            }
        }
        Ok(())
    }
}

/// The name of a secure protocol, wherever it stands: in quotes, or as a placeholder's default.
fn secure_protocol_in(value: &str) -> Option<&'static str> {
    let value = value.to_ascii_uppercase();
    let last_word = value
        .trim_end_matches(['"', '\'', '}'])
        .rsplit(['"', '\'', ':', '='])
        .next();
    let with_login = ["SASL_SSL", "SASL_PLAINTEXT"]
        .into_iter()
        .find(|name| value.contains(name));
    with_login.or((last_word == Some("SSL")).then_some("SSL"))
}

/// The secure protocol that another program's key asks for, such as Spring's
/// `spring.kafka.security.protocol` or Connect's `producer.security.protocol`.
pub(super) fn asked_protocol(name: &str, value: &str) -> Option<&'static str> {
    let letters: String = name.chars().filter(char::is_ascii_alphabetic).collect();
    if letters.ends_with("securityprotocol") || letters.ends_with("protocolsecurity") {
        let is_plain = value.is_empty() || value.to_ascii_lowercase().contains("plaintext");
        return secure_protocol_in(value).or((!is_plain).then_some("a secure protocol"));
    }
    if ["protocol", "kafkaprotocol"].contains(&&*letters) {
        return secure_protocol_in(value);
    }
    let subject = letters.trim_start_matches("kafka");
    let subject = ["enabled", "enable", "use"]
        .into_iter()
        .find_map(|verb| subject.strip_prefix(verb).or(subject.strip_suffix(verb)))
        .unwrap_or(subject);
    match subject {
        _ if Flag.parse(value) != Some(true) => None,
        "ssl" | "tls" => Some("SSL"),
        "sasl" => Some("SASL_SSL"),
        _ => None,
    }
}
