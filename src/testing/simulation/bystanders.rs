//! Clients outside the group: a reader with `assign`, and an operator with `Admin`.

use std::{cell::RefCell, collections::BTreeMap, time::Duration};

use futures_util::StreamExt;
use support::history::Event;

use super::{
    INPUT,
    process::{Process, supervise},
    world::{API_TIMEOUT, RunStage, World, plain, value_of},
};
use crate::{
    Consumer, Error, OffsetReset, Result, TopicPartition,
    admin::{Admin, NewTopic},
    runtime,
};

/// Each of its lives reads the topic from the start, and the last one reads to the end.
pub(super) async fn audit(world: World) {
    let life = async |process: &Process| {
        let builder = Consumer::builder(&process.config).set("isolation.level", "read_committed");
        let mut consumer = builder.offset_reset(OffsetReset::Earliest).build()?;
        let partitions = world.partitions(INPUT);
        consumer.assign(partitions.clone())?;
        for partition in partitions.iter().map(plain) {
            world.note(Event::Sought {
                consumer: process.id,
                partition,
                to: 0,
            });
        }
        let (mut records, mut last_values) =
            (consumer.stream(), BTreeMap::<TopicPartition, u64>::new());
        loop {
            let is_read = |partition| {
                world
                    .log(partition)
                    .values()
                    .last()
                    .is_none_or(|last| last_values.get(partition) == Some(last))
            };
            if process.must_stop(RunStage::Over)
                && (world.stage() < RunStage::Over || partitions.iter().all(is_read))
            {
                return Ok(());
            }
            let deadline = runtime::now() + Duration::from_secs(1);
            while let Some(record) = runtime::timeout_at(deadline, records.next()).await {
                let record = record.expect("the stream ends only after an error")?;
                let (partition, offset, value) = (
                    record.topic_partition(),
                    record.offset(),
                    value_of(record.value()),
                );
                world.note(Event::Polled {
                    consumer: process.id,
                    partition: plain(partition),
                    offset,
                    value,
                });
                last_values.insert(partition.clone(), value);
            }
        }
    };
    supervise(&world, "auditor", RunStage::Over, life).await;
}

#[derive(Clone, Copy, Debug)]
enum Change {
    CreateTopic,
    AddPartitions,
    DeleteTopic,
    AlterOffsets,
}

/// Makes changes in the storm, each to a topic of its own, and holds their outcomes against the
/// cluster afterwards.
pub(super) async fn operate(world: World) {
    let outcomes = RefCell::new(Vec::<(Change, String, Result<()>)>::new());
    let life = async |process: &Process| {
        let admin = Admin::builder(&process.config).connect().await?;
        while !process.must_stop(RunStage::Calm) {
            use Change::*;

            let change = world
                .dice
                .pick(&[CreateTopic, AddPartitions, DeleteTopic, AlterOffsets]);
            let name = format!("changed-{}", world.next_id());
            if let Some(outcome) = world
                .call(
                    API_TIMEOUT,
                    "an admin call",
                    change.make(&world, &admin, &name),
                )
                .await
            {
                outcomes.borrow_mut().push((change, name, outcome));
            }
            runtime::sleep(world.dice.millis(0..1000)).await;
        }
        Ok(())
    };
    supervise(&world, "operator", RunStage::Calm, life).await;
    while world.stage() <= RunStage::Calm {
        runtime::sleep(Duration::from_secs(1)).await;
    }
    for (change, name, outcome) in outcomes.take() {
        match (&outcome, change.is_made(&world, &name)) {
            (Ok(()), false) => {
                world.complain(format_args!("lost change: {change:?} of {name} said Ok"))
            }
            (Err(error), true) if !Error::may_have_been_written(error) => {
                world.complain(format_args!(
                    "false denial: {change:?} of {name} was made, and said {error}"
                ));
            }
            _ => {}
        }
    }
}

impl Change {
    async fn make(self, world: &World, admin: &Admin, name: &str) -> Result<()> {
        if !matches!(self, Self::CreateTopic) {
            world.cluster.create_topic(name, 1)?;
        }
        match self {
            Self::CreateTopic => admin
                .create_topics([NewTopic::new(name).partitions(1).replication_factor(1)])
                .await
                .only(),
            Self::AddPartitions => admin.add_partitions([(name, 2)]).await.only(),
            Self::DeleteTopic => admin.delete_topics([name]).await.only(),
            Self::AlterOffsets => admin
                .alter_group_offsets(name, [(TopicPartition::new(name, 0), 0)])
                .await
                .only(),
        }
    }

    fn is_made(self, world: &World, name: &str) -> bool {
        let partitions = world.partitions(name);
        match self {
            Self::CreateTopic => partitions.len() == 1,
            Self::AddPartitions => partitions.len() == 2,
            Self::DeleteTopic => partitions.is_empty(),
            Self::AlterOffsets => world.cluster.committed(name, &partitions[0]).is_some(),
        }
    }
}
