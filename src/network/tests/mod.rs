//! The network client against the embedded cluster.
