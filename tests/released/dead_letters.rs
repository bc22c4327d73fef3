//! Fails the one record of a topic into dead letters. It uses only the API of 0.1.0, and is built
//! against each release.

use std::sync::Arc;

use ottla::{BoxError, Config, OnFailure, OwnedRecord, Processor};
use tokio::sync::Notify;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, servers, topic, dead] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: dead_letters SERVERS TOPIC DEAD_LETTER_TOPIC".into());
    };
    let config = Config::new(servers).set("auto.offset.reset", "earliest");
    let called = Arc::new(Notify::new());
    let handler = {
        let called = called.clone();
        move |_: OwnedRecord| {
            called.notify_one();
            async { Err("the row is bad".into()) }
        }
    };
    let processor = Processor::new(&config, topic, [topic])
        .retries(0)
        .on_failure(OnFailure::DeadLetter(dead.clone()));
    Ok(processor.run(handler, called.notified()).await?)
}
