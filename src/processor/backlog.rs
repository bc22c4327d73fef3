//! Which of one partition's waiting records may start next.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, hash_map::Entry},
    hash::{BuildHasherDefault, Hasher},
};

use slab::Slab;

#[allow(clippy::disallowed_types, reason = "it is never iterated, and is looked up twice for each record")]
type Lanes = std::collections::HashMap<u64, Lane, BuildHasherDefault<AlreadyHashed>>;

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
pub(super) struct Backlog<T> {
    waiting: Slab<Waiting<T>>,
    /// The places and keys of what may start now, oldest first: the commit can only move once the oldest is done.
    ready: BinaryHeap<Reverse<(u64, usize)>>,
    /// A lane is here while one of its records is ready or running.
    lanes: Lanes,
    arrived: u64,
    /// One past the newest record that has started.
    started: u64,
    /// Records from this one on will not start.
    end: u64,
}

pub(super) struct Job<T> {
    /// Counts arrivals. Offsets would not do, since a truncated log makes them repeat.
    pub(super) place: u64,
    /// On a job that was taken: the lane to [`Backlog::reopen`] when it is done.
    pub(super) lane: Option<u64>,
    pub(super) item: T,
}

struct Waiting<T> {
    job: Job<T>,
    next_in_lane: Option<usize>,
}

/// The keys of the first and the last record that wait behind the one that is ready or running.
type Lane = Option<(usize, usize)>;

impl<T> Backlog<T> {
    pub(super) fn new() -> Self {
        Self {
            waiting: Slab::new(),
            ready: BinaryHeap::new(),
            lanes: Lanes::default(),
            arrived: 0,
            started: 0,
            end: u64::MAX,
        }
    }

    /// Gives the item back if the backlog has been cut.
    pub(super) fn push(&mut self, lane: Option<u64>, item: T) -> Option<T> {
        if self.is_cut() {
            return Some(item);
        }
        let place = self.arrived;
        self.arrived += 1;
        let key = self.waiting.insert(Waiting { job: Job { place, lane, item }, next_in_lane: None });
        match lane.map(|lane| self.lanes.entry(lane)) {
            Some(Entry::Occupied(busy)) => match busy.into_mut() {
                Some((_, last)) => self.waiting[std::mem::replace(last, key)].next_in_lane = Some(key),
                empty => *empty = Some((key, key)),
            },
            free => {
                free.map(|lane| lane.or_default());
                self.ready.push(Reverse((place, key)));
            }
        }
        None
    }

    /// Starts up to `most` records, in order. One batch may hold several of a lane, since it runs as a whole.
    pub(super) fn take(&mut self, most: usize, batch: &mut Vec<Job<T>>) {
        while batch.len() < most
            && let Some(Reverse((_, key))) = self.ready.pop()
        {
            let job = self.waiting.remove(key).job;
            let lane = job.lane;
            batch.push(job);
            while batch.len() < most
                && let Some(key) = lane.and_then(|lane| advance(self.lanes.get_mut(&lane)?, &self.waiting))
            {
                batch.push(Job { lane: None, ..self.waiting.remove(key).job });
            }
        }
        batch.sort_unstable_by_key(|job| job.place);
        self.started = self.started.max(batch.last().map_or(0, |newest| newest.place + 1));
    }

    /// Lets the next record of `lane` start.
    pub(super) fn reopen(&mut self, lane: u64) {
        if let Entry::Occupied(mut behind) = self.lanes.entry(lane) {
            match advance(behind.get_mut(), &self.waiting) {
                Some(key) => self.ready.push(Reverse((self.waiting[key].job.place, key))),
                None => drop(behind.remove()),
            }
        }
    }

    /// Gives back all that is newer than the newest record started. The rest must finish, or the commit would stop
    /// short of work that is done.
    pub(super) fn cut_unstarted(&mut self) -> Vec<T> {
        self.cut(self.started)
    }

    /// Gives back every waiting record from `place` on, and takes no more.
    pub(super) fn cut(&mut self, place: u64) -> Vec<T> {
        self.end = self.end.min(place);
        self.ready.retain(|&Reverse((place, _))| place < self.end);
        let late = self.waiting.iter().filter(|(_, waiting)| waiting.job.place >= self.end).map(|(key, _)| key);
        Vec::from_iter(late).into_iter().map(|key| self.waiting.remove(key).job.item).collect()
    }

    pub(super) fn is_cut(&self) -> bool {
        self.end != u64::MAX
    }

    pub(super) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub(super) fn waiting(&self) -> impl Iterator<Item = &T> {
        self.waiting.iter().map(|(_, waiting)| &waiting.job.item)
    }
}

/// Takes the first record off the lane. One that was cut ends it: no key is used again after a cut.
fn advance<T>(lane: &mut Lane, waiting: &Slab<Waiting<T>>) -> Option<usize> {
    let (first, last) = lane.take()?;
    *lane = waiting.get(first)?.next_in_lane.map(|next| (next, last));
    Some(first)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn backlog(lanes: impl IntoIterator<Item = Option<u64>>) -> Backlog<usize> {
        let mut backlog = Backlog::new();
        for (item, lane) in lanes.into_iter().enumerate() {
            assert_eq!(backlog.push(lane, item), None);
        }
        backlog
    }

    fn take(backlog: &mut Backlog<usize>, most: usize) -> Vec<Job<usize>> {
        let mut batch = Vec::new();
        backlog.take(most, &mut batch);
        batch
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
        assert!(!backlog.has_ready());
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
            let mut step = |backlog: &mut Backlog<usize>, finish: Option<usize>| match finish {
                None => running.push(take(backlog, most)),
                Some(_) if running.is_empty() => {}
                Some(pick) => for job in running.remove(pick % running.len()) {
                    job.lane.inspect(|&lane| backlog.reopen(lane));
                    done.push(job.item);
                },
            };
            steps.iter().for_each(|&finish| step(&mut backlog, finish));
            let mut cut = backlog.cut_unstarted();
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
