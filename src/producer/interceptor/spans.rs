//! The span of a send.

use super::OutgoingRecord;
use crate::trace::{self, Tracer};

/// A record that is forwarded has these of its former send, and half of a context would mislead.
const W3C_HEADERS: [&str; 3] = ["traceparent", "tracestate", "baggage"];

/// The span ends with the record's outcome.
pub(super) fn start(tracer: &Tracer, record: &mut OutgoingRecord<'_>, writes_context: bool) {
    let span = tracer.send_span(record.topic(), record.headers());
    if writes_context {
        replace_context(record, tracer.context_of(&span));
    }
    record.on_outcome(move |outcome| match outcome {
        Ok(written) => trace::note_written(&span, written.partition(), written.offset()),
        Err(error) => trace::note_failure(&span, error),
    });
}

fn replace_context(record: &mut OutgoingRecord<'_>, context: Vec<(String, String)>) {
    if context.is_empty() {
        return;
    }
    for key in context.iter().map(|(key, _)| &**key).chain(W3C_HEADERS) {
        record.remove_header(key);
    }
    for (key, value) in context {
        record.add_header(key, value);
    }
}
