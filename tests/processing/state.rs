//! The exactly-once loop with a state, hooks and dead letters.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use ottla::{
    BoxError, Error, ExactlyOnce, OnFailure, Output, Provenance, Record, Records, Transform,
    Verdict,
};
use support::{Bed, Result};

use crate::{
    instance::{Instance, backlog, config, wait_for_commits, write},
    values,
};

support::behaviour!(
    a_count_in_the_state_is_right_through_aborts_and_restarts,
    a_count_in_memory_is_right_with_hooks_and_a_bad_record_becomes_a_dead_letter,
);

fn exactly_once(bed: &Bed, topic: &str) -> ExactlyOnce {
    ExactlyOnce::new(&config(bed), topic, [topic]).transactional_id(topic)
}

/// Writes each record's number within its partition, from 1.
pub async fn count(records: &Records, output: &Output, to: &str) -> Result {
    for record in records {
        let partition = record.topic_partition();
        let count = match output.state(partition) {
            Some(state) => u64::from_be_bytes(state[..].try_into()?) + 1,
            None => 1,
        };
        output.set_state(partition, count.to_be_bytes())?;
        output.send(to, Record::new(&count.to_string())).await?;
    }
    Ok(())
}

async fn a_count_in_the_state_is_right_through_aborts_and_restarts(bed: Bed) -> Result {
    if bed.is_apache() && !support::kafka_at_least(2, 5) {
        return refuses_to_run(&bed).await;
    }
    let (topic, counts) = (bed.topic("input", 1).await, bed.topic("counts", 1).await);
    for round in 1..=2 {
        write(&bed, &topic, backlog(1, 3)).await?;
        let (counter, counts) = (exactly_once(&bed, &topic), counts.clone());
        // The handler borrows from the task that it is spawned in.
        let instance = Instance::start(async move |stop| {
            let calls = AtomicUsize::new(0);
            let handler = async |records: &Records, output: &Output| {
                count(records, output, &counts).await?;
                if calls.fetch_add(1, SeqCst) == 0 {
                    return Err("not yet".into());
                }
                Ok(())
            };
            counter.run_borrowing(handler, stop).await
        });
        wait_for_commits(&bed, &topic, 3 * round).await;
        instance.stop().await?;
    }
    assert_eq!(
        values(&bed, &counts, "read_committed").await?,
        [1, 2, 3, 4, 5, 6]
    );
    Ok(())
}

async fn refuses_to_run(bed: &Bed) -> Result {
    let topic = bed.topic("input", 1).await;
    write(bed, &topic, backlog(1, 1)).await?;
    let run = exactly_once(bed, &topic).run(async |_, _| Ok(()), std::future::pending::<()>());
    assert_eq!(run.await.unwrap_err().kind(), ottla::ErrorKind::Unsupported);
    Ok(())
}

struct Numbering {
    to: String,
    committed: u64,
    next: u64,
    partitions: Arc<AtomicUsize>,
}

impl Transform for Numbering {
    type Error = BoxError;

    async fn transform(&mut self, records: &Records, output: &Output) -> Result {
        assert_eq!(self.partitions.load(SeqCst), 2);
        for record in records {
            if record.key() == Some(b"17") {
                return Err("unlucky".into());
            }
            self.next += 1;
            let number = self.next.to_string();
            output.send(&self.to, Record::new(&number)).await?;
        }
        Ok(())
    }

    fn classify(&self, _: &BoxError) -> Verdict {
        Verdict::BadRecord
    }

    fn on_committed(&mut self) {
        self.committed = self.next;
    }

    fn on_aborted(&mut self, _: &Error) {
        self.next = self.committed;
    }

    async fn on_partitions_assigned(&mut self, partitions: &[ottla::TopicPartition]) -> Result {
        self.partitions.fetch_add(partitions.len(), SeqCst);
        Ok(())
    }

    async fn on_partitions_revoked(&mut self, partitions: &[ottla::TopicPartition]) -> Result {
        self.partitions.fetch_sub(partitions.len(), SeqCst);
        Ok(())
    }
}

async fn a_count_in_memory_is_right_with_hooks_and_a_bad_record_becomes_a_dead_letter(
    bed: Bed,
) -> Result {
    if bed.is_apache() && !support::kafka_at_least(2, 5) {
        return refuses_to_run(&bed).await;
    }
    let (topic, dead) = (bed.topic("input", 2).await, bed.topic("dead", 1).await);
    write(&bed, &topic, backlog(2, 30)).await?;
    let numbering = Numbering {
        to: bed.topic("numbers", 1).await,
        committed: 0,
        next: 0,
        partitions: Arc::default(),
    };
    let (numbers, partitions) = (numbering.to.clone(), numbering.partitions.clone());
    let exactly_once = exactly_once(&bed, &topic).on_failure(OnFailure::DeadLetter(dead.clone()));
    let probe = exactly_once.health_probe();
    let instance = Instance::start(|stop| exactly_once.run_transform(numbering, stop));
    wait_for_commits(&bed, &topic, 60).await;
    instance.stop().await?;

    assert_eq!(partitions.load(SeqCst), 0);
    assert_eq!(probe.health().dead_letters(), 2);
    assert_eq!(
        values(&bed, &numbers, "read_committed").await?,
        Vec::from_iter(1..=58)
    );
    let letters = bed.read_all(&dead, "read_committed").await;
    let offset = |letter: &ottla::OwnedRecord| Provenance::of(letter).unwrap().offset();
    assert_eq!(Vec::from_iter(letters.iter().map(offset)), [17, 17]);
    Ok(())
}
