//! `ottla consume --group`, which commits exactly the records that it has written out.

use std::{collections::BTreeMap, time::Duration};

use ottla::{Commit, Config, Consumer, MemberState, OffsetReset, Records, TopicPartition};

use super::{ConsumeArgs, partitions_of, print_stalls, show::RecordPrinter};
use crate::{
    Result,
    interrupt::Interrupt,
    output::{self, Printer},
};

/// A member that is given no partition hears of no end.
const CHECK_END_EVERY: Duration = Duration::from_millis(200);

pub struct GroupMember {
    consumer: Consumer,
    /// Where the partitions ended at the start, if the command stops there. A busy partition may
    /// never report an end of its own.
    ends: Option<BTreeMap<TopicPartition, i64>>,
    last_commit: Option<Commit>,
}

impl GroupMember {
    pub async fn join(args: &ConsumeArgs, group: &str, config: &Config) -> Result<Self> {
        let exits = args.range.exit_at_end;
        let mut builder = Consumer::builder(config)
            .group(group)
            .auto_commit(false)
            .partition_eof(exits);
        if args.range.from_beginning {
            builder = builder.offset_reset(OffsetReset::Earliest);
        }
        let mut consumer = builder.connect().await?;
        tokio::spawn(print_stalls(consumer.events()));
        let topics = args.topic_names(config).await?;
        let partitions = partitions_of(&consumer, &topics).await?;
        let ends = match exits {
            true => Some(consumer.end_offsets(&partitions).await?),
            false => None,
        };
        match &args.pattern {
            Some(pattern) => consumer.subscribe_pattern(pattern)?,
            None => consumer.subscribe(topics)?,
        }
        Ok(Self {
            consumer,
            ends,
            last_commit: None,
        })
    }

    pub async fn print_all(
        mut self,
        printer: &mut RecordPrinter,
        out: &mut Printer,
        interrupt: &Interrupt,
    ) -> Result {
        let progress = output::progress("Printed", !out.is_terminal);
        let wait = match self.ends {
            Some(_) => CHECK_END_EVERY,
            None => Duration::MAX,
        };
        let print_all = async {
            while !printer.has_had_enough() && !interrupt.cancels(self.is_at_end()).await?? {
                let records = interrupt.cancels(self.consumer.poll(wait)).await??;
                let printed = self.print(&records, printer, out, interrupt).await?;
                progress.set_position(printer.count());
                // Cut short, this would leave half a record, or records that are printed and not
                // committed.
                interrupt.spares(out.flush()).await??;
                self.last_commit = Some(self.consumer.commit_async());
                printed?;
            }
            Ok(())
        };
        let printed: Result = print_all.await;
        progress.finish_and_clear();
        let committed = match self.last_commit {
            Some(commit) => commit.await,
            None => Ok(()),
        };
        let closed = self.consumer.close().await;
        committed.and(closed)?;
        printed
    }

    /// Goes back to the first record of each partition that is not printed, so that no commit
    /// covers it. The inner error is what stopped the decoding.
    async fn print(
        &mut self,
        records: &Records,
        printer: &mut RecordPrinter,
        out: &mut Printer,
        interrupt: &Interrupt,
    ) -> Result<Result> {
        let (mut printed, mut unprinted) = (Ok(()), BTreeMap::new());
        for record in records {
            let partition = record.topic_partition();
            let is_wanted = !printer.has_had_enough() && record.offset() < self.end_of(partition);
            if is_wanted && printed.is_ok() {
                printed = printer.print(&record, out, interrupt).await;
            }
            if !is_wanted || printed.is_err() {
                unprinted.entry(partition).or_insert(record.offset());
            }
        }
        for (partition, offset) in unprinted {
            self.consumer.seek(partition, offset)?;
            self.consumer.pause([partition])?;
        }
        Ok(printed)
    }

    /// A partition that was added after the start was empty then.
    fn end_of(&self, partition: &TopicPartition) -> i64 {
        self.ends
            .as_ref()
            .map_or(i64::MAX, |ends| ends.get(partition).copied().unwrap_or(0))
    }

    async fn is_at_end(&self) -> Result<bool> {
        if self.ends.is_none() || self.consumer.handle().member_state() != MemberState::Joined {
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
