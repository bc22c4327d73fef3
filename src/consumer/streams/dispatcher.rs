//! The task that polls for the partitions' streams, and starts and ends them.

use std::{collections::BTreeMap, pin::pin, sync::Arc, time::Duration};

use tokio::sync::oneshot;

use super::queue::{StreamInbox, StreamQueue, settle};
use crate::{
    consumer::{Ack, Consumer, Records, shared::SharedConsumer},
    error::{Error, Recovery, Result},
    types::TopicPartition,
};

struct StreamDispatcher {
    shared: Arc<SharedConsumer>,
    inbox: Arc<StreamInbox>,
    queues: BTreeMap<TopicPartition, Arc<StreamQueue>>,
}

/// The result is that of closing the consumer.
pub(super) fn run(
    mut consumer: Consumer,
    inbox: Arc<StreamInbox>,
    closing: oneshot::Receiver<()>,
) -> impl Future<Output = Result<()>> {
    let shared = consumer.shared.clone();
    let mut dispatcher = StreamDispatcher {
        shared: shared.clone(),
        inbox,
        queues: BTreeMap::new(),
    };
    async move {
        dispatcher.poll_until(&mut consumer, closing).await;
        let mut closed = pin!(consumer.close());
        loop {
            let state_changed = shared.signals.state_changed.notified();
            dispatcher.follow_assignment();
            tokio::select! {
                biased;
                closed = &mut closed => return closed,
                () = state_changed => {}
            }
        }
    }
}

impl StreamDispatcher {
    /// Also ends at a fatal error.
    async fn poll_until(&mut self, consumer: &mut Consumer, mut closing: oneshot::Receiver<()>) {
        let (shared, inbox) = (self.shared.clone(), self.inbox.clone());
        let mut state_changed = pin!(shared.signals.state_changed.notified());
        self.follow_assignment();
        loop {
            tokio::select! {
                biased;
                _ = &mut closing => return,
                () = inbox.seek_requested.notified() => self.make_seeks(),
                () = &mut state_changed => {
                    state_changed.set(shared.signals.state_changed.notified());
                    self.follow_assignment();
                }
                polled = consumer.poll(Duration::MAX) => match polled {
                    Ok(records) => self.deal_out(records),
                    Err(error) if error.recovery() == Recovery::Fatal => return inbox.fail(error),
                    Err(error) => self.report(error),
                },
            }
        }
    }

    /// Gives each partition that delivers a queue, and ends all other queues.
    fn follow_assignment(&mut self) {
        let count = self.queues.len();
        self.queues.retain(|_, queue| {
            let is_revoked = queue.is_revoked();
            if is_revoked {
                queue.end();
            }
            !is_revoked
        });
        if self.queues.len() < count {
            self.inbox.forget_revoked();
        }
        let is_new = |name: &TopicPartition| !self.queues.contains_key(name);
        for (name, assignment, ledger) in self.shared.with(|state| state.active_ledgers(is_new)) {
            let queue = Arc::new(StreamQueue::new(name.clone(), assignment, ledger));
            self.inbox.add(queue.clone());
            self.queues.insert(name, queue);
        }
    }

    fn deal_out(&mut self, records: Records) {
        for (name, records) in records.into_partitions() {
            // A batch has no assignment if it only tells of the partition's end.
            let assignment = records.iter().next().map(|first| first.origin().assignment);
            match self.queue_of(&name) {
                Some(queue) if assignment.is_none_or(|it| it == queue.assignment) => {
                    queue.push(records)
                }
                _ => settle(records, Ack::release),
            }
        }
    }

    fn report(&mut self, error: Error) {
        let halted = error
            .partition()
            .filter(|name| self.shared.with(|state| state.is_halted(name)));
        match halted.and_then(|name| self.queue_of(name)) {
            Some(queue) => queue.fail(error),
            None => self.inbox.fail(error),
        }
    }

    /// A poll can be ahead of the driver's news of the assignment.
    fn queue_of(&mut self, name: &TopicPartition) -> Option<Arc<StreamQueue>> {
        if self.queues.get(name).is_none_or(|queue| queue.is_revoked()) {
            self.follow_assignment();
        }
        self.queues.get(name).cloned()
    }

    fn make_seeks(&self) {
        for (name, queue) in &self.queues {
            if let Some(to) = queue.requested_seek()
                && self
                    .shared
                    .with(|state| state.seek_in_assignment(name, queue.assignment, to))
            {
                queue.finish_seek(to);
            }
        }
    }
}

impl Drop for StreamDispatcher {
    fn drop(&mut self) {
        for queue in self.queues.values() {
            queue.end();
        }
        self.inbox.end();
    }
}
