//! Times, counted in buckets whose width grows with their value.

use std::{
    fmt,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

/// Each doubling of the time has 2 to this power buckets.
const PRECISION_BITS: u32 = 3;

/// The last bucket takes every time from about a year on.
const LONGEST_MICROS: u64 = (1 << 45) - 1;

const BUCKETS: usize = bucket_of(LONGEST_MICROS) + 1;

/// How a time has been distributed since the client was built. [`since`](Self::since) narrows that
/// to a period.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Histogram {
    /// Each bucket that is not empty, in order, with its count.
    buckets: Vec<(u16, u64)>,
    sum_micros: u64,
}

/// The side that tasks write to.
pub(super) struct HistogramCells {
    counts: [AtomicU64; BUCKETS],
    sum_micros: AtomicU64,
}

impl Histogram {
    pub(super) const EMPTY: &Self = &Self {
        buckets: Vec::new(),
        sum_micros: 0,
    };

    /// How many times were measured.
    pub fn count(&self) -> u64 {
        self.buckets.iter().map(|&(_, count)| count).sum()
    }

    /// Their sum, each counted in whole microseconds.
    pub fn sum(&self) -> Duration {
        Duration::from_micros(self.sum_micros)
    }

    /// Their mean, if there were any.
    pub fn mean(&self) -> Option<Duration> {
        let mean = self.sum_micros.checked_div(self.count())?;
        Some(Duration::from_micros(mean))
    }

    /// The time that this share of the measured ones did not pass: 0.5 is the median, and 1.0 the
    /// longest. It is right to within 7%. `None` if there were none, or `share` is not from 0 to 1.
    #[doc(alias = "percentile")]
    pub fn quantile(&self, share: f64) -> Option<Duration> {
        if !(0.0..=1.0).contains(&share) {
            return None;
        }
        let rank = (share * self.count() as f64).ceil() as u64;
        let mut seen = 0;
        for &(bucket, count) in &self.buckets {
            seen += count;
            if seen >= rank {
                return Some(Duration::from_micros(middle_of(bucket)));
            }
        }
        None
    }

    /// What was measured after `earlier`, which is from an older snapshot of the same client.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        let mut buckets = Vec::new();
        for &(bucket, count) in &self.buckets {
            let before = match earlier.buckets.binary_search_by_key(&bucket, |row| row.0) {
                Ok(index) => earlier.buckets[index].1,
                Err(_) => 0,
            };
            if count > before {
                buckets.push((bucket, count - before));
            }
        }
        Self {
            buckets,
            sum_micros: self.sum_micros.saturating_sub(earlier.sum_micros),
        }
    }
}

impl fmt::Debug for Histogram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Histogram")
            .field("count", &self.count())
            .field("p50", &self.quantile(0.5))
            .field("p99", &self.quantile(0.99))
            .finish_non_exhaustive()
    }
}

impl HistogramCells {
    pub(super) fn new() -> Self {
        Self {
            counts: std::array::from_fn(|_| AtomicU64::new(0)),
            sum_micros: AtomicU64::new(0),
        }
    }

    pub(super) fn record(&self, time: Duration) {
        let micros = time.as_micros().min(LONGEST_MICROS.into()) as u64;
        self.counts[bucket_of(micros)].fetch_add(1, Relaxed);
        self.sum_micros.fetch_add(micros, Relaxed);
    }

    pub(super) fn snapshot(&self) -> Histogram {
        let counts = self.counts.iter().map(|count| count.load(Relaxed));
        Histogram {
            buckets: (0..).zip(counts).filter(|&(_, count)| count > 0).collect(),
            sum_micros: self.sum_micros.load(Relaxed),
        }
    }
}

/// Like a float: the exponent, and then the leading bits.
const fn bucket_of(micros: u64) -> usize {
    let shift = (micros | 1 << PRECISION_BITS).ilog2() - PRECISION_BITS;
    ((shift as usize) << PRECISION_BITS) + (micros >> shift) as usize
}

fn middle_of(bucket: u16) -> u64 {
    let shift = (u64::from(bucket) >> PRECISION_BITS).saturating_sub(1);
    let leading_bits = u64::from(bucket) - (shift << PRECISION_BITS);
    (leading_bits << shift) + (1 << shift) / 2
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn recorded(cells: &HistogramCells, micros: &[u64]) -> Histogram {
        for &time in micros {
            cells.record(Duration::from_micros(time));
        }
        cells.snapshot()
    }

    fn times() -> impl Strategy<Value = Vec<u64>> {
        let time = (0..=LONGEST_MICROS, 0..45).prop_map(|(time, shift)| time >> shift);
        prop::collection::vec(time, 1..100)
    }

    proptest! {
        #[test]
        fn a_quantile_is_right_to_within_7_percent(mut times in times(), share in 0.0..=1.0f64) {
            let histogram = recorded(&HistogramCells::new(), &times);
            times.sort();
            let rank = (share * times.len() as f64).ceil() as usize;
            let exact = times[rank.saturating_sub(1)] as f64;
            let given = histogram.quantile(share).unwrap().as_micros() as f64;
            prop_assert!((given - exact).abs() <= 0.07 * exact, "{given} for {exact}");
        }

        #[test]
        fn a_period_has_only_its_own_times(first in times(), second in times()) {
            let cells = HistogramCells::new();
            let before = recorded(&cells, &first);
            let period = recorded(&cells, &second).since(&before);
            prop_assert_eq!(period, recorded(&HistogramCells::new(), &second));
        }
    }

    #[test]
    fn odd_input_gives_no_quantile() {
        let cells = HistogramCells::new();
        assert_eq!(cells.snapshot().quantile(0.5), None);
        assert_eq!(cells.snapshot().mean(), None);
        cells.record(Duration::MAX);
        assert!(cells.snapshot().quantile(1.0) > Some(Duration::from_secs(365 * 86_400)));
        for share in [f64::NAN, -0.1, 99.0] {
            assert_eq!(cells.snapshot().quantile(share), None);
        }
    }
}
