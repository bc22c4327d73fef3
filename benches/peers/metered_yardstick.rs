//! ottla's driver with the exporter for Prometheus. `examples/service` builds it, since that has
//! the exporter.

#[path = "../../examples/yardstick.rs"]
mod yardstick;

use std::{hint::black_box, thread, time::Duration};

use metrics_exporter_prometheus::PrometheusBuilder;

fn main() -> Result<(), ottla::BoxError> {
    let prometheus = PrometheusBuilder::new()
        .set_buckets(&[0.001, 0.01, 0.1, 1.0, 10.0])?
        .install_recorder()?;
    // A run lasts about a second, and each must pay for a scrape.
    thread::spawn(move || {
        loop {
            thread::sleep(Duration::from_millis(500));
            black_box(prometheus.render());
        }
    });
    yardstick::main()
}
