//! Flushing, closing, dropping, cancelling, and the death of the task.

use futures_util::FutureExt;

use super::*;

#[tokio::test(start_paused = true)]
async fn flush_reports_once_the_failures_that_nobody_awaited() {
    let cluster = cluster(1, 1);
    cluster.intercept::<ProduceRequest>(|_| Action::Fail(ErrorCode::INVALID_RECORD));
    let producer = impatient(&cluster).batch_size(100).connect().await.unwrap();
    send(&producer, "awaited").await.await.unwrap_err();
    producer.flush().await.unwrap();

    send_each(&producer, 0..300)
        .await
        .swap_remove(7)
        .await
        .unwrap_err();
    let error = producer.flush().await.unwrap_err();
    assert!(
        error.to_string().starts_with("299 of the records")
            && error.code() == Some(ErrorCode::INVALID_RECORD)
    );
    producer.flush().await.unwrap();
    send(&producer, "left to close").await;
    assert_eq!(
        producer.close().await.unwrap_err().code(),
        Some(ErrorCode::INVALID_RECORD)
    );
}

#[tokio::test(start_paused = true)]
async fn flush_does_not_wait_for_later_records() {
    let cluster = cluster(1, 2);
    cluster.set_leader(&partition(1), None);
    let producer = impatient(&cluster).connect().await.unwrap();
    send(&producer, "0").await;
    let (flushed, later) =
        tokio::join!(biased; producer.flush(), producer.send(TOPIC, Record::new("x").partition(1)));
    assert!(flushed.is_ok() && !later.unwrap().is_finished());
}

#[tokio::test(start_paused = true)]
async fn close_with_the_cluster_gone_keeps_its_deadline_and_tells_each_record_the_truth() {
    let cluster = cluster(1, 1);
    let producer = warmed_up(&cluster).await;
    cluster.on_next::<ProduceRequest>(Action::DropReply);
    let deliveries = send_each(&producer, 1..9).await;
    let start = runtime::now();
    let error = producer.close_within(SECOND).await.unwrap_err();
    assert_eq!(
        (
            error.kind(),
            error.may_have_been_written(),
            runtime::now() - start
        ),
        (ErrorKind::Closed, true, SECOND)
    );

    let in_doubt = deliveries.into_iter().map(|it| {
        it.now_or_never()
            .unwrap()
            .unwrap_err()
            .may_have_been_written()
    });
    assert_eq!(
        in_doubt.collect::<Vec<_>>(),
        [true, true, true, true, true, false, false, false]
    );
    assert_eq!(log(&cluster), numbers(0..6));
}

#[tokio::test(start_paused = true)]
async fn close_on_one_clone_ends_the_waits_and_sends_of_all() {
    let cluster = cluster(1, 1);
    cluster.auto_create_topics(false);
    let producer = impatient(&cluster)
        .buffer_memory(1500)
        .batch_size(0)
        .connect()
        .await
        .unwrap();
    cluster.delay_replies(1, SECOND).unwrap();
    let queued = send(&producer, "0").await;
    let clone = producer.clone();
    let (no_room, no_topic, closed) = tokio::join!(biased; clone.send(TOPIC, Record::new("x")), clone.send("absent", Record::new("x")), producer.close());
    closed.unwrap();
    queued.await.unwrap();
    for refused in [no_room, no_topic, clone.try_send(TOPIC, Record::new("x"))] {
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::Closed);
    }
    clone.close().await.unwrap();
    assert_eq!(log(&cluster), ["0"]);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_producer_delivers_what_it_has_and_then_lets_go() {
    let cluster = cluster(1, 1);
    let producer = impatient(&cluster)
        .linger(5 * SECOND)
        .connect()
        .await
        .unwrap();
    let deliveries = send_each(&producer, 0..3).await;
    drop(producer);
    assert_eq!(offsets(deliveries).await, [0, 1, 2]);
    runtime::sleep(SECOND).await;
    assert_eq!(cluster.open_connections(1), 0);
}

#[tokio::test(start_paused = true)]
async fn a_send_that_is_dropped_at_any_wait_has_queued_nothing() {
    let cluster = cluster(1, 1);
    cluster.delay_replies(1, SECOND / 100).unwrap();
    let producer = impatient(&cluster)
        .buffer_memory(3000)
        .batch_size(200)
        .build()
        .unwrap();
    let mut dropped = 0;
    for value in numbers(0..500) {
        while producer
            .send(TOPIC, Record::new(&value))
            .now_or_never()
            .map(Result::unwrap)
            .is_none()
        {
            dropped += 1;
            _ = producer.flush().now_or_never();
            runtime::sleep(SECOND / 1000).await;
        }
    }
    assert!(producer.close().now_or_never().is_none() && dropped > 10);
    producer.close().await.unwrap();
    assert_eq!(log(&cluster), numbers(0..500));
}

#[test]
fn calls_fail_at_once_when_the_runtime_has_shut_down() {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    let (producer, delivery) = runtime.block_on(async {
        let cluster = cluster(1, 1);
        let producer = impatient(&cluster).linger(SECOND).connect().await.unwrap();
        let delivery = send(&producer, "0").await;
        (producer, delivery)
    });
    drop(runtime);
    let errors = [
        delivery.now_or_never().unwrap().unwrap_err(),
        producer
            .send(TOPIC, Record::new("x"))
            .now_or_never()
            .unwrap()
            .unwrap_err(),
        producer.flush().now_or_never().unwrap().unwrap_err(),
        producer.close().now_or_never().unwrap().unwrap_err(),
    ];
    for error in errors {
        assert!(
            error.to_string().contains("runtime has shut down") && !error.may_have_been_written(),
            "{error}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_the_task_reaches_every_record_and_call() {
    struct Bomb;
    impl std::task::Wake for Bomb {
        fn wake(self: std::sync::Arc<Self>) {
            panic!("a waker went off");
        }
    }

    let cluster = cluster(1, 2);
    cluster.set_leader(&partition(1), None);
    let producer = impatient(&cluster).connect().await.unwrap();
    let stuck = producer
        .send(TOPIC, Record::new("x").partition(1))
        .await
        .unwrap();
    let (mut trigger, waker) = (send(&producer, "0").await, std::sync::Arc::new(Bomb).into());
    assert!(
        trigger
            .poll_unpin(&mut std::task::Context::from_waker(&waker))
            .is_pending()
    );
    let errors = [
        stuck.await.unwrap_err(),
        producer.flush().await.unwrap_err(),
        producer.partitions_for(TOPIC).await.unwrap_err(),
    ];
    for error in errors {
        assert!(
            error.to_string().contains("a waker went off") && error.recovery() == Recovery::Fatal,
            "{error}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn every_call_that_waited_for_a_record_reports_its_failure() {
    let cluster = cluster(1, 1);
    cluster.intercept::<ProduceRequest>(|_| Action::Fail(ErrorCode::INVALID_RECORD));
    let producer = impatient(&cluster).connect().await.unwrap();
    let delivery = send(&producer, "0").await;
    let (awaited, first, second, closed) =
        tokio::join!(biased; delivery, producer.flush(), producer.flush(), producer.close());
    for error in [
        awaited.unwrap_err(),
        first.unwrap_err(),
        second.unwrap_err(),
        closed.unwrap_err(),
    ] {
        assert_eq!(error.code(), Some(ErrorCode::INVALID_RECORD));
    }
}

#[tokio::test(start_paused = true)]
async fn a_flush_beside_a_commit_reports_the_failure_too() {
    let cluster = cluster(1, 1);
    cluster.intercept::<ProduceRequest>(|_| Action::Fail(ErrorCode::INVALID_RECORD));
    let producer = impatient(&cluster)
        .transactional_id("ledger")
        .connect()
        .await
        .unwrap();
    let transaction = producer.begin_transaction().await.unwrap();
    transaction.send(TOPIC, Record::new("0")).await.unwrap();
    let (flushed, committed) = tokio::join!(biased; producer.flush(), transaction.commit());
    assert!(flushed.is_err() && committed.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_clone_that_has_sent_hears_of_a_failure_that_another_clone_flushed_first() {
    let cluster = cluster(1, 1);
    let producer = impatient(&cluster).connect().await.unwrap();
    let sender = producer.clone();
    let other = producer.clone();
    cluster.on_next::<ProduceRequest>(Action::Fail(ErrorCode::INVALID_RECORD));
    send(&sender, "refused").await;
    other.flush().await.unwrap_err();

    send(&sender, "written").await;
    assert!(sender.flush().now_or_never().is_none());
    assert_eq!(
        sender.flush().await.unwrap_err().code(),
        Some(ErrorCode::INVALID_RECORD)
    );
    send(&sender, "written").await;
    sender.flush().await.unwrap();
    producer.close().await.unwrap();
}
