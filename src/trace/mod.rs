//! Spans for sending and processing, in OpenTelemetry's conventions for messaging, and the hook that
//! carries their context in a record's headers.
//!
//! `otel.name`, `otel.kind` and `otel.status_code` are the fields that `tracing-opentelemetry`
//! reads. A span's own name must be a constant.

#[cfg_attr(not(feature = "traces"), allow(dead_code))]
mod propagator;

use std::sync::Arc;

use tracing::{Span, field::Empty};

use self::propagator::Propagation;
#[cfg(feature = "traces")]
pub use self::propagator::{TraceHeaders, TracePropagator};
use crate::{
    config::{Config, Settings, keys, redacted},
    error::Error,
    fetch::ConsumerRecord,
    network::NetworkClient,
    record::Header,
};

/// OpenTelemetry's default limit for one span.
const MOST_LINKS: usize = 128;

#[derive(Clone)]
pub(crate) struct Tracer {
    client_id: Arc<str>,
    group: Option<Arc<str>>,
    propagation: Propagation,
}

impl Tracer {
    /// `None` if spans are off.
    pub(crate) fn new(
        config: &Config,
        settings: &Settings,
        network: &NetworkClient,
    ) -> Option<Self> {
        let propagation = Propagation::new(config, network.panic_catcher());
        if !settings.get(keys::ENABLE_SPANS) && !propagation.is_on() {
            return None;
        }
        Some(Self {
            client_id: redacted(&settings.get(keys::CLIENT_ID).unwrap_or_default()).into(),
            group: settings.get(keys::GROUP_ID).map(Arc::from),
            propagation,
        })
    }

    /// Outside any span, a record that is forwarded stays in the trace that its `headers` name.
    pub(crate) fn send_span<'a>(
        &self,
        topic: &str,
        headers: impl Iterator<Item = Header<'a>>,
    ) -> Span {
        let span = tracing::info_span!(
            "send",
            otel.name = format!("send {topic}"),
            otel.kind = "producer",
            otel.status_code = Empty,
            "error.type" = Empty,
            messaging.system = "kafka",
            messaging.operation.name = "send",
            "messaging.operation.type" = "send",
            messaging.client.id = &*self.client_id,
            messaging.destination.name = topic,
            messaging.destination.partition.id = Empty,
            messaging.kafka.offset = Empty,
        );
        if Span::current().is_none() {
            self.propagation.set_parent(&span, headers);
        }
        span
    }

    /// The headers for a send. If a filter hides its span, the application's trace must still go on.
    pub(crate) fn context_of(&self, send: &Span) -> Vec<(String, String)> {
        self.propagation.inject(&send.clone().or_current())
    }

    /// One record's span is a child of its send. A batch's has a link to each, and the place of its
    /// first record.
    pub(crate) fn process_span<'a>(
        &self,
        mut records: impl ExactSizeIterator<Item = ConsumerRecord<'a>> + Clone,
    ) -> Span {
        let (count, all) = (records.len(), records.clone());
        let Some(first) = records.next() else {
            return Span::none();
        };
        let span = tracing::info_span!(
            parent: None,
            "process",
            otel.name = format!("process {}", first.topic()),
            otel.kind = "consumer",
            otel.status_code = Empty,
            "error.type" = Empty,
            messaging.system = "kafka",
            messaging.operation.name = "process",
            "messaging.operation.type" = "process",
            messaging.client.id = &*self.client_id,
            messaging.consumer.group.name = self.group.as_deref(),
            messaging.destination.name = first.topic(),
            messaging.destination.partition.id = first.partition().to_string(),
            messaging.kafka.offset = first.offset(),
            messaging.batch.message_count = (count > 1).then_some(count as i64),
        );
        if count == 1 {
            self.propagation.set_parent(&span, first.headers());
        } else {
            for record in all.take(MOST_LINKS) {
                self.propagation.add_link(&span, record.headers());
            }
        }
        span
    }
}

pub(crate) fn note_written(span: &Span, partition: i32, offset: Option<i64>) {
    span.record("messaging.destination.partition.id", partition.to_string());
    span.record("messaging.kafka.offset", offset);
}

pub(crate) fn note_failure(span: &Span, error: &Error) {
    span.record("otel.status_code", "error");
    span.record("error.type", format!("{:?}", error.kind()));
}
