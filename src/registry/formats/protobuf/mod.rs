//! Protobuf, on `protox` and `prost-reflect`. Generated types need neither: they get the bytes.

mod built_in;

use std::sync::{Arc, OnceLock};

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use prost_reflect::{
    DescriptorPool, DynamicMessage, MessageDescriptor, ReflectMessage, SerializeOptions,
    prost::Message, prost_types::DescriptorProto,
};
use protox::file::{File, FileResolver, GoogleFileResolver};
use serde::{Deserialize, Serialize};

use super::SchemaSources;
use crate::{
    error::BoxError,
    registry::{SchemaFormat, framing},
};

/// A schema has no name of its own. No import has this one.
const ROOT_FILE: &str = "(schema).proto";

const ANY: &str = "google.protobuf.Any";
const DEEPEST: usize = 100;

pub(crate) struct ProtoFile {
    messages: Vec<MessageNode>,
    files: ProtoSources,
    /// Made at its first use, so that an import which the registry leaves out does not stop
    /// generated types from being read.
    pool: OnceLock<Result<DescriptorPool, String>>,
}

struct MessageNode {
    full_name: String,
    nested: Vec<MessageNode>,
}

#[derive(Clone, Copy)]
pub(crate) struct ProtoMessage<'a> {
    file: &'a ProtoFile,
    full_name: &'a str,
}

/// The only place where an import is looked for, beside those that are built in.
#[derive(Clone)]
struct ProtoSources(Vec<(String, Arc<str>)>);

impl FileResolver for ProtoSources {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        let Some((_, text)) = self.0.iter().find(|(known, _)| known == name) else {
            return match built_in::source(name) {
                Some(text) => File::from_source(name, &text),
                None => GoogleFileResolver::new().open_file(name),
            };
        };
        // Source has spaces and braces, so it is never base64.
        let Ok(bytes) = BASE64.decode(text.trim()) else {
            return File::from_source(name, text);
        };
        let mut descriptor = prost_reflect::prost_types::FileDescriptorProto::decode(&*bytes)
            .map_err(protox::Error::new)?;
        descriptor.name = Some(name.into());
        Ok(File::from_file_descriptor_proto(descriptor))
    }
}

impl ProtoFile {
    pub(super) fn new(
        SchemaSources {
            text,
            mut references,
        }: SchemaSources,
    ) -> Result<Self, BoxError> {
        // Confluent's serializer for Java counts the messages that the text spells out.
        let counts_map_entries = text.contains("map_entry") || !text.contains('{');
        references.insert(0, (ROOT_FILE.into(), text));
        let files = ProtoSources(references);
        let root = files.open_file(ROOT_FILE)?;
        let root = root.file_descriptor_proto();
        Ok(Self {
            messages: nodes(root.package(), &root.message_type, counts_map_entries),
            files,
            pool: OnceLock::new(),
        })
    }

    /// The message whose path starts `bytes`, and the rest of them.
    #[inline]
    pub(super) fn message_at<'a>(&self, bytes: &'a [u8]) -> Option<(ProtoMessage<'_>, &'a [u8])> {
        let (mut level, mut full_name) = (&self.messages, "");
        let rest = framing::read_message_path(bytes, |index| {
            let node = level.get(index)?;
            (level, full_name) = (&node.nested, &node.full_name);
            Some(())
        })?;
        Some((
            ProtoMessage {
                file: self,
                full_name,
            },
            rest,
        ))
    }

    /// The first message, or the outermost one whose full name ends with `name`, and its path.
    pub(super) fn find_message(
        &self,
        name: Option<&str>,
    ) -> Option<(ProtoMessage<'_>, Vec<usize>)> {
        let is_wanted = |full_name: &str| match name.map(|name| full_name.strip_suffix(name)) {
            Some(start) => start.is_some_and(|start| start.is_empty() || start.ends_with('.')),
            None => true,
        };
        let mut levels = std::collections::VecDeque::from([(Vec::new(), &self.messages)]);
        while let Some((path, level)) = levels.pop_front() {
            for (index, node) in level.iter().enumerate() {
                let path = [&path[..], &[index]].concat();
                if is_wanted(&node.full_name) {
                    return Some((
                        ProtoMessage {
                            file: self,
                            full_name: &node.full_name,
                        },
                        path,
                    ));
                }
                levels.push_back((path, &node.nested));
            }
        }
        None
    }
}

fn nodes(scope: &str, messages: &[DescriptorProto], counts_map_entries: bool) -> Vec<MessageNode> {
    let node = |message: &DescriptorProto| {
        let full_name = format!("{scope}.{}", message.name())
            .trim_start_matches('.')
            .to_owned();
        MessageNode {
            nested: nodes(&full_name, &message.nested_type, counts_map_entries),
            full_name,
        }
    };
    let is_map_entry = |message: &DescriptorProto| {
        message.options.as_ref().is_some_and(|options| {
            let mut raw = options
                .uninterpreted_option
                .iter()
                .flat_map(|option| &option.name);
            options.map_entry() || raw.any(|part| part.name_part == "map_entry")
        })
    };
    messages
        .iter()
        .filter(|message| counts_map_entries || !is_map_entry(message))
        .map(node)
        .collect()
}

impl<'a> ProtoMessage<'a> {
    pub(super) fn format(self) -> SchemaFormat {
        SchemaFormat::Protobuf
    }

    pub(super) fn name(self) -> Option<&'a str> {
        Some(self.full_name)
    }

    pub(super) fn serialize<T: Serialize + ?Sized>(
        self,
        value: &T,
        bytes: &mut Vec<u8>,
    ) -> Result<(), BoxError> {
        let mut tree = serde_value::to_value(value)?;
        adapt_to_json(&mut tree);
        let message = DynamicMessage::deserialize(self.descriptor()?, serde_json::to_value(tree)?)?;
        Ok(message.encode(bytes)?)
    }

    pub(super) fn deserialize<'de, T: Deserialize<'de>>(self, bytes: &[u8]) -> Result<T, BoxError> {
        let message = self.decode(bytes)?;
        let json = message.serialize_with_options(serde_json::value::Serializer, &json_form())?;
        Ok(T::deserialize(json)?)
    }

    pub(super) fn to_json(self, bytes: &[u8]) -> Result<String, BoxError> {
        let mut json = Vec::new();
        let message = self.decode(bytes)?;
        message
            .serialize_with_options(&mut serde_json::Serializer::new(&mut json), &json_form())?;
        Ok(String::from_utf8(json)?)
    }

    fn decode(self, bytes: &[u8]) -> Result<DynamicMessage, BoxError> {
        let message = DynamicMessage::decode(self.descriptor()?, bytes)?;
        if message
            .descriptor()
            .parent_pool()
            .get_message_by_name(ANY)
            .is_some()
        {
            check_depth(&message, 0)?;
        }
        Ok(message)
    }

    fn descriptor(self) -> Result<MessageDescriptor, BoxError> {
        let pool = self.file.pool.get_or_init(|| {
            let mut compiler = protox::Compiler::with_file_resolver(self.file.files.clone());
            match compiler.open_file(ROOT_FILE) {
                Ok(compiler) => Ok(compiler.descriptor_pool()),
                Err(cause) => Err(format!("the schema is not valid: {cause}")),
            }
        });
        let found = pool
            .as_ref()
            .map_err(String::clone)?
            .get_message_by_name(self.full_name);
        Ok(found.ok_or("the schema has no such message")?)
    }
}

/// The library's limit starts anew inside each `Any`.
fn check_depth(message: &DynamicMessage, depth: usize) -> Result<(), BoxError> {
    if depth > DEEPEST {
        return Err("recursion limit reached".into());
    }
    let descriptor = message.descriptor();
    if descriptor.full_name() == ANY
        && let (Some(url), Some(bytes)) = (
            message.get_field_by_number(1),
            message.get_field_by_number(2),
        )
        && let Some(inner) = url.as_str().and_then(|url| {
            descriptor
                .parent_pool()
                .get_message_by_name(url.rsplit('/').next()?)
        })
        && let Some(bytes) = bytes.as_bytes()
    {
        return check_depth(&DynamicMessage::decode(inner, bytes.clone())?, depth + 1);
    }
    for (_, value) in message.fields() {
        let values = value
            .as_list()
            .into_iter()
            .flatten()
            .chain(value.as_map().into_iter().flat_map(|map| map.values()));
        for inner in values.chain([value]).filter_map(|value| value.as_message()) {
            check_depth(inner, depth + 1)?;
        }
    }
    Ok(())
}

/// `serde_json` would write these numbers as null, which is 0 to Protobuf, and bytes as an array.
fn adapt_to_json(tree: &mut serde_value::Value) {
    use serde_value::Value::{Bytes, F32, F64, Map, Newtype, Option, Seq, String};
    let word = |number: f64| String(number.to_string().replace("inf", "Infinity"));
    match tree {
        F32(number) if !number.is_finite() => *tree = word((*number).into()),
        F64(number) if !number.is_finite() => *tree = word(*number),
        Bytes(bytes) => *tree = String(BASE64.encode(bytes)),
        Option(Some(inner)) | Newtype(inner) => adapt_to_json(inner),
        Seq(items) => items.iter_mut().for_each(adapt_to_json),
        Map(entries) => entries.values_mut().for_each(adapt_to_json),
        _ => {}
    }
}

/// The form that a Rust struct expects: fields as the schema names them, all present, with numbers
/// as numbers.
fn json_form() -> SerializeOptions {
    SerializeOptions::new()
        .use_proto_field_name(true)
        .skip_default_fields(false)
        .stringify_64_bit_integers(false)
}
