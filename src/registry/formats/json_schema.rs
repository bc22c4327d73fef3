//! JSON Schema, on `serde_json` and `jsonschema`.

use std::sync::{Arc, OnceLock};

use jsonschema::{Retrieve, Uri, Validator};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::SchemaSources;
use crate::{error::BoxError, registry::SchemaFormat};

pub(crate) struct JsonSchema {
    root: Value,
    references: ReferencedJson,
    /// Made at its first use, so that a schema which the library refuses does not stop reading.
    validator: OnceLock<Result<Validator, String>>,
}

/// The only place where a `$ref` is looked for. Nothing is fetched, and no file is read.
#[derive(Clone)]
struct ReferencedJson(Vec<(String, Arc<str>)>);

impl Retrieve for ReferencedJson {
    fn retrieve(&self, uri: &Uri<String>) -> Result<Value, BoxError> {
        let is_named = |name: &str| {
            let start = uri
                .as_str()
                .strip_suffix(name.trim_start_matches(['.', '/']));
            start.is_some_and(|start| start.is_empty() || start.ends_with('/'))
        };
        let found = self
            .0
            .iter()
            .filter(|(name, _)| is_named(name))
            .max_by_key(|(name, _)| name.len());
        Ok(serde_json::from_str(
            &found.ok_or("it is not among the schema's references")?.1,
        )?)
    }
}

impl JsonSchema {
    pub(super) fn new(sources: SchemaSources) -> Result<Self, BoxError> {
        Ok(Self {
            root: serde_json::from_str(&sources.text)?,
            references: ReferencedJson(sources.references),
            validator: OnceLock::new(),
        })
    }

    pub(super) fn format(&self) -> SchemaFormat {
        SchemaFormat::JsonSchema
    }

    pub(super) fn name(&self) -> Option<&str> {
        self.root["title"].as_str()
    }

    pub(super) fn serialize<T: Serialize + ?Sized>(
        &self,
        value: &T,
        bytes: &mut Vec<u8>,
    ) -> Result<(), BoxError> {
        let start = bytes.len();
        serde_json::to_writer(&mut *bytes, value)?;
        self.validate(&serde_json::from_slice(&bytes[start..])?)
    }

    #[inline]
    pub(super) fn deserialize<'de, T: Deserialize<'de>>(
        &self,
        bytes: &'de [u8],
    ) -> Result<T, BoxError> {
        Ok(serde_json::from_slice(bytes)?)
    }

    pub(super) fn to_json(&self, bytes: &[u8]) -> Result<String, BoxError> {
        serde_json::from_slice::<Value>(bytes)?;
        Ok(str::from_utf8(bytes)?.into())
    }

    /// The error names the place, and leaves the data out.
    pub(super) fn validate(&self, value: &Value) -> Result<(), BoxError> {
        let validator = self.validator.get_or_init(|| {
            let mut options = jsonschema::options().with_retriever(self.references.clone());
            if self.root.get("$schema").is_none() {
                options = options.with_draft(jsonschema::Draft::Draft7);
            }
            options
                .build(&self.root)
                .map_err(|cause| format!("the schema is not valid: {cause}"))
        });
        let outcome = validator.as_ref().map_err(String::clone)?.validate(value);
        outcome
            .map_err(|fault| format!("at \"{}\": {}", fault.instance_path(), fault.masked()).into())
    }
}
