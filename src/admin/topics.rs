//! Creating, deleting, growing and describing topics.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    Admin, Outcomes,
    call::{AdminCall, check, check_change, names},
    report::report,
};
use crate::{
    error::Result,
    network::TopicMetadata,
    protocol::messages::{
        CreatePartitionsRequest, CreateTopicsRequest, DeleteTopicsRequest,
        create_partitions_request::CreatePartitionsTopic,
        create_topics_request::{CreatableTopic, CreatableTopicConfig},
    },
    types::PartitionInfo,
};

/// A topic to create. What is not given is the broker's default, for which it needs Kafka 2.4.
#[derive(Clone, Debug)]
#[must_use]
pub struct NewTopic(pub(super) CreatableTopic);

impl NewTopic {
    /// A topic with the broker's defaults.
    pub fn new(name: impl Into<String>) -> Self {
        Self(CreatableTopic {
            name: name.into(),
            num_partitions: -1,
            replication_factor: -1,
            ..Default::default()
        })
    }

    /// How many partitions it has.
    pub fn partitions(self, count: i32) -> Self {
        Self(CreatableTopic {
            num_partitions: count,
            ..self.0
        })
    }

    /// On how many brokers each partition lives.
    pub fn replication_factor(self, replicas: i16) -> Self {
        Self(CreatableTopic {
            replication_factor: replicas,
            ..self.0
        })
    }

    /// Gives it a setting of its own, such as `cleanup.policy`.
    pub fn config(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.0.configs.push(CreatableTopicConfig {
            name: name.into(),
            value: Some(value.to_string()),
        });
        self
    }
}

report! {
    /// A topic and where its partitions live.
    #[doc(alias("TopicListing", "MetadataTopic"))]
    TopicDescription {
        /// Its name.
        name: String => &str,
        /// Whether the brokers keep it for themselves, as they do `__consumer_offsets`.
        is_internal: bool => bool,
        /// Its partitions, in order.
        partitions: Vec<PartitionInfo> => &[PartitionInfo],
    }
}

impl Admin {
    /// Creates topics, and waits until the brokers know their leaders, so that they can be used at
    /// once.
    ///
    /// A name that is taken has the code `TOPIC_ALREADY_EXISTS`. If that error
    /// [`may_have_been_written`](crate::Error::may_have_been_written), a try of this call whose
    /// reply was lost may be what took it.
    #[doc(alias = "createTopics")]
    pub async fn create_topics(
        &self,
        topics: impl IntoIterator<Item = NewTopic>,
    ) -> Outcomes<String, ()> {
        let call = &AdminCall::new(self);
        let topics: &BTreeMap<_, _> = &topics
            .into_iter()
            .map(|topic| (topic.0.name.clone(), topic.0))
            .collect();
        let create = |names: Vec<String>| async move {
            let topics = names.iter().map(|name| topics[name].clone()).collect();
            let request = CreateTopicsRequest {
                topics,
                timeout_ms: call.broker_wait_ms(),
                validate_only: false,
            };
            let answers = call
                .ask_controller(&request)
                .await?
                .topics
                .into_iter()
                .map(|topic| {
                    let action = format_args!("cannot create topic {}", topic.name);
                    (
                        topic.name.clone(),
                        check_change(topic.error_code, topic.error_message, action),
                    )
                });
            Ok(answers.collect())
        };
        let outcomes = call
            .retry_each(topics.keys().cloned().collect(), create)
            .await;
        call.await_partitions(&outcomes, |name, partitions| {
            partitions >= topics[name].num_partitions.max(1) as usize
        })
        .await;
        outcomes
    }

    /// Deletes topics with all their records. One that does not exist has the code
    /// `UNKNOWN_TOPIC_OR_PARTITION`.
    #[doc(alias = "deleteTopics")]
    pub async fn delete_topics(
        &self,
        topics: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Outcomes<String, ()> {
        let call = &AdminCall::new(self);
        let delete = |topic_names| async move {
            let request = DeleteTopicsRequest {
                topic_names,
                timeout_ms: call.broker_wait_ms(),
            };
            let answers = call
                .ask_controller(&request)
                .await?
                .responses
                .into_iter()
                .map(|topic| {
                    let action = format_args!("cannot delete topic {}", topic.name);
                    (
                        topic.name.clone(),
                        check_change(topic.error_code, topic.error_message, action),
                    )
                });
            Ok(answers.collect())
        };
        let outcomes = call.retry_each(names(topics), delete).await;
        call.await_partitions(&outcomes, |_, partitions| partitions == 0)
            .await;
        outcomes
    }

    /// Grows each topic to the given total of partitions. Keys then hash to other partitions than
    /// before.
    ///
    /// A total that is no increase has the code `INVALID_PARTITIONS`.
    #[doc(alias("createPartitions", "create_partitions", "NewPartitions"))]
    pub async fn add_partitions(
        &self,
        totals: impl IntoIterator<Item = (impl AsRef<str>, i32)>,
    ) -> Outcomes<String, ()> {
        let call = &AdminCall::new(self);
        let totals: &BTreeMap<_, _> = &totals
            .into_iter()
            .map(|(name, total)| (name.as_ref().to_owned(), total))
            .collect();
        let grow = |names: Vec<String>| async move {
            let topic = |name| CreatePartitionsTopic {
                count: totals[&name],
                name,
                assignments: None,
            };
            let topics = names.into_iter().map(topic).collect();
            let request = CreatePartitionsRequest {
                topics,
                timeout_ms: call.broker_wait_ms(),
                validate_only: false,
            };
            let answers = call
                .ask_controller(&request)
                .await?
                .results
                .into_iter()
                .map(|topic| {
                    let action = format_args!("cannot add partitions to topic {}", topic.name);
                    (
                        topic.name.clone(),
                        check_change(topic.error_code, topic.error_message, action),
                    )
                });
            Ok(answers.collect())
        };
        let outcomes = call
            .retry_each(totals.keys().cloned().collect(), grow)
            .await;
        call.await_partitions(&outcomes, |name, partitions| {
            partitions >= totals[name] as usize
        })
        .await;
        outcomes
    }

    /// Every topic that this client may see, internal ones too, by name.
    #[doc(alias("listTopics", "fetch_metadata"))]
    pub async fn list_topics(&self) -> Result<Vec<TopicDescription>> {
        let metadata = AdminCall::new(self).metadata(None).await?;
        Ok(metadata
            .topics
            .iter()
            .map(|(name, topic)| TopicDescription::new(name, topic))
            .collect())
    }

    /// Describes topics, and never creates one. One that does not exist has the code
    /// `UNKNOWN_TOPIC_OR_PARTITION`.
    #[doc(alias = "describeTopics")]
    pub async fn describe_topics(
        &self,
        topics: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Outcomes<String, TopicDescription> {
        let call = &AdminCall::new(self);
        let describe = |names: Vec<String>| async move {
            let metadata = call
                .look_up(Some(&Vec::from_iter(names.into_iter().map(Arc::from))))
                .await?;
            let answers = metadata.topics.iter().map(|(name, topic)| {
                let checked = check(
                    topic.error,
                    None,
                    format_args!("cannot describe topic {name}"),
                );
                (
                    name.to_string(),
                    checked.map(|()| TopicDescription::new(name, topic)),
                )
            });
            Ok(answers.collect())
        };
        call.retry_each(names(topics), describe).await
    }
}

impl TopicDescription {
    fn new(name: &str, topic: &TopicMetadata) -> Self {
        Self {
            name: name.into(),
            is_internal: topic.internal,
            partitions: topic.partitions.clone(),
        }
    }
}
