//! Connects ottla's spans to OpenTelemetry. Copy this file into your own service.

use std::collections::HashMap;

use opentelemetry::{
    Context,
    propagation::{Extractor, TextMapCompositePropagator, TextMapPropagator},
    trace::TraceContextExt,
};
use opentelemetry_sdk::propagation::{BaggagePropagator, TraceContextPropagator};
use ottla::{TraceHeaders, TracePropagator};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// Carries `traceparent`, `tracestate` and `baggage`.
pub struct W3cPropagator(TextMapCompositePropagator);

struct RecordHeaders<'a>(&'a TraceHeaders<'a>);

impl W3cPropagator {
    pub fn new() -> Self {
        Self(TextMapCompositePropagator::new(vec![
            Box::new(TraceContextPropagator::new()),
            Box::new(BaggagePropagator::new()),
        ]))
    }

    fn extract(&self, headers: &TraceHeaders<'_>) -> Context {
        self.0
            .extract_with_context(&Context::new(), &RecordHeaders(headers))
    }
}

impl TracePropagator for W3cPropagator {
    fn inject(&self, span: &Span) -> Vec<(String, String)> {
        let mut headers = HashMap::new();
        self.0.inject_context(&span.context(), &mut headers);
        let filled = headers.into_iter().filter(|(_, value)| !value.is_empty());
        filled.collect()
    }

    fn set_parent(&self, span: &Span, headers: &TraceHeaders<'_>) {
        let parent = self.extract(headers);
        if parent.span().span_context().is_valid() {
            // It fails only for a span that is filtered out.
            _ = span.set_parent(parent);
        }
    }

    fn add_link(&self, span: &Span, headers: &TraceHeaders<'_>) {
        span.add_link(self.extract(headers).span().span_context().clone());
    }
}

impl Extractor for RecordHeaders<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key)
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().collect()
    }
}
