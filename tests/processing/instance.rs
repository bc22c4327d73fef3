//! A processor on a task of the test, and its input.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use ottla::{Config, OwnedRecord, Processor, Producer, Record};
use support::{Bed, Result, wait_until};
use tokio::{sync::oneshot, task::JoinHandle};

pub struct Instance {
    shutdown: oneshot::Sender<()>,
    task: JoinHandle<ottla::Result<()>>,
}

impl Instance {
    pub fn start<F: Future<Output = ottla::Result<()>> + Send + 'static>(
        run: impl FnOnce(oneshot::Receiver<()>) -> F,
    ) -> Self {
        let (shutdown, signal) = oneshot::channel();
        let task = tokio::spawn(run(signal));
        Self { shutdown, task }
    }

    /// Runs `work` on each record, and then adds it to `done`.
    pub fn working<F: Future<Output = ()> + Send + 'static>(
        processor: Processor,
        done: &Done,
        work: impl Fn(OwnedRecord) -> F + Send + Sync + 'static,
    ) -> Self {
        let done = done.clone();
        let handler = move |record: OwnedRecord| {
            let (done, work) = (done.clone(), work(record.clone()));
            async move {
                work.await;
                done.add(&record);
                Ok(())
            }
        };
        Self::start(|stop| processor.run(handler, stop))
    }

    pub async fn stop(self) -> Result {
        drop(self.shutdown);
        Ok(self.task.await??)
    }

    /// With no drain.
    pub async fn cancel(self) {
        self.task.abort();
        assert!(self.task.await.unwrap_err().is_cancelled());
    }
}

/// The partition and offset of each call that has ended well.
#[derive(Clone, Default)]
pub struct Done(Arc<Mutex<Vec<(i32, i64)>>>);

impl Done {
    pub fn add(&self, record: &OwnedRecord) {
        let place = (record.partition(), record.offset());
        self.0.lock().unwrap().push(place);
    }

    pub fn all(&self) -> Vec<(i32, i64)> {
        self.0.lock().unwrap().clone()
    }

    pub fn count(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    pub fn repeats(&self) -> usize {
        let all = self.all();
        all.len() - BTreeSet::from_iter(&all).len()
    }

    pub async fn reaches(&self, count: usize) {
        let what = format!("{count} records to be done");
        wait_until(&what, async || self.count() >= count).await;
    }
}

/// The defaults, but for where to start and how often to commit.
pub fn config(bed: &Bed) -> Config {
    bed.config()
        .set("auto.offset.reset", "earliest")
        .set("auto.commit.interval.ms", 200)
}

/// The topic also names the group.
pub fn processor(bed: &Bed, topic: &str) -> Processor {
    Processor::new(&config(bed), topic, [topic])
}

/// Writes each partition, key and value.
pub async fn write<V: AsRef<[u8]>>(
    bed: &Bed,
    topic: &str,
    records: impl IntoIterator<Item = (i32, String, V)>,
) -> Result {
    let config = bed.config().set("batch.size", 256 << 10);
    let producer = Producer::builder(&config).connect().await?;
    for (partition, key, value) in records {
        let record = Record::new(value.as_ref()).key(&key).partition(partition);
        drop(producer.send(topic, record).await?);
    }
    Ok(producer.close().await?)
}

/// `each` records of 200 bytes in each partition, every one with a key of its own.
pub fn backlog(partitions: i32, each: usize) -> impl Iterator<Item = (i32, String, [u8; 200])> {
    (0..partitions).flat_map(move |partition| {
        (0..each).map(move |number| (partition, number.to_string(), [b'v'; 200]))
    })
}

pub async fn wait_for_commits(bed: &Bed, group: &str, total: usize) {
    wait_until("the group to catch up", async || {
        bed.committed(group).await == total as i64
    })
    .await;
}
