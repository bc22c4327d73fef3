//! Idempotence: sequences, pipelining, retries, epoch bumps and splits.

use super::*;

const OUT_OF_ORDER: ErrorCode = ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER;

#[test]
fn nothing_is_sent_before_there_is_a_producer_id() {
    let mut sender = SteppedSender::new(&[]);
    sender.queue_batch();
    assert_eq!(sender.step(), NOTHING);
    assert!(matches!(
        sender.actions[..],
        [SenderAction::InitProducerId { not_before: None }, ..]
    ));

    let loading = Error::from_code(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS, "no id");
    assert_eq!(
        sender.handle(SenderEvent::ProducerId(Err(loading))),
        NOTHING
    );
    let [SenderAction::InitProducerId { not_before }] = sender.actions[..] else {
        panic!("the producer id is not asked for again");
    };
    assert!(not_before > Some(sender.now));

    assert_eq!(
        sender.handle(SenderEvent::ProducerId(Ok(PRODUCER))),
        [(0, 0)]
    );
}

#[test]
fn a_refused_producer_id_fails_the_batches_that_wait_and_later_ones_ask_again() {
    let mut sender = SteppedSender::new(&[]);
    let delivery = sender.queue_batch();
    sender.step();
    let refusal = Error::from_code(ErrorCode::CLUSTER_AUTHORIZATION_FAILED, "no id");
    sender.handle(SenderEvent::ProducerId(Err(refusal)));
    assert_eq!(failure(delivery).kind(), ErrorKind::Authorization);

    sender.queue_batch();
    sender.step();
    assert!(matches!(
        sender.actions[..],
        [SenderAction::InitProducerId { not_before: None }]
    ));
}

#[test]
fn a_sequence_counts_records() {
    let mut sender = SteppedSender::warmed_up();
    sender.queue_batch_of::<3>();
    sender.queue_batch_of::<2>();
    sender.queue_batch();
    assert_eq!(sender.step(), [(0, 1), (0, 4), (0, 6)]);
}

#[test]
fn the_first_batch_goes_alone_since_a_broker_without_state_accepts_any_sequence() {
    let mut sender = SteppedSender::with_id(PRODUCER);
    sender.queue_batches::<3>();
    assert_eq!(sender.step(), [(0, 0)]);
    assert_eq!(sender.acknowledge(0), [(0, 1), (0, 2)]);
}

#[test]
fn a_batch_goes_alone_again_when_the_broker_may_have_forgotten_the_producer() {
    let mut quiet = SteppedSender::warmed_up();
    quiet.wait(Duration::from_secs(60));
    quiet.queue_batches::<2>();
    assert_eq!(quiet.step(), [(0, 1)]);

    let mut backfilling = SteppedSender::warmed_up();
    backfilling.append(Record::new("of last year").timestamp(WALL_CLOCK_MS - 365 * 86_400_000));
    backfilling.state.accumulator.seal_all();
    backfilling.queue_batches::<2>();
    assert_eq!(backfilling.step(), [(0, 1)]);
}

#[test]
fn no_more_batches_are_in_flight_than_the_five_that_a_broker_remembers() {
    let mut sender = SteppedSender::warmed_up();
    sender.sender.options.max_in_flight = 10;
    sender.queue_batches::<7>();
    assert_eq!(sender.step(), [(0, 1), (0, 2), (0, 3), (0, 4), (0, 5)]);
    assert_eq!(sender.acknowledge(1), [(0, 6)]);
}

#[test]
fn without_idempotence_a_partition_has_one_batch_in_flight() {
    let mut sender = SteppedSender::new(&[("enable.idempotence", "false")]);
    sender.queue_batches::<3>();
    assert_eq!(sender.step(), [(-1, -1)]);
    assert_eq!(sender.acknowledge(0), [(-1, -1)]);
}

#[test]
fn a_batch_whose_response_is_lost_is_sent_again_unchanged_after_a_backoff() {
    let mut sender = SteppedSender::warmed_up();
    let delivery = sender.queue_batch();
    sender.step();
    let first_attempt = sender.in_flight[0].1.bytes().clone();

    assert_eq!(sender.lose_response(), NOTHING);
    let backoff = sender.wake_at.unwrap() - sender.now;
    assert!((80..=120).contains(&backoff.as_millis()), "{backoff:?}");
    assert_eq!(sender.wait(backoff), [(0, 1)]);
    assert_eq!(*sender.in_flight[0].1.bytes(), first_attempt);

    sender.refuse(ErrorCode::DUPLICATE_SEQUENCE_NUMBER);
    assert_eq!(offset(delivery), None);
}

#[test]
fn batches_that_overtook_a_failed_one_follow_its_retry_in_order_and_in_the_same_epoch() {
    let mut sender = SteppedSender::warmed_up();
    let deliveries = sender.queue_batches::<3>();
    assert_eq!(sender.step(), [(0, 1), (0, 2), (0, 3)]);

    assert_eq!(sender.refuse(ErrorCode::NOT_ENOUGH_REPLICAS), NOTHING);
    assert_eq!(sender.refuse(OUT_OF_ORDER), NOTHING);
    assert_eq!(sender.refuse(OUT_OF_ORDER), NOTHING);

    assert_eq!(sender.wait(BACKOFF), [(0, 1)]);
    assert_eq!(sender.acknowledge(1), [(0, 2)]);
    assert_eq!(sender.acknowledge(2), [(0, 3)]);
    sender.acknowledge(3);
    assert_eq!(deliveries.map(offset), [Some(1), Some(2), Some(3)]);
}

#[test]
fn a_gap_before_the_first_batch_takes_a_new_epoch_once_nothing_is_in_flight() {
    for code in [
        OUT_OF_ORDER,
        ErrorCode::UNKNOWN_PRODUCER_ID,
        ErrorCode::INVALID_PRODUCER_EPOCH,
    ] {
        let mut sender = SteppedSender::warmed_up();
        sender.queue_batches::<2>();
        assert_eq!(sender.step(), [(0, 1), (0, 2)]);
        assert_eq!(sender.refuse(code), NOTHING);
        assert_eq!(sender.refuse(code), [(1, 0)]);
        assert_eq!(sender.acknowledge(1), [(1, 1)]);
    }
}

#[test]
fn a_gap_that_a_new_epoch_does_not_mend_backs_off() {
    let mut sender = SteppedSender::warmed_up();
    sender.queue_batch();
    sender.step();
    assert_eq!(sender.refuse(OUT_OF_ORDER), [(1, 0)]);
    assert_eq!(sender.refuse(OUT_OF_ORDER), NOTHING);
    assert_eq!(sender.wait(BACKOFF), [(2, 0)]);
}

#[test]
fn the_sequence_of_a_failed_batch_is_not_used_again_in_its_epoch() {
    let mut sender = SteppedSender::warmed_up();
    let refused = sender.queue_batch();
    assert_eq!(sender.step(), [(0, 1)]);
    sender.refuse(ErrorCode::INVALID_RECORD);
    assert!(!failure(refused).may_have_been_written());

    sender.queue_batch();
    assert_eq!(sender.step(), [(1, 0)]);
}

#[test]
fn a_batch_in_doubt_fails_rather_than_go_again_in_a_new_epoch() {
    let mut sender = SteppedSender::warmed_up();
    let delivery = sender.queue_batch();
    sender.step();
    sender.lose_response();
    assert_eq!(sender.wait(BACKOFF), [(0, 1)]);
    assert_eq!(sender.refuse(ErrorCode::UNKNOWN_PRODUCER_ID), NOTHING);
    assert!(failure(delivery).may_have_been_written());
}

#[test]
fn a_batch_in_doubt_keeps_its_epoch_when_the_one_before_it_expires() {
    let mut sender = SteppedSender::warmed_up();
    let first = sender.queue_batch();
    sender.step();
    sender.wait(Duration::from_secs(30));
    sender.queue_batch();
    assert_eq!(sender.step(), [(0, 2)]);

    assert_eq!(
        sender.wait(DELIVERY_TIMEOUT - Duration::from_secs(30)),
        NOTHING
    );
    let expired = failure(first);
    assert_eq!(expired.kind(), ErrorKind::Timeout);
    assert!(expired.may_have_been_written());

    sender.lose_response();
    sender.lose_response();
    sender.queue_batch();
    assert_eq!(sender.wait(BACKOFF), [(0, 2)]);
    assert_eq!(sender.acknowledge(2), [(1, 0)]);
}

#[test]
fn the_last_epoch_is_followed_by_a_new_producer_id() {
    let mut sender = SteppedSender::with_id(ProducerIdAndEpoch {
        id: 7,
        epoch: i16::MAX,
    });
    sender.queue_batch();
    assert_eq!(sender.step(), [(i16::MAX, 0)]);
    assert_eq!(sender.refuse(OUT_OF_ORDER), NOTHING);
    assert!(matches!(
        sender.actions[..],
        [SenderAction::InitProducerId { .. }]
    ));

    let next = ProducerIdAndEpoch { id: 8, epoch: 0 };
    assert_eq!(sender.handle(SenderEvent::ProducerId(Ok(next))), [(0, 0)]);
    assert_eq!(sender.in_flight[0].1.stamp().producer_id, 8);
}

#[test]
fn a_batch_fails_when_its_retries_are_used_up() {
    let mut sender = SteppedSender::new(&[("retries", "1")]);
    let delivery = sender.queue_batch();
    sender.step();
    assert_eq!(
        sender.handle(SenderEvent::ProducerId(Ok(PRODUCER))),
        [(0, 0)]
    );
    sender.refuse(ErrorCode::NOT_ENOUGH_REPLICAS);
    assert_eq!(sender.wait(BACKOFF), [(0, 0)]);
    sender.refuse(ErrorCode::NOT_ENOUGH_REPLICAS);
    assert_eq!(
        failure(delivery).code(),
        Some(ErrorCode::NOT_ENOUGH_REPLICAS)
    );
}

#[test]
fn the_halves_of_a_batch_that_is_too_large_take_over_its_sequences() {
    let mut sender = SteppedSender::warmed_up();
    let deliveries = sender.queue_batch_of::<4>();
    sender.queue_batch();
    assert_eq!(sender.step(), [(0, 1), (0, 5)]);

    assert_eq!(sender.refuse(ErrorCode::MESSAGE_TOO_LARGE), NOTHING);
    assert_eq!(sender.refuse(OUT_OF_ORDER), [(0, 1)]);
    assert_eq!(sender.acknowledge(10), [(0, 3)]);
    assert_eq!(sender.acknowledge(20), [(0, 5)]);
    assert_eq!(deliveries.map(offset), [10, 11, 20, 21].map(Some));

    sender.acknowledge(22);
    assert_eq!(sender.state.accumulator.budget.used, 0);
}

#[test]
fn splitting_loses_only_the_record_that_the_broker_blames() {
    let blames_one = || PartitionProduceResponse {
        error_code: ErrorCode::INVALID_RECORD,
        record_errors: vec![Default::default()],
        ..Default::default()
    };
    let mut sender = SteppedSender::warmed_up();
    let [bad, good] = sender.queue_batch_of();
    assert_eq!(sender.step(), [(0, 1)]);
    assert_eq!(sender.respond(blames_one()), [(0, 1)]);
    assert_eq!(sender.respond(blames_one()), [(1, 0)]);
    sender.acknowledge(1);
    assert_eq!(failure(bad).code(), Some(ErrorCode::INVALID_RECORD));
    assert_eq!(offset(good), Some(1));
}
