//! The choices that the application makes about order, failures and handovers.

/// Which records must not overtake each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// Those of one partition.
    Partition,
    /// Those with the same key in one partition. Records without a key keep no order.
    Key,
    /// None.
    Unordered,
}

/// What a handler's error means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// The same record may succeed if it is tried again. That uses up one of its retries.
    Retry,
    /// The record can never succeed. It goes to [`OnFailure`] at once, past all retries and retry
    /// topics.
    BadRecord,
    /// Something that every record needs, such as a database, is down. All work stops, one call at
    /// a time probes for its return, and no retry is used up.
    Outage,
}

/// What becomes of a record whose retries are used up.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnFailure {
    /// The processor drains, commits up to that record, and returns the error.
    Stop,
    /// The error is logged, and the record counts as done.
    Skip,
    /// It is written to this topic, with its origin and the error in headers, and only then counts
    /// as done. If it cannot be written, the processor stops.
    DeadLetter(String),
}

impl OnFailure {
    pub(super) fn dead_letter_topic(&self) -> Option<&str> {
        match self {
            Self::DeadLetter(topic) => Some(topic),
            Self::Stop | Self::Skip => None,
        }
    }
}

/// What a handover or a shutdown waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Drain {
    /// Every record up to the newest that has started, so that the offset alone says what is done.
    /// Behind a hot key that can be many.
    UpToNewestStarted,
    /// Only the calls that are running. The commit notes what is done past its offset. A next owner
    /// that cannot read the note, such as Java's client or ottla 0.1, repeats those records.
    RunningCalls,
}
