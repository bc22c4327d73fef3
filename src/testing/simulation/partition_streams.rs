//! Members that give each partition's stream to a task of its own.

use std::time::Duration;

use support::history::Event;
use tokio::task::spawn_local;

use super::{
    GROUP,
    consumers::{MAX_POLL_INTERVAL, note_event, work},
    faults::Fault,
    poll_loops::{Application, CLOSE_TIMEOUT},
    process::Process,
    world::{World, plain, value_of},
};
use crate::{
    Config, Consumer, ErrorKind, OwnedRecord, PartitionStream, Result,
    runtime::{self, AbortOnDrop},
};

const DRAIN_TIMEOUT: Duration = MAX_POLL_INTERVAL.checked_div(2).unwrap();

pub(super) async fn run(world: &World, process: &Process, config: &Config) -> Result<()> {
    let (application, id) = (Application::new(world, process), process.id);
    let mut builder = Consumer::builder(config)
        .group(GROUP)
        .listener(application.clone())
        .manual_acks()
        .drain_timeout(DRAIN_TIMEOUT)
        .partition_eof(world.dice.one_in(3));
    if world.dice.one_in(2) {
        builder = builder.max_unfinished_records(20);
    }
    let mut consumer = builder.build()?;
    let (mut events, listener) = (consumer.events(), world.clone());
    spawn_local(async move {
        while let Some(event) = events.recv().await {
            note_event(&listener, id, event);
        }
    });
    if world.plan.patterns && world.dice.one_in(2) {
        consumer.subscribe_pattern("i.*")?;
    } else {
        consumer.subscribe(world.plan.inputs())?;
    }

    let mut streams = consumer.into_partition_streams()?;
    // They die with the process.
    let mut tasks = Vec::new();
    loop {
        let next = tokio::select! {
            biased;
            () = process.stop_signal() => break,
            next = streams.next_stream() => next,
        };
        match next {
            Ok(stream) => {
                let stream = stream.expect("the streams end only after an error");
                tasks.push(AbortOnDrop(spawn_local(read(application.clone(), stream))));
            }
            Err(error)
                if error.kind() == ErrorKind::Application
                    && world.plan.faults.contains(&Fault::FailingHandlers) => {}
            // The commit before a handover.
            Err(error)
                if matches!(error.kind(), ErrorKind::NotAssigned | ErrorKind::Timeout)
                    && process.is_hindered() =>
            {
                world.note(Event::CommitFailed { consumer: id });
            }
            Err(error) => return Err(error),
        }
    }
    let closed = world.within(2 * CLOSE_TIMEOUT, "closing the streams", streams.close());
    closed.await.unwrap_or(Ok(()))
}

async fn read(application: Application, mut stream: PartitionStream) {
    let Application { world, client, .. } = &application;
    // This is no hindrance: a stream that holds no records delays no handover.
    if world.strikes(Fault::Pauses, 3) {
        runtime::sleep(3 * DRAIN_TIMEOUT).await;
    }
    loop {
        let next = async {
            if world.dice.one_in(3) {
                return Ok(stream.recv().await?.map(|record| vec![record]));
            }
            Result::<_>::Ok(stream.next_records().await?.map(Vec::from_iter))
        };
        let deadline = runtime::now() + world.dice.millis(1..600);
        let records: Vec<OwnedRecord> = match runtime::timeout_at(deadline, next).await {
            None => continue,
            Some(Ok(Some(records))) => records,
            Some(Ok(None)) => return,
            Some(Err(error)) => {
                return world.complain(format_args!("needless failure: a stream gave {error:?}"));
            }
        };
        // The stream that takes this one's place must give the same records.
        if world.strikes(Fault::FailingHandlers, 10) {
            return;
        }
        for record in &records {
            application.note_polled(record);
        }
        work(world, client).await;
        for record in &records {
            world.note_finished(record.topic_partition(), record.offset(), record.value());
        }
        // An offset from a log that is gone could lie ahead in the new one.
        if let Some(first) = records.first()
            && world.strikes(Fault::Seeks, 5)
            && !world.is_lost(value_of(first.value()))
            && !stream.is_revoked()
        {
            let to = first.offset() - world.dice.roll(0..first.offset() as u64 + 1).min(5) as i64;
            stream.seek(to).unwrap();
            world.note(Event::Sought {
                consumer: client.process,
                partition: plain(stream.partition()),
                to,
            });
            world.note(Event::Rewound {
                group: GROUP.into(),
                partition: plain(stream.partition()),
                to,
            });
        }
    }
}
