//! A stream for each partition.

use std::collections::BTreeMap;

use super::*;

fn split(builder: ConsumerBuilder) -> PartitionStreams {
    let consumer = subscribed(builder.manual_acks());
    consumer.into_partition_streams().unwrap()
}

async fn soon<T>(work: impl Future<Output = T>) -> T {
    let outcome = runtime::timeout_at(runtime::now() + 20 * SECOND, work).await;
    outcome.expect("it is held up")
}

async fn next_streams<const N: usize>(streams: &mut PartitionStreams) -> [PartitionStream; N] {
    let mut by_partition = BTreeMap::new();
    while by_partition.len() < N {
        let stream = soon(streams.next_stream()).await.unwrap().unwrap();
        by_partition.insert(stream.partition().clone(), stream);
    }
    Vec::from_iter(by_partition.into_values())
        .try_into()
        .unwrap()
}

async fn next_offset(stream: &mut PartitionStream) -> Option<i64> {
    soon(stream.recv()).await.unwrap().map(|it| it.offset())
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_is_not_read_holds_up_no_other() {
    for cap in [None, Some(100)] {
        let cluster = cluster(1, 2, 0);
        for _ in 0..300 {
            append(&cluster, 0, 100);
        }
        let mut builder = member(&cluster, Kind::Eager);
        if let Some(cap) = cap {
            builder = builder.max_unfinished_records(cap);
        }
        let mut streams = split(builder);
        let [mut unread, mut busy] = next_streams(&mut streams).await;
        assert_eq!(next_offset(&mut unread).await, Some(0));
        // Longer than `max.poll.interval.ms`.
        runtime::sleep(10 * MINUTE).await;

        for _ in 0..300 {
            append(&cluster, 1, 100);
        }
        let mut count = 0;
        while count < 30_000 {
            let records = soon(busy.next_records()).await.unwrap().unwrap();
            assert!((1..=500).contains(&records.len()));
            assert!(
                records
                    .iter()
                    .map(|it| it.offset() as usize)
                    .eq(count..count + records.len())
            );
            count += records.len();
        }
        assert!(
            runtime::timeout_at(runtime::now() + MINUTE, busy.recv())
                .await
                .is_none()
        );
        assert_eq!(
            [committed(&cluster, 0), committed(&cluster, 1)],
            [Some(0), Some(30_000)]
        );
        assert_eq!(next_offset(&mut unread).await, Some(1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_revoke_waits_for_the_records_in_hand_and_for_no_others() {
    for kind in KINDS {
        let cluster = cluster(1, 2, 10);
        let mut streams = split(member(&cluster, kind));
        let [mut first, mut second] = next_streams(&mut streams).await;
        for offset in 0..3 {
            assert_eq!(next_offset(&mut first).await, Some(offset));
        }
        let closing = async {
            let start = runtime::now();
            streams.close().await.unwrap();
            runtime::now() - start
        };
        let work = async {
            runtime::sleep(3 * SECOND).await;
            assert!(first.is_revoked());
            next_offset(&mut first).await
        };
        let (took, last) = tokio::join!(closing, work);
        assert!(
            last.is_none() && (3 * SECOND..5 * SECOND).contains(&took),
            "{took:?}"
        );
        assert_eq!(
            [committed(&cluster, 0), committed(&cluster, 1)],
            [Some(3), Some(0)]
        );
        assert_eq!(next_offset(&mut second).await, None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_is_dropped_is_an_error_and_then_starts_again() {
    let cluster = cluster(1, 1, 10);
    let mut streams = split(member(&cluster, Kind::Eager));
    let [mut stream] = next_streams(&mut streams).await;
    for offset in 0..3 {
        assert_eq!(next_offset(&mut stream).await, Some(offset));
    }
    drop(stream);
    runtime::sleep(MINUTE).await;
    assert_eq!(committed(&cluster, 0), Some(2));
    let error = streams.next_stream().await.unwrap_err();
    assert_eq!(
        (error.kind(), error.partition()),
        (ErrorKind::Application, Some(&partition(0)))
    );
    let [mut stream] = next_streams(&mut streams).await;
    assert_eq!(next_offset(&mut stream).await, Some(2));

    drop(streams);
    runtime::sleep(MINUTE).await;
    assert_eq!(next_offset(&mut stream).await, None);
    assert_eq!(
        (committed(&cluster, 0), cluster.members(GROUP).len()),
        (Some(2), 0)
    );
}

#[tokio::test(start_paused = true)]
async fn an_error_of_one_partition_goes_to_its_stream_and_a_seek_ends_it() {
    let cluster = cluster(1, 1, 10);
    let mut streams = split(member(&cluster, Kind::Eager).offset_reset(OffsetReset::None));
    let [mut stream] = next_streams(&mut streams).await;
    assert_eq!(
        soon(stream.recv()).await.unwrap_err().kind(),
        ErrorKind::NoOffset
    );
    for (to, commit) in [(4, 4), (8, 8), (1, 1)] {
        stream.seek(0).unwrap();
        stream.seek(to).unwrap();
        assert_eq!(next_offset(&mut stream).await, Some(to));
        runtime::sleep(MINUTE).await;
        assert_eq!(committed(&cluster, 0), Some(commit));
    }
    assert_eq!(stream.seek(-1).unwrap_err().kind(), ErrorKind::InvalidUse);
}

#[tokio::test(start_paused = true)]
async fn a_lost_partition_and_a_recreated_topic_each_get_a_new_stream() {
    let cluster = cluster(1, 1, 10);
    let mut streams = split(member(&cluster, Kind::Cooperative).partition_eof(true));
    let [mut stream] = next_streams(&mut streams).await;
    let records = soon(stream.next_records()).await.unwrap().unwrap();
    assert_eq!(
        (records.len(), records.partition_eofs()[0].offset()),
        (10, 10)
    );

    cluster.evict_member(GROUP, &cluster.members(GROUP)[0]);
    let [mut again] = next_streams(&mut streams).await;
    assert_eq!(next_offset(&mut stream).await, None);
    assert_eq!(next_offset(&mut again).await, Some(0));

    cluster.delete_topic(TOPIC);
    cluster.create_topic(TOPIC, 1).unwrap();
    append(&cluster, 0, 1);
    let [mut recreated] = next_streams(&mut streams).await;
    assert_eq!(next_offset(&mut again).await, None);
    assert_eq!(next_offset(&mut recreated).await, Some(0));
}

#[tokio::test(start_paused = true)]
async fn a_fatal_error_ends_every_stream() {
    let cluster = cluster(1, 1, 0);
    let twin = || member(&cluster, Kind::Eager).group_instance_id("only");
    let mut streams = split(twin());
    let [mut stream] = next_streams(&mut streams).await;
    let _successor = split(twin());
    assert_eq!(
        soon(streams.next_stream()).await.unwrap_err().kind(),
        ErrorKind::Fenced
    );
    assert_eq!(next_offset(&mut stream).await, None);
    assert!(soon(streams.next_stream()).await.unwrap().is_none());
}

#[tokio::test(start_paused = true)]
async fn streams_need_acks_and_a_subscription() {
    let cluster = cluster(1, 1, 0);
    let builder = || member(&cluster, Kind::Eager);
    for (consumer, lack) in [
        (subscribed(builder()), "manual_acks"),
        (builder().manual_acks().build().unwrap(), "subscription"),
    ] {
        assert_says(&consumer.into_partition_streams().unwrap_err(), &[lack]);
    }
}
