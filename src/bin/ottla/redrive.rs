//! `ottla redrive`.

use std::{
    collections::BTreeMap,
    future::pending,
    sync::{Arc, Mutex, PoisonError},
};

use clap::Args;
use jiff::Timestamp;
use ottla::{Config, ConsumerRecord, Provenance, Redrive, RedriveOutcome};
use serde_json::{Value, json};

use crate::{
    Result,
    arguments::{ExecuteArgs, TopicArg},
    interrupt::{Interrupt, Interrupted},
    output::{Printer, complain, progress},
    time::moment,
};

#[derive(Args)]
pub struct RedriveArgs {
    #[command(flatten)]
    topic: TopicArg,
    /// Only letters that came from this topic
    #[arg(long, value_name = "TOPIC")]
    origin_topic: Option<String>,
    /// Only letters that failed in this group
    #[arg(long, value_name = "GROUP")]
    origin_group: Option<String>,
    /// Only letters whose error has this text in it
    #[arg(long, value_name = "TEXT")]
    error_containing: Option<String>,
    /// Only letters written from this time on: 2026-03-01T12:00:00, in UTC unless it has an offset
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<Timestamp>,
    /// Only letters written before this time
    #[arg(long, value_name = "TIME", value_parser = moment)]
    until: Option<Timestamp>,
    /// Send to this topic, and not to each letter's own
    #[arg(long, value_name = "TOPIC")]
    to: Option<String>,
    /// Stop after sending this many
    #[arg(long, value_name = "N")]
    max_messages: Option<u64>,
    /// Pass over letters that have been sent back this often before [default: 3]
    #[arg(long, value_name = "N")]
    max_redrives: Option<u32>,
    /// The group that keeps the progress, in place of one named after the topic and the filters
    #[arg(long, value_name = "GROUP")]
    progress_group: Option<String>,
    #[command(flatten)]
    mode: ExecuteArgs,
}

/// For each outcome, origin topic and group: how many letters, and the first one's error.
#[derive(Default)]
struct Tally(BTreeMap<TallyKey, (u64, Option<String>)>);

type TallyKey = (RedriveOutcome, Option<String>, Option<String>);

impl RedriveArgs {
    pub async fn run(self, config: &Config, out: &mut Printer, interrupt: &Interrupt) -> Result {
        let tally = Arc::new(Mutex::new(Tally::default()));
        let bar = progress("read", true);
        let (counted, shown) = (tally.clone(), bar.clone());
        let redrive = self.redrive(config).on_letter(move |letter, outcome| {
            let mut tally = counted.lock().unwrap_or_else(PoisonError::into_inner);
            tally.add(letter, outcome);
            shown.inc(1);
        });
        let mut was_interrupted = false;
        let signal = async { was_interrupted = interrupt.cancels(pending::<()>()).await.is_err() };
        let report = redrive.run(signal).await;
        bar.finish_and_clear();

        let tally = tally.lock().unwrap_or_else(PoisonError::into_inner).take();
        let header = ["OUTCOME", "TOPIC", "GROUP", "LETTERS", "FIRST-ERROR"];
        out.rows(&header, tally.rows(self.mode.execute));
        out.flush().await?;
        let report = report?;
        if was_interrupted {
            return Err(Interrupted.into());
        }
        if self.mode.execute && report.count(RedriveOutcome::RedrivenTooOften) > 0 {
            complain(
                &"the progress has passed the letters that were redriven too often; a higher \
                  --max-redrives reaches them only with a new --progress-group, which starts at \
                  the oldest letter",
            );
        }
        if !self.mode.execute {
            complain(&"this is a dry run; to send these letters, add --execute");
        } else if !report.is_complete() {
            complain(&"more letters wait; the same command goes on from here");
        }
        Ok(())
    }

    fn redrive(&self, config: &Config) -> Redrive {
        let mut redrive = Redrive::new(config, self.topic.name());
        if let Some(topic) = &self.origin_topic {
            redrive = redrive.origin_topic(topic);
        }
        if let Some(group) = &self.origin_group {
            redrive = redrive.origin_group(group);
        }
        if let Some(text) = &self.error_containing {
            redrive = redrive.error_containing(text);
        }
        if let Some(time) = self.since {
            redrive = redrive.since(time.as_millisecond());
        }
        if let Some(time) = self.until {
            redrive = redrive.until(time.as_millisecond());
        }
        if let Some(topic) = &self.to {
            redrive = redrive.to(topic);
        }
        if let Some(letters) = self.max_messages {
            redrive = redrive.limit(letters);
        }
        if let Some(times) = self.max_redrives {
            redrive = redrive.max_redrives(times);
        }
        if let Some(group) = &self.progress_group {
            redrive = redrive.progress_group(group);
        }
        if self.mode.execute {
            redrive
        } else {
            redrive.dry_run()
        }
    }
}

impl Tally {
    fn add(&mut self, letter: &ConsumerRecord<'_>, outcome: RedriveOutcome) {
        let origin = Provenance::of(letter);
        let origin = origin.as_ref();
        let topic = origin.map(|origin| origin.topic_partition().topic().to_owned());
        let group = origin.and_then(Provenance::group).map(str::to_owned);
        let first = || (0, origin.and_then(Provenance::error).map(str::to_owned));
        self.0
            .entry((outcome, topic, group))
            .or_insert_with(first)
            .0 += 1;
    }

    fn take(&mut self) -> Self {
        std::mem::take(self)
    }

    fn rows(self, is_executed: bool) -> Vec<Value> {
        let mut rows = Vec::new();
        for ((outcome, topic, group), (letters, first_error)) in self.0 {
            let outcome = match outcome {
                RedriveOutcome::Sent if is_executed => "sent",
                RedriveOutcome::Sent => "to-send",
                RedriveOutcome::FilteredOut => "filtered-out",
                RedriveOutcome::RedrivenTooOften => "redriven-too-often",
                RedriveOutcome::NoOrigin => "no-origin",
                RedriveOutcome::TooLarge => "too-large",
                _ => "not-sent",
            };
            rows.push(json!({
                "outcome": outcome,
                "topic": topic,
                "group": group,
                "letters": letters,
                "first_error": first_error,
            }));
        }
        rows
    }
}
