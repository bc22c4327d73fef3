//! `ottla brokers`.

use std::collections::BTreeMap;

use clap::Subcommand;
use ottla::admin::{Admin, LogDir, QuorumInfo, QuorumReplica};
use serde_json::{Value, json};

use crate::{Result, arguments::PartitionArgs, output::Printer, time::shown_time};

#[derive(Subcommand)]
pub enum BrokersCommand {
    /// List the live brokers, with how many partitions each leads and has
    List,
    /// Show each log directory with its size and free space
    LogDirs {
        /// Show each replica in them instead
        #[arg(long)]
        replicas: bool,
    },
    /// Move some of a broker's replicas to another of its log directories
    MoveReplicas {
        #[command(flatten)]
        partitions: PartitionArgs,
        /// The broker
        #[arg(long, value_name = "ID")]
        broker: i32,
        /// The directory, as in its log.dirs
        #[arg(long, value_name = "PATH")]
        log_dir: String,
    },
    /// Show the KRaft controllers, and how far each node is behind the active one
    Quorum,
}

impl BrokersCommand {
    pub async fn run(self, admin: &Admin, out: &mut Printer) -> Result {
        match self {
            Self::List => list(admin, out).await?,
            Self::LogDirs { replicas } => {
                let by_broker = out.successes(admin.describe_log_dirs().await?);
                let mut dirs = Vec::new();
                for (broker, own) in by_broker {
                    dirs.extend(own.into_iter().map(|dir| (broker, dir)));
                }
                for error in dirs.iter().filter_map(|(_, dir)| dir.error()) {
                    out.fail(error);
                }
                if replicas {
                    show_replicas(&dirs, out);
                } else {
                    show_dirs(&dirs, out);
                }
            }
            Self::MoveReplicas {
                partitions,
                broker,
                log_dir,
            } => {
                let partitions = partitions.required(admin).await?;
                let moved = admin.alter_replica_log_dirs(broker, &log_dir, &partitions);
                let rows = out.successes(moved.await).into_iter().map(|(it, ())| {
                    json!({ "topic": it.topic(), "partition": it.partition(), "broker": broker, "log_dir": log_dir })
                });
                out.rows(&["TOPIC", "PARTITION", "BROKER", "LOG-DIR"], rows.collect());
            }
            Self::Quorum => show_quorum(&admin.describe_quorum().await?, out),
        }
        Ok(())
    }
}

async fn list(admin: &Admin, out: &mut Printer) -> Result {
    let cluster = admin.describe_cluster().await?;
    let (mut leaders, mut replicas) = (BTreeMap::new(), BTreeMap::new());
    for topic in admin.list_topics().await? {
        for partition in topic.partitions() {
            *leaders.entry(partition.leader()).or_insert(0) += 1;
            for &broker in partition.replicas() {
                *replicas.entry(broker).or_insert(0) += 1;
            }
        }
    }
    let rows = Vec::from_iter(cluster.brokers().iter().map(|broker| {
        json!({
            "broker": broker.id(),
            "host": broker.host(),
            "port": broker.port(),
            "rack": broker.rack(),
            "leaders": leaders.get(&Some(broker.id())).unwrap_or(&0),
            "replicas": replicas.remove(&broker.id()).unwrap_or(0),
        })
    }));
    let down = Vec::from_iter(replicas.into_keys());
    if out.json {
        out.json_line(&json!({ "cluster_id": cluster.id(), "brokers": rows, "down": down }));
        return Ok(());
    }
    out.rows(
        &["BROKER", "HOST", "PORT", "RACK", "LEADERS", "REPLICAS"],
        rows,
    );
    out.line("");
    if let Some(id) = cluster.id() {
        out.line(format_args!("The cluster's id is {id}."));
    }
    for broker in down {
        out.line(format_args!("Broker {broker} has replicas, and is down."));
    }
    Ok(())
}

fn show_dirs(dirs: &[(i32, LogDir)], out: &mut Printer) {
    let rows = dirs.iter().map(|(broker, dir)| {
        json!({
            "broker": broker,
            "log_dir": dir.path(),
            "replicas": dir.replicas().len(),
            "bytes": dir.replicas().iter().map(|replica| replica.size_bytes()).sum::<i64>(),
            "usable_bytes": dir.usable_bytes(),
            "total_bytes": dir.total_bytes(),
            "online": dir.error().is_none(),
        })
    });
    let header = [
        "BROKER",
        "LOG-DIR",
        "REPLICAS",
        "BYTES",
        "USABLE-BYTES",
        "TOTAL-BYTES",
        "ONLINE",
    ];
    out.rows(&header, rows.collect());
}

fn show_replicas(dirs: &[(i32, LogDir)], out: &mut Printer) {
    let mut rows = Vec::new();
    for (broker, dir) in dirs {
        rows.extend(dir.replicas().iter().map(|replica| {
            json!({
                "broker": broker,
                "log_dir": dir.path(),
                "topic": replica.partition().topic(),
                "partition": replica.partition().partition(),
                "bytes": replica.size_bytes(),
                "offset_lag": replica.offset_lag(),
                "future": replica.is_future(),
            })
        }));
    }
    let header = [
        "BROKER",
        "LOG-DIR",
        "TOPIC",
        "PARTITION",
        "BYTES",
        "OFFSET-LAG",
        "FUTURE",
    ];
    out.rows(&header, rows);
}

fn show_quorum(quorum: &QuorumInfo, out: &mut Printer) {
    let leader = quorum.voters().iter().find(|it| it.id() == quorum.leader());
    let leaders_end = leader.and_then(QuorumReplica::log_end_offset);
    let row = |replica: &QuorumReplica, status: &str| -> Value {
        let ends = leaders_end.zip(replica.log_end_offset());
        json!({
            "node": replica.id(),
            "status": status,
            "log_end_offset": replica.log_end_offset(),
            "lag": ends.map(|(leaders, own)| leaders - own),
            "last_fetch": replica.last_fetch_timestamp().and_then(shown_time),
            "last_caught_up": replica.last_caught_up_timestamp().and_then(shown_time),
        })
    };
    let mut rows = Vec::new();
    for voter in quorum.voters() {
        let is_leader = voter.id() == quorum.leader();
        rows.push(row(voter, if is_leader { "Leader" } else { "Follower" }));
    }
    rows.extend(quorum.observers().iter().map(|it| row(it, "Observer")));
    let (leader, epoch, end) = (
        quorum.leader(),
        quorum.leader_epoch(),
        quorum.high_watermark(),
    );
    if out.json {
        let report = json!({ "leader": leader, "leader_epoch": epoch, "high_watermark": end, "nodes": rows });
        return out.json_line(&report);
    }
    let header = [
        "NODE",
        "STATUS",
        "LOG-END-OFFSET",
        "LAG",
        "LAST-FETCH",
        "LAST-CAUGHT-UP",
    ];
    out.rows(&header, rows);
    out.line("");
    out.line(format_args!(
        "Node {leader} leads in epoch {epoch}, and the high watermark is {end}."
    ));
}
