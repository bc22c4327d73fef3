//! Each way of running out of time names its own cause.

use super::*;

/// The error of a send that starts now, which must take exactly the delivery timeout.
async fn timeout(producer: &Producer) -> (Error, TimeoutReport) {
    let start = runtime::now();
    let error = async {
        producer
            .send(TOPIC, Record::new("x").partition(0))
            .await?
            .await
    }
    .await
    .unwrap_err();
    let report = error
        .timeout_report()
        .unwrap_or_else(|| panic!("no report in: {error}"))
        .clone();
    assert_eq!(
        (error.kind(), runtime::now() - start, report.elapsed()),
        (ErrorKind::Timeout, 10 * SECOND, 10 * SECOND)
    );
    assert!(
        error.to_string().contains(report.cause().remedy()),
        "{error}"
    );
    (error, report)
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_does_not_exist() {
    let cluster = Cluster::in_memory(1);
    cluster.auto_create_topics(false);
    let (error, report) = timeout(&impatient(&cluster).connect().await.unwrap()).await;
    assert_eq!(
        (report.cause(), report.time(Wait::Metadata)),
        (TimeoutCause::UnknownTopic, 10 * SECOND)
    );
    assert_eq!(error.code(), Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION));
}

#[tokio::test(start_paused = true)]
async fn a_partition_without_a_leader() {
    let cluster = cluster(1, 1);
    cluster.set_leader(&partition(0), None);
    let (error, report) = timeout(&impatient(&cluster).connect().await.unwrap()).await;
    assert_eq!(
        (
            report.cause(),
            report.attempts(),
            error.may_have_been_written()
        ),
        (TimeoutCause::NoLeader, 0, false)
    );
    assert_eq!(report.time(Wait::Metadata), 10 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_broker_that_is_down() {
    let cluster = cluster(1, 1);
    let producer = warmed_up(&cluster).await;
    cluster.stop_broker(1).unwrap();
    runtime::sleep(SECOND).await;
    let (error, report) = timeout(&producer).await;
    assert_eq!(
        (
            report.cause(),
            error.broker(),
            error.may_have_been_written()
        ),
        (TimeoutCause::Unreachable, Some(1), false)
    );
    assert_eq!(report.time(Wait::Connecting), 10 * SECOND);

    let (_, report) = timeout(&impatient(&cluster).build().unwrap()).await;
    assert_eq!(
        (report.cause(), report.time(Wait::Metadata)),
        (TimeoutCause::Unreachable, 10 * SECOND)
    );
}

#[tokio::test(start_paused = true)]
async fn a_broker_that_does_not_answer() {
    let cluster = cluster(1, 1);
    let producer = warmed_up(&cluster).await;
    cluster.intercept::<ProduceRequest>(|_| Action::DropRequest);
    let ((error, first), (behind_error, behind)) = tokio::join!(timeout(&producer), async {
        send_each(&producer, 0..9).await;
        timeout(&producer).await
    });
    assert_eq!(
        (first.cause(), behind.cause()),
        (TimeoutCause::Unresponsive, TimeoutCause::Unresponsive)
    );
    assert!(
        first.time(Wait::InFlight) > 7 * SECOND
            && first.attempts() > 1
            && error.may_have_been_written()
    );
    assert!(
        behind.time(Wait::Queued) > 9 * SECOND
            && behind.attempts() == 0
            && !behind_error.may_have_been_written()
    );
}

#[tokio::test(start_paused = true)]
async fn too_few_replicas() {
    let cluster = cluster(1, 1);
    cluster.intercept::<ProduceRequest>(|_| Action::Fail(ErrorCode::NOT_ENOUGH_REPLICAS));
    let producer = impatient(&cluster).connect().await.unwrap();
    let ((error, report), _) = tokio::join!(timeout(&producer), send_each(&producer, 0..2));
    assert_eq!(
        (report.cause(), report.records(), error.partition()),
        (TimeoutCause::TooFewReplicas, 3, Some(&partition(0)))
    );
    assert_eq!(report.attempts(), cluster.seen::<ProduceRequest>().len());
    assert!(report.time(Wait::Backoff) > 9 * SECOND);
    assert!(
        error
            .to_string()
            .starts_with("3 records for orders-0 not written"),
        "{error}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_quota() {
    let cluster = cluster(1, 1);
    cluster.throttle(60 * SECOND);
    let (error, report) = timeout(&warmed_up(&cluster).await).await;
    assert_eq!(
        (report.cause(), report.time(Wait::Throttled)),
        (TimeoutCause::Quota, 10 * SECOND)
    );
    assert!(!error.may_have_been_written());
}

#[tokio::test(start_paused = true)]
async fn a_backlog_before_a_broker_that_works() {
    let cluster = cluster(1, 1);
    let producer = warmed_up(&cluster).await;
    cluster.delay_replies(1, SECOND / 2).unwrap();
    send_each(&producer, 0..500).await;
    let (_, report) = timeout(&producer).await;
    assert_eq!(
        (report.cause(), report.time(Wait::Queued)),
        (TimeoutCause::Backlog, 10 * SECOND)
    );
}

#[tokio::test(start_paused = true)]
async fn a_producer_id_that_does_not_come() {
    let cluster = cluster(1, 1);
    cluster.intercept::<InitProducerIdRequest>(|_| {
        Action::Fail(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS)
    });
    let (error, report) = timeout(&impatient(&cluster).connect().await.unwrap()).await;
    assert_eq!(
        (report.cause(), error.code()),
        (
            TimeoutCause::Coordinator,
            Some(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS)
        )
    );
}

#[tokio::test(start_paused = true)]
async fn a_full_buffer_names_what_holds_up_its_oldest_batch() {
    let cluster = cluster(1, 1);
    cluster.intercept::<ProduceRequest>(|_| Action::Fail(ErrorCode::NOT_ENOUGH_REPLICAS));
    let producer = impatient(&cluster)
        .buffer_memory(5000)
        .max_block(3 * SECOND)
        .connect()
        .await
        .unwrap();
    producer.send(TOPIC, Record::new(&[0; 3000])).await.unwrap();
    let waited = producer
        .send(TOPIC, Record::new(&[0; 3000]))
        .await
        .unwrap_err();
    for error in [
        waited,
        producer
            .try_send(TOPIC, Record::new(&[0; 3000]))
            .unwrap_err(),
    ] {
        let report = error.timeout_report().unwrap();
        assert_eq!(
            (error.kind(), error.may_have_been_written()),
            (ErrorKind::BufferFull, false)
        );
        assert_eq!(
            (report.cause(), report.elapsed()),
            (TimeoutCause::TooFewReplicas, 3 * SECOND)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_deadline_runs_from_the_start_of_a_send_that_had_to_wait() {
    let cluster = cluster(1, 1);
    cluster.intercept::<ProduceRequest>(|_| Action::Fail(ErrorCode::NOT_ENOUGH_REPLICAS));
    let producer = impatient(&cluster)
        .buffer_memory(1500)
        .batch_size(0)
        .connect()
        .await
        .unwrap();
    send(&producer, "takes all the room").await;
    runtime::sleep(4 * SECOND).await;
    assert_eq!(timeout(&producer).await.1.time(Wait::Room), 6 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn refusals_that_waiting_cannot_mend_fail_at_once_and_are_not_remembered() {
    let cluster = cluster(1, 1);
    let start = runtime::now();
    let no_id = cluster.intercept::<InitProducerIdRequest>(|_| {
        Action::Fail(ErrorCode::CLUSTER_AUTHORIZATION_FAILED)
    });
    let no_topic = cluster.intercept::<MetadataRequest>(|_| {
        Action::edit(|reply: &mut MetadataResponse| {
            reply
                .topics
                .iter_mut()
                .for_each(|topic| topic.error_code = ErrorCode::TOPIC_AUTHORIZATION_FAILED);
        })
    });
    let producer = impatient(&cluster).connect().await.unwrap();
    assert_eq!(
        producer
            .send(TOPIC, Record::new("x"))
            .await
            .unwrap_err()
            .kind(),
        ErrorKind::Authorization
    );
    no_topic.remove();
    let error = send(&producer, "x").await.await.unwrap_err();
    assert!(
        error.to_string().contains("enable.idempotence=false"),
        "{error}"
    );
    no_id.remove();
    assert_eq!(send(&producer, "x").await.await.unwrap().offset(), Some(0));
    assert!(runtime::now() - start < 3 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn retries_end_at_their_limit() {
    let cluster = cluster(1, 1);
    cluster.intercept::<ProduceRequest>(|_| Action::Fail(ErrorCode::NOT_ENOUGH_REPLICAS));
    let producer = impatient(&cluster)
        .set("retries", 2)
        .connect()
        .await
        .unwrap();
    assert_eq!(
        send(&producer, "x").await.await.unwrap_err().code(),
        Some(ErrorCode::NOT_ENOUGH_REPLICAS)
    );
    assert_eq!(cluster.seen::<ProduceRequest>().len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_leaves_a_healthy_broker_no_time() {
    let cluster = cluster(1, 1);
    let producer = impatient(&cluster)
        .max_block(Duration::ZERO)
        .connect()
        .await
        .unwrap();
    cluster.delay_replies(1, SECOND / 100).unwrap();
    let error = producer.send(TOPIC, Record::new("x")).await.unwrap_err();
    assert!(error.to_string().contains("Nothing has failed"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn an_address_that_leads_to_another_broker() {
    let cluster = cluster(2, 1);
    cluster.intercept::<ApiVersionsRequest>(|seen| match seen.request.node_id {
        1 => Action::Fail(ErrorCode::REBOOTSTRAP_REQUIRED),
        _ => Action::Pass,
    });
    let (error, report) = timeout(&impatient(&cluster).connect().await.unwrap()).await;
    assert!(
        report.attempts() == 0 && report.cause().remedy().contains("leads to another broker"),
        "{error}"
    );
}
