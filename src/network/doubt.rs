//! Which error codes prove that a write took no effect, and which leave it in doubt. This decides
//! `Error::may_have_been_written` for commits and admin changes.

use std::fmt;

use crate::error::{Error, ErrorCode, Result};

impl ErrorCode {
    /// As [`check`](Self::check), for the answer to a request that changes something.
    pub(crate) fn check_change(self, action: impl fmt::Display) -> Result<()> {
        self.check(action).map_err(Error::of_change)
    }

    /// Whether a broker can give this code after making the change. Controllers, coordinators and
    /// leaders write first and then wait for their replicas, and a failure in that wait comes back
    /// as a retriable or unknown code.
    fn may_follow_effect(self) -> bool {
        match self {
            Self::UNKNOWN_TOPIC_OR_PARTITION
            | Self::UNKNOWN_TOPIC_ID
            | Self::THROTTLING_QUOTA_EXCEEDED
            | Self::CONCURRENT_TRANSACTIONS => false,
            Self::UNKNOWN_SERVER_ERROR
            | Self::BROKER_NOT_AVAILABLE
            | Self::GROUP_DELETION_FAILED => true,
            _ => self.is_retriable() || self.name().is_none(),
        }
    }
}

impl Error {
    /// Marks the refusal of a change as in doubt, if a broker can give its code after making the
    /// change.
    pub(crate) fn of_change(self) -> Self {
        let in_doubt = self.code().is_none_or(ErrorCode::may_follow_effect);
        self.maybe_written(in_doubt)
    }
}
