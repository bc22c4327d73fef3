//! Keeps the offsets in SQLite, in the same transaction as the rows, so that each record is stored
//! exactly once even through a crash. The group only shares the partitions out.

use std::time::Duration;

use ottla::{
    BoxError, Config, Consumer, OffsetReset, Rebalance, RebalanceListener, Records, TopicPartition,
};
use rusqlite::{Connection, OptionalExtension, TransactionBehavior, params};
use tokio::task::block_in_place;

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS records (topic TEXT, part INTEGER, position INTEGER, value BLOB);
    CREATE TABLE IF NOT EXISTS offsets (topic TEXT, part INTEGER, next INTEGER, PRIMARY KEY (topic, part));";

struct Restorer(Connection);

impl RebalanceListener for Restorer {
    async fn on_partitions_assigned(&mut self, rebalance: &Rebalance) -> Result<(), BoxError> {
        for partition in rebalance.partitions() {
            if let Some(next) = block_in_place(|| next_offset(&self.0, partition))? {
                rebalance.seek(partition, next)?;
            }
        }
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, servers, topic, group, file] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: offsets_in_sqlite SERVERS TOPIC GROUP DATABASE_FILE".into());
    };
    let mut db = Connection::open(file)?;
    db.execute_batch(SCHEMA)?;
    let mut consumer = Consumer::builder(&Config::new(servers))
        .group(group)
        .auto_commit(false)
        .offset_reset(OffsetReset::Earliest)
        .listener(Restorer(Connection::open(file)?))
        .connect()
        .await?;
    consumer.subscribe([topic])?;
    loop {
        let records = consumer.poll(Duration::MAX).await?;
        block_in_place(|| store(&mut db, &records))?;
    }
}

fn store(db: &mut Connection, records: &Records) -> rusqlite::Result<()> {
    let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
    for record in records {
        // A member that has lost its partition without knowing yet must not repeat its successor's
        // rows.
        if next_offset(&transaction, record.topic_partition())? <= Some(record.offset()) {
            let (topic, partition, offset) = (record.topic(), record.partition(), record.offset());
            transaction.execute(
                "INSERT INTO records VALUES (?, ?, ?, ?)",
                params![topic, partition, offset, record.value()],
            )?;
            transaction.execute(
                "REPLACE INTO offsets VALUES (?, ?, ?)",
                params![topic, partition, offset + 1],
            )?;
        }
    }
    transaction.commit()
}

fn next_offset(db: &Connection, partition: &TopicPartition) -> rusqlite::Result<Option<i64>> {
    let mut query = db.prepare_cached("SELECT next FROM offsets WHERE topic = ? AND part = ?")?;
    query
        .query_row(params![partition.topic(), partition.partition()], |row| {
            row.get(0)
        })
        .optional()
}
