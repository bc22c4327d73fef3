//! Members of a share group in the storm: loops with implicit acks, loops with acks by hand, and
//! processors. These runs have seeds and checks of their own, which hold what a member was told
//! against what the broker did.
//!
//! | Rule | Holds in |
//! |---|---|
//! | A record whose accept or reject was confirmed is finished on the broker. | Every run |
//! | That member's ack has finished it; and an ack that certainly failed has finished nothing. | Runs without a change of leader |
//! | No record is finished unless an application has finished it, and all are in the end. | Every run |
//! | No lock is lost, and a record starts again only after a release. | Quiet runs, in which no connection or leader fails |

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};

use super::{
    GROUP, INPUT, RECOVERY, Report,
    consumers::Readers,
    dice::Dice,
    faults::{self, Fault, spoil},
    plan::{Plan, Start},
    process::{Process, supervise},
    world::{RunStage, World},
};
use crate::{
    ConsumerEvent, Error, ErrorCode as Code, ErrorKind, OwnedRecord, Processor, Result, ShareAck,
    ShareConsumer, ShareConsumerBuilder, TopicPartition, Verdict,
    protocol::messages::*,
    runtime::{self, lock},
    testing::Release,
};

const LOCK: Duration = Duration::from_secs(3);
const STORM: Duration = Duration::from_secs(15);
const CLOSE_WITHIN: Duration = Duration::from_secs(5);

/// None of these may cost a lock.
const QUIET_FAULTS: &[Fault] = &[
    Fault::CoordinatorMoves,
    Fault::Growth,
    Fault::DroppedFutures,
    Fault::FailingHandlers,
    Fault::DependencyOutages,
    Fault::Evictions,
    Fault::SlowHandlers,
];

type RecordId = (TopicPartition, i64);

#[derive(Clone)]
struct ShareRun {
    world: World,
    records: Arc<Mutex<BTreeMap<RecordId, ShareRecordNotes>>>,
}

#[derive(Default)]
struct ShareRecordNotes {
    /// The process of each start.
    starts: Vec<u64>,
    /// How often an application has failed on it, or given it back.
    releases: usize,
    /// An application has handled it, or decided to reject it.
    is_finished: bool,
}

#[test]
#[ignore = "takes long: cargo xtask test --full"]
fn full_every_seed_keeps_the_rules_of_share_groups() {
    super::check_seeds(0..100, run);
}

#[test]
fn the_first_seeds_keep_the_rules_and_replay_exactly() {
    let reports = Vec::from_iter(super::run_all(0..5, run));
    for (seed, report) in &reports {
        assert_eq!(report.violations, [""; 0], "seed {seed}: {}", report.plan);
    }
    assert_eq!(run(0).trace, reports[0].1.trace);
}

fn run(seed: u64) -> Report {
    super::run_in_world(seed, plan, async |world| {
        let run = ShareRun {
            world: world.clone(),
            records: Arc::default(),
        };
        run.set_up();
        let names = Vec::from_iter((0..world.plan.members).map(|it| format!("member-{it}")));
        let life = async |process: &Process| run.live(process).await;
        let members = names.iter();
        let members = members.map(|name| supervise(world, name, RunStage::Over, &life));
        tokio::join!(biased; join_all(members), run.direct());
        Vec::new()
    })
}

fn plan(dice: &Dice) -> Plan {
    let mut plan = Plan {
        release: Release::V4_4,
        members: dice.roll(1..5),
        readers: Readers::Processor,
        // This leaves out the faults that destroy records.
        start: Start::Latest,
        gives_up: false,
        mild: false,
        ordeal: None,
        ..Plan::new(dice)
    };
    plan.faults = Fault::choose(dice, &plan);
    if dice.one_in(3) {
        plan.faults = QUIET_FAULTS.to_vec();
    }
    plan
}

impl ShareRun {
    fn set_up(&self) {
        const MOVED: &[Code] = &[Code::NOT_COORDINATOR, Code::COORDINATOR_NOT_AVAILABLE];
        const DATA: &[Code] = &[
            Code::NOT_LEADER_OR_FOLLOWER,
            Code::UNKNOWN_TOPIC_OR_PARTITION,
            Code::COORDINATOR_NOT_AVAILABLE,
            Code::SHARE_SESSION_NOT_FOUND,
            Code::INVALID_SHARE_SESSION_EPOCH,
        ];
        let world = &self.world;
        let locks = world.dice.pick(&[10, 2000]);
        for (key, value) in [
            ("share.auto.offset.reset", "earliest".to_owned()),
            (
                "share.record.lock.duration.ms",
                LOCK.as_millis().to_string(),
            ),
            ("share.delivery.count.limit", i16::MAX.to_string()),
            ("share.partition.max.record.locks", locks.to_string()),
        ] {
            world.cluster.set_group_config(GROUP, key, value).unwrap();
        }
        faults::spoil_requests(world);
        spoil::<ShareGroupHeartbeatRequest>(world, &[MOVED], MOVED);
        spoil::<ShareFetchRequest>(world, &[DATA, &[Code::SHARE_SESSION_LIMIT_REACHED]], &[]);
        spoil::<ShareAcknowledgeRequest>(world, &[DATA], &[Code::COORDINATOR_NOT_AVAILABLE]);
    }

    async fn direct(&self) {
        let world = &self.world;
        world.enter(RunStage::Storm);
        tokio::join!(biased; faults::rage(world, STORM), self.write_and_strike());
        world.enter(RunStage::Calm);
        for partition in world.partitions(INPUT) {
            world.append(&partition, 2);
        }
        let all_finished = async {
            while self.all_records().iter().any(|id| !self.is_finished(id)) {
                runtime::sleep(Duration::from_millis(500)).await;
            }
        };
        let what = "finishing every record";
        world.within(RECOVERY, what, all_finished).await;
        for id in self.all_records() {
            if self.is_finished(&id) && !self.notes(&id, |notes| notes.is_finished) {
                world.complain(format_args!("lost record: nobody has handled {id:?}"));
            }
        }
        world.enter(RunStage::Over);
    }

    async fn write_and_strike(&self) {
        let (world, end) = (&self.world, runtime::now() + STORM);
        while runtime::now() < end {
            runtime::sleep(world.dice.millis(1..1000)).await;
            let partition = world.dice.pick(&world.partitions(INPUT));
            world.append(&partition, world.dice.roll(1..8));
            let evicts = world.strikes(Fault::Evictions, 6);
            let forgets = world.strikes(Fault::ForgottenSessions, 6);
            world.cluster.with(|state| {
                if evicts && let Some(group) = state.share.groups.get_mut(GROUP) {
                    group.members.pop_first();
                }
                if forgets {
                    state.share.sessions.clear();
                }
            });
        }
    }

    async fn live(&self, process: &Process) -> Result<()> {
        let dice = &self.world.dice;
        let mut builder = ShareConsumer::builder(&process.config)
            .group(GROUP)
            .max_poll_records(dice.pick(&[1, 4, 500]));
        if dice.one_in(2) {
            builder = builder.record_limit();
        }
        if !self.is_quiet() && dice.one_in(2) {
            builder = builder.renew_for(Duration::ZERO);
        }
        let ended = match dice.roll(0..3) {
            0 => self.poll_implicitly(process, builder).await,
            1 => self.poll_with_acks(process, builder.manual_acks()).await,
            _ => self.process(process).await,
        };
        match ended {
            // An ack that was on its way at the close has failed.
            Err(error) if error.kind() == ErrorKind::NotAssigned && !self.is_quiet() => Ok(()),
            ended => ended,
        }
    }

    async fn poll_implicitly(
        &self,
        process: &Process,
        builder: ShareConsumerBuilder,
    ) -> Result<()> {
        let (world, mut consumer) = (&self.world, builder.build()?);
        consumer.subscribe([INPUT])?;
        let mut uncommitted = Vec::new();
        while !process.must_stop(RunStage::Over) {
            let timeout = world.dice.millis(0..500);
            let Some(records) = world.call(timeout, "poll", consumer.poll(timeout)).await else {
                continue;
            };
            let ids = Vec::from_iter(records?.iter().map(|it| id_of(&it.share())));
            for id in &ids {
                self.start(process.id, id);
            }
            if !ids.is_empty() {
                self.work().await;
            }
            for id in &ids {
                self.notes(id, |notes| notes.is_finished = true);
            }
            uncommitted.extend(ids);
            if world.dice.one_in(3) {
                match consumer.commit_sync().await {
                    Ok(()) => {
                        for id in &uncommitted {
                            self.check_confirmed(process, id);
                        }
                    }
                    Err(error) => self.note_lost_lock(&error),
                }
                uncommitted.clear();
            }
        }
        self.close(consumer).await
    }

    async fn poll_with_acks(&self, process: &Process, builder: ShareConsumerBuilder) -> Result<()> {
        let world = &self.world;
        let cap = world.dice.pick(&[3, 10_000]);
        let mut consumer = builder.max_unfinished_records(cap).build()?;
        consumer.subscribe([INPUT])?;
        let mut jobs = FuturesUnordered::new();
        while !process.must_stop(RunStage::Over) {
            tokio::select! {
                biased;
                Some(()) = jobs.next() => {}
                records = consumer.poll(world.dice.millis(0..500)) => {
                    for (record, ack) in records?.with_acks()? {
                        jobs.push(self.settle(process, id_of(&record), ack));
                    }
                }
            }
        }
        self.close(consumer).await
    }

    async fn settle(&self, process: &Process, id: RecordId, ack: ShareAck) {
        let world = &self.world;
        self.start(process.id, &id);
        self.work().await;
        if world.dice.one_in(4)
            && let Some(Err(error)) = world.call(RECOVERY, "renew", ack.renew()).await
        {
            self.note_lost_lock(&error);
        }
        if world.strikes(Fault::FailingHandlers, 5) {
            self.notes(&id, |notes| notes.releases += 1);
            if world.dice.one_in(2) {
                ack.release();
            }
            return;
        }
        self.notes(&id, |notes| notes.is_finished = true);
        let outcome = match world.dice.one_in(8) {
            true => ack.reject(),
            false => ack.accept(),
        };
        match world.within(2 * STORM, "an ack's outcome", outcome).await {
            Some(Ok(())) => self.check_confirmed(process, &id),
            Some(Err(error)) => self.check_failed(process, &id, &error),
            None => {}
        }
    }

    async fn process(&self, process: &Process) -> Result<()> {
        let (run, observer, process_id) = (self.clone(), self.clone(), process.id);
        let handler = move |record: OwnedRecord| {
            let (run, id) = (run.clone(), id_of(&record));
            async move {
                let world = &run.world;
                // The dependency is down for four seconds in every eight, which is past a lock.
                if world.age().as_secs() % 8 >= 4 && world.strikes(Fault::DependencyOutages, 1) {
                    return Err("down");
                }
                run.start(process_id, &id);
                run.work().await;
                let fails = world.strikes(Fault::FailingHandlers, 5);
                run.notes(&id, |notes| match fails {
                    true => notes.releases += 1,
                    false => notes.is_finished = true,
                });
                if fails { Err("failed") } else { Ok(()) }
            }
        };
        let classify = |error: &&str| match *error {
            "down" => Verdict::Outage,
            _ => Verdict::Retry,
        };
        Processor::new(&process.config, GROUP, [INPUT])
            .share_group()
            .wait_for_kafka()
            .concurrency(self.world.dice.pick(&[1, 2, 20]))
            .retries(u32::MAX)
            .retry_backoff(Duration::from_millis(10), Duration::from_millis(200))
            .drain_timeout(LOCK)
            .on_event(move |event| {
                if let ConsumerEvent::LocksLost { cause, .. } = event {
                    observer.note_lost_lock(&cause);
                }
            })
            .run_classified(handler, classify, process.stop_signal())
            .await
    }

    async fn work(&self) {
        let world = &self.world;
        let longest = match world.strikes(Fault::SlowHandlers, 8) {
            true => 2 * LOCK.as_millis() as u64,
            false => 60,
        };
        runtime::sleep(world.dice.millis(0..longest)).await;
    }

    async fn close(&self, consumer: ShareConsumer) -> Result<()> {
        let closing = consumer.close_within(CLOSE_WITHIN);
        let closed = self.world.call(CLOSE_WITHIN, "close", closing).await;
        closed.unwrap_or(Ok(()))
    }

    fn start(&self, process: u64, id: &RecordId) {
        self.world.witness(format!("{process} {id:?}").as_bytes());
        let is_repeat = self.notes(id, |notes| {
            notes.starts.push(process);
            notes.starts.len() > notes.releases + 1
        });
        if is_repeat && self.is_quiet() {
            self.world
                .complain(format_args!("needless repeat: {id:?} has started again"));
        }
    }

    fn check_confirmed(&self, process: &Process, id: &RecordId) {
        if !self.is_finished(id) {
            let complaint = format!("false confirmation: {id:?} is not finished");
            self.world.complain(complaint);
        } else if self.has_steady_leaders() && !self.was_finished_by(process, id) {
            let complaint = format!("lost lock taken for success: another has finished {id:?}");
            self.world.complain(complaint);
        }
    }

    fn check_failed(&self, process: &Process, id: &RecordId, error: &Error) {
        self.note_lost_lock(error);
        let own_starts = |notes: &mut ShareRecordNotes| {
            notes.starts.iter().filter(|&&it| it == process.id).count()
        };
        if !error.may_have_been_written()
            && self.notes(id, own_starts) == 1
            && self.was_finished_by(process, id)
        {
            let complaint = format!("false denial: the ack of {id:?} was stored, yet {error}");
            self.world.complain(complaint);
        }
    }

    fn note_lost_lock(&self, error: &Error) {
        if self.is_quiet() {
            self.world.complain(format_args!("needless loss: {error}"));
        }
    }

    fn is_quiet(&self) -> bool {
        self.world.plan.faults == QUIET_FAULTS
    }

    /// A broker that loses a partition and gets it back forgets the locks, and no reply says so.
    fn has_steady_leaders(&self) -> bool {
        let faults = &self.world.plan.faults;
        !faults.contains(&Fault::LeaderMoves) && !faults.contains(&Fault::BrokerStops)
    }

    fn notes<T>(&self, id: &RecordId, change: impl FnOnce(&mut ShareRecordNotes) -> T) -> T {
        change(lock(&self.records).entry(id.clone()).or_default())
    }

    fn all_records(&self) -> Vec<RecordId> {
        let mut all = Vec::new();
        for partition in self.world.partitions(INPUT) {
            let offsets = self.world.log(&partition).into_keys();
            all.extend(offsets.map(|offset| (partition.clone(), offset)));
        }
        all
    }

    fn is_finished(&self, id: &RecordId) -> bool {
        self.finisher(id).is_some()
    }

    fn was_finished_by(&self, process: &Process, id: &RecordId) -> bool {
        self.finisher(id).as_deref() == process.config.get("client.id")
    }

    /// The client whose ack the broker has taken as the record's last.
    fn finisher(&self, (partition, offset): &RecordId) -> Option<String> {
        self.world.cluster.with(|state| {
            let topic_id = state.topics.named(partition.topic()).ok()?.id;
            let partitions = &state.share.groups.get(GROUP)?.partitions;
            let share_partition = partitions.get(&(topic_id, partition.partition()))?;
            share_partition.finished_by.get(offset).cloned()
        })
    }
}

fn id_of(record: &OwnedRecord) -> RecordId {
    (record.topic_partition().clone(), record.offset())
}
