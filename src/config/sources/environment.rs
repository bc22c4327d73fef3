//! Variables that start with `KAFKA_`. The application and Kafka's scripts have such variables too.

use std::{collections::BTreeMap, ffi::OsString};

use crate::{
    config::{
        Config, foreign, invalid, jaas::JavasJaasFile, keys, redact::redacted_name, unknown, usage,
    },
    error::Result,
};

const PREFIX: &str = "KAFKA_";

const EMPTY_IS_A_VALUE: [&str; 2] = [
    keys::CLIENT_ID.name(),
    keys::SSL_ENDPOINT_IDENTIFICATION_ALGORITHM.name(),
];

pub(super) fn parse(variables: impl Iterator<Item = (OsString, OsString)>) -> Result<Config> {
    let mut config = Config::default();
    let mut others = BTreeMap::new();
    let mut has_empty_protocol = false;
    for (variable, value) in variables.collect::<BTreeMap<_, _>>() {
        let variable = variable.to_string_lossy();
        let Some(name) = variable.strip_prefix(PREFIX) else {
            continue;
        };
        let name = name.to_ascii_lowercase().replace('_', ".");
        if !foreign::is_known(&keys::canonical(&name)) {
            others.insert(name, value.to_string_lossy().trim().to_owned());
            continue;
        }
        let value = value
            .to_str()
            .ok_or_else(|| invalid(format_args!("{variable} is not UTF-8")))?
            .trim();
        // Templates and Compose files leave a variable empty where they mean to leave it out.
        if value.is_empty() && !EMPTY_IS_A_VALUE.contains(&&*name) {
            has_empty_protocol |= name == keys::SECURITY_PROTOCOL.name();
            continue;
        }
        if name == keys::PROXY_URL.name() && !value.to_ascii_lowercase().starts_with("socks") {
            config.reader_warnings.push(format!(
                "{variable} has no effect, since it may name a REST proxy. For an HTTP proxy, set proxy.url in a file or in code"
            ));
            continue;
        }
        config
            .add_entry(&name, value)
            .map_err(|error| error.context(&variable))?;
    }
    if has_empty_protocol
        && config
            .values
            .keys()
            .any(|name| name.starts_with("sasl.") || name.starts_with("ssl."))
    {
        return Err(
            invalid("KAFKA_SECURITY_PROTOCOL is empty, beside settings for TLS or SASL")
                .advice("Set it, to PLAINTEXT if that is meant"),
        );
    }
    if let Some(options) = others.get("opts") {
        config = with_java_properties(config, options);
    }
    for (name, value) in others {
        if !value.is_empty() {
            pass_over(&mut config, name, value)?;
        }
    }
    Ok(config)
}

/// Recipes for Java's tools name the JAAS file and krb5.conf in `KAFKA_OPTS`.
fn with_java_properties(mut config: Config, options: &str) -> Config {
    let property = |name: &str| {
        let mut options = options.split_whitespace();
        let value = options.find_map(|option| {
            option
                .strip_prefix("-D")?
                .strip_prefix(name)?
                .strip_prefix('=')
        })?;
        Some(value.trim_matches(['=', '"', '\'']).to_owned())
    };
    if let Some(path) = property(keys::KRB5_CONF.name())
        && config.get(keys::KRB5_CONF.name()).is_none()
    {
        config.insert(keys::KRB5_CONF.name(), path);
    }
    if let Some(path) = property(keys::JAAS_FILE.name()) {
        config = config.attach(JavasJaasFile(path));
    }
    config
}

fn pass_over(config: &mut Config, name: String, value: String) -> Result<()> {
    let variable = |name: &str| format!("{PREFIX}{}", name.to_ascii_uppercase().replace('.', "_"));
    let shown = variable(&redacted_name(&name));
    let meant = unknown::misspelling_of(&name).filter(|meant| *meant != keys::PROXY_URL.name());
    if usage::asked_protocol(&name, &value).is_some() {
        config.of_other_programs.insert(name.clone());
        config.values.insert(name, value);
    } else if let Some(meant) = meant {
        if config.get(meant).is_some() {
            return Ok(());
        }
        let question = format!(
            "there is no setting {shown}. Did you mean {}?",
            variable(meant)
        );
        if unknown::is_slip_of_a_letter(&name, meant) {
            return Err(invalid(question));
        }
        config.reader_warnings.push(question);
    } else if name.starts_with("ssl.") || name.starts_with("sasl.") {
        let mut warning = format!("there is no setting {shown}, so it has no effect");
        if let Some(meant) = unknown::nearest(&name) {
            warning = format!("{warning}. Did you mean {}?", variable(meant));
        }
        config.reader_warnings.push(warning);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::Role;

    fn environment(variables: &[(&str, &str)]) -> Result<Config> {
        let all = [("KAFKA_BOOTSTRAP_SERVERS", "a:1")].iter().chain(variables);
        parse(all.map(|&(name, value)| (name.into(), value.into())))
    }

    #[test]
    fn the_environment_gives_settings_and_other_variables_are_passed_over() {
        let others = [
            "KAFKA_HOME",
            "KAFKA_OPTS",
            "KAFKA_HEAP_OPTS",
            "KAFKA_PORT",
            "KAFKA_TOPIC",
            "KAFKA_GROUP",
            "KAFKA_BROKER_ID",
            "KAFKA_LOG_LEVEL",
            "KAFKA_PROXY_URI",
            "KAFKA_TOPIC_GROUP_ID",
            "KAFKA_BOOTSTRAP_SERVER",
            "LINGER_MS",
        ];
        let mut variables = vec![("KAFKA_SASL_MECHANISMS", "PLAIN\n")];
        variables.extend(others.map(|name| (name, "x")));
        let config = environment(&variables).unwrap();
        assert_eq!(
            format!("{config:?}"),
            r#"{"bootstrap.servers": "a:1", "sasl.mechanism": "PLAIN"}"#
        );
        assert_eq!(config.reader_warnings, [""; 0]);
    }

    #[test]
    fn a_misspelt_variable_is_refused_with_the_right_name() {
        let error = environment(&[("KAFKA_SECURITY_PROTOCL", "SSL")]).unwrap_err();
        assert!(
            error
                .to_string()
                .ends_with("Did you mean KAFKA_SECURITY_PROTOCOL?"),
            "{error}"
        );
    }

    #[test]
    fn a_variable_that_may_be_the_applications_own_is_only_a_warning() {
        for (variable, meant) in [
            ("KAFKA_SSL_CERT_LOCATION", "KAFKA_SSL_CERTIFICATE_LOCATION"),
            ("KAFKA_SASL_USER", "KAFKA_SASL_USERNAME"),
            ("KAFKA_SESSION_TIMEOUT", "KAFKA_SESSION_TIMEOUT_MS"),
        ] {
            let warnings = environment(&[(variable, "x")]).unwrap().warnings();
            assert!(
                warnings.len() == 1 && warnings[0].ends_with(&format!("Did you mean {meant}?")),
                "{warnings:?}"
            );
        }
    }

    #[test]
    fn an_empty_variable_is_not_set_unless_empty_means_something() {
        let config = environment(&[
            ("KAFKA_LINGER_MS", ""),
            ("KAFKA_SSL_CA_LOCATION", ""),
            ("KAFKA_SSL_TRUSTSTORE_LOCATION", "ca.pem"),
            ("KAFKA_METADATA_BROKER_LIST", " "),
            ("KAFKA_SSL_ENDPOINT_IDENTIFICATION_ALGORITHM", ""),
        ]);
        let config = config.unwrap();
        config.resolve(Role::Producer).unwrap();
        assert_eq!(config.get("linger.ms"), None);
        assert_eq!(
            config.get("ssl.endpoint.identification.algorithm"),
            Some("")
        );
    }

    #[test]
    fn a_variable_that_asks_for_security_is_not_passed_over() {
        for variable in [
            ("KAFKA_PROPERTIES_SECURITY_PROTOCOL", "SASL_SSL"),
            ("KAFKA_SSL_ENABLED", "true"),
        ] {
            let config = environment(&[variable]).unwrap();
            let error = config.resolve(Role::Admin).unwrap_err();
            assert!(
                error.to_string().contains("Set security.protocol"),
                "{error}"
            );
            config
                .set("security.protocol", "SSL")
                .resolve(Role::Admin)
                .unwrap();
        }
    }

    #[test]
    fn the_options_of_javas_tools_name_the_jaas_file_for_a_login_that_needs_one() {
        let options = "-Xmx1g -Djava.security.auth.login.config==/missing/jaas.conf -Dacks=0";
        let config = environment(&[
            ("KAFKA_OPTS", options),
            ("KAFKA_SECURITY_PROTOCOL", "SASL_SSL"),
        ])
        .unwrap();
        assert_eq!(config.get("acks"), None);
        let options = |mechanism| {
            let settings = config
                .clone()
                .set("sasl.mechanism", mechanism)
                .resolve(Role::Admin);
            crate::config::jaas::client_options(&settings.unwrap())
        };
        assert!(
            options("PLAIN")
                .unwrap_err()
                .to_string()
                .contains("(/missing/jaas.conf)")
        );
        assert!(options("OAUTHBEARER").unwrap().is_empty());
    }

    #[test]
    fn only_a_socks_proxy_is_taken_from_the_environment() {
        for (url, is_taken) in [
            ("http://rest-proxy:8082", false),
            ("socks5://bastion", true),
        ] {
            let config = environment(&[("KAFKA_PROXY_URL", url)]).unwrap();
            assert_eq!(
                (
                    config.get("proxy.url").is_some(),
                    config.warnings().is_empty()
                ),
                (is_taken, is_taken)
            );
        }
    }

    #[test]
    fn an_empty_protocol_beside_a_password_is_refused() {
        assert!(environment(&[("KAFKA_SECURITY_PROTOCOL", "")]).is_ok());
        assert!(
            environment(&[
                ("KAFKA_SECURITY_PROTOCOL", ""),
                ("KAFKA_SASL_PASSWORD", "x")
            ])
            .is_err()
        );
    }
}
