//! The cluster that a test runs on.

use std::{
    env,
    hash::{BuildHasher, RandomState},
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use ottla::{
    Config, Consumer, ErrorCode, OffsetReset, OwnedRecord, TopicPartition,
    admin::{Admin, ConfigChange, ConfigResource, NewTopic, Outcomes},
    testing::Cluster,
};
use tokio::task::spawn_blocking;
use xtask::{
    kafka::{Builder, Kafka},
    variables,
};

use crate::{PATIENCE, show_events, wait_for, wait_until};

/// A cluster to test on. Other tests may share it, so take names from [`unique`](Self::unique).
#[derive(Clone)]
pub struct Bed {
    bootstrap_servers: String,
    cluster: Backing,
}

#[derive(Clone)]
enum Backing {
    Embedded(Cluster),
    Shared,
    Own(Arc<Kafka>),
}

impl Bed {
    /// Three embedded nodes on loopback, for this test alone.
    pub async fn start_embedded() -> Self {
        let cluster = Cluster::start(3).await.unwrap();
        Self::new(
            cluster.bootstrap_servers().to_string(),
            Backing::Embedded(cluster),
        )
    }

    /// Three Apache brokers: those that the environment names, or else ones that this test binary
    /// starts once.
    pub async fn apache() -> Self {
        static STARTED: LazyLock<Kafka> =
            LazyLock::new(|| Kafka::builder().brokers(3).steady().start().unwrap());
        let bootstrap_servers = match env::var(variables::BOOTSTRAP) {
            Ok(servers) => servers,
            Err(_) => spawn_blocking(|| STARTED.bootstrap_servers())
                .await
                .unwrap(),
        };
        Self::new(bootstrap_servers, Backing::Shared)
    }

    /// Apache brokers for this test alone, which it may stop. They end with the last clone of the
    /// bed.
    pub async fn start(builder: Builder) -> Self {
        let kafka = spawn_blocking(|| builder.start()).await.unwrap().unwrap();
        Self::new(kafka.bootstrap_servers(), Backing::Own(Arc::new(kafka)))
    }

    fn new(bootstrap_servers: String, cluster: Backing) -> Self {
        show_events();
        Self {
            bootstrap_servers,
            cluster,
        }
    }

    pub fn config(&self) -> Config {
        Config::new(&self.bootstrap_servers)
    }

    pub fn bootstrap_servers(&self) -> &str {
        &self.bootstrap_servers
    }

    pub fn is_apache(&self) -> bool {
        self.embedded().is_none()
    }

    pub fn embedded(&self) -> Option<&Cluster> {
        match &self.cluster {
            Backing::Embedded(cluster) => Some(cluster),
            _ => None,
        }
    }

    /// A name for a topic, group or transactional id that no other test or run uses.
    pub fn unique(&self, prefix: &str) -> String {
        format!("{prefix}-{:012x}", RandomState::new().hash_one(()) >> 16)
    }

    /// Creates a topic with a unique name, and gives the name.
    pub async fn topic(&self, prefix: &str, partitions: i32) -> String {
        let name = self.unique(prefix);
        self.create_topic(&name, partitions, &[]).await;
        name
    }

    /// Returns when the leader of every partition serves it.
    pub async fn create_topic(&self, name: &str, partitions: i32, configs: &[(&str, &str)]) {
        let admin = self.admin().await;
        let replicas = admin
            .describe_cluster()
            .await
            .unwrap()
            .brokers()
            .len()
            .min(3);
        let topic = NewTopic::new(name)
            .partitions(partitions)
            .replication_factor(replicas as i16);
        let topic = configs
            .iter()
            .fold(topic, |topic, (key, value)| topic.config(*key, value));
        expect_change(admin.create_topics([topic]).await);
        wait_for_leaders(&admin, name, partitions).await;
    }

    /// Creates a topic with a unique name, and gives the name. The share group of that name starts
    /// at the earliest record, and has these settings too.
    pub async fn queue(&self, prefix: &str, partitions: i32, configs: &[(&str, &str)]) -> String {
        let name = self.unique(prefix);
        let configs = [&[("share.auto.offset.reset", "earliest")], configs].concat();
        let changes = configs.iter().map(|it| ConfigChange::set(it.0, it.1));
        let group = ConfigResource::Group(name.clone());
        let altered = self.admin().await.alter_configs([(group, changes)]).await;
        altered.only().unwrap();
        // A broker that knows of the topic has seen the earlier change too.
        self.create_topic(&name, partitions, &[]).await;
        name
    }

    pub async fn grow_topic(&self, name: &str, total: i32) {
        let admin = self.admin().await;
        expect_change(admin.add_partitions([(name, total)]).await);
        wait_for_leaders(&admin, name, total).await;
    }

    pub async fn delete_topic(&self, name: &str) {
        expect_change(self.admin().await.delete_topics([name]).await);
    }

    pub async fn admin(&self) -> Admin {
        Admin::builder(&self.config())
            .timeout(PATIENCE)
            .connect()
            .await
            .unwrap()
    }

    /// Every record that a reader at this `isolation.level` gets, once no transaction is open.
    pub async fn read_all(&self, topic: &str, isolation: &str) -> Vec<OwnedRecord> {
        let reader =
            |isolation| Consumer::builder(&self.config()).set("isolation.level", isolation);
        let mut consumer = reader(isolation)
            .offset_reset(OffsetReset::Earliest)
            .connect()
            .await
            .unwrap();
        let count = wait_for("the topic", async || {
            consumer.partitions_for(topic).await.ok()
        })
        .await
        .len();
        let partitions =
            Vec::from_iter((0..count as i32).map(|number| TopicPartition::new(topic, number)));
        let ends = reader("read_uncommitted")
            .build()
            .unwrap()
            .end_offsets(&partitions)
            .await
            .unwrap();
        consumer.assign(partitions).unwrap();
        let (mut records, deadline) = (Vec::new(), Instant::now() + PATIENCE);
        for (partition, end) in ends {
            while consumer.position(&partition).await.unwrap() < end {
                assert!(
                    Instant::now() < deadline,
                    "cannot read {partition} up to {end}"
                );
                records.extend(consumer.poll(Duration::from_millis(50)).await.unwrap());
            }
        }
        records.sort_by_key(|record| (record.partition(), record.offset()));
        records
    }

    /// The sum of a group's committed offsets.
    pub async fn committed(&self, group: &str) -> i64 {
        let offsets = self.admin().await.list_group_offsets(group).await.unwrap();
        offsets
            .all()
            .unwrap()
            .values()
            .map(|next| next.offset())
            .sum()
    }

    /// Waits until every partition of the topic has this many replicas in sync.
    pub async fn wait_for_replicas(&self, topic: &str, count: usize) {
        let admin = self.admin().await;
        wait_until("replicas to be in sync", async || {
            let described = admin.describe_topics([topic]).await.only();
            described.is_ok_and(|it| {
                it.partitions()
                    .iter()
                    .all(|partition| partition.in_sync_replicas().len() == count)
            })
        })
        .await;
    }

    /// The brokers of a bed from [`start`](Self::start).
    pub fn kafka(&self) -> &Arc<Kafka> {
        match &self.cluster {
            Backing::Own(kafka) => kafka,
            _ => panic!("only a bed from Bed::start has brokers of its own"),
        }
    }

    /// Shuts a broker down in good order, and waits until it is gone.
    pub async fn terminate(&self, id: i32) {
        let kafka = self.kafka().clone();
        spawn_blocking(move || kafka.terminate(id))
            .await
            .unwrap()
            .unwrap();
    }

    /// Starts a broker again on its old ports and data, and waits until it serves.
    pub async fn restart(&self, id: i32) {
        self.restart_together(&[id]).await;
    }

    /// For when most brokers are down: none can serve until a majority is back.
    pub async fn restart_together(&self, ids: &[i32]) {
        let (kafka, ids) = (self.kafka().clone(), ids.to_vec());
        spawn_blocking(move || kafka.restart(&ids))
            .await
            .unwrap()
            .unwrap();
    }
}

/// A busy controller times out on a change that it goes on to make, and then refuses the retry.
fn expect_change(outcomes: Outcomes<String, ()>) {
    if let Err(error) = outcomes.only() {
        let refuses_retry = matches!(
            error.code(),
            Some(
                ErrorCode::TOPIC_ALREADY_EXISTS
                    | ErrorCode::INVALID_PARTITIONS
                    | ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
            )
        );
        assert!(refuses_retry && error.may_have_been_written(), "{error}");
    }
}

async fn wait_for_leaders(admin: &Admin, topic: &str, count: i32) {
    let partitions: Vec<_> = (0..count)
        .map(|number| TopicPartition::new(topic, number))
        .collect();
    wait_until("the topic's leaders", async || {
        admin.beginning_offsets(&partitions).await.all().is_ok()
    })
    .await;
}
