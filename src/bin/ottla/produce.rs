//! `ottla produce`.

use std::io::IsTerminal;

use clap::{Args, builder::NonEmptyStringValueParser};
use indicatif::ProgressBar;
use ottla::{Config, Metric, Producer, Record, registry::Encoder};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use crate::{
    Result,
    interrupt::{Interrupt, Interrupted},
    output::{self, Printer},
    schemas::{self, EncodeArgs},
};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const DEFAULT_MAX_REQUEST_SIZE: u64 = 1 << 20;

#[derive(Args)]
pub struct ProduceArgs {
    /// The topic to write to
    #[arg(short, long)]
    topic: String,
    /// Split each line into a key and a value, where this text first occurs
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    key_separator: Option<String>,
    /// Keep a carriage return at the end of a line, and a byte order mark at the start of the input
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    encoding: EncodeArgs,
}

impl ProduceArgs {
    pub async fn run(self, config: &Config, out: &mut Printer, interrupt: &Interrupt) -> Result {
        let encoder = self.encoding.encoder(config)?;
        let producer = interrupt
            .cancels(Producer::builder(config).connect())
            .await??;
        let limit = config
            .get("max.request.size")
            .and_then(|size| size.trim().parse().ok());
        let progress = output::progress("Read", !std::io::stdin().is_terminal());
        let sent = self
            .send_lines(
                &producer,
                encoder.as_ref(),
                limit.unwrap_or(DEFAULT_MAX_REQUEST_SIZE),
                &progress,
                interrupt,
            )
            .await;
        // Whatever stopped the input, the lines before it are still written.
        let closed = producer.close().await;
        progress.finish_and_clear();

        let written = producer.metrics().get(Metric::RecordsWritten);
        let outcome = match (sent, closed) {
            (Err(first), Err(second)) if !first.is::<Interrupted>() => {
                Err(format!("{first}\n{second}").into())
            }
            (_, Err(error)) => Err(error.into()),
            (sent, Ok(())) => sent,
        };
        if outcome.is_err() || !progress.is_hidden() {
            output::complain(&format_args!(
                "{written} records were written to {}",
                self.topic
            ));
        }
        if out.json {
            out.json_line(&json!({ "topic": self.topic, "written": written }));
        }
        outcome.and(out.flush().await)
    }

    async fn send_lines(
        &self,
        producer: &Producer,
        encoder: Option<&Encoder>,
        limit: u64,
        progress: &ProgressBar,
        interrupt: &Interrupt,
    ) -> Result {
        let mut input = BufReader::with_capacity(256 << 10, tokio::io::stdin());
        let mut line = Vec::new();
        for number in 1u64.. {
            let is_buffered = input.buffer().contains(&b'\n');
            // Once for each buffer of input is often enough. `close` tells what failed.
            if !is_buffered {
                progress.set_position(number - 1);
                if producer.metrics().get(Metric::RecordsFailed) > 0 {
                    return Err(
                        format!("stopped before line {number}, because a record failed").into(),
                    );
                }
            }
            line.clear();
            let mut limited = (&mut input).take(limit.saturating_add(1));
            let read = limited.read_until(b'\n', &mut line);
            // A signal stops only the reading of more: lines already taken from a pipe cannot be
            // put back.
            let read = if is_buffered {
                read.await
            } else {
                interrupt.cancels(read).await?
            };
            if read.map_err(|error| format!("cannot read standard input: {error}"))? as u64 > limit
            {
                return Err(format!(
                    "line {number} is longer than max.request.size, {limit} bytes"
                )
                .into());
            }
            if number == 1 && !self.raw && line.starts_with(BYTE_ORDER_MARK) {
                line.drain(..BYTE_ORDER_MARK.len());
            }
            if line.is_empty() {
                break;
            }
            if encoder.is_some() && line.trim_ascii().is_empty() {
                continue;
            }
            let (key, value) = self
                .split(&line)
                .ok_or_else(|| format!("line {number} has no key separator"))?;
            let encoded;
            let record = match encoder {
                Some(encoder) => {
                    let outcome = schemas::encode(encoder, &self.topic, value).await;
                    encoded = outcome.map_err(|error| format!("line {number}: {error:#}"))?;
                    Record::from_parts(key, encoded.as_deref())
                }
                None => Record::from_parts(key, Some(value)),
            };
            drop(
                producer
                    .send(&self.topic, record)
                    .await
                    .map_err(|error| format!("line {number}: {error:#}"))?,
            );
        }
        Ok(())
    }

    /// The key and the value.
    fn split<'a>(&self, line: &'a [u8]) -> Option<(Option<&'a [u8]>, &'a [u8])> {
        let mut line = line.strip_suffix(b"\n").unwrap_or(line);
        if !self.raw {
            line = line.strip_suffix(b"\r").unwrap_or(line);
        }
        let Some(separator) = &self.key_separator else {
            return Some((None, line));
        };
        let at = line
            .windows(separator.len())
            .position(|window| window == separator.as_bytes())?;
        Some((Some(&line[..at]), &line[at + separator.len()..]))
    }
}
