use std::fs;

use ottla::{ErrorKind, Producer, Record};
use serde_json::json;
use support::{Bed, Result, kafka_at_least, wait_until};

use super::{apache, cells, columns, has};
use crate::command::{complaint, json, ottla, text};

const TRANSACTIONS: &str = "TransactionsCommand";

async fn producer(bed: &Bed, id: &str) -> Result<Producer> {
    let builder = Producer::builder(&bed.config()).transactional_id(id);
    Ok(builder
        .set("transaction.timeout.ms", 600_000)
        .connect()
        .await?)
}

async fn committed_values(bed: &Bed, topic: &str) -> String {
    let isolation = "-X isolation.level=read_committed";
    text(
        bed,
        &format!("consume {topic} --from-beginning --exit-at-end {isolation}"),
    )
    .await
}

pub async fn an_open_transaction_is_shown_and_fenced(bed: &Bed) -> Result {
    bed.create_topic("open", 1, &[]).await;
    let producer = producer(bed, "sound").await?;
    let transaction = producer.begin_transaction().await?;
    transaction
        .send("open", Record::new("doomed"))
        .await?
        .await?;

    if has(bed, (2, 8), "transactions producers open").await {
        let theirs = apache(
            bed,
            TRANSACTIONS,
            "describe-producers --topic open --partition 0",
        )
        .await;
        let ours = json(bed, "transactions producers open").await;
        let fields = [
            "producer_id",
            "producer_epoch",
            "last_sequence",
            "start_offset",
        ];
        assert_eq!(cells(&ours, &fields), columns(&theirs, &[0, 1, 3, 5]));
    }
    if has(bed, (3, 0), "transactions list").await {
        let theirs = apache(bed, TRANSACTIONS, "list").await;
        let ours = json(bed, "transactions list").await;
        let fields = ["transactional_id", "coordinator", "producer_id", "state"];
        assert_eq!(cells(&ours, &fields), columns(&theirs, &[0, 1, 2, 3]));
        assert_eq!(ours[0]["state"], "Ongoing");

        let theirs = apache(bed, TRANSACTIONS, "describe --transactional-id sound").await;
        let ours = json(bed, "transactions describe sound").await;
        let fields = [
            "coordinator",
            "producer_id",
            "producer_epoch",
            "state",
            "timeout_ms",
            "partitions",
        ];
        assert_eq!(cells(&ours, &fields), columns(&theirs, &[0, 2, 3, 4, 5, 8]));

        assert_eq!(
            json(bed, "transactions find-hanging --silent-for 0s").await,
            json!([])
        );
        let abort = "transactions abort open -p 0 --start-offset 0 --execute";
        assert!(
            complaint(&mut ottla(bed, abort))
                .await
                .contains("does not hang")
        );
        let typo = complaint(&mut ottla(bed, "transactions fence suond --execute")).await;
        assert!(typo.contains("TRANSACTIONAL_ID_NOT_FOUND"), "{typo}");
    }

    text(bed, "transactions fence sound").await;
    transaction
        .send("open", Record::new("doomed too"))
        .await?
        .await?;
    text(bed, "transactions fence sound --execute").await;
    assert_eq!(
        transaction.commit().await.unwrap_err().kind(),
        ErrorKind::Fenced
    );
    assert!(bed.read_all("open", "read_committed").await.is_empty());
    Ok(())
}

pub async fn a_hanging_transaction_is_found_and_aborted(bed: &Bed) -> Result {
    if !kafka_at_least(3, 0) {
        assert!(!has(bed, (2, 8), "transactions find-hanging").await);
        return Ok(());
    }
    bed.create_topic("hung", 1, &[]).await;
    let plain = Producer::builder(&bed.config()).connect().await?;
    plain.send("hung", Record::new("before")).await?.await?;
    let producer = producer(bed, "forgotten").await?;
    let transaction = producer.begin_transaction().await?;
    transaction
        .send("hung", Record::new("never ended"))
        .await?
        .await?;
    plain.send("hung", Record::new("after")).await?.await?;

    // The coordinator loses its log, so nothing will ever write the marker.
    let dirs = bed.admin().await.describe_log_dirs().await?.only()?;
    bed.terminate(1).await;
    for partition in fs::read_dir(dirs[0].path())? {
        let partition = partition?;
        if partition
            .file_name()
            .to_string_lossy()
            .starts_with("__transaction_state-")
        {
            for file in fs::read_dir(partition.path())? {
                let path = file?.path();
                if !path.ends_with("partition.metadata") {
                    fs::remove_file(path)?;
                }
            }
        }
    }
    bed.restart(1).await;
    assert_eq!(committed_values(bed, "hung").await, "before\n");

    assert_eq!(
        json(bed, "transactions find-hanging").await,
        json!([]),
        "it is too young"
    );
    let find = "find-hanging --topic hung --max-transaction-timeout 0";
    let theirs = apache(bed, TRANSACTIONS, find).await;
    let ours = json(bed, "transactions find-hanging --silent-for 0s").await;
    let fields = [
        "topic",
        "partition",
        "producer_id",
        "producer_epoch",
        "start_offset",
    ];
    assert_eq!(cells(&ours, &fields), columns(&theirs, &[0, 1, 2, 3, 5]));
    assert_eq!(ours[0]["start_offset"], 1);

    let elsewhere = "transactions abort hung -p 0 --start-offset 2 --execute";
    assert!(
        complaint(&mut ottla(bed, elsewhere))
            .await
            .contains("no open transaction")
    );
    let abort = "transactions abort hung -p 0 --start-offset 1";
    text(bed, abort).await;
    assert_eq!(committed_values(bed, "hung").await, "before\n");
    text(bed, &format!("{abort} --execute")).await;
    wait_until("consumers to get past it", async || {
        committed_values(bed, "hung").await == "before\nafter\n"
    })
    .await;
    assert!(columns(&apache(bed, TRANSACTIONS, find).await, &[0]).is_empty());
    Ok(())
}
