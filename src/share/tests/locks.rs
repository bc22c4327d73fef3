//! Locks that are kept, lost, or in doubt.

use super::*;

#[tokio::test(start_paused = true)]
async fn locks_are_renewed_for_five_minutes_and_no_longer() {
    let cluster = cluster(1, 1);
    append(&cluster, 0, 2);
    let mut consumer = subscribed(builder(&cluster).set("max.poll.interval.ms", 3_600_000));
    let [in_time, too_late] = acks(&mut consumer).await;
    runtime::sleep(5 * MINUTE - SECOND).await;
    in_time.accept().await.unwrap();
    runtime::sleep(32 * SECOND).await;
    let error = too_late.accept().await.unwrap_err();
    assert!(error.to_string().contains("share.renew.max.ms"), "{error}");
    assert_eq!(drain(&mut consumer).await, [(1, 2)]);
}

#[tokio::test(start_paused = true)]
async fn kafka_4_1_cannot_renew() {
    let cluster = cluster(1, 1);
    cluster.limit_version::<ShareFetchRequest>(1);
    cluster.limit_version::<ShareAcknowledgeRequest>(1);
    append(&cluster, 0, 2);
    let mut consumer = subscribed(builder(&cluster).record_limit());
    let [quick, slow] = acks(&mut consumer).await;
    let error = quick.renew().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    runtime::sleep(29 * SECOND).await;
    quick.accept().await.unwrap();
    runtime::sleep(2 * SECOND).await;
    let error = slow.accept().await.unwrap_err();
    assert!(error.to_string().contains("cannot renew"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn an_ack_that_arrives_after_another_member_has_finished_the_record_is_in_doubt() {
    let cluster = cluster(1, 1);
    append(&cluster, 0, 1);
    let mut slow = subscribed(builder(&cluster).renew_for(Duration::ZERO));
    let [ack] = acks(&mut slow).await;
    runtime::sleep(25 * SECOND).await;
    cluster.on_next::<ShareAcknowledgeRequest>(Action::Delay(10 * SECOND));
    let outcome = ack.accept();

    let mut other = subscribed(builder(&cluster));
    assert_eq!(drain(&mut other).await, [(0, 2)]);
    let error = outcome.await.unwrap_err();
    assert!(
        error.may_have_been_written() && error.code().is_none(),
        "{error}"
    );
}

#[tokio::test(start_paused = true)]
async fn one_lock_that_ends_on_the_way_does_not_void_the_other_acks() {
    let cluster = cluster(1, 1);
    append(&cluster, 0, 1);
    let mut consumer = subscribed(builder(&cluster).renew_for(Duration::ZERO));
    let [old] = acks(&mut consumer).await;
    runtime::sleep(29 * SECOND).await;
    append(&cluster, 0, 2);
    let [young, renewed] = acks(&mut consumer).await;

    cluster.on_next::<ShareAcknowledgeRequest>(Action::Delay(2 * SECOND));
    let (old, young) = (old.accept(), young.accept());
    renewed.renew().await.unwrap();
    assert_eq!(old.await.unwrap_err().kind(), ErrorKind::NotAssigned);
    young.await.unwrap();
    renewed.accept().await.unwrap();
    assert_eq!(drain(&mut consumer).await, [(0, 2)]);
}

#[tokio::test(start_paused = true)]
async fn the_ack_of_an_earlier_delivery_does_not_settle_a_later_one() {
    let cluster = cluster(1, 1);
    append(&cluster, 0, 1);
    let mut consumer = subscribed(builder(&cluster));
    let [earlier] = acks(&mut consumer).await;
    // A new leader epoch on the same broker, which forgets its locks.
    cluster.move_leader(&partition(0), 1).unwrap();
    let [later] = acks(&mut consumer).await;
    assert!(earlier.reject().await.is_err());
    later.release().await.unwrap();
    assert_eq!(drain(&mut consumer).await, [(0, 2)]);
}

#[tokio::test(start_paused = true)]
async fn a_broken_connection_loses_its_locks_and_leaves_a_sent_ack_in_doubt() {
    let cluster = cluster(1, 1);
    append(&cluster, 0, 2);
    let mut consumer = subscribed(builder(&cluster));
    let [sent, open] = acks(&mut consumer).await;
    cluster.on_next::<ShareAcknowledgeRequest>(Action::CloseAfter);
    assert!(sent.accept().await.unwrap_err().may_have_been_written());
    assert!(!open.accept().await.unwrap_err().may_have_been_written());
    assert_eq!(drain(&mut consumer).await, [(1, 2)]);
    assert_eq!(consumer.metrics().get(Metric::LocksLost), 2);
}

#[tokio::test(start_paused = true)]
async fn a_leader_change_loses_the_locks_of_that_partition_only() {
    let cluster = cluster(2, 3);
    append(&cluster, 0, 1);
    append(&cluster, 2, 1);
    let mut consumer = subscribed(builder(&cluster));
    let [moved, stayed] = acks(&mut consumer).await;
    cluster.move_leader(&partition(0), 2).unwrap();
    let error = moved.accept().await.unwrap_err();
    assert_eq!(error.code(), Some(ErrorCode::NOT_LEADER_OR_FOLLOWER));
    stayed.accept().await.unwrap();
    assert_eq!(drain(&mut consumer).await, [(0, 1)]);
}

#[tokio::test(start_paused = true)]
async fn a_member_that_stays_away_leaves_and_can_still_settle() {
    let cluster = cluster(1, 2);
    append(&cluster, 0, 2);
    let limited = builder(&cluster).max_poll_records(1);
    let mut away = subscribed(limited.set("max.poll.interval.ms", 10_000));
    let probe = away.health_probe();
    let [held] = acks(&mut away).await;
    assert!(probe.health().is_ready());
    append(&cluster, 1, 1);
    let mut other = subscribed(builder(&cluster));
    let mut deliveries = drain(&mut other).await;
    deliveries.sort();
    assert_eq!(deliveries, [(0, 1), (1, 2)]);
    assert!(!probe.health().is_live());
    held.accept().await.unwrap();
    assert!(jobs(&mut away).await.is_empty());
    assert_eq!(away.member_state(), MemberState::Joined);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_consumer_releases_its_last_poll_and_accepts_the_one_before() {
    let cluster = cluster(1, 1);
    append(&cluster, 0, 3);
    let implicit = builder(&cluster).set("share.acknowledgement.mode", "implicit");
    let mut consumer = subscribed(implicit.max_poll_records(1));
    assert!(consumer.poll(MINUTE).await.unwrap().with_acks().is_err());
    assert_eq!(consumer.poll(MINUTE).await.unwrap().len(), 1);
    drop(consumer);
    let (mut next, start) = (subscribed(builder(&cluster)), runtime::now());
    let offsets = Vec::from_iter(jobs(&mut next).await.iter().map(|job| job.0.offset()));
    assert_eq!(offsets, [1, 2]);
    assert!(runtime::now() - start < SECOND);
}

#[tokio::test(start_paused = true)]
async fn closing_beside_a_silent_broker_keeps_its_time_limit_and_reports_the_ack() {
    let cluster = cluster(1, 1);
    append(&cluster, 0, 1);
    let mut consumer = subscribed(builder(&cluster));
    let [ack] = acks(&mut consumer).await;
    cluster.delay_replies(1, MINUTE).unwrap();
    let (outcome, start) = (ack.accept(), runtime::now());
    let error = consumer.close_within(4 * SECOND).await.unwrap_err();
    assert!(error.may_have_been_written() && outcome.await.is_err());
    assert!(runtime::now() - start <= 4 * SECOND);
}
