//! Copies payments into PostgreSQL, through outages of the database and past bad records.
//!
//! ```sh
//! psql shop -c 'CREATE TABLE payments (id text PRIMARY KEY, account text, cents bigint CHECK (cents > 0))'
//! ottla -b localhost:9092 topics create payments payments-dead
//! echo 'ann:p-1 250' | ottla -b localhost:9092 produce --topic payments --key-separator :
//! cargo run --example postgres_sink -- client.properties 'host=localhost dbname=shop' payments
//! ```

use std::{env, time::Duration};

use anyhow::{Context, bail};
use deadpool_postgres::{
    Manager, Pool, PoolError,
    tokio_postgres::{self, NoTls},
};
use ottla::{Config, Drain, OnFailure, Order, OwnedRecord, Processor, Verdict};
use tokio::signal::unix::{SignalKind, signal};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .init();
    let [_, properties, database, topic] = &Vec::from_iter(env::args())[..] else {
        bail!("usage: postgres_sink PROPERTIES_FILE DATABASE TOPIC");
    };
    let pool = Pool::builder(Manager::new(database.parse()?, NoTls)).max_size(16);
    let mut terminate = signal(SignalKind::terminate())?;
    let config = Config::from_file(properties)?;
    Ok(sink(&config, pool.build()?, topic, terminate.recv()).await?)
}

async fn sink(config: &Config, pool: Pool, topic: &str, stop: impl Future) -> ottla::Result<()> {
    Processor::new(config, format!("{topic}-sink"), [topic])
        .concurrency(16)
        .order(Order::Key)
        .drain(Drain::RunningCalls)
        .on_failure(OnFailure::DeadLetter(format!("{topic}-dead")))
        .wait_for_kafka()
        .run_classified(move |record| save(pool.clone(), record), classify, stop)
        .await
}

async fn save(pool: Pool, record: OwnedRecord) -> anyhow::Result<()> {
    let account: &str = record.key_as()?;
    let (id, cents) = record
        .value_as::<&str>()?
        .split_once(' ')
        .context("no amount")?;
    let cents: i64 = cents.parse().context("the amount is no number")?;
    let insert = async {
        // A record can come twice after a crash.
        let sql = "INSERT INTO payments VALUES ($1, $2, $3) ON CONFLICT DO NOTHING";
        anyhow::Ok(
            pool.get()
                .await?
                .execute(sql, &[&id, &account, &cents])
                .await?,
        )
    };
    tokio::time::timeout(Duration::from_secs(10), insert).await??;
    Ok(())
}

fn classify(error: &anyhow::Error) -> Verdict {
    if let Some(error) = error.downcast_ref::<tokio_postgres::Error>() {
        // By the class of the SQLSTATE: bad data, a constraint or a size; then a deadlock.
        return match error.code().map(|state| &state.code()[..2]) {
            Some("22" | "23" | "54") => Verdict::BadRecord,
            Some("40") => Verdict::Retry,
            _ => Verdict::Outage,
        };
    }
    if error.is::<PoolError>() || error.is::<tokio::time::error::Elapsed>() {
        Verdict::Outage
    } else {
        Verdict::BadRecord
    }
}
