//! The consumer's settings, read once and checked against each other.

use std::time::Duration;

use crate::{
    config::{Settings, keys},
    error::{Error, ErrorKind, Result},
    types::{Backoff, IsolationLevel, OffsetReset},
};

pub(super) struct Options {
    pub(super) group_id: Option<String>,
    pub(super) instance_id: Option<String>,
    pub(super) is_classic: bool,
    pub(super) remote_assignor: Option<String>,
    pub(super) rack: Option<String>,
    pub(super) session_timeout: Duration,
    pub(super) heartbeat_interval: Duration,
    pub(super) max_poll_interval: Duration,
    rebalance_timeout: Duration,
    pub(super) acks: bool,
    /// Zero without acks.
    pub(super) drain_timeout: Duration,
    pub(super) exclude_internal: bool,

    pub(super) auto_commit: bool,
    pub(super) auto_commit_interval: Duration,
    pub(super) offset_reset: OffsetReset,
    pub(super) new_partitions_from_start: bool,
    /// Whether a start that came from the reset policy must be committed before its partition delivers.
    pub(super) commits_starts: bool,

    pub(super) max_poll_records: usize,
    pub(super) isolation: IsolationLevel,
    pub(super) fetch_min_bytes: usize,
    pub(super) fetch_max_bytes: usize,
    pub(super) fetch_max_wait: Duration,
    pub(super) max_partition_fetch_bytes: usize,
    pub(super) fetch_buffer_bytes: usize,
    pub(super) max_decompressed_bytes: usize,
    pub(super) check_crcs: bool,
    /// How long a recommended replica is used before the leader is asked again.
    pub(super) follower_lease: Duration,

    pub(super) api_timeout: Duration,
    pub(super) retry_backoff: Backoff,
}

impl Options {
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
        let rebalance_timeout =
            Some(settings.get(keys::REBALANCE_TIMEOUT_MS)).filter(|timeout| !timeout.is_zero());
        let committed_only = settings.get(keys::ISOLATION_LEVEL) == "read_committed";
        // With a zero pause, a broker that fails at once would be asked in a tight loop.
        let first_pause = settings
            .get(keys::RETRY_BACKOFF_MS)
            .max(Duration::from_millis(1));
        Ok(Self {
            auto_commit: group_id.is_some() && (acks || settings.get(keys::ENABLE_AUTO_COMMIT)),
            group_id,
            instance_id: settings.get(keys::GROUP_INSTANCE_ID),
            is_classic,
            remote_assignor: settings.get(keys::GROUP_REMOTE_ASSIGNOR),
            rack: settings.get(keys::CLIENT_RACK),
            session_timeout: settings.get(keys::SESSION_TIMEOUT_MS),
            heartbeat_interval: settings.get(keys::HEARTBEAT_INTERVAL_MS),
            max_poll_interval,
            rebalance_timeout: rebalance_timeout.unwrap_or(max_poll_interval + drain_timeout),
            acks,
            drain_timeout,
            exclude_internal: settings.get(keys::EXCLUDE_INTERNAL_TOPICS),
            auto_commit_interval: settings.get(keys::AUTO_COMMIT_INTERVAL_MS),
            offset_reset: settings.get(keys::AUTO_OFFSET_RESET),
            new_partitions_from_start: settings.get(keys::NEW_PARTITIONS_FROM_BEGINNING),
            commits_starts,
            max_poll_records: settings.get(keys::MAX_POLL_RECORDS),
            isolation: if committed_only {
                IsolationLevel::ReadCommitted
            } else {
                IsolationLevel::ReadUncommitted
            },
            fetch_min_bytes: settings.get(keys::FETCH_MIN_BYTES),
            // The other half is for the reply's own fields, and for a first batch that passes the limit.
            fetch_max_bytes: settings
                .get(keys::FETCH_MAX_BYTES)
                .min(settings.get(keys::RECEIVE_MESSAGE_MAX_BYTES) / 2),
            fetch_max_wait: settings.get(keys::FETCH_MAX_WAIT_MS),
            max_partition_fetch_bytes: settings.get(keys::MAX_PARTITION_FETCH_BYTES),
            fetch_buffer_bytes: settings.get(keys::FETCH_BUFFER_BYTES),
            max_decompressed_bytes: settings.get(keys::MAX_DECOMPRESSED_BATCH_BYTES),
            check_crcs: settings.get(keys::CHECK_CRCS),
            follower_lease: settings
                .get(keys::METADATA_MAX_AGE_MS)
                .max(Duration::from_secs(1)),
            api_timeout: settings.get(keys::DEFAULT_API_TIMEOUT_MS),
            retry_backoff: Backoff {
                first: first_pause,
                ceiling: settings.get(keys::RETRY_BACKOFF_MAX_MS),
            },
        })
    }

    /// The group's id, which `call` cannot do without.
    pub(super) fn group(&self, call: &str) -> Result<&str> {
        let missing = || {
            Error::new(
                ErrorKind::InvalidUse,
                format_args!("{call} needs a group: set group.id"),
            )
        };
        self.group_id.as_deref().ok_or_else(missing)
    }

    pub(super) fn rebalance_timeout_ms(&self) -> i32 {
        self.rebalance_timeout
            .as_millis()
            .try_into()
            .unwrap_or(i32::MAX)
    }
}

fn check_protocol(settings: &Settings, is_classic: bool) -> Result<()> {
    let classic_only = [
        (
            keys::SESSION_TIMEOUT_MS.name(),
            settings.is_set(keys::SESSION_TIMEOUT_MS),
        ),
        (
            keys::HEARTBEAT_INTERVAL_MS.name(),
            settings.is_set(keys::HEARTBEAT_INTERVAL_MS),
        ),
        (
            keys::PARTITION_ASSIGNMENT_STRATEGY.name(),
            settings.is_set(keys::PARTITION_ASSIGNMENT_STRATEGY),
        ),
    ];
    let refused: Vec<_> = classic_only
        .into_iter()
        .filter_map(|(name, is_set)| is_set.then_some(name))
        .collect();
    let (heartbeat, session) = (
        settings.get(keys::HEARTBEAT_INTERVAL_MS),
        settings.get(keys::SESSION_TIMEOUT_MS),
    );
    let conflict = if !is_classic && !refused.is_empty() {
        format!(
            "{} cannot be set with group.protocol=consumer, under which the broker decides",
            refused.join(", ")
        )
    } else if is_classic && settings.get(keys::GROUP_REMOTE_ASSIGNOR).is_some() {
        "group.remote.assignor needs group.protocol=consumer".into()
    } else if heartbeat >= session {
        let (heartbeat, session) = (heartbeat.as_millis(), session.as_millis());
        format!(
            "heartbeat.interval.ms ({heartbeat}) must be lower than session.timeout.ms ({session})"
        )
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::Config, conflict))
}
