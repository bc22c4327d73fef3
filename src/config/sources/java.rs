//! Java's properties files, and the settings that Java's client writes to its log.

use java_properties::{LineContent, PropertiesIter};

use super::check_utf8;
use crate::{
    config::{Config, foreign, invalid, keys, redact::redacted_name, unknown},
    error::Result,
};

pub(super) fn parse(text: &str) -> Result<Config> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let raw_lines: Vec<_> = text.lines().collect();
    let mut config = Config::default();
    let mut is_dump = false;
    let mut follows_open_jaas = false;
    for line in PropertiesIter::new_with_encoding(text.as_bytes(), encoding_rs::UTF_8) {
        let line =
            line.map_err(|cause| invalid(format_args!("{cause}. Write a backslash as two")))?;
        let number = line.line_number();
        let at_line = format!("line {number}");
        let LineContent::KVPair(name, value) = line.consume_content() else {
            continue;
        };
        // A backslash at the very end of the file comes out as a NUL.
        let value = value.trim_end_matches('\0').trim();
        check_utf8(&at_line, &name, value)?;
        if value == "null" || frames_a_dump(&name, value) {
            is_dump = true;
            continue;
        }
        let from_here = raw_lines
            .get(number.saturating_sub(1)..)
            .unwrap_or_default();
        let key = keys::canonical(&name);
        // The rest of a value that has lost its backslash is no key of another program.
        if !foreign::is_known(&key) {
            if follows_open_jaas {
                return Err(invalid(unknown::PART_OF_JAAS).context(&at_line));
            }
            if !from_here.first().is_some_and(|line| has_separator(line)) {
                return Err(invalid(unknown::describe(&key)).context(&at_line));
            }
        }
        follows_open_jaas =
            key == keys::SASL_JAAS_CONFIG.name() && !value.is_empty() && !value.ends_with(';');
        config
            .add_entry(&name, value)
            .map_err(|error| error.context(&at_line))?;
        if loses_a_backslash(&key, from_here) {
            config.reader_warnings.push(format!(
                "{at_line}: a backslash in {} was read as Java's escape, which changed the value. \
                 Write it twice, or read a file of librdkafka's with -F or `Config::from_librdkafka_file`",
                redacted_name(&name)
            ));
        }
    }
    if is_dump {
        // A dump lists every key, and some settings refuse others that were chosen on purpose.
        config.values.retain(|name, value| {
            keys::find(name).is_none_or(|key| !key.same(value, key.definition().default))
        });
    }
    Ok(config)
}

/// Java also takes a space between a key and its value, which nobody writes on purpose.
fn has_separator(line: &str) -> bool {
    line.split_once(['=', ':'])
        .is_some_and(|(key, _)| !key.trim().contains(char::is_whitespace))
}

/// The log lines around a dump: `... INFO ProducerConfig values:` and
/// `(org.apache.kafka...ProducerConfig)`.
fn frames_a_dump(name: &str, value: &str) -> bool {
    name.starts_with("(org.apache.kafka.")
        || format!("{name} {value}")
            .trim_end_matches(':')
            .ends_with("Config values")
}

/// Whether the entry that starts `lines` has an escape that its author is unlikely to have meant.
fn loses_a_backslash(name: &str, lines: &[&str]) -> bool {
    if keys::find(name).is_none() {
        return false;
    }
    let meant = if [keys::SASL_USERNAME.name(), keys::SASL_PASSWORD.name()].contains(&name) {
        // Only librdkafka has these keys, so the file is likely one without escapes.
        "\\"
    } else if name == keys::SASL_JAAS_CONFIG.name() {
        "\\u:=#! \"'"
    } else if lines
        .first()
        .is_some_and(|line| line.contains("-----BEGIN"))
    {
        "\\u:=#! nr"
    } else {
        "\\u:=#! "
    };
    for line in lines {
        let mut chars = line.chars();
        let mut is_continued = false;
        while chars.any(|c| c == '\\') {
            match chars.next() {
                None => is_continued = true,
                Some(escaped) if meant.contains(escaped) => {}
                Some(_) => return true,
            }
        }
        if !is_continued {
            break;
        }
    }
    false
}
