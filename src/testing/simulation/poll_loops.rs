//! Members that poll by themselves, with each way to receive and to commit.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use support::history::Event;
use tokio::task::spawn_local;

use super::{
    GROUP,
    commits::{Progress, Promise},
    consumers::{MAX_POLL_INTERVAL, Readers, note_event, work},
    faults::Fault,
    hindrances::ClientId,
    process::Process,
    world::{API_TIMEOUT, RunStage, World, plain, value_of},
};
use crate::{
    Ack, BoxError, Config, Consumer, Error, ErrorKind, OffsetAndMetadata, OwnedRecord, Rebalance,
    RebalanceListener, Result, TopicPartition,
    runtime::{self, AbortOnDrop, lock},
};

pub(super) const CLOSE_TIMEOUT: Duration = Duration::from_secs(20);

/// The application's state, which its loop and its listener share.
#[derive(Clone)]
pub(super) struct Application {
    pub world: World,
    pub client: ClientId,
    /// Of the partitions that it holds.
    progress: Arc<Mutex<Progress>>,
}

struct PollingMember {
    application: Application,
    consumer: Consumer,
    /// They die with the process.
    workers: Vec<AbortOnDrop<()>>,
}

pub(super) async fn run(world: &World, process: &Process, config: &Config) -> Result<()> {
    let (dice, style, id) = (&world.dice, world.plan.readers, process.id);
    let application = Application::new(world, process);
    let builder = Consumer::builder(config)
        .group(GROUP)
        .listener(application.clone());
    let builder = match style {
        Readers::Acks => builder
            .manual_acks()
            .max_unfinished_records(dice.pick(&[5, 1000]))
            .drain_timeout(MAX_POLL_INTERVAL / 2),
        _ => builder.auto_commit(!application.commits_by_hand()),
    };
    let mut consumer = if dice.one_in(2) {
        builder.connect().await?
    } else {
        builder.build()?
    };
    let (mut events, listener) = (consumer.events(), world.clone());
    spawn_local(async move {
        while let Some(event) = events.recv().await {
            note_event(&listener, id, event);
        }
    });
    if world.plan.patterns && dice.one_in(2) {
        consumer.subscribe_pattern("i.*")?;
    } else {
        consumer.subscribe(world.plan.inputs())?;
    }

    let mut poll_loop = PollingMember {
        application,
        consumer,
        workers: Vec::new(),
    };
    while !process.must_stop(RunStage::Over) {
        match poll_loop.turn().await {
            Err(error) if error.kind() == ErrorKind::Application && style == Readers::Acks => {
                poll_loop.redo(error).await?
            }
            // The commit before a handover.
            Err(error)
                if matches!(error.kind(), ErrorKind::NotAssigned | ErrorKind::Timeout)
                    && process.is_hindered() =>
            {
                world.note(Event::CommitFailed { consumer: id });
            }
            outcome => outcome?,
        }
    }
    // Auto-commit leaves the last poll's records out.
    drop(poll_loop.consumer.commit_async());
    let closing = poll_loop.consumer.close_within(CLOSE_TIMEOUT);
    world
        .within(CLOSE_TIMEOUT, "closing a consumer", closing)
        .await
        .unwrap_or(Ok(()))
}

impl PollingMember {
    async fn turn(&mut self) -> Result<()> {
        let Application {
            world,
            client,
            progress,
        } = self.application.clone();
        let wait = world.dice.millis(0..600);
        let records: Vec<OwnedRecord> = match world.plan.readers {
            Readers::Recv => {
                let record = runtime::timeout_at(runtime::now() + wait, self.consumer.recv()).await;
                record.transpose()?.into_iter().collect()
            }
            style => {
                let Some(records) = world.call(wait, "poll", self.consumer.poll(wait)).await else {
                    return Ok(());
                };
                if style == Readers::Acks {
                    self.hand_out(records?.with_acks()?);
                    Vec::new()
                } else if world.dice.one_in(4) {
                    records?.into_partitions().into_values().flatten().collect()
                } else {
                    records?.into_iter().collect()
                }
            }
        };
        records
            .iter()
            .for_each(|record| self.application.note_polled(record));
        if !records.is_empty() {
            work(&world, &client).await;
        }
        for record in &records {
            world.note_finished(record.topic_partition(), record.offset(), record.value());
            lock(&progress).insert(
                record.topic_partition().clone(),
                (record.next_offset(), value_of(record.value())),
            );
        }
        // An offset from a log that is gone could lie ahead in the new one.
        if let Some(first) = records.first()
            && world.strikes(Fault::Seeks, 5)
            && !world.is_lost(value_of(first.value()))
        {
            let back = world.dice.roll(0..first.offset() as u64 + 1).min(5);
            self.seek(first.topic_partition(), first.offset() - back as i64);
        }
        let held = self.consumer.assignment();
        if world.strikes(Fault::Pauses, 4) {
            _ = self.consumer.pause(held.first());
        } else {
            _ = self.consumer.resume(&held);
        }
        self.commit().await;
        Ok(())
    }

    fn hand_out(&mut self, records: impl Iterator<Item = (OwnedRecord, Ack)>) {
        self.workers.retain(|worker| !worker.0.is_finished());
        for (record, ack) in records {
            self.application.note_polled(&record);
            let Application { world, client, .. } = self.application.clone();
            self.workers.push(AbortOnDrop(spawn_local(async move {
                work(&world, &client).await;
                if world.strikes(Fault::DroppedAcks, 5) {
                    let partition = plain(record.topic_partition());
                    return world.note(Event::Rewound {
                        group: GROUP.into(),
                        partition,
                        to: record.offset(),
                    });
                }
                world.note_finished(record.topic_partition(), record.offset(), record.value());
                ack.done();
            })));
        }
    }

    /// Does as the error of a dropped ack says.
    async fn redo(&mut self, error: Error) -> Result<()> {
        let (Some(partition), Some(offset)) = (error.partition(), error.offset()) else {
            return Err(error);
        };
        // Other workers drop theirs meanwhile.
        runtime::sleep(self.application.world.dice.millis(0..8)).await;
        self.seek(partition, offset);
        Ok(())
    }

    fn seek(&mut self, partition: &TopicPartition, to: i64) {
        let Application {
            world,
            client,
            progress,
        } = &self.application;
        if self.consumer.seek(partition, to).is_ok() {
            world.note(Event::Sought {
                consumer: client.process,
                partition: plain(partition),
                to,
            });
            world.note(Event::Rewound {
                group: GROUP.into(),
                partition: plain(partition),
                to,
            });
            lock(progress)
                .entry(partition.clone())
                .and_modify(|(next, _)| *next = to.into());
        }
    }

    async fn commit(&mut self) {
        let world = self.application.world.clone();
        match world.plan.readers {
            Readers::CommitSync => {
                let promise = self.application.promise(None);
                if let Some(outcome) = world
                    .call(API_TIMEOUT, "a commit", self.consumer.commit_sync())
                    .await
                {
                    promise.check(&outcome);
                }
            }
            Readers::CommitOffsets => {
                let tag = world.next_id().to_string();
                let (offsets, promise) = (
                    self.application.offsets(&tag),
                    self.application.promise(Some(tag)),
                );
                let commit = self.consumer.commit_offsets_sync(offsets);
                if let Some(outcome) = world.call(API_TIMEOUT, "a commit", commit).await {
                    promise.check(&outcome);
                }
            }
            // A later seek lowers what an asynchronous commit stores.
            Readers::CommitAsync
                if world.plan.faults.contains(&Fault::Seeks) || world.dice.one_in(2) =>
            {
                drop(self.consumer.commit_async());
            }
            Readers::CommitAsync => {
                let (promise, commit) =
                    (self.application.promise(None), self.consumer.commit_async());
                self.workers.retain(|worker| !worker.0.is_finished());
                self.workers.push(AbortOnDrop(spawn_local(async move {
                    if let Some(outcome) = world.within(API_TIMEOUT, "a commit", commit).await {
                        promise.check(&outcome);
                    }
                })));
            }
            _ => {}
        }
    }
}

impl Application {
    pub fn new(world: &World, process: &Process) -> Self {
        Self {
            world: world.clone(),
            client: process.client.clone(),
            progress: Arc::default(),
        }
    }

    fn commits_by_hand(&self) -> bool {
        matches!(
            self.world.plan.readers,
            Readers::CommitSync | Readers::CommitAsync | Readers::CommitOffsets
        )
    }

    fn promise(&self, tag: Option<String>) -> Promise {
        Promise::new(&self.world, &self.client, lock(&self.progress).clone(), tag)
    }

    /// Without those of a log that is gone, which an application drops when it hears of that.
    fn offsets(&self, tag: &str) -> Vec<(TopicPartition, OffsetAndMetadata)> {
        let mut progress = lock(&self.progress);
        progress.retain(|partition, (next, value)| {
            !self.world.is_lost(*value)
                || self.world.log(partition).get(&(next.offset() - 1)) == Some(value)
        });
        progress
            .iter()
            .map(|(partition, (next, _))| (partition.clone(), next.clone().with_metadata(tag)))
            .collect()
    }

    pub fn note_polled(&self, record: &OwnedRecord) {
        let (consumer, partition, offset) = (
            self.client.process,
            record.topic_partition(),
            record.offset(),
        );
        self.world.note(Event::Polled {
            consumer,
            partition: plain(partition),
            offset,
            value: value_of(record.value()),
        });
        self.world.note_started(consumer, partition, offset);
    }

    fn note_released(&self, partitions: &[TopicPartition]) {
        for partition in partitions {
            lock(&self.progress).remove(partition);
            let (consumer, partition) = (self.client.process, plain(partition));
            self.world.note(Event::Released {
                group: GROUP.into(),
                consumer,
                partition,
            });
        }
    }
}

/// Notes who owns what, and commits before it lets go.
impl RebalanceListener for Application {
    async fn on_partitions_assigned(&mut self, rebalance: &Rebalance) -> Result<(), BoxError> {
        for partition in rebalance.partitions().iter().map(plain) {
            self.world.note(Event::Assigned {
                group: GROUP.into(),
                consumer: self.client.process,
                partition,
            });
        }
        runtime::sleep(self.world.dice.millis(0..20)).await;
        Ok(())
    }

    async fn on_partitions_revoked(&mut self, rebalance: &Rebalance) -> Result<(), BoxError> {
        runtime::sleep(self.world.dice.millis(0..100)).await;
        if self.commits_by_hand() {
            let promise = self.promise(None);
            promise.check(&rebalance.commit_sync().await);
        }
        self.note_released(rebalance.partitions());
        Ok(())
    }

    async fn on_partitions_lost(&mut self, partitions: &[TopicPartition]) -> Result<(), BoxError> {
        self.note_released(partitions);
        Ok(())
    }
}
