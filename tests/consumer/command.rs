//! What `ottla consume` says of its consumer.

use std::process::Command;

use support::{Bed, Process, Result, wait_until};

use crate::fill;

support::behaviour!(consume_says_that_its_topic_is_gone);

async fn consume_says_that_its_topic_is_gone(bed: Bed) -> Result {
    let topic = bed.topic("gone", 1).await;
    fill(&bed, &topic, 1, 1).await?;
    let mut command = Command::new(env!("CARGO_BIN_EXE_ottla"));
    command.args([
        "-b",
        bed.bootstrap_servers(),
        "consume",
        "--from-beginning",
        "--topic",
        &topic,
    ]);
    let mut process = Process::spawn(&mut command);
    process.wait_for_line("x").await;
    bed.delete_topic(&topic).await;
    wait_until("the warning", async || {
        process
            .stderr()
            .contains(&format!("topic {topic:?} does not exist"))
    })
    .await;
    assert!(process.is_running());
    Ok(())
}
