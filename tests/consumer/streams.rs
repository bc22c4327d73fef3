//! A stream for each partition, in a group whose members come and go.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use ottla::{ConsumerBuilder, PartitionStreams};
use support::{Bed, Result, wait_until};
use tokio::{sync::oneshot, task::JoinHandle};

use crate::{fill, groups::kinds};

support::behaviour!(streams_change_hands_with_nothing_lost_or_repeated);

/// The member, the partition and the offset of each record.
type Handled = Arc<Mutex<Vec<(usize, i32, i64)>>>;

struct StreamingMember {
    stop: oneshot::Sender<()>,
    task: JoinHandle<ottla::Result<()>>,
}

impl StreamingMember {
    fn start(id: usize, builder: ConsumerBuilder, topic: &str, handled: &Handled) -> Result<Self> {
        let mut consumer = builder.manual_acks().build()?;
        consumer.subscribe([topic])?;
        let (stop, stopped) = oneshot::channel();
        let run = Self::run(
            id,
            consumer.into_partition_streams()?,
            handled.clone(),
            stopped,
        );
        Ok(Self {
            stop,
            task: tokio::spawn(run),
        })
    }

    /// It never reads partition 0.
    async fn run(
        id: usize,
        mut streams: PartitionStreams,
        handled: Handled,
        mut stopped: oneshot::Receiver<()>,
    ) -> ottla::Result<()> {
        let mut unread = Vec::new();
        loop {
            let mut stream = tokio::select! {
                _ = &mut stopped => return streams.close().await,
                next = streams.next_stream() => next?.unwrap(),
            };
            if stream.partition().partition() == 0 {
                unread.push(stream);
                continue;
            }
            let handled = handled.clone();
            tokio::spawn(async move {
                while let Some(record) = stream.recv().await.unwrap() {
                    handled
                        .lock()
                        .unwrap()
                        .push((id, record.partition(), record.offset()));
                }
            });
        }
    }

    async fn close(self) -> Result {
        _ = self.stop.send(());
        Ok(self.task.await??)
    }
}

async fn streams_change_hands_with_nothing_lost_or_repeated(bed: Bed) -> Result {
    let bed = &bed;
    let runs = kinds(bed).map(|(group, member)| async move {
        let (topic, handled) = (bed.topic("streams", 4).await, Handled::default());
        let mut written = 0;
        let mut write_until_handled_by = async |id| {
            let has_handled = || handled.lock().unwrap().iter().any(|it| it.0 == id);
            wait_until("a member's first record", async || {
                fill(bed, &topic, 4, 20).await.unwrap();
                written += 20;
                has_handled()
            })
            .await;
        };
        let first = StreamingMember::start(1, member(), &topic, &handled)?;
        write_until_handled_by(1).await;
        let second = StreamingMember::start(2, member(), &topic, &handled)?;
        write_until_handled_by(2).await;
        first.close().await?;

        let expected = (1..4).flat_map(|number| (0..written).map(move |offset| (number, offset)));
        let expected = BTreeSet::from_iter(expected);
        let places = || Vec::from_iter(handled.lock().unwrap().iter().map(|it| (it.1, it.2)));
        wait_until("every record", async || {
            BTreeSet::from_iter(places()) == expected
        })
        .await;
        second.close().await?;
        let mut places = places();
        places.sort_by_key(|&(number, _)| number);
        assert_eq!(places, Vec::from_iter(expected), "{group}");
        assert_eq!(bed.committed(&group).await, 3 * written, "{group}");
        Result::Ok(())
    });
    futures_util::future::try_join_all(runs).await.map(drop)
}
