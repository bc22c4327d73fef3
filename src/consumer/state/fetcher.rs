//! Keeps a fetch on its way to each broker while the memory budget allows, and queues what comes back.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
};

use super::{
    context::{Action, Context, Retry},
    partitions::{Partition, Partitions, Start},
    reader::Chunk,
    session::{Session, Wanted},
};
use crate::{
    error::{Error, ErrorCode, ErrorKind, Result},
    protocol::messages::{FetchRequest, FetchResponse, fetch_response::PartitionData},
    types::{IsolationLevel, TopicPartition},
};

/// One reply for the application to work through, and one behind it.
const REPLIES_PER_BROKER: usize = 2;

/// Every chunk of a reply holds this, since any one of them keeps the reply's whole buffer alive.
pub(super) type Lease = Arc<()>;

#[derive(Default)]
pub(super) struct Fetcher {
    brokers: BTreeMap<i32, Broker>,
    /// The broker that was asked last. When the budget is short, the next one goes first.
    asked_last: i32,
}

#[derive(Default)]
struct Broker {
    session: Session,
    /// The bytes set aside for the fetch in flight.
    reserved: Option<usize>,
    /// Replies that are not all handed out, with their sizes.
    buffered: Vec<(Weak<()>, usize)>,
    last_reply_bytes: usize,
    retry: Retry,
}

impl Fetcher {
    pub(super) fn step(&mut self, cx: &mut Context, partitions: &mut Partitions) {
        let mut sources = BTreeSet::new();
        let mut wanted = BTreeMap::<i32, Vec<_>>::new();
        for (name, partition) in partitions.iter_mut() {
            let Some(node) = source(cx, partition) else { continue };
            sources.insert(node);
            let idle = self.brokers.get(&node).is_none_or(|broker| broker.reserved.is_none());
            if idle && is_fetchable(partition) && partition.retry.is_due(cx) {
                let Partition { tag, topic_id, fetch_offset: offset, leader_epoch, .. } = *partition;
                let entry = Wanted { tag, topic_id, offset, leader_epoch: leader_epoch.unwrap_or(-1) };
                wanted.entry(node).or_default().push((name.clone(), entry));
            }
        }
        // Half of the budget for the replies being read and half for those behind them, but no more than a quarter each.
        let share = cx.options.fetch_buffer_bytes / (REPLIES_PER_BROKER * sources.len().max(2));
        let max_bytes = share.min(cx.options.fetch_max_bytes).max(cx.options.fetch_min_bytes);

        let later = wanted.split_off(&self.asked_last.saturating_add(1));
        let mut unpinned = false;
        for (node, wanted) in later.into_iter().chain(wanted) {
            if !self.brokers.entry(node).or_default().retry.is_due(cx) {
                continue;
            }
            if !self.has_room(cx, node, max_bytes) && !std::mem::replace(&mut unpinned, true) {
                // Nobody is reading these, and they must not keep the others from being fetched.
                let stalled = partitions.iter_mut().filter(|(_, it)| !it.is_flowing() && !it.chunks.is_empty());
                stalled.for_each(|(_, partition)| partition.discard_fetched());
            }
            if self.has_room(cx, node, max_bytes) {
                partitions.each_of(&wanted, |partition, _| partition.busy = true);
                self.send(cx, node, wanted, max_bytes);
            }
        }
    }

    fn has_room(&mut self, cx: &Context, node: i32, max_bytes: usize) -> bool {
        let in_use = self.bytes_in_use();
        let nothing_to_read = self.brokers.values().all(|broker| broker.buffered_replies().next().is_none());
        let broker = self.brokers.entry(node).or_default();
        // A batch larger than the whole budget must still get through, though only one at a time.
        let fits = in_use + broker.expected_bytes(max_bytes) <= cx.options.fetch_buffer_bytes
            || (nothing_to_read && in_use < cx.options.fetch_buffer_bytes);
        fits && broker.buffered_replies().count() < REPLIES_PER_BROKER
    }

    fn send(&mut self, cx: &mut Context, node: i32, wanted: Vec<(TopicPartition, Wanted)>, max_bytes: usize) {
        let (options, broker) = (&cx.options, self.brokers.entry(node).or_default());
        let request = FetchRequest {
            max_wait_ms: options.fetch_max_wait.as_millis() as i32,
            min_bytes: options.fetch_min_bytes as i32,
            max_bytes: max_bytes as i32,
            isolation_level: options.isolation as i8,
            rack_id: options.rack.clone().unwrap_or_default(),
            ..Default::default()
        };
        let request = broker.session.request(wanted, options.max_partition_fetch_bytes as i32, request);
        broker.reserved = Some(broker.expected_bytes(max_bytes));
        self.asked_last = node;
        let by_id = broker.session.asked.iter().all(|(_, wanted)| !wanted.topic_id.is_zero());
        cx.act(Action::Fetch { node, request, by_id });
    }

    pub(super) fn bytes_in_use(&self) -> usize {
        self.brokers.values().flat_map(|broker| broker.buffered_replies().chain(broker.reserved)).sum()
    }

    pub(super) fn handle(
        &mut self,
        cx: &mut Context,
        partitions: &mut Partitions,
        node: i32,
        reply: Result<FetchResponse>,
    ) {
        let Some(broker) = self.brokers.get_mut(&node) else { return };
        broker.reserved = None;
        let reply = reply.and_then(|reply| {
            reply.error_code.check(format_args!("cannot fetch from broker {node}"))?;
            broker.take_in(cx, partitions, node, reply)
        });
        partitions.each_of(&broker.session.asked, |partition, wanted| {
            if partition.tag == wanted.tag {
                partition.busy = false;
                partition.follower.take_if(|_| reply.is_err());
            }
        });
        match reply {
            Ok(()) => broker.retry = Retry::default(),
            Err(error) => {
                // That the broker has evicted a session is routine, unless it says so of a full request.
                let evicted = [ErrorCode::FETCH_SESSION_ID_NOT_FOUND, ErrorCode::INVALID_FETCH_SESSION_EPOCH];
                if broker.session.is_full() || !error.code().is_some_and(|code| evicted.contains(&code)) {
                    broker.retry.back_off(cx);
                    cx.needs_metadata = true;
                    cx.failed(error);
                }
                broker.session.restart();
            }
        }
    }
}

impl Broker {
    fn buffered_replies(&self) -> impl Iterator<Item = usize> {
        self.buffered.iter().filter(|(lease, _)| lease.strong_count() > 0).map(|&(_, bytes)| bytes)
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
    ) -> Result<()> {
        let asked = &self.session.asked;
        let topics = asked.chunk_by(|(_, a), (_, b)| a.topic_id == b.topic_id);
        let names: BTreeMap<_, _> = topics.map(|run| (run[0].1.topic_id, &run[0].0.topic)).collect();
        let (lease, mut bytes, mut seen) = (Lease::default(), 0, vec![false; asked.len()]);
        let throttled_to_nothing = reply.responses.is_empty() && reply.throttle_time_ms > 0;
        let (mut served_last, mut hints) = (None, Vec::new());
        for topic in reply.responses {
            let by_id = names.get(&topic.topic_id).filter(|_| topic.topic.is_empty());
            let topic_name = by_id.map_or_else(|| topic.topic.into(), |&name| name.clone());
            for data in topic.partitions {
                let name = TopicPartition::new(topic_name.clone(), data.partition_index);
                let size = data.records.as_ref().map_or(0, |records| records.len());
                bytes += size;
                let index = asked.binary_search_by(|(asked, _)| asked.cmp(&name)).ok();
                let Some(index) = index.filter(|&index| !std::mem::replace(&mut seen[index], true)) else { continue };
                let Some(partition) = partitions.answered(&name, asked[index].1.tag) else { continue };
                if data.current_leader.leader_id >= 0 {
                    hints.push((name.clone(), data.current_leader.leader_id, data.current_leader.leader_epoch));
                }
                take_partition(cx, &name, partition, node, data, &lease);
                if size > 0 {
                    served_last = Some(name.clone());
                    partitions.line_up(name, false);
                }
            }
        }
        if !hints.is_empty() {
            cx.act(Action::Hints { endpoints: reply.node_endpoints, hints });
        }
        let left_out =
            seen.iter().position(|seen| !seen).filter(|_| self.session.is_full()).map(|at| asked[at].0.clone());
        self.session.served_last = served_last.or(self.session.served_last.take());
        self.buffered.retain(|(lease, _)| lease.strong_count() > 0);
        self.buffered.push((Arc::downgrade(&lease), bytes));
        self.last_reply_bytes = bytes;
        match left_out {
            Some(_) if throttled_to_nothing => self.session.restart(),
            Some(name) => {
                let fault = format_args!("the reply of broker {node} to a full fetch leaves {name} out");
                return Err(Error::new(ErrorKind::Protocol, fault).with_broker(node).with_partition(&name));
            }
            None => self.session.answered(reply.session_id),
        }
        Ok(())
    }
}

/// The broker to read the partition from.
fn source(cx: &Context, partition: &mut Partition) -> Option<i32> {
    partition.follower.take_if(|(node, until)| *until <= cx.now || !cx.metadata.brokers.contains_key(node));
    partition.follower.map(|(node, _)| node).or(partition.leader)
}

fn is_fetchable(partition: &Partition) -> bool {
    let ends_in_fault = partition.chunks.back().is_some_and(Chunk::ends_in_fault);
    let located = partition.position().is_some() && !partition.needs_validation();
    partition.is_flowing() && located && !partition.busy && !ends_in_fault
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
    match data.error_code {
        ErrorCode::NONE => {
            // These records are in the present leader's log, whatever epoch they were written in.
            partition.validated_in = partition.leader_epoch;
            let committed_only = cx.options.isolation == IsolationLevel::ReadCommitted;
            let end = if committed_only { data.last_stable_offset } else { data.high_watermark };
            partition.end = (end >= 0).then_some(end).or(partition.end);
            let replica = data.preferred_read_replica;
            if replica >= 0 && replica != node {
                partition.follower = Some((replica, cx.now + cx.options.follower_lease));
            }
            let aborted = data.aborted_transactions.filter(|_| committed_only).unwrap_or_default();
            let log = data.records.unwrap_or_default();
            // A broker that answers at once, and yet gives nothing new, must not be asked in a tight loop.
            let in_vain = !log.is_empty() || (replica >= 0 && !cx.metadata.brokers.contains_key(&replica));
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
        // Only the leader's word counts, and only once the records before the gap are handed out.
        ErrorCode::OFFSET_OUT_OF_RANGE if from_follower || !partition.chunks.is_empty() => {
            partition.follower = None;
            partition.retry.back_off(cx);
        }
        ErrorCode::OFFSET_OUT_OF_RANGE => partition.jump(Start::Reset { from: Some(offset), recreated: false }),
        code => {
            partition.follower = None;
            partition.retry.back_off(cx);
            let error =
                Error::from_code(code, format_args!("cannot fetch offset {offset} of {name} from broker {node}"));
            cx.failed(error.with_broker(node).with_partition(name).with_offset(offset));
        }
    }
}
