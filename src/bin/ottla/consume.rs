//! `ottla consume`.

use std::{collections::BTreeMap, time::Duration};

use clap::Args;
use ottla::{
    BoxError, Commit, Config, Consumer, ConsumerEvent, ConsumerRecord, Events, MemberState,
    OffsetReset, Records, TopicPartition,
};
use serde_json::json;

use crate::{
    Result,
    interrupt::{self, Interrupt},
    output::{self, Printer},
    records::{self, OffsetsRecordFields},
    schemas::{DecodeArgs, DecodedParts, RecordDecoder},
    with_default,
};

const OFFSETS_TOPIC: &str = "__consumer_offsets";

/// A poll does not return for a transaction's marker, which may be all that is left before the end.
const CHECK_END_EVERY: Duration = Duration::from_millis(20);

#[derive(Args)]
pub struct ConsumeArgs {
    /// The topic to read
    #[arg(short, long)]
    topic: String,
    /// Join this group, and commit what is printed
    #[arg(short, long)]
    group: Option<String>,
    /// Start at the oldest record, where the group has no offset
    #[arg(long)]
    from_beginning: bool,
    /// Stop after this many records
    #[arg(long, value_name = "N")]
    max_messages: Option<u64>,
    /// Stop where the partitions end now
    #[arg(long)]
    exit_at_end: bool,
    #[command(flatten)]
    decoding: DecodeArgs,
}

struct ConsumeLoop {
    consumer: Consumer,
    decoder: RecordDecoder,
    in_group: bool,
    records_left: u64,
    ends: Option<BTreeMap<TopicPartition, i64>>,
    last_commit: Option<Commit>,
}

impl ConsumeArgs {
    pub async fn run(self, config: &Config, out: &mut Printer, interrupt: &Interrupt) -> Result {
        let Ok(reading) = interrupt.cancels(self.start(config)).await else {
            return Ok(());
        };
        let mut reading = reading?;
        let printed = interrupt::as_success(reading.print_all(out, interrupt).await);
        let committed = match reading.last_commit {
            Some(commit) => commit.await,
            None => Ok(()),
        };
        let closed = reading.consumer.close().await;
        committed.and(closed)?;
        printed
    }

    async fn start(self, config: &Config) -> Result<ConsumeLoop> {
        let decoder = self.decoding.decoder(config)?;
        let config = with_default(config.clone(), "max.poll.records", 10_000);
        let mut builder = Consumer::builder(&config)
            .group(self.group.as_deref().unwrap_or_default())
            .auto_commit(false)
            .set("allow.auto.create.topics", false);
        if self.from_beginning {
            builder = builder.offset_reset(OffsetReset::Earliest);
        }
        let mut consumer = builder.connect().await?;
        tokio::spawn(print_stalls(consumer.events()));
        let layout = consumer.partitions_for(&self.topic).await?;
        let partitions = Vec::from_iter(
            layout
                .iter()
                .map(|info| TopicPartition::new(&*self.topic, info.partition())),
        );
        let ends = if self.exit_at_end {
            Some(consumer.end_offsets(&partitions).await?)
        } else {
            None
        };
        match self.group {
            Some(_) => consumer.subscribe([&self.topic])?,
            None => consumer.assign(partitions)?,
        }
        let records_left = self.max_messages.unwrap_or(u64::MAX);
        Ok(ConsumeLoop {
            consumer,
            decoder,
            in_group: self.group.is_some(),
            records_left,
            ends,
            last_commit: None,
        })
    }
}

impl ConsumeLoop {
    async fn print_all(&mut self, out: &mut Printer, interrupt: &Interrupt) -> Result {
        let progress = output::progress("Printed", !out.is_terminal);
        let wait = if self.ends.is_some() {
            CHECK_END_EVERY
        } else {
            Duration::MAX
        };
        while self.records_left > 0 && !interrupt.cancels(self.is_at_end()).await?? {
            let records = interrupt.cancels(self.consumer.poll(wait)).await??;
            let before = self.records_left;
            let stopped_by = self.print(&records, out, interrupt).await?;
            progress.inc(before - self.records_left);
            // Cut short, this would leave half a record, or records that are printed and not
            // committed.
            interrupt.spares(out.flush()).await??;
            if self.in_group {
                self.last_commit = Some(self.consumer.commit_async());
            }
            if let Some(error) = stopped_by {
                progress.finish_and_clear();
                return Err(error);
            }
        }
        progress.finish_and_clear();
        Ok(())
    }

    /// Goes back to the first record of each partition that is not printed, so that no commit
    /// covers it. Gives the error that stopped the decoding, if one did.
    async fn print(
        &mut self,
        records: &Records,
        out: &mut Printer,
        interrupt: &Interrupt,
    ) -> Result<Option<BoxError>> {
        let (mut stopped_by, mut unprinted) = (None, BTreeMap::new());
        for record in records {
            let is_wanted =
                self.records_left > 0 && record.offset() < self.end_of(record.topic_partition());
            let mut parts = None;
            if is_wanted && stopped_by.is_none() {
                match self.decode(&record, interrupt).await {
                    Ok(decoded) => parts = Some(decoded),
                    Err(error) => stopped_by = Some(error),
                }
            }
            if let Some(parts) = parts {
                show(&record, parts, out);
                self.records_left -= 1;
            } else {
                unprinted
                    .entry(record.topic_partition())
                    .or_insert(record.offset());
            }
        }
        for (partition, offset) in unprinted {
            self.consumer.seek(partition, offset)?;
            self.consumer.pause([partition])?;
        }
        Ok(stopped_by)
    }

    /// A signal ends only a wait for the registry.
    async fn decode(
        &self,
        record: &ConsumerRecord<'_>,
        interrupt: &Interrupt,
    ) -> Result<DecodedParts> {
        tokio::select! {
            biased;
            parts = self.decoder.decode(record) => parts,
            signalled = interrupt.cancels(std::future::pending()) => signalled?,
        }
    }

    /// A partition that was added after the start was empty then.
    fn end_of(&self, partition: &TopicPartition) -> i64 {
        self.ends
            .as_ref()
            .map_or(i64::MAX, |ends| ends.get(partition).copied().unwrap_or(0))
    }

    async fn is_at_end(&self) -> Result<bool> {
        if self.ends.is_none()
            || (self.in_group && self.consumer.handle().member_state() != MemberState::Joined)
        {
            return Ok(false);
        }
        for partition in self.consumer.assignment() {
            match self.consumer.position(&partition).await {
                Ok(position) if position >= self.end_of(&partition) => {}
                Err(error) if error.kind() != ottla::ErrorKind::NotAssigned => {
                    return Err(error.into());
                }
                _ => return Ok(false),
            }
        }
        Ok(true)
    }
}

async fn print_stalls(mut events: Events) {
    while let Some(event) = events.recv().await {
        if let ConsumerEvent::Stalled {
            duration, error, ..
        } = event
        {
            output::complain(&format_args!(
                "still trying after {} s: {error}",
                duration.as_secs()
            ));
        }
    }
}

fn show(record: &ConsumerRecord<'_>, parts: DecodedParts, out: &mut Printer) {
    let decoded = (record.topic() == OFFSETS_TOPIC)
        .then(|| OffsetsRecordFields::new(record.key(), record.value()));
    if !out.json {
        return match (parts.value, decoded) {
            (Some(value), _) => out.json_line(&value),
            (None, Some(decoded)) => out.line(decoded.into_line()),
            (None, None) => out.value(record.value().unwrap_or_default()),
        };
    }
    let headers = record
        .headers()
        .map(|it| json!({ "key": it.key(), "value": records::bytes(it.value()) }));
    let mut line = json!({
        "topic": record.topic(),
        "partition": record.partition(),
        "offset": record.offset(),
        "timestamp": record.timestamp(),
        "key": parts.key.unwrap_or_else(|| records::bytes(record.key())),
        "value": parts.value.unwrap_or_else(|| records::bytes(record.value())),
        "headers": Vec::from_iter(headers),
    });
    if let Some(decoded) = decoded {
        line["decoded"] = decoded.into_json();
    }
    out.json_line(&line);
}
