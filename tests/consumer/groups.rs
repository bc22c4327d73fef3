use std::{collections::BTreeSet, time::Duration};

use ottla::{
    BoxError, Consumer, ConsumerBuilder, ErrorCode, ErrorKind, GroupProtocol, Metric, Rebalance,
    RebalanceListener,
};
use support::{Bed, PATIENCE, Result, wait_until};

use crate::{GLANCE, fill, has_release, next_offset, reader};

support::behaviour!(
    members_come_and_go_with_nothing_lost_or_repeated,
    a_member_that_stays_away_loses_its_partitions_and_comes_back,
    a_pattern_takes_in_new_topics_and_gives_way_to_a_list,
    a_static_member_keeps_its_place_and_a_twin_is_fenced,
    a_feature_that_the_broker_lacks_names_its_release,
);

/// A way to make members for each protocol that the broker has, with the group's id.
pub fn kinds(bed: &Bed) -> impl Iterator<Item = (String, impl Fn() -> ConsumerBuilder)> {
    let kinds = ["range", "cooperative-sticky"]
        .map(Some)
        .into_iter()
        .chain(has_release(bed, 4, 0).then_some(None));
    kinds.map(move |strategy| {
        let group = bed.unique(strategy.unwrap_or("server-side"));
        (group.clone(), move || match strategy {
            Some(strategy) => reader(bed)
                .group(&group)
                .set("partition.assignment.strategy", strategy)
                .set("heartbeat.interval.ms", 200),
            None => reader(bed)
                .group(&group)
                .group_protocol(GroupProtocol::Consumer),
        })
    })
}

fn join(builder: ConsumerBuilder, topic: &str) -> Consumer {
    let mut consumer = builder.build().unwrap();
    consumer.subscribe([topic]).unwrap();
    consumer
}

/// Polls them all until each holds `share` partitions.
async fn settle(members: &mut [Consumer], share: usize, seen: &mut Vec<(i32, i64)>) {
    wait_until("the group to settle", async || {
        for member in members.iter_mut() {
            seen.extend(
                member
                    .poll(GLANCE)
                    .await
                    .unwrap()
                    .iter()
                    .map(|record| (record.partition(), record.offset())),
            );
        }
        members
            .iter()
            .all(|member| member.assignment().len() == share)
    })
    .await;
}

struct CommitOnRevoke;

impl RebalanceListener for CommitOnRevoke {
    async fn on_partitions_revoked(
        &mut self,
        rebalance: &Rebalance,
    ) -> std::result::Result<(), BoxError> {
        Ok(rebalance.commit_sync().await?)
    }
}

async fn members_come_and_go_with_nothing_lost_or_repeated(bed: Bed) -> Result {
    let topic = bed.topic("shared", 6).await;
    fill(&bed, &topic, 6, 200).await?;
    for (group, builder) in kinds(&bed) {
        let (mut members, mut seen) = (Vec::new(), Vec::new());
        for size in 1..=3 {
            let builder = if size == 2 {
                builder()
            } else {
                builder().auto_commit(false).listener(CommitOnRevoke)
            };
            members.push(join(builder.max_poll_records(7), &topic));
            settle(&mut members, 6 / size, &mut seen).await;
        }
        members.remove(0).close().await?;
        while seen.len() < 1200 {
            settle(&mut members, 3, &mut seen).await;
        }
        assert_eq!(
            (seen.len(), BTreeSet::from_iter(seen).len()),
            (1200, 1200),
            "{group}"
        );
        for mut member in members {
            member.commit_sync().await?;
            member.close().await?;
        }
        assert_eq!(bed.committed(&group).await, 1200);
    }
    Ok(())
}

async fn a_member_that_stays_away_loses_its_partitions_and_comes_back(bed: Bed) -> Result {
    let topic = bed.topic("away", 1).await;
    fill(&bed, &topic, 1, 3).await?;
    for (group, builder) in kinds(&bed) {
        let mut member = join(
            builder()
                .auto_commit(false)
                .max_poll_interval(Duration::from_secs(2)),
            &topic,
        );
        assert_eq!(next_offset(&mut member).await?, 0);
        let admin = bed.admin().await;
        wait_until("it to leave", async || {
            match admin.describe_groups([&group]).await.only() {
                // An old broker drops every empty group without offsets when any topic is deleted.
                Err(error) if error.code() == Some(ErrorCode::GROUP_ID_NOT_FOUND) => true,
                described => described.unwrap().members().is_empty(),
            }
        })
        .await;
        let refusal = member.commit_sync().await.unwrap_err().to_string();
        assert!(
            refusal.contains("max.poll.interval.ms is 2000"),
            "{refusal}"
        );
        assert_eq!(next_offset(&mut member).await?, 0, "{group}");
        member.close().await?;
    }
    Ok(())
}

async fn a_pattern_takes_in_new_topics_and_gives_way_to_a_list(bed: Bed) -> Result {
    let (listed, prefix) = (bed.topic("listed", 1).await, bed.unique("matched"));
    bed.create_topic(&format!("{prefix}-a"), 2, &[]).await;
    let mut members = Vec::new();
    for (_, builder) in kinds(&bed) {
        members.push(builder().set("metadata.max.age.ms", 500).build()?);
        members
            .last_mut()
            .unwrap()
            .subscribe_pattern(&format!("{prefix}-[a-z]|__.*"))?;
    }
    settle(&mut members, 2, &mut Vec::new()).await;
    bed.create_topic(&format!("{prefix}-ab"), 1, &[]).await;
    bed.create_topic(&format!("{prefix}-b"), 3, &[]).await;
    settle(&mut members, 5, &mut Vec::new()).await;
    members
        .iter_mut()
        .try_for_each(|member| member.subscribe([&listed]))?;
    settle(&mut members, 1, &mut Vec::new()).await;
    assert!(
        members
            .iter()
            .all(|member| member.assignment()[0].topic() == listed)
    );
    Ok(())
}

async fn a_static_member_keeps_its_place_and_a_twin_is_fenced(bed: Bed) -> Result {
    let topic = bed.topic("static", 2).await;
    for (group, builder) in kinds(&bed) {
        let start = |id| join(builder().group_instance_id(id), &topic);
        if !has_release(&bed, 2, 3) {
            assert!(
                start("a")
                    .poll(PATIENCE)
                    .await
                    .unwrap_err()
                    .to_string()
                    .contains("Kafka 2.3")
            );
            continue;
        }
        let mut members = vec![start("a")];
        settle(&mut members, 2, &mut Vec::new()).await;
        members.push(start("b"));
        settle(&mut members, 1, &mut Vec::new()).await;
        let (held, rebalances) = (
            members[0].assignment(),
            members[1].metrics().get(Metric::Rebalances),
        );
        members.remove(0).close().await?;
        members.push(start("a"));
        settle(&mut members, 1, &mut Vec::new()).await;
        assert_eq!(
            (
                members[1].assignment(),
                members[0].metrics().get(Metric::Rebalances)
            ),
            (held, rebalances),
            "{group}"
        );

        let mut twin = start("b");
        let fenced = tokio::select! {
            older = members[0].poll(PATIENCE) => older,
            newer = twin.poll(PATIENCE) => newer,
        };
        assert_eq!(fenced.unwrap_err().kind(), ErrorKind::Fenced, "{group}");
    }
    Ok(())
}

async fn a_feature_that_the_broker_lacks_names_its_release(bed: Bed) -> Result {
    let topic = bed.topic("modern", 1).await;
    fill(&bed, &topic, 1, 1).await?;
    match join(
        reader(&bed)
            .group(&topic)
            .group_protocol(GroupProtocol::Consumer),
        &topic,
    )
    .poll(PATIENCE)
    .await
    {
        Ok(records) => assert!(records.len() == 1 && has_release(&bed, 4, 0)),
        Err(error) => assert!(
            error.to_string().contains("needs Kafka 4.0") && !has_release(&bed, 4, 0),
            "{error}"
        ),
    }
    Ok(())
}
