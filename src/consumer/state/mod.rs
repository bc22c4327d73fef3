//! Everything that a consumer knows, as state machines with no I/O and no clock.
//!
//! The application's calls and the replies of brokers change the state. [`State::settle`] then works out what to send
//! and when to look again. Each request carries a tag of the state that it was built from, and a reply whose tag is
//! stale changes nothing.

mod calls;
mod classic;
mod commit_progress;
mod commits;
mod context;
mod coordinator;
mod fetcher;
mod handover;
mod held_join;
mod member;
mod missing;
mod partitions;
mod positions;
mod reader;
mod server_side;
mod session;
mod stalls;
mod starts;
mod subscription;
mod transactional;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

pub(super) use self::{
    calls::Polled,
    commits::Offsets,
    context::{Action, Context},
    handover::Callback,
    member::{GroupReply, GroupRequest},
    partitions::{Position, Start},
    subscription::Interest,
};
use self::{
    classic::Classic,
    commits::Commits,
    coordinator::Coordinator,
    fetcher::Fetcher,
    handover::Handover,
    member::{Member, Protocol},
    partitions::Partitions,
    reader::Reader,
    server_side::ServerSide,
    stalls::Stalls,
    starts::Starts,
    subscription::Subscription,
};
use super::{MemberState, acks::Window};
use crate::{
    error::{Error, ErrorCode, ErrorKind, Result},
    group::assignor::Assignors,
    metrics::Metric,
    network::{Metadata, PerPartition},
    protocol::messages::FetchResponse,
    types::{GroupMetadata, OffsetAndMetadata, OffsetAndTimestamp},
};

pub(super) struct State {
    pub(super) common: Common,
    member: Member,
    fetcher: Fetcher,
    reader: Reader,
    starts: Starts,
    pub(super) stalls: Stalls,
    /// Whether the member has once had its assignment, all of its topics, and a safe position in each partition.
    pub(super) has_started: bool,
    /// When time alone calls for the next walk over all partitions.
    next_walk: Option<Instant>,
    /// Once the consumer is closing: when to stop waiting for an orderly handover, and just leave.
    closing: Option<Instant>,
    /// The driver has ended.
    pub(super) stopped: bool,
    longest_away: Duration,
}

/// The parts that membership works on.
pub(super) struct Common {
    pub(super) cx: Context,
    subscription: Subscription,
    partitions: Partitions,
    handover: Handover,
    commits: Commits,
    coordinator: Coordinator,
}

/// What came of an [`Action`].
pub(super) enum Outcome {
    Tracked(u64),
    Coordinator(Result<i32>),
    Group {
        serial: u64,
        reply: Result<GroupReply>,
    },
    Commit {
        node: i32,
        member: GroupMetadata,
        reply: Result<PerPartition<()>>,
    },
    Committed {
        node: i32,
        tags: partitions::Tags,
        reply: Result<PerPartition<Option<OffsetAndMetadata>>>,
    },
    Offsets {
        tags: partitions::Tags,
        reply: PerPartition<Option<OffsetAndTimestamp>>,
    },
    EpochEnds {
        tags: partitions::Tags,
        reply: PerPartition<Option<(i32, i64)>>,
    },
    Fetch {
        node: i32,
        reply: Result<FetchResponse>,
    },
    SessionClosed(i32),
}

impl State {
    /// `assignors` chooses the classic protocol. Without them the member joins under KIP-848 as `member_id`.
    pub(super) fn new(
        cx: Context,
        assignors: Option<Assignors>,
        member_id: String,
        window: Option<Arc<Window>>,
    ) -> Self {
        let protocol: Box<dyn Protocol> = match assignors {
            Some(assignors) => Box::new(Classic::new(assignors)),
            None => Box::new(ServerSide::new(member_id)),
        };
        Self {
            member: Member::new(protocol, cx.now),
            fetcher: Fetcher::default(),
            reader: Reader::default(),
            starts: Starts::default(),
            stalls: Stalls::default(),
            has_started: false,
            next_walk: None,
            closing: None,
            stopped: false,
            longest_away: Duration::ZERO,
            common: Common {
                subscription: Subscription::default(),
                partitions: Partitions::new(window),
                handover: Handover::default(),
                commits: Commits::new(&cx),
                coordinator: Coordinator::default(),
                cx,
            },
        }
    }

    /// Moves the clock, and notices a membership that has run out. Every entry starts with this, because the driver
    /// may not have run meanwhile: the process was frozen, or the application held the runtime's only thread.
    pub(super) fn advance(&mut self, now: Instant) {
        self.common.cx.now = self.common.cx.now.max(now);
        self.member.expire(&mut self.common);
    }

    pub(super) fn see_metadata(&mut self, metadata: Arc<Metadata>) {
        let Common {
            cx,
            subscription,
            partitions,
            commits,
            ..
        } = &mut self.common;
        if metadata.version != cx.metadata.version {
            cx.metadata = metadata;
            subscription.see_metadata(cx);
            missing::see_metadata(cx, subscription, partitions);
            commits.drop_positions(&partitions.see_metadata(cx));
            commits.refuse_stale(cx, partitions, None);
        }
    }

    pub(super) fn handle(&mut self, outcome: Outcome) {
        let Common {
            cx,
            subscription,
            partitions,
            commits,
            coordinator,
            ..
        } = &mut self.common;
        if !matches!(outcome, Outcome::Commit { .. } | Outcome::Fetch { .. }) {
            partitions.disturb();
        }
        match outcome {
            Outcome::Tracked(version) => subscription.tracked(cx, version),
            Outcome::Coordinator(found) => coordinator.found(cx, found),
            Outcome::Group { serial, reply } => self.member.handle(&mut self.common, serial, reply),
            Outcome::Commit {
                node,
                member,
                reply,
            } => {
                let Some(failure) = commits.handle(cx, partitions, &member, reply) else {
                    return;
                };
                coordinator.note_failure(cx, node, &failure);
                if member == self.member.identity(&self.common.cx) && member.generation >= 0 {
                    self.member.commit_refused(&mut self.common, failure);
                }
            }
            Outcome::Committed { node, tags, reply } => {
                reply
                    .as_ref()
                    .inspect_err(|failure| coordinator.note_failure(cx, node, failure))
                    .ok();
                positions::take_committed(cx, partitions, tags, reply);
            }
            Outcome::Offsets { tags, reply } => {
                positions::take_offsets(cx, partitions, tags, reply)
            }
            Outcome::EpochEnds { tags, reply } => {
                positions::take_epoch_ends(cx, partitions, tags, reply)
            }
            Outcome::Fetch { node, reply } => self.fetcher.handle(cx, partitions, node, reply),
            Outcome::SessionClosed(node) => self.fetcher.session_closed(node),
        }
    }

    /// Leaves the requests to send in `cx.actions`, and the next deadline in `cx.wake_at`.
    pub(super) fn settle(&mut self) {
        loop {
            (self.common.cx.needs_step, self.common.cx.wake_at) = (false, None);
            self.step();
            if !self.common.cx.needs_step {
                return;
            }
        }
    }

    /// One machine's move may give work to another that has had its turn. It then sets `cx.needs_step`.
    fn step(&mut self) {
        let common = &mut self.common;
        if self.closing.is_some_and(|at| common.cx.due(at)) {
            let cause = Error::new(
                ErrorKind::Timeout,
                "the consumer could not finish closing in time",
            );
            common.commits.give_up(&mut common.cx, &cause);
            if !common.partitions.is_empty() {
                common.lose(&cause);
                common.cx.unseen_failure.get_or_insert(cause);
            }
        }
        common.handover.step(
            &mut common.cx,
            &mut common.partitions,
            &mut common.commits,
            &common.subscription,
        );
        self.member.step(common);

        let committer = self.member.committer(common);
        let Common {
            cx,
            subscription,
            partitions,
            commits,
            coordinator,
            ..
        } = common;
        subscription.step(cx);
        partitions.notice_dropped_acks(cx);
        commits.step(cx, partitions, coordinator, committer);
        let walk_is_due = partitions.is_disturbed() || self.next_walk.is_some_and(|at| cx.due(at));
        if !walk_is_due {
            self.fetcher.repeat(cx, partitions);
        }
        let walks = walk_is_due || partitions.is_disturbed();
        if walks {
            self.walk();
        }
        if !self.has_started && (walks || self.common.partitions.is_empty()) {
            self.has_started = self.has_all_it_needs();
        }
        if let Some(leave_by) = self.closing {
            self.fetcher.close_sessions(&mut self.common.cx, leave_by);
        }
        self.stalls
            .step(&mut self.common, &self.member, &self.fetcher);
    }

    /// The part of a step that looks at every partition.
    fn walk(&mut self) {
        let Common {
            cx,
            subscription,
            partitions,
            commits,
            coordinator,
            ..
        } = &mut self.common;
        let other_deadline = cx.wake_at.take();
        self.fetcher.free_answered(partitions);
        positions::step(cx, partitions, coordinator, subscription);
        self.starts.step(cx, partitions, commits);
        self.fetcher.step(cx, partitions);
        partitions.walked();
        self.next_walk = cx.wake_at;
        cx.wake_at = cx.wake_at.into_iter().chain(other_deadline).min();
        self.update_gauges();
    }

    fn has_all_it_needs(&self) -> bool {
        let Common {
            cx,
            subscription,
            partitions,
            ..
        } = &self.common;
        let exists = |name: &String| {
            cx.metadata
                .topic(name)
                .is_some_and(|topic| topic.error == ErrorCode::NONE)
        };
        self.member_state() == MemberState::Joined
            && subscription.topics.iter().all(exists)
            && partitions.iter().all(|(_, partition)| {
                partition.position().is_some() && !partition.has_unsaved_start
            })
    }

    pub(super) fn update_gauges(&self) {
        let Common { cx, partitions, .. } = &self.common;
        let lag = partitions
            .iter()
            .filter_map(|(_, partition)| partition.lag())
            .fold(0, i64::saturating_add) as u64;
        cx.meter.set(Metric::Lag, lag);
        cx.meter
            .set(Metric::AssignedPartitions, partitions.len() as u64);
        cx.meter
            .set(Metric::BufferBytes, self.fetcher.bytes_in_use() as u64);
    }

    /// Whether the consumer holds nothing, owes nothing, and is in no group.
    pub(super) fn is_at_rest(&self) -> bool {
        let Common {
            partitions,
            commits,
            handover,
            ..
        } = &self.common;
        let has_sessions =
            self.closing.is_some() && !self.stopped && !self.fetcher.has_closed_sessions();
        partitions.is_empty()
            && commits.is_empty()
            && handover.is_quiet()
            && self.member.is_out()
            && !has_sessions
    }

    /// Whether the driver has nothing left to do.
    pub(super) fn is_finished(&self) -> bool {
        self.closing.is_some() && self.is_at_rest()
    }

    /// Fails everything that is pending, and all later calls.
    pub(super) fn stop(&mut self, cause: Error) {
        let Common {
            cx,
            commits,
            partitions,
            ..
        } = &mut self.common;
        let cause = cx.fatal.get_or_insert(cause).clone();
        commits.give_up(cx, &cause);
        partitions.clear();
        cx.end_events();
        cx.meter.set(Metric::Stalls, 0);
        self.stalls = Stalls::default();
        self.stopped = true;
        (self.fetcher, self.reader) = Default::default();
    }
}

impl Common {
    /// Gives up every partition at once, with no commit.
    fn lose(&mut self, cause: &Error) {
        self.handover
            .lose(&mut self.cx, &mut self.partitions, cause);
        self.commits
            .refuse_stale(&mut self.cx, &self.partitions, Some(cause));
    }
}

/// Whether the coordinator says that this member's place in the group is gone. GROUP_ID_NOT_FOUND means that the group
/// was wiped, or has gone back from KIP-848 to the classic protocol.
fn is_eviction(code: ErrorCode) -> bool {
    matches!(
        code,
        ErrorCode::UNKNOWN_MEMBER_ID
            | ErrorCode::ILLEGAL_GENERATION
            | ErrorCode::FENCED_MEMBER_EPOCH
            | ErrorCode::GROUP_ID_NOT_FOUND
    )
}
