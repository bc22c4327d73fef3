//! What the integration tests share: a cluster to run on, waiting, and child processes.
//!
//! A behaviour test is an `async fn(Bed)` that [`behaviour!`] runs on both the embedded cluster and
//! Apache Kafka. Everything here panics on failure, as a test should. `OTTLA_TEST_LOG=debug` shows
//! the client's events.

mod bed;
mod closed_port;
pub mod history;
mod process;
mod proxy;

use std::{
    env,
    time::{Duration, Instant},
};

use xtask::variables;
pub use xtask::{
    kafka::{Builder, Kafka},
    kafka_version,
    process::{Guarded, Signal},
};

pub use self::{
    bed::Bed,
    closed_port::ClosedPort,
    process::{Process, example, java, output, this_test, tool},
    proxy::Proxied,
};

/// What a test returns in order to use `?`.
pub type Result<T = ()> = std::result::Result<T, ottla::BoxError>;

/// How long any one wait may take. Only a failing test spends it.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Makes the tests `NAME::embedded` and `NAME::apache` of each `async fn NAME(bed: Bed)`.
#[macro_export]
macro_rules! behaviour {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            $crate::test_on!(start_embedded as embedded, $test);
            $crate::test_on!(apache as apache, $test, ignore = "needs Apache Kafka: cargo xtask test");
        }
    )+};
}

/// Like [`behaviour!`], for tests that only Apache Kafka can run.
#[macro_export]
macro_rules! apache {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            $crate::test_on!(apache as apache, $test, ignore = "needs Apache Kafka: cargo xtask test");
        }
    )+};
}

#[doc(hidden)]
#[macro_export]
macro_rules! test_on {
    ($bed:ident as $name:ident, $test:ident $(, $attribute:meta)?) => {
        #[test]
        $(#[$attribute])?
        fn $name() -> impl ::std::process::Termination {
            $crate::run(async { super::$test($crate::Bed::$bed().await).await })
        }
    };
}

/// Runs a test on a runtime of its own, and fails it rather than let it hang.
#[doc(hidden)]
pub fn run<T>(test: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()
        .unwrap();
    let limit = PATIENCE * if full() { 30 } else { 5 };
    runtime.block_on(async {
        tokio::time::timeout(limit, test)
            .await
            .expect("the test hangs")
    })
}

/// Whether the long matrices are wanted (`cargo xtask test --full`).
pub fn full() -> bool {
    env::var_os(variables::FULL).is_some()
}

/// Whether the brokers of [`kafka_version`] are this release or a later one.
pub fn kafka_at_least(major: u32, minor: u32) -> bool {
    xtask::release(&kafka_version()).unwrap() >= (major, minor)
}

/// Asks until `condition` holds. `what` completes "waiting for".
pub async fn wait_until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    wait_for(what, async || condition().await.then_some(())).await;
}

/// Asks until `probe` gives a value.
pub async fn wait_for<T>(what: &str, probe: impl AsyncFnMut() -> Option<T>) -> T {
    try_wait_for(probe)
        .await
        .unwrap_or_else(|| panic!("gave up waiting for {what}"))
}

async fn try_wait_for<T>(mut probe: impl AsyncFnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        if let Some(value) = probe().await {
            return Some(value);
        }
        tokio::time::sleep(
            (start.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(200)),
        )
        .await;
    }
    None
}

fn show_events() {
    if let Ok(level) = env::var("OTTLA_TEST_LOG") {
        let level: tracing_subscriber::filter::LevelFilter =
            level.parse().expect("OTTLA_TEST_LOG is not a level");
        let _ = tracing_subscriber::fmt()
            .with_max_level(level)
            .with_test_writer()
            .try_init();
    }
}
