use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use ottla::{Metric, Producer, Record};
use support::{Bed, Result, wait_until};

/// Series by their name and labels, as in `name role=producer client_id=x`.
#[derive(Default)]
struct Series(Mutex<BTreeMap<String, Arc<AtomicU64>>>);

impl Series {
    fn cell(&self, key: &Key) -> Arc<AtomicU64> {
        let name = key.labels().fold(key.name().to_owned(), |name, it| {
            format!("{name} {}={}", it.key(), it.value())
        });
        self.0.lock().unwrap().entry(name).or_default().clone()
    }

    fn read(&self, metric: Metric) -> u64 {
        let bits = self.0.lock().unwrap()
            [&format!("{} role=producer client_id=shop", metric.name())]
            .load(Relaxed);
        if metric.is_counter() {
            bits
        } else {
            f64::from_bits(bits) as u64
        }
    }
}

impl Recorder for Series {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.cell(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.cell(key))
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

#[tokio::test]
async fn clients_with_one_id_add_up_in_the_export_and_leave_its_gauges_when_they_end() -> Result {
    let (bed, series) = (Bed::start_embedded().await, Series::default());
    let topic = bed.topic("metered", 1).await;
    let config = bed
        .config()
        .set("client.id", "shop")
        .set("linger.ms", 20_000);
    let build = || metrics::with_local_recorder(&series, || Producer::builder(&config).build());
    let producers = [build()?, build()?];
    for producer in &producers {
        drop(producer.send(&topic, Record::new(b"paid")).await?);
    }
    let sum = |metric| {
        producers
            .iter()
            .map(|producer| producer.metrics().get(metric))
            .sum::<u64>()
    };
    wait_until("the buffers to show", async || {
        sum(Metric::BufferBytes) > 0 && series.read(Metric::BufferBytes) == sum(Metric::BufferBytes)
    })
    .await;

    for producer in &producers {
        producer.close().await?;
    }
    assert_eq!(series.read(Metric::RecordsWritten), 2);
    assert_eq!(
        series.0.lock().unwrap().len(),
        producers[0].metrics().iter().count()
    );
    for (metric, _) in producers[0]
        .metrics()
        .iter()
        .filter(|(metric, _)| metric.is_counter())
    {
        assert_eq!(series.read(metric), sum(metric), "{metric:?}");
    }
    drop(producers);
    wait_until("the gauge to fall", async || {
        series.read(Metric::BufferBytes) == 0
    })
    .await;
    Ok(())
}
