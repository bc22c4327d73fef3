//! Everything that a consumer knows, as state machines with no I/O and no clock. Only this module
//! connects the coordinator, the partitions, the fetcher and the stall detector.
//!
//! The application's calls and the brokers' replies change the state. [`ConsumerState::step`] then
//! works out what to send and when to look again. Each request carries a tag of the state that it
//! was built from, and a reply whose tag is stale changes nothing.
//!
//! No code asks for a step. [`ConsumerState::needs_step`] reads from the state whether one is due.

mod calls;
mod ends;
mod observation;
mod poll;
mod streams;
mod transactional;

use std::{sync::Arc, time::Instant};

pub(crate) use self::ends::LogPosition;
pub(super) use self::{ends::ShortOfEnd, poll::PollWork};
use super::{
    MemberState,
    action::ActionResult,
    context::{ConsumerContext, DriverWork},
    coordinator::{ConsumerCoordinator, CoordinatorMark},
    events::LogLine,
    fetcher::Fetcher,
    offset_fetcher,
    partitions::AssignedPartitions,
    stalls::StallDetector,
};
use crate::{
    error::{Error, ErrorCode},
    group::Membership,
    metrics::Metric,
    network::Metadata,
};

pub(super) struct ConsumerState {
    cx: ConsumerContext,
    partitions: AssignedPartitions,
    coordinator: ConsumerCoordinator,
    fetcher: Fetcher,
    stalls: StallDetector,
    /// The coordinator's mark at the start of the last pass of a step.
    stepped_at: CoordinatorMark,
    /// `poll` has finished with a reply, so the budget may have room for a fetch.
    has_freed_reply: bool,
    /// When time alone calls for the next step, and for the next full scan.
    next_step: Option<Instant>,
    next_full_scan: Option<Instant>,
    /// Whether the member has once had its assignment, all of its topics, and a safe position in
    /// each partition.
    has_started: bool,
    /// Once the consumer is closing: when to stop waiting for an orderly handover, and just leave.
    leave_by: Option<Instant>,
    /// The driver has ended.
    has_stopped: bool,
}

/// What is new to a step, besides the time.
pub(super) struct StepInput {
    pub(super) metadata: Arc<Metadata>,
    pub(super) result: Option<ActionResult>,
    pub(super) wall_clock_ms: i64,
    pub(super) random: u64,
}

pub(super) struct StepOutput {
    pub(super) work: DriverWork,
    pub(super) next_step: Option<Instant>,
    /// The step has done nothing but buffer records, which concerns only the loops that read them.
    pub(super) has_only_buffered: bool,
    /// The consumer is closed, and the driver can end.
    pub(super) is_finished: bool,
}

impl ConsumerState {
    pub(super) fn new(
        cx: ConsumerContext,
        partitions: AssignedPartitions,
        membership: Membership,
    ) -> Self {
        let coordinator = ConsumerCoordinator::new(&cx, membership);
        Self {
            fetcher: Fetcher::new(&cx.options),
            stepped_at: coordinator.mark(),
            cx,
            partitions,
            coordinator,
            stalls: StallDetector::default(),
            has_freed_reply: false,
            next_step: None,
            next_full_scan: None,
            has_started: false,
            leave_by: None,
            has_stopped: false,
        }
    }

    /// Moves the clock, and ends a membership that has run out. Every call starts with this,
    /// because the driver may not have run meanwhile: the process was frozen, or the application
    /// held the runtime's only thread.
    pub(super) fn advance(&mut self, now: Instant) {
        self.cx.clock.advance(now);
        self.coordinator
            .check_timers(&mut self.cx, &mut self.partitions);
    }

    pub(super) fn needs_step(&self) -> bool {
        self.has_freed_reply
            || self.partitions.is_dirty()
            || self.coordinator.has_work()
            || self.coordinator.mark() != self.stepped_at
    }

    /// One part's move may give work to a part that has had its turn, so a step repeats its pass
    /// until nothing moves.
    pub(super) fn step(&mut self, input: StepInput) -> StepOutput {
        let is_timer_due = self.next_step.is_some_and(|at| at <= self.cx.now());
        let mut has_only_buffered =
            !is_timer_due && matches!(input.result, Some(ActionResult::Fetch { .. }));
        self.cx
            .clock
            .set_wall_clock_and_jitter(input.wall_clock_ms, input.random);
        if input.metadata.version != self.cx.metadata.version {
            self.cx.metadata = input.metadata;
            self.coordinator
                .handle_metadata(&mut self.cx, &mut self.partitions);
        }
        if let Some(result) = input.result {
            self.handle_result(result);
        }
        loop {
            self.stepped_at = self.coordinator.mark();
            self.has_freed_reply = false;
            // Each pass asks anew for the deadlines that still matter.
            self.cx.clock.take_next_wake();
            let has_scanned = self.pass();
            if has_scanned {
                has_only_buffered = false;
            }
            if !self.needs_step() {
                break;
            }
        }
        self.next_step = self.cx.clock.take_next_wake();
        StepOutput {
            work: self.cx.take_driver_work(),
            next_step: self.next_step,
            has_only_buffered,
            is_finished: self.leave_by.is_some() && self.is_at_rest(),
        }
    }

    fn handle_result(&mut self, result: ActionResult) {
        let Self {
            cx,
            partitions,
            coordinator,
            fetcher,
            ..
        } = self;
        // Commits and fetches are too frequent for a full scan each, and ask for one where needed.
        if !matches!(
            result,
            ActionResult::OffsetCommit { .. } | ActionResult::Fetch { .. }
        ) {
            partitions.mark_dirty();
        }
        match result {
            ActionResult::TopicsTracked(version) => coordinator.handle_topics_tracked(cx, version),
            ActionResult::FindCoordinator(found) => {
                coordinator.handle_coordinator_search(cx, found)
            }
            ActionResult::Group { serial, reply } => {
                coordinator.handle_group_reply(cx, partitions, serial, reply)
            }
            ActionResult::Assignor(result) => {
                coordinator.handle_assignor_result(cx, partitions, result)
            }
            ActionResult::OffsetCommit {
                node,
                member,
                reply,
            } => coordinator.handle_commit_reply(cx, partitions, node, &member, reply),
            ActionResult::OffsetFetch { node, tags, reply } => {
                coordinator.handle_coordinator_result(node, reply.as_ref().err());
                offset_fetcher::handle_offset_fetch(cx, partitions, tags, reply);
            }
            ActionResult::ListOffsets { tags, reply } => {
                offset_fetcher::handle_list_offsets(cx, partitions, tags, reply)
            }
            ActionResult::OffsetForLeaderEpoch { tags, reply } => {
                offset_fetcher::handle_offset_for_leader_epoch(cx, partitions, tags, reply)
            }
            ActionResult::Fetch { node, reply } => {
                fetcher.handle_reply(cx, partitions, node, reply)
            }
            ActionResult::FetchSessionClosed(node) => fetcher.handle_session_closed(node),
        }
    }

    /// Gives each part one turn. Returns whether that took a full scan.
    fn pass(&mut self) -> bool {
        let Self {
            cx,
            partitions,
            coordinator,
            fetcher,
            ..
        } = self;
        if self.leave_by.is_some_and(|at| cx.clock.poll_deadline(at)) {
            coordinator.abandon_handover(cx, partitions);
        }
        coordinator.step(cx, partitions);

        if self
            .next_full_scan
            .is_some_and(|at| !partitions.is_dirty() && cx.clock.poll_deadline(at))
        {
            partitions.mark_dirty();
        }
        if !partitions.is_dirty() {
            fetcher.repeat_fetches(cx, partitions);
        }
        let needs_full_scan = partitions.is_dirty();
        if needs_full_scan {
            self.full_scan();
        }
        if !self.has_started && (needs_full_scan || self.partitions.is_empty()) {
            self.has_started = self.has_all_it_needs();
        }
        if let Some(leave_by) = self.leave_by {
            self.fetcher.close_sessions(&mut self.cx, leave_by);
        }
        self.stalls.step(
            &mut self.cx,
            &self.partitions,
            &self.coordinator,
            &self.fetcher,
        );
        needs_full_scan
    }

    /// The part of a pass that looks at every partition.
    fn full_scan(&mut self) {
        let Self {
            cx,
            partitions,
            coordinator,
            fetcher,
            ..
        } = self;
        let other_deadline = cx.clock.take_next_wake();
        fetcher.free_answered(partitions);
        offset_fetcher::send_lookups(cx, partitions, coordinator);
        coordinator.commit_starts(cx, partitions);
        fetcher.send_fetches(cx, partitions);
        partitions.finish_full_scan();
        self.next_full_scan = cx.clock.take_next_wake();
        for deadline in [self.next_full_scan, other_deadline].into_iter().flatten() {
            cx.clock.wake_at(deadline);
        }
        self.update_gauges();
    }

    fn has_all_it_needs(&self) -> bool {
        let exists = |name: &String| {
            self.cx
                .metadata
                .topic(name)
                .is_some_and(|topic| topic.error == ErrorCode::NONE)
        };
        self.member_state() == MemberState::Joined
            && self.coordinator.subscription().topics().iter().all(exists)
            && self.partitions.iter().all(|(_, partition)| {
                partition.position.get().is_some() && !partition.position.has_uncommitted_start()
            })
    }

    /// Whether the consumer holds nothing, owes nothing, and is in no group.
    fn is_at_rest(&self) -> bool {
        let is_closing_sessions =
            self.leave_by.is_some() && !self.has_stopped && !self.fetcher.has_closed_sessions();
        self.partitions.is_empty() && self.coordinator.is_at_rest() && !is_closing_sessions
    }

    /// Fails everything that is pending, and all later calls.
    pub(super) fn stop(&mut self, cause: Error) {
        let cause = self.cx.errors.set_fatal(cause).clone();
        self.coordinator.fail_commits(&mut self.cx, &cause);
        self.partitions.clear();
        self.fetcher = Fetcher::new(&self.cx.options);
        self.stalls = StallDetector::default();
        self.cx.meter.set(Metric::Stalls, 0);
        self.cx.end_events();
        self.has_stopped = true;
    }

    /// The lines to log once the lock is released.
    pub(super) fn take_log(&mut self) -> Vec<LogLine> {
        self.cx.take_log()
    }
}
