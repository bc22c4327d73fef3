use ottla::{Compression, Producer, Record};
use serde_json::{Value, json};
use support::{Bed, Result, output};
#[cfg(target_os = "linux")]
use {
    super::OTTLA,
    std::process::Command,
    support::{Process, wait_until},
};

use super::{column, complaint, ended, ottla, shell, text};
use crate::fill;

support::behaviour!(
    lines_come_back_byte_for_byte,
    a_group_commits_exactly_what_was_printed,
    exit_at_end_passes_markers_and_empty_partitions,
);

const STEERING: &str = "\x1b[2J\u{9b}0m\x7f\u{202e}";

async fn all_json(bed: &Bed, topic: &str) -> Value {
    let lines = text(
        bed,
        &format!("consume --topic {topic} --from-beginning --exit-at-end --json"),
    )
    .await;
    lines
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .collect()
}

async fn lines_come_back_byte_for_byte(bed: Bed) -> Result {
    let topic = bed.topic("exact", 1).await;
    let input = [
        b"\xef\xbb\xbfplain\n\n\xff\0\r\n",
        STEERING.as_bytes(),
        b"\nno newline",
    ]
    .concat();
    ended(
        &mut ottla(&bed, &format!("produce --topic {topic} --raw")),
        &input,
        0,
    )
    .await;
    let consume = format!("consume --topic {topic} --from-beginning --exit-at-end");
    assert_eq!(
        ended(&mut ottla(&bed, &consume), b"", 0).await.stdout(),
        [&input[..], b"\n"].concat()
    );

    let values = json!(["\u{feff}plain", "", { "base64": "/wAN" }, STEERING, "no newline"]);
    assert_eq!(column(&all_json(&bed, &topic).await, "value"), values);
    assert!(
        text(&bed, &format!("{consume} --json"))
            .await
            .contains(r"\u001b[2J\u009b0m\u007f\u202e")
    );
    Ok(())
}

async fn a_group_commits_exactly_what_was_printed(bed: Bed) -> Result {
    let (topic, group) = (bed.topic("shared", 3).await, bed.unique("g"));
    fill(&bed, &topic, 3, Compression::Lz4).await?;
    let consume = format!("consume --topic {topic} --group {group} --from-beginning");
    let first = text(&bed, &format!("{consume} --max-messages 13")).await;
    let committed = bed.admin().await.list_group_offsets(&group).await?.all()?;
    assert_eq!(
        (
            first.lines().count(),
            committed.values().map(|it| it.offset()).sum()
        ),
        (13, 13)
    );

    let rest = text(&bed, &format!("{consume} --exit-at-end")).await;
    let mut all = Vec::from_iter(first.lines().chain(rest.lines()));
    all.sort();
    assert_eq!(
        all,
        Vec::from_iter((0..30).map(|n| format!("{}-{}", n / 10, n % 10)))
    );
    assert_eq!(text(&bed, &format!("{consume} --exit-at-end")).await, "");
    Ok(())
}

async fn exit_at_end_passes_markers_and_empty_partitions(bed: Bed) -> Result {
    let topic = bed.topic("marked", 2).await;
    let producer = Producer::builder(&bed.config())
        .transactional_id(bed.unique("tx"))
        .connect()
        .await?;
    let committed = producer.begin_transaction().await?;
    committed
        .send(&topic, Record::new(b"kept").partition(0))
        .await?
        .await?;
    committed.commit().await?;
    assert_eq!(
        text(
            &bed,
            &format!("consume -t {topic} --from-beginning --exit-at-end")
        )
        .await,
        "kept\n"
    );

    let open = producer.begin_transaction().await?;
    open.send(&topic, Record::new(b"open").partition(0))
        .await?
        .await?;
    let consume = format!(
        "consume -t {topic} --from-beginning --exit-at-end -X isolation.level=read_committed"
    );
    assert_eq!(text(&bed, &consume).await, "kept\n");
    assert_eq!(
        text(&bed, &format!("consume -t {topic} --exit-at-end")).await,
        ""
    );
    Ok(open.abort().await?)
}

#[tokio::test]
async fn a_file_saved_on_windows_gives_clean_keys_and_values() {
    let bed = Bed::start_embedded().await;
    let topic = bed.topic("keyed", 1).await;
    let input = "\u{feff}a::1\r\n::2::3\r\nc::".as_bytes();
    ended(
        &mut ottla(&bed, &format!("produce --topic {topic} --key-separator ::")),
        input,
        0,
    )
    .await;
    let records = all_json(&bed, &topic).await;
    assert_eq!(
        (column(&records, "key"), column(&records, "value")),
        (json!(["a", "", "c"]), json!(["1", "2::3", ""]))
    );
}

#[tokio::test]
async fn a_bad_line_is_named_and_the_lines_before_it_are_written() {
    let bed = Bed::start_embedded().await;
    let topic = bed.topic("cut", 1).await;
    let keyed = ended(
        &mut ottla(&bed, &format!("produce -t {topic} --key-separator =")),
        b"a=1\nb\nc=3\n",
        1,
    )
    .await;
    assert!(
        keyed.stderr().contains("line 2 has no key separator")
            && keyed.stderr().contains("1 records were")
    );
    let endless = complaint(&mut shell(
        &bed,
        &format!("(echo 2; cat /dev/zero) | ottla produce -t {topic}"),
    ))
    .await;
    assert!(
        endless.contains("line 2 is longer than max.request.size"),
        "{endless}"
    );
    assert_eq!(
        column(&all_json(&bed, &topic).await, "value"),
        json!(["1", "2"])
    );
}

#[tokio::test]
async fn a_record_that_the_broker_refuses_stops_an_endless_input() {
    let (bed, topic) = (Bed::start_embedded().await, "tiny");
    bed.create_topic(topic, 1, &[("max.message.bytes", "100")])
        .await;
    let said = complaint(&mut shell(
        &bed,
        &format!(
            "yes {} | ottla produce -t {topic} -X buffer.memory=100000",
            "x".repeat(200)
        ),
    ))
    .await;
    assert!(
        said.contains("MESSAGE_TOO_LARGE") && said.contains("0 records were written"),
        "{said}"
    );
}

#[tokio::test]
async fn a_closed_pipe_ends_quietly_and_a_full_disk_does_not() {
    let bed = Bed::start_embedded().await;
    let topic = bed.topic("long", 1).await;
    output(&mut shell(
        &bed,
        &format!("seq 200000 | ottla produce -t {topic}"),
    ))
    .await;
    let consume = format!("ottla consume -t {topic} --from-beginning");
    let piped = ended(
        &mut shell(&bed, &format!("({consume}; echo $? >&2) | head -n 1")),
        b"",
        0,
    )
    .await;
    assert_eq!(
        (piped.lines(), piped.stderr().as_str()),
        (vec!["1".to_owned()], "0")
    );

    if cfg!(target_os = "linux") {
        let said = complaint(&mut shell(&bed, &format!("{consume} -g g >/dev/full"))).await;
        assert!(said.contains("cannot write to standard output"), "{said}");
        assert!(
            bed.admin()
                .await
                .list_group_offsets("g")
                .await
                .unwrap()
                .all()
                .unwrap()
                .is_empty()
        );
    }
}

#[tokio::test]
async fn a_missing_topic_is_an_error_and_is_not_created() {
    let bed = Bed::start_embedded().await;
    for words in ["consume -t typo", "consume -t typo -g g"] {
        assert!(
            complaint(&mut ottla(&bed, words))
                .await
                .contains(r#""typo": UNKNOWN_TOPIC_OR_PARTITION"#)
        );
    }
    assert!(bed.admin().await.list_topics().await.unwrap().is_empty());
}

#[tokio::test]
#[cfg(target_os = "linux")]
#[ignore = "needs util-linux's script for a terminal: cargo xtask test"]
async fn a_terminal_gets_escaped_values_and_sees_progress() {
    let bed = Bed::start_embedded().await;
    let topic = bed.topic("shown", 1).await;
    let on_a_terminal = |words: &str| {
        let line = format!("'{OTTLA}' -b {} {words}", bed.bootstrap_servers());
        Process::spawn(
            Command::new("script")
                .args(["-qec", &line, "/dev/null"])
                .env("TERM", "xterm"),
        )
    };
    ended(
        &mut ottla(&bed, &format!("produce -t {topic}")),
        &[STEERING.as_bytes(), b"\xff caf\xc3\xa9"].concat(),
        0,
    )
    .await;
    let mut shown = on_a_terminal(&format!(
        "consume -t {topic} --from-beginning --exit-at-end"
    ));
    assert_eq!(
        shown.next_line().await.unwrap().trim_end(),
        r"\u{1b}[2J\u{9b}0m\u{7f}\u{202e}\xff café"
    );

    let mut redirected = on_a_terminal(&format!("consume -t {topic} --from-beginning >/dev/null"));
    wait_until("progress", async || {
        String::from_utf8_lossy(&redirected.stdout()).contains("Printed 1 records")
    })
    .await;
    // Ctrl-C. Killing `script` would leave the command running wherever SIGHUP is ignored.
    redirected.write_line("\x03");
    redirected.wait().await;
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn input_past_the_limits_is_refused_in_little_memory() {
    use tokio::io::AsyncWriteExt;

    let capped = |bed: &Bed, words: &str| shell(bed, &format!("ulimit -d 100000; ottla {words}"));
    let bed = Bed::start_embedded().await;
    let topic = bed.topic("bomb", 1).await;
    let builder = Producer::builder(&bed.config())
        .compression(Compression::Zstd)
        .buffer_memory(1 << 30);
    let producer = builder
        .set("max.request.size", 1 << 30)
        .connect()
        .await
        .unwrap();
    producer
        .send(&topic, Record::new(&vec![0; 200 << 20]))
        .await
        .unwrap()
        .await
        .unwrap();
    let said = complaint(&mut capped(
        &bed,
        &format!("consume -t {topic} --from-beginning"),
    ))
    .await;
    assert!(
        said.contains("more than 134217728 bytes") && said.contains("max.decompressed.batch.bytes"),
        "{said}"
    );

    let liar = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let words = format!("doctor -b {}", liar.local_addr().unwrap());
    tokio::spawn(async move {
        let mut open = Vec::new();
        while let Ok((mut socket, _)) = liar.accept().await {
            _ = socket.write_all(&[0x7f; 64]).await;
            open.push(socket);
        }
    });
    let doctor = ended(&mut capped(&bed, &words), b"", 1).await;
    assert!(
        doctor.lines().concat().contains("not Kafka"),
        "{:?}",
        doctor.lines()
    );
}
