//! Times as a person writes them in arguments.

use jiff::{Span, SpanRelativeTo, Timestamp, civil::DateTime, tz::Offset};

use crate::Result;

pub fn date_time(text: &str) -> Result<Timestamp> {
    Ok(text
        .parse()
        .or_else(|_| Offset::UTC.to_timestamp(text.parse::<DateTime>()?))?)
}

pub fn time_ago(text: &str) -> Result<Timestamp> {
    let duration = text
        .parse::<Span>()?
        .to_duration(SpanRelativeTo::days_are_24_hours())?;
    Ok(Timestamp::now().checked_sub(duration.abs())?)
}
