//! An application's error shows with its whole chain of causes, and each of them once.

use std::{
    error::Error as _,
    fmt,
    future::{pending, ready},
    io,
};

use ottla::{BoxError, Error, OnFailure, Processor, Producer, Record};
use support::{Bed, Result, wait_until};

use crate::logs::logged;

support::behaviour!(
    logs_and_dead_letters_have_the_whole_chain_once,
    a_returned_error_has_the_whole_chain_once
);

/// Converts as `?` does. The type of `example` is `anyhow::Error`, which this crate can get only
/// from `xtask`.
fn into_anyhow<A: From<E>, E>(_example: A, error: E) -> A {
    error.into()
}

macro_rules! anyhow {
    ($error:expr) => {
        into_anyhow(xtask::release("none").unwrap_err(), $error)
    };
}

fn with_context() -> BoxError {
    anyhow!(io::Error::other("disk full"))
        .context("writing the page")
        .context("inserting")
        .into()
}

/// An error that quotes its source, as many do.
#[derive(Debug)]
struct Database(io::Error);

impl fmt::Display for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "inserting: {}", self.0)
    }
}

impl std::error::Error for Database {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.0)
    }
}

/// A processor of a new topic with one record.
async fn processor(bed: &Bed) -> Result<Processor> {
    let (topic, producer) = (
        bed.topic("failing", 1).await,
        Producer::builder(&bed.config()).connect().await?,
    );
    producer.send(&topic, Record::new("v")).await?.await?;
    Ok(Processor::new(
        &bed.config().set("auto.offset.reset", "earliest"),
        bed.unique("g"),
        [topic],
    )
    .retries(0))
}

async fn dead_letter(bed: &Bed, failure: fn() -> BoxError) -> Result<String> {
    let dead = bed.topic("dead", 1).await;
    let processor = processor(bed)
        .await?
        .retries(1)
        .on_failure(OnFailure::DeadLetter(dead.clone()));
    let probe = processor.health_probe();
    let written = wait_until("the dead letter", async || {
        probe.health().dead_letters() == 1
    });
    processor
        .run(move |_| ready(Err(failure())), written)
        .await?;
    let letter = &bed.read_all(&dead, "read_uncommitted").await[0];
    assert_eq!(
        letter.headers().get("ottla.dead-letter.version"),
        Some(&b"1"[..])
    );
    Ok(String::from_utf8(
        letter
            .headers()
            .get("ottla.dead-letter.error")
            .unwrap()
            .into(),
    )?)
}

async fn logs_and_dead_letters_have_the_whole_chain_once(bed: Bed) -> Result {
    let chain = "failed: inserting: writing the page: disk full";
    let header = dead_letter(&bed, with_context).await?;
    assert!(header.ends_with(chain), "{header}");

    // However long the chain, its root is kept.
    let long = || {
        anyhow!(io::Error::other("disk full"))
            .context("é".repeat(5000))
            .into()
    };
    let header = dead_letter(&bed, long).await?;
    assert!(
        header.starts_with("the handler")
            && header.ends_with("disk full")
            && header.chars().count() <= 1024
    );

    // The log is collected on one thread, so the processor gets a runtime of one.
    let run = move || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        runtime.block_on(logged(async {
            dead_letter(&bed, with_context).await.map(drop)
        }))
    };
    let log = tokio::task::spawn_blocking(run).await??;
    for event in ["will be tried again", "went to the dead-letter topic"] {
        let line = log.lines().find(|line| line.contains(event)).unwrap();
        assert!(
            line.contains(chain) && line.matches("disk full").count() == 1,
            "{line}"
        );
    }
    Ok(())
}

async fn a_returned_error_has_the_whole_chain_once(bed: Bed) -> Result {
    let stopped_by = async |failure: fn() -> BoxError| -> Result<Error> {
        Ok(processor(&bed)
            .await?
            .run(move |_| ready(Err(failure())), pending::<()>())
            .await
            .unwrap_err())
    };
    let error = stopped_by(with_context).await?;
    assert!(error.to_string().ends_with("failed: inserting"), "{error}");
    for text in [
        format!("{error:#}"),
        format!("{error:?}"),
        format!("{:#}", anyhow!(error.clone())),
    ] {
        assert!(
            text.ends_with("-0 failed: inserting: writing the page: disk full"),
            "{text}"
        );
    }
    assert!(anyhow!(error).root_cause().is::<io::Error>());

    let without_causes: [fn() -> BoxError; 2] = [
        || "disk full".into(),
        || anyhow!(io::Error::other("disk full")).into(),
    ];
    for failure in without_causes {
        let error = stopped_by(failure).await?;
        for text in [error.to_string(), format!("{:#}", anyhow!(error))] {
            assert!(text.ends_with("-0 failed: disk full"), "{text}");
        }
    }

    let error = stopped_by(|| Database(io::Error::other("disk full")).into()).await?;
    for text in [error.to_string(), format!("{error:#}")] {
        assert!(text.ends_with("-0 failed: inserting: disk full"), "{text}");
    }
    assert!(error.source().unwrap().is::<Database>());
    Ok(())
}
