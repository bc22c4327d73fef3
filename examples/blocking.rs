//! A program without async: it creates a topic, writes to it, and reads that back in a group.

use std::time::Duration;

use ottla::{
    BoxError, Config, Consumer, OffsetReset, Producer, Rebalance, Record,
    admin::{Admin, NewTopic},
    blocking::{Blocking, BlockingListener},
};

const VALUES: [&str; 3] = ["placed", "paid", "shipped"];

struct CommitOnRevoke;

impl BlockingListener for CommitOnRevoke {
    fn on_partitions_revoked(&mut self, rebalance: &Rebalance) -> Result<(), BoxError> {
        Ok(rebalance.commit_sync().wait()?)
    }
}

fn main() -> Result<(), BoxError> {
    let [_, servers, topic, group] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: blocking SERVERS NEW_TOPIC GROUP".into());
    };
    let config = Config::new(servers);

    let admin = Admin::builder(&config).connect().wait()?;
    let new_topic = NewTopic::new(topic).partitions(2).replication_factor(1);
    admin.create_topics([new_topic]).wait()?.all()?;

    let producer = Producer::builder(&config).connect().wait()?;
    for value in VALUES {
        let record = Record::new(value).key("order-7");
        producer.send(topic, record).wait()?;
    }
    producer.close().wait()?;

    let mut consumer = Consumer::builder(&config)
        .group(group)
        .offset_reset(OffsetReset::Earliest)
        .blocking_listener(CommitOnRevoke)
        .connect()
        .wait()?;
    consumer.subscribe([topic])?;
    let mut read = 0;
    while read < VALUES.len() {
        for record in &consumer.poll(Duration::from_secs(1)).wait()? {
            println!("{}", record.value_as::<&str>()?);
            read += 1;
        }
    }
    Ok(consumer.close().wait()?)
}
