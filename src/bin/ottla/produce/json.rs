//! A line of JSON as `consume --json` prints it, read back into the parts of a record.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::Result;

/// The fields that say where a record was, and not what it is.
const PASSED_OVER: [&str; 3] = ["topic", "offset", "decoded"];

type OwnedHeader = (Vec<u8>, Option<Vec<u8>>);

#[derive(Default)]
pub struct JsonRecord {
    pub key: Option<Vec<u8>>,
    /// It is still JSON, since a schema may have to encode it.
    pub value: Value,
    pub headers: Vec<OwnedHeader>,
    pub partition: Option<i32>,
    pub timestamp: Option<i64>,
}

impl JsonRecord {
    pub fn parse(line: &[u8]) -> Result<Self> {
        let parsed =
            serde_json::from_slice(line).map_err(|cause| format!("it is not JSON: {cause}"));
        let Value::Object(fields) = parsed? else {
            return Err("it is not a JSON object".into());
        };
        // A misspelt field must not write a tombstone.
        if !fields.contains_key("value") {
            return Err("it has no field `value`, which is null for a tombstone".into());
        }
        let mut record = Self::default();
        for (name, field) in fields {
            match &*name {
                "key" => record.key = bytes(field, "key")?,
                "value" => record.value = field,
                "headers" => record.headers = headers(field)?,
                "partition" => record.partition = number(&field, "partition")?,
                // Message format 0 has no timestamps, and gives -1.
                "timestamp" if field == -1 => {}
                "timestamp" => record.timestamp = number(&field, "timestamp")?,
                name if PASSED_OVER.contains(&name) => {}
                name => return Err(format!("it has the unknown field `{name}`").into()),
            }
        }
        Ok(record)
    }
}

pub fn bytes(field: Value, name: &str) -> Result<Option<Vec<u8>>> {
    match field {
        Value::Null => return Ok(None),
        Value::String(text) => return Ok(Some(text.into_bytes())),
        Value::Object(fields) if fields.len() == 1 => {
            if let Some(Value::String(text)) = fields.get("base64") {
                let decoded = BASE64_STANDARD.decode(text);
                return Ok(Some(
                    decoded.map_err(|cause| format!("its {name} is not base64: {cause}"))?,
                ));
            }
        }
        _ => {}
    }
    Err(format!(r#"its {name} must be a string, null or {{"base64": "..."}}"#).into())
}

fn headers(field: Value) -> Result<Vec<OwnedHeader>> {
    const SHAPE: &str = r#"its headers must be a list of {"key": ..., "value": ...}"#;
    let entries = match field {
        Value::Null => Vec::new(),
        Value::Array(entries) => entries,
        _ => return Err(SHAPE.into()),
    };
    let mut headers = Vec::new();
    for mut entry in entries {
        let mut take = |name| entry.get_mut(name).map(Value::take).ok_or(SHAPE);
        let key = bytes(take("key")?, "header's key")?.ok_or("a header's key is null")?;
        headers.push((key, bytes(take("value")?, "header's value")?));
    }
    Ok(headers)
}

fn number<T: TryFrom<u64>>(field: &Value, name: &str) -> Result<Option<T>> {
    if field.is_null() {
        return Ok(None);
    }
    let number = field.as_u64().and_then(|number| T::try_from(number).ok());
    Ok(Some(number.ok_or_else(|| {
        format!("its {name} must be a whole number from 0 on")
    })?))
}
