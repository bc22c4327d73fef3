//! The flags with which `consume` prints only some records.

use clap::{Args, ValueEnum};
use ottla::{Config, ConsumerRecord, Partitioning, TopicPartition};

use crate::{
    Result,
    arguments::{HeaderArg, header},
    connection::admin,
};

#[derive(Args)]
#[command(next_help_heading = "Filters")]
pub struct FilterArgs {
    /// Only records with this key
    #[arg(short, long)]
    key: Option<String>,
    /// Read only the partition to which this hash sends the key today
    #[arg(
        long,
        value_name = "HASH",
        num_args = 0..=1,
        require_equals = true,
        default_missing_value = "murmur2",
        requires = "key",
        conflicts_with = "partition"
    )]
    key_partition: Option<KeyHash>,
    /// Only records with this header, and with this value if one is given
    #[arg(short = 'H', long, value_name = "KEY[=VALUE]", value_parser = header)]
    header: Vec<HeaderArg>,
}

#[derive(Clone, Copy, ValueEnum)]
enum KeyHash {
    /// Java's and ottla's
    Murmur2,
    /// librdkafka's and kcat's
    Crc32,
    /// Sarama's
    Fnv1a,
}

impl FilterArgs {
    pub fn is_empty(&self) -> bool {
        self.key.is_none() && self.header.is_empty()
    }

    pub fn admits(&self, record: &ConsumerRecord<'_>) -> bool {
        let has_header = |(key, value): &HeaderArg| {
            record.headers().any(|header| {
                header.key_bytes() == key.as_bytes()
                    && value
                        .as_ref()
                        .is_none_or(|it| header.value() == Some(it.as_bytes()))
            })
        };
        self.key
            .as_ref()
            .is_none_or(|key| record.key() == Some(key.as_bytes()))
            && self.header.iter().all(has_header)
    }

    /// The key's partition in each topic, or none without `--key-partition`.
    pub async fn partitions_of_key(
        &self,
        config: &Config,
        topics: &[String],
    ) -> Result<Vec<TopicPartition>> {
        let (Some(key), Some(hash)) = (&self.key, self.key_partition) else {
            return Ok(Vec::new());
        };
        let partitioning = match hash {
            KeyHash::Murmur2 => Partitioning::Murmur2,
            KeyHash::Crc32 => Partitioning::Crc32,
            KeyHash::Fnv1a => Partitioning::Fnv1a,
        };
        let mut partitions = Vec::new();
        for (name, topic) in admin(config).await?.describe_topics(topics).await.all()? {
            let number = partitioning.partition_for_key(key.as_bytes(), topic.partitions().len());
            let number = number.ok_or("this hash sends an empty key to any partition")?;
            partitions.push(TopicPartition::new(name, number));
        }
        Ok(partitions)
    }
}
