//! The application's view of each record that is sent, and of its outcome (KIP-42).
//!
//! A producer without interceptors pays one branch for a record. With them, every way of sending
//! comes here first, and then takes the usual way into the accumulator.

mod outgoing;
mod spans;

use std::{
    mem,
    sync::{Arc, Mutex, MutexGuard},
};

pub use self::outgoing::OutgoingRecord;
use super::{
    Delivery, Record, RecordMetadata, Relay,
    send::{Destination, PendingSend},
    shared::ProducerShared,
};
use crate::{
    config::{Config, Settings},
    error::{Error, ErrorKind, Result},
    interceptor::PanicCatcher,
    network::NetworkClient,
    runtime::lock,
    trace::Tracer,
};

/// Sees and changes each record before it is sent, and hears of its outcome.
///
/// Interceptors run in the order in which they were added. If one panics, the panic is logged and
/// counted, the record goes on as it was before that call, and the others still run. So one that
/// hides or encrypts must not panic.
///
/// ```
/// use ottla::{OutgoingRecord, ProducerInterceptor};
///
/// struct Source;
///
/// impl ProducerInterceptor for Source {
///     fn on_send(&self, record: &mut OutgoingRecord<'_>) {
///         record.add_header("source", "checkout");
///     }
/// }
///
/// let config = ottla::Config::new("localhost:9092").producer_interceptor(Source);
/// ```
pub trait ProducerInterceptor: Send + Sync + 'static {
    /// Runs in the call that sends, once for each record, and not again for a retry.
    ///
    /// It also sees a processor's retries and dead letters, and those that a
    /// [`Redrive`](crate::Redrive) sends back, but its changes to them are dropped: they must arrive
    /// as they were read.
    #[doc(alias = "onSend")]
    fn on_send(&self, record: &mut OutgoingRecord<'_>) {
        _ = record;
    }

    /// Runs once for each `on_send`: when the record is written or has failed, or when the call
    /// that sends fails or is [cancelled](ErrorKind::Cancelled). In a transaction, written is not yet committed.
    ///
    /// It mostly runs on the producer's own task, so it must be quick. It has ended by the time
    /// that a `flush` or `close` that waited for the record returns.
    ///
    /// A send that is refused calls it at once. So if it sends records itself, it must pass over
    /// their outcomes, and hold no lock meanwhile.
    #[doc(alias("onAcknowledgement", "delivery"))]
    fn on_acknowledgement(&self, topic: &str, outcome: Result<&RecordMetadata, &Error>) {
        _ = (topic, outcome);
    }
}

type OutcomeCallback = Box<dyn FnOnce(Result<&RecordMetadata, &Error>) + Send>;

pub(super) struct ProducerInterceptors {
    chain: Vec<Arc<dyn ProducerInterceptor>>,
    tracer: Option<Tracer>,
    catcher: PanicCatcher,
    /// The sender task holds it from setting outcomes until the interceptors have heard of them.
    reporting: Mutex<()>,
}

/// The duty to tell the interceptors of one record's outcome.
struct OutcomeReport {
    interceptors: Arc<ProducerInterceptors>,
    topic: Box<str>,
    callbacks: Vec<OutcomeCallback>,
    is_made: bool,
}

impl Config {
    /// Adds an interceptor for every producer that is built from these settings. That includes
    /// those of a [`Processor`](crate::Processor) and of [`ExactlyOnce`](crate::ExactlyOnce).
    #[must_use]
    #[doc(alias = "interceptor.classes")]
    pub fn producer_interceptor(self, interceptor: impl ProducerInterceptor) -> Self {
        self.attach(Arc::new(interceptor) as Arc<dyn ProducerInterceptor>)
    }
}

impl ProducerInterceptors {
    /// `None` if there are none.
    pub(super) fn new(
        config: &Config,
        settings: &Settings,
        network: &NetworkClient,
    ) -> Option<Arc<Self>> {
        let chain = Vec::from_iter(config.all_attached().cloned());
        let tracer = Tracer::new(config, settings, network);
        if chain.is_empty() && tracer.is_none() {
            return None;
        }
        Some(Arc::new(Self {
            chain,
            tracer,
            catcher: network.panic_catcher(),
            reporting: Mutex::default(),
        }))
    }

    /// Cancel-safe, as `send` is.
    pub(super) async fn send(
        self: &Arc<Self>,
        shared: &ProducerShared,
        to: Destination<'_>,
        record: &Record<'_>,
    ) -> Result<Delivery> {
        let (outgoing, report) = self.on_send(to.topic, record);
        let record = outgoing.as_record();
        let result = PendingSend::new(shared, to, &record).finish().await;
        report.follow(result)
    }

    pub(super) fn try_send(
        self: &Arc<Self>,
        shared: &ProducerShared,
        to: Destination<'_>,
        record: &Record<'_>,
    ) -> Result<Delivery> {
        let (outgoing, report) = self.on_send(to.topic, record);
        report.follow(PendingSend::new(shared, to, &outgoing.as_record()).without_waiting())
    }

    fn on_send<'a>(
        self: &Arc<Self>,
        topic: &'a str,
        record: &'a Record<'_>,
    ) -> (OutgoingRecord<'a>, OutcomeReport) {
        let mut outgoing = OutgoingRecord::new(topic, record);
        for interceptor in &self.chain {
            let before = outgoing.contents.clone();
            let call = || interceptor.on_send(&mut outgoing);
            if !self.catcher.call("an interceptor's on_send", call) || record.relay.is_some() {
                outgoing.contents = before;
            }
        }
        if let Some(tracer) = &self.tracer {
            spans::start(tracer, &mut outgoing, record.relay != Some(Relay::Verbatim));
        }
        let report = OutcomeReport {
            interceptors: self.clone(),
            topic: topic.into(),
            callbacks: mem::take(&mut outgoing.callbacks),
            is_made: false,
        };
        (outgoing, report)
    }

    /// It comes before the producer's lock.
    pub(super) fn lock_reporting(&self) -> MutexGuard<'_, ()> {
        lock(&self.reporting)
    }
}

impl OutcomeReport {
    fn follow(mut self, result: Result<Delivery>) -> Result<Delivery> {
        match &result {
            Ok(delivery) => delivery.watch(move |outcome| self.make(outcome.as_ref())),
            Err(error) => self.make(Err(error)),
        }
        result
    }

    fn make(&mut self, outcome: Result<&RecordMetadata, &Error>) {
        self.is_made = true;
        let ProducerInterceptors { chain, catcher, .. } = &*self.interceptors;
        for interceptor in chain {
            catcher.call("an interceptor's on_acknowledgement", || {
                interceptor.on_acknowledgement(&self.topic, outcome)
            });
        }
        for callback in self.callbacks.drain(..) {
            catcher.call("an interceptor's on_outcome", || callback(outcome));
        }
    }
}

impl Drop for OutcomeReport {
    fn drop(&mut self) {
        if !self.is_made {
            let cause = "the send was cancelled before its record was queued";
            self.make(Err(&Error::new(ErrorKind::Cancelled, cause)));
        }
    }
}
