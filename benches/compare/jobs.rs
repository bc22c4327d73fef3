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
    pub modes: &'static [&'static str],
    pub route: Route,
    /// More of the drivers' arguments.
    pub arguments: &'static str,
    pub peers: Peers,
    pub variants: &'static [Variant],
}

/// Another way in which ottla does a job: a name, the mode, and an argument of its driver.
pub type Variant = (&'static str, &'static str, &'static str);

/// How clients reach which brokers.
#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Direct,
    Delayed,
    Tls,
    TlsAndSasl,
    ThreeBrokers,
}

/// Whose drivers can do a job.
#[derive(Clone, Copy, PartialEq)]
pub enum Peers {
    AllAndTheFloor,
    All,
    FranzGoAndJava,
    FranzGo,
}

const BULK: Variant = ("ottla-bulk", "produce", "send=bulk");

const SMALL_BUFFER: Variant = ("ottla-8-mib", "produce", "set=buffer.memory=8388608");

const BUSY_LINGER: Variant = (
    "ottla-busy-linger",
    "produce",
    "set=linger.only.while.busy=true",
);

const SMALL: Job = Job {
    name: "small",
    size: 100,
    codec: "none",
    keys: 0,
    partitions: 6,
    records: 3_000_000,
    modes: &["produce", "consume"],
    route: Route::Direct,
    arguments: "",
    peers: Peers::AllAndTheFloor,
    variants: &[BULK],
};

const BESIDE_ALL: Job = Job {
    peers: Peers::All,
    variants: &[],
    ..SMALL
};

const BESIDE_FRANZ_GO: Job = Job {
    peers: Peers::FranzGo,
    ..BESIDE_ALL
};

const AWAITING: Job = Job {
    name: "awaiting",
    records: 120_000,
    modes: &["produce"],
    arguments: "settings=default awaiting=256",
    variants: &[
        BUSY_LINGER,
        ("ottla-no-linger", "produce", "set=linger.ms=0"),
    ],
    ..BESIDE_ALL
};

const QUEUE: Job = Job {
    name: "queue",
    modes: &["share"],
    peers: Peers::FranzGoAndJava,
    ..BESIDE_ALL
};

pub const JOBS: [Job; 21] = [
    SMALL,
    Job {
        name: "large",
        size: 1000,
        records: 600_000,
        variants: &[BULK, SMALL_BUFFER],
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
        variants: &[BULK, SMALL_BUFFER],
        ..SMALL
    },
    Job {
        name: "defaults",
        arguments: "settings=default",
        ..BESIDE_ALL
    },
    Job {
        name: "defaults-keyed",
        keys: 10_000,
        arguments: "settings=default",
        variants: &[BUSY_LINGER],
        ..BESIDE_ALL
    },
    Job {
        name: "defaults-group",
        keys: 10_000,
        modes: &["consume"],
        arguments: "settings=default group=new",
        variants: &[
            ("ottla-recv", "consume", "read=recv"),
            ("ottla-stream", "consume", "read=stream"),
            ("ottla-processor", "consume", "read=processor"),
        ],
        ..BESIDE_ALL
    },
    AWAITING,
    // No batch fills, so each waits out the linger.
    Job {
        name: "awaiting-keyed",
        keys: 10_000,
        records: 60_000,
        ..AWAITING
    },
    Job {
        name: "replicated",
        records: 1_500_000,
        route: Route::ThreeBrokers,
        ..BESIDE_ALL
    },
    Job {
        name: "distant",
        partitions: 1,
        records: 600_000,
        route: Route::Delayed,
        ..BESIDE_FRANZ_GO
    },
    Job {
        name: "tasks",
        modes: &["produce"],
        arguments: "tasks=8",
        ..BESIDE_FRANZ_GO
    },
    Job {
        name: "tls",
        route: Route::Tls,
        ..BESIDE_FRANZ_GO
    },
    Job {
        name: "tls-sasl",
        route: Route::TlsAndSasl,
        ..BESIDE_FRANZ_GO
    },
    Job {
        name: "transactions",
        records: 6000,
        modes: &["produce"],
        arguments: "transaction=10",
        ..BESIDE_FRANZ_GO
    },
    Job {
        name: "headers",
        records: 1_500_000,
        arguments: "headers=3",
        ..BESIDE_FRANZ_GO
    },
    QUEUE,
    Job {
        name: "queue-defaults",
        arguments: "settings=default",
        ..QUEUE
    },
    Job {
        name: "latency",
        records: 4500,
        modes: &["latency"],
        variants: &[("ottla-busy-linger", "latency", "linger=while-busy")],
        ..BESIDE_FRANZ_GO
    },
    Job {
        name: "group",
        modes: &["group"],
        ..BESIDE_FRANZ_GO
    },
];

impl Job {
    /// Whether it is about tasks that run side by side.
    pub fn needs_threads(&self) -> bool {
        self.arguments.contains("tasks=") || matches!(self.modes, ["latency" | "group"])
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
