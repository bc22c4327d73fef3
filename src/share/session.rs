//! The share session with one broker: its epoch, its partitions, and the locks that it holds.
//!
//! Fetches and acks share the epoch, so one request is in flight at a time. The session lives on one
//! connection, and the broker takes its locks back when that closes.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{
    context::{ShareAction, ShareContext},
    ledger::{AckBatches, LockGrant, LockLedger},
    locks::SharePartitionId,
    requests::{FINAL_EPOCH, INITIAL_EPOCH, ShareCall, ShareFetchLimits, ShareReply},
};
use crate::{
    error::{Error, ErrorKind},
    network::{Lane, RetryState},
    types::TopicPartition,
};

/// Acks wait this long for a fetch to ride on, and for each other.
const ACK_LINGER: Duration = Duration::from_millis(1);

/// The broker's default, for a reply that names none.
const ASSUMED_LOCK_DURATION: Duration = Duration::from_secs(30);

pub(super) type SharePartitions = BTreeMap<SharePartitionId, TopicPartition>;

pub(super) struct ShareSession {
    node: i32,
    /// That of the next request.
    epoch: i32,
    /// The assigned partitions that this broker leads, less those that are backing off.
    pub(super) wanted: SharePartitions,
    /// The partitions that the broker has in the session.
    pub(super) partitions: SharePartitions,
    pub(super) ledgers: BTreeMap<SharePartitionId, LockLedger>,
    pub(super) in_flight: Option<PendingShareCall>,
    pub(super) retry: RetryState,
    acks_queued_at: Option<Instant>,
    pub(super) lock_duration: Option<Duration>,
    pub(super) last_fetch_at: Option<Instant>,
    pub(super) last_records_at: Option<Instant>,
    /// The last fetch acquired records, so the next may well do so too.
    pub(super) has_backlog: bool,
}

#[derive(Clone, Copy)]
pub(super) struct PendingShareCall {
    /// The records that it asks for, if it is a fetch.
    pub(super) records: Option<usize>,
    pub(super) expected_at: Instant,
    is_final: bool,
}

impl ShareSession {
    pub(super) fn new(node: i32) -> Self {
        Self {
            node,
            epoch: INITIAL_EPOCH,
            wanted: BTreeMap::new(),
            partitions: BTreeMap::new(),
            ledgers: BTreeMap::new(),
            in_flight: None,
            retry: RetryState::default(),
            acks_queued_at: None,
            lock_duration: None,
            last_fetch_at: None,
            last_records_at: None,
            has_backlog: false,
        }
    }

    pub(super) fn review(&mut self, cx: &mut ShareContext) {
        self.ledgers.retain(|_, ledger| {
            ledger.review(cx);
            !ledger.is_empty()
        });
    }

    pub(super) fn may_fetch(&self, cx: &mut ShareContext) -> bool {
        self.in_flight.is_none()
            && !self.wanted.is_empty()
            && cx.clock.poll_retry(&self.retry)
            && !self.needs_own_request()
    }

    pub(super) fn fetch(&mut self, cx: &mut ShareContext, limits: ShareFetchLimits) {
        let mut partitions = self.take_batches();
        // A fetch adds each partition that it names to the session, even if only for an ack.
        let mut forgotten =
            Vec::from_iter(self.partitions.keys().chain(partitions.keys()).copied());
        forgotten.retain(|id| !self.wanted.contains_key(id));
        forgotten.sort();
        forgotten.dedup();
        for id in self.wanted.keys() {
            if !self.partitions.contains_key(id) {
                partitions.entry(*id).or_default();
            }
        }
        if self.partitions != self.wanted {
            self.partitions.clone_from(&self.wanted);
        }
        self.last_fetch_at = Some(cx.now());
        let call = ShareCall {
            partitions,
            fetch: Some(limits),
            forgotten,
            ..self.bare_call(self.epoch)
        };
        self.send(cx, call);
    }

    /// Sends what no fetch has taken along: acks and renewals, or the end of an unused session.
    pub(super) fn send_without_fetch(&mut self, cx: &mut ShareContext, is_closing: bool) {
        if self.in_flight.is_some() || !self.is_open() || !cx.clock.poll_retry(&self.retry) {
            return;
        }
        if self.ledgers.is_empty() && self.wanted.is_empty() {
            return self.send(cx, self.bare_call(FINAL_EPOCH));
        }
        if !self.needs_own_request() {
            if !self.has_queued_acks() {
                self.acks_queued_at = None;
                return;
            }
            let queued_at = *self.acks_queued_at.get_or_insert(cx.now());
            if !is_closing && !cx.clock.poll_deadline(queued_at + ACK_LINGER) {
                return;
            }
        }
        let partitions = self.take_batches();
        if !partitions.is_empty() {
            let call = ShareCall {
                partitions,
                ..self.bare_call(self.epoch)
            };
            self.send(cx, call);
        }
    }

    fn take_batches(&mut self) -> BTreeMap<SharePartitionId, AckBatches> {
        self.acks_queued_at = None;
        let mut partitions = BTreeMap::new();
        for (id, ledger) in &mut self.ledgers {
            let batches = ledger.take_batches();
            if !batches.is_empty() {
                partitions.insert(*id, batches);
            }
        }
        partitions
    }

    fn bare_call(&self, epoch: i32) -> ShareCall {
        ShareCall {
            node: self.node,
            epoch,
            partitions: BTreeMap::new(),
            fetch: None,
            forgotten: Vec::new(),
        }
    }

    fn send(&mut self, cx: &mut ShareContext, call: ShareCall) {
        self.in_flight = Some(PendingShareCall {
            records: call.fetch.map(|limits| limits.records),
            expected_at: cx.now() + call.fetch.map_or(Duration::ZERO, |limits| limits.wait),
            is_final: call.epoch == FINAL_EPOCH,
        });
        cx.act(ShareAction::Call(call));
    }

    /// Takes in what the reply says about the session and the acks. The broker handles those before
    /// it acquires, so a record that was released may be in the same reply again.
    pub(super) fn handle_reply(
        &mut self,
        cx: &mut ShareContext,
        call: PendingShareCall,
        reply: &ShareReply,
    ) -> LockGrant {
        self.epoch = self.epoch.checked_add(1).unwrap_or(1);
        self.lock_duration = reply.lock_duration.or(self.lock_duration);
        let grant = LockGrant {
            sent_at: reply.sent_at,
            duration: self.lock_duration.unwrap_or(ASSUMED_LOCK_DURATION),
            can_renew: reply.can_renew,
        };
        let mut lasting_failure = None;
        for (id, ledger) in &mut self.ledgers {
            if !ledger.awaits_reply() {
                continue;
            }
            let error = match reply.partitions.get(id) {
                Some(partition) => partition.ack_error.clone(),
                None => Some(Error::new(
                    ErrorKind::Protocol,
                    "the broker's reply leaves their partition out",
                )),
            };
            let Some(error) = error else {
                ledger.confirm(cx, grant);
                continue;
            };
            let error = error.with_broker(self.node);
            if error.code().is_some_and(|code| code.means_stale_metadata()) {
                cx.act(ShareAction::RefreshMetadata);
            }
            if ledger.refuse(cx, &error) {
                lasting_failure = Some(error);
            }
        }
        match lasting_failure {
            Some(error) => cx.clock.back_off_after(&mut self.retry, &error),
            None => self.retry = RetryState::default(),
        }
        if call.is_final {
            self.reset();
        }
        grant
    }

    /// No reply came, or the broker has refused the whole request. Neither says what the epoch is
    /// now, so the session is over.
    pub(super) fn handle_failure(
        &mut self,
        cx: &mut ShareContext,
        call: PendingShareCall,
        error: Error,
    ) {
        let error = error.with_broker(self.node);
        if self.is_open() && error.code().is_some() {
            // Otherwise the broker might keep the records locked until their time is up.
            cx.act(ShareAction::Disconnect {
                node: self.node,
                lane: Lane::Data,
            });
        }
        self.end(cx, &error);
        if !call.is_final {
            cx.clock.back_off_after(&mut self.retry, &error);
            cx.handle_failure(error);
        }
    }

    pub(super) fn end(&mut self, cx: &mut ShareContext, cause: &Error) {
        for ledger in self.ledgers.values_mut() {
            ledger.lose_all(cx, cause);
        }
        self.reset();
    }

    fn reset(&mut self) {
        self.epoch = INITIAL_EPOCH;
        self.partitions.clear();
        self.ledgers.clear();
        self.has_backlog = false;
    }

    pub(super) fn is_open(&self) -> bool {
        self.epoch != INITIAL_EPOCH
    }

    pub(super) fn is_unused(&self) -> bool {
        !self.is_open() && self.in_flight.is_none() && self.wanted.is_empty()
    }

    pub(super) fn has_queued_acks(&self) -> bool {
        self.ledgers.values().any(LockLedger::has_queued_acks)
    }

    pub(super) fn needs_own_request(&self) -> bool {
        self.ledgers.values().any(LockLedger::needs_own_request)
    }

    pub(super) fn open_records(&self) -> usize {
        let counts = self.ledgers.values().map(LockLedger::open_records);
        counts.fold(0, usize::saturating_add)
    }
}
