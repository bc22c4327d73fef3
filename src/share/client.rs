//! The application's side of a share consumer.

use std::{
    collections::BTreeSet,
    fmt,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    AckOutcome, ShareConsumerBuilder, ShareRecords, ack::ShareClaim, ledger::AcknowledgeType,
    shared::SharedShareConsumer, state::ShareState,
};
use crate::{
    config::Config,
    consumer::{Events, MemberState, check_topic_name},
    error::{Error, ErrorKind, Result},
    fetch::{BatchDecoder, Room},
    group::SubscriptionType,
    health::ClientProbe,
    metrics::{Metric, Metrics},
    runtime,
    types::{FOR_EVER, TopicPartition},
};

const CLOSE_TIMEOUT: Duration = Duration::from_secs(30);

/// How long a dropped consumer goes on trying to hand its records back.
const AFTER_DROP: Duration = Duration::from_secs(5);

/// Reads records as a member of a share group (KIP-932), which makes a topic a queue. It needs
/// Kafka 4.2, or 4.1 with the feature `share.version=1`.
///
/// Any number of members may read one partition. A broker locks each record for one of them, and
/// delivers it again unless that member accepts or rejects it. No order is kept.
///
/// By default a poll accepts the records of the poll before it. With
/// [`manual_acks`](ShareConsumerBuilder::manual_acks) each record has a
/// [`ShareAck`](crate::ShareAck) instead.
///
/// A background task heartbeats, sends acks and renews locks. It needs a thread to run on, so on a
/// current-thread runtime a handler must not block.
///
/// ```no_run
/// use std::time::Duration;
/// use ottla::ShareConsumer;
///
/// # async fn example(config: ottla::Config) -> ottla::Result<()> {
/// let mut consumer = ShareConsumer::builder(&config).group("mailers").connect().await?;
/// consumer.subscribe(["mail"])?;
/// for record in &consumer.poll(Duration::from_secs(30)).await? {
///     println!("delivery {} of {:?}", record.delivery_count(), record.value_as::<&str>()?);
/// }
/// consumer.commit_sync().await?;
/// consumer.close().await
/// # }
/// ```
#[doc(alias = "KafkaShareConsumer")]
pub struct ShareConsumer {
    pub(super) shared: Arc<SharedShareConsumer>,
    decoder: BatchDecoder,
    /// Without manual acks, the records that the next poll accepts.
    last_poll: Vec<ShareClaim>,
}

/// Tells the state when a poll ends, however it does.
struct PollInProgress<'a>(&'a SharedShareConsumer);

impl ShareConsumer {
    /// Starts to set a share consumer up.
    pub fn builder(config: &Config) -> ShareConsumerBuilder {
        ShareConsumerBuilder::new(config)
    }

    pub(super) fn new(shared: Arc<SharedShareConsumer>, decoder: BatchDecoder) -> Self {
        Self {
            shared,
            decoder,
            last_poll: Vec::new(),
        }
    }

    /// Replaces the subscription. The member joins its group at the next poll.
    ///
    /// # Errors
    ///
    /// `InvalidUse` without a topic, or for a name that no topic can have.
    pub fn subscribe(&mut self, topics: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        let topics = BTreeSet::from_iter(topics.into_iter().map(|it| it.as_ref().to_owned()));
        if topics.is_empty() {
            let cause = "subscribe needs a topic; to have none, use unsubscribe";
            return Err(Error::new(ErrorKind::InvalidUse, cause));
        }
        for topic in &topics {
            check_topic_name(topic)?;
        }
        self.shared
            .with(|state| state.subscribe(SubscriptionType::Topics(topics)))
    }

    /// Leaves the group in the background, and releases what no poll has returned yet. The records
    /// that the application has stay locked, and can still be settled.
    ///
    /// # Errors
    ///
    /// `Closed` if the background task has ended.
    pub fn unsubscribe(&mut self) -> Result<()> {
        self.shared
            .with(|state| state.subscribe(SubscriptionType::None))
    }

    /// Waits up to `timeout` for records, and returns at most `max.poll.records` of them. Without
    /// manual acks it first accepts those of the last poll.
    ///
    /// # Errors
    ///
    /// What waiting cannot cure, such as `Authorization`, or `Unsupported` from a broker without
    /// share groups. A batch that cannot be read is released, and gives `Corrupt` or `TooLarge`.
    /// The consumer goes on after each of these. A failed ack is no error of the poll: see
    /// [`commit_sync`](Self::commit_sync).
    ///
    /// # Cancel safety
    ///
    /// No record is lost. Once the future has been polled, the last poll's records are accepted.
    pub async fn poll(&mut self, timeout: Duration) -> Result<ShareRecords> {
        let limit = self.shared.options.max_poll_records;
        self.poll_up_to(runtime::deadline_after(timeout), limit)
            .await
    }

    /// With a `limit` of zero it acquires nothing, and only keeps the member in its group.
    pub(crate) async fn poll_up_to(
        &mut self,
        deadline: Instant,
        limit: usize,
    ) -> Result<ShareRecords> {
        let shared = &self.shared;
        shared.with(|state| {
            accept(&mut self.last_poll, state);
            state.start_poll(limit);
        });
        self.last_poll.clear();
        let _in_progress = PollInProgress(shared);
        loop {
            let woken = pin!(shared.wake_poll.notified());
            let mut records = read(shared, &mut self.decoder, limit)?;
            if !records.is_empty() {
                if !shared.options.has_explicit_acks {
                    self.last_poll.extend(records.take_claims());
                }
                return Ok(records);
            }
            if deadline <= runtime::now() {
                // A loop of polls that do not wait must still let the background task run.
                tokio::task::yield_now().await;
                return Ok(records);
            }
            runtime::timeout_at(deadline, woken).await;
        }
    }

    /// Waits until the brokers have answered every accept and reject so far. Without manual acks it
    /// first accepts the records of the last poll.
    ///
    /// # Errors
    ///
    /// That of the first accept or reject that has failed since the last call, as its
    /// [`AckOutcome`] gives it. Its records may be delivered again.
    ///
    /// # Cancel safety
    ///
    /// The acks are still sent, and the next call reports their failures.
    #[doc(alias = "commitSync")]
    pub async fn commit_sync(&mut self) -> Result<()> {
        let mut outcome = AckOutcome::new();
        self.shared.with(|state| {
            accept(&mut self.last_poll, state);
            for receipt in state.receipts_of_final_acks() {
                outcome.add(&receipt);
            }
        });
        self.last_poll.clear();
        let awaited = outcome.await;
        self.shared.with(ShareState::take_ack_failure).and(awaited)
    }

    /// Sends the acks that are settled, releases every other record at once, and leaves the group.
    /// It takes at most 30 s.
    ///
    /// Without manual acks the last poll's records are released too, since nothing says that they
    /// were handled. Call [`commit_sync`](Self::commit_sync) first to accept them.
    ///
    /// Dropping the consumer does the same in the background, for up to 5 s.
    ///
    /// # Errors
    ///
    /// That of the first accept or reject that fails from here on.
    ///
    /// # Cancel safety
    ///
    /// Closing goes on in the background.
    pub async fn close(self) -> Result<()> {
        self.close_within(CLOSE_TIMEOUT).await
    }

    /// [`close`](Self::close) with a time limit of your own. It is cancel-safe in the same way.
    pub async fn close_within(self, timeout: Duration) -> Result<()> {
        let shared = &self.shared;
        shared.with(|state| state.start_closing(timeout.min(FOR_EVER)));
        loop {
            let stepped = pin!(shared.stepped.notified());
            if shared.with(|state| state.check_running()).is_err() {
                return shared.with(ShareState::take_ack_failure);
            }
            stepped.await;
        }
    }

    /// The partitions that the consumer fetches from, in order. Other members may have them too.
    pub fn assignment(&self) -> Vec<TopicPartition> {
        self.shared.with(|state| state.assignment())
    }

    /// The topics that it has subscribed to, in order.
    pub fn subscription(&self) -> Vec<String> {
        self.shared.with(|state| state.subscription())
    }

    /// Where the consumer stands with its group.
    pub fn member_state(&self) -> MemberState {
        self.shared.with(|state| state.member_state())
    }

    /// What the consumer does and heals by itself, from now on. It sends
    /// [`LocksLost`](crate::ConsumerEvent::LocksLost), [`Retrying`](crate::ConsumerEvent::Retrying)
    /// and [`Stalled`](crate::ConsumerEvent::Stalled).
    pub fn events(&self) -> Events {
        self.shared.with(|state| state.cx.subscribers.add())
    }

    /// The consumer's figures at this moment.
    pub fn metrics(&self) -> Metrics {
        self.shared.network.meter().snapshot()
    }

    /// A handle through which any task can see how the consumer is doing.
    pub fn health_probe(&self) -> ClientProbe {
        let shared = self.shared.clone();
        shared.network.watch_reachability();
        ClientProbe::new(move || {
            let unreachable = shared.network.unreachable();
            shared.with(|state| state.health(unreachable))
        })
    }

    /// See [`Consumer::process_span`](crate::Consumer::process_span).
    #[cfg(feature = "traces")]
    pub fn process_span<'a>(
        &self,
        record: impl Into<crate::fetch::ConsumerRecord<'a>>,
    ) -> tracing::Span {
        match &self.shared.tracer {
            Some(tracer) => tracer.process_span(std::iter::once(record.into())),
            None => tracing::Span::none(),
        }
    }
}

/// The state keeps a failure for `commit_sync`.
fn accept(claims: &mut [ShareClaim], state: &mut ShareState) {
    for claim in claims {
        _ = claim.settle(state, AcknowledgeType::Accept, |_| {});
    }
}

/// Up to `limit` of the records that have arrived. It does not wait.
fn read(
    shared: &Arc<SharedShareConsumer>,
    decoder: &mut BatchDecoder,
    limit: usize,
) -> Result<ShareRecords> {
    let meter = shared.network.meter();
    let mut records = ShareRecords::default();
    let mut room = Room {
        records: limit,
        bytes: shared.options.max_poll_bytes,
    };
    while room.is_left()
        && let Some(mut fetch) = shared.with(|state| state.lend(!records.is_empty()))?
    {
        let reading = fetch.read(decoder, &mut room, shared.options.has_record_limit);
        for acquired in reading.runs {
            let (first, count) = (acquired.first_offset, acquired.run.count);
            if acquired.delivery_count > 1 {
                meter.add(Metric::RecordsRedelivered, count);
            }
            let claim = ShareClaim::new(shared, &fetch.acquisition, first..first + count as i64);
            records.push(acquired, claim);
        }
        shared.with_same_time(|state| state.take_back(fetch, reading.unseen, reading.fault));
    }
    meter.add(Metric::RecordsPolled, records.len());
    Ok(records)
}

impl Drop for ShareConsumer {
    fn drop(&mut self) {
        self.shared.with(|state| state.start_closing(AFTER_DROP));
    }
}

impl Drop for PollInProgress<'_> {
    fn drop(&mut self) {
        self.0.with(ShareState::end_poll);
    }
}

impl fmt::Debug for ShareConsumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShareConsumer")
            .field("group", &self.shared.options.group.group_id)
            .finish_non_exhaustive()
    }
}
