//! The application's calls, as changes of the state.

use std::{collections::BTreeSet, time::Instant};

use tokio::sync::oneshot;

use super::{
    Callback, Common, Interest, Offsets, Start, State,
    commits::stale,
    partitions::{Stage, not_assigned},
};
use crate::{
    consumer::{
        events::{ConsumerEvent, MemberState},
        records::Records,
    },
    error::{Error, ErrorKind, Recovery, Result},
    metrics::Metric,
    types::{GroupMetadata, TopicPartition},
};

/// What a poll has found to do.
pub(in crate::consumer) enum Polled {
    Records(Records),
    Callback((Callback, Vec<TopicPartition>)),
}

impl State {
    pub(in crate::consumer) fn check_usable(&self) -> Result<()> {
        self.common.cx.fatal.clone().map_or(Ok(()), Err)
    }

    pub(in crate::consumer) fn subscribe(&mut self, interest: Interest) -> Result<()> {
        self.check_usable()?;
        let Common {
            cx, subscription, ..
        } = &mut self.common;
        cx.options.group("subscribe")?;
        if matches!(subscription.interest, Interest::Manual(_)) {
            return Err(invalid(
                "this consumer uses assign, so it cannot subscribe before it unsubscribes",
            ));
        }
        // The poll interval starts at the first poll, so the member waits for that.
        self.member.has_polled &= subscription.is_group();
        subscription.replace(interest);
        cx.needs_step = true;
        Ok(())
    }

    pub(in crate::consumer) fn assign(&mut self, names: BTreeSet<TopicPartition>) -> Result<()> {
        self.check_usable()?;
        let Common {
            cx,
            subscription,
            partitions,
            handover,
            commits,
            ..
        } = &mut self.common;
        if subscription.is_group() {
            return Err(invalid(
                "this consumer has subscribed, so it cannot use assign before it unsubscribes",
            ));
        }
        let dropped: Vec<_> = partitions
            .names()
            .filter(|name| !names.contains(name))
            .cloned()
            .collect();
        commits.push_last(cx, partitions, &dropped);
        commits.untie(&dropped);
        dropped.iter().for_each(|name| partitions.remove(name));
        for name in &names {
            if partitions.get(name).is_none() {
                partitions.add(name.clone(), Stage::Active, &cx.metadata);
            }
        }
        subscription.replace(Interest::Manual(
            names.iter().map(|name| name.topic().into()).collect(),
        ));
        handover.aim_at(names);
        cx.needs_step = true;
        Ok(())
    }

    /// Starts giving everything up.
    pub(in crate::consumer) fn wind_down(&mut self) {
        let Common {
            cx, subscription, ..
        } = &mut self.common;
        subscription.end();
        (cx.unseen_failure, cx.needs_step) = (cx.fatal.clone().filter(|_| self.stopped), true);
    }

    /// Winds down for good. It stops waiting for acks at `drain_by`, and for all else but leaving at `leave_by`.
    pub(in crate::consumer) fn close(&mut self, drain_by: Instant, leave_by: Instant) {
        self.wind_down();
        self.common.handover.drain_by = Some(drain_by);
        self.closing = Some(
            self.closing
                .map_or(leave_by, |earlier| earlier.min(leave_by)),
        );
    }

    /// The application has dropped the consumer.
    pub(in crate::consumer) fn detach(&mut self, leave_by: Instant) {
        self.common.handover.detached = true;
        self.close(self.common.cx.now, leave_by);
    }

    /// Once an unsubscribe or a close is over: what went wrong on the way.
    pub(in crate::consumer) fn finish_winding_down(&mut self) -> Option<Result<()>> {
        let (
            at_rest,
            Common {
                cx,
                subscription,
                handover,
                ..
            },
        ) = (self.is_at_rest(), &mut self.common);
        if !at_rest {
            return cx.fatal.clone().filter(|_| self.stopped).map(Err);
        }
        subscription.replace(Interest::Nothing);
        handover.aim_at(BTreeSet::new());
        cx.errors.clear();
        cx.needs_step = true;
        Some(cx.unseen_failure.take().map_or(Ok(()), Err))
    }

    /// The application is back. If it came for records, it vouches for those that it was given before.
    pub(in crate::consumer) fn enter(&mut self, for_records: bool) {
        let Common { cx, partitions, .. } = &mut self.common;
        if for_records {
            partitions.polls += 1;
            let away = self
                .member
                .away_since
                .map_or_else(Default::default, |since| cx.now - since);
            cx.meter.add(Metric::Polls, 1);
            cx.meter.add_time(Metric::BetweenPollsMicros, away);
            self.longest_away = self.longest_away.max(away);
            cx.meter.set(
                Metric::LongestBetweenPollsMicros,
                self.longest_away.as_micros() as u64,
            );
        }
        self.member.enter_poll(cx);
    }

    pub(in crate::consumer) fn leave(&mut self) {
        self.member.away_since = Some(self.common.cx.now);
    }

    pub(in crate::consumer) fn poll(&mut self, max_records: usize) -> Result<Option<Polled>> {
        if let Some(error) = self.common.cx.errors.pop_front() {
            return Err(error);
        }
        if let Some(callback) = self.start_callback() {
            return Ok(Some(Polled::Callback(callback)));
        }
        if !self.common.handover.is_quiet() && !self.stopped {
            return Ok(None);
        }
        self.check_usable()?;
        let Common {
            cx,
            partitions,
            subscription,
            ..
        } = &mut self.common;
        if matches!(subscription.interest, Interest::Nothing) {
            return Err(invalid("poll needs a subscription or an assignment"));
        }
        partitions.check_dropped_acks(cx)?;
        if self.starts.holds_all_back(cx) {
            return Ok(self
                .starts
                .wake_committer()
                .then(|| Polled::Records(Records::default())));
        }
        // A fault stops its partition.
        let records = self
            .reader
            .read(cx, partitions, max_records)
            .inspect_err(|_| partitions.disturb())?;
        cx.meter.add(Metric::RecordsPolled, records.len());
        let has_news = self.starts.wake_committer() || !records.is_empty();
        Ok(has_news.then_some(Polled::Records(records)))
    }

    pub(in crate::consumer) fn start_callback(
        &mut self,
    ) -> Option<(Callback, Vec<TopicPartition>)> {
        let Common {
            cx,
            handover,
            subscription,
            ..
        } = &mut self.common;
        (subscription.is_group() && !self.stopped)
            .then(|| handover.start_callback(cx))
            .flatten()
    }

    pub(in crate::consumer) fn end_callback(&mut self, outcome: Result<()>) {
        let Common {
            cx,
            partitions,
            commits,
            handover,
            ..
        } = &mut self.common;
        if let Err(error) = outcome {
            cx.unseen_failure.get_or_insert_with(|| error.clone());
            cx.errors.push_front(error);
        }
        handover.end_callback(cx, partitions, commits);
    }

    /// Commits `offsets`, or without any, the positions. With acks on, that is how far they are done.
    pub(in crate::consumer) fn commit(
        &mut self,
        offsets: Option<Offsets>,
        waiter: oneshot::Sender<Result<()>>,
    ) {
        let checked = self.check_commit(offsets);
        let Common {
            cx,
            partitions,
            commits,
            ..
        } = &mut self.common;
        match checked {
            Ok(Some(offsets)) => commits.push(cx, partitions, offsets, Some(waiter)),
            Ok(None) => {
                partitions.polls += 1;
                commits.push_snapshot(cx, partitions, Some(waiter));
            }
            Err(error) => {
                cx.meter.add(Metric::CommitFailures, 1);
                cx.emit(ConsumerEvent::CommitFailed {
                    error: error.clone(),
                });
                _ = waiter.send(Err(error));
            }
        }
    }

    /// Ties each offset to its partition's present assignment, or refuses them all.
    fn check_commit(&self, offsets: Option<Offsets>) -> Result<Option<Offsets>> {
        self.check_usable()?;
        let Common {
            cx,
            partitions,
            subscription,
            handover,
            ..
        } = &self.common;
        cx.options.group("commit")?;
        let Some(mut offsets) = offsets else {
            let loss = handover
                .has_unreported_loss()
                .then(|| self.member.loss(cx))
                .flatten();
            return loss.map_or(Ok(None), |loss| Err(commit_after(loss)));
        };
        for (name, offset) in &mut offsets {
            if offset.offset < 0 {
                return Err(invalid(format_args!(
                    "cannot commit the negative offset {} for {name}",
                    offset.offset
                )));
            }
            let held = partitions
                .get(name)
                .filter(|it| it.stage != Stage::Released)
                .map(|it| it.tag.assignment);
            let is_current =
                held.is_some() && (offset.assignment.is_none() || offset.assignment == held);
            if subscription.is_group() && !is_current {
                return Err(stale(name, self.member.loss(cx).as_ref()));
            }
            offset.assignment = held;
        }
        Ok(Some(offsets))
    }

    pub(in crate::consumer) fn seek(
        &mut self,
        names: &[&TopicPartition],
        start: Start,
    ) -> Result<()> {
        self.edit(names, |partition| {
            partition.jump(start);
            partition.halted = None;
            partition.is_sought = true;
            partition.has_unsaved_start = false;
            if let (Some(ledger), Start::At(to)) = (&partition.ledger, start) {
                ledger.seek(to.offset);
            }
        })?;
        self.common
            .cx
            .errors
            .retain(|error| !error.partition().is_some_and(|name| names.contains(&name)));
        Ok(())
    }

    pub(in crate::consumer) fn set_paused(
        &mut self,
        names: &[&TopicPartition],
        paused: bool,
    ) -> Result<()> {
        self.edit(names, |partition| {
            partition.paused = paused;
            partition.halted.take_if(|_| !paused);
        })
    }

    /// Changes all of the partitions, or if one is not assigned, none.
    fn edit(
        &mut self,
        names: &[&TopicPartition],
        change: impl Fn(&mut super::partitions::Partition),
    ) -> Result<()> {
        self.check_usable()?;
        let Common { cx, partitions, .. } = &mut self.common;
        names
            .iter()
            .try_for_each(|name| partitions.owned(name).map(drop))?;
        for &name in names {
            change(partitions.owned(name)?);
            partitions.line_up(name.clone(), false);
        }
        cx.needs_step = true;
        Ok(())
    }

    /// `None` while the position is being looked up.
    pub(in crate::consumer) fn position(&mut self, name: &TopicPartition) -> Result<Option<i64>> {
        self.check_usable()?;
        let partition = self
            .common
            .partitions
            .get(name)
            .ok_or_else(|| not_assigned(name))?;
        match (partition.position(), &partition.halted) {
            (Some(position), _) => Ok(Some(position.offset)),
            (None, Some(error)) => Err(error.clone()),
            (None, None) => {
                let wanted = &mut self.common.partitions.owned(name)?.position_wanted;
                self.common.cx.needs_step |= !std::mem::replace(wanted, true);
                Ok(None)
            }
        }
    }

    pub(in crate::consumer) fn lag(&self, name: &TopicPartition) -> Option<i64> {
        self.common.partitions.get(name)?.lag()
    }

    /// The partitions that the application has been told of.
    pub(in crate::consumer) fn assignment(&self) -> Vec<TopicPartition> {
        let Common {
            partitions,
            handover,
            ..
        } = &self.common;
        partitions
            .names()
            .filter(|name| !handover.is_unannounced(name))
            .cloned()
            .collect()
    }

    pub(in crate::consumer) fn paused(&self) -> Vec<TopicPartition> {
        let stopped = self
            .common
            .partitions
            .iter()
            .filter(|(_, it)| it.paused || it.halted.is_some());
        stopped.map(|(name, _)| name.clone()).collect()
    }

    pub(in crate::consumer) fn subscription(&self) -> Vec<String> {
        let subscription = &self.common.subscription;
        subscription
            .topics
            .iter()
            .filter(|_| subscription.is_group())
            .cloned()
            .collect()
    }

    pub(in crate::consumer) fn group_metadata(&self) -> Option<GroupMetadata> {
        self.common
            .cx
            .options
            .group_id
            .is_some()
            .then(|| self.identity())
    }

    pub(in crate::consumer) fn identity(&self) -> GroupMetadata {
        self.member.identity(&self.common.cx)
    }

    pub(in crate::consumer) fn member_state(&self) -> MemberState {
        self.member.state(&self.common)
    }
}

fn commit_after(loss: Error) -> Error {
    let lost = loss.context(
        "cannot commit, as the partitions are lost and their last records will be read again",
    );
    lost.with_kind(ErrorKind::NotAssigned)
        .with_recovery(Recovery::GiveUp)
}

fn invalid(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidUse, message)
}
