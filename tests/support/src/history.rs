//! The invariants that a history of sends and polls must keep.
