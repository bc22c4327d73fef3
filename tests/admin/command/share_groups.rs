//! `ottla share-groups`, and the admin calls under it.

use std::collections::BTreeSet;

use ottla::{Compression, ErrorCode, ErrorKind, TopicPartition, admin::ResetTo};
use serde_json::{Value, json};
use support::{Bed, Process, Result, Signal, kafka_at_least, output, tool, wait_for, wait_until};

use super::{column, complaint, json, ottla, shell, text, words};
use crate::fill;

support::apache!(
    a_share_group_is_read_described_reset_and_forgotten,
    the_admin_calls_refuse_what_a_share_group_cannot_take,
    full_offsets_and_members_match_apaches_tool,
);

/// A topic of two partitions with ten records each, and a share group of its name at their start.
/// On an older release there is none, and the command must say which it needs.
async fn queue(bed: &Bed) -> Result<Option<String>> {
    let name = bed.topic("queue", 2).await;
    let reset = format!("share-groups reset-offsets {name} -t {name} --to-earliest --execute");
    if !kafka_at_least(4, 1) {
        let refusal = complaint(&mut ottla(bed, &reset)).await;
        assert!(refusal.contains("needs Kafka 4.1 or later"), "{refusal}");
        return Ok(None);
    }
    fill(bed, &name, 2, Compression::None).await?;
    assert_eq!(
        column(&json(bed, &reset).await, "new_offset"),
        json!([0, 0])
    );
    Ok(Some(name))
}

async fn described(bed: &Bed, group: &str) -> Value {
    json(bed, &format!("share-groups describe {group}")).await
}

async fn starts(bed: &Bed, group: &str) -> Value {
    column(&described(bed, group).await["partitions"], "start_offset")
}

async fn a_share_group_is_read_described_reset_and_forgotten(bed: Bed) -> Result {
    let Some(name) = queue(&bed).await? else {
        return Ok(());
    };
    let bed = &bed;
    let listed = json(bed, "share-groups list").await;
    assert!(
        listed
            .as_array()
            .unwrap()
            .contains(&json!({ "group": name, "state": "Empty" }))
    );
    assert_eq!(described(bed, &name).await["lag"], 20);

    let consume = format!("share-groups consume {name} -t {name}");
    let unwritten = format!("ottla {consume} > /dev/full");
    if cfg!(target_os = "linux") {
        assert!(
            complaint(&mut shell(bed, &unwritten))
                .await
                .contains("cannot write")
        );
        assert_eq!(described(bed, &name).await["lag"], 20);
    }
    let first = text(bed, &format!("{consume} --max-messages 7")).await;
    assert_eq!(first.lines().count(), 7);
    assert_eq!(described(bed, &name).await["lag"], 13);

    let mut member = Process::spawn(ottla(bed, &consume).arg("--json"));
    let mut values = BTreeSet::from_iter(first.lines().map(Value::from).map(|it| it.to_string()));
    for _ in 0..13 {
        let record: Value = serde_json::from_str(&member.wait_for_line("").await)?;
        assert!(values.insert(record["value"].to_string()), "{record} again");
    }
    let report = described(bed, &name).await;
    assert_eq!(report["state"], "Stable");
    assert_eq!(
        column(&report["members"][0]["partitions"], "partition"),
        json!([0, 1])
    );
    let reset = format!("share-groups reset-offsets {name} --all-topics");
    let shift = format!("{reset} --shift-by -4");
    let delete = format!("share-groups delete-offsets {name} -t {name}");
    for change in [&shift, &delete] {
        let refusal = complaint(ottla(bed, change).arg("--execute")).await;
        assert!(refusal.contains("The group has members"), "{refusal}");
    }
    member.signal(Signal::Int);
    assert!(member.wait().await.success(), "{}", member.stderr());
    assert_eq!(member.lines().len(), 13);
    assert!(
        text(bed, &format!("share-groups describe {name}"))
            .await
            .ends_with("(Empty) has a lag of 0.\n")
    );

    // The start offsets that the brokers have stored may trail the finished records.
    text(bed, &format!("{reset} --to-latest --execute")).await;
    assert_eq!(
        column(&json(bed, &shift).await, "new_offset"),
        json!([6, 6])
    );
    assert_eq!(
        column(&json(bed, &delete).await, "executed"),
        json!([false, false])
    );
    assert_eq!(starts(bed, &name).await, json!([10, 10]));
    text(bed, &format!("{shift} --execute")).await;
    assert_eq!(starts(bed, &name).await, json!([6, 6]));
    let again = text(bed, &format!("{consume} --max-messages 8 -f %o\\n")).await;
    assert_eq!(
        BTreeSet::from_iter(again.lines()),
        ["6", "7", "8", "9"].into()
    );

    text(bed, &format!("{delete} --execute")).await;
    assert_eq!(starts(bed, &name).await, json!([]));
    assert!(
        complaint(&mut ottla(bed, &delete))
            .await
            .contains("has no offsets in topic")
    );
    let misspelt = format!("share-groups consume {name} -t {name}x");
    assert!(
        complaint(&mut ottla(bed, &misspelt))
            .await
            .contains("UNKNOWN_TOPIC_OR_PARTITION")
    );
    Ok(())
}

async fn the_admin_calls_refuse_what_a_share_group_cannot_take(bed: Bed) -> Result {
    let Some(name) = queue(&bed).await? else {
        return Ok(());
    };
    let (admin, absent) = (bed.admin().await, bed.unique("absent"));
    let code = |error: Option<&ottla::Error>| error.and_then(ottla::Error::code);
    let at = |topic: &str, number| TopicPartition::new(topic, number);

    let offsets = [
        (at(&name, 0), 3),
        (at(&name, 1), -1),
        (at(&name, 2), 0),
        (at(&absent, 0), 0),
    ];
    let altered = admin.alter_share_group_offsets(&name, offsets).await;
    let error = |key| altered.get(&key).unwrap().as_ref().err();
    assert!(error(at(&name, 0)).is_none(), "{altered:?}");
    assert_eq!(error(at(&name, 1)).unwrap().kind(), ErrorKind::InvalidUse);
    for unknown in [at(&name, 2), at(&absent, 0)] {
        assert_eq!(
            code(error(unknown)),
            Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
        );
    }
    assert_eq!(starts(&bed, &name).await, json!([3, 0]));

    let first = [at(&name, 0)];
    let past_the_end = admin.plan_share_group_reset(&name, &first, ResetTo::ShiftBy(i64::MAX));
    assert_eq!(past_the_end.await.only()?, 10);
    let shifted = admin.reset_share_group_offsets(&absent, &first, ResetTo::ShiftBy(1));
    assert_eq!(
        shifted.await.only().unwrap_err().kind(),
        ErrorKind::NoOffset
    );
    assert!(
        admin
            .list_share_group_offsets(&absent)
            .await?
            .all()?
            .is_empty()
    );
    let deleted = admin
        .delete_share_group_offsets(&name, [&absent])
        .await
        .only();
    assert_eq!(
        code(deleted.as_ref().err()),
        Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
    );

    let classic = bed.unique("classic");
    admin
        .alter_group_offsets(&classic, [(at(&name, 0), 1)])
        .await
        .all()?;
    for (group, outcome) in admin.describe_share_groups([&absent, &classic]).await {
        assert_eq!(
            code(outcome.as_ref().err()),
            Some(ErrorCode::GROUP_ID_NOT_FOUND),
            "{group}"
        );
    }
    let reset = admin
        .reset_share_group_offsets(&classic, &first, ResetTo::Earliest)
        .await
        .only();
    assert_eq!(
        code(reset.as_ref().err()),
        Some(ErrorCode::GROUP_ID_NOT_FOUND)
    );
    Ok(())
}

/// The named columns of the rows that Apache's tool prints for `group`, sorted.
async fn apaches(bed: &Bed, group: &str, arguments: &str, columns: &[&str]) -> Vec<Vec<String>> {
    let mut command = tool("consumer.group.ShareGroupCommand");
    command.args([
        "--bootstrap-server",
        bed.bootstrap_servers(),
        "--group",
        group,
    ]);
    let printed = output(command.args(words(arguments))).await;
    let header = printed.lines().find(|line| line.starts_with("GROUP"));
    let header = words(header.unwrap_or_default());
    let rows = printed
        .lines()
        .map(words)
        .filter(|row| row.first() == Some(&group));
    let mut rows = Vec::from_iter(rows.map(|row| {
        let cell = |name| row[header.iter().position(|it| it == name).expect(&printed)].to_owned();
        Vec::from_iter(columns.iter().map(cell))
    }));
    rows.sort();
    rows
}

/// The same of our JSON.
fn ours(rows: &Value, columns: &[&str]) -> Vec<Vec<String>> {
    let mut rows = Vec::from_iter(rows.as_array().unwrap().iter().map(|row| {
        let cell = |name: &&str| {
            row[name.to_lowercase().replace('-', "_")]
                .to_string()
                .replace('"', "")
        };
        Vec::from_iter(columns.iter().map(cell))
    }));
    rows.sort();
    rows
}

async fn full_offsets_and_members_match_apaches_tool(bed: Bed) -> Result {
    let Some(name) = queue(&bed).await? else {
        return Ok(());
    };
    let (bed, columns) = (&bed, ["TOPIC", "PARTITION", "START-OFFSET", "LAG"]);
    let agree_on_offsets = async || {
        let theirs = apaches(bed, &name, "--describe", &columns).await;
        assert_eq!(
            ours(&described(bed, &name).await["partitions"], &columns),
            theirs
        );
        theirs.len()
    };
    text(
        bed,
        &format!("share-groups consume {name} -t {name} --max-messages 7"),
    )
    .await;
    assert_eq!(agree_on_offsets().await, 2);

    let mut java = tool("VerifiableShareConsumer");
    java.args([
        "--bootstrap-server",
        bed.bootstrap_servers(),
        "--topic",
        &name,
        "--group-id",
        &name,
    ]);
    let mut java = Process::spawn(&mut java);
    let report = wait_for("Java to finish the records", async || {
        Some(described(bed, &name).await).filter(|report| report["lag"] == 0)
    })
    .await;
    let member = ["CONSUMER-ID", "HOST", "CLIENT-ID"];
    let theirs = apaches(bed, &name, "--describe --members", &member).await;
    assert_eq!(
        (ours(&report["members"], &member), 1),
        (theirs.clone(), theirs.len())
    );
    java.signal(Signal::Term);
    java.wait().await;
    wait_until("Java to leave", async || {
        described(bed, &name).await["state"] == "Empty"
    })
    .await;

    let time = jiff::Timestamp::from_millisecond(crate::now() - 7 * crate::HOUR / 2)?;
    let by_time = format!(
        "--to-datetime {}",
        time.strftime("%Y-%m-%dT%H:%M:%S%.3f+00:00")
    );
    let plan = ["TOPIC", "PARTITION", "NEW-OFFSET"];
    for target in ["--to-earliest", "--to-latest", &by_time] {
        let reset = format!("reset-offsets --group {name} --topic {name} {target}");
        let planned = ours(&json(bed, &format!("share-groups {reset}")).await, &plan);
        let arguments = format!("--reset-offsets --topic {name} {target} --dry-run");
        assert_eq!(
            planned,
            apaches(bed, &name, &arguments, &plan).await,
            "{target}"
        );
    }
    text(
        bed,
        &format!("share-groups reset-offsets {name} -t {name} {by_time} --execute"),
    )
    .await;
    assert_eq!(starts(bed, &name).await, json!([7, 7]));
    assert_eq!(agree_on_offsets().await, 2);

    text(
        bed,
        &format!("share-groups delete-offsets {name} -t {name} --execute"),
    )
    .await;
    assert_eq!(agree_on_offsets().await, 0);
    Ok(())
}
