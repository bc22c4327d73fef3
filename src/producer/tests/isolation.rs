//! Healthy partitions beside dead ones, and topics that fall idle.

use super::*;

const DEAD: &str = "dead";

/// Sends to the topic for ever, from several tasks, as fast as the producer takes the records.
async fn flood(producer: &Producer, topic: &str, size: usize) {
    let one_task = async |_| {
        loop {
            if producer
                .send(topic, Record::new(&vec![0; size]))
                .await
                .is_err()
            {
                runtime::sleep(SECOND).await;
            }
        }
    };
    futures_util::future::join_all((0..3).map(one_task)).await;
}

/// The longest time from a send to its success, over five minutes.
async fn slowest_delivery(producer: &Producer, size: usize) -> Duration {
    let mut slowest = Duration::ZERO;
    for _ in 0..100 {
        runtime::sleep(3 * SECOND).await;
        let start = runtime::now();
        let value = vec![0; size];
        producer
            .try_send(TOPIC, Record::new(&value).partition(0))
            .unwrap();
        producer
            .send(TOPIC, Record::new(&value).partition(0))
            .await
            .unwrap()
            .await
            .unwrap();
        slowest = slowest.max(runtime::now() - start);
    }
    slowest
}

#[tokio::test(start_paused = true)]
async fn sends_to_a_dead_topic_leave_room_for_a_healthy_one() {
    let deaths: [fn(&Cluster); 3] = [
        |cluster| cluster.delete_topic(DEAD),
        |cluster| cluster.delay_replies(2, HOUR).unwrap(),
        |cluster| {
            cluster.intercept::<ProduceRequest>(|seen| match seen.node {
                2 => Action::Fail(ErrorCode::REQUEST_TIMED_OUT),
                _ => Action::Pass,
            });
        },
    ];
    for kill in deaths {
        for (buffer_memory, batch_size, partitions, size) in
            [(1 << 20, 16 << 10, 20, 5000), (8 << 10, 200, 3, 100)]
        {
            let cluster = cluster(2, 1);
            cluster.auto_create_topics(false);
            cluster.create_topic(DEAD, partitions).unwrap();
            for number in 0..partitions {
                cluster
                    .move_leader(&TopicPartition::new(DEAD, number), 2)
                    .unwrap()
            }
            let builder = Producer::builder(&cluster.config())
                .buffer_memory(buffer_memory)
                .batch_size(batch_size);
            let producer = builder.connect().await.unwrap();
            for topic in [TOPIC, DEAD] {
                producer
                    .send(topic, Record::new("x"))
                    .await
                    .unwrap()
                    .await
                    .unwrap();
            }
            kill(&cluster);
            tokio::select! {
                biased;
                slowest = slowest_delivery(&producer, size) => assert!(slowest < SECOND, "{slowest:?}"),
                () = flood(&producer, DEAD, size) => {}
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn records_without_keys_avoid_a_stalled_partition_that_has_had_its_share() {
    let cluster = cluster(2, 2);
    let producer = Producer::builder(&cluster.config())
        .buffer_memory(64 << 10)
        .connect()
        .await
        .unwrap();
    send(&producer, "0").await.await.unwrap();
    cluster.delay_replies(2, HOUR).unwrap();
    while producer
        .try_send(TOPIC, Record::new(&[0; 1000]).partition(1))
        .is_ok()
    {}
    runtime::sleep(2 * SECOND).await;
    let start = runtime::now();
    for _ in 0..500 {
        producer.send(TOPIC, Record::new(&[0; 1000])).await.unwrap();
    }
    assert!(runtime::now() - start < 5 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_send_that_was_held_back_goes_on_when_its_partition_recovers() {
    let cluster = cluster(1, 1);
    let producer = impatient(&cluster)
        .buffer_memory(8 << 10)
        .batch_size(0)
        .connect()
        .await
        .unwrap();
    cluster.set_leader(&partition(0), None);
    let (deliveries, ()) = tokio::join!(send_each(&producer, 0..50), async {
        runtime::sleep(3 * SECOND).await;
        cluster.set_leader(&partition(0), Some(1));
    });
    assert_eq!(offsets(deliveries).await, Vec::from_iter(0..50));
}

#[tokio::test(start_paused = true)]
async fn records_leave_a_leader_that_is_cut_off_within_one_request_timeout() {
    for cut_off in 1..=3 {
        let cluster = cluster(3, 1);
        cluster.move_leader(&partition(0), cut_off).unwrap();
        let producer = Producer::builder(&cluster.config())
            .batch_size(0)
            .connect()
            .await
            .unwrap();
        send(&producer, "0").await.await.unwrap();

        let epoch = cluster.batches(&partition(0))[0].leader_epoch().unwrap();
        cluster.intercept::<MetadataRequest>(move |seen| match seen.node == cut_off {
            true => Action::edit(move |reply: &mut MetadataResponse| {
                for partition in reply
                    .topics
                    .iter_mut()
                    .flat_map(|topic| &mut topic.partitions)
                {
                    (partition.leader_id, partition.leader_epoch) = (cut_off, epoch);
                }
            }),
            false => Action::Pass,
        });
        cluster.intercept::<ProduceRequest>(move |seen| match seen.node == cut_off {
            true => Action::edit(|reply: &mut ProduceResponse| {
                let row = &mut reply.responses[0].partition_responses[0];
                (row.error_code, row.current_leader) =
                    (ErrorCode::REQUEST_TIMED_OUT, Default::default());
            }),
            false => Action::Pass,
        });
        cluster.delay_replies(cut_off, 27 * SECOND).unwrap();
        cluster.move_leader(&partition(0), cut_off % 3 + 1).unwrap();

        let start = runtime::now();
        assert_eq!(
            offsets(send_each(&producer, 1..9).await).await,
            Vec::from_iter(1..9)
        );
        assert!(
            runtime::now() - start < 30 * SECOND,
            "{:?}",
            runtime::now() - start
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_producer_id_is_asked_of_another_broker_when_one_keeps_refusing() {
    let cluster = cluster(3, 1);
    let mut refusing = std::collections::BTreeSet::new();
    cluster.intercept::<InitProducerIdRequest>(move |seen| {
        if refusing.len() < 2 {
            refusing.insert(seen.node);
        }
        if refusing.contains(&seen.node) {
            Action::Fail(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS)
        } else {
            Action::Pass
        }
    });
    warmed_up(&cluster).await;
}

#[tokio::test(start_paused = true)]
async fn try_send_works_after_a_quiet_spell_and_knows_of_new_partitions() {
    let cluster = cluster(1, 1);
    let producer = impatient(&cluster).connect().await.unwrap();
    producer.partitions_for(TOPIC).await.unwrap();
    producer
        .try_send(TOPIC, Record::new("0"))
        .unwrap()
        .await
        .unwrap();
    runtime::sleep(HOUR).await;
    cluster.add_partitions(TOPIC, 2).unwrap();
    runtime::sleep(HOUR).await;
    producer
        .try_send(TOPIC, Record::new("1").partition(1))
        .unwrap()
        .await
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_idle_topic_is_followed_again_once_it_is_sent_to() {
    let cluster = cluster(2, 1);
    let producer = warmed_up(&cluster).await;
    runtime::sleep(HOUR).await;
    cluster.stop_broker(1).unwrap();
    assert_eq!(
        producer
            .try_send(TOPIC, Record::new("1"))
            .unwrap()
            .await
            .unwrap()
            .offset(),
        Some(1)
    );
}

#[tokio::test(start_paused = true)]
async fn an_idle_topic_that_is_deleted_is_forgotten_and_not_created_again() {
    let cluster = cluster(1, 1);
    let producer = warmed_up(&cluster).await;
    runtime::sleep(HOUR).await;
    cluster.delete_topic(TOPIC);
    runtime::sleep(HOUR).await;
    let before = cluster.seen::<MetadataRequest>().len();
    runtime::sleep(HOUR).await;
    assert_eq!(cluster.leader(&partition(0)), None);
    assert!(
        cluster.seen::<MetadataRequest>()[before..]
            .iter()
            .all(|seen| seen.request.topics == Some(Vec::new()))
    );
    drop(producer);
}

#[tokio::test(start_paused = true)]
async fn topics_that_come_and_go_do_not_use_up_slots() {
    let cluster = cluster(1, 1);
    cluster.auto_create_topics(false);
    let producer = warmed_up(&cluster).await;
    for topic in numbers(0..10) {
        cluster.create_topic(&topic, 5).unwrap();
        producer
            .send(&topic, Record::new("x"))
            .await
            .unwrap()
            .await
            .unwrap();
        cluster.delete_topic(&topic);
        runtime::sleep(HOUR).await;
    }
    assert_eq!(producer.shared().state().accumulator.slot_count(), 6);
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_was_forgotten_by_mistake_reuses_no_sequence() {
    for is_transactional in [false, true] {
        let cluster = cluster(1, 1);
        cluster.set_transaction_version(1);
        let builder =
            impatient(&cluster).transactional_id(if is_transactional { "ledger" } else { "" });
        let producer = builder.connect().await.unwrap();
        for value in numbers(0..2) {
            if is_transactional {
                transactions::holding(&producer, &value)
                    .await
                    .commit()
                    .await
                    .unwrap();
            } else {
                send(&producer, &value).await.await.unwrap();
            }
            let hidden = cluster.intercept::<MetadataRequest>(|_| {
                Action::edit(|reply: &mut MetadataResponse| reply.topics.clear())
            });
            runtime::sleep(HOUR / 2).await;
            hidden.remove();
        }
        assert_eq!(log(&cluster), numbers(0..2));
    }
}
