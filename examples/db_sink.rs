//! Inserts a row into SQLite for each record, with order kept per key, and drains on SIGTERM or
//! Ctrl-C.
//!
//! The table has no unique key, so a duplicate would show. Run several on one file, and restart
//! them as you like.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use clap::Parser;
use ottla::{BoxError, Config, Order, OwnedRecord, Processor};
use rusqlite::{Connection, params, types::Value};
use tokio::signal::unix::{SignalKind, signal};

/// Copies a topic into the SQLite table `records`.
#[derive(Parser)]
struct Args {
    #[arg(long)]
    bootstrap_server: String,
    #[arg(long)]
    topic: String,
    #[arg(long)]
    group: String,
    #[arg(long, value_name = "FILE")]
    db: PathBuf,
    /// The most inserts under way at once.
    #[arg(long, default_value_t = 16)]
    concurrency: usize,
    /// Wait this long before each insert, as a slow database would.
    #[arg(long, default_value_t = 0)]
    delay_ms: u64,
    /// A consumer setting. May be repeated.
    #[arg(short = 'X', value_name = "KEY=VALUE")]
    settings: Vec<String>,
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let args = Args::parse();
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::WARN)
        .with_writer(std::io::stderr)
        .init();
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let shutdown = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };

    let mut config = Config::new(&args.bootstrap_server).set("auto.offset.reset", "earliest");
    for setting in &args.settings {
        let (key, value) = setting.split_once('=').ok_or("-X takes KEY=VALUE")?;
        config = config.set(key, value);
    }

    let db = Arc::new(Mutex::new(open(&args.db)?));
    let delay = Duration::from_millis(args.delay_ms);
    let handler = move |record: OwnedRecord| {
        let db = db.clone();
        async move {
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            // SQLite blocks, and a handler must not.
            tokio::task::spawn_blocking(move || insert(&db, &record)).await?
        }
    };
    let processor = Processor::new(&config, args.group, [args.topic])
        .concurrency(args.concurrency)
        .order(Order::Key);
    Ok(processor.run(handler, shutdown).await?)
}

fn open(file: &std::path::Path) -> rusqlite::Result<Connection> {
    let db = Connection::open(file)?;
    db.busy_timeout(Duration::from_secs(60))?;
    // SQLite does not wait for the lock that this takes, so of processes that start together some
    // are refused. The mode belongs to the file, and one success serves them all.
    match db.pragma_update(None, "journal_mode", "WAL") {
        Err(error) if error.sqlite_error_code() != Some(rusqlite::ErrorCode::DatabaseBusy) => {
            return Err(error);
        }
        _ => {}
    }
    db.execute(r#"CREATE TABLE IF NOT EXISTS records (topic TEXT, "partition" INTEGER, "offset" INTEGER, value)"#, [])?;
    Ok(db)
}

fn insert(db: &Mutex<Connection>, record: &OwnedRecord) -> Result<(), BoxError> {
    let value = record.value().map_or(Value::Null, |bytes| {
        String::from_utf8(bytes.into())
            .map_or_else(|binary| Value::Blob(binary.into_bytes()), Value::Text)
    });
    let db = db.lock().map_err(|_| "an earlier insert panicked")?;
    let mut statement = db.prepare_cached("INSERT INTO records VALUES (?, ?, ?, ?)")?;
    statement.execute(params![
        record.topic(),
        record.partition(),
        record.offset(),
        value
    ])?;
    Ok(())
}
