//! What clients log in a run. Warnings are kept for checks, and `OTTLA_TEST_LOG` prints the rest.

use std::{
    env,
    fmt::{self, Write},
    sync::{Arc, LazyLock, Mutex},
    time::Instant,
};

use tracing::{Dispatch, Level, Subscriber, field::Field, subscriber::DefaultGuard};
use tracing_subscriber::{
    Layer,
    filter::LevelFilter,
    fmt::{format::Writer, time::FormatTime},
    layer::{Context, SubscriberExt},
};

use crate::runtime::{self, lock};

/// Each warning's time, and its target and fields as text.
#[derive(Clone, Default)]
pub(super) struct Warnings(Arc<Mutex<Vec<(Instant, String)>>>);

impl Warnings {
    /// Listens on this thread until the guard is dropped.
    pub fn listen(&self) -> DefaultGuard {
        // With only one subscriber in the process, a thread that has none turns a call site off for
        // all threads.
        static SECOND: LazyLock<Dispatch> =
            LazyLock::new(|| Dispatch::new(tracing::subscriber::NoSubscriber::new()));
        LazyLock::force(&SECOND);

        let printed = env::var("OTTLA_TEST_LOG").ok();
        let printed = printed.map_or(LevelFilter::OFF, |level| {
            level.parse().expect("OTTLA_TEST_LOG is not a level")
        });
        let printer = tracing_subscriber::fmt::layer()
            .with_timer(Since(runtime::now()))
            .with_target(false);
        let subscriber = tracing_subscriber::registry()
            .with(printer.with_test_writer().with_filter(printed))
            .with(self.clone().with_filter(LevelFilter::INFO));
        tracing::subscriber::set_default(subscriber)
    }

    pub fn since(&self, start: Instant) -> Vec<String> {
        lock(&self.0)
            .iter()
            .filter(|(at, _)| *at >= start)
            .map(|(_, text)| text.clone())
            .collect()
    }
}

impl<S: Subscriber> Layer<S> for Warnings {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        let mut names_client = false;
        event.record(&mut |field: &Field, _: &dyn fmt::Debug| {
            names_client = names_client || field.name() == "client";
        });
        let is_a_clients = !event.metadata().target().starts_with("ottla::testing");
        assert!(names_client || !is_a_clients, "no client in {event:?}");
        if *event.metadata().level() == Level::WARN {
            let mut text = event.metadata().target().to_owned();
            event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
                _ = write!(text, " {field}={value:?}")
            });
            lock(&self.0).push((runtime::now(), text));
        }
    }
}

struct Since(Instant);

impl FormatTime for Since {
    fn format_time(&self, out: &mut Writer<'_>) -> fmt::Result {
        write!(out, "{:7.3}", (runtime::now() - self.0).as_secs_f64())
    }
}
