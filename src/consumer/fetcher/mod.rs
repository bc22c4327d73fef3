//! Keeps one fetch on its way to each broker while the memory budget allows.
//!
//! A full scan chooses the partitions of each fetch. Between scans a fetch is only repeated with
//! new offsets, at a cost that does not grow with the partitions held.

mod response;
mod session;

use std::{
    collections::BTreeMap,
    mem,
    time::{Duration, Instant},
};

use self::session::{FetchSession, SessionPartition, SessionPartitions};
use super::{
    action::ConsumerAction,
    context::ConsumerContext,
    options::ConsumerOptions,
    partitions::{AssignedPartitions, PartitionState},
    stalls::ConsumerObstacle,
};
use crate::{
    error::{Error, ErrorCode, Result},
    fetch::FetchBudget,
    network::RetryState,
    protocol::messages::{FetchRequest, FetchResponse},
    types::TopicPartition,
};

/// While fetches only repeat, a full scan still comes this often, to refresh the gauges and to end
/// the leases of preferred replicas.
const FULL_SCAN_EVERY: Duration = Duration::from_secs(1);

/// A broker evicts an unused session in the end, so closing one is not worth a long wait.
const CLOSE_SESSIONS_WITHIN: Duration = Duration::from_secs(1);

/// A partition that has failed this often in a row is not just in the middle of a change of
/// leaders.
const FAILURES_OF_A_STALL: u32 = 3;

/// The shortest that a broker is asked to wait for records while a partition is held back.
const SHORTEST_WAIT: Duration = Duration::from_millis(1);

pub(crate) struct Fetcher {
    nodes: BTreeMap<i32, FetchNode>,
    budget: FetchBudget,
    /// When the budget is short, the broker after this one goes first.
    asked_last: i32,
    repeat_until: Option<Instant>,
    /// The largest batch that a partition had in a recent reply: a guess for those that gave none.
    recent_batch_bytes: usize,
    close_sessions_by: Option<Instant>,
    has_closed_sessions: bool,
}

#[derive(Default)]
struct FetchNode {
    session: FetchSession,
    phase: FetchPhase,
    retry: RetryState,
    /// When the first fetch since the last good reply was sent.
    unanswered_since: Option<Instant>,
    /// When a partition that is left out because it has enough last got records.
    held_back_since: Option<Instant>,
    session_close: SessionClose,
}

#[derive(Default)]
enum FetchPhase {
    #[default]
    Idle,
    WaitingForBudget,
    /// The fetch `can_repeat` while a full scan would choose the same partitions.
    InFlight {
        can_repeat: bool,
    },
    /// The partitions stay busy until the fetch is repeated or a full scan frees them. `served` has
    /// the indexes, in the session, of those that gave data.
    Answered {
        served: Vec<usize>,
    },
}

#[derive(Default, PartialEq)]
enum SessionClose {
    #[default]
    NotSent,
    InFlight,
    Done,
}

/// What a full scan has found for one broker.
#[derive(Default)]
struct FetchCandidates {
    /// How many partitions are rightly in a request already.
    in_flight: usize,
    fetchable: SessionPartitions,
    held_back_since: Option<Instant>,
}

impl Fetcher {
    pub(super) fn new(options: &ConsumerOptions) -> Self {
        Self {
            nodes: BTreeMap::new(),
            budget: FetchBudget::new(
                options.fetch_buffer_bytes,
                options.fetch_min_bytes,
                options.fetch_max_bytes,
            ),
            asked_last: 0,
            repeat_until: None,
            recent_batch_bytes: 0,
            close_sessions_by: None,
            has_closed_sessions: false,
        }
    }

    /// Fetches again where nothing but offsets has changed. If that is not enough, it asks for a
    /// full scan.
    pub(super) fn repeat_fetches(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
    ) {
        for id in self.nodes_in_turn() {
            let is_waiting = matches!(
                self.nodes[&id].phase,
                FetchPhase::WaitingForBudget | FetchPhase::Answered { .. }
            );
            if !is_waiting || !self.has_room(cx, id) {
                continue;
            }
            let request = self.empty_request(cx, id);
            let node = self.nodes.entry(id).or_default();
            let FetchPhase::Answered { served } = mem::take(&mut node.phase) else {
                partitions.mark_dirty();
                return;
            };
            let offset_of =
                |name: &TopicPartition| Some(partitions.get(name)?.buffer.fetch_offset());
            let request = node.session.repeat(served, offset_of, request);
            self.send(cx, id, request);
        }
    }

    /// Starts a full scan, which decides afresh about every partition that is not in a request.
    pub(super) fn free_answered(&mut self, partitions: &mut AssignedPartitions) {
        for node in self.nodes.values_mut() {
            match node.phase {
                FetchPhase::InFlight { .. } => continue,
                FetchPhase::Answered { .. } => {
                    partitions.edit_each(node.session.partitions(), |partition, asked| {
                        partition.finish_request(asked.tag);
                    })
                }
                FetchPhase::Idle | FetchPhase::WaitingForBudget => {}
            }
            node.phase = FetchPhase::Idle;
        }
    }

    /// Part of a full scan.
    pub(super) fn send_fetches(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
    ) {
        let first_bytes = partitions
            .first_fetch_bytes()
            .max(self.recent_batch_bytes.next_power_of_two());
        let (mut candidates, mut has_idle_data) = find_candidates(cx, partitions, first_bytes);
        self.budget.share_between(candidates.len());
        // Only a full scan can drop idle data, so no fetch is repeated while there is any.
        self.repeat_until = (!has_idle_data).then(|| cx.now() + FULL_SCAN_EVERY);
        for &id in candidates.keys() {
            self.nodes.entry(id).or_default();
        }

        for id in self.nodes_in_turn() {
            let FetchCandidates {
                in_flight,
                fetchable,
                held_back_since,
            } = candidates.remove(&id).unwrap_or_default();
            let node = self.nodes.entry(id).or_default();
            node.held_back_since = held_back_since;
            if let FetchPhase::InFlight { can_repeat } = &mut node.phase {
                if !fetchable.is_empty() || in_flight != node.session.partitions().len() {
                    *can_repeat = false;
                }
                continue;
            }
            if fetchable.is_empty() {
                node.unanswered_since = None;
                continue;
            }
            if !cx.clock.poll_retry(&node.retry) {
                continue;
            }
            node.phase = FetchPhase::WaitingForBudget;
            if has_idle_data && !self.has_room(cx, id) {
                discard_idle_data(partitions);
                has_idle_data = false;
            }
            if self.has_room(cx, id) {
                partitions.edit_each(&fetchable, |partition, _| {
                    partition.start_request();
                });
                let request = self.empty_request(cx, id);
                let session = &mut self.nodes.entry(id).or_default().session;
                let request = session.request(fetchable, request);
                self.send(cx, id, request);
            }
        }
    }

    /// A partition of this broker's that was held back wants a fetch.
    pub(super) fn note_fetchable(&mut self, partitions: &mut AssignedPartitions, id: i32) {
        match &mut self.nodes.entry(id).or_default().phase {
            FetchPhase::InFlight { can_repeat } => *can_repeat = false,
            FetchPhase::WaitingForBudget => {}
            FetchPhase::Idle | FetchPhase::Answered { .. } => partitions.mark_dirty(),
        }
    }

    fn nodes_in_turn(&self) -> Vec<i32> {
        let mut ids: Vec<i32> = self.nodes.keys().copied().collect();
        let first = ids.partition_point(|&id| id <= self.asked_last);
        ids.rotate_left(first);
        ids
    }

    fn has_room(&self, cx: &ConsumerContext, id: i32) -> bool {
        let is_silent = |other: i32| {
            self.nodes
                .get(&other)
                .is_some_and(|node| node.is_overdue(cx))
        };
        self.budget.has_room(id, is_silent)
    }

    fn empty_request(&self, cx: &ConsumerContext, id: i32) -> FetchRequest {
        let options = &cx.options;
        // A partition that runs low must wait for the fetch of its idle neighbours to end. So that
        // is short beside the time for which its records have lasted.
        let held_back_since = self.nodes.get(&id).and_then(|node| node.held_back_since);
        let max_wait = held_back_since.map_or(Duration::MAX, |since| {
            ((cx.now() - since) / 4).max(SHORTEST_WAIT)
        });
        FetchRequest {
            max_wait_ms: max_wait.min(options.fetch_max_wait).as_millis() as i32,
            min_bytes: options.fetch_min_bytes as i32,
            max_bytes: self.budget.request_bytes() as i32,
            isolation_level: options.isolation as i8,
            rack_id: options.group.rack.clone().unwrap_or_default(),
            ..Default::default()
        }
    }

    fn send(&mut self, cx: &mut ConsumerContext, id: i32, request: FetchRequest) {
        self.budget.reserve(id);
        self.asked_last = id;
        let node = self.nodes.entry(id).or_default();
        node.phase = FetchPhase::InFlight { can_repeat: true };
        node.unanswered_since.get_or_insert(cx.now());
        cx.act(ConsumerAction::Fetch {
            node: id,
            request,
            uses_topic_ids: node.session.uses_topic_ids(),
        });
    }

    pub(super) fn handle_reply(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
        id: i32,
        reply: Result<FetchResponse>,
    ) {
        let Some(node) = self.nodes.get_mut(&id) else {
            return;
        };
        self.budget.release_reservation(id);
        if node.session_close != SessionClose::NotSent {
            node.phase = FetchPhase::Idle;
            return;
        }
        let can_repeat = matches!(node.phase, FetchPhase::InFlight { can_repeat: true });
        let served = reply.and_then(|reply| {
            response::handle_reply(
                cx,
                partitions,
                &mut node.session,
                &mut self.budget,
                id,
                reply,
            )
        });
        match served {
            Ok(served) => {
                if let Some(&first) = served.first()
                    && let Some(partition) = partitions.get(&node.session.partitions()[first].0)
                {
                    self.recent_batch_bytes = partition.buffer.largest_batch().unwrap_or(0);
                }
                node.phase = FetchPhase::Answered { served };
                node.retry = RetryState::default();
                node.unanswered_since = None;
            }
            Err(error) => {
                node.phase = FetchPhase::Answered { served: Vec::new() };
                partitions.edit_each(node.session.partitions(), |partition, asked| {
                    if partition.tag() == asked.tag {
                        partition.source.return_to_leader();
                    }
                });
                // A session's eviction is routine, unless the broker says so of a full request.
                if node.session.is_full() || !is_session_evicted(&error) {
                    cx.clock.back_off_after(&mut node.retry, &error);
                    self.budget.forget_reply_size(id);
                    cx.refresh_metadata();
                    cx.handle_failure(error);
                }
                node.session.restart();
            }
        }
        if !can_repeat
            || node.session.is_full()
            || self.repeat_until.is_none_or(|until| until <= cx.now())
        {
            partitions.mark_dirty();
        }
    }

    /// Ends each session, which would otherwise keep one of a broker's few places (KIP-227).
    pub(super) fn close_sessions(&mut self, cx: &mut ConsumerContext, latest: Instant) {
        let deadline = *self
            .close_sessions_by
            .get_or_insert(latest.min(cx.now() + CLOSE_SESSIONS_WITHIN));
        let mut is_waiting = false;
        for (&id, node) in &mut self.nodes {
            if node.session_close == SessionClose::NotSent && !node.is_overdue(cx) {
                if matches!(node.phase, FetchPhase::InFlight { .. }) && node.session.is_full() {
                    // The reply will name a new session.
                    is_waiting = true;
                } else if let Some(request) = node.session.close() {
                    node.session_close = SessionClose::InFlight;
                    cx.act(ConsumerAction::CloseFetchSession { node: id, request });
                }
            }
            if node.session_close == SessionClose::InFlight {
                is_waiting = true;
            }
        }
        self.has_closed_sessions = !is_waiting || cx.clock.poll_deadline(deadline);
    }

    pub(super) fn handle_session_closed(&mut self, id: i32) {
        self.nodes.entry(id).or_default().session_close = SessionClose::Done;
    }

    pub(super) fn has_closed_sessions(&self) -> bool {
        self.has_closed_sessions
    }

    pub(super) fn bytes_in_use(&self) -> usize {
        self.budget.bytes_in_use()
    }

    /// What keeps records from coming for a partition that could be fetched.
    pub(super) fn obstacle<'a>(
        &'a self,
        cx: &ConsumerContext,
        partition: &'a PartitionState,
    ) -> Option<ConsumerObstacle<'a>> {
        let id = partition.source.node()?;
        let node = self.nodes.get(&id)?;
        if node.is_overdue(cx) && !matches!(node.phase, FetchPhase::WaitingForBudget) {
            Some(ConsumerObstacle::Silence(id).unless_failure(node.retry.cause()))
        } else if partition.retry.failures() >= FAILURES_OF_A_STALL {
            Some(ConsumerObstacle::NothingNew(id).unless_failure(partition.retry.cause()))
        } else {
            None
        }
    }
}

impl FetchNode {
    fn is_overdue(&self, cx: &ConsumerContext) -> bool {
        self.unanswered_since
            .is_some_and(|since| cx.clock.is_overdue(since + cx.options.fetch_max_wait))
    }
}

/// The candidates by broker, and whether any partition has idle data. With acks on, `first_bytes`
/// is asked of a partition that has given no data yet.
fn find_candidates(
    cx: &mut ConsumerContext,
    partitions: &mut AssignedPartitions,
    first_bytes: usize,
) -> (BTreeMap<i32, FetchCandidates>, bool) {
    let mut by_node = BTreeMap::<i32, FetchCandidates>::new();
    let mut any_has_idle_data = false;
    for (name, partition) in partitions.edit_all() {
        if has_idle_data(partition) {
            any_has_idle_data = true;
        }
        partition
            .source
            .expire_preferred_replica(cx.now(), &cx.metadata);
        let Some(id) = partition.source.node() else {
            continue;
        };
        let candidates = by_node.entry(id).or_default();
        if !is_fetchable(partition) {
            continue;
        }
        if let Some(read_ahead) = &mut partition.read_ahead
            && !read_ahead.wants_fetch(&partition.buffer)
        {
            candidates.held_back_since = candidates.held_back_since.max(read_ahead.hold_back());
        } else if partition.is_busy() {
            candidates.in_flight += 1;
        } else if cx.clock.poll_retry(&partition.retry) {
            let mut max_bytes = cx.options.max_partition_fetch_bytes;
            if let Some(read_ahead) = &mut partition.read_ahead {
                max_bytes = read_ahead.ask(first_bytes, max_bytes);
            }
            let asked = SessionPartition {
                tag: partition.tag(),
                topic_id: partition.source.topic_id(),
                offset: partition.buffer.fetch_offset(),
                leader_epoch: partition.source.leader_epoch().unwrap_or(-1),
                max_bytes,
            };
            candidates.fetchable.push((name.clone(), asked));
        }
    }
    (by_node, any_has_idle_data)
}

fn is_fetchable(partition: &PartitionState) -> bool {
    partition.is_flowing()
        && partition.has_valid_position()
        && !partition.buffer.ends_in_fault()
        && partition.buffer.fetch_offset() < partition.end.stop_offset()
}

/// Data that nobody reads, such as a paused partition's. It is kept until another fetch needs its
/// room.
fn has_idle_data(partition: &PartitionState) -> bool {
    !partition.is_flowing() && !partition.buffer.is_empty()
}

fn discard_idle_data(partitions: &mut AssignedPartitions) {
    for (_, partition) in partitions.edit_all() {
        if has_idle_data(partition) {
            partition.discard_unread();
        }
    }
}

fn is_session_evicted(error: &Error) -> bool {
    matches!(
        error.code(),
        Some(ErrorCode::FETCH_SESSION_ID_NOT_FOUND | ErrorCode::INVALID_FETCH_SESSION_EPOCH)
    )
}
