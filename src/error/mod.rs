//! The one error type, and the facts that it carries.

mod causes;
mod code;

use std::{any::Any, fmt, sync::Arc};

pub(crate) use self::causes::{deeper_causes, is_caused_by_outage};
pub use self::code::ErrorCode;
use crate::types::TopicPartition;

/// The result of any call of this crate.
#[doc(alias = "KafkaResult")]
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error of the application's own, as its callbacks return it.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why a call failed. It is cheap to clone.
///
/// The message is for people and may change between releases. Programs decide by
/// [`kind`](Self::kind), [`recovery`](Self::recovery) and [`code`](Self::code).
///
/// When the application's own code has failed, `{}` ends with that error's message, and `{:#}` and
/// `{:?}` go on with the whole chain of its causes. [`source`](std::error::Error::source) gives
/// that error, to downcast. One that is only words, as a string and the outside of an `anyhow`
/// chain are, is passed over, so that a report says them once.
#[derive(Clone)]
#[doc(alias("KafkaException", "KafkaError"))]
pub struct Error(Arc<ErrorInner>);

#[derive(Clone)]
struct ErrorInner {
    kind: ErrorKind,
    message: String,
    /// The message with every cause, if the source has causes that `message` leaves out.
    full_message: Option<String>,
    recovery: Recovery,
    code: Option<ErrorCode>,
    may_have_been_written: bool,
    broker: Option<i32>,
    partition: Option<TopicPartition>,
    offset: Option<i64>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
    /// Whether `source` has nothing to give but the words that are in `message`.
    source_is_only_words: bool,
    details: Vec<Arc<dyn Any + Send + Sync>>,
}

/// What went wrong, in broad terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting is unknown, has a bad value, or conflicts with another.
    Config,
    /// An argument is not valid, or the call is not allowed in the client's present state.
    InvalidUse,
    /// A broker could not be reached, or a connection broke.
    Network,
    /// The broker did not accept the client's credentials, or the reverse.
    Authentication,
    /// The client has no permission on a topic, group, transactional id or the cluster.
    Authorization,
    /// A deadline passed.
    Timeout,
    /// The broker or this build of the crate lacks a feature.
    Unsupported,
    /// A broker's reply makes no sense.
    Protocol,
    /// A broker refused the request; [`Error::code`] says why.
    Broker,
    /// The producer's buffer has no room.
    BufferFull,
    /// A record or batch is past a size limit.
    TooLarge,
    /// A batch in the log fails its checksum or cannot be decoded.
    Corrupt,
    /// A key or value could not be converted to or from the application's type.
    Serialization,
    /// A partition has no valid offset, and `auto.offset.reset` is `none`.
    NoOffset,
    /// The consumer no longer owns the partition.
    NotAssigned,
    /// Another client has taken over this one's transactional id or instance id.
    Fenced,
    /// The transaction was aborted before the record was sent or the commit was made.
    Aborted,
    /// The application's listener, handler or other callback failed or panicked, or it dropped an
    /// ack.
    Application,
    /// `wakeup` interrupted the poll.
    Wakeup,
    /// The client is closed, or its background task has ended.
    Closed,
    /// A send was dropped before its record was queued. Only an interceptor is told so.
    Cancelled,
}

/// What the application should do about an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias("RetriableException", "is_retriable", "is_fatal", "txn_requires_abort"))]
pub enum Recovery {
    /// The same call may succeed later.
    Retry,
    /// This record or call cannot succeed as it is. The client goes on working.
    GiveUp,
    /// The open transaction must be aborted. The next one may succeed.
    AbortTransaction,
    /// The client is of no further use.
    Fatal,
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What to do about it.
    pub fn recovery(&self) -> Recovery {
        self.0.recovery
    }

    /// The error code that a broker gave. On a timeout it is the last one before the deadline.
    #[doc(alias = "rdkafka_error_code")]
    pub fn code(&self) -> Option<ErrorCode> {
        self.0.code
    }

    /// Whether the record or request may have taken effect in spite of the error. If not, it
    /// certainly did not.
    pub fn may_have_been_written(&self) -> bool {
        self.0.may_have_been_written
    }

    /// Whether a service that every record needs, such as a schema registry, is down, cannot be
    /// reached, or turns this client away. The record is not at fault, so wait and try it again.
    pub fn is_outage(&self) -> bool {
        self.0
            .source
            .as_deref()
            .is_some_and(|source| is_caused_by_outage(source))
    }

    /// The id of the broker involved.
    pub fn broker(&self) -> Option<i32> {
        self.0.broker
    }

    /// The partition involved.
    pub fn partition(&self) -> Option<&TopicPartition> {
        self.0.partition.as_ref()
    }

    /// The offset involved.
    pub fn offset(&self) -> Option<i64> {
        self.0.offset
    }

    /// An error with the recovery that is usual for its kind.
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let recovery = match kind {
            ErrorKind::Network | ErrorKind::Timeout | ErrorKind::Protocol => Recovery::Retry,
            ErrorKind::BufferFull | ErrorKind::Wakeup => Recovery::Retry,
            ErrorKind::Config
            | ErrorKind::Authentication
            | ErrorKind::Fenced
            | ErrorKind::Closed => Recovery::Fatal,
            _ => Recovery::GiveUp,
        };
        Self(Arc::new(ErrorInner {
            kind,
            message: message.to_string(),
            full_message: None,
            recovery,
            code: None,
            may_have_been_written: false,
            broker: None,
            partition: None,
            offset: None,
            source: None,
            source_is_only_words: false,
            details: Vec::new(),
        }))
    }

    /// A broker's refusal. `action` says what failed, as in "cannot join group billing".
    pub(crate) fn from_code(code: ErrorCode, action: impl fmt::Display) -> Self {
        let mut error = Self::new(code.kind(), format_args!("{action}: {code}")).with_code(code);
        if let Some(advice) = code.acl_advice() {
            error = error.advice(advice);
        }
        if code.is_retriable() {
            error.with_recovery(Recovery::Retry)
        } else {
            error
        }
    }

    /// The application's own failure in `callback`.
    pub(crate) fn from_application(callback: impl fmt::Display, cause: BoxError) -> Self {
        Self::new(
            ErrorKind::Application,
            format_args!("{callback} failed: {cause}"),
        )
        .with_source(cause)
    }

    /// A panic that was caught in the application's `callback`.
    pub(crate) fn from_panic(callback: impl fmt::Display, payload: &(dyn Any + Send)) -> Self {
        let text = payload
            .downcast_ref::<&str>()
            .copied()
            .or(payload.downcast_ref::<String>().map(String::as_str));
        Self::new(
            ErrorKind::Application,
            format_args!("{callback} panicked: {}", text.unwrap_or("no message")),
        )
    }

    fn edit(mut self, change: impl FnOnce(&mut ErrorInner)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }

    fn reword(self, change: impl Fn(&str) -> String) -> Self {
        self.edit(|inner| {
            inner.message = change(&inner.message);
            inner.full_message = inner.full_message.as_deref().map(change);
        })
    }

    /// Puts `context` in front of the message, and keeps every fact.
    pub(crate) fn context(self, context: impl fmt::Display) -> Self {
        self.reword(|message| format!("{context}: {message}"))
    }

    /// Adds a sentence, such as the remedy, after the message.
    pub(crate) fn advice(self, sentence: impl fmt::Display) -> Self {
        self.reword(|message| format!("{}. {sentence}", message.trim_end_matches('.')))
    }

    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        self.edit(|inner| inner.kind = kind)
    }

    pub(crate) fn with_recovery(self, recovery: Recovery) -> Self {
        self.edit(|inner| inner.recovery = recovery)
    }

    pub(crate) fn with_code(self, code: ErrorCode) -> Self {
        self.edit(|inner| inner.code = Some(code))
    }

    /// Sets `may_have_been_written`. `false` does not clear an earlier `true`.
    pub(crate) fn maybe_written(self, maybe: bool) -> Self {
        self.edit(|inner| inner.may_have_been_written |= maybe)
    }

    /// Clears `may_have_been_written`, for the failure of a look-up that kept the real request from
    /// being sent.
    pub(crate) fn never_sent(self) -> Self {
        self.edit(|inner| inner.may_have_been_written = false)
    }

    #[cfg(any(feature = "avro", feature = "protobuf", feature = "json-schema"))]
    pub(crate) fn into_outage(self) -> Self {
        self.edit(|inner| {
            inner.recovery = Recovery::Retry;
            inner.source = Some(Arc::new(causes::ServiceOutage));
        })
    }

    pub(crate) fn with_broker(self, broker: i32) -> Self {
        self.edit(|inner| inner.broker = Some(broker))
    }

    pub(crate) fn with_partition(self, partition: &TopicPartition) -> Self {
        self.edit(|inner| inner.partition = Some(partition.clone()))
    }

    pub(crate) fn with_offset(self, offset: i64) -> Self {
        self.edit(|inner| inner.offset = Some(offset))
    }

    /// For an error whose message ends with that of `source`.
    pub(crate) fn with_source(self, source: impl Into<BoxError>) -> Self {
        let source = source.into();
        let deeper = deeper_causes(&*source);
        self.edit(|inner| {
            inner.full_message = (!deeper.is_empty()).then(|| format!("{}{deeper}", inner.message));
            inner.source_is_only_words = causes::is_only_words(&*source);
            inner.source = Some(source.into());
        })
    }

    /// Attaches a report whose type belongs to a higher layer, which gives `Error` the getter for
    /// it.
    pub(crate) fn with_detail(self, detail: impl Any + Send + Sync) -> Self {
        self.edit(|inner| inner.details.push(Arc::new(detail)))
    }

    pub(crate) fn detail<T: Any>(&self) -> Option<&T> {
        self.0
            .details
            .iter()
            .rev()
            .find_map(|detail| detail.downcast_ref())
    }

    pub(crate) fn is_retriable(&self) -> bool {
        self.0.recovery == Recovery::Retry
    }
}

impl fmt::Display for Error {
    /// Messages quote names that others chose, so control characters are escaped here, once for
    /// all.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = match &self.0.full_message {
            Some(full) if f.alternate() => full,
            _ => &self.0.message,
        };
        for c in message.chars() {
            if c.is_control() && c != '\n' {
                write!(f, "{}", c.escape_default())?;
            } else {
                write!(f, "{c}")?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Error {
    /// This is what `main` prints when it returns the error, so it stays readable.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self:#}", self.0.kind)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        let source = self.0.source.as_deref()?;
        if self.0.source_is_only_words {
            source.source()
        } else {
            Some(source)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn doubt_about_a_write_is_never_cleared() {
        let error = Error::new(ErrorKind::Network, "reset")
            .maybe_written(true)
            .maybe_written(false);
        assert!(error.context("giving up").may_have_been_written());
    }

    #[test]
    fn control_characters_do_not_reach_a_terminal() {
        let error = Error::from_code(ErrorCode::INVALID_GROUP_ID, "cannot join \x1b[2J");
        assert_eq!(
            error.to_string(),
            r"cannot join \u{1b}[2J: INVALID_GROUP_ID"
        );
    }
}
