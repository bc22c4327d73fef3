//! Starting either side's tools, and the proof that they print the same.

use std::{process::Command, time::SystemTime};

use serde_json::{Value, json};
use support::{Bed, Process, Signal, example, tool};

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Ottla,
    Java,
}

impl Side {
    pub fn other(self) -> Self {
        if self == Self::Java {
            Self::Ottla
        } else {
            Self::Java
        }
    }

    pub fn producer(self, bed: &Bed) -> Command {
        self.command(bed, "verifiable_producer", "VerifiableProducer")
    }

    pub fn consumer(self, bed: &Bed) -> Command {
        self.command(bed, "verifiable_consumer", "VerifiableConsumer")
    }

    pub fn share_consumer(self, bed: &Bed) -> Command {
        self.command(bed, "verifiable_share_consumer", "VerifiableShareConsumer")
    }

    fn command(self, bed: &Bed, ours: &str, apaches: &str) -> Command {
        let mut command = if self == Self::Java {
            tool(apaches)
        } else {
            example(ours)
        };
        command.args(["--bootstrap-server", bed.bootstrap_servers()]);
        command
    }
}

/// A killed process may leave half a line.
pub fn events(process: &Process) -> Vec<Value> {
    process
        .lines()
        .iter()
        .filter_map(|line| serde_json::from_str(line).ok())
        .collect()
}

pub fn named<'a>(events: &'a [Value], name: &'a str) -> impl Iterator<Item = &'a Value> {
    events.iter().filter(move |event| event["name"] == name)
}

pub fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64
}

async fn our_tools_print_what_apaches_print(bed: Bed) {
    let (ours, apaches) = tokio::join!(transcript(&bed, Side::Ottla), transcript(&bed, Side::Java));
    assert_eq!(named(&ours, "record_data").count(), 3);
    assert_eq!(ours, apaches);
}

support::apache!(our_tools_print_what_apaches_print);

/// The events of a short run of both tools, without what must differ from run to run.
async fn transcript(bed: &Bed, side: Side) -> Vec<Value> {
    let topic = bed.topic("tools", 1).await;
    let flags = "--max-messages 3 --throughput -1 --acks -1 --value-prefix 7 --repeating-keys 2";
    let mut producer = Process::spawn(
        side.producer(bed)
            .args(["--topic", &topic])
            .args(flags.split(' ')),
    );
    assert!(producer.wait().await.success(), "{}", producer.stderr());
    let mut consumer = Process::spawn(side.consumer(bed).args([
        "--topic",
        &topic,
        "--group-id",
        &topic,
        "--verbose",
    ]));
    consumer.wait_for_line(r#""offset":3"#).await;
    consumer.signal(Signal::Term);
    consumer.wait().await;

    let lines = [producer.lines(), consumer.lines()].concat();
    let events = lines.iter().map(|line| {
        let mut event: Value = serde_json::from_str(&line.replace(&topic, "topic")).expect(line);
        for varying in ["timestamp", "avg_throughput"] {
            if let Some(number) = event.get_mut(varying) {
                *number = json!(number.is_number());
            }
        }
        event
    });
    events.collect()
}
