//! The warnings that a test's clients log.

use std::{
    io,
    sync::{Arc, Mutex},
};

use tracing::{Dispatch, Level, subscriber::DefaultGuard};

use crate::runtime::lock;

/// Collects those of this thread, which on a paused clock runs every task.
pub(super) struct Warnings {
    text: Text,
    _default: DefaultGuard,
    /// With a single dispatcher, `tracing` lets the thread that first reaches an event decide for
    /// all whether it is on.
    _second: Dispatch,
}

#[derive(Clone, Default)]
struct Text(Arc<Mutex<Vec<u8>>>);

impl Warnings {
    pub(super) fn capture() -> Self {
        let (text, _second) = (
            Text::default(),
            Dispatch::new(tracing::subscriber::NoSubscriber::new()),
        );
        let writer = text.clone();
        let subscriber = tracing_subscriber::fmt()
            .with_max_level(Level::WARN)
            .with_writer(move || writer.clone());
        Self {
            text,
            _default: tracing::subscriber::set_default(subscriber.finish()),
            _second,
        }
    }

    /// How many have all of these words.
    pub(super) fn count(&self, words: &[&str]) -> usize {
        self.text()
            .lines()
            .filter(|line| words.iter().all(|word| line.contains(word)))
            .count()
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&lock(&self.text.0)).into_owned()
    }
}

impl Drop for Warnings {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}", self.text());
        }
    }
}

impl io::Write for Text {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        lock(&self.0).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
