//! The flags with which `produce` and `consume` use a schema registry.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use ottla::{
    Config, ConsumerRecord,
    registry::{Encoder, Payload, Registry, Schema},
};
use serde_json::Value;

use crate::{Result, files::read_text};

const LARGEST_SCHEMA_FILE_MIB: u64 = 4;
const MOST_IMPORTS: usize = 200;

#[derive(Args)]
#[command(next_help_heading = "Schema registry")]
pub struct EncodeArgs {
    /// Read each value as JSON, and write it with this subject's latest schema
    #[arg(long)]
    subject: Option<String>,
    /// The same with the schema in this .avsc, .proto or .json file, which is registered under
    /// --subject or TOPIC-value
    #[arg(long, value_name = "FILE")]
    schema_file: Option<PathBuf>,
    /// The Protobuf message, if it is not the schema's first
    #[arg(long, value_name = "NAME")]
    message_type: Option<String>,
    #[command(flatten)]
    registry: RegistryArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Schema registry")]
pub struct DecodeArgs {
    /// Print each value as JSON
    #[arg(long, value_name = "HOW")]
    decode: Option<Decoding>,
    /// The same for the key, which --json and --format show
    #[arg(long, value_name = "HOW")]
    decode_key: Option<Decoding>,
    #[command(flatten)]
    registry: RegistryArgs,
}

#[derive(Args)]
struct RegistryArgs {
    /// The registry's URL, in place of schema.registry.url
    #[arg(long, value_name = "URL")]
    registry: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Decoding {
    /// With the schema that the record names
    Registry,
}

impl RegistryArgs {
    fn connect(&self, config: &Config) -> Result<Registry> {
        Ok(match &self.registry {
            Some(url) => Registry::new(&config.clone().set("schema.registry.url", url))?,
            None => Registry::new(config)?,
        })
    }
}

impl EncodeArgs {
    /// `None` if lines are written as they are.
    pub fn encoder(&self, config: &Config) -> Result<Option<Encoder>> {
        let mut encoder = match (&self.schema_file, &self.subject) {
            (Some(path), _) => self.registry.connect(config)?.encoder(read_schema(path)?),
            (None, Some(_)) => self.registry.connect(config)?.latest_encoder(),
            (None, None) if self.message_type.is_none() && self.registry.registry.is_none() => {
                return Ok(None);
            }
            (None, None) => {
                return Err("--registry and --message-type need --subject or --schema-file".into());
            }
        };
        if let Some(subject) = &self.subject {
            encoder = encoder.subject(subject);
        }
        if let Some(message) = &self.message_type {
            encoder = encoder.message(message);
        }
        Ok(Some(encoder))
    }
}

/// JSON's `null` is a tombstone.
pub async fn encode(encoder: &Encoder, topic: &str, json: &[u8]) -> Result<Option<Vec<u8>>> {
    let value: Option<Value> =
        serde_json::from_slice(json).map_err(|cause| format!("the value is not JSON: {cause}"))?;
    Ok(encoder.encode_nullable(topic, value.as_ref()).await?)
}

fn read_schema(path: &Path) -> Result<Schema> {
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    match extension.to_str() {
        Some("avsc") => Ok(Schema::avro(read_text(path, LARGEST_SCHEMA_FILE_MIB)?)),
        Some("json") => Ok(Schema::json_schema(read_text(
            path,
            LARGEST_SCHEMA_FILE_MIB,
        )?)),
        Some("proto") => read_proto(path, path.parent().unwrap_or(Path::new("")), &mut 0),
        _ => Err(format!("{} must end in .avsc, .proto or .json", path.display()).into()),
    }
}

/// Each import that is a file under `root` becomes a reference.
fn read_proto(path: &Path, root: &Path, imports: &mut usize) -> Result<Schema> {
    let text = read_text(path, LARGEST_SCHEMA_FILE_MIB)?;
    let mut schema = Schema::protobuf(&text);
    let statements = text
        .lines()
        .filter(|line| line.trim_start().starts_with("import"));
    for name in statements.filter_map(|line| line.split(['"', '\'']).nth(1)) {
        if !name.starts_with("google/protobuf/") && root.join(name).is_file() {
            *imports += 1;
            if *imports > MOST_IMPORTS {
                return Err(format!(
                    "{} has over {MOST_IMPORTS} imports, or a cycle of them",
                    path.display()
                )
                .into());
            }
            schema = schema.with_reference(name, read_proto(&root.join(name), root, imports)?);
        }
    }
    Ok(schema)
}

#[derive(Default)]
pub struct RecordDecoder {
    keys: Option<Registry>,
    values: Option<Registry>,
}

/// The parts that were asked for. A null is JSON's.
#[derive(Default)]
pub struct DecodedParts {
    pub key: Option<Value>,
    pub value: Option<Value>,
}

impl DecodeArgs {
    pub fn decoder(&self, config: &Config) -> Result<RecordDecoder> {
        if self.decode.is_none() && self.decode_key.is_none() {
            return match self.registry.registry {
                Some(_) => Err("--registry needs --decode registry".into()),
                None => Ok(RecordDecoder::default()),
            };
        }
        let registry = self.registry.connect(config)?;
        Ok(RecordDecoder {
            keys: self.decode_key.map(|Decoding::Registry| registry.clone()),
            values: self.decode.map(|Decoding::Registry| registry),
        })
    }
}

impl RecordDecoder {
    pub fn is_used(&self) -> bool {
        self.keys.is_some() || self.values.is_some()
    }

    pub async fn decode(&self, record: &ConsumerRecord<'_>) -> Result<DecodedParts> {
        let as_json = |payload: Payload<'_>| -> Result<Value> {
            Ok(serde_json::from_str(&payload.to_json()?)?)
        };
        let mut parts = DecodedParts::default();
        if let Some(registry) = &self.keys {
            parts.key = Some(
                registry
                    .decode_key_with(record, as_json)
                    .await?
                    .unwrap_or_default(),
            );
        }
        if let Some(registry) = &self.values {
            parts.value = Some(
                registry
                    .decode_value_with(record, as_json)
                    .await?
                    .unwrap_or_default(),
            );
        }
        Ok(parts)
    }
}
