//! Finds the partitions whose end no fetch will ever reach. It runs only where ends are reported.
//!
//! The cleaner may remove a log's last batches and keep its end offset. A fetch from the gap is then
//! answered with no records and an end further on, as is one that only lacked room in the reply.
//! And after an unclean election a log may end before the offset at which a read was to stop.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use futures_util::future::join_all;

use super::{driver::LAST_FETCH_VERSION_WITH_NAMES, shared::SharedConsumer, state::ShortOfEnd};
use crate::{
    error::ErrorCode,
    log,
    network::{EARLIEST_LOCAL, LATEST, Lane, Metadata, SendOptions},
    protocol::messages::{
        FetchRequest,
        fetch_request::{FetchPartition, FetchTopic},
    },
    runtime,
    types::{IsolationLevel, TopicPartition, by_topic},
};

/// A partition is asked about once it has stood still for this long.
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// A leader that is silent must not hold up the next round for the others.
const ROUND_TIMEOUT: Duration = Duration::from_secs(10);

/// The cleaner may take the batch that a partition was found to be waiting for.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(30);

const PROBE_WAIT: Duration = Duration::from_millis(500);

type StandingPartitions = BTreeMap<TopicPartition, ShortOfEnd>;

pub(super) async fn watch(shared: &SharedConsumer) -> Infallible {
    if !shared.options.watches_ends {
        return std::future::pending().await;
    }
    let mut former = StandingPartitions::new();
    // These have a batch at their place, and only wait for their turn.
    let mut waiting = StandingPartitions::new();
    let mut waiting_until = runtime::now();
    loop {
        runtime::sleep(LOOK_EVERY).await;
        if runtime::now() >= waiting_until {
            waiting.clear();
            waiting_until = runtime::deadline_after(ASK_AGAIN_AFTER);
        }
        let present = shared.with(|state| state.short_of_end());
        waiting.retain(|name, place| present.get(name) == Some(place));
        let mut by_leader = BTreeMap::<i32, StandingPartitions>::new();
        for (name, place) in &present {
            if former.get(name) == Some(place) && !waiting.contains_key(name) {
                let standing = by_leader.entry(place.leader).or_default();
                standing.insert(name.clone(), *place);
            }
        }
        former = present;

        let metadata = &*shared.network.metadata();
        let deadline = runtime::deadline_after(ROUND_TIMEOUT);
        let rounds = by_leader.into_iter().map(|(leader, standing)| {
            runtime::timeout_at(deadline, async move {
                let (before_end, at_end) = standing
                    .into_iter()
                    .partition(|(_, place)| place.has_more_in_log);
                lower_stops(shared, leader, metadata, at_end).await;
                skip_empty_tails(shared, leader, metadata, before_end).await
            })
        });
        waiting.extend(join_all(rounds).await.into_iter().flatten().flatten());
    }
}

/// The end in a fetch's reply proves no loss, since a follower's or a new leader's may lag. That of
/// ListOffsets never goes back (KIP-207).
async fn lower_stops(
    shared: &SharedConsumer,
    leader: i32,
    metadata: &Metadata,
    standing: StandingPartitions,
) {
    if standing.is_empty() {
        return;
    }
    let times = standing.into_keys().map(|name| (name, LATEST)).collect();
    let (network, isolation) = (&shared.network, shared.options.isolation);
    for (name, log_end) in network
        .list_offsets_at(leader, metadata, &times, isolation)
        .await
    {
        if let Ok(Some(log_end)) = log_end {
            shared.with(|state| state.lower_stop(&name, log_end));
        }
    }
}

/// A broker gives the first partition that has a batch at least that batch (KIP-74), so those before
/// it in one fetch have none. Returns that partition. A failure proves nothing, and is not reported:
/// if it lasts, the fetcher meets it too.
async fn skip_empty_tails(
    shared: &SharedConsumer,
    leader: i32,
    metadata: &Metadata,
    standing: StandingPartitions,
) -> Option<(TopicPartition, ShortOfEnd)> {
    if standing.is_empty() {
        return None;
    }
    let (network, isolation) = (&shared.network, shared.options.isolation);
    let send = SendOptions {
        broker_wait: PROBE_WAIT,
        ..SendOptions::versions(0..=LAST_FETCH_VERSION_WITH_NAMES)
    };
    let request = probe(shared, metadata, &standing);
    let connection = network.connection(leader, Lane::Control);
    let reply = connection.call(&request, send).await.ok()?;
    let mut answers = BTreeMap::new();
    for topic in reply.responses {
        for data in topic.partitions {
            answers.insert(
                TopicPartition::new(&*topic.topic, data.partition_index),
                data,
            );
        }
    }

    let mut empty = Vec::new();
    let mut with_batch = None;
    for (name, place) in standing {
        let data = answers.get(&name)?;
        if data.records.as_ref().is_some_and(|log| !log.is_empty()) {
            with_batch = Some((name, place));
            break;
        }
        let log_end = match isolation {
            IsolationLevel::ReadCommitted => data.last_stable_offset,
            IsolationLevel::ReadUncommitted => data.high_watermark,
        };
        if data.error_code == ErrorCode::NONE
            && data.preferred_read_replica < 0
            && log_end > place.offset
        {
            empty.push((name, place, log_end));
        }
    }
    if empty.is_empty() {
        return with_batch;
    }

    // A read from tiered storage that takes too long is answered with nothing too, and takes the
    // first batch's place (KIP-405). A broker that has none takes this for a time before all records.
    let times = empty
        .iter()
        .map(|(name, ..)| (name.clone(), EARLIEST_LOCAL));
    let local_starts = network
        .list_offsets_at(leader, metadata, &times.collect(), isolation)
        .await;
    for (name, place, log_end) in empty {
        let local_start = local_starts.get(&name)?.as_ref().ok()?;
        if local_start.is_some_and(|start| start.offset > place.offset) {
            return Some((name, place));
        }
        log::debug!(partition = %name, from = place.offset, to = log_end, "the log's tail is empty");
        shared.with(|state| state.skip_empty_tail(&name, place, log_end));
    }
    with_batch
}

/// A fetch outside any session, which a broker reads in the order given.
fn probe(
    shared: &SharedConsumer,
    metadata: &Metadata,
    standing: &StandingPartitions,
) -> FetchRequest {
    let options = &shared.options;
    let max_bytes = options
        .max_partition_fetch_bytes
        .min(options.fetch_max_bytes)
        .max(1) as i32;
    let rows = standing.iter().map(|(name, place)| {
        let leader_epoch = metadata.partition(name).and_then(|info| info.leader_epoch);
        let row = FetchPartition {
            partition: name.partition,
            current_leader_epoch: leader_epoch.unwrap_or(-1),
            fetch_offset: place.offset,
            partition_max_bytes: max_bytes,
            ..Default::default()
        };
        (name, row)
    });
    let topics = by_topic(rows)
        .into_iter()
        .map(|(topic, partitions)| FetchTopic {
            topic: topic.into(),
            partitions,
            ..Default::default()
        });
    FetchRequest {
        max_wait_ms: PROBE_WAIT.as_millis() as i32,
        min_bytes: 1,
        max_bytes,
        isolation_level: options.isolation as i8,
        topics: topics.collect(),
        ..Default::default()
    }
}
