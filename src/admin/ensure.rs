//! Bringing topics to a declared state, as a service does each time that it starts.

use std::collections::BTreeMap;

use super::{
    Admin, ConfigChange, ConfigResource, NewTopic, Outcomes, TopicDescription, call::AdminCall,
    report::report,
};
use crate::{
    error::{Error, ErrorCode, Result},
    protocol::messages::create_topics_request::CreatableTopic,
};

report! {
    /// What [`Admin::ensure_topics`] did to a topic. Nothing, if it was as declared.
    EnsuredTopic {
        /// Whether this call created it.
        was_created: bool => bool,
        /// How many partitions this call added to the topic that existed.
        added_partitions: i32 => i32,
        /// The names of the settings that this call changed on the topic that existed.
        changed_configs: Vec<String> => &[String],
    }
}

const UNCHANGED: EnsuredTopic = EnsuredTopic {
    was_created: false,
    added_partitions: 0,
    changed_configs: Vec::new(),
};

type DeclaredTopics = BTreeMap<String, CreatableTopic>;

impl Admin {
    /// Creates each topic that is missing. One that exists gets the partitions that it lacks, and
    /// the settings that differ. It is safe to repeat, and for many instances to call at once.
    ///
    /// Further partitions, replicas and settings stay, so an older version of a service starts on
    /// the topic of a newer one. New partitions change where keys go. A topic with fewer replicas
    /// than declared is not touched, and has the code `INVALID_REPLICATION_FACTOR`.
    ///
    /// Topics that are as declared need only the permissions `Describe` and `DescribeConfigs`.
    /// Each step has `default.api.timeout.ms`, and a cancel may leave some of them done.
    pub async fn ensure_topics(
        &self,
        topics: impl IntoIterator<Item = NewTopic>,
    ) -> Outcomes<String, EnsuredTopic> {
        let declared: DeclaredTopics = topics
            .into_iter()
            .map(|topic| (topic.0.name.clone(), topic.0))
            .collect();
        let mut found = self.describe_topics(declared.keys()).await.0;
        let mut ensured = self.create_missing(&declared, &mut found).await;
        let mut existing = Vec::new();
        for (name, description) in found {
            match description.and_then(|topic| check_replicas(topic, &declared[&name])) {
                Ok(topic) => {
                    existing.push(topic);
                    ensured.insert(name, Ok(UNCHANGED));
                }
                Err(error) => _ = ensured.insert(name, Err(error)),
            }
        }
        self.align_configs(&declared, &existing, &mut ensured).await;
        existing.retain(|topic| ensured[topic.name()].is_ok());
        self.grow(&declared, &existing, &mut ensured).await;
        Outcomes(ensured)
    }

    /// Takes the missing topics out of `found`, but for those that another client creates first.
    async fn create_missing(
        &self,
        declared: &DeclaredTopics,
        found: &mut BTreeMap<String, Result<TopicDescription>>,
    ) -> BTreeMap<String, Result<EnsuredTopic>> {
        let mut missing = Vec::new();
        for (name, description) in &*found {
            if has_code(description, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION) {
                missing.push(NewTopic(declared[name].clone()));
            }
        }
        let (mut ensured, mut taken) = (BTreeMap::new(), BTreeMap::new());
        for (name, created) in self.create_topics(missing).await {
            if has_code(&created, ErrorCode::TOPIC_ALREADY_EXISTS) {
                taken.insert(name, Ok(()));
                continue;
            }
            found.remove(&name);
            let report = EnsuredTopic {
                was_created: true,
                ..UNCHANGED
            };
            ensured.insert(name, created.map(|()| report));
        }
        let taken = Outcomes(taken);
        AdminCall::new(self)
            .await_partitions(&taken, |_, partitions| partitions > 0)
            .await;
        found.extend(self.describe_topics(taken.0.keys()).await);
        ensured
    }

    async fn align_configs(
        &self,
        declared: &DeclaredTopics,
        existing: &[TopicDescription],
        ensured: &mut BTreeMap<String, Result<EnsuredTopic>>,
    ) {
        let mut names = Vec::from_iter(existing.iter().map(TopicDescription::name));
        names.retain(|name| !declared[*name].configs.is_empty());
        let mut changes = BTreeMap::<_, Vec<_>>::new();
        for (name, entries) in self.describe_topic_configs(names).await {
            let report = entries.map(|entries| {
                let mut report = UNCHANGED;
                for config in &declared[&name].configs {
                    let value = config.value.as_deref().unwrap_or_default();
                    let change = ConfigChange::set(&config.name, value);
                    if !change.shows_in(&entries) {
                        report.changed_configs.push(config.name.clone());
                        let topic = ConfigResource::Topic(name.clone());
                        changes.entry(topic).or_default().push(change);
                    }
                }
                report
            });
            ensured.insert(name, report);
        }
        for (resource, altered) in self.alter_configs(changes).await {
            if let (ConfigResource::Topic(name), Err(error)) = (resource, altered) {
                ensured.insert(name, Err(error));
            }
        }
    }

    async fn grow(
        &self,
        declared: &DeclaredTopics,
        existing: &[TopicDescription],
        ensured: &mut BTreeMap<String, Result<EnsuredTopic>>,
    ) {
        let mut lacking = BTreeMap::new();
        for topic in existing {
            let count = declared[topic.name()].num_partitions - topic.partitions().len() as i32;
            if count > 0 {
                lacking.insert(topic.name().to_owned(), count);
            }
        }
        let totals = Vec::from_iter(
            lacking
                .keys()
                .map(|name| (name.clone(), declared[name].num_partitions)),
        );
        let mut refused = BTreeMap::new();
        for (name, grown) in self.add_partitions(totals).await {
            match (grown, ensured.get_mut(&name)) {
                (Ok(()), Some(Ok(report))) => report.added_partitions = lacking[&name],
                (Err(error), _) => _ = refused.insert(name, error),
                _ => {}
            }
        }
        // INVALID_PARTITIONS is the answer when another client has added them first.
        let raced = refused
            .iter()
            .filter(|(_, error)| error.code() == Some(ErrorCode::INVALID_PARTITIONS));
        let raced = Outcomes(BTreeMap::from_iter(
            raced.map(|(name, _)| (name.clone(), Ok(()))),
        ));
        let has_enough = |name: &str, count: usize| count >= declared[name].num_partitions as usize;
        AdminCall::new(self)
            .await_partitions(&raced, has_enough)
            .await;
        for (name, topic) in self.describe_topics(raced.0.keys()).await.values() {
            if has_enough(name, topic.partitions().len()) {
                refused.remove(name);
            }
        }
        for (name, error) in refused {
            let has_changed =
                matches!(&ensured[&name], Ok(report) if !report.changed_configs.is_empty());
            ensured.insert(name, Err(error.maybe_written(has_changed)));
        }
    }
}

fn check_replicas(topic: TopicDescription, declared: &CreatableTopic) -> Result<TopicDescription> {
    let counts = topic.partitions().iter().map(|it| it.replicas().len());
    let (fewest, wanted) = (counts.min().unwrap_or(0), declared.replication_factor);
    if fewest as i64 >= i64::from(wanted) {
        return Ok(topic);
    }
    let action = format!(
        "topic {} has a replication factor of {fewest}, not {wanted}",
        topic.name()
    );
    Err(
        Error::from_code(ErrorCode::INVALID_REPLICATION_FACTOR, action)
            .advice("Only a reassignment adds replicas"),
    )
}

fn has_code<T>(result: &Result<T>, code: ErrorCode) -> bool {
    matches!(result, Err(error) if error.code() == Some(code))
}
