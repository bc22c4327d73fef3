//! Each change that the command makes is checked with Apache's tool, and each listing against it.
//! Where a release lacks a call, the error must name the release that has it.

mod replicas;
mod security;
mod settings;
mod transactions;

use serde_json::Value;
use support::{Bed, Kafka, Result, kafka_at_least, output, tool};

use super::{complaint, ottla, words};

support::apache!(a_cluster_is_operated, transactions_are_operated);

const SCRAM_LISTENER: &str = "SCRAM";

/// These change what every client of a cluster sees, so they share one of their own.
async fn a_cluster_is_operated(_: Bed) -> Result {
    let authorizer = if kafka_at_least(3, 3) {
        "org.apache.kafka.metadata.authorizer.StandardAuthorizer"
    } else {
        "kafka.security.auth.SimpleAclAuthorizer"
    };
    let login = "org.apache.kafka.common.security.scram.ScramLoginModule required;";
    let builder = Kafka::builder()
        .brokers(3)
        .steady()
        .second_log_dir()
        .listener(SCRAM_LISTENER, "SASL_PLAINTEXT")
        .set("sasl.enabled.mechanisms", "SCRAM-SHA-256,SCRAM-SHA-512")
        .set("listener.name.scram.scram-sha-256.sasl.jaas.config", login)
        .set("listener.name.scram.scram-sha-512.sasl.jaas.config", login)
        .set("authorizer.class.name", authorizer)
        .set("super.users", "User:ANONYMOUS")
        .set("broker.rack", "rack-{id}")
        .set("auto.leader.rebalance.enable", false)
        .set("replica.fetch.max.bytes", 65_536);
    let bed = &Bed::start(builder).await;
    settings::brokers_are_listed(bed).await;
    settings::topics_are_altered_and_trimmed(bed).await?;
    settings::brokers_and_groups_are_configured(bed).await;
    settings::static_members_and_offsets_are_removed(bed).await?;
    security::acls_are_created_listed_and_deleted(bed).await;
    security::users_log_in_with_their_passwords(bed).await;
    security::quotas_are_set_listed_and_deleted(bed).await;
    settings::features_and_the_quorum_are_shown(bed).await;
    replicas::logs_are_measured_and_moved(bed).await?;
    replicas::partitions_are_reassigned(bed).await?;
    replicas::trouble_is_listed_and_leaders_are_elected(bed).await
}

async fn transactions_are_operated(_: Bed) -> Result {
    let bed = &Bed::start(Kafka::builder().steady()).await;
    transactions::an_open_transaction_is_shown_and_fenced(bed).await?;
    transactions::a_hanging_transaction_is_found_and_aborted(bed).await
}

/// What one of Apache's tools prints.
async fn apache(bed: &Bed, class: &str, arguments: &str) -> String {
    let mut command = tool(class);
    command.args(["--bootstrap-server", bed.bootstrap_servers()]);
    output(command.args(words(arguments))).await
}

/// Whether the brokers are of `release` or later. If not, `command` must fail and name it.
async fn has(bed: &Bed, release: (u32, u32), command: &str) -> bool {
    let (major, minor) = release;
    if kafka_at_least(major, minor) {
        return true;
    }
    let refusal = complaint(&mut ottla(bed, command)).await;
    let needed = format!("needs Kafka {major}.{minor} or later");
    assert!(refusal.contains(&needed), "{command}: {refusal}");
    false
}

/// Some fields of each row, as Apache's tables print them.
fn cells(rows: &Value, fields: &[&str]) -> Vec<Vec<String>> {
    let cell = |value: &Value| match value {
        Value::String(text) => text.clone(),
        other => other.to_string().replace(['[', ']', '"'], ""),
    };
    let row = |row: &Value| fields.iter().map(|&field| cell(&row[field])).collect();
    rows.as_array().unwrap().iter().map(row).collect()
}

/// Some columns of the rows under the header of one of Apache's tables, in order.
fn columns(table: &str, numbers: &[usize]) -> Vec<Vec<String>> {
    let row = |line| {
        numbers
            .iter()
            .map(|&at| words(line)[at].to_owned())
            .collect()
    };
    let mut rows = Vec::from_iter(table.trim().lines().skip(1).map(row));
    rows.sort();
    rows
}

/// The word after `label` in a line such as `Partition: 0  Leader: 1`.
fn after<'a>(line: &'a str, label: &str) -> &'a str {
    let (_, rest) = line
        .split_once(label)
        .unwrap_or_else(|| panic!("no {label} in {line}"));
    words(rest)[0]
}
