//! Writes a debit and a credit, so that `read_committed` readers see both or neither.

use ottla::{BoxError, Config, Producer, Record, Recovery};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, servers, topic] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: transaction SERVERS TOPIC".into());
    };
    let producer = Producer::builder(&Config::new(servers))
        .transactional_id("ledger-1")
        .connect()
        .await?;

    // An early return drops the transaction, which aborts it.
    let transaction = producer.begin_transaction().await?;
    transaction
        .send(topic, Record::new("-100").key("account-1"))
        .await?;
    transaction
        .send(topic, Record::new("+100").key("account-2"))
        .await?;
    while let Err(error) = transaction.commit().await {
        // After a timeout it may still commit, so asking again is the only way to know.
        if error.recovery() != Recovery::Retry {
            return Err(error.into());
        }
    }
    println!("committed");
    Ok(producer.close().await?)
}
