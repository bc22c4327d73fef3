//! The partitions that the consumer holds, and how far it has come in each.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use super::{
    context::{Context, Retry},
    positions::EpochWait,
    reader::Chunk,
};
use crate::{
    consumer::{
        acks::{Ledger, Window},
        events::ConsumerEvent,
    },
    error::{Error, ErrorKind, Result},
    network::Metadata,
    protocol::Uuid,
    types::{OffsetAndMetadata, TopicPartition},
};

/// The next offset to hand out, and the leader epoch of the record before it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::consumer) struct Position {
    pub(in crate::consumer) offset: i64,
    pub(in crate::consumer) epoch: Option<i32>,
}

impl From<&OffsetAndMetadata> for Position {
    fn from(next: &OffsetAndMetadata) -> Self {
        Self {
            offset: next.offset,
            epoch: next.leader_epoch,
        }
    }
}

/// Where reading goes on, or how to find that out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::consumer) enum Start {
    Committed,
    /// `auto.offset.reset` decides. `from` is the offset that was out of range.
    Reset {
        from: Option<i64>,
        recreated: bool,
    },
    /// A time, or `EARLIEST` or `LATEST`.
    Time {
        time: i64,
        reset_from: Option<Option<i64>>,
        /// The end of the log from before the time was looked up, which is the answer if no record is that late.
        end: Option<Position>,
    },
    At(Position),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    /// The listener has not finished with its assignment, and may yet seek.
    New,
    Active,
    Leaving,
    /// Its last commit is queued, and it takes part in no other.
    Released,
}

/// The state that a request about one partition was built from.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::consumer) struct Tag {
    pub(super) assignment: u64,
    version: u64,
}

pub(in crate::consumer) type Tags = BTreeMap<TopicPartition, Tag>;

pub(super) struct Partition {
    pub(super) tag: Tag,
    pub(super) stage: Stage,
    pub(super) paused: bool,
    /// The error at which the partition stopped, until `seek` or `resume`.
    pub(super) halted: Option<Error>,
    /// Someone waits for the position, so it is looked up even while the partition is new or leaving.
    pub(super) position_wanted: bool,

    pub(super) start: Start,
    /// Whether the application has chosen the start, and no fetch has succeeded since.
    pub(super) is_sought: bool,
    /// Whether the start came from the reset policy, and must be committed before the partition delivers.
    pub(super) has_unsaved_start: bool,
    /// Past the position by what is in `chunks`.
    pub(super) fetch_offset: i64,
    /// The leader epoch under which the position was last found to be in the log.
    pub(super) validated_in: Option<i32>,
    pub(super) epoch_wait: EpochWait,
    /// A request with the present tag is on its way.
    pub(super) busy: bool,
    pub(super) retry: Retry,
    pub(super) chunks: VecDeque<Chunk>,
    in_line: bool,

    pub(super) topic_id: Uuid,
    pub(super) leader: Option<i32>,
    pub(super) leader_epoch: Option<i32>,
    /// The replica that the leader recommends, and until when.
    pub(super) follower: Option<(i32, Instant)>,
    /// The high watermark, or under `read_committed` the last stable offset.
    pub(super) end: Option<i64>,

    /// The poll that last handed out records, and the position before it.
    pub(super) in_hand: Option<(u64, Position)>,
    pub(super) ledger: Option<Arc<Ledger>>,
    /// The offset of the last commit asked for since the position last jumped.
    pub(super) requested_commit: Option<i64>,
    /// What the broker is known to hold, and since when. After a truncation the same offset comes in another epoch.
    pub(super) stored_commit: Option<(Position, Instant)>,
}

/// Polls, fetches and commits come far more often than anything else, so none may cost a walk over all partitions.
pub(super) struct Partitions {
    held: BTreeMap<TopicPartition, Partition>,
    /// Partitions with fetched data, in the order of their turns.
    line: VecDeque<TopicPartition>,
    assignments: u64,
    /// Whether anything but fetching, reading and committing may have changed a partition since the last walk over all.
    disturbed: bool,
    /// The only partitions that can have got further since the last snapshot, unless a disturbance made that unknown.
    moved: Option<BTreeSet<TopicPartition>>,
    pub(super) window: Option<Arc<Window>>,
    may_have_unreported_drops: bool,
    /// Counts the times that the application came back, and so vouched for what it was given before.
    pub(super) polls: u64,
}

impl Partitions {
    pub(super) fn new(window: Option<Arc<Window>>) -> Self {
        let (held, line) = Default::default();
        Self {
            held,
            line,
            assignments: 0,
            disturbed: true,
            moved: None,
            window,
            may_have_unreported_drops: false,
            polls: 0,
        }
    }

    pub(super) fn disturb(&mut self) {
        (self.disturbed, self.moved) = (true, None);
    }

    pub(super) fn is_disturbed(&self) -> bool {
        self.disturbed
    }

    pub(super) fn walked(&mut self) {
        self.disturbed = false;
    }

    fn held_mut(&mut self) -> &mut BTreeMap<TopicPartition, Partition> {
        self.disturb();
        &mut self.held
    }

    /// For fetching, reading and committing alone.
    pub(super) fn progress_mut(&mut self, name: &TopicPartition) -> Option<&mut Partition> {
        self.held.get_mut(name)
    }

    pub(super) fn note_move(&mut self, name: &TopicPartition) {
        self.moved.as_mut().map(|names| names.insert(name.clone()));
    }

    pub(super) fn knows_moves(&self) -> bool {
        self.moved.is_some()
    }

    /// What `news` finds to commit in the partitions that may have moved since the last call.
    pub(super) fn take_news<T>(
        &mut self,
        news: impl Fn(&Partition) -> Option<T>,
    ) -> BTreeMap<TopicPartition, T> {
        let mut found = Vec::new();
        let mut stays = |name: &TopicPartition, partition: &Partition| {
            // Open acks and records in hand finish without a word to anyone here.
            let unfinished = partition.finished(self.polls) != partition.position();
            found.extend(news(partition).map(|news| (name.clone(), news)));
            unfinished
        };
        match &mut self.moved {
            Some(names) => names.retain(|name| {
                self.held
                    .get(name)
                    .is_some_and(|partition| stays(name, partition))
            }),
            unknown => {
                let names = self
                    .held
                    .iter()
                    .filter(|(name, partition)| stays(name, partition));
                *unknown = Some(names.map(|(name, _)| name.clone()).collect());
            }
        }
        BTreeMap::from_iter(found)
    }

    pub(super) fn add(
        &mut self,
        name: TopicPartition,
        stage: Stage,
        metadata: &Metadata,
    ) -> &mut Partition {
        self.assignments += 1;
        let info = metadata.partition(&name);
        let partition = Partition {
            tag: Tag {
                assignment: self.assignments,
                version: 0,
            },
            stage,
            paused: false,
            halted: None,
            position_wanted: false,
            start: Start::Committed,
            is_sought: false,
            has_unsaved_start: false,
            fetch_offset: 0,
            validated_in: None,
            epoch_wait: EpochWait::NotBegun,
            busy: false,
            retry: Retry::default(),
            chunks: VecDeque::new(),
            in_line: false,
            topic_id: metadata.topic_id(name.topic()),
            leader: info.and_then(|info| info.leader),
            leader_epoch: info.and_then(|info| info.leader_epoch),
            follower: None,
            end: None,
            in_hand: None,
            ledger: self.window.as_ref().map(Ledger::new),
            requested_commit: None,
            stored_commit: None,
        };
        self.held_mut().remove(&name);
        self.held.entry(name).or_insert(partition)
    }

    pub(super) fn remove(&mut self, name: &TopicPartition) {
        self.held_mut().remove(name);
    }

    pub(super) fn set_stage(&mut self, names: &[TopicPartition], stage: Stage) {
        names.iter().for_each(|name| {
            self.get_mut(name)
                .into_iter()
                .for_each(|partition| partition.stage = stage)
        });
    }

    pub(super) fn clear(&mut self) {
        self.held_mut().clear();
        self.line.clear();
    }

    pub(super) fn len(&self) -> usize {
        self.held.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub(super) fn get(&self, name: &TopicPartition) -> Option<&Partition> {
        self.held.get(name)
    }

    pub(super) fn get_mut(&mut self, name: &TopicPartition) -> Option<&mut Partition> {
        self.held_mut().get_mut(name)
    }

    /// For the application's calls.
    pub(super) fn owned(&mut self, name: &TopicPartition) -> Result<&mut Partition> {
        self.get_mut(name).ok_or_else(|| not_assigned(name))
    }

    /// The partition that a reply is about, unless the reply is stale.
    pub(super) fn answered(&mut self, name: &TopicPartition, tag: Tag) -> Option<&mut Partition> {
        let partition = self
            .get_mut(name)
            .filter(|partition| partition.tag == tag)?;
        partition.busy = false;
        Some(partition)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &TopicPartition> {
        self.held.keys()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&TopicPartition, &Partition)> {
        self.held.iter()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (&TopicPartition, &mut Partition)> {
        self.held_mut().iter_mut()
    }

    /// Visits those of the sorted `rows` that are held, in one pass.
    pub(super) fn each_of<T>(
        &mut self,
        rows: &[(TopicPartition, T)],
        mut visit: impl FnMut(&mut Partition, &T),
    ) {
        let mut row_of = seeker(rows);
        self.iter_mut().for_each(|(name, partition)| {
            row_of(name)
                .into_iter()
                .for_each(|row| visit(partition, row))
        });
    }

    /// Gives the partition a turn if it has data and none yet: after all others, or to go on with a batch, `first`.
    pub(super) fn line_up(&mut self, name: TopicPartition, first: bool) {
        let Some(partition) = self
            .held
            .get_mut(&name)
            .filter(|it| !it.in_line && !it.chunks.is_empty())
        else {
            return;
        };
        partition.in_line = true;
        if first {
            self.line.push_front(name)
        } else {
            self.line.push_back(name)
        }
    }

    pub(super) fn next_in_line(&mut self) -> Option<(TopicPartition, &mut Partition)> {
        loop {
            let name = self.line.pop_front()?;
            let Some(partition) = self.held.get_mut(&name) else {
                continue;
            };
            if std::mem::take(&mut partition.in_line) && partition.is_flowing() {
                self.note_move(&name);
                return self.progress_mut(&name).map(|partition| (name, partition));
            }
        }
    }

    /// Returns the partitions whose topic was recreated.
    pub(super) fn see_metadata(&mut self, cx: &mut Context) -> Vec<TopicPartition> {
        let metadata = cx.metadata.clone();
        let mut recreated = Vec::new();
        for (name, partition) in self.iter_mut() {
            let (id, info) = (metadata.topic_id(name.topic()), metadata.partition(name));
            if !id.is_zero() && !partition.topic_id.is_zero() && id != partition.topic_id {
                recreated.push((
                    name.clone(),
                    partition.stage,
                    partition.paused,
                    partition.start_in_new_topic(),
                ));
                continue;
            }
            partition.topic_id = if id.is_zero() { partition.topic_id } else { id };
            if cx.missing_topics.is_deleted(name.topic()) {
                partition.end = None;
            }
            let (leader, epoch) =
                info.map_or((None, None), |info| (info.leader, info.leader_epoch));
            if leader.is_some() && (leader != partition.leader || epoch != partition.leader_epoch) {
                // What came from the former leader and is not handed out yet may not be in the new one's log, and a
                // request that it never answers must not keep the partition busy.
                if epoch != partition.leader_epoch || partition.busy {
                    partition.discard_fetched();
                }
                // An epoch falls only when a topic without an id is recreated, so the position's will never come.
                if let Start::At(position) = &mut partition.start
                    && epoch < partition.leader_epoch
                {
                    position.epoch = None;
                }
                (partition.leader_epoch, partition.follower, partition.retry) =
                    (epoch, None, Retry::default());
            }
            partition.leader = leader;
        }
        for topic in recreated
            .iter()
            .map(|(name, ..)| name.topic())
            .collect::<BTreeSet<_>>()
        {
            cx.emit(ConsumerEvent::TopicRecreated {
                topic: topic.into(),
            });
        }
        // As a new assignment, so that acks and commits of the old topic's records change nothing.
        for &(ref name, stage, paused, start) in &recreated {
            let partition = self.add(name.clone(), stage, &metadata);
            partition.jump(start);
            partition.paused = paused;
        }
        recreated.into_iter().map(|(name, ..)| name).collect()
    }

    /// Tells of new drops at once, even while the application is away from `poll`.
    pub(super) fn notice_dropped_acks(&mut self, cx: &mut Context) {
        if !self
            .window
            .as_ref()
            .is_some_and(|window| window.take_drop_signal())
        {
            return;
        }
        self.may_have_unreported_drops = true;
        for (name, partition) in &self.held {
            if let Some(offset) = partition
                .ledger
                .as_ref()
                .and_then(|ledger| ledger.take_new_drop())
            {
                cx.emit(ConsumerEvent::AckDropped {
                    partition: name.clone(),
                    offset,
                });
            }
        }
    }

    /// The error is made only as `poll` returns it, so that it covers every drop so far.
    pub(super) fn check_dropped_acks(&mut self, cx: &mut Context) -> Result<()> {
        self.notice_dropped_acks(cx);
        if !self.may_have_unreported_drops {
            return Ok(());
        }
        cx.needs_step = true;
        for (name, partition) in self.iter_mut() {
            // The seek may yet bring the records again. It signals when it knows.
            let is_seeking = matches!(
                partition.start,
                Start::Time {
                    reset_from: None,
                    ..
                }
            );
            if partition.stage != Stage::Active || is_seeking {
                continue;
            }
            if let Some((dropped, lowest)) = partition
                .ledger
                .as_ref()
                .and_then(|ledger| ledger.report_drops())
            {
                let message = format!(
                    "the ack of offset {dropped} in {name} was dropped, so no commit can pass that record. \
                     The partition is paused: seek to {lowest} to get the unfinished records again"
                );
                return Err(partition.halt(
                    name,
                    Error::new(ErrorKind::Application, message).with_offset(lowest),
                ));
            }
        }
        self.may_have_unreported_drops = false;
        Ok(())
    }
}

impl Partition {
    pub(super) fn position(&self) -> Option<Position> {
        if let Start::At(position) = self.start {
            Some(position)
        } else {
            None
        }
    }

    /// How far the application has finished: up to its first open ack, or else up to the records of its last poll.
    pub(super) fn finished(&self, polls: u64) -> Option<Position> {
        let unfinished = match &self.ledger {
            Some(ledger) => ledger.first_unfinished(),
            None => self
                .in_hand
                .filter(|&(poll, _)| poll == polls)
                .map(|(_, before)| before),
        };
        let position = self.position()?;
        Some(
            unfinished
                .filter(|unfinished| unfinished.offset < position.offset)
                .unwrap_or(position),
        )
    }

    pub(super) fn lag(&self) -> Option<i64> {
        Some(self.end?.saturating_sub(self.position()?.offset).max(0))
    }

    pub(super) fn is_flowing(&self) -> bool {
        self.stage == Stage::Active
            && !self.paused
            && self.halted.is_none()
            && !self.has_unsaved_start
    }

    /// Where to go on once the topic turns out to be recreated. If nothing was handed out, that may have happened
    /// before the assignment, and the group's offset or the application's seek is then one of the new topic.
    fn start_in_new_topic(&self) -> Start {
        match self.in_hand {
            Some(_) => Start::Reset {
                from: None,
                recreated: true,
            },
            None if self.is_sought => self.start,
            None => Start::Committed,
        }
    }

    /// Whether the position comes from a newer leader than the metadata knows of (KIP-320).
    pub(super) fn is_ahead_of_metadata(&self) -> bool {
        self.leader_epoch.is_some()
            && self.position().and_then(|position| position.epoch) > self.leader_epoch
    }

    /// Whether a new leader may have cut the log below the position, and has not been asked yet.
    pub(super) fn needs_validation(&self) -> bool {
        let epoch = self.position().and_then(|position| position.epoch);
        epoch.is_some() && epoch < self.leader_epoch && self.validated_in != self.leader_epoch
    }

    /// Whether the position is known, and fit to be asked of the leader.
    pub(super) fn is_located(&self) -> bool {
        let waits_for_epoch = self.is_ahead_of_metadata() && self.epoch_wait != EpochWait::Over;
        self.position().is_some() && !self.needs_validation() && !waits_for_epoch
    }

    pub(super) fn jump(&mut self, start: Start) {
        (self.start, self.validated_in, self.requested_commit) = (start, None, None);
        self.retry = Retry::default();
        self.epoch_wait = EpochWait::NotBegun;
        self.discard_fetched();
    }

    /// Drops what is buffered, and makes every reply that is on its way stale.
    pub(super) fn discard_fetched(&mut self) {
        self.tag.version += 1;
        self.busy = false;
        self.chunks.clear();
        self.fetch_offset = self.position().map_or(0, |position| position.offset);
    }

    pub(super) fn halt(&mut self, name: &TopicPartition, error: Error) -> Error {
        self.discard_fetched();
        self.halted.insert(error.with_partition(name)).clone()
    }
}

impl Drop for Partition {
    fn drop(&mut self) {
        self.ledger.as_ref().inspect(|ledger| ledger.retire());
    }
}

pub(super) fn not_assigned(name: &TopicPartition) -> Error {
    Error::new(
        ErrorKind::NotAssigned,
        format_args!("{name} is not assigned to this consumer"),
    )
    .with_partition(name)
}

/// Looks names up in the sorted `rows` without a search. They must be asked for in order.
pub(super) fn seeker<'a, T>(
    mut rows: &'a [(TopicPartition, T)],
) -> impl FnMut(&TopicPartition) -> Option<&'a T> {
    move |name| {
        rows = &rows[rows.iter().take_while(|(other, _)| other < name).count()..];
        rows.first()
            .filter(|(other, _)| other.cmp(name).is_eq())
            .map(|(_, row)| row)
    }
}
