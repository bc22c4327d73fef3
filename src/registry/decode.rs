//! Reading a record's key or value with the schema that it names.

use std::fmt;

use serde::{Deserialize, de::DeserializeOwned};

use super::{
    Registry, SchemaFormat,
    formats::{ParsedSchema, SchemaType},
    framing::{self, SchemaId},
};
use crate::{
    error::{BoxError, Error, ErrorKind, Result},
    fetch::ConsumerRecord,
    typed::RecordPart,
};

/// A key or a value without its framing, and the schema that it was written with.
pub struct Payload<'a> {
    bytes: &'a [u8],
    id: SchemaId,
    written_as: SchemaType<'a>,
    validates: bool,
}

impl<'a> Payload<'a> {
    /// The encoded data alone, for a format's own library, such as `prost`.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The language of its schema.
    pub fn format(&self) -> SchemaFormat {
        self.written_as.format()
    }

    /// The id of its schema, unless a GUID names that.
    pub fn schema_id(&self) -> Option<i32> {
        match self.id {
            SchemaId::Number(number) => Some(number),
            SchemaId::Guid(_) => None,
        }
    }

    /// The full name of the Avro record or the Protobuf message, or the JSON Schema's title.
    pub fn type_name(&self) -> Option<&'a str> {
        self.written_as.name()
    }

    /// Reads it as a `T`, whose fields are matched by name. Protobuf goes by way of its JSON form.
    #[inline]
    pub fn deserialize<T: Deserialize<'a>>(&self) -> Result<T, BoxError> {
        self.written_as.deserialize(self.bytes, self.validates)
    }

    /// Writes it as JSON text, as the command prints it.
    pub fn to_json(&self) -> Result<String, BoxError> {
        self.written_as.to_json(self.bytes)
    }
}

impl fmt::Debug for Payload<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Payload")
            .field("schema", &format_args!("{}", self.id))
            .field("type_name", &self.type_name())
            .field("len", &self.bytes.len())
            .finish()
    }
}

impl Registry {
    /// Reads the value of a `&ConsumerRecord` or an `&OwnedRecord` as a `T`, with the schema that it
    /// was written with. A null is `None`. It waits only for a schema that is not cached.
    ///
    /// # Errors
    ///
    /// `Serialization`, with the partition, the offset and the schema's id, if the record is at
    /// fault. Otherwise an [outage](crate::Error::is_outage).
    #[inline]
    pub fn decode_value<'a, T: DeserializeOwned>(
        &self,
        record: impl Into<ConsumerRecord<'a>>,
    ) -> impl Future<Output = Result<Option<T>>> {
        self.decode(RecordPart::Value, record.into(), |payload| {
            payload.deserialize()
        })
    }

    /// As [`decode_value`](Self::decode_value), for the key.
    #[inline]
    pub fn decode_key<'a, T: DeserializeOwned>(
        &self,
        record: impl Into<ConsumerRecord<'a>>,
    ) -> impl Future<Output = Result<Option<T>>> {
        self.decode(RecordPart::Key, record.into(), |payload| {
            payload.deserialize()
        })
    }

    /// As [`decode_value`](Self::decode_value), with your own reading: for generated Protobuf types,
    /// as in `|payload| Order::decode(payload.bytes())`, or for a topic with several types.
    #[inline]
    pub fn decode_value_with<'a, T, E: Into<BoxError>>(
        &self,
        record: impl Into<ConsumerRecord<'a>>,
        read: impl FnOnce(Payload<'_>) -> Result<T, E>,
    ) -> impl Future<Output = Result<Option<T>>> {
        self.decode(RecordPart::Value, record.into(), read)
    }

    /// As [`decode_value_with`](Self::decode_value_with), for the key.
    #[inline]
    pub fn decode_key_with<'a, T, E: Into<BoxError>>(
        &self,
        record: impl Into<ConsumerRecord<'a>>,
        read: impl FnOnce(Payload<'_>) -> Result<T, E>,
    ) -> impl Future<Output = Result<Option<T>>> {
        self.decode(RecordPart::Key, record.into(), read)
    }

    #[inline]
    async fn decode<T, E: Into<BoxError>>(
        &self,
        part: RecordPart,
        record: ConsumerRecord<'_>,
        read: impl FnOnce(Payload<'_>) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let data = match part {
            RecordPart::Key => record.key(),
            RecordPart::Value => record.value(),
        };
        let Some(data) = data else {
            return Ok(None);
        };
        let header = record
            .headers()
            .filter(|it| it.key_bytes() == part.schema_id_header().as_bytes())
            .last();
        let header = header.and_then(|header| header.value());
        let Some((id, after_id)) = framing::read_id(header.unwrap_or(data)) else {
            return Err(locate(unframed(header, data), part, &record, None));
        };
        let fetched;
        let schema: &ParsedSchema = match self.catalog.pinned(id) {
            Some(schema) => schema,
            None => {
                // Boxed, so that the rare path does not add to the size of every call.
                let schema = Box::pin(self.catalog.by_id(id)).await;
                fetched = schema.map_err(|error| locate(error, part, &record, Some(id)))?;
                &fetched
            }
        };
        let bad = |cause: BoxError| {
            let error = Error::new(ErrorKind::Serialization, format_args!("{cause:.600}"))
                .with_source(cause);
            locate(error, part, &record, Some(id))
        };
        let Some((written_as, rest)) = schema.type_at(after_id) else {
            return Err(bad(
                "it names a message that the schema does not have".into()
            ));
        };
        let payload = Payload {
            bytes: if header.is_some() { data } else { rest },
            id,
            written_as,
            validates: self.options.validates_on_read,
        };
        read(payload).map(Some).map_err(|cause| bad(cause.into()))
    }
}

#[cold]
fn unframed(header: Option<&[u8]>, data: &[u8]) -> Error {
    let cause = match (header, data) {
        (Some(_), _) => "the header with its schema's id is damaged".into(),
        (None, [first @ 2..=u8::MAX, ..]) => {
            format!(
                "it starts with the byte {first:#04x}, so it was not written with a schema registry"
            )
        }
        (None, _) => format!("its {} bytes are too few to name a schema", data.len()),
    };
    Error::new(ErrorKind::Serialization, cause)
}

#[cold]
fn locate(
    error: Error,
    part: RecordPart,
    record: &ConsumerRecord<'_>,
    id: Option<SchemaId>,
) -> Error {
    let (partition, offset) = (record.topic_partition(), record.offset());
    let schema = id.map_or(String::new(), |id| format!(" with schema {id}"));
    error
        .context(format_args!(
            "cannot decode the {part} at offset {offset} of {partition}{schema}"
        ))
        .with_partition(partition)
        .with_offset(offset)
}
