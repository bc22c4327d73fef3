use std::time::Duration;

use ottla::{Compression, ErrorCode, Producer, Record, TopicPartition, admin::PartitionLag};
use support::{Bed, Result, wait_for};

use crate::{HOUR, fill, now};

support::behaviour!(
    lag_in_time_is_the_age_of_the_first_unread_record,
    markers_and_aborted_records_are_not_lag_and_an_open_transaction_shows,
    many_partitions_with_large_batches_take_a_few_requests,
);

/// The age in whole hours, which is all that a loaded machine can be held to.
fn hours(row: &PartitionLag) -> Option<i64> {
    row.lag_time().map(|time| time.as_millis() as i64 / HOUR)
}

async fn lag_in_time_is_the_age_of_the_first_unread_record(bed: Bed) -> Result {
    let (admin, topic, group) = (
        bed.admin().await,
        bed.topic("aged", 4).await,
        bed.unique("g"),
    );
    let partitions = fill(&bed, &topic, 4, Compression::Zstd).await?;
    admin
        .delete_records([(partitions[3].clone(), 6)])
        .await
        .all()?;
    assert_eq!(
        admin.lag(&group).await.unwrap_err().code(),
        Some(ErrorCode::GROUP_ID_NOT_FOUND)
    );
    admin
        .alter_group_offsets(&group, partitions.iter().cloned().zip([0, 7, 10, 2]))
        .await
        .all()?;

    let lag = admin.lag(&group).await?;
    let figures = Vec::from_iter(
        lag.partitions()
            .iter()
            .map(|row| (row.end_offset(), row.lag(), hours(row))),
    );
    let expected =
        [(10, 10), (3, 3), (0, 0), (8, 4)].map(|(lag, hours)| (Some(10), Some(lag), Some(hours)));
    assert_eq!(figures, expected);
    assert_eq!(lag.partitions()[2].lag_time(), Some(Duration::ZERO));
    assert_eq!(
        (lag.state(), lag.total(), lag.longest()),
        (Some("Empty"), 21, lag.partitions()[0].lag_time())
    );
    Ok(())
}

async fn markers_and_aborted_records_are_not_lag_and_an_open_transaction_shows(bed: Bed) -> Result {
    let (admin, topic, group) = (
        bed.admin().await,
        bed.topic("marked", 1).await,
        bed.unique("g"),
    );
    let producer = Producer::builder(&bed.config())
        .transactional_id(bed.unique("tx"))
        .connect()
        .await?;
    let write = async |count, age| -> Result<_> {
        let transaction = producer.begin_transaction().await?;
        for _ in 0..count {
            transaction
                .send(&topic, Record::new(b"v").timestamp(now() - age * HOUR))
                .await?
                .await?;
        }
        Ok(transaction)
    };
    let from = async |committed, end, open| -> Result<_> {
        admin
            .alter_group_offsets(&group, [(TopicPartition::new(&*topic, 0), committed)])
            .await
            .all()?;
        let row = wait_for("the markers", async || {
            let row = admin.lag(&group).await.unwrap().partitions()[0].clone();
            (row.end_offset() == Some(end) && row.open_transaction() == open).then_some(row)
        });
        let row = row.await;
        Ok((row.lag().unwrap(), hours(&row).unwrap()))
    };

    write(3, 5).await?.commit().await?;
    assert_eq!(from(1, 4, None).await?, (2, 5));
    assert_eq!(from(3, 4, None).await?, (0, 0));

    write(2, 4).await?.abort().await?;
    assert_eq!(from(3, 7, None).await?, (0, 0));

    let open = write(2, 3).await?;
    assert_eq!(from(3, 9, Some(7)).await?, (2, 3));
    assert_eq!(from(8, 9, Some(7)).await?, (1, 3));
    open.commit().await?;
    assert_eq!(from(3, 10, None).await?, (2, 3));
    Ok(())
}

async fn many_partitions_with_large_batches_take_a_few_requests(bed: Bed) -> Result {
    let count = if support::full() { 600 } else { 30 };
    let (admin, topic, group) = (
        bed.admin().await,
        bed.topic("wide", count).await,
        bed.unique("g"),
    );
    let producer = Producer::builder(&bed.config()).connect().await?;
    let value = vec![7; 100_000];
    for partition in 0..count {
        let record = Record::new(&value[..if partition % 2 == 0 { 10 } else { value.len() }]);
        drop(
            producer
                .send(&topic, record.partition(partition).timestamp(now() - HOUR))
                .await?,
        );
    }
    producer.close().await?;
    admin
        .alter_group_offsets(
            &group,
            (0..count).map(|number| (TopicPartition::new(&*topic, number), 0)),
        )
        .await
        .all()?;

    let requests = || admin.metrics().get(ottla::Metric::Requests);
    let before = requests();
    let lag = admin.lag(&group).await?;
    assert!(
        requests() - before <= 30,
        "{} requests",
        requests() - before
    );
    assert_eq!(lag.total(), i64::from(count));
    assert!(lag.partitions().iter().all(|row| hours(row) == Some(1)));
    Ok(())
}
