//! Runs the share consumer's machines in one step, and takes the application's calls.

use std::{
    mem,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    acquired::AcquiredFetch,
    context::{ShareAction, ShareContext},
    demand::Demand,
    fetcher::ShareFetcher,
    ledger::{AckBatches, AckReceipt, AcknowledgeType, LockLedger, unproven},
    locks::{Acquisition, LockTerm, Renewal, length},
    member::ShareMember,
    requests::ShareReply,
    stalls::ShareStalls,
};
use crate::{
    consumer::{EventSubscribers, MemberState},
    error::{Error, ErrorCode, ErrorKind, Result},
    group::{GroupReply, SubscriptionType},
    health::ClientHealth,
    metrics::Metric,
    network::Metadata,
    types::TopicPartition,
};

/// How long a close waits for a session that holds nothing. Its fetch may still acquire records.
const EMPTY_SESSION_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct ShareState {
    pub(super) cx: ShareContext,
    member: ShareMember,
    fetcher: ShareFetcher,
    demand: Demand,
    stalls: ShareStalls,
    has_polled: bool,
    has_found_topics: bool,
    closing: Option<ShareClosing>,
    /// Why the driver has ended.
    stopped: Option<Error>,
    /// The driver has something to act on.
    pub(super) needs_step: bool,
}

#[derive(Clone, Copy)]
struct ShareClosing {
    since: Instant,
    /// Sessions that have not ended by then are given up, so that there is time to leave.
    sessions_end_by: Instant,
    deadline: Instant,
}

/// How something that the driver was asked to do has ended.
pub(super) enum ShareResult {
    Call(i32, Result<ShareReply>),
    Group(u64, Result<GroupReply>),
    FindCoordinator(Result<i32>),
    TopicsTracked(u64),
}

pub(super) struct ShareStep {
    pub(super) actions: Vec<ShareAction>,
    pub(super) next_step: Option<Instant>,
    /// A poll that waits has something to return.
    pub(super) wakes_poll: bool,
    pub(super) is_finished: bool,
}

impl ShareState {
    pub(super) fn new(cx: ShareContext) -> Self {
        Self {
            member: ShareMember::new(&cx),
            fetcher: ShareFetcher::new(&cx),
            demand: Demand::default(),
            stalls: ShareStalls::default(),
            has_polled: false,
            has_found_topics: false,
            closing: None,
            stopped: None,
            needs_step: false,
            cx,
        }
    }

    pub(super) fn step(
        &mut self,
        metadata: &Arc<Metadata>,
        result: Option<ShareResult>,
    ) -> ShareStep {
        let cx = &mut self.cx;
        if cx.metadata.version != metadata.version {
            cx.metadata = metadata.clone();
            self.member.subscription.handle_metadata(metadata);
            self.fetcher.route_again(cx.now());
        }
        match result {
            Some(ShareResult::Call(node, reply)) => self.fetcher.handle_reply(cx, node, reply),
            Some(ShareResult::Group(serial, reply)) => self.member.handle_reply(cx, serial, reply),
            Some(ShareResult::FindCoordinator(found)) => self.member.handle_search(cx, found),
            Some(ShareResult::TopicsTracked(version)) => {
                self.member.subscription.handle_tracked(metadata, version);
            }
            None => {}
        }
        let is_finished = match self.closing {
            Some(closing) => self.step_closing(closing),
            None => {
                self.step_running();
                false
            }
        };
        self.needs_step = false;
        ShareStep {
            actions: self.cx.take_actions(),
            next_step: self.cx.clock.take_next_wake(),
            wakes_poll: self.fetcher.has_unread() || !self.cx.errors.is_empty(),
            is_finished,
        }
    }

    fn step_running(&mut self) {
        // The group may have given this member alone a partition, which would go unread.
        let is_away = self
            .poll_deadline()
            .is_some_and(|at| self.cx.clock.poll_deadline(at));
        let wants_membership = self.has_polled && self.member.subscription.is_group() && !is_away;
        let cx = &mut self.cx;
        if self.member.step(cx, wants_membership) {
            self.fetcher.route_again(cx.now());
        }
        if !wants_membership {
            self.fetcher.release_unread(|_| true);
        }
        let assignment = &self.member.assignment;
        self.fetcher.step(cx, assignment, &self.demand, false);
        self.stalls.step(cx, &self.member, &self.fetcher);
    }

    /// Releases, ends the sessions, and then leaves. Returns whether all that is done.
    fn step_closing(&mut self, closing: ShareClosing) -> bool {
        let cx = &mut self.cx;
        self.fetcher.release_all();
        self.fetcher
            .step(cx, &Default::default(), &self.demand, true);
        let mut give_up_at = closing.sessions_end_by;
        if self.fetcher.ledgers().next().is_none() {
            give_up_at = give_up_at.min(closing.since + EMPTY_SESSION_PATIENCE);
        }
        if cx.clock.poll_deadline(give_up_at) {
            let cause = "the broker did not answer before the consumer closed";
            self.fetcher
                .end_sessions(cx, &Error::new(ErrorKind::Timeout, cause));
        }
        let has_sessions = !self.fetcher.sessions.is_empty();
        self.member
            .step(cx, has_sessions && !self.member.is_unjoined());
        (!has_sessions && self.member.is_unjoined()) || cx.clock.poll_deadline(closing.deadline)
    }

    fn poll_deadline(&self) -> Option<Instant> {
        Some(self.demand.away_since()? + self.cx.options.max_poll_interval)
    }

    pub(super) fn subscribe(&mut self, kind: SubscriptionType) -> Result<()> {
        self.check_running()?;
        let subscription = &mut self.member.subscription;
        subscription.replace(kind);
        self.fetcher
            .release_unread(|acquisition| !subscription.covers(&acquisition.partition));
        self.member.has_changed = true;
        self.needs_step = true;
        Ok(())
    }

    pub(super) fn start_poll(&mut self, limit: usize) {
        self.cx.meter.add(Metric::Polls, 1);
        self.demand.start_poll(self.cx.now(), limit);
        self.has_polled = true;
        self.needs_step = true;
    }

    pub(super) fn end_poll(&mut self) {
        self.demand.end_poll(self.cx.now());
    }

    /// A reply to read without the lock, and then to [give back](Self::take_back).
    pub(super) fn lend(&mut self, has_records: bool) -> Result<Option<AcquiredFetch>> {
        if !has_records {
            self.check_running()?;
            if !self.member.subscription.is_group() {
                let cause = "poll needs a subscription: call subscribe first";
                return Err(Error::new(ErrorKind::InvalidUse, cause));
            }
            if let Some(error) = self.cx.errors.pop_front() {
                return Err(error);
            }
        }
        self.fetcher.review(&mut self.cx);
        // A fetch that was in flight at a change of the subscription.
        let subscription = &self.member.subscription;
        self.fetcher
            .release_unread(|acquisition| !subscription.covers(&acquisition.partition));
        let fetch = self.fetcher.lend();
        if self.demand.set_starved(fetch.is_none() && !has_records) {
            self.needs_step = true;
        }
        Ok(fetch)
    }

    pub(super) fn take_back(
        &mut self,
        fetch: AcquiredFetch,
        unseen: AckBatches,
        fault: Option<Error>,
    ) {
        for (offsets, kind) in unseen {
            _ = self.settle(&fetch.acquisition, &offsets, kind, |_| {});
        }
        self.cx.errors.extend(fault);
        if fetch.is_drained() {
            self.needs_step = true;
        }
        self.fetcher.take_back(fetch);
    }

    /// Fails if a lock on `offsets` is known to be lost. The rest are still acknowledged.
    pub(super) fn settle(
        &mut self,
        acquisition: &Arc<Acquisition>,
        offsets: &Range<i64>,
        kind: AcknowledgeType,
        take_receipt: impl FnMut(&AckReceipt),
    ) -> Result<()> {
        if let Some(ledger) = self.fetcher.ledger(acquisition) {
            if !ledger.has_queued_acks() {
                self.needs_step = true;
            }
            if ledger.settle(acquisition, offsets, kind, take_receipt) == length(offsets) {
                return Ok(());
            }
        }
        let error = loss_of(acquisition, offsets);
        if kind.is_final() {
            self.cx.ack_failure.get_or_insert_with(|| error.clone());
        }
        Err(error)
    }

    pub(super) fn request_renewal(
        &mut self,
        acquisition: &Arc<Acquisition>,
        offsets: &Range<i64>,
    ) -> Result<()> {
        let Some(ledger) = self.fetcher.ledger(acquisition) else {
            return Err(loss_of(acquisition, offsets));
        };
        if !ledger.can_renew() {
            let cause = "cannot renew a lock: that needs Kafka 4.2 or later";
            return Err(Error::new(ErrorKind::Unsupported, cause).with_broker(acquisition.node));
        }
        ledger.request_renewal(acquisition, offsets);
        self.needs_step = true;
        Ok(())
    }

    /// Whether no renewal of these locks is still on its way.
    pub(super) fn is_renewed(
        &mut self,
        acquisition: &Arc<Acquisition>,
        offsets: &Range<i64>,
    ) -> Result<bool> {
        let terms = self.terms(acquisition, offsets)?;
        if terms.iter().any(|term| !term.is_proven) {
            return Err(unproven().with_partition(&acquisition.partition));
        }
        Ok(terms.iter().all(|term| term.renewal == Renewal::NotDue))
    }

    /// Fails if a lock on `offsets` is lost.
    pub(super) fn terms(
        &mut self,
        acquisition: &Arc<Acquisition>,
        offsets: &Range<i64>,
    ) -> Result<Vec<LockTerm>> {
        self.fetcher.review(&mut self.cx);
        let ledger = self.fetcher.ledger(acquisition);
        let terms = ledger.and_then(|ledger| ledger.terms(acquisition, offsets));
        terms.ok_or_else(|| loss_of(acquisition, offsets))
    }

    pub(super) fn receipts_of_final_acks(&self) -> Vec<AckReceipt> {
        let ledgers = self.fetcher.ledgers();
        ledgers
            .flat_map(LockLedger::receipts_of_final_acks)
            .collect()
    }

    /// A later call changes nothing.
    pub(super) fn start_closing(&mut self, timeout: Duration) {
        if self.closing.is_some() {
            return;
        }
        let since = self.cx.now();
        self.closing = Some(ShareClosing {
            since,
            sessions_end_by: since + timeout * 3 / 4,
            deadline: since + timeout,
        });
        self.fetcher.release_all();
        self.fetcher.route_again(since);
        self.cx.ack_failure = self.stopped.clone();
        self.needs_step = true;
    }

    pub(super) fn stop(&mut self, cause: Error) {
        self.fetcher.end_sessions(&mut self.cx, &cause);
        self.member.assignment.clear();
        self.cx.subscribers = EventSubscribers::ended();
        self.stopped = Some(cause);
    }

    pub(super) fn check_running(&self) -> Result<()> {
        self.stopped.clone().map_or(Ok(()), Err)
    }

    pub(super) fn take_ack_failure(&mut self) -> Result<()> {
        mem::take(&mut self.cx.ack_failure).map_or(Ok(()), Err)
    }

    pub(super) fn assignment(&self) -> Vec<TopicPartition> {
        self.member.assignment.iter().cloned().collect()
    }

    pub(super) fn subscription(&self) -> Vec<String> {
        self.member.subscription.topics().iter().cloned().collect()
    }

    pub(super) fn member_state(&self) -> MemberState {
        match self.stopped {
            Some(_) => MemberState::Closed,
            None => self.member.state(),
        }
    }

    pub(super) fn is_in_service(&mut self) -> bool {
        let exists = |name: &String| {
            let topic = self.cx.metadata.topic(name);
            topic.is_some_and(|topic| topic.error == ErrorCode::NONE)
        };
        let is_joined = self.member_state() == MemberState::Joined;
        if is_joined && self.member.subscription.topics().iter().all(exists) {
            self.has_found_topics = true;
        }
        is_joined && self.has_found_topics
    }

    pub(super) fn stalls(&self) -> Vec<Error> {
        self.stalls.errors()
    }

    pub(super) fn update_gauges(&self) {
        let meter = &self.cx.meter;
        meter.set(
            Metric::AssignedPartitions,
            self.member.assignment.len() as u64,
        );
        meter.set(Metric::BufferBytes, self.fetcher.bytes_in_use() as u64);
        meter.set(Metric::LockedRecords, self.fetcher.open_records() as u64);
        let topics = self.member.subscription.topics();
        meter.retain_topics(|topic| topics.contains(topic));
    }

    /// `unreachable` is the network's verdict on the cluster.
    pub(super) fn health(&self, unreachable: Option<Error>) -> ClientHealth {
        if let Some(cause) = &self.stopped {
            return ClientHealth::dead(cause.clone());
        }
        let is_subscribed = self.member.subscription.is_group();
        // In an outage the loop may be waiting for a send, and a restart would not help.
        if unreachable.is_none()
            && is_subscribed
            && self.poll_deadline().is_some_and(|at| at <= self.cx.now())
        {
            let cause = "the application has not polled within max.poll.interval.ms";
            return ClientHealth::dead(Error::new(ErrorKind::Timeout, cause));
        }
        let mut problems = Vec::from_iter(unreachable);
        problems.extend(self.stalls());
        if self.closing.is_some() {
            problems.push(Error::new(ErrorKind::Closed, "the consumer is closing"));
        } else if is_subscribed && self.member_state() != MemberState::Joined {
            let cause = "the consumer has not joined its group yet";
            problems.push(Error::new(ErrorKind::NotAssigned, cause));
        }
        ClientHealth::live(problems)
    }
}

/// Only a close takes open locks away without a loss.
fn loss_of(acquisition: &Acquisition, offsets: &Range<i64>) -> Error {
    let error = acquisition.loss.get().cloned().unwrap_or_else(|| {
        let partition = &acquisition.partition;
        let cause = format!("the consumer has closed, and released its records of {partition}");
        Error::new(ErrorKind::Closed, cause).with_partition(partition)
    });
    error.with_offset(offsets.start)
}
