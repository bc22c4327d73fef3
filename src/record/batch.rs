//! A whole batch and its header.

use bytes::Bytes;

use super::{Compression, split_record};
use crate::error::{Error, ErrorKind, Result};

pub(crate) const BATCH_HEADER_LEN: usize = 61;

/// Where each field of the header starts.
pub(super) mod at {
    pub(crate) const BASE_OFFSET: usize = 0;
    pub(crate) const LENGTH: usize = 8;
    pub(crate) const LEADER_EPOCH: usize = 12;
    pub(crate) const MAGIC: usize = 16;
    pub(crate) const CRC: usize = 17;
    pub(crate) const ATTRIBUTES: usize = 21;
    pub(crate) const LAST_OFFSET_DELTA: usize = 23;
    pub(crate) const BASE_TIMESTAMP: usize = 27;
    pub(crate) const MAX_TIMESTAMP: usize = 35;
    pub(crate) const PRODUCER_ID: usize = 43;
    pub(crate) const PRODUCER_EPOCH: usize = 51;
    pub(crate) const BASE_SEQUENCE: usize = 53;
    pub(crate) const COUNT: usize = 57;
    /// The low byte of the attributes, which has all the flags.
    pub(crate) const FLAGS: usize = ATTRIBUTES + 1;
}

pub(super) const MAGIC: u8 = 2;
pub(super) const CODEC_MASK: u8 = 0x07;
pub(super) const LOG_APPEND_TIME: u8 = 0x08;
const TRANSACTIONAL: u8 = 0x10;
pub(super) const CONTROL: u8 = 0x20;

/// One whole batch. Its length and magic have been checked, and nothing else.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RecordBatch(pub(super) Bytes);

/// What the one record of a control batch means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ControlType {
    Abort,
    Commit,
    /// Of no concern to a client.
    Other,
}

impl RecordBatch {
    /// Splits the first batch off `log`. `None` if `log` ends before that batch does, which leaves
    /// `log` as it was.
    ///
    /// A fetched log may have older formats too, and is for [`LogEntry`](super::LogEntry).
    pub(crate) fn split_from(log: &mut Bytes) -> Result<Option<Self>> {
        let Some(start) = log.first_chunk::<{ at::MAGIC + 1 }>() else {
            return Ok(None);
        };
        let offset = i64::from_be_bytes(field(start, at::BASE_OFFSET));
        let length = i32::from_be_bytes(field(start, at::LENGTH));
        let refuse = |kind, why: String| Err(Error::new(kind, why).with_offset(offset));
        let size = usize::try_from(length).map_or(0, |length| at::LEADER_EPOCH + length);
        match start[at::MAGIC] {
            MAGIC if size >= BATCH_HEADER_LEN => {
                Ok((size <= log.len()).then(|| Self(log.split_to(size))))
            }
            old @ (0 | 1) if size >= start.len() => refuse(
                ErrorKind::Unsupported,
                format!("the batch has message format {old}, where it must have 2"),
            ),
            0..=MAGIC => refuse(
                ErrorKind::Corrupt,
                format!("the batch claims a length of {length} bytes"),
            ),
            other => refuse(
                ErrorKind::Corrupt,
                format!("the batch has the unknown magic byte {other}"),
            ),
        }
    }

    pub(crate) fn check_crc(&self) -> Result<()> {
        let (stored, computed) = (u32::from_be_bytes(field(&self.0, at::CRC)), crc(&self.0));
        if stored == computed {
            return Ok(());
        }
        Err(self.corrupt(format_args!(
            "the batch has the checksum {stored:08x}, but its bytes give {computed:08x}"
        )))
    }

    /// The batch as it is on the wire.
    pub(crate) fn bytes(&self) -> &Bytes {
        &self.0
    }

    pub(crate) fn base_offset(&self) -> i64 {
        i64::from_be_bytes(field(&self.0, at::BASE_OFFSET))
    }

    /// The offset of the last record as written, even if compaction has since removed it.
    pub(crate) fn last_offset(&self) -> i64 {
        self.base_offset()
            .saturating_add(self.last_offset_delta().into())
    }

    pub(crate) fn last_offset_delta(&self) -> i32 {
        i32::from_be_bytes(field(&self.0, at::LAST_OFFSET_DELTA))
    }

    pub(crate) fn leader_epoch(&self) -> Option<i32> {
        Some(i32::from_be_bytes(field(&self.0, at::LEADER_EPOCH))).filter(|epoch| *epoch >= 0)
    }

    /// What the records' timestamp deltas are added to.
    pub(crate) fn base_timestamp(&self) -> i64 {
        i64::from_be_bytes(field(&self.0, at::BASE_TIMESTAMP))
    }

    pub(crate) fn max_timestamp(&self) -> i64 {
        i64::from_be_bytes(field(&self.0, at::MAX_TIMESTAMP))
    }

    /// Under `LogAppendTime` (KIP-32) every record's time is
    /// [`max_timestamp`](Self::max_timestamp), whatever its delta.
    pub(crate) fn has_log_append_time(&self) -> bool {
        self.0[at::FLAGS] & LOG_APPEND_TIME != 0
    }

    pub(crate) fn is_control(&self) -> bool {
        self.0[at::FLAGS] & CONTROL != 0
    }

    pub(crate) fn stamp(&self) -> Stamp {
        Stamp {
            producer_id: i64::from_be_bytes(field(&self.0, at::PRODUCER_ID)),
            producer_epoch: i16::from_be_bytes(field(&self.0, at::PRODUCER_EPOCH)),
            base_sequence: i32::from_be_bytes(field(&self.0, at::BASE_SEQUENCE)),
            transactional: self.0[at::FLAGS] & TRANSACTIONAL != 0,
        }
    }

    /// The number of records that the header claims.
    pub(crate) fn count(&self) -> i32 {
        i32::from_be_bytes(field(&self.0, at::COUNT))
    }

    pub(crate) fn compression(&self) -> Result<Compression> {
        let id = self.0[at::FLAGS] & CODEC_MASK;
        Compression::from_id(id)
            .ok_or_else(|| self.corrupt(format_args!("the batch has the unknown codec {id}")))
    }

    /// The type of a control batch's record; `None` if compaction has emptied the batch.
    pub(crate) fn control_type(&self) -> Result<Option<ControlType>> {
        if self.count() == 0 {
            return Ok(None);
        }
        // Brokers never compress a marker. Its key is a version and then the type.
        match split_record(&mut &self.0[BATCH_HEADER_LEN..]).and_then(|record| record.key) {
            Some([_, _, 0, 0, ..]) => Ok(Some(ControlType::Abort)),
            Some([_, _, 0, 1, ..]) => Ok(Some(ControlType::Commit)),
            Some([_, _, _, _, ..]) => Ok(Some(ControlType::Other)),
            _ => Err(self.corrupt("the control batch has a malformed record")),
        }
    }

    /// A copy under another producer id, epoch or sequence.
    pub(crate) fn restamped(&self, stamp: Stamp) -> Self {
        let mut bytes = self.0.to_vec();
        stamp.apply(&mut bytes);
        Self(bytes.into())
    }

    /// An error of kind `Corrupt` at this batch's offset.
    pub(crate) fn corrupt(&self, why: impl std::fmt::Display) -> Error {
        Error::new(ErrorKind::Corrupt, why).with_offset(self.base_offset())
    }
}

/// The producer's fields of a batch header (KIP-98), by which a broker detects duplicates and gaps.
/// Java sets them in `setProducerState`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub(crate) producer_id: i64,
    pub(crate) producer_epoch: i16,
    pub(crate) base_sequence: i32,
    pub(crate) transactional: bool,
}

impl Stamp {
    /// That of a producer without idempotence.
    pub(crate) const NONE: Self = Self {
        producer_id: -1,
        producer_epoch: -1,
        base_sequence: -1,
        transactional: false,
    };

    /// Writes the stamp into an otherwise finished batch, and then the checksum.
    pub(super) fn apply(self, batch: &mut [u8]) {
        set(batch, at::PRODUCER_ID, self.producer_id.to_be_bytes());
        set(batch, at::PRODUCER_EPOCH, self.producer_epoch.to_be_bytes());
        set(batch, at::BASE_SEQUENCE, self.base_sequence.to_be_bytes());
        if self.transactional {
            batch[at::FLAGS] |= TRANSACTIONAL;
        } else {
            batch[at::FLAGS] &= !TRANSACTIONAL;
        }
        set(batch, at::CRC, crc(batch).to_be_bytes());
    }
}

/// Sequences count modulo 2^31.
pub(crate) fn sequence_after(sequence: i32, records: i32) -> i32 {
    sequence.wrapping_add(records) & i32::MAX
}

fn crc(batch: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(&batch[at::ATTRIBUTES..])
}

#[inline]
fn field<const N: usize>(header: &[u8], at: usize) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.copy_from_slice(&header[at..at + N]);
    bytes
}

pub(super) fn set<const N: usize>(header: &mut [u8], at: usize, bytes: [u8; N]) {
    header[at..at + N].copy_from_slice(&bytes);
}
