//! How far a group is behind, in records and in time.

mod scan;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::{join, join_all};

use self::scan::LagScan;
use super::{
    Admin, Member, Outcomes, call::AdminCall, groups::is_not_found, offsets_topic::known_time,
    partitions::boundary,
};
use crate::{
    error::{Error, ErrorKind, Result},
    network::{EARLIEST, LATEST, SendOptions, split_by_leader, topics_of},
    protocol::messages::{
        FetchRequest,
        fetch_request::{FetchPartition, FetchTopic},
        fetch_response::PartitionData,
    },
    types::{
        IsolationLevel::{self, ReadCommitted, ReadUncommitted},
        OffsetAndMetadata, TopicPartition, by_topic,
    },
};

/// What one fetch may bring in all.
const FETCH_BYTES: i32 = 32 << 20;
/// A broker sends whole batches or nothing, and their sizes are unknown. So the share of each
/// partition starts at what all of them can have at once, within these bounds, and grows for those
/// that got nothing.
const FIRST_SHARE_BYTES: (i32, i32) = (4 << 10, 64 << 10);
/// A transaction marker takes 78 bytes.
const MARKER_BYTES: i32 = 128;
/// Later versions need topic ids (KIP-516).
const LAST_FETCH_BY_NAME: i16 = 12;

/// How far a group is behind.
#[derive(Clone, Debug)]
pub struct GroupLag {
    state: Option<String>,
    members: Vec<Member>,
    partitions: Vec<PartitionLag>,
}

impl GroupLag {
    /// The group's state, such as `Stable`. `None` for a kind of group that has offsets but cannot
    /// be described.
    pub fn state(&self) -> Option<&str> {
        self.state.as_deref()
    }

    /// Every member, by id, also those that own no partition.
    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// Every partition that the group has an offset for or that a member owns, in order.
    pub fn partitions(&self) -> &[PartitionLag] {
        &self.partitions
    }

    /// The sum of the lags that are known.
    pub fn total(&self) -> i64 {
        self.partitions
            .iter()
            .filter_map(PartitionLag::lag)
            .fold(0, i64::saturating_add)
    }

    /// The age of the oldest unread record of any partition, where that is known.
    pub fn longest(&self) -> Option<Duration> {
        self.partitions
            .iter()
            .filter_map(PartitionLag::lag_time)
            .max()
    }
}

/// How far a group is behind on one partition. A figure that could not be had is `None`; see
/// [`error`](Self::error).
#[derive(Clone, Debug)]
pub struct PartitionLag {
    partition: TopicPartition,
    committed: Option<OffsetAndMetadata>,
    owner: Option<Arc<Member>>,
    end: Option<i64>,
    stable_end: Option<i64>,
    invisible_offsets: i64,
    lag_time: Option<Duration>,
    error: Option<Error>,
}

impl PartitionLag {
    /// Which partition this is.
    pub fn partition(&self) -> &TopicPartition {
        &self.partition
    }

    /// What the group has committed, if anything.
    pub fn committed(&self) -> Option<&OffsetAndMetadata> {
        self.committed.as_ref()
    }

    /// The offset after the last replicated record: the high watermark.
    pub fn end_offset(&self) -> Option<i64> {
        self.end
    }

    /// The offsets from the committed one to the end, less the transaction markers and aborted
    /// records that come first and a marker that comes last. So it is 0 for a group that has read
    /// every record.
    pub fn lag(&self) -> Option<i64> {
        Some(
            (self.end?.saturating_sub(self.committed.as_ref()?.offset) - self.invisible_offsets)
                .max(0),
        )
    }

    /// The age of the first unread record, by its timestamp and this machine's clock. Zero if there
    /// is none.
    pub fn lag_time(&self) -> Option<Duration> {
        self.lag_time
    }

    /// Where the earliest open transaction starts. A `read_committed` consumer cannot pass it, so
    /// lag from there on is the producer's doing.
    pub fn open_transaction(&self) -> Option<i64> {
        self.stable_end.filter(|&stable| Some(stable) < self.end)
    }

    /// The member that owns the partition now.
    pub fn owner(&self) -> Option<&Member> {
        self.owner.as_deref()
    }

    /// Why a figure is missing: the partition has no leader, say, or this client may not read the
    /// topic.
    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }

    /// The value, or else `None`. Of several errors the row keeps the first.
    fn ok_or_keep_error<T>(&mut self, result: Result<T>) -> Option<T> {
        match result {
            Ok(value) => Some(value),
            Err(error) => {
                self.error.get_or_insert(error);
                None
            }
        }
    }

    fn unread_range(&self) -> Option<(i64, i64)> {
        let committed = self.committed.as_ref()?.offset;
        let end = self.end?;
        (committed < end).then_some((committed, end))
    }
}

type LagRows = BTreeMap<TopicPartition, PartitionLag>;

impl Admin {
    /// How far `group` is behind on each partition, in records and in time, and which member owns
    /// it.
    ///
    /// It takes a few requests for each broker, however many partitions there are. The time comes
    /// from the first unread record, so it needs permission to read the topic.
    ///
    /// # Errors
    /// The code `GROUP_ID_NOT_FOUND` if there is no such group, or a failure to ask its
    /// coordinator. A partition's own failure is in its [`error`](PartitionLag::error).
    ///
    /// ```
    /// # use ottla::{TopicPartition, admin::Admin};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> ottla::Result<()> {
    /// # let cluster = ottla::testing::Cluster::start(1).await?;
    /// # cluster.create_topic("orders", 1)?;
    /// # let admin = Admin::builder(&cluster.config()).connect().await?;
    /// # admin.alter_group_offsets("billing", [(TopicPartition::new("orders", 0), 0)]).await.all()?;
    /// let lag = admin.lag("billing").await?;
    /// for row in lag.partitions() {
    ///     println!("{} is {:?} records and {:?} behind", row.partition(), row.lag(), row.lag_time());
    /// }
    /// assert_eq!(lag.total(), 0);
    /// # Ok(()) }
    /// ```
    pub async fn lag(&self, group: &str) -> Result<GroupLag> {
        let call = AdminCall::new(self);
        // Commits are read before ends, so that none is ahead of its end.
        let (described, committed) = join(
            call.describe_groups([group.into()].into()),
            call.group_offsets(group),
        )
        .await;
        let committed = committed?;
        let description = match described.only() {
            Err(error) if is_not_found(&error) && !committed.0.is_empty() => None,
            described => Some(described?),
        };

        let mut rows = LagRows::new();
        for (partition, offset) in committed {
            let row = row(&mut rows, &partition);
            row.committed = row.ok_or_keep_error(offset);
        }
        for member in description.iter().flat_map(|group| group.members()) {
            let owner = Arc::new(member.clone());
            for partition in member.assignment() {
                row(&mut rows, partition).owner = Some(owner.clone());
            }
        }

        // Each leader's partitions are measured apart, so that a silent broker does not use up the
        // deadline of the others.
        let metadata = Arc::new(call.metadata(Some(&topics_of(rows.keys()))).await?);
        let mut branches = Vec::new();
        for rows in split_by_leader(&metadata, rows, |(partition, _)| partition) {
            branches.push(call.branch(&metadata).measure(LagRows::from_iter(rows)));
        }
        let rows: LagRows = join_all(branches).await.into_iter().flatten().collect();
        Ok(GroupLag {
            state: description.as_ref().map(|group| group.state().to_owned()),
            members: description.map_or(Vec::new(), |group| group.members().to_vec()),
            partitions: rows.into_values().collect(),
        })
    }
}

fn row<'a>(rows: &'a mut LagRows, partition: &TopicPartition) -> &'a mut PartitionLag {
    rows.entry(partition.clone())
        .or_insert_with(|| PartitionLag {
            partition: partition.clone(),
            committed: None,
            owner: None,
            end: None,
            stable_end: None,
            invisible_offsets: 0,
            lag_time: None,
            error: None,
        })
}

impl AdminCall<'_> {
    async fn measure(self, mut measured: LagRows) -> LagRows {
        let rows = &mut measured;
        // The stable end is read second: then it is below the end only if a transaction is really
        // open.
        self.list_offsets_into(
            rows,
            LATEST,
            ReadUncommitted,
            |_| true,
            |row, end| row.end = Some(end),
        )
        .await;
        self.list_offsets_into(
            rows,
            LATEST,
            ReadCommitted,
            |row| row.end.is_some(),
            |row, end| row.stable_end = Some(end),
        )
        .await;

        let mut scans = BTreeMap::new();
        let begin = |row: &mut PartitionLag, log_start: i64| {
            let Some((committed, end)) = row.unread_range() else {
                return;
            };
            let stable_end = row.open_transaction().unwrap_or(end);
            scans.insert(
                row.partition.clone(),
                LagScan::new(committed.max(log_start), stable_end),
            );
        };
        self.list_offsets_into(
            rows,
            EARLIEST,
            ReadUncommitted,
            |row| row.unread_range().is_some(),
            begin,
        )
        .await;

        // Only a `read_committed` fetch tells what was aborted, and only the other kind enters an
        // open transaction.
        self.scan(rows, &mut scans, ReadCommitted).await;
        for (partition, scan) in &mut scans {
            scan.end = rows[partition].end.unwrap_or(scan.end);
        }
        self.scan(rows, &mut scans, ReadUncommitted).await;

        let now = self.network.runtime().wall_clock_ms();
        let mut last_offsets = BTreeMap::new();
        for (partition, scan) in scans {
            let row = row(rows, &partition);
            row.invisible_offsets = scan.invisible_offsets;
            row.lag_time = scan
                .first_unread_time
                .and_then(known_time)
                .map(|time| Duration::from_millis((now - time).max(0) as u64));
            if scan.position < scan.end {
                last_offsets.insert(partition, LagScan::new(scan.end - 1, scan.end));
            }
        }
        for (partition, data) in self
            .fetch(&last_offsets, ReadUncommitted, MARKER_BYTES)
            .await
        {
            let row = row(rows, &partition);
            let last_batch = row.ok_or_keep_error(data).and_then(|data| data.records);
            if last_batch.is_some_and(scan::is_marker) {
                row.invisible_offsets += 1;
            }
        }
        for row in rows.values_mut() {
            if row.lag() == Some(0) {
                row.lag_time = Some(Duration::ZERO);
            }
        }
        measured
    }

    /// Looks up the offset at `time` for the `wanted` rows, and gives each to `store`.
    async fn list_offsets_into(
        &self,
        rows: &mut LagRows,
        time: i64,
        isolation: IsolationLevel,
        wanted: impl Fn(&PartitionLag) -> bool,
        mut store: impl FnMut(&mut PartitionLag, i64),
    ) {
        let times = rows
            .values()
            .filter(|row| wanted(row))
            .map(|row| (row.partition.clone(), time))
            .collect();
        for (partition, offset) in self.offsets(times, isolation).await.try_map(boundary) {
            let row = row(rows, &partition);
            if let Some(offset) = row.ok_or_keep_error(offset) {
                store(row, offset);
            }
        }
    }

    /// Fetches until every scan is done. One that fails leaves its error in its row, and is
    /// dropped.
    async fn scan(
        &self,
        rows: &mut LagRows,
        scans: &mut BTreeMap<TopicPartition, LagScan>,
        isolation: IsolationLevel,
    ) {
        let mut share = (FETCH_BYTES / scans.len().max(1) as i32)
            .clamp(FIRST_SHARE_BYTES.0, FIRST_SHARE_BYTES.1);
        loop {
            let open: BTreeMap<_, _> = scans
                .iter()
                .filter(|(_, scan)| !scan.is_done())
                .map(|(key, scan)| (key.clone(), scan.clone()))
                .collect();
            if open.is_empty() {
                return;
            }
            let mut bytes = 0;
            let mut moved = false;
            for (partition, data) in self.fetch(&open, isolation, share).await {
                let mut scan = open[&partition].clone();
                let outcome = data.and_then(|data| {
                    let log = data.records.unwrap_or_default();
                    bytes += log.len();
                    scan.advance(log, data.aborted_transactions.unwrap_or_default())
                });
                if outcome.is_err() || scan != open[&partition] {
                    moved = true;
                }
                match row(rows, &partition).ok_or_keep_error(outcome) {
                    Some(()) => scans.insert(partition, scan),
                    None => scans.remove(&partition),
                };
            }
            // A broker always sends the first batch that it has. If none came, compaction has left
            // these ranges empty.
            if !moved {
                if bytes > 0 {
                    let error = Error::new(
                        ErrorKind::Corrupt,
                        "a fetch gave no whole batch at the committed offset",
                    );
                    for partition in open.keys() {
                        row(rows, partition).error.get_or_insert(error.clone());
                    }
                }
                scans.retain(|partition, _| !open.contains_key(partition));
                return;
            }
            if bytes < FETCH_BYTES as usize / 2 {
                share = share.saturating_mul(8).min(FETCH_BYTES);
            }
        }
    }

    async fn fetch(
        &self,
        scans: &BTreeMap<TopicPartition, LagScan>,
        isolation: IsolationLevel,
        partition_max_bytes: i32,
    ) -> Outcomes<TopicPartition, PartitionData> {
        let fetch = |leader, partitions: Vec<TopicPartition>| async move {
            let wanted = partitions.iter().map(|key| {
                let row = FetchPartition {
                    partition: key.partition,
                    fetch_offset: scans[key].position,
                    partition_max_bytes,
                    ..Default::default()
                };
                (key, row)
            });
            let topics = by_topic(wanted).into_iter();
            let request = FetchRequest {
                max_bytes: FETCH_BYTES,
                isolation_level: isolation as i8,
                topics: topics
                    .map(|(topic, partitions)| FetchTopic {
                        topic: topic.into(),
                        partitions,
                        ..Default::default()
                    })
                    .collect(),
                ..Default::default()
            };
            let reply = self
                .ask_with(
                    leader,
                    &request,
                    SendOptions::versions(0..=LAST_FETCH_BY_NAME),
                )
                .await?;
            reply.error_code.check("cannot fetch")?;
            let answers = reply.responses.into_iter().flat_map(|topic| {
                topic.partitions.into_iter().map(move |data| {
                    let partition = TopicPartition::new(&*topic.topic, data.partition_index);
                    let checked = data.error_code.check(format_args!(
                        "cannot read the first unread record of {partition}"
                    ));
                    (partition, checked.map(|()| data))
                })
            });
            Ok(answers.collect())
        };
        self.at_leaders(scans.keys().cloned().collect(), fetch)
            .await
    }
}
