//! The one source of chance in a run.

use std::{
    ops::Range,
    sync::{Arc, Mutex},
    time::Duration,
};

use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::runtime::lock;

#[derive(Clone)]
pub(super) struct Dice(Arc<Mutex<StdRng>>);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(StdRng::seed_from_u64(seed))))
    }

    pub fn roll(&self, range: Range<u64>) -> u64 {
        range.start + lock(&self.0).next_u64() % (range.end - range.start)
    }

    pub fn one_in(&self, times: u64) -> bool {
        self.roll(0..times) == 0
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.roll(0..choices.len() as u64) as usize].clone()
    }

    pub fn millis(&self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.roll(range))
    }
}
