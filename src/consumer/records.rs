//! The records of one poll, kept as the runs of encoded bytes that they came in.

use std::{collections::BTreeMap, fmt, slice, vec};

use super::{Ack, acks::AckClaim};
use crate::{
    error::{Error, ErrorKind, Result},
    fetch::{ConsumerRecord, FetchPosition, OwnedRecord, RecordRun},
    record::split_checked_record,
    types::{OffsetAndMetadata, TopicPartition},
};

/// What one poll returns. Each partition's records are in order. It does not borrow the consumer,
/// and can move to another task.
#[derive(Default)]
#[doc(alias = "ConsumerRecords")]
pub struct Records {
    runs: Vec<PolledRun>,
    len: usize,
    eofs: Vec<PartitionEof>,
}

/// A partition whose records have all been handed out. See [`Records::partition_eofs`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(alias = "PartitionEOF")]
pub struct PartitionEof {
    pub(crate) partition: TopicPartition,
    pub(crate) offset: i64,
    /// It is where a read stops, and the log may go on.
    pub(crate) is_stop: bool,
}

impl PartitionEof {
    /// The partition that has reached its end.
    pub fn partition(&self) -> &TopicPartition {
        &self.partition
    }

    /// The offset at which it ends, which is the position.
    pub fn offset(&self) -> i64 {
        self.offset
    }
}

struct PolledRun {
    run: RecordRun,
    /// Present with acks on, until it is taken.
    claim: Option<AckClaim>,
}

impl Records {
    /// The number of records.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none, as after a poll that timed out.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Views of the records.
    pub fn iter(&self) -> RecordsIter<'_> {
        RecordsIter::of(&self.runs, self.len)
    }

    /// With `enable.partition.eof`: the partitions that have reached their end, after any of their
    /// records here. An end is reported once, and again when the position has moved to a new one.
    ///
    /// The end is the high watermark, or under `read_committed` the last stable offset, as the last
    /// fetch gave it.
    pub fn partition_eofs(&self) -> &[PartitionEof] {
        &self.eofs
    }

    pub(crate) fn set_eofs(&mut self, eofs: Vec<PartitionEof>) {
        self.eofs = eofs;
    }

    /// For each partition, the offset to commit once all of these records are finished.
    #[doc(alias = "nextOffsets")]
    pub fn next_offsets(&self) -> BTreeMap<TopicPartition, OffsetAndMetadata> {
        let mut offsets = BTreeMap::new();
        for PolledRun { run, .. } in &self.runs {
            offsets.insert(
                run.origin().partition.clone(),
                run.origin().to_commit(run.next.offset, run.next.epoch),
            );
        }
        offsets
    }

    /// Splits the records by partition, so that each part can go to a task of its own. Nothing is
    /// copied. A partition that has only its [end](Self::partition_eofs) to report gets an empty part.
    pub fn into_partitions(self) -> BTreeMap<TopicPartition, Records> {
        let mut parts = BTreeMap::<_, Records>::new();
        for PolledRun { run, claim } in self.runs {
            parts
                .entry(run.origin().partition.clone())
                .or_default()
                .push(run, claim);
        }
        for eof in self.eofs {
            parts
                .entry(eof.partition.clone())
                .or_default()
                .eofs
                .push(eof);
        }
        parts
    }

    /// Each record with its own [`Ack`]. The acks of records that are not taken count as dropped.
    ///
    /// # Errors
    ///
    /// `InvalidUse` unless the consumer was built with
    /// [`manual_acks`](crate::ConsumerBuilder::manual_acks).
    pub fn with_acks(self) -> Result<AckedRecords> {
        self.check_acks()?;
        Ok(AckedRecords(self.into_iter()))
    }

    /// One [`Ack`] for all of these records, which stay readable.
    ///
    /// # Errors
    ///
    /// `InvalidUse` unless the consumer was built with
    /// [`manual_acks`](crate::ConsumerBuilder::manual_acks), or on a second call.
    pub fn take_ack(&mut self) -> Result<Ack> {
        self.check_acks()?;
        Ok(Ack::of(
            self.runs
                .iter_mut()
                .filter_map(|polled| polled.claim.take()),
        ))
    }

    fn check_acks(&self) -> Result<()> {
        if self.runs.iter().any(|polled| polled.claim.is_none()) {
            let message = "these records have no acks: \
                           build the consumer with manual_acks(), and take them once";
            return Err(Error::new(ErrorKind::InvalidUse, message));
        }
        Ok(())
    }

    #[cfg(feature = "testing")]
    pub(crate) fn from_runs(runs: impl Iterator<Item = RecordRun>) -> Self {
        let mut records = Self::default();
        for run in runs {
            records.push(run, None);
        }
        records
    }

    /// The first half and the second, for records without acks.
    pub(crate) fn halves(&self) -> [Self; 2] {
        let [mut first, mut second] = [Self::default(), Self::default()];
        for mut run in self.runs.iter().map(|polled| polled.run.clone()) {
            let wanted = self.len / 2 - first.len;
            if wanted >= run.count {
                first.push(run, None);
                continue;
            }
            if wanted > 0 {
                first.push(run.split_to(wanted), None);
            }
            second.push(run, None);
        }
        [first, second]
    }

    /// Takes the first record off, with its claim. There are more than that.
    pub(super) fn split_first(&mut self) -> Self {
        let PolledRun { run, claim } = match &mut self.runs[0] {
            PolledRun { run, claim } if run.count > 1 => PolledRun {
                run: run.split_to(1),
                claim: claim.as_mut().map(AckClaim::split_first),
            },
            _ => self.runs.remove(0),
        };
        self.len -= 1;
        let mut first = Self::default();
        first.push(run, claim);
        first
    }

    pub(super) fn append(&mut self, later: Self) {
        self.len += later.len;
        self.runs.extend(later.runs);
        self.eofs.extend(later.eofs);
    }

    pub(super) fn without_claims(&self) -> Self {
        let mut copy = Self::default();
        for polled in &self.runs {
            copy.push(polled.run.clone(), None);
        }
        copy.set_eofs(self.eofs.clone());
        copy
    }

    /// The timestamp of the first record of each batch that these records open.
    pub(super) fn batch_timestamps(&self) -> impl Iterator<Item = i64> {
        let opening = self.runs.iter().filter(|polled| polled.run.opens_batch);
        opening.filter_map(|polled| polled.run.first_timestamp())
    }

    pub(super) fn last_run_timestamp(&self) -> Option<i64> {
        self.runs.last()?.run.first_timestamp()
    }

    pub(super) fn push(&mut self, run: RecordRun, claim: Option<AckClaim>) {
        self.len += run.count;
        self.runs.push(PolledRun { run, claim });
    }

    /// Lets the partition's next offset pass records that are never shown, such as a transaction's
    /// marker.
    pub(super) fn pass_over(&mut self, partition: &TopicPartition, next: FetchPosition) {
        if let Some(last) = self
            .runs
            .iter_mut()
            .rfind(|polled| polled.run.origin().partition == *partition)
        {
            last.run.next = next;
        }
    }
}

impl fmt::Debug for Records {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self).finish()
    }
}

impl<'a> IntoIterator for &'a Records {
    type Item = ConsumerRecord<'a>;
    type IntoIter = RecordsIter<'a>;

    fn into_iter(self) -> RecordsIter<'a> {
        self.iter()
    }
}

impl IntoIterator for Records {
    type Item = OwnedRecord;
    type IntoIter = OwnedRecords;

    fn into_iter(self) -> OwnedRecords {
        OwnedRecords {
            runs: self.runs.into_iter(),
            left: self.len,
        }
    }
}

/// The iterator of [`Records::iter`].
#[derive(Clone)]
pub struct RecordsIter<'a> {
    later: slice::Iter<'a, PolledRun>,
    current: Option<&'a RecordRun>,
    rest: &'a [u8],
    left: usize,
}

impl<'a> RecordsIter<'a> {
    fn of(runs: &'a [PolledRun], len: usize) -> Self {
        Self {
            later: runs.iter(),
            current: None,
            rest: &[],
            left: len,
        }
    }
}

impl<'a> Iterator for RecordsIter<'a> {
    type Item = ConsumerRecord<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<ConsumerRecord<'a>> {
        if self.rest.is_empty() {
            self.current = self.later.next().map(|polled| &polled.run);
            self.rest = &self.current?.bytes;
        }
        let run = self.current?;
        let start = self.rest;
        let view = split_checked_record(&mut self.rest)?;
        self.left -= 1;
        let encoded = &start[..start.len() - self.rest.len()];
        Some(ConsumerRecord {
            run: &run.bytes,
            encoded,
            view,
        })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

/// The records of a poll, each [shared](ConsumerRecord::share).
pub struct OwnedRecords {
    runs: vec::IntoIter<PolledRun>,
    left: usize,
}

impl OwnedRecords {
    /// The next record, and the claim of the run that it is from.
    #[inline]
    fn split_next(&mut self) -> Option<(OwnedRecord, &mut Option<AckClaim>)> {
        if self.runs.as_slice().first()?.run.bytes.is_empty() {
            self.runs.next();
        }
        let PolledRun { run, claim } = self.runs.as_mut_slice().first_mut()?;
        let record = run.bytes.split_off_checked_record()?;
        self.left -= 1;
        Some((record, claim))
    }
}

impl Iterator for OwnedRecords {
    type Item = OwnedRecord;

    #[inline]
    fn next(&mut self) -> Option<OwnedRecord> {
        self.split_next().map(|(record, _)| record)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

/// The iterator of [`Records::with_acks`].
pub struct AckedRecords(OwnedRecords);

impl AckedRecords {
    /// For records of which none is taken yet.
    pub(crate) fn into_partitions(self) -> impl Iterator<Item = (TopicPartition, Self)> {
        let records = Records {
            runs: self.0.runs.collect(),
            len: self.0.left,
            eofs: Vec::new(),
        };
        records
            .into_partitions()
            .into_iter()
            .map(|(name, records)| (name, Self(records.into_iter())))
    }

    /// For records of which none is taken yet.
    pub(crate) fn timestamps(&self) -> impl Iterator<Item = i64> {
        RecordsIter::of(self.0.runs.as_slice(), self.0.left).map(|record| record.timestamp())
    }

    /// Whether a partition of theirs is being handed over.
    pub(crate) fn is_draining(&self) -> bool {
        self.0
            .runs
            .as_slice()
            .iter()
            .flat_map(|polled| &polled.claim)
            .any(AckClaim::is_draining)
    }
}

impl Iterator for AckedRecords {
    type Item = (OwnedRecord, Ack);

    fn next(&mut self) -> Option<(OwnedRecord, Ack)> {
        self.0
            .split_next()
            .map(|(record, claim)| (record, Ack::of(claim.as_mut().map(AckClaim::split_first))))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

macro_rules! exact_size {
    ($($type:ty),*) => {$(
        impl ExactSizeIterator for $type {}

        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($type)).field("len", &self.len()).finish_non_exhaustive()
            }
        }
    )*};
}

exact_size!(RecordsIter<'_>, OwnedRecords, AckedRecords);
