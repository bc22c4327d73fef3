//! What runs outside the consumer's lock: decoding, assignors and `tracing` subscribers.

use std::{
    collections::BTreeMap,
    io,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use super::*;
use crate::{
    consumer::{collector::FetchCollector, partitions::BufferLoan, state::PollWork},
    fetch::{BatchDecoder, Room},
    group::assignor::{Assignor, GroupSubscription, MemberAssignment, RangeAssignor},
};

/// Users' code that counts how often it found the lock free and how often taken.
#[derive(Clone, Default)]
struct LockProbe {
    consumer: Arc<OnceLock<ConsumerHandle>>,
    counts: Arc<[AtomicUsize; 2]>,
}

impl LockProbe {
    fn probe(&self) {
        if let Some(handle) = self.consumer.get() {
            self.counts[usize::from(handle.0.is_locked())].fetch_add(1, Relaxed);
        }
    }

    #[track_caller]
    fn assert_always_free(&self) {
        let [free, taken] = self.counts.each_ref().map(|count| count.load(Relaxed));
        assert!(free > 0 && taken == 0, "free {free} times, taken {taken}");
    }
}

impl Assignor for LockProbe {
    fn name(&self) -> &str {
        "probe"
    }

    fn assign(
        &mut self,
        group: &GroupSubscription,
    ) -> Result<BTreeMap<String, MemberAssignment>, BoxError> {
        self.probe();
        RangeAssignor.assign(group)
    }

    fn on_assignment(&mut self, _: &MemberAssignment, _: i32) {
        self.probe();
    }

    fn on_partitions_lost(&mut self) {
        self.probe();
    }
}

impl io::Write for LockProbe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.probe();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn assignors_and_log_subscribers_find_the_lock_free() {
    let (assignor, log) = (LockProbe::default(), LockProbe::default());
    let _keeps_events_on = CapturedLog::warnings();
    let writer = log.clone();
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::TRACE)
        .with_writer(move || writer.clone());
    let _default = tracing::subscriber::set_default(subscriber.finish());

    let cluster = cluster(1, 2, 3);
    let builder = builder(&cluster).group(GROUP).auto_commit(true);
    let mut consumer = subscribed(builder.assignor(assignor.clone()));
    for probe in [&assignor, &log] {
        probe.consumer.set(consumer.handle()).unwrap();
    }
    assert!(!offsets(&mut consumer).await.is_empty());
    consumer.close().await.unwrap();
    assignor.assert_always_free();
    log.assert_always_free();
}

/// What a poll holds while it decodes.
async fn borrow_buffer(consumer: &Consumer) -> (BufferLoan, Room) {
    runtime::sleep(SECOND).await;
    match consumer.shared.with(|state| state.poll(500)) {
        Ok(PollWork::Read { loan, room }) => (loan, room),
        _ => panic!("nothing is buffered"),
    }
}

fn decode(consumer: &Consumer, (loan, room): (BufferLoan, Room)) -> Vec<i64> {
    let mut collector = FetchCollector::new(BatchDecoder::new(true, 1 << 20));
    let records = collector.collect(&consumer.shared, loan, room).unwrap();
    records.iter().map(|record| record.offset()).collect()
}

#[tokio::test(start_paused = true)]
async fn heartbeats_and_fetches_go_on_while_a_poll_decodes() {
    let cluster = cluster(1, 1, 0);
    let mut consumer = subscribed(member(&cluster, Kind::Cooperative));
    read_for(&mut consumer, 10 * SECOND).await;
    append(&cluster, 0, 3);
    let borrowed = borrow_buffer(&consumer).await;

    append(&cluster, 0, 2);
    runtime::sleep(2 * MINUTE).await;
    assert_eq!(consumer.handle().member_state(), MemberState::Joined);
    assert_eq!(decode(&consumer, borrowed), [0, 1, 2, 3, 4]);
}

#[tokio::test(start_paused = true)]
async fn what_was_decoded_is_dropped_if_the_position_has_moved_meanwhile() {
    let cluster = cluster(1, 1, 3);
    let mut consumer = assigned(builder(&cluster), 1);
    let borrowed = borrow_buffer(&consumer).await;

    consumer.seek(&partition(0), 2).unwrap();
    assert_eq!(decode(&consumer, borrowed), [0; 0]);
    assert_eq!(offsets(&mut consumer).await, [2]);
}

#[tokio::test(start_paused = true)]
async fn what_was_decoded_is_dropped_if_the_partition_was_lost_meanwhile() {
    let cluster = cluster(1, 1, 0);
    let mut consumer = subscribed(member(&cluster, Kind::Kip848));
    read_for(&mut consumer, 10 * SECOND).await;
    append(&cluster, 0, 3);
    let borrowed = borrow_buffer(&consumer).await;

    cluster.evict_member(GROUP, &cluster.members(GROUP)[0]);
    runtime::sleep(10 * SECOND).await;
    assert_eq!(decode(&consumer, borrowed), [0; 0]);
    assert_eq!(offsets(&mut consumer).await, [0, 1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_commit_covers_records_that_were_decoded_during_an_automatic_commit() {
    let cluster = cluster(1, 1, 3);
    let builder = builder(&cluster).group(GROUP).auto_commit(true);
    // No fetch ends meanwhile, whose reply would cause a full scan.
    let mut consumer = assigned(builder.set("fetch.max.wait.ms", 20_000), 1);
    let borrowed = borrow_buffer(&consumer).await;
    runtime::sleep(5 * SECOND).await;
    assert_eq!(committed(&cluster, 0), Some(0));

    assert_eq!(decode(&consumer, borrowed), [0, 1, 2]);
    consumer.commit_sync().await.unwrap();
    assert_eq!(committed(&cluster, 0), Some(3));
}
