//! Which of one partition's waiting records may start next.
//!
//! Records with one order key run one after another. The key is a hash of the record's key under
//! `Order::Key`, a constant under `Order::Partition`, and absent under `Order::Unordered`.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque, hash_map::Entry},
    hash::{BuildHasherDefault, Hasher},
};

#[allow(
    clippy::disallowed_types,
    reason = "it is looked up twice for each record, and its order never shows"
)]
type KeyQueues<T> = std::collections::HashMap<u64, KeyQueue<T>, BuildHasherDefault<AlreadyHashed>>;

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

/// Records wait here from their arrival until they start.
///
/// A record stays in its poll until a worker gets to it, and is parked only if its order key is
/// busy then. So the usual record is never moved, indexed or touched by two cores, which would cost
/// more than a quick handler.
pub(super) struct Backlog<P: ExactSizeIterator> {
    polls: VecDeque<P>,
    /// A key is here while one of its records is running or parked.
    key_queues: KeyQueues<P::Item>,
    /// `(arrival, key)` of each parked record that may start, oldest first: the commit can only
    /// move once the oldest is done.
    ready_keys: BinaryHeap<Reverse<(u64, u64)>>,
    arrived: u64,
    /// Records from this one on wait for their batch to fill.
    admitted: u64,
    /// The first record that is still in its poll.
    next_arrival: u64,
    /// One past the newest record that has started.
    started: u64,
    batches: u64,
    is_closed: bool,
}

pub(super) struct Job<T> {
    /// Counts arrivals. Offsets would not do, since a truncated log makes them repeat.
    pub(super) arrival: u64,
    /// The key to give to [`Backlog::finish_key`] when the record is done. In a batch only the
    /// first record of each key has it.
    pub(super) order_key: Option<u64>,
    pub(super) item: T,
}

struct KeyQueue<T> {
    /// The number of the last batch that took a record of this key.
    batch: u64,
    parked: VecDeque<Job<T>>,
}

impl<T: 'static, P: ExactSizeIterator<Item = T>> Backlog<P> {
    pub(super) fn new() -> Self {
        Self {
            polls: VecDeque::new(),
            key_queues: KeyQueues::default(),
            ready_keys: BinaryHeap::new(),
            arrived: 0,
            admitted: 0,
            next_arrival: 0,
            started: 0,
            batches: 0,
            is_closed: false,
        }
    }

    /// Gives the poll back if the backlog is closed.
    pub(super) fn push(&mut self, poll: P) -> Option<P> {
        if self.is_closed || poll.len() == 0 {
            return Some(poll);
        }
        self.arrived += poll.len() as u64;
        self.polls.push_back(poll);
        None
    }

    /// How many records have arrived and are not admitted.
    pub(super) fn lingering(&self) -> usize {
        (self.arrived - self.admitted) as usize
    }

    pub(super) fn admit(&mut self, count: usize) {
        self.admitted += count as u64;
    }

    /// Starts up to `most` records, in order. One batch may hold several of one key, since it runs
    /// as a whole.
    pub(super) fn take(
        &mut self,
        most: usize,
        order_key_of: impl Fn(&T) -> Option<u64>,
        batch: &mut Vec<Job<T>>,
    ) {
        self.batches += 1;
        while batch.len() < most
            && let Some(Reverse((_, key))) = self.ready_keys.pop()
            && let Some(queue) = self.key_queues.get_mut(&key)
        {
            queue.batch = self.batches;
            batch.extend(queue.parked.pop_front().map(|job| Job {
                order_key: Some(key),
                ..job
            }));
            batch.extend(
                queue
                    .parked
                    .drain(..queue.parked.len().min(most - batch.len())),
            );
        }
        batch.sort_unstable_by_key(|job| job.arrival);
        while batch.len() < most
            && let Some(job) = self.next_admitted()
        {
            let key = order_key_of(&job.item);
            match key.map(|key| self.key_queues.entry(key)) {
                Some(Entry::Occupied(own)) if own.get().batch == self.batches => batch.push(job),
                Some(Entry::Occupied(busy)) => busy.into_mut().parked.push_back(job),
                Some(Entry::Vacant(free)) => {
                    free.insert(KeyQueue {
                        batch: self.batches,
                        parked: VecDeque::new(),
                    });
                    batch.push(Job {
                        order_key: key,
                        ..job
                    });
                }
                None => batch.push(job),
            }
        }
        if let Some(newest) = batch.last() {
            self.started = self.started.max(newest.arrival + 1);
        }
    }

    fn next_admitted(&mut self) -> Option<Job<T>> {
        if self.next_arrival >= self.admitted {
            return None;
        }
        let oldest = self.polls.front_mut()?;
        let item = oldest.next()?;
        if oldest.len() == 0 {
            self.polls.pop_front();
        }
        self.next_arrival += 1;
        Some(Job {
            arrival: self.next_arrival - 1,
            order_key: None,
            item,
        })
    }

    /// Lets the next record of `key` start.
    pub(super) fn finish_key(&mut self, key: u64) {
        if let Entry::Occupied(queue) = self.key_queues.entry(key) {
            match queue.get().parked.front() {
                Some(next) => self.ready_keys.push(Reverse((next.arrival, key))),
                None => drop(queue.remove()),
            }
        }
    }

    /// Where a drain closes the backlog so that the committed offset passes all work that is done.
    pub(super) fn started_end(&self) -> u64 {
        self.started
    }

    /// Gives back every waiting record from `end` on, which is at most one past a started one, and
    /// takes no more.
    pub(super) fn close_at(&mut self, end: u64) -> Vec<T> {
        self.is_closed = true;
        self.arrived = self.next_arrival;
        self.admitted = self.next_arrival;
        self.ready_keys
            .retain(|&Reverse((arrival, _))| arrival < end);
        let late = |queue: &mut KeyQueue<T>| {
            queue
                .parked
                .split_off(queue.parked.partition_point(|job| job.arrival < end))
        };
        let parked = self
            .key_queues
            .values_mut()
            .flat_map(late)
            .map(|job| job.item);
        parked.chain(self.polls.drain(..).flatten()).collect()
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Whether a [`take`](Self::take) is worth a try.
    pub(super) fn may_have_ready(&self) -> bool {
        !self.ready_keys.is_empty() || self.next_arrival < self.admitted
    }

    /// In no order.
    pub(super) fn parked(&self) -> impl Iterator<Item = &T> {
        self.key_queues
            .values()
            .flat_map(|queue| &queue.parked)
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

    /// Of items with their order keys.
    type Backlog = super::Backlog<std::vec::IntoIter<(usize, Option<u64>)>>;

    fn backlog(keys: impl IntoIterator<Item = Option<u64>>) -> Backlog {
        let mut backlog = Backlog::new();
        for poll in Vec::from_iter(keys.into_iter().enumerate()).chunks(3) {
            assert!(backlog.push(Vec::from(poll).into_iter()).is_none());
        }
        backlog.admit(backlog.lingering());
        backlog
    }

    fn take(backlog: &mut Backlog, most: usize) -> Vec<Job<usize>> {
        let mut batch = Vec::new();
        backlog.take(most, |&(_, order_key)| order_key, &mut batch);
        batch
            .into_iter()
            .map(
                |Job {
                     arrival,
                     order_key,
                     item: (item, _),
                 }| Job {
                    arrival,
                    order_key,
                    item,
                },
            )
            .collect()
    }

    fn items(batch: &[Job<usize>]) -> Vec<usize> {
        batch.iter().map(|job| job.item).collect()
    }

    #[test]
    fn a_busy_key_holds_up_no_other_and_its_next_record_goes_before_newer_ones() {
        let mut backlog = backlog([1, 1, 2, 3].map(Some));
        assert_eq!(items(&take(&mut backlog, 1)), [0]);
        assert_eq!(items(&take(&mut backlog, 1)), [2]);
        backlog.finish_key(1);
        assert_eq!(items(&take(&mut backlog, 1)), [1]);
    }

    #[test]
    fn a_batch_takes_several_records_of_one_key() {
        let mut backlog = backlog([1, 2, 1, 2, 2].map(Some));
        assert_eq!(items(&take(&mut backlog, 4)), [0, 1, 2, 3]);
        assert!(take(&mut backlog, 4).is_empty());
    }

    proptest! {
        #[test]
        fn keys_keep_their_order_and_a_drain_leaves_no_gap(
            keys in prop::collection::vec(prop::option::of(0..4u64), 0..40),
            most in 1..4usize,
            steps in prop::collection::vec(prop::option::of(0..8usize), 0..60),
        ) {
            let mut backlog = backlog(keys.clone());
            let (mut running, mut done) = (Vec::<Vec<Job<usize>>>::new(), Vec::new());
            let mut step = |backlog: &mut Backlog, finish: Option<usize>| match finish {
                None => running.push(take(backlog, most)),
                Some(_) if running.is_empty() => {}
                Some(pick) => for job in running.remove(pick % running.len()) {
                    job.order_key.inspect(|&order_key| backlog.finish_key(order_key));
                    done.push(job.item);
                },
            };
            steps.iter().for_each(|&finish| step(&mut backlog, finish));
            let mut close_at = Vec::from_iter(backlog.close_at(backlog.started_end()).into_iter().map(|(item, _)| item));
            for _ in 0..200 {
                [None, Some(0), Some(0)].into_iter().for_each(|finish| step(&mut backlog, finish));
            }
            for order_key in 0..4 {
                prop_assert!(done.iter().filter(|&&item| keys[item] == Some(order_key)).is_sorted());
            }
            done.sort_unstable();
            close_at.sort_unstable();
            prop_assert_eq!([done, close_at].concat(), Vec::from_iter(0..keys.len()));
        }
    }
}
