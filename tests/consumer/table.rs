//! A topic as a map in memory.

use ottla::{ErrorKind, Producer, Record, Table};
use support::{Bed, Process, Result, example};

support::behaviour!(
    a_table_shows_the_newest_value_of_each_key,
    a_table_takes_up_new_partitions_and_the_keys_that_move_there,
);

async fn a_table_shows_the_newest_value_of_each_key(bed: Bed) -> Result {
    let topic = &bed.topic("prices", 3).await;
    let producer = Producer::builder(&bed.config()).connect().await?;
    for (key, price) in [
        ("tea", 1_i64),
        ("rice", 2),
        ("tea", 3),
        ("salt", 4),
        ("oil", 5),
    ] {
        producer.send_as(topic, key, &price).await?;
    }
    producer.send(topic, Record::tombstone("rice")).await?;
    producer.send(topic, Record::new("no key")).await?;
    let bad = producer.send_as(topic, "salt", "dear").await?.await?;
    producer.flush().await?;

    let prices: Table<String, i64> = Table::builder(&bed.config(), topic).connect().await?;
    prices.ready().await?;
    assert_eq!((prices.len(), prices.skipped_records()), (3, 1));
    assert_eq!(
        (prices.get("tea")?, prices.get("rice")?),
        (Some(3.into()), None)
    );
    let error = prices.get("salt").unwrap_err();
    assert_eq!(
        (error.kind(), error.offset()),
        (ErrorKind::Serialization, bad.offset())
    );

    let mut changes = prices.changes();
    for price in 0..20_i64 {
        prices
            .wait_for(&producer.send_as(topic, "salt", &price).await?.await?)
            .await?;
        assert_eq!(prices.get("salt")?, Some(price.into()));
    }
    assert_eq!(changes.recv().await.unwrap().value()?, Some(19.into()));

    let builder = Producer::builder(&bed.config()).set("transactional.id", topic);
    let transactional = builder.connect().await?;
    for (price, commits) in [(6_i64, true), (7, false)] {
        let transaction = transactional.begin_transaction().await?;
        transaction
            .send(topic, Record::new(&price.to_be_bytes()).key("oil"))
            .await?
            .await?;
        if commits {
            transaction.commit().await?;
        } else {
            transaction.abort().await?;
        }
        prices.catch_up().await?;
        assert_eq!(prices.get("oil")?, Some(6.into()));
    }
    Ok(())
}

async fn a_table_takes_up_new_partitions_and_the_keys_that_move_there(bed: Bed) -> Result {
    let topic = &bed.topic("moved", 1).await;
    let write = async |record: Record<'_>| {
        let producer = Producer::builder(&bed.config()).connect().await?;
        producer.send(topic, record).await?.await
    };
    let now = std::time::UNIX_EPOCH.elapsed()?.as_millis() as i64;
    for key in ["kept", "removed"] {
        write(Record::new("old").key(key).timestamp(now - 1000)).await?;
    }
    let connect = || Table::<String, String>::builder(&bed.config(), topic).connect();
    let early = connect().await?;
    early.ready().await?;

    bed.grow_topic(topic, 2).await;
    write(Record::tombstone("removed").partition(1)).await?;
    let last = write(Record::new("new").key("kept").partition(1)).await?;
    for table in [early, connect().await?] {
        table.ready().await?;
        table.wait_for(&last).await?;
        assert_eq!(
            (table.len(), table.get("kept")?),
            (1, Some("new".to_owned().into()))
        );
    }

    let mut shown = Process::spawn(example("table").args([bed.bootstrap_servers(), topic]));
    shown.wait_for_line("kept is").await;
    write(Record::tombstone("kept").partition(1)).await?;
    shown.wait_for_line("kept is gone").await;
    Ok(())
}
