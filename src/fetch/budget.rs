//! `fetch.buffer.bytes`: one limit on the replies that are on their way and those not yet read.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

/// One reply for the application to work through, and one behind it.
const REPLIES_PER_BROKER: usize = 2;

/// Each part of a reply holds this, since any one part keeps the reply's whole buffer alive. The
/// reply counts against the budget until the last is dropped.
#[derive(Clone, Default)]
pub(crate) struct ReplyLease(Arc<()>);

impl ReplyLease {
    /// Returns whether this was the last holder, which only one of two threads is told.
    pub(super) fn release(self) -> bool {
        Arc::into_inner(self.0).is_some()
    }
}

pub(crate) struct FetchBudget {
    limit: usize,
    /// `fetch.min.bytes` and `fetch.max.bytes`, between which `request_bytes` lies.
    min_request_bytes: usize,
    max_request_bytes: usize,
    request_bytes: usize,
    brokers: BTreeMap<i32, BrokerUsage>,
}

#[derive(Default)]
struct BrokerUsage {
    /// Set aside for the reply that is on its way.
    reserved: usize,
    /// The replies that have come, with their sizes.
    replies: Vec<(Weak<()>, usize)>,
    last_reply_bytes: usize,
}

impl FetchBudget {
    pub(crate) fn new(limit: usize, min_request_bytes: usize, max_request_bytes: usize) -> Self {
        Self {
            limit,
            min_request_bytes,
            max_request_bytes,
            request_bytes: 0,
            brokers: BTreeMap::new(),
        }
    }

    /// Half of the budget is for the replies being read and half for those behind them, but no
    /// reply gets more than a quarter.
    pub(crate) fn share_between(&mut self, brokers: usize) {
        let share = self.limit / (REPLIES_PER_BROKER * brokers.max(2));
        self.request_bytes = share
            .min(self.max_request_bytes)
            .max(self.min_request_bytes);
    }

    /// The `max_bytes` of each request.
    pub(crate) fn request_bytes(&self) -> usize {
        self.request_bytes
    }

    pub(crate) fn has_room(&self, node: i32, is_silent: impl Fn(i32) -> bool) -> bool {
        let mut in_use = 0;
        let mut has_unread_reply = false;
        for (&other, usage) in &self.brokers {
            in_use += usage.unread_replies().sum::<usize>();
            // A broker that fell silent after a large batch must not keep the room of another.
            in_use += if is_silent(other) {
                usage.reserved.min(self.request_bytes)
            } else {
                usage.reserved
            };
            if usage.unread_replies().next().is_some() {
                has_unread_reply = true;
            }
        }
        // A batch larger than the whole budget must still get through, though only one at a time.
        let fits = in_use + self.expected_bytes(node) <= self.limit
            || (!has_unread_reply && in_use < self.limit);
        let unread = self
            .brokers
            .get(&node)
            .map_or(0, |usage| usage.unread_replies().count());
        fits && unread < REPLIES_PER_BROKER
    }

    /// A broker passes `max_bytes` for a large first batch (KIP-74), and its last reply shows
    /// whether it has those.
    fn expected_bytes(&self, node: i32) -> usize {
        let last_reply_bytes = self
            .brokers
            .get(&node)
            .map_or(0, |usage| usage.last_reply_bytes);
        self.request_bytes.max(last_reply_bytes)
    }

    pub(crate) fn reserve(&mut self, node: i32) {
        self.usage(node).reserved = self.expected_bytes(node);
    }

    pub(crate) fn release_reservation(&mut self, node: i32) {
        self.usage(node).reserved = 0;
    }

    pub(crate) fn add_reply(&mut self, node: i32, lease: &ReplyLease, bytes: usize) {
        let usage = self.usage(node);
        usage.replies.retain(|(lease, _)| lease.strong_count() > 0);
        usage.replies.push((Arc::downgrade(&lease.0), bytes));
        usage.last_reply_bytes = bytes;
    }

    /// A failing broker sends no large batch, and must not keep room for one.
    pub(crate) fn forget_reply_size(&mut self, node: i32) {
        self.usage(node).last_reply_bytes = 0;
    }

    pub(crate) fn bytes_in_use(&self) -> usize {
        let bytes = |usage: &BrokerUsage| usage.reserved + usage.unread_replies().sum::<usize>();
        self.brokers.values().map(bytes).sum()
    }

    fn usage(&mut self, node: i32) -> &mut BrokerUsage {
        self.brokers.entry(node).or_default()
    }
}

impl BrokerUsage {
    fn unread_replies(&self) -> impl Iterator<Item = usize> {
        let alive = self
            .replies
            .iter()
            .filter(|(lease, _)| lease.strong_count() > 0);
        alive.map(|&(_, bytes)| bytes)
    }
}
