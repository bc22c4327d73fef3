//! The three formats behind one face. Each is a library's work, within limits that are set here.

#[cfg(feature = "avro")]
mod avro;
#[cfg(feature = "json-schema")]
mod json_schema;
#[cfg(feature = "protobuf")]
mod protobuf;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::SchemaFormat;
use crate::error::{BoxError, Error, ErrorKind, Result};

/// A schema's text, and by their names those that it refers to, directly or not.
pub(crate) struct SchemaSources {
    pub(crate) text: Arc<str>,
    pub(crate) references: Vec<(String, Arc<str>)>,
}

pub(crate) enum ParsedSchema {
    #[cfg(feature = "avro")]
    Avro(avro::AvroSchema),
    #[cfg(feature = "protobuf")]
    Protobuf(protobuf::ProtoFile),
    #[cfg(feature = "json-schema")]
    Json(json_schema::JsonSchema),
}

/// What one key or value is. A Protobuf schema has several.
#[derive(Clone, Copy)]
pub(crate) enum SchemaType<'a> {
    #[cfg(feature = "avro")]
    Avro(&'a avro::AvroSchema),
    #[cfg(feature = "protobuf")]
    Protobuf(protobuf::ProtoMessage<'a>),
    #[cfg(feature = "json-schema")]
    Json(&'a json_schema::JsonSchema),
}

impl ParsedSchema {
    pub(crate) fn new(format: SchemaFormat, sources: SchemaSources) -> Result<Self> {
        let parsed = match format {
            #[cfg(feature = "avro")]
            SchemaFormat::Avro => avro::AvroSchema::new(&sources).map(Self::Avro),
            #[cfg(feature = "protobuf")]
            SchemaFormat::Protobuf => protobuf::ProtoFile::new(sources).map(Self::Protobuf),
            #[cfg(feature = "json-schema")]
            SchemaFormat::JsonSchema => json_schema::JsonSchema::new(sources).map(Self::Json),
            #[allow(unreachable_patterns)]
            _ => {
                let feature = format.to_string().to_ascii_lowercase().replace(' ', "-");
                return Err(crate::security::missing_feature(
                    &format!("a schema in {format}"),
                    &feature,
                )
                .into_outage());
            }
        };
        parsed.map_err(|cause| {
            Error::new(
                ErrorKind::Serialization,
                format_args!("the {format} schema is not valid: {cause:.600}"),
            )
        })
    }

    /// The type that the bytes after a schema's id select, and the rest of them.
    #[inline]
    pub(crate) fn type_at<'a>(&self, after_id: &'a [u8]) -> Option<(SchemaType<'_>, &'a [u8])> {
        match self {
            #[cfg(feature = "avro")]
            Self::Avro(schema) => Some((SchemaType::Avro(schema), after_id)),
            #[cfg(feature = "protobuf")]
            Self::Protobuf(file) => {
                let (message, rest) = file.message_at(after_id)?;
                Some((SchemaType::Protobuf(message), rest))
            }
            #[cfg(feature = "json-schema")]
            Self::Json(schema) => Some((SchemaType::Json(schema), after_id)),
        }
    }

    /// The type to write, and the path by which a record selects it. Only Protobuf heeds `name`.
    #[cfg_attr(not(feature = "protobuf"), expect(unused_variables))]
    pub(super) fn find_type(&self, name: Option<&str>) -> Result<(SchemaType<'_>, Vec<usize>)> {
        match self {
            #[cfg(feature = "avro")]
            Self::Avro(schema) => Ok((SchemaType::Avro(schema), Vec::new())),
            #[cfg(feature = "protobuf")]
            Self::Protobuf(file) => match file.find_message(name) {
                Some((message, path)) => Ok((SchemaType::Protobuf(message), path)),
                None => {
                    let cause = format!("the schema has no message {}", name.unwrap_or("at all"));
                    Err(Error::new(ErrorKind::Serialization, cause))
                }
            },
            #[cfg(feature = "json-schema")]
            Self::Json(schema) => Ok((SchemaType::Json(schema), Vec::new())),
        }
    }
}

/// Evaluates `$call` with `$inner` bound to what any format has.
macro_rules! in_any_format {
    ($type:expr, $inner:ident => $call:expr) => {
        match $type {
            #[cfg(feature = "avro")]
            SchemaType::Avro($inner) => $call,
            #[cfg(feature = "protobuf")]
            SchemaType::Protobuf($inner) => $call,
            #[cfg(feature = "json-schema")]
            SchemaType::Json($inner) => $call,
        }
    };
}

impl<'a> SchemaType<'a> {
    pub(super) fn format(self) -> SchemaFormat {
        in_any_format!(self, inner => inner.format())
    }

    pub(super) fn name(self) -> Option<&'a str> {
        in_any_format!(self, inner => inner.name())
    }

    pub(super) fn serialize<T: Serialize + ?Sized>(
        self,
        value: &T,
        bytes: &mut Vec<u8>,
    ) -> Result<(), BoxError> {
        in_any_format!(self, inner => inner.serialize(value, bytes))
    }

    /// `validates` is for JSON Schema, whose data can be read without it.
    #[inline]
    #[cfg_attr(not(feature = "json-schema"), expect(unused_variables))]
    pub(super) fn deserialize<'de, T: Deserialize<'de>>(
        self,
        bytes: &'de [u8],
        validates: bool,
    ) -> Result<T, BoxError> {
        #[cfg(feature = "json-schema")]
        if validates && let SchemaType::Json(schema) = self {
            schema.validate(&serde_json::from_slice(bytes)?)?;
        }
        in_any_format!(self, inner => inner.deserialize(bytes))
    }

    pub(crate) fn to_json(self, bytes: &[u8]) -> Result<String, BoxError> {
        in_any_format!(self, inner => inner.to_json(bytes))
    }
}
