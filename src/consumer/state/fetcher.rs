//! Keeps a fetch on its way to each broker while the memory budget allows, and queues what comes back.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use super::{
    context::{Action, Context, Retry},
    partitions::{Partition, Partitions, Start},
    reader::Chunk,
    session::{Session, Wanted},
    stalls::{OVERDUE_AFTER, Obstacle},
};
use crate::{
    error::{Error, ErrorCode, ErrorKind, Recovery, Result},
    protocol::messages::{FetchRequest, FetchResponse, fetch_response::PartitionData},
    types::{IsolationLevel, TopicPartition},
};

/// One reply for the application to work through, and one behind it.
const REPLIES_PER_BROKER: usize = 2;

/// Every chunk of a reply holds this, since any one of them keeps the reply's whole buffer alive.
pub(super) type Lease = Arc<()>;

/// While fetches only repeat, a walk still comes this often, to refresh the gauges and end followers' leases.
const WALK_EVERY: Duration = Duration::from_secs(1);

/// A broker evicts an unused session in the end, so closing one is not worth a long wait.
const CLOSE_SESSIONS_WITHIN: Duration = Duration::from_secs(1);

/// A partition that has failed this often in a row is not just in the middle of a change of leaders.
const FAILURES_OF_A_STALL: u32 = 3;

#[derive(Default)]
pub(super) struct Fetcher {
    brokers: BTreeMap<i32, Broker>,
    /// The broker that was asked last. When the budget is short, the next one goes first.
    asked_last: i32,
    max_bytes: usize,
    repeat_until: Option<Instant>,
    close_sessions_by: Option<Instant>,
    has_closed_sessions: bool,
}

#[derive(Default)]
struct Broker {
    session: Session,
    phase: Phase,
    /// Replies that are not all handed out, with their sizes.
    buffered: Vec<(Weak<()>, usize)>,
    last_reply_bytes: usize,
    retry: Retry,
    /// When the first fetch since the last good reply was sent.
    unanswered_since: Option<Instant>,
    session_end: SessionEnd,
}

#[derive(Default, PartialEq)]
enum SessionEnd {
    #[default]
    NotAsked,
    Asked,
    Done,
}

#[derive(Default)]
enum Phase {
    #[default]
    Idle,
    WaitsForRoom,
    /// `reserved` bytes are set aside for the reply. It `can_repeat` while a walk would choose the same partitions.
    Asked {
        reserved: usize,
        can_repeat: bool,
    },
    /// The partitions stay busy until the fetch is repeated or a walk frees them. `served` indexes those that gave data.
    Answered {
        served: Vec<usize>,
    },
}

impl Fetcher {
    /// Fetches again where nothing but offsets has changed, at a cost that does not grow with the partitions held.
    pub(super) fn repeat(&mut self, cx: &mut Context, partitions: &mut Partitions) {
        for node in self.turns() {
            let waits = matches!(
                self.brokers[&node].phase,
                Phase::WaitsForRoom | Phase::Answered { .. }
            );
            if !waits || !self.has_room(cx, node) {
                continue;
            }
            let (request, broker) = (
                self.empty_request(cx),
                self.brokers.entry(node).or_default(),
            );
            let Phase::Answered { served } = std::mem::take(&mut broker.phase) else {
                return partitions.disturb();
            };
            let offset_of = |name: &TopicPartition| {
                partitions.get(name).map(|partition| partition.fetch_offset)
            };
            let request = broker.session.repeat(
                served,
                offset_of,
                cx.options.max_partition_fetch_bytes,
                request,
            );
            self.send(cx, node, request);
        }
    }

    /// Starts a walk, which decides afresh about every partition that is not in a request on its way.
    pub(super) fn free_answered(&mut self, partitions: &mut Partitions) {
        for broker in self
            .brokers
            .values_mut()
            .filter(|broker| broker.reserved().is_none())
        {
            if let Phase::Answered { .. } = std::mem::take(&mut broker.phase) {
                partitions.each_of(&broker.session.asked, |it, wanted| {
                    it.busy &= it.tag != wanted.tag
                });
            }
        }
    }

    pub(super) fn step(&mut self, cx: &mut Context, partitions: &mut Partitions) {
        let is_stalled =
            |partition: &Partition| !partition.is_flowing() && !partition.chunks.is_empty();
        // For each source: how many of its partitions are rightly being fetched, and those that could be.
        let (mut sources, mut any_stalled) = (BTreeMap::<i32, (usize, Vec<_>)>::new(), false);
        for (name, partition) in partitions.iter_mut() {
            any_stalled |= is_stalled(partition);
            let Some(node) = source(cx, partition) else {
                continue;
            };
            let (under_way, wanted) = sources.entry(node).or_default();
            if is_fetchable(partition) && partition.busy {
                *under_way += 1;
            } else if is_fetchable(partition) && partition.retry.is_due(cx) {
                let Partition {
                    tag,
                    topic_id,
                    fetch_offset: offset,
                    leader_epoch,
                    ..
                } = *partition;
                wanted.push((
                    name.clone(),
                    Wanted {
                        tag,
                        topic_id,
                        offset,
                        leader_epoch: leader_epoch.unwrap_or(-1),
                    },
                ));
            }
        }
        // Half of the budget for the replies being read and half for those behind them, but no more than a quarter each.
        let share = cx.options.fetch_buffer_bytes / (REPLIES_PER_BROKER * sources.len().max(2));
        self.max_bytes = share
            .min(cx.options.fetch_max_bytes)
            .max(cx.options.fetch_min_bytes);
        // Only a walk can drop what stalled partitions hold.
        self.repeat_until = (!any_stalled).then(|| cx.now + WALK_EVERY);

        sources
            .keys()
            .for_each(|&node| _ = self.brokers.entry(node).or_default());
        for node in self.turns() {
            let (under_way, wanted) = sources.remove(&node).unwrap_or_default();
            let broker = self.brokers.entry(node).or_default();
            if let Phase::Asked { can_repeat, .. } = &mut broker.phase {
                *can_repeat &= wanted.is_empty() && under_way == broker.session.asked.len();
                continue;
            }
            if wanted.is_empty() {
                broker.unanswered_since = None;
                continue;
            }
            if !broker.retry.is_due(cx) {
                continue;
            }
            broker.phase = Phase::WaitsForRoom;
            if !self.has_room(cx, node) && std::mem::take(&mut any_stalled) {
                // Nobody is reading these, and they must not keep the others from being fetched.
                partitions
                    .iter_mut()
                    .filter(|(_, it)| is_stalled(it))
                    .for_each(|(_, it)| it.discard_fetched());
            }
            if self.has_room(cx, node) {
                partitions.each_of(&wanted, |partition, _| partition.busy = true);
                let (request, broker) = (
                    self.empty_request(cx),
                    self.brokers.entry(node).or_default(),
                );
                let request =
                    broker
                        .session
                        .request(wanted, cx.options.max_partition_fetch_bytes, request);
                self.send(cx, node, request);
            }
        }
    }

    fn turns(&self) -> Vec<i32> {
        let mut nodes = Vec::from_iter(self.brokers.keys().copied());
        let first = nodes.partition_point(|&node| node <= self.asked_last);
        nodes.rotate_left(first);
        nodes
    }

    fn has_room(&self, cx: &Context, node: i32) -> bool {
        // A broker that has fallen silent after a large batch must not keep the room of another such batch.
        let overdue = self.brokers.values().filter(|broker| broker.is_overdue(cx));
        let excess: usize = overdue
            .filter_map(Broker::reserved)
            .map(|it| it.saturating_sub(self.max_bytes))
            .sum();
        let in_use = self.bytes_in_use() - excess;
        let nothing_to_read = self
            .brokers
            .values()
            .all(|broker| broker.buffered_replies().next().is_none());
        let broker = &self.brokers[&node];
        // A batch larger than the whole budget must still get through, though only one at a time.
        let fits = in_use + broker.expected_bytes(self.max_bytes) <= cx.options.fetch_buffer_bytes
            || (nothing_to_read && in_use < cx.options.fetch_buffer_bytes);
        fits && broker.buffered_replies().count() < REPLIES_PER_BROKER
    }

    fn empty_request(&self, cx: &Context) -> FetchRequest {
        FetchRequest {
            max_wait_ms: cx.options.fetch_max_wait.as_millis() as i32,
            min_bytes: cx.options.fetch_min_bytes as i32,
            max_bytes: self.max_bytes as i32,
            isolation_level: cx.options.isolation as i8,
            rack_id: cx.options.rack.clone().unwrap_or_default(),
            ..Default::default()
        }
    }

    fn send(&mut self, cx: &mut Context, node: i32, request: FetchRequest) {
        let broker = self.brokers.entry(node).or_default();
        broker.phase = Phase::Asked {
            reserved: broker.expected_bytes(self.max_bytes),
            can_repeat: true,
        };
        broker.unanswered_since.get_or_insert(cx.now);
        self.asked_last = node;
        cx.act(Action::Fetch {
            node,
            request,
            by_id: broker.session.is_by_id(),
        });
    }

    /// What keeps records from coming for a partition that could be fetched.
    pub(super) fn obstacle<'a>(
        &'a self,
        cx: &Context,
        partition: &'a Partition,
    ) -> Option<Obstacle<'a>> {
        let node = partition
            .follower
            .map(|(node, _)| node)
            .or(partition.leader)?;
        let broker = self.brokers.get(&node)?;
        if broker.is_overdue(cx) && !matches!(broker.phase, Phase::WaitsForRoom) {
            return Some(
                broker
                    .retry
                    .cause()
                    .map_or(Obstacle::Silence(node), Obstacle::Failure),
            );
        }
        let is_failing = partition.retry.failures() >= FAILURES_OF_A_STALL;
        is_failing.then(|| {
            partition
                .retry
                .cause()
                .map_or(Obstacle::NothingNew(node), Obstacle::Failure)
        })
    }

    /// Ends each session (KIP-227), which would otherwise take up one of a broker's few places.
    pub(super) fn close_sessions(&mut self, cx: &mut Context, latest: Instant) {
        let deadline = *self
            .close_sessions_by
            .get_or_insert(latest.min(cx.now + CLOSE_SESSIONS_WITHIN));
        let mut waits = false;
        for (&node, broker) in &mut self.brokers {
            if broker.session_end == SessionEnd::NotAsked && !broker.is_overdue(cx) {
                if broker.reserved().is_some() && broker.session.is_full() {
                    // The reply will name a new session.
                    waits = true;
                } else if let Some(request) = broker.session.close() {
                    broker.session_end = SessionEnd::Asked;
                    cx.act(Action::CloseSession { node, request });
                }
            }
            waits |= broker.session_end == SessionEnd::Asked;
        }
        self.has_closed_sessions = !waits || cx.due(deadline);
    }

    pub(super) fn session_closed(&mut self, node: i32) {
        self.brokers.entry(node).or_default().session_end = SessionEnd::Done;
    }

    pub(super) fn has_closed_sessions(&self) -> bool {
        self.has_closed_sessions
    }

    pub(super) fn bytes_in_use(&self) -> usize {
        self.brokers
            .values()
            .flat_map(|broker| broker.buffered_replies().chain(broker.reserved()))
            .sum()
    }

    pub(super) fn handle(
        &mut self,
        cx: &mut Context,
        partitions: &mut Partitions,
        node: i32,
        reply: Result<FetchResponse>,
    ) {
        let Some(broker) = self.brokers.get_mut(&node) else {
            return;
        };
        if broker.session_end != SessionEnd::NotAsked {
            broker.phase = Phase::Idle;
            return;
        }
        let can_repeat = matches!(
            broker.phase,
            Phase::Asked {
                can_repeat: true,
                ..
            }
        );
        let mut served = Vec::new();
        let reply = reply.and_then(|reply| {
            reply
                .error_code
                .check(format_args!("cannot fetch from broker {node}"))?;
            broker.take_in(cx, partitions, node, reply, &mut served)
        });
        broker.phase = Phase::Answered { served };
        match reply {
            Ok(()) => {
                broker.retry = Retry::default();
                broker.unanswered_since = None;
            }
            Err(error) => {
                partitions.each_of(&broker.session.asked, |it, wanted| {
                    _ = it.follower.take_if(|_| it.tag == wanted.tag)
                });
                // That the broker has evicted a session is routine, unless it says so of a full request.
                let evicted = [
                    ErrorCode::FETCH_SESSION_ID_NOT_FOUND,
                    ErrorCode::INVALID_FETCH_SESSION_EPOCH,
                ];
                if broker.session.is_full()
                    || !error.code().is_some_and(|code| evicted.contains(&code))
                {
                    broker.retry.fail(cx, &error);
                    broker.last_reply_bytes = 0;
                    cx.needs_metadata = true;
                    cx.failed(error);
                }
                broker.session.restart();
            }
        }
        if !can_repeat
            || broker.session.is_full()
            || self.repeat_until.is_none_or(|until| until <= cx.now)
        {
            partitions.disturb();
        }
    }
}

impl Broker {
    fn is_overdue(&self, cx: &Context) -> bool {
        self.unanswered_since
            .is_some_and(|since| since + cx.options.fetch_max_wait + OVERDUE_AFTER <= cx.now)
    }

    fn reserved(&self) -> Option<usize> {
        if let Phase::Asked { reserved, .. } = self.phase {
            Some(reserved)
        } else {
            None
        }
    }

    fn buffered_replies(&self) -> impl Iterator<Item = usize> {
        self.buffered
            .iter()
            .filter(|(lease, _)| lease.strong_count() > 0)
            .map(|&(_, bytes)| bytes)
    }

    /// A broker passes the limit for a large first batch, and the last reply shows whether it has those.
    fn expected_bytes(&self, max_bytes: usize) -> usize {
        max_bytes.max(self.last_reply_bytes)
    }

    fn take_in(
        &mut self,
        cx: &mut Context,
        partitions: &mut Partitions,
        node: i32,
        reply: FetchResponse,
        served: &mut Vec<usize>,
    ) -> Result<()> {
        let asked = &self.session.asked;
        let (lease, mut bytes, mut seen) = (Lease::default(), 0, vec![false; asked.len()]);
        let throttled_to_nothing = reply.responses.is_empty() && reply.throttle_time_ms > 0;
        let (mut served_last, mut hints) = (None, Vec::new());
        for topic in reply.responses {
            let by_id = self
                .session
                .topics
                .get(&topic.topic_id)
                .filter(|_| topic.topic.is_empty());
            let topic_name = by_id.map_or_else(|| topic.topic.into(), Clone::clone);
            for data in topic.partitions {
                let name = TopicPartition::new(topic_name.clone(), data.partition_index);
                let size = data.records.as_ref().map_or(0, |records| records.len());
                bytes += size;
                let index = asked.binary_search_by(|(asked, _)| asked.cmp(&name)).ok();
                let Some(index) = index.filter(|&index| !std::mem::replace(&mut seen[index], true))
                else {
                    continue;
                };
                let Some(partition) = partitions
                    .progress_mut(&name)
                    .filter(|it| it.tag == asked[index].1.tag)
                else {
                    continue;
                };
                if data.current_leader.leader_id >= 0 {
                    hints.push((
                        name.clone(),
                        data.current_leader.leader_id,
                        data.current_leader.leader_epoch,
                    ));
                }
                let stays = data.error_code == ErrorCode::NONE && data.preferred_read_replica < 0;
                take_partition(cx, &name, partition, node, data, &lease);
                if !(stays && is_fetchable(partition) && partition.retry.is_due(cx)) {
                    partitions.disturb();
                }
                if size > 0 {
                    served.push(index);
                    served_last = Some(name.clone());
                    partitions.line_up(name, false);
                }
            }
        }
        if !hints.is_empty() {
            cx.act(Action::Hints {
                endpoints: reply.node_endpoints,
                hints,
            });
        }
        let left_out = seen
            .iter()
            .position(|seen| !seen)
            .filter(|_| self.session.is_full())
            .map(|at| asked[at].0.clone());
        self.session.served_last = served_last.or(self.session.served_last.take());
        self.buffered.retain(|(lease, _)| lease.strong_count() > 0);
        self.buffered.push((Arc::downgrade(&lease), bytes));
        self.last_reply_bytes = bytes;
        match left_out {
            Some(_) if throttled_to_nothing => self.session.restart(),
            Some(name) => {
                let fault =
                    format_args!("the reply of broker {node} to a full fetch leaves {name} out");
                return Err(Error::new(ErrorKind::Protocol, fault)
                    .with_broker(node)
                    .with_partition(&name));
            }
            None => self.session.answered(reply.session_id),
        }
        Ok(())
    }
}

/// The broker to read the partition from.
fn source(cx: &Context, partition: &mut Partition) -> Option<i32> {
    partition
        .follower
        .take_if(|(node, until)| *until <= cx.now || !cx.metadata.brokers.contains_key(node));
    partition
        .follower
        .map(|(node, _)| node)
        .or(partition.leader)
}

fn is_fetchable(partition: &Partition) -> bool {
    let ends_in_fault = partition.chunks.back().is_some_and(Chunk::ends_in_fault);
    partition.is_flowing() && partition.is_located() && !ends_in_fault
}

fn take_partition(
    cx: &mut Context,
    name: &TopicPartition,
    partition: &mut Partition,
    node: i32,
    data: PartitionData,
    lease: &Lease,
) {
    let offset = partition.fetch_offset;
    let from_follower = partition.leader != Some(node);
    let code = data.error_code;
    let refusal = || {
        let error = Error::from_code(
            code,
            format_args!("cannot fetch offset {offset} of {name} from broker {node}"),
        );
        error
            .with_broker(node)
            .with_partition(name)
            .with_offset(offset)
    };
    match code {
        ErrorCode::NONE => {
            // These records are in the present leader's log, whatever epoch they were written in.
            partition.validated_in = partition.leader_epoch;
            partition.is_sought = false;
            let committed_only = cx.options.isolation == IsolationLevel::ReadCommitted;
            let end = if committed_only {
                data.last_stable_offset
            } else {
                data.high_watermark
            };
            partition.end = (end >= 0).then_some(end).or(partition.end);
            let replica = data.preferred_read_replica;
            if replica >= 0 && replica != node {
                partition.follower = Some((replica, cx.now + cx.options.follower_lease));
            }
            let aborted = data
                .aborted_transactions
                .filter(|_| committed_only)
                .unwrap_or_default();
            let log = data.records.unwrap_or_default();
            // A broker that answers at once, and yet gives nothing new, must not be asked in a tight loop.
            let in_vain =
                !log.is_empty() || (replica >= 0 && !cx.metadata.brokers.contains_key(&replica));
            match Chunk::new(log, aborted, &mut partition.fetch_offset, lease) {
                Some(chunk) => partition.chunks.push_back(chunk),
                None if in_vain => {
                    cx.needs_metadata = true;
                    return partition.retry.back_off(cx);
                }
                None => {}
            }
            partition.retry = Retry::default();
        }
        // Only the present leader's word counts, and only once the records before the fault are handed out.
        ErrorCode::OFFSET_OUT_OF_RANGE | ErrorCode::CORRUPT_MESSAGE
            if from_follower || !partition.chunks.is_empty() =>
        {
            partition.follower = None;
            partition.retry.back_off(cx);
        }
        ErrorCode::OFFSET_OUT_OF_RANGE if partition.is_ahead_of_metadata() => {
            partition.retry.back_off(cx)
        }
        ErrorCode::OFFSET_OUT_OF_RANGE => partition.jump(Start::Reset {
            from: Some(offset),
            recreated: false,
        }),
        // The code is retriable for a producer, whose bytes may have been damaged on the way. Here it is the log.
        ErrorCode::CORRUPT_MESSAGE => {
            let error = refusal()
                .with_kind(ErrorKind::Corrupt)
                .with_recovery(Recovery::GiveUp);
            cx.errors.push_back(partition.halt(
                name,
                error.advice("The partition is paused until you seek or resume"),
            ));
        }
        _ => {
            let error = refusal();
            partition.follower = None;
            partition.retry.fail(cx, &error);
            // A leader that is cut off from its cluster fails without knowing that it has been replaced.
            cx.needs_metadata = true;
            cx.failed(error);
        }
    }
}
