//! The records of one poll of a share consumer, kept as the runs of encoded bytes that they came in.

use std::{fmt, ops::Deref, slice, vec};

use super::{ShareAck, ack::ShareClaim, acquired::AcquiredRun};
use crate::{
    error::{Error, ErrorKind, Result},
    fetch::{ConsumerRecord, OwnedRecord},
    producer::{ProducerRecord, Record},
    record::split_checked_record,
};

/// What one poll of a [`ShareConsumer`](crate::ShareConsumer) returns. It does not borrow the
/// consumer, and can move to another task.
///
/// With [`manual_acks`](crate::ShareConsumerBuilder::manual_acks), dropping it releases the records
/// whose acks were not taken.
#[derive(Default)]
pub struct ShareRecords {
    runs: Vec<ClaimedRun>,
    len: usize,
}

struct ClaimedRun {
    acquired: AcquiredRun,
    /// Present with manual acks, until it is taken.
    claim: Option<ShareClaim>,
}

/// A view of one record in [`ShareRecords`]: a [`ConsumerRecord`] and its delivery count.
#[derive(Clone, Debug)]
pub struct ShareRecord<'a> {
    record: ConsumerRecord<'a>,
    delivery_count: u32,
}

impl ShareRecords {
    /// The number of records.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the poll timed out without any.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Views of the records.
    pub fn iter(&self) -> ShareRecordsIter<'_> {
        ShareRecordsIter {
            later: self.runs.iter(),
            current: None,
            rest: &[],
            left: self.len,
        }
    }

    /// Each record with its own [`ShareAck`]. Records that are not taken from the iterator are
    /// released.
    ///
    /// # Errors
    ///
    /// `InvalidUse` unless the consumer was built with
    /// [`manual_acks`](crate::ShareConsumerBuilder::manual_acks).
    pub fn with_acks(self) -> Result<AckedShareRecords> {
        self.check_acks()?;
        Ok(AckedShareRecords {
            runs: self.runs.into_iter(),
            left: self.len,
        })
    }

    /// One [`ShareAck`] for all of these records, which stay readable.
    ///
    /// # Errors
    ///
    /// `InvalidUse` unless the consumer was built with
    /// [`manual_acks`](crate::ShareConsumerBuilder::manual_acks), or on a second call.
    pub fn take_ack(&mut self) -> Result<ShareAck> {
        self.check_acks()?;
        let counts = self.runs.iter().map(|run| run.acquired.delivery_count);
        let highest = counts.max().unwrap_or(0);
        Ok(ShareAck::of(self.take_claims(), highest))
    }

    fn check_acks(&self) -> Result<()> {
        if self.runs.iter().any(|run| run.claim.is_none()) {
            let message = "these records have no acks: \
                           build the consumer with manual_acks(), and take them once";
            return Err(Error::new(ErrorKind::InvalidUse, message));
        }
        Ok(())
    }

    pub(super) fn take_claims(&mut self) -> impl Iterator<Item = ShareClaim> {
        self.runs.iter_mut().filter_map(|run| run.claim.take())
    }

    pub(super) fn push(&mut self, acquired: AcquiredRun, claim: ShareClaim) {
        self.len += acquired.run.count;
        let claim = Some(claim);
        self.runs.push(ClaimedRun { acquired, claim });
    }
}

impl fmt::Debug for ShareRecords {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self).finish()
    }
}

impl<'a> IntoIterator for &'a ShareRecords {
    type Item = ShareRecord<'a>;
    type IntoIter = ShareRecordsIter<'a>;

    fn into_iter(self) -> ShareRecordsIter<'a> {
        self.iter()
    }
}

impl ShareRecord<'_> {
    /// How often the record has been delivered, this time included.
    #[doc(alias = "deliveryCount")]
    pub fn delivery_count(&self) -> u32 {
        self.delivery_count
    }
}

impl<'a> Deref for ShareRecord<'a> {
    type Target = ConsumerRecord<'a>;

    #[inline]
    fn deref(&self) -> &ConsumerRecord<'a> {
        &self.record
    }
}

impl<'a> From<&ShareRecord<'a>> for ConsumerRecord<'a> {
    #[inline]
    fn from(record: &ShareRecord<'a>) -> Self {
        record.record.clone()
    }
}

/// The key, the value, the headers and the timestamp. The partition is left to the partitioner.
impl<'a> From<&ShareRecord<'a>> for Record<'a> {
    fn from(consumed: &ShareRecord<'a>) -> Self {
        Self::from(&consumed.record)
    }
}

/// A copy of the key, the value, the headers and the timestamp.
impl From<&ShareRecord<'_>> for ProducerRecord {
    fn from(consumed: &ShareRecord<'_>) -> Self {
        Self::from(&consumed.record)
    }
}

/// The iterator of [`ShareRecords::iter`].
#[derive(Clone)]
pub struct ShareRecordsIter<'a> {
    later: slice::Iter<'a, ClaimedRun>,
    current: Option<&'a AcquiredRun>,
    rest: &'a [u8],
    left: usize,
}

impl<'a> Iterator for ShareRecordsIter<'a> {
    type Item = ShareRecord<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<ShareRecord<'a>> {
        if self.rest.is_empty() {
            self.current = self.later.next().map(|run| &run.acquired);
            self.rest = &self.current?.run.bytes;
        }
        let (acquired, start) = (self.current?, self.rest);
        let view = split_checked_record(&mut self.rest)?;
        self.left -= 1;
        Some(ShareRecord {
            record: ConsumerRecord {
                run: &acquired.run.bytes,
                encoded: &start[..start.len() - self.rest.len()],
                view,
            },
            delivery_count: acquired.delivery_count,
        })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

/// The iterator of [`ShareRecords::with_acks`]. Each record is [shared](ConsumerRecord::share).
pub struct AckedShareRecords {
    runs: vec::IntoIter<ClaimedRun>,
    left: usize,
}

impl Iterator for AckedShareRecords {
    type Item = (OwnedRecord, ShareAck);

    fn next(&mut self) -> Option<(OwnedRecord, ShareAck)> {
        if self.runs.as_slice().first()?.acquired.run.bytes.is_empty() {
            self.runs.next();
        }
        let ClaimedRun { acquired, claim } = self.runs.as_mut_slice().first_mut()?;
        let record = acquired.run.bytes.split_off_checked_record()?;
        self.left -= 1;
        let claim = claim.as_mut().map(ShareClaim::split_first);
        Some((record, ShareAck::of(claim, acquired.delivery_count)))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

impl ExactSizeIterator for ShareRecordsIter<'_> {}

impl ExactSizeIterator for AckedShareRecords {}

impl fmt::Debug for ShareRecordsIter<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShareRecordsIter")
            .field("len", &self.left)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for AckedShareRecords {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AckedShareRecords")
            .field("len", &self.left)
            .finish_non_exhaustive()
    }
}
