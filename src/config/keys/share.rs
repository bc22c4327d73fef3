//! Settings of the share consumer, beside those that it takes from the consumer.

use std::time::Duration;

use crate::config::format::*;

keys! {
    SHARE_ACKNOWLEDGEMENT_MODE: &'static str = "share.acknowledgement.mode", Choice(&["implicit", "explicit"]), "implicit",
        "Whether the next poll accepts the records of the last, or each record has an ack of its own.";
    SHARE_ACQUIRE_MODE: &'static str = "share.acquire.mode", Choice(&["batch_optimized", "record_limit"]), "batch_optimized",
        "Whether whole batches are acquired, also ahead of the next poll, or at most `max.poll.records` records for a poll that is waiting (Kafka 4.2 and later).";
    SHARE_RENEW_MAX_MS: Duration = "share.renew.max.ms", TIME, "300000",
        "For how long after acquiring a record the consumer renews its lock (Kafka 4.2 and later). With 0 only the application renews.";
}
