//! The launcher's own promises, which every real-broker test leans on.

use std::{
    env,
    io::{BufRead, BufReader, Read},
    net::TcpStream,
    process::{Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use anyhow::Result;
use xtask::{
    kafka::Kafka,
    process::{Guarded, Signal},
};

#[test]
fn a_child_dies_with_a_parent_that_is_killed() -> Result<()> {
    const AS_PARENT: &str = "LAUNCHER_TEST_PARENT";
    if env::var_os(AS_PARENT).is_some() {
        let _child = Guarded::spawn(Command::new("sleep").arg("120"))?;
        println!("\nspawned");
        thread::sleep(Duration::from_secs(300));
    }
    let mut command = Command::new(env::current_exe()?);
    command
        .args(["a_child_dies_with_a_parent_that_is_killed", "--nocapture"])
        .env(AS_PARENT, "1");
    let mut parent = Guarded::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
    let (_stdin, stdout, _) = parent.take_pipes();
    let mut stdout = BufReader::new(stdout.unwrap());
    assert!(
        stdout
            .by_ref()
            .lines()
            .any(|line| line.unwrap() == "spawned")
    );

    parent.signal(Signal::Kill)?;
    // The child shares this pipe, so its end shows that the child is gone.
    let (ended, end) = mpsc::channel();
    thread::spawn(move || ended.send(stdout.lines().count()));
    assert_eq!(end.recv_timeout(Duration::from_secs(60)), Ok(0));
    Ok(())
}

#[test]
#[ignore = "needs Apache Kafka: cargo xtask test --full"]
fn full_a_broker_of_each_release_can_be_stopped_in_every_way_and_comes_back() -> Result<()> {
    for version in ["4.4.0", "3.9.1", "2.6.0", "2.1.1"] {
        let kafka = Kafka::builder()
            .version(version)
            .listener("SECOND", "PLAINTEXT")
            .start()?;
        let address = kafka.listener("SECOND");
        kafka.freeze(1);
        kafka.thaw(1);
        kafka.kill(1);
        assert!(TcpStream::connect(&address).is_err());
        kafka.restart(&[1])?;
        TcpStream::connect(&address)?;
        kafka.terminate(1)?;
        assert!(TcpStream::connect(&address).is_err());
    }
    Ok(())
}
