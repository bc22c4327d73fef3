//! Looks through fetched batches for the first record that a group has yet to read.

use bytes::Bytes;

use crate::{
    error::Result,
    protocol::messages::fetch_response::AbortedTransaction,
    record::{ControlType, Decompressor, LogEntry, RecordBatch, split_record},
};

/// A bound on one batch after decompression, far above what brokers accept before it.
const MAX_BATCH_BYTES: usize = 256 << 20;

/// A walk through one partition's log, which may take several fetches.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct LagScan {
    pub(super) position: i64,
    pub(super) end: i64,
    /// Offsets passed that hold markers or aborted records.
    pub(super) invisible_offsets: i64,
    /// The time of the record at which the walk stopped.
    pub(super) first_unread_time: Option<i64>,
}

impl LagScan {
    pub(super) fn new(position: i64, end: i64) -> Self {
        Self {
            position,
            end,
            invisible_offsets: 0,
            first_unread_time: None,
        }
    }

    pub(super) fn is_done(&self) -> bool {
        self.first_unread_time.is_some() || self.position >= self.end
    }

    /// Takes in what a fetch from `position` gave.
    pub(super) fn advance(
        &mut self,
        mut log: Bytes,
        mut aborted: Vec<AbortedTransaction>,
    ) -> Result<()> {
        while !self.is_done()
            && let Some(entry) = LogEntry::split_from(&mut log)?
        {
            let batch = match entry {
                LogEntry::Batch(batch) => batch,
                // The first converted batch starts with the first unread record, if the set has
                // one.
                LogEntry::Legacy(set) => {
                    let mut messages =
                        set.open(self.position, &mut Decompressor::default(), MAX_BATCH_BYTES)?;
                    messages.next_batch(self.position, true)?
                }
            };
            batch.check_crc()?;
            let stamp = batch.stamp();
            let covers = |transaction: &AbortedTransaction| {
                transaction.producer_id == stamp.producer_id
                    && transaction.first_offset <= batch.last_offset()
            };
            let after = batch
                .last_offset()
                .saturating_add(1)
                .clamp(self.position, self.end);
            if batch.is_control() || stamp.transactional && aborted.iter().any(covers) {
                self.invisible_offsets += after - batch.base_offset().clamp(self.position, after);
                if batch.is_control() && batch.control_type()? == Some(ControlType::Abort) {
                    aborted.retain(|transaction| !covers(transaction));
                }
            } else if batch.base_offset() < self.end {
                self.first_unread_time = first_time_from(&batch, self.position)?;
            }
            self.position = after;
        }
        Ok(())
    }
}

pub(super) fn is_marker(mut log: Bytes) -> bool {
    RecordBatch::split_from(&mut log)
        .is_ok_and(|batch| batch.is_some_and(|batch| batch.is_control()))
}

/// `None` if compaction has removed every record from `position` on.
fn first_time_from(batch: &RecordBatch, position: i64) -> Result<Option<i64>> {
    let records = Decompressor::default().records(batch, MAX_BATCH_BYTES)?;
    let mut rest = &records[..];
    while !rest.is_empty() {
        let record = split_record(&mut rest)
            .ok_or_else(|| batch.corrupt("the batch has a malformed record"))?;
        if batch
            .base_offset()
            .saturating_add(record.offset_delta.into())
            >= position
        {
            let created = batch.base_timestamp().wrapping_add(record.timestamp_delta);
            return Ok(Some(if batch.has_log_append_time() {
                batch.max_timestamp()
            } else {
                created
            }));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{BatchBuilder, BufferPool, Compression, ForgedMessage, RecordParts, Stamp};

    fn data(offset: i64, producer: Option<i64>, times: &[i64]) -> RecordBatch {
        let mut builder = BatchBuilder::new(&BufferPool::new(0), 0);
        for &timestamp in times {
            builder.append(&RecordParts {
                timestamp,
                key: None,
                value: Some(b"v"),
                headers: &[],
            });
        }
        let stamp = producer.map_or(Stamp::NONE, |producer_id| Stamp {
            producer_id,
            transactional: true,
            ..Stamp::NONE
        });
        builder.seal().finish(stamp).placed(offset, 0, None)
    }

    fn marker(offset: i64, producer: i64, commit: bool) -> RecordBatch {
        RecordBatch::marker(producer, 0, commit, 1).placed(offset, 0, None)
    }

    /// Gives the time found and the invisible offsets before it.
    fn scan(
        range: std::ops::Range<i64>,
        log: &[RecordBatch],
        aborted: &[(i64, i64)],
    ) -> (Option<i64>, i64) {
        let log: Vec<u8> = log
            .iter()
            .flat_map(|batch| batch.bytes().to_vec())
            .collect();
        let aborted = aborted
            .iter()
            .map(|&(producer_id, first_offset)| AbortedTransaction {
                producer_id,
                first_offset,
            });
        let mut scan = LagScan::new(range.start, range.end);
        scan.advance(log.into(), aborted.collect()).unwrap();
        assert!(scan.is_done());
        (scan.first_unread_time, scan.invisible_offsets)
    }

    #[test]
    fn a_position_inside_a_batch_gives_that_records_own_time() {
        assert_eq!(
            scan(11..13, &[data(10, None, &[500, 300, 900])], &[]),
            (Some(300), 0)
        );
    }

    #[test]
    fn the_brokers_time_counts_where_it_sets_one() {
        assert_eq!(
            scan(0..2, &[data(0, None, &[5, 6]).placed(0, 0, Some(77))], &[]),
            (Some(77), 0)
        );
    }

    #[test]
    fn the_time_comes_from_inside_an_old_wrapper_and_is_unknown_in_format_0() {
        let message = |magic, offset| ForgedMessage {
            offset,
            magic,
            timestamp: 100 + offset,
            ..Default::default()
        };
        let wrapper = |magic, last, inner: &[i64]| {
            let inner = Vec::from_iter(
                inner
                    .iter()
                    .flat_map(|&offset| message(magic, offset).bytes()),
            );
            ForgedMessage::wrapper(magic, last, Compression::Gzip, &inner)
                .unwrap()
                .bytes()
        };
        // The second wrapper has the offsets 2, 5 and 6.
        let log = Bytes::from(
            [
                wrapper(0, 1, &[0, 1]),
                wrapper(1, 6, &[0, 3, 4]),
                message(1, 7).bytes(),
            ]
            .concat(),
        );
        for (position, time) in [(1, -1), (2, 100), (3, 103), (7, 107)] {
            let mut scan = LagScan::new(position, 8);
            scan.advance(log.clone(), Vec::new()).unwrap();
            assert_eq!(
                (scan.first_unread_time, scan.invisible_offsets),
                (Some(time), 0)
            );
        }
    }

    #[test]
    fn an_abort_hides_its_own_transaction_and_not_the_next() {
        let log = [
            data(0, Some(7), &[1, 2, 3]),
            marker(3, 7, false),
            data(4, Some(7), &[40]),
            marker(5, 7, true),
        ];
        assert_eq!(scan(1..6, &log, &[(7, 0)]), (Some(40), 3));
    }

    #[test]
    fn a_later_abort_does_not_hide_an_earlier_commit() {
        let log = [
            data(0, Some(7), &[10]),
            marker(1, 7, true),
            data(2, Some(7), &[20]),
            marker(3, 7, false),
        ];
        assert_eq!(scan(0..4, &log, &[(7, 2)]), (Some(10), 0));
        assert_eq!(scan(1..4, &log[1..], &[(7, 2)]), (None, 3));
    }

    #[test]
    fn records_written_after_the_end_was_read_are_left_out() {
        assert_eq!(
            scan(3..4, &[marker(3, 7, true), data(4, None, &[1])], &[]),
            (None, 1)
        );
        assert_eq!(scan(3..5, &[data(8, None, &[1])], &[]), (None, 0));
    }
}
