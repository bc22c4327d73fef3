//! Transactions under faults, in both protocols.

use futures_util::FutureExt;

use super::*;
use crate::{GroupMetadata, OffsetAndMetadata};

pub(super) const ID: &str = "ledger";

/// A cluster under each protocol.
pub(super) fn clusters() -> [Cluster; 2] {
    [1, 2].map(|version| {
        let cluster = cluster(3, 2);
        cluster.set_transaction_version(version);
        cluster
    })
}

pub(super) fn transactional(cluster: &Cluster) -> Producer {
    impatient(cluster)
        .transactional_id(ID)
        .max_block(20 * SECOND)
        .build()
        .unwrap()
}

/// An open transaction whose one record has been acknowledged.
pub(super) async fn holding(producer: &Producer, value: &str) -> Transaction {
    let transaction = producer.begin_transaction().await.unwrap();
    transaction
        .send(TOPIC, Record::new(value).partition(0))
        .await
        .unwrap()
        .await
        .unwrap();
    transaction
}

fn offset(next: i64) -> [(TopicPartition, OffsetAndMetadata); 1] {
    [(partition(1), next.into())]
}

#[tokio::test(start_paused = true)]
async fn each_protocol_sends_its_own_versions() {
    for (cluster, versions) in clusters().iter().zip([(11, 4, 4, 1), (13, 5, 5, 0)]) {
        let transaction = holding(&transactional(cluster), "a").await;
        transaction
            .send_offsets(offset(5), &GroupMetadata::new("g"))
            .await
            .unwrap();
        transaction.commit().await.unwrap();
        let used = (
            cluster.seen::<ProduceRequest>()[0].version,
            cluster.seen::<TxnOffsetCommitRequest>()[0].version,
            cluster.seen::<EndTxnRequest>()[0].version,
            cluster.seen::<AddPartitionsToTxnRequest>().len(),
        );
        assert_eq!(
            (
                used,
                cluster.committed("g", &partition(1)).unwrap().offset()
            ),
            (versions, 5)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_late_end_does_not_touch_the_next_transaction() {
    for cluster in clusters() {
        let producer = transactional(&cluster);
        let gate = Gate::new();
        cluster.on_next::<EndTxnRequest>(Action::Hold(gate.clone()));
        holding(&producer, "committed")
            .await
            .commit()
            .await
            .unwrap();
        let next = holding(&producer, "aborted").await;
        gate.release();
        runtime::sleep(SECOND).await;
        next.abort().await.unwrap();
        assert_eq!(log(&cluster), ["committed"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_broker_that_cannot_bump_the_epoch_gets_no_transaction_after_an_unanswered_end() {
    let cluster = cluster(1, 1);
    cluster.act_as(Release::V2_1);
    let producer = transactional(&cluster);
    holding(&producer, "a").await.commit().await.unwrap();
    cluster.on_next::<EndTxnRequest>(Action::DropRequest);
    holding(&producer, "b").await.commit().await.unwrap();
    let error = producer.begin_transaction().await.unwrap_err();
    assert_eq!(
        (error.kind(), error.recovery()),
        (ErrorKind::Unsupported, Recovery::Fatal)
    );
    assert_eq!(log(&cluster), ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn a_commit_of_unknown_outcome_can_only_be_repeated() {
    let faults: [fn() -> Action<EndTxnRequest>; 2] = [
        || Action::DropReply,
        || Action::FailAfter(ErrorCode::UNKNOWN_SERVER_ERROR),
    ];
    for fault in faults {
        for cluster in clusters() {
            let producer = transactional(&cluster);
            let transaction = holding(&producer, "a").await;
            let failing = cluster.intercept::<EndTxnRequest>(move |_| fault());
            assert!(transaction.commit().now_or_never().is_none());
            assert_eq!(
                transaction.abort().await.unwrap_err().kind(),
                ErrorKind::InvalidUse
            );
            let error = transaction.commit().await.unwrap_err();
            assert_eq!(
                (error.recovery(), error.may_have_been_written()),
                (Recovery::Retry, true)
            );
            assert_eq!(
                producer.begin_transaction().await.unwrap_err().kind(),
                ErrorKind::Timeout
            );
            failing.remove();
            transaction.commit().await.unwrap();
            holding(&producer, "b").await.commit().await.unwrap();
            assert_eq!(log(&cluster), ["a", "b"]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_coordinator_that_has_forgotten_an_unanswered_commit_does_not_prove_an_abort() {
    for cluster in clusters() {
        let transaction = holding(&transactional(&cluster), "a").await;
        cluster.on_next::<EndTxnRequest>(Action::CloseAfter);
        cluster.on_next::<EndTxnRequest>(Action::Fail(ErrorCode::INVALID_TXN_STATE));
        let error = transaction.commit().await.unwrap_err();
        assert_eq!(
            (error.recovery(), error.may_have_been_written()),
            (Recovery::Fatal, true)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_token_whose_commit_a_late_request_has_wiped_is_not_called_aborted() {
    let [cluster, _] = clusters();
    let producer = transactional(&cluster);
    let first = holding(&producer, "a").await;
    // An unanswered EndTxn calls for a new epoch, and the first request for that is held up.
    let gate = Gate::new();
    cluster.on_next::<EndTxnRequest>(Action::DropRequest);
    cluster.on_next::<InitProducerIdRequest>(Action::Hold(gate.clone()));
    first.commit().await.unwrap();
    let token = holding(&producer, "b").await.prepare().await.unwrap();
    let outcome = producer.commit_prepared(&token).await.unwrap();
    assert_eq!(outcome, TransactionOutcome::Committed);
    runtime::sleep(SECOND).await;

    gate.release();
    runtime::sleep(SECOND).await;
    let outcomes = [
        producer.commit_prepared(&token).await.unwrap(),
        producer.abort_prepared(&token).await.unwrap(),
    ];
    assert_eq!(outcomes, [TransactionOutcome::Unknown; 2]);
    assert_eq!(log(&cluster), ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn closing_during_a_commit_says_that_it_may_have_happened() {
    for cluster in clusters() {
        let producer = transactional(&cluster);
        let transaction = holding(&producer, "a").await;
        cluster.on_next::<EndTxnRequest>(Action::DropReply);
        let (commit, close) =
            tokio::join!(biased; transaction.commit(), producer.close_within(SECOND));
        assert!(
            commit.unwrap_err().may_have_been_written()
                && close.unwrap_err().may_have_been_written()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_send_that_failed_unseen_fails_the_commit_and_spares_the_next_transaction() {
    let codes = [
        ErrorCode::INVALID_RECORD,
        ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER,
        ErrorCode::NOT_LEADER_OR_FOLLOWER,
    ];
    for code in codes {
        for cluster in clusters() {
            let producer = transactional(&cluster);
            let transaction = holding(&producer, "lost").await;
            let inits = cluster.seen::<InitProducerIdRequest>().len();
            let refusing = cluster.intercept::<ProduceRequest>(move |_| Action::Fail(code));
            transaction
                .send(TOPIC, Record::new("hole").partition(0))
                .await
                .unwrap();
            let error = transaction.commit().await.unwrap_err();
            let facts = (
                error.recovery(),
                error.code(),
                error.may_have_been_written(),
            );
            assert_eq!(facts, (Recovery::AbortTransaction, Some(code), false));
            transaction.abort().await.unwrap();
            refusing.remove();
            holding(&producer, "next").await.commit().await.unwrap();
            assert_eq!(log(&cluster), ["next"]);
            let aborted_at = cluster.seen::<EndTxnRequest>()[0].at;
            assert!(
                cluster.seen::<InitProducerIdRequest>()[inits..]
                    .iter()
                    .all(|bump| bump.at >= aborted_at)
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_send_or_offsets_refused_at_once_fail_the_commit_too() {
    for cluster in clusters() {
        let producer = transactional(&cluster);
        let transaction = holding(&producer, "a").await;
        transaction
            .send(TOPIC, Record::new(&vec![0; 2 << 20]))
            .await
            .unwrap_err();
        assert_eq!(
            transaction
                .send(TOPIC, Record::new("b"))
                .await
                .unwrap_err()
                .kind(),
            ErrorKind::TooLarge
        );
        assert_eq!(
            transaction.commit().await.unwrap_err().kind(),
            ErrorKind::TooLarge
        );

        let transaction = holding(&producer, "c").await;
        cluster.on_next::<TxnOffsetCommitRequest>(Action::Fail(ErrorCode::ILLEGAL_GENERATION));
        let error = transaction
            .send_offsets(offset(1), &GroupMetadata::new("g"))
            .await
            .unwrap_err();
        assert_eq!(error.recovery(), Recovery::AbortTransaction);
        assert_eq!(
            transaction.commit().await.unwrap_err().code(),
            Some(ErrorCode::ILLEGAL_GENERATION)
        );
        assert!(log(&cluster).is_empty());
        assert_eq!(producer.metrics().get(Metric::TransactionsAborted), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn work_that_races_a_commit_is_in_it_or_refused() {
    for cluster in clusters() {
        let producer = transactional(&cluster);
        let group = GroupMetadata::new("g");
        let transaction = holding(&producer, "a").await;
        cluster.on_next::<ProduceRequest>(Action::Delay(SECOND));
        cluster.on_next::<TxnOffsetCommitRequest>(Action::Delay(SECOND * 3 / 2));
        transaction
            .send(TOPIC, Record::new("b").partition(0))
            .await
            .unwrap();
        assert!(
            transaction
                .send_offsets(offset(1), &group)
                .now_or_never()
                .is_none()
        );
        let late_send = || transaction.send(TOPIC, Record::new("late").partition(0));
        let (commit, record, offsets) = tokio::join!(biased; transaction.commit(), late_send(), transaction.send_offsets(offset(2), &group));
        commit.unwrap();
        let next = holding(&producer, "c").await;
        for error in [
            record.unwrap_err(),
            offsets.unwrap_err(),
            late_send().await.unwrap_err(),
        ] {
            assert_eq!(error.kind(), ErrorKind::InvalidUse);
        }
        drop(transaction);
        next.commit().await.unwrap();
        assert_eq!(log(&cluster), ["a", "b", "c"]);
        assert_eq!(cluster.committed("g", &partition(1)).unwrap().offset(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_fenced_or_expired_producer_never_initializes_again() {
    for replaced in [true, false] {
        for cluster in clusters() {
            let producer = transactional(&cluster);
            let transaction = holding(&producer, "zombie").await;
            match replaced {
                true => transactional(&cluster).init_transactions().await.unwrap(),
                false => cluster.expire_transactional_id(ID),
            }
            let inits = cluster.seen::<InitProducerIdRequest>().len();
            transaction
                .send(TOPIC, Record::new("more").partition(0))
                .await
                .unwrap();
            for error in [
                transaction.commit().await.unwrap_err(),
                producer.begin_transaction().await.unwrap_err(),
            ] {
                assert_eq!(
                    (error.kind(), error.recovery()),
                    (ErrorKind::Fenced, Recovery::Fatal)
                );
                assert_eq!(error.to_string().matches("is fenced").count(), 1, "{error}");
            }
            runtime::sleep(60 * SECOND).await;
            assert_eq!(
                (
                    cluster.seen::<InitProducerIdRequest>().len(),
                    log(&cluster).len()
                ),
                (inits, 0)
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn busy_and_moving_coordinators_are_waited_for() {
    for cluster in clusters() {
        cluster.configure(|settings| settings.marker_delay = SECOND / 4);
        cluster.on_next::<InitProducerIdRequest>(Action::Fail(
            ErrorCode::COORDINATOR_LOAD_IN_PROGRESS,
        ));
        let producer = transactional(&cluster);
        for value in numbers(0..4) {
            let transaction = holding(&producer, &value).await;
            cluster.move_coordinator(ID, cluster.coordinator(ID) % 3 + 1);
            transaction.commit().await.unwrap();
        }
        runtime::sleep(SECOND).await;
        assert_eq!(log(&cluster), numbers(0..4));
    }
}

#[tokio::test(start_paused = true)]
async fn transactions_go_on_when_the_epochs_run_out() {
    for cluster in clusters() {
        cluster.configure(|settings| settings.first_producer_epoch = i16::MAX - 4);
        let producer = transactional(&cluster);
        for value in numbers(0..6) {
            let token = holding(&producer, &value).await.prepare().await.unwrap();
            assert_eq!(
                producer.commit_prepared(&token).await.unwrap(),
                TransactionOutcome::Committed
            );
        }
        let batches = cluster.batches(&partition(0));
        assert_ne!(
            batches[0].stamp().producer_id,
            batches.last().unwrap().stamp().producer_id
        );
        assert_eq!(log(&cluster), numbers(0..6));
    }
}

#[tokio::test(start_paused = true)]
async fn dropping_or_closing_aborts_and_fails_what_was_not_sent() {
    for cluster in clusters() {
        let producer = transactional(&cluster);
        assert_eq!(
            producer
                .send(TOPIC, Record::new("outside"))
                .await
                .unwrap_err()
                .kind(),
            ErrorKind::InvalidUse
        );
        let transaction = holding(&producer, "dropped").await;
        assert_eq!(
            producer.begin_transaction().await.unwrap_err().kind(),
            ErrorKind::InvalidUse
        );
        let unsent = transaction
            .send(TOPIC, Record::new("unsent").partition(0))
            .await
            .unwrap();
        drop(transaction);
        assert_eq!(unsent.await.unwrap_err().kind(), ErrorKind::Aborted);
        producer
            .begin_transaction()
            .await
            .unwrap()
            .commit()
            .await
            .unwrap();
        holding(&producer, "kept").await.commit().await.unwrap();
        let open = holding(&producer, "closed").await;
        producer.close().await.unwrap();
        assert!(!open.commit().await.unwrap_err().may_have_been_written());
        let ends: Vec<_> = cluster
            .seen::<EndTxnRequest>()
            .iter()
            .map(|end| end.request.committed)
            .collect();
        assert_eq!(
            (ends, log(&cluster)),
            (vec![false, true, false], vec!["kept".to_owned()])
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_open_transaction_warns_before_the_broker_aborts_it() {
    for cluster in clusters() {
        let (events, producer) = (CapturedLog::warnings(), transactional(&cluster));
        let warnings = || events.containing("80%").len();
        let transaction = holding(&producer, "slow").await;
        runtime::sleep(47 * SECOND).await;
        assert_eq!(warnings(), 0);
        runtime::sleep(2 * SECOND).await;
        assert_eq!(warnings(), 1);
        runtime::sleep(60 * SECOND).await;
        let error = transaction.commit().await.unwrap_err();
        assert!(
            error.to_string().contains("transaction.timeout.ms") && !error.may_have_been_written(),
            "{error}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_token_tells_how_its_transaction_really_ended_and_never_ends_a_later_one() {
    use TransactionOutcome::{Aborted, Committed, Unknown};
    for cluster in clusters() {
        let producer = transactional(&cluster);
        let other = impatient(&cluster).build().unwrap();
        let first = holding(&producer, "first").await.prepare().await.unwrap();
        assert_eq!(
            producer.begin_transaction().await.unwrap_err().kind(),
            ErrorKind::InvalidUse
        );
        assert_eq!(other.commit_prepared(&first).await.unwrap(), Committed);
        assert_eq!(other.abort_prepared(&first).await.unwrap(), Committed);
        assert_eq!(producer.commit_prepared(&first).await.unwrap(), Committed);

        let second = holding(&producer, "second").await.prepare().await.unwrap();
        assert_eq!(producer.commit_prepared(&first).await.unwrap(), Unknown);
        assert_eq!(producer.abort_prepared(&second).await.unwrap(), Aborted);
        assert_eq!(other.commit_prepared(&second).await.unwrap(), Aborted);
        assert_eq!(
            other.commit_prepared(&first).await.unwrap(),
            Unknown,
            "the abort was another transaction's"
        );

        let empty = producer
            .begin_transaction()
            .await
            .unwrap()
            .prepare()
            .await
            .unwrap();
        let timed_out = holding(&producer, "timed out")
            .await
            .prepare()
            .await
            .unwrap();
        assert!(empty.is_empty() && producer.commit_prepared(&empty).await.unwrap() == Committed);
        runtime::sleep(100 * SECOND).await;
        assert_eq!(other.commit_prepared(&timed_out).await.unwrap(), Aborted);
        cluster.expire_transactional_id(ID);
        assert_eq!(other.commit_prepared(&timed_out).await.unwrap(), Unknown);
        assert_eq!(log(&cluster), ["first"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_token_survives_being_saved_and_a_damaged_one_is_refused() {
    let cluster = cluster(1, 1);
    let producer = impatient(&cluster)
        .transactional_id(" a:b é ")
        .build()
        .unwrap();
    let token = holding(&producer, "a").await.prepare().await.unwrap();
    let text = token.to_string();
    assert_eq!(
        format!("\u{feff}{text}\r\n")
            .parse::<PreparedTransaction>()
            .unwrap(),
        token
    );
    for (end, _) in text.char_indices() {
        text[..end].parse::<PreparedTransaction>().unwrap_err();
    }
    assert!(
        text.replacen(":1:", ":2:", 1)
            .parse::<PreparedTransaction>()
            .unwrap_err()
            .to_string()
            .contains("newer")
    );
}

#[tokio::test(start_paused = true)]
async fn a_commit_is_in_doubt_after_any_code_that_can_follow_its_write() {
    let codes = [
        ErrorCode::COORDINATOR_LOAD_IN_PROGRESS,
        ErrorCode::CONCURRENT_TRANSACTIONS,
        ErrorCode::NOT_COORDINATOR,
        ErrorCode::NETWORK_EXCEPTION,
    ];
    for code in codes {
        for cluster in clusters() {
            let transaction = holding(&transactional(&cluster), "a").await;
            cluster.on_next::<EndTxnRequest>(Action::FailAfter(code));
            cluster.on_next::<EndTxnRequest>(Action::Fail(ErrorCode::PRODUCER_FENCED));
            assert!(
                transaction
                    .commit()
                    .await
                    .unwrap_err()
                    .may_have_been_written(),
                "{code}"
            );
            assert_eq!(log(&cluster), ["a"]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_prepared_commit_stays_in_doubt_when_its_retry_is_refused() {
    for cluster in clusters() {
        let producer = transactional(&cluster);
        let token = holding(&producer, "a").await.prepare().await.unwrap();
        cluster
            .on_next::<EndTxnRequest>(Action::FailAfter(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS));
        cluster.on_next::<EndTxnRequest>(Action::Fail(
            ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
        ));
        assert!(
            producer
                .commit_prepared(&token)
                .await
                .unwrap_err()
                .may_have_been_written()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_coordinator_whose_address_leads_to_another_broker_is_looked_up_again() {
    for cluster in clusters() {
        cluster.move_coordinator(ID, 3);
        let producer = transactional(&cluster);
        holding(&producer, "a").await.commit().await.unwrap();
        cluster.intercept::<ApiVersionsRequest>(|seen| match seen.node {
            3 => Action::Fail(ErrorCode::REBOOTSTRAP_REQUIRED),
            _ => Action::Pass,
        });
        cluster.disconnect(3);
        cluster.move_coordinator(ID, 2);
        runtime::sleep(SECOND / 10).await;
        holding(&producer, "b").await.commit().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_former_coordinator_that_is_busy_for_ever_is_looked_up_again() {
    for code in [
        ErrorCode::COORDINATOR_LOAD_IN_PROGRESS,
        ErrorCode::CONCURRENT_TRANSACTIONS,
    ] {
        for cluster in clusters() {
            cluster.move_coordinator(ID, 3);
            let transaction = holding(&transactional(&cluster), "a").await;
            cluster.intercept::<EndTxnRequest>(move |seen| match seen.node {
                3 => Action::Fail(code),
                _ => Action::Pass,
            });
            cluster.move_coordinator(ID, 2);
            transaction.commit().await.unwrap();
        }
    }
}
