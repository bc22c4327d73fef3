//! A schema as text, with the schemas that it refers to.

use std::{fmt, sync::Arc};

/// The language of a schema.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SchemaFormat {
    /// It needs the feature `avro`.
    Avro,
    /// It needs the feature `protobuf`.
    Protobuf,
    /// It needs the feature `json-schema`.
    JsonSchema,
}

impl SchemaFormat {
    /// The registry's `schemaType`.
    pub(super) fn wire_name(self) -> &'static str {
        match self {
            Self::Avro => "AVRO",
            Self::Protobuf => "PROTOBUF",
            Self::JsonSchema => "JSON",
        }
    }
}

/// The text of a schema, and its references. It is parsed when it is first used.
#[derive(Clone, Debug)]
#[doc(alias("ParsedSchema", "AvroSchema", "ProtobufSchema"))]
pub struct Schema {
    pub(super) format: SchemaFormat,
    pub(super) text: Arc<str>,
    pub(super) references: Vec<(String, ReferenceTarget)>,
}

#[derive(Clone, Debug)]
pub(super) enum ReferenceTarget {
    Given(Schema),
    Registered { subject: String, version: i32 },
}

impl Schema {
    /// The JSON of an `.avsc` file.
    pub fn avro(text: impl AsRef<str>) -> Self {
        Self::new(SchemaFormat::Avro, text.as_ref())
    }

    /// The text of a `.proto` file.
    pub fn protobuf(text: impl AsRef<str>) -> Self {
        Self::new(SchemaFormat::Protobuf, text.as_ref())
    }

    /// A JSON Schema.
    pub fn json_schema(text: impl AsRef<str>) -> Self {
        Self::new(SchemaFormat::JsonSchema, text.as_ref())
    }

    pub(super) fn new(format: SchemaFormat, text: &str) -> Self {
        Self {
            format,
            text: text.trim_start_matches('\u{feff}').into(),
            references: Vec::new(),
        }
    }

    /// Adds a schema that this one refers to by `name`: an Avro type's full name, the path of an
    /// `import`, or the target of a `$ref`. Its subject is that name.
    #[must_use]
    pub fn with_reference(mut self, name: impl Into<String>, schema: Schema) -> Self {
        self.references
            .push((name.into(), ReferenceTarget::Given(schema)));
        self
    }

    /// As [`with_reference`](Self::with_reference), for a schema that the registry has already.
    #[must_use]
    pub fn with_registered_reference(
        mut self,
        name: impl Into<String>,
        subject: impl Into<String>,
        version: i32,
    ) -> Self {
        let subject = subject.into();
        self.references.push((
            name.into(),
            ReferenceTarget::Registered { subject, version },
        ));
        self
    }

    /// Its language.
    pub fn format(&self) -> SchemaFormat {
        self.format
    }

    /// Its text. A registry may give that of a Protobuf schema as a descriptor in base64.
    pub fn text(&self) -> &str {
        &self.text
    }
}

/// One version of a subject.
#[derive(Clone, Debug)]
#[doc(alias = "SchemaMetadata")]
pub struct RegisteredSchema {
    pub(super) id: i32,
    pub(super) version: i32,
    pub(super) schema: Schema,
}

impl RegisteredSchema {
    /// The number by which records name it.
    pub fn id(&self) -> i32 {
        self.id
    }

    /// Its place in its subject, from 1.
    pub fn version(&self) -> i32 {
        self.version
    }

    /// The schema, as the registry has it.
    pub fn schema(&self) -> &Schema {
        &self.schema
    }
}

impl fmt::Display for SchemaFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Avro => "Avro",
            Self::Protobuf => "Protobuf",
            Self::JsonSchema => "JSON Schema",
        })
    }
}
