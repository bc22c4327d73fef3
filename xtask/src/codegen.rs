//! Writes `src/protocol/messages` from the JSON schemas inside Apache's jars. Only field facts are
//! taken.

use std::{
    collections::BTreeSet, fmt::Write, fs, ops::RangeInclusive, path::Path, process::Command,
};

use anyhow::{Context, Result, bail, ensure};
use heck::ToSnakeCase;
use serde::Deserialize;

use crate::{KAFKA_VERSION, jars};

const NEWEST: i16 = i16::MAX;

/// The APIs that the crate uses, each with the highest version that it may send.
const APIS: &[(&str, i16)] = &[
    ("AddOffsetsToTxn", NEWEST),
    ("AddPartitionsToTxn", 3), // Later versions are for brokers only.
    ("AlterClientQuotas", NEWEST),
    ("AlterPartitionReassignments", NEWEST),
    ("AlterReplicaLogDirs", NEWEST),
    ("AlterShareGroupOffsets", NEWEST),
    ("AlterUserScramCredentials", NEWEST),
    ("ApiVersions", NEWEST),
    ("ConsumerGroupDescribe", NEWEST),
    ("ConsumerGroupHeartbeat", NEWEST),
    ("CreateAcls", NEWEST),
    ("CreatePartitions", NEWEST),
    ("CreateTopics", NEWEST),
    ("DeleteAcls", NEWEST),
    ("DeleteGroups", NEWEST),
    ("DeleteRecords", NEWEST),
    ("DeleteShareGroupOffsets", NEWEST),
    ("DeleteTopics", 5), // Version 6 only adds deletion by id.
    ("DescribeAcls", NEWEST),
    ("DescribeClientQuotas", NEWEST),
    ("DescribeConfigs", NEWEST),
    ("DescribeGroups", NEWEST),
    ("DescribeLogDirs", NEWEST),
    ("DescribeProducers", NEWEST),
    ("DescribeQuorum", NEWEST),
    ("DescribeShareGroupOffsets", NEWEST),
    ("DescribeTransactions", NEWEST),
    ("DescribeUserScramCredentials", NEWEST),
    ("ElectLeaders", NEWEST),
    ("EndTxn", NEWEST),
    ("Fetch", NEWEST),
    ("FindCoordinator", NEWEST),
    ("GetTelemetrySubscriptions", NEWEST),
    ("Heartbeat", NEWEST),
    ("IncrementalAlterConfigs", NEWEST),
    ("InitProducerId", 5), // Apache marks version 6 unstable.
    ("JoinGroup", NEWEST),
    ("LeaveGroup", NEWEST),
    ("ListGroups", NEWEST),
    ("ListOffsets", NEWEST),
    ("ListPartitionReassignments", NEWEST),
    ("ListTransactions", NEWEST),
    ("Metadata", NEWEST),
    ("OffsetCommit", NEWEST),
    ("OffsetDelete", NEWEST),
    ("OffsetFetch", 9), // Version 10 only swaps topic names for ids.
    ("OffsetForLeaderEpoch", NEWEST),
    ("Produce", NEWEST),
    ("PushTelemetry", NEWEST),
    ("SaslAuthenticate", NEWEST),
    ("SaslHandshake", NEWEST),
    ("ShareAcknowledge", NEWEST),
    ("ShareFetch", NEWEST),
    ("ShareGroupDescribe", NEWEST),
    ("ShareGroupHeartbeat", NEWEST),
    ("SyncGroup", NEWEST),
    ("TxnOffsetCommit", NEWEST),
    ("UpdateFeatures", NEWEST),
    ("WriteTxnMarkers", NEWEST),
];

/// Messages that travel inside others, or are stored in the offsets topic.
const STORED: &[&str] = &[
    "ConsumerProtocolAssignment",
    "ConsumerProtocolSubscription",
    "GroupMetadataKey",
    "GroupMetadataValue",
    "OffsetCommitKey",
    "OffsetCommitValue",
];

/// Fields of a request that are the old and the new spelling of one fact. The crate fills all of
/// them and each version carries one, so they count as `ignorable`, as a topic's name and id do in
/// Apache's schemas.
const SPELLINGS: &[(&str, &[&str])] = &[
    ("FeatureUpdateKey", &["AllowDowngrade", "UpgradeType"]), // KIP-778
    ("FindCoordinatorRequest", &["Key", "CoordinatorKeys"]),  // KIP-699
    ("LeaveGroupRequest", &["MemberId", "Members"]),          // KIP-345
    ("OffsetFetchRequest", &["GroupId", "Topics", "Groups"]), // KIP-709
];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Schema {
    name: String,
    api_key: Option<i16>,
    valid_versions: String,
    flexible_versions: String,
    fields: Vec<Field>,
    #[serde(default)]
    common_structs: Vec<CommonStruct>,
}

#[derive(Deserialize)]
struct CommonStruct {
    name: String,
    fields: Vec<Field>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Field {
    name: String,
    r#type: String,
    versions: String,
    nullable_versions: Option<String>,
    default: Option<serde_json::Value>,
    tag: Option<serde_json::Value>,
    ignorable: Option<serde_json::Value>,
    fields: Option<Vec<Field>>,
}

/// Writes the messages, or with `check` fails if the committed ones differ.
pub fn run(check: bool) -> Result<()> {
    let schemas = tempfile::tempdir()?;
    for jar in ["kafka-clients", "kafka-group-coordinator"] {
        let jar = jars::directory(KAFKA_VERSION)?.join(format!("{jar}-{KAFKA_VERSION}.jar"));
        let unpacked = Command::new("jar")
            .arg("xf")
            .arg(&jar)
            .arg("common/message")
            .current_dir(&schemas)
            .status();
        ensure!(
            unpacked.context("cannot run the JDK's jar tool")?.success(),
            "cannot unpack {}",
            jar.display()
        );
    }
    let source = generate(&schemas.path().join("common/message"))?;
    let target = Path::new(env!("CARGO_MANIFEST_DIR")).join("../src/protocol/messages/mod.rs");
    if check {
        ensure!(
            fs::read_to_string(&target)? == source,
            "src/protocol/messages is stale: run `cargo xtask codegen`"
        );
        return Ok(());
    }
    Ok(fs::write(target, source)?)
}

fn generate(folder: &Path) -> Result<String> {
    let mut out = format!(
        "//! The messages of Apache Kafka {KAFKA_VERSION} that this crate uses.\n\
         // @generated by `cargo xtask codegen`. Do not edit.\n\n\
         use bytes::Bytes;\n\nuse super::{{Uuid, macros::message, structs}};\nuse crate::error::ErrorCode;\n"
    );
    let pairs = APIS.iter().flat_map(|&(api, newest)| {
        ["Request", "Response"].map(|side| (format!("{api}{side}"), newest))
    });
    for (name, newest) in pairs.chain(STORED.iter().map(|&name| (name.to_owned(), NEWEST))) {
        let text = fs::read_to_string(folder.join(format!("{name}.json")))?;
        let json: String = text
            .lines()
            .filter(|line| !line.trim_start().starts_with("//"))
            .collect();
        let schema = serde_json::from_str(&json)
            .with_context(|| format!("cannot read the schema of {name}"))?;
        write_message(&mut out, &schema, newest)
            .with_context(|| format!("in the schema of {name}"))?;
    }
    Ok(out)
}

fn write_message(out: &mut String, schema: &Schema, newest: i16) -> Result<()> {
    let (name, module) = (&schema.name, schema.name.to_snake_case());
    let versions = overlap(&parse_versions(&schema.valid_versions)?, &(0..=newest));
    let gate = if name.contains("Telemetry") {
        "#[cfg(feature = \"telemetry\")]\n"
    } else {
        ""
    };
    writeln!(
        out,
        "\n{gate}pub(crate) use {module}::{name};\n{gate}pub(crate) mod {module} {{\n    use super::*;\n    structs! {{"
    )?;
    write_struct(
        out,
        schema,
        name,
        &schema.fields,
        &versions,
        &mut BTreeSet::new(),
    )?;

    let flexible = match schema.flexible_versions.as_str() {
        "none" => "i16::MAX",
        from => from.trim_end_matches('+'),
    };
    write!(
        out,
        "    }}\n    message!({name}, {versions:?}, flexible from {flexible}"
    )?;
    if let (Some(api), Some(key)) = (name.strip_suffix("Request"), schema.api_key) {
        write!(out, ", key {key} => {api}Response")?;
    } else if schema
        .fields
        .iter()
        .any(|field| field.name == "ThrottleTimeMs")
    {
        write!(out, ", throttle throttle_time_ms")?;
    }
    Ok(writeln!(out, ");\n}}")?)
}

fn write_struct<'a>(
    out: &mut String,
    schema: &'a Schema,
    name: &str,
    fields: &'a [Field],
    versions: &RangeInclusive<i16>,
    written: &mut BTreeSet<&'a str>,
) -> Result<()> {
    let (mut plain, mut tagged, mut nested) = (String::new(), String::new(), Vec::new());
    for field in fields {
        let present = overlap(&parse_versions(&field.versions)?, versions);
        if present.is_empty() {
            continue;
        }
        let required = present != *versions && is_required(schema, name, field);
        let declaration = declare(field, &present, versions, required)?;
        match &field.tag {
            Some(tag) => writeln!(tagged, "            ; {} {declaration},", unquoted(tag))?,
            None => writeln!(plain, "            {declaration},")?,
        }
        let element = field.r#type.trim_start_matches("[]");
        let common = schema
            .common_structs
            .iter()
            .find(|common| common.name == element);
        if let Some(fields) = field
            .fields
            .as_ref()
            .or(common.map(|common| &common.fields))
        {
            nested.push((element, fields));
        }
    }
    writeln!(out, "        {name} {{\n{plain}{tagged}        }}")?;
    for (name, fields) in nested {
        if written.insert(name) {
            write_struct(out, schema, name, fields, versions, written)?;
        }
    }
    Ok(())
}

/// Whether a version that lacks `field` of the struct `owner` must refuse any value but the
/// default.
fn is_required(schema: &Schema, owner: &str, field: &Field) -> bool {
    let is_ignorable = field.ignorable.as_ref().map(unquoted).as_deref() == Some("true");
    let has_other_spelling = SPELLINGS
        .iter()
        .any(|(request, fields)| *request == owner && fields.contains(&field.name.as_str()));
    schema.name.ends_with("Request") && !is_ignorable && !has_other_spelling
}

fn declare(
    field: &Field,
    present: &RangeInclusive<i16>,
    all: &RangeInclusive<i16>,
    required: bool,
) -> Result<String> {
    let mut rust_type = match field.r#type.as_str() {
        "int16" if field.name.ends_with("ErrorCode") => "ErrorCode".to_owned(),
        other => rust_type(other)?,
    };
    let nullable = match &field.nullable_versions {
        Some(versions) => !overlap(&parse_versions(versions)?, present).is_empty(),
        None => false,
    };
    if nullable {
        rust_type = format!("Option<{rust_type}>");
    }
    let rule = if required { ", required" } else { "" };
    let range = match (present.start() == all.start(), present.end() == all.end()) {
        (true, true) => String::new(),
        (false, true) => format!(" [{}..{rule}]", present.start()),
        _ => format!(" [{present:?}{rule}]"),
    };
    let default = match field
        .default
        .as_ref()
        .map(unquoted)
        .unwrap_or_default()
        .to_lowercase()
        .as_str()
    {
        "" if nullable && field.r#type != "records" => " = Some(Default::default())".to_owned(),
        "" | "null" | "0" | "false" => String::new(),
        value => format!(" = {value}"),
    };
    let name = match field.name.as_str() {
        "Match" => "r#match".to_owned(),
        name => name.to_snake_case(),
    };
    Ok(format!("{name}: {rust_type}{range}{default}"))
}

fn rust_type(schema_type: &str) -> Result<String> {
    Ok(match schema_type {
        "bool" => "bool".into(),
        "int8" | "int16" | "int32" | "int64" => schema_type.replace("int", "i"),
        "uint16" => "u16".into(),
        "float64" => "f64".into(),
        "string" => "String".into(),
        "bytes" | "records" => "Bytes".into(),
        "uuid" => "Uuid".into(),
        array if array.starts_with("[]") => format!("Vec<{}>", rust_type(&array[2..])?),
        name if name.starts_with(char::is_uppercase) => name.into(),
        other => bail!("unknown type {other}"),
    })
}

/// Schemas write numbers and booleans both bare and in quotes.
fn unquoted(value: &serde_json::Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), str::to_owned)
}

fn parse_versions(text: &str) -> Result<RangeInclusive<i16>> {
    Ok(match (text.strip_suffix('+'), text.split_once('-')) {
        (Some(first), _) => first.parse()?..=NEWEST,
        (_, Some((first, last))) => first.parse()?..=last.parse()?,
        _ => text.parse()?..=text.parse()?,
    })
}

fn overlap(a: &RangeInclusive<i16>, b: &RangeInclusive<i16>) -> RangeInclusive<i16> {
    *a.start().max(b.start())..=*a.end().min(b.end())
}
