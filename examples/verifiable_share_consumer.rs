//! Stands in for Apache's VerifiableShareConsumer: reads a topic in a share group, and prints what
//! happens as JSON.

mod verifiable;

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use clap::{CommandFactory, Parser, ValueEnum, error::ErrorKind};
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, join_all},
    stream::FuturesOrdered,
};
use ottla::{
    BoxError, Config, OwnedRecord, ShareAck, ShareConsumer, TopicPartition,
    admin::{Admin, ConfigChange, ConfigResource},
};
use serde_json::{Value, json};
use verifiable::{print, read_config, stop_signal};

/// Reads a topic in a share group, and prints records and the outcomes of their acks.
#[derive(Parser)]
#[command(allow_negative_numbers = true)]
struct Args {
    #[arg(long)]
    bootstrap_server: String,
    #[arg(long)]
    topic: String,
    #[arg(long)]
    group_id: String,
    /// Stop once this many acks are confirmed; -1 for never.
    #[arg(long, default_value_t = -1)]
    max_messages: i64,
    /// Print every record.
    #[arg(long)]
    verbose: bool,
    /// With sync, a poll waits until the acks of the last one are answered.
    #[arg(long, value_enum, ignore_case = true, default_value_t = Mode::Auto)]
    acknowledgement_mode: Mode,
    /// A record gets the entry at its offset modulo the length, and after a renewal the next one.
    /// It needs the mode sync or async.
    #[arg(long, value_enum, ignore_case = true, value_delimiter = ',')]
    ack_pattern: Vec<AckType>,
    /// Sets the group's share.auto.offset.reset.
    #[arg(long, ignore_case = true, value_parser = ["earliest", "latest", ""], default_value = "")]
    offset_reset_strategy: String,
    /// A properties file. The flags override it.
    #[arg(long)]
    command_config: Option<PathBuf>,
}

/// `Auto` and `Async` are the same here, since acks never wait for the next poll.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Mode {
    Auto,
    Sync,
    Async,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum AckType {
    Accept,
    Release,
    Reject,
    Renew,
}

struct HeldRecord {
    record: OwnedRecord,
    ack: ShareAck,
    renewals: usize,
}

/// The broker's answer to the ack of one record.
struct Answer {
    partition: TopicPartition,
    offset: i64,
    ack_type: AckType,
    /// After a renewal the record comes back, as it does from Java's next poll.
    outcome: ottla::Result<Option<HeldRecord>>,
}

/// The answers for each poll.
type Pending = FuturesOrdered<BoxFuture<'static, Vec<Answer>>>;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let args = Args::parse();
    args.check_pattern();
    let stop = stop_signal()?;
    let config = read_config(args.command_config.as_deref())?
        .set("bootstrap.servers", &args.bootstrap_server);
    let mut consumer = ShareConsumer::builder(&config)
        .group(&args.group_id)
        .manual_acks()
        .build()?;

    print("startup_complete", json!({}));
    let mut pending = Pending::new();
    let (consumed, was_stopped) = tokio::select! {
        consumed = args.consume(&config, &mut consumer, &mut pending) => (consumed, false),
        () = stop => (Ok(()), true),
    };
    if was_stopped {
        print("shutdown_requested", json!({}));
    }
    // An ack that fails is an event, as at any other time, and no failure of the tool.
    _ = consumer.close().await;
    while let Some(answers) = pending.next().await {
        args.print_answers(&answers);
    }
    print("shutdown_complete", json!({}));
    Ok(consumed?)
}

impl Args {
    fn check_pattern(&self) {
        let fault = if self.ack_pattern.is_empty() {
            return;
        } else if self.acknowledgement_mode == Mode::Auto {
            "--ack-pattern needs --acknowledgement-mode sync or async"
        } else if self.ack_pattern.iter().all(|it| *it == AckType::Renew) {
            "--ack-pattern needs an entry other than renew, or no record would ever be settled"
        } else {
            return;
        };
        Self::command()
            .error(ErrorKind::ValueValidation, fault)
            .exit();
    }

    async fn consume(
        &self,
        config: &Config,
        consumer: &mut ShareConsumer,
        pending: &mut Pending,
    ) -> ottla::Result<()> {
        self.set_reset_strategy(config).await?;
        consumer.subscribe([&self.topic])?;
        let mut wanted = usize::try_from(self.max_messages).unwrap_or(usize::MAX);
        let mut held = Vec::new();
        while wanted > 0 {
            if !held.is_empty() {
                self.print_records(&held);
                let answers = join_all(held.drain(..).map(|it| self.acknowledge(it)));
                pending.push_back(answers.boxed());
            }
            let may_poll = self.acknowledgement_mode != Mode::Sync || pending.is_empty();
            tokio::select! {
                biased;
                Some(answers) = pending.next() => {
                    self.print_answers(&answers);
                    for renewed in answers.into_iter().flat_map(|answer| answer.outcome) {
                        wanted = wanted.saturating_sub(1);
                        held.extend(renewed);
                    }
                }
                records = consumer.poll(Duration::MAX), if may_poll => {
                    let records = records?.with_acks()?;
                    held.extend(records.map(|(record, ack)| HeldRecord { record, ack, renewals: 0 }));
                }
            }
        }
        Ok(())
    }

    async fn set_reset_strategy(&self, config: &Config) -> ottla::Result<()> {
        let strategy = self.offset_reset_strategy.to_lowercase();
        if strategy.is_empty() {
            return Ok(());
        }
        let group = ConfigResource::Group(self.group_id.clone());
        let change = ConfigChange::set("share.auto.offset.reset", &strategy);
        let admin = Admin::builder(config).build()?;
        admin.alter_configs([(group, [change])]).await.only()?;
        print(
            "offset_reset_strategy_set",
            json!({ "offsetResetStrategy": strategy }),
        );
        Ok(())
    }

    fn acknowledge(&self, held: HeldRecord) -> impl Future<Output = Answer> + use<> {
        let (partition, offset) = (held.record.topic_partition().clone(), held.record.offset());
        let place = (offset as usize + held.renewals).checked_rem(self.ack_pattern.len());
        let ack_type = place.map_or(AckType::Accept, |place| self.ack_pattern[place]);
        let settled = |outcome: ottla::AckOutcome| outcome.map(|it| it.map(|()| None)).boxed();
        let outcome = match ack_type {
            AckType::Accept => settled(held.ack.accept()),
            AckType::Release => settled(held.ack.release()),
            AckType::Reject => settled(held.ack.reject()),
            AckType::Renew => Box::pin(async move {
                held.ack.renew().await?;
                let renewals = held.renewals + 1;
                Ok(Some(HeldRecord { renewals, ..held }))
            }),
        };
        outcome.map(move |outcome| Answer {
            partition,
            offset,
            ack_type,
            outcome,
        })
    }

    fn print_records(&self, held: &[HeldRecord]) {
        let mut offsets = BTreeMap::<_, Vec<_>>::new();
        for HeldRecord { record, .. } in held {
            let (topic, partition, offset) = (record.topic(), record.partition(), record.offset());
            offsets
                .entry(record.topic_partition())
                .or_default()
                .push(offset);
            if self.verbose {
                let [key, value] =
                    [record.key(), record.value()].map(|bytes| bytes.map(String::from_utf8_lossy));
                let fields = json!({ "key": key, "value": value, "topic": topic, "partition": partition, "offset": offset });
                print("record_data", fields);
            }
        }
        let partitions = Vec::from_iter(
            offsets
                .into_iter()
                .map(|(it, offsets)| summary(it, offsets)),
        );
        print(
            "records_consumed",
            json!({ "count": held.len(), "partitions": partitions }),
        );
    }

    /// One event for each partition and outcome.
    fn print_answers(&self, answers: &[Answer]) {
        let mut events = BTreeMap::<_, Vec<_>>::new();
        for answer in answers {
            let error = answer.outcome.as_ref().err().map(ToString::to_string);
            events
                .entry((&answer.partition, error))
                .or_default()
                .push(answer);
        }
        for ((partition, error), answers) in events {
            let partitions = [summary(
                partition,
                answers.iter().map(|it| it.offset).collect(),
            )];
            let mut fields = json!({ "count": answers.len(), "partitions": partitions, "success": error.is_none() });
            if let Some(error) = error {
                fields["error"] = error.into();
            } else if !self.ack_pattern.is_empty() {
                let mut counts = BTreeMap::<_, u64>::new();
                for answer in answers {
                    *counts
                        .entry(format!("{:?}", answer.ack_type).to_uppercase())
                        .or_default() += 1;
                }
                fields["ackTypeCounts"] = json!(counts);
            }
            print("offsets_acknowledged", fields);
        }
    }
}

fn summary(partition: &TopicPartition, mut offsets: Vec<i64>) -> Value {
    offsets.sort_unstable();
    json!({ "topic": partition.topic(), "partition": partition.partition(), "count": offsets.len(), "offsets": offsets })
}
