//! Keeps the lag true for partitions that are not being fetched.
//!
//! The end of a log comes with each fetch. A consumer that is paused, or whose handler is stuck,
//! has full buffers and fetches nothing, so its lag would stand still just when it matters.

use std::{convert::Infallible, time::Duration};

use futures_util::future::join_all;

use super::shared::SharedConsumer;
use crate::runtime;

const REFRESH_EVERY: Duration = Duration::from_secs(5);

pub(super) async fn refresh_end_offsets(shared: &SharedConsumer) -> Infallible {
    let network = &shared.network;
    loop {
        runtime::sleep(REFRESH_EVERY).await;
        let metadata = &*network.metadata();
        let wall_clock_ms = network.runtime().wall_clock_ms();
        let by_leader = shared.with(|state| state.take_stale_end_offsets(wall_clock_ms));
        let lookups = by_leader.into_iter().map(|(leader, stale)| async move {
            let isolation = shared.options.isolation;
            let ends = network
                .list_offsets_at(leader, metadata, &stale.times, isolation)
                .await;
            // No fetch will find out that the leader has moved.
            if ends.values().any(Result::is_err) {
                network.refresh_metadata();
            }
            shared.with(|state| state.note_end_offsets(&stale, ends, wall_clock_ms));
        });
        // A leader that is silent must not hold up the next round for the others.
        runtime::timeout_at(runtime::deadline_after(REFRESH_EVERY), join_all(lookups)).await;
    }
}
