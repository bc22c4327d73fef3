//! Stands in for Apache's VerifiableProducer: sends 0, 1, 2 and so on, and prints each outcome as
//! JSON.

mod verifiable;

use std::{num::NonZeroU64, path::PathBuf, pin::pin, time::Duration};

use clap::Parser;
use ottla::{BoxError, Delivery, Producer, Record};
use serde_json::json;
use tokio::{sync::mpsc, time::Instant};
use verifiable::{print, read_config, stop_signal};

/// Sends increasing integers to a topic, and prints whether each was acknowledged.
#[derive(Parser)]
#[command(allow_negative_numbers = true)]
struct Args {
    #[arg(long)]
    bootstrap_server: String,
    #[arg(long)]
    topic: String,
    /// Stop after this many; -1 for never.
    #[arg(long, default_value_t = -1)]
    max_messages: i64,
    /// Records per second; -1 for no limit.
    #[arg(long, default_value_t = -1)]
    throughput: i64,
    #[arg(long, default_value = "-1", value_parser = ["0", "1", "-1"])]
    acks: String,
    /// Goes before each value, with a dot.
    #[arg(long)]
    value_prefix: Option<i32>,
    /// Keys count from 0 up to this number, and start again.
    #[arg(long)]
    repeating_keys: Option<NonZeroU64>,
    /// A properties file. As in Apache's tool, it overrides the flags.
    #[arg(long, alias = "producer.config")]
    command_config: Option<PathBuf>,
}

struct Sent {
    key: Option<String>,
    value: String,
    delivery: ottla::Result<Delivery>,
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let args = Args::parse();
    let stop = stop_signal()?;
    let mut config = read_config(args.command_config.as_deref())?;
    for (key, value) in [
        ("bootstrap.servers", &*args.bootstrap_server),
        ("acks", &args.acks),
        ("retries", "0"),
    ] {
        if config.get(key).is_none() {
            config = config.set(key, value);
        }
    }
    let producer = Producer::builder(&config).build()?;

    print("startup_complete", json!({}));
    let start = Instant::now();
    let (outbox, inbox) = mpsc::channel(100_000);
    let sending = async {
        let sent = send_until(stop, &producer, &args, outbox).await;
        // A failure here belongs to some record, and is printed with it.
        let _ = producer.close().await;
        sent
    };
    let (sent, acked) = tokio::join!(sending, report(&args.topic, inbox));
    print("shutdown_complete", json!({}));
    let rate = acked as f64 / start.elapsed().as_secs_f64();
    print(
        "tool_data",
        json!({ "sent": sent, "acked": acked, "target_throughput": args.throughput, "avg_throughput": rate }),
    );
    Ok(())
}

async fn send_until(
    stop: impl Future,
    producer: &Producer,
    args: &Args,
    outbox: mpsc::Sender<Sent>,
) -> u64 {
    let (mut stop, start) = (pin!(stop), Instant::now());
    let count = u64::try_from(args.max_messages).unwrap_or(u64::MAX);
    for number in 0..count {
        let key = args.repeating_keys.map(|keys| (number % keys).to_string());
        let value = args
            .value_prefix
            .map_or_else(|| number.to_string(), |prefix| format!("{prefix}.{number}"));
        let send = async {
            match args.throughput {
                0 if number > 0 => std::future::pending().await,
                rate @ 1.. => {
                    tokio::time::sleep_until(
                        start + Duration::from_secs(number).div_f64(rate as f64),
                    )
                    .await
                }
                _ => {}
            }
            let record =
                Record::from_parts(key.as_deref().map(str::as_bytes), Some(value.as_bytes()));
            producer.send(&args.topic, record).await
        };
        let delivery = tokio::select! {
            biased;
            _ = &mut stop => return number,
            delivery = send => delivery,
        };
        outbox
            .send(Sent {
                key,
                value,
                delivery,
            })
            .await
            .expect("the report outlives the sends");
    }
    count
}

/// Prints every outcome, and counts the successes.
async fn report(topic: &str, mut inbox: mpsc::Receiver<Sent>) -> u64 {
    let mut acked = 0;
    while let Some(Sent {
        key,
        value,
        delivery,
    }) = inbox.recv().await
    {
        match async { delivery?.await }.await {
            Ok(written) => {
                acked += 1;
                let (partition, offset) = (written.partition(), written.offset().unwrap_or(-1));
                let fields = json!({ "key": key, "value": value, "topic": topic, "partition": partition, "offset": offset });
                print("producer_send_success", fields);
            }
            Err(error) => {
                let (kind, message) = (format!("{:?}", error.kind()), error.to_string());
                let fields = json!({ "key": key, "value": value, "topic": topic, "exception": kind, "message": message });
                print("producer_send_error", fields);
            }
        }
    }
    acked
}
