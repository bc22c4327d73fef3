//! Which of one partition's waiting records may start next.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque, hash_map::Entry},
    hash::{BuildHasherDefault, Hasher},
};

#[allow(
    clippy::disallowed_types,
    reason = "it is looked up twice for each record, and its order never shows"
)]
type Lanes<T> = std::collections::HashMap<u64, Lane<T>, BuildHasherDefault<AlreadyHashed>>;

#[derive(Default)]
struct AlreadyHashed(u64);

impl Hasher for AlreadyHashed {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.try_into().map_or(0, u64::from_ne_bytes);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

/// Records wait here from their arrival until they start. Those that share a lane run one after another.
///
/// A record stays in its poll until a worker gets to it, and is parked only if its lane is busy then. So the usual
/// one is never moved, indexed or touched by two cores, which would cost more than a quick handler.
pub(super) struct Backlog<P: ExactSizeIterator> {
    polls: VecDeque<P>,
    /// A lane is here while one of its records is running or parked.
    lanes: Lanes<P::Item>,
    /// The lanes whose first parked record may start, by its place: the commit can only move once the oldest is done.
    reopened: BinaryHeap<Reverse<(u64, u64)>>,
    arrived: u64,
    /// Records from this one on wait for their batch to fill.
    admitted: u64,
    /// The first that is still in its poll.
    next_place: u64,
    /// One past the newest record that has started.
    started: u64,
    batches: u64,
    is_cut: bool,
}

pub(super) struct Job<T> {
    /// Counts arrivals. Offsets would not do, since a truncated log makes them repeat.
    pub(super) place: u64,
    /// The lane to [`Backlog::reopen`] when it is done.
    pub(super) lane: Option<u64>,
    pub(super) item: T,
}

struct Lane<T> {
    /// The last batch that took from it.
    batch: u64,
    parked: VecDeque<Job<T>>,
}

impl<T: 'static, P: ExactSizeIterator<Item = T>> Backlog<P> {
    pub(super) fn new() -> Self {
        let (polls, lanes, reopened) = Default::default();
        Self {
            polls,
            lanes,
            reopened,
            arrived: 0,
            admitted: 0,
            next_place: 0,
            started: 0,
            batches: 0,
            is_cut: false,
        }
    }

    /// Gives the poll back if the backlog has been cut.
    pub(super) fn push(&mut self, poll: P) -> Option<P> {
        if self.is_cut || poll.len() == 0 {
            return Some(poll);
        }
        self.arrived += poll.len() as u64;
        self.polls.push_back(poll);
        None
    }

    /// How many records have arrived and are not admitted.
    pub(super) fn gathered(&self) -> usize {
        (self.arrived - self.admitted) as usize
    }

    pub(super) fn admit(&mut self, count: usize) {
        self.admitted += count as u64;
    }

    /// Starts up to `most` records, in order. One batch may hold several of a lane, since it runs as a whole.
    pub(super) fn take(
        &mut self,
        most: usize,
        lane_of: impl Fn(&T) -> Option<u64>,
        batch: &mut Vec<Job<T>>,
    ) {
        self.batches += 1;
        while batch.len() < most
            && let Some(Reverse((_, id))) = self.reopened.pop()
            && let Some(lane) = self.lanes.get_mut(&id)
        {
            lane.batch = self.batches;
            batch.extend(lane.parked.pop_front().map(|job| Job {
                lane: Some(id),
                ..job
            }));
            batch.extend(
                lane.parked
                    .drain(..lane.parked.len().min(most - batch.len())),
            );
        }
        batch.sort_unstable_by_key(|job| job.place);
        while batch.len() < most
            && let Some(job) = self.next_admitted()
        {
            let id = lane_of(&job.item);
            match id.map(|id| self.lanes.entry(id)) {
                Some(Entry::Occupied(own)) if own.get().batch == self.batches => batch.push(job),
                Some(Entry::Occupied(busy)) => busy.into_mut().parked.push_back(job),
                free => {
                    free.map(|lane| {
                        lane.or_insert(Lane {
                            batch: self.batches,
                            parked: VecDeque::new(),
                        })
                    });
                    batch.push(Job { lane: id, ..job });
                }
            }
        }
        self.started = self
            .started
            .max(batch.last().map_or(0, |newest| newest.place + 1));
    }

    fn next_admitted(&mut self) -> Option<Job<T>> {
        let oldest = self
            .polls
            .front_mut()
            .filter(|_| self.next_place < self.admitted)?;
        let item = oldest.next()?;
        if oldest.len() == 0 {
            self.polls.pop_front();
        }
        self.next_place += 1;
        Some(Job {
            place: self.next_place - 1,
            lane: None,
            item,
        })
    }

    /// Lets the next record of the lane start.
    pub(super) fn reopen(&mut self, id: u64) {
        if let Entry::Occupied(lane) = self.lanes.entry(id) {
            match lane.get().parked.front() {
                Some(next) => self.reopened.push(Reverse((next.place, id))),
                None => drop(lane.remove()),
            }
        }
    }

    /// Gives back all that is newer than the newest record started. The rest must finish, or the commit would stop
    /// short of work that is done.
    pub(super) fn cut_unstarted(&mut self) -> Vec<T> {
        self.cut(self.started)
    }

    /// Gives back every waiting record from `end` on, which is at most one past a started one, and takes no more.
    pub(super) fn cut(&mut self, end: u64) -> Vec<T> {
        (self.is_cut, self.arrived, self.admitted) = (true, self.next_place, self.next_place);
        self.reopened.retain(|&Reverse((place, _))| place < end);
        let late = |lane: &mut Lane<T>| {
            lane.parked
                .split_off(lane.parked.partition_point(|job| job.place < end))
        };
        let parked = self.lanes.values_mut().flat_map(late).map(|job| job.item);
        parked.chain(self.polls.drain(..).flatten()).collect()
    }

    pub(super) fn is_cut(&self) -> bool {
        self.is_cut
    }

    /// Whether a [`take`](Self::take) is worth a try.
    pub(super) fn may_have_ready(&self) -> bool {
        !self.reopened.is_empty() || self.next_place < self.admitted
    }

    /// In no order.
    pub(super) fn parked(&self) -> impl Iterator<Item = &T> {
        self.lanes
            .values()
            .flat_map(|lane| &lane.parked)
            .map(|job| &job.item)
    }

    pub(super) fn polls(&self) -> impl Iterator<Item = &P> {
        self.polls.iter()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Of items with their lanes.
    type Backlog = super::Backlog<std::vec::IntoIter<(usize, Option<u64>)>>;

    fn backlog(lanes: impl IntoIterator<Item = Option<u64>>) -> Backlog {
        let mut backlog = Backlog::new();
        for poll in Vec::from_iter(lanes.into_iter().enumerate()).chunks(3) {
            assert!(backlog.push(Vec::from(poll).into_iter()).is_none());
        }
        backlog.admit(backlog.gathered());
        backlog
    }

    fn take(backlog: &mut Backlog, most: usize) -> Vec<Job<usize>> {
        let mut batch = Vec::new();
        backlog.take(most, |&(_, lane)| lane, &mut batch);
        batch
            .into_iter()
            .map(
                |Job {
                     place,
                     lane,
                     item: (item, _),
                 }| Job { place, lane, item },
            )
            .collect()
    }

    fn items(batch: &[Job<usize>]) -> Vec<usize> {
        batch.iter().map(|job| job.item).collect()
    }

    #[test]
    fn a_busy_lane_holds_up_no_other_and_its_next_record_goes_before_newer_ones() {
        let mut backlog = backlog([1, 1, 2, 3].map(Some));
        assert_eq!(items(&take(&mut backlog, 1)), [0]);
        assert_eq!(items(&take(&mut backlog, 1)), [2]);
        backlog.reopen(1);
        assert_eq!(items(&take(&mut backlog, 1)), [1]);
    }

    #[test]
    fn a_batch_takes_several_records_of_one_lane() {
        let mut backlog = backlog([1, 2, 1, 2, 2].map(Some));
        assert_eq!(items(&take(&mut backlog, 4)), [0, 1, 2, 3]);
        assert!(take(&mut backlog, 4).is_empty());
    }

    proptest! {
        #[test]
        fn lanes_keep_their_order_and_a_drain_leaves_no_gap(
            lanes in prop::collection::vec(prop::option::of(0..4u64), 0..40),
            most in 1..4usize,
            steps in prop::collection::vec(prop::option::of(0..8usize), 0..60),
        ) {
            let mut backlog = backlog(lanes.clone());
            let (mut running, mut done) = (Vec::<Vec<Job<usize>>>::new(), Vec::new());
            let mut step = |backlog: &mut Backlog, finish: Option<usize>| match finish {
                None => running.push(take(backlog, most)),
                Some(_) if running.is_empty() => {}
                Some(pick) => for job in running.remove(pick % running.len()) {
                    job.lane.inspect(|&lane| backlog.reopen(lane));
                    done.push(job.item);
                },
            };
            steps.iter().for_each(|&finish| step(&mut backlog, finish));
            let mut cut = Vec::from_iter(backlog.cut_unstarted().into_iter().map(|(item, _)| item));
            for _ in 0..200 {
                [None, Some(0), Some(0)].into_iter().for_each(|finish| step(&mut backlog, finish));
            }
            for lane in 0..4 {
                prop_assert!(done.iter().filter(|&&item| lanes[item] == Some(lane)).is_sorted());
            }
            done.sort_unstable();
            cut.sort_unstable();
            prop_assert_eq!([done, cut].concat(), Vec::from_iter(0..lanes.len()));
        }
    }
}
