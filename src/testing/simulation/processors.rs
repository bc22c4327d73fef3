//! Members that are processors or exactly-once loops, and what they owe beyond the history's rules:
//! that a record which leaves its topic arrives, and that a state goes with its offset.

use std::{collections::BTreeSet, time::Duration};

use super::{
    DEAD_LETTERS, GROUP, OUTPUT, RECOVERY, RETRIES,
    consumers::{MAX_POLL_INTERVAL, note_event, work},
    faults::Fault,
    hindrances::ClientId,
    plan::Start,
    process::Process,
    world::{RunStage, World, value_of},
};
use crate::{
    BoxError, Config, ConsumerRecord, Drain, Error, ExactlyOnce, OnFailure, Order, Output,
    OwnedRecord, Processor, ProcessorHandle, Record, Records, Result, Transform, Verdict,
    runtime::{self, lock},
};

const INPUT_PATTERN: &str = "i.*";

#[derive(Default)]
pub(super) struct HandlerNotes {
    /// The values that failed in their own topic, and have not ended well since.
    given_up: BTreeSet<u64>,
    succeeded: BTreeSet<u64>,
    /// The dependency is down until the world has this age.
    outage_end: Duration,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?}")]
struct HandlerError(Verdict);

/// It fails wherever it comes.
fn is_poison(world: &World, value: Option<&[u8]>) -> bool {
    world.plan.gives_up && value_of(value).is_multiple_of(23)
}

fn is_dependency_down(world: &World) -> bool {
    let outage_end = &mut lock(&world.handlers).outage_end;
    if world.strikes(Fault::DependencyOutages, 30) {
        *outage_end = world.age() + world.dice.millis(0..3000);
    }
    world.age() < *outage_end
}

pub(super) async fn process_records(
    world: &World,
    process: &Process,
    config: &Config,
) -> Result<()> {
    let dice = &world.dice;
    let processor = processor(world, process, config);
    let steering = steer(world, processor.handle());
    let (shared, client) = (world.clone(), process.client.clone());
    let handler = move |records| handle(shared.clone(), client.clone(), records);
    let classify = |error: &HandlerError| error.0;
    let stop = process.stop_signal();
    let run = async {
        if dice.one_in(3) {
            let (records, wait) = (dice.pick(&[2, 10]), dice.millis(0..200));
            let run = processor.run_batches_classified(records, wait, handler, classify, stop);
            run.await
        } else {
            let handler = move |record| handler(vec![record]);
            processor.run_classified(handler, classify, stop).await
        }
    };
    tokio::select! {
        biased;
        outcome = run => outcome,
        () = steering => unreachable!("the steering never ends"),
    }
}

fn processor(world: &World, process: &Process, config: &Config) -> Processor {
    let (dice, id, listener) = (&world.dice, process.id, world.clone());
    // A producer that is dropped in a crash goes on for this long.
    let config = config.clone().set("delivery.timeout.ms", 5000);
    // With the longer wait, a crash can come between a commit and a record's way to its retry topic.
    let config = &config.set("linger.ms", dice.pick(&[5, 300]));
    let mut processor = if world.plan.patterns && dice.one_in(2) {
        Processor::matching(config, GROUP, INPUT_PATTERN)
    } else {
        Processor::new(config, GROUP, world.plan.inputs().iter().copied())
    };
    processor = processor
        .concurrency(dice.pick(&[1, 4, 50]))
        .order(dice.pick(&[Order::Partition, Order::Key, Order::Unordered]))
        .drain(dice.pick(&[Drain::UpToNewestStarted, Drain::RunningCalls]))
        .drain_timeout(MAX_POLL_INTERVAL)
        .retry_backoff(Duration::from_millis(1), Duration::from_millis(20))
        .on_event(move |event| note_event(&listener, id, event));
    if let Some(cap) = dice.pick(&[Some(2), Some(20), None]) {
        processor = processor.max_unfinished_records(cap);
    }
    if dice.one_in(3) {
        processor = processor.max_unfinished_bytes(dice.pick(&[500, 20_000]));
    }
    if dice.one_in(2) {
        processor = processor.wait_for_kafka();
    }
    if world.plan.gives_up {
        return processor
            .retries(0)
            .retry_topics([(RETRIES, dice.millis(0..1500))])
            .on_failure(OnFailure::DeadLetter(DEAD_LETTERS.into()));
    }
    if dice.one_in(2) {
        processor = processor.circuit_breaker(2);
    }
    processor.retries(u32::MAX)
}

async fn steer(world: &World, handle: ProcessorHandle) {
    let dice = &world.dice;
    while world.plan.faults.contains(&Fault::Pauses) && world.stage() <= RunStage::Storm {
        match dice.roll(0..5) {
            0 => handle.pause(),
            1 => handle.set_concurrency(dice.pick(&[1, 4, 50])).unwrap(),
            2 => handle.set_rate_limit(20, Duration::from_secs(1)).unwrap(),
            _ => handle.resume(),
        }
        runtime::sleep(dice.millis(100..1000)).await;
    }
    handle.remove_rate_limit();
    handle.resume();
    std::future::pending().await
}

/// For the history, a record is finished once it has succeeded or must leave its topic.
async fn handle(
    world: World,
    client: ClientId,
    records: Vec<OwnedRecord>,
) -> Result<(), HandlerError> {
    let is_input = records[0].topic() != RETRIES;
    for record in records.iter().filter(|_| is_input) {
        world.note_started(client.process, record.topic_partition(), record.offset());
    }
    work(&world, &client).await;
    if is_dependency_down(&world) {
        return Err(HandlerError(Verdict::Outage));
    }
    let has_poison = records.iter().any(|it| is_poison(&world, it.value()));
    let fails = has_poison || (is_input && world.strikes(Fault::FailingHandlers, 6));
    let leaves_topic = fails && world.plan.gives_up && records.len() == 1;
    for record in &records {
        if is_input && (leaves_topic || !fails) {
            world.note_finished(record.topic_partition(), record.offset(), record.value());
        }
        let notes = &mut *lock(&world.handlers);
        if leaves_topic {
            notes.given_up.insert(value_of(record.value()));
        } else if !fails {
            notes.succeeded.insert(value_of(record.value()));
        }
    }
    match fails {
        true if has_poison && world.dice.one_in(2) => Err(HandlerError(Verdict::BadRecord)),
        true => Err(HandlerError(Verdict::Retry)),
        false => Ok(()),
    }
}

/// Waits until each record that left its topic has succeeded, or is poison and a dead letter.
pub(super) async fn check_given_up(world: &World) {
    let deadline = world.age() + RECOVERY;
    loop {
        let logs = world.partitions(DEAD_LETTERS).into_iter();
        let dead = BTreeSet::from_iter(logs.flat_map(|name| world.log(&name).into_values()));
        let is_good = |value: &&u64| !is_poison(world, Some(&value.to_be_bytes()));
        if let Some(value) = dead.iter().find(is_good) {
            return world.complain(format_args!("needless dead letter: {value}"));
        }
        let missing = {
            let notes = lock(&world.handlers);
            let mut missing = &(&notes.given_up - &notes.succeeded) - &dead;
            missing.retain(|&value| !world.is_lost(value));
            missing
        };
        if missing.is_empty() {
            return;
        }
        if world.age() > deadline {
            return world.complain(format_args!("lost retry: {missing:?} never arrived"));
        }
        runtime::sleep(Duration::from_millis(500)).await;
    }
}

/// Its dead letters go to the output too, so each input is there once either way.
pub(super) async fn copy_records(world: &World, process: &Process, config: &Config) -> Result<()> {
    let timeout = world.transaction_timeout();
    let config = (config.clone())
        .set("transaction.timeout.ms", timeout.as_millis())
        .set("delivery.timeout.ms", 5000)
        .set("max.block.ms", 3000);
    let mut copier = if world.plan.patterns && world.dice.one_in(2) {
        ExactlyOnce::matching(&config, GROUP, INPUT_PATTERN)
    } else {
        ExactlyOnce::new(&config, GROUP, world.plan.inputs().iter().copied())
    };
    copier = copier.transactional_id(&process.client.name).retries(1000);
    if world.plan.gives_up {
        copier = copier.on_failure(OnFailure::DeadLetter(OUTPUT.into()));
    }
    let transform = Copier {
        world,
        process,
        is_open: false,
    };
    copier.run_transform(transform, process.stop_signal()).await
}

struct Copier<'a> {
    world: &'a World,
    process: &'a Process,
    /// Whether the last call still lacks its `on_committed` or `on_aborted`.
    is_open: bool,
}

impl Transform for Copier<'_> {
    type Error = BoxError;

    async fn transform(&mut self, records: &Records, output: &Output) -> Result<(), BoxError> {
        let Self { world, process, .. } = *self;
        self.set_open(true);
        process.note_transaction();
        for record in records {
            world.note_started(process.id, record.topic_partition(), record.offset());
        }
        for record in records {
            if is_poison(world, record.value()) {
                return Err(HandlerError(Verdict::BadRecord).into());
            }
            self.check_state(&record, output);
            output.set_state(record.topic_partition(), record.offset().to_be_bytes())?;
            let copy = Record::from_parts(record.key(), record.value());
            output.send(OUTPUT, copy).await?;
        }
        work(world, &process.client).await;
        if is_dependency_down(world) {
            return Err(HandlerError(Verdict::Outage).into());
        }
        if world.strikes(Fault::FailingHandlers, 4) {
            return Err("the lookup failed".into());
        }
        Ok(())
    }

    fn classify(&self, error: &BoxError) -> Verdict {
        let own = error.downcast_ref::<HandlerError>();
        own.map_or(Verdict::Retry, |error| error.0)
    }

    fn on_committed(&mut self) {
        self.set_open(false);
    }

    fn on_aborted(&mut self, _: &Error) {
        self.set_open(false);
    }
}

impl Copier<'_> {
    fn set_open(&mut self, is_open: bool) {
        if std::mem::replace(&mut self.is_open, is_open) == is_open {
            self.world
                .complain("missed hook: calls and outcomes do not alternate");
        }
    }

    /// The state is the offset of the partition's last record that was copied.
    fn check_state(&self, record: &ConsumerRecord<'_>, output: &Output) {
        let (world, name) = (self.world, record.topic_partition());
        let state = output.state(name).map(|it| value_of(Some(&it)) as i64);
        if world.time_since_loss(name).is_some()
            || (state.is_none() && world.plan.start != Start::Earliest)
        {
            return;
        }
        let log = world.log(name);
        let mut earlier = log.range(..record.offset()).rev();
        let last = earlier.find(|(_, value)| !is_poison(world, Some(&value.to_be_bytes())));
        let expected = last.map(|(&offset, _)| offset);
        if state != expected {
            world.complain(format_args!(
                "wrong state: {name} has {state:?} for {expected:?}"
            ));
        }
    }
}
