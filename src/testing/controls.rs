//! Lets this crate's own tests look into the cluster and change it. A name that does not exist is a
//! panic.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;

use super::{
    Cluster,
    broker::{
        BrokerSettings,
        apis::{self, Api},
        groups::Members,
        stale::Staleness,
        topics::BrokerPartition,
    },
    listener::Pipes,
};
use crate::{
    record::{BatchBuilder, BufferPool, RecordBatch, RecordParts, Stamp},
    runtime::{self, Transport, lock},
    types::{OffsetAndMetadata, TopicPartition},
};

/// A release of Apache Kafka, whose API versions the cluster can offer.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Release {
    V2_1,
    V2_6,
    V3_9,
    V4_4,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LogRecord {
    pub offset: i64,
    pub timestamp: i64,
    pub key: Option<Bytes>,
    pub value: Option<Bytes>,
    pub headers: Vec<(String, Option<Bytes>)>,
}

/// Versions, settings and addresses.
impl Cluster {
    pub(crate) fn configure(&self, change: impl FnOnce(&mut BrokerSettings)) {
        self.with(|state| change(&mut state.settings));
    }

    pub(crate) fn act_as(&self, release: Release) {
        let newest = |&(key, _, newest, old): &(i16, i16, i16, [i16; 3])| {
            (
                key,
                newest.min(*old.get(release as usize).unwrap_or(&newest)),
            )
        };
        self.configure(|settings| {
            settings.versions = apis::VERSIONS.iter().map(newest).collect();
            settings.transaction_version = if release == Release::V4_4 { 2 } else { 0 };
        });
    }

    /// A `max` of -1 takes the API away.
    pub(crate) fn limit_version<R: Api>(&self, max: i16) {
        self.with(|state| state.settings.versions.insert(R::API_KEY, max));
    }

    pub(crate) fn set_transaction_version(&self, version: i16) {
        self.configure(|settings| settings.transaction_version = version);
    }

    /// Every reply to Produce and Fetch carries this throttle time, and fetches are empty. Zero
    /// ends it.
    pub(crate) fn throttle(&self, time: Duration) {
        self.configure(|settings| settings.throttle_ms = time.as_millis() as i32);
    }

    /// Gives brokers 1, 2 and so on these racks.
    pub(crate) fn set_racks<'a>(&self, racks: impl IntoIterator<Item = &'a str>) {
        self.with(|state| {
            for (node, rack) in state.nodes.values_mut().zip(racks) {
                node.rack = Some(rack.into());
            }
        });
    }

    pub(crate) fn set_cluster_id(&self, id: &str) {
        self.with(|state| state.cluster_id = id.into());
    }

    /// Gives a node of an in-memory cluster a new IP address and a new name. Its bootstrap name
    /// follows it.
    pub(crate) fn change_address(&self, id: i32) {
        let address = self.change_ip(id);
        self.with(|state| {
            state.nodes.get_mut(&id).unwrap().host = format!("broker-{}.invalid", address.ip())
        });
    }

    /// Gives a node of an in-memory cluster a new IP address under its old name.
    pub(crate) fn change_ip(&self, id: i32) -> SocketAddr {
        self.disconnect(id);
        self.with(|state| {
            let address = &mut state.nodes.get_mut(&id).unwrap().address;
            let SocketAddr::V4(v4) = address else {
                unreachable!()
            };
            v4.set_ip((v4.ip().to_bits() + 256).into());
            *address
        })
    }

    /// The network of an in-memory cluster, for a test that wraps it in one of its own.
    pub(crate) fn transport(&self) -> Arc<dyn Transport> {
        Arc::new(Pipes(Arc::downgrade(&self.0.server)))
    }

    pub(crate) fn disconnect(&self, id: i32) {
        lock(&self.0.server.listeners)
            .get_mut(&id)
            .unwrap()
            .connections
            .clear();
    }

    pub(crate) fn open_connections(&self, id: i32) -> usize {
        lock(&self.0.server.listeners)[&id]
            .connections
            .iter()
            .filter(|task| !task.0.is_finished())
            .count()
    }

    /// From now on the node hears nothing from the controller. Clients still reach it.
    pub(crate) fn make_stale(&self, id: i32, staleness: Staleness) {
        self.with(|state| state.make_stale(id, staleness, runtime::now()));
    }

    pub(crate) fn end_staleness(&self) {
        self.with(|state| state.end_staleness(runtime::now()));
    }

    pub(crate) fn evict_fetch_sessions(&self) {
        self.with(|state| state.fetches.sessions.clear());
    }
}

/// Topics and logs.
impl Cluster {
    pub(crate) fn delete_topic(&self, name: &str) {
        self.with(|state| state.delete_topic(name)).unwrap();
    }

    pub(crate) fn set_topic_config(&self, name: &str, key: &str, value: impl ToString) {
        self.with(|state| {
            state
                .topics
                .named_mut(name)
                .unwrap()
                .configs
                .insert(key.into(), value.to_string())
        });
    }

    /// Starts a new leader epoch, perhaps with no leader.
    pub(crate) fn set_leader(&self, partition: &TopicPartition, leader: Option<i32>) {
        self.with_partition(partition, |partition| partition.elect(leader));
    }

    /// A reassignment, after which the first of `replicas` leads.
    pub(crate) fn set_replicas(&self, partition: &TopicPartition, replicas: &[i32]) {
        self.with_partition(partition, |partition| {
            partition.replicas = replicas.to_vec();
            partition.elect(Some(replicas[0]));
        });
    }

    /// The replica that the leader sends readers to.
    pub(crate) fn prefer_replica(&self, partition: &TopicPartition, replica: Option<i32>) {
        self.with_partition(partition, |partition| partition.preferred_replica = replica);
    }

    /// Appends one batch of records without keys, and gives its first offset.
    pub(crate) fn append<V: AsRef<[u8]>>(
        &self,
        partition: &TopicPartition,
        values: impl IntoIterator<Item = V>,
    ) -> i64 {
        let timestamp = self.0.server.runtime.wall_clock_ms();
        let mut builder = BatchBuilder::new(&BufferPool::new(0), 0);
        for value in values {
            builder.append(&RecordParts {
                timestamp,
                key: None,
                value: Some(value.as_ref()),
                headers: &[],
            });
        }
        self.append_batch(partition, &builder.seal().finish(Stamp::NONE))
    }

    /// Appends a batch or a marker unchecked, and gives its first offset. Transactions in it count
    /// as such.
    pub(crate) fn append_batch(&self, partition: &TopicPartition, batch: &RecordBatch) -> i64 {
        self.with_partition(partition, |partition| {
            partition.log.append(batch, None).base_offset()
        })
    }

    /// Appends whole batches unchecked. One whose base offset is past the end keeps it, which
    /// leaves a gap.
    pub(crate) fn append_raw(&self, partition: &TopicPartition, batches: impl Into<Bytes>) {
        let mut batches = batches.into();
        while let Some(batch) = RecordBatch::split_from(&mut batches).unwrap() {
            self.with_partition(partition, |partition| {
                partition.log.end = partition.log.end.max(batch.base_offset())
            });
            self.append_batch(partition, &batch);
        }
        assert!(batches.is_empty(), "the last batch is cut off");
    }

    /// An unclean election: drops every batch that reaches `offset`, and starts a new epoch under
    /// the same leader.
    pub(crate) fn truncate(&self, partition: &TopicPartition, offset: i64) {
        self.with_partition(partition, |partition| {
            partition.log.truncate(offset);
            partition.log.start_epoch(partition.log.epoch() + 1);
        });
    }

    pub(crate) fn delete_records(&self, partition: &TopicPartition, before: i64) {
        self.with_partition(partition, |partition| partition.log.delete_before(before));
    }

    /// As if every producer had been idle for too long.
    pub(crate) fn forget_producers(&self, partition: &TopicPartition) {
        self.with_partition(partition, |partition| partition.log.producers.clear());
    }

    /// Every batch in the log, markers too.
    pub(crate) fn batches(&self, partition: &TopicPartition) -> Vec<RecordBatch> {
        self.with_partition(partition, |partition| partition.log.batches.clone())
    }

    /// What a `read_uncommitted` consumer would get.
    pub(crate) fn records(&self, partition: &TopicPartition) -> Vec<LogRecord> {
        self.read(partition, 0)
    }

    /// What a `read_committed` consumer would get.
    pub(crate) fn committed_records(&self, partition: &TopicPartition) -> Vec<LogRecord> {
        self.read(partition, 1)
    }

    fn read(&self, partition: &TopicPartition, isolation_level: i8) -> Vec<LogRecord> {
        let read = self.with_partition(partition, |it| it.log.records(partition, isolation_level));
        let records = read.unwrap().into_iter().map(|record| LogRecord {
            offset: record.offset(),
            timestamp: record.timestamp(),
            key: record.key_bytes(),
            value: record.value_bytes(),
            headers: Vec::from_iter(record.headers().map(|header| {
                (
                    header.key().into_owned(),
                    header.value().map(Bytes::copy_from_slice),
                )
            })),
        });
        records.collect()
    }

    fn with_partition<T>(
        &self,
        partition: &TopicPartition,
        change: impl FnOnce(&mut BrokerPartition) -> T,
    ) -> T {
        self.with(|state| state.topics.get_mut(partition).map(change))
            .unwrap_or_else(|_| panic!("there is no {partition}"))
    }
}

/// Groups and transactions.
impl Cluster {
    /// The node that serves a group or a transactional id.
    pub(crate) fn coordinator(&self, key: &str) -> i32 {
        self.with(|state| state.coordinator(key))
            .expect("every broker is down")
    }

    pub(crate) fn move_coordinator(&self, key: &str, to: i32) {
        self.with(|state| {
            state.move_coordinators(runtime::now(), |state| {
                state.coordinators.insert(key.into(), to);
            });
        });
    }

    /// The ids of a group's members, in the order that they joined.
    pub(crate) fn members(&self, group: &str) -> Vec<String> {
        self.with(
            |state| match state.groups.get(group).map(|group| &group.members) {
                Some(Members::Classic(group)) => group
                    .members
                    .iter()
                    .map(|member| member.id.clone())
                    .collect(),
                Some(Members::Consumer(group)) => group
                    .members
                    .iter()
                    .map(|member| member.id.clone())
                    .collect(),
                None => Vec::new(),
            },
        )
    }

    /// The `client.id` of a member.
    pub(crate) fn client_of(&self, group: &str, member_id: &str) -> String {
        let client_id = self.with(|state| match &state.groups[group].members {
            Members::Classic(group) => group
                .members
                .iter()
                .find(|it| it.id == member_id)
                .map(|it| it.client_id.clone()),
            Members::Consumer(group) => group
                .members
                .iter()
                .find(|it| it.id == member_id)
                .map(|it| it.client_id.clone()),
        });
        client_id.expect("there is no such member")
    }

    /// As if the member's session had ended.
    pub(crate) fn evict_member(&self, group: &str, member_id: &str) {
        self.with(
            |state| match &mut state.groups.get_mut(group).unwrap().members {
                Members::Classic(group) => group.leave(runtime::now(), member_id, None).unwrap(),
                Members::Consumer(group) => group.remove(|member| member.id == member_id),
            },
        );
    }

    pub(crate) fn committed(
        &self,
        group: &str,
        partition: &TopicPartition,
    ) -> Option<OffsetAndMetadata> {
        self.with(|state| {
            Some(
                state
                    .groups
                    .get(group)?
                    .offsets
                    .get(partition)?
                    .offset
                    .clone(),
            )
        })
    }

    /// As if a transactional id had been idle for too long.
    pub(crate) fn expire_transactional_id(&self, id: &str) {
        self.with(|state| state.transactions.remove(id))
            .expect("there is no such transactional id");
    }
}
