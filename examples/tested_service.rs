//! A service with the two kinds of test that it needs: one of its handler alone, and one of the
//! whole on the embedded cluster. In your crate, each of the two would be a `#[tokio::test]`.

use ottla::{
    BoxError, Config, OnFailure, OwnedRecord, Processor, Record,
    testing::{self, Cluster},
};

async fn charge(record: OwnedRecord) -> Result<(), BoxError> {
    let cents: u32 = record.value_as::<&str>()?.parse()?;
    println!("charged {cents} cents");
    Ok(())
}

async fn serve(config: &Config, shutdown: impl Future) -> ottla::Result<()> {
    let config = config.clone().set("auto.offset.reset", "earliest");
    Processor::new(&config, "billing", ["orders"])
        .on_failure(OnFailure::DeadLetter("orders-dead".into()))
        .run(charge, shutdown)
        .await
}

async fn the_handler_refuses_what_is_no_amount() {
    let order = |value| testing::record("orders", 0, Record::new(value));
    assert!(charge(order("250")).await.is_ok());
    assert!(charge(order("free")).await.is_err());
}

async fn a_bad_order_becomes_a_dead_letter() -> ottla::Result<()> {
    let cluster = Cluster::in_memory(3);
    cluster.auto_create_topics(false);
    cluster.create_topic("orders", 2)?;
    cluster.create_topic("orders-dead", 1)?;
    cluster.write_records("orders", ["100", "free", "300"].map(Record::new))?;

    serve(&cluster.config(), cluster.caught_up("billing", ["orders"])).await?;

    let dead = cluster.read_records("orders-dead")?;
    assert_eq!(dead.len(), 1);
    assert_eq!(dead[0].value_as::<&str>()?, "free");
    let commits = cluster.committed_offsets("billing");
    assert_eq!(commits.values().map(|next| next.offset()).sum::<i64>(), 3);
    Ok(())
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() -> ottla::Result<()> {
    the_handler_refuses_what_is_no_amount().await;
    a_bad_order_becomes_a_dead_letter().await
}
