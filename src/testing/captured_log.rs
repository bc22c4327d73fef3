//! What a test's clients log.

use std::{
    io,
    sync::{Arc, LazyLock, Mutex},
};

use tracing::{
    Dispatch, Level,
    subscriber::{DefaultGuard, NoSubscriber},
};
use tracing_subscriber::fmt::format::FmtSpan;

use crate::runtime::lock;

/// Collects the lines of this thread, which on a paused clock runs every task.
pub(crate) struct CapturedLog {
    text: LogText,
    _default: DefaultGuard,
}

#[derive(Clone, Default)]
struct LogText(Arc<Mutex<Vec<u8>>>);

impl CapturedLog {
    pub(crate) fn warnings() -> Self {
        Self::up_to(Level::WARN)
    }

    /// Each span that closes gives a line too.
    pub(crate) fn up_to(level: Level) -> Self {
        // With a single dispatcher, `tracing` lets the thread that first reaches an event decide
        // for all whether it is on.
        static SECOND: LazyLock<Dispatch> = LazyLock::new(|| Dispatch::new(NoSubscriber::new()));
        LazyLock::force(&SECOND);
        let text = LogText::default();
        let writer = text.clone();
        let subscriber = tracing_subscriber::fmt()
            .with_max_level(level)
            .with_span_events(FmtSpan::CLOSE)
            .with_writer(move || writer.clone());
        Self {
            text,
            _default: tracing::subscriber::set_default(subscriber.finish()),
        }
    }

    pub(crate) fn containing(&self, text: &str) -> Vec<String> {
        self.lines_with(&[text])
    }

    /// How many lines have all of these words.
    pub(crate) fn count(&self, words: &[&str]) -> usize {
        self.lines_with(words).len()
    }

    pub(crate) fn lines_with(&self, words: &[&str]) -> Vec<String> {
        let text = String::from_utf8_lossy(&lock(&self.text.0)).into_owned();
        text.lines()
            .filter(|line| words.iter().all(|word| line.contains(word)))
            .map(String::from)
            .collect()
    }

    pub(crate) fn clear(&self) {
        lock(&self.text.0).clear();
    }
}

impl Drop for CapturedLog {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}", self.lines_with(&[]).join("\n"));
        }
    }
}

impl io::Write for LogText {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        lock(&self.0).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
