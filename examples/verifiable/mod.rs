//! What the verifiable tools share.

use std::{io, path::Path, time::SystemTime};

use ottla::Config;
use serde::Serialize;
use serde_json::Value;
use tokio::signal::unix::{SignalKind, signal};

/// Prints one event as a line of JSON.
pub fn print(name: &str, fields: Value) {
    #[derive(Serialize)]
    struct Event<'a> {
        timestamp: u128,
        name: &'a str,
        #[serde(flatten)]
        fields: Value,
    }
    let timestamp = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_millis();
    println!(
        "{}",
        serde_json::to_string(&Event {
            timestamp,
            name,
            fields
        })
        .expect("fields are an object")
    );
}

pub fn read_config(file: Option<&Path>) -> ottla::Result<Config> {
    file.map_or_else(|| Ok(Config::default()), Config::from_file)
}

/// Ends at SIGTERM or SIGINT. The handlers are in place as soon as this returns.
pub fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
