//! The application's link between spans and a record's headers.

use std::sync::Arc;

use tracing::Span;

use crate::{config::Config, interceptor::PanicCatcher, record::Header};

/// Carries the context of a trace in records' headers. Give one to [`Config::trace_propagator`].
///
/// Only your tracing library knows a span's trace id, so this is the part that depends on it.
/// examples/service/src/traces.rs has one for OpenTelemetry. A panic in it is logged, and costs only the
/// link between two spans.
#[doc(alias = "TextMapPropagator")]
pub trait TracePropagator: Send + Sync + 'static {
    /// The headers that carry the context of `span`, which is that of a send, or if that is
    /// filtered out, the one that it is made in.
    ///
    /// They replace the record's headers of the same names, and its `traceparent`, `tracestate` and
    /// `baggage`. If there are none, the record stays as it is.
    fn inject(&self, span: &Span) -> Vec<(String, String)>;

    /// Makes the context in `headers`, if there is one, the parent of `span`, which has not been
    /// entered yet.
    fn set_parent(&self, span: &Span, headers: &TraceHeaders<'_>);

    /// Links the span of a batch to the context in the `headers` of one of its records.
    fn add_link(&self, span: &Span, headers: &TraceHeaders<'_>) {
        _ = (span, headers);
    }
}

/// The headers of a record whose keys and values are text.
#[derive(Debug)]
pub struct TraceHeaders<'a>(Vec<(&'a str, &'a str)>);

#[derive(Clone)]
pub(super) struct Propagation {
    propagator: Option<Arc<dyn TracePropagator>>,
    catcher: PanicCatcher,
}

#[cfg(feature = "traces")]
impl Config {
    /// Turns spans on for every client that is built from these settings, and has `propagator`
    /// carry their context from a send to the record's handler.
    #[must_use]
    pub fn trace_propagator(self, propagator: impl TracePropagator) -> Self {
        self.attach(Arc::new(propagator) as Arc<dyn TracePropagator>)
    }
}

impl<'a> TraceHeaders<'a> {
    fn new(headers: impl Iterator<Item = Header<'a>>) -> Self {
        let as_text = |header: Header<'a>| {
            let key = str::from_utf8(header.key_bytes()).ok()?;
            Some((key, str::from_utf8(header.value()?).ok()?))
        };
        Self(headers.filter_map(as_text).collect())
    }

    /// The value of the last header with this key, in any letter case.
    pub fn get(&self, key: &str) -> Option<&'a str> {
        let mut headers = self.0.iter();
        let (_, value) = headers.rfind(|(other, _)| other.eq_ignore_ascii_case(key))?;
        Some(value)
    }

    /// The keys, in order.
    pub fn keys(&self) -> impl Iterator<Item = &'a str> {
        self.0.iter().map(|&(key, _)| key)
    }
}

impl Propagation {
    pub(super) fn new(config: &Config, catcher: PanicCatcher) -> Self {
        Self {
            propagator: config.attached().cloned(),
            catcher,
        }
    }

    pub(super) fn is_on(&self) -> bool {
        self.propagator.is_some()
    }

    pub(super) fn inject(&self, span: &Span) -> Vec<(String, String)> {
        self.call(|propagator| propagator.inject(span))
    }

    pub(super) fn set_parent<'a>(&self, span: &Span, headers: impl Iterator<Item = Header<'a>>) {
        self.call(|propagator| propagator.set_parent(span, &TraceHeaders::new(headers)));
    }

    pub(super) fn add_link<'a>(&self, span: &Span, headers: impl Iterator<Item = Header<'a>>) {
        self.call(|propagator| propagator.add_link(span, &TraceHeaders::new(headers)));
    }

    fn call<T: Default>(&self, call: impl FnOnce(&dyn TracePropagator) -> T) -> T {
        let mut result = T::default();
        if let Some(propagator) = &self.propagator {
            self.catcher
                .call("the trace propagator", || result = call(&**propagator));
        }
        result
    }
}
