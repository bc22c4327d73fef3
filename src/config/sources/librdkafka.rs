//! The files of kcat and other programs on librdkafka, which have no escapes.

use super::check_utf8;
use crate::{
    config::{Config, invalid, keys},
    error::Result,
};

/// librdkafka takes these with the prefix `topic.` too.
const TOPIC_KEYS: &str = "acks request.required.acks request.timeout.ms message.timeout.ms delivery.timeout.ms partitioner \
    compression.codec compression.type compression.level auto.commit.enable enable.auto.commit auto.commit.interval.ms \
    auto.offset.reset";

pub(super) fn parse(text: &str) -> Result<Config> {
    let mut config = Config::default();
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    for (index, line) in text.split(['\n', '\r']).enumerate() {
        let (line, at_line) = (line.trim(), format!("line {}", index + 1));
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let Some((name, value)) = line.split_once('=') else {
            check_utf8(&at_line, line, "")?;
            return Err(invalid(format_args!(
                "{at_line} is not key=value. In librdkafka's files a value cannot go on to the next line"
            )));
        };
        check_utf8(&at_line, name, value)?;
        let name = match name.trim().strip_prefix("topic.") {
            Some(rest) if TOPIC_KEYS.split_whitespace().any(|key| key == rest) => rest,
            _ => name,
        };
        config
            .add_entry(name, value.trim())
            .map_err(|error| error.context(&at_line))?;
    }
    // To Java this interval means "at every poll", and to librdkafka "never".
    if config.get(keys::AUTO_COMMIT_INTERVAL_MS.name()) == Some("0") {
        config.insert(keys::ENABLE_AUTO_COMMIT.name(), false.to_string());
    }
    Ok(config)
}
