//! What the sender knows of one leader: its connection's state, the batches offered to it, and its
//! Produce requests in flight.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    mem,
    ops::RangeInclusive,
    time::Instant,
};

use super::{SenderAction, queue::PartitionQueue, ready_set::ReadySet};
use crate::{
    error::Error,
    network::{Metadata, SendOptions},
    producer::{
        accumulator::BufferPressure,
        batch::{BatchId, PartitionSlot},
        identity::ProducerIdentity,
        options::ProducerOptions,
    },
    protocol::{
        Uuid,
        messages::{
            ProduceRequest,
            produce_request::{PartitionProduceData, TopicProduceData},
        },
    },
    types::TopicPartition,
};

/// Later versions of Produce name a topic by its id (KIP-516).
pub(super) const LAST_VERSION_WITH_NAMES: i16 = 12;

pub(super) struct LeaderNode {
    id: i32,
    link: LeaderLink,
    /// Why the last attempt to connect failed.
    pub(super) connect_failure: Option<Error>,
    /// The batches of each request in flight, the oldest first. Responses come in this order.
    requests: VecDeque<Vec<InFlightBatch>>,
    pub(super) throttled_until: Option<Instant>,
    /// Since when the broker has owed a connection or a response, without giving any.
    pub(super) silent_since: Option<Instant>,
    /// Its last response said REQUEST_TIMED_OUT.
    pub(super) is_timing_out: bool,
    /// What the queues have offered: batches that could go now, and open ones that could if sealed.
    ready: BTreeSet<(BatchId, PartitionSlot)>,
    lingering: BTreeSet<(Instant, BatchId, PartitionSlot)>,
}

#[derive(PartialEq)]
enum LeaderLink {
    Disconnected,
    Connecting,
    Connected,
}

/// The next batch of a queue that waits for nothing but its turn.
#[derive(Clone, Copy)]
pub(super) enum ReadyBatch {
    Sealed(BatchId),
    /// With the end of its `linger.ms`.
    Open(Instant, BatchId),
}

pub(super) struct InFlightBatch {
    pub(super) slot: PartitionSlot,
    pub(super) id: BatchId,
    pub(super) partition: TopicPartition,
    pub(super) topic_id: Uuid,
}

/// What building a Produce request takes, beside the queues.
pub(super) struct ProduceContext<'a> {
    pub(super) options: &'a ProducerOptions,
    pub(super) metadata: &'a Metadata,
    pub(super) identity: ProducerIdentity,
    pub(super) versions: RangeInclusive<i16>,
    pub(super) now: Instant,
    pub(super) wall_clock_ms: i64,
}

impl LeaderNode {
    pub(super) fn new(id: i32) -> Self {
        Self {
            id,
            link: LeaderLink::Disconnected,
            connect_failure: None,
            requests: VecDeque::new(),
            throttled_until: None,
            silent_since: None,
            is_timing_out: false,
            ready: BTreeSet::new(),
            lingering: BTreeSet::new(),
        }
    }

    pub(super) fn is_connected(&self) -> bool {
        self.link == LeaderLink::Connected
    }

    /// Returns whether a connection must be asked for, as none is under way.
    pub(super) fn start_connecting(&mut self, now: Instant) -> bool {
        if self.link != LeaderLink::Disconnected {
            return false;
        }
        self.link = LeaderLink::Connecting;
        self.silent_since = Some(now);
        true
    }

    pub(super) fn connected(&mut self) {
        self.link = LeaderLink::Connected;
        self.connect_failure = None;
        self.silent_since = None;
    }

    pub(super) fn connect_failed(&mut self, error: Error) {
        self.link = LeaderLink::Disconnected;
        self.connect_failure = Some(error);
        self.silent_since = None;
    }

    pub(super) fn disconnected(&mut self) {
        self.link = LeaderLink::Disconnected;
        self.throttled_until = None;
    }

    /// A failure to connect that another attempt would meet again, such as a refused login.
    pub(super) fn permanent_failure(&self) -> Option<&Error> {
        self.connect_failure
            .as_ref()
            .filter(|failure| !failure.is_retriable())
    }

    pub(super) fn offer(&mut self, slot: PartitionSlot, offer: ReadyBatch) {
        match offer {
            ReadyBatch::Sealed(id) => self.ready.insert((id, slot)),
            ReadyBatch::Open(until, id) => self.lingering.insert((until, id, slot)),
        };
    }

    pub(super) fn withdraw(&mut self, slot: PartitionSlot, offer: ReadyBatch) {
        match offer {
            ReadyBatch::Sealed(id) => self.ready.remove(&(id, slot)),
            ReadyBatch::Open(until, id) => self.lingering.remove(&(until, id, slot)),
        };
    }

    /// Adds every open batch to `to_seal` once one of them is due, since its request can take the
    /// others along. Otherwise returns when to look again, unless that takes a response.
    pub(super) fn end_lingering(
        &mut self,
        to_seal: &mut Vec<(PartitionSlot, BatchId)>,
        options: &ProducerOptions,
        pressure: BufferPressure,
        now: Instant,
    ) -> Option<Instant> {
        let Some(&(linger_until, oldest, _)) = self.lingering.first() else {
            return self.throttled_until;
        };
        // A batch stays open until it can go, so that a busy broker gets fuller ones.
        if self.requests.len() >= options.max_in_flight {
            return None;
        }
        // Over many partitions, small batches in flight would take the very room that the next ones
        // need to grow. So under pressure, open batches wait for the older ones.
        if pressure >= BufferPressure::High && self.has_batch_older_than(oldest) {
            return None;
        }
        let may_linger = !options.lingers_only_while_busy || !self.requests.is_empty();
        if may_linger && now < linger_until && pressure < BufferPressure::Full {
            return Some(linger_until);
        }
        for (_, id, slot) in mem::take(&mut self.lingering) {
            to_seal.push((slot, id));
        }
        None
    }

    fn has_batch_older_than(&self, id: BatchId) -> bool {
        let mut oldest_in_flight = self.requests.iter().filter_map(|batches| batches.first());
        oldest_in_flight.any(|batch| batch.id < id)
            || self.ready.first().is_some_and(|&(ready, _)| ready < id)
    }

    pub(super) fn can_send(&self, options: &ProducerOptions) -> bool {
        self.is_connected() && !self.ready.is_empty() && self.requests.len() < options.max_in_flight
    }

    /// Puts the oldest of the ready batches in flight, up to `max.request.size`, and returns their
    /// request. It marks their queues for review, which withdraws the offers.
    pub(super) fn drain(
        &mut self,
        queues: &mut [Option<PartitionQueue>],
        ready_set: &mut ReadySet,
        context: &ProduceContext<'_>,
    ) -> Option<SenderAction> {
        let ProduceContext { options, now, .. } = *context;
        let mut topics = BTreeMap::new();
        let mut batches = Vec::new();
        let mut bytes = 0;
        for &(_, slot) in &self.ready {
            let Some(queue) = &mut queues[slot] else {
                continue;
            };
            let size = queue
                .next_batch()
                .and_then(|batch| batch.size())
                .unwrap_or(0);
            if bytes > 0 && bytes + size > options.max_request_size {
                break;
            }
            ready_set.mark_dirty(slot);
            // Time may have closed the window since the offer.
            if !queue.has_window(self.id, now) {
                continue;
            }
            let Some((id, records)) =
                queue.send_next(self.id, context.identity, now, context.wall_clock_ms)
            else {
                continue;
            };
            bytes += size;
            let partition = queue.partition.clone();
            let topic = topics
                .entry(partition.topic.clone())
                .or_insert_with(|| TopicProduceData {
                    name: partition.topic().into(),
                    topic_id: context.metadata.topic_id(partition.topic()),
                    partition_data: Vec::new(),
                });
            topic.partition_data.push(PartitionProduceData {
                index: partition.partition,
                records: Some(records),
            });
            batches.push(InFlightBatch {
                slot,
                id,
                partition,
                topic_id: topic.topic_id,
            });
        }
        if batches.is_empty() {
            return None;
        }

        let (oldest_version, mut newest_version) = context.versions.clone().into_inner();
        if batches.iter().any(|batch| batch.topic_id.is_zero()) {
            newest_version = newest_version.min(LAST_VERSION_WITH_NAMES);
        }
        // The broker gives up on its followers a little before the client gives up on the broker,
        // and so can answer REQUEST_TIMED_OUT.
        let timeout_ms = options.request_timeout.as_millis() * 9 / 10;
        let request = ProduceRequest {
            transactional_id: options.transactional_id.clone(),
            acks: options.acks,
            timeout_ms: timeout_ms.try_into().unwrap_or(i32::MAX),
            topic_data: topics.into_values().collect(),
        };
        self.requests.push_back(batches);
        self.silent_since.get_or_insert(now);
        Some(SenderAction::Produce {
            node: self.id,
            request,
            options: SendOptions {
                expects_reply: options.acks != 0,
                ..SendOptions::versions(oldest_version..=newest_version)
            },
        })
    }

    /// Takes the batches of the oldest request, which has ended.
    pub(super) fn end_request(&mut self, now: Instant) -> Option<Vec<InFlightBatch>> {
        let batches = self.requests.pop_front()?;
        self.silent_since = if self.requests.is_empty() {
            None
        } else {
            Some(now)
        };
        Some(batches)
    }
}
