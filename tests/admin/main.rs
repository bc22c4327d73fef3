//! The admin client, lag, the offsets topic, the metrics export, and the `ottla` command that is built on them.

mod offsets_topic;
mod topics;
