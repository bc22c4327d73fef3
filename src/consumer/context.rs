//! What every part of the consumer's state is given, and where it leaves what must happen outside
//! the lock: requests, wake-ups and log lines.

use std::{mem, sync::Arc, time::Instant};

use super::{
    action::ConsumerAction,
    errors::PendingErrors,
    events::{ConsumerEvent, EventSubscribers, Events, LogLine},
    options::ConsumerOptions,
    signals::PollLoop,
};
use crate::{
    error::{Error, ErrorCode, ErrorKind},
    group::{CoordinatorLookup, GroupCoordinator, MissingTopics, assignor::AssignorTask},
    metrics::Meter,
    network::Metadata,
    step_clock::StepClock,
};

pub(crate) struct ConsumerContext {
    pub(super) options: Arc<ConsumerOptions>,
    pub(super) meter: Meter,
    pub(super) clock: StepClock,
    pub(super) metadata: Arc<Metadata>,
    pub(super) missing_topics: MissingTopics,
    pub(super) errors: PendingErrors,
    /// Whether commits note finished offsets. It ends when a broker refuses a note.
    pub(super) writes_notes: bool,
    subscribers: EventSubscribers,
    outbox: DriverWork,
    /// A `tracing` subscriber is users' code, so lines wait here until the lock is released.
    log: Vec<LogLine>,
}

/// What the driver does after a step.
#[derive(Default)]
pub(crate) struct DriverWork {
    pub(super) actions: Vec<ConsumerAction>,
    pub(super) assignor_tasks: Vec<AssignorTask>,
    pub(super) needs_metadata: bool,
    /// The loops whose partitions have new data.
    pub(super) loops_to_wake: Vec<Arc<PollLoop>>,
}

impl ConsumerContext {
    pub(super) fn new(options: Arc<ConsumerOptions>, meter: Meter, now: Instant) -> Self {
        Self {
            clock: StepClock::new(now, options.retry_backoff),
            writes_notes: options.notes_finished,
            options,
            meter,
            metadata: Arc::default(),
            missing_topics: MissingTopics::default(),
            errors: PendingErrors::default(),
            subscribers: EventSubscribers::default(),
            outbox: DriverWork::default(),
            log: Vec::new(),
        }
    }

    pub(super) fn now(&self) -> Instant {
        self.clock.now()
    }

    pub(super) fn act(&mut self, action: ConsumerAction) {
        self.outbox.actions.push(action);
    }

    pub(super) fn run_assignor(&mut self, task: AssignorTask) {
        self.outbox.assignor_tasks.push(task);
    }

    pub(super) fn refresh_metadata(&mut self) {
        self.outbox.needs_metadata = true;
    }

    pub(super) fn wake(&mut self, poll_loop: &Arc<PollLoop>) {
        let loops = &mut self.outbox.loops_to_wake;
        if !loops.iter().any(|other| Arc::ptr_eq(other, poll_loop)) {
            loops.push(poll_loop.clone());
        }
    }

    pub(super) fn take_driver_work(&mut self) -> DriverWork {
        mem::take(&mut self.outbox)
    }

    /// If the coordinator is not known, this starts the search.
    pub(super) fn coordinator_node(&mut self, coordinator: &mut GroupCoordinator) -> Option<i32> {
        match coordinator.look_up(&mut self.clock) {
            CoordinatorLookup::Known(node) => return Some(node),
            CoordinatorLookup::StartSearch => self.act(ConsumerAction::FindCoordinator),
            CoordinatorLookup::Pending => {}
        }
        None
    }

    /// A request failed and will be repeated. If waiting cannot cure the fault, `poll` returns it
    /// too.
    pub(super) fn handle_failure(&mut self, error: Error) {
        let code = error.code().unwrap_or_default();
        if code.means_stale_metadata() || code == ErrorCode::UNKNOWN_LEADER_EPOCH {
            self.refresh_metadata();
        }
        self.errors.set_last_retried(error.clone());
        let may_pass = matches!(
            code,
            ErrorCode::UNKNOWN_SERVER_ERROR | ErrorCode::STALE_MEMBER_EPOCH
        );
        if error.kind() == ErrorKind::Closed {
            self.errors.set_fatal(error);
        } else if error.is_retriable() || may_pass {
            self.emit(ConsumerEvent::Retrying { error });
        } else {
            self.errors.push_unless_repeated(error);
        }
    }

    pub(super) fn emit(&mut self, event: ConsumerEvent) {
        self.subscribers.send(&event);
        self.log(LogLine::Event(event));
    }

    pub(super) fn subscribe_to_events(&mut self) -> Events {
        self.subscribers.add()
    }

    pub(super) fn end_events(&mut self) {
        self.subscribers = EventSubscribers::ended();
    }

    pub(super) fn log(&mut self, line: LogLine) {
        self.log.push(line);
    }

    pub(super) fn take_log(&mut self) -> Vec<LogLine> {
        mem::take(&mut self.log)
    }
}
