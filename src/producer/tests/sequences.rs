//! Every record once and in order, whatever happens to requests.

use super::*;

#[tokio::test(start_paused = true)]
async fn a_retry_does_not_reorder_the_batches_in_flight_behind_it() {
    let cluster = cluster(1, 1);
    let producer = warmed_up(&cluster).await;
    cluster.on_next::<ProduceRequest>(Action::Fail(ErrorCode::NOT_ENOUGH_REPLICAS));
    assert_eq!(
        offsets(send_each(&producer, 1..12).await).await,
        (1..12).collect::<Vec<_>>()
    );
    assert_eq!(log(&cluster), numbers(0..12));
    assert!(
        stamps(&cluster).iter().all(|(epoch, _)| *epoch == 0),
        "a retry needs no new epoch"
    );
    assert_eq!(producer.metrics().get(Metric::BatchRetries), 5);
}

#[tokio::test(start_paused = true)]
async fn a_partition_has_five_batches_in_flight_and_one_without_idempotence() {
    for (idempotent, expected) in [(true, 5), (false, 1)] {
        let cluster = cluster(1, 1);
        let gate = Gate::new();
        let builder = impatient(&cluster)
            .batch_size(0)
            .set("max.in.flight.requests.per.connection", 100);
        let producer = builder
            .set("enable.idempotence", idempotent)
            .connect()
            .await
            .unwrap();
        send(&producer, "0").await.await.unwrap();
        cluster.on_next::<ProduceRequest>(Action::Hold(gate.clone()));
        send_each(&producer, 1..20).await;
        runtime::sleep(SECOND).await;
        assert_eq!(cluster.seen::<ProduceRequest>().len(), 1 + expected);
        gate.release();
        producer.close().await.unwrap();
        assert_eq!(log(&cluster), numbers(0..20));
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_passes_the_first_batch_while_the_broker_may_hold_no_state() {
    let cluster = cluster(1, 1);
    let producer = impatient(&cluster).batch_size(0).connect().await.unwrap();
    for round in 0..2 {
        cluster.on_next::<ProduceRequest>(Action::Fail(ErrorCode::NOT_ENOUGH_REPLICAS));
        offsets(send_each(&producer, 4 * round..4 * round + 4).await).await;
        runtime::sleep(3600 * SECOND).await;
        cluster.forget_producers(&partition(0));
    }
    assert_eq!(log(&cluster), numbers(0..8));
}

#[tokio::test(start_paused = true)]
async fn tasks_that_share_a_producer_each_keep_their_order() {
    let cluster = cluster(1, 1);
    let producer = impatient(&cluster)
        .batch_size(200)
        .buffer_memory(4000)
        .connect()
        .await
        .unwrap();
    let mut turn = 0;
    cluster.intercept::<ProduceRequest>(move |_| {
        turn += 1;
        if turn % 7 == 0 {
            Action::CloseAfter
        } else {
            Action::Pass
        }
    });
    let task =
        async |name| send_each(&producer, (0..200).map(|number| format!("{name}{number}"))).await;
    futures_util::future::join_all(['a', 'b', 'c'].map(task)).await;
    producer.close().await.unwrap();
    for name in ['a', 'b', 'c'] {
        let own: Vec<_> = log(&cluster)
            .iter()
            .filter_map(|value| value.strip_prefix(name).map(str::to_owned))
            .collect();
        assert_eq!(own, numbers(0..200));
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_was_written_without_an_answer_is_not_written_again() {
    let lost_answers = [
        Action::DropReply,
        Action::CloseAfter,
        Action::FailAfter(ErrorCode::NOT_LEADER_OR_FOLLOWER),
    ];
    for action in lost_answers {
        let cluster = cluster(1, 1);
        let producer = warmed_up(&cluster).await;
        cluster.on_next::<ProduceRequest>(action);
        assert_eq!(
            offsets(send_each(&producer, 1..12).await).await,
            (1..12).collect::<Vec<_>>()
        );
        assert_eq!(log(&cluster), numbers(0..12));
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_in_doubt_stays_among_the_five_that_the_broker_remembers() {
    let cluster = cluster(1, 1);
    let producer = warmed_up(&cluster).await;
    cluster.on_next::<ProduceRequest>(Action::FailAfter(ErrorCode::REQUEST_TIMED_OUT));
    for _ in 0..4 {
        cluster.on_next::<ProduceRequest>(Action::Pass);
    }
    cluster.on_next::<ProduceRequest>(Action::Fail(ErrorCode::NOT_ENOUGH_REPLICAS));
    assert_eq!(
        offsets(send_each(&producer, 1..20).await).await,
        (1..20).collect::<Vec<_>>()
    );
    assert_eq!(log(&cluster), numbers(0..20));
}

#[tokio::test(start_paused = true)]
async fn giving_up_after_a_possible_write_says_unknown_and_takes_a_new_epoch() {
    let cluster = cluster(1, 1);
    let producer = warmed_up(&cluster).await;
    cluster.on_next::<ProduceRequest>(Action::CloseAfter);
    let refusing =
        cluster.intercept::<ProduceRequest>(|_| Action::Fail(ErrorCode::NOT_ENOUGH_REPLICAS));
    let error = send(&producer, "1").await.await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Timeout && error.may_have_been_written(),
        "{error}"
    );

    let error = send(&producer, "refused").await.await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Timeout && !error.may_have_been_written(),
        "{error}"
    );
    refusing.remove();
    send(&producer, "2").await.await.unwrap();
    assert_eq!(log(&cluster), numbers(0..3));
    assert_eq!(stamps(&cluster), [(0, 0), (0, 1), (2, 0)]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_in_doubt_behind_one_that_expired_is_not_renumbered() {
    let cluster = cluster(1, 1);
    let producer = warmed_up(&cluster).await;
    cluster.on_next::<ProduceRequest>(Action::DropReply);
    let unanswered = cluster.seen::<ProduceRequest>()[0].connection;
    let refusing = cluster.intercept::<ProduceRequest>(move |seen| {
        if seen.connection == unanswered {
            Action::Pass
        } else {
            Action::Fail(ErrorCode::NOT_ENOUGH_REPLICAS)
        }
    });
    let first = send(&producer, "1").await;
    runtime::sleep(SECOND * 3 / 2).await;
    let second = send(&producer, "2").await;
    assert!(first.await.unwrap_err().may_have_been_written());
    refusing.remove();
    assert_eq!(second.await.unwrap().offset(), Some(2));
    assert_eq!(log(&cluster), numbers(0..3));
}

#[tokio::test(start_paused = true)]
async fn a_duplicate_sequence_is_success_without_an_offset() {
    let cluster = cluster(1, 1);
    let producer = warmed_up(&cluster).await;
    cluster.on_next::<ProduceRequest>(Action::FailAfter(ErrorCode::DUPLICATE_SEQUENCE_NUMBER));
    assert_eq!(send(&producer, "1").await.await.unwrap().offset(), None);
    assert_eq!(send(&producer, "2").await.await.unwrap().offset(), Some(2));
}

#[tokio::test(start_paused = true)]
async fn a_real_gap_takes_a_new_epoch_and_counts_from_zero() {
    for code in [
        ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER,
        ErrorCode::UNKNOWN_PRODUCER_ID,
    ] {
        let cluster = cluster(1, 1);
        let producer = warmed_up(&cluster).await;
        cluster.on_next::<ProduceRequest>(Action::Fail(code));
        assert_eq!(offsets(send_each(&producer, 1..4).await).await, [1, 2, 3]);
        assert_eq!(stamps(&cluster), [(0, 0), (1, 0), (1, 1), (1, 2)]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_in_doubt_is_reported_rather_than_repeated_when_the_broker_has_forgotten_the_producer()
 {
    let cluster = cluster(1, 1);
    let producer = warmed_up(&cluster).await;
    cluster.on_next::<ProduceRequest>(Action::CloseAfter);
    cluster.on_next::<ProduceRequest>(Action::Fail(ErrorCode::UNKNOWN_PRODUCER_ID));
    assert!(
        send(&producer, "1")
            .await
            .await
            .unwrap_err()
            .may_have_been_written()
    );
    send(&producer, "2").await.await.unwrap();
    assert_eq!(log(&cluster), numbers(0..3));
}

#[tokio::test(start_paused = true)]
async fn batches_behind_a_refused_one_are_written_in_order() {
    let cluster = cluster(1, 1);
    let producer = warmed_up(&cluster).await;
    cluster.on_next::<ProduceRequest>(Action::Fail(ErrorCode::INVALID_RECORD));
    let refused = send(&producer, "bad").await;
    assert_eq!(
        offsets(send_each(&producer, 1..9).await).await,
        (1..9).collect::<Vec<_>>()
    );
    let error = refused.await.unwrap_err();
    assert_eq!(
        (error.recovery(), error.may_have_been_written()),
        (Recovery::GiveUp, false)
    );
    assert_eq!(log(&cluster), numbers(0..9));
}

#[tokio::test(start_paused = true)]
async fn an_exhausted_epoch_takes_a_new_producer_id() {
    let cluster = cluster(1, 1);
    cluster.on_next::<InitProducerIdRequest>(Action::edit(|reply: &mut InitProducerIdResponse| {
        reply.producer_epoch = i16::MAX;
    }));
    let producer = warmed_up(&cluster).await;
    cluster.on_next::<ProduceRequest>(Action::Fail(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER));
    assert_eq!(offsets(send_each(&producer, 1..3).await).await, [1, 2]);
    assert_eq!(stamps(&cluster), [(i16::MAX, 0), (0, 0), (0, 1)]);
    let batches = cluster.batches(&partition(0));
    assert_ne!(
        batches[0].stamp().producer_id,
        batches[1].stamp().producer_id
    );
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_is_too_large_is_split_and_only_a_record_too_large_alone_fails() {
    for compression in [crate::Compression::None, crate::Compression::Snappy] {
        let cluster = cluster(1, 1);
        cluster.set_topic_config(TOPIC, "max.message.bytes", 300);
        let producer = impatient(&cluster)
            .compression(compression)
            .connect()
            .await
            .unwrap();
        let mut deliveries = send_each(&producer, 0..150).await;
        let large = send(&producer, &numbers(0..400).concat()).await;
        deliveries.extend(send_each(&producer, 150..300).await);
        assert_eq!(offsets(deliveries).await, (0..300).collect::<Vec<_>>());
        let error = large.await.unwrap_err();
        assert_eq!(
            (error.kind(), error.may_have_been_written()),
            (ErrorKind::TooLarge, false)
        );
        assert_eq!(log(&cluster), numbers(0..300));
        producer.flush().await.unwrap();
        assert_eq!(producer.metrics().get(Metric::BufferBytes), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_omits_or_repeats_a_partition_is_no_acknowledgement() {
    let cluster = cluster(1, 1);
    let producer = warmed_up(&cluster).await;
    cluster.on_next::<ProduceRequest>(Action::Answer(ProduceResponse::default()));
    cluster.on_next::<ProduceRequest>(Action::edit(|reply: &mut ProduceResponse| {
        reply.responses[0]
            .partition_responses
            .push(Default::default());
    }));
    assert_eq!(send(&producer, "1").await.await.unwrap().offset(), Some(1));
    assert_eq!(
        (log(&cluster), cluster.seen::<ProduceRequest>().len()),
        (numbers(0..2), 4)
    );
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_is_briefly_missing_keeps_its_records_and_sequences() {
    let cluster = cluster(1, 1);
    let producer = warmed_up(&cluster).await;
    let hiding = cluster.intercept::<MetadataRequest>(|_| {
        Action::edit(|it: &mut MetadataResponse| it.topics.clear())
    });
    cluster.on_next::<ProduceRequest>(Action::Fail(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION));
    let mut deliveries = send_each(&producer, 1..2).await;
    runtime::sleep(3 * SECOND).await;
    deliveries.extend(send_each(&producer, 2..4).await);
    runtime::sleep(SECOND).await;
    assert!(!deliveries[2].is_finished());
    hiding.remove();
    assert_eq!(offsets(deliveries).await, [1, 2, 3]);
    assert_eq!(stamps(&cluster), [(0, 0), (0, 1), (0, 2), (0, 3)]);
}

#[tokio::test(start_paused = true)]
async fn records_follow_the_leader_in_every_release() {
    for release in [Release::V2_1, Release::V2_6, Release::V3_9, Release::V4_4] {
        let cluster = cluster(3, 1);
        cluster.act_as(release);
        let producer = warmed_up(&cluster).await;
        cluster.move_leader(&partition(0), 2).unwrap();
        offsets(send_each(&producer, 1..9).await).await;
        cluster.stop_broker(2).unwrap();
        offsets(send_each(&producer, 9..20).await).await;
        assert_eq!(log(&cluster), numbers(0..20));
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_pipelined_behind_records_so_old_that_the_broker_may_forget_the_producer() {
    let cluster = cluster(1, 1);
    let producer = impatient(&cluster).batch_size(0).connect().await.unwrap();
    let send_old = |value: &'static str| producer.send(TOPIC, Record::new(value).timestamp(1000));
    send_old("0").await.unwrap().await.unwrap();
    cluster.forget_producers(&partition(0));
    cluster.on_next::<ProduceRequest>(Action::Fail(ErrorCode::NOT_ENOUGH_REPLICAS));
    offsets(send_each(&producer, 1..3).await).await;

    let forgetful = cluster.clone();
    let mut requests = 0;
    let rule = cluster.intercept::<ProduceRequest>(move |_| {
        requests += 1;
        if requests != 2 {
            return Action::Pass;
        }
        forgetful.forget_producers(&partition(0));
        Action::Fail(ErrorCode::NOT_ENOUGH_REPLICAS)
    });
    let mut deliveries = vec![send_old("3").await.unwrap()];
    deliveries.extend(send_each(&producer, 4..6).await);
    assert_eq!(offsets(deliveries).await, [3, 4, 5]);
    rule.remove();
    assert_eq!(log(&cluster), numbers(0..6));
}
