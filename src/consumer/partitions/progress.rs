//! How far the application has finished in a partition, and how much of that the group has stored.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    consumer::{
        acks::{AckLedger, FinishedOffsets},
        signals::PollLoop,
    },
    fetch::FetchPosition,
    types::OffsetAndMetadata,
};

/// An unchanged offset is committed again this often, because a broker expires the offsets of a
/// group without members (KIP-211).
const RENEW_COMMIT_AFTER: Duration = Duration::from_secs(3600);

pub(crate) struct ReadProgress {
    /// The loop that reads this partition.
    poll_loop: Arc<PollLoop>,
    /// The number of the poll that last handed out records, and the position before that poll.
    last_delivery: Option<(u64, FetchPosition)>,
    /// The timestamp of the first record of that poll, without acks.
    delivery_timestamp: Option<i64>,
    /// No record that is still to come is much older than this time.
    time_reached: Option<i64>,
    /// Present with acks on.
    ledger: Option<Arc<AckLedger>>,
}

#[derive(Default)]
pub(crate) struct CommitState {
    /// The offset of the last commit that was asked for since the position last jumped.
    requested: Option<i64>,
    /// What the broker is known to hold, and since when. After a truncation the same offset comes
    /// with another leader epoch.
    stored: Option<(FetchPosition, Instant)>,
    /// The metadata that was last known to be stored.
    stored_metadata: String,
}

impl ReadProgress {
    pub(super) fn new(poll_loop: Arc<PollLoop>, ledger: Option<Arc<AckLedger>>) -> Self {
        Self {
            poll_loop,
            last_delivery: None,
            delivery_timestamp: None,
            time_reached: None,
            ledger,
        }
    }

    pub(crate) fn poll_loop(&self) -> &Arc<PollLoop> {
        &self.poll_loop
    }

    pub(crate) fn ledger(&self) -> Option<&Arc<AckLedger>> {
        self.ledger.as_ref()
    }

    /// The present poll hands out records from `start` on.
    pub(crate) fn note_delivery(&mut self, start: FetchPosition, timestamp: Option<i64>) {
        let poll = self.poll_loop.poll_number();
        if self
            .last_delivery
            .is_none_or(|(earlier, _)| earlier != poll)
        {
            self.last_delivery = Some((poll, start));
            self.delivery_timestamp = timestamp;
        }
        self.note_time_reached(timestamp);
    }

    pub(super) fn note_time_reached(&mut self, time: Option<i64>) {
        if time.is_some() {
            self.time_reached = time;
        }
    }

    pub(super) fn time_reached(&self) -> Option<i64> {
        self.time_reached
    }

    pub(super) fn forget_times(&mut self) {
        self.delivery_timestamp = None;
        self.time_reached = None;
    }

    pub(super) fn first_unfinished_timestamp(&self) -> Option<i64> {
        match &self.ledger {
            Some(ledger) => ledger.first_unfinished_timestamp(),
            None => self.first_unfinished().and(self.delivery_timestamp),
        }
    }

    pub(super) fn has_delivered(&self) -> bool {
        self.last_delivery.is_some()
    }

    /// The first open ack. Without acks, the records of a poll are unfinished until the next poll.
    pub(super) fn first_unfinished(&self) -> Option<FetchPosition> {
        if let Some(ledger) = &self.ledger {
            return ledger.first_unfinished();
        }
        let (poll, start) = self.last_delivery?;
        (poll == self.poll_loop.poll_number()).then_some(start)
    }
}

impl Drop for ReadProgress {
    fn drop(&mut self) {
        if let Some(ledger) = &self.ledger {
            ledger.retire();
        }
    }
}

impl CommitState {
    /// A commit of positions never goes back behind an offset that the application has chosen.
    /// `note` is `None` for a consumer that writes no notes.
    pub(super) fn needs_commit(
        &self,
        finished: FetchPosition,
        note: Option<&str>,
        now: Instant,
    ) -> bool {
        let is_stored = self
            .stored
            .is_some_and(|(stored, since)| stored == finished && now < since + RENEW_COMMIT_AFTER)
            && note.is_none_or(|note| note == self.stored_note());
        !is_stored && self.requested <= Some(finished.offset)
    }

    pub(crate) fn requested(&self) -> Option<i64> {
        self.requested
    }

    pub(crate) fn note_requested(&mut self, offset: i64) {
        self.requested = Some(offset);
        self.stored = None;
    }

    /// Lets the next commit of positions be lower than the last that was asked for.
    pub(crate) fn allow_lower(&mut self) {
        self.requested = None;
    }

    pub(crate) fn stored_offset(&self) -> Option<i64> {
        self.stored.map(|(stored, _)| stored.offset)
    }

    pub(crate) fn note_stored(&mut self, offset: &OffsetAndMetadata, now: Instant) {
        self.stored = Some((offset.into(), now));
        self.stored_metadata.clone_from(&offset.metadata);
    }

    pub(crate) fn stored_metadata(&self) -> &str {
        &self.stored_metadata
    }

    /// Empty if the metadata is somebody else's.
    fn stored_note(&self) -> &str {
        if FinishedOffsets::is_note(&self.stored_metadata) {
            &self.stored_metadata
        } else {
            ""
        }
    }

    pub(crate) fn forget_stored(&mut self) {
        self.stored = None;
    }
}
