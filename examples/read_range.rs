//! Prints what a topic got in the last so many minutes, and ends.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ottla::{BoxError, Config, ReadFrom, TopicReader};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, servers, topic, minutes] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: read_range SERVERS TOPIC MINUTES".into());
    };
    let age = Duration::from_secs(u64::from(minutes.parse::<u32>()?) * 60);
    let since = SystemTime::now()
        .duration_since(UNIX_EPOCH)?
        .saturating_sub(age);
    let mut reader = TopicReader::builder(&Config::new(servers))
        .topics([topic])
        .from(ReadFrom::Timestamp(since.as_millis() as i64))
        .connect()
        .await?;
    while let Some(records) = reader.next_records().await? {
        for record in &records {
            println!("read {} at {}", record.topic_partition(), record.offset());
        }
    }
    Ok(reader.close().await?)
}
