//! Loads a compacted topic of text into memory, prints it, and then prints each change until Ctrl-C.

use ottla::{BoxError, Config, Table};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, servers, topic] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: table SERVERS TOPIC".into());
    };
    let table: Table<String, String> = Table::builder(&Config::new(servers), topic)
        .connect()
        .await?;
    table.ready().await?;

    let mut changes = table.changes();
    for (key, value) in table.entries() {
        println!("{key} is {}", value?);
    }
    while let Some(change) = changes.recv().await {
        match change.value() {
            Ok(Some(value)) => println!("{} is now {value}", change.key()),
            Ok(None) => println!("{} is gone", change.key()),
            Err(error) => eprintln!("{error}"),
        }
    }
    Err("the table has stopped".into())
}
