//! Asks where a table's topic ends. Once the table has read that far, it holds all that was written
//! before it asked.

use std::{
    collections::{BTreeMap, VecDeque},
    mem, slice,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{Stream, stream};

use super::state::SharedTable;
use crate::{
    consumer::{Consumer, LogPosition},
    error::{Error, ErrorKind, Result},
    network::{LATEST, LeaderRouting, NetworkClient, TopicMetadata, no_log_end},
    runtime,
    types::{IsolationLevel, TopicPartition},
};

/// Under a backlog the newest check takes the place of the one before it.
const MOST_OPEN_CHECKS: usize = 8;

pub(super) struct EndCheck {
    pub(super) number: u64,
    pub(super) began: Instant,
    /// The high watermarks that the table has not reached. The last stable offset would not do: a
    /// record behind an open transaction may be committed, and its writer waiting for it.
    ends: BTreeMap<TopicPartition, LogPosition>,
}

/// The checks that the table has not passed, oldest first.
#[derive(Default)]
pub(super) struct OpenChecks {
    checks: VecDeque<EndCheck>,
    /// At the last look, the sum of the positions that the oldest was waiting for.
    offsets_read: u64,
}

/// A check at once, after each `interval`, and whenever a caller waits for one.
pub(super) fn answers<K, V>(
    network: NetworkClient,
    table: Arc<SharedTable<K, V>>,
    interval: Duration,
) -> impl Stream<Item = Result<EndCheck>> {
    stream::unfold((0, 0), move |(last_answered, failures)| {
        let (network, table) = (network.clone(), table.clone());
        async move {
            if failures > 0 {
                runtime::sleep(network.retry_wait(failures - 1)).await;
            }
            let wanted = table.check_wanted_after(last_answered);
            runtime::timeout_at(runtime::deadline_after(interval), wanted).await;
            let (number, began) = (table.begin_check(), runtime::now());
            let ends =
                runtime::timeout_at(network.api_deadline(), find_ends(&network, &table.topic));
            let ends = ends.await.unwrap_or_else(|| {
                Err(Error::new(
                    ErrorKind::Timeout,
                    "the cluster has not said where the topic ends",
                ))
            });
            Some(match ends {
                Ok(ends) => (
                    Ok(EndCheck {
                        number,
                        began,
                        ends,
                    }),
                    (number, 0),
                ),
                Err(error) => (Err(error), (last_answered, failures.saturating_add(1))),
            })
        }
    })
}

async fn find_ends(
    network: &NetworkClient,
    topic: &Arc<str>,
) -> Result<BTreeMap<TopicPartition, LogPosition>> {
    // A refresh of the consumer's own metadata would wait for a backoff.
    let metadata = Arc::new(network.look_up_topics(Some(slice::from_ref(topic))).await?);
    let found = metadata.topic(topic).cloned().unwrap_or_default();
    found
        .error
        .check(format_args!("cannot read topic {topic:?}"))?;
    let is_known =
        |known: &TopicMetadata| known.id == found.id && known.partitions == found.partitions;
    if !network.metadata().topic(topic).is_some_and(is_known) {
        network.refresh_metadata();
    }

    let names = (0..found.partitions.len()).map(|it| TopicPartition::new(topic.clone(), it as i32));
    let times = names.map(|name| (name, LATEST)).collect();
    let (routing, deadline) = (LeaderRouting::fail_fast(metadata), network.api_deadline());
    let listed =
        network.list_offsets_via(&routing, &times, IsolationLevel::ReadUncommitted, deadline);
    let mut ends = BTreeMap::new();
    for (name, end) in listed.await {
        let end = end?.ok_or_else(|| no_log_end(&name))?;
        let end = LogPosition {
            topic_id: found.id,
            leader_epoch: end.leader_epoch,
            offset: end.offset,
        };
        ends.insert(name, end);
    }
    Ok(ends)
}

impl OpenChecks {
    pub(super) fn push(&mut self, check: EndCheck) {
        if self.checks.len() == MOST_OPEN_CHECKS {
            self.checks.pop_back();
        }
        self.checks.push_back(check);
    }

    pub(super) fn newest_began(&self) -> Option<Instant> {
        self.checks.back().map(|check| check.began)
    }

    /// Holds the checks against the consumer's positions. Returns the newest that is passed, which
    /// stands for those before it, and whether the oldest has come any nearer.
    pub(super) fn advance(&mut self, consumer: &Consumer) -> (Option<EndCheck>, bool) {
        if self.checks.is_empty() {
            return (None, false);
        }
        let mut offsets_read = 0u64;
        for (index, check) in self.checks.iter_mut().enumerate() {
            check.ends.retain(|name, end| {
                let Some(position) = consumer.log_position(name) else {
                    return true;
                };
                if index == 0 {
                    offsets_read = offsets_read.wrapping_add(position.offset as u64);
                }
                // The cleaner may have removed a record before `end` for a newer one behind it.
                !position.has_reached(*end) || position.offset < consumer.gaps_filled_at(name)
            });
        }
        if let Some(newest) = self.checks.iter().rposition(|check| check.ends.is_empty()) {
            return (self.checks.drain(..=newest).next_back(), true);
        }
        (
            None,
            mem::replace(&mut self.offsets_read, offsets_read) != offsets_read,
        )
    }
}
