//! On a broker that creates no topic unasked, and soon forgets an idle transactional id.

use std::time::{Duration, Instant};

use ottla::{ErrorKind, ExactlyOnce, Output, Producer, Record, Records, TransactionOutcome};
use support::{Bed, Kafka, Result, kafka_at_least, wait_until};
use tokio::sync::OnceCell;

use crate::values;

async fn strict_broker() -> &'static Bed {
    static BED: OnceCell<Bed> = OnceCell::const_new();
    let kafka = Kafka::builder()
        .set("auto.create.topics.enable", false)
        .set("transactional.id.expiration.ms", 8000)
        .set(
            "transaction.remove.expired.transaction.cleanup.interval.ms",
            500,
        );
    BED.get_or_init(|| Bed::start(kafka.steady())).await
}

/// Returns once every transactional id that was last used before this call has expired.
async fn wait_for_ids_to_expire(bed: &Bed) -> Result {
    let topic = bed.topic("witness", 1).await;
    let owner = Producer::builder(&bed.config())
        .transactional_id(&topic)
        .connect()
        .await?;
    let transaction = owner.begin_transaction().await?;
    transaction.send(&topic, Record::new("x")).await?;
    let token = transaction.prepare().await?;
    owner.close().await?;
    let asker = Producer::builder(&bed.config()).connect().await?;
    wait_until("the id to expire", async || {
        asker.commit_prepared(&token).await.unwrap() == TransactionOutcome::Unknown
    })
    .await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an Apache broker of its own: cargo xtask test --full"]
async fn sends_to_a_deleted_topic_leave_room_for_a_healthy_one() -> Result {
    let bed = strict_broker().await;
    let (deleted, healthy) = (bed.topic("deleted", 3).await, bed.topic("healthy", 1).await);
    let (producer, value) = (
        Producer::builder(&bed.config()).connect().await?,
        [0; 10_000],
    );
    for topic in [&deleted, &healthy] {
        producer.send(topic, Record::new(&value)).await?.await?;
    }
    bed.delete_topic(&deleted).await;
    while producer.try_send(&deleted, Record::new(&value)).is_ok() {}
    let send_to_healthy = async {
        let start = Instant::now();
        for _ in 0..20 {
            producer.send(&healthy, Record::new(&value)).await?.await?;
        }
        assert!(start.elapsed() < Duration::from_secs(30));
        Ok(())
    };
    let flood = async { while producer.send(&deleted, Record::new(&value)).await.is_ok() {} };
    tokio::select! {
        biased;
        () = flood => Err("the healthy topic waited for as long as the deleted one".into()),
        outcome = send_to_healthy => outcome,
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an Apache broker of its own: cargo xtask test --full"]
async fn an_exactly_once_loop_outlives_the_expiry_of_its_id() -> Result {
    if !kafka_at_least(2, 5) {
        eprintln!("skipped: the exactly-once loop needs Kafka 2.5");
        return Ok(());
    }
    let bed = strict_broker().await;
    let (input, copies) = (bed.topic("input", 1).await, bed.topic("copies", 1).await);
    let copy = async |records: &Records, output: &Output| {
        for record in records {
            output
                .send(&copies, Record::new(record.value_as::<&str>()?))
                .await?;
        }
        Ok(())
    };
    let feed = async {
        let producer = Producer::builder(&bed.config()).connect().await.unwrap();
        producer.send(&input, Record::new("before")).await.unwrap();
        wait_until("the first copy", async || {
            values(bed, &copies).await == ["before"]
        })
        .await;
        wait_for_ids_to_expire(bed).await.unwrap();
        producer.send(&input, Record::new("after")).await.unwrap();
        wait_until("the second copy", async || {
            values(bed, &copies).await == ["before", "after"]
        })
        .await;
    };
    let config = bed.config().set("auto.offset.reset", "earliest");
    Ok(ExactlyOnce::new(&config, &input, [&input])
        .transactional_id(&input)
        .retries(0)
        .run(copy, feed)
        .await?)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an Apache broker of its own: cargo xtask test --full"]
async fn a_replaced_producer_stays_fenced_after_its_successors_id_has_expired() -> Result {
    let bed = strict_broker().await;
    let topic = bed.topic("replaced", 1).await;
    let start = || {
        Producer::builder(&bed.config())
            .transactional_id(&topic)
            .connect()
    };
    let (replaced, successor) = (start().await?, start().await?);
    replaced.init_transactions().await?;
    successor.init_transactions().await?;
    successor.close().await?;
    wait_for_ids_to_expire(bed).await?;
    let zombie = async {
        let transaction = replaced.begin_transaction().await?;
        transaction.send(&topic, Record::new("zombie")).await?;
        transaction.commit().await
    };
    assert_eq!(zombie.await.unwrap_err().kind(), ErrorKind::Fenced);
    Ok(())
}
