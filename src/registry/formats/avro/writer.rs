//! Writes a value as Avro, led by the schema.
//!
//! `serde_avro_fast` writes the decimal 500.00 as -155.36, takes any number as an enum's index, and
//! fills in no default. `apache-avro` drops a field that the schema lacks, without a word.

use serde_json::Value as Json;
use serde_value::Value;

use super::{DEEPEST, linker::LinkedSchema};
use crate::registry::framing::push_varint;

pub(super) fn write(
    schema: &LinkedSchema,
    value: &Value,
    bytes: &mut Vec<u8>,
) -> Result<(), String> {
    AvroWriter {
        schema,
        bytes,
        is_exact: false,
    }
    .value(&schema.root, value, 0)
}

struct AvroWriter<'a> {
    schema: &'a LinkedSchema,
    bytes: &'a mut Vec<u8>,
    /// Whether a number must keep its kind, as in the first round over a union's branches.
    is_exact: bool,
}

impl<'a> AvroWriter<'a> {
    fn value(&mut self, node: &'a Json, value: &Value, depth: usize) -> Result<(), String> {
        if depth > DEEPEST {
            return Err("it is nested too deeply".into());
        }
        let (node, value) = (self.defined(node), unwrapped(value));
        if let Some(branches) = node.as_array() {
            return self.union(branches, value, depth);
        }
        let is_exact = std::mem::take(&mut self.is_exact);
        let kind = node.as_str().or(node["type"].as_str()).unwrap_or_default();
        let misfit = || {
            format!(
                "it is not {}",
                node["logicalType"]
                    .as_str()
                    .or(node["name"].as_str())
                    .unwrap_or(kind)
            )
        };
        match (kind, value) {
            ("null", Value::Unit | Value::Option(None)) => {}
            ("boolean", Value::Bool(flag)) => self.bytes.push((*flag).into()),
            ("int", _) => self.long(
                integer(value)
                    .filter(|it| i32::try_from(*it).is_ok())
                    .ok_or_else(misfit)?,
            ),
            ("long", _) => self.long(integer(value).ok_or_else(misfit)?),
            ("float", Value::F32(number)) => self.bytes.extend(number.to_le_bytes()),
            ("double", Value::F64(number)) => self.bytes.extend(number.to_le_bytes()),
            ("float", _) if !is_exact => self
                .bytes
                .extend((real(value).ok_or_else(misfit)? as f32).to_le_bytes()),
            ("double", _) if !is_exact => self
                .bytes
                .extend(real(value).ok_or_else(misfit)?.to_le_bytes()),
            ("string", _) => self.sized(text(value).ok_or_else(misfit)?.as_bytes()),
            ("bytes" | "fixed", _) if !is_exact || matches!(value, Value::Bytes(_)) => {
                let size = node["size"].as_u64().map(|size| size as usize);
                let bytes = match node["scale"]
                    .as_u64()
                    .filter(|_| node["logicalType"] == "decimal")
                {
                    Some(scale) if !matches!(value, Value::Bytes(_)) => {
                        decimal(value, scale, node["precision"].as_u64(), size)
                    }
                    _ => as_bytes(value),
                };
                match bytes
                    .filter(|bytes| size.is_none_or(|size| size == bytes.len()))
                    .ok_or_else(misfit)?
                {
                    bytes if size.is_some() => self.bytes.extend(bytes),
                    bytes => self.sized(&bytes),
                }
            }
            ("enum", Value::String(symbol)) => {
                let mut symbols = node["symbols"].as_array().into_iter().flatten();
                self.long(
                    symbols
                        .position(|known| known == symbol)
                        .ok_or_else(misfit)? as i64,
                );
            }
            ("array", Value::Seq(items)) => {
                self.block(items.len());
                for (index, item) in items.iter().enumerate() {
                    self.value(&node["items"], item, depth + 1)
                        .map_err(|cause| format!("item {index}: {cause}"))?;
                }
                self.long(0);
            }
            ("map", Value::Map(entries)) => {
                self.block(entries.len());
                for (key, entry) in entries {
                    self.sized(
                        text(unwrapped(key))
                            .ok_or("a key is not a string")?
                            .as_bytes(),
                    );
                    self.value(&node["values"], entry, depth + 1)?;
                }
                self.long(0);
            }
            ("record" | "error", Value::Map(_)) => self.record(node, value, depth)?,
            _ => return Err(misfit()),
        }
        Ok(())
    }

    /// The definition that `node` names or wraps.
    fn defined(&self, node: &'a Json) -> &'a Json {
        let name = node.as_str().or(node["type"].as_str()).unwrap_or_default();
        match self.schema.definitions.get(name.trim_start_matches('.')) {
            Some(definition) => definition,
            None if node["type"].is_object() || node["type"].is_array() => {
                self.defined(&node["type"])
            }
            None => node,
        }
    }

    fn record(&mut self, node: &'a Json, value: &Value, depth: usize) -> Result<(), String> {
        let Value::Map(given) = value else {
            return Ok(());
        };
        let fields = node["fields"].as_array().map_or(&[][..], Vec::as_slice);
        let is_field = |key: &Value| matches!(key, Value::String(name) if fields.iter().any(|field| field["name"] == **name));
        if let Some(stranger) = given.keys().find(|key| !is_field(key)) {
            return Err(format!(
                "the schema has no field {}",
                text(stranger).unwrap_or_default()
            ));
        }
        for field in fields {
            let name = field["name"].as_str().unwrap_or_default();
            let written = match (given.get(&Value::String(name.into())), field.get("default")) {
                (Some(value), _) => self.value(&field["type"], value, depth + 1),
                (None, Some(default)) => self.value(
                    &field["type"],
                    &self.default(&field["type"], default),
                    depth + 1,
                ),
                (None, None) => self
                    .value(&field["type"], &Value::Unit, depth + 1)
                    .map_err(|_| "it is missing".into()),
            };
            written.map_err(|cause| format!("field {name}: {cause}"))?;
        }
        Ok(())
    }

    /// A default has bytes as a string, with a character for each.
    fn default(&self, node: &'a Json, default: &Json) -> Value {
        let node = self.defined(node.get(0).unwrap_or(node));
        match (node.as_str().or(node["type"].as_str()), default.as_str()) {
            (Some("bytes" | "fixed"), Some(text)) => {
                Value::Bytes(text.chars().map(|c| c as u8).collect())
            }
            _ => serde_value::to_value(default).unwrap_or(Value::Unit),
        }
    }

    /// The branch that an enum's variant or Avro's own JSON names, or else the first that fits.
    fn union(&mut self, branches: &'a [Json], value: &Value, depth: usize) -> Result<(), String> {
        let tagged = match value {
            Value::Map(entries) if entries.len() == 1 => entries.first_key_value(),
            _ => None,
        };
        let by_tag = tagged.and_then(|(tag, inner)| {
            let tag = text(tag)?;
            let index = branches.iter().position(|branch| {
                let branch = self.defined(branch);
                let name = branch["name"]
                    .as_str()
                    .or(branch["type"].as_str())
                    .or(branch.as_str())
                    .unwrap_or_default();
                [name, name.rsplit('.').next().unwrap_or(name)]
                    .iter()
                    .any(|name| name.eq_ignore_ascii_case(&tag))
            });
            Some((index?, inner, false))
        });
        let untagged = [true, false]
            .into_iter()
            .flat_map(|is_exact| (0..branches.len()).map(move |index| (index, value, is_exact)));
        let (start, mut causes) = (self.bytes.len(), Vec::new());
        for (index, value, is_exact) in by_tag.into_iter().chain(untagged) {
            // Only a number or bytes can fit in the second round alone.
            if !is_exact && by_tag.is_none() && matches!(value, Value::Map(_)) {
                break;
            }
            self.long(index as i64);
            self.is_exact = is_exact;
            match self.value(&branches[index], value, depth + 1) {
                Ok(()) => return Ok(()),
                Err(cause) if !causes.contains(&cause) && cause != "it is not null" => {
                    causes.push(cause)
                }
                Err(_) => {}
            }
            self.bytes.truncate(start);
        }
        Err(format!("{:.300}", causes.join(", and ")))
    }

    fn block(&mut self, count: usize) {
        if count > 0 {
            self.long(count as i64);
        }
    }

    fn sized(&mut self, bytes: &[u8]) {
        self.long(bytes.len() as i64);
        self.bytes.extend(bytes);
    }

    fn long(&mut self, number: i64) {
        push_varint(self.bytes, number);
    }
}

fn unwrapped(value: &Value) -> &Value {
    match value {
        Value::Option(Some(inner)) | Value::Newtype(inner) => unwrapped(inner),
        other => other,
    }
}

fn integer(value: &Value) -> Option<i64> {
    match *value {
        Value::U8(number) => Some(number.into()),
        Value::U16(number) => Some(number.into()),
        Value::U32(number) => Some(number.into()),
        Value::U64(number) => number.try_into().ok(),
        Value::I8(number) => Some(number.into()),
        Value::I16(number) => Some(number.into()),
        Value::I32(number) => Some(number.into()),
        Value::I64(number) => Some(number),
        _ => None,
    }
}

fn real(value: &Value) -> Option<f64> {
    match *value {
        Value::F32(number) => Some(number.into()),
        Value::F64(number) => Some(number),
        _ => integer(value).map(|number| number as f64),
    }
}

fn text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Char(letter) => Some(letter.to_string()),
        _ => None,
    }
}

pub(super) fn as_bytes(value: &Value) -> Option<Vec<u8>> {
    match unwrapped(value) {
        Value::Bytes(bytes) => Some(bytes.clone()),
        Value::Seq(items) => items
            .iter()
            .map(|item| integer(item)?.try_into().ok())
            .collect(),
        _ => None,
    }
}

/// Two's complement of the unscaled number. One that would have to be rounded is refused.
fn decimal(
    value: &Value,
    scale: u64,
    precision: Option<u64>,
    size: Option<usize>,
) -> Option<Vec<u8>> {
    const MOST_DIGITS: u64 = 38;
    const LARGEST_FIXED: usize = 64;
    let text = match value {
        Value::String(text) => text.clone(),
        Value::F32(number) => number.to_string(),
        Value::F64(number) => number.to_string(),
        _ => integer(value)?.to_string(),
    };
    let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
    let fraction = fraction.trim_end_matches('0');
    if scale > MOST_DIGITS
        || fraction.len() as u64 > scale
        || !text.contains(|c: char| c.is_ascii_digit())
    {
        return None;
    }
    let unscaled: i128 = format!("{whole}{fraction:0<width$}", width = scale as usize)
        .parse()
        .ok()?;
    let digits = unscaled
        .unsigned_abs()
        .checked_ilog10()
        .map_or(0, |log| u64::from(log) + 1);
    let sign_bits = (unscaled ^ unscaled >> 127).leading_zeros() as usize;
    let needed = (128 - sign_bits) / 8 + 1;
    let length = size.unwrap_or(needed);
    if digits > precision.unwrap_or(MOST_DIGITS) || !(needed..=LARGEST_FIXED).contains(&length) {
        return None;
    }
    let extended = [
        &[(unscaled >> 127) as u8; LARGEST_FIXED][..],
        &unscaled.to_be_bytes(),
    ]
    .concat();
    Some(extended[extended.len() - length..].to_vec())
}
