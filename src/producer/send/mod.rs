//! The way of a record into the accumulator.

pub(super) mod blocked;
