//! How one cap, on records or on bytes, is shared between partitions.
//!
//! Half of the cap is reserved in equal parts, so partitions that are stuck can never take all from
//! another. The other half is common. Any partition may fill its even share from it. Past that
//! share it may borrow only as much as it leaves free, so a busy partition among idle ones gets a
//! good part of the cap, and the next busy one still finds room.
//!
//! A program that collects records before it finishes any may need the whole cap in one partition.
//! For that the cap can [stretch](SharedCap::stretch).

pub(crate) struct SharedCap {
    cap: usize,
    partitions: usize,
    held: usize,
    /// What the partitions hold past their reserves.
    common_held: usize,
    stretch: CapStretch,
}

#[derive(Clone, Copy, PartialEq)]
enum CapStretch {
    Never,
    /// Any partition may take all that the cap has left.
    Open,
    /// Other partitions have needed their shares too, so the excess may not grow.
    Closed,
}

impl SharedCap {
    /// A cap of which nothing is held.
    pub(crate) fn new(cap: usize, partitions: usize) -> Self {
        Self {
            cap,
            partitions: partitions.max(1),
            held: 0,
            common_held: 0,
            stretch: CapStretch::Never,
        }
    }

    /// Starts the count again, with nothing held.
    pub(crate) fn reset(&mut self, partitions: usize) {
        *self = Self {
            stretch: self.stretch,
            ..Self::new(self.cap, partitions)
        };
    }

    pub(crate) fn can_stretch(&self) -> bool {
        self.stretch != CapStretch::Open && self.held < self.cap
    }

    /// Lets one partition fill the whole cap. What it holds past its share is taken from no other,
    /// since it may be stuck, so all together may hold up to twice the cap. [`reset`](Self::reset)
    /// must follow.
    pub(crate) fn stretch(&mut self) {
        self.stretch = CapStretch::Open;
    }

    /// One partition has gone from holding `before` to holding `after`.
    pub(crate) fn change(&mut self, before: usize, after: usize) {
        self.held = self.held + after - before;
        self.common_held = self.common_held + self.past_reserve(after) - self.past_reserve(before);
        if self.stretch == CapStretch::Open && self.held > self.cap {
            self.stretch = CapStretch::Closed;
        }
    }

    /// What a partition that holds `held` may add, if the cap has that much [left](Self::left).
    /// One that holds nothing may always start, even among more partitions than the cap.
    pub(crate) fn room_for(&self, held: usize) -> usize {
        let common_free = self.common().saturating_sub(self.common_held);
        let up_to_share = self.share().saturating_sub(held.max(self.reserve()));
        let borrowed = common_free.saturating_sub(self.past_reserve(held)) / 2;
        let mut room =
            self.reserve().saturating_sub(held) + up_to_share.min(common_free).max(borrowed);
        if self.stretch == CapStretch::Open {
            room = room.max(self.cap.saturating_sub(self.held));
        }
        if held == 0 { room.max(1) } else { room }
    }

    pub(crate) fn left(&self) -> usize {
        match self.stretch {
            CapStretch::Never => self.cap.saturating_sub(self.held),
            _ => self.cap.saturating_mul(2).saturating_sub(self.held),
        }
    }

    pub(crate) fn held(&self) -> usize {
        self.held
    }

    pub(crate) fn share(&self) -> usize {
        self.cap / self.partitions
    }

    fn reserve(&self) -> usize {
        self.share() / 2
    }

    fn common(&self) -> usize {
        self.cap - self.reserve() * self.partitions
    }

    /// What a partition that holds `held` takes from the common half.
    fn past_reserve(&self, held: usize) -> usize {
        let past_reserve = held.saturating_sub(self.reserve());
        match self.stretch {
            CapStretch::Never => past_reserve,
            _ => past_reserve.min(self.most_of_common()),
        }
    }

    /// The most that a partition gets of the common half while the cap does not stretch.
    fn most_of_common(&self) -> usize {
        (self.common() / 2).max(self.share() - self.reserve())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Takes all that it may, and returns what it then holds.
    fn fill(cap: &mut SharedCap) -> usize {
        let mut held = 0;
        while let room @ 1.. = cap.room_for(held).min(cap.left()) {
            cap.change(held, held + room);
            held += room;
        }
        held
    }

    #[test]
    fn one_partition_alone_gets_the_whole_cap_and_one_among_idle_ones_a_quarter() {
        assert_eq!(fill(&mut SharedCap::new(10_000, 1)), 10_000);
        assert_eq!(fill(&mut SharedCap::new(10_000, 1000)), 2505);
        assert_eq!(fill(&mut SharedCap::new(usize::MAX, 1)), usize::MAX);
    }

    #[test]
    fn a_stretched_cap_gives_one_partition_all_of_it_and_the_next_what_it_would_have_had() {
        let mut plain = SharedCap::new(10_000, 1000);
        let mut stretched = SharedCap::new(10_000, 1000);
        stretched.stretch();
        assert_eq!((fill(&mut plain), fill(&mut stretched)), (2505, 10_000));
        assert_eq!(fill(&mut stretched), fill(&mut plain));
        assert_eq!(stretched.room_for(10_000), 0);
    }

    proptest! {
        #[test]
        fn stuck_partitions_leave_each_other_one_its_reserve(cap in 1..50_000usize, count in 1..300usize) {
            let mut shared = SharedCap::new(cap, count);
            let held = Vec::from_iter((0..count).map(|_| fill(&mut shared)));
            prop_assert!(held.iter().sum::<usize>() <= cap);
            prop_assert!(held.iter().all(|&held| held >= cap / count / 2), "{held:?}");
        }
    }
}
