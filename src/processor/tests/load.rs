//! How busy the calls are under a backlog, and who gets them.

use super::*;

const HANDLER_TIME: Duration = Duration::from_millis(10);

fn fill(cluster: &Cluster, partitions: i32, each: usize, size: usize) {
    let value = vec![b'v'; size];
    let batch = (100_000 / size).clamp(1, each);
    for partition in 0..partitions {
        for _ in 0..each / batch {
            let values = std::iter::repeat_n(&value, batch);
            cluster.append(&TopicPartition::new(TOPIC, partition), values);
        }
    }
}

/// The records done in `time`, from the first on.
async fn done_in(done: &Log<(i32, i64)>, time: Duration) -> Vec<(i32, i64)> {
    until(|| done.len() > 0).await;
    let before = done.len();
    sleep(time).await;
    done.all().split_off(before)
}

#[tokio::test(start_paused = true)]
async fn nine_calls_in_ten_are_busy_and_every_partition_is_served() {
    let cases = [
        (8, 2000, 200, Order::Key),
        (64, 500, 200, Order::Partition),
        (1000, 100, 200, Order::Partition),
        (8, 1000, 20_000, Order::Key),
    ];
    for case @ (partitions, each, size, order) in cases {
        let (cluster, done) = (cluster(partitions), Log::new());
        fill(&cluster, partitions, each, size);
        cluster.delay_replies(1, SECOND / 500).unwrap();
        let processor = processor(&cluster).order(order);
        let _instance = Instance::taking(processor, &done, |_| HANDLER_TIME);
        let done = done_in(&done, SECOND).await;
        assert!(done.len() >= 6400 * 9 / 10, "{case:?}: {}", done.len());
        let served = std::collections::BTreeSet::from_iter(done.iter().map(|record| record.0));
        assert_eq!(served.len(), partitions as usize, "{case:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_hang_in_one_partition_leave_some_to_a_partition_that_starts_later() {
    let (cluster, done) = (cluster(2), Log::new());
    write(&cluster, 0, &"x".repeat(200)).await;
    let processor = processor(&cluster).order(Order::Unordered);
    let probe = processor.health_probe();
    let _instance = Instance::taking(processor, &done, by_key);
    until(|| probe.health().running() > 0).await;
    sleep(SECOND).await;
    write(&cluster, 1, "abc").await;
    until(|| committed(&cluster, 1) == 3).await;
}

#[tokio::test(start_paused = true)]
async fn a_note_is_not_used_where_it_does_not_belong() {
    let (cluster, done) = (cluster(1), Log::new());
    let name = TopicPartition::new(TOPIC, 0);
    write(&cluster, 0, "axbc").await;
    let first = Instance::taking(processor(&cluster).order(Order::Key), &done, by_key);
    until(|| done.len() == 3).await;
    first.stop().await.unwrap();
    let note = cluster.committed(GROUP, &name).unwrap().metadata;

    let cases = [
        (1, note.clone(), vec![1]),
        (0, note.clone(), vec![0, 1, 2, 3]),
        (1, note[..note.len() - 2].to_owned(), vec![1, 2, 3]),
        (1, "host-7".to_owned(), vec![1, 2, 3]),
    ];
    for (offset, metadata, expected) in cases {
        let next = crate::OffsetAndMetadata::new(offset).with_metadata(&metadata);
        commit(&cluster, 0, next).await;
        let done = Log::new();
        let instance = Instance::taking(processor(&cluster), &done, |_| SECOND);
        until(|| committed(&cluster, 0) == 4).await;
        instance.stop().await.unwrap();
        assert_eq!(offsets(&done), expected, "{metadata}");
    }
}

#[tokio::test(start_paused = true)]
async fn records_that_replace_finished_ones_after_a_truncation_are_not_skipped() {
    let (cluster, done) = (cluster(1), Log::new());
    write(&cluster, 0, "axb").await;
    write(&cluster, 0, "c").await;
    let first = Instance::taking(processor(&cluster).order(Order::Key), &done, by_key);
    until(|| done.len() == 3).await;
    first.stop().await.unwrap();
    cluster.truncate(&TopicPartition::new(TOPIC, 0), 3);
    write(&cluster, 0, "de").await;

    let done = Log::new();
    let _second = Instance::taking(processor(&cluster), &done, |_| SECOND);
    until(|| committed(&cluster, 0) == 5).await;
    assert_eq!(offsets(&done), [1, 3, 4]);
}

#[tokio::test(start_paused = true)]
async fn a_broker_that_refuses_the_note_gets_the_plain_offset() {
    let (cluster, done) = (cluster(1), Log::new());
    cluster.intercept::<OffsetCommitRequest>(|seen| {
        let metadata = &seen.request.topics[0].partitions[0].committed_metadata;
        if metadata.as_deref().unwrap_or_default().is_empty() {
            Action::Pass
        } else {
            Action::Fail(ErrorCode::OFFSET_METADATA_TOO_LARGE)
        }
    });
    write(&cluster, 0, "axb").await;
    let instance = Instance::taking(processor(&cluster).order(Order::Key), &done, by_key);
    until(|| done.len() == 2 && committed(&cluster, 0) == 1).await;
    instance.stop().await.unwrap();
}
