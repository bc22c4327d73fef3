//! The life of a client process, and the errors that it may end with.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use support::history::Event;

use super::{
    PRELUDE,
    faults::Fault,
    hindrances::{ClientId, Reach},
    network::Link,
    ordeals::Ordeal,
    world::{API_TIMEOUT, REQUEST_TIMEOUT, RunStage, World},
};
use crate::{
    config::Config,
    error::{Error, ErrorCode, ErrorKind, Result},
    runtime::{self, Runtime, lock},
    testing::Release,
};

/// One life of a client.
pub(super) struct Process {
    pub id: u64,
    pub client: ClientId,
    pub config: Config,
    world: World,
    /// When it is to shut down in good order, for another to start.
    restarts_at: Instant,
    /// When its last two transactions began, or else it started. Only a transaction shows it that
    /// it is fenced.
    transactions_began: Mutex<[Duration; 2]>,
}

/// Runs one process after another under the same name, until one ends at or after `last_stage`.
pub(super) async fn supervise(
    world: &World,
    name: &str,
    last_stage: RunStage,
    life: impl AsyncFn(&Process) -> Result<()>,
) {
    loop {
        runtime::sleep(world.dice.millis(0..1000)).await;
        let client = ClientId {
            name: name.into(),
            process: world.next_id(),
        };
        let link = Arc::new(Link::new(world.clone(), client.clone()));
        let process = Process::new(world, client, link.clone());
        tracing::info!(name, process.id, "starts");
        let outcome = tokio::select! {
            biased;
            outcome = life(&process) => Some(outcome),
            () = link.misfortune() => None,
        };
        tracing::info!(name, process.id, ?outcome, "ends");
        lock(&world.hindrances).end_process(&process.client, world.age());
        match outcome {
            Some(Ok(())) if world.stage() >= last_stage && !process.is_restarting() => return,
            Some(Ok(())) => continue,
            Some(Err(error)) if !process.may_fail_with(&error) => {
                world.complain(format_args!(
                    "needless failure: {name} ended with {error:?}"
                ));
                if world.stage() >= last_stage {
                    return world.note(Event::Died {
                        consumer: process.id,
                    });
                }
            }
            Some(Err(_)) => {}
            // Its last requests are still on their way, and its group waits for it.
            None => world.hinder(Some(&process.client), Reach::Data, Duration::ZERO),
        }
        world.note(Event::Died {
            consumer: process.id,
        });
    }
}

impl Process {
    fn new(world: &World, client: ClientId, link: Arc<Link>) -> Self {
        let (dice, id) = (&world.dice, client.process);
        let mut config = (world
            .cluster
            .config()
            .attach(Runtime::replayable(link, dice.roll(0..u64::MAX)).unwrap()))
        .set("client.id", format!("{}.{id}", client.name))
        .set("request.timeout.ms", REQUEST_TIMEOUT.as_millis())
        .set(
            "socket.connection.setup.timeout.ms",
            REQUEST_TIMEOUT.as_millis(),
        )
        .set(
            "socket.connection.setup.timeout.max.ms",
            REQUEST_TIMEOUT.as_millis(),
        )
        .set("default.api.timeout.ms", API_TIMEOUT.as_millis())
        .set("metadata.max.age.ms", 4000)
        .set("retry.backoff.ms", dice.pick(&[10, 100]))
        .set("retry.backoff.max.ms", 400);
        if world.plan.ordeal == Some(Ordeal::QuietSpell) {
            config = config.set("connections.max.idle.ms", 15_000);
        }
        let lifetime = match world.stage() {
            _ if !world.plan.faults.contains(&Fault::Restarts) => Duration::MAX,
            RunStage::Prelude => PRELUDE + dice.millis(0..6000),
            RunStage::Storm => dice.millis(0..6000),
            _ => Duration::MAX,
        };
        world.client(&client.name, |notes| notes.process = id);
        Self {
            id,
            client,
            config,
            world: world.clone(),
            restarts_at: runtime::deadline_after(lifetime),
            transactions_began: Mutex::new([world.age(); 2]),
        }
    }

    fn is_restarting(&self) -> bool {
        let is_asked = self.world.client(&self.client.name, |notes| {
            notes.restarted_process == self.id
        });
        is_asked || runtime::now() >= self.restarts_at
    }

    /// Whether it is time to shut down, at the latest at `stage`.
    pub fn must_stop(&self, stage: RunStage) -> bool {
        self.world.stage() >= stage || self.is_restarting()
    }

    pub async fn stop_signal(&self) {
        while !self.must_stop(RunStage::Over) {
            runtime::sleep(Duration::from_millis(300)).await;
        }
    }

    pub fn is_hindered(&self) -> bool {
        self.world.is_hindered(&self.client)
    }

    pub fn note_transaction(&self) {
        let began = &mut *lock(&self.transactions_began);
        *began = [began[1], self.world.age()];
        self.world
            .client(&self.client.name, |notes| notes.transaction_owner = self.id);
    }

    /// Whether it may have been fenced: its transaction timed out, or a request of an earlier life
    /// arrived late.
    pub fn may_be_fenced(&self) -> bool {
        let span = lock(&self.transactions_began)[0]..self.world.age();
        lock(&self.world.hindrances).any(span, |hindered| hindered.name == self.client.name)
    }

    fn may_fail_with(&self, error: &Error) -> bool {
        // Before Kafka 2.5 a transactional producer cannot bump its epoch, so after any doubt only
        // a new one is safe.
        let cannot_bump =
            self.world.plan.release == Release::V2_1 && self.world.plan.has_transactions();
        let has_expired = error.code() == Some(ErrorCode::INVALID_PRODUCER_ID_MAPPING)
            && self.world.plan.ordeal == Some(Ordeal::QuietSpell);
        match error.kind() {
            ErrorKind::Timeout | ErrorKind::NotAssigned => self.is_hindered(),
            ErrorKind::Fenced => self.may_be_fenced() || (cannot_bump && has_expired),
            ErrorKind::Unsupported => cannot_bump,
            // Under protocol 1 a late EndTxn ends the next transaction (KAFKA-17754).
            _ => error.code() == Some(ErrorCode::INVALID_TXN_STATE) && self.may_be_fenced(),
        }
    }
}
