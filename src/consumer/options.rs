//! The consumer's settings, read once and checked against each other.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::{
    config::{Settings, keys},
    error::{Error, ErrorKind, Result},
    group::GroupConfig,
    types::{Backoff, IsolationLevel, OffsetReset},
};

pub(crate) struct ConsumerOptions {
    pub(super) group_id: Option<String>,
    pub(super) group: Arc<GroupConfig>,
    pub(super) is_classic: bool,
    pub(super) max_poll_interval: Duration,
    pub(super) acks: bool,
    /// Whether commits note, and starts skip, what is finished past the offset. Never without acks.
    pub(super) notes_finished: bool,
    /// Zero without acks.
    pub(super) drain_timeout: Duration,
    pub(super) exclude_internal_topics: bool,

    pub(super) auto_commit: bool,
    pub(super) auto_commit_interval: Duration,
    pub(super) offset_reset: OffsetReset,
    pub(super) new_partitions_from_start: bool,
    /// With their delays, which are no lag. They start at their oldest record, whatever
    /// `offset_reset` says.
    pub(super) retry_topics: BTreeMap<String, Duration>,
    /// Whether a start that `auto.offset.reset` gave must be committed before its partition
    /// delivers.
    pub(super) commits_starts: bool,

    /// `enable.partition.eof`.
    pub(super) partition_eof: bool,
    /// Whether `poll` reports ends, for the application or for a reader on top of the consumer.
    pub(super) watches_ends: bool,

    pub(super) max_poll_records: usize,
    /// A poll ends with the record that reaches this many bytes.
    pub(super) max_poll_bytes: usize,
    pub(super) isolation: IsolationLevel,
    pub(super) fetch_min_bytes: usize,
    pub(super) fetch_max_bytes: usize,
    pub(super) fetch_max_wait: Duration,
    pub(super) max_partition_fetch_bytes: usize,
    pub(super) fetch_buffer_bytes: usize,
    pub(super) max_decompressed_bytes: usize,
    pub(super) check_crcs: bool,
    /// How long a preferred read replica is used before the leader is asked again (KIP-392).
    pub(super) preferred_replica_lease: Duration,

    pub(super) api_timeout: Duration,
    pub(super) retry_backoff: Backoff,
}

impl ConsumerOptions {
    pub(super) fn new(settings: &Settings, acks: bool, commits_starts: bool) -> Result<Self> {
        let group_id = settings.get(keys::GROUP_ID);
        let is_classic = settings.get(keys::GROUP_PROTOCOL) == "classic";
        check_protocol(settings, is_classic)?;
        let max_poll_interval = settings.get(keys::MAX_POLL_INTERVAL_MS);
        let drain_timeout = if acks {
            settings.get(keys::ACK_DRAIN_TIMEOUT_MS)
        } else {
            Duration::ZERO
        };
        let rebalance_timeout = match settings.get(keys::REBALANCE_TIMEOUT_MS) {
            Duration::ZERO => max_poll_interval + drain_timeout,
            timeout => timeout,
        };
        let isolation = if settings.get(keys::ISOLATION_LEVEL) == "read_committed" {
            IsolationLevel::ReadCommitted
        } else {
            IsolationLevel::ReadUncommitted
        };
        let fetch_buffer_bytes = settings.get(keys::FETCH_BUFFER_BYTES);
        Ok(Self {
            auto_commit: group_id.is_some() && (acks || settings.get(keys::ENABLE_AUTO_COMMIT)),
            group: Arc::new(GroupConfig {
                group_id: group_id.clone().unwrap_or_default(),
                instance_id: settings.get(keys::GROUP_INSTANCE_ID),
                rack: settings.get(keys::CLIENT_RACK),
                rebalance_timeout,
                session_timeout: settings.get(keys::SESSION_TIMEOUT_MS),
                heartbeat_interval: settings.get(keys::HEARTBEAT_INTERVAL_MS),
                remote_assignor: settings.get(keys::GROUP_REMOTE_ASSIGNOR),
            }),
            group_id,
            is_classic,
            max_poll_interval,
            acks,
            notes_finished: acks && settings.get(keys::ACK_COMMIT_FINISHED_OFFSETS),
            drain_timeout,
            exclude_internal_topics: settings.get(keys::EXCLUDE_INTERNAL_TOPICS),
            auto_commit_interval: settings.get(keys::AUTO_COMMIT_INTERVAL_MS),
            offset_reset: settings.get(keys::AUTO_OFFSET_RESET),
            new_partitions_from_start: settings.get(keys::NEW_PARTITIONS_FROM_BEGINNING),
            retry_topics: BTreeMap::new(),
            commits_starts,
            partition_eof: settings.get(keys::ENABLE_PARTITION_EOF),
            watches_ends: settings.get(keys::ENABLE_PARTITION_EOF),
            max_poll_records: settings.get(keys::MAX_POLL_RECORDS),
            max_poll_bytes: (fetch_buffer_bytes / 4).max(1),
            isolation,
            fetch_min_bytes: settings.get(keys::FETCH_MIN_BYTES),
            // The other half is for the reply's own fields, and for a first batch that passes the
            // limit (KIP-74).
            fetch_max_bytes: settings
                .get(keys::FETCH_MAX_BYTES)
                .min(settings.get(keys::RECEIVE_MESSAGE_MAX_BYTES) / 2),
            fetch_max_wait: settings.get(keys::FETCH_MAX_WAIT_MS),
            max_partition_fetch_bytes: settings.get(keys::MAX_PARTITION_FETCH_BYTES),
            fetch_buffer_bytes,
            max_decompressed_bytes: settings.get(keys::MAX_DECOMPRESSED_BATCH_BYTES),
            check_crcs: settings.get(keys::CHECK_CRCS),
            preferred_replica_lease: settings
                .get(keys::METADATA_MAX_AGE_MS)
                .max(Duration::from_secs(1)),
            api_timeout: settings.get(keys::DEFAULT_API_TIMEOUT_MS),
            retry_backoff: Backoff {
                // With no pause, a broker that fails at once would be asked in a tight loop.
                first: settings
                    .get(keys::RETRY_BACKOFF_MS)
                    .max(Duration::from_millis(1)),
                ceiling: settings.get(keys::RETRY_BACKOFF_MAX_MS),
            },
        })
    }

    /// The group's id, which `call` cannot do without.
    pub(super) fn require_group(&self, call: &str) -> Result<&str> {
        self.group_id.as_deref().ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidUse,
                format_args!("{call} needs a group: set group.id"),
            )
        })
    }
}

fn check_protocol(settings: &Settings, is_classic: bool) -> Result<()> {
    let mut classic_only = Vec::new();
    for key in [keys::SESSION_TIMEOUT_MS, keys::HEARTBEAT_INTERVAL_MS] {
        let name = key.name();
        if settings.is_set(key) {
            classic_only.push(name);
        }
    }
    if settings.is_set(keys::PARTITION_ASSIGNMENT_STRATEGY) {
        classic_only.push(keys::PARTITION_ASSIGNMENT_STRATEGY.name());
    }
    let heartbeat = settings.get(keys::HEARTBEAT_INTERVAL_MS);
    let session = settings.get(keys::SESSION_TIMEOUT_MS);
    let conflict = if !is_classic && !classic_only.is_empty() {
        format!(
            "{} cannot be set with group.protocol=consumer, under which the broker decides",
            classic_only.join(", ")
        )
    } else if is_classic && settings.get(keys::GROUP_REMOTE_ASSIGNOR).is_some() {
        "group.remote.assignor needs group.protocol=consumer".into()
    } else if heartbeat >= session && settings.is_set(keys::HEARTBEAT_INTERVAL_MS) {
        let (heartbeat, session) = (heartbeat.as_millis(), session.as_millis());
        format!(
            "heartbeat.interval.ms ({heartbeat}) must be lower than session.timeout.ms ({session})"
        )
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::Config, conflict))
}
