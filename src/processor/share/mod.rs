//! The processor on a share group.
//!
//! There is no order to keep and nothing to hand over, so there is no backlog: the loop asks for as
//! many records as the throttle would let start, and spawns a task for each call (`call`). Those
//! pass the same throttle and handler as a consumer group's. The consumer renews every lock that is
//! held, also through a pause or an outage, so waiting uses up no delivery.

mod call;
mod run;

use std::sync::Arc;

pub(super) use self::call::ShareCalls;
use self::{call::ShareHandler, run::ShareLoop};
use super::{
    OnFailure, Order, Processor,
    dead_letter::FailureRoute,
    handler::{ClassifiedHandler, RetryingHandler},
    health::WatchedConsumer,
    input::Input,
    start::{Startup, plain_producer},
};
use crate::{
    config::{Settings, keys},
    error::{Error, ErrorKind, Result},
    share::{ShareConsumer, ShareConsumerBuilder},
    types::{FOR_EVER, Role},
};

impl Processor {
    pub(super) async fn start_on_share_group<H: ClassifiedHandler>(
        mut self,
        handler: H,
    ) -> Result<ShareLoop<H>> {
        self.check()?;
        self.check_for_share_group()?;
        let health_state = self.health_state.clone();
        if self.rate_limit.is_some() {
            health_state.throttle.set_rate(self.rate_limit);
        }
        let settings = Settings::check(&self.config, Role::ShareConsumer)?;
        let mut consumer = self.share_consumer_builder(&settings).build()?;
        let dead_letter_topic = self.policy.on_failure.dead_letter_topic();
        let mut producer = None;
        if dead_letter_topic.is_some() {
            producer = Some(plain_producer(&self.config).build()?);
        }
        let handle = consumer.handle();
        let calls = Arc::new(ShareCalls::new(health_state.throttle.clone()));
        let watched = WatchedConsumer::Share(handle.clone(), calls.clone());
        health_state.watch_consumer(watched, producer.as_ref(), self.stall_after);

        let network = handle.network();
        let startup = Startup {
            waits_for_kafka: self.waits_for_kafka,
            health_state: &health_state,
            client: network.runtime().client(),
        };
        startup.step(|| network.connect()).await?;
        if let (Some(producer), Some(topic)) = (&producer, dead_letter_topic) {
            startup.look_up(producer, "dead-letter", topic).await?;
        }

        let events = consumer.events();
        match &self.input {
            Input::Topics(topics) => consumer.subscribe(topics)?,
            Input::Pattern(pattern) => consumer.subscribe_pattern(pattern)?,
        }
        if !self.has_failure_action {
            self.policy.on_failure = OnFailure::Skip;
        }
        let handler = ShareHandler {
            // A retry is another delivery, so the handler itself makes none.
            redeliveries: std::mem::take(&mut self.policy.retries),
            calls,
            inner: RetryingHandler {
                handler,
                policy: self.policy,
                route: FailureRoute {
                    group: self.group,
                    retry_topics: Vec::new(),
                },
                producer,
                health_state,
                meter: network.meter().clone(),
                tracer: handle.tracer(),
                runtime: network.runtime().clone(),
            },
        };
        let drain_timeout = settings.get(keys::ACK_DRAIN_TIMEOUT_MS);
        Ok(ShareLoop {
            consumer,
            events,
            on_event: self.on_event,
            workers: run::ShareWorkers::new(handler, &self.options),
            drain_timeout,
        })
    }

    fn check_for_share_group(&self) -> Result<()> {
        let refusal = match self.chosen_order {
            Some(order @ (Order::Partition | Order::Key)) => format!(
                "a share group cannot keep Order::{order:?}: several members read one partition, \
                 and a released record comes back after later ones. Use a consumer group, or ask \
                 for no order"
            ),
            _ if !self.retry_topics.is_empty() => {
                "a share group takes no retry topics: a failed record is released, and holds up \
                 no other. Set retries and retry_backoff instead"
                    .into()
            }
            _ if self.listener.is_some() => {
                "a share group takes no rebalance listener: its members own no partitions".into()
            }
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Config, refusal))
    }

    fn share_consumer_builder(&self, settings: &Settings) -> ShareConsumerBuilder {
        let mut builder = ShareConsumer::builder(&self.config)
            .group(&self.group)
            .manual_acks()
            .record_limit();
        if !settings.is_set(keys::SHARE_RENEW_MAX_MS) {
            builder = builder.renew_for(FOR_EVER);
        }
        // The free calls bound what is acquired.
        if !settings.is_set(keys::ACK_MAX_UNFINISHED_RECORDS) {
            builder = builder.max_unfinished_records(i32::MAX as usize);
        }
        builder
    }
}
