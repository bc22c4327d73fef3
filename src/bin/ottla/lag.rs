//! `ottla groups describe`.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use ottla::{
    Recovery, TopicPartition,
    admin::{Admin, GroupLag, Member, PartitionLag},
};
use serde_json::{Value, json};

use crate::{
    Result,
    output::{Printer, complain},
    records,
};

/// Those of `kafka-consumer-groups --describe`, and the seconds.
const COLUMNS: [&str; 10] = [
    "GROUP",
    "TOPIC",
    "PARTITION",
    "CURRENT-OFFSET",
    "LOG-END-OFFSET",
    "LAG",
    "LAG-SECONDS",
    "CONSUMER-ID",
    "HOST",
    "CLIENT-ID",
];

/// Commits come in steps, every five seconds by default, so a trend over one pause would swing
/// wildly.
const TREND_WINDOW: Duration = Duration::from_secs(30);

pub async fn describe(admin: &Admin, group: &str, out: &mut Printer) -> Result {
    let lag = admin.lag(group).await?;
    show(group, &lag, None, out);
    for error in lag.partitions().iter().filter_map(PartitionLag::error) {
        out.fail(error);
    }
    Ok(())
}

pub async fn watch(admin: &Admin, group: &str, interval: Duration, out: &mut Printer) -> Result {
    let mut history = Vec::<Sample>::new();
    loop {
        match admin.lag(group).await {
            Ok(lag) => {
                if out.is_terminal && !out.json {
                    out.clear_screen();
                }
                while history
                    .get(1)
                    .is_some_and(|next| next.at.elapsed() >= TREND_WINDOW)
                {
                    history.remove(0);
                }
                let sample = Sample::new(&lag);
                let trends = history
                    .first()
                    .map(|oldest| sample.trends_since(oldest))
                    .unwrap_or_default();
                show(group, &lag, Some(trends), out);
                out.flush().await?;
                for error in lag.partitions().iter().filter_map(PartitionLag::error) {
                    complain(error);
                }
                history.push(sample);
            }
            Err(error) if error.recovery() == Recovery::Retry => complain(&error),
            Err(error) => return Err(error.into()),
        }
        tokio::time::sleep(interval).await;
    }
}

struct Sample {
    at: Instant,
    lags: BTreeMap<TopicPartition, i64>,
}

/// Records a second by which each lag grows.
type Trends = BTreeMap<TopicPartition, f64>;

impl Sample {
    fn new(lag: &GroupLag) -> Self {
        let lags = lag
            .partitions()
            .iter()
            .filter_map(|row| Some((row.partition().clone(), row.lag()?)));
        Self {
            at: Instant::now(),
            lags: lags.collect(),
        }
    }

    fn trends_since(&self, earlier: &Self) -> Trends {
        let seconds = (self.at - earlier.at).as_secs_f64();
        let trend = |(key, lag): (&TopicPartition, &i64)| {
            Some((key.clone(), (lag - earlier.lags.get(key)?) as f64 / seconds))
        };
        self.lags.iter().filter_map(trend).collect()
    }
}

fn show(group: &str, lag: &GroupLag, trends: Option<Trends>, out: &mut Printer) {
    let total_trend = trends
        .as_ref()
        .filter(|trends| !trends.is_empty())
        .map(|trends| trends.values().sum::<f64>());
    let rows = lag.partitions().iter().map(|row| {
        let mut fields = fields(group, row);
        if let Some(trends) = &trends {
            fields["trend"] = trends
                .get(row.partition())
                .map(|&trend| tenths(trend))
                .into();
        }
        fields
    });
    let (total, longest) = (lag.total(), seconds(lag.longest()));
    if out.json {
        let mut report =
            json!({ "group": group, "state": lag.state(), "lag": total, "lag_seconds": longest });
        report["partitions"] = rows.collect();
        report["members"] = lag.members().iter().map(records::member).collect();
        if trends.is_some() {
            report["trend"] = total_trend.map(tenths).into();
        }
        return out.json_line(&report);
    }

    out.rows(
        &Vec::from_iter(COLUMNS.into_iter().chain(trends.as_ref().map(|_| "TREND"))),
        rows.collect(),
    );
    out.line("");
    show_members(lag.members(), out);
    for row in lag.partitions() {
        if let Some(start) = row.open_transaction() {
            out.line(format_args!(
                "{} has an open transaction from offset {start}.",
                row.partition()
            ));
        }
    }
    let state = lag
        .state()
        .map(|state| format!(" ({state})"))
        .unwrap_or_default();
    let age = match longest {
        Some(age) if total > 0 => format!(" and {age:.1} s"),
        _ => String::new(),
    };
    let outlook = match total_trend {
        Some(trend) if trend > 0.0 => format!(", and falls behind by {trend:.1} records/s"),
        Some(trend) if trend < 0.0 && total > 0 => {
            format!(
                ", and catches up by {:.1} records/s: {:.0} s to go",
                -trend,
                total as f64 / -trend
            )
        }
        Some(_) => ", and holds steady".to_owned(),
        None => String::new(),
    };
    out.line(format_args!(
        "Group {group}{state} is {total} records{age} behind{outlook}."
    ));
}

/// The table of partitions leaves out the members that have none.
pub fn show_members(members: &[Member], out: &mut Printer) {
    if members.is_empty() {
        return;
    }
    let rows = members.iter().map(|member| {
        let mut row = records::member(member);
        row["partitions"] = member.assignment().len().into();
        row
    });
    let header = [
        "CONSUMER-ID",
        "INSTANCE-ID",
        "HOST",
        "CLIENT-ID",
        "PARTITIONS",
    ];
    out.rows(&header, rows.collect());
    out.line("");
}

fn fields(group: &str, row: &PartitionLag) -> Value {
    json!({
        "group": group,
        "topic": row.partition().topic(),
        "partition": row.partition().partition(),
        "current_offset": row.committed().map(|committed| committed.offset()),
        "log_end_offset": row.end_offset(),
        "lag": row.lag(),
        "lag_seconds": seconds(row.lag_time()),
        "open_transaction_offset": row.open_transaction(),
        "consumer_id": row.owner().map(Member::member_id),
        "host": row.owner().map(Member::host),
        "client_id": row.owner().map(Member::client_id),
        "error": row.error().map(ToString::to_string),
    })
}

fn seconds(time: Option<Duration>) -> Option<f64> {
    time.map(|time| time.as_millis() as f64 / 1000.0)
}

fn tenths(number: f64) -> f64 {
    (number * 10.0).round() / 10.0
}
