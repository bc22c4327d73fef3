//! Defaults that make way for a value that the user gave, so that no setting is refused for a key
//! that the user never wrote.

use std::{collections::BTreeMap, time::Duration};

use super::{
    Settings,
    keys::{self, ConfigKey},
};
use crate::types::Role;

/// Metadata and transactions share the request timeout, and must work under any delivery timeout.
const SHORTEST_MOVED_REQUEST_TIMEOUT: Duration = Duration::from_secs(1);

/// Kafka's advice is a heartbeat at least three times in a session.
const HEARTBEATS_IN_A_SESSION: u32 = 3;

type Moved = BTreeMap<&'static str, String>;

pub(super) fn moved(settings: &Settings, role: Role) -> Moved {
    let mut moved = Moved::new();
    match role {
        Role::Producer => fit_into_delivery_timeout(settings, &mut moved),
        Role::Consumer => fit_heartbeats_into_session(settings, &mut moved),
        Role::ShareConsumer | Role::Admin => {}
    }
    moved
}

fn fit_into_delivery_timeout(settings: &Settings, moved: &mut Moved) {
    let delivery = settings.get(keys::DELIVERY_TIMEOUT_MS);
    let request = settings.get(keys::REQUEST_TIMEOUT_MS);
    let mut linger = settings.get(keys::LINGER_MS);
    // Java caps the sum, so that every one of these times may be the longest.
    let needed = (linger + request).min(Duration::from_millis(i32::MAX as u64));
    if !settings.is_set(keys::DELIVERY_TIMEOUT_MS) || delivery >= needed {
        return;
    }
    if !settings.is_set(keys::LINGER_MS) {
        linger = match delivery.checked_sub(request) {
            Some(left) if settings.is_set(keys::REQUEST_TIMEOUT_MS) => left,
            _ => linger.min(delivery / 2),
        };
        set(moved, keys::LINGER_MS, linger);
    }
    if !settings.is_set(keys::REQUEST_TIMEOUT_MS) {
        let left = delivery.saturating_sub(linger);
        set(
            moved,
            keys::REQUEST_TIMEOUT_MS,
            left.max(SHORTEST_MOVED_REQUEST_TIMEOUT),
        );
    }
}

fn fit_heartbeats_into_session(settings: &Settings, moved: &mut Moved) {
    let heartbeat = settings.get(keys::HEARTBEAT_INTERVAL_MS);
    let session = settings.get(keys::SESSION_TIMEOUT_MS);
    if heartbeat < session {
        return;
    }
    if !settings.is_set(keys::HEARTBEAT_INTERVAL_MS) {
        let heartbeat = (session / HEARTBEATS_IN_A_SESSION).max(Duration::from_millis(1));
        set(moved, keys::HEARTBEAT_INTERVAL_MS, heartbeat);
    } else if !settings.is_set(keys::SESSION_TIMEOUT_MS) {
        set(
            moved,
            keys::SESSION_TIMEOUT_MS,
            heartbeat * HEARTBEATS_IN_A_SESSION,
        );
    }
}

fn set(moved: &mut Moved, key: ConfigKey<Duration>, time: Duration) {
    moved.insert(key.name(), time.as_millis().to_string());
}
