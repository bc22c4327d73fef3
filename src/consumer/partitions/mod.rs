//! The partitions that the consumer holds: Java's `SubscriptionState`, without the subscription.
//!
//! Polls, fetches and commits come far more often than anything else, so none of them may cost a
//! look at every partition. They reach a partition through `get_mut`. Every other change goes
//! through `edit` or `edit_all`, which mark the set dirty, and the next step is then a full scan.

mod buffer;
mod ends;
mod intake;
mod position;
mod progress;
mod source;
mod state;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Instant,
};

pub(super) use self::{
    buffer::BufferLoan,
    intake::{AckIntake, AckLimits, CopiedTurn, CopyOrder},
    position::{StartPoint, TimeLookupCause},
    state::{PartitionStage, PartitionState, PartitionTag},
};
use super::{ConsumerEvent, context::ConsumerContext, signals::PollLoop};
use crate::{
    error::{Error, ErrorKind, Result},
    fetch::BatchCursor,
    group::OwnedPartitions,
    network::Metadata,
    protocol::Uuid,
    types::{OffsetAndMetadata, TopicPartition},
};

pub(super) type PartitionTags = BTreeMap<TopicPartition, PartitionTag>;

pub(crate) struct AssignedPartitions {
    held: BTreeMap<TopicPartition, PartitionState>,
    /// Partitions with fetched data, in the order of their turns.
    ready: VecDeque<TopicPartition>,
    /// Numbers each assignment of a partition, so that an offset or an ack can name its own.
    last_assignment: u64,
    is_dirty: bool,
    /// The only partitions that can have got further since positions were last committed. It is
    /// `None` if any may have.
    moved: Option<BTreeSet<TopicPartition>>,
    /// The loop that reads a newly assigned partition.
    poll_loop: Arc<PollLoop>,
    /// Present with acks on.
    intake: Option<AckIntake>,
    may_have_unreported_drops: bool,
    /// The partitions that have an end to report. Present if ends are watched.
    at_end: Option<BTreeSet<TopicPartition>>,
}

impl AssignedPartitions {
    pub(crate) fn new(
        poll_loop: Arc<PollLoop>,
        intake: Option<AckIntake>,
        watches_ends: bool,
    ) -> Self {
        Self {
            held: BTreeMap::new(),
            ready: VecDeque::new(),
            last_assignment: 0,
            is_dirty: true,
            moved: None,
            poll_loop,
            intake,
            may_have_unreported_drops: false,
            at_end: watches_ends.then(BTreeSet::new),
        }
    }

    /// Replaces any earlier assignment of the partition.
    pub(crate) fn add(
        &mut self,
        name: TopicPartition,
        stage: PartitionStage,
        metadata: &Metadata,
    ) -> &mut PartitionState {
        self.remove(&name);
        self.last_assignment += 1;
        let partition = PartitionState::new(
            &name,
            self.last_assignment,
            stage,
            metadata,
            self.poll_loop.clone(),
            self.intake.as_ref().map(AckIntake::window),
        );
        self.held.entry(name).or_insert(partition)
    }

    pub(crate) fn remove(&mut self, name: &TopicPartition) {
        self.note_new_assignment();
        self.held.remove(name);
    }

    pub(crate) fn clear(&mut self) {
        self.note_new_assignment();
        self.held.clear();
        self.ready.clear();
    }

    fn note_new_assignment(&mut self) {
        self.mark_dirty();
        if let Some(intake) = &mut self.intake {
            intake.note_new_assignment();
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.held.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &TopicPartition> {
        self.held.keys()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&TopicPartition, &PartitionState)> {
        self.held.iter()
    }

    pub(crate) fn get(&self, name: &TopicPartition) -> Option<&PartitionState> {
        self.held.get(name)
    }

    /// For fetching, reading and committing, which give no other part anything to do.
    pub(crate) fn get_mut(&mut self, name: &TopicPartition) -> Option<&mut PartitionState> {
        self.held.get_mut(name)
    }

    /// As [`get_mut`](Self::get_mut), for all.
    pub(crate) fn iter_mut(
        &mut self,
    ) -> impl Iterator<Item = (&TopicPartition, &mut PartitionState)> {
        self.held.iter_mut()
    }

    /// Marks the set dirty.
    pub(crate) fn edit(&mut self, name: &TopicPartition) -> Option<&mut PartitionState> {
        self.mark_dirty();
        self.held.get_mut(name)
    }

    /// Marks the set dirty.
    pub(crate) fn edit_all(
        &mut self,
    ) -> impl Iterator<Item = (&TopicPartition, &mut PartitionState)> {
        self.mark_dirty();
        self.held.iter_mut()
    }

    /// Edits those of the sorted `rows` that are held, in one pass.
    pub(crate) fn edit_each<T>(
        &mut self,
        rows: &[(TopicPartition, T)],
        mut change: impl FnMut(&mut PartitionState, &T),
    ) {
        let mut row_of = sorted_lookup(rows);
        for (name, partition) in self.edit_all() {
            if let Some(row) = row_of(name) {
                change(partition, row);
            }
        }
    }

    pub(crate) fn mark_dirty(&mut self) {
        self.is_dirty = true;
        self.moved = None;
    }

    pub(crate) fn is_dirty(&self) -> bool {
        self.is_dirty
    }

    pub(crate) fn finish_full_scan(&mut self) {
        self.is_dirty = false;
        self.check_all_ends();
    }

    pub(crate) fn note_move(&mut self, name: &TopicPartition) {
        self.check_end(name);
        if let Some(moved) = &mut self.moved
            && !moved.contains(name)
        {
            moved.insert(name.clone());
        }
    }

    pub(crate) fn knows_moves(&self) -> bool {
        self.moved.is_some()
    }

    /// Visits the partitions that may have moved since the last call.
    pub(crate) fn take_moved(&mut self, mut visit: impl FnMut(&TopicPartition, &PartitionState)) {
        let moved = self
            .moved
            .get_or_insert_with(|| self.held.keys().cloned().collect());
        moved.retain(|name| {
            let Some(partition) = self.held.get(name) else {
                return false;
            };
            // Unfinished records finish without notice, so their partition stays in the set. This
            // is asked first, because another task may finish an ack between the two questions.
            let stays = partition.has_unfinished_records();
            visit(name, partition);
            stays
        });
    }

    /// Gives the partition a turn after all others, if it has data and no turn yet.
    pub(crate) fn mark_ready(&mut self, name: TopicPartition) {
        if self
            .held
            .get_mut(&name)
            .is_some_and(|partition| partition.buffer.join_ready_queue())
        {
            self.ready.push_back(name);
        }
    }

    /// Takes the fetched data out of the partition whose turn it is, to be read without the lock.
    pub(crate) fn lend_next(&mut self) -> Option<BufferLoan> {
        loop {
            let name = self.ready.pop_front()?;
            let Some(partition) = self.held.get_mut(&name) else {
                continue;
            };
            if let Some(loan) = partition.lend(name) {
                return Some(loan);
            }
        }
    }

    /// On the batch that is open in the partition whose turn it is.
    pub(crate) fn cursor(&mut self) -> Option<BatchCursor> {
        let name = self.ready.front()?;
        self.held.get_mut(name)?.cursor(name)
    }

    /// The [`cursor`](Self::cursor) has handed out `count` records, of which all but the last are
    /// finished. Nothing else has changed since it was made.
    pub(crate) fn follow_cursor(&mut self, count: usize) {
        if let Some(name) = self.ready.front().cloned()
            && let Some(partition) = self.held.get_mut(&name)
        {
            partition.follow_cursor(&name, count - 1);
            partition.follow_cursor(&name, 1);
            self.note_move(&name);
        }
    }

    /// Puts back what is left of a loan that is still current. A partition with an open batch keeps
    /// its turn, so that only one batch at a time is decompressed. So does one that `has_fault`.
    pub(crate) fn take_back(&mut self, loan: BufferLoan, has_fault: bool) {
        let Some(partition) = self.held.get_mut(&loan.name) else {
            return;
        };
        let keeps_turn = has_fault || loan.has_open_batch();
        let name = partition.take_back(loan);
        let is_ready = partition.buffer.join_ready_queue();
        self.note_move(&name);
        if !is_ready {
            return;
        }
        if keeps_turn {
            self.ready.push_front(name);
        } else {
            self.ready.push_back(name);
        }
    }

    /// Ends a loan that is still current at a batch that cannot be read. Returns the error for
    /// `poll`.
    pub(crate) fn halt_lender(&mut self, loan: BufferLoan, fault: Error) -> Error {
        let Some(partition) = self.edit(&loan.name) else {
            return fault;
        };
        let name = partition.take_back(loan);
        partition.halt_at_fault(&name, fault)
    }

    /// The records of the consumer's last poll are finished.
    pub(crate) fn finish_last_poll(&self) {
        self.poll_loop.finish_last_poll();
    }

    /// Whether the partition has been neither away nor recreated since `offset` was read.
    pub(crate) fn still_holds(&self, name: &TopicPartition, offset: &OffsetAndMetadata) -> bool {
        self.get(name)
            .is_some_and(|partition| partition.is_origin_of(offset))
    }

    /// The group has stored `offset`.
    pub(crate) fn note_stored(
        &mut self,
        name: &TopicPartition,
        offset: &OffsetAndMetadata,
        now: Instant,
    ) {
        let Some(partition) = self.get_mut(name) else {
            return;
        };
        partition.commits.note_stored(offset, now);
        if partition.position.has_uncommitted_start() {
            self.mark_dirty();
        }
    }

    /// Follows new leaders and topic ids. Returns the partitions whose topic was recreated, sorted.
    pub(crate) fn handle_metadata(&mut self, cx: &mut ConsumerContext) -> Vec<TopicPartition> {
        let mut recreated = Vec::new();
        for (name, partition) in self.edit_all() {
            if partition
                .source
                .is_recreated(cx.metadata.topic_id(name.topic()))
            {
                recreated.push(name.clone());
            } else {
                partition.handle_metadata(cx, name);
            }
        }
        let topics: BTreeSet<&str> = recreated.iter().map(TopicPartition::topic).collect();
        for topic in topics {
            cx.emit(ConsumerEvent::TopicRecreated {
                topic: topic.into(),
            });
        }
        // As a new assignment, so that acks and commits of the old topic's records change nothing.
        for name in &recreated {
            let Some(old) = self.held.remove(name) else {
                continue;
            };
            self.add(name.clone(), old.stage(), &cx.metadata)
                .take_over_from(&old);
        }
        recreated
    }

    /// Tells of newly dropped acks at once, even while the application is away from `poll`.
    pub(crate) fn notice_dropped_acks(&mut self, cx: &mut ConsumerContext) {
        if !self
            .intake
            .as_ref()
            .is_some_and(|intake| intake.window().take_drop_signal())
        {
            return;
        }
        self.may_have_unreported_drops = true;
        for (name, partition) in &self.held {
            if let Some(offset) = partition
                .progress
                .ledger()
                .and_then(|ledger| ledger.take_new_drop())
            {
                cx.emit(ConsumerEvent::AckDropped {
                    partition: name.clone(),
                    offset,
                });
            }
        }
    }

    /// Halts the first partition with a dropped ack. The error is made only as `poll` returns it,
    /// so that it covers every drop so far.
    pub(crate) fn check_dropped_acks(&mut self, cx: &mut ConsumerContext) -> Result<()> {
        self.notice_dropped_acks(cx);
        if !self.may_have_unreported_drops {
            return Ok(());
        }
        for (name, partition) in self.edit_all() {
            // A seek by time may yet bring the records again. The ledger signals when that is
            // known.
            if partition.stage() != PartitionStage::Active
                || partition.position.is_seeking_by_time()
            {
                continue;
            }
            if let Some((dropped, lowest)) = partition
                .progress
                .ledger()
                .and_then(|ledger| ledger.report_drops())
            {
                let message = format!(
                    "the ack of offset {dropped} in {name} was dropped, so no commit can pass that record. \
                     The partition is paused: seek to {lowest} to get the unfinished records again"
                );
                let error = Error::new(ErrorKind::Application, message).with_offset(lowest);
                return Err(partition.halt(name, error));
            }
        }
        self.may_have_unreported_drops = false;
        Ok(())
    }
}

impl OwnedPartitions for AssignedPartitions {
    fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    fn to_set(&self) -> BTreeSet<TopicPartition> {
        self.names().cloned().collect()
    }

    fn topic_id(&self, partition: &TopicPartition) -> Option<Uuid> {
        Some(self.get(partition)?.source.topic_id())
    }
}

pub(super) fn not_assigned(name: &TopicPartition) -> Error {
    let message = format_args!("{name} is not assigned to this consumer");
    Error::new(ErrorKind::NotAssigned, message).with_partition(name)
}

/// Finds names in the sorted `rows` without a search. They must be asked for in order.
pub(super) fn sorted_lookup<'a, T>(
    mut rows: &'a [(TopicPartition, T)],
) -> impl FnMut(&TopicPartition) -> Option<&'a T> {
    move |name| {
        let passed = rows.iter().take_while(|(other, _)| other < name).count();
        rows = &rows[passed..];
        let (other, row) = rows.first()?;
        other.cmp(name).is_eq().then_some(row)
    }
}
