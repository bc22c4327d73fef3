//! Times as a person writes and reads them.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo, Timestamp, civil::DateTime, tz::Offset};

use crate::Result;

/// Milliseconds since the Unix epoch have had this many digits since 2001.
const DIGITS_OF_A_TIMESTAMP: usize = 13;

pub fn date_time(text: &str) -> Result<Timestamp> {
    Ok(text
        .parse()
        .or_else(|_| Offset::UTC.to_timestamp(text.parse::<DateTime>()?))?)
}

pub fn time_ago(text: &str) -> Result<Timestamp> {
    Ok(Timestamp::now().checked_sub(duration(text)?)?)
}

pub fn duration(text: &str) -> Result<Duration> {
    let span: Span = text.parse()?;
    Ok(span
        .to_duration(SpanRelativeTo::days_are_24_hours())?
        .unsigned_abs())
}

/// A date and time, a duration that counts back from now, or a record's timestamp.
pub fn moment(text: &str) -> Result<Timestamp> {
    if text.len() == DIGITS_OF_A_TIMESTAMP
        && let Ok(milliseconds) = text.parse()
    {
        return Ok(Timestamp::from_millisecond(milliseconds)?);
    }
    date_time(text).or_else(|_| time_ago(text)).map_err(|_| {
        "expected a time such as 2026-03-01T12:00:00, a duration such as 90m, or 13 digits of \
         milliseconds since the Unix epoch"
            .into()
    })
}

/// A record's timestamp in UTC, unless it is beyond the calendar.
pub fn shown_time(milliseconds: i64) -> Option<String> {
    let time = Timestamp::from_millisecond(milliseconds).ok()?;
    Some(format!("{time:.3}"))
}
