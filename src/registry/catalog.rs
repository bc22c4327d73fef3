//! Schemas from the registry: finding and registering them, following their references, and keeping
//! them parsed.

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
};

use futures_util::future::BoxFuture;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::{
    RegisteredSchema, Schema, SchemaFormat,
    cache::LookupCache,
    client::{NotFoundReply, RegistryClient},
    formats::{ParsedSchema, SchemaSources},
    framing::SchemaId,
    options::RegistryOptions,
    schema::ReferenceTarget,
};
use crate::{
    config::Config,
    error::{Error, ErrorKind, Result},
    types::FOR_EVER,
};

const MOST_REFERENCES: usize = 200;
const MOST_SCHEMA_BYTES: usize = 16 << 20;

/// A topic has few schemas, and their ids are close together.
const PINNED_SLOTS: usize = 64;

const ESCAPED_IN_A_SUBJECT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

pub(super) struct SchemaCatalog {
    pub(super) client: RegistryClient,
    normalize: bool,
    /// The first schema that came for each slot. Reading one takes no lock and counts no reference.
    pinned: [OnceLock<(SchemaId, Arc<ParsedSchema>)>; PINNED_SLOTS],
    by_id: LookupCache<SchemaId, Arc<ParsedSchema>>,
}

impl SchemaCatalog {
    pub(super) fn new(config: &Config, options: RegistryOptions) -> Result<Self> {
        Ok(Self {
            client: RegistryClient::new(config, options.timeout)?,
            normalize: options.normalize,
            pinned: [const { OnceLock::new() }; PINNED_SLOTS],
            by_id: LookupCache::new(options.cache_capacity, FOR_EVER),
        })
    }

    #[inline]
    pub(super) fn pinned(&self, id: SchemaId) -> Option<&ParsedSchema> {
        let (holder, schema) = self.pinned[slot(id)].get()?;
        (*holder == id).then_some(schema)
    }

    pub(super) async fn by_id(self: &Arc<Self>, id: SchemaId) -> Result<Arc<ParsedSchema>> {
        let look_up = || {
            let catalog = self.clone();
            async move { catalog.parse(&catalog.fetch(id).await?).await }
        };
        let schema = self.by_id.get(&self.client.runtime, &id, look_up).await?;
        self.pinned[slot(id)].get_or_init(|| (id, schema.clone()));
        Ok(schema)
    }

    async fn fetch(&self, id: SchemaId) -> Result<Schema> {
        let SchemaId::Guid(_) = id else {
            return schema_in(
                &self
                    .client
                    .call(&format!("/schemas/ids/{id}"), None)
                    .await?,
            );
        };
        match self
            .client
            .call(&format!("/schemas/guids/{id}"), None)
            .await
        {
            // Older registries lack the path. One that knows the other path is no outage.
            Err(error) if error.is_outage() && error.detail::<NotFoundReply>().is_some() => {
                match self.client.call("/schemas/ids/1", None).await {
                    Err(outage) if outage.is_outage() => Err(outage),
                    _ => Err(Error::new(
                        ErrorKind::Serialization,
                        "the schema registry knows no schema by a GUID",
                    )),
                }
            }
            reply => schema_in(&reply?),
        }
    }

    /// `version` is a number, or `latest`.
    pub(super) async fn version(&self, subject: &str, version: &str) -> Result<RegisteredSchema> {
        // Old records may refer to a version that has since been deleted.
        let query = if version == "latest" {
            ""
        } else {
            "?deleted=true"
        };
        let path = format!("{}/versions/{version}{query}", subject_path(subject));
        let reply = self
            .client
            .call(&path, None)
            .await
            .and_then(|reply| registered_in(&reply));
        reply.map_err(|error| {
            error.context(format_args!(
                "cannot get version {version} of the subject {subject}"
            ))
        })
    }

    /// The version of `subject` that is `schema`. With `registers` it is added if it is missing.
    pub(super) fn find<'a>(
        &'a self,
        subject: &'a str,
        schema: &'a Schema,
        registers: bool,
    ) -> BoxFuture<'a, Result<RegisteredSchema>> {
        Box::pin(async move {
            let mut references = Vec::new();
            for (name, target) in &schema.references {
                let (subject, version) = match target {
                    ReferenceTarget::Given(schema) => {
                        (name, self.find(name, schema, registers).await?.version)
                    }
                    ReferenceTarget::Registered { subject, version } => (subject, *version),
                };
                references.push(json!({"name": name, "subject": subject, "version": version}));
            }
            let body = json!({"schemaType": schema.format.wire_name(), "schema": &*schema.text, "references": references});
            let (path, query) = (
                subject_path(subject),
                format!("?normalize={}", self.normalize),
            );
            if registers {
                let added = self
                    .client
                    .call(&format!("{path}/versions{query}"), Some(&body))
                    .await;
                added.map_err(|error| {
                    error.context(format_args!("cannot register a schema under {subject}"))
                })?;
            }
            // Older registries tell the version only here.
            let reply = self
                .client
                .call(&format!("{path}{query}"), Some(&body))
                .await;
            let found = reply.and_then(|reply| registered_in(&reply));
            found.map_err(|error| {
                error.context(format_args!("cannot find the schema under {subject}"))
            })
        })
    }

    pub(super) async fn parse(&self, schema: &Schema) -> Result<Arc<ParsedSchema>> {
        let mut sources = SchemaSources {
            text: schema.text.clone(),
            references: Vec::new(),
        };
        let (mut pending, mut seen, mut bytes) = (schema.references.clone(), BTreeSet::new(), 0);
        while let Some((name, target)) = pending.pop() {
            if !seen.insert(name.clone()) {
                continue;
            }
            let referred = match target {
                ReferenceTarget::Given(schema) => schema,
                ReferenceTarget::Registered {
                    subject,
                    version: -1,
                } => self.version(&subject, "latest").await?.schema,
                ReferenceTarget::Registered { subject, version } => {
                    self.version(&subject, &version.to_string()).await?.schema
                }
            };
            bytes += referred.text.len();
            if seen.len() > MOST_REFERENCES || bytes > MOST_SCHEMA_BYTES {
                let cause = format_args!(
                    "the schema has over {MOST_REFERENCES} references, or over 16 MiB of them"
                );
                return Err(Error::new(ErrorKind::Serialization, cause));
            }
            pending.extend(referred.references);
            sources.references.push((name, referred.text));
        }
        ParsedSchema::new(schema.format, sources).map(Arc::new)
    }
}

#[inline]
fn slot(id: SchemaId) -> usize {
    match id {
        SchemaId::Number(number) => number as usize % PINNED_SLOTS,
        SchemaId::Guid(guid) => guid as usize % PINNED_SLOTS,
    }
}

fn subject_path(subject: &str) -> String {
    format!(
        "/subjects/{}",
        utf8_percent_encode(subject, ESCAPED_IN_A_SUBJECT)
    )
}

fn registered_in(reply: &Value) -> Result<RegisteredSchema> {
    Ok(RegisteredSchema {
        id: number_in(reply, "id")?,
        version: number_in(reply, "version")?,
        schema: schema_in(reply)?,
    })
}

fn schema_in(reply: &Value) -> Result<Schema> {
    let format = match reply["schemaType"].as_str().unwrap_or("AVRO") {
        "AVRO" => SchemaFormat::Avro,
        "PROTOBUF" => SchemaFormat::Protobuf,
        "JSON" => SchemaFormat::JsonSchema,
        other => {
            return Err(Error::new(
                ErrorKind::Serialization,
                format_args!("schemas of the type {other:.50} are not supported"),
            ));
        }
    };
    let mut schema = Schema::new(format, text_in(reply, "schema")?);
    for reference in reply["references"].as_array().into_iter().flatten() {
        let (name, subject) = (text_in(reference, "name")?, text_in(reference, "subject")?);
        schema = schema.with_registered_reference(name, subject, number_in(reference, "version")?);
    }
    Ok(schema)
}

fn text_in<'a>(reply: &'a Value, field: &str) -> Result<&'a str> {
    reply[field].as_str().ok_or_else(|| lacks(field))
}

fn number_in(reply: &Value, field: &str) -> Result<i32> {
    reply[field]
        .as_i64()
        .and_then(|number| number.try_into().ok())
        .ok_or_else(|| lacks(field))
}

fn lacks(field: &str) -> Error {
    Error::new(
        ErrorKind::Protocol,
        format_args!("the schema registry's reply has no {field}"),
    )
    .into_outage()
}
