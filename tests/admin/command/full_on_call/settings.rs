use std::time::Duration;

use ottla::{Compression, Consumer};
use serde_json::json;
use support::{Bed, Result, kafka_at_least, wait_until};

use super::{after, apache, cells, columns, has};
use crate::{
    command::{column, complaint, json, ottla, text},
    fill,
};

pub async fn brokers_are_listed(bed: &Bed) {
    let theirs = apache(bed, "BrokerApiVersionsCommand", "").await;
    let ours = json(bed, "brokers list").await;
    let rows = cells(&ours["brokers"], &["host", "port", "broker", "rack"]);
    assert_eq!((rows.len(), theirs.matches("(id: ").count()), (3, 3));
    for row in rows {
        let line = format!("{}:{} (id: {} rack: {}", row[0], row[1], row[2], row[3]);
        assert!(theirs.contains(&line), "{line} is not in {theirs}");
    }
}

pub async fn topics_are_altered_and_trimmed(bed: &Bed) -> Result {
    bed.create_topic(
        "altered",
        1,
        &[("segment.ms", "86400000"), ("retention.bytes", "999999")],
    )
    .await;
    fill(bed, "altered", 1, Compression::None).await?;
    text(bed, "topics alter altered --partitions 2").await;
    let alter =
        "topics alter altered --config retention.ms=777777777 --delete-config retention.bytes";
    if has(bed, (2, 3), alter).await {
        text(bed, alter).await;
        let theirs = apache(bed, "TopicCommand", "--describe --topic altered").await;
        assert_eq!(after(&theirs, "PartitionCount:"), "2");
        let configs = after(&theirs, "Configs:");
        assert!(configs.contains("retention.ms=777777777"), "{theirs}");
        assert!(configs.contains("segment.ms=86400000"), "{theirs}");
        assert!(!configs.contains("retention.bytes"), "{theirs}");
        let refusal = complaint(&mut ottla(bed, "topics alter altered --config retention=1")).await;
        assert!(refusal.contains("retention"), "{refusal}");
    }

    let trim = "topics delete-records altered:0 --before-time 6h30m";
    assert_eq!(
        column(&json(bed, trim).await, "new_start_offset"),
        json!([4])
    );
    let starts = async || apache(bed, "GetOffsetShell", "--topic altered --time earliest").await;
    assert_eq!(starts().await, "altered:0:0\naltered:1:0\n");
    text(bed, &format!("{trim} --execute")).await;
    assert_eq!(starts().await, "altered:0:4\naltered:1:0\n");
    let ours = json(bed, "topics offsets altered --time 150m").await;
    assert_eq!(
        cells(&ours, &["start_offset", "end_offset", "offset_at_time"]),
        [["4", "10", "8"], ["0", "0", "null"]]
    );
    Ok(())
}

pub async fn brokers_and_groups_are_configured(bed: &Bed) {
    for (release, ours, theirs, setting) in [
        (
            (2, 3),
            "--broker 2",
            "--broker 2",
            "log.cleaner.backoff.ms=13000",
        ),
        (
            (2, 3),
            "--broker-defaults",
            "--broker-defaults",
            "log.cleaner.backoff.ms=14000",
        ),
        (
            (4, 0),
            "--group configured",
            "--group configured",
            "consumer.session.timeout.ms=9000",
        ),
    ] {
        let set = format!("configs set {ours} {setting}");
        if !has(bed, release, &set).await {
            continue;
        }
        let (name, _) = setting.split_once('=').unwrap();
        let shown_by_apache = async || {
            let shown = apache(bed, "ConfigCommand", &format!("--describe {theirs}")).await;
            let mut settings = Vec::from_iter(
                shown
                    .lines()
                    .skip(1)
                    .map(|line| after(line, " ").to_owned()),
            );
            settings.sort();
            settings
        };
        text(bed, &set).await;
        let listed = json(bed, &format!("configs describe {ours}")).await;
        let listed = Vec::from_iter(
            cells(&listed, &["name", "value"])
                .iter()
                .map(|row| row.join("=")),
        );
        assert!(listed.contains(&setting.to_owned()), "{listed:?}");
        let delete = format!("configs delete {ours} {name}");
        text(bed, &delete).await;
        assert_eq!(shown_by_apache().await, listed);
        text(bed, &format!("{delete} --execute")).await;
        assert!(!shown_by_apache().await.contains(&setting.to_owned()));
    }

    let theirs = apache(bed, "ConfigCommand", "--describe --broker 1 --all").await;
    let ours = json(bed, "configs describe --broker 1 --all").await;
    let ours = cells(&ours, &["name", "sensitive"]);
    assert_eq!(ours.len(), theirs.matches(" sensitive=").count());
    assert!(ours.iter().any(|row| row[1] == "true"));
    let rack = json(bed, "configs describe --broker 1 broker.rack").await;
    assert_eq!(
        cells(&rack, &["value", "source"]),
        [["rack-1", "STATIC_BROKER_CONFIG"]]
    );
    let refusal = complaint(&mut ottla(bed, "configs describe --broker 9")).await;
    assert!(refusal.contains("no live broker 9"), "{refusal}");

    if kafka_at_least(2, 4) {
        let policy = "configs set --topic altered --append cleanup.policy=compact";
        text(bed, policy).await;
        text(
            bed,
            "configs set --topic altered --subtract cleanup.policy=delete",
        )
        .await;
        let theirs = apache(bed, "ConfigCommand", "--describe --topic altered").await;
        assert!(theirs.contains("  cleanup.policy=compact "), "{theirs}");
    }
}

pub async fn static_members_and_offsets_are_removed(bed: &Bed) -> Result {
    const GROUPS: &str = "consumer.group.ConsumerGroupCommand";
    if !kafka_at_least(2, 4) {
        let refusal = bed
            .admin()
            .await
            .remove_static_members("g", ["a"])
            .await
            .only();
        assert!(refusal.unwrap_err().to_string().contains("needs Kafka 2.4"));
        return Ok(());
    }
    bed.create_topic("static", 1, &[]).await;
    fill(bed, "static", 1, Compression::None).await?;
    let mut members = Vec::new();
    for instance in ["a", "b", "c"] {
        let mut member = Consumer::builder(&bed.config())
            .group("static")
            .set("group.instance.id", instance)
            .set("session.timeout.ms", 300_000)
            .connect()
            .await?;
        member.subscribe(["static"])?;
        members.push(member);
    }
    wait_until("three members", async || {
        for member in &mut members {
            member.poll(Duration::from_millis(20)).await.unwrap();
        }
        let group = bed.admin().await.describe_groups(["static"]).await.only();
        group.is_ok_and(|it| it.members().len() == 3 && it.state() == "Stable")
    })
    .await;
    let listed = async || {
        let table = apache(bed, GROUPS, "--describe --group static --members").await;
        columns(&table, &[1, 2])
    };
    let ours = json(bed, "groups describe static").await;
    assert_eq!(
        cells(&ours["members"], &["consumer_id", "instance_id"]),
        listed().await
    );
    let table = text(bed, "groups describe static").await;
    for id in cells(&ours["members"], &["consumer_id"]).concat() {
        assert!(table.contains(&id), "{table}");
    }

    // A static member does not leave when it closes.
    for member in members {
        member.close().await?;
    }
    let remove = "groups remove-members static --instance-id a --instance-id b --instance-id c";
    text(bed, remove).await;
    assert_eq!(listed().await.len(), 3);
    text(bed, &format!("{remove} --execute")).await;
    let state = apache(bed, GROUPS, "--describe --group static --state").await;
    assert!(state.contains("Empty"), "{state}");

    text(
        bed,
        "groups reset-offsets static -t static -t altered --to-latest --execute",
    )
    .await;
    let topics = async || {
        columns(
            &apache(bed, GROUPS, "--describe --group static").await,
            &[1],
        )
        .concat()
    };
    let delete = "groups delete-offsets static --topic altered";
    text(bed, delete).await;
    assert_eq!(topics().await, ["altered", "altered", "static"]);
    text(bed, &format!("{delete} --execute")).await;
    assert_eq!(topics().await, ["static"]);
    Ok(())
}

pub async fn features_and_the_quorum_are_shown(bed: &Bed) {
    if has(bed, (3, 0), "brokers quorum").await {
        let theirs = apache(bed, "MetadataQuorumCommand", "describe --replication").await;
        let ours = json(bed, "brokers quorum").await;
        assert_eq!(
            cells(&ours["nodes"], &["node", "status"]),
            columns(&theirs, &[0, 6])
        );
    }
    if !has(bed, (2, 7), "features list").await {
        return;
    }
    // Apache's tool shows the levels of `metadata.version` by name.
    let compare = async || {
        let theirs = apache(bed, "FeatureCommand", "describe").await;
        let ours = cells(
            &json(bed, "features list").await,
            &["feature", "level", "max_level"],
        );
        assert_eq!(ours.len(), theirs.lines().count());
        for (row, line) in ours.iter().zip(theirs.lines()) {
            assert_eq!(row[0], after(line, "Feature:"));
            if row[0] != "metadata.version" {
                assert_eq!(row[1], after(line, "FinalizedVersionLevel:"), "{line}");
                assert_eq!(row[2], after(line, "SupportedMaxVersion:"), "{line}");
            }
        }
        ours.iter()
            .find(|row| row[0] == "group.version")
            .map(|row| row[1].clone())
    };
    if compare().await.is_some() {
        let lower = "features set group.version=0";
        assert!(
            complaint(&mut ottla(bed, lower))
                .await
                .contains("--downgrade")
        );
        text(bed, &format!("{lower} --downgrade")).await;
        assert_eq!(compare().await.unwrap(), "1");
        text(bed, &format!("{lower} --downgrade --execute")).await;
        assert_eq!(compare().await.unwrap(), "0");
        text(bed, "features set group.version=1 --execute").await;
        assert_eq!(compare().await.unwrap(), "1");
    }
    let refusal = complaint(&mut ottla(
        bed,
        "features set metadata.version=999 --execute",
    ))
    .await;
    assert!(refusal.contains("999"), "{refusal}");
}
