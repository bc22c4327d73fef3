//! When a partition has reached its end: that of its log, or the offset at which a read stops.

use super::{AssignedPartitions, PartitionStage, PartitionState, StartPoint};
use crate::{consumer::PartitionEof, fetch::FetchPosition, types::TopicPartition};

#[derive(Default)]
pub(crate) struct EndState {
    /// No record from this offset on is handed out. The epoch is that of the leader who named it.
    stop: Option<FetchPosition>,
    /// The position at which the log's end was last reported, since the position last jumped.
    reported_at: Option<i64>,
    /// A fetch has been answered since the position last jumped.
    is_answered: bool,
    /// The log's end when a fetch last had gaps. Whatever the cleaner removed there, it removed for a
    /// later record of the same key, which lies before this offset.
    gaps_filled_at: i64,
}

impl EndState {
    pub(crate) fn stop(&self) -> Option<FetchPosition> {
        self.stop
    }

    pub(crate) fn stop_offset(&self) -> i64 {
        self.stop.map_or(i64::MAX, |stop| stop.offset)
    }

    pub(crate) fn set_stop(&mut self, stop: FetchPosition) {
        self.stop = Some(stop);
    }

    pub(crate) fn note_answered(&mut self, log_end: i64) {
        self.is_answered = true;
        self.gaps_filled_at = self.gaps_filled_at.min(log_end);
    }

    pub(crate) fn note_gaps(&mut self, log_end: i64) {
        self.gaps_filled_at = log_end;
    }

    pub(crate) fn gaps_filled_at(&self) -> i64 {
        self.gaps_filled_at
    }

    pub(super) fn note_jump(&mut self) {
        self.reported_at = None;
        self.is_answered = false;
        self.gaps_filled_at = 0;
    }

    /// The records before the stop went with the topic's former life.
    pub(super) fn take_over_from(&mut self, former: &Self) {
        if former.stop.is_some() {
            self.set_stop(FetchPosition {
                offset: 0,
                epoch: None,
            });
        }
    }
}

impl PartitionState {
    /// The offsets that lie between the position and the stop. `None` without a stop, and while the
    /// position is not known.
    pub(crate) fn offsets_before_stop(&self) -> Option<u64> {
        let stop = self.end.stop?.offset;
        if stop == 0 {
            return Some(0);
        }
        Some(stop.saturating_sub(self.position.get()?.offset).max(0) as u64)
    }

    /// The end that `poll` has yet to report.
    fn due_eof(&self, name: &TopicPartition) -> Option<PartitionEof> {
        if self.stage() != PartitionStage::Active || self.is_paused() {
            return None;
        }
        let eof = |offset, is_stop| PartitionEof {
            partition: name.clone(),
            offset,
            is_stop,
        };
        if self.offsets_before_stop() == Some(0) {
            return Some(eof(self.end.stop_offset(), true));
        }
        let (position, log_end) = (self.position.get()?.offset, self.source.end_offset()?);
        // After a seek past the end that was last seen, that end is out of date.
        let is_at_end = position == log_end || (position > log_end && self.end.is_answered);
        let is_due = is_at_end && !self.has_unread_data() && self.end.reported_at != Some(position);
        is_due.then(|| eof(position, false))
    }

    /// Moves the position to the log's end, once the leader has shown that no batch lies between.
    pub(crate) fn skip_empty_tail(&mut self, log_end: i64) {
        self.jump(StartPoint::At(FetchPosition {
            offset: log_end,
            epoch: self.source.leader_epoch(),
        }));
    }
}

impl AssignedPartitions {
    /// The partition's position or the end of its log has moved. Returns whether `poll` has an end
    /// to report.
    pub(crate) fn check_end(&mut self, name: &TopicPartition) -> bool {
        let Some(at_end) = &mut self.at_end else {
            return false;
        };
        let is_due = self
            .held
            .get(name)
            .and_then(|it| it.due_eof(name))
            .is_some();
        if is_due {
            at_end.insert(name.clone());
        }
        is_due
    }

    /// Part of a full scan.
    pub(super) fn check_all_ends(&mut self) {
        let Some(at_end) = &mut self.at_end else {
            return;
        };
        for (name, partition) in &self.held {
            if partition.due_eof(name).is_some() {
                at_end.insert(name.clone());
            }
        }
    }

    /// Each end is reported once. A partition that has reached its stop is paused.
    pub(crate) fn take_eofs(&mut self) -> Vec<PartitionEof> {
        let mut eofs = Vec::new();
        while let Some(name) = self.at_end.as_mut().and_then(|names| names.pop_first()) {
            let Some(partition) = self.held.get_mut(&name) else {
                continue;
            };
            let Some(eof) = partition.due_eof(&name) else {
                continue;
            };
            partition.end.reported_at = Some(eof.offset);
            if eof.is_stop {
                partition.set_paused(true);
                partition.discard_fetched();
                self.mark_dirty();
            }
            eofs.push(eof);
        }
        eofs
    }
}
