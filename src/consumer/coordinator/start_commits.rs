//! Commits the starts that `auto.offset.reset` gave, before the loops of `processor` handle any
//! record.
//!
//! Otherwise the run after a crash would apply the policy anew, and under `latest` skip all that
//! was written in between.

use std::{
    mem,
    time::{Duration, Instant},
};

use super::commits::CommitQueue;
use crate::{
    consumer::{
        action::Offsets,
        context::ConsumerContext,
        partitions::{AssignedPartitions, PartitionStage},
    },
    network::RetryState,
};

/// How long the other partitions wait as well, so that a quiet partition is safe by the time that
/// any record is handled. A partition whose leader is down must not hold them up for longer.
const HOLD_ALL_FOR: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct StartCommits {
    /// Set while any start is uncommitted.
    hold_all_until: Option<Instant>,
    retry: RetryState,
    /// Without automatic commits: a start is known, and `poll` has not returned since.
    has_start_to_commit: bool,
}

impl StartCommits {
    pub(super) fn step(
        &mut self,
        cx: &mut ConsumerContext,
        partitions: &mut AssignedPartitions,
        commits: &mut CommitQueue,
    ) {
        if !cx.options.commits_starts {
            return;
        }
        let mut any_is_uncommitted = false;
        let mut offsets = Offsets::new();
        for (name, partition) in partitions.edit_all() {
            if !partition.position.has_uncommitted_start()
                || partition.stage() != PartitionStage::Active
            {
                continue;
            }
            let start = partition.position.get();
            if start.is_some_and(|start| Some(start.offset) == partition.commits.stored_offset()) {
                partition.position.note_start_committed();
                continue;
            }
            any_is_uncommitted = true;
            // After OFFSET_OUT_OF_RANGE, records from before the gap may be unfinished.
            if !partition.has_unfinished_records()
                && !commits.includes(name)
                && let Some(offset) = partition.offset_to_commit(cx, name)
            {
                offsets.insert(name.clone(), offset);
            }
        }
        if !any_is_uncommitted {
            *self = Self::default();
            return;
        }

        let now = cx.now();
        cx.clock
            .wake_at(*self.hold_all_until.get_or_insert(now + HOLD_ALL_FOR));
        // Neither a failed commit nor a finished record causes a full scan.
        let backoff = cx.options.retry_backoff;
        cx.clock.wake_at(now + backoff.ceiling.max(backoff.first));
        if offsets.is_empty() {
            return;
        }
        if !cx.options.auto_commit {
            self.has_start_to_commit = true;
        } else if cx.clock.poll_retry(&self.retry) {
            cx.clock.back_off(&mut self.retry);
            commits.push_offsets(cx, partitions, offsets, None);
        }
    }

    pub(super) fn holds_all_back(&self, now: Instant) -> bool {
        self.hold_all_until.is_some_and(|until| now < until)
    }

    pub(super) fn take_start_to_commit(&mut self) -> bool {
        mem::take(&mut self.has_start_to_commit)
    }
}
