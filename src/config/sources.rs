//! Reading properties from files and the environment.

use std::{collections::BTreeMap, ffi::OsString, fs::File, io, io::Read, path::Path};

use java_properties::{LineContent, PropertiesIter};

use super::{Config, foreign, invalid, keys, redacted};
use crate::error::Result;

/// Many times a full bundle of the public certificate authorities.
const LARGEST_FILE: u64 = 4 << 20;

const ENV_PREFIX: &str = "KAFKA_";

impl Config {
    /// Reads a properties file in UTF-8, as [`from_properties`](Self::from_properties) reads text.
    ///
    /// # Errors
    ///
    /// [`Config`](crate::ErrorKind::Config) if the file cannot be read, is over 4 MiB, or has a bad
    /// line.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let unreadable = |cause| {
            invalid(format_args!(
                "cannot read {}: {cause}",
                redacted(&path.to_string_lossy())
            ))
        };
        let bytes = read_file(path).map_err(unreadable)?;
        Self::from_properties(&encoding_rs::UTF_8.decode(&bytes).0)
            .map_err(|error| error.context(path.display()))
    }

    /// Reads the properties of Java's client or librdkafka, or the settings that Java's client
    /// wrote to its log.
    ///
    /// Nothing is expanded, and the value `null` means that a key is not set.
    ///
    /// ```
    /// let config = ottla::Config::from_properties("metadata.broker.list = kafka-1:9092\nlinger.ms = 20")?;
    /// assert_eq!(config.get("bootstrap.servers"), Some("kafka-1:9092"));
    /// # Ok::<(), ottla::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Config`](crate::ErrorKind::Config), with the line, for a key that no client knows, and for
    /// two spellings of one key that disagree. Values are checked when a client is built.
    pub fn from_properties(text: &str) -> Result<Self> {
        parse(text)
    }

    /// Reads the environment: `KAFKA_BOOTSTRAP_SERVERS` sets `bootstrap.servers`, and so on for
    /// every key.
    ///
    /// Other variables with that prefix, such as `KAFKA_HOME`, are passed over.
    ///
    /// # Errors
    ///
    /// [`Config`](crate::ErrorKind::Config) for a name that is nearly a key's, and for two that
    /// disagree.
    pub fn from_env() -> Result<Self> {
        from_variables(std::env::vars_os())
    }
}

/// Reads a file of settings, keys or certificates, and refuses one that is too large to be that.
pub(crate) fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(LARGEST_FILE + 1)
        .read_to_end(&mut bytes)?;
    if bytes.len() as u64 > LARGEST_FILE {
        let cause = format!("it is over the limit of {} MiB", LARGEST_FILE >> 20);
        return Err(io::Error::other(cause));
    }
    Ok(bytes)
}

fn parse(text: &str) -> Result<Config> {
    let mut entries = PropertyEntries::default();
    let mut is_dump = false;
    for line in PropertiesIter::new_with_encoding(text.as_bytes(), encoding_rs::UTF_8) {
        let line =
            line.map_err(|cause| invalid(format_args!("{cause}. Write a backslash as two")))?;
        let at_line = format!("line {}", line.line_number());
        let LineContent::KVPair(name, value) = line.consume_content() else {
            continue;
        };
        // A backslash at the very end of the file comes out as a NUL.
        let value = value.trim_end_matches('\0').trim();
        if name.contains([char::REPLACEMENT_CHARACTER, '\0'])
            || value.contains(char::REPLACEMENT_CHARACTER)
        {
            return Err(invalid(format_args!(
                "{at_line} is not UTF-8. Save the file in that encoding"
            )));
        }
        if value == "null" || frames_a_dump(&name, value) {
            is_dump = true;
        } else {
            entries
                .add(&name, value)
                .map_err(|error| error.context(at_line))?;
        }
    }
    let mut config = entries.config;
    if is_dump {
        // A dump lists every key, and some settings refuse others that were chosen on purpose.
        config.values.retain(|name, value| {
            keys::find(name).is_none_or(|key| !key.same(value, key.definition().default))
        });
    }
    Ok(config)
}

/// The log lines around a dump: `... INFO ProducerConfig values:` and
/// `(org.apache.kafka...ProducerConfig)`.
fn frames_a_dump(name: &str, value: &str) -> bool {
    name.starts_with("(org.apache.kafka.")
        || format!("{name} {value}")
            .trim_end_matches(':')
            .ends_with("Config values")
}

fn from_variables(variables: impl Iterator<Item = (OsString, OsString)>) -> Result<Config> {
    let mut entries = PropertyEntries::default();
    for (variable, value) in variables.collect::<BTreeMap<_, _>>() {
        let variable = variable.to_string_lossy();
        let Some(name) = variable.strip_prefix(ENV_PREFIX) else {
            continue;
        };
        let name = name.to_ascii_lowercase().replace('_', ".");
        if foreign::is_known(&name) {
            let value = value
                .to_str()
                .ok_or_else(|| invalid(format_args!("{variable} is not UTF-8")))?;
            entries
                .add(&name, value.trim())
                .map_err(|error| error.context(&variable))?;
        } else if let Some(known) = foreign::nearest(&name, 0.85) {
            let known = known.to_ascii_uppercase().replace('.', "_");
            return Err(invalid(format_args!(
                "there is no setting {variable}. Did you mean {ENV_PREFIX}{known}?"
            )));
        }
    }
    Ok(entries.config)
}

/// As in Java, a repeated key overrides itself. Two spellings of one key come from two clients, and
/// must agree.
#[derive(Default)]
struct PropertyEntries {
    config: Config,
    spellings: BTreeMap<String, String>,
}

impl PropertyEntries {
    fn add(&mut self, spelling: &str, value: &str) -> Result<()> {
        let spelling = spelling.trim().to_ascii_lowercase();
        let name = keys::canonical(&spelling);
        if !foreign::is_known(&name) {
            return Err(invalid(foreign::describe_unknown(&name)));
        }
        if let Some(other) = self
            .spellings
            .insert(name.clone(), spelling.clone())
            .filter(|other| *other != spelling)
            && keys::find(&name).is_some_and(|key| !key.same(value, &self.config.values[&name]))
        {
            return Err(invalid(format_args!(
                "{spelling} and {other} are one setting, but have different values"
            )));
        }
        self.config.values.insert(name, value.to_owned());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn environment(variables: &[(&str, &str)]) -> Result<Config> {
        from_variables(
            variables
                .iter()
                .map(|&(name, value)| (name.into(), value.into())),
        )
    }

    #[test]
    fn the_environment_gives_settings_and_other_variables_are_passed_over() {
        let others = [
            "KAFKA_HOME",
            "KAFKA_OPTS",
            "KAFKA_HEAP_OPTS",
            "KAFKA_PORT",
            "KAFKA_TOPIC",
            "LINGER_MS",
        ];
        let mut variables = vec![
            ("KAFKA_BOOTSTRAP_SERVERS", "a:1"),
            ("KAFKA_SASL_MECHANISMS", "PLAIN\n"),
        ];
        variables.extend(others.map(|name| (name, "x")));
        let config = environment(&variables).unwrap();
        assert_eq!(
            format!("{config:?}"),
            r#"{"bootstrap.servers": "a:1", "sasl.mechanism": "PLAIN"}"#
        );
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
}
