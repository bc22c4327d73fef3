//! The settings that membership depends on.

use std::time::Duration;

pub(crate) struct GroupConfig {
    /// Empty for a consumer without a group, which never joins.
    pub(crate) group_id: String,
    /// Makes the member static (KIP-345).
    pub(crate) instance_id: Option<String>,
    pub(crate) rack: Option<String>,
    pub(crate) rebalance_timeout: Duration,
    /// For the classic protocol. Under KIP-848 the broker chooses both.
    pub(crate) session_timeout: Duration,
    pub(crate) heartbeat_interval: Duration,
    /// For KIP-848.
    pub(crate) remote_assignor: Option<String>,
}

impl GroupConfig {
    pub(super) fn rebalance_timeout_ms(&self) -> i32 {
        self.rebalance_timeout
            .as_millis()
            .try_into()
            .unwrap_or(i32::MAX)
    }
}
