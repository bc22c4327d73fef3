//! Topics, groups, lag, settings, security, transactions and the brokers themselves.
//!
//! Start at [`Admin`].

mod acls;
mod call;
mod configs;
mod ensure;
mod features;
mod group_offsets;
mod groups;
mod lag;
mod log_dirs;
mod offsets_topic;
mod outcomes;
mod partitions;
mod propagation;
mod quorum;
mod quotas;
mod replicas;
mod report;
mod share_groups;
#[cfg(test)]
mod tests;
mod topics;
mod transactions;
mod users;
mod wire_enum;

use std::{fmt, time::Duration};

#[cfg(feature = "scram")]
pub use self::users::ScramPassword;
pub use self::{
    acls::{
        Acl, AclFilter, AclOperation, AclPermission, PatternType, ResourcePattern, ResourceType,
    },
    configs::{ConfigChange, ConfigEntry, ConfigResource, ConfigSource},
    ensure::EnsuredTopic,
    features::{FeatureDescription, UpgradeType},
    group_offsets::ResetTo,
    groups::{GroupDescription, GroupListing, Member},
    lag::{GroupLag, PartitionLag},
    log_dirs::{LogDir, ReplicaInfo},
    offsets_topic::{OFFSETS_TOPIC, OffsetsRecord},
    outcomes::Outcomes,
    quorum::{QuorumInfo, QuorumReplica},
    quotas::QuotaEntity,
    replicas::{ElectionType, PartitionReassignment},
    share_groups::{ShareGroupDescription, SharePartitionOffset},
    topics::{NewTopic, TopicDescription},
    transactions::{ActiveProducer, TransactionDescription, TransactionListing},
    users::{ScramCredential, ScramMechanism},
};
use self::{call::AdminCall, report::report};
use crate::{
    config::{Config, keys},
    error::Result,
    metrics::Metrics,
    network::NetworkClient,
    types::Role,
};

/// Inspects and changes a cluster. Clones share its connections.
///
/// A call on many items gives [`Outcomes`], with a result for each. Failures that may pass, such as
/// a moved leader, are retried item by item until `default.api.timeout.ms`, and then have the kind
/// `Timeout`. A broker's refusal has its [`code`](crate::Error::code).
///
/// Every call is cancel-safe: dropping it leaves the client sound. A change that was sent already
/// may still happen.
///
/// ```
/// use ottla::admin::{Admin, NewTopic};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> ottla::Result<()> {
/// # let cluster = ottla::testing::Cluster::start(3).await?;
/// # let config = cluster.config();
///
/// let admin = Admin::builder(&config).connect().await?;
/// admin.create_topics([NewTopic::new("orders").partitions(6)]).await.all()?;
///
/// let topics = admin.describe_topics(["orders", "missing"]).await;
/// assert!(matches!(topics.get("orders"), Some(Ok(topic)) if topic.partitions().len() == 6));
/// assert!(matches!(topics.get("missing"), Some(Err(_))));
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[doc(alias("AdminClient", "KafkaAdminClient"))]
pub struct Admin {
    network: NetworkClient,
    request_timeout: Duration,
}

/// Settings for an [`Admin`], which override those of its [`Config`].
#[derive(Clone, Debug)]
#[must_use]
pub struct AdminBuilder {
    config: Config,
}

impl AdminBuilder {
    /// Sets any setting by its name, as [`Config::set`] does.
    pub fn set(self, key: impl AsRef<str>, value: impl ToString) -> Self {
        Self {
            config: self.config.set(key, value),
        }
    }

    /// The deadline of each call, with all its retries: `default.api.timeout.ms`.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.set(keys::DEFAULT_API_TIMEOUT_MS.name(), timeout.as_millis())
    }

    /// Makes the client and waits for the cluster's first answer, so that a wrong address or
    /// password shows here.
    ///
    /// # Errors
    /// Those of [`build`](Self::build), `Authentication`, and `Timeout` with the cause if no broker
    /// answers.
    pub async fn connect(self) -> Result<Admin> {
        let admin = self.build()?;
        admin.network.connect().await?;
        Ok(admin)
    }

    /// Makes the client without waiting.
    ///
    /// # Errors
    /// `Config` for a bad setting, and `InvalidUse` outside a tokio runtime.
    pub fn build(self) -> Result<Admin> {
        let settings = self.config.resolve(Role::Admin)?;
        Ok(Admin {
            network: NetworkClient::new(&self.config, &settings, Role::Admin)?,
            request_timeout: settings.get(keys::REQUEST_TIMEOUT_MS),
        })
    }
}

impl Admin {
    /// Starts from the settings in `config`.
    pub fn builder(config: &Config) -> AdminBuilder {
        AdminBuilder {
            config: config.clone(),
        }
    }

    /// The cluster's id and its live brokers.
    #[doc(alias = "describeCluster")]
    pub async fn describe_cluster(&self) -> Result<ClusterDescription> {
        let metadata = AdminCall::new(self).metadata(Some(&[])).await?;
        let brokers = metadata
            .brokers
            .into_iter()
            .map(|(id, broker)| BrokerDescription {
                id,
                host: broker.address.host,
                port: broker.address.port,
                rack: broker.rack,
            });
        Ok(ClusterDescription {
            id: metadata.cluster_id,
            controller: metadata.controller,
            brokers: brokers.collect(),
        })
    }

    /// This client's figures.
    pub fn metrics(&self) -> Metrics {
        self.network.meter().snapshot()
    }
}

impl fmt::Debug for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admin").finish_non_exhaustive()
    }
}

/// The protocol writes -1 for a figure that is not known.
fn known<T: Copy + Into<i64>>(figure: T) -> Option<T> {
    (figure.into() >= 0).then_some(figure)
}

report! {
    /// A cluster, as one of its brokers sees it.
    ClusterDescription {
        /// The cluster's id.
        id: Option<String> => Option<&str>,
        /// The broker that takes changes to topics. A KRaft cluster names any broker, which
        /// forwards them.
        controller: Option<i32> => Option<i32>,
        /// The live brokers, by id.
        brokers: Vec<BrokerDescription> => &[BrokerDescription],
    }

    /// A broker, at the address that it advertises.
    #[doc(alias("Node", "MetadataBroker"))]
    BrokerDescription {
        /// Its node id.
        id: i32 => i32,
        /// Its host name or IP address.
        host: String => &str,
        /// Its port.
        port: u16 => u16,
        /// Its `broker.rack`.
        rack: Option<String> => Option<&str>,
    }
}
