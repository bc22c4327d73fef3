use std::io::Write;

use ottla::{Producer, Record};
use serde_json::{Value, json};
use support::{Bed, Result, kafka_at_least, wait_until};

use super::{after, apache, cells, has};
use crate::command::{column, complaint, json, ottla, text};

const REASSIGN: &str = "reassign.ReassignPartitionsCommand";

/// Enough that a throttled copy does not end while the test runs.
async fn write_megabytes(bed: &Bed, topic: &str) -> Result {
    let producer = Producer::builder(&bed.config()).connect().await?;
    for _ in 0..500 {
        drop(
            producer
                .send(topic, Record::new(&[7; 10_000]).partition(0))
                .await?,
        );
    }
    Ok(producer.close().await?)
}

async fn create(bed: &Bed, topic: &str, assignment: &str) {
    let create = format!("--create --topic {topic} --replica-assignment {assignment}");
    apache(bed, "TopicCommand", &create).await;
    bed.wait_for_replicas(topic, assignment.split(':').count())
        .await;
}

/// One field of a topic's first partition, as Apache's tool shows it.
async fn field(bed: &Bed, topic: &str, label: &str) -> String {
    let shown = apache(bed, "TopicCommand", &format!("--describe --topic {topic}")).await;
    after(shown.lines().nth(1).unwrap(), label).to_owned()
}

pub async fn logs_are_measured_and_moved(bed: &Bed) -> Result {
    create(bed, "sized", "1:2").await;
    write_megabytes(bed, "sized").await?;
    let compare = async || {
        let printed = apache(bed, "LogDirsCommand", "--describe --topic-list sized").await;
        let report: Value = serde_json::from_str(printed.lines().last().unwrap()).unwrap();
        let mut theirs = Vec::new();
        for broker in report["brokers"].as_array().unwrap() {
            for dir in broker["logDirs"].as_array().unwrap() {
                for replica in dir["partitions"].as_array().unwrap() {
                    theirs.push(json!({ "broker": broker["broker"], "log_dir": dir["logDir"], "bytes": replica["size"] }));
                }
            }
        }
        let fields = ["broker", "log_dir", "bytes"];
        let mut theirs = cells(&theirs.into(), &fields);
        theirs.sort();
        assert_eq!(
            (
                cells(&replicas_of(bed, "sized").await, &fields),
                theirs.len()
            ),
            (theirs.clone(), 2)
        );
        theirs
    };
    let before = compare().await;
    let bytes: i64 = before[0][2].parse()?;
    let sizes = json(bed, "topics sizes sized").await;
    assert_eq!(
        (&sizes[0]["bytes"], &sizes[0]["bytes_on_disk"]),
        (&json!(bytes), &json!(2 * bytes))
    );
    assert!(bytes > 5_000_000);

    let dirs = cells(&json(bed, "brokers log-dirs").await, &["broker", "log_dir"]);
    let other = &dirs
        .iter()
        .find(|dir| dir[0] == "1" && dir[1] != before[0][1])
        .unwrap()[1];
    text(
        bed,
        &format!("brokers move-replicas sized:0 --broker 1 --log-dir {other}"),
    )
    .await;
    wait_until("the replica to move", async || {
        let replicas = replicas_of(bed, "sized").await;
        column(&replicas, "future") == json!([false, false]) && replicas[0]["log_dir"] == **other
    })
    .await;
    assert_eq!(&compare().await[0][1], other);
    let nowhere = "brokers move-replicas sized:0 --broker 1 --log-dir /nowhere";
    assert!(
        complaint(&mut ottla(bed, nowhere))
            .await
            .contains("LOG_DIR_NOT_FOUND")
    );
    Ok(())
}

async fn replicas_of(bed: &Bed, topic: &str) -> Value {
    let mut rows = json(bed, "brokers log-dirs --replicas").await;
    rows.as_array_mut()
        .unwrap()
        .retain(|row| row["topic"] == topic);
    rows
}

pub async fn partitions_are_reassigned(bed: &Bed) -> Result {
    if !has(bed, (2, 4), "reassignments list").await {
        return Ok(());
    }
    create(bed, "moved", "1").await;
    write_megabytes(bed, "moved").await?;
    let is_throttled = async || {
        let topic = apache(bed, "ConfigCommand", "--describe --topic moved").await;
        let broker = apache(bed, "ConfigCommand", "--describe --broker 3").await;
        let has_replicas = topic.contains("follower.replication.throttled.replicas=0:3 ");
        assert_eq!(
            broker.contains("replication.throttled.rate="),
            has_replicas,
            "{topic}{broker}"
        );
        has_replicas
    };
    let start = "reassignments start moved:0 --replicas 3 --throttle 10";
    text(bed, start).await;
    assert_eq!(json(bed, "reassignments list").await, json!([]));
    text(bed, &format!("{start} --execute")).await;
    let ours = cells(
        &json(bed, "reassignments list").await,
        &["adding", "removing"],
    );
    assert_eq!(ours, [["3", "1"]]);
    let theirs = apache(bed, REASSIGN, "--list").await;
    assert!(
        theirs.contains("moved-0: replicas: ") && theirs.contains("adding: 3. removing: 1."),
        "{theirs}"
    );
    let verified = json(bed, "reassignments verify moved:0 --replicas 3").await;
    assert_eq!(column(&verified, "status"), json!(["moving"]));
    text(bed, "reassignments cancel").await;
    assert!(is_throttled().await);
    text(bed, "reassignments cancel --execute").await;
    assert!(!is_throttled().await);
    assert_eq!(field(bed, "moved", "Replicas:").await, "1");

    let mut file = tempfile::NamedTempFile::new()?;
    let entry =
        json!({ "topic": "moved", "partition": 0, "replicas": [3, 2], "log_dirs": ["any", "any"] });
    write!(
        file,
        "\u{feff}{}\r\n",
        json!({ "version": 1, "partitions": [entry] })
    )?;
    let plan = format!("--file {}", file.path().display());
    assert!(
        complaint(&mut ottla(bed, &format!("reassignments verify {plan}")))
            .await
            .contains("not where")
    );
    text(
        bed,
        &format!("reassignments start {plan} --throttle 100000000 --execute"),
    )
    .await;
    let verified = json(bed, &format!("reassignments verify {plan} --wait")).await;
    assert_eq!(column(&verified, "status"), json!(["complete"]));
    assert_eq!(field(bed, "moved", "Replicas:").await, "3,2");
    assert!(!is_throttled().await);
    let refusal = complaint(&mut ottla(bed, "reassignments start moved --replicas 1,9")).await;
    assert!(refusal.contains("broker 9"), "{refusal}");
    Ok(())
}

pub async fn trouble_is_listed_and_leaders_are_elected(bed: &Bed) -> Result {
    create(bed, "led", "2:3").await;
    create(bed, "lone", "2").await;
    create(bed, "behind", "1:2").await;
    let compare = async |flag: &str, among: &str| {
        let theirs = apache(
            bed,
            "TopicCommand",
            &format!("--describe {flag} --topic led|lone|moved"),
        )
        .await;
        let mut theirs = Vec::from_iter(theirs.lines().map(|line| after(line, "Topic:")));
        theirs.sort();
        let names = if kafka_at_least(2, 4) {
            "led lone moved"
        } else {
            "led lone"
        };
        let ours = json(bed, &format!("topics describe {flag} {names}")).await;
        assert_eq!(column(&ours, "topic"), json!(theirs), "{flag}");
        assert!(theirs.contains(&among), "{flag}: {theirs:?}");
    };
    let is_offline = async |topic: &str| {
        json(bed, &format!("topics describe --offline {topic}")).await != json!([])
    };
    bed.terminate(2).await;
    wait_until("broker 2 to be gone", async || {
        json(bed, "brokers list").await["down"] == json!([2]) && is_offline("lone").await
    })
    .await;
    bed.wait_for_replicas("led", 1).await;
    compare("--unavailable-partitions", "lone").await;
    compare("--under-min-isr-partitions", "lone").await;
    // Apache's tool takes an offline partition's last leader to be in sync.
    let ours = json(bed, "topics describe --under-replicated led lone altered").await;
    assert_eq!(column(&ours, "topic"), json!(["altered", "led", "lone"]));
    let theirs = apache(
        bed,
        "TopicCommand",
        "--describe --under-replicated-partitions",
    )
    .await;
    assert!(
        theirs.contains("Topic: led\t") && theirs.contains("Topic: altered\t"),
        "{theirs}"
    );

    if !has(bed, (2, 2), "leaders elect-preferred led").await {
        return Ok(());
    }
    let refusal = complaint(&mut ottla(bed, "leaders elect-preferred led")).await;
    assert!(
        refusal.contains("PREFERRED_LEADER_NOT_AVAILABLE"),
        "{refusal}"
    );

    // A throttle keeps broker 2 out of this topic's ISR once it is back.
    write_megabytes(bed, "behind").await?;
    text(
        bed,
        "configs set -t behind leader.replication.throttled.replicas=*",
    )
    .await;
    text(
        bed,
        "configs set --broker 1 leader.replication.throttled.rate=10",
    )
    .await;
    bed.restart(2).await;
    bed.wait_for_replicas("led", 2).await;
    assert_eq!(field(bed, "led", "Leader:").await, "3");
    let elected = json(bed, "leaders elect-preferred led").await;
    assert_eq!(column(&elected, "former_leader"), json!([3]));
    assert_eq!(field(bed, "led", "Leader:").await, "2");
    assert_eq!(json(bed, "leaders elect-preferred led").await, json!([]));

    bed.terminate(1).await;
    wait_until("a partition without a leader", async || {
        is_offline("behind").await
    })
    .await;
    text(bed, "leaders elect-unclean behind").await;
    assert_eq!(field(bed, "behind", "Leader:").await, "none");
    text(bed, "leaders elect-unclean behind --execute").await;
    assert_eq!(field(bed, "behind", "Leader:").await, "2");
    Ok(())
}
