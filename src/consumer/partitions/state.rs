//! One assignment of one partition. Its parts keep their own fields; the changes that concern
//! several of them are here.

use std::{sync::Arc, time::Duration};

use super::{
    buffer::{BufferLoan, FetchBuffer},
    ends::EndState,
    intake::ReadAhead,
    position::{PositionState, StartPoint},
    progress::{CommitState, ReadProgress},
    source::FetchSource,
};
use crate::{
    consumer::{
        Records,
        acks::{AckLedger, AckWindow, FinishedOffsets, NoteOwner},
        context::ConsumerContext,
        signals::PollLoop,
    },
    error::Error,
    fetch::{BatchCursor, FetchPosition, Room, age},
    network::{Metadata, RetryState},
    protocol::Uuid,
    types::{OffsetAndMetadata, TopicPartition},
};

pub(crate) struct PartitionState {
    tag: PartitionTag,
    stage: PartitionStage,
    is_paused: bool,
    /// The error at which the partition stopped, until `seek` or `resume`.
    halted_at: Option<Error>,
    /// A request with the present tag is on its way.
    is_busy: bool,
    /// Of whichever request the partition needs next.
    pub(crate) retry: RetryState,
    pub(crate) position: PositionState,
    pub(crate) source: FetchSource,
    pub(crate) buffer: FetchBuffer,
    /// Present with acks on. Its records come before those of `buffer`.
    pub(crate) read_ahead: Option<Box<ReadAhead>>,
    pub(crate) progress: ReadProgress,
    pub(crate) commits: CommitState,
    pub(crate) end: EndState,
}

/// The state that a request or a loan was made from. An answer under another tag changes nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PartitionTag {
    pub(crate) assignment: u64,
    version: u64,
}

/// In the order in which a partition goes through them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PartitionStage {
    /// `on_partitions_assigned` has not ended, and may yet seek.
    New,
    Active,
    /// It delivers nothing, and waits for its acks and for `on_partitions_revoked`.
    Revoking,
    /// Its last commit is queued, and it takes part in no other.
    Released,
}

impl PartitionState {
    pub(super) fn new(
        name: &TopicPartition,
        assignment: u64,
        stage: PartitionStage,
        metadata: &Metadata,
        poll_loop: Arc<PollLoop>,
        ack_window: Option<&Arc<AckWindow>>,
    ) -> Self {
        let ledger = ack_window.map(|window| AckLedger::new(name, window));
        Self {
            tag: PartitionTag {
                assignment,
                version: 0,
            },
            stage,
            is_paused: false,
            halted_at: None,
            is_busy: false,
            retry: RetryState::default(),
            position: PositionState::default(),
            source: FetchSource::new(name, metadata),
            buffer: FetchBuffer::default(),
            read_ahead: ack_window.map(|_| Box::default()),
            progress: ReadProgress::new(poll_loop, ledger),
            commits: CommitState::default(),
            end: EndState::default(),
        }
    }

    /// Takes over from the same partition in a recreated topic's former life.
    ///
    /// If nothing was handed out, the topic may have been recreated before the assignment. The
    /// group's offset or the application's seek is then one of the new topic.
    pub(super) fn take_over_from(&mut self, former: &Self) {
        let start = if former.progress.has_delivered() {
            StartPoint::Reset {
                from: None,
                is_recreated: true,
            }
        } else if former.position.is_sought() {
            former.position.start()
        } else {
            StartPoint::Committed
        };
        self.jump(start);
        // A leader epoch of the old topic may never come in the new one.
        self.position.forget_epoch();
        self.is_paused = former.is_paused;
        self.end.take_over_from(&former.end);
    }

    /// The position is one of this topic, so it does not outlive it as a seek would.
    pub(crate) fn bind_to_topic(&mut self, topic_id: Uuid) {
        self.source.set_topic_id(topic_id);
        self.position.forget_seek();
    }

    pub(super) fn handle_metadata(&mut self, cx: &ConsumerContext, name: &TopicPartition) {
        let former_epoch = self.source.leader_epoch();
        let is_deleted = cx.missing_topics.is_deleted(name.topic());
        if !self.source.handle_metadata(name, &cx.metadata, is_deleted) {
            return;
        }
        // Unread data from the former leader may not be in the new leader's log, and a request that
        // the former leader never answers must not keep the partition busy.
        if self.source.leader_epoch() != former_epoch || self.is_busy {
            self.discard_fetched();
        }
        // An epoch falls only when a topic without an id is recreated. The position's epoch will
        // then never come.
        if self.source.leader_epoch() < former_epoch {
            self.position.forget_epoch();
        }
        self.retry = RetryState::default();
    }

    pub(crate) fn tag(&self) -> PartitionTag {
        self.tag
    }

    /// Whether `offset` was read under this assignment.
    pub(crate) fn is_origin_of(&self, offset: &OffsetAndMetadata) -> bool {
        offset.assignment == Some(self.tag.assignment)
    }

    pub(crate) fn stage(&self) -> PartitionStage {
        self.stage
    }

    pub(crate) fn set_stage(&mut self, stage: PartitionStage) {
        self.stage = stage;
        if stage == PartitionStage::Revoking {
            self.discard_fetched();
            if let Some(ledger) = self.progress.ledger() {
                ledger.revoke();
            }
        }
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// Resuming also lets a halted partition try again.
    pub(crate) fn set_paused(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
        if !is_paused {
            self.halted_at = None;
            self.note_change_to_intake();
        }
    }

    fn note_change_to_intake(&self) {
        if let Some(ledger) = self.progress.ledger() {
            ledger.note_change();
        }
    }

    pub(super) fn read_ahead(&self) -> Option<&ReadAhead> {
        self.read_ahead.as_deref()
    }

    /// Whether anything is fetched and not handed out.
    pub(crate) fn has_unread_data(&self) -> bool {
        !self.buffer.is_empty() || self.read_ahead().is_some_and(|ahead| !ahead.is_empty())
    }

    pub(crate) fn has_more_in_log(&self) -> bool {
        self.source.end_offset() > Some(self.buffer.fetch_offset())
    }

    /// With acks on, a partition is fetched only when it runs low.
    pub(crate) fn wants_fetch(&self) -> bool {
        self.read_ahead()
            .is_none_or(|ahead| ahead.wants_fetch(&self.buffer))
    }

    pub(crate) fn halted_at(&self) -> Option<&Error> {
        self.halted_at.as_ref()
    }

    /// Stops the partition until `seek` or `resume`. Returns the error for `poll`.
    pub(crate) fn halt(&mut self, name: &TopicPartition, error: Error) -> Error {
        self.discard_fetched();
        self.halted_at.insert(error.with_partition(name)).clone()
    }

    /// Halts at a batch that cannot be read, which starts at the position.
    pub(super) fn halt_at_fault(&mut self, name: &TopicPartition, fault: Error) -> Error {
        let offset = self.position.get().map_or(0, |position| position.offset);
        let error = fault
            .context(format_args!("cannot read offset {offset} of {name}"))
            .with_offset(offset)
            .advice("The partition is paused until you seek or resume");
        self.halt(name, error)
    }

    /// Whether `poll` may hand out the partition's records.
    pub(crate) fn is_flowing(&self) -> bool {
        self.stage == PartitionStage::Active
            && !self.is_paused
            && self.halted_at.is_none()
            && !self.position.has_uncommitted_start()
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.is_busy
    }

    /// Returns the tag for the request to carry.
    pub(crate) fn start_request(&mut self) -> PartitionTag {
        self.is_busy = true;
        self.tag
    }

    /// Returns whether the request is still current.
    pub(crate) fn finish_request(&mut self, tag: PartitionTag) -> bool {
        if self.tag == tag {
            self.is_busy = false;
        }
        self.tag == tag
    }

    /// The application has chosen where to go on.
    pub(crate) fn seek(&mut self, start: StartPoint) {
        self.jump(start);
        self.halted_at = None;
        self.position.note_seek();
        if let (Some(ledger), StartPoint::At(position)) = (self.progress.ledger(), start) {
            ledger.seek(position.offset);
        }
    }

    /// Moves the position by other means than reading.
    pub(crate) fn jump(&mut self, start: StartPoint) {
        self.position.jump(start);
        self.progress.forget_times();
        self.commits.allow_lower();
        self.end.note_jump();
        self.retry = RetryState::default();
        self.discard_fetched();
        if let Some(read_ahead) = &mut self.read_ahead {
            read_ahead.inherit(None);
        }
    }

    /// Starts at the group's offset. With acks on, it will skip what the offset notes as finished.
    pub(crate) fn start_at_committed(
        &mut self,
        cx: &ConsumerContext,
        name: &TopicPartition,
        committed: &OffsetAndMetadata,
    ) {
        self.jump(StartPoint::At(committed.into()));
        self.commits.note_stored(committed, cx.now());
        if let Some(read_ahead) = &mut self.read_ahead
            && cx.options.notes_finished
        {
            let owner = note_owner(cx, name, committed.offset);
            read_ahead.inherit(FinishedOffsets::from_note(&committed.metadata, owner));
        }
    }

    /// Drops all that is not handed out, and makes every reply on its way and every loan stale.
    pub(crate) fn discard_fetched(&mut self) {
        if let Some(read_ahead) = &mut self.read_ahead {
            read_ahead.clear();
            self.note_change_to_intake();
        }
        self.discard_unread();
    }

    /// The same, but the read-ahead stays.
    pub(crate) fn discard_unread(&mut self) {
        self.tag.version += 1;
        self.is_busy = false;
        self.buffer
            .restart_at(self.read_position().map_or(0, |position| position.offset));
    }

    /// Where the buffer is read on from.
    fn read_position(&self) -> Option<FetchPosition> {
        self.read_ahead()
            .and_then(ReadAhead::end)
            .or(self.position.get())
    }

    pub(super) fn lend(&mut self, name: TopicPartition) -> Option<BufferLoan> {
        if !self.buffer.leave_ready_queue() {
            return None;
        }
        if !self.is_flowing() {
            self.buffer.close_batch();
            return None;
        }
        let stop = self.end.stop_offset();
        self.buffer
            .lend(name, self.tag, self.read_position()?, stop)
    }

    pub(super) fn cursor(&mut self, name: &TopicPartition) -> Option<BatchCursor> {
        if !self.is_flowing() {
            return None;
        }
        let from = self.position.get()?.offset;
        let fetch = self.buffer.first_fetch()?;
        fetch.cursor((name, self.tag.assignment), from)
    }

    /// Makes one whole poll of the next `count` records, which a cursor has handed out.
    pub(super) fn follow_cursor(&mut self, name: &TopicPartition, count: usize) {
        let origin = (name, self.tag.assignment);
        if let Some(start) = self.position.get()
            && let mut next = start
            && let Some(fetch) = self.buffer.first_fetch()
            && let Some(run) = fetch.follow_cursor(origin, &mut next, count)
        {
            self.progress.poll_loop().finish_last_poll();
            self.progress.note_delivery(start, run.first_timestamp());
            self.position.advance(next);
        }
    }

    /// A position moves forward only here, in `follow_cursor`, and past a read-ahead's records in
    /// `hand_out`.
    pub(super) fn take_back(&mut self, loan: BufferLoan) -> TopicPartition {
        if self.read_ahead().and_then(ReadAhead::end).is_none() {
            self.position.advance(loan.position);
        }
        self.buffer.take_back(loan)
    }

    /// Adds up to `most` records of the read-ahead to `records`.
    pub(super) fn hand_out(&mut self, most: usize, room: &mut Room, records: &mut Records) {
        if let Some(start) = self.position.get()
            && let Some(read_ahead) = &mut self.read_ahead
            && let Some(ledger) = self.progress.ledger()
            && let Some(next) = read_ahead.hand_out(ledger, most, room, records)
        {
            self.progress.note_delivery(start, None);
            self.progress
                .note_time_reached(records.last_run_timestamp());
            self.position.advance(next);
        }
    }

    /// Whether the position comes from a newer leader than the metadata knows of (KIP-320).
    pub(crate) fn is_ahead_of_metadata(&self) -> bool {
        self.position.is_ahead_of(self.source.leader_epoch())
    }

    /// Whether the position is known, and fit to be asked of the leader.
    pub(crate) fn has_valid_position(&self) -> bool {
        self.position.is_valid_under(self.source.leader_epoch())
    }

    pub(crate) fn lag(&self) -> Option<i64> {
        self.lag_from(self.position.get()?)
    }

    /// Records that are handed out and unfinished count too.
    pub(crate) fn lag_of_work(&self) -> Option<i64> {
        self.lag_from(self.finished()?)
    }

    fn lag_from(&self, position: FetchPosition) -> Option<i64> {
        let end_offset = self.source.newest_end()?;
        Some(end_offset.saturating_sub(position.offset).max(0))
    }

    /// The age of the first unfinished record, given the [lag](Self::lag_of_work) in offsets.
    pub(crate) fn lag_time(&self, lag: i64, wall_clock_ms: i64) -> Option<Duration> {
        if lag == 0 {
            return Some(Duration::ZERO);
        }
        let timestamp = self
            .progress
            .first_unfinished_timestamp()
            .or_else(|| self.read_ahead()?.first_timestamp())
            .or_else(|| self.buffer.first_timestamp())
            .or(self.progress.time_reached())?;
        Some(age(timestamp, wall_clock_ms))
    }

    /// The end offset is current. If nothing is left to read, no record to come is older than now.
    /// If something is and no time is known, the lag can at least be counted from now.
    pub(crate) fn note_end_is_current(&mut self, wall_clock_ms: i64) {
        if self.lag() == Some(0) || self.progress.time_reached().is_none() {
            self.progress.note_time_reached(Some(wall_clock_ms));
        }
    }

    /// How far the application has finished.
    pub(crate) fn finished(&self) -> Option<FetchPosition> {
        let position = self.position.get()?;
        match self.progress.first_unfinished() {
            Some(unfinished) if unfinished.offset < position.offset => Some(unfinished),
            _ => Some(position),
        }
    }

    pub(crate) fn has_unfinished_records(&self) -> bool {
        self.finished() != self.position.get()
    }

    /// What a commit of positions takes from this partition, if anything.
    pub(crate) fn offset_to_commit(
        &self,
        cx: &ConsumerContext,
        name: &TopicPartition,
    ) -> Option<OffsetAndMetadata> {
        let finished = self.finished()?;
        if self.stage == PartitionStage::Released {
            return None;
        }
        let note = self.note_of_finished(cx, name, finished.offset);
        if !self
            .commits
            .needs_commit(finished, note.as_deref(), cx.now())
        {
            return None;
        }
        let offset = OffsetAndMetadata {
            assignment: Some(self.tag.assignment),
            metadata: note.unwrap_or_default(),
            ..finished.offset.into()
        };
        Some(offset.with_leader_epoch(finished.epoch))
    }

    /// What is finished past `offset`, as a commit's metadata. `None` if the consumer writes none.
    fn note_of_finished(
        &self,
        cx: &ConsumerContext,
        name: &TopicPartition,
        offset: i64,
    ) -> Option<String> {
        if !cx.writes_notes {
            return None;
        }
        let finished = self.read_ahead()?.finished_offsets(
            offset..self.position.get()?.offset,
            &self.progress.ledger()?.unfinished(),
            self.source.topic_id(),
        );
        Some(finished.to_note(note_owner(cx, name, offset)))
    }
}

fn note_owner<'a>(cx: &'a ConsumerContext, name: &'a TopicPartition, offset: i64) -> NoteOwner<'a> {
    NoteOwner {
        group: &cx.options.group.group_id,
        partition: name,
        offset,
    }
}
