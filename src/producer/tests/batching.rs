//! Lingering, request sizes, the memory budget, and the choice of partition.

use futures_util::FutureExt;

use super::*;

fn records_per_partition(cluster: &Cluster, partitions: i32) -> Vec<usize> {
    (0..partitions)
        .map(|number| cluster.records(&partition(number)).len())
        .collect()
}

#[tokio::test(start_paused = true)]
async fn a_batch_lingers_unless_it_is_full_or_flushed() {
    let cluster = cluster(1, 1);
    let producer = impatient(&cluster)
        .linger(5 * SECOND)
        .batch_size(1000)
        .connect()
        .await
        .unwrap();
    let start = runtime::now();
    let seconds = || (runtime::now() - start).as_secs();
    offsets(send_each(&producer, 0..10).await).await;
    assert_eq!((seconds(), cluster.batches(&partition(0)).len()), (5, 1));

    let mut deliveries = send_each(&producer, 0..200).await;
    deliveries.remove(0).await.unwrap();
    assert!(seconds() == 5 && !deliveries.last().unwrap().is_finished());
    producer.flush().await.unwrap();
    assert!(seconds() == 5 && deliveries.iter().all(Delivery::is_finished));
    assert!(
        cluster
            .batches(&partition(0))
            .iter()
            .all(|batch| batch.bytes().len() <= 1000)
    );
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_lingers_only_while_busy_waits_for_the_reply_or_the_linger() {
    let cluster = cluster(2, 2);
    let producer = Producer::builder(&cluster.config())
        .linger(5 * SECOND)
        .linger_only_while_busy(true)
        .connect()
        .await
        .unwrap();
    let sizes = || Vec::from_iter(cluster.batches(&partition(0)).iter().map(|it| it.count()));
    for quiet_spell in [Duration::ZERO, HOUR] {
        runtime::sleep(quiet_spell).await;
        let start = runtime::now();
        send(&producer, "alone").await.await.unwrap();
        assert!(runtime::now() - start < SECOND);
    }

    // Ten records arrive while one request is in flight, and another broker is idle.
    cluster.delay_replies(1, 2 * SECOND).unwrap();
    let (start, mut deliveries) = (runtime::now(), Vec::new());
    for _ in 0..11 {
        deliveries.push(send(&producer, "busy").await);
        runtime::sleep(SECOND / 10).await;
    }
    let elsewhere = producer.send(TOPIC, Record::new("idle").partition(1)).await;
    elsewhere.unwrap().await.unwrap();
    assert_eq!((runtime::now() - start).as_secs(), 1);
    offsets(deliveries).await;
    assert_eq!(
        ((runtime::now() - start).as_secs(), sizes()),
        (4, vec![1, 1, 1, 10])
    );

    // A reply that takes longer than the linger is not waited for.
    cluster.delay_replies(1, 20 * SECOND).unwrap();
    drop(send(&producer, "slow").await);
    runtime::sleep(SECOND).await;
    drop(send(&producer, "behind it").await);
    let sent = || producer.metrics().get(Metric::BytesSent);
    runtime::sleep(4 * SECOND).await;
    let before = sent();
    runtime::sleep(2 * SECOND).await;
    assert!(sent() > before);
}

#[tokio::test(start_paused = true)]
async fn a_request_carries_every_ready_partition_up_to_its_size_limit() {
    for (limit, expected) in [(1 << 20, vec![6]), (2500, vec![2, 2, 2])] {
        let cluster = cluster(1, 6);
        let producer = impatient(&cluster)
            .set("max.request.size", limit)
            .connect()
            .await
            .unwrap();
        for number in 0..6 {
            producer
                .send(TOPIC, Record::new(&[0; 1000]).partition(number))
                .await
                .unwrap();
        }
        producer.close().await.unwrap();
        let requests = cluster.seen::<ProduceRequest>();
        assert_eq!(
            requests
                .iter()
                .map(|seen| seen.request.topic_data[0].partition_data.len())
                .collect::<Vec<_>>(),
            expected
        );
    }
}

#[tokio::test(start_paused = true)]
async fn slow_brokers_are_written_to_side_by_side() {
    let cluster = cluster(3, 30);
    let producer = impatient(&cluster).batch_size(0).connect().await.unwrap();
    let round = async |batches_each: i32| {
        for number in 0..30 * batches_each {
            producer
                .send(TOPIC, Record::new("x").partition(number % 30))
                .await
                .unwrap();
        }
        producer.flush().await.unwrap();
    };
    round(1).await;
    let gate = Gate::new();
    let held = gate.clone();
    cluster.intercept::<ProduceRequest>(move |_| Action::Hold(held.clone()));
    let before = cluster.seen::<ProduceRequest>().len();
    tokio::join!(round(8), async {
        runtime::sleep(SECOND * 2 / 5).await;
        let in_flight = cluster.seen::<ProduceRequest>().split_off(before);
        assert_eq!(
            in_flight
                .iter()
                .map(|seen| seen.request.topic_data[0].partition_data.len())
                .sum::<usize>(),
            150
        );
        gate.release();
    });
    assert_eq!(records_per_partition(&cluster, 30), [9; 30]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_broker_makes_sends_wait_within_the_budget() {
    let cluster = cluster(1, 3);
    cluster.delay_replies(1, SECOND * 2 / 5).unwrap();
    let producer = Producer::builder(&cluster.config())
        .buffer_memory(50_000)
        .connect()
        .await
        .unwrap();
    for sent in 1..=2000 {
        producer
            .send(TOPIC, Record::new(&[7; 500]).key(&sent.to_string()))
            .await
            .unwrap();
        assert!(producer.shared().state().accumulator.budget.used <= 50_000);
        assert!((sent - producer.metrics().get(Metric::RecordsWritten)) * 500 <= 50_000);
    }
    producer.close().await.unwrap();
    assert!(producer.metrics().get(Metric::BufferWaitMicros) > 0);
    assert_eq!(
        records_per_partition(&cluster, 3).iter().sum::<usize>(),
        2000
    );
}

#[tokio::test(start_paused = true)]
async fn lingering_batches_go_early_when_a_send_needs_their_room() {
    let cluster = cluster(1, 8);
    let producer = impatient(&cluster)
        .linger(8 * SECOND)
        .buffer_memory(4000)
        .connect()
        .await
        .unwrap();
    let start = runtime::now();
    for number in 0..8 {
        producer
            .send(TOPIC, Record::new("x").partition(number))
            .await
            .unwrap();
    }
    assert!(runtime::now() - start < SECOND);
}

#[tokio::test(start_paused = true)]
async fn small_records_do_not_starve_a_large_one_that_waits_for_room() {
    let cluster = cluster(1, 1);
    cluster.delay_replies(1, SECOND / 10).unwrap();
    let producer = impatient(&cluster)
        .batch_size(0)
        .buffer_memory(10_000)
        .connect()
        .await
        .unwrap();
    send_each(&producer, 0..20).await;
    let large = "x".repeat(9000);
    tokio::select! {
        biased;
        delivery = send(&producer, &large) => assert!(delivery.await.unwrap().offset() <= Some(21)),
        _ = send_each(&producer, 20..2000) => panic!("the small records passed it"),
    }
}

#[tokio::test(start_paused = true)]
async fn a_loop_of_sends_on_one_thread_lets_the_sender_run() {
    let cluster = cluster(1, 1);
    let producer = impatient(&cluster).connect().await.unwrap();
    for _ in 0..8000 {
        producer.send(TOPIC, Record::new(&[0; 1000])).await.unwrap();
    }
    assert!(producer.metrics().get(Metric::RecordsWritten) > 0);
}

#[tokio::test(start_paused = true)]
async fn try_send_waits_for_neither_metadata_nor_room() {
    let cluster = cluster(1, 1);
    let producer = impatient(&cluster)
        .buffer_memory(5000)
        .connect()
        .await
        .unwrap();
    let try_send = || producer.try_send(TOPIC, Record::new(&[0; 3000]));
    assert!(
        try_send()
            .unwrap_err()
            .to_string()
            .contains("partitions_for")
    );
    assert_eq!(
        producer.partitions_for(TOPIC).await.unwrap()[0].leader(),
        Some(1)
    );
    let first = try_send().unwrap();
    assert_eq!(try_send().unwrap_err().kind(), ErrorKind::BufferFull);
    first.await.unwrap();
    assert_eq!(try_send().unwrap().await.unwrap().offset(), Some(1));
}

#[tokio::test(start_paused = true)]
async fn a_bulk_send_that_is_cut_short_has_queued_exactly_the_records_that_it_says() {
    let cluster = cluster(1, 1);
    let producer = impatient(&cluster)
        .buffer_memory(8000)
        .batch_size(1000)
        .connect()
        .await
        .unwrap();
    producer.partitions_for(TOPIC).await.unwrap();
    let values = numbers(0..3000);
    let records: Vec<_> = values.iter().map(Record::new).collect();
    let mut deliveries = Vec::new();
    assert!(
        producer
            .send_all(TOPIC, &records, &mut deliveries)
            .now_or_never()
            .is_none()
    );
    assert!((1..3000).contains(&deliveries.len()));
    producer
        .send_all(TOPIC, &records[deliveries.len()..], &mut deliveries)
        .await
        .unwrap();
    assert_eq!(offsets(deliveries).await, (0..3000).collect::<Vec<_>>());
    assert_eq!(log(&cluster), values);
}

#[tokio::test(start_paused = true)]
async fn records_without_keys_fill_whole_batches_and_avoid_leaderless_partitions() {
    let cluster = cluster(1, 4);
    cluster.set_leader(&partition(3), None);
    let producer = impatient(&cluster)
        .batch_size(1000)
        .connect()
        .await
        .unwrap();
    for _ in 0..900 {
        producer.send(TOPIC, Record::new(&[0; 90])).await.unwrap();
    }
    producer.close().await.unwrap();
    let counts = records_per_partition(&cluster, 4);
    assert!(
        counts[..3].iter().all(|count| (200..400).contains(count)) && counts[3] == 0,
        "{counts:?}"
    );
    assert_eq!(producer.metrics().get(Metric::BatchesWritten), 100);
}

#[tokio::test(start_paused = true)]
async fn a_slow_broker_gets_fewer_of_the_records_without_keys() {
    let share_of_the_slow = async |setting: &str, value: &str| {
        let cluster = cluster(2, 2);
        let builder = Producer::builder(&cluster.config())
            .batch_size(500)
            .delivery_timeout(9000 * SECOND);
        let producer = builder.set(setting, value).connect().await.unwrap();
        send(&producer, "0").await.await.unwrap();
        cluster.delay_replies(2, SECOND).unwrap();
        for _ in 0..400 {
            producer.send(TOPIC, Record::new(&[0; 400])).await.unwrap();
            runtime::sleep(SECOND / 100).await;
        }
        producer.close().await.unwrap();
        records_per_partition(&cluster, 2)[1]
    };
    let even = share_of_the_slow("partitioner.adaptive.partitioning.enable", "false").await;
    let adaptive = share_of_the_slow("partitioner.adaptive.partitioning.enable", "true").await;
    let strict = share_of_the_slow("partitioner.availability.timeout.ms", "50").await;
    assert!(
        even > 120 && adaptive < 60 && strict < adaptive,
        "{even} {adaptive} {strict}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_key_keeps_its_partition_while_that_has_no_leader() {
    let cluster = cluster(1, 5);
    let partition_of_key = async |producer: &Producer| {
        producer
            .send(TOPIC, Record::new("x").key("key"))
            .await
            .unwrap()
            .await
            .map(|written| written.partition())
    };
    let home = partition_of_key(&impatient(&cluster).build().unwrap())
        .await
        .unwrap();
    cluster.set_leader(&partition(home), None);
    let error = partition_of_key(&impatient(&cluster).build().unwrap())
        .await
        .unwrap_err();
    assert_eq!(error.partition(), Some(&partition(home)));
}

#[tokio::test(start_paused = true)]
async fn an_idle_topic_leaves_the_refreshes_and_keeps_its_sequences() {
    let cluster = cluster(1, 1);
    let producer = warmed_up(&cluster).await;
    runtime::sleep(1000 * SECOND).await;
    producer.shared().network.refresh_metadata();
    runtime::sleep(SECOND).await;
    assert_eq!(
        cluster
            .seen::<MetadataRequest>()
            .pop()
            .unwrap()
            .request
            .topics
            .unwrap()
            .len(),
        0
    );
    send(&producer, "1").await.await.unwrap();
    assert_eq!(stamps(&cluster), [(0, 0), (0, 1)]);
}

#[tokio::test(start_paused = true)]
async fn settings_that_conflict_are_refused_and_defaults_give_way() {
    let cluster = cluster(1, 1);
    let builder = || Producer::builder(&cluster.config());
    let conflicts = [
        (
            builder().delivery_timeout(SECOND).linger(SECOND),
            "must be more than linger.ms (1000)",
        ),
        (
            builder().acks(Acks::Leader).set("enable.idempotence", true),
            "acks=1",
        ),
        (
            builder().transactional_id("t").set("retries", 0),
            "retries=0",
        ),
        (
            builder()
                .compression(crate::Compression::Gzip)
                .compression_level(10),
            "1 to 9",
        ),
    ];
    for (builder, cause) in conflicts {
        let error = builder.build().unwrap_err();
        assert!(
            error.kind() == ErrorKind::Config && error.to_string().contains(cause),
            "{error}"
        );
    }
    let hasty = builder().delivery_timeout(5 * SECOND).build().unwrap();
    assert_eq!(hasty.shared().options.delivery_timeout, 5 * SECOND);
    let patient = builder()
        .request_timeout(200 * SECOND)
        .acks(Acks::Leader)
        .build()
        .unwrap();
    assert_eq!(
        patient.shared().options.delivery_timeout,
        Duration::from_millis(200_005)
    );
    assert!(!patient.shared().options.idempotent);
}

#[tokio::test(start_paused = true)]
async fn batches_stay_large_when_the_partitions_outnumber_those_that_memory_holds() {
    let cluster = cluster(1, 200);
    let producer = impatient(&cluster)
        .linger(Duration::ZERO)
        .set("buffer.memory", 1 << 20)
        .connect()
        .await
        .unwrap();
    cluster.delay_replies(1, SECOND / 100).unwrap();
    let mut quiet = None;
    for number in 0..50_000 {
        producer
            .send(TOPIC, Record::new(&[0; 100]).partition(1 + number % 199))
            .await
            .unwrap();
        if number == 20_000 {
            quiet = Some(send(&producer, "quiet").await);
        }
    }
    assert!(
        quiet.unwrap().is_finished(),
        "a quiet partition waits only for what is older"
    );
    producer.close().await.unwrap();
    let batches: usize = (0..200)
        .map(|number| cluster.batches(&partition(number)).len())
        .sum();
    assert!(batches < 50_000 / 10, "{batches}");
}

#[tokio::test(start_paused = true)]
async fn a_service_that_answers_requests_without_acks_keeps_its_connection() {
    let cluster = cluster(1, 1);
    cluster.intercept::<ProduceRequest>(|_| {
        Action::Raw(bytes::Bytes::from_static(&[0, 1, 0, 0, 0, 0, 0]))
    });
    let producer = impatient(&cluster)
        .acks(Acks::None)
        .batch_size(0)
        .connect()
        .await
        .unwrap();
    for _ in 0..5 {
        send_each(&producer, 0..10).await;
        producer.flush().await.unwrap();
        runtime::sleep(SECOND).await;
    }
    let seen = cluster.seen::<ProduceRequest>();
    assert_eq!(
        (
            seen.len(),
            producer.metrics().get(Metric::ConnectionFailures)
        ),
        (50, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn the_first_send_to_a_topic_asks_about_that_topic_alone() {
    let cluster = Cluster::in_memory(3);
    let producer = impatient(&cluster).connect().await.unwrap();
    for topic in numbers(0..100) {
        producer
            .send(&topic, Record::new("x"))
            .await
            .unwrap()
            .await
            .unwrap();
    }
    let asked: usize = cluster
        .seen::<MetadataRequest>()
        .iter()
        .flat_map(|seen| &seen.request.topics)
        .map(Vec::len)
        .sum();
    assert!(asked <= 300, "{asked}");
}
