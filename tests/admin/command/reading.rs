//! Which records `consume` prints and how, and what `produce` can write.

use ottla::{Compression, Header, Producer, Record};
use serde_json::json;
use support::{Bed, Process, Result, output};

use super::{OTTLA, complaint, ended, ottla, shell, text};
use crate::fill;

support::behaviour!(
    a_range_is_read_by_offset_and_by_time,
    a_pipe_copies_a_topic_exactly,
);

async fn sorted(bed: &Bed, words: &str) -> String {
    let printed = text(bed, words).await;
    let mut lines = Vec::from_iter(printed.lines());
    lines.sort();
    lines.join(" ")
}

async fn a_range_is_read_by_offset_and_by_time(bed: Bed) -> Result {
    let topic = bed.topic("ranged", 3).await;
    fill(&bed, &topic, 3, Compression::Gzip).await?;
    for (flags, expected) in [
        ("--partition 1 --offset 4 --max-messages 1", "1-4"),
        ("-p 0,2 -o -2 -e", "0-8 0-9 2-8 2-9"),
        ("-p 2 -o -999 --until-offset 2", "2-0 2-1"),
        ("--since 3h30m --until 2h30m", "0-7 1-7 2-7"),
        ("-p 0 --until 8h30m", "0-0 0-1"),
        ("-p 0 -o 99 -e", ""),
        ("-p 0 -e -X auto.offset.reset=by_duration:PT90M", "0-9"),
    ] {
        assert_eq!(
            sorted(&bed, &format!("consume {topic} {flags}")).await,
            expected,
            "{flags}"
        );
    }
    let refusal = complaint(&mut ottla(&bed, &format!("consume {topic} -p 3"))).await;
    assert!(refusal.contains("3 partitions"), "{refusal}");
    Ok(())
}

async fn a_pipe_copies_a_topic_exactly(bed: Bed) -> Result {
    let (source, copy) = (bed.topic("source", 2).await, bed.topic("copy", 2).await);
    let producer = Producer::builder(&bed.config()).connect().await?;
    let (every_byte, zeros) = (Vec::from_iter(0..=255), vec![0; 900_000]);
    let headers = [
        Header::new("twice", "1"),
        Header::new("twice", ""),
        Header::null("null"),
        Header::from_parts(b"\xff", Some(&every_byte)),
    ];
    for (number, record) in [
        Record::new(&every_byte)
            .key(&every_byte)
            .headers(&headers[..]),
        Record::tombstone("gone"),
        Record::new("").key(""),
        Record::from_parts(None, None),
        Record::new("{\"base64\": \"AA==\"}\n\u{feff}\u{202e}\x7f\r"),
        Record::new(&zeros),
    ]
    .into_iter()
    .enumerate()
    {
        let record = record
            .partition(number as i32 % 2)
            .timestamp(crate::now() - number as i64 * 1000);
        producer.send(&source, record).await?.await?;
    }
    let pipe = format!(
        "ottla consume {source} -o beginning -e --json | ottla produce {copy} --input json"
    );
    output(&mut shell(&bed, &pipe)).await;

    let contents = async |topic| {
        let records = bed.read_all(topic, "read_uncommitted").await;
        Vec::from_iter(records.iter().map(|it| {
            let headers = it
                .headers()
                .map(|h| (h.key_bytes().to_vec(), h.value().map(<[u8]>::to_vec)));
            (
                it.partition(),
                it.timestamp(),
                it.key_bytes(),
                it.value_bytes(),
                Vec::from_iter(headers),
            )
        }))
    };
    let (expected, copied) = (contents(&source).await, contents(&copy).await);
    assert!(expected.len() == 6 && copied == expected);
    Ok(())
}

#[tokio::test]
async fn several_topics_are_read_by_name_or_by_pattern() -> Result {
    let bed = Bed::start_embedded().await;
    for topic in ["app.a", "app.b", "my.app.c"] {
        bed.create_topic(topic, 1, &[]).await;
        fill(&bed, topic, 1, Compression::None).await?;
    }
    let last = r"-o -1 -e -f %t\n";
    assert_eq!(
        sorted(&bed, &format!("consume app.a -t my.app.c {last}")).await,
        "app.a my.app.c"
    );
    assert_eq!(
        sorted(&bed, &format!(r"consume --pattern app\..* {last}")).await,
        "app.a app.b"
    );
    let in_a_group = text(&bed, r"consume --pattern app\..* -g g --from-beginning -e").await;
    assert_eq!(
        (in_a_group.lines().count(), bed.committed("g").await),
        (20, 20)
    );
    let refusal = complaint(&mut ottla(&bed, "consume --pattern app")).await;
    assert!(
        refusal.contains("no topic's whole name matches"),
        "{refusal}"
    );
    // A group would commit the records that a filter passes over.
    ended(&mut ottla(&bed, "consume app.a -g g --key k"), b"", 2).await;
    Ok(())
}

#[tokio::test]
async fn headers_tombstones_and_partitions_are_written_found_and_formatted() {
    let bed = Bed::start_embedded().await;
    bed.create_topic("t", 8, &[]).await;
    for (flags, input) in [
        (
            "-K : -H source=web -H retry --null-marker NULL",
            "a:1\nb:NULL\nNULL:3\n",
        ),
        ("--key a -H source=batch", "4\n"),
        ("--tombstones", "a\n"),
        ("--key a --partition 7", "astray\n"),
    ] {
        ended(
            &mut ottla(&bed, &format!("produce t {flags}")),
            input.as_bytes(),
            0,
        )
        .await;
    }
    for (flags, expected) in [
        ("--key a -K =", "a= a=1 a=4 a=astray"),
        ("--key a --key-partition --null-marker NULL", "1 4 NULL"),
        (
            r"-H source=web -f %k|%K|%S|%h\n",
            "a|1|1|source=web,retry b|1|-1|source=web,retry |-1|1|source=web,retry",
        ),
        ("-H source -H retry --key a", "1"),
        (r"-p 7 --key a -f %t/%p/%%\x41\\\n", r"t/7/%A\"),
    ] {
        assert_eq!(
            sorted(&bed, &format!("consume t -o 0 -e {flags}")).await,
            expected,
            "{flags}"
        );
    }
    ended(&mut ottla(&bed, "consume t -f %q"), b"", 2).await;
    let refusal = ended(&mut ottla(&bed, "produce t -p 8"), b"x", 1)
        .await
        .stderr();
    assert!(refusal.contains("has no partition 8"), "{refusal}");
}

#[tokio::test]
async fn a_bad_line_of_json_is_named_and_writes_nothing() {
    let bed = Bed::start_embedded().await;
    bed.create_topic("t", 1, &[]).await;
    for (line, cause) in [
        ("{", "not JSON"),
        (r#"{"key": "k", "vaule": "v"}"#, "no field `value`"),
        (r#"{"value": "v", "Key": "k"}"#, "unknown field `Key`"),
        (r#"{"value": {"id": 1}}"#, "must be a string"),
        (r#"{"value": {"base64": "?"}}"#, "not base64"),
        (r#"{"value": "v", "headers": {"a": "b"}}"#, "must be a list"),
        (r#"{"value": "v", "timestamp": 1.5}"#, "whole number"),
        (r#"{"value": "v", "partition": 1}"#, "--repartition"),
    ] {
        let input = format!("\u{feff}\r\n{line}\r\n");
        let said = ended(
            &mut ottla(&bed, "produce t --input json"),
            input.as_bytes(),
            1,
        )
        .await
        .stderr();
        assert!(said.contains("line 2: ") && said.contains(cause), "{said}");
    }
    let line =
        json!({ "value": "v", "partition": 1, "timestamp": 1_772_366_400_000_i64 }).to_string();
    ended(
        &mut ottla(&bed, "produce t --input json --repartition"),
        line.as_bytes(),
        0,
    )
    .await;
    assert_eq!(
        text(&bed, r"consume t --since 1772366400000 -e -f %o,%d,%T,%s\n").await,
        "0,2026-03-01T12:00:00.000Z,1772366400000,v\n"
    );
}

#[tokio::test]
async fn the_environment_counts_only_when_no_broker_is_named() {
    let bed = Bed::start_embedded().await;
    let with = |variables: &[(&str, &str)], words: &str| {
        let mut command = std::process::Command::new(OTTLA);
        command
            .envs(variables.iter().copied())
            .args(words.split(' '));
        command
    };
    let servers = ("KAFKA_BOOTSTRAP_SERVERS", bed.bootstrap_servers());
    let wrong = ("KAFKA_REQUEST_TIMEOUT_MS", "soon");
    assert!(
        output(&mut with(&[servers], "brokers list"))
            .await
            .contains("127.0.0.1")
    );
    assert!(
        complaint(&mut with(&[servers, wrong], "topics list"))
            .await
            .contains("soon")
    );
    output(&mut with(
        &[servers, wrong],
        "topics list -X request.timeout.ms=30000",
    ))
    .await;
    output(&mut with(
        &[wrong],
        &format!("topics list -b {}", servers.1),
    ))
    .await;

    let script = output(&mut with(&[], "completions bash")).await;
    assert!(script.contains("find-hanging") && script.contains("--bootstrap-server"));
}

#[tokio::test]
async fn following_a_topic_does_not_wait_for_a_partition_without_a_leader() -> Result {
    let bed = Bed::start_embedded().await;
    let topic = ottla::admin::NewTopic::new("t")
        .partitions(2)
        .replication_factor(1);
    bed.admin().await.create_topics([topic]).await.all()?;
    bed.embedded().unwrap().stop_broker(2)?;
    let mut tail = Process::spawn(&mut ottla(&bed, "consume t -c 1"));
    let producer = Producer::builder(&bed.config()).connect().await?;
    support::wait_until("a record from the other partition", async || {
        let sent = producer.send("t", Record::new("alive").partition(0)).await;
        sent.unwrap().await.is_ok() && !tail.is_running()
    })
    .await;
    assert_eq!(
        (tail.wait().await.code(), tail.lines()),
        (Some(0), vec!["alive".to_owned()])
    );
    Ok(())
}
