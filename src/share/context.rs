//! What every part of the share consumer's state is given, and where it leaves what must happen
//! outside the lock: requests and log lines.

use std::{collections::VecDeque, mem, sync::Arc, time::Instant};

use super::{options::ShareOptions, requests::ShareCall};
use crate::{
    consumer::{ConsumerEvent, EventSubscribers, LogLine},
    error::{Error, ErrorCode, ErrorKind},
    group::{GroupCall, TopicsToTrack},
    metrics::Meter,
    network::{Address, Lane, Metadata},
    step_clock::StepClock,
    types::TopicPartition,
};

/// A lasting fault repeats for each partition and each attempt, and `poll` needs only a few.
const MAX_WAITING_ERRORS: usize = 16;

pub(super) struct ShareContext {
    pub(super) options: Arc<ShareOptions>,
    pub(super) meter: Meter,
    pub(super) clock: StepClock,
    pub(super) metadata: Arc<Metadata>,
    /// What the next calls of `poll` return.
    pub(super) errors: VecDeque<Error>,
    /// The first accept or reject that failed, until `commit_sync` or `close` returns it.
    pub(super) ack_failure: Option<Error>,
    pub(super) subscribers: EventSubscribers,
    actions: Vec<ShareAction>,
    /// A `tracing` subscriber is users' code, so lines wait here until the lock is released.
    log: Vec<LogLine>,
}

/// What the driver does after a step.
pub(super) enum ShareAction {
    Call(ShareCall),
    Group(GroupCall),
    FindCoordinator,
    Disconnect {
        node: i32,
        lane: Lane,
    },
    RefreshMetadata,
    TrackTopics(TopicsToTrack),
    /// Each hint is a partition, its leader and the leader's epoch (KIP-951).
    ApplyLeaderHints {
        endpoints: Vec<(i32, Address)>,
        hints: Vec<(TopicPartition, i32, i32)>,
    },
}

impl ShareContext {
    pub(super) fn new(options: Arc<ShareOptions>, meter: Meter, now: Instant) -> Self {
        Self {
            clock: StepClock::new(now, options.retry_backoff),
            options,
            meter,
            metadata: Arc::default(),
            errors: VecDeque::new(),
            ack_failure: None,
            subscribers: EventSubscribers::default(),
            actions: Vec::new(),
            log: Vec::new(),
        }
    }

    pub(super) fn now(&self) -> Instant {
        self.clock.now()
    }

    pub(super) fn act(&mut self, action: ShareAction) {
        self.actions.push(action);
    }

    pub(super) fn take_actions(&mut self) -> Vec<ShareAction> {
        mem::take(&mut self.actions)
    }

    /// A request failed and will be repeated. If waiting cannot cure the fault, `poll` returns it
    /// too.
    pub(super) fn handle_failure(&mut self, mut error: Error) {
        let code = error.code().unwrap_or_default();
        if code.means_stale_metadata() {
            self.act(ShareAction::RefreshMetadata);
        }
        if error.kind() == ErrorKind::Unsupported {
            error = error.advice(
                "Share groups need Kafka 4.2 or later, or 4.1 with the feature share.version=1, \
                 which kafka-features turns on",
            );
        }
        // A leader gives these while its share partition loads, or the group's offsets are reset.
        let may_pass = matches!(
            code,
            ErrorCode::UNKNOWN_SERVER_ERROR
                | ErrorCode::FENCED_STATE_EPOCH
                | ErrorCode::OFFSET_OUT_OF_RANGE
        );
        if error.is_retriable() || may_pass {
            return self.emit(ConsumerEvent::Retrying { error });
        }
        let text = error.to_string();
        if self.errors.len() < MAX_WAITING_ERRORS
            && self.errors.iter().all(|other| other.to_string() != text)
        {
            self.errors.push_back(error);
        }
    }

    pub(super) fn emit(&mut self, event: ConsumerEvent) {
        self.subscribers.send(&event);
        self.log(LogLine::Event(event));
    }

    pub(super) fn log(&mut self, line: LogLine) {
        self.log.push(line);
    }

    pub(super) fn take_log(&mut self) -> Vec<LogLine> {
        mem::take(&mut self.log)
    }
}
