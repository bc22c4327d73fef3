//! `ottla produce`.

mod json;
mod line;

use std::io::IsTerminal;

use clap::{Args, ValueEnum, builder::NonEmptyStringValueParser, value_parser};
use indicatif::ProgressBar;
use ottla::{Config, Metric, Producer, registry::Encoder};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use self::line::LineSender;
use crate::{
    Result,
    arguments::{HeaderArg, TopicArg, header},
    interrupt::{Interrupt, Interrupted},
    output::{self, Printer},
    schemas::EncodeArgs,
};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const DEFAULT_MAX_REQUEST_SIZE: u64 = 1 << 20;
/// JSON writes a control character as `\u0000`.
const JSON_BYTES_PER_BYTE: u64 = 6;

#[derive(Args)]
pub struct ProduceArgs {
    #[command(flatten)]
    topic: TopicArg,
    /// What a line is
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    input: Input,
    /// Split each line into a key and a value, where this text first occurs
    #[arg(short = 'K', long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    key_separator: Option<String>,
    /// Give every record this key
    #[arg(short, long, conflicts_with = "key_separator")]
    key: Option<String>,
    /// Each line is a key, and is written with a null value
    #[arg(long, conflicts_with_all = ["key", "key_separator", "null_marker"])]
    tombstones: bool,
    /// Write a key or a value that is exactly this text as null
    #[arg(long, value_name = "TEXT")]
    null_marker: Option<String>,
    /// Give every record this header; without a value, a null one
    #[arg(short = 'H', long, value_name = "KEY[=VALUE]", value_parser = header)]
    header: Vec<HeaderArg>,
    /// Write every record to this partition
    #[arg(short, long, value_name = "N", value_parser = value_parser!(i32).range(0..))]
    partition: Option<i32>,
    /// Choose each record's partition by its key, and not as its JSON says
    #[arg(long, conflicts_with = "partition")]
    repartition: bool,
    /// Keep a carriage return at the end of a line, and a byte order mark at the start of the input
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    encoding: EncodeArgs,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Input {
    /// A value, or a key and a value
    Text,
    /// A whole record, as `consume --json` prints it
    Json,
}

impl ProduceArgs {
    pub async fn run(self, config: &Config, out: &mut Printer, interrupt: &Interrupt) -> Result {
        let splits_text =
            self.key_separator.is_some() || self.key.is_some() || self.null_marker.is_some();
        if self.reads_json() && (splits_text || self.tombstones) {
            return Err("with --input json each line has its own key and value".into());
        }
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
                encoder,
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
                self.topic.name()
            ));
        }
        if out.json {
            out.json_line(&json!({ "topic": self.topic.name(), "written": written }));
        }
        outcome.and(out.flush().await)
    }

    async fn send_lines(
        &self,
        producer: &Producer,
        encoder: Option<Encoder>,
        max_request_size: u64,
        progress: &ProgressBar,
        interrupt: &Interrupt,
    ) -> Result {
        let mut input = BufReader::with_capacity(256 << 10, tokio::io::stdin());
        let mut sender = LineSender::new(self, producer, encoder);
        let (limit, limit_name) = match self.input {
            Input::Text => (max_request_size, "max.request.size"),
            Input::Json => (
                max_request_size.saturating_mul(JSON_BYTES_PER_BYTE),
                "six times max.request.size",
            ),
        };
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
                return Err(
                    format!("line {number} is longer than {limit_name}, {limit} bytes").into(),
                );
            }
            if number == 1 && !self.raw && line.starts_with(BYTE_ORDER_MARK) {
                line.drain(..BYTE_ORDER_MARK.len());
            }
            if line.is_empty() {
                break;
            }
            sender.send(&line, number).await?;
        }
        Ok(())
    }

    fn reads_json(&self) -> bool {
        self.input == Input::Json
    }
}
