use super::*;

async fn acks(consumer: &mut Consumer) -> Vec<Ack> {
    consumer
        .poll(MINUTE)
        .await
        .unwrap()
        .with_acks()
        .unwrap()
        .map(|(_, ack)| ack)
        .collect()
}

#[tokio::test(start_paused = true)]
async fn the_commit_stops_at_the_first_unfinished_record() {
    let cluster = cluster(1, 1, 5);
    let mut consumer = subscribed(member(&cluster, Kind::Eager).manual_acks());
    let mut acks = Vec::from_iter(acks(&mut consumer).await.into_iter().map(Some));
    for (finished, expected) in [(4, 0), (0, 1), (2, 1), (1, 3), (3, 5)] {
        acks[finished].take().unwrap().done();
        runtime::sleep(6 * SECOND).await;
        assert_eq!(committed(&cluster, 0), Some(expected));
    }
}

#[tokio::test(start_paused = true)]
async fn at_the_cap_poll_hands_out_nothing_and_the_member_stays() {
    for builder in [
        |it: ConsumerBuilder| it.max_unfinished_records(6),
        |it: ConsumerBuilder| it.max_unfinished_bytes(6 * 8),
    ] {
        let cluster = cluster(1, 2, 4);
        let mut consumer = subscribed(builder(
            member(&cluster, Kind::Eager)
                .manual_acks()
                .max_poll_interval(MINUTE),
        ));
        let mut records = consumer.poll(MINUTE).await.unwrap();
        assert_eq!(
            (
                records.len(),
                read_for(&mut consumer, 10 * MINUTE).await.len()
            ),
            (6, 0)
        );
        let ack = records.take_ack().unwrap();
        let (rest, ()) = tokio::join!(acks(&mut consumer), async {
            runtime::sleep(SECOND).await;
            ack.done()
        });
        assert_eq!(
            (rest.len(), consumer.metrics().get(Metric::Rebalances)),
            (2, 1)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_dropped_ack_is_reported_and_no_commit_passes_it() {
    let cluster = cluster(1, 1, 3);
    let mut consumer = subscribed(member(&cluster, Kind::Eager).manual_acks());
    let mut held = acks(&mut consumer).await;
    drop(held.remove(1));
    held.into_iter().for_each(Ack::done);
    assert_eq!(consumer.poll(MINUTE).await.unwrap_err().offset(), Some(1));
    consumer.commit_sync().await.unwrap();
    assert_eq!(committed(&cluster, 0), Some(1));

    consumer.seek(&partition(0), 1).unwrap();
    acks(&mut consumer).await.into_iter().for_each(Ack::done);
    consumer.close().await.unwrap();
    assert_eq!(committed(&cluster, 0), Some(3));
}

#[tokio::test(start_paused = true)]
async fn an_ack_from_an_earlier_assignment_changes_nothing() {
    let cluster = cluster(1, 1, 3);
    let mut consumer = subscribed(member(&cluster, Kind::Kip848).manual_acks());
    let old = acks(&mut consumer).await;
    cluster.evict_member(GROUP, &cluster.members(GROUP)[0]);
    let new = acks(&mut consumer).await;
    assert!(old.iter().all(Ack::is_revoked) && !new[0].is_revoked());
    old.into_iter().for_each(Ack::done);
    consumer.commit_sync().await.unwrap();
    assert_eq!(committed(&cluster, 0), Some(0));
}

#[tokio::test(start_paused = true)]
async fn close_drains_until_its_deadline_and_reports_what_may_repeat() {
    let cluster = cluster(1, 1, 3);
    let mut consumer = subscribed(
        member(&cluster, Kind::Cooperative)
            .manual_acks()
            .drain_timeout(20 * SECOND),
    );
    let (mut events, start) = (consumer.events(), runtime::now());
    let mut held = acks(&mut consumer).await;
    let finish_one = async {
        runtime::sleep(10 * SECOND).await;
        held.remove(0).done();
    };
    tokio::join!(consumer.close(), finish_one).0.unwrap();
    assert_eq!(
        (committed(&cluster, 0), (runtime::now() - start).as_secs()),
        (Some(1), 20)
    );
    assert!(
        matches!(news(&mut events).pop(), Some(ConsumerEvent::DrainTimedOut { offsets, .. }) if offsets == (1..3))
    );
}

#[tokio::test(start_paused = true)]
async fn a_seek_forgives_no_record_that_was_given_up_after_the_error() {
    for give_up in [drop, Ack::release] {
        let cluster = cluster(1, 1, 10);
        let mut consumer = subscribed(member(&cluster, Kind::Eager).manual_acks());
        let mut held = acks(&mut consumer).await;
        drop(held.remove(7));
        assert_eq!(consumer.poll(MINUTE).await.unwrap_err().offset(), Some(7));
        give_up(held.remove(3));
        held.into_iter().for_each(Ack::done);
        consumer.seek(&partition(0), 7).unwrap();
        consumer.commit_sync().await.unwrap();
        assert_eq!(committed(&cluster, 0), Some(3));
        assert_eq!(consumer.poll(MINUTE).await.unwrap_err().offset(), Some(3));

        // Now that it is reported, the application may skip it.
        consumer.seek(&partition(0), 4).unwrap();
        acks(&mut consumer).await.into_iter().for_each(Ack::done);
        consumer.close().await.unwrap();
        assert_eq!(committed(&cluster, 0), Some(10));
    }
}

#[tokio::test(start_paused = true)]
async fn a_seek_by_time_settles_only_the_drops_that_it_brings_again() {
    let cluster = cluster(1, 1, 3);
    let mut consumer = subscribed(member(&cluster, Kind::Eager).manual_acks());
    drop(acks(&mut consumer).await);
    consumer.seek_to_beginning([&partition(0)]).unwrap();
    let again = acks(&mut consumer).await;
    assert_eq!(again.len(), 3);
    drop(again);
    consumer.seek_to_end([&partition(0)]).unwrap();
    assert_eq!(consumer.poll(MINUTE).await.unwrap_err().offset(), Some(0));
}

#[tokio::test(start_paused = true)]
async fn a_program_may_collect_its_whole_cap_from_one_partition_among_idle_ones() {
    let cluster = cluster(1, 12, 0);
    cluster.append(&partition(0), ["v"; 5000]);
    let builder = member(&cluster, Kind::Eager).manual_acks();
    let mut consumer = subscribed(builder.max_unfinished_records(1000));
    let mut times = Vec::new();
    for _ in 0..5 {
        let mut held = Vec::new();
        while held.len() < 1000 {
            let more = acks(&mut consumer).await;
            assert!(!more.is_empty(), "it stops at {}", held.len());
            held.extend(more);
        }
        held.into_iter().for_each(Ack::done);
        times.push(runtime::now());
    }
    assert!(times[4] - times[0] < SECOND);
}

#[tokio::test(start_paused = true)]
async fn at_the_default_caps_a_program_may_collect_them_and_a_stuck_partition_starves_no_other() {
    for (value_bytes, collected) in [(1, 10_000), (100_000, 600)] {
        let cluster = cluster(1, 12, 0);
        for _ in 0..collected / 5 {
            cluster.append(&partition(0), vec![vec![0; value_bytes]; 5]);
        }
        let mut consumer = subscribed(member(&cluster, Kind::Eager).manual_acks());
        let mut held = Vec::new();
        let mut collect = async |count: usize| {
            while held.len() < count {
                let more = acks(&mut consumer).await;
                assert!(!more.is_empty(), "it stops at {}", held.len());
                held.extend(more);
            }
        };
        collect(collected).await;
        for _ in 0..collected / 50 {
            cluster.append(&partition(1), vec![vec![0; value_bytes]; 5]);
        }
        collect(collected + collected / 10).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_seek_past_the_end_of_the_log_notes_nothing_there_as_finished() {
    let cluster = cluster(1, 1, 2);
    let mut first = subscribed(member(&cluster, Kind::Eager).manual_acks());
    let mut held = acks(&mut first).await;
    held.pop().unwrap().done();
    first.pause([&partition(0)]).unwrap();
    first.seek(&partition(0), 1000).unwrap();
    first.close().await.unwrap();

    cluster.append(&partition(0), ["new"]);
    let mut second = subscribed(member(&cluster, Kind::Eager).manual_acks());
    let records = second.poll(MINUTE).await.unwrap();
    assert_eq!(Vec::from_iter(records.iter().map(|it| it.offset())), [0, 2]);
}

#[tokio::test(start_paused = true)]
async fn what_a_paused_partition_has_read_ahead_makes_room_for_the_others() {
    let cluster = cluster(1, 2, 0);
    cluster.append(&partition(0), [vec![0; 10], vec![0; 20_000]]);
    let builder = member(&cluster, Kind::Eager).manual_acks();
    let mut consumer = subscribed(builder.max_unfinished_bytes(10_000).max_poll_records(1));
    acks(&mut consumer).await.into_iter().for_each(Ack::done);
    consumer.pause([&partition(0)]).unwrap();
    cluster.append(&partition(1), ["v"]);
    acks(&mut consumer).await.pop().unwrap().done();
    consumer.resume([&partition(0)]).unwrap();
    assert_eq!(acks(&mut consumer).await.len(), 1);
}
