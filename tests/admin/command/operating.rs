use std::process::Command;

use ottla::{Compression, Producer, Record, admin::OFFSETS_TOPIC};
use serde_json::{Value, json};
use support::{Bed, ClosedPort, Process, Result, Signal, output};

use super::{OTTLA, column, complaint, ended, json, ottla, text, words};
use crate::{HOUR, fill, now};

support::behaviour!(
    topics_are_created_listed_described_and_deleted,
    a_reset_is_a_dry_run_until_executed,
    watching_shows_the_trend_until_interrupted,
    the_doctor_tries_every_address,
    a_redrive_is_a_dry_run_until_executed_and_goes_on_where_it_ended,
);

async fn topics_are_created_listed_described_and_deleted(bed: Bed) -> Result {
    let (topic, missing) = (bed.unique("made"), bed.unique("missing"));
    let create = format!(
        "topics create --topic {topic} --partitions 2 --replication-factor 1 --config retention.ms=9999"
    );
    assert_eq!(
        text(&bed, &create).await,
        format!("created topic {topic}\n")
    );
    assert!(
        complaint(&mut ottla(&bed, &create))
            .await
            .contains("TOPIC_ALREADY_EXISTS")
    );
    assert!(
        text(&bed, "topics list")
            .await
            .lines()
            .any(|line| words(line) == [&topic, "2", "1"])
    );

    let described = &json(&bed, &format!("topics describe {topic}")).await[0];
    assert_eq!(described["configs"], json!({ "retention.ms": "9999" }));
    assert_eq!(column(&described["partitions"], "partition"), json!([0, 1]));
    let table = text(&bed, &format!("topics describe {topic}")).await;
    let leader = described["partitions"][1]["leader"].to_string();
    assert!(
        table
            .lines()
            .any(|line| words(line) == ["1", &leader, &leader, &leader]),
        "{table}"
    );

    let deleted = ended(
        &mut ottla(&bed, &format!("topics delete {missing} {topic}")),
        b"",
        1,
    )
    .await;
    assert_eq!(deleted.lines(), [format!("deleted topic {topic}")]);
    assert!(deleted.stderr().contains(&missing));
    Ok(())
}

async fn a_reset_is_a_dry_run_until_executed(bed: Bed) -> Result {
    let (topic, group) = (bed.topic("reset", 2).await, bed.unique("g"));
    fill(&bed, &topic, 2, Compression::None).await?;
    let reset = async |how: &str| {
        column(
            &json(&bed, &format!("groups reset-offsets {group} {how}")).await,
            "new_offset",
        )
    };
    let describe = format!("groups describe {group}");

    assert_eq!(
        reset(&format!("--topic {topic} --to-latest")).await,
        json!([10, 10])
    );
    assert!(
        complaint(&mut ottla(&bed, &describe))
            .await
            .contains("GROUP_ID_NOT_FOUND")
    );
    assert_eq!(
        reset(&format!("--topic {topic} --to-offset 8 --execute")).await,
        json!([8, 8])
    );
    assert_eq!(
        reset(&format!("--topic {topic}:1 --shift-by -5 --execute")).await,
        json!([3])
    );
    assert_eq!(reset("--all-topics --to-earliest").await, json!([0, 0]));
    assert_eq!(
        reset("--all-topics --by-duration PT3H30M").await,
        json!([7, 7])
    );
    let time = jiff::Timestamp::from_millisecond(now() - 9 * HOUR / 2)?.to_string();
    for time in [&time, time.trim_end_matches('Z')] {
        assert_eq!(
            reset(&format!("--all-topics --to-datetime {time}")).await,
            json!([6, 6])
        );
    }
    let typo = format!("groups reset-offsets {group} --topic {topic}:0,2 --to-latest --execute");
    assert!(
        complaint(&mut ottla(&bed, &typo))
            .await
            .contains("has no partition 2")
    );

    let rows = &json(&bed, &describe).await["partitions"];
    let figures = ["current_offset", "log_end_offset", "lag"].map(|field| column(rows, field));
    assert_eq!(figures, [json!([8, 3]), json!([10, 10]), json!([2, 7])]);
    assert_eq!(rows[1]["lag_seconds"].as_f64().unwrap() as i64 / 3600, 7);

    assert_eq!(
        json(&bed, &format!("groups delete {group}")).await,
        json!({ "deleted": [group] })
    );
    assert!(!text(&bed, "groups list").await.contains(&group));
    Ok(())
}

async fn watching_shows_the_trend_until_interrupted(bed: Bed) -> Result {
    let (topic, group) = (bed.topic("watched", 1).await, bed.unique("g"));
    let partitions = fill(&bed, &topic, 1, Compression::None).await?;
    let admin = bed.admin().await;
    admin
        .alter_group_offsets(&group, [(partitions[0].clone(), 0)])
        .await
        .all()?;
    let mut watch = Process::spawn(&mut ottla(
        &bed,
        &format!("groups describe {group} --watch --interval 0.1"),
    ));
    assert_eq!(
        words(&watch.next_line().await.unwrap()).last(),
        Some(&"TREND")
    );
    watch.wait_for_line("holds steady").await;
    admin
        .alter_group_offsets(&group, [(partitions[0].clone(), 9)])
        .await
        .all()?;
    assert!(
        watch
            .wait_for_line("catches up by")
            .await
            .contains("is 1 records")
    );
    fill(&bed, &topic, 1, Compression::None).await?;
    fill(&bed, &topic, 1, Compression::None).await?;
    watch.wait_for_line("falls behind by").await;
    watch.signal(Signal::Int);
    assert_eq!(
        (watch.wait().await.code(), watch.stderr().as_str()),
        (Some(0), "")
    );
    Ok(())
}

async fn the_doctor_tries_every_address(bed: Bed) -> Result {
    let healthy = json(&bed, "doctor").await;
    assert_eq!(healthy["healthy"], true);
    let addresses = column(&healthy["attempts"], "address").to_string();
    assert!(
        bed.bootstrap_servers()
            .split(',')
            .all(|address| addresses.contains(address))
    );

    let port = ClosedPort::reserve();
    let closed = port.address();
    let sick = ended(
        &mut ottla(
            &bed,
            &format!("doctor -b {closed},{}", bed.bootstrap_servers()),
        ),
        b"",
        1,
    )
    .await;
    let report = sick.lines().join("\n");
    assert!(
        report.contains(&closed) && report.contains("refused") && report.contains("  ok  "),
        "{report}"
    );
    assert_eq!(report.matches("FAILED").count(), 1, "{report}");
    Ok(())
}

#[tokio::test]
async fn a_malformed_setting_is_refused_without_being_quoted() {
    let refused = ended(
        Command::new(OTTLA).args(["doctor", "-X", "sasl.password:hunter2"]),
        b"",
        2,
    )
    .await;
    let message = refused.stderr();
    assert!(
        message.contains("KEY=VALUE") && !message.contains("hunter2"),
        "{message}"
    );
}

#[tokio::test]
async fn settings_come_from_the_file_and_from_every_flag() -> Result {
    let (bed, file) = (Bed::start_embedded().await, tempfile::NamedTempFile::new()?);
    std::fs::write(
        &file,
        format!(
            "\u{feff}bootstrap.servers={}\r\nrequest.timeout.ms=soon\r\n",
            bed.bootstrap_servers()
        ),
    )?;
    let with_file = |words: &str| {
        let mut command = Command::new(OTTLA);
        command
            .args(words.split(' '))
            .arg("--command-config")
            .arg(file.path());
        command
    };
    assert!(
        complaint(&mut with_file("topics list"))
            .await
            .contains("request.timeout.ms")
    );
    output(&mut with_file(
        "-X request.timeout.ms=90000 topics -X client.id=a list -X retry.backoff.ms=5",
    ))
    .await;

    assert!(
        complaint(Command::new(OTTLA).args(["topics", "list"]))
            .await
            .contains("--bootstrap-server")
    );
    let closed = ClosedPort::reserve();
    let unreachable = format!(
        "topics list -b {} -X default.api.timeout.ms=2000",
        closed.address()
    );
    assert!(
        complaint(&mut ottla(&bed, &unreachable))
            .await
            .contains("refused")
    );
    for misuse in [
        "groups describe",
        "groups reset-offsets g --all-topics",
        "groups reset-offsets g --to-latest",
        "consume",
    ] {
        ended(&mut ottla(&bed, misuse), b"", 2).await;
    }
    Ok(())
}

#[tokio::test]
async fn a_groups_name_cannot_steer_the_terminal_or_forge_a_row() -> Result {
    let (bed, group) = (Bed::start_embedded().await, "evil\x1b[2J\nrow\u{9b}");
    let partitions = fill(&bed, &bed.topic("t", 1).await, 1, Compression::None).await?;
    bed.admin()
        .await
        .alter_group_offsets(group, [(partitions[0].clone(), 1)])
        .await
        .all()?;
    let listing = text(&bed, "groups list").await;
    assert_eq!(
        words(listing.lines().nth(1).unwrap())[0],
        r"evil\u{1b}[2J\nrow\u{9b}"
    );
    assert_eq!(
        column(&json(&bed, "groups list").await, "group"),
        json!([group])
    );

    let described = output(ottla(&bed, "groups describe").arg(group)).await;
    let deleted = output(ottla(&bed, "groups delete").arg(group)).await;
    let refused = complaint(ottla(&bed, "groups delete").arg(group)).await;
    for shown in [listing, described, deleted, refused] {
        assert!(
            shown.contains("evil")
                && !shown.contains(['\x1b', '\u{9b}'])
                && !shown.contains("\nrow"),
            "{shown}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_malformed_record_of_the_offsets_topic_is_shown_and_passed() -> Result {
    let bed = Bed::start_embedded().await;
    bed.embedded().unwrap().create_topic(OFFSETS_TOPIC, 1)?;
    let input = b"\0\x01cut=x\n\0\x63=x\n\0\x05\0\x03a b=x\n";
    ended(
        &mut ottla(
            &bed,
            &format!("produce -t {OFFSETS_TOPIC} --key-separator ="),
        ),
        input,
        0,
    )
    .await;
    let consume = format!("consume -t {OFFSETS_TOPIC} --from-beginning --exit-at-end");
    let lines = text(&bed, &consume).await;
    let lines = Vec::from_iter(lines.lines());
    assert!(lines[0].starts_with("type=malformed error="), "{lines:?}");
    assert_eq!(
        lines[1],
        "type=other name=Unknown record_type=99 group=null deleted=false"
    );
    assert_eq!(
        lines[2],
        r#"type=other name=ConsumerGroupMemberMetadata record_type=5 group="a b" deleted=false"#
    );
    let first: Value = json(&bed, &format!("{consume} --max-messages 1")).await;
    assert_eq!(first["decoded"]["type"], "malformed");
    Ok(())
}

async fn a_redrive_is_a_dry_run_until_executed_and_goes_on_where_it_ended(bed: Bed) -> Result {
    let (topic, dead) = (bed.topic("orders", 1).await, bed.topic("dead", 1).await);
    let producer = Producer::builder(&bed.config()).connect().await?;
    for error in ["\x1b[2Jtimeout", "bad", "timeout"] {
        let letter = Record::new(error)
            .header("ottla.dead-letter.version", "1")
            .header("ottla.dead-letter.topic", &topic)
            .header("ottla.dead-letter.partition", "0")
            .header("ottla.dead-letter.offset", "7")
            .header("ottla.dead-letter.error", error);
        producer.send(&dead, letter).await?.await?;
    }
    let redrive = format!("redrive --topic {dead} --error-containing timeout");
    let table = text(&bed, &redrive).await;
    assert_eq!(
        words(table.lines().nth(1).unwrap()),
        ["to-send", &topic, "-", "2", "\\u{1b}[2Jtimeout"]
    );
    for (flags, outcomes, sent) in [
        ("--dry-run", json!(["to-send", "filtered-out"]), 0),
        (
            "--execute --max-messages 1",
            json!(["sent", "filtered-out"]),
            1,
        ),
        ("--execute", json!(["sent"]), 2),
        ("--execute", json!([]), 2),
    ] {
        let rows = json(&bed, &format!("{redrive} {flags}")).await;
        assert_eq!(column(&rows, "outcome"), outcomes, "{flags}");
        assert_eq!(bed.read_all(&topic, "read_committed").await.len(), sent);
    }
    let missing = format!("redrive --topic {dead}-x -X default.api.timeout.ms=5000");
    let refusal = complaint(&mut ottla(&bed, &missing)).await;
    assert!(refusal.contains("UNKNOWN_TOPIC"), "{refusal}");
    Ok(())
}
