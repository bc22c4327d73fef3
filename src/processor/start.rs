//! From a processor's settings to its running loop: the checks, the clients, and the wait for
//! Kafka.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{
    Drain, Processor,
    dead_letter::FailureRoute,
    handler::{ClassifiedHandler, RetryingHandler},
    health::HealthState,
    pool::WorkerPool,
    run::{EventObserver, PoolListener, ProcessorLoop},
};
use crate::{
    config::{Config, Settings, keys},
    consumer::{Consumer, ConsumerBuilder},
    error::{Error, ErrorCode, ErrorKind, Result},
    log::{self, ClientName},
    producer::{Producer, ProducerBuilder},
    runtime::{self, lock},
    types::Role,
};

/// What the broker allows beyond the drain: time to hear of the rebalance, to cancel, and to
/// commit.
const REBALANCE_MARGIN: Duration = Duration::from_secs(30);

/// The default cap on records in hand is at least this many for each that can be running.
const RECORDS_IN_HAND_PER_RUNNING: usize = 4;

/// Keeps a step whose timeout is zero from being repeated in a tight loop.
const PAUSE_BETWEEN_STARTS: Duration = Duration::from_millis(100);

impl Processor {
    pub(super) async fn start(mut self, handler: impl ClassifiedHandler) -> Result<ProcessorLoop> {
        self.check()?;
        let health_state = self.health_state.clone();
        if self.rate_limit.is_some() {
            health_state.throttle.set_rate(self.rate_limit);
        }
        let listener = PoolListener {
            health_state: Arc::downgrade(&health_state),
            application: self.listener.take(),
        };
        let mut consumer = self.consumer_builder()?.any_listener(listener).build()?;
        let route = FailureRoute {
            group: self.group,
            retry_topics: Vec::from_iter(self.retry_topics.iter().map(|hop| hop.0.clone())),
        };
        let dead_letter_topic = self.policy.on_failure.dead_letter_topic();
        let mut producer = None;
        if dead_letter_topic.is_some() || !route.retry_topics.is_empty() {
            producer = Some(plain_producer(&self.config).build()?);
        }
        health_state.watch(&consumer, producer.as_ref(), self.stall_after);

        let runtime = consumer.runtime().clone();
        let startup = Startup {
            waits_for_kafka: self.waits_for_kafka,
            health_state: &health_state,
            client: runtime.client(),
        };
        startup.step(|| consumer.reach_cluster()).await?;
        if let Some(producer) = &producer {
            for topic in &route.retry_topics {
                startup.look_up(producer, "retry", topic).await?;
            }
            if let Some(topic) = dead_letter_topic {
                startup.look_up(producer, "dead-letter", topic).await?;
            }
        }

        let events = consumer.events();
        self.input.subscribe(&mut consumer, &route.retry_topics)?;
        let handler = RetryingHandler {
            handler,
            policy: self.policy,
            route,
            producer,
            health_state: health_state.clone(),
            meter: consumer.handle().meter().clone(),
            tracer: consumer.tracer(),
            runtime: runtime.clone(),
        };
        self.options.delays.extend(self.retry_topics);
        let throttle = health_state.throttle.clone();
        let pool = WorkerPool::new(self.options, throttle, runtime, handler);
        health_state.pool.get_or_init(|| Arc::downgrade(&pool));
        Ok(ProcessorLoop {
            consumer,
            observer: EventObserver {
                events,
                pool: pool.clone(),
                on_event: self.on_event,
            },
            pool,
            health_state,
        })
    }

    pub(super) fn check(&self) -> Result<()> {
        let refuse = |message: &str| Err(Error::new(ErrorKind::Config, message));
        if self.most_running_records() == 0 {
            return refuse("a processor's concurrency and batch size must be at least 1");
        }
        if let Some((0, _)) = self.rate_limit {
            return refuse("a processor's rate limit must be at least 1");
        }
        let on_failure = &self.policy.on_failure;
        let mut taken = BTreeSet::from_iter(on_failure.dead_letter_topic());
        for (topic, _) in &self.retry_topics {
            if self.input.names(topic) || !taken.insert(topic) {
                return refuse(&format!(
                    "the retry topic {topic} is also an input, another retry topic or the \
                     dead-letter topic"
                ));
            }
        }
        self.input.check(on_failure)
    }

    fn most_running_records(&self) -> usize {
        let calls = self.health_state.throttle.concurrency();
        calls.saturating_mul(self.options.batch_records)
    }

    fn consumer_builder(&self) -> Result<ConsumerBuilder> {
        let settings = Settings::check(&self.config, Role::Consumer)?;
        if self.options.drain == Drain::RunningCalls
            && !settings.get(keys::ACK_COMMIT_FINISHED_OFFSETS)
        {
            return Err(Error::new(
                ErrorKind::Config,
                "Drain::RunningCalls needs ack.commit.finished.offsets, or each handover would \
                 repeat finished records",
            ));
        }
        let drain =
            settings.get(keys::ACK_DRAIN_TIMEOUT_MS) + settings.get(keys::HEARTBEAT_INTERVAL_MS);
        let rebalance_timeout = settings
            .get(keys::REBALANCE_TIMEOUT_MS)
            .max(drain + REBALANCE_MARGIN);
        // With `latest`, a retry that was written before its partition's first owner had started
        // would be lost.
        let retry_topics = self.retry_topics.iter().cloned();
        let mut builder = Consumer::builder(&self.config)
            .group(&self.group)
            .manual_acks()
            .commit_starts()
            .retry_topics(retry_topics.collect())
            .rebalance_timeout(rebalance_timeout);
        let mut cap = settings.get(keys::ACK_MAX_UNFINISHED_RECORDS);
        if !settings.is_set(keys::ACK_MAX_UNFINISHED_RECORDS) {
            let needed = self
                .most_running_records()
                .saturating_mul(RECORDS_IN_HAND_PER_RUNNING);
            cap = cap.max(needed).min(i32::MAX as usize);
            builder = builder.least_record_cap(cap);
        }
        // The cap bounds the work in hand, and smaller polls would only wake the workers more
        // often.
        if !settings.is_set(keys::MAX_POLL_RECORDS) {
            builder = builder.max_poll_records(cap);
        }
        Ok(builder)
    }
}

/// The settings are a consumer's too, and there `allow.auto.create.topics` is about its input.
pub(super) fn output_producer(config: &Config) -> ProducerBuilder {
    Producer::builder(config).set(keys::ALLOW_AUTO_CREATE_TOPICS.name(), true)
}

/// For records that must be safe before their offset is committed.
pub(super) fn plain_producer(config: &Config) -> ProducerBuilder {
    output_producer(config)
        .set(keys::TRANSACTIONAL_ID.name(), "")
        .set(keys::ACKS.name(), "all")
}

/// The steps of a start that need Kafka.
pub(super) struct Startup<'a> {
    pub(super) waits_for_kafka: bool,
    pub(super) health_state: &'a HealthState,
    pub(super) client: &'a ClientName,
}

impl Startup<'_> {
    pub(super) async fn step<F: Future<Output = Result<()>>>(
        &self,
        step: impl Fn() -> F,
    ) -> Result<()> {
        loop {
            match step().await {
                Err(cause) if self.waits_for_kafka && is_kafka_down(&cause) => {
                    self.client
                        .during(|| log::warn!(%cause, "the start waits for Kafka"));
                    *lock(&self.health_state.start_failure) = Some(cause);
                    runtime::sleep(PAUSE_BETWEEN_STARTS).await;
                }
                outcome => {
                    *lock(&self.health_state.start_failure) = None;
                    return outcome;
                }
            }
        }
    }

    /// So that a wrong name shows at the start, and not at the first failure.
    pub(super) async fn look_up(&self, producer: &Producer, role: &str, topic: &str) -> Result<()> {
        self.step(|| async { producer.partitions_for(topic).await.map(drop) })
            .await
            .map_err(|error| error.context(format_args!("the {role} topic cannot be used")))
    }
}

fn is_kafka_down(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Network)
        && error.code() != Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
}
