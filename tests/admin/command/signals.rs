use std::{process::Stdio, time::Duration};

use ottla::{Producer, Record};
use serde_json::json;
use support::{Bed, Guarded, Process, Result, Signal, wait_for, wait_until};
use tokio::{io::AsyncReadExt, net::unix::pipe};

use super::{column, json, ottla};

support::behaviour!(an_interrupt_commits_and_leaves_the_group);

/// Far more than a pipe holds.
const LONG_VALUE: usize = 900_000;

async fn an_interrupt_commits_and_leaves_the_group(bed: Bed) -> Result {
    let (topic, group) = (bed.topic("live", 1).await, bed.unique("g"));
    let mut consumer = Process::spawn(&mut ottla(
        &bed,
        &format!("consume -t {topic} -g {group} --from-beginning"),
    ));
    let mut producer = Process::spawn(&mut ottla(&bed, &format!("produce -t {topic}")));
    for line in ["one", "two"] {
        producer.write_line(line);
        assert_eq!(consumer.next_line().await.as_deref(), Some(line));
    }
    consumer.signal(Signal::Int);
    producer.signal(Signal::Term);
    assert_eq!(
        (consumer.wait().await.code(), consumer.stderr().as_str()),
        (Some(0), "")
    );
    assert_eq!(producer.wait().await.code(), Some(130));
    assert!(producer.stderr().contains("2 records were written"));
    let described = json(&bed, &format!("groups describe {group}")).await;
    assert_eq!(
        (
            &described["state"],
            column(&described["partitions"], "current_offset")
        ),
        (&json!("Empty"), json!([2]))
    );
    Ok(())
}

/// A member of the group `g` that was interrupted while it printed a record, of which one byte has
/// been read.
async fn interrupted_in_a_record(bed: &Bed) -> Result<(Guarded, pipe::Receiver)> {
    let topic = bed.topic("long", 1).await;
    Producer::builder(&bed.config())
        .connect()
        .await?
        .send(&topic, Record::new(&vec![b'v'; LONG_VALUE]))
        .await?
        .await?;
    let mut command = ottla(bed, &format!("consume -t {topic} -g g --from-beginning"));
    let mut consumer = Guarded::spawn(command.stdout(Stdio::piped()))?;
    let mut printed = pipe::Receiver::from_owned_fd(consumer.take_pipes().1.unwrap().into())?;
    printed.read_u8().await?;
    consumer.signal(Signal::Int)?;
    Ok((consumer, printed))
}

#[tokio::test]
async fn a_record_that_is_being_printed_is_finished_and_committed() -> Result {
    let bed = Bed::start_embedded().await;
    let (mut consumer, mut printed) = interrupted_in_a_record(&bed).await?;
    assert_eq!(printed.read_to_end(&mut Vec::new()).await?, LONG_VALUE);
    assert!(
        wait_for("the end", async || consumer.status().unwrap())
            .await
            .success()
    );
    assert_eq!(bed.committed("g").await, 1);
    Ok(())
}

#[tokio::test]
async fn a_stuck_reader_does_not_keep_the_command_in_its_group() -> Result {
    let bed = Bed::start_embedded().await;
    let (mut consumer, _unread) = interrupted_in_a_record(&bed).await?;
    assert!(
        wait_for("the end", async || consumer.status().unwrap())
            .await
            .success()
    );
    assert_eq!(
        (
            bed.committed("g").await,
            &json(&bed, "groups describe g").await["state"]
        ),
        (0, &json!("Empty"))
    );
    Ok(())
}

#[tokio::test]
async fn lines_that_were_read_are_written_though_the_buffer_is_full() -> Result {
    let bed = Bed::start_embedded().await;
    let (topic, cluster) = (bed.topic("slow", 1).await, bed.embedded().unwrap());
    let leader = cluster
        .leader(&ottla::TopicPartition::new(&*topic, 0))
        .unwrap();
    let mut producer = Process::spawn(&mut ottla(
        &bed,
        &format!("produce -t {topic} -X buffer.memory=1000"),
    ));
    cluster.delay_replies(leader, Duration::from_millis(50))?;
    // A pipe passes up to 4,096 bytes in one piece.
    producer.write("1\n".repeat(2000));
    wait_until("a line is written", async || {
        !bed.read_all(&topic, "read_uncommitted").await.is_empty()
    })
    .await;
    producer.signal(Signal::Int);
    cluster.delay_replies(leader, Duration::ZERO)?;
    assert_eq!(producer.wait().await.code(), Some(130));
    assert_eq!(
        bed.read_all(&topic, "read_uncommitted").await.len(),
        2000,
        "{}",
        producer.stderr()
    );
    Ok(())
}
