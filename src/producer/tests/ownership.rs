//! Who owns a transactional id: replaced producers that wake up, and ids that expire.

use super::{
    transactions::{ID, clusters, holding, transactional},
    *,
};

/// Both protocols, and a broker that can bump an epoch but has no DescribeTransactions.
fn every_cluster() -> impl Iterator<Item = Cluster> {
    let old = cluster(3, 2);
    old.act_as(Release::V2_6);
    clusters().into_iter().chain([old])
}

/// Whatever a transaction of `producer` first fails with.
async fn failure_of_a_transaction(producer: &Producer) -> Error {
    let attempt = async {
        let transaction = producer.begin_transaction().await?;
        transaction
            .send(TOPIC, Record::new("zombie").partition(0))
            .await?;
        transaction.commit().await
    };
    attempt.await.unwrap_err()
}

#[tokio::test(start_paused = true)]
async fn a_replaced_producer_that_begins_does_not_abort_its_successors_transaction() {
    for cluster in every_cluster() {
        let replaced = transactional(&cluster);
        let successor = transactional(&cluster);
        let token = holding(&replaced, "a").await.prepare().await.unwrap();
        assert_eq!(
            replaced.commit_prepared(&token).await.unwrap(),
            TransactionOutcome::Committed
        );
        let token = holding(&successor, "b").await.prepare().await.unwrap();
        assert_eq!(
            failure_of_a_transaction(&replaced).await.kind(),
            ErrorKind::Fenced
        );
        assert_eq!(
            successor.commit_prepared(&token).await.unwrap(),
            TransactionOutcome::Committed
        );
        assert_eq!(log(&cluster), ["a", "b"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_bump_that_is_retried_after_a_takeover_does_not_abort_the_successors_transaction() {
    let faults: [fn() -> Action<InitProducerIdRequest>; 2] =
        [|| Action::DropRequest, || Action::DropReply];
    for fault in faults {
        for cluster in every_cluster() {
            let replaced = transactional(&cluster);
            let successor = transactional(&cluster);
            let token = holding(&replaced, "a").await.prepare().await.unwrap();
            assert_eq!(
                successor.abort_prepared(&token).await.unwrap(),
                TransactionOutcome::Aborted
            );
            assert_eq!(
                replaced.commit_prepared(&token).await.unwrap(),
                TransactionOutcome::Aborted
            );
            cluster.on_next(fault());
            let bumps = cluster.seen::<InitProducerIdRequest>().len();
            let (error, token) = tokio::join!(failure_of_a_transaction(&replaced), async {
                cluster.wait_for::<InitProducerIdRequest>(bumps + 1).await;
                holding(&successor, "b").await.prepare().await.unwrap()
            });
            assert_eq!(error.kind(), ErrorKind::Fenced);
            assert_eq!(
                successor.commit_prepared(&token).await.unwrap(),
                TransactionOutcome::Committed
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_bump_whose_reply_is_lost_does_not_fence_its_own_producer() {
    for cluster in every_cluster() {
        let producer = transactional(&cluster);
        let token = holding(&producer, "a").await.prepare().await.unwrap();
        assert_eq!(
            producer.commit_prepared(&token).await.unwrap(),
            TransactionOutcome::Committed
        );
        cluster.on_next::<InitProducerIdRequest>(Action::DropReply);
        holding(&producer, "b").await.commit().await.unwrap();
        assert_eq!(log(&cluster), ["a", "b"]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_id_that_expires_under_its_idle_owner_is_taken_again() {
    for (idle, idle_after) in [
        (5 * SECOND, Duration::ZERO),
        (2 * HOUR, Duration::ZERO),
        (HOUR, HOUR),
    ] {
        for begins_early in [false, true] {
            for cluster in every_cluster() {
                let producer = transactional(&cluster);
                holding(&producer, "a").await.commit().await.unwrap();
                let early = if begins_early {
                    Some(producer.begin_transaction().await.unwrap())
                } else {
                    None
                };
                runtime::sleep(idle).await;
                cluster.expire_transactional_id(ID);
                runtime::sleep(idle_after).await;

                let start = runtime::now();
                let transaction = match early {
                    Some(transaction) => transaction,
                    None => producer.begin_transaction().await.unwrap(),
                };
                transaction
                    .send(TOPIC, Record::new("b").partition(0))
                    .await
                    .unwrap();
                transaction.commit().await.unwrap();
                assert!(runtime::now() - start < SECOND);
                assert_eq!(log(&cluster), ["a", "b"]);
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn pauses_between_transactions_keep_the_sequences() {
    for cluster in every_cluster() {
        let producer = transactional(&cluster);
        for (value, pause) in numbers(0..4)
            .iter()
            .zip([2 * SECOND, 600 * SECOND, 2 * HOUR, SECOND])
        {
            holding(&producer, value).await.commit().await.unwrap();
            runtime::sleep(pause).await;
        }
        assert_eq!(log(&cluster), numbers(0..4));
    }
}

#[tokio::test(start_paused = true)]
async fn a_replaced_producer_does_not_revive_when_its_successors_id_expires() {
    for is_cut_off in [false, true] {
        for cluster in every_cluster() {
            let replaced = impatient(&cluster)
                .transactional_id(ID)
                .set("client.id", "replaced")
                .build()
                .unwrap();
            let token = holding(&replaced, "a").await.prepare().await.unwrap();
            assert_eq!(
                replaced.commit_prepared(&token).await.unwrap(),
                TransactionOutcome::Committed
            );
            let cut = cluster.intercept::<ApiVersionsRequest>(move |seen| match &*seen.client_id {
                "replaced" if is_cut_off => Action::Close,
                _ => Action::Pass,
            });
            for id in 1..=3 {
                cluster.disconnect(id);
            }
            let successor = transactional(&cluster);
            holding(&successor, "b").await.commit().await.unwrap();
            successor.close().await.unwrap();
            runtime::sleep(600 * SECOND).await;
            cluster.expire_transactional_id(ID);
            cut.remove();

            let inits = cluster.seen::<InitProducerIdRequest>().len();
            assert_eq!(
                failure_of_a_transaction(&replaced).await.kind(),
                ErrorKind::Fenced
            );
            assert_eq!(
                (
                    cluster.seen::<InitProducerIdRequest>().len(),
                    log(&cluster).len()
                ),
                (inits, 2)
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_replaced_producer_that_stays_idle_closes_without_an_error() {
    for cluster in every_cluster() {
        let replaced = transactional(&cluster);
        holding(&replaced, "a").await.commit().await.unwrap();
        let transaction = holding(&transactional(&cluster), "b").await;
        runtime::sleep(30 * SECOND).await;
        replaced.close().await.unwrap();
        transaction.commit().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_token_gives_the_same_outcome_after_a_quiet_spell() {
    for cluster in every_cluster() {
        let producer = transactional(&cluster);
        let token = holding(&producer, "a").await.prepare().await.unwrap();
        for _ in 0..2 {
            assert_eq!(
                producer.commit_prepared(&token).await.unwrap(),
                TransactionOutcome::Committed
            );
            runtime::sleep(2 * HOUR).await;
        }
    }
}
