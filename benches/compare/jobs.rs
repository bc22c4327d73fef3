//! The work that clients are given.

use std::fmt::Write;

use rand::{RngExt, SeedableRng, rngs::StdRng};

const CORPUS_BYTES: usize = 2 << 20;

#[derive(Clone, Copy)]
pub struct Job {
    pub name: &'static str,
    pub size: usize,
    pub codec: &'static str,
    pub keys: usize,
    pub partitions: i32,
    pub records: usize,
    pub twist: Twist,
}

/// Only ottla and franz-go have drivers for the jobs with one.
#[derive(Clone, Copy, PartialEq)]
pub enum Twist {
    None,
    Delay,
    EightTasks,
    Tls,
    Defaults,
    Latency,
    Group,
}

const SMALL: Job = Job {
    name: "small",
    size: 100,
    codec: "none",
    keys: 0,
    partitions: 6,
    records: 3_000_000,
    twist: Twist::None,
};

pub const JOBS: [Job; 12] = [
    SMALL,
    Job {
        name: "large",
        size: 1000,
        records: 600_000,
        ..SMALL
    },
    Job {
        name: "lz4",
        size: 300,
        codec: "lz4",
        keys: 10_000,
        records: 1_500_000,
        ..SMALL
    },
    Job {
        name: "zstd",
        size: 300,
        codec: "zstd",
        keys: 10_000,
        records: 1_000_000,
        ..SMALL
    },
    Job {
        name: "wide",
        keys: 100_000,
        partitions: 120,
        records: 2_000_000,
        ..SMALL
    },
    Job {
        name: "distant",
        partitions: 1,
        records: 600_000,
        twist: Twist::Delay,
        ..SMALL
    },
    Job {
        name: "tasks",
        twist: Twist::EightTasks,
        ..SMALL
    },
    Job {
        name: "tls",
        twist: Twist::Tls,
        ..SMALL
    },
    Job {
        name: "defaults",
        twist: Twist::Defaults,
        ..SMALL
    },
    Job {
        name: "defaults-keyed",
        keys: 10_000,
        twist: Twist::Defaults,
        ..SMALL
    },
    Job {
        name: "latency",
        records: 4500,
        twist: Twist::Latency,
        ..SMALL
    },
    Job {
        name: "group",
        twist: Twist::Group,
        ..SMALL
    },
];

impl Job {
    pub fn modes(&self) -> &'static [&'static str] {
        match self.twist {
            Twist::Latency => &["latency"],
            Twist::Group => &["group"],
            Twist::EightTasks => &["produce"],
            _ => &["produce", "consume"],
        }
    }

    /// JSON events, cut to the job's size, so that the last byte of a value varies.
    pub fn corpus(&self) -> Vec<u8> {
        let mut rng = StdRng::seed_from_u64(self.size as u64);
        let mut letter = || char::from(b"etaoinshrdlucmfw"[rng.random_range(0..16)]);
        let words: Vec<String> = (0..400)
            .map(|number| (0..3 + number % 7).map(|_| letter()).collect())
            .collect();
        let mut corpus = String::new();
        for end in (self.size..=CORPUS_BYTES).step_by(self.size) {
            while corpus.len() < end {
                let (id, time) = (
                    rng.random::<u64>() >> 16,
                    1_700_000_000_000 + (rng.random::<u64>() >> 40),
                );
                let (kind, amount) = (
                    &words[rng.random_range(0..8)],
                    f64::from(rng.random_range(1..100_000)) / 100.0,
                );
                let note = [(); 5]
                    .map(|()| &*words[rng.random_range(0..words.len())])
                    .join(" ");
                _ = write!(
                    corpus,
                    r#"{{"id":"{id:012x}","ts":{time},"type":"{kind}","amount":{amount},"note":"{note}"}}"#
                );
            }
            corpus.truncate(end);
        }
        corpus.into_bytes()
    }

    /// What a consumer must report: the length and the last byte of each value, added up.
    pub fn sum(&self) -> f64 {
        let corpus = self.corpus();
        let values = corpus.chunks(self.size).cycle().take(self.records);
        values
            .map(|value| (self.size + usize::from(value[self.size - 1])) as f64)
            .sum()
    }
}
