//! Reading properties from files and the environment.

mod environment;
mod java;
mod librdkafka;

use std::{fs::File, io, io::Read, path::Path};

use super::{Config, foreign, invalid, keys, redacted, unknown};
use crate::error::Result;

/// Many times a full bundle of the public certificate authorities.
const LARGEST_FILE: u64 = 4 << 20;

impl Config {
    /// Reads a properties file in UTF-8, as [`from_properties`](Self::from_properties) reads text.
    ///
    /// # Errors
    ///
    /// [`Config`](crate::ErrorKind::Config) if the file cannot be read, is over 4 MiB, or has a bad
    /// line.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        from_path(path.as_ref(), java::parse)
    }

    /// Reads properties by Java's rules, or the settings that Java's client wrote to its log. The
    /// keys may be librdkafka's too.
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
    /// [`Config`](crate::ErrorKind::Config), with the line, for a misspelt key, and for two
    /// spellings of one key that disagree. Values are checked when a client is built.
    pub fn from_properties(text: &str) -> Result<Self> {
        java::parse(text)
    }

    /// Reads a file of kcat or librdkafka in UTF-8, as
    /// [`from_librdkafka_properties`](Self::from_librdkafka_properties) reads text.
    ///
    /// # Errors
    ///
    /// As for [`from_file`](Self::from_file).
    pub fn from_librdkafka_file(path: impl AsRef<Path>) -> Result<Self> {
        from_path(path.as_ref(), librdkafka::parse)
    }

    /// Reads properties by kcat's rules: each line is `key=value` or a `#` comment, and a backslash
    /// is an ordinary character. Keys that are left out have Java's defaults, as everywhere.
    ///
    /// ```
    /// let config = ottla::Config::from_librdkafka_properties(r"sasl.password=k7\tQ")?;
    /// assert_eq!(config.get("sasl.password"), Some(r"k7\tQ"));
    /// # Ok::<(), ottla::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`from_properties`](Self::from_properties).
    pub fn from_librdkafka_properties(text: &str) -> Result<Self> {
        librdkafka::parse(text)
    }

    /// Reads the environment: `KAFKA_BOOTSTRAP_SERVERS` sets `bootstrap.servers`, and so on for
    /// every key.
    ///
    /// Other variables with that prefix, such as `KAFKA_HOME`, are passed over. So is an empty one,
    /// unless its key gives the empty value a meaning.
    ///
    /// # Errors
    ///
    /// [`Config`](crate::ErrorKind::Config) for a misspelt name, and for two that disagree.
    pub fn from_env() -> Result<Self> {
        environment::parse(std::env::vars_os())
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

fn from_path(path: &Path, parse: fn(&str) -> Result<Config>) -> Result<Config> {
    let bytes = read_file(path).map_err(|cause| {
        invalid(format_args!(
            "cannot read {}: {cause}",
            redacted(&path.to_string_lossy())
        ))
    })?;
    parse(&encoding_rs::UTF_8.decode(&bytes).0).map_err(|error| error.context(path.display()))
}

/// Whether two partitioners differ only in what they do with null keys.
fn have_one_hash(a: &str, b: &str) -> bool {
    let hash = |text| match keys::PARTITIONER_CLASS.format.parse(text) {
        Some("murmur2") => Some("default"),
        Some("consistent") => Some("crc32"),
        other => other,
    };
    hash(a).is_some() && hash(a) == hash(b)
}

fn check_utf8(at_line: &str, name: &str, value: &str) -> Result<()> {
    if name.contains([char::REPLACEMENT_CHARACTER, '\0'])
        || value.contains(char::REPLACEMENT_CHARACTER)
    {
        return Err(invalid(format_args!(
            "{at_line} is not UTF-8. Save the file in that encoding"
        )));
    }
    Ok(())
}

impl Config {
    /// Adds a line of a file. As in Java, a repeated key overrides itself. Two spellings of one key
    /// come from two clients, and must agree.
    fn add_entry(&mut self, written: &str, value: &str) -> Result<()> {
        let spelling = written.trim().to_ascii_lowercase();
        let name = keys::canonical(&spelling);
        if !foreign::is_known(&name) {
            unknown::check_line(written.trim(), value)?;
            self.of_other_programs.insert(name.clone());
        }
        if name == keys::COMPRESSION_TYPE.name() && value.eq_ignore_ascii_case("inherit") {
            return Ok(());
        }
        if let Some(earlier) = self.values.get(&name)
            && let other = self.spelling(&name)
            && other != spelling
            && keys::find(&name).is_some_and(|key| !key.same(value, earlier))
            && !(name == keys::PARTITIONER_CLASS.name() && have_one_hash(value, earlier))
        {
            return Err(invalid(format_args!(
                "{spelling} and {other} are one setting, but have different values"
            )));
        }
        self.insert(&spelling, value.to_owned());
        Ok(())
    }
}
