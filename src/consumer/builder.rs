//! Sets a consumer up.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};

use super::{
    Consumer, RebalanceListener,
    acks::AckWindow,
    context::ConsumerContext,
    driver,
    interceptor::ConsumerInterceptors,
    listener::AnyListener,
    options::ConsumerOptions,
    partitions::{AckIntake, AckLimits, AssignedPartitions},
    shared::SharedConsumer,
    signals::ConsumerSignals,
    state::ConsumerState,
};
use crate::{
    config::{Config, Settings, keys},
    error::{Error, ErrorKind, Result},
    fetch::Room,
    group::{
        Membership,
        assignor::{Assignor, Assignors},
    },
    network::NetworkClient,
    runtime,
    trace::Tracer,
    types::{IsolationLevel, OffsetReset, Role},
};

/// How a group shares its partitions out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GroupProtocol {
    /// One member assigns, with an assignor that all of them have.
    Classic,
    /// The broker assigns (KIP-848). It needs Kafka 4.0 or later.
    Consumer,
}

/// Settings for one [`Consumer`], from [`Consumer::builder`]. Each setter overrides the [`Config`].
#[must_use]
#[doc(alias = "ConsumerConfig")]
pub struct ConsumerBuilder {
    config: Config,
    listener: Option<Box<dyn AnyListener>>,
    assignors: Vec<Box<dyn Assignor>>,
    acks: bool,
    least_record_cap: usize,
    commits_starts: bool,
    watches_ends: bool,
    retry_topics: BTreeMap<String, Duration>,
}

impl ConsumerBuilder {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
            listener: None,
            assignors: Vec::new(),
            acks: false,
            least_record_cap: 0,
            commits_starts: false,
            watches_ends: false,
            retry_topics: BTreeMap::new(),
        }
    }

    /// Builds the consumer and waits for the cluster's first answer, so that a wrong address fails
    /// here.
    ///
    /// # Errors
    ///
    /// Those of [`build`](Self::build); `Authentication`; and after `default.api.timeout.ms`, a
    /// `Timeout` that says what went wrong at each address.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the consumer, which has joined no group yet.
    pub async fn connect(self) -> Result<Consumer> {
        let consumer = self.build()?;
        consumer.reach_cluster().await?;
        Ok(consumer)
    }

    /// Builds the consumer at once. It connects in the background.
    ///
    /// # Errors
    ///
    /// `Config` for a bad setting, and `InvalidUse` outside a tokio runtime.
    pub fn build(self) -> Result<Consumer> {
        let settings = self.config.resolve(Role::Consumer)?;
        let options = Arc::new(ConsumerOptions {
            retry_topics: self.retry_topics,
            watches_ends: self.watches_ends || settings.get(keys::ENABLE_PARTITION_EOF),
            ..ConsumerOptions::new(&settings, self.acks, self.commits_starts)?
        });
        let assignors = choose_assignors(&settings, &options, self.assignors)?;
        let network = NetworkClient::new(&self.config, &settings, Role::Consumer)?;
        let now = runtime::now();

        let signals = Arc::new(ConsumerSignals::default());
        let ack_limits = AckLimits {
            cap: Room {
                records: settings
                    .get(keys::ACK_MAX_UNFINISHED_RECORDS)
                    .max(self.least_record_cap),
                bytes: settings.get(keys::ACK_MAX_UNFINISHED_BYTES),
            },
            // Whoever sets the cap may rely on it to bound how far work runs ahead of the commit.
            counts_done: settings.is_set(keys::ACK_MAX_UNFINISHED_RECORDS)
                || !options.notes_finished,
            notes_finished: options.notes_finished,
            // The processor, which alone commits its starts with acks on, never collects.
            may_collect: !self.commits_starts,
            is_record_cap_set: settings.is_set(keys::ACK_MAX_UNFINISHED_RECORDS),
            is_byte_cap_set: settings.is_set(keys::ACK_MAX_UNFINISHED_BYTES),
        };
        let intake = self.acks.then(|| {
            let (meter, runtime) = (network.meter().clone(), network.runtime().clone());
            AckIntake::new(AckWindow::new(signals.clone(), meter, runtime), ack_limits)
        });
        let partitions =
            AssignedPartitions::new(signals.poll_loop.clone(), intake, options.watches_ends);
        let group = options.group.clone();
        let membership = match &assignors {
            Some(assignors) => Membership::classic(group, assignors.is_cooperative(), now),
            None => Membership::consumer(group, random_member_id(&network), now),
        };
        let context = ConsumerContext::new(options.clone(), network.meter().clone(), now);
        let state = ConsumerState::new(context, partitions, membership);

        let interceptors = ConsumerInterceptors::new(&self.config, &network);
        let tracer = Tracer::new(&self.config, &settings, &network);
        let shared = SharedConsumer::new(
            state,
            network,
            options,
            signals,
            self.listener,
            interceptors,
            tracer,
        );
        shared
            .network
            .runtime()
            .spawn(driver::run(shared.clone(), assignors));
        Ok(Consumer::new(shared))
    }

    /// Sets any property by its name.
    pub fn set(mut self, key: impl AsRef<str>, value: impl ToString) -> Self {
        self.config = self.config.set(key, value);
        self
    }

    /// `group.id`: the group to join, or with `assign`, only to keep offsets in.
    pub fn group(self, id: impl ToString) -> Self {
        self.set(keys::GROUP_ID.name(), id)
    }

    /// `group.instance.id`: makes the member static, so that a quick restart causes no rebalance.
    pub fn group_instance_id(self, id: impl ToString) -> Self {
        self.set(keys::GROUP_INSTANCE_ID.name(), id)
    }

    /// `group.protocol`.
    pub fn group_protocol(self, protocol: GroupProtocol) -> Self {
        self.set(
            keys::GROUP_PROTOCOL.name(),
            if protocol == GroupProtocol::Classic {
                "classic"
            } else {
                "consumer"
            },
        )
    }

    /// Calls `listener` when partitions come and go.
    pub fn listener(self, listener: impl RebalanceListener) -> Self {
        self.any_listener(listener)
    }

    pub(crate) fn any_listener(self, listener: impl AnyListener + 'static) -> Self {
        Self {
            listener: Some(Box::new(listener)),
            ..self
        }
    }

    /// Offers an assignor of your own to a classic group. It comes before those in
    /// `partition.assignment.strategy`, and if that is not set, it replaces the default ones.
    pub fn assignor(mut self, assignor: impl Assignor) -> Self {
        self.assignors.push(Box::new(assignor));
        self
    }

    /// `enable.auto.commit`.
    pub fn auto_commit(self, enabled: bool) -> Self {
        self.set(keys::ENABLE_AUTO_COMMIT.name(), enabled)
    }

    /// `auto.offset.reset`: where to start in a partition that has no valid offset.
    pub fn offset_reset(self, reset: OffsetReset) -> Self {
        let value: String = match reset {
            OffsetReset::Earliest => "earliest".into(),
            OffsetReset::Latest => "latest".into(),
            OffsetReset::None => "none".into(),
            OffsetReset::ByDuration(age) => format!(
                "by_duration:PT{}.{:03}S",
                age.as_secs(),
                age.subsec_millis()
            ),
        };
        self.set(keys::AUTO_OFFSET_RESET.name(), value)
    }

    /// `isolation.level`.
    pub fn isolation_level(self, level: IsolationLevel) -> Self {
        self.set(keys::ISOLATION_LEVEL.name(), level.setting())
    }

    /// `enable.partition.eof`: whether `poll` reports the partitions that
    /// [reach their end](crate::Records::partition_eofs).
    pub fn partition_eof(self, enabled: bool) -> Self {
        self.set(keys::ENABLE_PARTITION_EOF.name(), enabled)
    }

    /// Has `poll` report ends, whatever `enable.partition.eof` says.
    pub(crate) fn watch_ends(self) -> Self {
        Self {
            watches_ends: true,
            ..self
        }
    }

    /// `max.poll.records`.
    pub fn max_poll_records(self, records: usize) -> Self {
        self.set(keys::MAX_POLL_RECORDS.name(), records)
    }

    /// `max.poll.interval.ms`: how long the application may stay away from `poll` before the member
    /// leaves.
    pub fn max_poll_interval(self, interval: Duration) -> Self {
        self.set(keys::MAX_POLL_INTERVAL_MS.name(), interval.as_millis())
    }

    /// `rebalance.timeout.ms`: how long the group waits for this member to give partitions up.
    pub fn rebalance_timeout(self, timeout: Duration) -> Self {
        self.set(keys::REBALANCE_TIMEOUT_MS.name(), timeout.as_millis())
    }

    /// Turns acks on: a record counts as finished when its [`Ack`](crate::Ack) is done, from
    /// whatever task.
    ///
    /// The consumer then commits up to the first unfinished record of each partition, every
    /// `auto.commit.interval.ms` and before it lets a partition go, whatever `enable.auto.commit`
    /// says.
    #[doc(alias = "store_offset", alias = "store_offset_from_message")]
    pub fn manual_acks(self) -> Self {
        Self { acks: true, ..self }
    }

    /// Holds a partition back until a start that came from the reset policy is committed. With acks
    /// on the consumer commits it. Otherwise the caller must, when
    /// [`Consumer::uncommitted_positions`] shows it.
    pub(crate) fn commit_starts(self) -> Self {
        Self {
            commits_starts: true,
            ..self
        }
    }

    /// A processor's retry topics, with their delays.
    pub(crate) fn retry_topics(self, retry_topics: BTreeMap<String, Duration>) -> Self {
        Self {
            retry_topics,
            ..self
        }
    }

    /// Raises the default of `ack.max.unfinished.records`, which setting it would also make strict.
    pub(crate) fn least_record_cap(self, records: usize) -> Self {
        Self {
            least_record_cap: records,
            ..self
        }
    }

    /// `ack.max.unfinished.records`: with this many records in hand, counted in each partition from
    /// its first unfinished one, `poll` hands out no more. A partition stops earlier, at its share.
    pub fn max_unfinished_records(self, records: usize) -> Self {
        self.set(keys::ACK_MAX_UNFINISHED_RECORDS.name(), records)
    }

    /// `ack.max.unfinished.bytes`: the memory for records that are unfinished or ready to be handed
    /// out.
    pub fn max_unfinished_bytes(self, bytes: usize) -> Self {
        self.set(keys::ACK_MAX_UNFINISHED_BYTES.name(), bytes)
    }

    /// `ack.drain.timeout.ms`: how long a revoke or `close` waits for open acks.
    pub fn drain_timeout(self, timeout: Duration) -> Self {
        self.set(keys::ACK_DRAIN_TIMEOUT_MS.name(), timeout.as_millis())
    }
}

/// `None` under KIP-848, where the broker assigns.
fn choose_assignors(
    settings: &Settings,
    options: &ConsumerOptions,
    custom: Vec<Box<dyn Assignor>>,
) -> Result<Option<Assignors>> {
    if !options.is_classic {
        if custom.is_empty() {
            return Ok(None);
        }
        return Err(Error::new(
            ErrorKind::Config,
            "an assignor of your own needs group.protocol=classic",
        ));
    }
    let mut built_in = Vec::new();
    if custom.is_empty() || settings.is_set(keys::PARTITION_ASSIGNMENT_STRATEGY) {
        built_in.extend(
            settings
                .get(keys::PARTITION_ASSIGNMENT_STRATEGY)
                .into_iter()
                .map(String::from),
        );
    }
    Assignors::new(&built_in, custom).map(Some)
}

/// 128 random bits, written as Kafka writes a UUID.
pub(crate) fn random_member_id(network: &NetworkClient) -> String {
    let halves = [network.runtime().random(), network.runtime().random()];
    BASE64_URL_SAFE_NO_PAD.encode(halves.map(u64::to_be_bytes).concat())
}

impl fmt::Debug for ConsumerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConsumerBuilder")
            .field("config", &self.config)
            .field("acks", &self.acks)
            .finish_non_exhaustive()
    }
}
