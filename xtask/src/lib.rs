//! Apache Kafka for the project's commands and tests: its jars, real brokers, and processes that
//! never outlive us.

pub mod codegen;
pub mod git;
pub mod jars;
pub mod java;
pub mod kafka;
pub mod manifest;
pub mod packages;
pub mod process;
pub mod released_programs;
pub mod releases;

use std::path::Path;

/// The release that the messages are generated from, and that tests run on unless told otherwise.
pub const KAFKA_VERSION: &str = "4.4.0";

/// The environment variables that steer the tests.
pub mod variables {
    /// The bootstrap list of a running three-broker cluster for tests to share.
    pub const BOOTSTRAP: &str = "OTTLA_TEST_BOOTSTRAP";
    /// The release that brokers run.
    pub const KAFKA: &str = "OTTLA_TEST_KAFKA";
    /// If set, the long test matrices run too.
    pub const FULL: &str = "OTTLA_TEST_FULL";
    /// The range of seeds that the simulation runs, as `FROM..TO`.
    pub const SEEDS: &str = "OTTLA_TEST_SEEDS";
    /// If set, the simulation stops at the first seed with a violation that contains this text.
    pub const UNTIL: &str = "OTTLA_TEST_UNTIL";
    /// For how long faults go on in the chaos test.
    pub const CHAOS_MINUTES: &str = "OTTLA_TEST_CHAOS_MINUTES";
}

/// The release that brokers run unless a test asks for another.
pub fn kafka_version() -> String {
    std::env::var(variables::KAFKA).unwrap_or_else(|_| KAFKA_VERSION.to_owned())
}

/// The major and minor number of a release such as `4.4.0`.
pub fn release(version: &str) -> anyhow::Result<(u32, u32)> {
    match version.split('.').map(str::parse).collect::<Vec<_>>()[..] {
        [Ok(major), Ok(minor), Ok(_)] => Ok((major, minor)),
        _ => anyhow::bail!("{version:?} is not a Kafka version such as {KAFKA_VERSION}"),
    }
}

/// The root of the repository.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask is inside the repository")
}
