//! The processor at its default limits under a backlog, and beside work that is stuck.

use std::{
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use ottla::{ConsumerEvent, Drain, Metric, Order, OwnedRecord, Processor};
use support::{Bed, Result, wait_until};
use tokio::{sync::Barrier, time::sleep};

use crate::{
    instance::{Done, Instance, backlog, config, processor, wait_for_commits, write},
    member::Member,
};

support::behaviour!(
    under_a_backlog_every_partition_has_a_call_at_all_times,
    a_stuck_partition_holds_up_no_other,
    stuck_records_keep_no_reply_alive,
    what_was_finished_behind_a_stuck_record_does_not_repeat,
    a_shutdown_behind_a_hot_key_waits_only_for_running_calls,
    records_in_hand_count_as_lag,
);

/// Each call waits for one of every other partition.
async fn under_a_backlog_every_partition_has_a_call_at_all_times(bed: Bed) -> Result {
    let (topic, done) = (bed.topic("backlog", 64).await, Done::default());
    write(&bed, &topic, backlog(64, 2500)).await?;
    let all_calls = Arc::new(Barrier::new(64));
    let instance = Instance::working(processor(&bed, &topic), &done, move |_| {
        let all_calls = all_calls.clone();
        async move { _ = all_calls.wait().await }
    });
    done.reaches(64 * 2500).await;
    instance.stop().await
}

async fn a_stuck_partition_holds_up_no_other(bed: Bed) -> Result {
    let (topic, done) = (bed.topic("stuck", 8).await, Done::default());
    write(&bed, &topic, backlog(8, 12_000)).await?;
    let instance = Instance::working(processor(&bed, &topic), &done, async |record| {
        if record.partition() == 0 {
            pending().await
        }
    });
    done.reaches(7 * 12_000).await;
    instance.cancel().await;
    Ok(())
}

/// The member is a process of its own, so that its heap can be measured.
async fn stuck_records_keep_no_reply_alive(bed: Bed) -> Result {
    let topic = bed.topic("pinned", 1).await;
    let records = (0..100 * 51).map(|number| match number % 51 {
        0 => (0, "stuck".to_owned(), vec![b's'; 10]),
        _ => (0, number.to_string(), vec![b'v'; 10_000]),
    });
    write(&bed, &topic, records).await?;
    let servers = bed.bootstrap_servers();
    let properties = format!("bootstrap.servers={servers}\nauto.offset.reset=earliest");
    let mut member = Member::spawn(&format!("heap {topic} {}", 100 * 50), &properties);
    member.0.wait_for_line("heap").await;
    let held = member.said("heap")[0][0];
    assert!(held < 12 << 20, "{held} bytes after 50 MB went through");
    member.kill().await;
    Ok(())
}

async fn what_was_finished_behind_a_stuck_record_does_not_repeat(bed: Bed) -> Result {
    let (topic, done) = (bed.topic("finished", 1).await, Done::default());
    write(&bed, &topic, backlog(1, 25_000)).await?;
    let by_key = || processor(&bed, &topic).order(Order::Key);
    let first = by_key();
    let probe = first.health_probe();
    let first = Instance::working(first, &done, async |record| {
        if record.offset() == 7 {
            pending().await
        }
    });
    done.reaches(24_999).await;
    // A call is in `done` a moment before it returns.
    wait_until("the calls to end", async || probe.health().running() == 1).await;
    first.cancel().await;

    let second = Instance::working(by_key(), &done, async |_| {});
    wait_for_commits(&bed, &topic, 25_000).await;
    assert_eq!(done.all()[24_999..], [(0, 7)]);
    second.stop().await
}

/// On one thread the cancel comes while every worker is giving way to other tasks.
#[tokio::test]
async fn a_call_that_has_returned_is_finished_before_its_worker_yields() -> Result {
    let bed = Bed::start_embedded().await;
    let (topic, done) = (bed.topic("yielding", 1).await, Done::default());
    write(&bed, &topic, backlog(1, 5000)).await?;
    let first = Instance::working(processor(&bed, &topic), &done, async |_| {});
    while done.count() == 0 {
        tokio::task::yield_now().await;
    }
    first.cancel().await;
    assert!(done.count() < 5000);

    let second = Instance::working(processor(&bed, &topic), &done, async |_| {});
    wait_for_commits(&bed, &topic, 5000).await;
    assert_eq!((done.count(), done.repeats()), (5000, 0));
    second.stop().await
}

async fn a_shutdown_behind_a_hot_key_waits_only_for_running_calls(bed: Bed) -> Result {
    let (topic, done) = (bed.topic("hot", 2).await, Done::default());
    let records = backlog(2, 5000).enumerate().map(|(number, record)| {
        let key = if number % 10 == 0 { "hot" } else { &record.1 };
        (record.0, key.to_owned(), record.2)
    });
    write(&bed, &topic, records).await?;
    let events = Arc::new(Mutex::new(Vec::new()));
    let seen = events.clone();
    let first = processor(&bed, &topic)
        .order(Order::Key)
        .drain(Drain::RunningCalls)
        .on_event(move |event| seen.lock().unwrap().push(event));
    let first = Instance::working(first, &done, async |record: OwnedRecord| {
        let is_hot = record.key() == Some(b"hot");
        sleep(Duration::from_millis(if is_hot { 500 } else { 5 })).await;
    });
    done.reaches(5000).await;
    first.stop().await?;
    let timed_out = |event: &ConsumerEvent| matches!(event, ConsumerEvent::DrainTimedOut { .. });
    assert!(!events.lock().unwrap().iter().any(timed_out));
    assert!(bed.committed(&topic).await < 5000);

    let second = Instance::working(processor(&bed, &topic), &done, async |_| {});
    wait_for_commits(&bed, &topic, 10_000).await;
    assert_eq!((done.count(), done.repeats()), (10_000, 0));
    second.stop().await
}

async fn records_in_hand_count_as_lag(bed: Bed) -> Result {
    let topic = bed.topic("lag", 1).await;
    write(&bed, &topic, backlog(1, 100)).await?;
    let processor = Processor::new(&config(&bed), &topic, [&topic]);
    let probe = processor.health_probe();
    let instance = Instance::working(processor, &Done::default(), |_| pending());
    wait_until("a call", async || probe.health().running() == 1).await;
    let health = probe.health();
    assert_eq!(health.metrics().unwrap().get(Metric::Lag), 100);
    instance.cancel().await;
    Ok(())
}
