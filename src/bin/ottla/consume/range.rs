//! The flags that say where `consume` starts and ends.

use clap::{ArgGroup, Args, value_parser};
use jiff::Timestamp;
use ottla::{Config, ReadFrom, ReadUntil};

use crate::{
    Result,
    time::{moment, time_ago},
};

#[derive(Args)]
#[command(
    next_help_heading = "Where to start and end",
    group(ArgGroup::new("start")),
    group(ArgGroup::new("end"))
)]
pub struct RangeArgs {
    /// Only these partitions
    #[arg(short, long, value_name = "N,...", value_delimiter = ',', value_parser = value_parser!(i32).range(0..))]
    partition: Vec<i32>,
    /// Start at the oldest record, where the group has no offset
    #[arg(long, group = "start")]
    pub from_beginning: bool,
    /// Start each partition at this offset, or if it is negative that far before the end
    #[arg(short, long, group = "start", allow_negative_numbers = true, value_parser = offset)]
    offset: Option<ReadFrom>,
    /// Start at the first record from this time on: 2026-03-01T12:00:00, or 90m ago
    #[arg(long, group = "start", value_name = "TIME", value_parser = moment)]
    since: Option<Timestamp>,
    /// Stop where the partitions end now
    #[arg(short, long)]
    pub exit_at_end: bool,
    /// Stop before this offset, or where the partitions end now
    #[arg(long, group = "end", value_name = "OFFSET", value_parser = value_parser!(i64).range(0..))]
    until_offset: Option<i64>,
    /// Stop before the first record from this time on, or where the partitions end now
    #[arg(long, group = "end", value_name = "TIME", value_parser = moment)]
    until: Option<Timestamp>,
}

impl RangeArgs {
    pub fn partitions(&self) -> &[i32] {
        &self.partition
    }

    /// Whether neither a start nor an end is given.
    pub fn is_tail(&self) -> bool {
        self.given_start().is_none() && self.end() == ReadUntil::Forever
    }

    pub fn start(&self, config: &Config) -> Result<ReadFrom> {
        if let Some(start) = self.given_start() {
            return Ok(start);
        }
        if self.until.is_some() || self.until_offset.is_some() {
            return Ok(ReadFrom::Beginning);
        }
        let reset = config.get("auto.offset.reset").unwrap_or_default();
        let reset = reset.trim().to_ascii_lowercase();
        Ok(match reset.strip_prefix("by_duration:") {
            Some(duration) => ReadFrom::Timestamp(time_ago(duration)?.as_millisecond().max(0)),
            None if matches!(&*reset, "earliest" | "smallest" | "beginning") => ReadFrom::Beginning,
            None => ReadFrom::End,
        })
    }

    pub fn end(&self) -> ReadUntil {
        match (self.until_offset, self.until) {
            (Some(offset), _) => ReadUntil::Offset(offset),
            (_, Some(time)) => ReadUntil::Timestamp(time.as_millisecond().max(0)),
            _ if self.exit_at_end => ReadUntil::Now,
            _ => ReadUntil::Forever,
        }
    }

    fn given_start(&self) -> Option<ReadFrom> {
        match self.since {
            Some(time) => Some(ReadFrom::Timestamp(time.as_millisecond().max(0))),
            None if self.from_beginning => Some(ReadFrom::Beginning),
            None => self.offset,
        }
    }
}

/// The words are those of kcat and of Apache's console consumer.
fn offset(text: &str) -> Result<ReadFrom> {
    Ok(match (text, text.parse::<i64>()) {
        ("beginning" | "earliest", _) => ReadFrom::Beginning,
        ("end" | "latest", _) => ReadFrom::End,
        (_, Ok(offset @ 0..)) => ReadFrom::Offset(offset),
        (_, Ok(back)) => ReadFrom::BeforeEnd(back.unsigned_abs()),
        (_, Err(_)) => return Err("expected a number, `beginning` or `end`".into()),
    })
}
