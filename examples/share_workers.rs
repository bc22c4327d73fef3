//! Works through a topic as a queue. Start it several times, even on one partition, and stop it with
//! Ctrl-C.

use std::time::Duration;

use ottla::{BoxError, Config, OwnedRecord, Processor};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, servers, topic, group] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: share_workers SERVERS TOPIC GROUP".into());
    };
    let handler = async |record: OwnedRecord| {
        tokio::time::sleep(Duration::from_millis(100)).await;
        println!("done {} at {}", record.topic_partition(), record.offset());
        Ok(())
    };
    let workers = Processor::new(&Config::new(servers), group, [topic])
        .share_group()
        .concurrency(20);
    Ok(workers.run(handler, tokio::signal::ctrl_c()).await?)
}
