//! What a test puts into the cluster and reads back. None of it is a request, so it works while
//! brokers are stopped, and uses up no fault.

use std::{collections::BTreeMap, time::Duration};

use super::{Cluster, broker::ClusterState, records::batch_of};
use crate::{
    error::{ErrorCode, Result},
    fetch::OwnedRecord,
    producer::{Partitioning, Record},
    runtime,
    types::{OffsetAndMetadata, TopicPartition},
};

const READ_COMMITTED: i8 = 1;

const CHECK_EVERY: Duration = Duration::from_millis(10);

impl Cluster {
    /// Whether a topic that a client asks for is created: the brokers' `auto.create.topics.enable`.
    /// It is on at the start.
    ///
    /// Turn it off if it is off in production, so that a test fails when the service needs a topic
    /// that nobody creates.
    pub fn auto_create_topics(&self, on: bool) {
        self.with(|state| state.settings.auto_create_topics = on);
    }

    /// Appends records to a topic. Each goes to the partition that it names, or else to the one
    /// that the default partitioner gives its key. Those without a key go to each in turn.
    ///
    /// # Errors
    /// If there is no such topic or partition. Nothing is written then.
    #[doc(alias = "seed")]
    pub fn write_records<'a>(
        &self,
        topic: &str,
        records: impl IntoIterator<Item = Record<'a>>,
    ) -> Result<()> {
        // The caller's iterator must not run under the cluster's lock.
        let records = Vec::from_iter(records);
        let now_ms = self.0.server.runtime.wall_clock_ms();
        self.attempt(format_args!("cannot write to topic {topic}"), |state| {
            let topic = state.topics.named_mut(topic)?;
            let count = topic.partitions.len();
            let is_stamped = topic.config("message.timestamp.type") == "LogAppendTime";
            let ends = topic.partitions.iter().map(|partition| partition.log.end);
            let mut turn = ends.sum::<i64>() as usize;
            let mut placed = Vec::new();
            for record in &records {
                let key = record.parts(now_ms).key;
                let by_key =
                    key.and_then(|key| Partitioning::default().partition_for_key(key, count));
                let index = match record.named_partition().or(by_key) {
                    Some(number) => usize::try_from(number).unwrap_or(usize::MAX),
                    None => {
                        turn += 1;
                        (turn - 1) % count
                    }
                };
                if index >= count {
                    return Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
                }
                placed.push((index, batch_of(record, now_ms)));
            }
            for (index, batch) in placed {
                let log = &mut topic.partitions[index].log;
                log.append(&batch, is_stamped.then_some(now_ms));
            }
            Ok(())
        })
    }

    /// What a `read_committed` consumer would get from a topic now, by partition and then by
    /// offset.
    ///
    /// # Errors
    /// If there is no such topic.
    pub fn read_records(&self, topic: &str) -> Result<Vec<OwnedRecord>> {
        self.attempt(format_args!("cannot read topic {topic}"), |state| {
            let mut records = Vec::new();
            for (number, partition) in (0..).zip(&state.topics.named(topic)?.partitions) {
                let name = TopicPartition::new(topic, number);
                records.extend(partition.log.records(&name, READ_COMMITTED)?);
            }
            Ok(records)
        })
    }

    /// The offsets that a group has committed. An unknown group has none.
    pub fn committed_offsets(&self, group: &str) -> BTreeMap<TopicPartition, OffsetAndMetadata> {
        self.with(|state| {
            let stored = state.groups.get(group).into_iter();
            stored
                .flat_map(|group| &group.offsets)
                .map(|(partition, stored)| (partition.clone(), stored.offset.clone()))
                .collect()
        })
    }

    /// Ends once `topics` exist, and `group` has committed every record that
    /// [`read_records`](Self::read_records) shows in them. Give it to
    /// [`Processor::run`](crate::Processor::run) as the shutdown, with any retry topics among
    /// `topics`. A share group must have accepted, rejected or given up on every record.
    ///
    /// Commits come every `auto.commit.interval.ms`, so lower that if the clock is not paused.
    ///
    /// # Cancel safety
    /// It changes nothing.
    pub fn caught_up<T: Into<String>, I: IntoIterator<Item = T>>(
        &self,
        group: &str,
        topics: I,
    ) -> impl Future<Output = ()> + Send + use<T, I> {
        let (cluster, group) = (self.clone(), group.to_owned());
        let topics = Vec::from_iter(topics.into_iter().map(Into::<String>::into));
        async move {
            // All topics under one lock, since a record may be on its way from one to another.
            let is_done = |state: &mut ClusterState| {
                topics
                    .iter()
                    .all(|topic| has_finished(state, &group, topic))
            };
            while !cluster.with(is_done) {
                runtime::sleep(CHECK_EVERY).await;
            }
        }
    }
}

/// A commit need not reach the log's end, which may be a marker or an aborted record.
fn has_finished(state: &ClusterState, group: &str, name: &str) -> bool {
    let Ok(topic) = state.topics.named(name) else {
        return false;
    };
    (0..).zip(&topic.partitions).all(|(number, partition)| {
        let name = TopicPartition::new(name, number);
        let stored = state.groups.get(group).and_then(|it| it.offsets.get(&name));
        let next = match state.share.groups.get(group) {
            Some(share) => share.partitions.get(&(topic.id, number)).map(|it| it.start),
            None => stored.map(|stored| stored.offset.offset()),
        };
        let last = partition.log.visible_batches(READ_COMMITTED).next_back();
        last.is_none_or(|batch| batch.last_offset() < next.unwrap_or(0))
    })
}
