//! Makes one schema of a text and its references, with every name in full, and refuses one that
//! would let little data cause much work.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::{error::BoxError, registry::formats::SchemaSources};

const PRIMITIVES: [&str; 8] = [
    "null", "boolean", "int", "long", "float", "double", "bytes", "string",
];
const DEEPEST: usize = 128;

/// Nulls and empty records take no bytes, so the data's size does not bound their number.
const MOST_VALUES_WITHOUT_BYTES: u64 = 16;

/// The library's check for cycles walks a record once for each way to it.
const MOST_RECORDS_IN_A_RECORD: u64 = 100_000;

pub(super) struct LinkedSchema {
    /// Each named type is defined where it is first used.
    pub(super) root: Value,
    /// By full name. In these, every named type is only named.
    pub(super) definitions: BTreeMap<String, Value>,
}

impl LinkedSchema {
    pub(super) fn new(sources: &SchemaSources) -> Result<Self, BoxError> {
        let mut linker = AvroLinker::default();
        let mut root = serde_json::from_str(&sources.text)?;
        // The schema's own definitions come last, and win.
        for (_, text) in &sources.references {
            linker.collect(&mut serde_json::from_str(text)?, "");
        }
        linker.collect(&mut root, "");
        linker.expand(&mut root, 0)?;
        Ok(Self {
            root,
            definitions: linker.definitions,
        })
    }
}

#[derive(Default)]
struct AvroLinker {
    definitions: BTreeMap<String, Value>,
    expanded: BTreeMap<String, TypeWeight>,
}

#[derive(Clone, Copy, Default)]
struct TypeWeight {
    /// If the type takes no bytes: how many values it has.
    values_without_bytes: Option<u64>,
    /// The records that each value has for certain.
    records: u64,
}

impl AvroLinker {
    /// Moves each definition in `node` out, and leaves its full name.
    fn collect(&mut self, node: &mut Value, enclosing_namespace: &str) {
        if let Some(word) = node.as_str().filter(|word| !PRIMITIVES.contains(word)) {
            *node = full_name(word, enclosing_namespace).into();
            return;
        }
        let is_named = matches!(
            node["type"].as_str(),
            Some("record" | "error" | "enum" | "fixed")
        );
        let namespace = node["namespace"].as_str().unwrap_or(enclosing_namespace);
        let name = node["name"]
            .as_str()
            .filter(|_| is_named)
            .map(|name| full_name(name, namespace));
        let own_namespace = name.as_deref().map(own_namespace_of);
        for part in parts(node) {
            self.collect(part, own_namespace.unwrap_or(enclosing_namespace));
        }
        if node["logicalType"] == "decimal" && node.get("scale").is_none() {
            node["scale"] = 0.into();
        }
        if let Some(name) = name {
            node["namespace"] = own_namespace_of(&name).into();
            node["name"] = name.clone().into();
            self.definitions
                .insert(name.clone(), std::mem::replace(node, name.into()));
        }
    }

    /// Puts each definition back where its name first comes.
    fn expand(&mut self, node: &mut Value, depth: usize) -> Result<TypeWeight, BoxError> {
        if depth > DEEPEST {
            return Err("its types are nested too deeply".into());
        }
        if let Some(word) = node.as_str() {
            if PRIMITIVES.contains(&word) {
                return Ok(TypeWeight {
                    values_without_bytes: (word == "null").then_some(1),
                    records: 0,
                });
            }
            let name = word.to_owned();
            if let Some(weight) = self.expanded.get(&name) {
                // Without a dot it would be looked for in the enclosing namespace.
                *node = if name.contains('.') {
                    name
                } else {
                    format!(".{name}")
                }
                .into();
                return Ok(*weight);
            }
            *node = self
                .definitions
                .get(&name)
                .ok_or_else(|| format!("it has no type {name}"))?
                .clone();
            self.expanded.insert(name.clone(), TypeWeight::default());
            let weight = self.expand(node, depth)?;
            self.expanded.insert(name, weight);
            return Ok(weight);
        }
        let mut total = TypeWeight {
            values_without_bytes: Some(0),
            records: 0,
        };
        for part in parts(node) {
            let weight = self.expand(part, depth + 1)?;
            total.values_without_bytes = total
                .values_without_bytes
                .zip(weight.values_without_bytes)
                .map(|(a, b)| a + b);
            total.records += weight.records;
        }
        let weight = match node["type"].as_str() {
            Some("record" | "error") => TypeWeight {
                values_without_bytes: total.values_without_bytes.map(|values| values + 1),
                records: total.records + 1,
            },
            Some("array") if total.values_without_bytes.is_some() => {
                return Err("it has an array of items that take no bytes".into());
            }
            Some("fixed") if node["size"] == 0 => TypeWeight {
                values_without_bytes: Some(1),
                records: 0,
            },
            Some("array" | "map" | "enum" | "fixed") => TypeWeight::default(),
            _ if node.is_array() => TypeWeight::default(),
            _ => total,
        };
        if weight.values_without_bytes > Some(MOST_VALUES_WITHOUT_BYTES) {
            return Err(format!(
                "a record has over {MOST_VALUES_WITHOUT_BYTES} values that take no bytes"
            )
            .into());
        }
        if weight.records > MOST_RECORDS_IN_A_RECORD {
            return Err(
                format!("a record has over {MOST_RECORDS_IN_A_RECORD} records inside it").into(),
            );
        }
        Ok(weight)
    }
}

/// The types that `node` is made of.
fn parts(node: &mut Value) -> Vec<&mut Value> {
    let key = match node["type"].as_str() {
        Some("record" | "error") => {
            let fields = node
                .get_mut("fields")
                .and_then(Value::as_array_mut)
                .into_iter()
                .flatten();
            return fields.filter_map(|field| field.get_mut("type")).collect();
        }
        Some("enum" | "fixed") => return Vec::new(),
        Some("array") => "items",
        Some("map") => "values",
        _ => "type",
    };
    match node {
        Value::Array(branches) => branches.iter_mut().collect(),
        _ => node.get_mut(key).into_iter().collect(),
    }
}

fn own_namespace_of(full_name: &str) -> &str {
    full_name.rsplit_once('.').unwrap_or_default().0
}

fn full_name(name: &str, namespace: &str) -> String {
    if name.contains('.') || namespace.is_empty() {
        name.trim_start_matches('.').into()
    } else {
        format!("{namespace}.{name}")
    }
}
