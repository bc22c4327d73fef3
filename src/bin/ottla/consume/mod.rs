//! `ottla consume`.

mod filter;
mod format;
mod group;
mod json;
mod range;
mod show;

use std::time::Duration;

use clap::{ArgGroup, Args};
use ottla::{
    Config, Consumer, ConsumerEvent, ErrorKind, Events, Records, TopicPartition, TopicReader,
};
use regex::Regex;

pub use self::show::{RecordPrinter, ShowArgs};
use self::{filter::FilterArgs, group::GroupMember, range::RangeArgs};
use crate::{
    Result,
    arguments::TopicNames,
    connection::{admin, with_default},
    interrupt::{self, Interrupt},
    output::{self, Printer},
};

#[derive(Args)]
#[command(group(ArgGroup::new("source").required(true).multiple(true).args(["topic_names", "topic", "pattern"])))]
pub struct ConsumeArgs {
    #[command(flatten)]
    topics: TopicNames,
    /// Every topic whose whole name matches this regular expression
    #[arg(long, alias = "include", value_name = "REGEX", conflicts_with_all = ["topic_names", "topic"])]
    pattern: Option<String>,
    /// Join this group, and commit what is printed
    #[arg(short, long, conflicts_with_all = ["partition", "offset", "since", "until_offset", "until", "key", "header"])]
    group: Option<String>,
    /// Stop after this many records
    #[arg(short = 'c', long, value_name = "N")]
    max_messages: Option<u64>,
    #[command(flatten)]
    range: RangeArgs,
    #[command(flatten)]
    filter: FilterArgs,
    #[command(flatten)]
    show: ShowArgs,
}

/// Where records come from outside a group.
enum Source {
    Range(Box<TopicReader>),
    /// A reader would look up every partition's end first, and so wait for one without a leader.
    Tail(Box<Consumer>),
}

impl ConsumeArgs {
    pub async fn run(self, config: &Config, out: &mut Printer, interrupt: &Interrupt) -> Result {
        let config = with_default(config.clone(), "max.poll.records", 10_000)
            .set("allow.auto.create.topics", false);
        let mut printer = self.show.printer(&config, self.max_messages, out)?;
        let printed = match &self.group {
            Some(group) => {
                self.read_in(group, &config, &mut printer, out, interrupt)
                    .await
            }
            None => self.read_alone(&config, &mut printer, out, interrupt).await,
        };
        interrupt::as_success(printed)
    }

    async fn read_in(
        &self,
        group: &str,
        config: &Config,
        printer: &mut RecordPrinter,
        out: &mut Printer,
        interrupt: &Interrupt,
    ) -> Result {
        let member = interrupt.cancels(GroupMember::join(self, group, config));
        member.await??.print_all(printer, out, interrupt).await
    }

    async fn read_alone(
        &self,
        config: &Config,
        printer: &mut RecordPrinter,
        out: &mut Printer,
        interrupt: &Interrupt,
    ) -> Result {
        let mut source = interrupt.cancels(self.open(config)).await??;
        // A search may be silent for long, and so shows its progress beside its finds.
        let progress = match self.filter.is_empty() {
            true => output::progress("Printed", !out.is_terminal),
            false => output::progress("Searched", true),
        };
        let print_all = async {
            while !printer.has_had_enough() {
                let Some(records) = interrupt.cancels(source.next()).await?? else {
                    break;
                };
                let mut printed = Ok(());
                for record in &records {
                    if printed.is_err() || printer.has_had_enough() {
                        break;
                    }
                    if self.filter.admits(&record) {
                        printed = printer.print(&record, out, interrupt).await;
                    }
                }
                progress.inc(records.len() as u64);
                // Cut short, this would leave half a record.
                interrupt.spares(out.flush_beside(&progress)).await??;
                printed?;
            }
            Ok(())
        };
        let printed: Result = print_all.await;
        progress.finish_and_clear();
        source.close().await?;
        printed
    }

    async fn open(&self, config: &Config) -> Result<Source> {
        let topics = self.topic_names(config).await?;
        let numbers = self.range.partitions();
        let mut chosen = self.filter.partitions_of_key(config, &topics).await?;
        for topic in &topics {
            chosen.extend(numbers.iter().map(|&it| TopicPartition::new(&**topic, it)));
        }
        if chosen.is_empty() && self.range.is_tail() {
            let builder = Consumer::builder(config).group("").auto_commit(false);
            let mut consumer = builder.connect().await?;
            tokio::spawn(print_stalls(consumer.events()));
            let partitions = partitions_of(&consumer, &topics).await?;
            consumer.assign(partitions)?;
            return Ok(Source::Tail(consumer.into()));
        }
        let builder = TopicReader::builder(config)
            .from(self.range.start(config)?)
            .until(self.range.end());
        let reader = match chosen.is_empty() {
            true => builder.topics(topics).connect().await?,
            false => builder.partitions(chosen).connect().await?,
        };
        tokio::spawn(print_stalls(reader.events()));
        Ok(Source::Range(reader.into()))
    }

    /// Those that are named, or that match the pattern now.
    async fn topic_names(&self, config: &Config) -> Result<Vec<String>> {
        let Some(pattern) = &self.pattern else {
            return Ok(self.topics.all());
        };
        let whole_name = Regex::new(&format!("^(?:{pattern})$"))?;
        let mut topics = admin(config).await?.list_topics().await?;
        topics.retain(|topic| !topic.is_internal() && whole_name.is_match(topic.name()));
        if topics.is_empty() {
            return Err(format!("no topic's whole name matches {pattern}").into());
        }
        Ok(topics.iter().map(|topic| topic.name().to_owned()).collect())
    }
}

impl Source {
    /// `None` at the end.
    async fn next(&mut self) -> ottla::Result<Option<Records>> {
        match self {
            Self::Tail(consumer) => consumer.poll(Duration::MAX).await.map(Some),
            Self::Range(reader) => loop {
                match reader.next_records().await {
                    // The stall is reported, and a person decides how long to wait.
                    Err(error) if error.kind() == ErrorKind::Timeout => {}
                    next => return next,
                }
            },
        }
    }

    async fn close(self) -> ottla::Result<()> {
        match self {
            Self::Tail(consumer) => consumer.close().await,
            Self::Range(reader) => reader.close().await,
        }
    }
}

/// A misspelt topic is an error here, where a subscription would wait for it.
async fn partitions_of(consumer: &Consumer, topics: &[String]) -> Result<Vec<TopicPartition>> {
    let mut partitions = Vec::new();
    for topic in topics {
        let infos = consumer.partitions_for(topic).await?;
        partitions.extend(
            infos
                .iter()
                .map(|it| TopicPartition::new(&**topic, it.partition())),
        );
    }
    Ok(partitions)
}

pub async fn print_stalls(mut events: Events) {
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
