//! `/metrics`, `/live` and `/ready`.

use std::time::Duration;

use axum::{Router, extract::State, http::StatusCode, routing::get};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use metrics_util::MetricKindMask;
use ottla::{BoxError, ClientProbe, HealthProbe};

/// In seconds. They reach from a request on a fast network to a record's age under a backlog.
const BUCKETS: [f64; 17] = [
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0,
    300.0, 3600.0,
];

#[derive(Clone)]
pub struct Probes {
    pub prometheus: PrometheusHandle,
    pub processor: HealthProbe,
    pub producer: ClientProbe,
}

/// Call it before building a client.
pub fn install_recorder() -> Result<PrometheusHandle, BoxError> {
    let prometheus = PrometheusBuilder::new()
        .set_buckets(&BUCKETS)?
        // This ends the series of a partition that has gone to another member.
        .idle_timeout(MetricKindMask::GAUGE, Some(Duration::from_secs(60)))
        .install_recorder()?;
    // The exporter keeps every sample of a histogram until this is called, or it is scraped.
    let upkeep = prometheus.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });
    Ok(prometheus)
}

pub fn routes(probes: Probes) -> Router {
    Router::new()
        .route("/metrics", get(metrics))
        .route("/live", get(live))
        .route("/ready", get(ready))
        .with_state(probes)
}

async fn metrics(State(probes): State<Probes>) -> String {
    probes.prometheus.render()
}

async fn live(State(probes): State<Probes>) -> (StatusCode, String) {
    let (processor, producer) = (probes.processor.health(), probes.producer.health());
    let status = status_of(processor.is_live() && producer.is_live());
    (
        status,
        format!("processor {processor}\nproducer {producer}\n"),
    )
}

async fn ready(State(probes): State<Probes>) -> (StatusCode, String) {
    let (processor, producer) = (probes.processor.health(), probes.producer.health());
    let status = status_of(processor.is_ready() && producer.is_ready());
    (
        status,
        format!("processor {processor}\nproducer {producer}\n"),
    )
}

fn status_of(is_well: bool) -> StatusCode {
    if is_well {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    }
}
