use ottla::{
    Compression, ErrorCode, ErrorKind, IsolationLevel, OffsetAndMetadata, TopicPartition,
    admin::{Admin, ResetTo},
};
use support::{Bed, Result, kafka_at_least};

use crate::{HOUR, fill, now};

support::behaviour!(
    offsets_are_found_by_time_and_old_records_deleted,
    a_reset_stays_inside_the_log_and_a_plan_changes_nothing,
    a_groups_offsets_are_altered_listed_and_deleted,
);

async fn committed(admin: &Admin, group: &str) -> Result<Vec<i64>> {
    Ok(admin
        .list_group_offsets(group)
        .await?
        .all()?
        .values()
        .map(OffsetAndMetadata::offset)
        .collect())
}

async fn offsets_are_found_by_time_and_old_records_deleted(bed: Bed) -> Result {
    let (admin, topic) = (bed.admin().await, bed.topic("timed", 3).await);
    let partitions = fill(&bed, &topic, 3, Compression::None).await?;
    let with = |numbers: [i64; 3]| partitions.iter().cloned().zip(numbers);

    let found = admin
        .offsets_for_times(with([-1, now() - 7 * HOUR / 2, now()]))
        .await
        .all()?;
    assert_eq!(
        Vec::from_iter(found.values().map(|it| it.map(|it| it.offset()))),
        [Some(0), Some(7), None]
    );

    let missing = TopicPartition::new(&*topic, 3);
    let deleted = admin
        .delete_records(with([4, 11, -1]).chain([(missing.clone(), 0)]))
        .await;
    let deleted = deleted
        .into_iter()
        .map(|(_, it)| it.map_err(|error| (error.kind(), error.code())));
    let refused = |code| Err((ErrorKind::Broker, Some(code)));
    let (past_end, unknown) = (
        refused(ErrorCode::OFFSET_OUT_OF_RANGE),
        refused(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION),
    );
    assert_eq!(
        Vec::from_iter(deleted),
        [Ok(4), past_end, Err((ErrorKind::InvalidUse, None)), unknown]
    );

    assert_eq!(
        Vec::from_iter(
            admin
                .beginning_offsets(&partitions)
                .await
                .all()?
                .into_values()
        ),
        [4, 0, 0]
    );
    let ends = admin
        .end_offsets([&partitions[0], &missing], IsolationLevel::ReadCommitted)
        .await;
    assert_eq!(
        Vec::from_iter(ends.into_iter().map(|(_, end)| end.ok())),
        [Some(10), None]
    );
    Ok(())
}

async fn a_reset_stays_inside_the_log_and_a_plan_changes_nothing(bed: Bed) -> Result {
    let (admin, topic, group) = (
        bed.admin().await,
        bed.topic("reset", 2).await,
        bed.unique("g"),
    );
    let partitions = fill(&bed, &topic, 2, Compression::None).await?;
    admin
        .delete_records([(partitions[1].clone(), 4)])
        .await
        .all()?;
    let unshifted = admin
        .plan_reset(&group, &partitions[..1], ResetTo::ShiftBy(1))
        .await
        .only();
    assert_eq!(unshifted.unwrap_err().kind(), ErrorKind::NoOffset);

    let mut before = Vec::new();
    for (to, expected) in [
        (ResetTo::Latest, [10, 10]),
        (ResetTo::ShiftBy(-8), [2, 4]),
        (ResetTo::ShiftBy(i64::MAX), [10, 10]),
        (ResetTo::Earliest, [0, 4]),
        (ResetTo::Offset(3), [3, 4]),
        (ResetTo::Timestamp(now() - 7 * HOUR / 2), [7, 7]),
        (ResetTo::Timestamp(now()), [10, 10]),
    ] {
        let plan = admin.plan_reset(&group, &partitions, to).await.all()?;
        assert_eq!(committed(&admin, &group).await?, before);
        assert_eq!(
            admin
                .reset_group_offsets(&group, &partitions, to)
                .await
                .all()?,
            plan
        );
        before = committed(&admin, &group).await?;
        assert_eq!(before, expected, "{to:?}");
    }
    Ok(())
}

async fn a_groups_offsets_are_altered_listed_and_deleted(bed: Bed) -> Result {
    let (admin, topic) = (bed.admin().await, bed.topic("kept", 3).await);
    let (group, missing) = (bed.unique("g"), bed.unique("missing"));
    let partition = |number| TopicPartition::new(&*topic, number);
    let noted = OffsetAndMetadata::new(5)
        .with_metadata("a note")
        .with_leader_epoch(0);
    let offsets = [
        (0, noted.clone()),
        (1, 6.into()),
        (2, (-1).into()),
        (9, 1.into()),
    ];
    let altered = admin
        .alter_group_offsets(
            &group,
            offsets.map(|(number, offset)| (partition(number), offset)),
        )
        .await;
    let kinds = Vec::from_iter(
        altered
            .into_iter()
            .map(|(_, outcome)| outcome.map_err(|error| error.kind())),
    );
    assert_eq!(
        kinds,
        [
            Ok(()),
            Ok(()),
            Err(ErrorKind::InvalidUse),
            Err(ErrorKind::Broker)
        ]
    );
    assert_eq!(
        admin.list_group_offsets(&group).await?.all()?[&partition(0)],
        noted
    );

    let listed = async || {
        Result::Ok(
            admin
                .list_groups()
                .await?
                .all()?
                .values()
                .flatten()
                .any(|it| it.id() == group),
        )
    };
    assert!(listed().await?);
    if kafka_at_least(2, 4) {
        admin
            .delete_group_offsets(&group, [&partition(0)])
            .await
            .all()?;
        assert_eq!(committed(&admin, &group).await?, [6]);
    }

    let deleted = admin.delete_groups([&group, &missing]).await;
    let codes = Vec::from_iter(
        deleted
            .into_iter()
            .map(|(_, outcome)| outcome.map_err(|error| error.code())),
    );
    assert_eq!(codes, [Ok(()), Err(Some(ErrorCode::GROUP_ID_NOT_FOUND))]);
    assert!(!listed().await? && committed(&admin, &group).await?.is_empty());
    Ok(())
}
