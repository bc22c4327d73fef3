//! Commits the starts that came from the reset policy, for the loops of `processor`, before they handle any record.
//!
//! Otherwise the run after a crash would apply the policy anew, and under `latest` skip all that came in between.

use std::time::{Duration, Instant};

use super::{
    commits::{Commits, Offsets, finished},
    context::{Context, Retry},
    partitions::{Partitions, Stage},
};

/// How long other partitions wait as well, so that a quiet one is safe by the time that any record is handled. One
/// whose leader is down must not hold them up for longer.
const HOLD_ALL_FOR: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Starts {
    /// Set while any start is unsaved.
    hold_all_until: Option<Instant>,
    retry: Retry,
    /// Without automatic commits: a start is known, and `poll` has not returned since.
    wakes_committer: bool,
}

impl Starts {
    pub(super) fn holds_all_back(&self, cx: &Context) -> bool {
        self.hold_all_until.is_some_and(|until| cx.now < until)
    }

    /// Whether `poll` should return even without records, so that its caller can commit a start in a transaction.
    pub(super) fn wake_committer(&mut self) -> bool {
        std::mem::take(&mut self.wakes_committer)
    }

    pub(super) fn step(
        &mut self,
        cx: &mut Context,
        partitions: &mut Partitions,
        commits: &mut Commits,
    ) {
        if !cx.options.commits_starts {
            return;
        }
        let (polls, mut any_unsaved, mut offsets) = (partitions.polls, false, Offsets::new());
        for (name, partition) in partitions.iter_mut() {
            if !partition.has_unsaved_start || partition.stage != Stage::Active {
                continue;
            }
            let start = partition.position();
            if start
                .zip(partition.stored_commit)
                .is_some_and(|(start, (stored, _))| start.offset == stored.offset)
            {
                partition.has_unsaved_start = false;
                continue;
            }
            any_unsaved = true;
            // After an offset out of range, records from before the gap may be unfinished.
            if partition.finished(polls) == start && !commits.includes(name) {
                offsets.extend(finished(cx, partition, polls).map(|offset| (name.clone(), offset)));
            }
        }
        if !any_unsaved {
            *self = Self::default();
            return;
        }
        let hold_all_until = *self.hold_all_until.get_or_insert(cx.now + HOLD_ALL_FOR);
        cx.due(hold_all_until);
        // A failed commit and a finished record bring no walk about.
        cx.due(
            cx.now
                + cx.options
                    .retry_backoff
                    .ceiling
                    .max(cx.options.retry_backoff.first),
        );
        if offsets.is_empty() {
            return;
        }
        if !cx.options.auto_commit {
            self.wakes_committer = true;
        } else if self.retry.is_due(cx) {
            self.retry.back_off(cx);
            commits.push(cx, partitions, offsets, None);
        }
    }
}
