use futures_util::FutureExt;

use super::*;
use crate::{config::Config, runtime::lock};

/// Adds a star to each value, and notes each outcome.
#[derive(Clone, Default)]
struct Stars(Arc<Mutex<Vec<Result<i64, ErrorKind>>>>);

impl ProducerInterceptor for Stars {
    fn on_send(&self, record: &mut OutgoingRecord<'_>) {
        record.set_value(Some([record.value().unwrap(), b"*"].concat()));
    }

    fn on_acknowledgement(&self, topic: &str, outcome: Result<&RecordMetadata, &Error>) {
        assert_eq!(topic, TOPIC);
        let outcome = outcome.map(|written| written.offset().unwrap());
        lock(&self.0).push(outcome.map_err(Error::kind));
    }
}

impl Stars {
    fn config(&self, cluster: &Cluster) -> Config {
        cluster.config().producer_interceptor(self.clone())
    }

    fn take(&self) -> Vec<Result<i64, ErrorKind>> {
        std::mem::take(&mut lock(&self.0))
    }
}

struct Panics;

impl ProducerInterceptor for Panics {
    fn on_send(&self, record: &mut OutgoingRecord<'_>) {
        record.set_value(None);
        record.on_outcome(|_| panic!("third"));
        panic!("first");
    }

    fn on_acknowledgement(&self, _: &str, _: Result<&RecordMetadata, &Error>) {
        panic!("second");
    }
}

#[tokio::test(start_paused = true)]
async fn every_way_of_sending_passes_the_interceptors_once() {
    let (cluster, stars) = (cluster(1, 1), Stars::default());
    let producer = Producer::builder(&stars.config(&cluster)).build().unwrap();
    cluster.on_next::<ProduceRequest>(Action::Fail(ErrorCode::NOT_ENOUGH_REPLICAS));
    send(&producer, "a").await;
    producer.try_send(TOPIC, Record::new("b")).unwrap();
    let records = ["c", "d"].map(Record::new);
    producer
        .send_all(TOPIC, &records, &mut Vec::new())
        .await
        .unwrap();
    producer.flush().await.unwrap();
    assert_eq!(stars.take(), [Ok(0), Ok(1), Ok(2), Ok(3)]);

    let producer = Producer::builder(&stars.config(&cluster)).transactional_id("t");
    let producer = producer.build().unwrap();
    let transaction = producer.begin_transaction().await.unwrap();
    transaction.send(TOPIC, Record::new("e")).await.unwrap();
    transaction
        .send_all(TOPIC, &[Record::new("f")], &mut Vec::new())
        .await
        .unwrap();
    transaction.commit().await.unwrap();
    assert_eq!(stars.take(), [Ok(4), Ok(5)]);
    assert_eq!(log(&cluster), ["a*", "b*", "c*", "d*", "e*", "f*"]);
}

#[tokio::test(start_paused = true)]
async fn each_send_has_one_outcome_and_flush_still_reports_a_failure() {
    let (cluster, stars) = (cluster(1, 1), Stars::default());
    let producer = Producer::builder(&stars.config(&cluster)).build().unwrap();
    assert!(
        producer
            .send(TOPIC, Record::new("cancelled"))
            .now_or_never()
            .is_none()
    );
    let huge = vec![0; 2 << 20];
    producer.send(TOPIC, Record::new(&huge)).await.unwrap_err();
    assert_eq!(
        stars.take(),
        [Err(ErrorKind::Cancelled), Err(ErrorKind::TooLarge)]
    );

    cluster.on_next::<ProduceRequest>(Action::Fail(ErrorCode::MESSAGE_TOO_LARGE));
    send_each(&producer, 0..4).await;
    producer.flush().await.unwrap();
    assert_eq!(cluster.batches(&partition(0)).len(), 2);
    assert_eq!(stars.take(), [Ok(0), Ok(1), Ok(2), Ok(3)]);

    cluster.on_next::<ProduceRequest>(Action::Fail(ErrorCode::TOPIC_AUTHORIZATION_FAILED));
    send(&producer, "refused").await;
    runtime::sleep(SECOND).await;
    assert_eq!(stars.take(), [Err(ErrorKind::Authorization)]);
    producer.flush().await.unwrap_err();

    cluster.stop_broker(1).unwrap();
    send(&producer, "stranded").await;
    producer.close_within(SECOND).await.unwrap_err();
    assert_eq!(stars.take(), [Err(ErrorKind::Closed)]);
}

#[tokio::test(start_paused = true)]
async fn a_panic_loses_nothing() {
    let (cluster, stars, logged) = (cluster(1, 1), Stars::default(), CapturedLog::warnings());
    let config = stars.config(&cluster).producer_interceptor(Panics);
    let config = config.producer_interceptor(stars.clone());
    let producer = Producer::builder(&config).build().unwrap();
    send_each(&producer, 0..2).await;
    producer.close().await.unwrap();
    assert_eq!(log(&cluster), ["0**", "1**"]);
    assert_eq!(stars.take(), [Ok(0), Ok(0), Ok(1), Ok(1)]);
    assert_eq!(producer.metrics().get(Metric::InterceptorPanics), 6);
    assert_eq!(logged.count(&["on_send", "first", "client="]), 2);
}

#[tokio::test(start_paused = true)]
async fn every_part_of_a_record_can_be_changed() {
    struct Rewrites;
    impl ProducerInterceptor for Rewrites {
        fn on_send(&self, record: &mut OutgoingRecord<'_>) {
            record.set_key(None);
            record.remove_header("secret");
            record.add_header("topic", record.topic());
            record.set_partition(record.partition().map(|number| number + 1));
            record.set_timestamp(Some(7));
        }
    }
    let cluster = cluster(1, 2);
    let config = cluster.config().producer_interceptor(Rewrites);
    let producer = Producer::builder(&config).build().unwrap();
    let record = Record::new("v")
        .key("k")
        .header("secret", "1")
        .header("kept", "2");
    producer
        .send(TOPIC, record.partition(0))
        .await
        .unwrap()
        .await
        .unwrap();

    let mut consumer = crate::Consumer::builder(&config).build().unwrap();
    consumer.assign([partition(1)]).unwrap();
    consumer.seek(&partition(1), 0).unwrap();
    let read = consumer.recv().await.unwrap();
    assert_eq!(
        (read.key(), read.value(), read.timestamp()),
        (None, Some(&b"v"[..]), 7)
    );
    let headers = [
        crate::Header::new("kept", "2"),
        crate::Header::new("topic", TOPIC),
    ];
    assert_eq!(Vec::from_iter(read.headers()), headers);
}
