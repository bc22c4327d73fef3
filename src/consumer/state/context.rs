//! What every state machine of the consumer is given: the time and the metadata, and places to put what it decides.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{GroupRequest, Offsets, missing::MissingTopics, partitions::Tags};
use crate::{
    consumer::{
        events::{ConsumerEvent, Subscribers},
        options::Options,
    },
    error::{Error, ErrorCode, ErrorKind},
    metrics::Meter,
    network::{Lane, Metadata},
    protocol::messages::{FetchRequest, fetch_response::NodeEndpoint},
    types::{GroupMetadata, TopicPartition},
};

/// A lasting fault repeats for each partition and each attempt, and `poll` needs no more than a few of those.
const MAX_WAITING_ERRORS: usize = 16;

/// Work for the driver.
pub(in crate::consumer) enum Action {
    /// Track these topics, and report when metadata fetched after that is in.
    Track {
        topics: BTreeSet<Arc<str>>,
        all_topics: bool,
        /// The group waits for this member to assign, so no backoff applies.
        urgent: bool,
        version: u64,
    },
    FindCoordinator,
    /// Close the connection to this coordinator, on which a request is stuck.
    Abandon(i32, Lane),
    Group {
        node: i32,
        lane: Lane,
        serial: u64,
        /// How long to wait for a join or a sync.
        hold: Duration,
        request: Box<GroupRequest>,
    },
    Commit {
        node: i32,
        lane: Lane,
        member: GroupMetadata,
        offsets: Offsets,
    },
    ReadCommitted {
        node: i32,
        tags: Tags,
    },
    ListOffsets {
        node: i32,
        tags: Tags,
        times: BTreeMap<TopicPartition, i64>,
    },
    EpochEnds {
        node: i32,
        tags: Tags,
        epochs: BTreeMap<TopicPartition, i32>,
    },
    Fetch {
        node: i32,
        request: FetchRequest,
        by_id: bool,
    },
    CloseSession {
        node: i32,
        request: FetchRequest,
    },
    /// New leaders that a fetch has named, as `(partition, leader, epoch)`.
    Hints {
        endpoints: Vec<NodeEndpoint>,
        hints: Vec<(TopicPartition, i32, i32)>,
    },
}

pub(in crate::consumer) struct Context {
    pub(in crate::consumer) options: Arc<Options>,
    pub(in crate::consumer) meter: Meter,
    pub(in crate::consumer) now: Instant,
    pub(in crate::consumer) wall_clock_ms: i64,
    pub(in crate::consumer) random: u64,
    pub(in crate::consumer) metadata: Arc<Metadata>,
    pub(super) missing_topics: MissingTopics,

    pub(in crate::consumer) actions: Vec<Action>,
    pub(in crate::consumer) wake_at: Option<Instant>,
    /// A call of the application has changed something that the driver must act on.
    pub(in crate::consumer) needs_step: bool,
    pub(in crate::consumer) needs_metadata: bool,
    pub(in crate::consumer) subscribers: Subscribers,
    /// What the next calls of `poll` return.
    pub(super) errors: VecDeque<Error>,
    /// The last failure that is being retried, to explain a timeout with.
    pub(in crate::consumer) last_failure: Option<Error>,
    pub(super) fatal: Option<Error>,
    /// The first failure of a callback or of an unwatched commit, which `close` returns.
    pub(super) unseen_failure: Option<Error>,
}

/// When a failed request may be repeated.
#[derive(Default)]
pub(super) struct Retry {
    failures: u32,
    at: Option<Instant>,
    cause: Option<Error>,
}

impl Context {
    pub(in crate::consumer) fn new(options: Arc<Options>, meter: Meter, now: Instant) -> Self {
        Self {
            options,
            meter,
            now,
            wall_clock_ms: 0,
            random: 0,
            metadata: Arc::default(),
            missing_topics: MissingTopics::default(),
            actions: Vec::new(),
            wake_at: None,
            needs_step: false,
            needs_metadata: false,
            subscribers: Subscribers::default(),
            errors: VecDeque::new(),
            last_failure: None,
            fatal: None,
            unseen_failure: None,
        }
    }

    /// Whether `deadline` has come. If not, the driver will step again when it does, so no timer can be forgotten.
    pub(super) fn due(&mut self, deadline: Instant) -> bool {
        if deadline > self.now {
            self.wake_at = Some(
                self.wake_at
                    .map_or(deadline, |earlier| earlier.min(deadline)),
            );
        }
        deadline <= self.now
    }

    pub(super) fn act(&mut self, action: Action) {
        self.actions.push(action);
    }

    pub(super) fn emit(&mut self, event: ConsumerEvent) {
        event.log(self.options.group_id.as_deref());
        self.subscribers.send(&event);
    }

    pub(super) fn end_events(&mut self) {
        self.subscribers = Subscribers::ended();
    }

    /// A request failed and will be repeated. If waiting cannot cure the fault, `poll` returns it as well.
    pub(super) fn failed(&mut self, error: Error) {
        let code = error.code().unwrap_or_default();
        self.needs_metadata |=
            code.means_stale_metadata() || code == ErrorCode::UNKNOWN_LEADER_EPOCH;
        self.last_failure = Some(error.clone());
        if error.kind() == ErrorKind::Closed {
            self.fatal.get_or_insert(error);
        } else if error.is_retriable()
            || matches!(
                code,
                ErrorCode::UNKNOWN_SERVER_ERROR | ErrorCode::STALE_MEMBER_EPOCH
            )
        {
            self.emit(ConsumerEvent::Retrying { error });
        } else if self.errors.len() < MAX_WAITING_ERRORS {
            let text = error.to_string();
            if self
                .errors
                .iter()
                .all(|waiting| waiting.to_string() != text)
            {
                self.errors.push_back(error);
            }
        }
    }
}

impl Retry {
    pub(super) fn is_due(&self, cx: &mut Context) -> bool {
        self.at.is_none_or(|at| cx.due(at))
    }

    pub(super) fn back_off(&mut self, cx: &Context) {
        self.at = Some(cx.now + cx.options.retry_backoff.wait(self.failures, cx.random));
        self.failures = self.failures.saturating_add(1);
    }

    /// Backs off, and keeps the cause to explain a stall with.
    pub(super) fn fail(&mut self, cx: &Context, cause: &Error) {
        self.back_off(cx);
        self.cause = Some(cause.clone());
    }

    pub(super) fn failures(&self) -> u32 {
        self.failures
    }

    pub(super) fn cause(&self) -> Option<&Error> {
        self.cause.as_ref()
    }
}
