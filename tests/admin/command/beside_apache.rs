//! Java members of both protocols commit, and Apache's tools and ours must tell the same story.

use ottla::{Compression, ErrorCode, admin::OFFSETS_TOPIC};
use serde_json::{Value, json};
use support::{Bed, Process, Result, java, kafka_at_least, output, tool};

use super::{complaint, json, ottla, text, words};
use crate::fill;

support::apache!(lag_listings_and_commits_match_apaches_tools);

async fn lag_listings_and_commits_match_apaches_tools(bed: Bed) -> Result {
    let (topic, prefix) = (bed.topic("compared", 4).await, bed.unique("java"));
    let partitions = fill(&bed, &topic, 4, Compression::Gzip).await?;
    let protocols = if kafka_at_least(4, 0) {
        &["classic", "consumer"][..]
    } else {
        &["classic"]
    };
    let groups = Vec::from_iter(
        protocols
            .iter()
            .map(|protocol| format!("{prefix}-{protocol}")),
    );
    let mut members = java("tests/admin/Members.java");
    members
        .args([bed.bootstrap_servers(), &topic])
        .args(protocols.iter().map(|it| format!("{prefix}-{it}:{it}")));
    let mut members = Process::spawn(&mut members);
    members.wait_for_line("ready").await;

    compare_lag(&bed, &groups).await;
    if kafka_at_least(4, 0) {
        compare_listing(&bed, &prefix).await;
    }
    compare_commits(&bed, &prefix, 3 * groups.len()).await;

    let admin = bed.admin().await;
    for (group, protocol) in groups.iter().zip(protocols) {
        let described = admin.describe_groups([group]).await.only()?;
        let assignor = if *protocol == "classic" {
            "range"
        } else {
            "uniform"
        };
        assert_eq!(
            (
                described.group_type(),
                described.assignor(),
                described.members().len()
            ),
            (*protocol, assignor, 2)
        );

        let reset = format!("groups reset-offsets {group} --all-topics --to-latest --execute");
        assert!(
            complaint(&mut ottla(&bed, &reset))
                .await
                .contains("The group has members")
        );
        assert!(
            complaint(&mut ottla(&bed, &format!("groups delete {group}")))
                .await
                .contains("NON_EMPTY_GROUP")
        );
        if kafka_at_least(2, 4) {
            let refusal = admin
                .delete_group_offsets(group, &partitions[..1])
                .await
                .only()
                .unwrap_err();
            assert_eq!(refusal.code(), Some(ErrorCode::GROUP_SUBSCRIBED_TO_TOPIC));
        }
    }
    Ok(())
}

async fn group_command(bed: &Bed, arguments: &str) -> String {
    let mut command = tool("consumer.group.ConsumerGroupCommand");
    command.args([
        "--bootstrap-server",
        bed.bootstrap_servers(),
        "--timeout",
        "100000",
    ]);
    output(command.args(words(arguments))).await
}

async fn compare_lag(bed: &Bed, groups: &[String]) {
    let theirs = group_command(
        bed,
        &format!("--describe --group {}", groups.join(" --group ")),
    )
    .await;
    for group in groups {
        let mut expected = Vec::from_iter(
            theirs
                .lines()
                .filter(|line| line.starts_with(group))
                .map(words),
        );
        expected.sort();
        expected.insert(
            0,
            words(
                theirs
                    .lines()
                    .find(|line| line.starts_with("GROUP"))
                    .unwrap(),
            ),
        );

        let ours = text(bed, &format!("groups describe {group}")).await;
        let mut table = Vec::from_iter(ours.lines().take_while(|line| !line.is_empty()).map(words));
        let seconds = Vec::from_iter(table.iter_mut().map(|row| row.remove(6)));
        assert_eq!(table, expected);
        assert_eq!(
            Vec::from_iter(table.iter().map(|row| row[5])),
            ["LAG", "8", "7", "6", "-"]
        );
        let hours = seconds
            .iter()
            .filter_map(|seconds| Some(seconds.parse::<f64>().ok()? as i64 / 3600));
        assert_eq!(Vec::from_iter(hours), [8, 7, 6]);
    }
}

async fn compare_listing(bed: &Bed, prefix: &str) {
    let theirs = group_command(bed, "--list --type --state").await;
    let mut expected = Vec::from_iter(theirs.lines().filter(|line| line.starts_with(prefix)).map(|line| {
        let row = words(line);
        json!({ "group": row[0], "type": row[1].to_lowercase(), "protocol": "consumer", "state": row[2] })
    }));
    expected.sort_by_key(|row| row["group"].to_string());
    let ours = json(bed, "groups list").await;
    let ours = ours
        .as_array()
        .unwrap()
        .iter()
        .filter(|row| row["group"].as_str().unwrap().starts_with(prefix));
    assert_eq!(
        (Vec::from_iter(ours.cloned()), expected.len()),
        (expected, 2)
    );
}

async fn compare_commits(bed: &Bed, prefix: &str, count: usize) {
    let mut formatter = tool("consumer.ConsoleConsumer");
    formatter.args([
        "--bootstrap-server",
        bed.bootstrap_servers(),
        "--topic",
        OFFSETS_TOPIC,
        "--from-beginning",
    ]);
    formatter.args([
        "--formatter",
        "org.apache.kafka.tools.consumer.OffsetsMessageFormatter",
    ]);
    let formatter = Process::spawn(&mut formatter);
    // The formatter puts no line ends between its objects.
    let mut expected = support::wait_for("Apache's formatter", async || {
        let printed = formatter.stdout();
        let records = serde_json::Deserializer::from_slice(&printed)
            .into_iter::<Value>()
            .map_while(|it| it.ok());
        let commits = records.filter(|record| {
            record["key"]["data"]["group"]
                .as_str()
                .unwrap()
                .starts_with(prefix)
        });
        let commits = Vec::from_iter(commits.map(|record| {
            let (key, value) = (&record["key"]["data"], &record["value"]["data"]);
            let epoch = value["leaderEpoch"].as_i64().filter(|epoch| *epoch >= 0);
            json!([
                key["group"],
                key["topic"],
                key["partition"],
                value["offset"],
                epoch,
                value["metadata"],
                value["commitTimestamp"]
            ])
        }));
        (commits.len() >= count).then_some(commits)
    })
    .await;

    let consume = format!("consume --topic {OFFSETS_TOPIC} --from-beginning --exit-at-end");
    let lines = text(bed, &format!("{consume} --json")).await;
    assert!(!lines.contains(r#""type":"malformed""#));
    let decoded = lines.lines().filter(|line| line.contains(prefix));
    let decoded = Vec::from_iter(
        decoded.map(|line| serde_json::from_str::<Value>(line).unwrap()["decoded"].take()),
    );
    let fields = [
        "group",
        "topic",
        "partition",
        "offset",
        "leader_epoch",
        "metadata",
        "commit_timestamp",
    ];
    let commits = decoded.iter().filter(|record| record["type"] == "commit");
    let mut commits = Vec::from_iter(
        commits.map(|record| Value::from_iter(fields.map(|field| record[field].clone()))),
    );
    commits.sort_by_key(Value::to_string);
    expected.sort_by_key(Value::to_string);
    assert_eq!(commits, expected);

    assert!(decoded.iter().any(|record| {
        record["members"][1]["partitions"]
            .as_array()
            .is_some_and(|it| it.len() == 2)
    }));
    assert_eq!(
        decoded
            .iter()
            .any(|record| record["name"] == "ConsumerGroupMemberMetadata"),
        kafka_at_least(4, 0)
    );
    let topic = expected[1][1].as_str().unwrap();
    let line = format!(
        r#"type=commit group={prefix}-classic topic={topic} partition=1 offset=3 leader_epoch=0 metadata="café \"{topic}-1\"\n" commit_time=20"#
    );
    assert!(text(bed, &consume).await.contains(&line));
}
