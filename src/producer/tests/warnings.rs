//! Whatever is stuck says so, and nothing else does.

use super::*;

/// Runs `stuck` for 100 s. It must be warned of within 30 s, and then now and again.
async fn assert_warns(subject: &str, cause: &str, stuck: impl Future) {
    let warnings = CapturedLog::warnings();
    let watch = async {
        runtime::sleep(30 * SECOND).await;
        let early = warnings.containing(subject);
        assert!(
            early.len() == 1 && early[0].contains(cause),
            "{cause}: {:?}",
            warnings.containing("")
        );
        runtime::sleep(70 * SECOND).await;
        assert!(
            (3..=4).contains(&warnings.containing(subject).len()),
            "{:?}",
            warnings.containing("")
        );
    };
    tokio::join!(stuck, watch);
}

#[tokio::test(start_paused = true)]
async fn records_that_are_stuck_are_warned_of_once_for_their_topic() {
    type Fault = fn(&Cluster);
    let faults: [(Fault, &str); 4] = [
        (|cluster| cluster.delete_topic(TOPIC), "does not exist"),
        (
            |cluster| (0..3).for_each(|number| cluster.set_leader(&partition(number), None)),
            "no leader",
        ),
        (
            |cluster| cluster.delay_replies(1, HOUR).unwrap(),
            "does not answer",
        ),
        (
            |cluster| {
                _ = cluster
                    .intercept::<ProduceRequest>(|_| Action::Fail(ErrorCode::REQUEST_TIMED_OUT))
            },
            "REQUEST_TIMED_OUT",
        ),
    ];
    for (fault, cause) in faults {
        let cluster = cluster(1, 3);
        cluster.auto_create_topics(false);
        let producer = Producer::builder(&cluster.config())
            .connect()
            .await
            .unwrap();
        send(&producer, "0").await.await.unwrap();
        fault(&cluster);
        let stuck = async {
            for number in 0..3 {
                producer
                    .send(TOPIC, Record::new("x").partition(number))
                    .await
                    .unwrap();
            }
        };
        assert_warns(TOPIC, cause, stuck).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_is_missing_is_warned_of_however_long_each_send_waits() {
    for max_block in [Duration::ZERO, 3 * SECOND, 60 * SECOND] {
        let cluster = Cluster::in_memory(1);
        cluster.auto_create_topics(false);
        let producer = Producer::builder(&cluster.config())
            .max_block(max_block)
            .connect()
            .await
            .unwrap();
        let end = runtime::now() + 100 * SECOND;
        let stuck = async {
            while runtime::now() < end {
                producer
                    .send("misspelt", Record::new("x"))
                    .await
                    .unwrap_err();
                runtime::sleep(SECOND).await;
            }
        };
        assert_warns("misspelt", "does not exist", stuck).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_coordinator_that_cannot_be_had_is_warned_of() {
    let cluster = cluster(1, 1);
    cluster.intercept::<FindCoordinatorRequest>(|_| {
        Action::Fail(ErrorCode::COORDINATOR_NOT_AVAILABLE)
    });
    let producer = Producer::builder(&cluster.config())
        .transactional_id("ledger")
        .connect()
        .await
        .unwrap();
    assert_warns(
        "ledger",
        "COORDINATOR_NOT_AVAILABLE",
        producer.begin_transaction(),
    )
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_producer_that_lingers_has_a_backlog_or_is_idle_does_not_warn() {
    let (cluster, warnings) = (cluster(1, 1), CapturedLog::warnings());
    let builder = || Producer::builder(&cluster.config());
    let lingering = builder().linger(60 * SECOND).connect().await.unwrap();
    send(&lingering, "0").await.await.unwrap();

    let busy = builder().batch_size(0).build().unwrap();
    let transactional = transactions::transactional(&cluster);
    transactions::holding(&transactional, "0")
        .await
        .commit()
        .await
        .unwrap();
    cluster.delay_replies(1, SECOND / 2).unwrap();
    offsets(send_each(&busy, 0..150).await).await;
    runtime::sleep(2 * HOUR).await;
    transactions::holding(&transactional, "1")
        .await
        .commit()
        .await
        .unwrap();
    assert_eq!(warnings.containing(""), [""; 0]);
}
