//! Reading and changing the settings of topics, brokers and groups (KIP-226, KIP-339).

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use super::{
    Admin, Outcomes,
    call::{AdminCall, check, check_change, names},
    report::report,
    wire_enum::wire_enum,
};
use crate::{
    error::{Error, ErrorCode, ErrorKind, Result},
    network::{ItemResults, fan_out},
    protocol::{
        Request,
        messages::{
            DescribeConfigsRequest, DescribeConfigsResponse, IncrementalAlterConfigsRequest,
            MetadataRequest,
            describe_configs_request::DescribeConfigsResource,
            describe_configs_response::DescribeConfigsResourceResult,
            incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig},
        },
    },
};

/// No request came with the settings of groups, but this version of Metadata came in their release.
const METADATA_VERSION_OF_KAFKA_4: i16 = 13;

/// Something that has settings.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum ConfigResource {
    /// The topic of this name.
    Topic(String),
    /// The broker with this id, which must be up.
    Broker(i32),
    /// What holds for every broker that has no such setting of its own.
    BrokerDefaults,
    /// The log levels of the broker with this id, by logger. A restart resets them.
    BrokerLoggers(i32),
    /// The group with this id, which need not exist yet. It needs Kafka 4.0.
    Group(String),
}

wire_enum! {
    /// Where a setting's value comes from.
    ConfigSource {
        /// It is set on the topic.
        Topic = 1 "DYNAMIC_TOPIC_CONFIG",
        /// It is set on the running broker.
        Broker = 2 "DYNAMIC_BROKER_CONFIG",
        /// It is set for all running brokers.
        BrokerDefaults = 3 "DYNAMIC_DEFAULT_BROKER_CONFIG",
        /// It is in the broker's properties file.
        BrokerFile = 4 "STATIC_BROKER_CONFIG",
        /// It is Kafka's default.
        Default = 5 "DEFAULT_CONFIG",
        /// It is the level of a broker's logger.
        BrokerLoggers = 6 "DYNAMIC_BROKER_LOGGER_CONFIG",
        /// It is set on the group.
        Group = 8 "DYNAMIC_GROUP_CONFIG",
    }
}

report! {
    /// One setting of a topic, a broker or a group.
    ConfigEntry {
        /// Its name.
        name: String => &str,
        /// Its value. Brokers withhold that of a secret.
        value: Option<String> => Option<&str>,
        /// Whether it is set on the resource itself, rather than taken from a wider default.
        is_override: bool => bool,
        /// Whether it is a secret.
        is_sensitive: bool => bool,
        /// Whether it can be changed only in the broker's file, with a restart.
        is_read_only: bool => bool,
        /// Where its value comes from.
        source: ConfigSource => ConfigSource,
    }
}

/// A change to one setting. `Debug` leaves out the value, which may be a password.
#[derive(Clone)]
#[doc(alias = "AlterConfigOp")]
pub struct ConfigChange {
    name: String,
    operation: ConfigOperation,
    value: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum ConfigOperation {
    Set = 0,
    Delete = 1,
    Append = 2,
    Subtract = 3,
}

impl Admin {
    /// Every setting of each resource, by name.
    #[doc(alias = "describeConfigs")]
    pub async fn describe_configs(
        &self,
        resources: impl IntoIterator<Item = ConfigResource>,
    ) -> Outcomes<ConfigResource, Vec<ConfigEntry>> {
        let call = &AdminCall::new(self);
        let attempt = |resources: Vec<ConfigResource>| async move {
            let (resources, mut results) = call.without_unsupported(resources).await?;
            let (own, shared): (Vec<_>, Vec<_>) =
                resources.into_iter().partition(|it| it.broker().is_some());
            let from_any_broker = async {
                if shared.is_empty() {
                    return Vec::new();
                }
                let reply = call.ask_any(&describe_request(&shared)).await;
                match reply {
                    Ok(reply) => read_entries(&shared, reply),
                    Err(error) => {
                        Vec::from_iter(shared.iter().map(|it| (it.clone(), Err(error.clone()))))
                    }
                }
            };
            let routes = call.route(own, ConfigResource::broker).await?;
            let from_their_brokers = fan_out(routes, |broker, resources| {
                call.describe_configs_at(broker, resources)
            });
            let (shared, own) = tokio::join!(biased; from_any_broker, from_their_brokers);
            results.extend(shared);
            results.extend(own);
            Ok(results)
        };
        call.retry_each(resources.into_iter().collect(), attempt)
            .await
    }

    /// Every setting of each topic, by name.
    pub async fn describe_topic_configs(
        &self,
        topics: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Outcomes<String, Vec<ConfigEntry>> {
        let topics = names(topics).into_iter().map(ConfigResource::Topic);
        let described = self.describe_configs(topics).await.into_iter();
        Outcomes(BTreeMap::from_iter(
            described.map(|(topic, entries)| (topic.wire_name(), entries)),
        ))
    }

    /// Changes some settings of each resource, and leaves its others as they are. The changes to one
    /// resource are made together or not at all. It needs Kafka 2.3.
    ///
    /// A name or a value that the broker does not take has the code `INVALID_CONFIG`.
    #[doc(alias("incrementalAlterConfigs", "incremental_alter_configs"))]
    pub async fn alter_configs(
        &self,
        changes: impl IntoIterator<Item = (ConfigResource, impl IntoIterator<Item = ConfigChange>)>,
    ) -> Outcomes<ConfigResource, ()> {
        let call = &AdminCall::new(self);
        let mut by_resource = BTreeMap::<_, Vec<ConfigChange>>::new();
        for (resource, changes) in changes {
            by_resource.entry(resource).or_default().extend(changes);
        }
        let changes = &by_resource;
        let alter = &|broker, resources| call.alter_configs_at(broker, resources, changes);
        let attempt = |resources| async move {
            let (resources, mut results) = call.without_unsupported(resources).await?;
            let routes = call.route(resources, ConfigResource::broker).await?;
            results.extend(fan_out(routes, alter).await);
            Ok(results)
        };
        let outcomes = call
            .retry_each(changes.keys().cloned().collect(), attempt)
            .await;
        let changed = &Vec::from_iter(outcomes.values().map(|(resource, ())| resource.clone()));
        let shows_changes = |broker| async move {
            let mut resources = changed.clone();
            resources.retain(|resource| resource.broker().is_none_or(|own| own == broker));
            let described = call.describe_configs_at(broker, resources).await?;
            Ok(described.iter().all(|(resource, entries)| match entries {
                Ok(entries) => changes[resource].iter().all(|it| it.shows_in(entries)),
                Err(_) => true,
            }))
        };
        call.await_brokers(&outcomes, shows_changes).await;
        outcomes
    }
}

impl AdminCall<'_> {
    /// Takes out the groups if the cluster has no settings for them. An old broker would answer
    /// for a resource of an unknown type, and not say why.
    async fn without_unsupported<V>(
        &self,
        resources: Vec<ConfigResource>,
    ) -> Result<(Vec<ConfigResource>, ItemResults<ConfigResource, V>)> {
        let is_group = |resource: &ConfigResource| matches!(resource, ConfigResource::Group(_));
        if !resources.iter().any(is_group) {
            return Ok((resources, Vec::new()));
        }
        let offered = self.api_versions().await.map_err(Error::never_sent)?;
        let has_group_configs = offered.api_keys.iter().any(|api| {
            api.api_key == MetadataRequest::API_KEY
                && api.max_version >= METADATA_VERSION_OF_KAFKA_4
        });
        if has_group_configs {
            return Ok((resources, Vec::new()));
        }
        let (groups, others): (Vec<_>, Vec<_>) = resources.into_iter().partition(is_group);
        let refuse = |group: ConfigResource| {
            let message = format!("{group} has no settings, which needs Kafka 4.0 or later");
            (group, Err(Error::new(ErrorKind::Unsupported, message)))
        };
        Ok((others, groups.into_iter().map(refuse).collect()))
    }

    async fn describe_configs_at(
        &self,
        broker: i32,
        resources: Vec<ConfigResource>,
    ) -> Result<ItemResults<ConfigResource, Vec<ConfigEntry>>> {
        let reply = self.ask(broker, &describe_request(&resources)).await?;
        Ok(read_entries(&resources, reply))
    }

    async fn alter_configs_at(
        &self,
        broker: i32,
        resources: Vec<ConfigResource>,
        changes: &BTreeMap<ConfigResource, Vec<ConfigChange>>,
    ) -> Result<ItemResults<ConfigResource, ()>> {
        let rows = resources.iter().map(|resource| AlterConfigsResource {
            resource_type: resource.wire_type(),
            resource_name: resource.wire_name(),
            configs: changes[resource]
                .iter()
                .map(ConfigChange::to_wire)
                .collect(),
        });
        let request = IncrementalAlterConfigsRequest {
            resources: rows.collect(),
            validate_only: false,
        };
        let asked = by_wire_key(&resources);
        let mut results = Vec::new();
        for row in self.ask(broker, &request).await?.responses {
            if let Some(&resource) = asked.get(&(row.resource_type, row.resource_name)) {
                let code = self.refusal_of(resource, row.error_code).await;
                let action = format_args!("cannot change the settings of {resource}");
                let result = check_change(code, row.error_message, action);
                results.push((resource.clone(), result));
            }
        }
        Ok(results)
    }

    /// Kafka 2.6 answers UNKNOWN_SERVER_ERROR for a topic that does not exist.
    async fn refusal_of(&self, resource: &ConfigResource, code: ErrorCode) -> ErrorCode {
        if let ConfigResource::Topic(name) = resource
            && code == ErrorCode::UNKNOWN_SERVER_ERROR
            && let Ok(metadata) = self.look_up(Some(&[name.as_str().into()])).await
            && let Some(topic) = metadata.topic(name)
            && topic.error == ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
        {
            return topic.error;
        }
        code
    }
}

fn describe_request(resources: &[ConfigResource]) -> DescribeConfigsRequest {
    let rows = resources.iter().map(|resource| DescribeConfigsResource {
        resource_type: resource.wire_type(),
        resource_name: resource.wire_name(),
        configuration_keys: None,
    });
    DescribeConfigsRequest {
        resources: rows.collect(),
        ..Default::default()
    }
}

fn read_entries(
    resources: &[ConfigResource],
    reply: DescribeConfigsResponse,
) -> ItemResults<ConfigResource, Vec<ConfigEntry>> {
    let asked = by_wire_key(resources);
    let mut results = Vec::new();
    for row in reply.results {
        let Some(&resource) = asked.get(&(row.resource_type, row.resource_name)) else {
            continue;
        };
        let action = format_args!("cannot describe the settings of {resource}");
        let checked = check(row.error_code, row.error_message, action);
        let entries = row.configs.into_iter();
        let mut entries = Vec::from_iter(entries.map(|entry| ConfigEntry::new(resource, entry)));
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        results.push((resource.clone(), checked.map(|()| entries)));
    }
    results
}

fn by_wire_key(resources: &[ConfigResource]) -> BTreeMap<(i8, String), &ConfigResource> {
    resources
        .iter()
        .map(|resource| ((resource.wire_type(), resource.wire_name()), resource))
        .collect()
}

impl ConfigResource {
    /// The one broker that has these settings.
    fn broker(&self) -> Option<i32> {
        match self {
            Self::Broker(id) | Self::BrokerLoggers(id) => Some(*id),
            _ => None,
        }
    }

    fn wire_type(&self) -> i8 {
        match self {
            Self::Topic(_) => 2,
            Self::Broker(_) | Self::BrokerDefaults => 4,
            Self::BrokerLoggers(_) => 8,
            Self::Group(_) => 32,
        }
    }

    fn wire_name(&self) -> String {
        match self {
            Self::Topic(name) | Self::Group(name) => name.clone(),
            Self::Broker(id) | Self::BrokerLoggers(id) => id.to_string(),
            Self::BrokerDefaults => String::new(),
        }
    }

    fn own_source(&self) -> ConfigSource {
        match self {
            Self::Topic(_) => ConfigSource::Topic,
            Self::Broker(_) => ConfigSource::Broker,
            Self::BrokerDefaults => ConfigSource::BrokerDefaults,
            Self::BrokerLoggers(_) => ConfigSource::BrokerLoggers,
            Self::Group(_) => ConfigSource::Group,
        }
    }
}

impl fmt::Display for ConfigResource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Topic(name) => write!(f, "topic {name}"),
            Self::Broker(id) => write!(f, "broker {id}"),
            Self::BrokerDefaults => f.write_str("all brokers"),
            Self::BrokerLoggers(id) => write!(f, "the loggers of broker {id}"),
            Self::Group(id) => write!(f, "group {id}"),
        }
    }
}

impl ConfigEntry {
    fn new(resource: &ConfigResource, entry: DescribeConfigsResourceResult) -> Self {
        let source = ConfigSource::from_code(entry.config_source);
        Self {
            name: entry.name,
            value: entry.value,
            is_override: source == resource.own_source(),
            is_sensitive: entry.is_sensitive,
            is_read_only: entry.read_only,
            source,
        }
    }
}

impl ConfigChange {
    /// Gives the setting this value.
    pub fn set(name: impl Into<String>, value: impl ToString) -> Self {
        Self::new(name, ConfigOperation::Set, value)
    }

    /// Takes the resource's own value away, so that the default holds again.
    pub fn delete(name: impl Into<String>) -> Self {
        Self::new(name, ConfigOperation::Delete, "")
    }

    /// Adds an item to a list, such as `cleanup.policy`, unless it is there.
    pub fn append(name: impl Into<String>, item: impl ToString) -> Self {
        Self::new(name, ConfigOperation::Append, item)
    }

    /// Takes an item out of a list.
    pub fn subtract(name: impl Into<String>, item: impl ToString) -> Self {
        Self::new(name, ConfigOperation::Subtract, item)
    }

    fn new(name: impl Into<String>, operation: ConfigOperation, value: impl ToString) -> Self {
        Self {
            name: name.into(),
            operation,
            value: value.to_string(),
        }
    }

    fn to_wire(&self) -> AlterableConfig {
        AlterableConfig {
            name: self.name.clone(),
            config_operation: self.operation as i8,
            value: (self.operation != ConfigOperation::Delete).then(|| self.value.clone()),
        }
    }

    /// Whether `entries` are as this change would leave them.
    pub(super) fn shows_in(&self, entries: &[ConfigEntry]) -> bool {
        // A logger always has a level, so its deletion cannot be seen.
        let own = entries.iter().find(|entry| {
            entry.name == self.name
                && entry.is_override
                && !(self.operation == ConfigOperation::Delete
                    && entry.source == ConfigSource::BrokerLoggers)
        });
        let Some(own) = own else {
            return matches!(
                self.operation,
                ConfigOperation::Delete | ConfigOperation::Subtract
            );
        };
        let (shown, given) = match &own.value {
            Some(value) => (items(value), items(&self.value)),
            None => return self.operation != ConfigOperation::Delete,
        };
        match self.operation {
            ConfigOperation::Set => shown == given,
            ConfigOperation::Delete => false,
            ConfigOperation::Append => shown.is_superset(&given),
            ConfigOperation::Subtract => shown.is_disjoint(&given),
        }
    }
}

/// The items of a value in one spelling, since a broker prints what it has parsed: `0.5` for
/// `0.50`, `true` for `TRUE`, and lists without spaces.
fn items(value: &str) -> BTreeSet<String> {
    let spell = |item: &str| match (item.parse::<i64>(), item.parse::<f64>()) {
        (Ok(whole), _) => whole.to_string(),
        (_, Ok(fraction)) => fraction.to_string(),
        _ if item.eq_ignore_ascii_case("true") || item.eq_ignore_ascii_case("false") => {
            item.to_ascii_lowercase()
        }
        _ => item.to_owned(),
    };
    value.split(',').map(str::trim).map(spell).collect()
}

impl fmt::Debug for ConfigChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}({:?})", self.operation, self.name)
    }
}
