//! When a batch goes, and to which broker.

use super::*;

#[test]
fn an_open_batch_goes_at_the_end_of_its_linger() {
    let mut sender = SteppedSender::warmed_up();
    let linger = sender.sender.options.linger;
    sender.append(Record::new("first"));
    assert_eq!(sender.step(), NOTHING);
    assert_eq!(sender.wake_at, Some(sender.now + linger));

    sender.append(Record::new("second"));
    assert_eq!(sender.wait(linger), [(0, 1)]);
    assert_eq!(sender.in_flight[0].1.count(), 2);
}

#[test]
fn a_throttled_broker_gets_nothing_until_its_time_is_over() {
    let mut sender = SteppedSender::warmed_up();
    let pause = Duration::from_secs(1);
    let until = sender.now + pause;
    sender.queue_batch();
    assert_eq!(
        sender.handle(SenderEvent::Throttled { node: 1, until }),
        NOTHING
    );
    assert_eq!(sender.wake_at, Some(until));
    assert_eq!(sender.wait(pause), [(0, 1)]);
}

#[test]
fn a_partition_without_a_leader_asks_for_metadata_and_waits() {
    let mut sender = SteppedSender::warmed_up();
    sender.set_leader(None);
    sender.queue_batch();
    assert_eq!(sender.step(), NOTHING);
    assert!(
        matches!(&sender.actions[..], [SenderAction::RefreshTopic(topic)] if **topic == *TOPIC)
    );
    sender.set_leader(Some(2));
    assert_eq!(sender.step(), [(0, 1)]);
}

#[test]
fn a_new_leader_gets_nothing_while_the_former_one_owes_a_response() {
    let mut sender = SteppedSender::warmed_up();
    sender.queue_batch();
    assert_eq!(sender.step(), [(0, 1)]);
    sender.set_leader(Some(2));
    sender.queue_batch();
    assert_eq!(sender.step(), NOTHING);
    assert_eq!(sender.acknowledge(1), [(0, 2)]);
    assert_eq!(sender.in_flight[0].0, 2);
}

#[test]
fn a_retry_at_a_new_leader_does_not_back_off() {
    let mut sender = SteppedSender::warmed_up();
    sender.queue_batch();
    sender.step();
    assert_eq!(sender.refuse(ErrorCode::NOT_LEADER_OR_FOLLOWER), NOTHING);
    assert!(matches!(
        sender.actions[..],
        [
            SenderAction::RefreshTopic(_),
            SenderAction::ApplyLeaderHints { .. }
        ]
    ));
    sender.set_leader(Some(2));
    assert_eq!(sender.step(), [(0, 1)]);
}

#[test]
fn a_leader_that_times_out_is_distrusted_and_is_left_once_it_is_replaced() {
    let mut sender = SteppedSender::warmed_up();
    sender.queue_batches::<2>();
    sender.step();
    sender.refuse(ErrorCode::REQUEST_TIMED_OUT);
    assert!(matches!(
        sender.actions[..],
        [
            SenderAction::Distrust { node: 1 },
            SenderAction::RefreshTopic(_)
        ]
    ));

    sender.set_leader(Some(2));
    assert_eq!(sender.step(), NOTHING);
    assert!(matches!(
        sender.actions[..],
        [SenderAction::Disconnect { node: 1, .. }]
    ));
}

#[test]
fn a_close_fails_what_is_left_and_says_which_records_may_be_written() {
    let mut sender = SteppedSender::with_id(PRODUCER);
    let [in_flight, waiting] = sender.queue_batches();
    sender.state.close_by = Some(sender.now + BACKOFF);
    assert_eq!(sender.step(), [(0, 0)]);
    assert_eq!(sender.wake_at, sender.state.close_by);

    sender.wait(BACKOFF);
    assert_eq!(sender.wake_at, None);
    sender
        .sender
        .shut_down(&mut sender.state, Ok(()), sender.now);
    assert!(failure(in_flight).may_have_been_written());
    assert!(!failure(waiting).may_have_been_written());
}
