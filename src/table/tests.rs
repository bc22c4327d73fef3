//! The table against the embedded cluster, on a paused clock.

use std::{collections::BTreeMap, time::Duration};

use super::*;
use crate::{
    error::{BoxError, ErrorCode},
    protocol::messages::{FetchRequest, ListOffsetsRequest},
    record::{BatchBuilder, BufferPool, RecordBatch, RecordParts, Stamp},
    testing::{Action, Cluster},
    typed::Decode,
};

const TOPIC: &str = "prices";
const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

type Prices = Table<String, String>;

fn cluster(brokers: usize, partitions: i32) -> Cluster {
    let cluster = Cluster::in_memory(brokers);
    cluster.create_topic(TOPIC, partitions).unwrap();
    cluster
}

fn partition(number: i32) -> TopicPartition {
    TopicPartition::new(TOPIC, number)
}

fn batch(timestamp: i64, key: &str, value: Option<&str>, stamp: Stamp) -> RecordBatch {
    let mut builder = BatchBuilder::new(&BufferPool::new(0), 0);
    builder.append(&RecordParts {
        timestamp,
        key: Some(key.as_bytes()),
        value: value.map(str::as_bytes),
        headers: &[],
    });
    builder.seal().finish(stamp)
}

fn put_at(cluster: &Cluster, number: i32, timestamp: i64, key: &str, value: Option<&str>) -> i64 {
    cluster.append_batch(
        &partition(number),
        &batch(timestamp, key, value, Stamp::NONE),
    )
}

fn put(cluster: &Cluster, key: &str, value: Option<&str>) -> i64 {
    put_at(cluster, 0, 0, key, value)
}

async fn loaded(cluster: &Cluster) -> Prices {
    let table = Table::builder(&cluster.config(), TOPIC)
        .connect()
        .await
        .unwrap();
    table.ready().await.unwrap();
    table
}

/// As in `a=1 b=2`.
fn shown(table: &Prices) -> String {
    let entries = table.entries().into_iter();
    Vec::from_iter(entries.map(|(key, value)| format!("{key}={}", value.unwrap()))).join(" ")
}

fn waiting(changes: &mut TableChanges<String, String>) -> Vec<String> {
    let show = |change: TableChange<String, String>| match change.value().unwrap() {
        Some(value) => format!("{}={value}", change.key()),
        None => format!("-{}", change.key()),
    };
    std::iter::from_fn(|| changes.try_recv())
        .map(show)
        .collect()
}

#[tokio::test(start_paused = true)]
async fn an_empty_table_is_ready_at_once_and_catches_up_without_a_backoff() {
    let cluster = cluster(3, 6);
    let start = runtime::now();
    let table = loaded(&cluster).await;
    for round in 0..20 {
        put(&cluster, "a", Some(&round.to_string()));
        table.catch_up().await.unwrap();
        assert_eq!(shown(&table), format!("a={round}"));
    }
    assert!(runtime::now() - start < Duration::from_millis(300));
}

#[tokio::test(start_paused = true)]
async fn callers_share_a_check() {
    let cluster = cluster(1, 1);
    let table = loaded(&cluster).await;
    let before = cluster.seen::<ListOffsetsRequest>().len();
    let results = futures_util::future::join_all((0..100).map(|_| table.catch_up())).await;
    assert!(results.iter().all(Result::is_ok));
    assert_eq!(cluster.seen::<ListOffsetsRequest>().len(), before + 1);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_has_moved_shows_its_newest_record_whichever_partition_is_read_first() {
    for slow_broker in [1, 2] {
        let cluster = cluster(2, 2);
        for key in ["kept", "removed"] {
            put_at(&cluster, 0, 100, key, Some("old"));
        }
        put_at(&cluster, 1, 200, "kept", Some("new"));
        put_at(&cluster, 1, 200, "removed", None);
        // Within a partition the offset decides.
        put_at(&cluster, 1, 150, "kept", Some("newest"));
        cluster.intercept::<FetchRequest>(move |seen| match seen.node == slow_broker {
            true => Action::Delay(8 * SECOND),
            false => Action::Pass,
        });
        let table = loaded(&cluster).await;
        assert_eq!(shown(&table), "kept=newest");
        table.catch_up().await.unwrap();
        assert_eq!(table.shared.read().entries.tombstones(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn changes_that_wait_are_merged_by_key() {
    let cluster = cluster(1, 1);
    put(&cluster, "old", Some("0"));
    let table = loaded(&cluster).await;
    let mut changes = table.changes();
    for round in 0..100 {
        let passing = format!("passing-{round}");
        put(&cluster, "b", Some(&round.to_string()));
        put(&cluster, &passing, Some("x"));
        put(&cluster, "old", Some("1"));
        put(&cluster, &passing, None);
    }
    put(&cluster, "old", None);
    put(&cluster, "unknown", None);
    table.catch_up().await.unwrap();
    assert_eq!(waiting(&mut changes), ["b=99", "-old"]);

    let (change, _) = tokio::join!(biased; changes.recv(), async { put(&cluster, "c", Some("1")) });
    assert_eq!(change.unwrap().key(), "c");
    let probe = table.health_probe();
    drop(table);
    assert!(changes.recv().await.is_none());
    assert!(!probe.health().is_live());
}

#[tokio::test(start_paused = true)]
async fn staleness_follows_an_outage_and_a_wait_names_its_cause() {
    let cluster = cluster(2, 2);
    put(&cluster, "a", Some("1"));
    let table = loaded(&cluster).await;
    let probe = table.health_probe();
    runtime::sleep(30 * MINUTE).await;
    assert!(table.staleness().unwrap() <= 6 * SECOND && probe.health().is_ready());

    cluster.set_leader(&partition(1), None);
    let offset = put(&cluster, "a", Some("2"));
    table.wait_for_offset(0, offset).await.unwrap();
    let error = table.catch_up().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert_eq!(error.partition(), Some(&partition(1)));
    assert!(table.staleness().unwrap() >= MINUTE && !probe.health().is_ready());
    assert_eq!(shown(&table), "a=2");
    table.ready().await.unwrap();

    cluster.set_leader(&partition(1), Some(1));
    table.catch_up().await.unwrap();
    assert!(table.staleness().unwrap() <= 6 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_record_behind_an_open_transaction_is_waited_for() {
    let cluster = cluster(1, 1);
    let stamp = Stamp {
        producer_id: 7,
        producer_epoch: 0,
        base_sequence: 0,
        transactional: true,
    };
    cluster.append_batch(&partition(0), &batch(0, "aborted", Some("1"), stamp));
    put(&cluster, "a", Some("1"));
    let table: Prices = Table::builder(&cluster.config(), TOPIC)
        .connect()
        .await
        .unwrap();
    let probe = table.health_probe();
    let error = table.ready().await.unwrap_err();
    assert!(error.to_string().contains("transaction"), "{error}");
    assert!(table.staleness().is_none() && !probe.health().is_ready());

    cluster.append_batch(&partition(0), &RecordBatch::marker(7, 0, false, 0));
    table.ready().await.unwrap();
    assert_eq!(shown(&table), "a=1");
}

#[tokio::test(start_paused = true)]
async fn a_load_that_makes_progress_may_take_any_time() {
    let cluster = cluster(1, 1);
    for number in 0..100 {
        put(&cluster, &number.to_string(), Some("x"));
    }
    cluster.intercept::<FetchRequest>(|_| Action::Delay(3 * SECOND));
    let builder = Prices::builder(&cluster.config(), TOPIC).set("max.partition.fetch.bytes", 1);
    let (table, start) = (builder.connect().await.unwrap(), runtime::now());
    table.ready().await.unwrap();
    assert!(table.len() == 100 && runtime::now() - start > 4 * MINUTE);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_is_written_again_and_cleaned_during_the_load_is_not_missed() {
    for waits_for_offset in [false, true] {
        let cluster = cluster(1, 1);
        for key in ["a", "moving", "b"] {
            put(&cluster, key, Some("1"));
        }
        cluster.intercept::<FetchRequest>(|_| Action::Delay(SECOND / 2));
        let builder = Prices::builder(&cluster.config(), TOPIC).set("max.partition.fetch.bytes", 1);
        let table = builder.connect().await.unwrap();
        runtime::sleep(SECOND / 4).await;
        put(&cluster, "moving", Some("2"));
        cluster.clean(&partition(0), |log| _ = log.remove(1));
        if waits_for_offset {
            table.wait_for_offset(0, 1).await.unwrap();
        } else {
            table.ready().await.unwrap();
        }
        assert_eq!(shown(&table), "a=1 b=1 moving=2");
    }
}

#[tokio::test(start_paused = true)]
async fn a_log_that_loses_records_is_loaded_again() {
    let losses: [(fn(&Cluster), _); 3] = [
        (|cluster| cluster.truncate(&partition(0), 1), "a=1 c=1"),
        (
            |cluster| {
                cluster.delete_topic(TOPIC);
                cluster.create_topic(TOPIC, 1).unwrap();
            },
            "c=1",
        ),
        (
            |cluster| {
                put(cluster, "a", None);
                cluster.delete_records(&partition(0), put(cluster, "b", Some("2")));
            },
            "b=2 c=1",
        ),
    ];
    for (lose, expected) in losses {
        let cluster = cluster(1, 2);
        for (key, value) in [("a", "1"), ("a", "2"), ("b", "1")] {
            put(&cluster, key, Some(value));
        }
        let table = loaded(&cluster).await;
        let (mut changes, mut copy) = (table.changes(), BTreeMap::from_iter(table.entries()));
        lose(&cluster);
        put(&cluster, "c", Some("1"));
        table.catch_up().await.unwrap();
        assert_eq!(shown(&table), expected);

        while let Some(change) = changes.try_recv() {
            match change.value().unwrap() {
                Some(value) => copy.insert(change.key().clone(), Ok(value)),
                None => copy.remove(change.key()),
            };
        }
        let copied = copy
            .into_iter()
            .map(|(key, value)| format!("{key}={}", value.unwrap()));
        assert_eq!(Vec::from_iter(copied).join(" "), expected);
        runtime::sleep(MINUTE).await;
        assert!(table.health_probe().health().is_ready());
    }
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_may_not_be_read_fails_the_wait_at_once() {
    let cluster = cluster(1, 1);
    put(&cluster, "a", Some("1"));
    let code = ErrorCode::TOPIC_AUTHORIZATION_FAILED;
    let refusal = cluster.intercept::<FetchRequest>(move |_| Action::Fail(code));
    let table: Prices = Table::builder(&cluster.config(), TOPIC)
        .connect()
        .await
        .unwrap();
    assert_eq!(
        table.ready().await.unwrap_err().kind(),
        ErrorKind::Authorization
    );
    refusal.remove();
    runtime::sleep(MINUTE).await;
    assert_eq!(shown(&table), "a=1");
}

#[tokio::test(start_paused = true)]
async fn a_decoder_that_panics_stops_the_table() {
    struct Fragile;
    impl Decode<'_> for Fragile {
        fn decode(_: Option<&[u8]>) -> Result<Self, BoxError> {
            panic!("no such price")
        }
    }
    let cluster = cluster(1, 1);
    put(&cluster, "a", Some("1"));
    let table = Table::<String, Fragile>::builder(&cluster.config(), TOPIC);
    let table = table.connect().await.unwrap();
    let error = table.ready().await.unwrap_err();
    assert!(error.to_string().contains("no such price"), "{error}");
    assert!(!table.health_probe().health().is_live());
    assert!(table.changes().recv().await.is_none());
}
