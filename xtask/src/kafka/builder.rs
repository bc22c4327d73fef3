//! What a cluster is to be like, and the properties files that follow from it.

use std::{collections::BTreeMap, fmt::Display, path::PathBuf, sync::Arc};

use anyhow::{Result, ensure};

use super::Kafka;
use crate::{kafka_version, release};

/// Each broker's ports, by listener name.
pub(super) type Ports = BTreeMap<String, u16>;

type Hook = Arc<dyn Fn(&Kafka) + Send + Sync>;

pub(super) const PLAINTEXT: &str = "PLAINTEXT";
const CONTROLLER: &str = "CONTROLLER";

/// Every release ignores the settings that it does not know.
const TUNING: &str = "
offsets.topic.num.partitions=3
transaction.state.log.num.partitions=3
share.coordinator.state.topic.num.partitions=3

group.initial.rebalance.delay.ms=0
group.min.session.timeout.ms=1000
group.consumer.heartbeat.interval.ms=500
group.consumer.min.heartbeat.interval.ms=500
group.consumer.session.timeout.ms=10000
group.consumer.min.session.timeout.ms=1000
group.consumer.assignment.interval.ms=0
group.share.heartbeat.interval.ms=500
group.share.min.heartbeat.interval.ms=500
group.share.session.timeout.ms=10000
group.share.min.session.timeout.ms=1000
group.share.min.record.lock.duration.ms=1000
group.share.assignment.interval.ms=0
broker.heartbeat.interval.ms=500
broker.session.timeout.ms=5000
zookeeper.session.timeout.ms=6000
zookeeper.connection.timeout.ms=240000
initial.broker.registration.timeout.ms=240000
replica.fetch.backoff.ms=100
metadata.max.idle.interval.ms=0
transaction.abort.timed.out.transaction.cleanup.interval.ms=1000

num.network.threads=2
num.io.threads=4
background.threads=2
group.coordinator.threads=1
log.cleaner.dedupe.buffer.size=2097152
log.index.size.max.bytes=1048576
# This is also the period of the task that deletes logs. At 0 that task never rests.
log.segment.delete.delay.ms=1000
";

/// Describes a cluster. In a setting's value `{id}` stands for the broker's id, and a listener's
/// name in braces for its port.
#[derive(Clone)]
pub struct Builder {
    pub(super) version: String,
    pub(super) brokers: i32,
    pub(super) jvm_flags: Vec<String>,
    pub(super) class_path: Vec<PathBuf>,
    pub(super) format_args: Vec<String>,
    pub(super) before_start: Option<Hook>,
    pub(super) log_dirs: &'static [&'static str],
    listeners: Vec<(String, String)>,
    settings: Vec<(Option<i32>, String)>,
    advertised: BTreeMap<(i32, String), u16>,
}

impl Builder {
    pub(super) fn new() -> Self {
        Self {
            version: kafka_version(),
            brokers: 1,
            jvm_flags: Vec::new(),
            class_path: Vec::new(),
            format_args: Vec::new(),
            before_start: None,
            log_dirs: &["data"],
            listeners: vec![(PLAINTEXT.to_owned(), PLAINTEXT.to_owned())],
            settings: Vec::new(),
            advertised: BTreeMap::new(),
        }
    }

    /// The release to run. Those before 3.3 get a ZooKeeper.
    pub fn version(self, version: &str) -> Self {
        Self {
            version: version.to_owned(),
            ..self
        }
    }

    /// How many brokers to run. Their ids start at 1, and topics have a replica on each of up to
    /// three.
    pub fn brokers(self, brokers: i32) -> Self {
        Self { brokers, ..self }
    }

    /// Overrides a setting on every broker.
    pub fn set(mut self, key: &str, value: impl Display) -> Self {
        self.settings.push((None, format!("{key}={value}")));
        self
    }

    /// Overrides a setting on one broker.
    pub fn set_on(mut self, id: i32, key: &str, value: impl Display) -> Self {
        self.settings.push((Some(id), format!("{key}={value}")));
        self
    }

    /// Adds a listener on a free port. One named `PLAINTEXT` is always there, and brokers use it
    /// among themselves.
    pub fn listener(mut self, name: &str, security_protocol: &str) -> Self {
        self.listeners
            .push((name.to_owned(), security_protocol.to_owned()));
        self
    }

    /// Has one broker advertise another loopback port for a listener, such as that of a proxy. The
    /// listener of its KRaft controller is named `CONTROLLER`.
    pub fn advertise(mut self, id: i32, listener: &str, port: u16) -> Self {
        self.advertised.insert((id, listener.to_owned()), port);
        self
    }

    /// Gives each broker two log directories.
    pub fn second_log_dir(self) -> Self {
        Self {
            log_dirs: &["data", "more-data"],
            ..self
        }
    }

    /// Calls `hook` when the ports are chosen, before any broker starts.
    pub fn before_start(self, hook: impl Fn(&Kafka) + Send + Sync + 'static) -> Self {
        Self {
            before_start: Some(Arc::new(hook)),
            ..self
        }
    }

    /// Passes a flag to each broker's JVM.
    pub fn jvm_flag(mut self, flag: impl Into<String>) -> Self {
        self.jvm_flags.push(flag.into());
        self
    }

    /// Adds plug-ins to each broker's class path.
    pub fn class_path(mut self, entries: impl IntoIterator<Item = PathBuf>) -> Self {
        self.class_path.extend(entries);
        self
    }

    /// Passes arguments such as `--add-scram` or `--feature` to `kafka-storage format`.
    pub fn format_args(mut self, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.format_args.extend(args.into_iter().map(Into::into));
        self
    }

    /// For a cluster whose brokers nobody stops: a stall on a busy machine then moves no leader.
    pub fn steady(self) -> Self {
        self.set("broker.session.timeout.ms", 60_000)
            .set("broker.heartbeat.interval.ms", 2000)
            .set("controller.quorum.fetch.timeout.ms", 10_000)
            .set("zookeeper.session.timeout.ms", 60_000)
    }

    /// Starts the cluster, and returns once every broker knows of all the others.
    pub fn start(self) -> Result<Kafka> {
        ensure!(
            (1..=9).contains(&self.brokers),
            "a cluster has 1 to 9 brokers, not {}",
            self.brokers
        );
        ensure!(
            self.format_args.is_empty() || !self.needs_zookeeper()?,
            "Kafka {} formats no storage",
            self.version
        );
        Kafka::start(self)
    }

    pub(super) fn needs_zookeeper(&self) -> Result<bool> {
        Ok(release(&self.version)? < (3, 3))
    }

    pub(super) fn port_names(&self) -> impl Iterator<Item = &str> {
        self.listeners
            .iter()
            .map(|(name, _)| name.as_str())
            .chain([CONTROLLER])
    }

    /// The properties file of broker `id`. Of two lines for one key, the later counts.
    pub(super) fn properties(
        &self,
        id: i32,
        ports: &BTreeMap<i32, Ports>,
        zookeeper: Option<u16>,
        log_dirs: &[PathBuf],
    ) -> String {
        let listener = |name: &str| format!("{name}://127.0.0.1:{{{name}}}");
        let listeners = join(self.listeners.iter().map(|(name, _)| listener(name)));
        let advertised_port = |id: i32, name: &str| {
            self.advertised
                .get(&(id, name.to_owned()))
                .copied()
                .unwrap_or(ports[&id][name])
        };
        let names = self
            .port_names()
            .filter(|&name| name != CONTROLLER || self.advertised.contains_key(&(id, name.into())));
        let advertised =
            join(names.map(|name| format!("{name}://127.0.0.1:{}", advertised_port(id, name))));
        let protocols = join(
            self.listeners
                .iter()
                .map(|(name, protocol)| format!("{name}:{protocol}")),
        );
        let replicas = self.brokers.min(3);
        let mut lines = vec![
            TUNING.to_owned(),
            format!(
                "log.dirs={}",
                join(log_dirs.iter().map(|dir| dir.display().to_string()))
            ),
            format!("advertised.listeners={advertised}"),
            format!("listener.security.protocol.map={protocols},{CONTROLLER}:PLAINTEXT"),
            format!("default.replication.factor={replicas}"),
            format!("offsets.topic.replication.factor={replicas}"),
            format!("transaction.state.log.replication.factor={replicas}"),
            format!("transaction.state.log.min.isr={}", replicas.min(2)),
            format!("share.coordinator.state.topic.replication.factor={replicas}"),
            format!("share.coordinator.state.topic.min.isr={}", replicas.min(2)),
        ];
        match zookeeper {
            Some(port) => lines.extend([
                format!("broker.id={id}"),
                format!("listeners={listeners}"),
                format!("zookeeper.connect=127.0.0.1:{port}"),
            ]),
            None => {
                lines.extend([
                    format!("node.id={id}"),
                    format!("listeners={listeners},{}", listener(CONTROLLER)),
                    format!("controller.listener.names={CONTROLLER}"),
                    "process.roles=broker,controller".to_owned(),
                    format!(
                        "controller.quorum.voters={}",
                        join(ports.keys().map(|&id| format!(
                            "{id}@127.0.0.1:{}",
                            advertised_port(id, CONTROLLER)
                        )))
                    ),
                ])
            }
        }
        let overrides = self
            .settings
            .iter()
            .filter(|(only, _)| only.is_none_or(|only| only == id));
        lines.extend(overrides.map(|(_, line)| line.clone()));
        let text = lines.join("\n").replace("{id}", &id.to_string());
        ports[&id].iter().fold(text, |text, (name, port)| {
            text.replace(&format!("{{{name}}}"), &port.to_string())
        })
    }
}

pub(super) fn join(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(",")
}
