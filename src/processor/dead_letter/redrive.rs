//! Sends dead letters back to where they came from.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    pin::pin,
};

use super::{Provenance, REDRIVES};
use crate::{
    config::Config,
    consumer::{ConsumerRecord, Records},
    error::{Error, ErrorKind, Result},
    processor::start::plain_producer,
    producer::{Delivery, Producer, Record, Relay},
    reader::TopicReader,
    record::Header,
    types::{IsolationLevel, OffsetAndMetadata, TopicPartition},
};

type LetterObserver = Box<dyn FnMut(&ConsumerRecord<'_>, RedriveOutcome) + Send>;

/// Sends the dead letters of one topic back, at least once each.
///
/// It reads only as far as the topic reached when it began, so letters that fail again meanwhile
/// wait for another run. Its progress is kept as a group's offsets, so the next run with the same
/// filters goes on where this one ended.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> ottla::Result<()> {
/// use ottla::{Redrive, RedriveOutcome};
/// # let cluster = ottla::testing::Cluster::in_memory(1);
/// # cluster.create_topic("orders-dead", 1)?;
/// # let config = cluster.config();
///
/// let redrive = Redrive::new(&config, "orders-dead").error_containing("no such customer").limit(1000);
/// let report = redrive.run(std::future::pending::<()>()).await?;
/// println!("{} sent back", report.count(RedriveOutcome::Sent));
/// # Ok(())
/// # }
/// ```
#[must_use = "a redrive does nothing until it is run"]
pub struct Redrive {
    config: Config,
    topic: String,
    filter: LetterFilter,
    destination: Option<String>,
    limit: u64,
    max_redrives: u32,
    is_dry_run: bool,
    progress_group: Option<String>,
    on_letter: LetterObserver,
}

#[derive(Debug, Default)]
struct LetterFilter {
    origin_topic: Option<String>,
    origin_group: Option<String>,
    error: Option<String>,
    since: Option<i64>,
    until: Option<i64>,
}

/// What a [`Redrive`] has done with one dead letter. Only `Sent` ones are sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum RedriveOutcome {
    /// A broker has acknowledged it, or in a dry run, it would have been sent.
    Sent,
    /// It does not match the filters.
    FilteredOut,
    /// It has been sent back [`max_redrives`](Redrive::max_redrives) times already.
    RedrivenTooOften,
    /// Its headers name no origin that can be read, or name the dead-letter topic itself.
    NoOrigin,
    /// It [only points](Provenance::is_pointer) at its record, or its destination refuses its size.
    TooLarge,
}

/// What a [`Redrive`] has done.
#[derive(Clone, Debug)]
pub struct RedriveReport {
    counts: BTreeMap<RedriveOutcome, u64>,
    is_complete: bool,
    progress_group: String,
}

impl Redrive {
    /// Of the dead-letter topic `topic`. `config` serves the consumer and the producer.
    pub fn new(config: &Config, topic: impl Into<String>) -> Self {
        Self {
            config: config.clone(),
            topic: topic.into(),
            filter: LetterFilter::default(),
            destination: None,
            limit: u64::MAX,
            max_redrives: 3,
            is_dry_run: false,
            progress_group: None,
            on_letter: Box::new(|_, _| ()),
        }
    }

    /// Takes only the letters that came from this topic.
    pub fn origin_topic(mut self, topic: impl Into<String>) -> Self {
        self.filter.origin_topic = Some(topic.into());
        self
    }

    /// Takes only the letters that failed in this group.
    pub fn origin_group(mut self, group: impl Into<String>) -> Self {
        self.filter.origin_group = Some(group.into());
        self
    }

    /// Takes only the letters whose error has this text in it.
    pub fn error_containing(mut self, text: impl Into<String>) -> Self {
        self.filter.error = Some(text.into());
        self
    }

    /// Takes only the letters with this timestamp or a later one, in milliseconds since the Unix
    /// epoch.
    pub fn since(mut self, timestamp: i64) -> Self {
        self.filter.since = Some(timestamp);
        self
    }

    /// Takes only the letters with an earlier timestamp than this.
    pub fn until(mut self, timestamp: i64) -> Self {
        self.filter.until = Some(timestamp);
        self
    }

    /// Sends to this topic, and not to each letter's own topic and partition. Every group that
    /// reads that one would see the record again, whereas in a retry topic only its own group does.
    pub fn to(mut self, topic: impl Into<String>) -> Self {
        self.destination = Some(topic.into());
        self
    }

    /// Ends after sending this many.
    pub fn limit(mut self, letters: u64) -> Self {
        self.limit = letters;
        self
    }

    /// Passes over a letter that has been sent back this often before. The default is 3.
    pub fn max_redrives(mut self, times: u32) -> Self {
        self.max_redrives = times;
        self
    }

    /// Only finds out what would be sent. Nothing is written or committed.
    pub fn dry_run(mut self) -> Self {
        self.is_dry_run = true;
        self
    }

    /// The group that keeps the progress. The default is `ottla-redrive-`, the topic, and a hash of
    /// the filters and the destination. So a run with other filters starts at the oldest letter,
    /// and sends again what both select.
    pub fn progress_group(mut self, group: impl Into<String>) -> Self {
        self.progress_group = Some(group.into());
        self
    }

    /// Shows `observer` each letter once its outcome is known.
    pub fn on_letter(
        mut self,
        observer: impl FnMut(&ConsumerRecord<'_>, RedriveOutcome) + Send + 'static,
    ) -> Self {
        self.on_letter = Box::new(observer);
        self
    }

    /// Runs to the end, the limit, or until `shutdown` ends.
    ///
    /// # Errors
    ///
    /// Bad settings, a missing topic, a letter that cannot be written, or a partition that gives
    /// nothing for `default.api.timeout.ms`. The progress up to there is committed.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the next run may send up to `max.poll.records` letters again.
    pub async fn run(mut self, shutdown: impl Future) -> Result<RedriveReport> {
        if self.destination.as_ref() == Some(&self.topic) {
            let message = "a redrive cannot send to the topic that it reads";
            return Err(Error::new(ErrorKind::Config, message));
        }
        let mut report = RedriveReport {
            counts: BTreeMap::new(),
            is_complete: false,
            progress_group: self.progress_group_id(),
        };
        let mut shutdown = pin!(shutdown);
        let mut clients = tokio::select! {
            biased;
            clients = self.connect(&report.progress_group) => clients?,
            _ = &mut shutdown => return Ok(report),
        };
        while !report.is_complete {
            if report.count(RedriveOutcome::Sent) >= self.limit {
                report.is_complete = clients.reader.remaining() == Some(0);
                break;
            }
            let letters = tokio::select! {
                biased;
                _ = &mut shutdown => break,
                letters = clients.reader.next_records() => letters?,
            };
            match letters {
                Some(letters) if self.send(&mut clients, &letters, &mut report).await? => {}
                Some(_) => break,
                None => report.is_complete = true,
            }
        }
        clients.reader.close().await.map(|()| report)
    }

    /// Stored progress is found by this name, so the way to make it never changes.
    fn progress_group_id(&self) -> String {
        let LetterFilter {
            origin_topic,
            origin_group,
            error,
            since,
            until,
        } = &self.filter;
        let [since, until] = [since, until].map(|time| time.map(|time| time.to_string()));
        let choices = [
            origin_topic,
            origin_group,
            error,
            &since,
            &until,
            &self.destination,
        ];
        let text = choices.map(|choice| choice.as_deref().unwrap_or_default());
        let hash = crc_fast::crc32_iscsi(text.join("\n").as_bytes());
        let derived = format!("ottla-redrive-{}-{hash:08x}", self.topic);
        self.progress_group.clone().unwrap_or(derived)
    }

    fn connect(&self, group: &str) -> impl Future<Output = Result<RedriveClients>> + use<> {
        let reader = TopicReader::builder(&self.config)
            .topics([&self.topic])
            .isolation_level(IsolationLevel::ReadCommitted)
            .progress_group(group);
        let producer = plain_producer(&self.config);
        async move {
            Ok(RedriveClients {
                reader: reader.connect().await?,
                producer: producer.build()?,
            })
        }
    }

    /// Sends one poll's letters and commits them. Returns false if the limit has left some out.
    async fn send(
        &mut self,
        clients: &mut RedriveClients,
        letters: &Records,
        report: &mut RedriveReport,
    ) -> Result<bool> {
        let mut left = self.limit - report.count(RedriveOutcome::Sent);
        let mut is_whole = true;
        let mut started = Vec::new();
        for letter in letters {
            let (outcome, sent) = match self.choose(&letter) {
                Err(outcome) => (outcome, Ok(None)),
                Ok(_) if left == 0 => {
                    is_whole = false;
                    break;
                }
                Ok(origin) => {
                    left -= 1;
                    let sent = self.start_sending(&clients.producer, &letter, origin);
                    (RedriveOutcome::Sent, sent.await)
                }
            };
            let has_failed = sent.as_ref().is_err_and(|error| !is_too_large(error));
            started.push((letter, outcome, sent));
            if has_failed {
                break;
            }
        }

        let mut offsets = BTreeMap::<TopicPartition, OffsetAndMetadata>::new();
        let mut failed_partitions = BTreeSet::new();
        let mut failure = None;
        for (letter, mut outcome, sent) in started {
            let written = match sent {
                Ok(Some(delivery)) => delivery.await.map(drop),
                other => other.map(drop),
            };
            let (name, offset) = (letter.topic_partition(), letter.offset());
            match written {
                Ok(()) => {}
                Err(error) if is_too_large(&error) => outcome = RedriveOutcome::TooLarge,
                Err(error) => {
                    let what = format_args!("cannot send offset {offset} of {name} back");
                    failure.get_or_insert(error.context(what));
                    failed_partitions.insert(name);
                    continue;
                }
            }
            *report.counts.entry(outcome).or_default() += 1;
            (self.on_letter)(&letter, outcome);
            if !failed_partitions.contains(name) {
                offsets.insert(name.clone(), letter.next_offset());
            }
        }
        if !self.is_dry_run && !offsets.is_empty() {
            clients
                .reader
                .consumer()
                .commit_offsets_sync(offsets)
                .await?;
        }
        failure.map_or(Ok(is_whole), Err)
    }

    /// The letter's origin if it is to be sent, or else why it is not.
    fn choose(&self, letter: &ConsumerRecord<'_>) -> Result<Provenance, RedriveOutcome> {
        let origin = Provenance::of(letter).ok_or(RedriveOutcome::NoOrigin)?;
        if !self.filter.matches(&origin, letter.timestamp()) {
            Err(RedriveOutcome::FilteredOut)
        } else if self.destination.is_none() && origin.topic_partition().topic() == self.topic {
            Err(RedriveOutcome::NoOrigin)
        } else if origin.is_pointer() {
            Err(RedriveOutcome::TooLarge)
        } else if origin.redrives() >= self.max_redrives {
            Err(RedriveOutcome::RedrivenTooOften)
        } else {
            Ok(origin)
        }
    }

    /// Borrows only what is `Sync`, so that `run` can be spawned.
    fn start_sending<'a>(
        &self,
        producer: &'a Producer,
        letter: &'a ConsumerRecord<'a>,
        origin: Provenance,
    ) -> impl Future<Output = Result<Option<Delivery>>> + use<'a> {
        let (destination, is_dry_run) = (self.destination.clone(), self.is_dry_run);
        async move {
            if is_dry_run {
                return Ok(None);
            }
            let redrives = (origin.redrives() + 1).to_string();
            let kept = letter.headers().filter(|header| header.key() != REDRIVES);
            let headers = Vec::from_iter(kept.chain([Header::new(REDRIVES, &redrives)]));
            let mut record = Record::from_parts(letter.key(), letter.value()).headers(headers);
            let home = origin.topic_partition();
            // Its key may have been placed by another partitioner than ours.
            if destination.is_none()
                && (home.partition() as usize) < producer.partitions_for(home.topic()).await?.len()
            {
                record = record.partition(home.partition());
            }
            let topic = destination.as_deref().unwrap_or(home.topic());
            producer
                .send(topic, record.relayed(Relay::Verbatim))
                .await
                .map(Some)
        }
    }
}

fn is_too_large(error: &Error) -> bool {
    error.kind() == ErrorKind::TooLarge
}

impl LetterFilter {
    fn matches(&self, origin: &Provenance, timestamp: i64) -> bool {
        let topic = origin.topic_partition().topic();
        let error = origin.error().unwrap_or_default();
        self.origin_topic.as_ref().is_none_or(|own| own == topic)
            && (self.origin_group.is_none() || self.origin_group.as_deref() == origin.group())
            && self.error.as_ref().is_none_or(|text| error.contains(text))
            && self.since.is_none_or(|since| timestamp >= since)
            && self.until.is_none_or(|until| timestamp < until)
    }
}

struct RedriveClients {
    reader: TopicReader,
    producer: Producer,
}

impl RedriveReport {
    /// How many letters had this outcome.
    pub fn count(&self, outcome: RedriveOutcome) -> u64 {
        self.counts.get(&outcome).copied().unwrap_or(0)
    }

    /// Whether it has reached the end. If not, another run goes on.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// The group that keeps its progress.
    pub fn progress_group(&self) -> &str {
        &self.progress_group
    }
}

impl fmt::Debug for Redrive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Redrive")
            .field("topic", &self.topic)
            .field("filter", &self.filter)
            .finish_non_exhaustive()
    }
}
