//! Where a partition's reading goes on, and whether that place is known to be in the leader's log.

use std::time::{Duration, Instant};

use crate::{fetch::FetchPosition, step_clock::StepClock};

/// An offset that was copied from another cluster, or from a topic's former life, has a leader
/// epoch that never comes.
const EPOCH_WAIT: Duration = Duration::from_secs(30);

/// The position, or how to find it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum StartPoint {
    /// The group's committed offset.
    #[default]
    Committed,
    /// `auto.offset.reset` decides. `from` is the offset that was out of range.
    Reset {
        from: Option<i64>,
        is_recreated: bool,
    },
    Time {
        /// A timestamp, `EARLIEST` or `LATEST`.
        time: i64,
        cause: TimeLookupCause,
        /// The log's end from before the time was looked up: the answer if no record is that late.
        log_end: Option<FetchPosition>,
    },
    At(FetchPosition),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TimeLookupCause {
    Seek,
    Reset { from: Option<i64> },
}

#[derive(Default)]
pub(crate) struct PositionState {
    start: StartPoint,
    /// The application has chosen the start, and no fetch has succeeded since.
    is_sought: bool,
    /// A call waits for the position, so it is looked up even in a partition that is not `Active`.
    is_awaited: bool,
    /// The start came from the reset policy, and must be committed before the partition delivers.
    has_uncommitted_start: bool,
    /// The leader epoch under which the position was last found to be in the log (KIP-320).
    validated_under: Option<i32>,
    epoch_wait: EpochWait,
}

/// The wait for metadata that has caught up with the position's leader epoch. Afterwards the leader
/// that the metadata names is asked after all, but its OFFSET_OUT_OF_RANGE is not believed.
#[derive(Clone, Copy, Default, PartialEq)]
enum EpochWait {
    #[default]
    NotBegun,
    Until(Instant),
    Over,
}

impl PositionState {
    pub(crate) fn get(&self) -> Option<FetchPosition> {
        match self.start {
            StartPoint::At(position) => Some(position),
            _ => None,
        }
    }

    pub(crate) fn start(&self) -> StartPoint {
        self.start
    }

    /// The group has no offset, or there is no group.
    pub(crate) fn fall_back_to_reset(&mut self) {
        self.start = StartPoint::Reset {
            from: None,
            is_recreated: false,
        };
    }

    /// The reset policy has chosen `time`.
    pub(crate) fn reset_to(&mut self, time: i64, from: Option<i64>, must_commit: bool) {
        self.start = StartPoint::Time {
            time,
            cause: TimeLookupCause::Reset { from },
            log_end: None,
        };
        self.has_uncommitted_start = must_commit;
    }

    pub(crate) fn set_log_end(&mut self, position: FetchPosition) {
        if let StartPoint::Time { log_end, .. } = &mut self.start {
            *log_end = Some(position);
        }
    }

    pub(super) fn jump(&mut self, start: StartPoint) {
        self.start = start;
        self.validated_under = None;
        self.epoch_wait = EpochWait::NotBegun;
    }

    pub(super) fn advance(&mut self, position: FetchPosition) {
        self.start = StartPoint::At(position);
    }

    pub(super) fn note_seek(&mut self) {
        self.is_sought = true;
        self.has_uncommitted_start = false;
    }

    pub(super) fn forget_seek(&mut self) {
        self.is_sought = false;
    }

    pub(super) fn is_sought(&self) -> bool {
        self.is_sought
    }

    pub(super) fn is_seeking_by_time(&self) -> bool {
        matches!(
            self.start,
            StartPoint::Time {
                cause: TimeLookupCause::Seek,
                ..
            }
        )
    }

    pub(crate) fn is_awaited(&self) -> bool {
        self.is_awaited
    }

    pub(crate) fn set_awaited(&mut self) {
        self.is_awaited = true;
    }

    pub(crate) fn has_uncommitted_start(&self) -> bool {
        self.has_uncommitted_start
    }

    pub(crate) fn note_start_committed(&mut self) {
        self.has_uncommitted_start = false;
    }

    /// A fetch from the position has succeeded. Its records are in the present leader's log,
    /// whatever epoch they were written in.
    pub(crate) fn note_fetched(&mut self, leader_epoch: Option<i32>) {
        self.note_validated(leader_epoch);
        self.is_sought = false;
    }

    pub(crate) fn note_validated(&mut self, leader_epoch: Option<i32>) {
        self.validated_under = leader_epoch;
    }

    /// The position's epoch, if a newer leader may have cut the log below the position and has not
    /// been asked yet (KIP-320).
    pub(crate) fn epoch_to_validate(&self, leader_epoch: Option<i32>) -> Option<i32> {
        let epoch = self.epoch()?;
        (Some(epoch) < leader_epoch && self.validated_under != leader_epoch).then_some(epoch)
    }

    pub(crate) fn epoch(&self) -> Option<i32> {
        self.get()?.epoch
    }

    pub(super) fn forget_epoch(&mut self) {
        match &mut self.start {
            StartPoint::At(position) => position.epoch = None,
            // The end is from the same log as the epoch, so it is looked up again.
            StartPoint::Time { log_end, .. } => *log_end = None,
            StartPoint::Committed | StartPoint::Reset { .. } => {}
        }
    }

    pub(super) fn is_ahead_of(&self, leader_epoch: Option<i32>) -> bool {
        leader_epoch.is_some() && self.epoch() > leader_epoch
    }

    pub(crate) fn wait_for_epoch(&mut self, clock: &mut StepClock) {
        if self.epoch_wait == EpochWait::NotBegun {
            self.epoch_wait = EpochWait::Until(clock.now() + EPOCH_WAIT);
        }
        if let EpochWait::Until(deadline) = self.epoch_wait
            && clock.poll_deadline(deadline)
        {
            self.epoch_wait = EpochWait::Over;
        }
    }

    pub(super) fn is_valid_under(&self, leader_epoch: Option<i32>) -> bool {
        let waits_for_epoch = self.is_ahead_of(leader_epoch) && self.epoch_wait != EpochWait::Over;
        self.get().is_some() && self.epoch_to_validate(leader_epoch).is_none() && !waits_for_epoch
    }
}
