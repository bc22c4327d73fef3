//! Avro. `serde_avro_fast` parses schemas and reads data.
//!
//! `apache-avro` reads a record only into a struct of the same name and number types, and allocates
//! whatever a length asks for. Neither library's writer is used: see `writer`.

mod lenient;
mod linker;
mod writer;

use std::io::BufRead;

use serde::{Deserialize, Serialize, de::value::BorrowedBytesDeserializer};
use serde_avro_fast::de::{DeserializerConfig, DeserializerState, read::SliceRead};

use self::{lenient::Lenient, linker::LinkedSchema};
use super::SchemaSources;
use crate::{error::BoxError, registry::SchemaFormat};

const DEEPEST: usize = 64;

pub(crate) struct AvroSchema {
    linked: LinkedSchema,
    parsed: serde_avro_fast::Schema,
    /// Confluent's serializers write a value of the schema `"bytes"` without its length.
    is_raw_bytes: bool,
}

impl AvroSchema {
    pub(super) fn new(sources: &SchemaSources) -> Result<Self, BoxError> {
        let linked = LinkedSchema::new(sources)?;
        Ok(Self {
            parsed: linked.root.to_string().parse()?,
            is_raw_bytes: linked.root == "bytes"
                || linked.root == serde_json::json!({"type": "bytes"}),
            linked,
        })
    }

    pub(super) fn format(&self) -> SchemaFormat {
        SchemaFormat::Avro
    }

    pub(super) fn name(&self) -> Option<&str> {
        self.linked.root["name"].as_str()
    }

    pub(super) fn serialize<T: Serialize + ?Sized>(
        &self,
        value: &T,
        bytes: &mut Vec<u8>,
    ) -> Result<(), BoxError> {
        let value = serde_value::to_value(value)?;
        if self.is_raw_bytes {
            bytes.extend(writer::as_bytes(&value).ok_or("it is not bytes")?);
            return Ok(());
        }
        Ok(writer::write(&self.linked, &value, bytes)?)
    }

    #[inline]
    pub(super) fn deserialize<'de, T: Deserialize<'de>>(
        &self,
        bytes: &'de [u8],
    ) -> Result<T, BoxError> {
        if self.is_raw_bytes {
            let raw = BorrowedBytesDeserializer::<serde::de::value::Error>::new(bytes);
            return Ok(T::deserialize(Lenient(raw))?);
        }
        let mut reader = self.reader(bytes);
        let value = T::deserialize(Lenient(reader.deserializer()))?;
        check_all_read(reader)?;
        Ok(value)
    }

    pub(super) fn to_json(&self, bytes: &[u8]) -> Result<String, BoxError> {
        if self.is_raw_bytes {
            return Ok(serde_json::to_string(bytes)?);
        }
        let (mut reader, mut json) = (self.reader(bytes), Vec::new());
        serde_transcode::transcode(
            reader.deserializer(),
            &mut serde_json::Serializer::new(&mut json),
        )?;
        check_all_read(reader)?;
        Ok(String::from_utf8(json)?)
    }

    #[inline]
    fn reader<'de>(&self, bytes: &'de [u8]) -> DeserializerState<'_, SliceRead<'de>> {
        let mut config = DeserializerConfig::new(&self.parsed);
        // The linker has made sure that every item takes a byte.
        config.max_seq_size = bytes.len();
        config.allowed_depth = DEEPEST;
        DeserializerState::with_config(SliceRead::new(bytes), config)
    }
}

/// Avro has no tags, so bytes that are left over are often the only sign of a wrong schema.
#[inline]
fn check_all_read(reader: DeserializerState<'_, SliceRead<'_>>) -> Result<(), BoxError> {
    match reader.into_reader().fill_buf()?.len() {
        0 => Ok(()),
        left => {
            Err(format!("{left} bytes are left over, so it was written with another schema").into())
        }
    }
}
