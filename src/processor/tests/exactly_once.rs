//! The exactly-once loop through aborts, doubt and rebalances.

use super::*;
use crate::{consumer::Records, testing::Release};

const COPIES: &str = "copies";

fn copier(cluster: &Cluster, config: &Config, id: &str) -> ExactlyOnce {
    let _ = cluster.create_topic(COPIES, 1);
    ExactlyOnce::new(config, GROUP, [TOPIC]).transactional_id(id)
}

/// Copies each value, takes a while, and then ends as `ending` says for the number of calls so far.
fn start(
    copier: ExactlyOnce,
    time: Duration,
    ending: fn(usize) -> Result<(), BoxError>,
) -> (Instance, Log<()>) {
    let calls = Log::new();
    let log = calls.clone();
    let handler = async move |records: &Records, output: &Output| {
        for record in records {
            output
                .send(COPIES, Record::from_parts(None, record.value()))
                .await?;
        }
        log.add(());
        sleep(time).await;
        ending(log.len())
    };
    (Instance::start(|stop| copier.run(handler, stop)), calls)
}

/// The committed output, sorted.
fn copies(cluster: &Cluster) -> String {
    let records = cluster.committed_records(&TopicPartition::new(COPIES, 0));
    let mut bytes = Vec::from_iter(records.into_iter().flat_map(|record| record.value.unwrap()));
    bytes.sort_unstable();
    String::from_utf8(bytes).unwrap()
}

#[tokio::test(start_paused = true)]
async fn after_an_abort_the_loop_goes_back_to_the_committed_offsets_or_to_where_it_started() {
    let cluster = cluster(2);
    write(&cluster, 0, "old").await;
    let config = config(&cluster)
        .set("auto.offset.reset", "latest")
        .set("max.poll.records", 2);
    let ending = |calls| match calls {
        1 => Err("not yet".into()),
        3 => panic!("boom"),
        _ => Ok(()),
    };
    let (instance, _) = start(copier(&cluster, &config, "one"), SECOND, ending);
    sleep(10 * SECOND).await;
    write(&cluster, 0, "abcde").await;
    write(&cluster, 1, "fgh").await;
    until(|| (committed(&cluster, 0), committed(&cluster, 1)) == (8, 3)).await;
    instance.stop().await.unwrap();
    assert_eq!(copies(&cluster), "abcdefgh");
    assert_eq!(cluster.records(&TopicPartition::new(COPIES, 0)).len(), 12);
}

#[tokio::test(start_paused = true)]
async fn a_failed_send_aborts_and_a_commit_in_doubt_is_settled_without_a_second_copy() {
    let cluster = cluster(1);
    write(&cluster, 0, "ab").await;
    cluster.on_next::<ProduceRequest>(Action::Fail(ErrorCode::INVALID_RECORD));
    let config = config(&cluster).set("max.block.ms", 2000);
    cluster.intercept::<EndTxnRequest>(|seen| {
        if seen.request.committed {
            Action::DelayReply(5 * SECOND)
        } else {
            Action::Pass
        }
    });
    let (instance, calls) = start(copier(&cluster, &config, "one"), SECOND, |_| Ok(()));
    sleep(60 * SECOND).await;
    instance.stop().await.unwrap();
    assert_eq!(
        (copies(&cluster), calls.len(), committed(&cluster, 0)),
        ("ab".into(), 2, 2)
    );
}

#[tokio::test(start_paused = true)]
async fn the_loop_commits_ahead_of_a_revoke_and_a_member_that_dropped_out_commits_nothing() {
    let protocols = [
        ("partition.assignment.strategy", "range"),
        ("partition.assignment.strategy", "cooperative-sticky"),
        ("group.protocol", "consumer"),
    ];
    for ((key, value), drops_out) in protocols
        .into_iter()
        .flat_map(|protocol| [(protocol, false), (protocol, true)])
    {
        let cluster = cluster(2);
        write(&cluster, 0, "ab").await;
        write(&cluster, 1, "cd").await;
        let config = config(&cluster).set(key, value).set(
            "max.poll.interval.ms",
            if drops_out { 10_000 } else { 50_000 },
        );
        let (slow, slow_calls) = start(copier(&cluster, &config, "slow"), 30 * SECOND, |_| Ok(()));
        until(|| slow_calls.len() == 1).await;
        let (quick, quick_calls) = start(copier(&cluster, &config, "quick"), SECOND, |_| Ok(()));
        sleep(200 * SECOND).await;
        slow.stop().await.unwrap();
        quick.stop().await.unwrap();
        assert_eq!(
            (copies(&cluster), quick_calls.len() > 0),
            ("abcd".into(), drops_out),
            "{value} {drops_out}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_loop_ends_when_it_is_fenced_or_keeps_failing_or_the_broker_is_too_old() {
    let run = async |prepare: fn(&Cluster), ending, twin: bool| {
        let cluster = cluster(1);
        prepare(&cluster);
        write(&cluster, 0, "a").await;
        let (instance, calls) = start(
            copier(&cluster, &config(&cluster), "one").retries(2),
            5 * SECOND,
            ending,
        );
        if twin {
            until(|| calls.len() == 1).await;
            Producer::builder(&cluster.config())
                .transactional_id("one")
                .build()?
                .init_transactions()
                .await?;
        }
        let error = instance.task.await.unwrap().unwrap_err();
        assert_eq!(
            (copies(&cluster), committed(&cluster, 0)),
            (String::new(), 0)
        );
        Result::<_>::Ok((error.kind(), calls.len()))
    };
    assert_eq!(
        run(|_| (), |_| Ok(()), true).await.unwrap(),
        (ErrorKind::Fenced, 1)
    );
    assert_eq!(
        run(|_| (), |_| Err("never".into()), false).await.unwrap(),
        (ErrorKind::Application, 3)
    );
    assert_eq!(
        run(|old| old.act_as(Release::V2_1), |_| Ok(()), false)
            .await
            .unwrap(),
        (ErrorKind::Unsupported, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn every_start_is_committed_in_a_transaction_before_the_handler_runs() {
    let cluster = cluster(2);
    write(&cluster, 0, "ab").await;
    write(&cluster, 1, "c").await;
    let config = config(&cluster).set("auto.offset.reset", "latest");
    commit(&cluster, 0, 1).await;
    cluster.intercept::<ListOffsetsRequest>(|_| Action::DelayReply(SECOND / 2));
    let (instance, calls) = start(copier(&cluster, &config, "one"), Duration::MAX, |_| Ok(()));
    until(|| calls.len() == 1).await;
    instance.task.abort();
    assert_eq!(
        (
            committed(&cluster, 1),
            cluster.seen::<OffsetCommitRequest>().len()
        ),
        (1, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_deleted_input_topic_does_not_hold_up_the_other() {
    let cluster = cluster(1);
    cluster.auto_create_topics(false);
    cluster.create_topic("doomed", 1).unwrap();
    cluster.create_topic(COPIES, 1).unwrap();
    let copier =
        ExactlyOnce::new(&config(&cluster), GROUP, [TOPIC, "doomed"]).transactional_id("one");
    let (instance, calls) = start(copier, SECOND / 10, |_| Ok(()));
    sleep(10 * SECOND).await;
    cluster.append(&TopicPartition::new("doomed", 0), ["x"]);
    until(|| calls.len() == 1).await;
    cluster.delete_topic("doomed");
    write(&cluster, 0, "ab").await;
    sleep(10 * SECOND).await;
    assert_eq!(copies(&cluster), "ab");
    instance.stop().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn offsets_of_a_topics_former_life_are_neither_committed_nor_sought_in_the_new_one() {
    let endings: [fn(usize) -> Result<(), BoxError>; 2] = [
        |_| Ok(()),
        |calls| {
            if calls == 2 {
                Err("not yet".into())
            } else {
                Ok(())
            }
        },
    ];
    for ending in endings {
        let cluster = cluster(1);
        write(&cluster, 0, "00").await;
        let (instance, calls) = start(
            copier(&cluster, &config(&cluster), "one"),
            10 * SECOND,
            ending,
        );
        until(|| committed(&cluster, 0) == 2).await;
        write(&cluster, 0, "1").await;
        until(|| calls.len() == 2).await;
        cluster.delete_topic(TOPIC);
        cluster.create_topic(TOPIC, 1).unwrap();
        write(&cluster, 0, "abcde").await;
        until(|| calls.len() == 3).await;
        assert_eq!(committed(&cluster, 0), 0);
        instance.stop().await.unwrap();
        assert!(copies(&cluster).ends_with("abcde"), "{}", copies(&cluster));
    }
}

#[tokio::test(start_paused = true)]
async fn transactions_of_offsets_alone_neither_use_up_nor_renew_the_handlers_retries() {
    let cluster = cluster(2);
    write(&cluster, 0, "a").await;
    for _ in 0..3 {
        cluster.on_next::<TxnOffsetCommitRequest>(Action::Fail(ErrorCode::ILLEGAL_GENERATION));
    }
    cluster.delay_replies(1, SECOND / 100).unwrap();
    cluster.intercept::<FetchRequest>(|_| Action::DelayReply(3 * SECOND));
    let (instance, calls) = start(
        copier(&cluster, &config(&cluster), "one").retries(2),
        SECOND,
        |_| Err("never".into()),
    );
    for _ in 0..100 {
        cluster.append_batch(
            &TopicPartition::new(TOPIC, 1),
            &crate::record::RecordBatch::marker(7, 0, false, 0),
        );
        sleep(SECOND).await;
    }
    assert_eq!(
        (instance.stop().await.unwrap_err().kind(), calls.len()),
        (ErrorKind::Application, 3)
    );
}

/// Fails on `x` as `verdict` says, and copies the rest.
struct Picky(Verdict);

impl Transform for Picky {
    type Error = BoxError;

    async fn transform(&mut self, records: &Records, output: &Output) -> Result<(), BoxError> {
        for record in records {
            if record.value() == Some(b"x") {
                return Err("not x".into());
            }
            let copy = Record::from_parts(None, record.value());
            output.send(COPIES, copy).await?;
        }
        Ok(())
    }

    fn classify(&self, _: &BoxError) -> Verdict {
        self.0
    }
}

#[tokio::test(start_paused = true)]
async fn the_search_for_failing_records_may_outlast_the_poll_interval() {
    let cluster = cluster(2);
    write(&cluster, 0, "axbxc").await;
    write(&cluster, 1, "xdex").await;
    let config = config(&cluster).set("max.poll.interval.ms", 5000);
    let copier = copier(&cluster, &config, "one").on_failure(OnFailure::Skip);
    let probe = copier.health_probe();
    let _instance = Instance::start(|stop| copier.run_transform(Picky(Verdict::Retry), stop));
    until(|| (committed(&cluster, 0), committed(&cluster, 1)) == (5, 4)).await;
    let health = probe.health();
    assert_eq!((copies(&cluster).as_str(), health.skipped()), ("abcde", 4));
    assert_eq!(health.metrics().unwrap().get(Metric::PartitionsLost), 0);
}

#[tokio::test(start_paused = true)]
async fn a_bad_record_stops_the_loop_at_its_offset() {
    let cluster = cluster(1);
    write(&cluster, 0, "abcxd").await;
    let copier = copier(&cluster, &config(&cluster), "one");
    let run = copier.run_transform(Picky(Verdict::BadRecord), sleep(600 * SECOND));
    assert_eq!(run.await.unwrap_err().offset(), Some(3));
    assert_eq!(
        (copies(&cluster).as_str(), committed(&cluster, 0)),
        ("abc", 3)
    );
}

#[tokio::test(start_paused = true)]
async fn neither_an_outage_nor_a_failure_of_kafka_gives_a_record_up() {
    let cluster = cluster(1);
    write(&cluster, 0, "ax").await;
    let skipper = || copier(&cluster, &config(&cluster), "one").on_failure(OnFailure::Skip);
    let waiting = skipper();
    let probe = waiting.health_probe();
    let instance = Instance::start(|stop| waiting.run_transform(Picky(Verdict::Outage), stop));
    sleep(1000 * SECOND).await;
    assert!(probe.health().outage().is_some() && !probe.health().is_ready());
    instance.stop().await.unwrap();

    let refusal = ErrorCode::TOPIC_AUTHORIZATION_FAILED;
    cluster.intercept::<ProduceRequest>(move |_| Action::Fail(refusal));
    let run = skipper().run_transform(Picky(Verdict::BadRecord), sleep(600 * SECOND));
    assert_eq!(run.await.unwrap_err().code(), Some(refusal));
    assert_eq!(committed(&cluster, 0), 0);
}

#[tokio::test(start_paused = true)]
async fn a_state_of_a_newer_version_stops_the_loop() {
    let cluster = cluster(1);
    write(&cluster, 0, "a").await;
    let next = crate::OffsetAndMetadata::new(0).with_metadata("ottla-state:2:AA");
    commit(&cluster, 0, next).await;
    let copier = copier(&cluster, &config(&cluster), "one").on_failure(OnFailure::Skip);
    let run = copier.run_transform(Picky(Verdict::Retry), sleep(600 * SECOND));
    assert_eq!(run.await.unwrap_err().kind(), ErrorKind::Corrupt);
}

/// Our own limit refuses the first letter, and the topic's the second.
#[tokio::test(start_paused = true)]
async fn a_record_too_large_for_a_dead_letter_leaves_a_pointer() {
    let cluster = cluster(1);
    let values = [5000, 2000, 10].map(|size| vec![b'v'; size]);
    cluster.append(&TopicPartition::new(TOPIC, 0), values);
    let config = config(&cluster).set("max.request.size", 4000);
    let copier = copier(&cluster, &config, "one").retries(0);
    cluster.set_topic_config(COPIES, "max.message.bytes", 1000);
    let copier = copier.on_failure(OnFailure::DeadLetter(COPIES.into()));
    let fail = async |_: &Records, _: &Output| Err("bad".into());
    let _instance = Instance::start(|stop| copier.run(fail, stop));
    until(|| committed(&cluster, 0) == 3).await;
    assert_eq!(copies(&cluster), "v".repeat(10));
    let letters = cluster.committed_records(&TopicPartition::new(COPIES, 0));
    assert_eq!(letters.len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_that_cannot_be_written_ends_the_loop() {
    let cluster = cluster(1);
    write(&cluster, 0, "x").await;
    let refusal = ErrorCode::TOPIC_AUTHORIZATION_FAILED;
    cluster.intercept::<ProduceRequest>(move |_| Action::Fail(refusal));
    let copier = copier(&cluster, &config(&cluster), "one");
    let copier = copier.on_failure(OnFailure::DeadLetter(COPIES.into()));
    let run = copier.run_transform(Picky(Verdict::Retry), sleep(6000 * SECOND));
    assert_eq!(run.await.unwrap_err().code(), Some(refusal));
}
