//! `recv` in the middle of a batch, where it takes a shorter way than `poll`.

use futures_util::{StreamExt, TryStreamExt};

use super::*;

async fn next(consumer: &mut Consumer) -> (i32, i64) {
    let record = consumer.recv().await.unwrap();
    (record.partition(), record.offset())
}

/// It has handed out offsets 0 to 2 of a batch of ten.
async fn in_a_batch(mut consumer: Consumer) -> Consumer {
    for offset in 0..3 {
        assert_eq!(next(&mut consumer).await, (0, offset));
    }
    consumer
}

#[tokio::test(start_paused = true)]
async fn it_gives_the_records_and_the_figures_of_poll() {
    let cluster = cluster(1, 2, 10);
    append(&cluster, 0, 1);
    append(&cluster, 0, 2);
    let mut polled = read_for(&mut assigned(builder(&cluster), 2), SECOND).await;
    let mut consumer = assigned(builder(&cluster), 2);
    let stream = consumer.stream().take(23);
    let records: Vec<_> = stream.try_collect().await.unwrap();
    let mut received = Vec::from_iter(records.iter().map(|it| (it.partition(), it.offset())));
    received.sort_by_key(|&(number, _)| number);
    polled.sort();
    assert_eq!(received, polled);
    let metrics = consumer.metrics();
    assert_eq!(metrics.get(Metric::RecordsPolled), 23);
    assert_eq!(metrics.get(Metric::Polls), 23);
}

#[tokio::test(start_paused = true)]
async fn the_position_moves_by_one_and_auto_commit_leaves_the_last_record_out() {
    let cluster = cluster(1, 1, 10);
    let member = member(&cluster, Kind::Cooperative).auto_commit(true);
    let consumer = in_a_batch(subscribed(member)).await;
    assert_eq!(consumer.position(&partition(0)).await.unwrap(), 3);
    runtime::sleep(10 * SECOND).await;
    assert_eq!(committed(&cluster, 0), Some(2));
}

#[tokio::test(start_paused = true)]
async fn a_seek_a_pause_and_a_wakeup_count_at_once() {
    let cluster = cluster(1, 1, 10);
    let mut consumer = in_a_batch(assigned(builder(&cluster), 1)).await;
    consumer.handle().wakeup();
    assert_eq!(consumer.recv().await.unwrap_err().kind(), ErrorKind::Wakeup);
    assert_eq!(next(&mut consumer).await, (0, 3));

    consumer.pause([&partition(0)]).unwrap();
    let paused = runtime::timeout_at(runtime::now() + SECOND, consumer.recv());
    assert!(paused.await.is_none());
    consumer.resume([&partition(0)]).unwrap();
    assert_eq!(next(&mut consumer).await, (0, 4));
    assert_eq!(next(&mut consumer).await, (0, 5));

    consumer.seek(&partition(0), 1).unwrap();
    assert_eq!(next(&mut consumer).await, (0, 1));
}

#[tokio::test(start_paused = true)]
async fn it_takes_turns_with_poll_and_what_is_committed_between_covers_its_records() {
    let cluster = cluster(1, 1, 10);
    let member = member(&cluster, Kind::Cooperative).max_poll_records(2);
    let mut consumer = in_a_batch(subscribed(member)).await;
    consumer.commit_sync().await.unwrap();
    assert_eq!(committed(&cluster, 0), Some(3));
    assert_eq!(next(&mut consumer).await, (0, 3));
    assert_eq!(next(&mut consumer).await, (0, 4));
    let polled = consumer.poll(SECOND).await.unwrap();
    assert_eq!(Vec::from_iter(polled.iter().map(|it| it.offset())), [5, 6]);
    assert_eq!(next(&mut consumer).await, (0, 7));
}

#[tokio::test(flavor = "multi_thread")]
async fn no_record_is_skipped_or_repeated_while_another_thread_takes_the_lock() {
    let cluster = cluster(1, 1, 50_000);
    let mut consumer = assigned(builder(&cluster), 1);
    let handle = consumer.handle();
    let meddler = consumer.runtime().spawn(async move {
        loop {
            handle.stalls();
            tokio::task::yield_now().await;
        }
    });
    for offset in 0..50_000 {
        assert_eq!(next(&mut consumer).await, (0, offset));
    }
    meddler.abort();
    assert_eq!(consumer.metrics().get(Metric::RecordsPolled), 50_000);
}

#[tokio::test(start_paused = true)]
async fn the_listener_is_called_before_the_next_record_of_a_partition_that_stays() {
    let (cluster, diary) = (cluster(1, 1, 100_000), Diary::default());
    cluster.create_topic("other", 1).unwrap();
    let member = member(&cluster, Kind::Cooperative).listener(diary.clone());
    let mut consumer = member.build().unwrap();
    consumer.subscribe([TOPIC, "other"]).unwrap();
    let mut consumer = in_a_batch(consumer).await;
    diary.take();

    // The clock stands still, so nothing but the revoke can end the shorter way.
    consumer.subscribe([TOPIC]).unwrap();
    for _ in 0..100 {
        tokio::task::yield_now().await;
    }
    assert_eq!(next(&mut consumer).await, (0, 3));
    assert_eq!(
        diary.take().first().map(String::as_str),
        Some("revoked [0]")
    );
}
