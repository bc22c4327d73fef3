//! Standard output and error: tables, JSON, progress, and keeping others' text from steering a
//! terminal.

use std::{
    fmt::{Display, Write as _},
    io::{self, IsTerminal, Write as _},
    time::Duration,
};

use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressStyle};
use ottla::admin::Outcomes;
use serde_json::Value;
use tokio::io::AsyncWriteExt;

use crate::{Result, arguments::ExecuteArgs};

/// The reader has had enough, as `head` does.
#[derive(Debug, thiserror::Error)]
#[error("standard output was closed")]
pub struct PipeClosed;

/// Collects output until `flush`, which waits without holding up heartbeats or signals.
pub struct Printer {
    pub json: bool,
    pub is_terminal: bool,
    pending: Vec<u8>,
    stdout: tokio::io::Stdout,
    failures: usize,
}

impl Printer {
    pub fn new(json: bool) -> Self {
        let is_terminal = io::stdout().is_terminal();
        Self {
            json,
            is_terminal,
            pending: Vec::new(),
            stdout: tokio::io::stdout(),
            failures: 0,
        }
    }

    /// A record's bytes: exact in a pipe, and escaped on a terminal.
    pub fn bytes(&mut self, bytes: &[u8]) {
        if self.is_terminal {
            self.pending.extend(escaped(bytes).bytes());
        } else {
            self.pending.extend_from_slice(bytes);
        }
    }

    pub fn line(&mut self, text: impl Display) {
        self.pending
            .extend(escaped(text.to_string()).bytes().chain([b'\n']));
    }

    pub fn json_line(&mut self, value: &Value) {
        self.pending.extend(json_text(value).bytes().chain([b'\n']));
    }

    /// An empty cell shows as `-`, so that every row has as many words as the header.
    pub fn table(&mut self, header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) {
        let cell = |text: String| {
            if text.is_empty() {
                "-".to_owned()
            } else {
                escaped(text)
            }
        };
        let mut table = Table::new();
        table.load_style(presets::NOTHING).set_header(header);
        table.add_rows(rows.into_iter().map(|row| row.into_iter().map(cell)));
        for column in table.column_iter_mut() {
            column.set_padding((0, 2));
        }
        self.pending.extend(table.trim_fmt().bytes().chain([b'\n']));
    }

    /// One set of rows, as a JSON array or as a table of the fields that `header` names
    /// (`NEW-OFFSET`: `new_offset`).
    pub fn rows(&mut self, header: &[&str], rows: Vec<Value>) {
        if self.json {
            return self.json_line(&rows.into());
        }
        let keys: Vec<_> = header
            .iter()
            .map(|title| title.to_lowercase().replace('-', "_"))
            .collect();
        self.table(
            header,
            rows.iter()
                .map(|row| keys.iter().map(|key| plain(&row[key])).collect()),
        );
    }

    /// The rows of a change that was made, or that a dry run would make. `purpose` completes
    /// "to ..., add --execute".
    pub fn changes(
        &mut self,
        header: &[&str],
        mut rows: Vec<Value>,
        mode: &ExecuteArgs,
        purpose: &str,
    ) {
        if !mode.execute && !rows.is_empty() {
            complain(&format_args!(
                "this is a dry run; to {purpose}, add --execute"
            ));
        }
        for row in &mut rows {
            row["executed"] = mode.execute.into();
        }
        self.rows(header, rows);
    }

    /// For output that is safe as it is.
    pub fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.pending
    }

    pub fn clear_screen(&mut self) {
        self.pending.extend_from_slice(b"\x1b[H\x1b[2J");
    }

    /// Reports an item's failure at once, and lets the command go on with its other items.
    pub fn fail(&mut self, cause: &impl Display) {
        self.failures += 1;
        complain(cause);
    }

    pub fn or_report<T>(&mut self, outcome: ottla::Result<T>) -> Option<T> {
        outcome.inspect_err(|error| self.fail(error)).ok()
    }

    /// The items that succeeded with their values, in order. The others are reported.
    pub fn successes<K, V>(&mut self, outcomes: Outcomes<K, V>) -> Vec<(K, V)> {
        outcomes
            .into_iter()
            .filter_map(|(item, outcome)| Some((item, self.or_report(outcome)?)))
            .collect()
    }

    /// As [`successes`](Self::successes), without the values.
    pub fn succeeded<K, V>(&mut self, outcomes: Outcomes<K, V>) -> Vec<K> {
        let successes = self.successes(outcomes);
        successes.into_iter().map(|(item, _)| item).collect()
    }

    pub async fn flush(&mut self) -> Result {
        let written = async {
            self.stdout.write_all(&self.pending).await?;
            self.stdout.flush().await
        };
        match written.await {
            Ok(()) => self.pending.clear(),
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                return Err(PipeClosed.into());
            }
            Err(error) => return Err(format!("cannot write to standard output: {error}").into()),
        }
        Ok(())
    }

    /// On a terminal the output would run into the line of `progress`.
    pub async fn flush_beside(&mut self, progress: &ProgressBar) -> Result {
        if self.pending.is_empty() {
            return Ok(());
        }
        if !self.is_terminal || progress.is_hidden() {
            return self.flush().await;
        }
        progress.suspend(|| io::stdout().write_all(&self.pending))?;
        self.pending.clear();
        Ok(())
    }

    /// Flushes, and fails if any item did.
    pub async fn finish(&mut self) -> Result {
        let flushed = self.flush().await;
        match self.failures {
            0 => flushed,
            1 => Err("1 item failed".into()),
            count => Err(format!("{count} items failed").into()),
        }
    }
}

/// Writes to standard error, which may be closed too.
pub fn complain(message: &impl Display) {
    // The alternate form of an `ottla::Error` has every cause.
    let lines: Vec<_> = format!("{message:#}").split('\n').map(escaped).collect();
    let _ = writeln!(io::stderr(), "ottla: {}", lines.join("\n  "));
}

/// A count of records on standard error, if that is a terminal and the count is `wanted`.
pub fn progress(verb: &'static str, wanted: bool) -> ProgressBar {
    if !wanted {
        return ProgressBar::hidden();
    }
    spinning("{spinner} {msg} {human_pos} records in {elapsed} ({per_sec:0})").with_message(verb)
}

/// Shows on standard error, if that is a terminal, that the command is still at work.
pub fn spinner(message: String) -> ProgressBar {
    spinning("{spinner} {msg} ({elapsed})").with_message(message)
}

fn spinning(template: &str) -> ProgressBar {
    if !io::stderr().is_terminal() {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = ProgressBar::new_spinner().with_style(style);
    bar.enable_steady_tick(Duration::from_millis(200));
    bar
}

/// A JSON value as a table shows it.
pub fn plain(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

/// JSON escapes only the first 32 control characters, and terminals obey others too.
pub fn json_text(value: &Value) -> String {
    let mut text = String::new();
    for c in value.to_string().chars() {
        let _ = if steers(c) {
            write!(text, "\\u{:04x}", c as u32)
        } else {
            text.write_char(c)
        };
    }
    text
}

fn escaped(bytes: impl AsRef<[u8]>) -> String {
    let mut text = String::new();
    for chunk in bytes.as_ref().utf8_chunks() {
        for c in chunk.valid().chars() {
            if steers(c) {
                text.extend(c.escape_default());
            } else {
                text.push(c);
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// Control characters, and those that break a line or turn the direction of the text after them.
fn steers(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}
