//! Turning one line of input into a record, and sending it.

use ottla::{Header, Producer, Record, registry::Encoder};

use super::{
    ProduceArgs,
    json::{self, JsonRecord},
};
use crate::{Result, schemas};

type KeyAndValue<'a> = (Option<&'a [u8]>, Option<&'a [u8]>);

pub struct LineSender<'a> {
    args: &'a ProduceArgs,
    producer: &'a Producer,
    encoder: Option<Encoder>,
    /// Those that every record gets.
    headers: Vec<Header<'a>>,
    /// How many partitions the topic is known to have.
    partitions: usize,
}

impl<'a> LineSender<'a> {
    pub fn new(args: &'a ProduceArgs, producer: &'a Producer, encoder: Option<Encoder>) -> Self {
        let headers = args.header.iter().map(|(key, value)| match value {
            Some(value) => Header::new(key, value),
            None => Header::null(key),
        });
        Self {
            args,
            producer,
            encoder,
            headers: headers.collect(),
            partitions: 0,
        }
    }

    /// `number` names the line in an error.
    pub async fn send(&mut self, line: &[u8], number: u64) -> Result {
        let has_json = self.args.reads_json() || self.encoder.is_some();
        if has_json && line.trim_ascii().is_empty() {
            return Ok(());
        }
        let sent = if self.args.reads_json() {
            self.send_json(line).await
        } else {
            let Some((key, value)) = self.split(line) else {
                return Err(format!("line {number} has no key separator").into());
            };
            self.send_text(key, value).await
        };
        sent.map_err(|error| format!("line {number}: {error:#}").into())
    }

    fn split<'b>(&self, line: &'b [u8]) -> Option<KeyAndValue<'b>>
    where
        'a: 'b,
    {
        let args = self.args;
        let mut line = line.strip_suffix(b"\n").unwrap_or(line);
        if !args.raw {
            line = line.strip_suffix(b"\r").unwrap_or(line);
        }
        let null_marker = args.null_marker.as_deref().map(str::as_bytes);
        let unless_null = |text: &'b [u8]| (Some(text) != null_marker).then_some(text);
        if args.tombstones {
            return Some((Some(line), None));
        }
        let Some(separator) = &args.key_separator else {
            return Some((args.key.as_deref().map(str::as_bytes), unless_null(line)));
        };
        let at = line
            .windows(separator.len())
            .position(|window| window == separator.as_bytes())?;
        Some((
            unless_null(&line[..at]),
            unless_null(&line[at + separator.len()..]),
        ))
    }

    async fn send_text(&mut self, key: Option<&[u8]>, value: Option<&[u8]>) -> Result {
        let topic = self.args.topic.name();
        self.check_partition(self.args.partition).await?;
        let encoded;
        let mut record = match (&self.encoder, value) {
            (Some(encoder), Some(value)) => {
                encoded = schemas::encode(encoder, topic, value).await?;
                Record::from_parts(key, encoded.as_deref())
            }
            _ => Record::from_parts(key, value),
        };
        if let Some(partition) = self.args.partition {
            record = record.partition(partition);
        }
        drop(
            self.producer
                .send(topic, record.headers(&self.headers[..]))
                .await?,
        );
        Ok(())
    }

    async fn send_json(&mut self, line: &[u8]) -> Result {
        let (args, topic) = (self.args, self.args.topic.name());
        let read = JsonRecord::parse(line)?;
        let partition = match args.partition {
            None if !args.repartition => read.partition,
            given => given,
        };
        self.check_partition(partition).await?;
        let value = match &self.encoder {
            Some(_) if read.value.is_null() => None,
            Some(encoder) => encoder.encode_nullable(topic, Some(&read.value)).await?,
            None => json::bytes(read.value, "value")?,
        };
        let own = read.headers.iter();
        let mut headers =
            Vec::from_iter(own.map(|(key, value)| Header::from_parts(key, value.as_deref())));
        headers.extend(&self.headers);
        let mut record = Record::from_parts(read.key.as_deref(), value.as_deref()).headers(headers);
        if let Some(partition) = partition {
            record = record.partition(partition);
        }
        if let Some(timestamp) = read.timestamp {
            record = record.timestamp(timestamp);
        }
        drop(self.producer.send(topic, record).await?);
        Ok(())
    }

    /// The producer would wait `max.block.ms` for the partition to appear.
    async fn check_partition(&mut self, partition: Option<i32>) -> Result {
        let Some(partition) = partition.filter(|&it| it as usize >= self.partitions) else {
            return Ok(());
        };
        let topic = self.args.topic.name();
        self.partitions = self.producer.partitions_for(topic).await?.len();
        if (partition as usize) < self.partitions {
            return Ok(());
        }
        let remedy = match self.args.partition {
            Some(_) => "",
            None => "; give it as many as the source has, or add --repartition",
        };
        Err(format!("topic {topic} has no partition {partition}{remedy}").into())
    }
}
