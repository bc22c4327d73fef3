//! Which brokers have a partition and which leads it: reassignments (KIP-455) and elections
//! (KIP-460).

use std::collections::BTreeMap;

use super::{
    Admin, Outcomes,
    call::{AdminCall, check, check_change},
    report::report,
};
use crate::{
    error::{ErrorCode, Recovery, Result},
    network::{SendOptions, topics_of},
    protocol::messages::{
        AlterPartitionReassignmentsRequest, ElectLeadersRequest, ListPartitionReassignmentsRequest,
        alter_partition_reassignments_request::{ReassignablePartition, ReassignableTopic},
        elect_leaders_request::TopicPartitions,
    },
    types::{TopicPartition, by_topic},
};

/// Which replica an election may make the leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ElectionType {
    /// The partition's first replica, if it is in sync.
    Preferred = 0,
    /// Any live replica, for a partition that has no leader. The records that this replica lacks
    /// are lost. It needs Kafka 2.4.
    Unclean = 1,
}

report! {
    /// A partition that is moving between brokers.
    PartitionReassignment {
        /// The partition.
        partition: TopicPartition => &TopicPartition,
        /// The brokers that have it now, old and new.
        replicas: Vec<i32> => &[i32],
        /// Those that are getting it.
        adding: Vec<i32> => &[i32],
        /// Those that lose it when the others have caught up.
        removing: Vec<i32> => &[i32],
    }
}

impl Admin {
    /// Elects leaders, and says of each partition whether it needed one. It needs Kafka 2.2.
    ///
    /// Without a replica that may lead, the code is `PREFERRED_LEADER_NOT_AVAILABLE` or
    /// `ELIGIBLE_LEADERS_NOT_AVAILABLE`.
    #[doc(alias = "electLeaders")]
    pub async fn elect_leaders<'a>(
        &self,
        election: ElectionType,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
    ) -> Outcomes<TopicPartition, bool> {
        let call = &AdminCall::new(self);
        let elect = |partitions: Vec<TopicPartition>| async move {
            let topics = by_topic(partitions.iter().map(|key| (key, key.partition)));
            let topics = topics
                .into_iter()
                .map(|(name, partitions)| TopicPartitions {
                    topic: name.into(),
                    partitions,
                });
            let request = ElectLeadersRequest {
                election_type: election as i8,
                topic_partitions: Some(topics.collect()),
                timeout_ms: call.broker_wait_ms(),
            };
            // Version 1 added the type.
            let options = SendOptions::versions(election as i16..=i16::MAX);
            let reply = call
                .ask_with(call.controller().await?, &request, options)
                .await?;
            check_change(reply.error_code, None, "cannot elect leaders")?;
            let mut results = Vec::new();
            for topic in reply.replica_election_results {
                for row in topic.partition_result {
                    let partition = TopicPartition::new(&*topic.topic, row.partition_id);
                    let result = election_result(&partition, row.error_code, row.error_message);
                    results.push((partition, result));
                }
            }
            Ok(results)
        };
        let outcomes = call
            .retry_each(partitions.into_iter().cloned().collect(), elect)
            .await;
        let elected = outcomes.values().filter(|(_, was_needed)| **was_needed);
        let elected = &Vec::from_iter(elected.map(|(partition, _)| partition.clone()));
        let topics = &Vec::from_iter(topics_of(elected).iter().map(ToString::to_string));
        let shows_leaders = |broker| async move {
            let reply = call.topics_at(broker, topics).await?;
            let mut is_led = BTreeMap::new();
            for topic in &reply {
                for row in &topic.partitions {
                    let name = topic.name.as_deref().unwrap_or_default();
                    let is_right = match election {
                        ElectionType::Preferred => {
                            row.replica_nodes.first() == Some(&row.leader_id)
                        }
                        ElectionType::Unclean => row.leader_id >= 0,
                    };
                    is_led.insert(TopicPartition::new(name, row.partition_index), is_right);
                }
            }
            Ok(elected.iter().all(|it| is_led.get(it) != Some(&false)))
        };
        call.await_brokers(&outcomes, shows_leaders).await;
        outcomes
    }

    /// Starts to move each partition to these brokers, of which the first is its preferred leader.
    /// A longer or shorter list changes its replication factor. It needs Kafka 2.4.
    ///
    /// The call does not wait for the copies. They use all the bandwidth that they get, unless the
    /// brokers' and topics' settings for throttled replication say otherwise.
    #[doc(alias = "alterPartitionReassignments")]
    pub async fn reassign_partitions(
        &self,
        replicas: impl IntoIterator<Item = (TopicPartition, Vec<i32>)>,
    ) -> Outcomes<TopicPartition, ()> {
        let targets = replicas
            .into_iter()
            .map(|(partition, brokers)| (partition, Some(brokers)))
            .collect();
        AdminCall::new(self).alter_reassignments(targets).await
    }

    /// Gives each moving partition its former replicas back. One that is not moving has the code
    /// `NO_REASSIGNMENT_IN_PROGRESS`. It needs Kafka 2.4.
    pub async fn cancel_reassignments<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
    ) -> Outcomes<TopicPartition, ()> {
        let targets = partitions
            .into_iter()
            .map(|partition| (partition.clone(), None))
            .collect();
        AdminCall::new(self).alter_reassignments(targets).await
    }

    /// Every partition that is moving, in order. It needs Kafka 2.4.
    #[doc(alias = "listPartitionReassignments")]
    pub async fn list_reassignments(&self) -> Result<Vec<PartitionReassignment>> {
        const ACTION: &str = "cannot list the reassignments";
        let call = &AdminCall::new(self);
        let list = || async {
            let request = ListPartitionReassignmentsRequest {
                timeout_ms: call.broker_wait_ms(),
                topics: None,
            };
            let reply = call.ask_controller(&request).await?;
            check(reply.error_code, reply.error_message, ACTION)?;
            Ok(reply.topics)
        };
        let mut moving = Vec::new();
        for topic in call.retry(ACTION, list).await? {
            moving.extend(
                topic
                    .partitions
                    .into_iter()
                    .map(|row| PartitionReassignment {
                        partition: TopicPartition::new(&*topic.name, row.partition_index),
                        replicas: row.replicas,
                        adding: row.adding_replicas,
                        removing: row.removing_replicas,
                    }),
            );
        }
        moving.sort_by(|a, b| a.partition.cmp(&b.partition));
        Ok(moving)
    }
}

impl AdminCall<'_> {
    /// `None` cancels a partition's reassignment.
    async fn alter_reassignments(
        &self,
        targets: BTreeMap<TopicPartition, Option<Vec<i32>>>,
    ) -> Outcomes<TopicPartition, ()> {
        let targets = &targets;
        let alter = |partitions: Vec<TopicPartition>| async move {
            let row = |key: &TopicPartition| ReassignablePartition {
                partition_index: key.partition,
                replicas: targets[key].clone(),
            };
            let topics = by_topic(partitions.iter().map(|key| (key, row(key))));
            let topics = topics
                .into_iter()
                .map(|(name, partitions)| ReassignableTopic {
                    name: name.into(),
                    partitions,
                });
            let request = AlterPartitionReassignmentsRequest {
                timeout_ms: self.broker_wait_ms(),
                topics: topics.collect(),
                ..Default::default()
            };
            let reply = self.ask_controller(&request).await?;
            let action = "cannot change the reassignments";
            check_change(reply.error_code, reply.error_message, action)?;
            let mut results = Vec::new();
            for topic in reply.responses {
                for row in topic.partitions {
                    let partition = TopicPartition::new(&*topic.name, row.partition_index);
                    let action = format_args!("cannot change the replicas of {partition}");
                    let result = check_change(row.error_code, row.error_message, action);
                    results.push((partition, result));
                }
            }
            Ok(results)
        };
        self.retry_each(targets.keys().cloned().collect(), alter)
            .await
    }
}

fn election_result(
    partition: &TopicPartition,
    code: ErrorCode,
    message: Option<String>,
) -> Result<bool> {
    let action = format_args!("cannot elect a leader of {partition}");
    match code {
        ErrorCode::ELECTION_NOT_NEEDED => Ok(false),
        // These codes are retriable for a producer, but here they are the controller's decision.
        ErrorCode::PREFERRED_LEADER_NOT_AVAILABLE | ErrorCode::ELIGIBLE_LEADERS_NOT_AVAILABLE => {
            check(code, message, action)
                .map(|()| false)
                .map_err(|error| error.with_recovery(Recovery::GiveUp))
        }
        _ => check_change(code, message, action).map(|()| true),
    }
}
