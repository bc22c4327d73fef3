//! How `consume` prints a record.

use clap::Args;
use ottla::{Config, ConsumerRecord, admin::OFFSETS_TOPIC};

use super::{
    format::{Format, Shown},
    json,
};
use crate::{
    Result,
    interrupt::Interrupt,
    output::{Printer, json_text},
    records::OffsetsRecordFields,
    schemas::{DecodeArgs, DecodedParts, RecordDecoder},
};

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct ShowArgs {
    /// Print this for each record: %k key, %s value, %h headers, %t topic, %p partition, %o offset,
    /// %T timestamp, %d date and time, %K and %S lengths, and \n, \t or \xNN
    #[arg(short, long, value_parser = Format::parse)]
    format: Option<Format>,
    /// Print each record's key and this text before its value
    #[arg(short = 'K', long, value_name = "TEXT", conflicts_with = "format")]
    key_separator: Option<String>,
    /// Print this for a null key or value, and not nothing
    #[arg(long, value_name = "TEXT")]
    null_marker: Option<String>,
    #[command(flatten)]
    decoding: DecodeArgs,
}

pub struct RecordPrinter {
    decoder: RecordDecoder,
    /// `None` for JSON.
    format: Option<Format>,
    null_marker: String,
    count: u64,
    limit: u64,
}

impl ShowArgs {
    pub fn printer(
        &self,
        config: &Config,
        limit: Option<u64>,
        out: &Printer,
    ) -> Result<RecordPrinter> {
        let format = match (&self.format, &self.key_separator) {
            (None, None) if out.json && self.null_marker.is_none() => None,
            _ if out.json => {
                return Err(
                    "--json prints every part of a record, and takes no other format".into(),
                );
            }
            (Some(format), _) => Some(format.clone()),
            (None, separator) => Some(Format::line(separator.as_deref())),
        };
        Ok(RecordPrinter {
            decoder: self.decoding.decoder(config)?,
            format,
            null_marker: self.null_marker.clone().unwrap_or_default(),
            count: 0,
            limit: limit.unwrap_or(u64::MAX),
        })
    }
}

impl RecordPrinter {
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn has_had_enough(&self) -> bool {
        self.count >= self.limit
    }

    /// It prints nothing if it fails. A signal ends only a wait for the registry.
    pub async fn print(
        &mut self,
        record: &ConsumerRecord<'_>,
        out: &mut Printer,
        interrupt: &Interrupt,
    ) -> Result {
        let mut parts = DecodedParts::default();
        if self.decoder.is_used() {
            parts = tokio::select! {
                biased;
                parts = self.decoder.decode(record) => parts?,
                signalled = interrupt.cancels(std::future::pending()) => signalled?,
            };
        }
        let fields = (record.topic() == OFFSETS_TOPIC)
            .then(|| OffsetsRecordFields::new(record.key(), record.value()));
        self.count += 1;
        let Some(format) = &self.format else {
            json::write_record(record, parts, fields, out.buffer());
            return Ok(());
        };
        let key = parts.key.as_ref().map(json_text);
        let value = match parts.value {
            Some(value) => Some(json_text(&value)),
            None => fields.map(OffsetsRecordFields::into_line),
        };
        let shown = Shown {
            key: key.as_deref().map(str::as_bytes).or(record.key()),
            value: value.as_deref().map(str::as_bytes).or(record.value()),
            null_marker: &self.null_marker,
        };
        format.write(record, &shown, out);
        Ok(())
    }
}
