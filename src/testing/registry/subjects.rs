//! The embedded registry's schemas and subjects, and its answer to each call.

use std::collections::BTreeMap;

use hyper::StatusCode;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

/// An error's code is its HTTP status and two more digits.
type RegistryRefusal = (u16, &'static str);

const NO_SUBJECT: RegistryRefusal = (40401, "Subject not found");
const NO_VERSION: RegistryRefusal = (40402, "Version not found");
const NO_SCHEMA: RegistryRefusal = (40403, "Schema not found");
const INVALID: RegistryRefusal = (42201, "Invalid schema");

#[derive(Default)]
pub(super) struct SubjectStore {
    /// The schema with id 1 comes first.
    schemas: Vec<Value>,
    /// The id of each version.
    subjects: BTreeMap<String, Vec<usize>>,
}

impl SubjectStore {
    pub(super) fn answer(&mut self, method: &str, path: &str, body: &Value) -> (StatusCode, Value) {
        let parts = Vec::from_iter(
            path.split('/')
                .skip(1)
                .map(|part| percent_decode_str(part).decode_utf8_lossy()),
        );
        let outcome = match (
            method,
            &Vec::from_iter(parts.iter().map(|part| &**part))[..],
        ) {
            ("GET", ["schemas", "ids", id]) => self.schema(id.parse().ok()),
            // A schema's GUID is its id, with zeros in front.
            ("GET", ["schemas", "guids", guid]) => {
                self.schema(usize::from_str_radix(&guid.replace('-', ""), 16).ok())
            }
            ("GET", ["subjects"]) => Ok(json!(Vec::from_iter(self.subjects.keys()))),
            ("GET", ["subjects", subject, "versions"]) => self
                .ids(subject)
                .map(|ids| json!(Vec::from_iter(1..=ids.len()))),
            ("GET", ["subjects", subject, "versions", version]) => self.version(subject, version),
            ("POST", ["subjects", subject, "versions"]) => self.register(subject, body),
            ("POST", ["subjects", subject]) => self.find(subject, body),
            _ => {
                return (
                    StatusCode::NOT_FOUND,
                    json!({"error_code": 404, "message": "HTTP 404 Not Found"}),
                );
            }
        };
        match outcome {
            Ok(reply) => (StatusCode::OK, reply),
            Err((code, message)) => (
                StatusCode::from_u16(code / 100).unwrap_or_default(),
                json!({"error_code": code, "message": message}),
            ),
        }
    }

    fn schema(&self, id: Option<usize>) -> Result<Value, RegistryRefusal> {
        id.and_then(|id| self.schemas.get(id.checked_sub(1)?))
            .cloned()
            .ok_or(NO_SCHEMA)
    }

    fn ids(&self, subject: &str) -> Result<&Vec<usize>, RegistryRefusal> {
        self.subjects.get(subject).ok_or(NO_SUBJECT)
    }

    fn version(&self, subject: &str, version: &str) -> Result<Value, RegistryRefusal> {
        let ids = self.ids(subject)?;
        let version = match version {
            "latest" | "-1" => ids.len(),
            number => number.parse().map_err(|_| NO_VERSION)?,
        };
        let id = *version
            .checked_sub(1)
            .and_then(|index| ids.get(index))
            .ok_or(NO_VERSION)?;
        let mut reply = self.schema(Some(id))?;
        reply["subject"] = subject.into();
        reply["id"] = id.into();
        reply["guid"] = format!("00000000-0000-0000-0000-{id:012x}").into();
        reply["version"] = version.into();
        Ok(reply)
    }

    fn find(&self, subject: &str, body: &Value) -> Result<Value, RegistryRefusal> {
        let wanted = self.stored_form(body)?;
        let index = self
            .ids(subject)?
            .iter()
            .position(|id| self.schemas[id - 1] == wanted);
        self.version(subject, &(index.ok_or(NO_SCHEMA)? + 1).to_string())
    }

    fn register(&mut self, subject: &str, body: &Value) -> Result<Value, RegistryRefusal> {
        let schema = self.stored_form(body)?;
        let index = self
            .schemas
            .iter()
            .position(|known| *known == schema)
            .unwrap_or_else(|| {
                self.schemas.push(schema);
                self.schemas.len() - 1
            });
        let ids = self.subjects.entry(subject.into()).or_default();
        if !ids.contains(&(index + 1)) {
            ids.push(index + 1);
        }
        self.find(subject, body)
    }

    /// Like Confluent's, it leaves the type out for Avro.
    fn stored_form(&self, body: &Value) -> Result<Value, RegistryRefusal> {
        let references = body["references"].as_array().cloned().unwrap_or_default();
        for reference in &references {
            let subject = reference["subject"].as_str().unwrap_or_default();
            self.version(subject, &reference["version"].to_string())
                .map_err(|_| INVALID)?;
        }
        let mut schema =
            json!({"schema": body["schema"].as_str().ok_or(INVALID)?, "references": references});
        if let Some(kind) = body["schemaType"].as_str().filter(|kind| *kind != "AVRO") {
            schema["schemaType"] = kind.into();
        }
        Ok(schema)
    }
}
