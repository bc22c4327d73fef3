//! The share consumer's settings, read once.

use std::{sync::Arc, time::Duration};

use crate::{
    config::{Settings, keys},
    error::{Error, ErrorKind, Result},
    fetch::Room,
    group::GroupConfig,
    log,
    types::Backoff,
};

pub(super) struct ShareOptions {
    pub(super) group: Arc<GroupConfig>,
    pub(super) member_id: String,
    pub(super) has_explicit_acks: bool,
    /// `share.acquire.mode=record_limit` (KIP-1206).
    pub(super) has_record_limit: bool,
    pub(super) renew_max: Duration,
    pub(super) max_poll_interval: Duration,
    pub(super) max_poll_records: usize,
    /// A poll ends with the record that reaches this many bytes.
    pub(super) max_poll_bytes: usize,
    /// With this much acquired and not yet acknowledged, nothing is fetched.
    pub(super) cap: Room,
    pub(super) fetch_min_bytes: usize,
    pub(super) fetch_max_bytes: usize,
    pub(super) fetch_max_wait: Duration,
    pub(super) fetch_buffer_bytes: usize,
    pub(super) exclude_internal_topics: bool,
    pub(super) retry_backoff: Backoff,
}

impl ShareOptions {
    pub(super) fn new(settings: &Settings, member_id: String) -> Result<Self> {
        let Some(group_id) = settings.get(keys::GROUP_ID) else {
            let cause = "a share consumer needs a group: set group.id";
            return Err(Error::new(ErrorKind::Config, cause));
        };
        settings
            .client()
            .during(|| warn_of_group_settings(settings));
        let fetch_buffer_bytes = settings.get(keys::FETCH_BUFFER_BYTES);
        Ok(Self {
            group: Arc::new(GroupConfig {
                group_id,
                instance_id: None,
                rack: settings.get(keys::CLIENT_RACK),
                rebalance_timeout: Duration::ZERO,
                session_timeout: Duration::ZERO,
                heartbeat_interval: Duration::ZERO,
                remote_assignor: None,
            }),
            member_id,
            has_explicit_acks: settings.get(keys::SHARE_ACKNOWLEDGEMENT_MODE) == "explicit",
            has_record_limit: settings.get(keys::SHARE_ACQUIRE_MODE) == "record_limit",
            renew_max: settings.get(keys::SHARE_RENEW_MAX_MS),
            max_poll_interval: settings.get(keys::MAX_POLL_INTERVAL_MS),
            max_poll_records: settings.get(keys::MAX_POLL_RECORDS),
            max_poll_bytes: (fetch_buffer_bytes / 4).max(1),
            cap: Room {
                records: settings.get(keys::ACK_MAX_UNFINISHED_RECORDS),
                bytes: settings.get(keys::ACK_MAX_UNFINISHED_BYTES),
            },
            fetch_min_bytes: settings.get(keys::FETCH_MIN_BYTES),
            // The other half is for a first batch that passes the limit (KIP-74).
            fetch_max_bytes: settings
                .get(keys::FETCH_MAX_BYTES)
                .min(settings.get(keys::RECEIVE_MESSAGE_MAX_BYTES) / 2),
            fetch_max_wait: settings.get(keys::FETCH_MAX_WAIT_MS),
            fetch_buffer_bytes,
            exclude_internal_topics: settings.get(keys::EXCLUDE_INTERNAL_TOPICS),
            retry_backoff: Backoff {
                // With no pause, a broker that fails at once would be asked in a tight loop.
                first: settings
                    .get(keys::RETRY_BACKOFF_MS)
                    .max(Duration::from_millis(1)),
                ceiling: settings.get(keys::RETRY_BACKOFF_MAX_MS),
            },
        })
    }
}

/// One `Config` may serve consumers of both kinds, so these are no errors.
fn warn_of_group_settings(settings: &Settings) {
    for (name, is_set) in [
        (
            keys::AUTO_OFFSET_RESET.name(),
            settings.is_set(keys::AUTO_OFFSET_RESET),
        ),
        (
            keys::ISOLATION_LEVEL.name(),
            settings.is_set(keys::ISOLATION_LEVEL),
        ),
    ] {
        if is_set {
            log::warn!(
                "{name} has no effect in a share group: the group's own setting share.{name} \
                 decides, which is kept by the brokers"
            );
        }
    }
}
