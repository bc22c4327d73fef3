//! Who may take how much of `buffer.memory`.
//!
//! Three quarters go to whoever comes first. The rest is kept for partitions that move, so that a
//! deleted topic or a dead leader cannot hold up the others. A partition draws on this reserve only
//! while it holds no more than would stay free, which protects the reserve before the partition is
//! known to have stalled.

pub(in crate::producer) struct BufferBudget {
    pub(in crate::producer) used: usize,
    pub(super) limit: usize,
    /// Sends in line for room. Others may not pass them, or a large record could wait for ever.
    pub(in crate::producer) waiting: usize,
    /// The first in line waits for its own partition to drain, and not for room. Partitions that
    /// hold nothing may pass.
    is_line_passable: bool,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(in crate::producer) enum BufferPressure {
    Low,
    /// Over half of the budget is in use.
    High,
    /// A send waits for room, so nothing may linger.
    Full,
}

/// The partition that asks for room.
#[derive(Clone, Copy)]
pub(super) struct RoomRequest {
    /// The memory of its sealed batches.
    pub(super) held: usize,
    pub(super) is_stalled: bool,
    pub(super) is_first_in_line: bool,
}

impl BufferBudget {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            used: 0,
            limit,
            waiting: 0,
            is_line_passable: false,
        }
    }

    pub(in crate::producer) fn pressure(&self) -> BufferPressure {
        match self.waiting {
            0 if self.used <= self.limit / 2 => BufferPressure::Low,
            0 => BufferPressure::High,
            _ => BufferPressure::Full,
        }
    }

    /// Whether a stalled partition would be refused `bytes`.
    pub(super) fn needs_reserve(&self, bytes: usize) -> bool {
        self.used + bytes > self.limit - self.limit / 4
    }

    /// Charges `bytes` to the budget if the request may have them now.
    pub(super) fn try_reserve(&mut self, bytes: usize, request: RoomRequest) -> bool {
        let may_pass = self.is_line_passable && request.held == 0 && !request.is_stalled;
        if self.waiting > 0 && !request.is_first_in_line && !may_pass {
            return false;
        }
        let left = self.limit.checked_sub(self.used + bytes);
        let has_had_its_share = request.is_stalled || request.held > left.unwrap_or(0);
        // An empty buffer takes any record that fits, as the limits on a record's size promise.
        let is_held_back = self.used > 0 && self.needs_reserve(bytes) && has_had_its_share;
        if request.is_first_in_line {
            self.is_line_passable = is_held_back;
        }
        if left.is_none() || is_held_back {
            return false;
        }
        self.used += bytes;
        true
    }
}
