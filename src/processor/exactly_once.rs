//! The loop that reads, transforms and writes in transactions, fenced by the group's generation
//! (KIP-447).

use std::{collections::BTreeMap, panic::AssertUnwindSafe, pin::pin, time::Duration};

use futures_util::FutureExt;

use crate::{
    config::{Config, keys},
    consumer::{Consumer, RebalanceListener, Records},
    error::{BoxError, Error, ErrorKind, Recovery, Result},
    producer::{Producer, Record, Transaction},
    runtime::{self, Runtime},
    types::{Backoff, GroupMetadata, OffsetAndMetadata, TopicPartition},
};

const BACKOFF: Backoff = Backoff {
    first: Duration::from_millis(50),
    ceiling: Duration::from_secs(2),
};

/// A poll does not return for markers and aborted records, so it ends this often to let the offsets
/// pass them.
const POLL_TIMEOUT: Duration = Duration::from_secs(1);

const DEFAULT_RETRIES: u32 = 10;

type InputOffsets = BTreeMap<TopicPartition, OffsetAndMetadata>;

/// Turns records of some topics into records of others, so that readers with `read_committed` see
/// the result of each input exactly once. It needs Kafka 2.5 or later.
///
/// Each poll is one transaction, which holds the output and the input's offsets. After an abort the
/// loop goes back and the handler sees the same records again, so its effects outside Kafka are not
/// exactly-once.
///
/// Where the group has no offset, the start that `auto.offset.reset` gives is committed before any
/// record is handled.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), ottla::BoxError> {
/// use ottla::{ExactlyOnce, Output, Record, Records};
/// # let cluster = ottla::testing::Cluster::in_memory(1);
/// # cluster.create_topic("words", 1)?;
/// # let config = cluster.config().set("auto.offset.reset", "earliest");
/// # ottla::Producer::builder(&config).connect().await?.send("words", Record::new("hey")).await?.await?;
/// # let seen = tokio::sync::Notify::new();
/// # let shutdown = seen.notified();
///
/// let shout = async |records: &Records, output: &Output| {
///     for record in records {
///         output.send("shouts", Record::new(&record.value_as::<&str>()?.to_uppercase())).await?;
///     }
///     # seen.notify_one();
///     Ok(())
/// };
/// ExactlyOnce::new(&config, "shouters", ["words"]).transactional_id("shouter-1").run(shout, shutdown).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
#[must_use = "the loop does nothing until it is run"]
pub struct ExactlyOnce {
    config: Config,
    group: String,
    topics: Vec<String>,
    retries: u32,
}

/// Where the handler of [`ExactlyOnce`] writes: the open transaction.
#[derive(Debug)]
pub struct Output(Transaction);

impl Output {
    /// Adds a record to the transaction, and waits only for room. If it fails later, the
    /// transaction aborts.
    ///
    /// The errors and the cancel safety are those of [`Producer::send`].
    pub async fn send(&self, topic: &str, record: Record<'_>) -> Result<()> {
        self.0.send(topic, record).await.map(drop)
    }
}

impl ExactlyOnce {
    /// A member of `group` that reads `topics`. `config` serves the consumer and the producer; the
    /// consumer reads only committed records and commits only through transactions, whatever it
    /// says.
    pub fn new(
        config: &Config,
        group: impl Into<String>,
        topics: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        let topics = topics.into_iter().map(Into::into).collect();
        Self {
            config: config.clone(),
            group: group.into(),
            topics,
            retries: DEFAULT_RETRIES,
        }
    }

    /// Sets `transactional.id`, which is required. Each instance needs its own. One that keeps its
    /// id through a restart aborts its old transaction at once; otherwise its partitions wait for
    /// `transaction.timeout.ms`.
    pub fn transactional_id(mut self, id: impl ToString) -> Self {
        self.config = self.config.set(keys::TRANSACTIONAL_ID.name(), id);
        self
    }

    /// How many transactions in a row may abort, for whatever reason, before the loop gives up. The
    /// default is 10.
    ///
    /// Transactions that hold only offsets are counted apart, and get at least the default.
    pub fn retries(mut self, retries: u32) -> Self {
        self.retries = retries;
        self
    }

    /// Runs until `shutdown` ends, then finishes the open transaction and leaves the group.
    ///
    /// An error or a panic of `handler` aborts the transaction. It must return within
    /// `max.poll.interval.ms` and `transaction.timeout.ms`.
    ///
    /// # Errors
    ///
    /// Bad settings, an error of the consumer, being fenced, or the last cause once the retries are
    /// used up. Whatever the error, the next run carries on with nothing lost or repeated.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future aborts the open transaction, unless its commit has begun. The guarantee
    /// holds either way.
    pub async fn run(
        self,
        handler: impl AsyncFnMut(&Records, &Output) -> Result<(), BoxError>,
        shutdown: impl Future,
    ) -> Result<()> {
        let mut shutdown = pin!(shutdown);
        let mut clients = tokio::select! {
            biased;
            clients = self.connect() => clients?,
            _ = &mut shutdown => return Ok(()),
        };
        let ran = clients.run(handler, shutdown).await;
        let left = clients.consumer.close().await;
        ran.and(left).and(clients.producer.close().await)
    }

    async fn connect(self) -> Result<ExactlyOnceLoop> {
        let producer = Producer::builder(&self.config).connect().await?;
        // This settles what an earlier instance left open. The group's offsets cannot be read
        // before that.
        producer.init_transactions().await?;
        let mut consumer = Consumer::builder(&self.config)
            .group(self.group)
            .set(keys::ISOLATION_LEVEL.name(), "read_committed")
            .set(keys::ENABLE_AUTO_COMMIT.name(), false)
            .commit_starts()
            .listener(RevokeOnlyInPoll)
            .connect()
            .await?;
        consumer.subscribe(self.topics)?;
        Ok(ExactlyOnceLoop {
            consumer,
            producer,
            retries: self.retries,
            runtime: Runtime::from_config(&self.config)?,
        })
    }
}

/// A consumer with a listener gives partitions up only inside `poll`, where no transaction is open.
struct RevokeOnlyInPoll;

impl RebalanceListener for RevokeOnlyInPoll {}

struct ExactlyOnceLoop {
    consumer: Consumer,
    producer: Producer,
    retries: u32,
    runtime: Runtime,
}

impl ExactlyOnceLoop {
    async fn run(
        &mut self,
        mut handler: impl AsyncFnMut(&Records, &Output) -> Result<(), BoxError>,
        shutdown: impl Future,
    ) -> Result<()> {
        let mut shutdown = pin!(shutdown);
        // Were they counted together, a commit of offsets alone would give a failing handler its
        // retries back.
        let mut aborts_with_records = 0;
        let mut aborts_without_records = 0;
        loop {
            let records = tokio::select! {
                biased;
                _ = &mut shutdown => return Ok(()),
                records = self.consumer.poll(POLL_TIMEOUT) => records?,
            };
            let mut offsets = self.consumer.uncommitted_positions();
            offsets.extend(records.next_offsets());
            if offsets.is_empty() {
                continue;
            }
            let (aborts, retries) = if records.is_empty() {
                (
                    &mut aborts_without_records,
                    self.retries.max(DEFAULT_RETRIES),
                )
            } else {
                (&mut aborts_with_records, self.retries)
            };
            let Err(cause) = self.transact(&records, &offsets, &mut handler).await? else {
                self.consumer.note_committed(&offsets);
                *aborts = 0;
                continue;
            };
            if *aborts == retries {
                return Err(cause.context(format_args!(
                    "giving up after {} aborted transactions",
                    u64::from(*aborts) + 1
                )));
            }
            tracing::warn!(cause = %format_args!("{cause:#}"), "the transaction was aborted, and its input will be read again");
            self.rewind(&records)?;
            self.back_off(*aborts).await;
            *aborts += 1;
        }
    }

    /// The inner error is the cause of an abort that is complete. The outer one ends the loop.
    async fn transact(
        &self,
        records: &Records,
        offsets: &InputOffsets,
        handler: &mut impl AsyncFnMut(&Records, &Output) -> Result<(), BoxError>,
    ) -> Result<Result<()>> {
        let read_as = self.consumer.group_metadata();
        let output = Output(
            self.until_known(|| self.producer.begin_transaction())
                .await?,
        );
        let handled = async {
            if records.is_empty() {
                Ok(())
            } else {
                handler(records, &output).await
            }
        };
        let filled = match AssertUnwindSafe(handled).catch_unwind().await {
            Ok(Ok(())) => self.add_offsets(&output.0, offsets, read_as).await,
            Ok(Err(cause)) => Err(Error::from_application("the handler", cause)),
            Err(panic) => Err(Error::from_panic("the handler", &*panic)),
        };
        let cause = match filled {
            Ok(()) => match self.until_known(|| output.0.commit()).await {
                Err(cause) if cause.recovery() == Recovery::AbortTransaction => cause,
                outcome => return outcome.map(Ok),
            },
            Err(cause) => cause,
        };
        self.until_known(|| output.0.abort()).await?;
        if cause.recovery() == Recovery::Fatal || cause.kind() == ErrorKind::Unsupported {
            return Err(cause);
        }
        Ok(Err(cause))
    }

    /// The broker refuses offsets from a member that it has replaced, but checks nothing for one
    /// that claims no generation. So a member that has dropped out since it read the records must
    /// refuse by itself.
    async fn add_offsets(
        &self,
        transaction: &Transaction,
        offsets: &InputOffsets,
        read_as: Option<GroupMetadata>,
    ) -> Result<()> {
        match (read_as, self.consumer.group_metadata()) {
            (Some(then), Some(now))
                if then.member_id() == now.member_id()
                    && (1..=now.generation()).contains(&then.generation()) =>
            {
                // The producer would retry an offset of a deleted topic for `max.block.ms`, while
                // the others wait.
                tokio::select! {
                    biased;
                    cause = self.consumer.until_uncommittable(offsets) => Err(cause),
                    sent = transaction.send_offsets(offsets.clone(), &now) => sent,
                }
            }
            _ => Err(Error::new(
                ErrorKind::NotAssigned,
                "the member dropped out of its group during the transaction",
            )),
        }
    }

    /// Seeks back to the first of `records` in each partition. Everything before it is committed,
    /// or is hidden from `read_committed`.
    fn rewind(&mut self, records: &Records) -> Result<()> {
        let read_under = records.next_offsets();
        let mut firsts = BTreeMap::new();
        for record in records {
            firsts
                .entry(record.topic_partition())
                .or_insert(record.offset());
        }
        for (partition, offset) in firsts {
            self.consumer
                .seek_back(partition, offset, &read_under[partition])?;
        }
        Ok(())
    }

    /// Repeats a step whose outcome is unknown. It must not be taken for a failure, since it may
    /// have succeeded.
    async fn until_known<T, F: Future<Output = Result<T>>>(
        &self,
        step: impl Fn() -> F,
    ) -> Result<T> {
        for earlier in 0..self.retries {
            match step().await {
                Err(error) if error.recovery() == Recovery::Retry => {
                    tracing::warn!(%error, "trying again")
                }
                outcome => return outcome,
            }
            self.back_off(earlier).await;
        }
        step().await
    }

    async fn back_off(&self, earlier_failures: u32) {
        runtime::sleep(BACKOFF.wait(earlier_failures, self.runtime.random())).await;
    }
}
