//! The sessions with all leaders, and the replies that wait for a poll.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use super::{
    acquired::AcquiredFetch,
    context::{ShareAction, ShareContext},
    demand::{Demand, ShareSupply},
    ledger::{AcknowledgeType, LockLedger},
    locks::{Acquisition, HeldBytes},
    requests::{ShareFetchLimits, ShareReply},
    session::ShareSession,
};
use crate::{
    error::{Error, ErrorKind, Result},
    fetch::{FetchBudget, ReplyLease},
    metrics::Metric,
    network::RetryState,
    types::TopicPartition,
};

pub(super) struct ShareFetcher {
    pub(super) sessions: BTreeMap<i32, ShareSession>,
    /// The partitions whose last fetch failed.
    pub(super) failing: BTreeMap<TopicPartition, RetryState>,
    /// When the partitions must be matched with their leaders again.
    route_at: Option<Instant>,
    unread: VecDeque<AcquiredFetch>,
    budget: FetchBudget,
    held_bytes: Arc<AtomicUsize>,
}

impl ShareFetcher {
    pub(super) fn new(cx: &ShareContext) -> Self {
        let options = &cx.options;
        Self {
            sessions: BTreeMap::new(),
            failing: BTreeMap::new(),
            route_at: None,
            unread: VecDeque::new(),
            budget: FetchBudget::new(
                options.fetch_buffer_bytes,
                options.fetch_min_bytes,
                options.fetch_max_bytes,
            ),
            held_bytes: Arc::default(),
        }
    }

    /// The assignment or the metadata has changed.
    pub(super) fn route_again(&mut self, now: Instant) {
        self.route_at = Some(now);
    }

    pub(super) fn step(
        &mut self,
        cx: &mut ShareContext,
        assignment: &BTreeSet<TopicPartition>,
        demand: &Demand,
        is_closing: bool,
    ) {
        if self.route_at.is_some_and(|at| cx.clock.poll_deadline(at)) {
            self.route(cx, assignment);
        }
        self.review(cx);
        for session in self.sessions.values_mut() {
            if session.needs_own_request() {
                session.send_without_fetch(cx, is_closing);
            }
        }
        if !is_closing {
            self.fetch(cx, demand);
        }
        for session in self.sessions.values_mut() {
            session.send_without_fetch(cx, is_closing);
        }
        self.sessions.retain(|_, session| !session.is_unused());
    }

    fn route(&mut self, cx: &mut ShareContext, assignment: &BTreeSet<TopicPartition>) {
        self.route_at = None;
        self.failing.retain(|name, _| assignment.contains(name));
        for session in self.sessions.values_mut() {
            session.wanted.clear();
        }
        let mut lacks_leader = false;
        for name in assignment {
            if let Some(retry) = self.failing.get(name)
                && !cx.clock.poll_retry(retry)
            {
                self.route_at = self.route_at.into_iter().chain(retry.next_attempt()).min();
                continue;
            }
            let Ok(node) = cx.metadata.leader(name) else {
                lacks_leader = true;
                continue;
            };
            let id = (cx.metadata.topic_id(name.topic()), name.partition);
            let session = self.sessions.entry(node);
            let session = session.or_insert_with(|| ShareSession::new(node));
            session.wanted.insert(id, name.clone());
        }
        if lacks_leader {
            cx.act(ShareAction::RefreshMetadata);
        }
        self.budget.share_between(self.sessions.len());

        // Locks do not follow a leader change, and a former leader may not say so.
        for (&node, session) in &mut self.sessions {
            for ledger in session.ledgers.values_mut() {
                if let Ok(leader) = cx.metadata.leader(ledger.partition())
                    && leader != node
                {
                    let cause = format!("broker {leader} has taken over from broker {node}");
                    ledger.lose_unsent(cx, &Error::new(ErrorKind::NotAssigned, cause));
                }
            }
        }
    }

    /// Brings the locks up to date, and drops the replies whose records are no longer safe to start.
    pub(super) fn review(&mut self, cx: &mut ShareContext) {
        for session in self.sessions.values_mut() {
            session.review(cx);
        }
        self.release_unread(|acquisition| acquisition.loss.get().is_some());
    }

    pub(super) fn release_unread(&mut self, is_released: impl Fn(&Acquisition) -> bool) {
        self.unread.retain(|fetch| {
            let acquisition = &fetch.acquisition;
            if !is_released(acquisition) {
                return true;
            }
            if let Some(ledger) = ledger_of(&mut self.sessions, acquisition) {
                for offsets in fetch.unread() {
                    ledger.settle(acquisition, offsets, AcknowledgeType::Release, |_| {});
                }
            }
            false
        });
    }

    pub(super) fn release_all(&mut self) {
        self.unread.clear();
        for session in self.sessions.values_mut() {
            for ledger in session.ledgers.values_mut() {
                ledger.release_all();
            }
        }
    }

    fn fetch(&mut self, cx: &mut ShareContext, demand: &Demand) {
        if self.held_bytes.load(Relaxed) >= cx.options.cap.bytes {
            return;
        }
        let mut free = Vec::new();
        for (&node, session) in &self.sessions {
            if session.may_fetch(cx) && self.has_room(cx, node) {
                free.push(node);
            }
        }
        if free.is_empty() {
            return;
        }
        let mut supply = ShareSupply {
            unread_by_node: BTreeMap::new(),
            room: cx.options.cap.records.saturating_sub(self.open_records()),
        };
        for fetch in &self.unread {
            let unread = supply.unread_by_node.entry(fetch.acquisition.node);
            let unread = unread.or_default();
            *unread = unread.saturating_add(fetch.unread_records());
        }
        for (node, records, wait) in demand.plan(cx, &self.sessions, free, &supply) {
            if self.has_room(cx, node)
                && let Some(session) = self.sessions.get_mut(&node)
            {
                self.budget.reserve(node);
                let limits = ShareFetchLimits {
                    records,
                    bytes: self.budget.request_bytes(),
                    wait,
                };
                session.fetch(cx, limits);
            }
        }
    }

    fn has_room(&self, cx: &ShareContext, node: i32) -> bool {
        self.budget.has_room(node, |other| {
            let call = self.sessions.get(&other).and_then(|it| it.in_flight);
            call.is_some_and(|call| cx.clock.is_overdue(call.expected_at))
        })
    }

    pub(super) fn handle_reply(
        &mut self,
        cx: &mut ShareContext,
        node: i32,
        reply: Result<ShareReply>,
    ) {
        self.budget.release_reservation(node);
        let Some(session) = self.sessions.get_mut(&node) else {
            return;
        };
        let Some(call) = session.in_flight.take() else {
            return;
        };
        let reply = match reply {
            Ok(reply) => reply,
            Err(error) => {
                self.budget.forget_reply_size(node);
                return session.handle_failure(cx, call, error);
            }
        };
        let grant = session.handle_reply(cx, call, &reply);
        if call.records.is_none() && reply.endpoints.is_empty() {
            return;
        }

        let (lease, unread_before) = (ReplyLease::default(), self.unread.len());
        let (mut hints, mut bytes) = (Vec::new(), 0);
        let mut failed = BTreeSet::new();
        for (id, row) in reply.partitions {
            let Some(name) = session.partitions.get(&id) else {
                continue;
            };
            hints.extend(row.leader.map(|(id, epoch)| (name.clone(), id, epoch)));
            bytes += row.log.len();
            if let Some(error) = row.fetch_error {
                let error = error.context(name).with_partition(name).with_broker(node);
                let retry = self.failing.entry(name.clone()).or_default();
                cx.clock.back_off_after(retry, &error);
                cx.meter
                    .add_for_topic(&name.topic, &[(Metric::FetchErrors, 1)]);
                cx.handle_failure(error);
                failed.insert(name);
                self.route_at = Some(cx.now());
            }
            if row.acquired.is_empty() {
                continue;
            }
            cx.meter
                .add_for_topic(&name.topic, &[(Metric::FetchedBytes, row.log.len())]);
            let acquisition = Arc::new(Acquisition {
                node,
                id,
                partition: name.clone(),
                renew_until: grant.sent_at + cx.options.renew_max,
                loss: OnceLock::new(),
                memory: HeldBytes::new(&self.held_bytes),
            });
            let fetch = AcquiredFetch::new(acquisition, row.log, row.acquired, &lease);
            let ledger = session.ledgers.entry(id);
            let ledger = ledger.or_insert_with(|| LockLedger::new(name.clone(), grant));
            for offsets in fetch.unread() {
                ledger.acquire(cx, &fetch.acquisition, offsets.clone(), grant);
            }
            self.unread.push_back(fetch);
        }
        if call.records.is_some() {
            self.failing.retain(|name, _| {
                let id = (cx.metadata.topic_id(name.topic()), name.partition);
                failed.contains(name) || !session.partitions.contains_key(&id)
            });
            session.has_backlog = self.unread.len() > unread_before;
            if session.has_backlog {
                session.last_records_at = Some(cx.now());
            }
            self.budget.add_reply(node, &lease, bytes);
        }
        if !hints.is_empty() {
            let endpoints = reply.endpoints;
            cx.act(ShareAction::ApplyLeaderHints { endpoints, hints });
        }
    }

    /// The oldest reply, which the caller reads without the lock and then gives back.
    pub(super) fn lend(&mut self) -> Option<AcquiredFetch> {
        self.unread.pop_front()
    }

    pub(super) fn take_back(&mut self, fetch: AcquiredFetch) {
        if !fetch.is_drained() {
            self.unread.push_front(fetch);
        }
    }

    pub(super) fn has_unread(&self) -> bool {
        !self.unread.is_empty()
    }

    /// `None` once all locks of that session and partition are settled or lost.
    pub(super) fn ledger(&mut self, acquisition: &Acquisition) -> Option<&mut LockLedger> {
        ledger_of(&mut self.sessions, acquisition)
    }

    pub(super) fn ledgers(&self) -> impl Iterator<Item = &LockLedger> {
        self.sessions.values().flat_map(|it| it.ledgers.values())
    }

    pub(super) fn open_records(&self) -> usize {
        let counts = self.sessions.values().map(ShareSession::open_records);
        counts.fold(0, usize::saturating_add)
    }

    pub(super) fn bytes_in_use(&self) -> usize {
        self.budget.bytes_in_use()
    }

    pub(super) fn end_sessions(&mut self, cx: &mut ShareContext, cause: &Error) {
        self.unread.clear();
        for (_, mut session) in std::mem::take(&mut self.sessions) {
            session.end(cx, cause);
        }
    }
}

fn ledger_of<'a>(
    sessions: &'a mut BTreeMap<i32, ShareSession>,
    acquisition: &Acquisition,
) -> Option<&'a mut LockLedger> {
    let session = sessions.get_mut(&acquisition.node)?;
    session.ledgers.get_mut(&acquisition.id)
}
