//! A service as it runs in production: it starts while Kafka is down, serves `/metrics`, `/live`
//! and `/ready`, carries traces from its input to its output, and finishes its work on SIGTERM.
//!
//! Each job's value is the milliseconds that it takes. Any other value becomes a dead letter.
//!
//! ```sh
//! ottla -b localhost:9092 topics create jobs jobs-done jobs-dead
//! cargo run -p ottla-service -- client.properties jobs 127.0.0.1:8080
//! echo 250 | ottla -b localhost:9092 produce --topic jobs
//! curl 127.0.0.1:8080/metrics
//! ```

mod http;
mod traces;

use std::{env, io, time::Duration};

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use ottla::{BoxError, Config, OnFailure, OwnedRecord, Processor, Producer, Record, Verdict};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tracing_subscriber::{filter::LevelFilter, fmt, prelude::*};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, properties, topic, address] = &Vec::from_iter(env::args())[..] else {
        return Err("usage: ottla-service PROPERTIES_FILE TOPIC LISTEN_ADDRESS".into());
    };
    // To send the spans to a collector, put the exporter of `opentelemetry-otlp` here.
    let spans = SdkTracerProvider::builder()
        .with_batch_exporter(opentelemetry_stdout::SpanExporter::default())
        .build();
    tracing_subscriber::registry()
        .with(LevelFilter::INFO)
        .with(fmt::layer().with_writer(io::stderr))
        .with(tracing_opentelemetry::layer().with_tracer(spans.tracer("ottla-service")))
        .init();

    let config = Config::from_file(properties)?.trace_propagator(traces::W3cPropagator::new());
    let served = serve(&config, topic, TcpListener::bind(address).await?).await;
    spans.shutdown()?;
    served
}

async fn serve(config: &Config, topic: &str, listener: TcpListener) -> Result<(), BoxError> {
    let prometheus = http::install_recorder()?;
    // Neither `build` nor `wait_for_kafka` fails while Kafka is down. The service is live
    // meanwhile, and not ready.
    let producer = Producer::builder(config).build()?;
    let processor = Processor::new(config, format!("{topic}-workers"), [topic])
        .on_failure(OnFailure::DeadLetter(format!("{topic}-dead")))
        .wait_for_kafka();
    let routes = http::routes(http::Probes {
        prometheus,
        processor: processor.health_probe(),
        producer: producer.health_probe(),
    });
    let mut terminate = signal(SignalKind::terminate())?;
    tracing::info!(address = %listener.local_addr()?, "listening");

    let (results, output) = (producer.clone(), format!("{topic}-done"));
    let handler = move |job| work(job, results.clone(), output.clone());
    let work = async {
        let ran = processor
            .run_classified(handler, classify, terminate.recv())
            .await;
        ran.and(producer.close().await)
    };
    // The probes answer until the last call has ended and its offset is committed.
    tokio::select! {
        ran = work => Ok(ran?),
        served = axum::serve(listener, routes) => Ok(served?),
    }
}

async fn work(job: OwnedRecord, results: Producer, output: String) -> Result<(), BoxError> {
    let millis: u64 = job.value_as::<&str>()?.parse()?;
    tokio::time::sleep(Duration::from_millis(millis)).await;
    let result = Record::from_parts(job.key(), Some(b"done"));
    results.send(&output, result).await?.await?;
    Ok(())
}

fn classify(error: &BoxError) -> Verdict {
    match error.downcast_ref::<ottla::Error>() {
        Some(error) if error.kind() != ottla::ErrorKind::Serialization => Verdict::Outage,
        _ => Verdict::BadRecord,
    }
}
